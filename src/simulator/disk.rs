//! This module owns a disk in memory, which may lose anything that is not synced when the power fails.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::{Mutex, MutexGuard};

use fastrand::Rng;

use crate::log::{BLOCK, Disk};

const SECTOR: usize = 512;

/// It is one atomic change to a directory: the name that is removed, and the name that is added with its file.
type Renaming = (Option<String>, Option<(String, usize)>);

#[derive(Default)]
pub struct FakeDisk(Mutex<State>);

#[derive(Default)]
pub struct State {
    /// A directory is an empty file here.
    files: Vec<File>,
    names: BTreeMap<String, usize>,
    synced_names: BTreeMap<String, usize>,
    unsynced_names: Vec<Renaming>,
    /// All the files together may take this many bytes.
    pub capacity: Option<usize>,
    /// It counts down with each change. The change that takes it to 0 fails, as do all calls until [`State::recover`].
    pub fail_at: Option<u32>,
}

#[derive(Default)]
struct File {
    bytes: Vec<u8>,
    synced_len: usize,
    /// It holds the offset of each unsynced write, and the bytes that the write has replaced.
    undo: Vec<(usize, Vec<u8>)>,
}

impl File {
    /// Each unsynced write is kept, lost, cut short, or torn sector by sector.
    fn lose_power(&mut self, rng: &mut Rng) {
        let mut kept = vec![false; self.bytes.len() / SECTOR];
        for (offset, old) in self.undo.drain(..).rev() {
            let (fate, cut) = (rng.u8(..4), rng.usize(..=old.len()));
            for (at, sector) in (0..).step_by(SECTOR).zip(old.chunks(SECTOR)) {
                let kept = &mut kept[(offset + at) / SECTOR];
                *kept |= [true, false, at < cut, rng.u8(..8) > 0][usize::from(fate)];
                if !*kept {
                    self.bytes[offset + at..][..SECTOR].copy_from_slice(sector);
                }
            }
        }
        if rng.bool() {
            self.bytes.truncate(self.synced_len);
        }
        self.synced_len = self.bytes.len();
    }
}

fn parent(path: &str) -> &str {
    path.split_once('/').map_or(".", |(dir, _)| dir)
}

impl State {
    pub fn has_stopped(&self) -> bool {
        self.fail_at == Some(0)
    }

    /// Lets calls succeed again. With `power_lost`, any part of what is not synced is gone.
    pub fn recover(&mut self, power_lost: bool, rng: &mut Rng) {
        self.fail_at = None;
        if !power_lost {
            return;
        }
        self.files.iter_mut().for_each(|file| file.lose_power(rng));
        self.resolve_names(|_| Some(rng.bool()));
        let dirs: Vec<_> = self.synced_names.keys().cloned().chain([".".into()]).collect();
        self.synced_names.retain(|path, _| dirs.iter().any(|dir| dir == parent(path)));
        self.names = self.synced_names.clone();
    }

    pub fn used(&self) -> usize {
        self.names.values().map(|&file| self.files[file].bytes.len()).sum()
    }

    /// Gives a file's contents, so that a test can damage them.
    pub fn bytes(&mut self, path: &str) -> &mut Vec<u8> {
        &mut self.file(path).unwrap().bytes
    }

    /// Keeps or loses each unsynced change of names, as `is_kept` says for its directory. `None` leaves it unsynced.
    fn resolve_names(&mut self, mut is_kept: impl FnMut(&str) -> Option<bool>) {
        self.unsynced_names.retain(|(gone, new)| {
            let decision = is_kept(parent(gone.as_ref().or(new.as_ref().map(|(path, _)| path)).unwrap()));
            if decision == Some(true) {
                gone.iter().for_each(|path| _ = self.synced_names.remove(path));
                // A file whose earlier rename was lost does not end up with two names.
                new.iter().for_each(|(_, moved)| self.synced_names.retain(|_, file| file != moved));
                self.synced_names.extend(new.clone());
            }
            decision.is_none()
        });
    }

    fn file(&mut self, path: &str) -> io::Result<&mut File> {
        Ok(&mut self.files[*self.names.get(path).ok_or(ErrorKind::NotFound)?])
    }

    fn change_names(&mut self, gone: Option<&str>, new: Option<&str>) -> io::Result<()> {
        let file = match gone {
            Some(path) => self.names.remove(path).ok_or(ErrorKind::NotFound)?,
            None => {
                self.files.push(File::default());
                self.files.len() - 1
            }
        };
        let new = new.map(|path| (path.to_owned(), file));
        self.names.extend(new.clone());
        self.unsynced_names.push((gone.map(Into::into), new));
        Ok(())
    }
}

impl FakeDisk {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    fn for_reading(&self) -> io::Result<MutexGuard<'_, State>> {
        Some(self.state()).filter(|state| !state.has_stopped()).ok_or_else(|| io::Error::other("the disk has stopped"))
    }

    fn for_change(&self) -> io::Result<MutexGuard<'_, State>> {
        self.state().fail_at.iter_mut().for_each(|left| *left = left.saturating_sub(1));
        self.for_reading()
    }
}

fn check_alignment(offset: u64, bytes: &[u8]) {
    assert!([offset as usize, bytes.len(), bytes.as_ptr().addr()].iter().all(|number| number % BLOCK == 0));
}

impl Disk for FakeDisk {
    fn show(&self, path: &str) -> String {
        path.into()
    }

    fn free_space(&self) -> io::Result<u64> {
        Ok(u64::MAX)
    }

    fn list(&self, dir: &str) -> io::Result<Vec<String>> {
        let state = self.for_reading()?;
        let paths = state.names.keys().filter(|path| parent(path) == dir);
        Ok(paths.map(|path| path.rsplit('/').next().unwrap().into()).collect())
    }

    fn make_dir(&self, dir: &str) -> io::Result<()> {
        self.for_change()?.change_names(None, Some(dir))
    }

    fn remove_dir(&self, dir: &str) -> io::Result<()> {
        assert!(self.list(dir)?.is_empty());
        self.sync_dir(dir)?;
        self.remove(dir)
    }

    fn sync_dir(&self, dir: &str) -> io::Result<()> {
        self.for_change()?.resolve_names(|parent| (parent == dir).then_some(true));
        Ok(())
    }

    fn len(&self, file: &str) -> io::Result<u64> {
        Ok(self.for_reading()?.file(file)?.bytes.len() as u64)
    }

    fn allocate(&self, file: &str, len: u64) -> io::Result<()> {
        let mut state = self.for_change()?;
        if !state.names.contains_key(file) {
            state.change_names(None, Some(file))?;
        }
        let more = len as usize - state.file(file)?.bytes.len();
        if state.capacity.is_some_and(|capacity| state.used() + more > capacity) {
            return Err(ErrorKind::StorageFull.into());
        }
        state.file(file)?.bytes.extend_from_slice(&vec![0; more]);
        Ok(())
    }

    fn read(&self, file: &str, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        check_alignment(offset, bytes);
        bytes.copy_from_slice(&self.for_reading()?.file(file)?.bytes[offset as usize..][..bytes.len()]);
        Ok(())
    }

    fn write(&self, file: &str, offset: u64, bytes: &[u8]) -> io::Result<()> {
        check_alignment(offset, bytes);
        let mut state = self.for_change()?;
        let file = state.file(file)?;
        let place = &mut file.bytes[offset as usize..][..bytes.len()];
        file.undo.push((offset as usize, place.to_vec()));
        place.copy_from_slice(bytes);
        Ok(())
    }

    fn sync(&self, file: &str) -> io::Result<()> {
        let mut state = self.for_change()?;
        let file = state.file(file)?;
        (file.synced_len, file.undo) = (file.bytes.len(), Vec::new());
        Ok(())
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.for_change()?.change_names(Some(from), Some(to))
    }

    fn remove(&self, file: &str) -> io::Result<()> {
        self.for_change()?.change_names(Some(file), None)
    }
}
