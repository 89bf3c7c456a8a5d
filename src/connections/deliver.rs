//! Puts the messages that owners send into the outboxes of a shard's subscriptions.

use std::mem;

use super::connection::{Order, Phase, Slot};
use super::encoder::{Label, Notice};
use super::reorder::Target;
use super::subscription::Subscription;
use super::subscriptions::Home;
use super::table::Table;
use crate::access::Hint;
use crate::address::Subject;
use crate::catalog::Reply;
use crate::context::Context;
use crate::mesh::stream::Deliveries;
use crate::mesh::{Receipt, ToPartition, ToShard, Transit};
use crate::message::{ConnectionId, Message};
use crate::message::{Disposition, MessageRef};
use crate::placement::ShardId;
use crate::routing::{Matched, Routing, SubscriptionKey};
use crate::sabotage::Sabotage;

/// Says whether the subscription still took the message.
#[inline(always)]
fn offer(subscription: &mut Subscription, table: &mut Table, cx: &mut Context, message: &MessageRef<'_>) -> bool {
    let is_taken = subscription.delivered < subscription.max
        && table.deliver(&mut cx.budget, subscription.slot, &subscription.label, message);
    if is_taken {
        subscription.count_delivery(cx);
    }
    is_taken
}

/// Whether a numbered message must be held for a connection. If not, it notes that the connection has had one.
#[inline(always)]
fn must_hold(table: &mut Table, slot: Slot) -> bool {
    match &mut table[slot].subscribing.order {
        Order::OneOwner { has_numbered, .. } => *has_numbered = true,
        Order::SeveralOwners { .. } => return !Sabotage::SkipReorder.is_on(),
        Order::NoOwner => {}
    }
    false
}

/// Tells the owner that nobody here has taken a request, so that its requester may hear of "no responders".
#[cold]
fn return_request(cx: &mut Context, owner: ShardId, transit: Transit, request: &MessageRef<'_>) {
    cx.send(owner, ToShard::Undelivered(Box::new((None, transit, request.addresses()))));
}

impl Home<'_> {
    /// Delivers a message from its owner to the listeners that match, or holds it for those that need that.
    #[inline(always)]
    pub fn deliver(&mut self, matched: &Matched<'_>, owner: ShardId, transit: &Transit, message: &MessageRef<'_>) {
        if transit.sequence.is_numbered() {
            return self.on_numbered(matched, owner, *transit, message);
        } else if !self.reorder.admit_unnumbered(message.publisher, transit.sequence) {
            return;
        }
        let mut is_taken = false;
        matched.for_each_listener(
            #[inline(always)]
            |key| {
                let subscription = &mut self.all[key];
                if subscription.owners.contains(owner) && subscription.no_echo != Some(message.publisher) {
                    is_taken |= offer(subscription, self.table, self.cx, message) && !subscription.is_tail;
                } else {
                    self.cx.budget.spend_on_matching(1);
                }
            },
        );
        if transit.request.is_request() && !is_taken {
            return_request(self.cx, owner, *transit, message);
        }
    }

    #[inline(never)]
    fn on_numbered(&mut self, matched: &Matched<'_>, owner: ShardId, mut transit: Transit, message: &MessageRef<'_>) {
        let (mut is_taken, mut may_be_taken, mut target) = (false, false, None);
        matched.for_each_listener(|key| {
            let subscription = &mut self.all[key];
            self.cx.budget.spend_on_matching(1);
            if !subscription.owners.contains(owner) || subscription.no_echo == Some(message.publisher) {
            } else if must_hold(self.table, subscription.slot) {
                target = Some(target.map_or(Target::Listener(key), |_| Target::Listeners));
                (subscription.has_held, may_be_taken) = (true, may_be_taken || !subscription.is_tail);
            } else {
                is_taken |= offer(subscription, self.table, self.cx, message) && !subscription.is_tail;
            }
        });
        if transit.request.is_request() && (is_taken || !may_be_taken) {
            if !is_taken {
                return_request(self.cx, owner, transit, message);
            }
            transit.request = Default::default();
        }
        self.reorder.arrive(owner, transit, target, message);
    }

    /// Delivers a message to the member of a group that its owner has chosen, or has the owner choose another.
    pub fn deliver_chosen(&mut self, key: SubscriptionKey, owner: ShardId, transit: Transit, message: &MessageRef<'_>) {
        let member = &mut self.all[key];
        if member.delivered >= member.max || self.table[member.slot].phase != Phase::Open {
            let decliner = member.registration.subscriber().and_then(|it| it.group.clone()).map(|group| (key, group));
            // The member's `Unregister` goes first, so that the owner does not choose it again.
            self.end(key, None);
            return self.cx.send(owner, ToShard::Undelivered(Box::new((decliner, transit, message.share()))));
        }
        if !transit.sequence.is_numbered() && !self.reorder.admit_unnumbered(message.publisher, transit.sequence) {
            return;
        }
        let is_held = transit.sequence.is_numbered() && must_hold(self.table, member.slot);
        if is_held {
            member.has_held = true;
            member.count_delivery(self.cx);
        } else {
            offer(member, self.table, self.cx, message);
        }
        if transit.sequence.is_numbered() {
            self.reorder.arrive(owner, transit, is_held.then_some(Target::Member(key)), message);
        }
    }

    /// Delivers a turn's share of the held messages that have been released.
    pub fn deliver_released(&mut self, routing: &mut Routing) {
        let Self { all, reorder, table, cx, .. } = self;
        reorder.deliver(cx, |cx, owner, held, message| {
            cx.budget.spend_on_input(message.size());
            let mut is_taken = false;
            match held.target {
                Target::Listener(key) => is_taken = offer(&mut all[key], table, cx, message),
                Target::Listeners => routing.matches(message.address()).for_each_listener(|key| {
                    let subscription = &mut all[key];
                    let order = table[subscription.slot].subscribing.order;
                    let was_held = matches!(order, Order::SeveralOwners { since, .. } if since <= held.arrival);
                    let wants = subscription.no_echo != Some(message.publisher);
                    if was_held && wants && subscription.took_from(owner, held.arrival) {
                        is_taken |= offer(subscription, table, cx, message) && !subscription.is_tail;
                    } else {
                        cx.budget.spend_on_matching(1);
                    }
                }),
                Target::Member(key) => {
                    let Subscription { slot, label, is_forbidden, .. } = &all[key];
                    is_taken = !is_forbidden && table.deliver(&mut cx.budget, *slot, label, message);
                }
            }
            if held.transit.request.is_request() && !is_taken {
                // By way of the owner, this could be overtaken by the news of the release, and so by a PONG.
                let copy = (owner, held.transit.request, message.addresses());
                cx.send(held.transit.home, ToShard::Unanswered(Box::new(copy)));
            }
        });
    }

    /// Delivers a copy of a queue message to the tails that match.
    #[cold]
    pub fn deliver_to_tails(&mut self, matched: &Matched<'_>, owner: ShardId, message: &MessageRef<'_>) {
        matched.for_each_listener(|key| {
            self.cx.budget.spend_on_matching(1);
            if self.all[key].is_tail && self.all[key].owners.contains(owner) {
                offer(&mut self.all[key], self.table, self.cx, message);
            }
        });
    }

    /// Delivers a message from a backlog, or gives it back if the subscription has had its maximum.
    #[inline]
    pub fn deliver_stored(&mut self, key: SubscriptionKey, owner: ShardId, receipt: Receipt, message: &MessageRef<'_>) {
        let subscription = &mut self.all[key];
        let (slot, takes) = (subscription.slot, subscription.delivered < subscription.max);
        // A subscription without a window has been abandoned, and its owners take all back by themselves.
        let Some(window) = &mut subscription.window else { return };
        window.receive(owner, receipt.id, takes);
        if !takes {
            let post = ToPartition::Settle(subscription.registration.clone(), Disposition::Unseen, vec![receipt.id]);
            return self.cx.send(owner, post);
        } else if self.table[slot].phase != Phase::Open {
            return;
        }
        subscription.count_delivery(self.cx);
        let is_queued = subscription.registration.queue().is_some();
        let reply =
            if is_queued { self.table.outbox(slot).encoder.reply_in_queued(**message) } else { message.reply() };
        let outbox = self.table.outbox_for(&mut self.cx.budget, slot, message, reply);
        let settles_on_sending = subscription.prefetch.limit.is_none().then_some(key);
        outbox.deliver_kept(&subscription.label, message, (receipt, settles_on_sending));
        if outbox.is_overfull() && !mem::replace(&mut self.table[slot].subscribing.is_overfull, true) {
            self.grants.overfull.push(self.table[slot].id);
        }
        self.table.end_fetch(slot, key, || Reply::Done);
    }

    /// Delivers a stream's messages to one member of a group, or else to the listeners on their inbox.
    ///
    /// Their receipt waits for room in the outbox, so a slow reader slows its consumer instead of losing messages.
    pub(super) fn deliver_from_stream(
        &mut self,
        routing: &mut Routing,
        owner: ShardId,
        member: Option<SubscriptionKey>,
        deliveries: &Deliveries,
    ) {
        let (inbox, mut keys, mut congested) = (Subject::trusted(&deliveries.inbox), Vec::from_iter(member), None);
        if member.is_none() {
            routing
                .matches(inbox.into())
                .for_each_listener(|key| keys.extend(self.all[key].owners.contains(owner).then_some(key)));
        }
        for key in keys {
            let (subscription, mut hint) = (&mut self.all[key], Hint::default());
            let (slot, user) = (subscription.slot, self.table[subscription.slot].login.user.clone());
            if deliveries.only_for.as_ref().is_some_and(|name| *name != user.name) {
                continue;
            }
            // Each message has the subject that it was stored under, which the right to the inbox does not cover.
            let may_read = |it: &Message<'_>| it.address() == inbox.into() || user.read.allows(it.address(), &mut hint);
            for message in deliveries.messages().filter(may_read) {
                offer(subscription, self.table, self.cx, &MessageRef::new(ConnectionId::BROKER, message));
            }
            let is_open = self.table[slot].phase == Phase::Open && !subscription.is_tail;
            congested = congested.or((is_open && self.table.outbox(slot).is_congested()).then_some(slot));
        }
        match congested {
            Some(slot) => self.table[slot].subscribing.receipts.push(deliveries.receipt),
            None => self.cx.mesh.send_receipt(deliveries.receipt),
        }
    }

    /// Gives `notice` to a requester's own subscription to the reply address of its request.
    pub(super) fn notify_inbox(&mut self, routing: &mut Routing, request: &MessageRef<'_>, notice: Notice) {
        let (Some(slot), Some(reply)) = (self.table.find(request.publisher), request.reply()) else { return };
        let mut inbox: Option<&Label> = None;
        routing.matches(reply.into()).for_each_listener(|key| {
            let it = &self.all[key];
            inbox = inbox.or((it.slot == slot && !it.is_tail && !it.is_ending).then_some(&it.label));
        });
        if let Some(label) = inbox {
            self.table.notify_of(slot, label, notice);
        }
    }
}
