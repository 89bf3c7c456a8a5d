//! `corecast backup`

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;

use super::api::Api;
use crate::cli::connection::note;
use crate::config::Storage;
use crate::data_dir::{self, Files};

#[derive(clap::Args)]
pub struct Args {
    /// The data directory to make; it must not exist, or be empty
    dir: PathBuf,
    #[command(flatten)]
    api: Api,
}

/// Within a directory that exists, which may be a mount point and so cannot be replaced.
const PARTIAL: &str = ".partial";

pub fn run(Args { dir, api }: Args) -> Result<()> {
    let partial = partial_path(&dir)?;
    let files = Files::create(&partial).map_err(|error| match error {
        data_dir::DataDirError::Locked(_) => anyhow!("another backup is writing to {dir:?}; wait, or choose another"),
        data_dir::DataDirError::Unusable(_, cause) => anyhow!("cannot make {dir:?}: {cause}; choose another place"),
        other => other.into(),
    })?;
    let taken = take(&api, &partial, &files).inspect_err(|_| _ = fs::remove_dir_all(&partial));
    let (messages, bytes) = taken?;
    place(&partial, &dir)
        .with_context(|| format!("cannot move the backup from {partial:?} to {dir:?}; do so yourself"))?;
    note(format_args!(
        "backed up {messages} waiting message(s) to {dir:?}, which takes {}",
        ByteSize(bytes).display().si()
    ));
    Ok(())
}

fn partial_path(dir: &Path) -> Result<PathBuf> {
    match (names_in(dir), dir.file_name()) {
        (Ok(names), _) if names.iter().all(|name| name == PARTIAL || name == "lost+found") => Ok(dir.join(PARTIAL)),
        (Ok(_), _) => bail!("{dir:?} is not empty; name a new directory for each backup"),
        (Err(error), Some(name)) if error.kind() == io::ErrorKind::NotFound => {
            Ok(dir.with_file_name(OsString::from_iter([".".as_ref(), name, PARTIAL.as_ref()])))
        }
        (Err(error), _) => bail!("cannot use {dir:?}: {error}; name a new directory"),
    }
}

fn names_in(dir: &Path) -> io::Result<Vec<OsString>> {
    fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name())).collect()
}

/// Fills `partial` with a copy that is checked and synced. Gives its messages and its size.
fn take(api: &Api, partial: &Path, files: &Files) -> Result<(usize, u64)> {
    let unwritable = || format!("cannot write to {partial:?}; make room there, or choose another place");
    // A run that was killed may have left some.
    for path in names_in(partial)?.into_iter().filter(|name| name != Files::LOCK).map(|name| partial.join(name)) {
        if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }.with_context(unwritable)?;
    }
    let mut download = api.download("/api/backup")?;
    let unpacked = unpack(&mut download, partial);
    download.finish()?;
    let bytes = unpacked.with_context(unwritable)?;

    let report = data_dir::check(files, &Storage::default())?;
    ensure!(
        report.damage.is_empty(),
        "the copy is damaged ({}); if it is so again, stop the broker and run `corecast check`",
        report.damage[0]
    );
    Ok((report.durables.values().chain(report.queues.values()).chain(report.amqp_queues.values()).sum(), bytes))
}

fn unpack(archive: &mut impl Read, dir: &Path) -> io::Result<u64> {
    let (mut bytes, mut folders) = (0, vec![dir.to_owned()]);
    for entry in tar::Archive::new(&mut *archive).entries()? {
        let mut entry = entry?;
        let (path, kind) = (dir.join(entry.path()?), entry.header().entry_type());
        if !(kind.is_file() || kind.is_dir()) || !entry.unpack_in(dir)? {
            return Err(io::Error::other("the archive has what no backup does"));
        }
        bytes += entry.size();
        if kind.is_dir() { folders.push(path) } else { sync(&path)? }
    }
    io::copy(archive, &mut io::sink())?;
    folders.iter().try_for_each(|folder| sync(folder)).map(|()| bytes)
}

fn place(partial: &Path, dir: &Path) -> io::Result<()> {
    if partial.file_name().is_some_and(|name| name != PARTIAL) {
        return fs::rename(partial, dir).and_then(|()| sync(&dir.join("..")));
    }
    // In this order the logs are there before `state` is, and a broker refuses logs without it.
    let mut names = names_in(partial)?;
    names.sort();
    names.iter().try_for_each(|name| fs::rename(partial.join(name), dir.join(name)))?;
    fs::remove_dir(partial).and_then(|()| sync(dir))
}

fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}
