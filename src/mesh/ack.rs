//! How a publisher is told what became of its message.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::catalog::DurableId;
use crate::message::SharedMessage;
use crate::message::stored::{Claim, DedupeKey, MessageId, PublishResult};
use crate::placement::ShardId;

/// It travels to the owner with a message.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum AckMode {
    /// The publisher hears only of a refusal, which carries this number.
    OnRefusal(u64),
    /// The publisher hears either way, by this number. With a claim, a resent message gets the first one's result.
    Confirm(u64, Option<Claim>),
    /// The publisher hears either way, through its subscription to the reply address of this request.
    Reply(SharedMessage),
    /// The stream that keeps the message answers its reply address. Of the rest, the publisher hears only of a refusal.
    Stream,
    /// It is one of the two parts of a message that a stream keeps, and its publisher's shard hears by this number.
    Part { join: u32, claim: Option<Claim>, is_blocking: bool },
    /// The backlog that the message comes from hears, and keeps the message until then.
    DeadLetter(Box<DeadLetter>),
    /// An operator hears. The message goes to this durable or named queue alone, or with `None` to its address.
    Operator(Option<DurableId>),
    /// The publisher may not be listening for refusals, so on a full disk its message waits and it is blocked.
    Blocking {
        report: Report,
        /// The message goes to these named queues, or to its address if there are none.
        #[serde(with = "super::fields::list")]
        queues: SmallVec<[DurableId; 2]>,
        mandatory: Option<Box<Mandatory>>,
    },
}

/// How the publisher of an [`AckMode::Blocking`] message hears of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Report {
    Never,
    Confirm(u64),
    /// It hears with the rest of its transaction.
    Commit,
}

/// A message as it was published, which goes back to its publisher with this number if nobody gets it.
pub type Mandatory = (u16, SharedMessage);

/// Says where a dead letter, or a shovel's message, comes from and where it goes.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct DeadLetter {
    pub source: LetterSource,
    /// The message's ID in its backlog, or its sequence number in its stream.
    pub id: MessageId,
    pub len: u32,
    /// It stops a crash between the target's sync and the source's from making a second dead letter.
    pub key: Option<DedupeKey>,
    /// The named queue that it goes to, rather than to its address.
    pub queue: Option<DurableId>,
    /// If it is from a shovel, this has the shovel's shard, and whether an earlier message has no answer yet.
    pub shovel: Option<(ShardId, bool)>,
    /// Another queue does not get the letter, because it would go round for ever.
    pub has_cycle: bool,
}

/// What a dead letter's message is waiting in, by its partition's own numbers.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub enum LetterSource {
    Backlog(u32),
    /// It is a scheduled message that is due.
    Schedule,
    Consumer(crate::catalog::stream::StreamId, u64),
}

/// What became of a publish, where [`Confirms`] do not say enough.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct PublishAck {
    pub kind: AckKind,
    /// It has only the message's addresses, unless the message is being returned.
    pub message: SharedMessage,
    pub result: PublishResult,
}

/// The kind follows the message's [`AckMode`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum AckKind {
    OnRefusal(u64),
    Confirm(u64),
    Reply,
    Return(u16),
}

/// Confirms with consecutive numbers for one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Confirms {
    pub first: u64,
    pub count: u32,
    /// How many backlogs took each message.
    pub backlogs: u32,
    /// Each message reached no subscriber, and nothing keeps it.
    pub is_unroutable: bool,
}

impl AckMode {
    #[inline]
    pub fn claim(&self) -> Option<Claim> {
        if let Self::Confirm(_, claim) | Self::Part { claim, .. } = self { *claim } else { None }
    }

    /// The only backlogs that the message goes to. With none, it goes to its address.
    #[inline]
    pub fn queues(&self) -> &[DurableId] {
        match self {
            Self::Blocking { queues, .. } => queues,
            Self::DeadLetter(letter) => letter.queue.as_slice(),
            Self::Operator(only) => only.as_slice(),
            _ => &[],
        }
    }

    /// Gives the scheduled message that this one is, if it comes from this partition's own schedule to its address.
    #[inline]
    pub fn fired(&self) -> Option<MessageId> {
        let Self::DeadLetter(letter) = self else { return None };
        (matches!(letter.source, LetterSource::Schedule) && letter.queue.is_none()).then_some(letter.id)
    }

    /// The source of a dead letter forgets it on the strength of the answer, so that waits for a sync.
    pub fn needs_sync(&self) -> bool {
        matches!(self, Self::DeadLetter(_) | Self::Operator(_))
    }

    #[inline]
    pub fn is_blocking(&self) -> bool {
        matches!(self, Self::Blocking { .. } | Self::Part { is_blocking: true, .. })
    }
}
