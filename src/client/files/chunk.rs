//! The messages of `proto/corecast_file.proto`, which says what their fields mean.
#![allow(missing_docs)]

use bytes::Bytes;
use prost::Message;

use super::{MAX_CHUNK_SIZE, TransferId};

pub const VERSION: u32 = 1;
/// The most bytes that a chunk takes beside its pieces.
pub(super) const OVERHEAD: usize = 512;
/// The most bytes that a piece takes beside its content and its path.
pub(super) const PIECE_OVERHEAD: usize = 32;

#[derive(Clone, PartialEq, Message)]
pub struct Chunk {
    #[prost(message, optional, tag = "1")]
    pub header: Option<Header>,
    #[prost(bytes = "bytes", tag = "2")]
    pub transfer_id: Bytes,
    #[prost(uint64, tag = "3")]
    pub number: u64,
    #[prost(uint32, tag = "4")]
    pub length: u32,
    #[prost(bool, tag = "5")]
    pub end: bool,
    #[prost(message, repeated, tag = "6")]
    pub data: Vec<Piece>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Header {
    #[prost(uint32, tag = "1")]
    pub version: u32,
    #[prost(message, optional, tag = "2")]
    pub transfer: Option<Transfer>,
    #[prost(string, tag = "3")]
    pub cancelled: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Transfer {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint64, optional, tag = "2")]
    pub size: Option<u64>,
    #[prost(bytes = "vec", tag = "3")]
    pub sha256: Vec<u8>,
    #[prost(bool, tag = "4")]
    pub is_folder: bool,
    #[prost(uint32, tag = "5")]
    pub mode: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Piece {
    #[prost(message, optional, tag = "1")]
    pub entry: Option<Entry>,
    #[prost(bytes = "bytes", tag = "2")]
    pub content: Bytes,
}

#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    #[prost(string, tag = "1")]
    pub path: String,
    #[prost(bool, tag = "2")]
    pub is_folder: bool,
    #[prost(uint32, tag = "3")]
    pub mode: u32,
}

impl Chunk {
    /// Makes a chunk without data.
    pub(super) fn new(id: TransferId, number: u64) -> Self {
        let header = Some(Header { version: VERSION, ..Header::default() });
        Self { header, transfer_id: Bytes::copy_from_slice(&id.0), number, ..Self::default() }
    }

    pub(super) fn cancelling(id: TransferId, why: &str) -> Self {
        let header = Some(Header { version: VERSION, transfer: None, cancelled: why.into() });
        Self { header, end: true, ..Self::new(id, u64::MAX) }
    }

    /// Decodes a chunk, which shares the payload's memory. Returns `None` unless it is of this version and within the
    /// limits.
    pub fn parse(payload: Bytes) -> Option<(TransferId, Self)> {
        let chunk = Self::decode(Some(payload).filter(|it| it.len() <= MAX_CHUNK_SIZE + 8 * OVERHEAD)?).ok()?;
        let is_known = chunk.header.as_ref()?.version == VERSION && chunk.data.len() <= MAX_CHUNK_SIZE / PIECE_OVERHEAD;
        Some((TransferId(chunk.transfer_id[..].try_into().ok().filter(|_| is_known)?), chunk))
    }

    pub(super) fn transfer(&self) -> Option<&Transfer> {
        self.header.as_ref()?.transfer.as_ref()
    }

    pub(super) fn cancelled(&self) -> Option<&str> {
        Some(&*self.header.as_ref()?.cancelled).filter(|why| !why.is_empty())
    }
}
