//! A message's path: from its publisher's shard to its owner, and from there to its subscribers' outboxes.

use slab::Slab;

use super::audience::Matched;
use super::connection::{Connections, Slot};
use super::mesh::{Control, Hop};
use super::outbox::Notice;
use super::parcel::{Held, Parcel};
use super::placement::{ShardId, ShardSet};
use super::subscription::{Subscription, SubscriptionKey};
use super::{Broker, Wait};
use crate::message::{Draft, Message};

/// What came of choosing groups' members for a message.
#[derive(Default)]
struct Shared {
    /// Some member was chosen.
    taken: bool,
    /// One of them is on another shard.
    crossed: bool,
}

impl Broker {
    /// Succeeds if the connection may publish now.
    #[inline]
    pub fn admit(&mut self, slot: Slot) -> Result<(), Wait> {
        let connection = &self.connections[slot];
        // A reply could overtake the subscription that is meant to catch it, had that not reached its owners.
        if connection.credit.is_used_up() || connection.starting > 0 { Err(self.wait(slot)) } else { Ok(()) }
    }

    /// Publishes a message, unless the connection must wait first.
    #[inline]
    pub fn publish(&mut self, slot: Slot, message: Message<'_>) -> Result<(), Wait> {
        self.admit(slot)?;
        let parcel = Parcel::new(self.connections[slot].id, message);
        self.connections.budget.spend_on_input(parcel.size());
        let owner = self.placement.owner(message.address());
        let crossed = if owner == self.shard {
            self.route(self.shard, &parcel)
        } else {
            self.outgoing.message(owner, Hop::Owner, &parcel);
            true
        };
        if crossed {
            self.charge(slot, owner, parcel.size());
        }
        self.after_message();
        Ok(())
    }

    /// Answers a request as if nobody were subscribed to it.
    pub fn turn_away(&mut self, slot: Slot, request: Message<'_>) {
        self.connections.budget.spend_on_input(request.as_bytes().len());
        self.on_no_responders(addresses_of(&Parcel::new(self.connections[slot].id, request)));
    }

    #[inline]
    pub(super) fn on_message(&mut self, from: ShardId, hop: Hop, parcel: &Parcel<'_>) {
        self.connections.budget.spend_on_input(parcel.size());
        match hop {
            Hop::Owner => _ = self.route(from, parcel),
            Hop::Subscribers => {
                let matched = self.audiences.of(parcel.message.address());
                deliver_to_listeners(&matched, from, parcel, &mut self.subscriptions, &mut self.connections);
            }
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

    #[inline]
    fn after_message(&mut self) {
        self.connections.budget.spend_on_matching(self.audiences.take_effort());
        if !self.connections.used_up.is_empty() {
            self.end_used_up();
        }
    }

    /// The owner's part. Says whether the message went on to another shard.
    #[inline]
    fn route(&mut self, origin: ShardId, parcel: &Parcel<'_>) -> bool {
        let matched = self.audiences.of(parcel.message.address());
        let (mut shards, mut crossed) = (ShardSet::default(), false);
        matched.iter().for_each(|audience| shards.insert_all(&audience.shards));
        for shard in shards {
            if shard == self.shard {
                deliver_to_listeners(&matched, shard, parcel, &mut self.subscriptions, &mut self.connections);
            } else {
                self.outgoing.message(shard, Hop::Subscribers, parcel);
                self.rounds.unprobed.insert(shard);
                crossed = true;
            }
        }
        let unheard = parcel.message.reply().is_some() && !matched.has_listener_for(parcel.publisher);
        let shared = if matched.has_groups() { self.share(parcel, None) } else { Shared::default() };
        if unheard && !shared.taken {
            self.tell(origin, Control::NoResponders(addresses_of(parcel)));
        }
        crossed || shared.crossed
    }

    /// Gives a message to one member of each group that matches, or of `only` one.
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

    /// Tells a requester that nobody listened, through its subscription to the reply address.
    pub(super) fn on_no_responders(&mut self, request: Held) {
        let Parcel { publisher, message, .. } = request.parcel();
        let (Some(slot), Some(reply)) = (self.connections.find(publisher), message.reply()) else { return };
        let matched = self.audiences.of(reply.into());
        let listeners = matched.iter().flat_map(|audience| &audience.listeners);
        let mut subscriptions = listeners.map(|key| &self.subscriptions[key.index()]);
        if let Some(inbox) = subscriptions.find(|subscription| subscription.connection == Some(slot)) {
            self.connections.outbox(slot).notify(&inbox.label, Notice::NoResponders(request));
        }
    }
}

/// A copy of a request without its headers and payload.
fn addresses_of(request: &Parcel<'_>) -> Held {
    let draft = Draft { reply: request.message.reply(), ..Draft::new(request.message.address(), &[]) };
    Parcel::new(request.publisher, draft.encode(&mut Vec::new())).hold()
}

#[inline]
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
#[inline]
fn deliver(
    key: SubscriptionKey,
    subscription: &mut Subscription,
    parcel: &Parcel<'_>,
    connections: &mut Connections,
) -> bool {
    let Some(slot) = subscription.connection.filter(|_| subscription.delivered < subscription.max) else {
        return false;
    };
    subscription.delivered += 1;
    if subscription.delivered == subscription.max {
        connections.used_up.push(key);
    }
    connections.budget.spend_on_output(parcel.size());
    connections.outbox(slot).deliver(&subscription.label, parcel);
    true
}
