//! What the shards of one node send each other in a cluster, in the place of a single node's batches.

use super::parcel::Parcel;
use super::stop::Step;

pub enum Note {
    /// It is for one of the receiver's brokers.
    Parcel(Box<Parcel>),
    Stopping(Step),
}
