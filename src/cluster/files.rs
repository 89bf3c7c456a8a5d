//! Keeps one copy of a partition's streams' files, which are the one thing outside the log.
//!
//! Only the partition's owner writes such a file. The log names it once most voters have fetched it, so it outlasts any
//! minority as an entry does. A node that finds a named file missing or damaged fetches it from whichever node has it.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use tracing::info;

use super::TICKS;
use super::fetch::{Failure, Fetcher};
use super::frame::{Body, FileMessage};
use super::members::{NodeId, of_majority};
use super::replica::Replica;
use super::sweep::Sweep;
use crate::catalog::{CONTROLLER, Catalog};
use crate::log::BLOCK;
use crate::partition::store::files::{CopyDone, CopyJob, Inventory, path_of};
use crate::partition::store::streams::{FileId, StreamFile};
use crate::partition::store::{Store, replicated};
use crate::placement::Placement;

/// A file goes in chunks of this size, or of half a full file's if that is less.
const MAX_CHUNK: u64 = 4 * 1024 * 1024;
/// After how many ticks a node with no copy of the catalog's group looks for the files of deleted streams again.
const SWEEP_AFTER: u32 = 60 * TICKS;

#[derive(Default)]
pub struct Files {
    /// What the files on this node's disk have, as far as they have been looked at. `None` is one that is not there.
    held: BTreeMap<FileId, Option<Inventory>>,
    fetcher: Fetcher,
    sweep: Sweep,
    /// The new file that the leader wants copied, with its stamp, until that has been answered.
    offer: Option<(NodeId, (FileId, u32))>,
    /// The new file of this node's own, and what each copy has answered.
    offered: Option<((FileId, u32), BTreeMap<u64, bool>)>,
    /// The chunks that other nodes have asked for. The first may be being read.
    reads: VecDeque<(NodeId, FileId, u64)>,
    /// The jobs that are yet to start, and whether one is under way.
    jobs: VecDeque<CopyJob>,
    is_busy: bool,
    /// The store's files should be compared with those on the disk.
    is_review_due: bool,
    term: u64,
    ticks: u32,
    /// Up to this entry, it has had all the files that any node has.
    pub whole_through: u64,
    /// Up to this one, it has had all the files that it could get.
    settled_through: u64,
    /// A file that the leader's store has found damaged has been replaced, and only a new store can use it.
    pub has_mended: bool,
}

impl Files {
    /// Forgets what is on the disk, since a store that has served has changed that.
    pub fn restart(&mut self) {
        (self.held, self.sweep, self.offer, self.offered, self.whole_through, self.settled_through, self.has_mended) =
            Default::default();
    }

    /// Whether a store that has applied the entries up to `index` may serve, as far as its files go.
    pub fn is_ready(&self, index: u64) -> bool {
        self.settled_through >= index
            && self.sweep.is_idle()
            && !self.fetcher.is_busy()
            && self.jobs.is_empty()
            && !self.is_busy
    }

    pub fn review_soon(&mut self) {
        self.is_review_due = true;
    }

    /// Forgets which nodes have failed to give which files.
    pub fn ask_again(&mut self) {
        self.fetcher.forget_failures();
    }

    pub fn start_job(&mut self, job: CopyJob) {
        self.jobs.push_back(job);
    }

    pub fn next_job(&mut self, store: &Store, shard: usize) -> Option<CopyJob> {
        if self.is_busy {
            return None;
        }
        let len = (store.file_sizes().0 / 2).min(MAX_CHUNK).next_multiple_of(BLOCK as u64);
        let read = || self.reads.front().map(|&(_, id, offset)| CopyJob::Read { id, offset, len });
        self.jobs.pop_front().or_else(|| self.fetcher.next_job(shard)).or_else(read).inspect(|_| self.is_busy = true)
    }

    /// Takes a job's result. That of [`CopyJob::Open`] is given back.
    pub fn job_done(&mut self, replica: &mut Replica, store: &Store, done: CopyDone) -> Option<CopyDone> {
        self.is_busy = false;
        // A review looks at every file, which is too much for each chunk.
        self.is_review_due |= !matches!(done, CopyDone::Read(_) | CopyDone::Written);
        match done {
            CopyDone::Listed(ids) => self.sweep.on_listed(ids),
            CopyDone::Inspected(found) => self.held.extend(found),
            CopyDone::Deleted => {}
            CopyDone::Read(chunk) => {
                let (node, ..) = self.reads.pop_front().expect("the read was asked for");
                replica.peers.send(node, Body::Files(FileMessage::Chunk(chunk)));
            }
            CopyDone::Written => self.fetcher.ask(replica),
            CopyDone::Installed(inventory) => {
                let (id, _) = self.fetcher.finish().expect("a file was being fetched");
                if store.streams.file(id).is_some_and(|file| file.damage().is_some()) {
                    info!("{} has been fetched again from another node", path_of(id));
                    self.has_mended = true;
                }
                self.held.insert(id, Some(inventory));
                // The leader may give the file up, and then no record will ever drop it.
                self.sweep.want(store.streams.file(id).is_none().then_some(id));
            }
            CopyDone::Unusable => self.fetcher.fail(Failure::Absent),
            CopyDone::Refused => self.fetcher.fail(Failure::Refused),
            opened @ CopyDone::Opened(_) => return Some(opened),
        }
        None
    }

    /// Takes a message from the copy with the ID `from`.
    pub fn receive(&mut self, replica: &Replica, from: u64, message: FileMessage) {
        let node = NodeId::of(from);
        match message {
            FileMessage::Making { term, end, file }
                if term == replica.term() && !replica.is_leader() && !replica.is_empty() =>
            {
                self.sweep.on_making(term, end, file.map(|(id, _)| id));
                (self.offer, self.is_review_due) = (file.map(|file| (node, file)), true);
            }
            FileMessage::Making { .. } => {}
            FileMessage::Copied { file, is_copied } => {
                let answers = self.offered.iter_mut().filter(|(offered, _)| *offered == file);
                answers.for_each(|(_, answers)| _ = answers.insert(from, is_copied));
            }
            // A node waits for one chunk at a time, but one that has given up on a chunk may ask for another.
            FileMessage::Read { id, offset } if self.reads.iter().filter(|it| it.0 == node).count() < 2 => {
                self.reads.push_back((node, id, offset))
            }
            FileMessage::Read { .. } => {}
            FileMessage::Chunk(chunk) => {
                self.fetcher.on_chunk(node, chunk);
                self.is_review_due |= !self.fetcher.is_busy();
            }
        }
    }

    pub fn tick(&mut self, replica: &mut Replica, store: &Store) {
        self.fetcher.tick(replica);
        (self.ticks, self.is_review_due) = (self.ticks.wrapping_add(1), true);
        if replica.seat.group == CONTROLLER && replica.is_empty() && self.ticks.is_multiple_of(SWEEP_AFTER) {
            self.sweep.repeat();
        }
        if replica.is_established() && (self.offered.is_some() || self.ticks.is_multiple_of(TICKS)) {
            self.announce(replica, store);
        }
    }

    fn announce(&self, replica: &mut Replica, store: &Store) {
        let making =
            FileMessage::Making { term: replica.term(), end: store.log.end(), file: replicated::new_file(store) };
        replica.others().for_each(|node| replica.peers.send(node, Body::Files(making.clone())));
    }

    /// Does a leader's work. Says whether its store can go on with a new file.
    pub fn serve(&mut self, replica: &mut Replica, store: &mut Store) -> bool {
        if !self.fetcher.is_busy() && !self.has_mended && mem::take(&mut self.is_review_due) {
            self.fetch_any(replica, store.streams.files().filter(|file| file.damage().is_some()));
        }
        let new = replicated::new_file(store);
        if new != self.offered.as_ref().map(|(file, _)| *file) {
            self.offered = new.map(|file| (file, BTreeMap::from([(replica.id(), true)])));
            self.announce(replica, store);
        }
        let Some((_, answers)) = &self.offered else { return false };
        let is_active = |id| replica.peers.find(id).is_some_and(|peer| peer.is_active());
        let is_copied = of_majority(&replica.members(), |id| answers.get(&id) == Some(&true)) == Some(true);
        let has_hope = of_majority(&replica.members(), |id| answers.get(&id).copied().unwrap_or_else(|| is_active(id)))
            == Some(true);
        (is_copied || !has_hope) && replicated::settle_new_file(store, is_copied)
    }

    /// Does the work of a follower that has applied the entries up to `applied`.
    pub fn stand_by(&mut self, replica: &mut Replica, store: &mut Store, applied: u64) {
        if replica.is_empty() {
            return;
        }
        self.sweep.want(replicated::take_dropped(store));
        if mem::replace(&mut self.term, replica.term()) != replica.term() {
            self.fetcher.forget_failures();
            (self.offer, self.settled_through) = (None, 0);
        }
        // While it is far behind, its store names files that are long gone.
        if self.is_busy || !self.jobs.is_empty() || applied < replica.committed || !mem::take(&mut self.is_review_due) {
            return;
        }
        let position = replica.history().end_of(applied);
        if replica.is_established() {
            self.sweep.on_making(replica.term(), position, None);
        }
        let unneeded = self.sweep.finish(replica.seat.group, store, replica.history().term_at(applied), position);
        self.delete_or_list(unneeded);
        self.answer_offer(replica);
        self.review(replica, store, applied);
    }

    /// Deletes the group's files if this node has no copy and should have none, also after a crash has interrupted that.
    ///
    /// Call it at each tick at which `catalog` is known to be whole and the wanted nodes to be current.
    pub fn discard(&mut self, replica: &Replica, catalog: &Catalog, placement: &Placement) {
        if replica.is_empty() && !replica.is_wanted() && !self.is_busy && self.jobs.is_empty() {
            let unneeded = self.sweep.finish_empty(replica.seat.group, catalog, placement);
            self.delete_or_list(unneeded);
        }
    }

    fn delete_or_list(&mut self, unneeded: Vec<FileId>) {
        if !unneeded.is_empty() {
            unneeded.iter().for_each(|id| _ = self.held.remove(id));
            self.jobs.push_back(CopyJob::Delete(unneeded));
        } else if self.sweep.start() {
            self.jobs.push_back(CopyJob::List);
        }
    }

    fn answer_offer(&mut self, replica: &mut Replica) {
        let Some((leader, file @ (id, stamp))) = self.offer else { return };
        let is_copied = self.held.get(&id).is_some_and(|held| held.as_ref().is_some_and(|it| it.stamp == stamp));
        if is_copied || self.fetcher.has_failed(id, leader) {
            replica.peers.send(leader, Body::Files(FileMessage::Copied { file, is_copied }));
            self.offer = None;
        } else if !self.fetcher.is_busy() {
            self.fetcher.start(replica, id, leader, None);
        }
    }

    fn review(&mut self, replica: &mut Replica, store: &Store, applied: u64) {
        self.held.retain(|&id, held| held.is_some() || store.streams.file(id).is_some());
        let unknown =
            Vec::from_iter(store.streams.files().map(|file| file.id).filter(|id| !self.held.contains_key(id)));
        if !unknown.is_empty() {
            return self.jobs.push_back(CopyJob::Inspect(unknown));
        }
        // A file of the same name may be left from a leader that never got to name it, and have fewer messages.
        let is_held =
            |file: &StreamFile| self.held[&file.id].as_ref().is_some_and(|it| file.live().is_subset(&it.offsets));
        let missing = Vec::from_iter(store.streams.files().filter(|file| !is_held(file)));
        match self.fetch_any(replica, missing.into_iter()) {
            Some(Failure::Absent) => (self.whole_through, self.settled_through) = (applied, applied),
            Some(Failure::Silent) => self.settled_through = applied,
            Some(Failure::Refused) | None => {}
        }
    }

    /// Starts to fetch one of these files. If all have been asked of every node, it gives the failure that leaves the
    /// most hope, which for no files at all is [`Failure::Absent`].
    fn fetch_any<'a>(&mut self, replica: &mut Replica, files: impl Iterator<Item = &'a StreamFile>) -> Option<Failure> {
        let mut hope = Failure::Absent;
        for file in files {
            loop {
                match self.fetcher.source_of(file.id, replica) {
                    Ok(_) if self.fetcher.is_busy() => return None,
                    Ok(node) => self.fetcher.start(replica, file.id, node, Some(file.live().clone())),
                    Err(failure) => break hope = hope.max(failure),
                }
            }
        }
        Some(hope)
    }
}
