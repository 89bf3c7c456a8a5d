//! The broker's side of its connections.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use slab::Slab;

use super::amqp::Client;
use super::budget::Budget;
use super::errand::Errand;
use super::meter::{Charge, Meter};
use super::outbox::{Label, Outbox};
use super::output::{Output, OutputPool};
use super::rights::Login;
use super::settle::Credit;
use super::subscription::SubscriptionKey;
use super::survey::Rate;
use crate::address::Subject;
use crate::config::Limits;
use crate::message::{ConnectionId, Parcel};

/// A connection's place on its shard. It is used again once the connection is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(pub u32);

impl Slot {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

pub struct Connection {
    pub id: ConnectionId,
    pub login: Login,
    outbox: Outbox,
    pub credit: Credit,
    /// Its subscriptions, until it ends them.
    pub subscriptions: HashMap<Label, SubscriptionKey>,
    /// What they count for against the limit.
    pub weight: usize,
    /// How many of its subscriptions are not yet known to all their owners.
    pub starting: u32,
    /// How many that it has ended are not yet forgotten by all their owners.
    pub stopping: u32,
    /// Those, and the ended ones that have messages to settle.
    pub ending: HashSet<SubscriptionKey>,
    /// Of those, the ones that settle their own messages.
    pub settling: HashMap<Label, SubscriptionKey>,
    /// The subscriptions whose windows wait for the outbox to drain.
    pub choked: HashSet<SubscriptionKey>,
    /// Its windows have been recalled, and the outbox has not drained since.
    pub is_overfull: bool,
    pub errand: Errand,
    /// One of those that are starting takes last values.
    pub is_taking_snapshot: bool,
    /// What its session holds of frames that are not yet whole.
    pub input: Charge,
    /// It is to be closed, and gets no more messages.
    pub is_condemned: bool,
    /// Its session was told to wait.
    pub waiting: bool,
    pub amqp: Option<Box<Client>>,
    pub published: u64,
    pub publishes: Rate,
}

impl Connection {
    #[inline]
    pub fn amqp(&mut self) -> &mut Client {
        self.amqp.get_or_insert_default()
    }
}

/// Why a connection must be closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eviction {
    /// A message that may not be dropped has found no room in its outbox.
    Outbox,
    /// It holds the most of the memory budget, and nothing of that can be shed.
    Budget,
    /// Its user may no longer log in, or open its virtual host.
    Revoked,
    Operator,
}

/// A shard's connections, and which of them have something to send.
pub struct Connections {
    all: Slab<Connection>,
    by_id: HashMap<ConnectionId, Slot>,
    /// Every connection that has something to send, and no send under way.
    to_send: VecDeque<Slot>,
    woken: VecDeque<Slot>,
    /// Subscriptions that the message at hand has brought to their maximum.
    pub used_up: Vec<SubscriptionKey>,
    /// Connections whose outboxes messages from backlogs have filled beyond the limit.
    pub overfull: Vec<Slot>,
    condemned: Vec<(ConnectionId, Eviction)>,
    /// Connections that have lately had last values.
    pub joining: HashSet<Slot>,
    pool: OutputPool,
    pub budget: Budget,
    pub meter: Rc<Meter>,
    /// The most that the meter has shown while sending.
    peak: usize,
    pub turn: u32,
}

impl Connections {
    pub fn new(meter: Rc<Meter>) -> Self {
        let (all, by_id, to_send, woken, used_up, overfull, condemned, joining, pool, budget) = Default::default();
        Self {
            all,
            by_id,
            to_send,
            woken,
            used_up,
            overfull,
            condemned,
            joining,
            pool,
            budget,
            meter,
            peak: 0,
            turn: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn open(&mut self, id: ConnectionId, outbox: Outbox) -> Slot {
        let (credit, subscriptions, ending, settling, choked, errand) = Default::default();
        let (weight, starting, stopping, is_overfull, waiting) = Default::default();
        let connection = Connection {
            id,
            login: Login::default(),
            outbox,
            credit,
            subscriptions,
            weight,
            starting,
            stopping,
            ending,
            settling,
            choked,
            is_overfull,
            errand,
            is_taking_snapshot: false,
            input: self.meter.charge_for_message(0),
            is_condemned: false,
            waiting,
            amqp: None,
            published: 0,
            publishes: Rate::default(),
        };
        let slot = Slot(self.all.insert(connection) as u32);
        self.by_id.insert(id, slot);
        slot
    }

    pub fn remove(&mut self, slot: Slot) {
        let connection = self.all.remove(slot.index());
        self.by_id.remove(&connection.id);
        self.joining.remove(&slot);
    }

    pub fn find(&self, id: ConnectionId) -> Option<Slot> {
        self.by_id.get(&id).copied()
    }

    pub fn get(&self, slot: Slot) -> Option<&Connection> {
        self.all.get(slot.index())
    }

    pub fn peek_outbox(&self, slot: Slot) -> &Outbox {
        &self[slot].outbox
    }

    pub fn hold_output(&mut self, slot: Slot, bytes: usize) {
        self[slot].outbox.hold_copy(bytes);
    }

    /// A connection's outbox, to put something in it.
    #[inline(always)]
    pub fn outbox(&mut self, slot: Slot) -> &mut Outbox {
        if self[slot].outbox.is_resting() {
            self.start_filling(slot);
        }
        &mut self[slot].outbox
    }

    #[inline(never)]
    fn start_filling(&mut self, slot: Slot) {
        self.all[slot.index()].outbox.start_filling(self.pool.take());
        self.to_send.push_back(slot);
        self.budget.add_receiver();
    }

    /// Puts a message in a connection's outbox, or has the connection closed.
    #[inline(always)]
    pub fn deliver(&mut self, slot: Slot, label: &Label, parcel: &Parcel<'_>) {
        self.budget.spend_on_output(parcel.size());
        self.note_reply(slot, parcel.message.reply());
        // Nothing may follow a message that was lost and should not have been.
        if !self[slot].is_condemned && self.outbox(slot).deliver(label, parcel).is_err() {
            self.condemn(slot, Eviction::Outbox);
        }
    }

    /// Lets a connection answer a message that it is given.
    #[inline]
    pub fn note_reply(&mut self, slot: Slot, reply: Option<Subject<'_>>) {
        if let Some(reply) = reply {
            self.all[slot.index()].login.note_reply(reply, &self.meter);
        }
    }

    pub fn count_inbox_listener(&mut self, slot: Slot, word: &[u8], has_started: bool) {
        self.all[slot.index()].login.count_listener(word, has_started, &self.meter);
    }

    pub fn set_limits(&mut self, limits: &Limits) {
        self.meter.set_max_payload(limits.max_payload);
        self.all.iter_mut().for_each(|(_, connection)| connection.outbox.set_limit(limits.outbox));
    }

    /// Drops what waits for a connection, and has it closed. Gives the memory that closing will free besides.
    #[cold]
    pub fn condemn(&mut self, slot: Slot, why: Eviction) -> usize {
        let connection = &mut self.all[slot.index()];
        connection.outbox.clear();
        connection.is_condemned = true;
        self.condemned.push((connection.id, why));
        self.in_transit(slot)
    }

    pub fn next_condemned(&mut self) -> Option<(Slot, Eviction)> {
        std::iter::from_fn(|| self.condemned.pop()).find_map(|(id, why)| Some((*self.by_id.get(&id)?, why)))
    }

    /// The memory that a connection holds and cannot shed: half-received and half-sent messages, and reply addresses.
    pub fn in_transit(&self, slot: Slot) -> usize {
        self[slot].input.bytes() + self[slot].outbox.sending_bytes() + self[slot].login.held_bytes()
    }

    /// All the memory that a connection keeps from being freed, shared or not.
    pub fn holding(&self, slot: Slot) -> usize {
        self.in_transit(slot) + self[slot].outbox.queued_bytes()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Slot, &Connection)> {
        self.all.iter().map(|(index, connection)| (Slot(index as u32), connection))
    }

    pub fn holders(&self) -> impl Iterator<Item = (Slot, usize)> {
        self.iter().map(|(slot, _)| (slot, self.holding(slot))).filter(|it| it.1 > 0)
    }

    pub fn trim(&mut self, slot: Slot, bytes: usize) {
        self[slot].outbox.trim(bytes);
    }

    pub fn take_peak(&mut self) -> usize {
        std::mem::take(&mut self.peak)
    }

    /// Frees what was kept for the next burst.
    pub fn release_spare(&mut self) {
        self.pool = OutputPool::default();
        self.all.shrink_to_fit();
        self.by_id.shrink_to_fit();
    }

    pub fn age_snapshots(&mut self) {
        self.joining.retain(|slot| self.all[slot.index()].outbox.age_snapshots());
    }

    pub fn has_snapshots(&self) -> bool {
        !self.joining.is_empty()
    }

    /// The next bytes to send. They may be empty, if an encoder had nothing to say.
    pub fn next_output(&mut self) -> Option<(Slot, Output)> {
        loop {
            let slot = self.to_send.pop_front()?;
            let fill = self.budget.refill();
            // The connection may have gone since it was listed.
            let Some(output) = self.all.get_mut(slot.index()).and_then(|it| it.outbox.start_sending(fill, self.turn))
            else {
                continue;
            };
            self.budget.spend_on_output(output.len());
            self.peak = self.peak.max(self.meter.used());
            return Some((slot, output));
        }
    }

    pub fn has_output(&self) -> bool {
        !self.to_send.is_empty() || !self.condemned.is_empty()
    }

    /// The socket has taken all of `output`.
    pub fn sent(&mut self, slot: Slot, output: Output) {
        self.pool.put(output);
        let outbox = &mut self.all[slot.index()].outbox;
        outbox.sent(self.turn);
        if outbox.is_ready() {
            self.outbox(slot);
        }
    }

    /// Lets a session that was told to wait try again.
    pub fn wake(&mut self, slot: Slot) {
        if std::mem::take(&mut self[slot].waiting) {
            self.woken.push_back(slot);
        }
    }

    pub fn next_woken(&mut self) -> Option<Slot> {
        self.woken.pop_front()
    }
}

impl Index<Slot> for Connections {
    type Output = Connection;

    #[inline]
    fn index(&self, slot: Slot) -> &Connection {
        &self.all[slot.index()]
    }
}

impl IndexMut<Slot> for Connections {
    #[inline]
    fn index_mut(&mut self, slot: Slot) -> &mut Connection {
        &mut self.all[slot.index()]
    }
}
