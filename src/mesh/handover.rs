//! What a partition's owner passes to its successor in a planned move, beside what is in the log.
//!
//! Each piece goes by way of the peer that it is about, so it is dropped if that peer has given up its channel
//! meanwhile. The pieces that are about no peer go by way of any home.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::registration::Registration;
use super::stream::{Inbox, Pull};
use crate::catalog::stream::{Start, StreamId};
use crate::catalog::{DurableId, Queue, Reply, Requester};
use crate::message::ConnectionId;
use crate::message::stored::{MessageId, Refusal};
use crate::placement::ShardId;
use crate::routing::SubscriptionKey;
use crate::time::Timestamp;

#[derive(Debug, Deserialize, Serialize)]
pub enum Carried {
    /// A subscription that its home knows to be registered, with its consumer if it has one.
    Subscription(Arc<Registration>, Option<CarriedConsumer>),
    /// The consumer of a subscription that has ended, and has not settled all its messages.
    Leftover(SubscriptionKey, CarriedConsumer),
    /// This connection's flush still waits for the shovels.
    Flush(ConnectionId),
    /// A named queue is closed, and the controller has not said that it has left the catalog.
    Closed(Option<Requester>, Arc<Queue>, Reply),
    /// A named queue has had no room for these messages, which have yet to become dead letters.
    Overflow(DurableId, Vec<MessageId>),
    /// A named queue refuses what this partition's shovel sends, until that starts again.
    RefusedShovel(DurableId, ShardId, Refusal),
    StreamConsumer(CarriedStreamConsumer),
}

#[derive(Debug, Deserialize, Serialize)]
pub struct CarriedConsumer {
    pub credit: Credit,
    /// The messages that it has not settled, by their durable or named queue, or with `None` from a subject's queue.
    pub holdings: Vec<(Option<DurableId>, Vec<MessageId>)>,
    pub standby: Option<CarriedStandby>,
    /// Where a reader of a stream queue goes on.
    pub reads_from: Option<Start>,
}

/// A consumer's place among those of which only one is active.
#[derive(Debug, Deserialize, Serialize)]
pub struct CarriedStandby {
    pub set: SingleActive,
    pub priority: i16,
    /// An older consumer has a lower number.
    pub seniority: u64,
    pub is_active: bool,
}

/// What a consumer's home has granted to a partition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum Credit {
    /// It has granted nothing, and has not been asked.
    #[default]
    None,
    /// The answer is on its way. The consumer keeps its turn until then.
    Asked,
    /// The home has no room, and will grant when it has. The consumer is out of its lines.
    Refused,
    /// This much is left of its last grant.
    Granted { messages: u32, bytes: usize },
    /// The consumer takes no more, ever.
    Ended,
}

/// Names consumers of which only one is active at a time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub enum SingleActive {
    Pattern(Arc<str>),
    Queue(DurableId),
}

/// Its durations are what is left of them, since the successor has a clock of its own.
#[derive(Debug, Deserialize, Serialize)]
pub struct CarriedStreamConsumer {
    pub stream: StreamId,
    pub id: u64,
    /// It tells the consumer from a later one with the same number.
    pub created: Timestamp,
    /// The records that make a consumer which is not in the log.
    pub records: Vec<Vec<u8>>,
    /// When each unacknowledged message is due again.
    pub due: Vec<(u64, Duration)>,
    /// The messages whose dead letters are not stored yet, and whether each was rejected.
    pub given_up: Vec<(u64, bool)>,
    pub pulls: Vec<CarriedPull>,
    /// The ID of the pinned client, since when it is pinned, and for how much longer.
    pub pin: Option<(Arc<str>, Timestamp, Duration)>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct CarriedPull {
    pub inbox: Inbox,
    pub user: Arc<str>,
    pub pull: Pull,
    pub has_had_any: bool,
}
