//! The IDs that publishers have given their own messages lately.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;

use crate::time::Time;

/// Beyond this many, the oldest are forgotten before their time.
const MAX_KEYS: usize = 400_000;

/// A hash of an ID and of what it is unique within.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub [u8; 16]);

impl Key {
    pub fn new(scope: &[u8], id: &[u8]) -> Self {
        let seed = xxhash_rust::xxh3::xxh3_64(scope);
        Self(xxhash_rust::xxh3::xxh3_128_with_seed(id, seed).to_le_bytes())
    }
}

/// A key, when its message was stored, and how many backlogs took that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sighting {
    pub key: Key,
    pub at: Time,
    pub backlogs: u32,
}

impl Sighting {
    /// The most that it takes in a record.
    pub const BYTES: usize = 32;
}

pub struct Keys {
    window: Duration,
    known: HashMap<Key, (Time, u32)>,
    /// Oldest first.
    order: VecDeque<(Key, Time)>,
}

impl Keys {
    pub fn new(window: Duration) -> Self {
        Self { window, known: HashMap::default(), order: VecDeque::new() }
    }

    /// How many backlogs took the message that had this key within the window.
    pub fn recall(&self, now: Time, key: Key) -> Option<u32> {
        self.known.get(&key).filter(|&&(at, _)| now < at + self.window).map(|&(_, backlogs)| backlogs)
    }

    pub fn note(&mut self, Sighting { key, at, backlogs }: Sighting) {
        if self.known.get(&key).is_none_or(|&(known, _)| known < at) {
            self.known.insert(key, (at, backlogs));
            self.order.push_back((key, at));
            self.expire(at);
        }
    }

    pub fn expire(&mut self, now: Time) {
        while let Some(&(key, at)) = self.order.front()
            && (at + self.window <= now || self.order.len() > MAX_KEYS)
        {
            self.order.pop_front();
            if self.known.get(&key).is_some_and(|&(known, _)| known == at) {
                self.known.remove(&key);
            }
            if self.order.is_empty() {
                *self = Self::new(self.window);
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Sighting> {
        self.order
            .iter()
            .filter_map(|(key, _)| self.known.get(key).map(|&(at, backlogs)| Sighting { key: *key, at, backlogs }))
    }

    /// The most that all of them take in a checkpoint.
    pub fn size(&self) -> usize {
        Sighting::BYTES * self.order.len()
    }
}
