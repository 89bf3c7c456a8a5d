//! Reads, writes and resizes a log's files: a manifest, and numbered segments of one size that together hold one long
//! run of bytes. Every call blocks, and the log decides when to make it.

use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::blocks::{BLOCK, Blocks};
use super::disk::{Damage, Disk, DiskError};
use super::register;
use super::replica_state::ReplicaState;

/// The directory where the files of damaged copies stay until new copies have replaced them.
pub const SET_ASIDE: &str = "damaged";

/// Says which part of that run of bytes belongs to the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    /// A random number below 2^63. Every checksum covers it, so that no block of another log passes as one of this log.
    pub salt: u64,
    pub segment_size: u64,
    /// The position of the first group.
    pub start: u64,
    /// Everything before this position was synced. After a clean stop, that is the whole log.
    pub synced: u64,
    /// The end of the last segment, which may still be empty. A copy that has no segment yet may start beyond it.
    pub end: u64,
    /// A log that is one copy of several has this.
    pub replica: Option<ReplicaState>,
}

impl Manifest {
    /// The manifest of a log that has no segments.
    pub const EMPTY: Self = Self { salt: 0, segment_size: BLOCK as u64, start: 0, synced: 0, end: 0, replica: None };

    /// Gives the manifest of a copy that has yet to hear from its leader.
    pub fn of_new_copy(id: u64) -> Self {
        Self { replica: Some(ReplicaState { id, ..ReplicaState::default() }), ..Self::EMPTY }
    }
}

/// The names and the size of one shard's segment files.
#[derive(Clone, Debug)]
pub struct Segments {
    pub dir: String,
    pub shard: usize,
    pub size: u64,
}

/// The result of [`Segments::resize`].
pub struct Resized {
    pub manifest: Manifest,
    /// The error with which the disk refused a segment, if the log ends sooner than was asked.
    pub refusal: Option<io::Error>,
}

impl Segments {
    pub fn manifest_path(dir: &str, shard: usize) -> String {
        format!("{dir}/{shard:03}.manifest")
    }

    pub fn path(&self, number: u64) -> String {
        format!("{}/{:03}-{number:012}.segment", self.dir, self.shard)
    }

    /// The shard and the number in a segment's file name.
    pub fn parse_name(name: &str) -> Option<(usize, u64)> {
        let (shard, number) = name.strip_suffix(".segment")?.split_once('-')?;
        shard.parse().ok().zip(number.parse().ok())
    }

    /// Returns the numbers of the segment files that exist, in order.
    pub fn list(&self, disk: &dyn Disk) -> Result<Vec<u64>, DiskError> {
        let names = disk.attempt("list", &self.dir, Disk::list)?;
        let own = names.iter().filter_map(|name| Self::parse_name(name)).filter(|&(shard, _)| shard == self.shard);
        let mut numbers: Vec<_> = own.map(|(_, number)| number).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }

    pub fn damage(&self, disk: &dyn Disk, position: u64, what: &str) -> Damage {
        disk.damage(&self.path(position / self.size), format!("{what} at offset {}", position % self.size))
    }

    /// Splits a range of positions at the ends of segments. Yields each piece's file, its offset there, and its place
    /// within the range.
    fn pieces(&self, range: Range<u64>) -> impl Iterator<Item = (String, u64, Range<usize>)> {
        let end = if range.is_empty() { 0 } else { range.end.div_ceil(self.size) };
        (range.start / self.size..end).map(move |number| {
            let (from, to) = (range.start.max(number * self.size), range.end.min((number + 1) * self.size));
            (self.path(number), from % self.size, (from - range.start) as usize..(to - range.start) as usize)
        })
    }

    pub fn read(&self, disk: &dyn Disk, range: Range<u64>) -> Result<Blocks, DiskError> {
        let mut blocks = Blocks::zeroed((range.end - range.start) as usize);
        self.read_into(disk, range.start, &mut blocks).map(|()| blocks)
    }

    pub fn read_into(&self, disk: &dyn Disk, position: u64, blocks: &mut [u8]) -> Result<(), DiskError> {
        self.pieces(position..position + blocks.len() as u64).try_for_each(|(path, offset, part)| {
            disk.attempt("read", &path, |disk, path| disk.read(path, offset, &mut blocks[part]))
        })
    }

    pub fn write(&self, disk: &dyn Disk, position: u64, blocks: &[u8]) -> Result<(), DiskError> {
        self.pieces(position..position + blocks.len() as u64).try_for_each(|(path, offset, part)| {
            disk.attempt("write", &path, |disk, path| disk.write(path, offset, &blocks[part]))
        })
    }

    pub fn write_and_sync(&self, disk: &dyn Disk, position: u64, blocks: &[u8]) -> Result<(), DiskError> {
        self.pieces(position..position + blocks.len() as u64).try_for_each(|(path, offset, part)| {
            disk.attempt("write and sync", &path, |disk, path| disk.write_and_sync(path, offset, &blocks[part]))
        })
    }

    pub fn sync(&self, disk: &dyn Disk, range: Range<u64>) -> Result<(), DiskError> {
        self.pieces(range).try_for_each(|(path, ..)| disk.attempt("sync", &path, Disk::sync))
    }

    pub fn save(&self, disk: &dyn Disk, manifest: &Manifest) -> Result<(), DiskError> {
        register::update(disk, &Self::manifest_path(&self.dir, self.shard), manifest)
    }

    /// Zeroes the heads of groups, so that no recovery finds them again.
    pub fn erase_heads(&self, disk: &dyn Disk, heads: &[u64]) -> Result<(), DiskError> {
        heads.chunk_by(|a, b| a / self.size == b / self.size).try_for_each(|heads| {
            heads.iter().try_for_each(|&head| self.write(disk, head, &Blocks::zeroed(BLOCK)))?;
            self.sync(disk, heads[0]..heads[0] + 1)
        })
    }

    /// Ends a copy's log at `manifest.synced`. With no `heads` to erase, it removes all the segments instead.
    ///
    /// The manifest has the cut for as long as that takes. Otherwise a crash could bring back groups, whose CRCs are good.
    pub fn cut(&self, disk: &dyn Disk, manifest: &Manifest, heads: Option<&[u64]>) -> Result<(), DiskError> {
        let replica = manifest.replica.map(|replica| ReplicaState { cut: Some(manifest.synced), ..replica });
        self.save(disk, &Manifest { replica, ..*manifest })?;
        match heads {
            Some(heads) => self.erase_heads(disk, heads)?,
            None => self.remove_segments(disk)?,
        }
        self.save(disk, manifest)
    }

    fn remove_segments(&self, disk: &dyn Disk) -> Result<(), DiskError> {
        self.list(disk)?.into_iter().try_for_each(|it| disk.attempt("remove", &self.path(it), Disk::remove))?;
        disk.attempt("sync", &self.dir, Disk::sync_dir)
    }

    /// Moves any files of the log to [`SET_ASIDE`], and gives it the manifest `new`.
    ///
    /// The old manifest goes first, so that after a crash the log is still found to be lost.
    pub fn replace(&self, disk: &dyn Disk, new: &Manifest) -> Result<(), DiskError> {
        let manifest = Self::manifest_path(&self.dir, self.shard);
        let segments = Vec::from_iter(self.list(disk)?.into_iter().map(|number| self.path(number)));
        for paths in [Vec::from_iter(disk.find(&manifest)?.map(|_| manifest.clone())), segments] {
            if !paths.is_empty() {
                disk.ensure_dir(SET_ASIDE)?;
                for path in &paths {
                    disk.attempt("move", path, |disk, path| {
                        disk.rename(path, &path.replacen(&self.dir, SET_ASIDE, 1))
                    })?;
                }
                [SET_ASIDE, &self.dir].into_iter().try_for_each(|dir| disk.attempt("sync", dir, Disk::sync_dir))?;
            }
        }
        register::create(disk, &manifest, new)?;
        disk.attempt("sync", &self.dir, Disk::sync_dir)
    }

    /// Removes what [`Segments::replace`] has kept of this log.
    pub fn remove_set_aside(&self, disk: &dyn Disk) -> Result<(), DiskError> {
        let manifest = Self::manifest_path(SET_ASIDE, self.shard);
        if disk.find(&manifest)?.is_some() {
            disk.attempt("remove", &manifest, Disk::remove)?;
        }
        let aside = Self { dir: SET_ASIDE.into(), ..*self };
        disk.find(SET_ASIDE)?.map_or(Ok(()), |_| aside.remove_segments(disk))
    }

    /// Moves the log's start and end. The manifest names a file only while that file is whole and its name is synced.
    ///
    /// Files that leave the log are renamed to become its new segments. That needs no free space, and overwriting old
    /// blocks syncs faster.
    pub fn resize(&self, disk: &dyn Disk, old: Manifest, new: Manifest) -> Result<Resized, DiskError> {
        let mut manifest = Manifest { end: old.end.min(new.end), ..new };
        let numbers = |from: u64, to: u64| from / self.size..to / self.size;
        let mut unused: Vec<_> = numbers(old.start, new.start).chain(numbers(new.end, old.end)).collect();
        // A vote counts as saved once this job has ended, also if the disk refuses every segment.
        if !unused.is_empty() || manifest.replica != old.replica {
            self.save(disk, &manifest)?;
        }
        let mut refusal = None;
        for number in numbers(old.end, new.end) {
            let path = self.path(number);
            if let Some(spare) = unused.pop() {
                disk.attempt("rename", &self.path(spare), |disk, spare| disk.rename(spare, &path))?;
            } else if let Err(cause) = disk.allocate(&path, self.size).and_then(|()| disk.sync(&path)) {
                // Whatever this leaves behind is outside the manifest, and is dealt with at the next start.
                _ = disk.remove(&path);
                refusal = Some(cause);
                break;
            }
            manifest.end += self.size;
        }
        if manifest.end > old.end {
            disk.attempt("sync", &self.dir, Disk::sync_dir)?;
            self.save(disk, &manifest)?;
        }
        unused.iter().try_for_each(|&number| disk.attempt("remove", &self.path(number), Disk::remove))?;
        // Otherwise a power cut could bring back every file that has been removed since the log last grew.
        if !unused.is_empty() {
            disk.attempt("sync", &self.dir, Disk::sync_dir)?;
        }
        Ok(Resized { manifest, refusal })
    }
}
