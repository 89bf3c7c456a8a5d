//! What is said to a stream's owner, and how the owner's messages reach the subscribers of an inbox.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::fields;
use crate::access::User;
use crate::catalog::Requester;
use crate::catalog::stream::{Lookup, Start, StoredMessage, StreamId, StreamRequest, SubjectFilter};
use crate::message::SharedMessage;
use crate::message::stored::PublishResult;
use crate::message::{Message, Reader};
use crate::placement::ShardId;

/// The subject that an answer or a delivery is sent to, as a [`Subject`](crate::address::Subject) has its bytes.
pub type Inbox = Arc<[u8]>;

#[derive(Debug, Deserialize, Serialize)]
pub enum ToStream {
    /// The owner checks what the user may read, and whose a consumer is.
    Request(Requester, #[serde(with = "fields::user")] Arc<User>, StreamRequest),
    /// The answers go to the inbox as JetStream's direct get sends them. A batch ends with a status.
    DirectGet {
        #[serde(with = "fields::user")]
        user: Arc<User>,
        lookup: Lookup,
        is_batch: bool,
        #[serde(with = "fields::inbox")]
        inbox: Inbox,
    },
    Pull {
        #[serde(with = "fields::user")]
        user: Arc<User>,
        consumer: Arc<str>,
        pull: Pull,
        #[serde(with = "fields::inbox")]
        inbox: Inbox,
    },
    Acks(Acks),
    /// A push consumer's client has answered the flow control request with this number.
    FlowControl {
        #[serde(with = "fields::user")]
        user: Arc<User>,
        consumer: Arc<str>,
        number: u64,
    },
    /// Says whether anyone is subscribed to the inbox that a recipient watches.
    Interest(Recipient, bool),
    /// The deliveries up to this many bytes have left the recipient's outbox.
    Sent(Recipient, u64),
    /// A stream that mirrors or sources this one asks for the next messages.
    Copy(CopyRequest),
    /// Answers that: the messages, where to go on, and how many more the origin has.
    Copied {
        key: u64,
        messages: Vec<StoredMessage>,
        next: u64,
        lag: u64,
    },
}

/// A message's number, which of its deliveries a client means, and what it says. Deliveries count from 1, and 0 is any.
pub type AckOf = (u64, u32, Ack);

/// What a client says of a consumer's messages.
#[derive(Debug, Deserialize, Serialize)]
pub struct Acks {
    #[serde(with = "fields::user")]
    pub user: Arc<User>,
    pub consumer: Arc<str>,
    pub acks: Vec<AckOf>,
    /// With an inbox, an empty answer follows once the acknowledgements are committed.
    #[serde(deserialize_with = "fields::inbox::optional")]
    pub inbox: Option<Inbox>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Pull {
    pub batch: u64,
    pub max_bytes: Option<u64>,
    pub expires: Option<Duration>,
    pub heartbeat: Option<Duration>,
    pub no_wait: bool,
    pub group: Option<Box<str>>,
    pub pin: Option<Box<str>>,
    pub min_pending: Option<u64>,
    pub min_unacked: Option<u64>,
    pub priority: u8,
}

/// What a client says of a consumer's message.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Ack {
    Done,
    /// It is to be delivered again after this time.
    Retry(Duration),
    /// It is still being worked on, so its time to be acknowledged starts anew.
    InProgress,
    /// It is never to be delivered again, for this reason.
    Reject(Box<str>),
}

/// Names a pull, or a push consumer's subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Recipient {
    pub stream: StreamId,
    pub consumer: u64,
    pub number: u64,
}

/// Says which subscriptions to an inbox count.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Watch {
    Any,
    /// Only one that names the inbox counts, in this group or in none.
    Exact(Option<Arc<str>>),
}

/// Lets a recipient have more, once the deliveries up to this many bytes have found room in their outbox.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct DeliveryReceipt {
    pub owner: ShardId,
    pub recipient: Recipient,
    pub bytes: u64,
}

/// What a stream, or the owner of a message's family, has done with its part of the message.
#[derive(Debug, Deserialize, Serialize)]
pub struct PartResult {
    pub join: u32,
    pub result: PublishResult,
    pub is_unroutable: bool,
    /// A refusal has the message's addresses.
    pub addresses: Option<SharedMessage>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct CopyRequest {
    pub target: (ShardId, StreamId),
    /// The target's maker, whose read list counts.
    pub user: Arc<str>,
    /// The target's own number for the origin.
    pub key: u64,
    pub start: Start,
    pub filters: Vec<SubjectFilter>,
}

/// Messages for the subscribers of an inbox. Each has the subject that it was stored under, and not the inbox.
#[derive(Debug, Deserialize, Serialize)]
pub struct Deliveries {
    #[serde(with = "fields::inbox")]
    pub inbox: Inbox,
    /// Each message follows its length, which has four bytes.
    #[serde(with = "fields::messages")]
    pub bytes: Vec<u8>,
    pub receipt: DeliveryReceipt,
    /// With a name, only that user's subscriptions get them, since the user may not write to the inbox.
    pub only_for: Option<Arc<str>>,
}

impl Deliveries {
    pub fn messages(&self) -> impl Iterator<Item = Message<'_>> {
        let mut reader = Reader::new(&self.bytes);
        std::iter::from_fn(move || reader.u32().and_then(|len| reader.take(len as usize)).map(Message::trusted))
    }
}
