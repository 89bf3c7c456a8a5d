//! What the shards of one node send each other in a cluster, in the place of a single node's batches.

use super::parcel::Parcel;
use super::stop::Step;
use crate::catalog::NodeId;

pub enum Note {
    /// It is for one of the receiver's brokers.
    Parcel(Box<Parcel>),
    /// The sender's link to this node is lost. Channels of the receiver's brokers may have used it in one direction.
    Lost(NodeId),
    Stopping(Step),
}
