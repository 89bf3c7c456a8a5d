//! Keeping a shard within its share of the memory budget, and giving memory back after a burst.

use std::cmp::Reverse;
use std::time::Duration;

use foldhash::HashSet;

use super::connection::{Eviction, Slot};
use super::table::Table;
use crate::time::Time;

/// No outbox is trimmed below this. If that is not enough, connections are closed.
const MIN_ALLOWANCE: usize = 8 * 1024;
/// Receivers that have been behind for the first of these times are trimmed first, and for the next only if that is not
/// enough. A healthy receiver in a burst may hold more than each of a thousand that have stopped reading.
const TIMES_BEHIND: [Duration; 3] = [Duration::from_secs(1), Duration::from_millis(100), Duration::ZERO];
/// How often to look whether a burst is over.
const REVIEW_EVERY: Duration = Duration::from_secs(1);
/// Less than this is not worth giving back.
const BURST_BYTES: usize = 4 * 1024 * 1024;
/// This rough cost only serves to tell that a burst is over.
const CONNECTION_BYTES: usize = 1024;

#[derive(Default)]
pub struct Pressure {
    /// What was still in use after the last relief. There is no more to gain until that has grown.
    unrelieved: usize,
    /// The most in use since memory was last given back, and since the last review.
    peak: usize,
    recent_peak: usize,
    /// When it next looks whether a burst is over, which needs a turn.
    pub review_at: Option<Time>,
    is_burst_over: bool,
    /// So little of the budget was in use in the last turn that speed may be bought with it.
    pub has_spare: bool,
}

impl Pressure {
    /// Whether much memory has been freed, and has stayed free, since this last said so.
    pub fn is_burst_over(&mut self) -> bool {
        std::mem::take(&mut self.is_burst_over)
    }

    /// Keeps the outboxes within `share` bytes. `others` is the memory in use for other things. Call it once a turn.
    pub(super) fn watch(&mut self, table: &mut Table, now: Time, share: usize, others: usize) {
        let meter = table.meter.clone();
        self.unrelieved = self.unrelieved.min(meter.used());
        if meter.used() > share.max(self.unrelieved + share / 32) {
            relieve(table, now, share);
            self.unrelieved = meter.used();
        } else if meter.used() < share / 4 * 3 {
            meter.is_short.set(false);
        }
        self.has_spare = meter.used() < share / 4;

        let in_use = meter.used() + CONNECTION_BYTES * table.count() + others;
        self.recent_peak = self.recent_peak.max(in_use).max(std::mem::take(&mut table.peak));
        self.peak = self.peak.max(self.recent_peak);
        if self.review_at.take_if(|at| *at <= now).is_some() {
            if self.peak > BURST_BYTES + self.recent_peak / 2 * 3 {
                (self.peak, self.is_burst_over) = (self.recent_peak, true);
                table.release_spare();
            }
            self.recent_peak = in_use;
            table.age_snapshots();
        }
        if self.peak > BURST_BYTES + in_use / 2 * 3 || !table.joining.is_empty() {
            self.review_at.get_or_insert(now + REVIEW_EVERY);
        }
    }
}

/// Gives all the memory that a connection keeps from being freed, whether it shares that or not.
fn holding(table: &Table, slot: Slot) -> usize {
    table.in_transit(slot) + table.outbox(slot).queued_bytes()
}

/// Frees memory at the expense of those that are furthest behind: by dropping messages, or else by closing.
#[cold]
fn relieve(table: &mut Table, now: Time, share: usize) {
    table.meter.is_short.set(true);
    let mut relief = Relief { target: share - share / 16, closed: HashSet::default() };
    for time in TIMES_BEHIND {
        let is_behind = |slot| time.is_zero() || table.outbox(slot).behind_since().is_some_and(|at| at + time <= now);
        let holders = table.slots().map(|slot| (slot, holding(table, slot)));
        // One that holds much of the share is the cause of the shortage, however lately it fell behind.
        let laggards = holders.filter(|&(slot, bytes)| bytes > share / 4 || bytes > 0 && is_behind(slot)).collect();
        trim_laggards(table, laggards, time.is_zero(), &mut relief);
    }
}

/// Lowers an allowance step by step, so that those that hold the most give way first.
fn trim_laggards(table: &mut Table, mut laggards: Vec<(Slot, usize)>, is_last_resort: bool, relief: &mut Relief) {
    laggards.sort_unstable_by_key(|&(slot, bytes)| (Reverse(bytes), slot));
    let Some(&(_, mut level)) = laggards.first() else { return };
    while table.meter.used() > relief.target && level > MIN_ALLOWANCE {
        level = (level - level / 8).max(MIN_ALLOWANCE);
        let above = &laggards[..laggards.partition_point(|&(_, bytes)| bytes > level)];
        above.iter().for_each(|&(slot, _)| table.outbox_mut(slot).trim(level));
        for &(slot, _) in above {
            // What is in transit cannot be dropped, and goes only when nothing else is left.
            let fixed = if level > MIN_ALLOWANCE || !is_last_resort { table.in_transit(slot) } else { 0 };
            if table.meter.used() > relief.target && holding(table, slot) - fixed > level && relief.closed.insert(slot)
            {
                table.evict(slot, Eviction::Budget);
                // This much more goes when the connection does.
                relief.target += table.in_transit(slot);
            }
        }
    }
}

/// The progress of one attempt to free memory.
struct Relief {
    /// How many bytes may stay in use.
    target: usize,
    closed: HashSet<Slot>,
}
