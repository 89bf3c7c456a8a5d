//! The messages that are kept for one queue or durable, by their IDs.
//!
//! ```text
//! waiting ── take ──► out ── acknowledged ──► gone
//!    │  ◄── put back ──┤
//!    └──► condemned ◄──┘   expired, failed too often, rejected or pushed out; gone once it is a dead letter
//! ```

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use foldhash::HashMap;

use super::MessageId;
use super::catalog::DurableId;
use super::id_map::IdMap;
use super::record::Holder;
use crate::time::Time;

/// As a count of deliveries: the message has been rejected.
pub const REJECTED: u32 = u32::MAX;

/// A backlog's place on its shard. It is used again once the backlog is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BacklogKey(pub u32);

impl BacklogKey {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Whose messages a backlog keeps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The queue messages of this subject.
    Queue(Box<[u8]>),
    /// Those of a durable, an AMQP queue or a feed.
    Durable(DurableId),
}

/// Why a message will not be delivered again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Expired,
    MaxDeliveries,
    Rejected,
    Overflow,
    /// It is in a feed, and goes on to the feed's queue.
    Fed,
}

/// A message that is with a receiver, or on its way to one.
#[derive(Clone, Copy, Debug)]
pub struct Out {
    /// The caller's number for the receiver.
    pub taker: u32,
    /// When it left the shard.
    pub departed: Option<Time>,
    /// With this one.
    pub deliveries: u32,
    pub expired: bool,
    priority: u8,
    pub len: u32,
}

pub struct Backlog {
    pub purpose: Purpose,
    /// The waiting messages by priority, and by whether they are persistent, since some subscribers take only those
    /// that are not. An ID is a message's place in line, also when it comes back.
    lanes: BTreeMap<(u8, bool), IdMap<()>>,
    pub waiting: u64,
    /// Of the waiting messages' payloads.
    pub waiting_bytes: u64,
    /// Of the waiting messages that have been delivered before.
    deliveries: HashMap<MessageId, u32>,
    pub out: HashMap<MessageId, Out>,
    pub condemned: IdMap<Cause>,
    /// Condemned, and sent to their dead-letter subject.
    pub burying: HashMap<MessageId, Cause>,
    /// An entry stays after its message has gone, until such are the majority.
    deadlines: BinaryHeap<Reverse<(Time, MessageId)>>,
}

impl Backlog {
    pub fn new(purpose: Purpose) -> Self {
        let (lanes, deliveries, out, condemned, burying, deadlines) = Default::default();
        Self { purpose, lanes, waiting: 0, waiting_bytes: 0, deliveries, out, condemned, burying, deadlines }
    }

    #[inline]
    pub fn durable(&self) -> Option<DurableId> {
        if let Purpose::Durable(id) = self.purpose { Some(id) } else { None }
    }

    pub fn len(&self) -> usize {
        self.waiting as usize + self.out.len() + self.condemned.len() + self.burying.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn ids(&self) -> impl Iterator<Item = MessageId> {
        let waiting = self.lanes.values().flat_map(|lane| lane.iter().map(|(id, ())| id));
        waiting
            .chain(self.condemned.iter().map(|(id, _)| id))
            .chain(self.out.keys().chain(self.burying.keys()).copied())
    }

    /// How often a message has been delivered, if it is here at all.
    pub fn deliveries(&self, id: MessageId) -> Option<u32> {
        match self.cause(id) {
            Some(Cause::Rejected) => Some(REJECTED),
            Some(Cause::MaxDeliveries) => Some(REJECTED - 1),
            Some(_) => Some(0),
            None if self.is_waiting(id) => Some(self.deliveries.get(&id).copied().unwrap_or(0)),
            None => self.out.get(&id).map(|out| out.deliveries),
        }
    }

    pub fn is_waiting(&self, id: MessageId) -> bool {
        self.lanes.values().any(|lane| lane.get(id).is_some())
    }

    /// The waiting messages that have been delivered at least `times`.
    pub fn delivered(&self, times: u32) -> Vec<MessageId> {
        self.deliveries.iter().filter(|&(_, &count)| count >= times).map(|(&id, _)| id).collect()
    }

    /// Adds a message with a payload of `len` bytes. Says whether it is new here.
    #[inline]
    pub(super) fn add(&mut self, id: MessageId, len: u32, holder: &Holder) -> bool {
        let is_new = self.line_up(id, holder.priority, len);
        self.count(id, holder.deliveries);
        if let Some(deadline) = holder.deadline.filter(|_| is_new) {
            if self.deadlines.len() > 64 + 2 * self.len() {
                let mut deadlines = std::mem::take(&mut self.deadlines);
                deadlines.retain(|&Reverse((_, id))| self.deliveries(id).is_some());
                self.deadlines = deadlines;
            }
            self.deadlines.push(Reverse((deadline, id)));
        }
        is_new
    }

    /// Sets how often a waiting message has been delivered.
    #[inline]
    pub(super) fn count(&mut self, id: MessageId, deliveries: u32) {
        if deliveries > 0 {
            self.deliveries.insert(id, deliveries);
        } else if !self.deliveries.is_empty() {
            self.deliveries.remove(&id);
        }
    }

    /// The message whose turn it is.
    #[inline]
    pub fn next(&self) -> Option<MessageId> {
        let mut fronts = self.lanes.iter().rev().filter_map(|(&(priority, _), lane)| Some((priority, lane.first()?.0)));
        let (priority, id) = fronts.next()?;
        let other = fronts.next().filter(|&(other, _)| other == priority);
        Some(other.map_or(id, |(_, other)| id.min(other)))
    }

    /// The message whose turn it is among the transient ones.
    pub fn next_transient(&self) -> Option<MessageId> {
        self.lanes.iter().rfind(|((_, is_persistent), _)| !is_persistent)?.1.first().map(|(id, ())| id)
    }

    pub fn has_persistent_waiting(&self) -> bool {
        self.lanes.keys().any(|&(_, is_persistent)| is_persistent)
    }

    pub fn waiting_through(&self, last: MessageId) -> impl Iterator<Item = MessageId> {
        self.lanes.values().flat_map(move |lane| lane.iter().map(|(id, ())| id).take_while(move |&id| id <= last))
    }

    /// The first `most` waiting messages from this ID on, oldest first.
    pub fn waiting_from(&self, first: MessageId, most: usize) -> Vec<MessageId> {
        let mut ids = Vec::from_iter(self.lanes.values().flat_map(|lane| lane.ids_from(first).take(most)));
        ids.sort_unstable();
        ids.truncate(most);
        ids
    }

    /// Why a message will not be delivered again, if that is so.
    pub fn cause(&self, id: MessageId) -> Option<Cause> {
        self.condemned.get(id).or_else(|| self.burying.get(&id)).copied()
    }

    /// The oldest message that has been condemned and is still here.
    pub fn oldest_condemned(&self) -> Option<MessageId> {
        self.burying.keys().copied().chain(self.condemned.first().map(|(id, _)| id)).min()
    }

    pub fn oldest(&self) -> Option<MessageId> {
        self.lanes.values().filter_map(IdMap::first).map(|(id, ())| id).min()
    }

    /// Gives a waiting message to a receiver, and says which delivery that is.
    #[inline]
    pub(super) fn take(&mut self, id: MessageId, len: u32, taker: u32) -> Option<u32> {
        let (priority, before) = self.leave_line(id, len)?;
        let deliveries = before.saturating_add(1).min(REJECTED - 1);
        self.out.insert(id, Out { taker, departed: None, deliveries, expired: false, priority, len });
        Some(deliveries)
    }

    /// Returns a message that has left `out` to its place in line.
    pub fn put_back(&mut self, id: MessageId, out: &Out) {
        self.line_up(id, out.priority, out.len);
        self.count(id, out.deliveries);
    }

    pub(super) fn condemn(&mut self, id: MessageId, len: u32, cause: Cause) {
        if self.leave_line(id, len).is_some() || cause == Cause::Rejected && self.condemned.get(id).is_some() {
            self.condemned.insert(id, cause);
        }
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.deadlines.peek().map(|&Reverse((deadline, _))| deadline)
    }

    /// A message whose deadline has passed. It may be gone already.
    pub fn next_expired(&mut self, now: Time) -> Option<MessageId> {
        self.next_deadline().filter(|&deadline| deadline <= now)?;
        let Reverse((_, id)) = self.deadlines.pop()?;
        self.out.entry(id).and_modify(|out| out.expired = true);
        Some(id)
    }

    /// Removes a message that is not out. Says whether it was here.
    #[inline]
    pub(super) fn remove(&mut self, id: MessageId, len: u32) -> bool {
        self.leave_line(id, len).is_some() || self.condemned.remove(id).or_else(|| self.burying.remove(&id)).is_some()
    }

    /// Gives back the memory that a burst needed.
    pub fn tidy(&mut self) {
        const KEPT: usize = 64;
        if self.is_empty() {
            self.deadlines = BinaryHeap::new();
            self.out.shrink_to(KEPT);
            self.deliveries.shrink_to(KEPT);
        }
    }

    #[inline]
    fn line_up(&mut self, id: MessageId, priority: u8, len: u32) -> bool {
        let is_new = self.lanes.entry((priority, id.is_persistent())).or_default().insert(id, ()).is_none();
        if is_new {
            self.waiting += 1;
            self.waiting_bytes += u64::from(len);
        }
        is_new
    }

    /// Gives the priority and the deliveries so far.
    #[inline]
    fn leave_line(&mut self, id: MessageId, len: u32) -> Option<(u8, u32)> {
        let mut lanes = self.lanes.iter_mut().rev();
        let (key @ (priority, _), is_empty) =
            lanes.find_map(|(&key, lane)| lane.remove(id).map(|()| (key, lane.is_empty())))?;
        if is_empty {
            self.lanes.remove(&key);
        }
        self.waiting -= 1;
        self.waiting_bytes -= u64::from(len);
        Some((priority, if self.deliveries.is_empty() { 0 } else { self.deliveries.remove(&id).unwrap_or(0) }))
    }
}
