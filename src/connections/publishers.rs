//! Decides when a shard's connections may publish, and tells them what became of their messages.
//!
//! Three things make a publisher wait, and while it waits its socket is not read: its own credit, the credit that all
//! the shard's publishers share, and an owner whose disk is behind. None of them depends on a receiver reading.

use std::collections::VecDeque;
use std::mem;

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::connection::{Slot, Wait};
use super::credit::Credit;
use super::encoder::Notice;
use super::table::{LIGHT_BYTES, Table};
use crate::context::{Context, Counter};
use crate::mesh::{Backpressure, Batch, HoldBack, ToPublishers};
use crate::message::ConnectionId;
use crate::placement::{ShardId, ShardSet};

/// The bytes that one connection may have under way. One message may overdraw it.
pub const CREDIT: usize = 1024 * 1024;
/// The bounds of the shared credit, which is otherwise a 32nd of the shard's memory.
const SHARED_CREDIT: (usize, usize) = (128 * 1024, 2 * CREDIT);
/// How many of the publishers that wait for the shared credit are woken in a turn.
const WAKE_AT_ONCE: usize = 32;

pub struct Publishers {
    /// It covers every message of the shard's connections, also of those that have closed since.
    shared: Credit,
    shared_id: ConnectionId,
    shared_limit: usize,
    /// The publishers that wait for the shared credit, in the order of their turns.
    throttled: VecDeque<ConnectionId>,
    /// The publishers that flush at the end of the turn.
    listed: Vec<ConnectionId>,
    /// How many publishers are numbering their messages.
    numbering: usize,
    /// What each owner's disk is like, and the worst of that.
    disks: Vec<Backpressure>,
    worst: Backpressure,
    held_back: IndexSet<ConnectionId, RandomState>,
    /// The connections that have been told that they are blocked.
    blocked: IndexSet<ConnectionId, RandomState>,
}

impl Publishers {
    pub(super) fn new(cx: &Context, shared_id: ConnectionId) -> Self {
        let (shared, throttled, listed, numbering, worst, held_back, blocked) = Default::default();
        let (disks, shared_limit) = (vec![Backpressure::default(); cx.placement.shard_count()], shared_limit(cx));
        Self { shared, shared_id, shared_limit, throttled, listed, numbering, disks, worst, held_back, blocked }
    }

    /// Succeeds if the connection may send something of `size` bytes to an owner now.
    #[inline(always)]
    pub fn admit(&mut self, table: &mut Table, cx: &mut Context, slot: Slot, size: usize) -> Result<(), Wait> {
        let (connection, is_short) = (&table[slot], self.shared.used() >= self.shared_limit);
        let credit = &connection.publishing.credit;
        // A reply could overtake the subscription that is meant to catch it, had that not reached its owners.
        if credit.used() >= CREDIT || connection.subscribing.starting > 0 {
            Err(table.wait(slot))
        } else if is_short
            || credit.is_numbering() && (!credit.is_eager() || credit.used() * self.numbering >= self.shared_limit)
        {
            self.throttle(table, cx, slot, size)
        } else {
            Ok(())
        }
    }

    #[cold]
    fn throttle(&mut self, table: &mut Table, cx: &mut Context, slot: Slot, size: usize) -> Result<(), Wait> {
        let (id, publishing) = (table[slot].id, &mut table[slot].publishing);
        if publishing.credit.is_numbering() && self.shared.used() < self.shared_limit {
            publishing.credit.flush(cx, id);
            return Err(table.wait(slot));
        }
        // A client that sends little must not queue behind thousands that send much.
        if !publishing.is_heavy && self.shared.used() < 2 * self.shared_limit {
            // Its earlier messages may have arrived long ago, which only a flush can tell.
            if publishing.credit.used() > 0 && publishing.credit.used() + size > LIGHT_BYTES {
                publishing.credit.flush(cx, id);
                return Err(table.wait(slot));
            } else if size <= LIGHT_BYTES {
                self.list(table, slot);
                return Ok(());
            }
        }
        if publishing.is_first_in_line {
            self.throttled.push_front(id)
        } else {
            self.throttled.push_back(id)
        }
        Err(table.wait(slot))
    }

    /// Whether any owner's disk is behind or full.
    #[inline(always)]
    pub fn has_backpressure(&self) -> bool {
        self.worst != Backpressure::default()
    }

    pub fn is_disk_full(&self) -> bool {
        self.worst.is_disk_full
    }

    /// Succeeds unless `owner`, or with `None` any owner, holds back publishes of this kind.
    pub fn admit_to_disk(
        &mut self,
        table: &mut Table,
        slot: Slot,
        owner: Option<ShardId>,
        kind: HoldBack,
    ) -> Result<(), Wait> {
        if owner.map_or(self.worst, |owner| self.disks[owner.index()]).holds_back < kind {
            return Ok(());
        }
        self.held_back.insert(table[slot].id);
        Err(table.wait(slot))
    }

    /// Tells a connection whether a disk is full, if that has changed since it was last told.
    pub fn tell_of_disk(&mut self, table: &mut Table, slot: Slot) {
        let (id, is_blocked) = (table[slot].id, self.worst.is_disk_full);
        if if is_blocked { self.blocked.insert(id) } else { self.blocked.swap_remove(&id) } {
            table.notify(slot, Notice::Blocked(is_blocked));
        }
    }

    /// Counts a publish that a connection was allowed to make.
    #[inline(always)]
    pub fn count(table: &mut Table, cx: &Context, slot: Slot, payload_len: usize) {
        let publishing = &mut table[slot].publishing;
        publishing.count += 1;
        publishing.rate.count(cx.now, 1);
        cx.counters.add(Counter::MessagesIn, 1);
        cx.counters.add(Counter::BytesIn, payload_len as u64);
    }

    /// Gives the sequence number of a plain message, or 0. A numbered message must be charged.
    #[inline(always)]
    pub fn next_sequence(&mut self, table: &mut Table, slot: Slot, owner: ShardId) -> u64 {
        let credit = &mut table[slot].publishing.credit;
        let (was_numbering, sequence) = (credit.is_numbering(), credit.next_sequence(owner));
        self.numbering += usize::from(sequence > 0 && !was_numbering);
        sequence
    }

    /// Gives the sequence number of a persistent message, or 0. It needs one only while plain messages may be held,
    /// or it would overtake those of its own family.
    #[inline]
    pub fn next_persistent_sequence(table: &mut Table, slot: Slot) -> u64 {
        table[slot].publishing.credit.continue_sequence()
    }

    /// Counts a message that went to `owner`, or on from it, against its publisher's credit and the shard's.
    #[inline(always)]
    pub fn charge(&mut self, table: &mut Table, cx: &mut Context, slot: Slot, owner: ShardId, size: usize) {
        let (connection, bytes) = (&mut table[slot], size + Batch::OVERHEAD);
        let publishing = &mut connection.publishing;
        publishing.is_first_in_line = false;
        if publishing.credit.charge(owner, bytes, CREDIT) {
            publishing.credit.flush(cx, connection.id);
        }
        if (publishing.credit.is_eager() || publishing.credit.is_numbering()) && !publishing.is_listed {
            self.list(table, slot);
        }
        if self.disks.len() > 1 && self.shared.charge(owner, bytes, self.shared_limit) {
            self.shared.flush(cx, self.shared_id);
        }
    }

    /// Charges a change to what `owner` stores, so that the connection's next flush waits until that is committed.
    pub fn charge_change(&mut self, table: &mut Table, cx: &mut Context, slot: Slot, owner: ShardId, size: usize) {
        table[slot].publishing.credit.must_commit = true;
        self.charge(table, cx, slot, owner, size);
    }

    fn list(&mut self, table: &mut Table, slot: Slot) {
        if !mem::replace(&mut table[slot].publishing.is_listed, true) {
            self.listed.push(table[slot].id);
        }
    }

    /// Succeeds once all that the connection has done so far has taken effect on every shard.
    pub fn flush(table: &mut Table, cx: &mut Context, slot: Slot) -> Result<(), Wait> {
        let connection = &mut table[slot];
        connection.publishing.credit.flush(cx, connection.id);
        if connection.publishing.credit.is_flushing()
            || connection.publishing.joins > 0
            || connection.subscribing.starting + connection.subscribing.stopping > 0
        {
            return Err(table.wait(slot));
        }
        Ok(())
    }

    /// Counts a message that is answered only once both its stream and its family's owner have answered.
    pub fn start_join(table: &mut Table, slot: Slot) {
        table[slot].publishing.joins += 1;
    }

    /// Counts such a message as answered. Says whether the connection has no other.
    pub fn finish_join(table: &mut Table, slot: Slot) -> bool {
        let joins = &mut table[slot].publishing.joins;
        *joins -= 1;
        let is_last = *joins == 0;
        if is_last {
            table.wake(slot);
        }
        is_last
    }

    /// Notes a message of the connection's transaction.
    pub fn expect_commit(table: &mut Table, slot: Slot) {
        table[slot].publishing.uncommitted += 1;
    }

    /// Succeeds once every message of the connection's transaction has its answer. Says whether all were stored.
    pub fn finish_commit(table: &mut Table, slot: Slot) -> Result<bool, Wait> {
        let publishing = &mut table[slot].publishing;
        if publishing.uncommitted > 0 { Err(table.wait(slot)) } else { Ok(!mem::take(&mut publishing.is_refused)) }
    }

    pub fn on_post(&mut self, table: &mut Table, cx: &mut Context, from: ShardId, post: ToPublishers) {
        match post {
            ToPublishers::Flushed(id, holders) => self.on_flushed(table, cx, id, &holders),
            ToPublishers::Released { id, has_more } => {
                self.on_flushed(table, cx, id, &ShardSet::from_iter(has_more.then_some(from)));
            }
            ToPublishers::Confirmed(id, confirms) => {
                table.find(id).into_iter().for_each(|slot| table.notify(slot, Notice::Confirmed(confirms)));
            }
            ToPublishers::Acked(ack) => {
                if let Some(slot) = table.find(ack.message.view().publisher) {
                    table.notify(slot, Notice::Acked(ack));
                }
            }
            ToPublishers::Committed(id, is_stored) => {
                let Some(slot) = table.find(id) else { return };
                let publishing = &mut table[slot].publishing;
                publishing.uncommitted -= 1;
                publishing.is_refused |= !is_stored;
                if publishing.uncommitted == 0 {
                    table.wake(slot);
                }
            }
            ToPublishers::Parked(id) => table.find(id).into_iter().for_each(|slot| self.tell_of_disk(table, slot)),
            ToPublishers::Backpressure(state) => self.on_backpressure(table, from, state),
        }
    }

    fn on_flushed(&mut self, table: &mut Table, cx: &mut Context, id: ConnectionId, holders: &ShardSet) {
        if id == self.shared_id {
            self.shared.on_answer(cx, id, holders, self.shared_limit);
        } else if let Some(slot) = table.find_also_removed(id) {
            let credit = &mut table[slot].publishing.credit;
            let was_numbering = credit.is_numbering();
            if credit.on_answer(cx, id, holders, CREDIT) {
                self.numbering -= usize::from(was_numbering && !credit.is_numbering());
                table.wake(slot);
                table.forget_if_done(slot);
            }
        }
    }

    fn on_backpressure(&mut self, table: &mut Table, owner: ShardId, state: Backpressure) {
        self.disks[owner.index()] = state;
        self.worst = Backpressure {
            is_disk_full: self.disks.iter().any(|disk| disk.is_disk_full),
            holds_back: self.disks.iter().map(|disk| disk.holds_back).max().unwrap_or_default(),
        };
        for id in if self.worst.is_disk_full { IndexSet::default() } else { mem::take(&mut self.blocked) } {
            table.find(id).into_iter().for_each(|slot| table.notify(slot, Notice::Blocked(false)));
        }
        for id in mem::take(&mut self.held_back) {
            table.find(id).into_iter().for_each(|slot| table.wake(slot));
        }
    }

    /// Starts the flushes that are due at the end of the turn, and wakes some publishers if there is room for them.
    pub fn work(&mut self, table: &mut Table, cx: &mut Context) {
        self.shared_limit = shared_limit(cx);
        // A reload may have lowered the limit below what rests unflushed, and then no publish would start a flush.
        if self.shared.used() >= self.shared_limit {
            self.shared.flush(cx, self.shared_id);
        }
        for id in self.listed.drain(..) {
            let Some(slot) = table.find_also_removed(id) else { continue };
            table[slot].publishing.is_listed = false;
            table[slot].publishing.credit.flush(cx, id);
        }
        let count = if self.shared.used() < self.shared_limit { WAKE_AT_ONCE.min(self.throttled.len()) } else { 0 };
        for id in self.throttled.drain(..count) {
            let Some(slot) = table.find(id) else { continue };
            table[slot].publishing.is_first_in_line = true;
            table.wake(slot);
        }
    }

    pub(super) fn has_work(&self) -> bool {
        !self.listed.is_empty() || !self.throttled.is_empty() && self.shared.used() < self.shared_limit
    }

    /// Whether some other shard may still hold a numbered message of this shard's connections.
    pub fn is_numbering(&self) -> bool {
        self.numbering > 0
    }

    /// The bytes that the shard's connections have under way.
    pub(super) fn bytes_under_way(&self) -> usize {
        self.shared.used()
    }
}

fn shared_limit(cx: &Context) -> usize {
    (cx.memory_share() / 32).clamp(SHARED_CREDIT.0, SHARED_CREDIT.1)
}
