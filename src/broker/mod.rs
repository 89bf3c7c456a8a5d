//! One shard's share of the broker: its connections' subscriptions and outboxes, and the families that it owns.
//!
//! It does no I/O and knows no wire format. Sessions call it; it gives back bytes to send and batches for its peers.

mod audience;
mod budget;
mod connection;
pub mod matcher;
mod mesh;
mod outbox;
mod output;
mod parcel;
mod placement;
mod publish;
mod settle;
mod subscription;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::VecDeque;

use audience::Audiences;
use connection::Connections;
pub use connection::Slot;
pub use mesh::Batch;
use mesh::{Control, Item, Outgoing};
use outbox::Outbox;
pub use outbox::{Encoder, Notice};
pub use output::Output;
pub use parcel::{Held, Parcel};
pub use placement::{MAX_SHARDS, Placement, ShardId, ShardSet};
use settle::Rounds;
use slab::Slab;
use subscription::Subscription;
pub use subscription::{SubscribeError, Wanted};

use crate::config::Limits;
use crate::message::ConnectionId;

/// The call did nothing. Make it again once [`Broker::next_woken`] has named the connection.
#[derive(Debug, PartialEq, Eq)]
pub struct Wait;

pub struct Broker {
    shard: ShardId,
    placement: Placement,
    limits: Limits,
    next_id: ConnectionId,
    connections: Connections,
    subscriptions: Slab<Subscription>,
    audiences: Audiences,
    rounds: Rounds,
    incoming: VecDeque<(ShardId, Batch)>,
    outgoing: Outgoing,
    /// The shards that may still publish, and those that may still forward a message.
    publishing: ShardSet,
    forwarding: ShardSet,
}

impl Broker {
    /// `boot` counts the starts in this data directory, and keeps connection IDs unique.
    pub fn new(shard: ShardId, placement: Placement, limits: Limits, boot: u32) -> Self {
        Self {
            shard,
            limits,
            next_id: ConnectionId(u64::from(boot) << ConnectionId::SERIAL_BITS | (u64::from(shard.0) + 1)),
            connections: Connections::default(),
            subscriptions: Slab::new(),
            audiences: Audiences::default(),
            rounds: Rounds::default(),
            incoming: VecDeque::new(),
            outgoing: Outgoing::new(placement.shard_count()),
            publishing: placement.shards(),
            forwarding: placement.shards(),
            placement,
        }
    }

    #[inline]
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn open(&mut self, encoder: Box<dyn Encoder>) -> Slot {
        let id = self.next_id;
        self.next_id.0 += self.placement.shard_count() as u64;
        self.connections.open(id, Outbox::new(encoder, self.limits.outbox))
    }

    /// Replaces the encoder that the connection was opened with, for what is not yet encoded.
    pub fn set_encoder(&mut self, slot: Slot, encoder: Box<dyn Encoder>) {
        self.connections.outbox(slot).set_encoder(encoder);
    }

    pub fn connection_id(&self, slot: Slot) -> ConnectionId {
        self.connections[slot].id
    }

    /// Forgets a connection. What it has published is still delivered.
    pub fn remove(&mut self, slot: Slot) {
        self.unsubscribe_all(slot);
        self.connections.remove(slot);
    }

    /// Sends the bytes that `write` appends, after all that is already waiting for the connection.
    pub fn reply(&mut self, slot: Slot, write: impl FnOnce(&mut Vec<u8>)) {
        self.connections.budget.spend_on_input(0);
        self.connections.outbox(slot).reply(write);
    }

    pub fn has_sent_all(&self, slot: Slot) -> bool {
        self.connections.peek_outbox(slot).is_idle()
    }

    /// Whether the client keeps asking and does not read the answers, which may not be dropped.
    pub fn is_overrun(&self, slot: Slot) -> bool {
        self.connections.peek_outbox(slot).is_overrun()
    }

    /// Whether this turn has done its share. Sessions then leave the rest of their input for a later one.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.connections.budget.is_spent()
    }

    /// Counts input that led to no other call against the turn's share.
    pub fn count_input(&mut self, bytes: usize) {
        self.connections.budget.spend_on_input(bytes);
    }

    /// Takes a peer's batch, to be worked through in the coming turns.
    pub fn accept_batch(&mut self, from: ShardId, batch: Batch) {
        self.incoming.push_back((from, batch));
    }

    /// Works through a share of the peers' batches. The connections then get a share of their own.
    pub fn start_turn(&mut self) {
        self.connections.budget.renew();
        while let Some((from, mut batch)) = self.incoming.pop_front() {
            while !self.is_busy() {
                match batch.pop() {
                    Some(Item::Small(hop, parcel)) => self.on_message(from, hop, &parcel),
                    Some(Item::Large(hop, message)) => self.on_message(from, hop, &message.parcel()),
                    Some(Item::Control(control)) => self.on_control(from, control),
                    None => break,
                }
            }
            if !batch.is_empty() {
                self.incoming.push_front((from, batch));
                break;
            }
            self.outgoing.recycle(batch);
        }
        self.connections.budget.renew();
    }

    /// Call before taking the turn's batches and outputs.
    pub fn end_turn(&mut self) {
        self.start_rounds();
        self.connections.budget.renew();
    }

    /// Whether another turn has something to do even if nothing new arrives.
    pub fn has_work(&self) -> bool {
        !self.incoming.is_empty() || self.connections.has_output()
    }

    pub fn next_batch(&mut self) -> Option<(ShardId, Batch)> {
        self.outgoing.take()
    }

    /// The next bytes to send, possibly none. Give each back to [`Broker::sent`].
    pub fn next_output(&mut self) -> Option<(Slot, Output)> {
        self.connections.next_output()
    }

    pub fn sent(&mut self, slot: Slot, output: Output) {
        self.connections.sent(slot, output);
    }

    /// A connection that was told to [`Wait`], and may try again. It may have been removed since.
    pub fn next_woken(&mut self) -> Option<Slot> {
        self.connections.next_woken()
    }

    /// Promises that this shard's connections publish nothing more.
    pub fn stop(&mut self) {
        self.placement.shards().for_each(|shard| self.tell(shard, Control::Quiet));
    }

    /// Whether every shard has stopped, and the last message for this one is in its outboxes.
    pub fn is_drained(&self) -> bool {
        self.forwarding.is_empty()
    }

    fn wait(&mut self, slot: Slot) -> Wait {
        self.connections[slot].waiting = true;
        Wait
    }

    /// A hop to this same shard is a function call.
    fn tell(&mut self, to: ShardId, control: Control) {
        if to == self.shard { self.on_control(to, control) } else { self.outgoing.control(to, control) }
    }

    fn on_control(&mut self, from: ShardId, control: Control) {
        match control {
            Control::Register(interest) => self.on_register(from, &interest),
            Control::Registered(key) => self.on_registered(from, key),
            Control::Unregister(interest) => self.on_unregister(from, &interest),
            Control::Unregistered(key) => self.on_unregistered(from, key),
            Control::Declined(group, message) => self.on_declined(&group, &message.parcel()),
            Control::NoResponders(request) => self.on_no_responders(request),
            Control::Settle(id) => self.on_settle(from, id),
            Control::Settled(id) => self.on_settled(id),
            Control::Probe(round) => self.tell(from, Control::Placed(round)),
            Control::Placed(round) => self.on_placed(round),
            Control::Quiet => {
                self.publishing.remove(from);
                if self.publishing.is_empty() {
                    self.placement.shards().for_each(|shard| self.tell(shard, Control::Drained));
                }
            }
            Control::Drained => self.forwarding.remove(from),
        }
    }
}
