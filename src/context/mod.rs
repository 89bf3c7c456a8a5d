//! What a shard lends to each of its components: the time, the turn's budget, the limits, the counters and the mesh.
//!
//! It holds no component's state, so nothing here lets one component reach into another.

pub mod budget;
mod counters;
mod deadlines;
mod keyed;
mod rate;

use std::sync::Arc;

use budget::Budget;
pub use counters::{Counter, Counters, Counts};
pub use deadlines::Deadlines;
pub(crate) use keyed::index_by;
pub use rate::Rate;

use crate::catalog::{Queue, Requester};
use crate::config::Limits;
use crate::mesh::{Mesh, Post, QueueRequest, ToPartition};
use crate::placement::{MAX_SHARDS, Placement, ShardId, ShardSet};
use crate::time::{Reading, Time, Timestamp};

/// What a broker does. A cluster has separate brokers for the two jobs, since a partition moves and a connection cannot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// It is a single node's, and has both connections and a partition.
    #[default]
    Whole,
    /// It has the connections of one of its node's `shards`.
    Home { shards: usize },
    /// It has one partition, for as long as its node leads that.
    Owner,
}

pub struct Context {
    pub shard: ShardId,
    pub role: Role,
    /// The brokers that posts reach now, this one included. On a single node those are all, for good.
    pub linked: ShardSet,
    /// Its shards are the partitions. A cluster's homes have the IDs beyond those.
    pub placement: Placement,
    pub limits: Limits,
    pub started_at: Time,
    pub now: Time,
    /// What the system's clock showed as the turn began. Only streams, and messages for a set time, go by it.
    pub wall: Timestamp,
    pub budget: Budget,
    pub counters: Counters,
    pub mesh: Mesh,
    has_peers: bool,
}

/// One part of a long list, and where the next part starts. Lists are read in parts so that no turn takes long.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct Part<T, At = usize> {
    pub rows: Vec<T>,
    pub next: Option<At>,
}

/// How many items one [`Part`] looks at.
pub const PART: usize = 2048;

impl Context {
    pub fn new(shard: ShardId, role: Role, placement: Placement, limits: Limits, now: Time) -> Self {
        let (mesh, linked) = match role {
            Role::Whole => (Mesh::new(shard, placement.shard_count()), placement.shards()),
            Role::Home { .. } | Role::Owner => (Mesh::new(shard, MAX_SHARDS), ShardSet::from_iter([shard])),
        };
        Self {
            shard,
            role,
            linked,
            has_peers: role != Role::Whole || placement.shard_count() > 1,
            placement,
            limits,
            started_at: now,
            now,
            wall: Timestamp::default(),
            budget: Budget::default(),
            counters: Counters::default(),
            mesh,
        }
    }

    /// Queues a post for a component on any shard, this one included.
    #[inline]
    pub fn send(&mut self, to: ShardId, post: impl Into<Post>) {
        self.mesh.send(to, post.into());
    }

    /// Whether a broker has connections.
    pub fn is_home(&self, shard: ShardId) -> bool {
        self.role == Role::Whole || shard.index() >= self.placement.shard_count()
    }

    /// Whether there are other brokers than this one.
    #[inline(always)]
    pub fn has_peers(&self) -> bool {
        self.has_peers
    }

    /// Sends a post to every home that can be reached.
    pub fn broadcast<P: Into<Post>>(&mut self, post: impl Fn() -> P) {
        for shard in self.linked.clone() {
            if self.is_home(shard) {
                self.send(shard, post());
            }
        }
    }

    /// Sends a request to a named queue's owner.
    pub fn ask_queue(&mut self, requester: Option<Requester>, queue: Arc<Queue>, request: QueueRequest) {
        self.send(queue.resource.owner(&self.placement), ToPartition::Queue(requester, queue, request));
    }

    #[inline]
    pub fn clocks(&self) -> Reading {
        Reading { time: self.now, wall: Time(self.wall.millis()) }
    }

    /// Whether this turn has done its share of work.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.budget.is_spent()
    }

    /// This shard's part of `limits.memory`.
    #[inline]
    pub fn memory_share(&self) -> usize {
        match self.role {
            // The other half is left to the owners. A node that leads more than half of the partitions goes beyond it.
            Role::Home { shards } => self.limits.memory / (2 * shards),
            Role::Whole | Role::Owner => self.limits.memory / self.placement.shard_count(),
        }
    }
}
