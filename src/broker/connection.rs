//! The broker's side of its connections.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use foldhash::{HashMap, HashSet};
use slab::Slab;

use super::budget::Budget;
use super::clerk::Errand;
use super::outbox::{Label, Outbox};
use super::output::{Output, OutputPool};
use super::settle::Credit;
use super::subscription::SubscriptionKey;
use crate::message::ConnectionId;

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
    /// Its session was told to wait.
    pub waiting: bool,
}

/// A shard's connections, and which of them have something to send.
#[derive(Default)]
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
    pool: OutputPool,
    pub budget: Budget,
}

impl Connections {
    pub fn open(&mut self, id: ConnectionId, outbox: Outbox) -> Slot {
        let (credit, subscriptions, ending, settling, choked, errand) = Default::default();
        let (weight, starting, stopping, is_overfull, waiting) = Default::default();
        let connection = Connection {
            id,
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
            waiting,
        };
        let slot = Slot(self.all.insert(connection) as u32);
        self.by_id.insert(id, slot);
        slot
    }

    pub fn remove(&mut self, slot: Slot) {
        let connection = self.all.remove(slot.index());
        self.by_id.remove(&connection.id);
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

    /// A connection's outbox, to put something in it.
    #[inline]
    pub fn outbox(&mut self, slot: Slot) -> &mut Outbox {
        let outbox = &mut self.all[slot.index()].outbox;
        if outbox.is_resting() {
            outbox.start_filling(self.pool.take());
            self.to_send.push_back(slot);
            self.budget.add_receiver();
        }
        outbox
    }

    /// The next bytes to send. They may be empty, if an encoder had nothing to say.
    pub fn next_output(&mut self) -> Option<(Slot, Output)> {
        loop {
            let slot = self.to_send.pop_front()?;
            let fill = self.budget.refill();
            // The connection may have gone since it was listed.
            let Some(output) = self.all.get_mut(slot.index()).and_then(|it| it.outbox.start_sending(fill)) else {
                continue;
            };
            self.budget.spend_on_output(output.len());
            return Some((slot, output));
        }
    }

    pub fn has_output(&self) -> bool {
        !self.to_send.is_empty()
    }

    /// The socket has taken all of `output`.
    pub fn sent(&mut self, slot: Slot, output: Output) {
        self.pool.put(output);
        let outbox = &mut self[slot].outbox;
        outbox.sent();
        if !outbox.is_idle() {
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
