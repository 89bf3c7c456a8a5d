//! One subscription, as its connection's shard holds it.

use std::collections::VecDeque;

use std::sync::Arc;

use slab::Slab;

use super::connection::Slot;
use super::encoder::Label;
use super::options::Prefetch;
use super::table::Table;
use super::window::Window;
use crate::address::Filter;
use crate::catalog::Queue;
use crate::context::Context;
use crate::context::budget::STEP;
use crate::context::index_by;
use crate::mesh::{Registration, ToSubscriptions};
use crate::message::ConnectionId;
use crate::placement::{ShardId, ShardSet};
use crate::routing::{SubscriptionKey, weight};

pub struct Subscription {
    pub slot: Slot,
    pub label: Label,
    pub registration: Arc<Registration>,
    /// The owners whose messages it takes.
    pub owners: ShardSet,
    /// When an owner joined or left that set while messages were held, by the count of arrivals.
    pub owner_changes: Vec<(ShardId, u64)>,
    /// These two are copied from the registration, to save a load for each delivery.
    pub no_echo: Option<ConnectionId>,
    pub is_tail: bool,
    pub delivered: u64,
    /// It ends by itself once this many messages are delivered.
    pub max: u64,
    pub prefetch: Prefetch,
    /// It is made when an owner first has a message for the subscription in a backlog.
    pub window: Option<Box<Window>>,
    /// It may settle messages after it has ended, so its label stays in use until it is forgotten.
    pub settles_late: bool,
    pub is_ending: bool,
    /// Its owners have taken back what it had not settled.
    pub is_abandoned: bool,
    /// An owner has found that its inbox is another user's.
    pub is_barred: bool,
    /// Its user may not have it, so it settles only the messages that it has had.
    pub is_forbidden: bool,
    /// A message has been held for it, so it can end only after a release.
    pub has_held: bool,
    /// Its place among its filter's listeners, if it is one.
    pub place: Option<u32>,
    /// The owners that it needs to hear from until it has started, and once it is ending, until it has ended.
    pub starts_due: Due,
    pub ends_due: Due,
    pub has_ended: bool,
    /// What it counts for against the memory budget.
    pub bytes: u32,
}

/// The owners whose markers are due. It takes next to no room while there are none, which is nearly always.
#[derive(Default)]
pub struct Due(Option<Box<ShardSet>>);

impl Due {
    pub fn new(owners: ShardSet) -> Self {
        Self((!owners.is_empty()).then(|| Box::new(owners)))
    }

    pub fn contains(&self, owner: ShardId) -> bool {
        self.0.as_ref().is_some_and(|owners| owners.contains(owner))
    }

    /// Says whether the owner was the last.
    pub fn remove(&mut self, owner: ShardId) -> bool {
        self.0.iter_mut().for_each(|owners| owners.remove(owner));
        self.0.take_if(|owners| owners.is_empty()).is_some()
    }
}

/// Estimates the memory that a subscription takes on its home and on its owners together.
pub fn memory_of(filter: Option<&Filter>, label: &[u8], owners: usize) -> usize {
    const AT_HOME: usize = 448;
    const AT_OWNER: usize = 512;
    const PER_WORD: usize = 80;
    let in_matcher = filter.map_or(0, |filter| match filter {
        Filter::Subjects(pattern) => 3 * pattern.as_str().len() + PER_WORD * pattern.steps().count(),
        Filter::Channels(_) => AT_OWNER * weight(filter),
    });
    AT_HOME + label.len() + owners * (AT_OWNER + in_matcher)
}

impl Subscription {
    #[inline(always)]
    pub fn count_delivery(&mut self, cx: &mut Context) {
        self.delivered += 1;
        if self.delivered == self.max {
            self.report_used_up(cx);
        }
    }

    #[cold]
    fn report_used_up(&self, cx: &mut Context) {
        cx.send(cx.shard, ToSubscriptions::UsedUp(self.registration.key));
    }

    /// Whether it took `owner`'s messages when the one with this count of arrivals came.
    pub fn took_from(&self, owner: ShardId, arrival: u64) -> bool {
        let later = self.owner_changes.iter().filter(|&&(shard, at)| shard == owner && at >= arrival).count();
        self.owners.contains(owner) == (later % 2 == 0)
    }

    pub fn unsettled(&self) -> usize {
        self.window.as_ref().map_or(0, |window| window.unsettled())
    }
}

/// All of a shard's subscriptions.
#[derive(Default)]
pub struct Subscriptions {
    pub(super) slab: Slab<Subscription>,
    /// Their estimated memory.
    pub(super) bytes: usize,
    /// The closing connections that still have subscriptions to end, in the order of their turns.
    pub(super) closing: VecDeque<ConnectionId>,
    /// How many subscriptions wait for their owners' last markers.
    pub(super) stopping: usize,
}

impl Subscriptions {
    pub fn count(&self) -> usize {
        self.slab.len()
    }

    /// Gives a subscription's key and its named queue, unless it has ended or has a filter instead.
    pub fn queue_of(&self, table: &Table, slot: Slot, label: &[u8]) -> Option<(SubscriptionKey, Arc<Queue>)> {
        let key = *table[slot].subscribing.live.get(label)?;
        Some((key, self[key].registration.queue()?.clone()))
    }

    /// The owners must keep up, or other clients would wait behind these subscriptions on the owners' shards.
    pub(super) fn may_close_more(&self) -> bool {
        !self.closing.is_empty() && self.stopping < STEP / 2
    }
}

index_by!(Subscriptions, SubscriptionKey => Subscription, |all, key| all.slab[key.index()]);
