//! Growing at the end, and letting go at the start.

use std::time::Duration;

use tracing::{info, warn};

use super::segments::Resized;
use super::{Log, Manifest, Stage, Work};
use crate::sabotage::Sabotage;
use crate::time::Time;

/// Publishes wait while this much is not yet written, so that a slow disk costs no more memory.
const MAX_GATHERED: usize = 4 * 1024 * 1024;
/// How long a full disk is believed.
const RETRY_AFTER: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    Ready,
    /// Ask again after the next job is done.
    Soon,
    /// The disk is full.
    None,
}

impl Log {
    /// Whether a record of `size` bytes that adds to what is stored may be appended.
    #[inline]
    pub fn room_to_publish(&mut self, now: Time, size: usize) -> Room {
        let needed = self.space.end_for_publish(self.tail.end(), size as u64);
        if needed <= self.space.manifest.end && !self.owes() {
            return if self.is_backed_up() { Room::Soon } else { Room::Ready };
        }
        if self.retry_at.is_some_and(|at| now < at) {
            return Room::None;
        }
        self.wanted_end = self.wanted_end.max(needed);
        Room::Soon
    }

    /// Whether `size` bytes may be appended in order to free older ones.
    pub fn has_room_to_copy(&self, size: usize) -> bool {
        self.space.end_for_copy(self.tail.end(), size as u64) <= self.space.manifest.end && !self.is_backed_up()
    }

    #[inline]
    fn is_backed_up(&self) -> bool {
        self.tail.blocks.len() >= MAX_GATHERED
    }

    /// Whether the disk refused the last segment that was asked for.
    #[inline]
    pub fn is_short_of_space(&self) -> bool {
        self.retry_at.is_some()
    }

    /// Keeps room for a checkpoint of this size.
    pub fn reserve_checkpoint(&mut self, size: usize) {
        self.space.checkpoint = size as u64;
    }

    /// What its segments take on the disk, used or not.
    pub fn file_bytes(&self) -> u64 {
        self.space.manifest.end - self.start() / self.segment_size() * self.segment_size()
    }

    /// The first position that is kept, or will be once the last release has taken effect.
    pub fn start(&self) -> u64 {
        self.release.map_or(self.space.manifest.start, |(start, _)| start)
    }

    pub fn is_releasing(&self) -> bool {
        self.release.is_some()
    }

    pub fn segment_size(&self) -> u64 {
        self.segments.size
    }

    pub fn live_bytes(&self) -> u64 {
        self.space.live
    }

    /// Where the log could start: at the oldest segment that has a live record, and in that of `limit` at the latest.
    ///
    /// Only the oldest may go. A later one can hold the acknowledgement that keeps an older message dead.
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

    /// Gives up all before `start`, once all that is appended by now is synced.
    pub fn release(&mut self, start: u64) {
        self.release = Some((start, self.end()));
    }

    pub(super) fn next_resize(&mut self, now: Time) -> Option<Work> {
        if self.resizing {
            return None;
        }
        let (old, tail, size) = (self.space.manifest, self.tail.end(), self.segments.size);
        let mut new = Manifest { synced: self.synced, ..old };
        if let Some((start, appended)) = self.release {
            let is_being_read = self.reading.is_some_and(|position| position < start);
            if self.sync(appended) && !is_being_read && self.may_give_up(start) {
                new.start = start;
            } else if self.writing.is_none() && appended > self.synced {
                return self.next_write(now);
            }
        }
        if self.stage == Stage::Closing && new.start == old.start {
            self.resizing = self.synced == tail && self.writing.is_none();
            return self.resizing.then_some(Work::Close(new));
        }

        // A log that has never been written to takes no space.
        let owed = self.owed.front().map_or(0, |record| record.len() as u64);
        let least = if tail > 0 { self.space.end_for_publish(tail, owed) } else { 0 }.max(self.wanted_end);
        let ahead = if least > 0 { self.space.ahead(tail) } else { 0 };
        let may_grow = self.retry_at.is_none_or(|at| at <= now);
        if new.start == old.start && !(may_grow && old.end < least + ahead / 2) {
            return None;
        }
        let ample = (least + ahead).next_multiple_of(size);
        new.end = old.end.clamp(ample, ample + size);
        // The room beyond a lowered end may not be used while its files are being removed.
        self.space.manifest.end = old.end.min(new.end);
        (self.resizing, self.wanted_end, self.moving_start) = (true, 0, new.start);
        Some(Work::Resize { old, new })
    }

    pub(super) fn on_resized(&mut self, now: Time, Resized { manifest, refusal }: Resized) {
        let shard = self.segments.shard;
        match (&refusal, self.retry_at) {
            (Some(cause), None) => {
                warn!(shard, "the log cannot grow: {cause}; free some space, or publishes are refused")
            }
            (None, Some(_)) => info!(shard, "the log can grow again"),
            _ => {}
        }
        self.retry_at = refusal.map(|_| now + RETRY_AFTER);
        self.release.take_if(|(start, _)| *start <= manifest.start);
        self.space.resized(manifest);
        self.resizing = false;
    }
}
