//! Logging the steps of the system's clock, so that the next start can tell them from time that has passed.

use super::{Record, Store};
use crate::time::Reading;

/// The most that a reading takes in a record.
const RECORD_BYTES: usize = 32;

impl Store {
    /// Call in every turn, after the disk's results and before anything is kept. A log that lacks the room takes no
    /// messages either, so the reading is always ahead of the first deadline that depends on it.
    #[inline]
    pub fn note_clock(&mut self, reading: Reading) {
        if self.clock.disagrees_with(reading) && self.log.has_bookkeeping_room(RECORD_BYTES) {
            self.commit(Record::Clock(reading));
        }
    }

    /// The reading that a start goes on from.
    pub fn last_reading(stores: &[Self]) -> Reading {
        stores.iter().map(|store| store.clock).max_by_key(|reading| reading.time).unwrap_or_default()
    }
}
