//! A shard's subscriptions, from their start to their end.
//!
//! A subscription registers with every owner that its filter can touch, and each owner answers with a marker in its
//! stream of messages. The subscription takes that owner's messages from the `Registered` marker to the `Unregistered`
//! one, so it gets none from before its start and loses none at its end. It is forgotten once every owner's last
//! marker has come, and it has nothing left to settle.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use super::connection::{Order, Phase, Slot, Wait};
use super::encoder::{Label, Notice};
use super::grants::Grants;
use super::options::{Prefetch, SubscribeError, SubscribeOptions, SubscriptionLimit};
use super::reorder::{Reorder, Waiter};
use super::subscription::{Subscription, SubscriptionSlab, memory_of};
use super::table::Table;
use crate::address::Filter;
use crate::catalog::{CatalogCache, Forbidden, Reply};
use crate::context::Context;
use crate::context::budget::STEP;
use crate::mesh::{QueueConsumer, Registration, Snapshot, Source, ToPartition, ToShard};
use crate::message::stored::LastValue;
use crate::message::{ConnectionId, Disposition, Identity};
use crate::placement::{ShardId, ShardSet};
use crate::routing::{Routing, Subscriber, SubscriptionKey, inbox_in, weight};

/// How many of a connection's subscriptions may be starting or ending at once. It bounds their share of the mesh.
const MAX_CHANGING: u32 = 1024;
/// Subscriptions may take this much on a shard however small `limits.memory` is.
const MIN_MEMORY: usize = 1024 * 1024;

#[derive(Default)]
pub struct Subscriptions {
    pub(super) all: SubscriptionSlab,
    pub(super) grants: Grants,
    pub(super) reorder: Reorder,
    /// The estimated memory of them all.
    pub(super) bytes: usize,
    /// The closing connections that still have subscriptions to end, in the order of their turns.
    closing: VecDeque<ConnectionId>,
    /// How many subscriptions wait for their owners' last markers.
    stopping: usize,
}

impl Subscriptions {
    /// Succeeds if the connection may start a subscription with this filter now.
    pub fn admit(&mut self, table: &mut Table, cx: &Context, slot: Slot, filter: &Filter) -> Result<(), Wait> {
        let (id, own) = (table[slot].id, &mut table[slot].subscribing);
        // A message from the new owner could be older than one that the connection has had from its only owner so far.
        if let Order::OneOwner { owner, has_numbered: true } = own.order
            && !cx.placement.owners(filter).eq([owner])
        {
            own.order = Order::SeveralOwners { since: self.reorder.next_arrival(), awaits_release: true };
            self.reorder.wait(Waiter::Connection(id));
        }
        let must_wait =
            own.is_taking_snapshot || matches!(own.order, Order::SeveralOwners { awaits_release: true, .. });
        if must_wait || own.starting + own.stopping >= MAX_CHANGING { Err(table.wait(slot)) } else { Ok(()) }
    }

    /// Says whether [`Subscriptions::subscribe`] would succeed, once there is the durable if it `is_durable`.
    pub fn check(
        &self,
        table: &Table,
        cx: &Context,
        (slot, label): (Slot, &[u8]),
        options: &SubscribeOptions<'_>,
        is_durable: bool,
    ) -> Result<(), SubscribeError> {
        if table[slot].subscribing.find(label).is_some() {
            return Err(SubscribeError::LabelInUse);
        }
        options.check(is_durable)?;
        let bytes = memory_of(Some(&options.filter), label, cx.placement.owners(&options.filter).len());
        Ok(self.check_limits(table, cx, slot, weight(&options.filter), bytes)?)
    }

    fn check_limits(
        &self,
        table: &Table,
        cx: &Context,
        slot: Slot,
        weight: usize,
        bytes: usize,
    ) -> Result<(), SubscriptionLimit> {
        if table[slot].subscribing.weight + weight > cx.limits.subscriptions {
            Err(SubscriptionLimit::Connection(cx.limits.subscriptions))
        } else if self.bytes + bytes > (cx.memory_share() / 2).max(MIN_MEMORY) {
            Err(SubscriptionLimit::Memory)
        } else {
            Ok(())
        }
    }

    /// Starts a subscription that has been checked. [`Notice::Subscribed`] follows when no later publish can miss it.
    pub fn subscribe(
        &mut self,
        table: &mut Table,
        cx: &mut Context,
        (routing, catalog): (&mut Routing, &CatalogCache),
        (slot, label): (Slot, &[u8]),
        options: SubscribeOptions<'_>,
    ) {
        let takes = options.takes();
        let SubscribeOptions { filter, group, durable, prefetch, last_values, is_single_active, is_queue_only, .. } =
            options;
        let (key, is_live) = (self.vacant_key(), durable.is_none() && !is_queue_only);
        let is_listener = is_live && group.is_none();
        let is_offered = is_listener && !options.is_tail && catalog.policies().may_offer_last_values(&filter);
        let snapshot = last_values.then_some(Snapshot::Asked).or(is_offered.then_some(Snapshot::Offered));
        let lineage = options.identity.filter(|_| durable.is_some() || is_single_active);
        let lineage = lineage.map(|Identity { client, epoch }| Box::new(((client, durable, label.into()), epoch)));
        let claimant = inbox_in(&filter).filter(|_| durable.is_none()).map(|_| table[slot].login.user.name.clone());
        let (place, no_echo) =
            (is_listener.then(|| routing.add_listener(&filter, key) as u32), (!options.echo).then_some(table[slot].id));

        let source =
            Source::Filter(Subscriber { filter, takes, group: group.map(Arc::from), no_echo, is_listener, claimant });
        let registration = Registration { key, source, durable, is_single_active, lineage, snapshot };
        let owners = self.register(table, cx, (slot, label), registration, prefetch);
        let subscription = &mut self.all[key];
        (subscription.place, subscription.settles_late) = (place, prefetch.limit.is_some() || is_queue_only);
        if snapshot.is_some() {
            table[slot].subscribing.is_taking_snapshot = true;
            table.start_snapshot(slot, &subscription.label, last_values);
        }
        let order = &mut table[slot].subscribing.order;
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
        table: &mut Table,
        cx: &mut Context,
        (slot, label): (Slot, &[u8]),
        consumer: QueueConsumer,
        prefetch: Prefetch,
    ) -> Result<(), SubscriptionLimit> {
        self.check_limits(table, cx, slot, 1, memory_of(None, label, 1))?;
        let (key, durable) = (self.vacant_key(), Some(consumer.queue.id));
        let source = Source::Queue(consumer, table.start_request(cx, slot));
        let registration =
            Registration { key, source, durable, is_single_active: false, lineage: None, snapshot: None };
        self.register(table, cx, (slot, label), registration, prefetch);
        Ok(())
    }

    fn vacant_key(&self) -> SubscriptionKey {
        SubscriptionKey(self.all.0.vacant_key() as u32)
    }

    fn register(
        &mut self,
        table: &mut Table,
        cx: &mut Context,
        (slot, label): (Slot, &[u8]),
        registration: Registration,
        prefetch: Prefetch,
    ) -> ShardSet {
        let (owners, label, registration) =
            (registration.owners(&cx.placement), Label::from(label), Arc::new(registration));
        let (subscriber, own) = (registration.subscriber(), &mut table[slot].subscribing);
        let bytes = memory_of(subscriber.map(|it| &it.filter), &label, owners.len());
        own.live.insert(label.clone(), registration.key);
        (own.weight, own.starting, self.bytes) =
            (own.weight + registration.weight(), own.starting + 1, self.bytes + bytes);
        if let Some(number) = prefetch.shared {
            own.shared_windows.entry(number).or_default().members.insert(registration.key);
        }
        owners.clone().for_each(|owner| cx.send(owner, ToShard::Register(registration.clone())));
        self.all.0.insert(Subscription {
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
            starts_due: owners.len() as u16 * (1 + u16::from(registration.snapshot.is_some())),
            ends_due: owners.len() as u16,
            bytes: bytes as u32,
            registration,
        });
        owners
    }

    /// Takes an owner's marker, from which the subscription takes that owner's messages or no longer does.
    pub(super) fn set_owner(&mut self, key: SubscriptionKey, owner: ShardId, takes: bool) {
        let subscription = &mut self.all[key];
        if subscription.owners.contains(owner) != takes && !self.reorder.is_empty() {
            subscription.owner_changes.push((owner, self.reorder.next_arrival() - 1));
        }
        if takes { subscription.owners.insert(owner) } else { subscription.owners.remove(owner) }
    }

    /// Counts one of the posts that a subscription needs in order to start, which may bring last values.
    pub(super) fn on_start(
        &mut self,
        table: &mut Table,
        cx: &mut Context,
        key: SubscriptionKey,
        values: Vec<LastValue>,
        counts: bool,
    ) {
        let subscription = &mut self.all[key];
        subscription.starts_due -= u16::from(counts);
        let (slot, is_whole, registration) =
            (subscription.slot, subscription.starts_due == 0, subscription.registration.clone());
        if registration.snapshot.is_some() {
            table[slot].subscribing.is_taking_snapshot = !is_whole;
            if table[slot].phase == Phase::Open {
                table.fill(slot).add_to_snapshot(&subscription.label, values, is_whole);
            }
        }
        if !is_whole {
            return;
        }
        table[slot].subscribing.starting -= 1;
        table.wake(slot);
        if let Some(Subscriber { filter, .. }) = registration.subscriber().filter(|_| subscription.is_barred) {
            let why = "another user has that inbox; choose a random word";
            return self.forbid(table, cx, key, Forbidden::subscription(&table[slot].login.user, filter, why));
        }
        table.notify_of(slot, &subscription.label, Notice::Subscribed);
        if let Some((word, _)) = registration.subscriber().and_then(Subscriber::claim) {
            table.count_inbox_listener(slot, word, true);
        }
    }

    /// Ends a subscription that its user may not have. What is on its way from other shards is not delivered either.
    pub(super) fn forbid(
        &mut self,
        table: &mut Table,
        cx: &mut Context,
        key: SubscriptionKey,
        mut forbidden: Box<Forbidden>,
    ) {
        let subscription = &mut self.all[key];
        (subscription.max, subscription.is_forbidden) = (subscription.delivered, true);
        forbidden.group = subscription.registration.subscriber().and_then(|it| it.group.clone());
        if table[subscription.slot].phase == Phase::Open {
            table.log_refusal(subscription.slot, &forbidden);
        }
        self.end(table, cx, key, Some(Notice::Forbidden(forbidden)));
    }

    /// Whether the connection has a subscription with this label that it has not ended.
    pub fn is_live(table: &Table, slot: Slot, label: &[u8]) -> bool {
        table[slot].subscribing.live.contains_key(label)
    }

    /// Succeeds unless the notice of an unsubscribe could overtake that of an earlier one with this label.
    pub fn admit_unsubscribe(table: &mut Table, slot: Slot, label: &[u8]) -> Result<(), Wait> {
        let stopping = table[slot].subscribing.stopping;
        if stopping == 0 || stopping < MAX_CHANGING && Self::is_live(table, slot, label) {
            Ok(())
        } else {
            Err(table.wait(slot))
        }
    }

    /// Ends a subscription once it has had `max` messages in all, which may be now.
    ///
    /// [`Notice::Unsubscribed`] follows its last message, also if there is no such subscription.
    pub fn unsubscribe(&mut self, table: &mut Table, cx: &mut Context, (slot, label): (Slot, &[u8]), max: u64) {
        cx.budget.spend_on_subscription(1);
        match table[slot].subscribing.live.get(label) {
            Some(&key) if self.all[key].delivered < max => self.all[key].max = max,
            Some(&key) => self.end(table, cx, key, None),
            None => table.fill(slot).notify(&label.into(), Notice::Unsubscribed),
        }
    }

    /// Ends a subscription, unless it is ending already, and first gives its connection `notice`.
    pub(super) fn end(&mut self, table: &mut Table, cx: &mut Context, key: SubscriptionKey, notice: Option<Notice>) {
        let Some(subscription) = self.all.0.get_mut(key.index()).filter(|it| !it.is_ending) else { return };
        let (slot, label) = (subscription.slot, &subscription.label);
        notice.into_iter().for_each(|notice| table.notify_of(slot, label, notice));
        if subscription.registration.snapshot.is_some() && table[slot].phase == Phase::Open {
            table.fill(slot).drop_snapshots(Some(label));
        }
        let own = &mut table[slot].subscribing;
        own.live.swap_remove(label);
        own.ending.insert(key);
        own.settling.extend(subscription.settles_late.then(|| (label.clone(), key)));
        (subscription.is_ending, own.stopping, self.stopping) = (true, own.stopping + 1, self.stopping + 1);
        let registration = &subscription.registration;
        registration.owners(&cx.placement).for_each(|owner| cx.send(owner, ToShard::Unregister(registration.clone())));
    }

    /// Has the owners take back all that a subscription has not settled. Gives the owners that were told.
    pub(super) fn abandon(
        &mut self,
        table: &mut Table,
        cx: &mut Context,
        key: SubscriptionKey,
        disposition: Disposition,
    ) -> ShardSet {
        let subscription = &mut self.all[key];
        subscription.is_abandoned = true;
        // A fetched message may be on its way before there is a window.
        let may_have_any = subscription.window.take().is_some() || subscription.registration.queue().is_some();
        let owners = if may_have_any { subscription.registration.owners(&cx.placement) } else { ShardSet::default() };
        owners.clone().for_each(|owner| cx.send(owner, ToPartition::Abandon(key, disposition)));
        self.grants.list(table, subscription);
        owners
    }

    /// Ends all of a connection's subscriptions, without notice. It gets no message from now on.
    pub fn close(&mut self, table: &mut Table, cx: &mut Context, slot: Slot) {
        if !matches!(table[slot].phase, Phase::Open | Phase::Evicted) {
            return;
        }
        table[slot].phase = Phase::Closing;
        table[slot].subscribing.shared_windows.clear();
        if !table.outbox(slot).is_idle() {
            table.fill(slot).drop_snapshots(None);
            table.fill(slot).drop_unacknowledgeable();
        }
        self.close_some(table, cx, slot);
    }

    /// Ends a few of a closing connection's subscriptions, and lists the connection again if it has more.
    fn close_some(&mut self, table: &mut Table, cx: &mut Context, slot: Slot) {
        let id = table[slot].id;
        for _ in 0..STEP / 16 {
            let own = &mut table[slot].subscribing;
            let Some(key) = own.ending.pop().or_else(|| own.live.last().map(|(_, &key)| key)) else { return };
            cx.budget.spend_on_subscription(self.all[key].registration.weight());
            self.abandon(table, cx, key, Disposition::Retry);
            self.end(table, cx, key, None);
            table[slot].subscribing.ending.swap_remove(&key);
            self.forget_if_done(table, key);
            if table.find_also_removed(id).is_none() {
                return;
            }
        }
        self.closing.push_back(id);
    }

    pub(super) fn on_unregistered(
        &mut self,
        table: &mut Table,
        routing: &mut Routing,
        owner: ShardId,
        key: SubscriptionKey,
    ) {
        self.set_owner(key, owner, false);
        let subscription = &mut self.all[key];
        if subscription.ends_due == 1 && mem::take(&mut subscription.has_held) {
            self.reorder.wait(Waiter::Subscription(key));
        } else {
            self.on_end(table, routing, key);
        }
    }

    /// Counts one of the posts that a subscription needs in order to end.
    fn on_end(&mut self, table: &mut Table, routing: &mut Routing, key: SubscriptionKey) {
        let subscription = &mut self.all[key];
        subscription.ends_due -= 1;
        if subscription.ends_due > 0 {
            return;
        }
        let (slot, place, registration) =
            (subscription.slot, subscription.place.take(), subscription.registration.clone());
        subscription.window.iter_mut().for_each(|window| window.close());
        if let Some((word, _)) =
            registration.subscriber().and_then(Subscriber::claim).filter(|_| !subscription.is_barred)
        {
            table.count_inbox_listener(slot, word, false);
        }
        table.notify_of(slot, &subscription.label, Notice::Unsubscribed);
        self.grants.list(table, subscription);
        if let Some(moved) =
            place.and_then(|at| routing.remove_listener(&registration.subscriber()?.filter, at as usize))
        {
            self.all[moved].place = place;
        }
        (table[slot].subscribing.stopping, self.stopping) = (table[slot].subscribing.stopping - 1, self.stopping - 1);
        table.end_fetch(slot, key, || Reply::Stale);
        table.wake(slot);
        self.forget_if_done(table, key);
    }

    pub(super) fn forget_if_done(&mut self, table: &mut Table, key: SubscriptionKey) {
        if self.all[key].ends_due > 0 || self.all[key].unsettled() > 0 {
            return;
        }
        let Subscription { slot, label, registration, prefetch, settles_late, bytes, .. } =
            self.all.0.remove(key.index());
        let own = &mut table[slot].subscribing;
        own.ending.swap_remove(&key);
        own.choked.swap_remove(&key);
        (own.weight, self.bytes) = (own.weight - registration.weight(), self.bytes - bytes as usize);
        if settles_late {
            own.settling.remove(&label);
        }
        if let Some(number) = prefetch.shared {
            own.shared_windows.entry(number).and_modify(|shared| _ = shared.members.swap_remove(&key));
            self.grants.list_shared(table, slot, number);
        }
        table.forget_if_done(slot);
    }

    /// Does a turn's share of ending subscriptions, and grants credit.
    pub fn work(&mut self, table: &mut Table, cx: &mut Context, routing: &mut Routing) {
        self.grants.work(&mut self.all, table, cx);
        while let Some(waiter) = self.reorder.next_waiter() {
            match waiter {
                Waiter::Subscription(key) => self.on_end(table, routing, key),
                Waiter::Connection(id) => {
                    let Some(slot) = table.find(id) else { continue };
                    if let Order::SeveralOwners { awaits_release, .. } = &mut table[slot].subscribing.order {
                        *awaits_release = false;
                    }
                    table.wake(slot);
                }
            }
        }
        while self.may_close_more() && !cx.is_busy() {
            if let Some(slot) = self.closing.pop_front().and_then(|id| table.find_also_removed(id)) {
                self.close_some(table, cx, slot);
            }
        }
    }

    /// The owners must keep up, or other clients would wait behind these subscriptions on the owners' shards.
    fn may_close_more(&self) -> bool {
        !self.closing.is_empty() && self.stopping < STEP / 2
    }

    pub(super) fn has_work(&self) -> bool {
        self.may_close_more() || self.grants.has_work() || self.reorder.has_work()
    }

    pub fn count(&self) -> usize {
        self.all.0.len()
    }
}
