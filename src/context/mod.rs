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
use crate::placement::{Placement, ShardId};
use crate::time::{Time, Timestamp};

pub struct Context {
    pub shard: ShardId,
    pub placement: Placement,
    pub limits: Limits,
    pub now: Time,
    /// What the system's clock showed as the turn began. Only streams go by it, since their readers do.
    pub wall: Timestamp,
    pub budget: Budget,
    pub counters: Counters,
    pub mesh: Mesh,
}

/// One part of a long list, and where the next part starts. Lists are read in parts so that no turn takes long.
pub struct Part<T, At = usize> {
    pub rows: Vec<T>,
    pub next: Option<At>,
}

/// How many items one [`Part`] looks at.
pub const PART: usize = 2048;

impl Context {
    pub fn new(shard: ShardId, placement: Placement, limits: Limits, now: Time) -> Self {
        let mesh = Mesh::new(shard, placement.shard_count());
        Self {
            shard,
            placement,
            limits,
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

    pub fn broadcast<P: Into<Post>>(&mut self, post: impl Fn() -> P) {
        self.placement.shards().for_each(|shard| self.send(shard, post()));
    }

    /// Sends a request to a named queue's owner.
    pub fn ask_queue(&mut self, requester: Option<Requester>, queue: Arc<Queue>, request: QueueRequest) {
        self.send(queue.resource.owner(&self.placement), ToPartition::Queue(requester, queue, request));
    }

    /// Whether this turn has done its share of work.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.budget.is_spent()
    }

    /// This shard's part of `limits.memory`.
    #[inline]
    pub fn memory_share(&self) -> usize {
        self.limits.memory / self.placement.shard_count()
    }
}
