//! What a node says of a group, for operators. Nodes send it to each other as JSON.

use serde::{Deserialize, Serialize};

use crate::catalog::NodeId;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupReport {
    /// The ID of this node's copy.
    pub id: u64,
    /// Whether this node has any of the group's log. If not, it knows nothing of the group's term and leader.
    pub has_copy: bool,
    pub term: u64,
    pub has_leader: bool,
    /// Whether this node's owner of the group serves.
    pub is_serving: bool,
    /// The size of the log's files, and whether the disk has refused it more.
    pub disk_bytes: u64,
    pub is_disk_full: bool,
    /// Only the leader has these, one for each node that is wanted or has a member, in the order of their IDs.
    pub copies: Vec<CopyReport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyReport {
    pub node: NodeId,
    /// It is 0 on a node that has no member yet.
    pub id: u64,
    /// Whether the leader's roster wants a copy there.
    pub is_wanted: bool,
    pub state: CopyState,
    /// How much of what is committed it is not known to have synced.
    pub lag_bytes: u64,
}

/// How a copy of a log is doing, as its leader sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum CopyState {
    /// It votes, and has all that was committed a timeout ago.
    InStep,
    /// It votes, and is catching up.
    Behind,
    /// It is new, and has no vote until it has been filled.
    Filling,
    /// It cannot catch up, since its disk is full.
    Full,
    /// Nothing has been heard from it for a timeout.
    Silent,
}
