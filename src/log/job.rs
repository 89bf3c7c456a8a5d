//! The blocking work that a log hands to other threads, and the results that come back. The shard owns those threads.

use std::ops::Range;
use std::sync::Arc;

use super::blocks::Blocks;
use super::disk::{Disk, DiskError};
use super::segments::{Manifest, Resized, Segments};
use crate::sabotage::Sabotage;

pub struct Job {
    pub(super) segments: Arc<Segments>,
    pub(super) work: Work,
}

pub(super) enum Work {
    /// Writes the blocks and then `zeros` zero bytes. With `sync_from`, everything from that position on is then
    /// synced.
    Write {
        position: u64,
        blocks: Arc<Blocks>,
        zeros: usize,
        sync_from: Option<u64>,
    },
    Read(Vec<Range<u64>>),
    Resize {
        old: Manifest,
        new: Manifest,
    },
    /// Changes the files of a log that is one copy of several, and then has this manifest.
    Amend(Amendment, Manifest),
    /// Saves the manifest of a clean stop.
    Close(Manifest),
    /// Fails with an error, because a record that was read back is not what was written.
    Fail {
        position: u64,
    },
}

pub(super) enum Amendment {
    /// Only the manifest changes.
    Save,
    /// The log loses the groups at these positions, which are its last.
    Cut(Vec<u64>),
    /// The log loses all its segments.
    Empty,
    /// The log's files are set aside.
    Replace,
    RemoveSetAside,
}

/// A log has at most one job in each lane. The lanes may run side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Write,
    Read,
    Files,
    /// This lane and the next are for the files that a log's owner keeps beside it.
    Archive,
    Replay,
    /// This lane copies those files from and to other nodes.
    Copy,
}

/// The result of a [`Job`], to be given back to the log.
pub struct Done(pub(super) JobResult);

pub(super) enum JobResult {
    Written { synced: bool },
    Read(Vec<(u64, Blocks)>),
    Resized(Resized),
    Amended(Manifest),
    Closed,
}

impl Job {
    pub fn lane(&self) -> Lane {
        match self.work {
            Work::Write { .. } => Lane::Write,
            Work::Read(_) | Work::Fail { .. } => Lane::Read,
            Work::Resize { .. } | Work::Amend(..) | Work::Close(_) => Lane::Files,
        }
    }

    pub fn syncs(&self) -> bool {
        matches!(self.work, Work::Write { sync_from: Some(_), .. })
    }

    /// Does the work. After an error the log must not be used again, since a sync that has failed once may falsely
    /// succeed on a retry.
    pub fn run(self, disk: &dyn Disk) -> Result<Done, DiskError> {
        let segments = &self.segments;
        Ok(Done(match self.work {
            Work::Write { position, blocks, zeros, sync_from } => {
                let (end, sync_from_here) =
                    (position + blocks.len() as u64, sync_from.filter(|_| !Sabotage::SkipSync.is_on()));
                if zeros == 0 && sync_from_here == Some(position) {
                    segments.write_and_sync(disk, position, &blocks)?;
                } else {
                    segments.write(disk, position, &blocks)?;
                    segments.write(disk, end, &Blocks::zeroed(zeros))?;
                    sync_from_here.map_or(Ok(()), |from| segments.sync(disk, from..end + zeros as u64))?;
                }
                JobResult::Written { synced: sync_from.is_some() }
            }
            Work::Read(ranges) => {
                let read = |range: Range<u64>| Ok((range.start, segments.read(disk, range)?));
                JobResult::Read(ranges.into_iter().map(read).collect::<Result<_, DiskError>>()?)
            }
            Work::Resize { old, new } => JobResult::Resized(segments.resize(disk, old, new)?),
            Work::Amend(amendment, manifest) => {
                match amendment {
                    Amendment::Save => segments.save(disk, &manifest),
                    Amendment::Cut(heads) => segments.cut(disk, &manifest, Some(&heads)),
                    Amendment::Empty => segments.cut(disk, &manifest, None),
                    Amendment::Replace => segments.replace(disk, &manifest),
                    Amendment::RemoveSetAside => segments.remove_set_aside(disk),
                }?;
                JobResult::Amended(manifest)
            }
            Work::Close(manifest) => segments.save(disk, &manifest).map(|()| JobResult::Closed)?,
            Work::Fail { position } => return Err(segments.damage(disk, position, "has a damaged record").into()),
        }))
    }
}
