//! Keeps an unfinished transfer on the receiver's disk, until it is renamed to its final name. All of this blocks.
//!
//! ```text
//! .corecast-<ID>.part    the file or the folder so far
//! .corecast-<ID>.state   a state file: how much of that is synced
//! ```

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::mem;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use super::checksum::Count;
use super::chunk::{Chunk, Transfer};
use super::error::writing;
use super::name::STAGED;
use super::source::{self, Found};
use super::state_file::StateFile;
use super::validator::Validator;
use super::{Flaw, TransferError, TransferId, disk};

/// The contents of a staged transfer's state file.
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
    #[prost(bool, tag = "7")]
    is_placing: bool,
}

pub struct Staging {
    pub id: TransferId,
    pub validator: Validator,
    pub ttl: Duration,
    /// How long the files had been untouched when this run resumed them.
    pub age: Duration,
    /// Whether the broker is known to have the offer's acknowledgement.
    pub is_accepted: bool,
    /// Whether some of the files may already have been moved to their final names.
    is_placing: bool,
    /// The number of the next chunk.
    pub next: u64,
    /// The value that `next` had at the last checkpoint.
    checkpointed: u64,
    subject: String,
    folder: PathBuf,
    state_file: Arc<Mutex<StateFile>>,
    file: Option<(PathBuf, File)>,
    /// The files and folders that have been written since the last checkpoint.
    unsynced: BTreeSet<PathBuf>,
}

/// The work of syncing what has been written so far. It can run on another thread while more is written.
pub struct Checkpoint {
    unsynced: BTreeSet<PathBuf>,
    state_file: Arc<Mutex<StateFile>>,
    saved: Saved,
}

fn state_file_path(folder: &Path, id: TransferId) -> PathBuf {
    folder.join(format!("{STAGED}{id}.state"))
}

/// Whether some receiver has safely written a transfer's offer into this folder.
pub fn has_offer(folder: &Path, id: TransferId) -> bool {
    StateFile::peek::<Saved>(&state_file_path(folder, id)).is_some()
}

/// Finds and locks the transfers of a subject that earlier receivers have left unfinished.
pub fn find(folder: &Path, subject: &str) -> Result<Vec<Staging>, TransferError> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).map_err(writing(folder))? {
        let name = entry.map_err(writing(folder))?.file_name();
        let id = name.to_str().and_then(|it| TransferId::parse(it.strip_prefix(STAGED)?.strip_suffix(".state")?));
        let Some((id, path)) = id.map(|id| (id, folder.join(&name))) else { continue };
        if StateFile::peek(&path).is_some_and(|saved: Saved| saved.subject != subject) {
            continue;
        }
        let age =
            path.metadata().and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok()).unwrap_or_default();
        match StateFile::take(&path).map_err(writing(&path))? {
            Some((state_file, Some(saved))) => {
                found.push(Staging { age, ..Staging::new(folder, id, state_file, saved) })
            }
            // An empty state file means that the offer was never acknowledged, or that the transfer was being
            // discarded.
            Some((state_file, None)) => Staging::new(folder, id, state_file, Saved::default()).discard()?,
            None => {}
        }
    }
    Ok(found)
}

impl Staging {
    fn new(folder: &Path, id: TransferId, state_file: StateFile, saved: Saved) -> Self {
        let Saved { subject, transfer, count, next, ttl_ms, is_accepted, is_placing } = saved;
        Self {
            id,
            validator: Validator { transfer, checksum: count.into() },
            ttl: Duration::from_millis(ttl_ms),
            age: Duration::ZERO,
            is_accepted,
            is_placing,
            next,
            checkpointed: next,
            subject,
            folder: folder.into(),
            state_file: Arc::new(Mutex::new(state_file)),
            file: None,
            unsynced: BTreeSet::new(),
        }
    }

    /// Starts to stage a transfer. Returns `None` if another receiver is at work on it in this folder.
    pub fn create(
        folder: &Path,
        subject: &str,
        id: TransferId,
        validator: Validator,
        ttl: Duration,
    ) -> Result<Option<Self>, TransferError> {
        let path = state_file_path(folder, id);
        let Some((state_file, None::<Saved>)) = StateFile::take(&path).map_err(writing(&path))? else {
            return Ok(None);
        };
        Ok(Some(Self {
            validator,
            ttl,
            subject: subject.into(),
            ..Self::new(folder, id, state_file, Saved::default())
        }))
    }

    pub fn name(&self) -> &str {
        &self.validator.transfer.name
    }

    fn part(&self) -> PathBuf {
        self.folder.join(format!("{STAGED}{}.part", self.id))
    }

    /// Reads all that an earlier run has synced, to rebuild the hash, and truncates the present file to its synced
    /// length.
    pub fn reopen(&mut self) -> Result<(), TransferError> {
        if self.is_placing {
            return Ok(());
        }
        let (saved, is_folder) = (mem::take(&mut self.validator.checksum).count, self.validator.transfer.is_folder);
        let last = saved.entry.as_ref().map_or("", |entry| &entry.path);
        for found in source::walk(&self.part()) {
            let Found { path, entry, .. } = match found {
                Err(TransferError::Read(path, cause)) if cause.kind() != io::ErrorKind::NotFound => {
                    return Err(writing(&path)(cause));
                }
                Err(_) => return Err(Flaw::Altered.of(self.name())),
                Ok(found) => found,
            };
            let (is_last, is_file) = (entry.path == last, !entry.is_folder);
            if !entry.path.is_empty() {
                self.validator.checksum.begin(entry);
            }
            if is_file {
                self.reread(&path, is_last.then_some(saved.file_bytes)).map_err(writing(&path))?;
            }
            if is_last {
                break;
            }
        }
        let Validator { transfer, checksum } = &self.validator;
        let is_intact =
            checksum.matches(&saved) && (!self.validator.has_ended() || checksum.sum(is_folder) == transfer.sha256);
        if is_intact { Ok(()) } else { Err(Flaw::Altered.of(self.name())) }
    }

    /// Adds a file to the checksum, and makes it the file that is appended to.
    fn reread(&mut self, path: &Path, most: Option<u64>) -> io::Result<()> {
        let (mut file, mut buffer) = (File::options().read(true).append(true).open(path)?, [0; 64 * 1024]);
        if let Some(most) = most {
            file.set_len(most.min(file.metadata()?.len()))?;
        }
        while let len @ 1.. = file.read(&mut buffer)? {
            self.validator.checksum.add(&buffer[..len]);
        }
        self.file = Some((path.into(), file));
        Ok(())
    }

    /// Validates and writes the next chunk.
    pub fn append(&mut self, chunk: &Chunk) -> Result<(), TransferError> {
        self.validator.check(chunk).map_err(|flaw| flaw.of(self.name()))?;
        if self.next == 0 {
            self.begin(self.part(), self.validator.transfer.is_folder, self.validator.transfer.mode)?;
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
            transfer: self.validator.transfer.clone(),
            count: self.validator.checksum.count.clone(),
            next: self.next,
            ttl_ms: self.ttl.as_millis() as u64,
            is_accepted: self.is_accepted,
            is_placing: self.is_placing,
        };
        Checkpoint { unsynced: mem::take(&mut self.unsynced), state_file: self.state_file.clone(), saved }
    }

    /// Renames a transfer that is verified and synced to its final name.
    pub fn finish(mut self, overwrite: bool) -> Result<Transfer, TransferError> {
        let (part, target, was_placing) = (self.part(), self.folder.join(self.name()), self.is_placing);
        (self.file, self.is_placing) = (None, true);
        self.checkpoint().sync()?;
        // The staged copy is already gone if an earlier run was killed just after the rename.
        if !was_placing || disk::is_taken(&part) {
            let placed = disk::place(&part, &target, overwrite);
            if let Err(TransferError::Exists(_)) = placed {
                self.is_placing = was_placing;
                self.checkpoint().sync()?;
            }
            placed?;
        }
        disk::sync(&self.folder).map_err(writing(&self.folder))?;
        self.remove_state_file().map(|()| self.validator.transfer)
    }

    /// Removes the transfer's files. If that is interrupted, the next receiver finishes it.
    pub fn discard(mut self) -> Result<(), TransferError> {
        self.file = None;
        with_state_file(&self.state_file, |state_file| state_file.clear())?;
        disk::remove(&self.part()).map_err(writing(&self.part()))?;
        self.remove_state_file()
    }

    fn remove_state_file(&self) -> Result<(), TransferError> {
        with_state_file(&self.state_file, |state_file| state_file.remove())
    }
}

impl Checkpoint {
    /// Syncs the files and then the state file. Returns the number below which all chunks are on disk.
    pub fn sync(self) -> Result<u64, TransferError> {
        disk::sync_all(&self.unsynced)?;
        with_state_file(&self.state_file, |state_file| state_file.save(&self.saved).and_then(|()| state_file.sync()))?;
        Ok(self.saved.next)
    }
}

fn with_state_file(
    state_file: &Mutex<StateFile>,
    work: impl FnOnce(&mut StateFile) -> io::Result<()>,
) -> Result<(), TransferError> {
    let mut state_file = state_file.lock().unwrap_or_else(PoisonError::into_inner);
    work(&mut state_file).map_err(writing(state_file.path()))
}
