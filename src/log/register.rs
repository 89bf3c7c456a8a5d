//! A register is a small file that is updated in place, so that it needs no free space on a full disk.
//!
//! ```text
//! CRC32C in hex, LF | TOML | zeros        twice; each half is whole blocks
//! ```
//!
//! The halves are written and synced one after the other. The first whole one counts, so a power cut leaves the old
//! contents or the new, and one damaged half loses nothing.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::blocks::{BLOCK, Blocks};
use super::disk::{Disk, DiskError};

/// The largest file that is read as a register. No real one comes near it.
const MAX_BYTES: u64 = 64 * 1024 * 1024;
/// Spare bytes in each half, so that the numbers in a register can grow.
const SLACK: usize = 256;

fn encode(value: &impl Serialize) -> String {
    let text = toml::to_string(value).expect("a register's contents are TOML");
    format!("{:08x}\n{text}", crc32c::crc32c(text.as_bytes()))
}

fn decode<T: DeserializeOwned>(half: &[u8]) -> Option<T> {
    let (crc, text) = str::from_utf8(half.split(|&byte| byte == 0).next()?).ok()?.split_once('\n')?;
    (u32::from_str_radix(crc, 16) == Ok(crc32c::crc32c(text.as_bytes()))).then(|| toml::from_str(text).ok())?
}

fn half_len(text: &str) -> usize {
    (text.len() + SLACK).next_multiple_of(BLOCK)
}

/// The bytes of a new register.
pub fn contents(value: &impl Serialize) -> Vec<u8> {
    let text = encode(value);
    let mut half = vec![0; half_len(&text)];
    half[..text.len()].copy_from_slice(text.as_bytes());
    half.repeat(2)
}

/// Makes the register, or replaces it by one rename. Sync its directory afterwards.
pub fn create(disk: &dyn Disk, file: &str, value: &impl Serialize) -> Result<(), DiskError> {
    let (draft, len) = (format!("{file}.new"), 2 * half_len(&encode(value)));
    if disk.find(&draft)?.is_some() {
        disk.attempt("remove", &draft, Disk::remove)?;
    }
    disk.attempt("create", &draft, |disk, draft| disk.allocate(draft, len as u64))?;
    update(disk, &draft, value)?;
    disk.attempt("rename", &draft, |disk, draft| disk.rename(draft, file))
}

/// Updates a register in place. Only numbers may differ from the value that it was created with, so that it still fits.
pub fn update(disk: &dyn Disk, file: &str, value: &impl Serialize) -> Result<(), DiskError> {
    let (text, len) = (encode(value), disk.attempt("read", file, Disk::len)?);
    let mut half = Blocks::zeroed(len as usize / 2);
    disk.attempt("read", file, |disk, file| disk.read(file, 0, &mut half))?;
    // One whole half must exist at every moment, so the first half is written last if it is whole.
    let order = if decode::<toml::Table>(&half).is_some() { [len / 2, 0] } else { [0, len / 2] };
    half.fill(0);
    half[..text.len()].copy_from_slice(text.as_bytes());
    for offset in order {
        disk.attempt("write", file, |disk, file| disk.write(file, offset, &half))?;
        disk.attempt("sync", file, Disk::sync)?;
    }
    Ok(())
}

pub fn read<T: DeserializeOwned>(disk: &dyn Disk, file: &str) -> Result<T, DiskError> {
    let len = disk.find(file)?.ok_or_else(|| disk.damage(file, "is missing"))?;
    if !(1..=MAX_BYTES).contains(&len) || len % (2 * BLOCK as u64) != 0 {
        return Err(disk.damage(file, format!("has the wrong length, {len} bytes")).into());
    }
    let mut bytes = Blocks::zeroed(len as usize);
    disk.attempt("read", file, |disk, file| disk.read(file, 0, &mut bytes))?;
    Ok(bytes.chunks(bytes.len() / 2).find_map(decode).ok_or_else(|| disk.damage(file, "is damaged"))?)
}
