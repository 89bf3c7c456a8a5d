//! Where each stored message is. It is stored once, however many backlogs hold it.

use super::backlog::BacklogKey;
use crate::log::Place;

/// It takes 20 bytes. With the 4 of its ID, and 4 in each backlog, that is all that a waiting message costs in memory.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub struct Body {
    position: u64,
    /// The size of the record, which is 0 for a transient message that is only in memory.
    size: u32,
    /// The length of the payload.
    pub len: u32,
    /// How many durables hold it, or else [`Body::SUBJECT`] and the key of its subject's queue.
    holders: u32,
}

impl Body {
    const SUBJECT: u32 = 1 << 31;

    pub fn new(len: u32) -> Self {
        Self { position: 0, size: 0, len, holders: 0 }
    }

    #[inline]
    pub fn place(&self) -> Option<Place> {
        (self.size > 0).then_some(Place { position: self.position, size: self.size })
    }

    pub fn move_to(&mut self, place: Place) {
        (self.position, self.size) = (place.position, place.size);
    }

    /// Gives the subject's queue that holds it, if it is a queue message.
    #[inline]
    pub fn queue(&self) -> Option<BacklogKey> {
        (self.holders & Self::SUBJECT != 0).then_some(BacklogKey(self.holders & !Self::SUBJECT))
    }

    #[inline]
    pub fn add_holder(&mut self, is_durable: bool, key: BacklogKey) {
        self.holders = if is_durable { self.holders + 1 } else { Self::SUBJECT | key.0 };
    }

    /// Says whether that was the last holder.
    #[inline]
    pub fn remove_holder(&mut self) -> bool {
        self.holders = if self.queue().is_some() { 0 } else { self.holders - 1 };
        self.holders == 0
    }
}
