//! A shard's append-only log of records, with group commit.
//!
//! [`Log`] does no I/O and reads no clock. It hands out [`Job`]s, which block, and takes their results. It knows
//! where records are and which are live, and nothing of what they say.

mod blocks;
mod cache;
mod copying;
mod disk;
pub mod format;
mod job;
mod reading;
mod recovery;
pub mod register;
mod segments;
mod sizing;
mod space;
mod tail;
mod window;
mod writing;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

pub use blocks::{BLOCK, Blocks};
use cache::Cache;
pub use disk::{Damage, Disk, DiskError};
pub use format::RECORD_HEAD;
pub use job::{Done, Job, Lane};
use job::{Outcome, Work};
pub use reading::{Cursor, Step};
pub use recovery::{Ending, Found, Recovery};
pub use segments::{Manifest, Segments};
pub use sizing::Room;
use space::Space;
use tail::Tail;

use crate::time::Time;

/// Where a record is, and its size with its head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub position: u64,
    pub size: u32,
}

impl Place {
    #[inline]
    pub fn end(self) -> u64 {
        self.position + u64::from(self.size)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// If set, a record counts as committed once it is written, and is synced within this time.
    pub sync_interval: Option<Duration>,
    pub cache_bytes: usize,
}

pub struct Log {
    segments: Arc<Segments>,
    settings: Settings,
    space: Space,
    tail: Tail,
    cache: Cache,
    /// Bookkeeping that found no room, oldest first.
    owed: VecDeque<Box<[u8]>>,

    /// The write that is under way. It starts at `written`.
    writing: Option<Arc<Blocks>>,
    written: u64,
    synced: u64,
    /// The blocks before this have been written to, if only with zeros.
    cleared: u64,
    /// Someone waits for what is in the tail, or waits for it to be synced whatever the interval.
    hurried: bool,
    must_sync: bool,
    write_at: Option<Time>,
    sync_at: Option<Time>,
    seal_at: Option<Time>,

    /// The lowest position of the read that is under way.
    reading: Option<u64>,
    damaged_at: Option<u64>,

    resizing: bool,
    /// A new start, and the position that must be synced before it takes effect.
    release: Option<(u64, u64)>,
    /// The start, once the resizing that is under way has ended.
    moving_start: u64,
    hold: Option<copying::Hold>,
    /// The end that a waiting record needs.
    wanted_end: u64,
    /// Set while the disk refuses new segments: when to ask again.
    retry_at: Option<Time>,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Open,
    Closing,
    Closed,
}

impl Log {
    /// A log that is about to be recovered. An empty one is ready for use.
    pub fn new(dir: &str, shard: usize, manifest: Manifest, settings: Settings) -> Self {
        let Manifest { salt, segment_size, start, .. } = manifest;
        Self {
            segments: Arc::new(Segments { dir: dir.into(), shard, size: segment_size }),
            settings,
            space: Space::new(manifest),
            tail: Tail::new(salt, segment_size, start),
            cache: Cache::new(settings.cache_bytes),
            owed: VecDeque::new(),
            writing: None,
            written: start,
            synced: start,
            cleared: start,
            hurried: false,
            must_sync: false,
            write_at: None,
            sync_at: None,
            seal_at: None,
            reading: None,
            damaged_at: None,
            resizing: false,
            release: None,
            moving_start: start,
            hold: None,
            wanted_end: 0,
            retry_at: None,
            stage: Stage::Open,
        }
    }

    /// Takes note of a group that recovery has found, ahead of its records.
    pub fn recover_group(&mut self, position: u64) {
        self.space.note_group(position);
    }

    /// Goes on from where recovery ended.
    pub fn resume(&mut self, ending: &Ending) {
        (self.tail.position, self.written, self.synced) = (ending.position, ending.position, ending.position);
        self.space.manifest = ending.manifest;
    }

    /// Counts a record as live, which keeps its segment.
    #[inline]
    pub fn hold(&mut self, place: Place) {
        self.space.hold(place);
    }

    #[inline]
    pub fn let_go(&mut self, place: Place) {
        self.space.let_go(place);
    }

    /// The next piece of blocking work. Run it, on another thread, and give the result to [`Log::done`].
    pub fn next_job(&mut self, now: Time) -> Option<Job> {
        if self.stage == Stage::Closed {
            return None;
        }
        let work = self.next_write(now).or_else(|| self.next_read()).or_else(|| self.next_resize(now))?;
        Some(Job { segments: self.segments.clone(), work })
    }

    pub fn done(&mut self, now: Time, done: Done) {
        match done.0 {
            Outcome::Written { synced } => self.on_written(now, synced),
            Outcome::Read(extents) => {
                self.reading = None;
                self.cache.keep_read(extents);
            }
            Outcome::Resized(resized) => {
                self.on_resized(now, resized);
                self.pay_what_is_owed();
            }
            Outcome::Closed => self.stage = Stage::Closed,
        }
    }

    /// When [`Log::next_job`] may have something new, if nothing else happens.
    pub fn next_deadline(&self) -> Option<Time> {
        let writes = [self.write_at, self.sync_at, self.seal_at]
            .into_iter()
            .filter(|_| self.writing.is_none() && !self.is_paused());
        writes.chain([self.retry_at.filter(|_| self.owes() && !self.resizing)]).flatten().min()
    }

    /// Syncs all that is appended, and marks a clean stop.
    pub fn close(&mut self) {
        if self.stage == Stage::Open {
            self.stage = Stage::Closing;
        }
    }

    pub fn is_closed(&self) -> bool {
        self.stage == Stage::Closed
    }
}
