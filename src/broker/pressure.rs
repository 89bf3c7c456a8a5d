//! Keeping a shard within its share of the memory budget, and giving memory back after a burst.

use std::cmp::Reverse;
use std::time::Duration;

use foldhash::HashSet;

use super::Broker;
use super::connection::{Eviction, Slot};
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
/// Rough costs, which only serve to tell that a burst is over.
const CONNECTION_BYTES: usize = 1024;
const SUBSCRIPTION_BYTES: usize = 512;
const KEPT_MESSAGE_BYTES: usize = 32;

#[derive(Default)]
pub struct Pressure {
    /// What was still in use after the last relief. There is no more to gain until that has grown.
    unrelieved: usize,
    /// The most in use since memory was last given back, and since the last review.
    peak: usize,
    recent_peak: usize,
    pub review_at: Option<Time>,
    is_burst_over: bool,
}

impl Broker {
    /// Whether much memory has been freed, and has stayed free, since this last said so.
    pub fn is_burst_over(&mut self) -> bool {
        std::mem::take(&mut self.pressure.is_burst_over)
    }

    /// Whether so little of the budget is in use that speed may be bought with it.
    pub fn has_memory_to_spare(&self) -> bool {
        self.connections.meter.used() < self.memory_share() / 4
    }

    fn memory_share(&self) -> usize {
        (self.tuning.limits.memory / self.placement.shard_count()).saturating_sub(self.store.cached_bytes())
    }

    /// Call once a turn.
    pub(super) fn watch_memory(&mut self) {
        let meter = self.connections.meter.clone();
        let share = self.memory_share();
        self.pressure.unrelieved = self.pressure.unrelieved.min(meter.used());
        if meter.used() > share.max(self.pressure.unrelieved + share / 32) {
            self.relieve(share);
            self.pressure.unrelieved = meter.used();
        } else if meter.used() < share / 4 * 3 {
            meter.is_short.set(false);
        }

        let in_use = meter.used()
            + CONNECTION_BYTES * self.connections.len()
            + SUBSCRIPTION_BYTES * self.subscriptions.len()
            + KEPT_MESSAGE_BYTES * self.store.len();
        let pressure = &mut self.pressure;
        pressure.recent_peak = pressure.recent_peak.max(in_use).max(self.connections.take_peak());
        pressure.peak = pressure.peak.max(pressure.recent_peak);
        if pressure.review_at.take_if(|at| *at <= self.now).is_some() {
            if pressure.peak > BURST_BYTES + pressure.recent_peak / 2 * 3 {
                (pressure.peak, pressure.is_burst_over) = (pressure.recent_peak, true);
                self.connections.release_spare();
            }
            pressure.recent_peak = in_use;
            self.connections.age_snapshots();
        }
        if pressure.peak > BURST_BYTES + in_use / 2 * 3 || self.connections.has_snapshots() {
            pressure.review_at.get_or_insert(self.now + REVIEW_EVERY);
        }
    }

    /// Frees memory at the expense of those that are furthest behind: by dropping messages, or else by closing.
    #[cold]
    fn relieve(&mut self, share: usize) {
        self.connections.meter.is_short.set(true);
        let mut relief = Relief { target: share - share / 16, closed: HashSet::default() };
        for time in TIMES_BEHIND {
            let is_behind = |slot| {
                time.is_zero()
                    || self.connections.peek_outbox(slot).behind_since().is_some_and(|since| since + time <= self.now)
            };
            // One that holds much of the share is the cause of the shortage, however lately it fell behind.
            let laggards = self.connections.holders().filter(|&(slot, bytes)| bytes > share / 4 || is_behind(slot));
            self.trim_laggards(laggards.collect(), time.is_zero(), &mut relief);
        }
    }

    /// Lowers an allowance step by step, so that those that hold the most give way first.
    fn trim_laggards(&mut self, mut laggards: Vec<(Slot, usize)>, is_last_resort: bool, relief: &mut Relief) {
        let meter = self.connections.meter.clone();
        laggards.sort_unstable_by_key(|&(slot, bytes)| (Reverse(bytes), slot));
        let Some(&(_, mut level)) = laggards.first() else { return };
        while meter.used() > relief.target && level > MIN_ALLOWANCE {
            level = (level - level / 8).max(MIN_ALLOWANCE);
            let above = &laggards[..laggards.partition_point(|&(_, bytes)| bytes > level)];
            above.iter().for_each(|&(slot, _)| self.connections.trim(slot, level));
            for &(slot, _) in above {
                // What is in transit cannot be dropped, and goes only when nothing else is left.
                let is_fixed = level > MIN_ALLOWANCE || !is_last_resort;
                let fixed = if is_fixed { self.connections.in_transit(slot) } else { 0 };
                let is_above = self.connections.holding(slot).saturating_sub(fixed) > level;
                if meter.used() > relief.target && is_above && relief.closed.insert(slot) {
                    // That much goes when the connection does.
                    relief.target += self.connections.condemn(slot, Eviction::Budget);
                }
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
