//! What the shards of one node say to each other about the cluster. Notes travel in order with the shards' batches.

use super::members::NodeId;
use crate::broker::CopyHealth;
use crate::catalog::Catalog;
use crate::time::{Clock, Reading};

/// A tenure is known by the term of group 0, which has at most one.
#[derive(Clone)]
pub enum Note {
    /// Shard 0 says which node leads group 0, and in which term. The other groups are to be led there too.
    Leader(Option<NodeId>, u64),
    /// A shard leads its group, and has applied all of its log. It gives its last reading of the clocks.
    Prepared(u64, Reading),
    Begin(Box<Tenure>),
    /// The sender's batches from here on belong to this tenure.
    Began(u64),
    /// A shard can serve no longer, and so none may.
    Ended(u64),
    /// How the copies of the sender's log are doing, by node.
    Copies(Vec<CopyHealth>),
}

/// What all the shards start to serve from.
#[derive(Clone)]
pub struct Tenure {
    pub term: u64,
    pub catalog: Catalog,
    pub clock: Clock,
}
