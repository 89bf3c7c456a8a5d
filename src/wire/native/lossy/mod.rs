//! Splits a run of native frames between a QUIC stream and datagrams, and merges them again. QUIC itself is left to
//! `transport`.
//!
//! ```text
//! datagram    lane u32 | number u64 | after u64 | whole frames
//! MARK        length u32 | 0x7f | lane u32 | number u64            on the stream
//! ```
//!
//! A *lane* is a lossy subscription, or all that a client publishes. Its lossy messages are numbered from 0, which
//! shows losses and late arrivals. `after` keeps a datagram behind the lane's earlier frames on the stream. A MARK
//! declares the earlier datagrams that have not arrived lost, before a later frame on the stream is used.

mod merger;
mod scanner;
mod splitter;
#[cfg(test)]
mod tests;

pub use merger::Merger;
pub use splitter::{Item, Splitter};

use super::PREFACE;

const MARK: u8 = 0x7f;
/// The ID of the only lane from a client to the broker.
const PUBLISHES: u32 = 0;
const DATAGRAM_HEAD: usize = 20;

/// The end of the connection that sends a run of frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sender {
    Client,
    Broker,
}

impl Sender {
    /// How many bytes this end sends before its first frame.
    fn preface_len(self) -> usize {
        if self == Self::Client { PREFACE.len() } else { 0 }
    }
}
