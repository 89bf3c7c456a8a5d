//! One shard's share of the broker: its connections' subscriptions and outboxes, and the families that it owns.
//!
//! It does no I/O and knows no wire format. Sessions call it; it gives back bytes to send, batches for its peers
//! and jobs for the disk.

mod audience;
mod budget;
mod clerk;
mod connection;
mod dead_letter;
mod dispatch;
mod flow;
mod gate;
mod intake;
mod last_values;
pub mod matcher;
mod mesh;
mod meter;
mod outbox;
mod output;
mod placement;
mod policies;
mod pressure;
mod publish;
mod settle;
mod subscription;
mod takers;
#[cfg(test)]
pub(crate) mod tests;
mod ticket;
mod verdict;
mod window;

use std::collections::VecDeque;

use audience::Audiences;
use clerk::Clerk;
pub use clerk::{CatalogError, Request, Tally};
use connection::Connections;
pub use connection::{Overrun, Slot};
use flow::Flows;
use gate::Gate;
pub use mesh::Batch;
use mesh::{Control, Item, Outgoing};
pub use outbox::{Encoder, Losses, Notice};
use outbox::{Label, Outbox};
pub use output::Output;
pub use placement::{MAX_SHARDS, Placement, ShardId, ShardSet};
use policies::Policies;
use pressure::Pressure;
use settle::Rounds;
use slab::Slab;
pub use subscription::{SubscribeError, Wanted};
use subscription::{Subscription, SubscriptionKey};
use takers::Takers;
pub use ticket::{Answer, AnswerKind, Confirms, Ticket};
use tracing::warn;

use crate::config::{Limits, Policy};
use crate::log::{Done, Job, Room};
use crate::message::ConnectionId;
use crate::store::{BacklogKey, Store};
use crate::time::Time;

/// The call did nothing. Make it again once [`Broker::next_woken`] has named the connection.
#[derive(Debug, PartialEq, Eq)]
pub struct Wait;

/// What all the shards start from.
#[derive(Clone)]
pub struct Setup {
    pub placement: Placement,
    pub limits: Limits,
    pub policies: Vec<Policy>,
    /// The count of starts in this data directory, which keeps IDs unique.
    pub boot: u32,
}

pub struct Broker {
    shard: ShardId,
    placement: Placement,
    limits: Limits,
    policies: Policies,
    now: Time,

    // As the home of its connections.
    next_id: ConnectionId,
    connections: Connections,
    subscriptions: Slab<Subscription>,
    /// The windows that may have something to lend.
    windows: Vec<SubscriptionKey>,
    pressure: Pressure,
    no_label: Label,
    /// Scratch space: a message with its policies' defaults.
    completed: Vec<u8>,

    // As the owner of its families.
    audiences: Audiences,
    store: Store,
    gate: Gate,
    flows: Flows,
    takers: Takers,
    rounds: Rounds,
    /// Confirms that are gathering for a connection, and its home.
    confirms: Option<(ShardId, ConnectionId, Confirms)>,
    targets: intake::Targets,
    scratch: dispatch::Scratch,
    /// The gate or the store has something to do that waits for nothing.
    has_more: bool,
    clerk: Clerk,

    incoming: VecDeque<(ShardId, Batch)>,
    outgoing: Outgoing,
    /// The shards that may still publish, and those that may still forward a message.
    publishing: ShardSet,
    forwarding: ShardSet,
}

impl Broker {
    /// `store` is what the shard has recovered.
    pub fn new(shard: ShardId, Setup { placement, limits, policies, boot }: Setup, mut store: Store) -> Self {
        let shards = placement.shard_count();
        store.limit_memory(limits.last_value_bytes() / shards, limits.memory / shards / 4);
        let mut broker = Self {
            shard,
            limits,
            policies: Policies::new(&policies),
            now: Time::default(),
            next_id: ConnectionId(u64::from(boot) << ConnectionId::SERIAL_BITS | (u64::from(shard.0) + 1)),
            connections: Connections::new(),
            subscriptions: Slab::new(),
            windows: Vec::new(),
            pressure: Pressure::default(),
            no_label: Label::default(),
            completed: Vec::new(),
            audiences: Audiences::default(),
            store,
            gate: Gate::default(),
            flows: Flows::default(),
            takers: Takers::default(),
            rounds: Rounds::default(),
            confirms: None,
            targets: intake::Targets::default(),
            scratch: dispatch::Scratch::default(),
            has_more: true,
            clerk: Clerk::default(),
            incoming: VecDeque::new(),
            outgoing: Outgoing::new(placement.shard_count()),
            publishing: placement.shards(),
            forwarding: placement.shards(),
            placement,
        };
        let recovered: Vec<_> = broker.store.backlogs.iter().map(|(key, _)| BacklogKey(key as u32)).collect();
        recovered.into_iter().for_each(|key| broker.open_flow(key));
        broker.store.catalog.clone().iter().for_each(|durable| broker.start_collecting(durable));
        broker
    }

    /// A shard whose store has no disk behind it, for tests and benchmarks of all else.
    pub fn without_disk(shard: ShardId, placement: Placement, limits: Limits) -> Self {
        Self::new(shard, Setup { placement, limits, policies: Vec::new(), boot: 1 }, Store::without_disk(shard.0))
    }

    #[inline]
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn open(&mut self, encoder: Box<dyn Encoder>) -> Slot {
        let id = self.next_id;
        self.next_id.0 += self.placement.shard_count() as u64;
        self.connections.open(id, Outbox::new(encoder, self.limits.outbox, &self.connections.meter))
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
        self.connections.outbox(slot).reply(false, write);
    }

    /// The same, but ahead of all that has not been encoded.
    pub fn reply_first(&mut self, slot: Slot, write: impl FnOnce(&mut Vec<u8>)) {
        self.connections.outbox(slot).reply(true, write);
    }

    /// Counts what a session holds of frames that are not yet whole against the memory budget.
    pub fn hold_input(&mut self, slot: Slot, bytes: usize) {
        self.connections[slot].input.set(bytes);
    }

    /// Whether a socket has not yet taken the connection's last output.
    pub fn is_sending(&self, slot: Slot) -> bool {
        self.connections.peek_outbox(slot).sending_bytes() > 0
    }

    pub fn losses(&self, slot: Slot) -> Losses {
        self.connections.peek_outbox(slot).losses()
    }

    /// A connection that must be closed.
    pub fn next_condemned(&mut self) -> Option<(Slot, Overrun)> {
        self.connections.next_condemned()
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
    pub fn start_turn(&mut self, now: Time) {
        self.now = now;
        self.connections.meter.now.set(now);
        self.connections.turn = self.connections.turn.wrapping_add(1);
        self.connections.budget.renew();
        while let Some((from, mut batch)) = self.incoming.pop_front() {
            while !self.is_busy() {
                match batch.pop() {
                    Some(Item::Small(hop, ticket, parcel)) => self.on_message(from, hop, ticket, &parcel),
                    Some(Item::Large(hop, ticket, message)) => self.on_message(from, hop, ticket, &message.parcel()),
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

    /// Call before taking the turn's batches, outputs and jobs.
    pub fn end_turn(&mut self) {
        self.has_more = false;
        self.connections.budget.renew();
        self.open_gate();
        self.work_as_clerk();
        self.lend();
        let entered = self.gate.entered;
        self.connections.budget.renew();
        self.dispatch();
        self.start_rounds();
        self.watch_memory();
        self.has_more |= self.store.reclaim(self.now) || self.gate.entered != entered;
        if self.publishing.is_empty()
            && self.forwarding.contains(self.shard)
            && self.gate.is_empty()
            && self.flows.is_quiet()
        {
            self.placement.shards().for_each(|shard| self.tell(shard, Control::Drained));
        }
        self.connections.budget.renew();
    }

    /// Whether another turn has something to do even if nothing new arrives.
    pub fn has_work(&self) -> bool {
        let for_backlogs = self.flows.has_due() || self.takers.has_work() || !self.windows.is_empty();
        self.has_more || for_backlogs || !self.incoming.is_empty() || self.connections.has_output()
    }

    /// When another turn has something to do even then.
    pub fn next_deadline(&self) -> Option<Time> {
        [self.flows.next_deadline(), self.store.log.next_deadline(), self.pressure.review_at]
            .into_iter()
            .flatten()
            .min()
    }

    /// The next thing for the disk to do. Give its result to [`Broker::job_done`].
    pub fn next_job(&mut self) -> Option<Job> {
        self.store.log.next_job(self.now)
    }

    /// Call between [`Broker::start_turn`] and [`Broker::end_turn`].
    pub fn job_done(&mut self, done: Done) {
        self.store.log.done(self.now, done);
        self.flows.wake_stalled();
    }

    pub fn next_batch(&mut self) -> Option<(ShardId, Batch)> {
        self.outgoing.take()
    }

    /// The next bytes to send, possibly none. Give each back to [`Broker::sent`].
    pub fn next_output(&mut self) -> Option<(Slot, Output)> {
        self.connections.next_output()
    }

    /// `is_sent` says whether the socket took all of it, rather than broke.
    pub fn sent(&mut self, slot: Slot, output: Output, is_sent: bool) {
        if is_sent {
            self.settle_sent(slot, &output.receipts);
        }
        self.connections.sent(slot, output);
        self.unchoke(slot);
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

    /// Saves the last values and syncs the log. Says whether that is done; until then, go on with turns and jobs.
    pub fn close(&mut self) -> bool {
        match self.store.save_last_values(self.now) {
            Room::Soon => return false,
            Room::None => {
                warn!(shard = %self.shard, "the disk is full, so some last values are not saved; free some space")
            }
            Room::Ready => {}
        }
        self.store.log.close();
        self.store.log.is_closed()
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
            Control::Registered(key, values) => self.on_registered(from, key, values),
            Control::Forget(filter) => self.on_forget(&filter),
            Control::Unregister(interest) => self.on_unregister(from, &interest),
            Control::Unregistered(key) => self.on_unregistered(from, key),
            Control::Declined(group, message) => self.on_declined(&group, &message.parcel()),
            Control::NoResponders(request) => self.on_no_responders(request),
            Control::Stored(publisher, confirms) => self.on_stored(publisher, confirms),
            Control::Answer(answer) => self.on_answer(answer),
            Control::Buried(burial, is_stored) => self.on_buried(*burial, is_stored),
            Control::Loan(key, loan) => self.on_loan(from, key, loan),
            Control::Verdicts(verdicts) => self.on_verdicts(from, verdicts),
            Control::Abandon(key, verdict) => self.on_abandon(from, key, verdict),
            Control::Catalog(post) => self.on_catalog(from, *post),
            Control::Settle { id, has_verdicts } => self.settle_in_order(from, id, has_verdicts),
            Control::Settled(id) => self.on_settled(id),
            Control::Probe(round) => self.tell(from, Control::Placed(round)),
            Control::Placed(round) => self.on_placed(round),
            Control::Quiet => self.publishing.remove(from),
            Control::Drained => self.forwarding.remove(from),
        }
    }
}
