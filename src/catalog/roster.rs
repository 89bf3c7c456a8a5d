//! The nodes of a cluster, and which of them keep each partition. It is a setting, so it changes as the others do.

use serde::{Deserialize, Serialize};

use crate::placement::ShardId;

/// The most nodes in a cluster.
pub const MAX_NODES: usize = 64;

/// A node's number, which it keeps for as long as it is in the roster. A later node may get the number of a removed one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u8);

impl NodeId {
    /// Gives the node of a copy, which is the lowest byte of its ID.
    pub fn of(replica: u64) -> Self {
        Self(replica as u8)
    }

    pub fn index(self) -> usize {
        self.0.into()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    /// Each change raises it by one, so of two rosters the later one is known. The founding's is 0.
    pub version: u64,
    /// How many shards each node runs.
    pub shards: usize,
    /// They are in the order of their IDs.
    pub nodes: Vec<RosterNode>,
    /// The nodes that are to keep a copy of each partition. The first should lead it.
    pub copies: Vec<Vec<NodeId>>,
    /// The version that an operator has last balanced. A move that was due by then is made even if it loses transient state.
    pub balanced: u64,
    /// The version of the cluster's protocol that the nodes may use, which `corecast cluster upgrade` raises.
    pub protocol: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RosterNode {
    pub id: NodeId,
    /// Where the other nodes reach it, which is also its name.
    pub address: String,
    /// It is being removed, and stays only until its copies are elsewhere.
    pub is_leaving: bool,
}

impl Roster {
    pub fn node(&self, id: NodeId) -> Option<&RosterNode> {
        self.nodes.iter().find(|node| node.id == id)
    }

    pub fn find(&self, address: &str) -> Option<&RosterNode> {
        self.nodes.iter().find(|node| node.address == address)
    }

    /// Whether a node is in the roster. Its ID alone does not tell, since a later node may have been given that.
    pub fn has(&self, id: NodeId, address: &str) -> bool {
        self.node(id).is_some_and(|node| node.address == address)
    }

    /// Gives the ID of the home on one of a node's shards. The homes' IDs follow the partitions'.
    pub fn home(&self, node: NodeId, shard: ShardId) -> ShardId {
        ShardId((self.copies.len() + node.index() * self.shards + shard.index()) as u8)
    }

    pub fn homes(&self, node: NodeId) -> impl Iterator<Item = ShardId> {
        (0..self.shards).map(move |shard| self.home(node, ShardId(shard as u8)))
    }

    /// Gives the node of a home, and `None` for a partition.
    pub fn node_of_home(&self, home: ShardId) -> Option<NodeId> {
        Some(NodeId((home.index().checked_sub(self.copies.len())? / self.shards) as u8))
    }

    /// Gives the shard that runs a home, or a partition's copy, on whichever node has it.
    pub fn shard_of(&self, id: ShardId) -> ShardId {
        ShardId((id.index().checked_sub(self.copies.len()).unwrap_or(id.index()) % self.shards) as u8)
    }
}
