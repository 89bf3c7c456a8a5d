//! Credit and `flush`. Both ask the same thing: are this connection's messages in their outboxes, or stored, yet?
//!
//! ```text
//! publisher's shard ── Settle ──► each owner it used ── Probe ──► each shard that the owner sent to
//!                   ◄─ Settled ──                    ◄─ Placed ──
//! ```
//!
//! The question follows the messages down the same ordered channels, so its answer covers them. It is asked only
//! for a flush, or when a quarter of the credit is used: a slow feed wakes no shard for bookkeeping.

use std::collections::VecDeque;
use std::mem;

use super::connection::Slot;
use super::mesh::Control;
use super::placement::{ShardId, ShardSet};
use super::{Broker, Wait};
use crate::message::ConnectionId;
use crate::store::MessageId;

/// The bytes that one connection may have between shards. One message may overdraw it.
pub(super) const CREDIT: usize = 1024 * 1024;
/// What a message takes in a batch beside its bytes.
const POST_OVERHEAD: usize = 48;

/// What a connection has sent across the mesh, and does not know to be placed.
#[derive(Default)]
pub struct Credit {
    /// Bytes that have not been asked about, and the owners that they went through.
    unasked: usize,
    owners: ShardSet,
    /// Bytes that are being asked about, and how many owners are still to answer.
    asked: usize,
    answers_due: usize,
    /// Some of the bytes that have not been asked about are verdicts, which must be committed.
    has_verdicts: bool,
}

impl Credit {
    #[inline]
    pub fn is_used_up(&self) -> bool {
        self.unasked + self.asked >= CREDIT
    }
}

/// An owner's side: one round of probes a turn serves all the connections that asked in it.
#[derive(Default)]
pub struct Rounds {
    /// The shards that were sent messages since the last round.
    pub unprobed: ShardSet,
    asking: Vec<(ShardId, ConnectionId)>,
    open: VecDeque<Round>,
    /// The number of the oldest open round.
    first: u64,
}

struct Round {
    asking: Vec<(ShardId, ConnectionId)>,
    answers_due: usize,
    /// The feeds must have passed on the messages up to this one.
    newest: MessageId,
}

impl Broker {
    /// Succeeds once all that the connection has done so far has taken effect on every shard.
    pub fn flush(&mut self, slot: Slot) -> Result<(), Wait> {
        self.ask_owners(slot);
        let connection = &self.connections[slot];
        if connection.credit.answers_due > 0 || connection.starting + connection.stopping > 0 {
            return Err(self.wait(slot));
        }
        Ok(())
    }

    /// Counts a message that went to `owner`, or on from it, against its publisher's credit.
    #[inline(always)]
    pub(super) fn charge(&mut self, slot: Slot, owner: ShardId, bytes: usize) {
        let credit = &mut self.connections[slot].credit;
        credit.unasked += bytes + POST_OVERHEAD;
        credit.owners.insert(owner);
        if credit.unasked >= CREDIT / 4 && credit.answers_due == 0 {
            self.ask_owners(slot);
        }
    }

    pub(super) fn charge_for_verdicts(&mut self, slot: Slot, owner: ShardId, bytes: usize) {
        self.connections[slot].credit.has_verdicts = true;
        self.charge(slot, owner, bytes);
    }

    fn ask_owners(&mut self, slot: Slot) {
        let connection = &mut self.connections[slot];
        let (id, credit) = (connection.id, &mut connection.credit);
        if credit.answers_due == 0 {
            credit.asked = mem::take(&mut credit.unasked);
            credit.answers_due = credit.owners.len();
            let has_verdicts = mem::take(&mut credit.has_verdicts);
            for owner in mem::take(&mut credit.owners) {
                self.tell(owner, Control::Settle { id, has_verdicts });
            }
        }
    }

    pub(super) fn on_settled(&mut self, id: ConnectionId) {
        let Some(slot) = self.connections.find(id) else { return };
        let credit = &mut self.connections[slot].credit;
        credit.answers_due -= 1;
        if credit.answers_due == 0 {
            credit.asked = 0;
            if credit.unasked >= CREDIT / 4 {
                self.ask_owners(slot);
            }
            self.connections.wake(slot);
        }
    }

    pub(super) fn on_settle(&mut self, from: ShardId, id: ConnectionId) {
        self.rounds.asking.push((from, id));
    }

    /// Makes the open rounds' askers wait for the next too, because a message that they cover has moved on.
    pub(super) fn extend_rounds(&mut self) {
        let Rounds { asking, open, .. } = &mut self.rounds;
        open.iter_mut().for_each(|round| asking.append(&mut round.asking));
    }

    pub(super) fn start_rounds(&mut self) {
        self.finish_rounds();
        // Answering a connection of this shard may make it ask again at once.
        while !self.rounds.asking.is_empty() {
            let Rounds { unprobed, asking, open, first } = &mut self.rounds;
            let number = *first + open.len() as u64;
            open.push_back(Round {
                asking: mem::take(asking),
                answers_due: unprobed.len(),
                newest: self.store.newest_id(),
            });
            for shard in mem::take(unprobed) {
                self.outgoing.control(shard, Control::Probe(number));
            }
            self.finish_rounds();
        }
    }

    pub(super) fn on_placed(&mut self, number: u64) {
        self.rounds.open[(number - self.rounds.first) as usize].answers_due -= 1;
        self.finish_rounds();
    }

    /// A round ends only after the ones before it, whose probes cover earlier messages.
    fn finish_rounds(&mut self) {
        while let Some(&Round { answers_due: 0, newest, .. }) = self.rounds.open.front()
            && (self.amqp.feeding.is_empty() || self.has_fed(newest))
        {
            self.rounds.first += 1;
            for (home, id) in self.rounds.open.pop_front().into_iter().flat_map(|round| round.asking) {
                self.tell(home, Control::Settled(id));
            }
        }
    }
}
