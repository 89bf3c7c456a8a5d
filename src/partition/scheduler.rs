//! Holds each backlog's state, and decides which backlogs are served in a turn.

use std::collections::VecDeque;
use std::mem;
use std::ops::{Index, IndexMut};

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::backlog_state::BacklogState;
use super::store::BacklogKey;
use crate::context::Deadlines;
use crate::time::Time;

/// The most bytes of messages that have been given out and have not yet left the partition.
const MAX_PENDING: usize = 8 * 1024 * 1024;
/// What such a message costs beside its payload.
const PENDING_OVERHEAD: usize = 128;
/// The most warnings about backlogs in one second.
const MAX_WARNINGS: u32 = 10;

/// A key in any of its lists may be stale. Serving a backlog for nothing does no harm.
#[derive(Default)]
pub struct Scheduler {
    all: Vec<Option<Scheduled>>,
    due: VecDeque<BacklogKey>,
    /// The backlogs that wait for the disk.
    stalled: IndexSet<BacklogKey, RandomState>,
    /// The backlogs that wait until other backlogs' messages have left.
    crowded_out: IndexSet<BacklogKey, RandomState>,
    timers: Deadlines<Time, BacklogKey>,
    pending_bytes: usize,
    /// The second of the latest warning, and how many there have been in it.
    warnings: (u64, u32),
}

#[derive(Default)]
struct Scheduled {
    state: BacklogState,
    timer: Option<Time>,
    is_due: bool,
}

impl Scheduler {
    pub fn open(&mut self, key: BacklogKey, state: BacklogState) {
        if self.all.len() <= key.index() {
            self.all.resize_with(key.index() + 1, || None);
        }
        self.all[key.index()] = Some(Scheduled { state, ..Scheduled::default() });
    }

    pub fn close(&mut self, key: BacklogKey) {
        self.set_timer(key, None);
        self.all[key.index()] = None;
    }

    pub fn iter(&self) -> impl Iterator<Item = &BacklogState> {
        self.all.iter().flatten().map(|it| &it.state)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut BacklogState> {
        self.all.iter_mut().flatten().map(|it| &mut it.state)
    }

    /// Whether no message is on its way out.
    pub fn is_quiet(&self) -> bool {
        self.pending_bytes == 0
    }

    /// Has the backlog served at the end of the turn.
    #[inline]
    pub fn wake(&mut self, key: BacklogKey) {
        if self.all[key.index()].as_mut().is_some_and(|it| !mem::replace(&mut it.is_due, true)) {
            self.due.push_back(key);
        }
    }

    pub fn next_due(&mut self) -> Option<BacklogKey> {
        let all = &mut self.all;
        std::iter::from_fn(|| self.due.pop_front())
            .find(|key| all[key.index()].as_mut().is_some_and(|it| mem::take(&mut it.is_due)))
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// Has the backlog served after the disk's next job.
    pub fn stall(&mut self, key: BacklogKey) {
        self.stalled.insert(key);
    }

    pub fn wake_stalled(&mut self) {
        while let Some(key) = self.stalled.pop() {
            self.wake(key);
        }
    }

    /// Says whether another message may be given out. If not, the backlog is woken when one may.
    #[inline]
    pub fn has_room(&mut self, key: BacklogKey) -> bool {
        if self.pending_bytes >= MAX_PENDING {
            self.crowded_out.insert(key);
        }
        self.pending_bytes < MAX_PENDING
    }

    #[inline]
    pub fn add_pending(&mut self, len: u32) {
        self.pending_bytes += PENDING_OVERHEAD + len as usize;
    }

    #[inline]
    pub fn remove_pending(&mut self, len: u32) {
        self.pending_bytes -= PENDING_OVERHEAD + len as usize;
        if !self.crowded_out.is_empty() && self.pending_bytes < MAX_PENDING / 2 {
            mem::take(&mut self.crowded_out).into_iter().for_each(|key| self.wake(key));
        }
    }

    /// Says whether to log a warning about a backlog.
    pub fn may_warn(&mut self, key: BacklogKey, now: Time) -> bool {
        let second = now.0 / 1000;
        let count = if self.warnings.0 == second { self.warnings.1 } else { 0 };
        let may = count < MAX_WARNINGS && self[key].warnings.allows(now);
        self.warnings = (second, count + u32::from(may));
        may
    }

    pub fn set_timer(&mut self, key: BacklogKey, at: Option<Time>) {
        let old = mem::replace(&mut self.entry(key).timer, at);
        self.timers.reset(key, old, at);
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.timers.next()
    }

    /// Wakes up to `most` of the backlogs whose timers have run out.
    pub fn expire(&mut self, now: Time, most: usize) {
        for _ in 0..most {
            let Some(key) = self.timers.due(now) else { return };
            self.set_timer(key, None);
            self.wake(key);
        }
    }

    #[inline]
    fn entry(&mut self, key: BacklogKey) -> &mut Scheduled {
        self.all[key.index()].as_mut().expect("the backlog is open")
    }
}

impl Index<BacklogKey> for Scheduler {
    type Output = BacklogState;

    #[inline]
    fn index(&self, key: BacklogKey) -> &BacklogState {
        &self.all[key.index()].as_ref().expect("the backlog is open").state
    }
}

impl IndexMut<BacklogKey> for Scheduler {
    #[inline]
    fn index_mut(&mut self, key: BacklogKey) -> &mut BacklogState {
        &mut self.entry(key).state
    }
}
