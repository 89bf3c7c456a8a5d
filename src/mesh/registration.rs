//! What the owners of a subscription are told of it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::catalog::{DurableId, Queue, ReadFilter, ReadFrom, Requester};
use crate::message::ClientId;
use crate::placement::{Placement, ShardId, ShardSet};
use crate::routing::{Subscriber, SubscriptionKey, weight};

/// Names a subscription on every shard, by its home and its key there.
pub type SubscriptionId = (ShardId, SubscriptionKey);

#[derive(Debug, Deserialize, Serialize)]
pub struct Registration {
    pub home: ShardId,
    pub key: SubscriptionKey,
    pub source: Source,
    /// The durable or the named queue that it takes messages from.
    pub durable: Option<DurableId>,
    pub is_single_active: bool,
    /// It lets a client's new connection replace the subscription of its old one, whose epoch is lower.
    pub lineage: Option<Box<(Lineage, u32)>>,
    pub snapshot: Option<Snapshot>,
}

/// Names one subscription of a client, through all the client's connections.
pub type Lineage = (ClientId, Option<DurableId>, Box<[u8]>);

#[derive(Debug, Deserialize, Serialize)]
pub enum Source {
    Filter(Subscriber),
    /// The requester waits to hear whether the queue's owner accepts the consumer.
    Queue(QueueConsumer, Requester),
}

#[derive(Debug, Deserialize, Serialize)]
pub struct QueueConsumer {
    pub queue: Arc<Queue>,
    /// It takes a message only when it asks for one, and does not count as a consumer.
    pub is_fetcher: bool,
    pub is_exclusive: bool,
    /// A consumer gets messages only while none with a higher priority has room.
    pub priority: i16,
    /// Where it starts and what it takes, which matters only for a stream queue.
    pub reads: (ReadFrom, ReadFilter),
}

/// Which last values a subscription starts with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Snapshot {
    /// It gets the values that policies send to every subscriber.
    Offered,
    /// It gets all the values that match, and then a notice of their end.
    Asked,
}

impl Registration {
    pub fn id(&self) -> SubscriptionId {
        (self.home, self.key)
    }

    #[inline]
    pub fn subscriber(&self) -> Option<&Subscriber> {
        if let Source::Filter(subscriber) = &self.source { Some(subscriber) } else { None }
    }

    pub fn queue(&self) -> Option<&Arc<Queue>> {
        if let Source::Queue(consumer, _) = &self.source { Some(&consumer.queue) } else { None }
    }

    pub fn owners(&self, placement: &Placement) -> ShardSet {
        match &self.source {
            Source::Filter(subscriber) => placement.owners(&subscriber.filter),
            Source::Queue(consumer, _) => ShardSet::from_iter([consumer.queue.resource.owner(placement)]),
        }
    }

    pub fn weight(&self) -> usize {
        self.subscriber().map_or(1, |subscriber| weight(&subscriber.filter))
    }
}
