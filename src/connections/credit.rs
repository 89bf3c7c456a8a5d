//! What one publisher has under way between shards, and the flushes that find out when it has arrived.
//!
//! While a publisher's plain messages are under way to several owners, they could overtake each other. They are then
//! numbered, and their subscribers' shards hold them. Each flush also releases what the flush before it has found to
//! have arrived, so a numbered message keeps its credit for two flushes.

use std::mem;

use crate::context::Context;
use crate::mesh::{ToShard, ToSubscriptions};
use crate::message::ConnectionId;
use crate::placement::{ShardId, ShardSet};

/// For this many flushes after a change of owner, a publisher flushes in every turn. A slow feed then has nothing
/// under way at its next change, and needs no numbers.
const EAGER_FLUSHES: u8 = 64;

#[derive(Default)]
pub struct Credit {
    /// The bytes of all that is under way.
    used: usize,
    /// The part of that which no flush has asked about yet, and the owners that it went through.
    unflushed: usize,
    owners: ShardSet,
    /// Some of that part settles or deletes stored messages, so the next flush waits for the log.
    pub must_commit: bool,
    /// The part that the current flush asks about, and how many answers the flush still needs.
    flushing: usize,
    answers_due: usize,
    last_owner: Option<ShardId>,
    eager_flushes: u8,
    is_numbering: bool,
    /// The last number that has been given, and the last that a flush has asked about.
    sequence: u64,
    flushed_sequence: u64,
    /// The shards that hold numbered messages, which the next flush releases.
    holders: ShardSet,
}

impl Credit {
    #[inline(always)]
    pub fn used(&self) -> usize {
        self.used
    }

    #[inline(always)]
    pub fn is_numbering(&self) -> bool {
        self.is_numbering
    }

    pub fn is_flushing(&self) -> bool {
        self.answers_due > 0
    }

    /// Whether the publisher has changed owners lately. If not, it is worth a pause to be rid of the numbers.
    #[inline(always)]
    pub fn is_eager(&self) -> bool {
        self.eager_flushes > 0
    }

    /// Gives the sequence number of a plain message to `owner`, which is 0 if the message needs none.
    #[inline(always)]
    pub fn next_sequence(&mut self, owner: ShardId) -> u64 {
        if self.last_owner.replace(owner).is_some_and(|last| last != owner) {
            self.eager_flushes = EAGER_FLUSHES;
            self.is_numbering |= self.used > 0;
        }
        self.continue_sequence()
    }

    /// Gives the next sequence number if the publisher is numbering its messages already, and otherwise 0.
    #[inline(always)]
    pub fn continue_sequence(&mut self) -> u64 {
        self.sequence += u64::from(self.is_numbering);
        if self.is_numbering { self.sequence } else { 0 }
    }

    /// Counts bytes that went to `owner`. Says whether a quarter of `limit` has gathered, which calls for a flush.
    #[inline(always)]
    pub fn charge(&mut self, owner: ShardId, bytes: usize, limit: usize) -> bool {
        (self.used, self.unflushed) = (self.used + bytes, self.unflushed + bytes);
        self.owners.insert(owner);
        self.unflushed >= limit / 4 && self.answers_due == 0
    }

    /// Starts a flush, unless one is under way or there is nothing to ask about.
    pub fn flush(&mut self, cx: &mut Context, id: ConnectionId) {
        if self.answers_due > 0 {
            return;
        }
        let (must_commit, arrived) = (mem::take(&mut self.must_commit), self.flushed_sequence);
        (self.flushing, self.flushed_sequence) = (mem::take(&mut self.unflushed), self.sequence);
        self.answers_due = self.owners.len() + self.holders.len();
        mem::take(&mut self.holders).for_each(|holder| cx.send(holder, ToSubscriptions::Release(id, arrived)));
        mem::take(&mut self.owners).for_each(|owner| cx.send(owner, ToShard::Flush { id, must_commit }));
    }

    /// Takes one answer, with the shards that hold messages by its account. Says whether it ends the flush.
    pub fn on_answer(&mut self, cx: &mut Context, id: ConnectionId, holders: &ShardSet, limit: usize) -> bool {
        self.holders.insert_all(holders);
        self.answers_due -= 1;
        if self.answers_due > 0 {
            return false;
        }
        self.used = self.unflushed + if self.holders.is_empty() { 0 } else { self.flushing };
        self.is_numbering &= self.used > 0 || !self.holders.is_empty();
        self.eager_flushes = self.eager_flushes.saturating_sub(1);
        if self.is_numbering || self.is_eager() || self.unflushed >= limit / 4 {
            self.flush(cx, id);
        }
        true
    }
}
