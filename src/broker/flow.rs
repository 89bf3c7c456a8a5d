//! What an owner knows of each backlog beside its messages, and which backlogs need attention.

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use super::amqp::QueueFlow;
use super::survey::Rate;
use super::takers::{Seat, TakerKey};
use crate::config::Rules;
use crate::log::Place;
use crate::store::{BacklogKey, MessageId};
use crate::time::Time;

/// The most bytes of messages that have been given out and have not yet left the shard.
const MAX_DEPARTING: usize = 8 * 1024 * 1024;
/// What a departure costs beside its payload.
const DEPARTURE_OVERHEAD: usize = 128;

#[derive(Default)]
pub struct Flow {
    pub rules: Rules,
    pub amqp: Option<Box<QueueFlow>>,
    pub departures: VecDeque<Departure>,
    /// How many have been taken from their front.
    pub departed: u64,
    /// Its places in line for a taker.
    pub waits: Vec<Seat>,
    /// When to look for deliveries that have timed out.
    pub timeouts_at: Option<Time>,
    /// When to try again with dead letters, after one was refused.
    pub burials_at: Option<Time>,
    /// Whether the log has said that it drops dead letters from a cycle, and that it drops some that have no queue.
    pub has_logged_cycle: bool,
    pub has_logged_unroutable: bool,
    /// If it is a durable's.
    pub subscribers: usize,
    pub arrivals: Rate,
    pub removals: Rate,
    /// The log says nothing more about the backlog until then.
    quiet_until: Time,
    timer: Option<Time>,
    is_due: bool,
    is_stalled: bool,
    is_crowded_out: bool,
}

impl Flow {
    #[inline]
    pub fn is_feed(&self) -> bool {
        self.amqp.as_ref().is_some_and(|amqp| amqp.is_feed)
    }

    #[inline]
    pub fn pop_departure(&mut self) {
        self.departures.pop_front();
        self.departed += 1;
    }
}

/// A message that leaves once its count is committed and its body is in memory.
#[derive(Clone, Copy)]
pub struct Departure {
    pub id: MessageId,
    pub place: Option<Place>,
    pub len: u32,
    /// With its serial number.
    pub taker: (TakerKey, u64),
    /// The position in the log that it waits for.
    pub position: u64,
}

/// A key in any of these lists may be stale. Serving a backlog for nothing does no harm.
#[derive(Default)]
pub struct Flows {
    all: Vec<Option<Flow>>,
    due: VecDeque<BacklogKey>,
    /// Those that wait for the disk.
    stalled: Vec<BacklogKey>,
    /// Those that wait for others' departures.
    crowded_out: Vec<BacklogKey>,
    timers: BTreeSet<(Time, BacklogKey)>,
    departing: usize,
    /// The second of the latest warning about any backlog, and how many there have been in it.
    warnings: (u64, u32),
}

impl Flows {
    pub fn open(&mut self, key: BacklogKey, amqp: Option<Box<QueueFlow>>) {
        if self.all.len() <= key.index() {
            self.all.resize_with(key.index() + 1, || None);
        }
        self.all[key.index()] = Some(Flow { amqp, ..Flow::default() });
    }

    pub fn close(&mut self, key: BacklogKey) -> Flow {
        self.set_timer(key, None);
        self.all[key.index()].take().expect("the backlog is open")
    }

    pub fn is_open(&self, key: BacklogKey) -> bool {
        self.all.get(key.index()).is_some_and(Option::is_some)
    }

    /// Whether no message is on its way out.
    pub fn is_quiet(&self) -> bool {
        self.departing == 0
    }

    /// Has the backlog served at the end of the turn.
    #[inline]
    pub fn wake(&mut self, key: BacklogKey) {
        if self.all[key.index()].as_mut().is_some_and(|flow| !mem::replace(&mut flow.is_due, true)) {
            self.due.push_back(key);
        }
    }

    pub fn next_due(&mut self) -> Option<BacklogKey> {
        std::iter::from_fn(|| self.due.pop_front())
            .find(|key| self.all[key.index()].as_mut().is_some_and(|flow| mem::take(&mut flow.is_due)))
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn stall(&mut self, key: BacklogKey) {
        if !mem::replace(&mut self[key].is_stalled, true) {
            self.stalled.push(key);
        }
    }

    pub fn wake_stalled(&mut self) {
        while let Some(key) = self.stalled.pop() {
            if let Some(flow) = &mut self.all[key.index()] {
                flow.is_stalled = false;
            }
            self.wake(key);
        }
    }

    /// Says whether another message may depart. If not, the backlog is woken when one may.
    #[inline]
    pub fn may_depart(&mut self, key: BacklogKey) -> bool {
        if self.departing >= MAX_DEPARTING && !mem::replace(&mut self[key].is_crowded_out, true) {
            self.crowded_out.push(key);
        }
        self.departing < MAX_DEPARTING
    }

    #[inline]
    pub fn start_departure(&mut self, len: u32) {
        self.departing += DEPARTURE_OVERHEAD + len as usize;
    }

    #[inline]
    pub fn end_departure(&mut self, len: u32) {
        self.departing -= DEPARTURE_OVERHEAD + len as usize;
        if !self.crowded_out.is_empty() && self.departing < MAX_DEPARTING / 2 {
            for key in mem::take(&mut self.crowded_out) {
                if let Some(flow) = &mut self.all[key.index()] {
                    flow.is_crowded_out = false;
                }
                self.wake(key);
            }
        }
    }

    /// Says whether to log a warning about a backlog: once a minute for each, and ten a second for all together.
    pub fn may_warn(&mut self, key: BacklogKey, now: Time) -> bool {
        let second = now.0 / 1000;
        let count = if self.warnings.0 == second { self.warnings.1 } else { 0 };
        let may = count < 10 && self[key].quiet_until <= now;
        if may {
            (self.warnings, self[key].quiet_until) = ((second, count + 1), now + Duration::from_secs(60));
        }
        may
    }

    pub fn set_timer(&mut self, key: BacklogKey, at: Option<Time>) {
        let old = mem::replace(&mut self[key].timer, at);
        if old != at {
            if let Some(old) = old {
                self.timers.remove(&(old, key));
            }
            self.timers.extend(at.map(|at| (at, key)));
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.timers.first().map(|&(at, _)| at)
    }

    pub fn expire(&mut self, now: Time) {
        while let Some(&(_, key)) = self.timers.first().filter(|&&(at, _)| at <= now) {
            self.set_timer(key, None);
            self.wake(key);
        }
    }
}

impl Index<BacklogKey> for Flows {
    type Output = Flow;

    #[inline]
    fn index(&self, key: BacklogKey) -> &Flow {
        self.all[key.index()].as_ref().expect("the backlog is open")
    }
}

impl IndexMut<BacklogKey> for Flows {
    #[inline]
    fn index_mut(&mut self, key: BacklogKey) -> &mut Flow {
        self.all[key.index()].as_mut().expect("the backlog is open")
    }
}
