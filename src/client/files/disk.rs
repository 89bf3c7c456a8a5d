//! A receiver's calls on the file system, and how they differ between systems. All of this blocks.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::TransferError;
use super::error::writing;

/// Makes a folder, or makes or empties a file and returns it. Either may exist from an earlier run.
#[cfg_attr(not(unix), expect(unused))]
pub fn create(path: &Path, is_folder: bool, mode: u32) -> io::Result<Option<File>> {
    let (mut folder, mut file) = (DirBuilder::new(), File::options());
    #[cfg(unix)]
    if mode != 0 {
        use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
        // The owner always gets access, so that a later run can resume. The umask still applies.
        folder.mode(mode & 0o777 | 0o700);
        file.mode(mode & 0o777 | 0o600);
    }
    match is_folder {
        true => folder.recursive(true).create(path).map(|()| None),
        false => file.write(true).create(true).truncate(true).open(path).map(Some),
    }
}

/// Makes a folder if it is missing, and syncs its name so that it outlasts a power cut.
pub fn make_folder(path: &Path) -> io::Result<()> {
    let new = Vec::from_iter(path.ancestors().take_while(|it| !it.as_os_str().is_empty() && !it.exists()));
    fs::create_dir_all(path)?;
    new.into_iter().try_for_each(|folder| sync(&folder.join("..")))
}

pub fn sync(path: &Path) -> io::Result<()> {
    match path.is_dir() {
        true if cfg!(unix) => File::open(path)?.sync_all(),
        true => Ok(()),
        false => File::options().write(true).open(path)?.sync_data(),
    }
}

pub fn sync_all(paths: &BTreeSet<PathBuf>) -> Result<(), TransferError> {
    // One pass over the file system costs less than a commit of its journal for each of many files.
    #[cfg(target_os = "linux")]
    if let Some(path) = paths.first().filter(|_| paths.len() > 32) {
        return File::open(path).and_then(|file| Ok(rustix::fs::syncfs(file)?)).map_err(writing(path));
    }
    paths.iter().try_for_each(|path| sync(path).map_err(writing(path)))
}

pub fn remove(path: &Path) -> io::Result<()> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

/// Whether anything has this name, even a dangling link.
pub fn is_taken(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Renames `from` to `to`, and follows no link. With `overwrite`, a file is replaced and a folder is merged.
pub fn place(from: &Path, to: &Path, overwrite: bool) -> Result<(), TransferError> {
    let is_folder = |path: &Path| path.symlink_metadata().is_ok_and(|about| about.is_dir());
    if overwrite && is_folder(from) && is_folder(to) {
        return merge(from, to);
    }
    match if overwrite { fs::rename(from, to) } else { rename_unless_taken(from, to) } {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Err(TransferError::Exists(to.into())),
        Err(error) if [ErrorKind::IsADirectory, ErrorKind::NotADirectory].contains(&error.kind()) => {
            Err(TransferError::OtherKind(to.into()))
        }
        outcome => outcome.map_err(writing(to)),
    }
}

fn merge(from: &Path, to: &Path) -> Result<(), TransferError> {
    let names = fs::read_dir(from).and_then(|all| all.map(|it| Ok(it?.file_name())).collect::<io::Result<Vec<_>>>());
    names.map_err(writing(from))?.iter().try_for_each(|name| place(&from.join(name), &to.join(name), true))?;
    sync(to).and_then(|()| fs::remove_dir(from)).map_err(writing(to))
}

fn rename_unless_taken(from: &Path, to: &Path) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    match rustix::fs::renameat_with(rustix::fs::CWD, from, rustix::fs::CWD, to, rustix::fs::RenameFlags::NOREPLACE) {
        // This file system cannot check and rename in one step.
        Err(rustix::io::Errno::INVAL | rustix::io::Errno::NOSYS) => {}
        outcome => return Ok(outcome?),
    }
    if is_taken(to) { Err(ErrorKind::AlreadyExists.into()) } else { fs::rename(from, to) }
}
