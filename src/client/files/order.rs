//! Puts chunks in order. They come out of it when a full backlog has refused some, and twice when a sender resumes.

use std::collections::BTreeMap;

use super::chunk::Chunk;
use super::{Flaw, WINDOW};

pub struct Order {
    next: u64,
    ahead: BTreeMap<u64, Chunk>,
}

impl Order {
    pub fn new(next: u64) -> Self {
        Self { next, ahead: BTreeMap::new() }
    }

    /// Call only while [`Order::pop`] has nothing. Says whether the chunk is new.
    pub fn add(&mut self, chunk: Chunk) -> Result<bool, Flaw> {
        if let Some(why) = chunk.cancelled() {
            return Err(Flaw::Cancelled(super::name::shorten(why)));
        }
        match chunk.number.checked_sub(self.next).filter(|_| !self.ahead.contains_key(&chunk.number)) {
            None => Ok(false),
            // The last is sent only once all the others are stored.
            Some(gap) if gap >= WINDOW || gap > 0 && chunk.end => Err(Flaw::Missing(self.next)),
            Some(_) => Ok(self.ahead.insert(chunk.number, chunk).is_none()),
        }
    }

    /// The number of the chunk that is due.
    pub fn next(&self) -> u64 {
        self.next
    }

    pub fn pop(&mut self) -> Option<Chunk> {
        self.ahead.remove(&self.next).inspect(|_| self.next += 1)
    }
}
