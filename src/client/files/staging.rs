//! A transfer on the receiver's disk, until it has its name. All of this blocks.
//!
//! ```text
//! .corecast-<ID>.part    the file or the folder so far
//! .corecast-<ID>.state   a bookmark: how much of that is synced
//! ```

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::mem;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::bookmark::Bookmark;
use super::checker::Checker;
use super::chunk::{Chunk, Transfer};
use super::error::writing;
use super::name::STAGED;
use super::tally::Count;
use super::{TransferError, TransferId, disk};

/// What the bookmark says.
#[derive(Clone, PartialEq, prost::Message)]
struct Saved {
    #[prost(string, tag = "1")]
    subject: String,
    #[prost(message, required, tag = "2")]
    transfer: Transfer,
    #[prost(message, required, tag = "3")]
    count: Count,
    #[prost(uint64, tag = "4")]
    next: u64,
    #[prost(uint64, tag = "5")]
    ttl_ms: u64,
    #[prost(bool, tag = "6")]
    is_accepted: bool,
}

pub struct Staging {
    pub id: TransferId,
    pub checker: Checker,
    pub ttl: Duration,
    /// How long it had lain here untouched when it was taken up.
    pub age: Duration,
    /// Whether the broker is known to have the offer's acknowledgement.
    pub is_accepted: bool,
    /// The number of the next chunk, and what that was at the last checkpoint.
    pub next: u64,
    checkpointed: u64,
    subject: String,
    folder: PathBuf,
    bookmark: Arc<Mutex<Bookmark>>,
    file: Option<(PathBuf, File)>,
    /// The files and folders that have been written since then.
    unsynced: BTreeSet<PathBuf>,
}

/// Makes what has been written safe, while more is written.
pub struct Checkpoint {
    unsynced: BTreeSet<PathBuf>,
    bookmark: Arc<Mutex<Bookmark>>,
    saved: Saved,
}

fn bookmark_path(folder: &Path, id: TransferId) -> PathBuf {
    folder.join(format!("{STAGED}{id}.state"))
}

/// Whether some receiver has safely written a transfer's offer into this folder.
pub fn has_offer(folder: &Path, id: TransferId) -> bool {
    Bookmark::peek::<Saved>(&bookmark_path(folder, id)).is_some()
}

/// Takes up the transfers of a subject that earlier receivers have left.
pub fn find(folder: &Path, subject: &str) -> Result<Vec<Staging>, TransferError> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).map_err(writing(folder))? {
        let name = entry.map_err(writing(folder))?.file_name();
        let id = name.to_str().and_then(|it| TransferId::parse(it.strip_prefix(STAGED)?.strip_suffix(".state")?));
        let Some((id, path)) = id.map(|id| (id, folder.join(&name))) else { continue };
        if Bookmark::peek(&path).is_some_and(|saved: Saved| saved.subject != subject) {
            continue;
        }
        let age =
            path.metadata().and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok()).unwrap_or_default();
        match Bookmark::take(&path).map_err(writing(&path))? {
            Some((bookmark, Some(saved))) => found.push(Staging { age, ..Staging::new(folder, id, bookmark, saved) }),
            // Its offer was never acknowledged.
            Some((bookmark, None)) => Staging::new(folder, id, bookmark, Saved::default()).discard()?,
            None => {}
        }
    }
    Ok(found)
}

impl Staging {
    fn new(folder: &Path, id: TransferId, bookmark: Bookmark, saved: Saved) -> Self {
        let Saved { subject, transfer, count, next, ttl_ms, is_accepted } = saved;
        Self {
            id,
            checker: Checker { transfer, tally: count.into() },
            ttl: Duration::from_millis(ttl_ms),
            age: Duration::ZERO,
            is_accepted,
            next,
            checkpointed: next,
            subject,
            folder: folder.into(),
            bookmark: Arc::new(Mutex::new(bookmark)),
            file: None,
            unsynced: BTreeSet::new(),
        }
    }

    /// `None` if another receiver is at work on the transfer in this folder.
    pub fn create(
        folder: &Path,
        subject: &str,
        id: TransferId,
        checker: Checker,
        ttl: Duration,
    ) -> Result<Option<Self>, TransferError> {
        let path = bookmark_path(folder, id);
        let Some((bookmark, None::<Saved>)) = Bookmark::take(&path).map_err(writing(&path))? else { return Ok(None) };
        Ok(Some(Self { checker, ttl, subject: subject.into(), ..Self::new(folder, id, bookmark, Saved::default()) }))
    }

    pub fn name(&self) -> &str {
        &self.checker.transfer.name
    }

    fn part(&self) -> PathBuf {
        self.folder.join(format!("{STAGED}{}.part", self.id))
    }

    /// Cuts the present file back to what was synced, and reads that for its hash.
    pub fn reopen(&mut self) -> Result<(), TransferError> {
        let Count { entry, file_bytes, .. } = &self.checker.tally.count;
        let path = match entry {
            Some(entry) if !entry.is_folder => self.part().join(&entry.path),
            None if !self.checker.transfer.is_folder => self.part(),
            _ => return Ok(()),
        };
        // If the file was cut or removed meanwhile, the hash will say so.
        let mut file = File::options().read(true).append(true).create(true).open(&path).map_err(writing(&path))?;
        file.set_len(*file_bytes).map_err(writing(&path))?;
        let mut buffer = vec![0; 128 * 1024];
        while let len @ 1.. = file.read(&mut buffer).map_err(writing(&path))? {
            self.checker.tally.hash.update(&buffer[..len]);
        }
        self.file = Some((path, file));
        Ok(())
    }

    /// Takes the next chunk.
    pub fn append(&mut self, chunk: &Chunk) -> Result<(), TransferError> {
        self.checker.check(chunk).map_err(|flaw| flaw.of(self.name()))?;
        if self.next == 0 {
            self.begin(self.part(), self.checker.transfer.is_folder, self.checker.transfer.mode)?;
        }
        for piece in &chunk.data {
            if let Some(entry) = &piece.entry {
                self.begin(self.part().join(&entry.path), entry.is_folder, entry.mode)?;
            }
            if let Some((path, file)) = &mut self.file {
                file.write_all(&piece.content).map_err(writing(path))?;
                self.unsynced.insert(path.clone());
            }
        }
        self.next += 1;
        Ok(())
    }

    fn begin(&mut self, path: PathBuf, is_folder: bool, mode: u32) -> Result<(), TransferError> {
        self.unsynced.extend(path.ancestors().take(2).map(PathBuf::from));
        self.file = disk::create(&path, is_folder, mode).map_err(writing(&path))?.map(|file| (path, file));
        Ok(())
    }

    /// How many chunks no checkpoint covers.
    pub fn uncovered(&self) -> u64 {
        self.next - self.checkpointed
    }

    pub fn checkpoint(&mut self) -> Checkpoint {
        self.checkpointed = self.next;
        let saved = Saved {
            subject: self.subject.clone(),
            transfer: self.checker.transfer.clone(),
            count: self.checker.tally.count.clone(),
            next: self.next,
            ttl_ms: self.ttl.as_millis() as u64,
            is_accepted: self.is_accepted,
        };
        Checkpoint { unsynced: mem::take(&mut self.unsynced), bookmark: self.bookmark.clone(), saved }
    }

    /// Gives a transfer that is verified and synced its name.
    pub fn finish(mut self, overwrite: bool) -> Result<Transfer, TransferError> {
        let (part, target) = (self.part(), self.folder.join(self.name()));
        self.file = None;
        // It is gone if an earlier run was killed just behind this.
        if part.try_exists().map_err(writing(&part))? {
            disk::place(&part, &target, overwrite)?;
        }
        disk::sync(&self.folder).map_err(writing(&self.folder))?;
        self.remove_bookmark().map(|()| self.checker.transfer)
    }

    pub fn discard(mut self) -> Result<(), TransferError> {
        let part = self.part();
        self.file = None;
        // A bookmark that outlasts its part must not pass for that of a finished transfer.
        if self.checker.has_ended() {
            self.remove_bookmark()?;
            return disk::remove(&part).map_err(writing(&part));
        }
        disk::remove(&part).map_err(writing(&part))?;
        self.remove_bookmark()
    }

    fn remove_bookmark(&self) -> Result<(), TransferError> {
        with_bookmark(&self.bookmark, |bookmark| bookmark.remove())
    }
}

impl Checkpoint {
    /// Gives the number below which all chunks are safe.
    pub fn make_safe(self) -> Result<u64, TransferError> {
        disk::sync_all(&self.unsynced)?;
        with_bookmark(&self.bookmark, |bookmark| bookmark.save(&self.saved).and_then(|()| bookmark.sync()))?;
        Ok(self.saved.next)
    }
}

fn with_bookmark(
    bookmark: &Mutex<Bookmark>,
    work: impl FnOnce(&mut Bookmark) -> io::Result<()>,
) -> Result<(), TransferError> {
    let mut bookmark = bookmark.lock().unwrap_or_else(PoisonError::into_inner);
    work(&mut bookmark).map_err(writing(bookmark.path()))
}
