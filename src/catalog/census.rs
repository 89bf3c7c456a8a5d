//! Adds up the partitions' counts of some durables' messages. No other request waits for that.

use std::sync::Arc;

use super::durable::DurableId;
use super::request::{Requester, Tallies, Tally};
use crate::placement::{ShardId, ShardSet};

/// A partition that stays away is lost again and again, and by then the requester's home gives the request up too.
const MAX_LOSSES: usize = 3;

pub struct Census {
    pub requester: Option<Requester>,
    pub tallies: Tallies,
    /// The partitions that have yet to answer.
    pub due: ShardSet,
    losses: Vec<ShardId>,
}

impl Census {
    pub fn new(requester: Option<Requester>, tallies: Tallies, partitions: ShardSet) -> Self {
        Self { requester, tallies, due: partitions, losses: Vec::new() }
    }

    pub fn ids(&self) -> Arc<[DurableId]> {
        self.tallies.iter().map(|(durable, _)| durable.id).collect()
    }

    /// Takes a partition's counts, unless it has given them already.
    pub fn add(&mut self, partition: ShardId, tallies: Vec<Tally>) {
        if self.due.contains(partition) {
            self.due.remove(partition);
            self.tallies.iter_mut().zip(tallies).for_each(|((_, sum), tally)| *sum = sum.plus(tally));
        }
    }

    /// Notes that a partition's answer is lost, and says whether it is to be asked again.
    pub fn survives_loss(&mut self, partition: ShardId) -> bool {
        self.losses.push(partition);
        self.losses.iter().filter(|&&lost| lost == partition).count() < MAX_LOSSES
    }
}
