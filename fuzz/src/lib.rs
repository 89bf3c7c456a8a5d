//! What the fuzz targets share.

#[path = "../../tests/in_memory/cluster.rs"]
pub mod cluster;
#[path = "../../src/simulator/disk.rs"]
pub mod disk;
#[path = "../../tests/in_memory/peer.rs"]
pub mod peer;
#[path = "../../tests/in_memory/script.rs"]
pub mod script;
pub mod session;

use corecast::log;

/// Reads an input as steps, each a byte that says what to do, a length byte, and that many bytes.
pub fn steps(mut input: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let (&[what, len], rest) = input.split_first_chunk()?;
        let bytes;
        (bytes, input) = rest.split_at(rest.len().min(len.into()));
        Some((what, bytes))
    })
}

/// A native frame from its type and body.
pub fn native_frame(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_le_bytes(), bytes].concat()
}
