//! What one publisher has under way between shards, and the flushes that find out when it has arrived.
//!
//! While a publisher's plain messages are under way to several owners, they could overtake each other. They are then
//! numbered, and their subscribers' shards hold them. Each flush also releases what the flush before it has found to
//! have arrived, so a numbered message keeps its credit for two flushes.

use std::mem;
use std::time::Duration;

use crate::context::{Context, Role};
use crate::mesh::{Sequence, ToShard, ToSubscriptions};
use crate::message::ConnectionId;
use crate::placement::{ShardId, ShardSet};
use crate::time::Time;

/// For this many flushes after a change of owner, a publisher flushes in every turn. A slow feed then has nothing
/// under way at its next change, and needs no numbers.
const EAGER_FLUSHES: u8 = 64;
/// How long a home may hold messages that their publisher's home cannot release, with time to notice a lost channel.
const UNRELEASED_TIME: Duration = Duration::from_secs(5);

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
    /// Who has yet to answer. It is exact only in a cluster, where no broker is both an owner and a holder.
    asked: ShardSet,
    last_owner: Option<ShardId>,
    eager_flushes: u8,
    is_numbering: bool,
    /// The last sequence that has been given, and the last that a flush has asked about.
    sequence: Sequence,
    flushed_sequence: Sequence,
    /// The shards that hold numbered messages, which the next flush releases.
    holders: ShardSet,
    /// A holder could not be reached, and releases by its timer. Until then, a message without a number would overtake.
    numbers_until: Option<Time>,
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

    /// Whether a flush has yet to find that something has arrived.
    pub fn is_under_way(&self) -> bool {
        self.is_flushing() || !self.owners.is_empty()
    }

    /// Whether a cluster's partition has yet to say that something has arrived.
    pub fn depends_on(&self, owner: ShardId) -> bool {
        self.owners.contains(owner) || self.asked.contains(owner)
    }

    /// Whether the publisher has changed owners lately. If not, it is worth a pause to be rid of the numbers.
    #[inline(always)]
    pub fn is_eager(&self) -> bool {
        self.eager_flushes > 0
    }

    /// Gives the sequence of a plain message to `owner`.
    #[inline(always)]
    pub fn next_sequence(&mut self, owner: ShardId) -> Sequence {
        let last_owner = self.last_owner.replace(owner);
        if last_owner.is_some_and(|last| last != owner) {
            self.eager_flushes = EAGER_FLUSHES;
            self.is_numbering |= self.used > 0;
        }
        if !self.continue_sequence().is_numbered() && (last_owner != Some(owner) || self.sequence.is_numbered()) {
            self.sequence = self.sequence.next_run();
        }
        self.sequence
    }

    /// Gives the next number if the publisher is numbering its messages already, and otherwise [`Sequence::NONE`].
    #[inline(always)]
    pub fn continue_sequence(&mut self) -> Sequence {
        if !self.is_numbering && self.numbers_until.is_none() {
            return Sequence::NONE;
        }
        (self.is_numbering, self.sequence) = (true, self.sequence.next_number());
        self.sequence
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
        self.asked = self.owners.clone();
        self.asked.insert_all(&self.holders);
        mem::take(&mut self.holders).for_each(|holder| cx.send(holder, ToSubscriptions::Release(id, arrived)));
        mem::take(&mut self.owners).for_each(|owner| cx.send(owner, ToShard::Flush { id, must_commit }));
    }

    /// Takes one answer, with the shards that hold messages by its account. Says whether it ends the flush.
    pub fn on_answer(
        &mut self,
        cx: &mut Context,
        id: ConnectionId,
        from: ShardId,
        holders: &ShardSet,
        limit: usize,
    ) -> bool {
        // An owner that outlives its channel may answer on the next one what has been given up already.
        if cx.role != Role::Whole && !self.asked.contains(from) {
            return false;
        }
        self.asked.remove(from);
        holders.visit(|it| if cx.linked.contains(it) { self.holders.insert(it) } else { self.skip_holder(cx.now, it) });
        self.answers_due -= 1;
        if self.answers_due > 0 {
            return false;
        }
        self.used = self.unflushed + if self.holders.is_empty() { 0 } else { self.flushing };
        self.is_numbering &= self.used > 0 || !self.holders.is_empty();
        self.numbers_until.take_if(|until| *until <= cx.now);
        self.eager_flushes = self.eager_flushes.saturating_sub(1);
        if self.is_numbering || self.is_eager() || self.unflushed >= limit / 4 {
            self.flush(cx, id);
        }
        true
    }

    /// Has the next flush release at every home, since an owner that knew of some holders is gone.
    pub fn release_everywhere(&mut self, cx: &Context) {
        if self.is_numbering {
            self.holders.insert_all(&cx.linked.clone().filter(|&shard| cx.is_home(shard)).collect());
        }
    }

    /// Asks no more of a cluster's broker whose channel has ended. An answer that it owes must still be counted.
    pub fn forget(&mut self, cx: &Context, peer: ShardId) {
        if cx.is_home(peer) {
            if self.holders.contains(peer) || self.asked.contains(peer) {
                self.skip_holder(cx.now, peer);
            }
        } else if self.depends_on(peer) {
            self.owners.remove(peer);
            self.release_everywhere(cx);
        }
    }

    fn skip_holder(&mut self, now: Time, holder: ShardId) {
        self.holders.remove(holder);
        self.numbers_until = Some(now + UNRELEASED_TIME);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Limits;
    use crate::placement::Placement;

    const ID: ConnectionId = ConnectionId(3);
    const OWNERS: [ShardId; 2] = [ShardId(0), ShardId(1)];
    const HOMES: [ShardId; 2] = [ShardId(2), ShardId(3)];

    /// Gives a publisher that has sent to both owners, and so numbers its messages, with a flush under way.
    fn numbering() -> (Context, Credit) {
        let mut cx =
            Context::new(HOMES[0], Role::Home { shards: 1 }, Placement::new(2, []), Limits::default(), Time(0));
        let mut credit = Credit::default();
        cx.linked = OWNERS.into_iter().chain(HOMES).collect();
        for owner in OWNERS {
            credit.next_sequence(owner);
            credit.charge(owner, 10, 1000);
        }
        credit.flush(&mut cx, ID);
        (cx, credit)
    }

    #[test]
    fn the_loss_of_an_owner_releases_at_every_home_and_its_late_answer_counts_for_nothing() {
        let (mut cx, mut credit) = numbering();
        credit.forget(&cx, OWNERS[0]);
        let ends = [OWNERS[0], OWNERS[0], OWNERS[1], HOMES[0], HOMES[1]]
            .map(|from| credit.on_answer(&mut cx, ID, from, &ShardSet::default(), 1000));
        assert_eq!(ends, [false, false, true, false, true]);
        assert!(!credit.is_numbering() && !credit.is_under_way() && credit.used() == 0);
    }

    #[test]
    fn a_holder_without_a_channel_is_not_waited_for_and_no_message_overtakes_what_it_holds() {
        let (mut cx, mut credit) = numbering();
        cx.linked.remove(HOMES[1]);
        OWNERS
            .into_iter()
            .for_each(|from| _ = credit.on_answer(&mut cx, ID, from, &ShardSet::from_iter([HOMES[1]]), 1000));
        assert!(!credit.is_numbering() && !credit.is_under_way());
        assert!(credit.next_sequence(OWNERS[1]).is_numbered());
    }
}
