//! A shard's subscriptions, from their start to their end.
//!
//! A subscription registers with every owner that its filter can touch, and each owner answers with a marker in its
//! stream of messages. The subscription takes that owner's messages from the `Registered` marker to the `Unregistered`
//! one, so it gets none from before its start and loses none at its end. It is forgotten once every owner's last
//! marker has come, and it has nothing left to settle.

use std::mem;
use std::sync::Arc;

use super::connection::{Order, Phase, Slot, Wait};
use super::encoder::{Label, Notice};
use super::grants::Grants;
use super::options::{Prefetch, SubscribeError, SubscribeOptions, SubscriptionLimit};
use super::reorder::{Reorder, Waiter};
use super::subscription::{Due, Subscription, Subscriptions, memory_of};
use super::table::Table;
use crate::address::Filter;
use crate::catalog::{CONTROLLER, CatalogCache, Forbidden, Reply};
use crate::context::Context;
use crate::context::budget::STEP;
use crate::mesh::{QueueConsumer, Registration, Snapshot, Source, ToPartition, ToShard, ToSubscriptions};
use crate::message::stored::LastValue;
use crate::message::{Disposition, Identity};
use crate::placement::{ShardId, ShardSet};
use crate::routing::{Routing, Subscriber, SubscriptionKey, inbox_in, weight};

/// How many of a connection's subscriptions may be starting or ending at once. It bounds their share of the mesh.
const MAX_CHANGING: u32 = 1024;
/// Subscriptions may take this much on a shard however small `limits.memory` is.
const MIN_MEMORY: usize = 1024 * 1024;

/// Borrows the parts of [`super::Connections`] that a change to a subscription needs, for one call.
pub struct Home<'a> {
    pub(super) all: &'a mut Subscriptions,
    pub(super) grants: &'a mut Grants,
    pub(super) reorder: &'a mut Reorder,
    pub(super) table: &'a mut Table,
    pub(super) cx: &'a mut Context,
}

impl Home<'_> {
    /// Succeeds if the connection may start a subscription with this filter now.
    pub fn admit(&mut self, slot: Slot, filter: &Filter) -> Result<(), Wait> {
        let (id, own) = (self.table[slot].id, &mut self.table[slot].subscribing);
        // A message from the new owner could be older than one that the connection has had from its only owner so far.
        if let Order::OneOwner { owner, has_numbered: true } = own.order
            && !self.cx.placement.owners(filter).eq([owner])
        {
            own.order = Order::SeveralOwners { since: self.reorder.next_arrival(), awaits_release: true };
            self.reorder.wait(Waiter::Connection(id));
        }
        let must_wait =
            own.is_taking_snapshot || matches!(own.order, Order::SeveralOwners { awaits_release: true, .. });
        if must_wait || own.starting + own.stopping >= MAX_CHANGING { Err(self.table.wait(slot)) } else { Ok(()) }
    }

    /// Says whether [`Home::subscribe`] would succeed, once there is the durable if it `is_durable`.
    pub fn check(
        &self,
        slot: Slot,
        label: &[u8],
        options: &SubscribeOptions<'_>,
        is_durable: bool,
    ) -> Result<(), SubscribeError> {
        if self.table[slot].subscribing.find(label).is_some() {
            return Err(SubscribeError::LabelInUse);
        }
        options.check(is_durable)?;
        let bytes = memory_of(Some(&options.filter), label, self.cx.placement.owners(&options.filter).len());
        Ok(self.check_limits(slot, weight(&options.filter), bytes)?)
    }

    fn check_limits(&self, slot: Slot, weight: usize, bytes: usize) -> Result<(), SubscriptionLimit> {
        if self.table[slot].subscribing.weight + weight > self.cx.limits.subscriptions {
            Err(SubscriptionLimit::Connection(self.cx.limits.subscriptions))
        } else if self.all.bytes + bytes > (self.cx.memory_share() / 2).max(MIN_MEMORY) {
            Err(SubscriptionLimit::Memory)
        } else {
            Ok(())
        }
    }

    /// Starts a subscription that has been checked. [`Notice::Subscribed`] follows when no later publish can miss it.
    pub fn subscribe(
        &mut self,
        routing: &mut Routing,
        catalog: &CatalogCache,
        slot: Slot,
        label: &[u8],
        options: SubscribeOptions<'_>,
    ) {
        let takes = options.takes();
        let SubscribeOptions { filter, group, durable, prefetch, last_values, is_single_active, is_queue_only, .. } =
            options;
        let (key, is_live) = (SubscriptionKey(self.all.slab.vacant_key() as u32), durable.is_none() && !is_queue_only);
        let is_listener = is_live && group.is_none();
        let is_offered = is_listener && !options.is_tail && catalog.policies().may_offer_last_values(&filter);
        let snapshot = last_values.then_some(Snapshot::Asked).or(is_offered.then_some(Snapshot::Offered));
        let lineage = options.identity.filter(|_| durable.is_some() || is_single_active);
        let lineage = lineage.map(|Identity { client, epoch }| Box::new(((client, durable, label.into()), epoch)));
        let claimant =
            inbox_in(&filter).filter(|_| durable.is_none()).map(|_| self.table[slot].login.user.name.clone());
        let place = is_listener.then(|| routing.add_listener(&filter, key) as u32);
        let no_echo = (!options.echo).then_some(self.table[slot].id);

        let source =
            Source::Filter(Subscriber { filter, takes, group: group.map(Arc::from), no_echo, is_listener, claimant });
        let registration =
            Registration { home: self.cx.shard, key, source, durable, is_single_active, lineage, snapshot };
        let owners = self.register(slot, label, registration, prefetch);
        let subscription = &mut self.all[key];
        (subscription.place, subscription.settles_late) = (place, prefetch.limit.is_some() || is_queue_only);
        if snapshot.is_some() {
            self.table[slot].subscribing.is_taking_snapshot = true;
            self.table.start_snapshot(slot, &subscription.label, last_values);
        }
        let order = &mut self.table[slot].subscribing.order;
        for new in owners.filter(|_| is_live) {
            *order = match *order {
                Order::NoOwner => Order::OneOwner { owner: new, has_numbered: false },
                Order::OneOwner { owner, .. } if owner != new => {
                    Order::SeveralOwners { since: self.reorder.next_arrival(), awaits_release: false }
                }
                same => same,
            };
        }
    }

    /// Starts a subscription to a named queue, and a request whose response says whether the owner has accepted it.
    pub fn consume(
        &mut self,
        slot: Slot,
        label: &[u8],
        consumer: QueueConsumer,
        prefetch: Prefetch,
    ) -> Result<(), SubscriptionLimit> {
        self.check_limits(slot, 1, memory_of(None, label, 1))?;
        let (key, durable) = (SubscriptionKey(self.all.slab.vacant_key() as u32), Some(consumer.queue.id));
        let owners = [consumer.queue.resource.owner(&self.cx.placement), CONTROLLER];
        let source = Source::Queue(consumer, self.table.start_request(self.cx, slot, owners));
        let (home, is_single_active) = (self.cx.shard, false);
        let registration = Registration { home, key, source, durable, is_single_active, lineage: None, snapshot: None };
        self.register(slot, label, registration, prefetch);
        Ok(())
    }

    fn register(&mut self, slot: Slot, label: &[u8], registration: Registration, prefetch: Prefetch) -> ShardSet {
        let (owners, label, registration) =
            (registration.owners(&self.cx.placement), Label::from(label), Arc::new(registration));
        let (subscriber, own) = (registration.subscriber(), &mut self.table[slot].subscribing);
        let bytes = memory_of(subscriber.map(|it| &it.filter), &label, owners.len());
        own.live.insert(label.clone(), registration.key);
        (own.weight, own.starting, self.all.bytes) =
            (own.weight + registration.weight(), own.starting + 1, self.all.bytes + bytes);
        if let Some(number) = prefetch.shared {
            own.shared_windows.entry(number).or_default().members.insert(registration.key);
        }
        owners.clone().for_each(|owner| self.cx.send(owner, ToShard::Register(registration.clone())));
        self.all.slab.insert(Subscription {
            slot,
            label,
            owners: ShardSet::default(),
            owner_changes: Vec::new(),
            no_echo: subscriber.and_then(|it| it.no_echo),
            is_tail: subscriber.is_some_and(Subscriber::is_tail),
            delivered: 0,
            max: u64::MAX,
            prefetch,
            window: None,
            settles_late: true,
            is_ending: false,
            is_abandoned: false,
            is_barred: false,
            is_forbidden: false,
            has_held: false,
            place: None,
            starts_due: Due::new(owners.clone()),
            ends_due: Due::default(),
            has_ended: false,
            bytes: bytes as u32,
            registration,
        });
        owners
    }

    /// Takes an owner's marker, from which the subscription takes that owner's messages or no longer does.
    fn set_owner(&mut self, key: SubscriptionKey, owner: ShardId, takes: bool) {
        let subscription = &mut self.all[key];
        if subscription.owners.contains(owner) != takes && !self.reorder.is_empty() {
            subscription.owner_changes.push((owner, self.reorder.next_arrival() - 1));
        }
        if takes { subscription.owners.insert(owner) } else { subscription.owners.remove(owner) }
    }

    /// Takes an owner's first marker. A cluster's owner sends another whenever the subscription is registered again.
    fn on_registered(&mut self, owner: ShardId, key: SubscriptionKey, is_barred: bool) {
        let subscription = &mut self.all[key];
        let (is_first, is_last) =
            (subscription.starts_due.contains(owner), subscription.registration.snapshot.is_none());
        subscription.is_barred |= is_barred && is_first;
        let takes = !is_barred && !subscription.is_barred;
        self.set_owner(key, owner, takes);
        if is_first {
            self.on_start(owner, key, Vec::new(), is_last);
        } else if is_barred {
            self.bar(key);
        }
    }

    /// Takes one of the posts that a subscription needs in order to start, which may bring last values.
    pub(super) fn on_start(&mut self, owner: ShardId, key: SubscriptionKey, values: Vec<LastValue>, is_last: bool) {
        let subscription = &mut self.all[key];
        // A subscription that has been registered again has had its last values.
        if !subscription.starts_due.contains(owner) {
            return;
        }
        let is_whole = is_last && subscription.starts_due.remove(owner);
        let (slot, registration) = (subscription.slot, subscription.registration.clone());
        if registration.snapshot.is_some() {
            self.table[slot].subscribing.is_taking_snapshot = !is_whole;
            if self.table[slot].phase == Phase::Open {
                self.table.fill(slot).add_to_snapshot(&subscription.label, values, is_whole);
            }
        }
        if !is_whole {
            return;
        }
        self.table[slot].subscribing.starting -= 1;
        self.table.wake(slot);
        if subscription.is_barred {
            return self.bar(key);
        }
        self.table.notify_of(slot, &subscription.label, Notice::Subscribed);
        if let Some((word, _)) = registration.subscriber().and_then(Subscriber::claim) {
            self.table.count_inbox_listener(slot, word, true);
        }
    }

    fn bar(&mut self, key: SubscriptionKey) {
        let Subscription { slot, registration, .. } = &self.all[key];
        let Some(Subscriber { filter, .. }) = registration.subscriber() else { return };
        let why = "another user has that inbox; choose a random word";
        self.forbid(key, Forbidden::subscription(&self.table[*slot].login.user, filter, why));
    }

    /// Ends a subscription that its user may not have. What is on its way from other shards is not delivered either.
    pub(super) fn forbid(&mut self, key: SubscriptionKey, mut forbidden: Box<Forbidden>) {
        let subscription = &mut self.all[key];
        (subscription.max, subscription.is_forbidden) = (subscription.delivered, true);
        forbidden.group = subscription.registration.subscriber().and_then(|it| it.group.clone());
        if self.table[subscription.slot].phase == Phase::Open {
            self.table.log_refusal(subscription.slot, &forbidden);
        }
        self.end(key, Some(Notice::Forbidden(forbidden)));
    }

    /// Succeeds unless the notice of an unsubscribe could overtake that of an earlier one with this label.
    pub fn admit_unsubscribe(&mut self, slot: Slot, label: &[u8]) -> Result<(), Wait> {
        let own = &self.table[slot].subscribing;
        let is_in_order = own.stopping == 0 || own.stopping < MAX_CHANGING && own.live.contains_key(label);
        if is_in_order { Ok(()) } else { Err(self.table.wait(slot)) }
    }

    /// Ends a subscription once it has had `max` messages in all, which may be now.
    ///
    /// [`Notice::Unsubscribed`] follows its last message, also if there is no such subscription.
    pub fn unsubscribe(&mut self, slot: Slot, label: &[u8], max: u64) {
        self.cx.budget.spend_on_subscription(1);
        match self.table[slot].subscribing.live.get(label) {
            Some(&key) if self.all[key].delivered < max => self.all[key].max = max,
            Some(&key) => self.end(key, None),
            None => self.table.fill(slot).notify(&label.into(), Notice::Unsubscribed),
        }
    }

    /// Ends a subscription, unless it is ending already, and first gives its connection `notice`.
    pub(super) fn end(&mut self, key: SubscriptionKey, notice: Option<Notice>) {
        let Some(subscription) = self.all.slab.get_mut(key.index()).filter(|it| !it.is_ending) else { return };
        let (slot, label) = (subscription.slot, &subscription.label);
        notice.into_iter().for_each(|notice| self.table.notify_of(slot, label, notice));
        if subscription.registration.snapshot.is_some() && self.table[slot].phase == Phase::Open {
            self.table.fill(slot).drop_snapshots(Some(label));
        }
        let own = &mut self.table[slot].subscribing;
        own.live.remove(label);
        own.ending.insert(key);
        own.settling.extend(subscription.settles_late.then(|| (label.clone(), key)));
        (subscription.is_ending, own.stopping, self.all.stopping) = (true, own.stopping + 1, self.all.stopping + 1);
        let owners = subscription.registration.owners(&self.cx.placement);
        owners.visit(|owner| self.cx.send(owner, ToShard::Unregister(subscription.registration.clone())));
        subscription.ends_due = Due::new(owners);
    }

    /// Has the owners take back all that a subscription has not settled. Gives the owners that were told.
    pub(super) fn abandon(&mut self, key: SubscriptionKey, disposition: Disposition) -> ShardSet {
        let subscription = &mut self.all[key];
        subscription.is_abandoned = true;
        // A fetched message may be on its way before there is a window.
        let may_have_any = subscription.window.take().is_some() || subscription.registration.queue().is_some();
        let owners =
            if may_have_any { subscription.registration.owners(&self.cx.placement) } else { ShardSet::default() };
        owners.clone().for_each(|owner| self.cx.send(owner, ToPartition::Abandon(key, disposition)));
        self.grants.list(self.table, subscription);
        owners
    }

    /// Ends all of a connection's subscriptions, without notice. It gets no message from now on.
    pub fn close(&mut self, slot: Slot) {
        if !matches!(self.table[slot].phase, Phase::Open | Phase::Evicted) {
            return;
        }
        self.table[slot].phase = Phase::Closing;
        self.table[slot].subscribing.shared_windows.clear();
        self.table[slot].subscribing.receipts.drain(..).for_each(|receipt| self.cx.mesh.send_receipt(receipt));
        if !self.table.outbox(slot).is_idle() {
            self.table.fill(slot).drop_snapshots(None);
            self.table.fill(slot).drop_unacknowledgeable();
        }
        self.close_some(slot);
    }

    /// Ends a few of a closing connection's subscriptions, and lists the connection again if it has more.
    fn close_some(&mut self, slot: Slot) {
        let id = self.table[slot].id;
        for _ in 0..STEP / 16 {
            let own = &mut self.table[slot].subscribing;
            let Some(key) = own.ending.pop().or_else(|| own.live.values().next_back().copied()) else { return };
            self.cx.budget.spend_on_subscription(self.all[key].registration.weight());
            self.abandon(key, Disposition::Retry);
            self.end(key, None);
            self.table[slot].subscribing.ending.swap_remove(&key);
            self.forget_if_done(key);
            if self.table.find_also_removed(id).is_none() {
                return;
            }
        }
        self.all.closing.push_back(id);
    }

    pub(super) fn on_unregistered(&mut self, routing: &mut Routing, owner: ShardId, key: SubscriptionKey) {
        self.cx.budget.spend_on_subscription(1);
        self.set_owner(key, owner, false);
        let subscription = &mut self.all[key];
        if !subscription.ends_due.remove(owner) {
            return;
        }
        if mem::take(&mut subscription.has_held) {
            self.reorder.wait(Waiter::Subscription(key));
        } else {
            self.on_end(routing, key);
        }
    }

    /// Ends a subscription that has had its last message.
    fn on_end(&mut self, routing: &mut Routing, key: SubscriptionKey) {
        let subscription = &mut self.all[key];
        subscription.has_ended = true;
        let (slot, registration) = (subscription.slot, subscription.registration.clone());
        let (place, subscriber) = (subscription.place.take(), registration.subscriber());
        subscription.window.iter_mut().for_each(|window| window.close());
        if let Some((word, _)) = subscriber.and_then(Subscriber::claim).filter(|_| !subscription.is_barred) {
            self.table.count_inbox_listener(slot, word, false);
        }
        self.table.notify_of(slot, &subscription.label, Notice::Unsubscribed);
        self.grants.list(self.table, subscription);
        if let Some(moved) = place.and_then(|at| routing.remove_listener(&subscriber?.filter, at as usize)) {
            self.all[moved].place = place;
        }
        (self.table[slot].subscribing.stopping, self.all.stopping) =
            (self.table[slot].subscribing.stopping - 1, self.all.stopping - 1);
        self.table.end_fetch(slot, key, || Reply::Stale);
        self.table.wake(slot);
        self.forget_if_done(key);
    }

    pub(super) fn forget_if_done(&mut self, key: SubscriptionKey) {
        if !self.all[key].has_ended || self.all[key].unsettled() > 0 {
            return;
        }
        let Subscription { slot, label, registration, prefetch, settles_late, bytes, .. } =
            self.all.slab.remove(key.index());
        let own = &mut self.table[slot].subscribing;
        own.ending.swap_remove(&key);
        own.choked.swap_remove(&key);
        (own.weight, self.all.bytes) = (own.weight - registration.weight(), self.all.bytes - bytes as usize);
        if settles_late {
            own.settling.remove(&label);
        }
        if let Some(number) = prefetch.shared {
            own.shared_windows.entry(number).and_modify(|shared| _ = shared.members.swap_remove(&key));
            self.grants.list_shared(self.table, slot, number);
        }
        self.table.forget_if_done(slot);
    }

    pub fn on_post(&mut self, routing: &mut Routing, from: ShardId, post: ToSubscriptions) {
        match post {
            ToSubscriptions::Registered(key) => self.on_registered(from, key, false),
            ToSubscriptions::Barred(key) => self.on_registered(from, key, true),
            ToSubscriptions::LastValues(key, values, is_last) => self.on_start(from, key, values, is_last),
            ToSubscriptions::Unregistered(key) => self.on_unregistered(routing, from, key),
            ToSubscriptions::UsedUp(key) => self.end(key, None),
            ToSubscriptions::Deleted(key) => self.end(key, Some(Notice::Deleted)),
            ToSubscriptions::Discarded(key, count) => {
                let subscription = &self.all[key];
                if matches!(self.table[subscription.slot].phase, Phase::Open | Phase::Evicted) {
                    self.table.fill(subscription.slot).report_discarded(&subscription.label, count);
                }
            }
            ToSubscriptions::Deliveries(member, deliveries) => {
                self.deliver_from_stream(routing, from, member, &deliveries)
            }
            ToSubscriptions::Credit(key, news) => self.on_credit(from, key, news),
            ToSubscriptions::Release(id, through) => self.reorder.release(id, Some(from), through),
            ToSubscriptions::NoResponders(it) => {
                self.notify_inbox(routing, &it.view(), Notice::NoResponders(it.clone()))
            }
            ToSubscriptions::Reply(ack) => self.notify_inbox(routing, &ack.message.clone().view(), Notice::Acked(ack)),
        }
    }

    /// Does a turn's share of ending subscriptions, and grants credit.
    pub fn work(&mut self, routing: &mut Routing) {
        self.grants.work(self.all, self.table, self.cx);
        while let Some(waiter) = self.reorder.next_waiter() {
            match waiter {
                Waiter::Subscription(key) => self.on_end(routing, key),
                Waiter::Connection(id) => {
                    let Some(slot) = self.table.find(id) else { continue };
                    if let Order::SeveralOwners { awaits_release, .. } = &mut self.table[slot].subscribing.order {
                        *awaits_release = false;
                    }
                    self.table.wake(slot);
                }
            }
        }
        while self.all.may_close_more() && !self.cx.is_busy() {
            if let Some(slot) = self.all.closing.pop_front().and_then(|id| self.table.find_also_removed(id)) {
                self.close_some(slot);
            }
        }
    }
}
