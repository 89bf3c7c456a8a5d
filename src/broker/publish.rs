//! A message's path: from its publisher's shard to its owner, and from there to its subscribers' outboxes.

use slab::Slab;

use super::audience::Matched;
use super::connection::{Connections, Slot};
use super::mesh::{Control, Hop};
use super::outbox::Notice;
use super::parcel::Parcel;
use super::placement::{ShardId, ShardSet};
use super::subscription::Subscription;
use super::{Broker, Wait};
use crate::address::Subject;
use crate::message::{ConnectionId, Message};

impl Broker {
    /// Publishes a message, unless the connection must wait first.
    #[inline]
    pub fn publish(&mut self, slot: Slot, message: Message<'_>) -> Result<(), Wait> {
        let connection = &self.connections[slot];
        // A reply could overtake the subscription that is meant to catch it, had that not reached its owners.
        if connection.credit.is_used_up() || connection.starting > 0 {
            return Err(self.wait(slot));
        }
        let parcel = Parcel::new(connection.id, message);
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

    #[inline]
    pub(super) fn on_message(&mut self, from: ShardId, hop: Hop, parcel: &Parcel<'_>) {
        self.connections.budget.spend_on_input(parcel.size());
        match hop {
            Hop::Owner => _ = self.route(from, parcel),
            Hop::Subscribers => {
                let matched = self.audiences.of(parcel.message.address());
                deliver_to_listeners(&matched, from, parcel, &self.subscriptions, &mut self.connections);
            }
            Hop::Member(key) => deliver(&self.subscriptions[key.index()], parcel, &mut self.connections),
        }
        self.after_message();
    }

    #[inline]
    fn after_message(&mut self) {
        self.connections.budget.spend_on_matching(self.audiences.take_effort());
    }

    /// The owner's part. Says whether the message went on to another shard.
    #[inline]
    fn route(&mut self, origin: ShardId, parcel: &Parcel<'_>) -> bool {
        let mut matched = self.audiences.of(parcel.message.address());
        let mut shards = ShardSet::default();
        matched.iter().for_each(|audience| shards.insert_all(&audience.shards));
        let has_groups = matched.has_groups();
        if shards.is_empty() && !has_groups {
            if let Some(reply) = parcel.message.reply() {
                self.tell(origin, Control::NoResponders(parcel.publisher, reply.as_str().into()));
            }
            return false;
        }

        let mut crossed = false;
        let mut forward = |to, hop| {
            self.outgoing.message(to, hop, parcel);
            self.rounds.unprobed.insert(to);
            crossed = true;
        };
        for shard in shards {
            if shard == self.shard {
                deliver_to_listeners(&matched, shard, parcel, &self.subscriptions, &mut self.connections);
            } else {
                forward(shard, Hop::Subscribers);
            }
        }
        if has_groups {
            matched.choose_members(|member| {
                if member.home == self.shard {
                    deliver(&self.subscriptions[member.key.index()], parcel, &mut self.connections);
                } else {
                    forward(member.home, Hop::Member(member.key));
                }
            });
        }
        crossed
    }

    /// Tells a requester that nobody listened, through its subscription to the reply address.
    pub(super) fn on_no_responders(&mut self, requester: ConnectionId, reply: Box<str>) {
        let Some(slot) = self.connections.find(requester) else { return };
        let matched = self.audiences.of(Subject::trusted(reply.as_bytes()).into());
        let listeners = matched.iter().flat_map(|audience| &audience.listeners);
        let mut subscriptions = listeners.map(|key| &self.subscriptions[key.index()]);
        if let Some(inbox) = subscriptions.find(|subscription| subscription.connection == Some(slot)) {
            self.connections.outbox(slot).notify(&inbox.label, Notice::NoResponders(reply));
        }
    }
}

#[inline]
fn deliver_to_listeners(
    matched: &Matched<'_>,
    owner: ShardId,
    parcel: &Parcel<'_>,
    subscriptions: &Slab<Subscription>,
    connections: &mut Connections,
) {
    for audience in matched.iter() {
        for key in &audience.listeners {
            let subscription = &subscriptions[key.index()];
            if subscription.owners.contains(owner) {
                deliver(subscription, parcel, connections);
            }
        }
    }
}

#[inline]
fn deliver(subscription: &Subscription, parcel: &Parcel<'_>, connections: &mut Connections) {
    if let Some(slot) = subscription.connection {
        connections.budget.spend_on_output(parcel.size());
        connections.outbox(slot).deliver(&subscription.label, parcel);
    }
}
