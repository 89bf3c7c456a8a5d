//! Ending subscriptions. One is forgotten once each owner's marker has come, and it has nothing left to settle.

use std::mem;

use super::connection::Slot;
use super::errand::Reply;
use super::interest::Interest;
use super::mesh::Control;
use super::outbox::Notice;
use super::placement::ShardId;
use super::subscription::{Subscription, SubscriptionKey};
use super::{Broker, Wait};
use crate::message::Verdict;
use crate::store::DurableId;

impl Broker {
    /// Ends a subscription, if there is one. [`Notice::Unsubscribed`] follows its last message.
    ///
    /// It may still settle the messages that it has, and its label stays in use until it has.
    pub fn unsubscribe(&mut self, slot: Slot, label: &[u8]) {
        self.connections.budget.spend_on_subscription(1);
        let connection = &mut self.connections[slot];
        let Some((label, key)) = connection.subscriptions.remove_entry(label) else {
            return self.connections.outbox(slot).notify(&label.into(), Notice::Unsubscribed);
        };
        connection.ending.insert(key);
        connection.stopping += 1;
        if self.subscriptions[key.index()].is_settled_by_session() {
            connection.settling.insert(label.clone(), key);
        }
        self.connections.outbox(slot).drop_snapshots(Some(&label));
        self.unregister(key);
    }

    /// Call before [`Broker::unsubscribe`], if its notice must not overtake that of an earlier one with this label.
    pub fn admit_unsubscribe(&mut self, slot: Slot, label: &[u8]) -> Result<(), Wait> {
        let connection = &self.connections[slot];
        if connection.stopping == 0 || connection.subscriptions.contains_key(label) {
            Ok(())
        } else {
            Err(self.wait(slot))
        }
    }

    /// Returns all that a subscription has not settled, with this verdict, and takes no more. Then unsubscribe.
    pub fn give_back(&mut self, slot: Slot, label: &[u8], verdict: Verdict) {
        let connection = &self.connections[slot];
        let Some(&key) = connection.subscriptions.get(label).or_else(|| connection.settling.get(label)) else { return };
        for owner in self.abandon(key, verdict) {
            self.charge_for_verdicts(slot, owner, 0);
        }
        self.free_if_done(key);
    }

    /// Ends a subscription once it has had `max` messages in all, which may be now.
    pub fn unsubscribe_after(&mut self, slot: Slot, label: &[u8], max: u64) -> Result<(), Wait> {
        if max > 0 {
            // The connection's own earlier messages are due to it, whatever the maximum.
            self.flush(slot)?;
        }
        match self.connections[slot].subscriptions.get(label).map(|key| &mut self.subscriptions[key.index()]) {
            Some(subscription) if subscription.delivered < max => subscription.max = max,
            _ => self.unsubscribe(slot, label),
        }
        Ok(())
    }

    #[cold]
    pub(super) fn end_used_up(&mut self) {
        while let Some(key) = self.connections.used_up.pop() {
            let Subscription { connection, label, .. } = &self.subscriptions[key.index()];
            if let Some(slot) = connection.filter(|&slot| !self.connections[slot].ending.contains(&key)) {
                self.unsubscribe(slot, &label.clone());
            }
        }
    }

    /// Ends all of a connection's subscriptions at once, and without notice. Its exclusive queues go too.
    pub fn unsubscribe_all(&mut self, slot: Slot) {
        self.release_queues(slot);
        let connection = &mut self.connections[slot];
        let live = mem::take(&mut connection.subscriptions).into_values().map(|key| (key, true));
        let mut keys: Vec<_> =
            live.chain(mem::take(&mut connection.ending).into_iter().map(|key| (key, false))).collect();
        keys.sort_unstable_by_key(|(key, _)| key.0);
        connection.settling.clear();
        connection.amqp.iter_mut().for_each(|client| client.pools.clear());
        if self.connections.peek_outbox(slot).queued_bytes() > 0 || self.connections.joining.contains(&slot) {
            self.connections.outbox(slot).drop_snapshots(None);
            self.connections.outbox(slot).drop_unacknowledgeable();
        }
        for (key, is_live) in keys {
            self.subscriptions[key.index()].connection = None;
            self.abandon(key, Verdict::Retry);
            if is_live { self.unregister(key) } else { self.free_if_done(key) }
        }
    }

    /// Ends the subscriptions of a durable that has been deleted.
    pub(super) fn end_subscriptions_of(&mut self, durable: DurableId) {
        let own = self.subscriptions.iter().filter(|(_, it)| it.interest.durable == Some(durable));
        own.map(|(_, it)| it.interest.key).collect::<Vec<_>>().into_iter().for_each(|key| self.end_deleted(key));
    }

    pub(super) fn end_deleted(&mut self, key: SubscriptionKey) {
        self.end_with(key, Notice::Deleted);
    }

    /// Ends a subscription, unless it is ending already, and tells its connection why.
    pub(super) fn end_with(&mut self, key: SubscriptionKey, notice: Notice) {
        let Subscription { connection, label, .. } = &self.subscriptions[key.index()];
        if let Some(slot) = connection.filter(|&slot| !self.connections[slot].ending.contains(&key)) {
            let label = label.clone();
            self.connections.outbox(slot).notify(&label, notice);
            self.unsubscribe(slot, &label);
        }
    }

    fn unregister(&mut self, key: SubscriptionKey) {
        let interest = self.subscriptions[key.index()].interest.clone();
        for owner in interest.owners(&self.placement) {
            self.tell(owner, Control::Unregister(interest.clone()));
        }
    }

    pub(super) fn on_unregister(&mut self, home: ShardId, interest: &Interest) {
        self.connections.budget.spend_on_subscription(interest.weight());
        if interest.claim().is_none_or(|(word, _)| self.rights.claims.release(word, (home, interest.key))) {
            self.remove_taker(home, interest);
            if let Some(filter) = interest.filter() {
                self.audiences.unregister(home, filter, interest);
            }
        }
        self.tell(home, Control::Unregistered(interest.key));
    }

    pub(super) fn on_unregistered(&mut self, owner: ShardId, key: SubscriptionKey) {
        let subscription = &mut self.subscriptions[key.index()];
        subscription.owners.remove(owner);
        subscription.unregistered_due -= 1;
        if subscription.unregistered_due > 0 {
            return;
        }
        subscription.window.iter_mut().for_each(|window| window.close());
        if let (Some(slot), Some((word, _)), false) =
            (subscription.connection, subscription.interest.claim(), subscription.is_barred)
        {
            self.connections.count_inbox_listener(slot, word, false);
        }
        let (connection, label, place) =
            (subscription.connection, subscription.label.clone(), subscription.place.take());
        if let Some(moved) =
            place.and_then(|place| self.audiences.remove_listener(subscription.interest.filter()?, place))
        {
            self.subscriptions[moved.index()].place = place;
        }
        if let Some(slot) = connection {
            self.connections.outbox(slot).notify(&label, Notice::Unsubscribed);
            self.connections[slot].stopping -= 1;
            self.connections.end_fetch(slot, key, Reply::Stale);
            self.connections.wake(slot);
        }
        self.list_window(key);
        self.free_if_done(key);
    }

    /// Forgets a subscription once all its owners have let go of it, and it has nothing left to settle.
    pub(super) fn free_if_done(&mut self, key: SubscriptionKey) {
        let subscription = &self.subscriptions[key.index()];
        if subscription.unregistered_due > 0 || subscription.window.as_ref().is_some_and(|window| !window.is_settled())
        {
            return;
        }
        let is_settling = subscription.is_settled_by_session();
        let Subscription { connection, label, interest, pool, .. } = self.subscriptions.remove(key.index());
        if let Some((slot, pool)) = connection.zip(pool) {
            self.leave_pool(slot, pool, key);
        }
        if let Some(connection) = connection.map(|slot| &mut self.connections[slot]) {
            connection.ending.remove(&key);
            connection.choked.remove(&key);
            connection.weight -= interest.weight();
            if is_settling {
                connection.settling.remove(&label);
            }
        }
    }
}
