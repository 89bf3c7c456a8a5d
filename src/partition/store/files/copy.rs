//! The blocking work that copies streams' files between the nodes of a cluster. Which files to copy is left to `cluster`.

use bytes::Bytes;
use roaring::RoaringBitmap;
use tracing::warn;

use super::format::{Contents, DIR, path_of};
use super::reader::FileReader;
use super::{job, recover};
use crate::log::{Blocks, Disk, DiskError};
use crate::partition::store::streams::{FileId, StoredStreams};

pub enum CopyJob {
    /// Lists the files of all the shards.
    List,
    Inspect(Vec<FileId>),
    Delete(Vec<FileId>),
    /// Reads up to `len` bytes for another node.
    Read {
        id: FileId,
        offset: u64,
        len: u64,
    },
    /// Adds a chunk to the shard's draft. After the last chunk, the draft gets the file's name if it has the `needed`
    /// messages undamaged, or with `None` all its own.
    Write {
        shard: usize,
        chunk: Chunk,
        needed: Option<RoaringBitmap>,
    },
    /// Reads the summaries of the streams' files, as a start does.
    Open(Box<StoredStreams>),
}

pub enum CopyDone {
    Listed(Vec<FileId>),
    Inspected(Vec<(FileId, Option<Inventory>)>),
    Deleted,
    Read(Chunk),
    /// The draft has the chunk, and needs more.
    Written,
    Installed(Inventory),
    /// The file that was sent is damaged, or lacks messages.
    Unusable,
    /// This node's disk has refused it.
    Refused,
    Opened(Box<StoredStreams>),
}

/// What a file on the disk has, according to its summary.
pub struct Inventory {
    pub stamp: u32,
    pub offsets: RoaringBitmap,
}

/// Whole blocks of a file. A node that cannot read the file gives it the length 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk {
    pub id: FileId,
    pub file_len: u64,
    pub offset: u64,
    pub bytes: Bytes,
}

impl Chunk {
    pub fn end(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }
}

impl CopyJob {
    pub fn run(self, disk: &dyn Disk) -> Result<CopyDone, DiskError> {
        Ok(match self {
            Self::List => CopyDone::Listed(recover::list(disk)?),
            Self::Inspect(ids) => {
                let mut reader = FileReader::new(disk);
                CopyDone::Inspected(ids.into_iter().map(|id| (id, inspect(&mut reader, id))).collect())
            }
            Self::Delete(ids) => {
                job::delete(disk, ids);
                CopyDone::Deleted
            }
            Self::Read { id, offset, len } => {
                let absent = Chunk { id, file_len: 0, offset, bytes: Bytes::new() };
                CopyDone::Read(read(disk, id, offset, len).unwrap_or(absent))
            }
            Self::Write { shard, chunk, needed } => {
                let draft = format!("{DIR}/{shard:03}.draft");
                let done = write(disk, &draft, &chunk, needed).unwrap_or_else(|error| {
                    warn!("a stream's file could not be copied to this node: {error}");
                    CopyDone::Refused
                });
                if let CopyDone::Unusable | CopyDone::Refused = done {
                    _ = disk.remove(&draft);
                }
                done
            }
            Self::Open(mut streams) => {
                recover::open(disk, &mut streams);
                CopyDone::Opened(streams)
            }
        })
    }
}

fn inspect(reader: &mut FileReader<'_>, id: FileId) -> Option<Inventory> {
    let extent = reader.trailer(id).ok()?;
    let offsets = Contents::decode(&reader.part(id, extent).ok()?)?.offsets;
    Some(Inventory { stamp: extent.crc, offsets })
}

fn read(disk: &dyn Disk, id: FileId, offset: u64, len: u64) -> Option<Chunk> {
    let (path, block) = (path_of(id), crate::log::BLOCK as u64);
    let file_len = disk.len(&path).ok().filter(|&len| len % block == 0 && offset < len)?;
    let mut blocks = Blocks::zeroed(len.min(file_len - offset) as usize);
    disk.read(&path, offset, &mut blocks).ok()?;
    Some(Chunk { id, file_len, offset, bytes: Bytes::from_owner(blocks) })
}

fn write(disk: &dyn Disk, draft: &str, chunk: &Chunk, needed: Option<RoaringBitmap>) -> Result<CopyDone, DiskError> {
    if chunk.offset == 0 {
        disk.ensure_dir(DIR)?;
        disk.find(draft)?.map_or(Ok(()), |_| disk.attempt("remove", draft, Disk::remove))?;
        disk.attempt("create", draft, |disk, draft| disk.allocate(draft, chunk.file_len))?;
    }
    let mut blocks = Blocks::with_capacity(chunk.bytes.len());
    blocks.extend(&chunk.bytes);
    disk.attempt("write", draft, |disk, draft| disk.write(draft, chunk.offset, &blocks))?;
    if chunk.end() < chunk.file_len {
        return Ok(CopyDone::Written);
    }
    disk.attempt("sync", draft, Disk::sync)?;
    // It is read through, so that damage on one node does not spread to the others.
    let mut reader = FileReader::of_draft(disk, draft);
    let Some(inventory) = inspect(&mut reader, chunk.id) else { return Ok(CopyDone::Unusable) };
    if recover::verify_with(reader, chunk.id, needed.as_ref().unwrap_or(&inventory.offsets)).is_some() {
        return Ok(CopyDone::Unusable);
    }
    disk.attempt("rename", draft, |disk, draft| disk.rename(draft, &path_of(chunk.id)))?;
    disk.attempt("sync", DIR, Disk::sync_dir)?;
    Ok(CopyDone::Installed(inventory))
}
