//! Keeps each partition's log on several nodes, and joins the brokers of all nodes into one. It does no I/O and reads no clock.
//!
//! The copies of one partition's log are a Raft *group*, and the node that leads it runs the partition's *owner*. Every
//! shard of every node has a *home* for its connections. Any two of those brokers have a *channel*.
//!
//! | part | owns |
//! | --- | --- |
//! | `replica` | one copy's Raft, over its log |
//! | `history` | where each entry is in the log, which is all that Raft is told of it |
//! | `contact`, `inbox` and `peers` | the frames from and for the other copies |
//! | `lead`, `leading` and `members` | what a leader makes of the other copies: who votes, who is in step, and how much room there is |
//! | `frame` | the bytes between two copies |
//! | `standby` | applying committed entries to a copy that does not lead |
//! | `files`, `fetch` and `sweep` | the copies of streams' files, which are outside the log |
//! | `parcel` and `router` | what brokers send each other, and its way to their shards and nodes |
//! | `channels` | one broker's channels: opening them, ending them, and what waits for the next |
//! | `lease` | for how long a shard may serve without word from partition 0 |
//! | `home` and `owner` | the two kinds of brokers with their channels, and an owner's handover |
//! | `group` | a copy's changes between following and serving |
//! | `member` and `stop` | all of that for one shard, and its clean stop |

mod channels;
mod contact;
mod fetch;
mod files;
pub mod frame;
mod group;
mod history;
mod home;
mod inbox;
mod lead;
mod leading;
mod lease;
mod member;
mod members;
mod note;
mod owner;
pub mod parcel;
mod peers;
mod replica;
mod report;
mod router;
mod standby;
mod stop;
mod sweep;
#[cfg(test)]
mod tests;
mod turn;

use std::time::Duration;

#[cfg(test)]
pub use group::Group;
pub use history::History;
pub use member::{Member, ShardStart, Start};
pub use members::{NodeId, founding_base, new_replica_id};
pub use note::Note;
pub use peers::{LinkQueues, Links};
pub use report::{CopyReport, CopyState, GroupReport};
pub use turn::{ClusterIo, turn};

use crate::placement::{Placement, ShardId};

/// How many ticks make one timeout. A leader sends a heartbeat at each tick.
const TICKS: u32 = 10;

/// What the nodes of a cluster have in common since its founding, and this process's secret.
#[derive(Clone)]
pub struct Founding {
    /// Clients take it for the data directory's.
    pub id: u64,
    /// An owner counts as the start with this number plus its term, which keeps the IDs of messages unique.
    pub boot: u32,
    pub placement: Placement,
    pub secret: [u8; 16],
}

/// One copy's place in the cluster.
#[derive(Clone, Copy, Debug)]
pub struct Seat {
    pub node: NodeId,
    pub group: ShardId,
    /// A follower stands for election after one to two of these without word from its leader.
    pub timeout: Duration,
}
