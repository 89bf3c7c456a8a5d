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

use super::handover::Carried;
use super::outgoing::Mesh;
use super::post::{ToPublishers, ToShard};
use crate::message::ConnectionId;
use crate::message::stored::MessageId;
use crate::placement::{ShardId, ShardSet};

#[derive(Default)]
pub struct Probes {
    /// The shards that were sent messages since the last round.
    unprobed: ShardSet,
    /// The shards that were sent each publisher's numbered messages since that publisher's last round, by its home too.
    holders: HashMap<(ShardId, ConnectionId), ShardSet>,
    /// The entry that was changed last, which saves a lookup for nearly every message.
    last_noted: Option<(ConnectionId, ShardSet)>,
    asking: Vec<Flush>,
    open: VecDeque<Round>,
    /// The number of the oldest open round.
    first: u64,
    /// A round may have got its last answer by a loss, which no turn follows by itself.
    may_finish: bool,
}

struct Flush {
    home: ShardId,
    id: ConnectionId,
    holders: ShardSet,
}

struct Round {
    flushes: Vec<Flush>,
    /// The shards that have not answered yet.
    awaited: ShardSet,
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
    pub fn note_holders(&mut self, home: ShardId, publisher: ConnectionId, shards: &ShardSet) {
        if !self.last_noted.as_ref().is_some_and(|(id, noted)| *id == publisher && noted == shards) {
            self.holders.entry((home, publisher)).or_default().insert_all(shards);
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
        !self.asking.is_empty() || self.may_finish
    }

    pub fn start_round(&mut self, mesh: &mut Mesh, newest: MessageId) {
        if !self.asking.is_empty() {
            self.open_round(mesh, newest);
        }
    }

    /// Says whether all that has been sent has arrived. It probes the shards that have not been asked about that.
    pub fn has_all_arrived(&mut self, mesh: &mut Mesh, newest: MessageId) -> bool {
        if !self.unprobed.is_empty() {
            self.open_round(mesh, newest);
        }
        self.open.iter().all(|round| round.awaited.is_empty())
    }

    /// Takes the flushes that have no answer yet, each with its home.
    ///
    /// The holders are left behind, since a home releases everywhere after a move.
    pub fn carry(&mut self) -> impl Iterator<Item = (ShardId, Carried)> + use<> {
        let Self { asking, open, .. } = mem::take(self);
        open.into_iter().flat_map(|round| round.flushes).chain(asking).map(|it| (it.home, Carried::Flush(it.id)))
    }

    fn open_round(&mut self, mesh: &mut Mesh, newest: MessageId) {
        let (number, mut flushes) = (self.first + self.open.len() as u64, mem::take(&mut self.asking));
        self.last_noted = None;
        for flush in &mut flushes {
            self.holders.remove(&(flush.home, flush.id)).iter().for_each(|shards| flush.holders.insert_all(shards));
        }
        self.open.push_back(Round { flushes, awaited: self.unprobed.clone(), newest });
        mem::take(&mut self.unprobed).for_each(|shard| mesh.send(shard, ToShard::Probe(number).into()));
    }

    pub fn on_probed(&mut self, from: ShardId, number: u64) {
        if let Some(round) = number.checked_sub(self.first).and_then(|place| self.open.get_mut(place as usize)) {
            round.awaited.remove(from);
        }
    }

    /// Waits no longer for a home that is lost, and drops its flushes.
    ///
    /// It stays among the holders of other homes' messages, since those may still reach it with their releases.
    pub fn forget(&mut self, home: ShardId) {
        self.unprobed.remove(home);
        self.holders.retain(|(its, _), _| *its != home);
        self.last_noted = None;
        self.asking.retain(|flush| flush.home != home);
        for round in &mut self.open {
            round.awaited.remove(home);
            round.flushes.retain(|flush| flush.home != home);
        }
        self.may_finish = true;
    }

    /// A round ends only after the ones before it, whose probes cover earlier messages.
    pub fn finish_rounds(&mut self, mesh: &mut Mesh, mut has_shoveled: impl FnMut(MessageId) -> bool) {
        self.may_finish = false;
        while self.open.front().is_some_and(|round| round.awaited.is_empty() && has_shoveled(round.newest)) {
            self.first += 1;
            for Flush { home, id, holders } in self.open.pop_front().into_iter().flat_map(|round| round.flushes) {
                mesh.send(home, ToPublishers::Flushed(id, holders).into());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_home_is_not_waited_for_and_its_own_flush_is_never_answered() {
        let (mut probes, mut mesh) = (Probes::default(), Mesh::new(ShardId(0), 3));
        let (lost, other) = (ShardId(1), ShardId(2));
        probes.note_sent(lost);
        probes.ask(lost, ConnectionId(1));
        probes.ask(other, ConnectionId(2));
        probes.start_round(&mut mesh, MessageId(0));
        mesh.take_for(lost);

        probes.forget(lost);
        probes.finish_rounds(&mut mesh, |_| true);

        assert!(mesh.take_for(lost).is_none() && mesh.take_for(other).is_some());
    }
}
