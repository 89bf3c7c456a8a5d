//! A message's path: from its publisher's shard to its owner, and from there to its subscribers' outboxes.

use std::mem;

use slab::Slab;

use super::audience::Matched;
use super::connection::{Connections, Slot};
use super::mesh::{Control, Hop};
use super::placement::{ShardId, ShardSet};
use super::subscription::{Subscription, SubscriptionKey};
use super::ticket::{Ticket, addresses_of};
use super::{Broker, Wait, window};
use crate::address::Address;
use crate::message::{Draft, Message};
use crate::message::{LARGE, Parcel};
use crate::store::Refusal;

/// What came of choosing groups' members for a message.
#[derive(Default)]
struct Shared {
    /// Some member was chosen.
    taken: bool,
    /// One of them is on another shard.
    crossed: bool,
}

impl Broker {
    /// Succeeds if the connection may send anything to an owner now.
    #[inline(always)]
    pub fn admit(&mut self, slot: Slot) -> Result<(), Wait> {
        let connection = &self.connections[slot];
        // A reply could overtake the subscription that is meant to catch it, had that not reached its owners.
        if connection.credit.is_used_up() || connection.starting > 0 { Err(self.wait(slot)) } else { Ok(()) }
    }

    /// Succeeds if the connection may send this message now.
    #[inline(always)]
    pub fn admit_message(&mut self, slot: Slot, message: Message<'_>) -> Result<(), Wait> {
        if !self.backed_up.is_empty() && self.is_for_a_backed_up_disk(message) {
            self.held_back.insert(self.connections[slot].id);
            return Err(self.wait(slot));
        }
        self.admit(slot)
    }

    #[cold]
    fn is_for_a_backed_up_disk(&mut self, message: Message<'_>) -> bool {
        self.backed_up.contains(self.placement.owner(message.address()))
            && self.policies.complete(message.address(), message.choices()).is_persistent()
    }

    pub(super) fn on_backed_up(&mut self, owner: ShardId, is_backed_up: bool) {
        if is_backed_up {
            return self.backed_up.insert(owner);
        }
        self.backed_up.remove(owner);
        self.wake_held_back();
    }

    pub(super) fn wake_held_back(&mut self) {
        for id in mem::take(&mut self.held_back) {
            if let Some(slot) = self.connections.find(id) {
                self.connections.wake(slot);
            }
        }
    }

    /// Call after [`Broker::admit_message`] and [`Broker::check_publish`].
    #[inline(always)]
    pub fn publish(&mut self, slot: Slot, ticket: Ticket, message: Message<'_>) {
        self.count_publish(slot, message.payload().len());
        if self.policies.is_empty() {
            self.publish_as_it_is(slot, ticket, message)
        } else {
            self.publish_with_defaults(slot, ticket, message)
        }
    }

    #[inline(never)]
    fn publish_with_defaults(&mut self, slot: Slot, ticket: Ticket, message: Message<'_>) {
        let (choices, mut bytes) =
            (self.policies.complete(message.address(), message.choices()), mem::take(&mut self.completed));
        bytes.clear();
        let is_complete = choices == message.choices();
        self.publish_as_it_is(
            slot,
            ticket,
            if is_complete { message } else { Draft { choices, ..message.draft() }.encode(&mut bytes) },
        );
        bytes.shrink_to(LARGE * 64);
        self.completed = bytes;
    }

    #[inline(always)]
    fn publish_as_it_is(&mut self, slot: Slot, ticket: Ticket, message: Message<'_>) {
        let (parcel, choices) = (Parcel::new(self.connections[slot].id, message), message.choices());
        if (choices.is_persistent() || choices.is_queue()) && matches!(message.address(), Address::Channel(_)) {
            self.connections.budget.spend_on_input(parcel.size());
            return self.answer(
                self.shard,
                parcel.publisher,
                ticket,
                (Err(Refusal::NotOnChannels), false),
                Some(addresses_of(&parcel)),
            );
        }
        let owner = self.placement.owner(message.address());
        if self.send_to(owner, ticket, &parcel) {
            self.charge(slot, owner, parcel.size());
        }
    }

    /// Says whether the message may still be on its way.
    #[inline(always)]
    pub(super) fn send_to(&mut self, owner: ShardId, ticket: Ticket, parcel: &Parcel<'_>) -> bool {
        self.connections.budget.spend_on_input(parcel.size());
        if owner != self.shard {
            self.outgoing.for_owner(owner, ticket, parcel);
            return true;
        }
        let is_under_way = self.route(owner, ticket, parcel);
        self.after_message();
        is_under_way
    }

    /// Answers a request as if nobody were subscribed to it.
    pub fn turn_away(&mut self, slot: Slot, request: Message<'_>) {
        self.connections.budget.spend_on_input(request.as_bytes().len());
        self.on_no_responders(addresses_of(&Parcel::new(self.connections[slot].id, request)));
    }

    #[inline(always)]
    pub(super) fn on_message(&mut self, from: ShardId, hop: Hop, ticket: Option<Ticket>, parcel: &Parcel<'_>) {
        self.connections.budget.spend_on_input(parcel.size());
        match hop {
            Hop::Owner(number) => _ = self.route(from, Ticket::Plain(number), parcel),
            Hop::Ticketed => _ = self.route(from, ticket.expect("it came with the message"), parcel),
            Hop::Backlog(key, receipt) => {
                if !window::receive(
                    key,
                    &mut self.subscriptions[key.index()],
                    from,
                    receipt,
                    parcel,
                    &mut self.connections,
                ) {
                    self.hand_back(key, from, receipt.id);
                }
            }
            Hop::Subscribers => {
                let matched = self.audiences.of(parcel.message.address());
                deliver_to_listeners(&matched, from, parcel, &mut self.subscriptions, &mut self.connections);
            }
            Hop::Tails => self.deliver_to_tails(from, parcel),
            Hop::Member(key) => {
                let member = &mut self.subscriptions[key.index()];
                if !deliver(key, member, parcel, &mut self.connections)
                    && let Some(group) = member.interest.group.clone()
                {
                    // This follows the member's `Unregister`, so the owner cannot choose it again.
                    self.tell(from, Control::Declined(group, parcel.hold()));
                }
            }
        }
        self.after_message();
    }

    pub(super) fn on_declined(&mut self, group: &str, parcel: &Parcel<'_>) {
        if self.share(parcel, Some(group)).crossed {
            self.extend_rounds();
        }
        self.after_message();
    }

    #[inline(always)]
    pub(super) fn after_message(&mut self) {
        self.connections.budget.spend_on_matching(self.audiences.take_effort());
        if !self.connections.used_up.is_empty() {
            self.end_used_up();
        }
    }

    /// The owner's part. Says whether the message may still be on its way.
    #[inline(always)]
    fn route(&mut self, origin: ShardId, ticket: Ticket, parcel: &Parcel<'_>) -> bool {
        self.observe(ticket.queues().is_empty(), parcel);
        if self.is_plain(&ticket, parcel) {
            return self.forward(origin, parcel, false);
        }
        self.take_in(origin, ticket, parcel);
        true
    }

    /// Passes a message to those who are online. Says whether it went on to another shard.
    ///
    /// A request that `is_kept` for a durable may yet be answered.
    #[inline(always)]
    pub(super) fn forward(&mut self, origin: ShardId, parcel: &Parcel<'_>, is_kept: bool) -> bool {
        if parcel.message.choices().is_latest() {
            self.store.keep_last_value(self.now, parcel);
        }
        let matched = self.audiences.of(parcel.message.address());
        deliver_to_listeners(&matched, self.shard, parcel, &mut self.subscriptions, &mut self.connections);
        let (mut shards, mut crossed) = (ShardSet::default(), false);
        if self.placement.shard_count() > 1 {
            matched.iter().for_each(|audience| shards.insert_all(&audience.shards));
            shards.visit(|shard| {
                if shard != self.shard {
                    self.outgoing.message(shard, Hop::Subscribers, parcel);
                    self.rounds.unprobed.insert(shard);
                    crossed = true;
                }
            });
        }
        let unheard = parcel.message.reply().is_some() && !matched.has_listener_for(parcel.publisher);
        let shared = if matched.has_groups() { self.share(parcel, None) } else { Shared::default() };
        if unheard && !shared.taken && !is_kept {
            self.tell(origin, Control::NoResponders(addresses_of(parcel)));
        }
        crossed || shared.crossed
    }

    /// Passes a copy of a queue message to the tails that match it.
    #[cold]
    pub(super) fn copy_to_tails(&mut self, parcel: &Parcel<'_>) {
        for shard in self.audiences.of(parcel.message.address()).tail_shards() {
            if shard == self.shard {
                self.deliver_to_tails(shard, parcel);
            } else {
                self.outgoing.message(shard, Hop::Tails, parcel);
                self.rounds.unprobed.insert(shard);
            }
        }
    }

    #[cold]
    fn deliver_to_tails(&mut self, owner: ShardId, parcel: &Parcel<'_>) {
        for &key in self.audiences.of(parcel.message.address()).iter().flat_map(|audience| &audience.listeners) {
            let subscription = &mut self.subscriptions[key.index()];
            self.connections.budget.spend_on_matching(1);
            if subscription.interest.is_tail() && subscription.owners.contains(owner) {
                deliver(key, subscription, parcel, &mut self.connections);
            }
        }
    }

    /// Gives a message to one member of each group that matches, or of `only` one.
    #[inline(never)]
    fn share(&mut self, parcel: &Parcel<'_>, only: Option<&str>) -> Shared {
        let mut shared = Shared::default();
        let effort = self.audiences.of(parcel.message.address()).choose_members(parcel.publisher, only, |member| {
            shared.taken = true;
            if member.home == self.shard {
                deliver(member.key, &mut self.subscriptions[member.key.index()], parcel, &mut self.connections);
            } else {
                self.outgoing.message(member.home, Hop::Member(member.key), parcel);
                self.rounds.unprobed.insert(member.home);
                shared.crossed = true;
            }
        });
        self.connections.budget.spend_on_matching(effort);
        shared
    }
}

#[inline(always)]
fn deliver_to_listeners(
    matched: &Matched<'_>,
    owner: ShardId,
    parcel: &Parcel<'_>,
    subscriptions: &mut Slab<Subscription>,
    connections: &mut Connections,
) {
    for audience in matched.iter() {
        for &key in &audience.listeners {
            let subscription = &mut subscriptions[key.index()];
            if subscription.owners.contains(owner) && subscription.deaf_to != Some(parcel.publisher) {
                deliver(key, subscription, parcel, connections);
            } else {
                connections.budget.spend_on_matching(1);
            }
        }
    }
}

/// Says whether the subscription still took the message.
#[inline(always)]
fn deliver(
    key: SubscriptionKey,
    subscription: &mut Subscription,
    parcel: &Parcel<'_>,
    connections: &mut Connections,
) -> bool {
    let Some(slot) = subscription.connection.filter(|_| subscription.delivered < subscription.max) else {
        return false;
    };
    subscription.count_delivery(key, connections);
    connections.deliver(slot, &subscription.label, parcel);
    true
}
