//! An owner's part in a flush, which asks whether a connection's messages have reached their subscribers' shards.
//!
//! ```text
//! publisher's shard ── Flush ───► each owner that it used ── Probe ───► each shard that the owner sent to
//!                   ◄─ Flushed ──                         ◄─ Probed ──
//! ```
//!
//! The question follows the messages down the same ordered channels, so its answer covers them. One round of probes
//! in a turn serves all the connections that asked in it.

use std::collections::VecDeque;
use std::mem;

use foldhash::HashMap;

use super::outgoing::Mesh;
use super::post::{ToPublishers, ToShard};
use crate::message::ConnectionId;
use crate::message::stored::MessageId;
use crate::placement::{ShardId, ShardSet};

#[derive(Default)]
pub struct Probes {
    /// The shards that were sent messages since the last round.
    unprobed: ShardSet,
    /// The shards that were sent each publisher's numbered messages since that publisher's last round.
    holders: HashMap<ConnectionId, ShardSet>,
    /// The entry that was changed last, which saves a lookup for nearly every message.
    last_noted: Option<(ConnectionId, ShardSet)>,
    asking: Vec<Flush>,
    open: VecDeque<Round>,
    /// The number of the oldest open round.
    first: u64,
}

struct Flush {
    home: ShardId,
    id: ConnectionId,
    holders: ShardSet,
}

struct Round {
    flushes: Vec<Flush>,
    answers_due: usize,
    /// The shovels must have passed on the messages up to this one.
    newest: MessageId,
}

impl Probes {
    #[inline(always)]
    pub fn note_sent(&mut self, to: ShardId) {
        self.unprobed.insert(to);
    }

    /// Notes shards that hold a publisher's message until its home releases it.
    #[inline]
    pub fn note_holders(&mut self, publisher: ConnectionId, shards: &ShardSet) {
        if !self.last_noted.as_ref().is_some_and(|(id, noted)| *id == publisher && noted == shards) {
            self.holders.entry(publisher).or_default().insert_all(shards);
            self.last_noted = Some((publisher, shards.clone()));
        }
    }

    pub fn ask(&mut self, home: ShardId, id: ConnectionId) {
        self.asking.push(Flush { home, id, holders: ShardSet::default() });
    }

    /// Makes the open rounds' flushes wait for the next round too, because a message that they cover has moved on.
    pub fn extend_rounds(&mut self) {
        self.open.iter_mut().for_each(|round| self.asking.append(&mut round.flushes));
    }

    pub fn has_work(&self) -> bool {
        !self.asking.is_empty()
    }

    pub fn start_round(&mut self, mesh: &mut Mesh, newest: MessageId) {
        if self.asking.is_empty() {
            return;
        }
        let (number, mut flushes) = (self.first + self.open.len() as u64, mem::take(&mut self.asking));
        self.last_noted = None;
        for flush in &mut flushes {
            self.holders.remove(&flush.id).iter().for_each(|shards| flush.holders.insert_all(shards));
        }
        self.open.push_back(Round { flushes, answers_due: self.unprobed.len(), newest });
        mem::take(&mut self.unprobed).for_each(|shard| mesh.send(shard, ToShard::Probe(number).into()));
    }

    pub fn on_probed(&mut self, number: u64) {
        self.open[(number - self.first) as usize].answers_due -= 1;
    }

    /// A round ends only after the ones before it, whose probes cover earlier messages.
    pub fn finish_rounds(&mut self, mesh: &mut Mesh, mut has_shoveled: impl FnMut(MessageId) -> bool) {
        while self.open.front().is_some_and(|round| round.answers_due == 0 && has_shoveled(round.newest)) {
            self.first += 1;
            for Flush { home, id, holders } in self.open.pop_front().into_iter().flat_map(|round| round.flushes) {
                mesh.send(home, ToPublishers::Flushed(id, holders).into());
            }
        }
    }
}
