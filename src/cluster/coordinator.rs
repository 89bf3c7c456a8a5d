//! Decides on shard 0 when its node starts to serve.
//!
//! Each shard checks its lead after this node has been elected in group 0, and group 0's lead is checked after that. So
//! if an earlier tenure is still going on elsewhere, it can commit nothing more in any group.

use super::TICKS;
use super::leading;
use super::members::NodeId;
use super::replica::Replica;
use crate::log::{LeadCheck, Log};
use crate::placement::{ShardId, ShardSet};
use crate::time::Reading;

/// A node that has led group 0 for this many ticks, and still does not serve, lets another try.
const PATIENCE: u32 = 3 * TICKS;

#[derive(Default)]
pub struct Coordinator {
    /// Group 0's leader and term, as the shards have been told.
    told: (Option<NodeId>, u64),
    prepared: ShardSet,
    /// The latest reading of the clocks in the prepared shards' logs.
    reading: Reading,
    check: Option<LeadCheck>,
    has_begun: bool,
    ticks: u32,
}

impl Coordinator {
    /// Gives group 0's leader and term, if the shards have yet to be told of them.
    pub fn news(&mut self, replica: &Replica) -> Option<(Option<NodeId>, u64)> {
        let now = (replica.leader(), replica.term());
        (now != self.told).then(|| {
            *self = Self { told: now, ..Self::default() };
            now
        })
    }

    pub fn on_prepared(&mut self, shard: ShardId, term: u64, reading: Reading) {
        if term == self.told.1 {
            self.prepared.insert(shard);
            self.reading = if reading.time > self.reading.time { reading } else { self.reading };
        }
    }

    /// Says once that the tenure may begin, by giving the reading of the clocks that it goes on from.
    pub fn begin(&mut self, replica: &mut Replica, log: &mut Log, shards: usize) -> Option<Reading> {
        if self.has_begun || self.prepared.len() < shards || !replica.is_leader() {
            return None;
        }
        replica.raft.raft.abort_leader_transfer();
        let check = *self.check.get_or_insert_with(|| log.check_lead(0));
        self.has_begun = log.is_confirmed(check);
        self.has_begun.then_some(self.reading)
    }

    /// Hands group 0 to the next node in turn if this one cannot serve, as when one of its copies is being filled.
    pub fn tick(&mut self, replica: &mut Replica, log: &Log) {
        self.ticks += 1;
        if replica.is_leader() && !self.has_begun && self.ticks > PATIENCE && self.check.is_none() {
            let (seat, mut nodes) = (replica.seat, Vec::from_iter(replica.others()));
            let count = nodes.len();
            nodes.rotate_left(seat.node.index() % count);
            // If the first cannot take it, the next one is tried after a timeout.
            nodes.rotate_left(((self.ticks - PATIENCE) / TICKS) as usize % count);
            _ = nodes.into_iter().any(|node| leading::hand_over(replica, log, node));
        }
    }
}
