//! The `backup` command, which downloads a copy of the data directory, checks it and puts it in place. The broker makes
//! the copy consistent.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;

use super::api::Api;
use crate::cli::connection::note;
use crate::config::Storage;
use crate::data_dir::landing::{self, PARTIAL};
use crate::data_dir::{self, Files};

const WRITE_BYTES: usize = 1024 * 1024;

#[derive(clap::Args)]
pub struct Args {
    /// The data directory to make; it must not exist, or be empty
    dir: PathBuf,
    #[command(flatten)]
    api: Api,
}

pub fn run(Args { dir, api }: Args) -> Result<()> {
    landing::finish(&dir).with_context(|| format!("cannot use {dir:?}; name a new directory"))?;
    let partial = partial_path(&dir)?;
    let new_dirs = Vec::from_iter(partial.ancestors().take_while(|dir| !dir.as_os_str().is_empty() && !dir.exists()));
    let taken = lock(&partial, &dir).and_then(|files| {
        take(&api, &partial, &files).map(|counts| (files, counts)).inspect_err(|_| _ = fs::remove_dir_all(&partial))
    });
    // Only empty directories are removed, so nothing that another program has put there meanwhile is touched.
    let (_lock, (report, bytes)) = taken.inspect_err(|_| new_dirs.iter().for_each(|dir| _ = fs::remove_dir(dir)))?;
    place(&partial, &dir)
        .with_context(|| format!("cannot move the backup from {partial:?} to {dir:?}; do so yourself"))?;
    let waiting: usize =
        report.durables.values().chain(report.queues.values()).chain(report.amqp_queues.values()).sum();
    let in_streams = report.streams.values().sum::<u64>();
    let in_streams = if in_streams > 0 { format!(" and {in_streams} in streams") } else { String::new() };
    let scheduled = if report.scheduled > 0 { format!(" and {} scheduled", report.scheduled) } else { String::new() };
    note(format_args!(
        "backed up {waiting} waiting message(s){scheduled}{in_streams} to {dir:?}, which takes {}",
        ByteSize(bytes).display().si()
    ));
    Ok(())
}

fn lock(partial: &Path, dir: &Path) -> Result<Files> {
    Files::create(partial).map_err(|error| match error {
        data_dir::DataDirError::Locked(_) => anyhow!("another backup is writing to {dir:?}; wait, or choose another"),
        data_dir::DataDirError::Unusable(_, cause) => anyhow!("cannot make {dir:?}: {cause}; choose another place"),
        other => other.into(),
    })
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

/// Fills `partial` with a copy that is checked and synced, and returns what it holds and its size.
fn take(api: &Api, partial: &Path, files: &Files) -> Result<(data_dir::Report, u64)> {
    let unwritable = |cause: io::Error| {
        let remedy = match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "make room there",
            io::ErrorKind::PermissionDenied => "check this user's rights there, and any seccomp profile",
            _ => "try again",
        };
        anyhow!("cannot write to {partial:?}: {cause}; {remedy}, or choose another place")
    };
    // A run that was killed may have left files here.
    for path in names_in(partial)?.into_iter().filter(|name| name != Files::LOCK).map(|name| partial.join(name)) {
        if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }.map_err(unwritable)?;
    }
    let mut download = api.download("/api/backup")?;
    let unpacked = unpack(&mut download, partial);
    download.finish()?;
    let bytes = unpacked.map_err(unwritable)?;

    let report = data_dir::check(files, &Storage::default())?;
    ensure!(
        report.damage.is_empty(),
        "the copy is damaged ({}); if it is so again, stop the broker and run `corecast check`",
        report.damage[0]
    );
    Ok((report, bytes))
}

/// Unpacks the archive, and makes each file with its mode. The tar crate's own unpacking would set modes and times
/// afterwards, which `deploy/seccomp.json` does not allow.
fn unpack(archive: &mut impl Read, dir: &Path) -> io::Result<u64> {
    let (mut bytes, mut folders) = (0, vec![dir.to_owned()]);
    for entry in tar::Archive::new(&mut *archive).entries()? {
        let mut entry = entry?;
        let (name, kind) = (entry.path()?.into_owned(), entry.header().entry_type());
        let (path, is_within) = (dir.join(&name), name.components().all(|it| matches!(it, Component::Normal(_))));
        if is_within && kind.is_dir() {
            DirBuilder::new().mode(0o700).create(&path)?;
            folders.push(path);
        } else if is_within && kind.is_file() {
            let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
            let mut file = io::BufWriter::with_capacity(WRITE_BYTES, file);
            bytes += io::copy(&mut entry, &mut file)?;
            file.into_inner()?.sync_all()?;
        } else {
            return Err(io::Error::other("the archive has what no backup does"));
        }
    }
    io::copy(archive, &mut io::sink())?;
    folders.iter().try_for_each(|folder| sync(folder)).map(|()| bytes)
}

fn place(partial: &Path, dir: &Path) -> io::Result<()> {
    if partial.file_name().is_some_and(|name| name != PARTIAL) {
        return fs::rename(partial, dir).and_then(|()| sync(&dir.join("..")));
    }
    landing::commit(dir)
}

fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}
