//! The file system calls that the log needs, as a trait, and their errors. `data_dir` and the simulator implement it.

use std::io;

/// A data directory. Paths are relative to it, and every call blocks.
///
/// Nothing is safe from a power cut until it is synced: contents and length by [`Disk::sync`], and names by
/// [`Disk::sync_dir`]. Reads and writes are of whole blocks, in aligned memory.
pub trait Disk: Send + Sync {
    /// Returns a path as an operator should see it in a message.
    fn show(&self, path: &str) -> String;
    fn free_space(&self) -> io::Result<u64>;

    fn list(&self, dir: &str) -> io::Result<Vec<String>>;
    fn make_dir(&self, dir: &str) -> io::Result<()>;
    /// Removes an empty directory.
    fn remove_dir(&self, dir: &str) -> io::Result<()>;
    fn sync_dir(&self, dir: &str) -> io::Result<()>;

    fn len(&self, file: &str) -> io::Result<u64>;
    /// Makes the file if need be, and sets aside its first `len` bytes, so that writing them needs no more space.
    fn allocate(&self, file: &str, len: u64) -> io::Result<()>;
    fn read(&self, file: &str, offset: u64, bytes: &mut [u8]) -> io::Result<()>;
    /// Reads a small file, whose length need not be whole blocks.
    fn read_whole(&self, file: &str) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.len(file)? as usize];
        self.read(file, 0, &mut bytes).map(|()| bytes)
    }
    fn write(&self, file: &str, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn sync(&self, file: &str) -> io::Result<()>;
    fn write_and_sync(&self, file: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write(file, offset, bytes).and_then(|()| self.sync(file))
    }
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, file: &str) -> io::Result<()>;
}

/// Why the stored data cannot be used. The broker stops, or does not start.
#[derive(Debug, thiserror::Error)]
pub enum DiskError {
    #[error("cannot {action} {path}: {cause}; {}", remedy(cause))]
    Io { action: &'static str, path: String, cause: io::Error },
    #[error("{0}; restore the data directory from a backup, or save the rest with `corecast repair`")]
    Damaged(Damage),
}

/// Data that was synced and has since been changed or lost.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{path} {what}")]
pub struct Damage {
    pub path: String,
    pub what: String,
}

fn remedy(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "free some space, and start again",
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => "let the broker's user write there",
        _ => "check the disk and its file system, and start again",
    }
}

impl dyn Disk + '_ {
    /// Makes a call on `path`, and names the action and the path in its error.
    pub fn attempt<T>(
        &self,
        action: &'static str,
        path: &str,
        call: impl FnOnce(&Self, &str) -> io::Result<T>,
    ) -> Result<T, DiskError> {
        call(self, path).map_err(|cause| DiskError::Io { action, path: self.show(path), cause })
    }

    /// A file's length, or `None` if there is no such file.
    pub fn find(&self, file: &str) -> Result<Option<u64>, DiskError> {
        self.attempt("read", file, |disk, file| match disk.len(file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            len => len.map(Some),
        })
    }

    /// Makes a directory if it is not there, and syncs its name. Other threads may do the same meanwhile.
    pub fn ensure_dir(&self, dir: &str) -> Result<(), DiskError> {
        if self.find(dir)?.is_none() {
            self.attempt("create", dir, |disk, dir| {
                disk.make_dir(dir).or_else(|error| disk.len(dir).map(drop).or(Err(error)))
            })?;
        }
        self.attempt("sync", ".", Disk::sync_dir)
    }

    pub fn damage(&self, path: &str, what: impl Into<String>) -> Damage {
        Damage { path: self.show(path), what: what.into() }
    }
}

impl From<Damage> for DiskError {
    fn from(damage: Damage) -> Self {
        Self::Damaged(damage)
    }
}
