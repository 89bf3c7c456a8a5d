//! The timer with which a cluster's home gives up what has had no answer for too long.

use std::time::Duration;

use foldhash::HashMap;

use crate::connections::{Awaited, Peers};
use crate::message::ConnectionId;
use crate::time::Time;

const TICK: Duration = Duration::from_millis(500);
/// Requests are reviewed only at every so many ticks, since that looks at every connection.
const TICKS_PER_REVIEW: u64 = 20;

#[derive(Default)]
pub(super) struct HomeTimer {
    /// It is `None` while nothing is under way.
    pub due_at: Option<Time>,
    ticks: u64,
}

impl HomeTimer {
    pub fn run<T>(&mut self, now: Time, mut peers: Peers<'_>, operators: &mut HashMap<ConnectionId, (Awaited, T)>) {
        if self.due_at.take_if(|at| *at <= now).is_some() {
            peers.tick();
            self.ticks += 1;
            if self.ticks.is_multiple_of(TICKS_PER_REVIEW) {
                peers.give_up_requests(Awaited::is_overdue);
                operators.retain(|_, (awaited, _)| !awaited.is_overdue());
            }
        }
        if peers.needs_ticks() || !operators.is_empty() {
            self.due_at.get_or_insert(now + TICK);
        }
    }
}
