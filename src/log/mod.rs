//! A shard's append-only log of records, with group commit.
//!
//! [`Log`] does no I/O and reads no clock. It hands out blocking [`Job`]s and takes their results. It knows where
//! records are and which are live, and leaves their meaning to its owner. It is made of these parts:
//!
//! | part | owns |
//! | --- | --- |
//! | `writer` | the records that are not yet on disk, and when to write and sync them |
//! | `cache` and `fetcher` | the written bytes that are in memory, and the reads of those that are not |
//! | `space` | the live bytes of each segment, and the room that is reserved behind the last record |
//! | `resizer` | adding and deleting segments, and the state of a full disk |
//! | `backup` | the segments that a backup has yet to copy |
//! | `replication` and `replicated` | what a log has and does beside all that when it is one copy of several; Raft itself is left to `cluster` |

mod backup;
mod blocks;
mod cache;
mod cursor;
mod disk;
mod fetcher;
pub mod format;
mod job;
mod reader;
mod recovery;
pub mod register;
mod replica_state;
mod replicated;
mod replication;
mod resizer;
mod scanner;
mod segments;
mod space;
mod tail;
#[cfg(test)]
mod tests;
mod writer;

use std::sync::Arc;
use std::time::Duration;

use backup::Backup;
pub use blocks::{BLOCK, Blocks};
use cache::Cache;
use cursor::Blocked;
pub use cursor::{Cursor, Step};
pub use disk::{Damage, Disk, DiskError};
use fetcher::Fetcher;
pub use format::{Entry, Group, Place, RECORD_HEAD};
pub use job::{Done, Job, Lane};
use job::{JobResult, Work};
pub use reader::RecordReader;
pub use recovery::{Ending, Found, Recovery};
pub use replica_state::{Base, MAX_COPIES, Members, ReplicaState};
pub use replication::LeadCheck;
use replication::Replication;
pub use resizer::Room;
use resizer::{Release, Resizer};
pub use segments::{Manifest, SET_ASIDE, Segments};
pub use space::Allocation;
use space::Space;
use writer::Writer;

use crate::sabotage::Sabotage;
use crate::time::Time;

/// How many bytes are read at once for a [`Cursor`], which is likely to need the records that follow too.
const CURSOR_READ: u64 = 512 * 1024;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// If this is set, a record is committed once it is written, and is synced within this time.
    pub sync_interval: Option<Duration>,
    pub cache_bytes: usize,
}

pub struct Log {
    segments: Arc<Segments>,
    space: Space,
    writer: Writer,
    cache: Cache,
    fetcher: Fetcher,
    resizer: Resizer,
    backup: Backup,
    /// The lowest position that a [`RecordReader`] may still read, whose segment must stay.
    reader_from: Option<u64>,
    stage: Stage,
    replication: Option<Box<Replication>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Open,
    Closing,
    Closed,
}

/// Opening the log, running its jobs and closing it.
impl Log {
    /// Makes a log that is about to be recovered. An empty log is ready for use at once.
    pub fn new(dir: &str, shard: usize, manifest: Manifest, settings: Settings) -> Self {
        Self {
            segments: Arc::new(Segments { dir: dir.into(), shard, size: manifest.segment_size }),
            space: Space::new(manifest),
            writer: Writer::new(&manifest, manifest.start, settings.sync_interval),
            cache: Cache::new(settings.cache_bytes),
            fetcher: Fetcher::default(),
            resizer: Resizer::new(manifest.start),
            backup: Backup::default(),
            reader_from: None,
            stage: Stage::Open,
            replication: manifest.replica.map(Replication::new),
        }
    }

    /// Makes a log that is empty and closed, and so never touches a disk.
    pub fn closed() -> Self {
        Self {
            stage: Stage::Closed,
            ..Self::new("", 0, Manifest::EMPTY, Settings { sync_interval: None, cache_bytes: 0 })
        }
    }

    /// Notes a group that recovery has found. Call it before any of that group's records is held.
    pub fn recover_group(&mut self, position: u64) {
        self.space.note_group(position);
    }

    /// Makes the log go on from where recovery has ended.
    pub fn resume(&mut self, ending: &Ending) {
        self.writer.resume_at(ending.position);
        self.space.manifest = ending.manifest;
        self.replication = ending.manifest.replica.map(Replication::new);
    }

    /// Returns the next piece of blocking work. Run it on another thread, and give the result to [`Log::done`].
    pub fn next_job(&mut self, now: Time) -> Option<Job> {
        if self.stage == Stage::Closed {
            return None;
        }
        let work = match &mut self.replication {
            Some(replication) if replication.is_held() => replication.next_amendment(&mut self.resizer)?,
            _ => self.next_write(now).or_else(|| self.next_read()).or_else(|| self.next_resize(now))?,
        };
        self.writer.assert_invariants(&self.space.manifest);
        self.assert_is_safe(&work);
        Some(Job { segments: self.segments.clone(), work })
    }

    pub fn done(&mut self, now: Time, done: Done) {
        match done.0 {
            JobResult::Written { synced } => {
                let (position, blocks) = self.writer.on_written(now, synced);
                if !blocks.is_empty() {
                    self.cache.keep_written(position, blocks);
                }
            }
            JobResult::Read(extents) => {
                self.fetcher.on_read();
                self.cache.keep_read(extents);
            }
            JobResult::Resized(resized) => {
                self.resizer.on_resized(now, self.segments.shard, resized, &mut self.space);
                self.writer.append_deferred(&mut self.space);
            }
            JobResult::Amended(manifest) => {
                self.resizer.on_amended();
                self.space.manifest = manifest;
                self.replication.iter_mut().for_each(|replication| replication.on_amended());
            }
            JobResult::Closed => self.stage = Stage::Closed,
        }
        self.writer.assert_invariants(&self.space.manifest);
    }

    /// The time at which [`Log::next_job`] may have something new, if nothing else happens before.
    pub fn next_deadline(&self) -> Option<Time> {
        if self.is_held() {
            return None;
        }
        let write = self.writer.next_deadline().filter(|_| !self.is_paused());
        write.into_iter().chain(self.resizer.retry_at().filter(|_| self.owes() && !self.resizer.is_busy())).min()
    }

    /// Starts a clean stop, whose jobs sync everything that is appended and then save the manifest.
    pub fn close(&mut self) {
        if self.stage == Stage::Open {
            self.stage = Stage::Closing;
        }
    }

    pub fn is_closed(&self) -> bool {
        self.stage == Stage::Closed
    }

    /// Panics if a job would touch bytes outside the segments, overwrite written bytes, or delete unsynced ones.
    fn assert_is_safe(&self, work: &Work) {
        let (Manifest { start, end, segment_size, .. }, written) = (self.space.manifest, self.writer.written());
        match work {
            Work::Write { position, blocks, zeros, .. } => {
                assert_eq!(*position, written, "a write must start where the last one ended");
                assert!(position + (blocks.len() + zeros) as u64 <= end, "a write runs past the last segment");
            }
            Work::Read(ranges) => {
                assert!(ranges.iter().all(|it| start <= it.start && it.end <= written), "a read is outside the log");
            }
            Work::Resize { old, new } => {
                assert!((old.start..=new.synced).contains(&new.start), "the start moves back, or past what is synced");
                assert!(new.end >= self.end() && new.end % segment_size == 0, "the new end cuts a record or a segment");
            }
            Work::Close(manifest) => assert_eq!(manifest.synced, self.end(), "a clean stop leaves records unsynced"),
            Work::Amend(..) | Work::Fail { .. } => {}
        }
    }

    fn next_write(&mut self, now: Time) -> Option<Work> {
        self.writer.append_deferred(&mut self.space);
        if self.is_paused() {
            return None;
        }
        self.writer.next_write(now, self.stage == Stage::Closing, &mut self.space)
    }

    /// Damage to a copy does not stop the broker, since the copy can be replaced.
    fn next_read(&mut self) -> Option<Work> {
        self.damage().is_none().then(|| self.fetcher.next_read())?
    }

    fn next_resize(&mut self, now: Time) -> Option<Work> {
        if self.resizer.is_busy() {
            return None;
        }
        let mut new = Manifest { synced: self.writer.synced(), ..self.space.manifest };
        if let Some(Release { start, after }) = self.resizer.pending_release() {
            let (is_synced, is_disk_full) = (self.writer.sync(after), self.is_short_of_space());
            let is_read = self.fetcher.is_reading_before(start) || self.reader_from.is_some_and(|from| from < start);
            if is_synced && !is_read && self.backup.allows_release(start, is_disk_full) {
                new.start = start;
            } else if !is_synced && !self.writer.is_writing() {
                return self.next_write(now);
            }
        }
        let is_start_kept = new.start == self.space.manifest.start;
        self.replication.iter().for_each(|it| new.replica = Some(it.state_for(&self.space.manifest, is_start_kept)));
        if self.stage == Stage::Closing && is_start_kept {
            let is_safe = new.synced.min(self.writer.agreed) == self.end() && !self.writer.is_writing();
            return is_safe.then(|| self.resizer.close(new));
        }
        let resize =
            self.resizer.next_resize(now, new, self.writer.end(), self.writer.deferred_size(), &mut self.space);
        resize.or_else(|| self.next_save(new))
    }
}

/// Appending and committing.
impl Log {
    /// Returns whether a record of `size` bytes that adds to what is stored may be appended. If not, the log grows.
    #[inline]
    pub fn room_to_publish(&mut self, now: Time, size: usize) -> Room {
        let needed = self.space.end_for_publish(self.end(), size as u64);
        if needed <= self.space.limit() && !self.owes() {
            return if self.writer.is_backed_up() { Room::Soon } else { Room::Ready };
        }
        let (room, Allocation { end, is_full }) = (self.resizer.grow_to(now, needed), self.space.majority);
        if is_full && end < needed { Room::None } else { room }
    }

    /// Whether a bookkeeping record of `size` bytes, such as an acknowledgement, may be appended.
    #[inline]
    pub fn has_bookkeeping_room(&self, size: usize) -> bool {
        self.writer.has_bookkeeping_room(size, &self.space)
    }

    /// Whether `size` bytes may be appended in order to free an older segment.
    pub fn has_room_to_copy(&self, size: usize) -> bool {
        self.space.end_for_copy(self.end(), size as u64) <= self.space.limit()
    }

    /// Whether so much waits to be written that nothing large should be appended until the next write is done.
    pub fn is_backed_up(&self) -> bool {
        self.writer.is_backed_up()
    }

    /// Appends a record made of `parts`. The caller must have checked that there is room.
    #[inline]
    pub fn append(&mut self, parts: &[&[u8]]) -> Place {
        self.writer.append(parts, &mut self.space)
    }

    /// Appends a bookkeeping record as soon as there is room for it, which is nearly always at once.
    ///
    /// Copies of older records may get ahead of it, so applying it twice, or late, must do no harm.
    pub fn append_in_time(&mut self, record: &[u8]) {
        self.writer.append_or_defer(record, &mut self.space);
    }

    /// Whether a record that was given to [`Log::append_in_time`] still waits for room.
    #[inline]
    pub fn owes(&self) -> bool {
        self.writer.deferred_size().is_some()
    }

    /// The position after the last record.
    #[inline]
    pub fn end(&self) -> u64 {
        self.writer.end()
    }

    /// The position up to which the disk has finished writing.
    pub fn written(&self) -> u64 {
        self.writer.written()
    }

    /// The position up to which everything may be acknowledged.
    #[inline]
    pub fn committed(&self) -> u64 {
        self.writer.committed()
    }

    /// Returns whether everything before `position` may be acknowledged. If not, it is written without delay.
    #[inline]
    pub fn commit(&mut self, position: u64) -> bool {
        self.writer.commit(position)
    }

    /// Like [`Log::commit`], but waits for a sync even if a sync interval is set.
    pub fn sync(&mut self, position: u64) -> bool {
        self.writer.sync(position)
    }
}

/// Reading records back. What is not in memory is fetched, and the caller asks again after the next job is done.
impl Log {
    /// Returns a record's body if it is in memory, and otherwise the caller should call [`Log::fetch`].
    ///
    /// The checksum is verified each time, since the disk may have changed the record.
    #[inline]
    pub fn record(&self, place: Place) -> Option<&[u8]> {
        let bytes = self.bytes_from(place.position).get(..place.size as usize)?;
        format::open_record(self.space.manifest.salt, place.position, bytes)
            .filter(|body| body.len() + RECORD_HEAD == bytes.len())
    }

    /// Asks for a record that [`Log::record`] did not return. If it is damaged, that is reported.
    pub fn fetch(&mut self, place: Place) {
        if !self.has(place) {
            self.read_ahead(place.position, place.size.into());
        } else if self.record(place).is_none() {
            self.report_damage(place.position);
        }
    }

    /// Whether a record is in memory.
    #[inline]
    pub fn has(&self, place: Place) -> bool {
        self.bytes_from(place.position).len() >= place.size as usize
    }

    /// Asks for bytes that will soon be needed, unless they are in memory or deleted. Returns false once the next read
    /// can take no more.
    #[inline]
    pub fn read_ahead(&mut self, position: u64, len: u64) -> bool {
        let written = self.writer.written();
        let is_needed = (self.start()..written).contains(&position) && (self.bytes_from(position).len() as u64) < len;
        !is_needed || self.fetcher.want(position..written.min(position + len))
    }

    /// Keeps about `len` bytes from `position` on in memory.
    pub fn stay_ahead(&mut self, position: u64, len: u64) {
        let in_memory = self.bytes_from(position).len() as u64;
        if in_memory < len / 2 {
            // The read overlaps by a block, for the record that is cut off at the end of what is in memory.
            self.read_ahead(position + in_memory.saturating_sub(BLOCK as u64), len);
        }
    }

    /// Returns what is at a cursor, whose position must be written already.
    pub fn step(&mut self, cursor: Cursor) -> Step {
        match cursor.step(self.bytes_from(cursor.position)) {
            Ok(step) => return step,
            Err(Blocked::Needs(size)) => _ = self.read_ahead(cursor.position, CURSOR_READ.max(size as u64)),
            Err(Blocked::Damaged) => self.report_damage(cursor.position),
        }
        Step::Fetching
    }

    /// Lets another thread read written records from `position` on, until [`Log::end_reading`].
    pub fn start_reading(&mut self, position: u64) -> RecordReader {
        assert!(position >= self.start() && self.reader_from.is_none(), "the records are gone, or have a reader");
        self.reader_from = Some(position);
        RecordReader::new(self.segments.clone(), self.space.manifest.salt)
    }

    pub fn end_reading(&mut self) {
        self.reader_from = None;
    }

    /// Makes the next read job fail, which stops a single node. A cluster's node replaces its copy instead.
    pub fn report_damage(&mut self, position: u64) {
        self.fetcher.report_damage(position);
    }

    /// Keeps the cache within `bytes`, and within the size that the log was opened with.
    pub fn limit_cache(&mut self, bytes: usize) {
        self.cache.set_limit(bytes);
    }

    pub fn cached_bytes(&self) -> usize {
        self.cache.bytes()
    }

    /// The bytes from `position` on, as far as they are contiguous in memory.
    #[inline]
    fn bytes_from(&self, position: u64) -> &[u8] {
        self.writer.unwritten_from(position).or_else(|| self.cache.from(position)).unwrap_or_default()
    }
}

/// Counting live records, and giving disk space back.
impl Log {
    /// Counts a record as live, which keeps its segment on disk.
    #[inline]
    pub fn hold(&mut self, place: Place) {
        debug_assert!(place.position >= self.start(), "a record in a released segment was held");
        self.space.hold(place);
    }

    /// Counts a record that was held as dead.
    #[inline]
    pub fn let_go(&mut self, place: Place) {
        self.space.let_go(place);
    }

    pub fn live_bytes(&self) -> u64 {
        self.space.live
    }

    /// The bytes that the segments take on the disk, used or not.
    pub fn file_bytes(&self) -> u64 {
        self.space.manifest.end - self.start() / self.segment_size() * self.segment_size()
    }

    pub fn segment_size(&self) -> u64 {
        self.segments.size
    }

    /// Whether the disk has refused the last segment that was asked for, or so many other copies' disks that it counts.
    #[inline]
    pub fn is_short_of_space(&self) -> bool {
        self.resizer.retry_at().is_some() || self.space.majority.is_full
    }

    /// Keeps room for a checkpoint of this size.
    pub fn reserve_checkpoint(&mut self, size: usize) {
        self.space.checkpoint = size as u64;
    }

    /// The first position that is kept, or that will be once the last release has taken effect.
    pub fn start(&self) -> u64 {
        self.resizer.pending_release().map_or(self.space.manifest.start, |release| release.start)
    }

    /// Returns where the log could start: at the oldest segment with a live record, or at the segment of `limit` if
    /// that is older.
    ///
    /// Segments are deleted only from the front, because a later one may hold the acknowledgement of an older message.
    pub fn oldest_needed(&self, limit: u64) -> u64 {
        let (mut oldest, last) = (self.start(), limit / self.segments.size);
        for (group, is_live) in self.space.groups_from(oldest).take_while(|(at, _)| at / self.segments.size <= last) {
            oldest = group;
            if is_live && !Sabotage::ReclaimOutOfOrder.is_on() {
                break;
            }
        }
        oldest
    }

    /// Deletes everything before `start`, once all that has been appended by now is synced.
    pub fn release(&mut self, start: u64) {
        assert!((self.start()..=self.end()).contains(&start), "the log's start only moves forward, and within the log");
        match self.replication {
            Some(_) => self.propose_release(start),
            None => self.resizer.release(Release { start, after: self.end() }),
        }
    }

    pub fn is_releasing(&self) -> bool {
        self.resizer.pending_release().is_some()
            || self.writer.tail.proposals.as_ref().is_some_and(|it| it.start > self.start())
    }
}

/// Letting a backup copy the log while it is in use.
impl Log {
    /// Returns the manifest of a log that ends with the writes so far, and starts no write until [`Log::unpause`].
    ///
    /// If every shard pauses before any goes on, their copies together are as a crash would have left them.
    pub fn pause_for_copy(&mut self) -> Manifest {
        let (start, end) = (self.resizer.next_start(), self.writer.submitted());
        self.backup = Backup::paused_at(start);
        Manifest {
            start,
            synced: end,
            end: end.next_multiple_of(self.segments.size),
            replica: None,
            ..self.space.manifest
        }
    }

    pub fn unpause(&mut self) {
        self.backup.unpause();
    }

    /// Notes that the backup has copied everything before `from`. Returns false if a full disk has cancelled the
    /// backup, whose copy is then worthless.
    pub fn advance_copy(&mut self, from: u64) -> bool {
        self.backup.advance(from)
    }

    pub fn end_copy(&mut self) {
        self.backup = Backup::default();
    }

    #[inline]
    fn is_paused(&self) -> bool {
        self.backup.is_paused() && self.stage == Stage::Open
    }
}
