//! What a cluster's home does when a channel ends or its clock is put back, and what it has for the owners on its shard.

use super::state::Broker;
use crate::catalog::Change;
use crate::placement::ShardId;

/// A broker in its role as a cluster's home.
pub struct AsHome<'a>(pub &'a mut Broker);

impl AsHome<'_> {
    pub(super) fn on_lost(&mut self, peer: ShardId) {
        if self.0.cx.is_home(peer) {
            return self.0.connections.peers(&mut self.0.cx).lose_home(peer);
        }
        for publisher in self.0.joins.lose(peer) {
            self.0.operators.remove(&publisher);
            self.0
                .connections
                .table
                .find(publisher)
                .into_iter()
                .for_each(|slot| self.0.connections.table.cut_off(slot));
        }
        self.0.operators.retain(|_, (awaited, _)| !awaited.depends_on(peer));
        self.forget_returned_requests();
        self.0.connections.peers(&mut self.0.cx).lose_partition(&mut self.0.routing, peer);
    }

    pub(super) fn on_moved(&mut self, peer: ShardId) {
        self.forget_returned_requests();
        self.0.connections.peers(&mut self.0.cx).follow_move(peer);
    }

    /// The next owner tags requests from the start again, and an old count could pass for "no responders".
    fn forget_returned_requests(&mut self) {
        self.0.requests = Default::default();
    }

    /// Takes the changes that it has applied since the last call. Its catalog's version may grow without any.
    pub fn take_applied_changes(&mut self) -> Vec<Change> {
        self.0.catalog_sync.take_for_owners()
    }

    /// Call it when a home's clock has been put back, which would leave its timers far ahead.
    pub fn restart_timers(&mut self) {
        for timer in [&mut self.0.home_timer.due_at, &mut self.0.connections.pressure.review_at] {
            *timer = timer.map(|_| self.0.cx.now);
        }
    }
}
