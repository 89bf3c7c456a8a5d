//! Counts the memory that a shard holds for its connections.

use std::cell::{Cell, RefCell};
use std::hash::BuildHasher;
use std::rc::{Rc, Weak};

use foldhash::fast::RandomState;

use crate::message::{Choices, Held, Parcel};
use crate::time::Time;

/// What a waiting message costs beside its bytes.
const WAITING_OVERHEAD: usize = 128;

/// All of a shard's outboxes share it.
pub struct Meter {
    used: Cell<usize>,
    /// While the budget is short, no outbox takes sheddable messages beyond this.
    pub allowance: Cell<usize>,
    pub now: Cell<Time>,
    /// The message at hand, if an outbox has had to keep it.
    last: RefCell<Weak<Waiting>>,
    hasher: RandomState,
}

/// Bytes that count for as long as this lives.
pub struct Charge {
    meter: Rc<Meter>,
    bytes: usize,
}

/// A message that waits. It is held, and counted, once for all the outboxes that have it.
pub struct Waiting {
    pub held: Held,
    pub choices: Choices,
    pub deadline: Option<Time>,
    pub address_hash: u64,
    _charge: Charge,
}

impl Meter {
    pub fn new() -> Rc<Self> {
        let (used, now, last, hasher) = Default::default();
        Rc::new(Self { used, allowance: Cell::new(usize::MAX), now, last, hasher })
    }

    #[inline]
    pub fn used(&self) -> usize {
        self.used.get()
    }

    pub fn charge(self: &Rc<Self>, bytes: usize) -> Charge {
        self.used.set(self.used() + bytes);
        Charge { meter: self.clone(), bytes }
    }

    #[inline]
    pub fn hold(self: &Rc<Self>, parcel: &Parcel<'_>) -> Rc<Waiting> {
        if let Some(last) = self.last.borrow().upgrade().filter(|last| parcel.is_held_by(&last.held)) {
            return last;
        }
        let choices = parcel.message.choices();
        let waiting = Rc::new(Waiting {
            held: parcel.hold(),
            choices,
            deadline: choices.ttl().map(|ttl| self.now.get() + ttl),
            address_hash: if choices.is_latest() { self.hasher.hash_one(parcel.message.address()) } else { 0 },
            _charge: self.charge(WAITING_OVERHEAD + parcel.size()),
        });
        self.last.replace(Rc::downgrade(&waiting));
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
        self.meter.used.set(self.meter.used() + bytes - std::mem::replace(&mut self.bytes, bytes));
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
