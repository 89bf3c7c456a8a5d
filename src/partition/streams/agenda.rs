//! Decides which streams and consumers are served in a turn.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};

use crate::catalog::stream::StreamId;
use crate::context::Deadlines;
use crate::context::budget::STEP;
use crate::time::Time;

/// A stream, and one of its consumers unless it is the stream itself that is meant.
pub type Item = (StreamId, Option<u64>);

/// An item in any of its lists may be gone. Serving one for nothing does no harm.
#[derive(Default)]
pub struct Agenda {
    due: VecDeque<Item>,
    is_due: HashSet<Item>,
    /// The items that wait for the disk.
    stalled: Vec<Item>,
    is_stalled: HashSet<Item>,
    timers: Deadlines<Time, Item>,
    timer_of: HashMap<Item, Time>,
}

impl Agenda {
    /// Has the item served at the end of the turn.
    #[inline]
    pub fn wake(&mut self, item: Item) {
        if self.due.back() != Some(&item) && self.is_due.insert(item) {
            self.due.push_back(item);
        }
    }

    /// Has the item served after the disk's next job.
    pub fn stall(&mut self, item: Item) {
        self.stalled.extend(self.is_stalled.insert(item).then_some(item));
    }

    pub fn wake_stalled(&mut self) {
        self.is_stalled.clear();
        std::mem::take(&mut self.stalled).into_iter().for_each(|item| self.wake(item));
    }

    pub fn set_timer(&mut self, item: Item, at: Option<Time>) {
        let old = if let Some(at) = at { self.timer_of.insert(item, at) } else { self.timer_of.remove(&item) };
        self.timers.reset(item, old, at);
    }

    /// Wakes a step's worth of the items whose timers have run out.
    pub fn expire(&mut self, now: Time) {
        for _ in 0..STEP {
            let Some(item) = self.timers.due(now) else { return };
            self.set_timer(item, None);
            self.wake(item);
        }
    }

    pub fn next_due(&mut self) -> Option<Item> {
        self.due.pop_front().inspect(|item| _ = self.is_due.remove(item))
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.timers.next()
    }
}
