//! A shard's connections with their outboxes, and which of them have something to send or may go on reading.

use std::collections::VecDeque;
use std::fmt::Display;
use std::mem;

use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use slab::Slab;
use tracing::warn;

use super::connection::{Awaited, Connection, Eviction, PendingRequest, Phase, Slot, Wait};
use super::encoder::{Encoder, Label, Notice};
use super::login::Login;
use super::meter::Meter;
use super::outbox::Outbox;
use super::output::{Output, OutputPool};
use crate::address::Subject;
use crate::catalog::{Reply, Requester, Response};
use crate::config::Limits;
use crate::context::budget::Budget;
use crate::context::{Context, Role, index_by};
use crate::message::{ConnectionId, MessageRef};
use crate::placement::{MAX_SHARDS, ShardId};
use crate::routing::SubscriptionKey;

/// A connection is light while its last read had fewer bytes than this. No read asks for less, so that one emptied
/// its socket.
pub const LIGHT_BYTES: usize = 4 * 1024;

#[derive(Default)]
pub struct Table {
    all: Slab<(Connection, Outbox)>,
    by_id: HashMap<ConnectionId, Slot>,
    /// IDs rise by the count of brokers that there can be, so that no two make the same.
    next_id: u64,
    id_step: usize,
    /// How many shards share the node's memory.
    shard_count: usize,
    /// How many connections are still here although their sockets are gone.
    removed: usize,
    /// What all connections have received and not yet used.
    held_input: usize,
    /// The part of the shard's memory that is meant for that, and again for the buffers that sockets are read into.
    pub input_room: usize,
    /// Every connection that has something to send, and no send under way.
    to_send: VecDeque<Slot>,
    woken: VecDeque<Slot>,
    evicted: Vec<(ConnectionId, Eviction)>,
    /// The connections that have lately been sent last values.
    pub(super) joining: HashSet<Slot>,
    /// Some connection may be waiting for the response to a request.
    pub(super) may_have_requests: bool,
    pool: OutputPool,
    no_label: Label,
    pub(super) meter: Rc<Meter>,
    /// The most that the meter has shown while sending.
    pub(super) peak: usize,
    turn: u32,
}

impl Table {
    /// `boot` counts the starts in this data directory, which keeps IDs unique.
    pub(super) fn new(cx: &Context, boot: u32) -> Self {
        let next_id = u64::from(boot) << ConnectionId::SERIAL_BITS | (u64::from(cx.shard.0) + 1);
        let meter = Meter::new(cx.memory_share(), cx.limits.max_payload);
        let (id_step, shard_count) = match cx.role {
            Role::Whole => (cx.placement.shard_count(), cx.placement.shard_count()),
            Role::Home { shards } => (MAX_SHARDS, shards),
            Role::Owner => (MAX_SHARDS, cx.placement.shard_count()),
        };
        let mut table = Self { next_id, id_step, shard_count, meter, ..Self::default() };
        table.set_limits(&cx.limits);
        table
    }

    pub fn make_id(&mut self) -> ConnectionId {
        let next = self.next_id + self.id_step as u64;
        ConnectionId(mem::replace(&mut self.next_id, next))
    }

    pub fn open(&mut self, encoder: Box<dyn Encoder>, limits: &Limits) -> Slot {
        let (id, input) = (self.make_id(), self.meter.charge_for_message(0));
        let (login, request, is_waiting, is_cut_off, publishing, subscribing) = Default::default();
        let connection = Connection {
            id,
            phase: Phase::Open,
            login,
            request,
            is_waiting,
            is_cut_off,
            input,
            publishing,
            subscribing,
        };
        let slot = Slot(self.all.insert((connection, Outbox::new(encoder, limits.outbox, &self.meter))) as u32);
        self.by_id.insert(id, slot);
        slot
    }

    /// Frees what a closed connection has for its socket, which is gone. What it has published is still delivered.
    pub fn remove(&mut self, slot: Slot) {
        let (connection, outbox) = &mut self.all[slot.index()];
        (connection.phase, connection.login, connection.is_waiting) = (Phase::Removed, Login::default(), false);
        self.held_input -= connection.input.bytes();
        connection.input.set(0);
        outbox.reset();
        self.joining.remove(&slot);
        self.removed += 1;
        self.forget_if_done(slot);
    }

    /// Frees the slot of a removed connection once nothing refers to it.
    pub(super) fn forget_if_done(&mut self, slot: Slot) {
        let Connection { id, phase, publishing, subscribing, .. } = &self[slot];
        if *phase == Phase::Removed && subscribing.weight == 0 && !publishing.credit.is_numbering() {
            self.by_id.remove(&{ *id });
            self.all.remove(slot.index());
            self.removed -= 1;
        }
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// Counts the connections that still have their sockets.
    pub fn open_count(&self) -> usize {
        self.all.len() - self.removed
    }

    /// Finds a connection that still has its socket.
    pub fn find(&self, id: ConnectionId) -> Option<Slot> {
        self.find_also_removed(id).filter(|&slot| self[slot].phase != Phase::Removed)
    }

    pub(super) fn find_also_removed(&self, id: ConnectionId) -> Option<Slot> {
        self.by_id.get(&id).copied()
    }

    pub(super) fn slots(&self) -> impl Iterator<Item = Slot> {
        self.all.iter().filter(|(_, (it, _))| it.phase != Phase::Removed).map(|(index, _)| Slot(index as u32))
    }

    /// Whether the connection has a subscription with this label that it has not ended.
    pub fn is_subscribed(&self, slot: Slot, label: &[u8]) -> bool {
        self[slot].subscribing.live.contains_key(label)
    }

    #[cold]
    pub fn log_refusal(&mut self, slot: Slot, why: &dyn Display) {
        if !mem::replace(&mut self[slot].login.has_logged_refusal, true) {
            warn!(id = %self[slot].id, "refused: {why}");
        }
    }

    /// Counts what a session holds of frames that are not yet whole against the memory budget.
    pub fn hold_input(&mut self, slot: Slot, bytes: usize) {
        self.held_input = self.held_input - self[slot].input.bytes() + bytes;
        self[slot].input.set(bytes);
    }

    /// Says how much may be read at once from a socket.
    ///
    /// A connection that must wait keeps the rest of what was read, so thousands of them must each read little. A
    /// socket that `has_more` is read at once, so the present state decides for it. Any other may sit for long.
    pub fn read_limit(&self, has_more: bool) -> usize {
        let has_room = has_more && self.held_input < self.input_room;
        if has_room { usize::MAX } else { LIGHT_BYTES.max(self.input_room / self.all.len().max(1)) }
    }

    /// Notes how many bytes a read has taken from a connection's socket.
    pub fn note_read(&mut self, slot: Slot, len: usize) {
        self[slot].publishing.is_heavy = len >= LIGHT_BYTES;
    }

    /// Whether a connection sends so little that it goes ahead of others, both to be read and to publish.
    pub fn is_light(&self, slot: Slot) -> bool {
        !self[slot].publishing.is_heavy
    }

    #[inline(always)]
    pub fn outbox(&self, slot: Slot) -> &Outbox {
        &self.all[slot.index()].1
    }

    /// Gives an outbox for a change that leaves it with nothing new to send.
    pub fn outbox_mut(&mut self, slot: Slot) -> &mut Outbox {
        &mut self.all[slot.index()].1
    }

    /// Gives an outbox to put something in, and has it sent at the end of the turn.
    #[inline(always)]
    pub fn fill(&mut self, slot: Slot) -> &mut Outbox {
        if self.outbox(slot).is_resting() {
            self.start_filling(slot);
        }
        &mut self.all[slot.index()].1
    }

    #[inline(never)]
    fn start_filling(&mut self, slot: Slot) {
        self.all[slot.index()].1.start_filling(self.pool.take());
        self.to_send.push_back(slot);
    }

    /// Tells a connection something that is about none of its subscriptions.
    pub fn notify(&mut self, slot: Slot, notice: Notice) {
        let label = self.no_label.clone();
        self.fill(slot).notify(&label, notice);
    }

    /// Tells a connection about one of its subscriptions, unless the connection is closing.
    pub(super) fn notify_of(&mut self, slot: Slot, label: &Label, notice: Notice) {
        if self[slot].phase == Phase::Open {
            self.fill(slot).notify(label, notice);
        }
    }

    /// Has a connection's protocol end a consumer that has timed out. A notice could wait for ever in the outbox of a
    /// client that is stuck.
    #[cold]
    pub(super) fn report_timeout(&mut self, slot: Slot, label: &Label) {
        if self[slot].phase == Phase::Open && self.outbox_mut(slot).encoder.note_timeout(label) {
            self[slot].is_waiting = true;
            self.wake(slot);
        }
    }

    /// Puts a message in a connection's outbox, or evicts the connection. Says whether the connection was open.
    #[inline(always)]
    pub(super) fn deliver(&mut self, budget: &mut Budget, slot: Slot, label: &Label, message: &MessageRef<'_>) -> bool {
        // Nothing may follow a message that was lost and should not have been.
        if self[slot].phase != Phase::Open {
            budget.spend_on_matching(1);
            return false;
        }
        if self.outbox_for(budget, slot, message, message.reply()).deliver(label, message).is_err() {
            self.evict(slot, Eviction::Outbox);
        }
        true
    }

    /// Gives the outbox that a message is about to go into, and lets the connection answer on `reply`.
    #[inline(always)]
    pub(super) fn outbox_for(
        &mut self,
        budget: &mut Budget,
        slot: Slot,
        message: &MessageRef<'_>,
        reply: Option<Subject<'_>>,
    ) -> &mut Outbox {
        budget.spend_on_output(message.size());
        if let Some(reply) = reply {
            self.all[slot.index()].0.login.note_reply(reply, &self.meter);
        }
        if self.outbox(slot).is_resting() {
            budget.add_receiver();
            self.start_filling(slot);
        }
        &mut self.all[slot.index()].1
    }

    pub(super) fn count_inbox_listener(&mut self, slot: Slot, word: &[u8], has_started: bool) {
        if self[slot].phase == Phase::Open {
            self.all[slot.index()].0.login.count_listener(word, has_started, &self.meter);
        }
    }

    pub(super) fn start_snapshot(&mut self, slot: Slot, label: &Label, is_asked: bool) {
        self.fill(slot).start_snapshot(label, is_asked);
        self.joining.insert(slot);
    }

    pub(super) fn age_snapshots(&mut self) {
        self.joining.retain(|slot| self.all[slot.index()].1.age_snapshots());
    }

    pub fn set_limits(&mut self, limits: &Limits) {
        self.input_room = limits.memory / self.shard_count / 16;
        self.meter.set_max_payload(limits.max_payload);
        self.all.iter_mut().for_each(|(_, (_, outbox))| outbox.set_limit(limits.outbox));
    }

    /// Drops what waits for a connection, and has its session close it.
    #[cold]
    pub fn evict(&mut self, slot: Slot, why: Eviction) {
        let (connection, outbox) = &mut self.all[slot.index()];
        outbox.clear();
        if connection.phase == Phase::Open {
            connection.phase = Phase::Evicted;
        }
        self.evicted.push((connection.id, why));
    }

    /// Has a connection closed because a partition is lost. What waits in its outbox is still sent.
    pub fn cut_off(&mut self, slot: Slot) {
        let connection = &mut self.all[slot.index()].0;
        if matches!(connection.phase, Phase::Open | Phase::Evicted) && !mem::replace(&mut connection.is_cut_off, true) {
            connection.phase = Phase::Evicted;
            self.evicted.push((connection.id, Eviction::Unavailable));
        }
    }

    pub fn is_cut_off(&self, slot: Slot) -> bool {
        self[slot].is_cut_off
    }

    pub fn next_evicted(&mut self) -> Option<(Slot, Eviction)> {
        loop {
            let (id, why) = self.evicted.pop()?;
            if let Some(slot) = self.find(id) {
                return Some((slot, why));
            }
        }
    }

    /// The memory that a connection holds and cannot shed: half-received and half-sent messages, and reply addresses.
    pub(super) fn in_transit(&self, slot: Slot) -> usize {
        self[slot].input.bytes() + self.outbox(slot).sending_bytes() + self[slot].login.held_bytes()
    }

    /// Frees what was kept for the next burst.
    pub(super) fn release_spare(&mut self) {
        self.pool = OutputPool::default();
        self.all.shrink_to_fit();
        self.by_id.shrink_to_fit();
    }

    pub fn start_turn(&mut self) {
        self.turn = self.turn.wrapping_add(1);
    }

    /// Gives the next bytes to send. They may be empty, if an encoder had nothing to say.
    pub fn next_output(&mut self, budget: &mut Budget) -> Option<(Slot, Output)> {
        loop {
            let slot = self.to_send.pop_front()?;
            // The connection may have gone since it was listed.
            let outbox = self.all.get_mut(slot.index()).map(|(_, outbox)| outbox);
            let Some(output) = outbox.and_then(|it| it.start_sending(budget.refill(), self.turn)) else { continue };
            budget.spend_on_output(output.len());
            self.peak = self.peak.max(self.meter.used());
            return Some((slot, output));
        }
    }

    pub(super) fn has_work(&self) -> bool {
        !self.to_send.is_empty() || !self.evicted.is_empty() || !self.woken.is_empty()
    }

    /// Takes back an output that the socket is done with.
    pub(super) fn sent(&mut self, slot: Slot, output: Output) {
        self.pool.put(output);
        let outbox = &mut self.all[slot.index()].1;
        outbox.sent(self.turn);
        if outbox.is_ready() {
            self.fill(slot);
        }
    }

    #[cold]
    pub fn wait(&mut self, slot: Slot) -> Wait {
        self[slot].is_waiting = true;
        Wait
    }

    /// Lets a session that was told to wait try again.
    pub fn wake(&mut self, slot: Slot) {
        if mem::take(&mut self[slot].is_waiting) {
            self.woken.push_back(slot);
        }
    }

    /// Gives a connection that was told to [`Wait`], and may try again. It may have been removed since.
    pub fn next_woken(&mut self) -> Option<Slot> {
        self.woken.pop_front()
    }

    /// `owners` are the partition that is asked, and the one that it may pass the request on to.
    pub fn start_request(&mut self, cx: &mut Context, slot: Slot, owners: [ShardId; 2]) -> Requester {
        cx.budget.spend_on_subscription(1);
        (self[slot].request, self.may_have_requests) = (PendingRequest::Asked(Awaited::new(owners)), true);
        Requester { home: cx.shard, id: self[slot].id, is_operator: false }
    }

    pub fn respond(&mut self, slot: Slot, response: Box<Response>) {
        self[slot].request = PendingRequest::Answered(response);
        self.wake(slot);
    }

    pub fn await_response(&mut self, slot: Slot) -> Wait {
        self.wait(slot);
        if matches!(self[slot].request, PendingRequest::Answered(_)) {
            self.wake(slot);
        }
        Wait
    }

    /// Answers the connection's request if that is a fetch for this subscription.
    #[inline]
    pub(super) fn end_fetch(&mut self, slot: Slot, key: SubscriptionKey, reply: impl FnOnce() -> Reply) {
        if matches!(self[slot].request, PendingRequest::Fetching(fetcher) if fetcher == key) {
            self.respond(slot, Box::new(Ok(reply())));
        }
    }

    /// Gives the response to the connection's request, or `None` if it has made no request.
    pub fn take_response(&mut self, slot: Slot) -> Result<Option<Response>, Wait> {
        match mem::take(&mut self[slot].request) {
            PendingRequest::None => Ok(None),
            PendingRequest::Answered(response) => Ok(Some(*response)),
            pending => {
                self[slot].request = pending;
                Err(self.wait(slot))
            }
        }
    }
}

index_by!(Table, Slot => Connection, |table, slot| table.all[slot.index()].0);
