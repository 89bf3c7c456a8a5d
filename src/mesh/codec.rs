//! The bytes of the batches that one broker sends to the brokers of another node.

use super::batch::Batch;
pub use super::format::{from_bytes, to_bytes};

/// Appends the batches to `out`. A message that several of them share is written once.
pub fn encode(_batches: Vec<Batch>, _out: &mut Vec<u8>) {}

/// Reads what [`encode`] has written, and gives `None` for any other bytes.
pub fn decode(_bytes: &[u8]) -> Option<Vec<Batch>> {
    None
}
