//! Appending and committing. One write is under way at a time, while the records for the next gather.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::{Log, Place, RECORD_HEAD, Stage, Work};
use crate::time::Time;

/// How long records that nobody waits for may gather, since every write takes a block at least.
const LINGER: Duration = Duration::from_millis(20);
const LINGER_BYTES: usize = 256 * 1024;
const SMALL_WRITE: usize = 32 * 1024;
const CLEAR_AHEAD: u64 = 512 * 1024;
/// A quiet log gets an empty group after this long. That proves that the one before it was synced, so that damage to
/// it cannot be taken for a torn write.
const SEAL_AFTER: Duration = Duration::from_millis(100);

impl Log {
    /// Appends a record made of `parts`. The caller has made sure of the room.
    #[inline]
    pub fn append(&mut self, parts: &[&[u8]]) -> Place {
        let (place, group) = self.tail.append(parts);
        assert!(place.end() <= self.space.manifest.end, "a record was appended without room");
        self.space.note_group(group);
        place
    }

    /// Appends a record as soon as there is room for bookkeeping, which is nearly always now.
    ///
    /// Copies of older records may get ahead of it, so applying it twice, or late, must do no harm.
    pub fn append_in_time(&mut self, record: &[u8]) {
        if self.has_bookkeeping_room(record.len()) {
            self.append(&[record]);
        } else {
            self.owed.push_back(record.into());
        }
    }

    #[inline]
    pub fn has_bookkeeping_room(&self, size: usize) -> bool {
        !self.owes() && self.space.end_for_bookkeeping(self.tail.end(), size as u64) <= self.space.manifest.end
    }

    /// Whether a record of [`Log::append_in_time`] still waits for room.
    #[inline]
    pub fn owes(&self) -> bool {
        !self.owed.is_empty()
    }

    /// The position after the last record.
    #[inline]
    pub fn end(&self) -> u64 {
        self.tail.end()
    }

    /// Says whether all before `position` may be acknowledged. If not, that is now written without delay.
    #[inline]
    pub fn commit(&mut self, position: u64) -> bool {
        self.hurried |= position > self.tail.position;
        position <= if self.settings.sync_interval.is_some() { self.written } else { self.synced }
    }

    /// The same, and whatever the sync interval, it must be synced.
    pub fn sync(&mut self, position: u64) -> bool {
        self.must_sync |= position > self.synced;
        position <= self.synced
    }

    pub(super) fn next_write(&mut self, now: Time) -> Option<Work> {
        self.pay_what_is_owed();
        if self.writing.is_some() || self.is_paused() {
            return None;
        }
        let is_due = |at: Option<Time>| at.is_some_and(|at| at <= now);
        let must_sync = mem::take(&mut self.must_sync) || self.stage == Stage::Closing || is_due(self.sync_at);
        let (is_seal, gathered) = (is_due(self.seal_at), self.tail.blocks.len());
        if gathered > 0 {
            self.seal_at = None;
            if !(self.hurried || must_sync || gathered >= LINGER_BYTES || is_due(self.write_at)) {
                self.write_at.get_or_insert(now + LINGER);
                return None;
            }
        } else if is_seal {
            self.seal_at = None;
            if !self.has_bookkeeping_room(0) || self.stage != Stage::Open {
                return None;
            }
            let group = self.tail.start_group();
            self.space.note_group(group);
        } else if !(must_sync && self.synced < self.written) {
            return None;
        }

        let sync = must_sync || gathered == 0 || self.settings.sync_interval.is_none();
        self.sync_at = self.settings.sync_interval.filter(|_| !sync).map(|after| self.sync_at.unwrap_or(now + after));
        self.seal_at = (sync && (gathered > 0 || !is_seal)).then_some(now + SEAL_AFTER);
        (self.hurried, self.write_at) = (false, None);
        let (position, blocks) = (self.tail.position, Arc::new(self.tail.take(self.synced)));
        self.writing = Some(blocks.clone());
        let zeros =
            if self.settings.sync_interval.is_none() && gathered > 0 { self.clear_ahead(blocks.len()) } else { 0 };
        Some(Work::Write { position, blocks, zeros, sync_from: sync.then_some(self.synced) })
    }

    /// The first write to an allocated block changes the file system's journal too, which doubles the time of a small
    /// commit. So a small write that reaches such blocks clears some more, for the next ones. Gives how many bytes.
    fn clear_ahead(&mut self, len: usize) -> usize {
        let end = self.tail.position;
        if len > SMALL_WRITE || end <= self.cleared {
            return 0;
        }
        self.cleared = self.space.manifest.end.min(end + CLEAR_AHEAD.min(self.segments.size));
        (self.cleared - end) as usize
    }

    pub(super) fn on_written(&mut self, now: Time, synced: bool) {
        let blocks = self.writing.take().expect("a write was under way");
        let position = mem::replace(&mut self.written, self.tail.position);
        if synced {
            self.synced = self.written;
        }
        self.seal_at = self.seal_at.map(|_| now + SEAL_AFTER);
        if !blocks.is_empty() {
            self.cache.keep_written(position, blocks);
        }
    }

    pub(super) fn pay_what_is_owed(&mut self) {
        while let Some(record) = self.owed.pop_front() {
            let size = (RECORD_HEAD + record.len()) as u64;
            if self.space.end_for_bookkeeping(self.tail.end(), size) > self.space.manifest.end {
                return self.owed.push_front(record);
            }
            self.append(&[&record]);
            self.hurried = true;
        }
    }
}
