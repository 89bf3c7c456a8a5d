//! Applies committed entries to the store of a copy that does not lead, so that it is ready to take over.

use tracing::error;

use super::history::History;

use crate::log::{Group, Log};
use crate::partition::store::{Holder, Record, Store};

/// About how many bytes are applied in one turn, and how many are read at once.
const STEP_BYTES: u64 = 1024 * 1024;
const READ_BYTES: u64 = 2 * 1024 * 1024;

#[derive(Default)]
pub struct Standby {
    pub applied: u64,
    /// The last term in which the partition had an owner, by the records that have been applied.
    pub last_served: u64,
    /// The entries up to this one have been asked of the disk.
    requested: u64,

    /// The next entry is whole, and has a record that this release cannot read.
    pub is_stuck: bool,
    /// It is kept to save allocations.
    holders: Vec<Holder>,
}

impl Standby {
    /// Starts at the log's start, with a store that is empty.
    pub fn new(history: &History) -> Self {
        Self { applied: history.base.index, ..Self::default() }
    }

    /// Applies a turn's share of the entries up to `committed`. Says whether more could be applied at once.
    pub fn apply(&mut self, store: &mut Store, history: &History, committed: u64) -> bool {
        let stop = history.end_of(self.applied) + STEP_BYTES;
        while self.applied < committed && !self.is_stuck && history.end_of(self.applied) < stop {
            let range = history.range(self.applied + 1..=self.applied + 1);
            let Some((blocks, part)) = store.log.share_entries(range.clone()) else {
                self.requested = self.applied;
                self.read_ahead(&mut store.log, history, committed);
                return false;
            };
            let bytes = &blocks[part];
            let Some(group) = Group::decode(bytes, range.start).filter(|group| group.is_whole(bytes)) else {
                store.log.report_damage(range.start);
                return true;
            };
            // Every copy has the same bytes. If that counted as damage, all the followers would give up their votes.
            if self.apply_group(store, &group, bytes).is_none() {
                error!(
                    position = range.start,
                    "the log has a record that this node cannot read, so it cannot take over; run the same release on all nodes"
                );
                self.is_stuck = true;
                return false;
            }
            self.applied += 1;
        }
        if self.requested > self.applied && history.end_of(self.requested) < stop + READ_BYTES {
            self.read_ahead(&mut store.log, history, committed);
        }
        self.applied < committed && !self.is_stuck
    }

    fn apply_group(&mut self, store: &mut Store, group: &Group, bytes: &[u8]) -> Option<()> {
        for (place, body) in group.records(bytes).filter(|_| !group.holds_members()) {
            let record = Record::decode(body, &mut self.holders)?;

            store.recover(&record, Some(place));
            self.last_served = group.entry?.term;
        }
        Some(())
    }

    /// Reads whole entries, since one that spanned two reads would have to be read again.
    fn read_ahead(&mut self, log: &mut Log, history: &History, committed: u64) {
        if self.requested < committed {
            let last = history.last_within(self.requested + 1, committed, READ_BYTES);
            let range = history.range(self.requested + 1..=last);
            if log.read_ahead(range.start, range.end - range.start) {
                self.requested = last;
            }
        }
    }
}
