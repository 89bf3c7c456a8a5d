//! What one broker sends to another over their channel, and the frames that carry it between nodes.
//!
//! ```text
//! frame:  length u32 | length of the heads u32 | heads | batches
//! ```
//!
//! A frame with no more than its length only shows that its sender is there.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::frame::BadFrame;
use crate::broker::CopyHealth;
use crate::catalog::NodeId;
use crate::mesh::{Batch, codec};
use crate::message::Reader;
use crate::placement::ShardId;
use crate::time::Time;

/// A frame takes no parcel that would bring it beyond this size, unless that is its first.
const FRAME_BYTES: usize = 16 * 1024 * 1024;

/// Names one end of a channel. That end takes a new name whenever it has ended the channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    /// An owner's term, by which a successor is told from a leader that has been deposed. A home has 0.
    pub term: u64,
    /// The term of the owner before it. The leaders of the terms between have only passed the lead on.
    pub predecessor: u64,
    pub nonce: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub from: ShardId,
    pub to: ShardId,
    pub sender: End,
    /// The receiver's end, as far as the sender knows it.
    pub receiver: End,
    /// The parcel waits until its receiver's catalog has this version.
    pub catalog: u64,
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// Asks for a channel. It is open for an end once that has had a hello which names it.
    Hello,
    /// The sender is gone.
    Bye,
    /// These posts bring a new owner the sender's subscriptions. They are `inherited` if its predecessor has made them.
    Front {
        inherited: bool,
    },
    /// The sender's front is complete.
    Ready,
    Posts,
    /// An owner is about to move, and asks its peer to keep further posts for the successor.
    Hold(u32),
    /// Answers the attempt with that number.
    Held(u32),
    /// The owner does not move yet, since another goes first.
    GoOn,
    /// The receiver is to keep these posts as its front for the successor.
    ForSuccessor,
    /// The owner has finished all that it was sent, and is gone.
    Moved,
    /// A home asks partition 0 for a lease, and gets it with the cluster's time.
    Renew(u64),
    Renewed(u64, Time),
    /// How the copies of the sender's partition are doing.
    Copies(Vec<(NodeId, CopyHealth)>),
}

pub struct Parcel {
    /// It is the receiver's node until the parcel has been sent, and the sender's from then on.
    pub node: NodeId,
    pub head: Head,
    pub batch: Batch,
}

/// Appends one frame with the first of the parcels, of which there may be none.
pub fn encode(parcels: &mut VecDeque<Parcel>, out: &mut Vec<u8>) {
    let (start, mut heads, mut batches, mut size) = (out.len(), Vec::new(), Vec::new(), 0);
    while let Some(next) = parcels.front().map(|it| size_of::<Head>() + it.batch.size())
        && (heads.is_empty() || size + next <= FRAME_BYTES)
        && let Some(Parcel { head, batch, .. }) = parcels.pop_front()
    {
        heads.push(head);
        batches.push(batch);
        size += next;
    }
    let set_length = |out: &mut Vec<u8>, at: usize| {
        let len = (out.len() - at - 4) as u32;
        out[at..][..4].copy_from_slice(&len.to_le_bytes());
    };
    out.extend([0; 4]);
    if !heads.is_empty() {
        out.extend([0; 4]);
        codec::to_bytes(&heads, out);
        set_length(out, start + 4);
        codec::encode(batches, out);
    }
    set_length(out, start);
}

/// Reads a frame from `node`, without its length.
pub fn decode(node: NodeId, frame: &[u8]) -> Result<Vec<Parcel>, BadFrame> {
    let read = || {
        let mut reader = Reader::new(frame);
        let len = reader.u32()? as usize;
        let heads: Vec<Head> = codec::from_bytes(reader.take(len)?)?;
        let batches = codec::decode(reader.rest()).filter(|batches| batches.len() == heads.len())?;
        Some(heads.into_iter().zip(batches).map(|(head, batch)| Parcel { node, head, batch }).collect())
    };
    if frame.is_empty() { Ok(Vec::new()) } else { read().ok_or(BadFrame) }
}
