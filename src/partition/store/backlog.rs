//! The messages that are kept for one queue or durable, by their IDs.
//!
//! ```text
//! waiting ── take ──► unacked ── acknowledged ──► gone
//!    │  ◄── put back ──┤
//!    └──────► dead ◄───┘   expired, failed too often, rejected or pushed out; gone once its dead letter is stored
//! ```
//!
//! A waiting message is *ready*, or is *held* because it is not due or an older one has its order key.
//!
//! Which messages are here, how often each has been delivered and when it is due, is stored state: only records change that. A move
//! between the three stages is not stored, since every message waits again after a restart.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::mem;

use super::held::Held;
use super::record::Holder;
use crate::address::Subject;
use crate::catalog::{DurableId, Tally};
use crate::message::IdMap;
use crate::message::stored::{DedupeKey, Due, MessageId, OrderKey};
use crate::time::{Reading, Time};

/// As a count of deliveries, this says that the message has been rejected.
pub const REJECTED: u32 = u32::MAX;

/// A backlog's place in its partition. It is used again once the backlog is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BacklogKey(pub u32);

impl BacklogKey {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Says whose messages a backlog keeps.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It keeps the queue messages of this subject.
    Subject(Box<[u8]>),
    /// It belongs to a durable, a named queue or a shovel.
    Durable(DurableId),
    /// Nothing can find it any more, and its messages are being freed in steps.
    Deleted,
}

/// Why a message will not be delivered from its backlog again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Expired,
    MaxDeliveries,
    Rejected,
    Overflow,
    /// It is in a shovel, and goes on to the shovel's queue.
    Shoveled,
    /// It is a scheduled message, and goes on to be routed.
    Due,
}

/// A message that is with a consumer, or on its way to one.
#[derive(Clone, Copy, Debug)]
pub struct Unacked {
    /// The caller's number for the consumer.
    pub consumer: u32,
    /// When it left the partition.
    pub sent_at: Option<Time>,
    pub deliveries: u32,
    pub is_expired: bool,
    /// An earlier consumer has acknowledged it. It is removed instead of being delivered yet again.
    pub is_acknowledged: bool,
    priority: u8,
    len: u32,
}

/// A priority, and whether the messages are persistent, since some subscribers take only those that are not.
type LaneId = (u8, bool);

pub struct Backlog {
    pub(super) purpose: Purpose,
    /// The ready messages, with the highest priority first. An ID is a message's place, also when it comes back.
    lanes: Vec<(LaneId, IdMap<()>)>,
    held: Option<Box<Held>>,
    waiting: u64,
    waiting_bytes: u64,
    /// The counts of the waiting messages that have been delivered before.
    deliveries: IdMap<u32>,
    unacked: IdMap<Unacked>,
    dead: IdMap<Cause>,
    /// The dead messages whose dead letters are on their way.
    forwarding: IdMap<Cause>,
    /// A heap takes the least memory. An entry may stay for a while after its message has gone.
    deadlines: BinaryHeap<Reverse<(Time, MessageId)>>,
}

impl Backlog {
    pub(super) fn new(purpose: Purpose) -> Self {
        let (lanes, held, deliveries, unacked, dead, forwarding, deadlines) = Default::default();
        Self { purpose, lanes, held, waiting: 0, waiting_bytes: 0, deliveries, unacked, dead, forwarding, deadlines }
    }

    #[inline]
    pub fn purpose(&self) -> &Purpose {
        &self.purpose
    }

    #[inline]
    pub fn durable(&self) -> Option<DurableId> {
        if let Purpose::Durable(id) = self.purpose { Some(id) } else { None }
    }

    pub fn subject(&self) -> Option<Subject<'_>> {
        if let Purpose::Subject(subject) = &self.purpose { Some(Subject::trusted(subject)) } else { None }
    }

    pub fn is_deleted(&self) -> bool {
        self.purpose == Purpose::Deleted
    }

    pub fn tally(&self) -> Tally {
        Tally { waiting: self.waiting, waiting_bytes: self.waiting_bytes, unsettled: self.unacked.len() as u64 }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.waiting as usize + self.unacked.len() + self.dead.len() + self.forwarding.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn waiting(&self) -> u64 {
        self.waiting
    }

    /// Counts the waiting messages that a consumer may have now.
    #[inline]
    pub fn ready(&self) -> u64 {
        self.waiting - self.held.as_ref().map_or(0, |held| held.len() as u64)
    }

    /// Counts the waiting messages that wait for their time.
    pub fn delayed(&self) -> u64 {
        self.held.as_ref().map_or(0, |held| held.delayed() as u64)
    }

    pub fn due(&self, id: MessageId) -> Option<Due> {
        self.held.as_ref()?.due(id)
    }

    /// Gives the message that is due first, and when that is by the broker's time.
    #[inline]
    pub fn first_due(&self, clocks: Reading) -> Option<(Time, MessageId)> {
        self.held.as_ref()?.first_due().map(|(due, id)| (due.time(clocks), id)).min()
    }

    pub fn order_key(&self, id: MessageId) -> Option<OrderKey> {
        self.held.as_ref()?.order.key_of(id)
    }

    pub fn schedule_id(&self, id: MessageId) -> Option<DedupeKey> {
        self.held.as_ref()?.schedule_ids.key_of(id)
    }

    /// Gives the scheduled message that has this schedule ID.
    pub fn scheduled_as(&self, key: DedupeKey) -> Option<MessageId> {
        self.held.as_ref()?.schedule_ids.find(key)
    }

    /// The bytes of the waiting messages' payloads.
    #[inline]
    pub fn waiting_bytes(&self) -> u64 {
        self.waiting_bytes
    }

    #[inline]
    pub fn unacked(&self) -> &IdMap<Unacked> {
        &self.unacked
    }

    pub fn dead(&self) -> &IdMap<Cause> {
        &self.dead
    }

    pub fn forwarding(&self) -> &IdMap<Cause> {
        &self.forwarding
    }

    /// Gives the counts of the waiting messages that have been delivered before.
    pub fn redeliveries(&self) -> &IdMap<u32> {
        &self.deliveries
    }

    pub fn ids(&self) -> impl Iterator<Item = MessageId> {
        let waiting = self.waiting_lists(MessageId(0)).flatten();
        waiting.chain(self.dead.ids()).chain(self.unacked.ids()).chain(self.forwarding.ids())
    }

    /// Says how often a message has been delivered, if it is here at all. A dead one gets a count that keeps it dead.
    pub fn deliveries(&self, id: MessageId) -> Option<u32> {
        match self.cause(id) {
            Some(Cause::Rejected) => Some(REJECTED),
            Some(Cause::MaxDeliveries) => Some(REJECTED - 1),
            Some(Cause::Due) => Some(self.deliveries.get(id).copied().unwrap_or(0)),
            Some(_) => Some(0),
            None if self.is_waiting(id) => Some(self.deliveries.get(id).copied().unwrap_or(0)),
            None => self.unacked.get(id).map(|unacked| unacked.deliveries),
        }
    }

    #[inline]
    pub fn contains(&self, id: MessageId) -> bool {
        self.unacked.contains(id) || self.is_waiting(id) || self.cause(id).is_some()
    }

    pub fn is_waiting(&self, id: MessageId) -> bool {
        self.lanes.iter().any(|(_, lane)| lane.contains(id)) || self.held.as_ref().is_some_and(|held| held.contains(id))
    }

    /// Gives the consumer that has a message, once the message has left the partition.
    pub fn sent_to(&self, id: MessageId) -> Option<u32> {
        self.unacked.get(id).filter(|it| it.sent_at.is_some()).map(|it| it.consumer)
    }

    /// Says why a message will not be delivered again, if that is so.
    pub fn cause(&self, id: MessageId) -> Option<Cause> {
        self.dead.get(id).or_else(|| self.forwarding.get(id)).copied()
    }

    /// Gives the message whose turn it is, or with `only_transient` whose turn it is among the transient ones.
    #[inline]
    pub fn next(&self, only_transient: bool) -> Option<MessageId> {
        let lanes = self.lanes.iter().filter(|((_, is_persistent), _)| !(only_transient && *is_persistent));
        let mut fronts = lanes.filter_map(|((priority, _), lane)| Some((priority, lane.first()?.0)));
        let (priority, id) = fronts.next()?;
        Some(fronts.next().filter(|&(other, _)| other == priority).map_or(id, |(_, other)| id.min(other)))
    }

    pub fn has_persistent_waiting(&self) -> bool {
        self.lanes.iter().any(|((_, is_persistent), _)| *is_persistent)
    }

    pub fn waiting_through(&self, last: MessageId) -> impl Iterator<Item = MessageId> {
        self.waiting_lists(MessageId(0)).flat_map(move |list| list.take_while(move |&id| id <= last))
    }

    /// Gives the waiting messages from this ID on, in several lists that are each in order.
    fn waiting_lists(&self, first: MessageId) -> impl Iterator<Item = Box<dyn Iterator<Item = MessageId> + '_>> {
        let ready = self.lanes.iter().map(move |(_, lane)| Box::new(lane.iter_from(first).map(|it| it.0)) as Box<_>);
        ready.chain(self.held.iter().flat_map(move |held| held.lists_from(first)))
    }

    /// Gives the first `most` waiting messages from this ID on, oldest first.
    pub fn waiting_from(&self, first: MessageId, most: usize) -> Vec<MessageId> {
        let mut ids = Vec::from_iter(self.waiting_lists(first).flat_map(|list| list.take(most)));
        ids.sort_unstable();
        ids.truncate(most);
        ids
    }

    pub fn oldest_waiting(&self) -> Option<MessageId> {
        let held = self.held.iter().flat_map(|held| held.lists_from(MessageId(0))).filter_map(|mut list| list.next());
        self.lanes.iter().filter_map(|(_, lane)| lane.first()).map(|(id, ())| id).chain(held).min()
    }

    /// Gives the oldest of the waiting messages that do not wait for their time.
    pub fn oldest_undelayed(&self) -> Option<MessageId> {
        let behind = self.held.as_ref().and_then(|held| {
            let [_, _, mut behind] = held.lists_from(MessageId(0));
            behind.next()
        });
        self.lanes.iter().filter_map(|(_, lane)| lane.first()).map(|(id, ())| id).chain(behind).min()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.deadlines.peek().map(|&Reverse((deadline, _))| deadline)
    }

    /// Adds a message with a payload of `len` bytes.
    #[inline]
    pub(super) fn add(&mut self, id: MessageId, len: u32, holder: &Holder) {
        let behind = holder.order_key.and_then(|key| self.held.get_or_insert_default().order.add(id, key));
        if holder.due.is_some() || behind == Some(id) {
            self.held.get_or_insert_default().insert(id, holder.priority, holder.due);
        } else {
            self.enter_lane(id, holder.priority);
        }
        self.count_in(id, len, holder.deliveries);
        // A recovery may find the copy of a message after later ones that have its key.
        if let Some((later, priority)) = behind.filter(|&it| it != id).and_then(|it| Some((it, self.leave_lane(it)?))) {
            self.held.get_or_insert_default().insert(later, priority, None);
        }
        let Some(deadline) = holder.deadline else { return };
        // Messages mostly leave in the order of their deadlines, so this keeps the heap small without a long pause.
        for _ in 0..2 {
            if self.deadlines.peek().is_some_and(|&Reverse((_, id))| !self.contains(id)) {
                self.deadlines.pop();
            }
        }
        if self.deadlines.len() > 64 + 2 * self.len() {
            let mut deadlines = mem::take(&mut self.deadlines);
            deadlines.retain(|&Reverse((_, id))| self.contains(id));
            self.deadlines = deadlines;
        }
        self.deadlines.push(Reverse((deadline, id)));
    }

    /// Sets how often a message has been delivered, if it is here.
    #[inline]
    pub(super) fn set_deliveries(&mut self, id: MessageId, deliveries: u32) {
        if let Some(unacked) = self.unacked.get_mut(id) {
            unacked.deliveries = deliveries;
        } else if let Some(cause) = self.dead.get_mut(id).filter(|_| deliveries == REJECTED) {
            *cause = Cause::Rejected;
        } else if deliveries == 0 {
            self.deliveries.remove(id);
        } else if self.is_waiting(id) || self.cause(id) == Some(Cause::Due) {
            self.deliveries.insert(id, deliveries);
        }
    }

    /// Holds a message until it is due, if it is waiting.
    pub(super) fn delay(&mut self, id: MessageId, due: Due) {
        if let Some(priority) = self.leave_line(id) {
            self.held.get_or_insert_default().insert(id, priority, Some(due));
        }
    }

    /// Ends the delay of a message whose time has come.
    pub fn end_delay(&mut self, id: MessageId) {
        self.leave_line(id).into_iter().for_each(|priority| self.enter_line(id, priority));
    }

    pub(super) fn schedule_as(&mut self, id: MessageId, key: DedupeKey) {
        self.held.get_or_insert_default().schedule_ids.insert(id, key);
    }

    pub(super) fn put_off(&mut self, id: MessageId, len: u32, due: Due) {
        if self.forwarding.remove(id).is_some() {
            self.held.get_or_insert_default().insert(id, 0, Some(due));
            self.count_in(id, len, 0);
        }
    }

    /// Removes a message, and says whether it was here. `len` gives the length of its payload.
    #[inline]
    pub(super) fn remove(&mut self, id: MessageId, len: impl FnOnce() -> Option<u32>) -> bool {
        let was_here = self.unacked.remove(id).is_some()
            || self
                .dead
                .remove(id)
                .or_else(|| self.forwarding.remove(id))
                .inspect(|_| _ = self.deliveries.remove(id))
                .is_some()
            || len().is_some_and(|len| self.dequeue(id, len).is_some());
        if let Some((next, priority)) = self.held.as_mut().and_then(|held| held.forget(id)) {
            self.enter_lane(next, priority);
        }
        was_here
    }

    /// Gives a waiting message to a consumer, and says how often it has been delivered before.
    #[inline]
    pub(super) fn take(&mut self, id: MessageId, len: u32, consumer: u32) -> Option<u32> {
        let (priority, deliveries) = self.dequeue(id, len)?;
        self.unacked.insert(
            id,
            Unacked { consumer, sent_at: None, deliveries, is_expired: false, is_acknowledged: false, priority, len },
        );
        Some(deliveries)
    }

    #[inline]
    pub fn mark_sent(&mut self, id: MessageId, now: Time) {
        self.unacked.get_mut(id).into_iter().for_each(|unacked| unacked.sent_at = Some(now));
    }

    pub fn mark_acknowledged(&mut self, id: MessageId) {
        self.unacked.get_mut(id).into_iter().for_each(|unacked| unacked.is_acknowledged = true);
    }

    /// Takes a message from its consumer. It returns to its place in line, unless there is a `cause` for it to die.
    pub fn put_back(&mut self, id: MessageId, cause: Option<Cause>) {
        match (self.unacked.remove(id), cause) {
            (Some(_), Some(cause)) => _ = self.dead.insert(id, cause),
            (Some(it), None) => {
                self.enter_line(id, it.priority);
                self.count_in(id, it.len, it.deliveries);
            }
            (None, _) => {}
        }
    }

    pub(super) fn mark_dead(&mut self, id: MessageId, len: u32, cause: Cause) {
        let Some((_, deliveries)) = self.dequeue(id, len) else { return };
        self.dead.insert(id, cause);
        // A scheduled message's count says how far it has got.
        if cause == Cause::Due && deliveries > 0 {
            self.deliveries.insert(id, deliveries);
        }
    }

    /// Notes that a dead message's letter is on its way, or that it has been refused and must be sent again.
    pub fn set_forwarding(&mut self, id: MessageId, is_on_its_way: bool) {
        let (from, to) =
            if is_on_its_way { (&mut self.dead, &mut self.forwarding) } else { (&mut self.forwarding, &mut self.dead) };
        from.remove(id).into_iter().for_each(|cause| _ = to.insert(id, cause));
    }

    /// Gives a message whose deadline has passed. It may be gone already.
    pub fn next_expired(&mut self, now: Time) -> Option<MessageId> {
        self.next_deadline().filter(|&deadline| deadline <= now)?;
        let Reverse((_, id)) = self.deadlines.pop()?;
        self.unacked.get_mut(id).into_iter().for_each(|unacked| unacked.is_expired = true);
        Some(id)
    }

    /// Gives back the memory that a burst needed.
    pub fn tidy(&mut self) {
        if self.is_empty() {
            (self.deadlines, self.held) = Default::default();
        }
    }

    /// Makes a message ready, unless an older one has its key.
    #[inline]
    fn enter_line(&mut self, id: MessageId, priority: u8) {
        match &mut self.held {
            Some(held) if held.order.is_behind(id) => held.insert(id, priority, None),
            _ => self.enter_lane(id, priority),
        }
    }

    #[inline]
    fn enter_lane(&mut self, id: MessageId, priority: u8) {
        let lane = (priority, id.is_persistent());
        let index = self.lanes.iter().take_while(|(other, _)| *other > lane).count();
        if self.lanes.get(index).is_none_or(|(other, _)| *other != lane) {
            self.lanes.reserve_exact(1);
            self.lanes.insert(index, (lane, IdMap::default()));
        }
        self.lanes[index].1.insert(id, ());
    }

    /// Gives the priority of a message that was ready.
    #[inline]
    fn leave_lane(&mut self, id: MessageId) -> Option<u8> {
        let index = self.lanes.iter_mut().position(|(_, lane)| lane.remove(id).is_some())?;
        let ((priority, _), ref lane) = self.lanes[index];
        if lane.is_empty() {
            self.lanes.remove(index);
        }
        Some(priority)
    }

    /// Gives the priority of a message that was ready or held.
    #[inline]
    fn leave_line(&mut self, id: MessageId) -> Option<u8> {
        self.leave_lane(id).or_else(|| self.held.as_mut()?.remove(id))
    }

    #[inline]
    fn count_in(&mut self, id: MessageId, len: u32, deliveries: u32) {
        (self.waiting, self.waiting_bytes) = (self.waiting + 1, self.waiting_bytes + u64::from(len));
        if deliveries > 0 {
            self.deliveries.insert(id, deliveries);
        }
    }

    /// Gives the message's priority, and its deliveries so far.
    #[inline]
    fn dequeue(&mut self, id: MessageId, len: u32) -> Option<(u8, u32)> {
        let priority = self.leave_line(id)?;
        (self.waiting, self.waiting_bytes) = (self.waiting - 1, self.waiting_bytes - u64::from(len));
        Some((priority, self.deliveries.remove(id).unwrap_or(0)))
    }
}
