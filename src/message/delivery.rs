//! What clients and the broker say of messages that must not be lost, whatever the protocol.

/// How far a publish's sequence number may be ahead of the lowest that has no answer yet.
pub const MAX_UNANSWERED: u64 = 65_536;
/// The most messages that a subscription may have unsettled.
pub const MAX_PREFETCH: u32 = 65_535;

/// Random, and the same through all of one client's connections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClientId(pub [u8; 16]);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub client: ClientId,
    /// Rises with each of its connections.
    pub epoch: u32,
}

/// What a receiver is told of a message beside the message itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Delivery {
    pub redelivered: bool,
    /// If the receiver must settle it: its ID, and which delivery this is.
    pub to_settle: Option<(u64, u32)>,
    /// If it is a last value: whether it is the final one of its subscription's.
    pub last_value: Option<bool>,
}

/// What a receiver says of a message from a backlog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It is done with.
    Ack = 0,
    /// It failed, and is to be delivered again.
    Retry = 1,
    /// It can never succeed, and is a dead letter.
    Reject = 2,
    /// Nobody has looked at it, so this delivery does not count.
    Unseen = 3,
}

impl Verdict {
    /// Whether the message is never to be delivered from its backlog again.
    pub fn is_final(self) -> bool {
        matches!(self, Self::Ack | Self::Reject)
    }
}
