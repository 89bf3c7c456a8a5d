//! The settings, durable subscriptions and AMQP's topology. Every shard has a copy, and shard 0 logs it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::setting::Settings;
use super::topology::Topology;
use crate::address::Pattern;

/// Names the backlogs of a durable, of an AMQP queue, or of a queue's *feed*: the messages on their way to it from
/// subjects and channels. It is above 0, and never used again, so that nothing deleted can be taken for something new.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DurableId(pub u64);

impl DurableId {
    /// From here up, an even number is a queue's and the next is its feed's.
    const QUEUES: u64 = 1 << 40;
    /// From here up, the queue is not logged. The boot number keeps its ID from coming again.
    const TRANSIENT: u64 = 1 << 63;

    /// `number` is from the catalog's count.
    pub fn of_durable_queue(number: u64) -> Self {
        Self(Self::QUEUES | number << 1)
    }

    pub fn of_transient_queue(boot: u32, number: u64) -> Self {
        Self(Self::TRANSIENT | u64::from(boot) << 39 | number << 1)
    }

    /// Its number in the catalog's count, if it outlasts a restart.
    pub fn number(self) -> Option<u64> {
        let number = if self.0 < Self::QUEUES { self.0 } else { (self.0 - Self::QUEUES) >> 1 };
        (self.0 < Self::TRANSIENT).then_some(number)
    }

    /// The AMQP queue that it is, or feeds.
    #[inline]
    pub fn queue(self) -> Option<Self> {
        (self.0 >= Self::QUEUES).then_some(Self(self.0 & !1))
    }

    /// Of a queue.
    pub fn feed(self) -> Self {
        Self(self.0 | 1)
    }

    #[inline]
    pub fn is_feed(self) -> bool {
        self.queue().is_some_and(|queue| queue != self)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DurableName {
    pub user: Box<str>,
    pub name: Box<str>,
}

impl DurableName {
    pub const MAX_BYTES: usize = 255;

    pub fn new(user: &str, name: &str) -> Self {
        Self { user: user.into(), name: name.into() }
    }

    pub fn is_valid(&self) -> bool {
        (1..=Self::MAX_BYTES).contains(&self.name.len()) && !self.name.contains(char::is_control)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Durable {
    pub id: DurableId,
    pub name: DurableName,
    pub pattern: Pattern,
}

impl Durable {
    /// The most that it takes in a record.
    pub fn size(&self) -> usize {
        32 + self.name.user.len() + self.name.name.len() + self.pattern.as_str().len()
    }
}

#[derive(Clone, Default)]
pub struct Catalog {
    durables: BTreeMap<DurableId, Arc<Durable>>,
    by_name: BTreeMap<DurableName, DurableId>,
    pub topology: Topology,
    pub settings: Settings,
    /// The highest number that there has been in an ID.
    pub last_id: u64,
    size: usize,
}

impl Catalog {
    pub fn get(&self, id: DurableId) -> Option<&Arc<Durable>> {
        self.durables.get(&id)
    }

    pub fn find(&self, name: &DurableName) -> Option<&Arc<Durable>> {
        self.get(*self.by_name.get(name)?)
    }

    /// In the order of their names.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Arc<Durable>> {
        self.by_name.values().map(|id| &self.durables[id])
    }

    pub fn durables_of(&self, user: &str) -> impl Iterator<Item = &Arc<Durable>> {
        let own = self.by_name.range(DurableName::new(user, "")..).take_while(move |(name, _)| *name.user == *user);
        own.map(|(_, id)| &self.durables[id])
    }

    /// The most that all of it takes in a checkpoint.
    pub fn size(&self) -> usize {
        self.size + self.topology.stored_size + self.settings.size
    }

    /// Whether there is still someone to keep messages for under this ID.
    pub fn has(&self, id: DurableId) -> bool {
        id.queue().map_or(self.get(id).is_some(), |queue| self.topology.queue(queue).is_some())
    }

    pub fn insert(&mut self, durable: Arc<Durable>) {
        if let Some(&replaced) = self.by_name.get(&durable.name) {
            self.remove(replaced);
        }
        self.last_id = self.last_id.max(durable.id.0);
        self.size += durable.size();
        self.by_name.insert(durable.name.clone(), durable.id);
        self.durables.insert(durable.id, durable);
    }

    pub fn remove(&mut self, id: DurableId) {
        if let Some(durable) = self.durables.remove(&id) {
            self.size -= durable.size();
            self.by_name.remove(&durable.name);
        }
    }
}
