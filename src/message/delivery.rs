//! The terms of reliable delivery that the client and the broker share, whatever the protocol: identities, delivery
//! counts and acknowledgements.

/// How far a publish's sequence number may be ahead of the lowest that has no answer yet.
pub const MAX_UNANSWERED: u64 = 65_536;
/// The most messages that a subscription may have unsettled.
pub const MAX_PREFETCH: u32 = 65_535;

/// A random ID that a client keeps through all its connections, so that the broker can recognise a repeated publish.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "server", derive(serde::Deserialize, serde::Serialize))]
pub struct ClientId(pub [u8; 16]);

/// Identifies one connection of a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub client: ClientId,
    /// A number that rises with each of the client's connections, so that a newer one can be told from an older.
    pub epoch: u32,
}

/// What a receiver is told of a message beside the message itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Delivery {
    pub redelivered: bool,
    /// The message's ID and its delivery count, if the receiver must settle it.
    pub to_settle: Option<(u64, u32)>,
    /// If the message is a last value, this says whether it is the final one for its subscription.
    pub last_value: Option<bool>,
}

/// The disposition that a receiver gives a message from a backlog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "server", derive(serde::Deserialize, serde::Serialize))]
pub enum Disposition {
    /// The message has been processed.
    Ack,
    /// Processing has failed, and the message is to be delivered again after its policy's delay, if that has one.
    Retry,
    /// Processing can never succeed, and the message becomes a dead letter.
    Reject,
    /// The application has not seen the message, so this delivery does not count.
    Unseen,
    /// Processing has failed, and the message is to be delivered again after this many milliseconds.
    RetryAfter(u32),
    /// Processing goes on. The message stays unsettled, and its timeout starts again.
    Working,
}

impl Disposition {
    /// Whether the message is never to be delivered from its backlog again.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Ack | Self::Reject)
    }
}
