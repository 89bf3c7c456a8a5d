//! A small file that records a transfer's progress. A lock keeps it to one process at a time.
//!
//! It has two slots, written in turn, so that one is whole after any crash:
//!
//! ```text
//! CRC32C of the rest u32 | serial u64 | a length-delimited Protocol Buffers message
//! ```

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use prost::Message;

const SLOT: usize = 4096;

pub struct StateFile {
    path: PathBuf,
    file: File,
    serial: u64,
}

impl StateFile {
    /// Opens or creates the file, locks it, and returns it with its contents. Returns `None` if another process has the
    /// lock.
    pub fn take<T: Message + Default>(path: &Path) -> io::Result<Option<(Self, Option<T>)>> {
        let mut file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        match file.try_lock() {
            // The last holder of the lock may have finished, and removed the file, since it was opened here.
            Ok(()) if !path.try_exists()? => return Ok(None),
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        let (serial, saved) = read(&mut file)?.unzip();
        Ok(Some((Self { path: path.into(), file, serial: serial.unwrap_or(0) }, saved)))
    }

    /// Reads the file's contents without taking the lock.
    pub fn peek<T: Message + Default>(path: &Path) -> Option<T> {
        File::open(path).and_then(|mut file| read(&mut file)).ok()?.map(|(_, saved)| saved)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn save(&mut self, value: &impl Message) -> io::Result<()> {
        let body = [&(self.serial + 1).to_le_bytes()[..], &value.encode_length_delimited_to_vec()].concat();
        assert!(4 + body.len() <= SLOT, "the limits on names and subjects keep it within a slot");
        self.file.seek(SeekFrom::Start(self.serial % 2 * SLOT as u64))?;
        self.file.write_all(&[&crc32c::crc32c(&body).to_le_bytes()[..], &body].concat())?;
        self.serial += 1;
        Ok(())
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    /// Empties the file, so that it reads as having no contents.
    pub fn clear(&self) -> io::Result<()> {
        self.file.set_len(0)
    }

    pub fn remove(&self) -> io::Result<()> {
        fs::remove_file(&self.path)
    }
}

fn read<T: Message + Default>(file: &mut File) -> io::Result<Option<(u64, T)>> {
    let mut bytes = Vec::new();
    file.take(2 * SLOT as u64).read_to_end(&mut bytes)?;
    Ok(bytes.chunks(SLOT).filter_map(read_slot).max_by_key(|(serial, _)| *serial))
}

fn read_slot<T: Message + Default>(slot: &[u8]) -> Option<(u64, T)> {
    let (crc, body) = slot.split_first_chunk()?;
    let (serial, mut rest) = body.split_first_chunk()?;
    let value = T::decode_length_delimited(&mut rest).ok()?;
    let is_whole = crc32c::crc32c(&body[..body.len() - rest.len()]) == u32::from_le_bytes(*crc);
    is_whole.then_some((u64::from_le_bytes(*serial), value))
}
