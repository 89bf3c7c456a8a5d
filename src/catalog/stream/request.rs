//! What connections and operators ask of a stream's owner, and what they get back.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::consumer::{ConsumerConfig, StreamConsumer};
use super::filter::SubjectFilter;
use crate::message::SharedMessage;
use crate::time::Timestamp;

/// It is answered once all that it has seen or changed is committed.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum StreamRequest {
    /// With a filter, the reply lists the matching subjects from `offset` on.
    State {
        subjects: Option<SubjectFilter>,
        offset: usize,
        lists_deleted: bool,
    },
    /// Removes the matching messages below `before`, apart from the last `keep`. The reply is their count.
    Purge {
        filters: Vec<SubjectFilter>,
        before: Option<u64>,
        keep: u64,
    },
    /// Sums up streams of the same shard. The two lists are those with memory storage and those with file storage.
    Usage([Vec<super::StreamId>; 2]),
    Get(Lookup),
    Delete(u64),
    /// The settings have been completed and checked, as far as that needs no other consumer.
    SetConsumer(Box<ConsumerConfig>, Action),
    /// Lists up to `most` consumers in the order of their names. Without details, their counts are not worked out.
    Consumers {
        offset: usize,
        most: usize,
        has_details: bool,
    },
    Consumer(Arc<str>),
    DeleteConsumer(Arc<str>),
    Pause(Arc<str>, Option<Timestamp>),
    /// Has a consumer start again at this message, or else at the first that it has not had acknowledged.
    Reset(Arc<str>, Option<u64>),
    /// It names the consumer and one of its priority groups.
    Unpin(Arc<str>, Box<str>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Action {
    CreateOrUpdate,
    Create,
    Update,
}

/// Says which stored messages are wanted.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Lookup {
    At(u64),
    Last(SubjectFilter),
    /// Up to `most` matching messages, which stop once they have `most_bytes`.
    From {
        start: Start,
        filters: Vec<SubjectFilter>,
        most: usize,
        most_bytes: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Start {
    Sequence(u64),
    Time(Timestamp),
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum StreamReply {
    Done,
    Count(u64),
    Usage(Usage),
    State(Box<StreamState>),
    /// A lookup that finds nothing gives an empty list.
    Messages(Vec<StoredMessage>),
    Consumer(ConsumerState),
    Consumers {
        total: usize,
        page: Vec<ConsumerState>,
    },
}

/// What some streams hold together.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Usage {
    /// The bytes of those with memory storage, and of those with file storage.
    pub bytes: [u64; 2],
    pub consumers: usize,
}

impl Usage {
    pub fn add(&mut self, other: Self) {
        self.bytes = [0, 1].map(|kind| self.bytes[kind] + other.bytes[kind]);
        self.consumers += other.consumers;
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct StoredMessage {
    pub sequence: u64,
    pub time: Timestamp,
    pub message: SharedMessage,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct StreamState {
    pub messages: u64,
    pub bytes: u64,
    /// A stream that has never had a message has 0 for both, and one that is empty has its first behind its last.
    pub first_sequence: u64,
    pub last_sequence: u64,
    pub first_time: Option<Timestamp>,
    pub last_time: Option<Timestamp>,

    pub subject_count: usize,
    /// How many subjects match the request's filter, and a page of them in order, each with its count of messages.
    pub matching_subjects: usize,
    pub subjects: Vec<(Box<[u8]>, u64)>,
    /// How many sequence numbers between the first and the last have no message, and on request the lowest of those.
    pub deleted_count: u64,
    pub deleted: Vec<u64>,
    pub consumer_count: usize,
    /// It has an entry for its mirror or for each source, in the order of the settings.
    pub origins: Vec<OriginState>,
    pub gap: Option<Gap>,
    /// What has been found wrong with its files, for each file that is damaged.
    pub damage: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct OriginState {
    pub lag: u64,
    /// When the origin last answered.
    pub heard_at: Option<Timestamp>,
}

/// The messages that a stream has missed because there was no room for them, though subscribers have had them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Gap {
    /// How many there have been in all.
    pub messages: u64,
    /// The last message that was stored before the latest of them, and when that was missed.
    pub after_sequence: u64,
    pub at: Timestamp,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct ConsumerState {
    pub consumer: Arc<StreamConsumer>,
    pub delivered: Position,
    pub ack_floor: Position,
    pub pending: u64,
    pub unacked: usize,
    pub redelivered: usize,
    /// The limits have removed this many delivered messages behind the last acknowledgement of the ack policy `all`.
    pub trimmed_unacked: u64,
    pub waiting_pulls: usize,
    pub is_bound: bool,
    /// The ID of the pinned client, and since when it is pinned.
    pub pinned: Option<(Arc<str>, Timestamp)>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Position {
    pub consumer_sequence: u64,
    pub stream_sequence: u64,
    pub active_at: Option<Timestamp>,
}
