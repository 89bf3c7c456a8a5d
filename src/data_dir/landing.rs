//! Puts a backup into a directory that exists, which may be a mount point and so cannot be replaced by one rename.
//! Making the copy is left to the `backup` command.
//!
//! The copy is made in [`PARTIAL`], and one rename of that to `.whole` makes it count. Its files then move up. If that
//! is interrupted, the next command that opens the directory moves the rest, so none ever sees a part of a backup.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use super::state::State;
use super::{DataDirError, Files};

pub const PARTIAL: &str = ".partial";
const WHOLE: &str = ".whole";

/// Makes the copy in [`PARTIAL`], which is checked and synced, the content of `dir`.
pub fn commit(dir: &Path) -> io::Result<()> {
    fs::rename(dir.join(PARTIAL), dir.join(WHOLE))?;
    finish(dir)
}

/// Moves up what is left of a whole copy, if there is one. Several processes may do so at once.
pub fn finish(dir: &Path) -> io::Result<()> {
    let (whole, sync) = (dir.join(WHOLE), || File::open(dir)?.sync_all());
    if !whole.is_dir() {
        return Ok(());
    }
    // The rename to `.whole` is synced before any file moves, or a power cut could undo it and leave a part of the
    // files moved.
    sync()?;
    let list = || fs::read_dir(&whole)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>();
    let mut names = unless_gone(list())?;
    // The lock goes first, to keep a broker out. `state` goes last, since a copy of the files without it is refused.
    names.sort_by_key(|name| (name != Files::LOCK, name == State::FILE));
    names.iter().try_for_each(|name| unless_gone(fs::rename(whole.join(name), dir.join(name))))?;
    unless_gone(fs::remove_dir(&whole)).and_then(|()| sync())
}

/// Completes an interrupted move, and refuses a directory that holds only an unfinished backup, which must not pass for
/// a new, empty one. Call it before opening a data directory.
pub(super) fn recover(dir: &Path) -> Result<(), DataDirError> {
    finish(dir).map_err(|error| DataDirError::Unusable(dir.into(), error))?;
    let is_unfinished = dir.join(PARTIAL).exists() && !dir.join(State::FILE).exists();
    if is_unfinished { Err(DataDirError::UnfinishedBackup(dir.into())) } else { Ok(()) }
}

fn unless_gone<T: Default>(outcome: io::Result<T>) -> io::Result<T> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(T::default()) } else { Err(error) })
}
