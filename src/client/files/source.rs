//! Reads a file or a folder for sending, and notices if it changes meanwhile. All of this blocks.

use std::fs::{File, Metadata};
use std::io::Read;
use std::path::{Path, PathBuf};

use ring::digest::{Context, SHA256};
use walkdir::WalkDir;

use super::chunk::{Chunk, Entry, Transfer};
use super::chunker::Chunker;
use super::error::reading;
use super::{TransferError, name};

pub struct Source {
    path: PathBuf,
    /// The transfer's description, without its name.
    pub transfer: Transfer,
    /// A hash that changes once anything in the source has been written, added or removed.
    pub fingerprint: Vec<u8>,
}

pub struct Found {
    pub path: PathBuf,
    /// The entry for the transfer. Its path is empty for the source itself.
    pub entry: Entry,
    about: Metadata,
}

impl Source {
    /// Walks the whole source, so that anything which cannot be sent is an error before the first chunk leaves.
    pub fn scan(path: &Path) -> Result<Self, TransferError> {
        let (mut transfer, mut size, mut hash) = (Transfer::default(), 0, Context::new(&SHA256));
        for found in walk(path) {
            let Found { entry, about, .. } = found?;
            if entry.path.is_empty() {
                (transfer.is_folder, transfer.mode) = (entry.is_folder, entry.mode);
            }
            size += if entry.is_folder { 0 } else { about.len() };
            let stamp = (!entry.is_folder).then(|| (about.len(), about.modified().ok(), identity(&about)));
            hash.update(format!("{entry:?}{stamp:?}").as_bytes());
        }
        transfer.size = Some(size);
        Ok(Self { path: path.into(), transfer, fingerprint: hash.finish().as_ref().into() })
    }

    /// Gives each chunk to `send`, for as long as that returns true. The last chunk comes only if the source has not
    /// changed.
    pub fn read(&self, chunker: Chunker, send: impl FnMut(Chunk) -> bool) -> Result<(), TransferError> {
        self.cut(chunker, send).map_err(|error| match error {
            TransferError::Read(path, cause) if cause.kind() != std::io::ErrorKind::NotFound => {
                TransferError::Read(path, cause)
            }
            // The first walk found no such fault, so the source has changed since.
            _ => TransferError::Changed(self.path.clone()),
        })
    }

    fn cut(&self, mut chunker: Chunker, mut send: impl FnMut(Chunk) -> bool) -> Result<(), TransferError> {
        let changed = || TransferError::Changed(self.path.clone());
        for found in walk(&self.path) {
            let Found { path, entry, about } = found?;
            let is_folder = entry.is_folder;
            if !entry.path.is_empty() && !chunker.begin(entry).is_none_or(&mut send) {
                return Ok(());
            }
            if is_folder {
                continue;
            }
            let (mut file, mut left) = (File::open(&path).map_err(reading(&path))?, about.len());
            while left > 0 {
                let len = left.min(chunker.room() as u64);
                let mut content = Vec::with_capacity(len as usize);
                if (file.by_ref().take(len).read_to_end(&mut content).map_err(reading(&path))? as u64) < len {
                    return Err(changed());
                }
                left -= len;
                if !chunker.add(content.into()).is_none_or(&mut send) {
                    return Ok(());
                }
            }
            if file.read(&mut [0]).map_err(reading(&path))? > 0 {
                return Err(changed());
            }
        }
        if Self::scan(&self.path).ok().is_none_or(|now| now.fingerprint != self.fingerprint) {
            return Err(changed());
        }
        send(chunker.finish());
        Ok(())
    }
}

/// Yields the source itself, and then its entries in order. A link to a file counts as that file.
pub fn walk(root: &Path) -> impl Iterator<Item = Result<Found, TransferError>> {
    WalkDir::new(root).sort_by_file_name().into_iter().map(move |found| {
        let found = found.map_err(|error| {
            let path = error.path().unwrap_or(root).to_owned();
            TransferError::Read(path, error.into_io_error().unwrap_or_else(|| std::io::ErrorKind::Other.into()))
        })?;
        let (path, is_root) = (found.path().to_owned(), found.depth() == 0);
        let about = path.metadata().map_err(reading(&path))?;
        let unsendable = |why| TransferError::Unsendable(path.clone(), why);
        if !(about.is_file() || about.is_dir() && (is_root || !found.path_is_symlink())) {
            return Err(unsendable("it is a link to a folder, or a special file; send a tar archive of the whole"));
        }
        let names: Option<Vec<_>> = path.strip_prefix(root).unwrap_or(&path).iter().map(|it| it.to_str()).collect();
        let within = names.ok_or_else(|| unsendable("its name is not UTF-8; rename it"))?.join("/");
        if !is_root {
            name::check_path(&within).map_err(unsendable)?;
        }
        Ok(Found { entry: Entry { path: within, is_folder: about.is_dir(), mode: mode(&about) }, path, about })
    })
}

#[cfg(unix)]
fn mode(about: &Metadata) -> u32 {
    std::os::unix::fs::MetadataExt::mode(about) & 0o777
}

/// Returns the inode and its change time, which reveal a write even if the writer restores the modification time.
#[cfg(unix)]
fn identity(about: &Metadata) -> (u64, i64, i64) {
    use std::os::unix::fs::MetadataExt;
    (about.ino(), about.ctime(), about.ctime_nsec())
}

#[cfg(not(unix))]
fn mode(_: &Metadata) -> u32 {
    0
}

#[cfg(not(unix))]
fn identity(_: &Metadata) {}
