//! The data directory: a lock that keeps a second broker out, and a count of starts that keeps IDs unique.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::message::ConnectionId;
use crate::patience::while_busy;

const FORMAT: u32 = 1;
const LOCK_FILE: &str = "lock";
const STATE_FILE: &str = "state.toml";
const MAX_BOOT: u32 = (1 << (u64::BITS - ConnectionId::SERIAL_BITS)) - 1;

/// A data directory that this process holds, until the value is dropped.
pub struct DataDir {
    _lock: File,
    /// This start's number, from 1. It is on disk.
    pub boot: u32,
}

#[derive(Debug, thiserror::Error)]
pub enum DataDirError {
    #[error("another broker is using {0:?}; stop it, or choose another directory with --data-dir")]
    Locked(PathBuf),
    #[error("{0:?} has format {1}, and this release knows only {FORMAT}; run a later release")]
    Newer(PathBuf, u32),
    #[error("{0:?} is damaged; restore it from a backup, or choose another directory with --data-dir")]
    Damaged(PathBuf),
    #[error("{0:?} has been started {MAX_BOOT} times, and has no IDs left; choose another directory with --data-dir")]
    WornOut(PathBuf),
    #[error("cannot use {0:?}: {1}; make it a writable directory, or choose another with --data-dir")]
    Io(PathBuf, io::Error),
}

#[derive(Serialize, Deserialize)]
struct State {
    format: u32,
    #[serde(default)]
    boot: u32,
}

impl DataDir {
    /// Makes the directory if need be, locks it, and counts this start.
    pub fn open(path: &Path) -> Result<Self, DataDirError> {
        let failed = |error| DataDirError::Io(path.into(), error);
        fs::create_dir_all(path).map_err(failed)?;
        let lock = File::options().create(true).append(true).open(path.join(LOCK_FILE)).map_err(failed)?;
        while_busy(io::ErrorKind::WouldBlock, || Ok(lock.try_lock()?)).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => DataDirError::Locked(path.into()),
            _ => failed(error),
        })?;

        let file = path.join(STATE_FILE);
        let boot = match fs::read(&file).map(|bytes| toml::from_slice(&bytes)) {
            Ok(Ok(State { format, .. })) if format > FORMAT => return Err(DataDirError::Newer(path.into(), format)),
            Ok(Ok(State { boot: MAX_BOOT.., .. })) => return Err(DataDirError::WornOut(path.into())),
            Ok(Ok(State { boot: boot @ 1.., .. })) => boot + 1,
            Ok(_) => return Err(DataDirError::Damaged(file)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => 1,
            Err(error) => return Err(failed(error)),
        };
        let text = toml::to_string(&State { format: FORMAT, boot }).expect("numbers are TOML");
        replace(path, &file, text.as_bytes()).map_err(failed)?;
        if boot == 1 {
            // The directory itself may be new.
            File::open(path.join("..")).and_then(|parent| parent.sync_all()).ok();
        }
        Ok(Self { _lock: lock, boot })
    }
}

/// Leaves the old contents or the new, whenever the power fails.
fn replace(dir: &Path, file: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = file.with_extension("new");
    let mut out = File::create(&draft)?;
    out.write_all(bytes)?;
    out.sync_all()?;
    fs::rename(draft, file)?;
    File::open(dir)?.sync_all()
}
