//! Finds the streams' files that a follower no longer needs.
//!
//! Its own store cannot say so alone: a new file comes ahead of the record that names it, and a replay from the log's
//! start drops files that a later checkpoint names again. So the files are listed first, the leader then says where its
//! log ends, and a listed file goes if the store does not name it once it has applied that much.
//!
//! An empty copy has neither a store nor a leader to ask, and goes by the catalog.

use std::collections::BTreeSet;
use std::mem;

use crate::catalog::stream::StreamId;
use crate::catalog::{CONTROLLER, Catalog, DurableId};
use crate::partition::store::Store;
use crate::partition::store::streams::FileId;
use crate::placement::{Placement, ShardId};

pub struct Sweep {
    stage: Stage,
    /// The files that may be unneeded.
    suspects: BTreeSet<FileId>,
    /// Those that records have dropped since the last listing, whose streams may be gone from the store too.
    dropped: BTreeSet<FileId>,
    is_wanted: bool,
}

enum Stage {
    Idle,
    Listing,
    Listed,
    /// The leader's term, and the end of its log.
    Due(u64, u64),
}

impl Default for Sweep {
    fn default() -> Self {
        Self { stage: Stage::Idle, suspects: BTreeSet::new(), dropped: BTreeSet::new(), is_wanted: true }
    }
}

/// Whether a stream is gone for good. A catalog that is behind also lacks streams, but those have higher numbers.
fn is_deleted(catalog: &Catalog, id: StreamId) -> bool {
    !catalog.has_stream(id)
        && id.queue().map_or(Some(id.0), DurableId::number).is_some_and(|it| it <= catalog.last_id())
}

fn owner_of(catalog: &Catalog, placement: &Placement, id: StreamId) -> Option<ShardId> {
    match id.queue() {
        Some(queue) => Some(catalog.topology().queue(queue)?.resource.owner(placement)),
        None => Some(catalog.stream(id)?.owner(placement)),
    }
}

impl Sweep {
    pub fn is_idle(&self) -> bool {
        matches!(self.stage, Stage::Idle) && !self.is_wanted
    }

    /// Has the files looked through again, since these may have become unneeded.
    pub fn want(&mut self, ids: impl IntoIterator<Item = FileId>) {
        for id in ids {
            self.dropped.insert(id);
            self.is_wanted = true;
        }
    }

    pub fn repeat(&mut self) {
        self.is_wanted = true;
    }

    /// Says whether the files should be listed now.
    pub fn start(&mut self) -> bool {
        let is_due = matches!(self.stage, Stage::Idle) && mem::take(&mut self.is_wanted);
        self.stage = if is_due { Stage::Listing } else { mem::replace(&mut self.stage, Stage::Idle) };
        is_due
    }

    pub fn on_listed(&mut self, ids: Vec<FileId>) {
        if let Stage::Listing = self.stage {
            (self.stage, self.suspects) = (Stage::Listed, ids.into_iter().collect());
        }
    }

    /// Takes the leader's word of where its log ends, and of the file that it is making.
    pub fn on_making(&mut self, term: u64, end: u64, file: Option<FileId>) {
        file.iter().for_each(|id| _ = self.suspects.remove(id));
        if matches!(self.stage, Stage::Listed) || matches!(self.stage, Stage::Due(known, _) if known < term) {
            self.stage = Stage::Due(term, end);
        }
    }

    /// Gives the files to delete, once the store has applied enough. It has that up to `position`, in `term`.
    ///
    /// All groups have their files in one directory. Each deletes those of its own streams, and the group that has the
    /// catalog also those of deleted streams.
    pub fn finish(&mut self, group: ShardId, store: &Store, term: u64, position: u64) -> Vec<FileId> {
        if !matches!(self.stage, Stage::Due(due, end) if due == term && end <= position) {
            return Vec::new();
        }
        self.stage = Stage::Idle;
        let is_own = |id: &FileId| store.streams.get(id.stream).is_some() || self.dropped.contains(id);
        // Another group's store may know the catalog's last number, and none of its streams.
        let is_orphan = |id: &FileId| group == CONTROLLER && is_deleted(store.catalog(), id.stream);
        let is_unneeded = |id: &FileId| is_own(id) && store.streams.file(*id).is_none() || is_orphan(id);
        let unneeded = Vec::from_iter(mem::take(&mut self.suspects).into_iter().filter(is_unneeded));
        if !self.is_wanted {
            self.dropped.clear();
        }
        unneeded
    }

    /// Gives all the listed files of a group that this node keeps no copy of, and those of deleted streams.
    pub fn finish_empty(&mut self, group: ShardId, catalog: &Catalog, placement: &Placement) -> Vec<FileId> {
        if !matches!(self.stage, Stage::Listed) {
            return Vec::new();
        }
        self.stage = Stage::Idle;
        self.dropped.clear();
        let is_unneeded =
            |id: &FileId| owner_of(catalog, placement, id.stream) == Some(group) || is_deleted(catalog, id.stream);
        mem::take(&mut self.suspects).into_iter().filter(is_unneeded).collect()
    }
}
