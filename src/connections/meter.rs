//! What all of a shard's outboxes share: the count of their memory, the counters and the time.

use std::cell::{Cell, RefCell};
use std::hash::BuildHasher;
use std::rc::{Rc, Weak};

use foldhash::HashMap;
use foldhash::fast::RandomState;

use crate::context::Counters;
use crate::message::{Choices, LARGE, MessageRef, SharedMessage};
use crate::time::Time;

/// What a waiting message costs beside its bytes.
const WAITING_OVERHEAD: usize = 128;

#[derive(Default)]
pub struct Meter {
    used: Cell<usize>,
    /// The part of `used` that is in messages of at least `oversize` bytes.
    oversized: Cell<usize>,
    oversize: usize,
    /// This much of the oversized messages is outside the budget, so that a message of any size gets through however small that is.
    overdraft: Cell<usize>,
    /// While the budget is short, the outboxes that it has trimmed may not grow again.
    pub is_short: Cell<bool>,
    pub now: Cell<Time>,
    pub counters: Counters,
    /// How many outboxes have a queue.
    pub queues: Cell<usize>,
    /// The message at hand, if an outbox has had to keep it.
    last: RefCell<Weak<Waiting>>,
    /// The large messages that wait, by their addresses in memory. One may reach its outboxes in different turns.
    large: RefCell<HashMap<usize, Weak<Waiting>>>,
    hasher: RandomState,
}

/// Bytes that count for as long as this lives.
pub struct Charge {
    meter: Rc<Meter>,
    bytes: usize,
    /// Whether the bytes are one message's.
    is_message: bool,
}

/// A message that waits. It is held, and counted, once for all the outboxes that have it.
pub struct Waiting {
    pub held: SharedMessage,
    pub choices: Choices,
    pub since: Time,
    pub deadline: Option<Time>,
    pub address_hash: u64,
    charge: Charge,
}

impl Drop for Waiting {
    #[inline]
    fn drop(&mut self) {
        if self.held.as_bytes().len() >= LARGE {
            self.charge.meter.large.borrow_mut().remove(&self.held.as_bytes().as_ptr().addr());
        }
    }
}

impl Meter {
    /// `share` is the shard's part of the budget.
    pub fn new(share: usize, max_payload: usize) -> Rc<Self> {
        let meter = Self { oversize: share / 4, ..Self::default() };
        meter.set_max_payload(max_payload);
        Rc::new(meter)
    }

    pub fn set_max_payload(&self, bytes: usize) {
        // There is room for one message that arrives, one that waits and one that leaves.
        self.overdraft.set(3 * bytes);
    }

    /// What counts against the budget.
    #[inline]
    pub fn used(&self) -> usize {
        self.used.get() - self.oversized.get().min(self.overdraft.get())
    }

    /// Gives a charge that counts no bytes yet.
    pub fn charge(self: &Rc<Self>) -> Charge {
        Charge { meter: self.clone(), bytes: 0, is_message: false }
    }

    pub fn charge_for_message(self: &Rc<Self>, bytes: usize) -> Charge {
        let mut charge = Charge { meter: self.clone(), bytes: 0, is_message: true };
        charge.set(bytes);
        charge
    }

    #[inline]
    pub fn hold(self: &Rc<Self>, message: &MessageRef<'_>) -> Rc<Waiting> {
        if let Some(last) = self.last.borrow().upgrade().filter(|last| message.is_same_as(&last.held)) {
            return last;
        }
        let (held, choices) = (message.share(), message.choices());
        let large = (message.size() >= LARGE).then(|| held.as_bytes().as_ptr().addr());
        if let Some(known) = large.and_then(|key| self.large.borrow().get(&key)?.upgrade()) {
            return known;
        }
        let waiting = Rc::new(Waiting {
            held,
            choices,
            since: self.now.get(),
            deadline: choices.ttl().map(|ttl| self.now.get() + ttl),
            address_hash: if choices.is_latest() { self.hasher.hash_one(message.address()) } else { 0 },
            charge: self.charge_for_message(WAITING_OVERHEAD + message.size()),
        });
        self.last.replace(Rc::downgrade(&waiting));
        large.into_iter().for_each(|key| _ = self.large.borrow_mut().insert(key, Rc::downgrade(&waiting)));
        waiting
    }
}

impl Charge {
    #[inline]
    pub fn meter(&self) -> &Rc<Meter> {
        &self.meter
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn set(&mut self, bytes: usize) {
        let (Meter { used, oversized, oversize, .. }, old) = (&*self.meter, std::mem::replace(&mut self.bytes, bytes));
        used.set(used.get() + bytes - old);
        if self.is_message {
            let part = |bytes| if bytes >= *oversize { bytes } else { 0 };
            oversized.set(oversized.get() + part(bytes) - part(old));
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
