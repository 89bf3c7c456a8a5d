//! Decides when the log adds segments at its end and gives up segments at its start, and notices a full disk.
//!
//! It runs one job on the log's files at a time. [`Space`] says how much room is needed, and the log's owner says
//! which records are.

use std::mem;
use std::time::Duration;

use tracing::{info, warn};

use super::job::{Amendment, Work};
use super::segments::{Manifest, Resized};
use super::space::Space;
use crate::time::Time;

/// How long the log waits before it asks a full disk for a segment again.
const RETRY_AFTER: Duration = Duration::from_millis(250);

/// Whether the log has room for a publish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    Ready,
    /// Ask again after the next job is done.
    Soon,
    /// The disk is full.
    None,
}

/// A request to delete everything before a new start.
#[derive(Clone, Copy)]
pub struct Release {
    pub start: u64,
    /// The log must be synced up to this position first, since the records before it replace those that are deleted.
    pub after: u64,
}

pub struct Resizer {
    is_busy: bool,
    release: Option<Release>,
    /// The log's start once the job that is under way has ended.
    next_start: u64,
    /// The end that the log must reach for a waiting publish to fit.
    wanted_end: u64,
    /// A follower's log must reach this end, since its leader counts on that.
    pub leaders_end: u64,
    /// While the disk refuses new segments, the time at which to ask it again.
    retry_at: Option<Time>,
    /// Recovery adds the segments that a crash has left to the log's end, so a log may start with far too much room.
    may_have_surplus: bool,
}

impl Resizer {
    pub fn new(start: u64) -> Self {
        let (is_busy, release, wanted_end, leaders_end, retry_at) = Default::default();
        Self { is_busy, release, next_start: start, wanted_end, leaders_end, retry_at, may_have_surplus: true }
    }

    /// Whether a job on the log's files is under way.
    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    pub fn next_start(&self) -> u64 {
        self.next_start
    }

    #[inline]
    pub fn retry_at(&self) -> Option<Time> {
        self.retry_at
    }

    /// The release that has been asked for and has not yet taken effect.
    #[inline]
    pub fn pending_release(&self) -> Option<Release> {
        self.release
    }

    pub fn release(&mut self, release: Release) {
        self.release = Some(release);
    }

    /// Asks for the log to reach `end`, unless the disk has lately refused a segment.
    #[inline]
    pub fn grow_to(&mut self, now: Time, end: u64) -> Room {
        if self.retry_at.is_some_and(|at| now < at) {
            return Room::None;
        }
        self.wanted_end = self.wanted_end.max(end);
        Room::Soon
    }

    /// Starts the last job, which saves the manifest of a clean stop.
    pub fn close(&mut self, manifest: Manifest) -> Work {
        self.is_busy = true;
        Work::Close(manifest)
    }

    /// Starts a job that changes a copy's files, but neither adds a segment nor asks for one.
    pub fn amend(&mut self, amendment: Amendment, manifest: Manifest) -> Work {
        self.is_busy = true;
        Work::Amend(amendment, manifest)
    }

    pub fn on_amended(&mut self) {
        self.is_busy = false;
    }

    /// Asks a full disk again at once, since the time that was set for that may be by another clock.
    pub fn retry_now(&mut self) {
        self.retry_at = self.retry_at.map(|_| Time(0));
    }

    /// Starts a job if the start moves to that of `new`, or if there is too little or too much room behind `tail`.
    ///
    /// `deferred` is the size of a bookkeeping record that waits for room.
    pub fn next_resize(
        &mut self,
        now: Time,
        mut new: Manifest,
        tail: u64,
        deferred: Option<u64>,
        space: &mut Space,
    ) -> Option<Work> {
        let old = space.manifest;
        // A log takes no space until it has a record to write.
        let is_in_use = tail > 0 || deferred.is_some();
        let least = if is_in_use { space.end_for_publish(tail, deferred.unwrap_or(0)) } else { 0 }.max(self.wanted_end);
        let ahead = if least > 0 { space.ahead(tail) } else { 0 };
        let may_grow = self.retry_at.is_none_or(|at| at <= now);
        let ample = (least + ahead).max(self.leaders_end).next_multiple_of(old.segment_size);
        new.end = old.end.clamp(ample, ample + old.segment_size);
        // At any later time, the surplus could be the room that a large publish is about to use.
        let has_surplus = mem::take(&mut self.may_have_surplus) && new.end < old.end;
        if new.start == old.start && !has_surplus && !(may_grow && old.end < (least + ahead / 2).max(self.leaders_end))
        {
            return None;
        }
        // The room beyond a lowered end may not be used while its files are being removed.
        space.manifest.end = old.end.min(new.end);
        (self.is_busy, self.wanted_end, self.next_start) = (true, 0, new.start);
        Some(Work::Resize { old, new })
    }

    pub fn on_resized(&mut self, now: Time, shard: usize, Resized { manifest, refusal }: Resized, space: &mut Space) {
        assert!(self.is_busy && manifest.start == self.next_start, "this is not the resize that was under way");
        match (&refusal, self.retry_at) {
            (Some(cause), None) => {
                warn!(shard, "the log cannot grow: {cause}; free some space, or publishes are refused")
            }
            (None, Some(_)) => info!(shard, "the log can grow again"),
            _ => {}
        }
        self.retry_at = refusal.map(|_| now + RETRY_AFTER);
        self.release.take_if(|release| release.start <= manifest.start);
        space.resized(manifest);
        self.is_busy = false;
    }
}
