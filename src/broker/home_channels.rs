//! What a cluster's home does when a channel ends, the timer that it needs for that, and how it stops.

use std::time::Duration;

use super::state::Broker;
use crate::connections::Awaited;
use crate::placement::{ShardId, ShardSet};

const TICK: Duration = Duration::from_millis(500);
/// Requests are reviewed only at every so many ticks, since that looks at every connection.
const TICKS_PER_REVIEW: u64 = 20;

impl Broker {
    pub(super) fn home_loses(&mut self, peer: ShardId) {
        if self.cx.is_home(peer) {
            return self.connections.peers(&mut self.cx).lose_home(peer);
        }
        for publisher in self.joins.lose(peer) {
            self.operators.remove(&publisher);
            self.connections.table.find(publisher).into_iter().for_each(|slot| self.connections.table.cut_off(slot));
        }
        self.operators.retain(|_, (awaited, _)| !awaited.depends_on(peer));
        self.forget_returned_requests();
        self.connections.peers(&mut self.cx).lose_partition(&mut self.routing, peer);
    }

    pub(super) fn home_follows_move(&mut self, peer: ShardId) {
        self.forget_returned_requests();
        self.connections.peers(&mut self.cx).follow_move(peer);
    }

    /// The next owner tags requests from the start again, and an old count could pass for "no responders".
    fn forget_returned_requests(&mut self) {
        self.requests = Default::default();
    }

    /// Runs the home's timer, which rests while nothing is under way.
    pub(super) fn tick_home(&mut self) {
        let (now, mut peers) = (self.cx.now, self.connections.peers(&mut self.cx));
        if self.tick_at.take_if(|at| *at <= now).is_some() {
            peers.tick();
            self.ticks += 1;
            if self.ticks.is_multiple_of(TICKS_PER_REVIEW) {
                peers.give_up_requests(Awaited::is_overdue);
                self.operators.retain(|_, (awaited, _)| !awaited.is_overdue());
            }
        }
        if peers.needs_ticks() || !self.operators.is_empty() {
            self.tick_at.get_or_insert(now + TICK);
        }
    }

    /// Call it when a home's clock has been put back, which would leave its timers far ahead.
    pub fn restart_timers(&mut self) {
        for timer in [&mut self.tick_at, &mut self.connections.pressure.review_at] {
            *timer = timer.map(|_| self.cx.now);
        }
    }

    /// A home is drained once all that its connections have published has arrived and been answered.
    pub(super) fn advance_home_stop(&mut self) {
        if !self.is_drained() && self.connections.peers(&mut self.cx).finish_publishing() && self.joins.is_empty() {
            self.stop.forwarding = ShardSet::default();
        }
    }

    /// Whether some subscription of this shard's may still be known to an owner.
    pub fn has_subscriptions(&self) -> bool {
        self.connections.subscriptions.count() > 0
    }
}
