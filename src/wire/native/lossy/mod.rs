//! Lossy messages: how a run of native frames is split between a QUIC stream and datagrams, and merged again.
//!
//! ```text
//! datagram    lane u32 | number u64 | after u64 | whole frames
//! MARK        length u32 | 0x7f | lane u32 | number u64            on the stream
//! ```
//!
//! A *lane* is a lossy subscription, or all that a client publishes. Its lossy messages are numbered from 0, which
//! shows losses and late arrivals. `after` keeps a datagram behind the lane's earlier frames on the stream, and a
//! MARK writes off the earlier datagrams before a later frame on the stream is used.

mod cutter;
mod merger;
mod splitter;
#[cfg(test)]
mod tests;

pub use merger::Merger;
pub use splitter::{Item, Splitter};

use super::PREFACE;

const MARK: u8 = 0x7f;
/// The one lane from a client to the broker.
const PUBLISHES: u32 = 0;
const DATAGRAM_HEAD: usize = 20;

/// Who sends a run of frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    Client,
    Broker,
}

impl Sender {
    /// The bytes before its first frame.
    fn preface_len(self) -> usize {
        if self == Self::Client { PREFACE.len() } else { 0 }
    }
}
