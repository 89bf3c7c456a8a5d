//! Fetches one of a stream's files at a time from another node, and remembers which nodes have failed to give which.

use std::collections::BTreeMap;

use roaring::RoaringBitmap;

use super::TICKS;
use super::frame::{Body, FileMessage};
use super::members::NodeId;
use super::replica::Replica;
use crate::partition::store::files::{Chunk, CopyJob};
use crate::partition::store::streams::FileId;

/// For how many ticks a chunk is waited for, and after how many the nodes that have failed are asked again.
const PATIENCE: u32 = 3 * TICKS;
const RETRY_AFTER: u32 = 10 * TICKS;

#[derive(Default)]
pub struct Fetcher {
    current: Option<Fetch>,
    failures: BTreeMap<(FileId, NodeId), Failure>,
    ticks: u32,
}

struct Fetch {
    id: FileId,
    from: NodeId,
    /// The messages that the file must have, or `None` for a new file, which must have all its own.
    needed: Option<RoaringBitmap>,
    /// Where the next chunk starts, and the file's length once a chunk has told that.
    offset: u64,
    len: Option<u64>,
    stage: Stage,
}

enum Stage {
    /// It counts the ticks since the chunk was asked for.
    Asked(u32),
    Received(Chunk),
    Writing,
}

/// Why a file has not come from a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failure {
    /// The node has no whole copy.
    Absent,
    Silent,
    /// This node's own disk has refused it.
    Refused,
}

impl Fetcher {
    pub fn is_busy(&self) -> bool {
        self.current.is_some()
    }

    pub fn has_failed(&self, id: FileId, node: NodeId) -> bool {
        self.failures.contains_key(&(id, node))
    }

    /// Gives a node that has not been asked for a file yet, or else the failure that leaves the most hope.
    pub fn source_of(&self, id: FileId, replica: &Replica) -> Result<NodeId, Failure> {
        let most_hope = || replica.others().filter_map(|node| self.failures.get(&(id, node)).copied()).max();
        replica.others().find(|&node| !self.has_failed(id, node)).ok_or_else(|| most_hope().unwrap_or(Failure::Absent))
    }

    pub fn forget_failures(&mut self) {
        self.failures.clear();
    }

    pub fn start(&mut self, replica: &mut Replica, id: FileId, from: NodeId, needed: Option<RoaringBitmap>) {
        self.current = Some(Fetch { id, from, needed, offset: 0, len: None, stage: Stage::Writing });
        self.ask(replica);
    }

    /// Asks for the next chunk.
    pub fn ask(&mut self, replica: &mut Replica) {
        let Some(fetch) = self.current.as_mut().filter(|fetch| replica.peers.is_linked(fetch.from)) else {
            return self.fail(Failure::Silent);
        };
        fetch.stage = Stage::Asked(0);
        replica.peers.send(fetch.from, Body::Files(FileMessage::Read { id: fetch.id, offset: fetch.offset }));
    }

    pub fn on_chunk(&mut self, from: NodeId, chunk: Chunk) {
        let is_awaited = |it: &&mut Fetch| {
            matches!(it.stage, Stage::Asked(_)) && (it.from, it.id, it.offset) == (from, chunk.id, chunk.offset)
        };
        let Some(fetch) = self.current.as_mut().filter(is_awaited) else { return };
        if chunk.file_len == 0 || *fetch.len.get_or_insert(chunk.file_len) != chunk.file_len {
            return self.fail(Failure::Absent);
        }
        (fetch.offset, fetch.stage) = (chunk.end(), Stage::Received(chunk));
    }

    pub fn next_job(&mut self, shard: usize) -> Option<CopyJob> {
        let fetch = self.current.as_mut().filter(|fetch| matches!(fetch.stage, Stage::Received(_)))?;
        let Stage::Received(chunk) = std::mem::replace(&mut fetch.stage, Stage::Writing) else { return None };
        Some(CopyJob::Write { shard, chunk, needed: fetch.needed.clone() })
    }

    /// Ends the fetch of a file that is now on the disk, and gives its ID and the node that it came from.
    pub fn finish(&mut self) -> Option<(FileId, NodeId)> {
        self.current.take().map(|fetch| (fetch.id, fetch.from))
    }

    pub fn fail(&mut self, failure: Failure) {
        let source = self.finish();
        self.failures.extend(source.map(|source| (source, failure)));
    }

    pub fn tick(&mut self, replica: &Replica) {
        self.ticks += 1;
        if self.ticks >= RETRY_AFTER && !self.is_busy() {
            (self.ticks, self.failures) = Default::default();
        }
        if let Some(Fetch { stage: Stage::Asked(ticks), from, .. }) = &mut self.current {
            *ticks += 1;
            if *ticks > PATIENCE || !replica.peers.is_linked(*from) {
                self.fail(Failure::Silent);
            }
        }
    }
}
