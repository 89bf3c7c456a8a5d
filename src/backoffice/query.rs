//! Says what a query is and whom it is for. Finding the broker, and running the query there, are left to `shards`.

use std::fmt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Office;
use crate::catalog::NodeId;
use crate::placement::ShardId;
use crate::shard::Stopped;

/// A question or an order for a broker, which may be on another node. Each kind is listed in `calls`.
pub trait Query: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {
    type Answer: Serialize + DeserializeOwned + Send + 'static;
    /// Whether it may be sent again when nobody knows if it has run.
    const IS_REPEATABLE: bool = true;

    /// Runs on the control thread of the node that should have the target.
    fn answer(self, office: &Office, at: Target) -> impl Future<Output = Result<Self::Answer, Miss>> + Send;
}

/// The broker that a query is for. On a single node, a shard's home and its partition's owner are the same.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Target {
    /// A home's shard on its node, or an owner's partition.
    pub shard: ShardId,
    pub seat: Seat,
    /// Whether the asker would rather do without the answer than wait for it.
    pub is_optional: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Seat {
    Home(NodeId),
    /// Whichever broker owns the partition.
    Owner,
    /// Only the owner with this boot number. Its successor may lack what it has not committed.
    SameOwner(u32),
}

/// Why a query has not run.
#[derive(Debug, Serialize, Deserialize)]
pub enum Miss {
    NotHere,
    Replaced,
}

impl Target {
    pub fn home(node: NodeId, shard: ShardId) -> Self {
        Self { shard, seat: Seat::Home(node), is_optional: false }
    }

    pub fn owner(partition: ShardId) -> Self {
        Self { shard: partition, seat: Seat::Owner, is_optional: false }
    }

    pub fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    pub fn home_node(self) -> Option<NodeId> {
        if let Seat::Home(node) = self.seat { Some(node) } else { None }
    }
}

impl From<Stopped> for Miss {
    fn from(_: Stopped) -> Self {
        Self::NotHere
    }
}

impl fmt::Display for Miss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotHere => "is not being served",
            Self::Replaced => "has changed its leader meanwhile",
        })
    }
}
