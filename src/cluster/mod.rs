//! Keeps each shard's log on several nodes, and has one node serve. It does no I/O and reads no clock.
//!
//! The copies of one shard's log are a Raft *group*. The node that leads group 0 gathers the lead of all the others, and
//! then serves for as long as it keeps them all, which is one *tenure*. The other nodes are *standbys*.
//!
//! | part | owns |
//! | --- | --- |
//! | `replica` | one copy's Raft, over the shard's log |
//! | `history` | where each entry is in the log, which is all that Raft is told of it |
//! | `contact`, `inbox` and `peers` | the frames from and for the other copies |
//! | `lead`, `leading` and `members` | what a leader makes of the other copies: who votes, who is in step, and how much room there is |
//! | `frame` | the bytes between two nodes |
//! | `standby` | applying committed entries on a node that does not serve |
//! | `files`, `fetch` and `sweep` | the copies of streams' files, which are outside the log |
//! | `failover` | a shard's changes between standing by and serving |
//! | `coordinator` | on shard 0, the start of a tenure |

mod contact;
mod coordinator;
mod failover;
mod fetch;
mod files;
pub mod frame;
mod history;
mod inbox;
mod lead;
mod leading;
mod members;
mod note;
mod peers;
mod replica;
mod report;
mod standby;
mod sweep;
#[cfg(test)]
mod tests;
mod turn;

use std::time::Duration;

pub use failover::{Failover, Founding};
pub use history::History;
pub use members::{NodeId, founding_base, new_replica_id};
pub use note::Note;
pub use peers::{LinkQueues, Links};
pub use report::{CopyReport, CopyState, GroupReport};
pub use turn::{ClusterIo, turn};

use crate::placement::ShardId;

/// How many ticks make one timeout. A leader sends a heartbeat at each tick.
const TICKS: u32 = 10;
/// A node serves for at most this many timeouts after it last made sure that it leads group 0.
pub const LEASE: u32 = 3;

/// One copy's place in the cluster.
#[derive(Clone, Copy, Debug)]
pub struct Seat {
    pub node: NodeId,
    pub group: ShardId,
    /// A follower stands for election after one to two of these without word from its leader.
    pub timeout: Duration,
}
