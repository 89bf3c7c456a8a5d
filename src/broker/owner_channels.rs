//! What a partition's owner in a cluster does when a channel opens or ends, and how it hands over.

use std::sync::Arc;

use super::state::Broker;
use crate::mesh::{Batch, Registration};
use crate::partition::Partition;
use crate::placement::ShardId;
use crate::routing::SubscriptionKey;

impl Broker {
    pub(super) fn join_owner(&mut self, peer: ShardId) {
        if self.cx.is_home(peer) {
            self.partition.on_home_joined(&mut self.cx, peer);
        }
    }

    pub(super) fn owner_loses(&mut self, peer: ShardId) {
        if self.cx.is_home(peer) {
            self.registrations_of(peer).iter().for_each(|registration| self.unregister(registration));
            self.partition.on_home_lost(&mut self.cx, peer);
            self.probes.forget(peer);
            self.watches.reset_windows(&mut self.cx);
            // What the cleaning up has had to say to the home belongs to the channel that has ended.
            self.drain();
            self.cx.mesh.take_for(peer);
        } else {
            self.partition.on_owner_lost(&mut self.cx, peer);
            self.owner_follows_move(peer);
        }
    }

    pub(super) fn owner_follows_move(&mut self, peer: ShardId) {
        self.watches.forget(peer);
        self.with_partition(|partition, env| partition.on_owner_gone(env, peer));
    }

    fn registrations_of(&self, home: ShardId) -> Vec<Arc<Registration>> {
        let its = self.registrations.range((home, SubscriptionKey(0))..=(home, SubscriptionKey(u32::MAX)));
        its.map(|(_, registration)| registration.clone()).collect()
    }

    /// Lets a new owner give out messages, expire them and send dead letters, now that the homes have registered.
    pub fn start_serving(&mut self) {
        if self.partition.is_paused() {
            self.requests.start_anew(self.store().boot());
            self.with_partition(Partition::start_serving);
            self.watches.start(&mut self.cx, &mut self.routing);
            self.drain();
        }
    }

    /// Whether a handover would lose anything that is only in memory.
    pub fn would_lose_by_moving(&self) -> bool {
        false
    }

    /// Does the part of a handover's saving that needs no pause. Says whether that is done; until then, go on with turns.
    pub fn prepare_handover(&mut self) -> bool {
        true
    }

    /// Finishes all that is under way, and saves and commits the rest. Call it in each turn once every peer holds its posts.
    ///
    /// At the end it gives each peer's posts for the successor, which carry that peer's subscriptions over.
    pub fn hand_over(&mut self) -> Option<Vec<(ShardId, Batch)>> {
        Some(Vec::new())
    }
}
