//! Puts chunks in order and drops repeats. Chunks arrive out of order when a full backlog has refused some, and twice
//! when a sender resumes.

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

    /// Adds a chunk, and returns whether it is new. Call it only while [`Order::pop`] has nothing.
    pub fn add(&mut self, chunk: Chunk) -> Result<bool, Flaw> {
        if let Some(why) = chunk.cancelled() {
            return Err(Flaw::Cancelled(super::name::shorten(why)));
        }
        match chunk.number.checked_sub(self.next).filter(|_| !self.ahead.contains_key(&chunk.number)) {
            None => Ok(false),
            // The last chunk is sent only once all the others are stored, so a gap before it is a loss.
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
