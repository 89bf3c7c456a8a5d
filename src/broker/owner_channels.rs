//! What a partition's owner in a cluster does when a channel opens or ends, how it keeps up with the catalog, and how it hands over.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use super::state::Broker;
use crate::catalog::Change;
use crate::mesh::{Batch, Registration, ToShard};
use crate::partition::Partition;
use crate::placement::{ShardId, ShardSet};
use crate::routing::SubscriptionKey;

/// A broker in its role as the owner of a cluster's partition.
pub struct AsOwner<'a>(pub &'a mut Broker);

impl AsOwner<'_> {
    pub(super) fn on_joined(&mut self, peer: ShardId) {
        if self.0.cx.is_home(peer) {
            self.0.partition.on_home_joined(&mut self.0.cx, peer);
        }
    }

    pub(super) fn on_lost(&mut self, peer: ShardId) {
        if self.0.cx.is_home(peer) {
            self.registrations_of(peer).iter().for_each(|registration| self.0.unregister(registration));
            self.0.partition.on_home_lost(&mut self.0.cx, peer);
            self.0.probes.forget(peer);
            self.0.watches.reset_windows(&mut self.0.cx);
            // What the cleaning up has had to say to the home belongs to the channel that has ended.
            self.0.drain();
            self.0.cx.mesh.take_for(peer);
        } else {
            self.0.partition.on_owner_lost(&mut self.0.cx, peer);
            self.on_moved(peer);
        }
    }

    pub(super) fn on_moved(&mut self, peer: ShardId) {
        self.0.watches.forget(peer);
        self.0.with_partition(|partition, env| partition.on_owner_gone(env, peer));
    }

    fn registrations_of(&self, home: ShardId) -> Vec<Arc<Registration>> {
        let its = self.0.registrations.range((home, SubscriptionKey(0))..=(home, SubscriptionKey(u32::MAX)));
        its.map(|(_, registration)| registration.clone()).collect()
    }

    /// Lets a new owner give out messages, expire them and send dead letters, now that the homes have registered.
    pub fn start_serving(&mut self) {
        if self.0.partition.is_paused() {
            self.0.with_partition(Partition::start_serving);
            self.0.watches.start(&mut self.0.cx, &mut self.0.routing);
            self.0.drain();
        }
    }

    /// Brings the catalog to `version`, by the changes that the home on this shard has applied.
    ///
    /// The controller's broker is left as it is, since it has applied them first.
    pub fn follow_catalog(&mut self, changes: &[Change], version: u64) {
        if self.0.controller.is_none() {
            self.0.catalog_keeper().follow(changes, version);
            self.0.drain();
        }
    }

    /// Tells the controller which homes may hold a lease. No change is answered before all of them have applied it.
    pub fn set_leased(&mut self, homes: ShardSet) {
        if self.0.catalog_keeper().set_leased(homes) {
            self.0.drain();
        }
    }

    /// Whether the controller has no request left.
    pub fn is_controller_idle(&mut self) -> bool {
        self.0.catalog_keeper().is_controller_idle()
    }

    /// Whether a handover would lose anything that is only in memory.
    pub fn would_lose_by_moving(&self) -> bool {
        self.0.partition.would_lose_by_moving()
    }

    /// Does the part of a handover's saving that needs no pause. Says whether that is done; until then, go on with turns.
    pub fn prepare_handover(&mut self) -> bool {
        self.0.partition.save_early(self.0.cx.now)
    }

    /// Finishes all that is under way, and saves and commits the rest. Call it after each turn once every peer holds its posts.
    ///
    /// At the end it gives each peer's posts for the successor, which carry that peer's subscriptions over. They must
    /// follow the batches that this broker has made so far. Once it has been called, the broker may never serve again.
    pub fn hand_over(&mut self) -> Option<Vec<(ShardId, Batch)>> {
        if !self.0.incoming.is_empty() || self.0.cx.mesh.has_local() || !self.is_controller_idle() {
            return None;
        }
        self.0.partition.start_moving();
        if !self.0.partition.is_moving() {
            return None;
        }
        // The successor probes only the homes that it has sent messages to itself, yet its flushes cover these too.
        let (is_saved, newest) = (self.0.partition.finish_moving(self.0.cx.now), self.0.store().newest_id());
        (self.0.probes.has_all_arrived(&mut self.0.cx.mesh, newest) && is_saved).then(|| self.fronts())
    }

    fn fronts(&mut self) -> Vec<(ShardId, Batch)> {
        let peers = self.0.cx.linked.clone().filter(|&peer| peer != self.0.cx.shard);
        let mut fronts = BTreeMap::from_iter(peers.map(|peer| (peer, Batch::default())));
        let any_home = fronts.keys().copied().find(|&peer| self.0.cx.is_home(peer));
        let flushes = self.0.probes.carry().map(|(home, it)| (Some(home), it));
        let registrations = mem::take(&mut self.0.registrations).into_values();
        for (home, carried) in self.0.partition.carry(self.0.cx.now, registrations).into_iter().chain(flushes) {
            if let Some(front) = home.or(any_home).and_then(|home| fronts.get_mut(&home)) {
                front.push_post(ToShard::Resume(Box::new(carried)).into());
            }
        }
        fronts.into_iter().collect()
    }
}
