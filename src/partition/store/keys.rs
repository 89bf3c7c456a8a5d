//! Remembers the IDs that publishers have lately given their own messages, so that a repeat is stored only once.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;

use crate::context::budget::STEP;
use crate::message::stored::DedupeKey;
use crate::time::Time;

/// Beyond this many, the oldest are forgotten before their time.
const MAX_KEYS: usize = 400_000;

/// A key, the time from which its window runs, and what became of its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sighting {
    pub key: DedupeKey,
    pub at: Time,
    /// It is how many backlogs took the message, or its number in a stream.
    pub outcome: u64,
}

impl Sighting {
    /// The most that it takes in a record.
    pub const BYTES: usize = 36;
}

pub struct Keys {
    window: Duration,
    known: HashMap<DedupeKey, (Time, u64)>,
    /// The oldest comes first.
    order: VecDeque<(DedupeKey, Time)>,
    /// How many keys have left `order`, so that a checkpoint can keep its place in it.
    expired: usize,
    /// No key is forgotten for its age before this time.
    pub kept_until: Time,
}

impl Keys {
    pub fn new(window: Duration) -> Self {
        Self { window, known: HashMap::default(), order: VecDeque::new(), expired: 0, kept_until: Time(0) }
    }

    /// Gives the outcome of the message that had this key within the window.
    pub fn recall(&self, now: Time, key: DedupeKey) -> Option<u64> {
        self.known.get(&key).filter(|&&(at, _)| now < at + self.window).map(|&(_, outcome)| outcome)
    }

    /// Adds a key, and forgets some that are too many or whose time was up by `now`.
    pub fn note(&mut self, Sighting { key, at, outcome }: Sighting, now: Time) {
        if self.known.get(&key).is_none_or(|&(known, _)| known < at) {
            self.known.insert(key, (at, outcome));
            self.order.push_back((key, at));
            self.expire(now);
        }
    }

    /// Forgets some of the keys whose time is up. [`Keys::recall`] does not depend on that.
    pub fn expire(&mut self, now: Time) {
        for _ in 0..STEP {
            let is_over = self.order.len() > MAX_KEYS;
            let Some(&(key, at)) =
                self.order.front().filter(|(_, at)| is_over || self.kept_until.max(*at + self.window) <= now)
            else {
                return;
            };
            self.order.pop_front();
            self.expired += 1;
            if self.known.get(&key).is_some_and(|&(known, _)| known == at) {
                self.known.remove(&key);
            }
            if self.order.is_empty() {
                *self = Self { expired: self.expired, ..Self::new(self.window) };
            }
        }
    }

    /// Gives the numbers of the keys that are known now. A key keeps its number.
    pub fn numbers(&self) -> std::ops::Range<usize> {
        self.expired..self.expired + self.order.len()
    }

    pub fn get(&self, number: usize) -> Option<Sighting> {
        let &(key, _) = self.order.get(number.checked_sub(self.expired)?)?;
        self.known.get(&key).map(|&(at, outcome)| Sighting { key, at, outcome })
    }

    /// The most that all of them take in a checkpoint.
    pub fn size(&self) -> usize {
        Sighting::BYTES * self.order.len()
    }
}
