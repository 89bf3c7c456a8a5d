//! What the manifest says of a log that is one copy of several. It is in the manifest, so that the copy's identity and
//! its vote are lost together with its log.

use serde::{Deserialize, Serialize};

/// The most copies that a cluster keeps of one log, and so of one partition.
pub const MAX_COPIES: usize = 5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaState {
    /// The copy's ID in Raft, which is below 2^63 and is never used again.
    pub id: u64,
    pub term: u64,
    /// The copy that it has voted for in that term, or 0.
    pub vote: u64,
    /// While groups are being erased, the position at which the log ends in spite of them.
    pub cut: Option<u64>,
    pub base: Base,
}

/// The entry just before the log's start. Its index is 0 in a copy that has not been told where the log starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Base {
    pub index: u64,
    pub term: u64,
    pub members: Members,
}

/// The IDs of a log's copies. A 0 in a list is an empty place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Members {
    pub voters: [u64; MAX_COPIES],
    /// While the voters are being changed, these are the former ones, and a majority of each list must agree.
    pub outgoing: [u64; MAX_COPIES],
    /// These copies are being filled, and have no vote yet.
    pub learners: [u64; MAX_COPIES],
}
