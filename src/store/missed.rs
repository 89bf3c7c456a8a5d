//! The counts of transient messages that durables and feeds have had no room for.

use super::{BacklogKey, DurableId, Record, Store};

impl Store {
    #[inline]
    pub fn missed(&self, key: BacklogKey) -> u64 {
        self.backlogs[key.index()].durable().and_then(|id| self.missed.get(&id).copied()).unwrap_or(0)
    }

    /// The record that adds `count` to what is known here, for moving a count from another shard.
    pub fn more_missed(&self, id: DurableId, count: u64) -> Record<'static> {
        Record::Missed(id, self.missed.get(&id).unwrap_or(&0) + count)
    }

    /// Counts one more. The log gets the count each time that it has doubled, so a crash leaves at least half of it.
    pub fn count_missed(&mut self, key: BacklogKey) {
        let Some(id) = self.backlogs[key.index()].durable() else { return };
        let record = self.more_missed(id, 1);
        if (self.missed(key) + 1).is_power_of_two() {
            self.append_in_time(&record);
        }
        self.apply(record, None);
    }

    /// Gives the count, and starts it again from 0.
    pub fn take_missed(&mut self, key: BacklogKey) -> u64 {
        let count = self.missed(key);
        if let Some(id) = self.backlogs[key.index()].durable().filter(|_| count > 0) {
            self.commit_in_time(Record::Missed(id, 0));
        }
        count
    }

    /// Logs the exact counts, for a clean stop.
    pub fn save_missed(&mut self) {
        if !std::mem::replace(&mut self.has_saved_missed, true) {
            self.missed.clone().into_iter().for_each(|(id, count)| self.append_in_time(&Record::Missed(id, count)));
        }
    }
}
