//! Implements [`Disk`] on a real file system, and locks the directory against a second process. What the files hold is
//! left to the callers.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::io::Errno;

use super::state::State;
use super::{DataDirError, landing};
use crate::log::Disk;
use crate::patience::while_busy;

/// The mode of new files: the broker's user may write them, and its group may read them for backups.
const FILE_MODE: u32 = 0o640;

/// A data directory. A file is opened for each call, which costs a few microseconds, so a log of any length needs no
/// descriptors.
pub struct Files {
    root: PathBuf,
    _lock: File,
    /// Whether direct I/O is in use. It leaves the page cache to others, and after a failed sync reads what the disk
    /// really has.
    is_direct: AtomicBool,
}

impl Files {
    pub const LOCK: &str = "lock";

    /// Opens and locks the directory, and makes it first if it does not exist.
    pub fn create(path: &Path) -> Result<Self, DataDirError> {
        let failed = |error| DataDirError::Unusable(path.into(), error);
        let new: Vec<_> = path.ancestors().take_while(|dir| !dir.as_os_str().is_empty() && !dir.exists()).collect();
        // Only the owner may enter the directory, since it holds every message and the hashes of passwords.
        fs::DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(failed)?;
        for dir in new {
            File::open(dir.join("..")).and_then(|parent| parent.sync_all()).map_err(failed)?;
        }
        landing::recover(path)?;
        // A later release's directory must not even gain a lock file.
        if let Err(newer @ DataDirError::Newer(..)) = State::read(&Self::unlocked(path)?) {
            return Err(newer);
        }
        Self::lock(path, File::options().create(true).append(true).open(path.join(Self::LOCK)).map_err(failed)?)
    }

    /// Opens and locks a directory that exists, and changes no data in it.
    pub fn open(path: &Path) -> Result<Self, DataDirError> {
        landing::recover(path)?;
        // A copy of a directory may have been made without its lock file.
        match File::open(path.join(Self::LOCK)).or_else(|_| File::open(path)) {
            Ok(lock) => Self::lock(path, lock),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(DataDirError::Absent(path.into())),
            Err(error) => Err(DataDirError::Unusable(path.into(), error)),
        }
    }

    /// Opens the directory without its lock, to read `state`, which is safe while a broker runs.
    pub(super) fn unlocked(path: &Path) -> Result<Self, DataDirError> {
        let dir = File::open(path).map_err(|error| DataDirError::Unusable(path.into(), error))?;
        Ok(Self { root: path.into(), _lock: dir, is_direct: AtomicBool::new(true) })
    }

    /// Returns whether the file system has accepted direct I/O so far.
    pub(super) fn is_direct(&self) -> bool {
        self.is_direct.load(Relaxed)
    }

    fn lock(path: &Path, lock: File) -> Result<Self, DataDirError> {
        let is_busy = |error: &io::Error| error.kind() == io::ErrorKind::WouldBlock;
        match while_busy(is_busy, || Ok(lock.try_lock()?)) {
            Ok(()) => Ok(Self { root: path.into(), _lock: lock, is_direct: AtomicBool::new(true) }),
            Err(error) if is_busy(&error) => Err(DataDirError::Locked(path.into())),
            Err(error) => Err(DataDirError::Unusable(path.into(), error)),
        }
    }

    fn file(&self, path: &str, options: &OpenOptions) -> io::Result<File> {
        // A flood of connections can take the last descriptors for a moment.
        let is_busy = |error: &io::Error| matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE));
        while_busy(is_busy, || options.open(self.root.join(path)))
    }

    fn transfer<T>(
        &self,
        path: &str,
        options: &mut OpenOptions,
        mut call: impl FnMut(File) -> io::Result<T>,
    ) -> io::Result<T> {
        if self.is_direct.load(Relaxed) {
            match self.file(path, options.clone().custom_flags(libc::O_DIRECT)).and_then(&mut call) {
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => self.is_direct.store(false, Relaxed),
                result => return result,
            }
        }
        self.file(path, options).and_then(call)
    }
}

impl Disk for Files {
    fn show(&self, path: &str) -> String {
        format!("{:?}", self.root.join(path).components().collect::<PathBuf>())
    }

    fn free_space(&self) -> io::Result<u64> {
        Ok(statvfs(&self.root).map(|stats| stats.f_bavail.saturating_mul(stats.f_frsize))?)
    }

    fn list(&self, dir: &str) -> io::Result<Vec<String>> {
        fs::read_dir(self.root.join(dir))?.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }

    fn make_dir(&self, dir: &str) -> io::Result<()> {
        fs::create_dir(self.root.join(dir))
    }

    fn remove_dir(&self, dir: &str) -> io::Result<()> {
        fs::remove_dir(self.root.join(dir))
    }

    fn sync_dir(&self, dir: &str) -> io::Result<()> {
        self.file(dir, File::options().read(true))?.sync_all()
    }

    fn len(&self, file: &str) -> io::Result<u64> {
        fs::metadata(self.root.join(file)).map(|metadata| metadata.len())
    }

    fn allocate(&self, file: &str, len: u64) -> io::Result<()> {
        let file = self.file(file, File::options().write(true).create(true).mode(FILE_MODE))?;
        match fallocate(&file, FallocateFlags::empty(), 0, len) {
            Err(Errno::OPNOTSUPP) => {
                let old_len = file.metadata()?.len();
                file.write_all_at(&vec![0; len.saturating_sub(old_len) as usize], old_len)
            }
            result => Ok(result?),
        }
    }

    fn read(&self, file: &str, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.transfer(file, File::options().read(true), |file| file.read_exact_at(bytes, offset))
    }

    fn read_whole(&self, file: &str) -> io::Result<Vec<u8>> {
        fs::read(self.root.join(file))
    }

    fn write(&self, file: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.transfer(file, File::options().write(true), |file| file.write_all_at(bytes, offset))
    }

    fn sync(&self, file: &str) -> io::Result<()> {
        self.file(file, File::options().write(true))?.sync_data()
    }

    fn write_and_sync(&self, file: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.transfer(file, File::options().write(true), |file| file.write_all_at(bytes, offset).map(|()| file))?
            .sync_data()
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.root.join(from), self.root.join(to))
    }

    fn remove(&self, file: &str) -> io::Result<()> {
        fs::remove_file(self.root.join(file))
    }
}
