//! Appends records and commits them in groups. One write is under way while the records for the next gather.
//!
//! ```text
//! | synced | written, not synced | being written | the tail, which gathers |
//!          ^ synced              ^ written       ^ tail.position           ^ end
//! ```
//!
//! The writer decides when to write and when to sync. It leaves making room to the resizer.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::blocks::{BLOCK, Blocks};
use super::format::{Entry, Group, Place, RECORD_HEAD};
use super::job::Work;
use super::segments::Manifest;
use super::space::Space;
use super::tail::Tail;
use crate::sabotage::Sabotage;
use crate::time::Time;

/// How long records that nobody waits for may gather, since every write takes at least a block.
const LINGER: Duration = Duration::from_millis(20);
/// This many gathered bytes are written at once, even if nobody waits for them.
const LINGER_BYTES: usize = 256 * 1024;
/// Publishes wait while this many bytes have gathered, so that a slow disk costs no more memory.
const MAX_GATHERED: usize = 4 * 1024 * 1024;
/// They also wait while this many bytes are not yet on most copies of a replicated log.
const MAX_UNAGREED: u64 = 16 * 1024 * 1024;
/// A write of up to [`SMALL_WRITE`] bytes also writes up to [`ZERO_AHEAD`] zeros. [`Writer::zero_ahead`] says why.
const SMALL_WRITE: usize = 32 * 1024;
const ZERO_AHEAD: u64 = 512 * 1024;
/// A quiet log is sealed with an empty group after this long. The seal proves that the group before it was synced, so
/// that damage to that group cannot be mistaken for a torn write.
const SEAL_AFTER: Duration = Duration::from_millis(100);

pub struct Writer {
    /// If this is set, a record is committed once it is written, and is synced within this time.
    sync_interval: Option<Duration>,
    pub tail: Tail,
    /// The bookkeeping records that have found no room yet, oldest first.
    deferred: VecDeque<Box<[u8]>>,
    /// The blocks of the write that is under way, which starts at `written`.
    writing: Option<Arc<Blocks>>,
    written: u64,
    synced: u64,
    /// Raft has committed everything before this position. A log that has no other copies needs no agreement.
    pub agreed: u64,
    /// The log has fallen quiet. A replicated one gets no seal, which would be an entry, so its manifest must say how
    /// far it is synced.
    pub is_quiet: bool,
    /// The blocks before this position have been written to, if only with zeros.
    zeroed: u64,
    /// Whether a caller waits for a record in the tail to be committed.
    is_commit_awaited: bool,
    /// Whether a caller waits for a sync, whatever the sync interval is.
    is_sync_awaited: bool,
    write_at: Option<Time>,
    sync_at: Option<Time>,
    seal_at: Option<Time>,
}

impl Writer {
    /// Makes a writer for a log in which everything before `position` is synced.
    pub fn new(manifest: &Manifest, position: u64, sync_interval: Option<Duration>) -> Self {
        Self {
            sync_interval,
            tail: Tail::new(manifest.salt, manifest.segment_size, position),
            deferred: VecDeque::new(),
            writing: None,
            written: position,
            synced: position,
            agreed: if manifest.replica.is_some() { manifest.start } else { u64::MAX },
            is_quiet: false,
            zeroed: manifest.start,
            is_commit_awaited: false,
            is_sync_awaited: false,
            write_at: None,
            sync_at: None,
            seal_at: None,
        }
    }

    /// Moves to the position where recovery has found the log to end, or where it has been cut.
    pub fn resume_at(&mut self, position: u64) {
        assert!(self.tail.blocks.is_empty() && !self.is_writing(), "the log is being appended to");
        (self.tail.position, self.written, self.synced) = (position, position, position);
    }

    /// Panics unless the positions are in order, and within the segments that `manifest` names.
    pub fn assert_invariants(&self, manifest: &Manifest) {
        let end = manifest.end.max(manifest.start);
        let positions = [manifest.start, self.synced, self.written, self.tail.position, self.end(), end];
        assert!(positions.is_sorted(), "the log's positions are out of order: {positions:?}");
        assert!(manifest.synced <= self.synced, "the manifest claims more than was synced");
        assert_eq!(self.tail.position % BLOCK as u64, 0, "a write must start on a fresh block");
        let in_flight = self.writing.as_ref().map_or(0, |blocks| blocks.len() as u64);
        assert_eq!(self.written + in_flight, self.tail.position, "the writes must leave no gap");
        assert!(self.sync_interval.is_some() || self.synced == self.written, "a commit must include its sync");
    }

    /// The position after the last record.
    #[inline]
    pub fn end(&self) -> u64 {
        self.tail.end()
    }

    /// The position after the last write that has started.
    pub fn submitted(&self) -> u64 {
        self.tail.position
    }

    #[inline]
    pub fn written(&self) -> u64 {
        self.written
    }

    pub fn synced(&self) -> u64 {
        self.synced
    }

    pub fn is_writing(&self) -> bool {
        self.writing.is_some()
    }

    /// Whether so much has gathered that publishes must wait for the disk.
    #[inline]
    pub fn is_backed_up(&self) -> bool {
        self.has_gathered_much() || self.end().saturating_sub(self.agreed) >= MAX_UNAGREED
    }

    #[inline]
    pub fn has_gathered_much(&self) -> bool {
        self.tail.blocks.len() >= MAX_GATHERED
    }

    /// Appends one of Raft's own entries, and has it written without delay.
    pub fn append_entry(&mut self, entry: Entry, record: &[u8], space: &mut Space) -> Group {
        let group = self.tail.append_entry(entry, record);
        self.note_entry(group, space);
        group
    }

    /// Appends a group that the leader has sent, and has it written without delay.
    pub fn append_copy(&mut self, group: Group, bytes: &[u8], space: &mut Space) {
        self.tail.append_copy(group, bytes);
        self.note_entry(group, space);
    }

    fn note_entry(&mut self, group: Group, space: &mut Space) {
        assert!(group.next() <= space.manifest.end, "an entry was appended without room");
        space.note_group(group.position);
        self.is_commit_awaited = true;
    }

    /// Drops every record that has not been proposed.
    pub fn drop_unproposed(&mut self, space: &mut Space) {
        self.tail.drop_unproposed();
        self.deferred.clear();
        space.cut(self.end());
        self.restart_timers();
    }

    /// Makes whatever has a time set due at once, since that time may be by another clock.
    pub fn restart_timers(&mut self) {
        self.write_at = self.write_at.filter(|_| !self.tail.blocks.is_empty()).map(|_| Time(0));
        self.seal_at = self.seal_at.map(|_| Time(0));
    }

    /// The size of the oldest bookkeeping record that waits for room, if there is one.
    #[inline]
    pub fn deferred_size(&self) -> Option<u64> {
        self.deferred.front().map(|record| record.len() as u64)
    }

    /// The bytes from `position` on that are contiguous in memory, or `None` if that position is written already.
    #[inline]
    pub fn unwritten_from(&self, position: u64) -> Option<&[u8]> {
        let (start, blocks) = match &self.writing {
            _ if position >= self.tail.position => (self.tail.position, &self.tail.blocks),
            Some(blocks) if position >= self.written => (self.written, &**blocks),
            _ => return None,
        };
        Some(blocks.get((position - start) as usize..).unwrap_or_default())
    }

    #[inline]
    pub fn append(&mut self, parts: &[&[u8]], space: &mut Space) -> Place {
        let (place, group) = self.tail.append(parts);
        assert!(place.end() <= space.manifest.end, "a record was appended without room");
        space.note_group(group);
        place
    }

    /// Appends a bookkeeping record if there is room, and otherwise keeps it for [`Writer::append_deferred`].
    pub fn append_or_defer(&mut self, record: &[u8], space: &mut Space) {
        if self.has_bookkeeping_room(record.len(), space) {
            self.append(&[record], space);
        } else {
            self.deferred.push_back(record.into());
        }
    }

    /// Appends the deferred records, in order, for as long as there is room.
    pub fn append_deferred(&mut self, space: &mut Space) {
        while let Some(record) = self.deferred.pop_front() {
            let size = (RECORD_HEAD + record.len()) as u64;
            if space.end_for_bookkeeping(self.end(), size) > space.limit() {
                return self.deferred.push_front(record);
            }
            self.append(&[&record], space);
            self.is_commit_awaited = true;
        }
    }

    #[inline]
    pub fn has_bookkeeping_room(&self, size: usize, space: &Space) -> bool {
        self.deferred.is_empty() && space.end_for_bookkeeping(self.end(), size as u64) <= space.limit()
    }

    /// Returns whether everything before `position` is committed. If not, it is written without delay.
    #[inline]
    pub fn commit(&mut self, position: u64) -> bool {
        self.is_commit_awaited |= position > self.tail.position;
        position <= self.committed()
    }

    #[inline]
    pub fn committed(&self) -> u64 {
        let agreed = if Sabotage::AnswerBeforeMajority.is_on() { u64::MAX } else { self.agreed };
        if self.sync_interval.is_some() { self.written } else { self.synced.min(agreed) }
    }

    /// Returns whether everything before `position` is synced. If not, it is written and synced without delay.
    pub fn sync(&mut self, position: u64) -> bool {
        self.is_sync_awaited |= position > self.synced;
        position <= self.synced.min(self.agreed)
    }

    /// The time at which the next write, sync or seal is due.
    pub fn next_deadline(&self) -> Option<Time> {
        [self.write_at, self.sync_at, self.seal_at].into_iter().flatten().min().filter(|_| !self.is_writing())
    }

    /// Starts the next write, if one is due and none is under way. A log that `is_closing` syncs everything now.
    pub fn next_write(&mut self, now: Time, is_closing: bool, space: &mut Space) -> Option<Work> {
        if self.is_writing() {
            return None;
        }
        let is_due = |at: Option<Time>| at.is_some_and(|at| at <= now);
        let must_sync = mem::take(&mut self.is_sync_awaited) || is_closing || is_due(self.sync_at);
        let (is_seal, gathered) = (is_due(self.seal_at), self.tail.blocks.len());
        if gathered > 0 {
            self.seal_at = None;
            if !(self.is_commit_awaited || must_sync || gathered >= LINGER_BYTES || is_due(self.write_at)) {
                self.write_at.get_or_insert(now + LINGER);
                return None;
            }
        } else if is_seal {
            self.seal_at = None;
            self.is_quiet = space.manifest.replica.is_some();
            if is_closing || self.is_quiet || !self.has_bookkeeping_room(0, space) {
                return None;
            }
            space.note_group(self.tail.start_group());
        } else if !(must_sync && self.synced < self.written) {
            return None;
        }

        let sync = must_sync || gathered == 0 || self.sync_interval.is_none();
        self.sync_at = self.sync_interval.filter(|_| !sync).map(|after| self.sync_at.unwrap_or(now + after));
        self.seal_at = (sync && (gathered > 0 || !is_seal)).then_some(now + SEAL_AFTER);
        (self.is_commit_awaited, self.write_at) = (false, None);
        let (position, blocks) = (self.tail.position, Arc::new(self.tail.take(self.synced)));
        self.writing = Some(blocks.clone());
        let is_small_commit = self.sync_interval.is_none() && gathered > 0 && blocks.len() <= SMALL_WRITE;
        let zeros = if is_small_commit { self.zero_ahead(&space.manifest) } else { 0 };
        Some(Work::Write { position, blocks, zeros, sync_from: sync.then_some(self.synced) })
    }

    /// Returns how many zeros to write behind a small write that has just started.
    ///
    /// The first write to an allocated block also changes the file system's journal, which doubles the time of a small
    /// commit. Writing zeros ahead spares the next commits that cost.
    fn zero_ahead(&mut self, manifest: &Manifest) -> usize {
        let end = self.tail.position;
        if end <= self.zeroed {
            return 0;
        }
        self.zeroed = manifest.end.min(end + ZERO_AHEAD.min(manifest.segment_size));
        (self.zeroed - end) as usize
    }

    /// Ends the write that was under way. Returns its position and its blocks, for the cache.
    pub fn on_written(&mut self, now: Time, is_synced: bool) -> (u64, Arc<Blocks>) {
        let blocks = self.writing.take().expect("a write was under way");
        let position = mem::replace(&mut self.written, self.tail.position);
        if is_synced {
            self.synced = self.written;
        }
        self.seal_at = self.seal_at.map(|_| now + SEAL_AFTER);
        (position, blocks)
    }
}
