//! What the connections of a cluster's home do when a peer is lost or moves, and what they do in case one will be.
//!
//! A connection is *cut off* if it could otherwise see a gap in its own messages, a repeat, or an answer that is not known
//! to be true. The answers that the peer owed are then counted as given, so that nothing waits for them.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use super::connection::{Awaited, PendingRequest, Phase};
use super::publishers::Publishers;
use super::subscription::Subscription;
use super::subscriptions::Home;
use crate::catalog::Queue;
use crate::mesh::{QueueRequest, Snapshot, Source, ToShard};
use crate::placement::{Placement, ShardId, ShardSet};
use crate::routing::{Routing, SubscriptionKey};

/// Borrows the parts of [`super::Connections`] for one call.
pub struct Peers<'a> {
    pub(super) home: Home<'a>,
    pub(super) publishers: &'a mut Publishers,
}

/// Whether `owner` has been sent a subscription's registration, and is not known to have forgotten it.
fn is_registered(it: &Subscription, placement: &Placement, owner: ShardId) -> bool {
    if it.is_ending {
        return it.ends_due.contains(owner);
    }
    it.owners.contains(owner)
        || it.starts_due.contains(owner)
        || it.is_barred && it.registration.owners(placement).contains(owner)
}

/// Gives the queue that `owner` would have deleted if this consumer had been the last to leave it.
///
/// A durable queue stays with its messages when its owner is lost, as it does through a single node's restart.
fn auto_delete_queue(it: &Subscription, owner: ShardId) -> Option<&Arc<Queue>> {
    let Source::Queue(consumer, _) = &it.registration.source else { return None };
    let (queue, has_consumed) = (&consumer.queue, !consumer.is_fetcher && !it.starts_due.contains(owner));
    (has_consumed && queue.is_auto_delete && !queue.is_durable).then_some(queue)
}

impl Peers<'_> {
    /// Cleans up after a partition. What is then left to be sent to it registers the subscriptions that go on.
    pub fn lose_partition(&mut self, routing: &mut Routing, owner: ShardId) {
        self.publishers.disks.forget(self.home.table, owner);
        self.publishers.shared.forget(self.home.cx, owner);
        self.give_up_requests(|awaited| awaited.depends_on(owner));
        self.give_up_flushes(owner);

        let (mut registered, mut left_queues) = (Vec::new(), BTreeMap::new());
        for (index, it) in &self.home.all.slab {
            let is_registered = is_registered(it, &self.home.cx.placement, owner);
            // A named queue's owner has accepted its consumer only for as long as the channel lasted.
            let allows_no_gap = it.registration.snapshot == Some(Snapshot::Asked) || it.registration.queue().is_some();
            if it.starts_due.contains(owner)
                || it.window.as_ref().is_some_and(|window| window.suppliers.contains(owner))
                || is_registered && allows_no_gap && !it.is_ending
            {
                self.home.table.cut_off(it.slot);
            }
            registered.extend(is_registered.then_some(SubscriptionKey(index as u32)));
            if is_registered && let Some(queue) = auto_delete_queue(it, owner) {
                left_queues.insert(queue.id, queue.clone());
            }
        }
        registered.retain(|&key| {
            let goes_on =
                !self.home.all[key].is_ending && self.home.table[self.home.all[key].slot].phase == Phase::Open;
            if !goes_on {
                self.home.end(key, None);
                self.home.on_start(owner, key, Vec::new(), true);
                self.home.on_unregistered(routing, owner, key);
            }
            goes_on
        });
        // The next owner must not be told to forget subscriptions that it has never had.
        self.home.cx.mesh.take_for(owner);
        for key in registered {
            self.home.cx.send(owner, ToShard::Register(self.home.all[key].registration.clone()));
        }
        // The next owner never sees these consumers leave. It takes up the requests only once it serves.
        for queue in left_queues.into_values() {
            self.home.cx.ask_queue(None, queue, QueueRequest::Delete { if_unused: true, if_empty: false });
        }
    }

    pub fn lose_home(&mut self, home: ShardId) {
        self.home.reorder.lose_home(home);
        self.give_up_flushes(home);
    }

    /// Forgets what only the partition's old owner knew.
    pub fn follow_move(&mut self, owner: ShardId) {
        let Home { table, cx, .. } = &mut self.home;
        self.publishers.disks.forget(table, owner);
        for &id in &self.publishers.watched {
            let Some(slot) = table.find_also_removed(id) else { continue };
            let credit = &mut table[slot].publishing.credit;
            if credit.depends_on(owner) {
                credit.release_everywhere(cx);
            }
        }
    }

    fn give_up_flushes(&mut self, peer: ShardId) {
        let Home { table, cx, .. } = &mut self.home;
        for id in self.publishers.watched.clone() {
            let Some(slot) = table.find_also_removed(id) else { continue };
            if !cx.is_home(peer) && table[slot].publishing.credit.depends_on(peer) {
                table.cut_off(slot);
            }
            table[slot].publishing.credit.forget(cx, peer);
            self.publishers.on_flushed(table, cx, id, peer, &ShardSet::default());
        }
    }

    /// Cuts off the connections whose requests are lost.
    pub fn give_up_requests(&mut self, mut is_lost: impl FnMut(&mut Awaited) -> bool) {
        let table = &mut *self.home.table;
        if !mem::take(&mut table.may_have_requests) {
            return;
        }
        for slot in Vec::from_iter(table.slots()) {
            let PendingRequest::Asked(awaited) = &mut table[slot].request else { continue };
            if is_lost(awaited) { table.cut_off(slot) } else { table.may_have_requests = true }
        }
    }

    /// Flushes for every publisher that has something under way, so that a later loss leaves those alone that are idle.
    fn flush_all(&mut self) {
        let Home { table, cx, .. } = &mut self.home;
        self.publishers.watched.retain(|&id| {
            let Some(slot) = table.find_also_removed(id) else { return false };
            let publishing = &mut table[slot].publishing;
            publishing.credit.flush(cx, id);
            publishing.is_watched = publishing.credit.is_under_way();
            publishing.is_watched
        });
    }

    pub fn needs_ticks(&self) -> bool {
        !self.publishers.watched.is_empty() || self.home.reorder.needs_ticks() || self.home.table.may_have_requests
    }

    /// Call it twice a second while it [`Peers::needs_ticks`].
    pub fn tick(&mut self) {
        self.flush_all();
        self.home.reorder.tick(&self.home.cx.linked);
    }

    /// Says whether all that has been published has arrived. Call it in each turn once nothing more is.
    pub fn finish_publishing(&mut self) -> bool {
        self.flush_all();
        self.publishers.shared.finish(self.home.cx) && self.publishers.watched.is_empty()
    }
}
