//! What a partition's owner in a cluster does when a channel opens or ends, and how it hands over.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use super::state::Broker;
use crate::mesh::handover::{Carried, CarriedConsumer};
use crate::mesh::{Batch, Registration, ToShard, ToSubscriptions};
use crate::partition::Partition;
use crate::placement::{ShardId, ShardSet};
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

    /// An owner has no publishers of its own, so it is drained once it has passed on all that it has received.
    pub(super) fn advance_owner_stop(&mut self) {
        if self.incoming.is_empty() && self.partition.is_quiet() {
            self.stop.forwarding = ShardSet::default();
        }
    }

    fn registrations_of(&self, home: ShardId) -> Vec<Arc<Registration>> {
        let its = self.registrations.range((home, SubscriptionKey(0))..=(home, SubscriptionKey(u32::MAX)));
        its.map(|(_, registration)| registration.clone()).collect()
    }

    /// Lets a new owner give out messages, expire them and send dead letters, now that the homes have registered.
    pub fn start_serving(&mut self) {
        if self.partition.is_paused() {
            self.with_partition(Partition::start_serving);
            self.watches.start(&mut self.cx, &mut self.routing);
            self.drain();
        }
    }

    /// Whether a handover would lose anything that is only in memory.
    pub fn would_lose_by_moving(&self) -> bool {
        self.partition.would_lose_by_moving()
    }

    /// Does the part of a handover's saving that needs no pause. Says whether that is done; until then, go on with turns.
    pub fn prepare_handover(&mut self) -> bool {
        self.partition.save_early(self.cx.now)
    }

    /// Finishes all that is under way, and saves and commits the rest. Call it after each turn once every peer holds its posts.
    ///
    /// At the end it gives each peer's posts for the successor, which carry that peer's subscriptions over. They must
    /// follow the batches that this broker has made so far. Once it has been called, the broker may never serve again.
    pub fn hand_over(&mut self) -> Option<Vec<(ShardId, Batch)>> {
        if !self.incoming.is_empty() || self.cx.mesh.has_local() || !self.is_controller_idle() {
            return None;
        }
        self.partition.start_moving();
        if !self.partition.is_moving() {
            return None;
        }
        // The successor probes only the homes that it has sent messages to itself, yet its flushes cover these too.
        let (is_saved, newest) = (self.partition.finish_moving(self.cx.now), self.store().newest_id());
        (self.probes.has_all_arrived(&mut self.cx.mesh, newest) && is_saved).then(|| self.fronts())
    }

    fn fronts(&mut self) -> Vec<(ShardId, Batch)> {
        let peers = self.cx.linked.clone().filter(|&peer| peer != self.cx.shard);
        let mut fronts = BTreeMap::from_iter(peers.map(|peer| (peer, Batch::default())));
        let any_home = fronts.keys().copied().find(|&peer| self.cx.is_home(peer));
        let flushes = self.probes.carry().map(|(home, it)| (Some(home), it));
        let registrations = mem::take(&mut self.registrations).into_values();
        for (home, carried) in self.partition.carry(self.cx.now, registrations).into_iter().chain(flushes) {
            if let Some(front) = home.or(any_home).and_then(|home| fronts.get_mut(&home)) {
                front.push_post(ToShard::Resume(Box::new(carried)).into());
            }
        }
        fronts.into_iter().collect()
    }

    /// Takes something that the previous owner has passed on by way of `home`.
    pub(super) fn resume(&mut self, home: ShardId, carried: Carried) {
        match carried {
            Carried::Subscription(registration, consumer) => self.resume_subscription(registration, consumer),
            Carried::Flush(id) => self.probes.ask(home, id),
            other => self.with_partition(|partition, env| partition.resume(env, home, other)),
        }
    }

    fn resume_subscription(&mut self, registration: Arc<Registration>, consumer: Option<CarriedConsumer>) {
        self.cx.budget.spend_on_subscription(registration.weight());
        let ((home, key), subscriber) = (registration.id(), registration.subscriber());
        let routed = subscriber.and_then(|subscriber| self.routing.register(home, key, subscriber));
        // Another user may have claimed the inbox, if the subscription has come after the start.
        if subscriber.is_some() && routed.is_none() {
            return self.cx.send(home, ToSubscriptions::Deleted(key));
        }
        subscriber.into_iter().for_each(|it| self.watches.review(&mut self.cx, &mut self.routing, &it.filter));
        self.registrations.insert((home, key), registration.clone());
        if let Some(consumer) = consumer {
            self.with_partition(|partition, env| partition.resume_subscription(env, (registration, routed), consumer));
        }
    }
}
