//! Decides when a shard's connections may publish, and tells them what became of their messages.
//!
//! Three things make a publisher wait, and while it waits its socket is not read: its own credit, the credit that all
//! the shard's publishers share, and an owner whose disk is behind. None of them depends on a receiver reading.

use std::mem;

use super::connection::{Slot, Wait};
use super::disks::Disks;
use super::encoder::Notice;
use super::shared_credit::SharedCredit;
use super::table::{LIGHT_BYTES, Table};
use crate::context::{Context, Counter};
use crate::mesh::{Batch, Sequence, ToPublishers};
use crate::message::ConnectionId;
use crate::placement::{ShardId, ShardSet};

/// The bytes that one connection may have under way. One message may overdraw it.
pub const CREDIT: usize = 1024 * 1024;

pub struct Publishers {
    pub(super) shared: SharedCredit,
    pub disks: Disks,
    /// The publishers that flush at the end of the turn.
    listed: Vec<ConnectionId>,
    /// In a cluster, the publishers that may have something under way.
    pub(super) watched: Vec<ConnectionId>,
    /// How many publishers are numbering their messages.
    numbering: usize,
}

impl Publishers {
    pub(super) fn new(cx: &Context, shared_id: ConnectionId) -> Self {
        let (listed, watched, numbering) = Default::default();
        let (shared, disks) = (SharedCredit::new(cx, shared_id), Disks::new(cx.placement.shard_count()));
        Self { shared, disks, listed, watched, numbering }
    }

    /// Succeeds if the connection may send something of `size` bytes to an owner now.
    #[inline(always)]
    pub fn admit(&mut self, table: &mut Table, cx: &mut Context, slot: Slot, size: usize) -> Result<(), Wait> {
        let (connection, limit) = (&table[slot], self.shared.limit);
        let credit = &connection.publishing.credit;
        // A reply could overtake the subscription that is meant to catch it, had that not reached its owners.
        if credit.used() >= CREDIT || connection.subscribing.starting > 0 {
            Err(table.wait(slot))
        } else if self.shared.used(connection.publishing.share) >= limit
            || credit.is_numbering() && (!credit.is_eager() || credit.used() * self.numbering >= limit)
        {
            self.throttle(table, cx, slot, size)
        } else {
            Ok(())
        }
    }

    #[cold]
    fn throttle(&mut self, table: &mut Table, cx: &mut Context, slot: Slot, size: usize) -> Result<(), Wait> {
        let (id, publishing) = (table[slot].id, &mut table[slot].publishing);
        let (used, limit) = (self.shared.used(publishing.share), self.shared.limit);
        if publishing.credit.is_numbering() && used < limit {
            publishing.credit.flush(cx, id);
            return Err(table.wait(slot));
        }
        // A client that sends little must not queue behind thousands that send much.
        if !publishing.is_heavy && used < 2 * limit {
            // Its earlier messages may have arrived long ago, which only a flush can tell.
            if publishing.credit.used() > 0 && publishing.credit.used() + size > LIGHT_BYTES {
                publishing.credit.flush(cx, id);
                return Err(table.wait(slot));
            } else if size <= LIGHT_BYTES {
                self.list(table, slot);
                return Ok(());
            }
        }
        self.shared.throttle(publishing.share, id, publishing.is_first_in_line);
        Err(table.wait(slot))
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

    /// Gives a plain message its place in its publisher's order. A numbered message must be charged.
    #[inline(always)]
    pub fn next_sequence(&mut self, table: &mut Table, slot: Slot, owner: ShardId) -> Sequence {
        let credit = &mut table[slot].publishing.credit;
        let (was_numbering, sequence) = (credit.is_numbering(), credit.next_sequence(owner));
        self.numbering += usize::from(sequence.is_numbered() && !was_numbering);
        sequence
    }

    /// Does the same for a persistent message. It needs a place only while plain messages may be held,
    /// or it would overtake those of its own family.
    #[inline]
    pub fn next_persistent_sequence(&mut self, table: &mut Table, slot: Slot) -> Sequence {
        let credit = &mut table[slot].publishing.credit;
        let (was_numbering, sequence) = (credit.is_numbering(), credit.continue_sequence());
        self.numbering += usize::from(sequence.is_numbered() && !was_numbering);
        sequence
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
        if self.shared.is_split() {
            publishing.share = Some(owner);
            if !mem::replace(&mut publishing.is_watched, true) {
                self.watched.push(connection.id);
            }
        }
        if (publishing.credit.is_eager() || publishing.credit.is_numbering()) && !publishing.is_listed {
            self.list(table, slot);
        }
        if cx.has_peers() {
            self.shared.charge(cx, owner, bytes);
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
            ToPublishers::Flushed(id, holders) => self.on_flushed(table, cx, id, from, &holders),
            ToPublishers::Released { id, has_more } => {
                self.on_flushed(table, cx, id, from, &ShardSet::from_iter(has_more.then_some(from)));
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
            ToPublishers::Parked(id) => {
                let Some(slot) = table.find(id) else { return };
                self.disks.tell_if_full(table, slot, from);
                self.disks.parked.extend(self.shared.is_split().then_some((from, id)));
            }
            ToPublishers::Backpressure(state) => {
                // The messages that were parked now wait for the log, so a flush can tell when they are answered.
                for slot in if state.is_disk_full { Vec::new() } else { self.disks.take_parked(table, from) } {
                    self.charge(table, cx, slot, from, 0);
                }
                self.disks.set(table, from, state);
            }
        }
    }

    pub(super) fn on_flushed(
        &mut self,
        table: &mut Table,
        cx: &mut Context,
        id: ConnectionId,
        from: ShardId,
        holders: &ShardSet,
    ) {
        if id == self.shared.id() {
            self.shared.on_flushed(cx, from);
        } else if let Some(slot) = table.find_also_removed(id) {
            let publishing = &mut table[slot].publishing;
            let was_numbering = publishing.credit.is_numbering();
            if publishing.credit.on_answer(cx, id, from, holders, CREDIT) {
                self.numbering -= usize::from(was_numbering && !publishing.credit.is_numbering());
                publishing.share.take_if(|_| publishing.credit.used() == 0);
                table.wake(slot);
                table.forget_if_done(slot);
            }
        }
    }

    /// Starts the flushes that are due at the end of the turn, and wakes some publishers if there is room for them.
    pub fn work(&mut self, table: &mut Table, cx: &mut Context) {
        self.shared.work(cx, |id| {
            let Some(slot) = table.find(id) else { return };
            table[slot].publishing.is_first_in_line = true;
            table.wake(slot);
        });
        for id in self.listed.drain(..) {
            let Some(slot) = table.find_also_removed(id) else { continue };
            table[slot].publishing.is_listed = false;
            table[slot].publishing.credit.flush(cx, id);
        }
    }

    pub(super) fn has_work(&self) -> bool {
        !self.listed.is_empty() || self.shared.has_work()
    }

    /// Whether some other shard may still hold a numbered message of this shard's connections.
    pub fn is_numbering(&self) -> bool {
        self.numbering > 0
    }
}
