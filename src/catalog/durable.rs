//! Durable subscriptions, and the IDs that name the backlogs of durables and named queues.

use serde::{Deserialize, Serialize};

use crate::address::Pattern;

/// Names the backlogs of a durable, of a named queue, or of a queue's *shovel*, which holds the messages that are on
/// their way to the queue from subjects and channels.
///
/// An ID is above 0 and is never used again, so that nothing deleted can be taken for something new. Its bits are
/// part of the stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct DurableId(pub u64);

impl DurableId {
    /// The backlog in which each partition keeps the messages that are to be routed later. It is in no catalog.
    pub const SCHEDULED: Self = Self(Self::QUEUES - 1);
    /// From here up, an even number is a queue's and the next is its shovel's.
    const QUEUES: u64 = 1 << 40;
    /// From here up, the queue is not logged. The boot number keeps its ID from coming again.
    const TRANSIENT: u64 = 1 << 63;

    /// `number` is from the catalog's count. A cluster logs all its queues, so its transient ones have such IDs too.
    pub fn of_durable_queue(number: u64) -> Self {
        Self(Self::QUEUES | number << 1)
    }

    pub fn of_transient_queue(boot: u32, number: u64) -> Self {
        Self(Self::TRANSIENT | u64::from(boot) << 39 | number << 1)
    }

    /// Gives its number in the catalog's count, if it outlasts a restart.
    pub fn number(self) -> Option<u64> {
        let number = if self.0 < Self::QUEUES { self.0 } else { (self.0 - Self::QUEUES) >> 1 };
        (self.0 < Self::TRANSIENT).then_some(number)
    }

    /// Gives the named queue that it is, or that it is the shovel of.
    #[inline]
    pub fn queue(self) -> Option<Self> {
        (self.0 >= Self::QUEUES).then_some(Self(self.0 & !1))
    }

    /// Gives the shovel of a named queue.
    pub fn shovel(self) -> Self {
        Self(self.0 | 1)
    }

    #[inline]
    pub fn is_shovel(self) -> bool {
        self.queue().is_some_and(|queue| queue != self)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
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

#[derive(Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Durable {
    pub id: DurableId,
    pub name: DurableName,
    pub pattern: Pattern,
}

impl Durable {
    /// The most bytes that it takes in a record.
    pub fn size(&self) -> usize {
        32 + self.name.user.len() + self.name.name.len() + self.pattern.as_str().len()
    }
}
