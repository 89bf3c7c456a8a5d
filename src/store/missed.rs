//! The counts of transient messages that durables and feeds have had no room for.

use super::{BacklogKey, DurableId, Record, Store};
use crate::log::Room;
use crate::time::Time;

/// The most that one count takes in the log.
pub const RECORD_BYTES: usize = 32;

impl Store {
    #[inline]
    pub fn missed(&self, key: BacklogKey) -> u64 {
        self.backlogs[key.index()].durable().and_then(|id| self.missed.get(&id).copied()).unwrap_or(0)
    }

    /// The record that adds `count` to what is known here, for moving a count from another shard.
    pub fn more_missed(&self, id: DurableId, count: u64) -> Record<'static> {
        Record::Missed(id, self.missed.get(&id).unwrap_or(&0) + count)
    }

    /// Counts one more. The log gets the count each time that it has doubled, so a crash leaves most of it.
    pub fn count_missed(&mut self, now: Time, key: BacklogKey) {
        let Some(id) = self.backlogs[key.index()].durable() else { return };
        let record = self.more_missed(id, 1);
        if (self.missed(key) + 1).is_power_of_two() && self.room_for_counts(now, 1) == Room::Ready {
            self.append(&record);
        }
        self.apply(record, None);
    }

    /// Gives the count, and starts it again from 0.
    pub fn take_missed(&mut self, now: Time, key: BacklogKey) -> u64 {
        let count = self.missed(key);
        if let Some(id) = self.backlogs[key.index()].durable().filter(|_| count > 0) {
            if self.room_for_counts(now, 1) == Room::Ready {
                self.append(&Record::Missed(id, 0));
            }
            self.apply(Record::Missed(id, 0), None);
        }
        count
    }

    /// Logs the exact counts, for a clean stop. Call it until it says anything but `Soon`.
    pub fn save_missed(&mut self, now: Time) -> Room {
        if self.has_saved_missed || self.missed.is_empty() {
            return Room::Ready;
        }
        let room = self.room_for_counts(now, self.missed.len());
        self.has_saved_missed = room != Room::Soon;
        if room == Room::Ready {
            self.missed.clone().into_iter().for_each(|(id, count)| _ = self.append(&Record::Missed(id, count)));
        }
        room
    }

    /// A count is left out rather than owed to the log, since that would hold up acknowledgements on a full disk.
    fn room_for_counts(&mut self, now: Time, counts: usize) -> Room {
        let size = counts * RECORD_BYTES;
        if self.log.has_bookkeeping_room(size) { Room::Ready } else { self.log.room_to_publish(now, size) }
    }
}
