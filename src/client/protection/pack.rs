//! Encodes and decodes packs, which are several payloads of one channel that are compressed together.
//!
//! ```text
//! pack:      mark [3] | version u8 | CRC-32C u32 | length of the contents u32 | contents, as one LZ4 block
//! contents:  (length u32 | payload), once or more
//! ```
//!
//! The CRC covers all the rest of the pack. With a key, the whole pack is then [sealed](super::seal).

use bytes::{Buf, Bytes};

use super::keys::random;
use super::seal::{self, CHANNEL_MARK, VERSION};
use super::{Keys, OpenError};
use crate::address::Channel;
use crate::client::PublishError;
use crate::message::Reader;

const START: [u8; 4] = [0xc0, b'C', b'P', VERSION];
const HEAD: usize = 12;
/// The bytes that a payload takes in the contents beside its own.
pub const PER_PAYLOAD: usize = 4;
/// The size of a full pack's contents, which is as far as LZ4 looks back. Larger packs would compress little better,
/// and wait longer.
const FULL: usize = 64 * 1024;
/// No byte of an LZ4 block stands for more than this many.
const MAX_RATIO: usize = 255;

/// The most contents that are sure to make a pack within `max_payload`, however badly they compress.
pub fn capacity(max_payload: usize) -> usize {
    // LZ4 adds at most 16 bytes, and one in 255.
    let room = max_payload.saturating_sub(seal::OVERHEAD + HEAD + 16);
    FULL.min(room - room.div_ceil(256))
}

/// The contents of a pack that is being filled.
#[derive(Default)]
pub struct Contents(Vec<u8>);

impl Contents {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push(&mut self, payload: &[u8]) {
        self.0.extend_from_slice(&(payload.len() as u32).to_le_bytes());
        self.0.extend_from_slice(payload);
    }

    /// Returns the pack as a message's payload, sealed if there are keys.
    pub fn pack(&self, channel: Channel, keys: Option<&Keys>) -> Vec<u8> {
        let len = (self.len() as u32).to_le_bytes();
        let mut pack = [&START[..], &[0; 4], &len, &lz4_flex::block::compress(&self.0)].concat();
        let crc = checksum(&pack[8..]);
        pack[4..8].copy_from_slice(&crc.to_le_bytes());
        match keys {
            Some(keys) => seal::seal(keys, channel.into(), &pack, random()),
            None => pack,
        }
    }
}

/// Makes a pack of one payload. It fails if subscribers would refuse that pack as too large.
pub fn alone(channel: Channel, keys: Option<&Keys>, payload: &[u8], max: usize) -> Result<Vec<u8>, PublishError> {
    let len = PER_PAYLOAD + payload.len();
    if len > max {
        return Err(PublishError::TooLarge { len, max });
    }
    let mut contents = Contents::default();
    contents.push(payload);
    Ok(contents.pack(channel, keys))
}

fn checksum(after_crc: &[u8]) -> u32 {
    crc32c::crc32c_append(crc32c::crc32c(&START), after_crc)
}

/// Whether a payload is a pack, whole or not, rather than a plain one.
#[inline]
pub fn is_pack(payload: &[u8]) -> bool {
    let Some(&[first, second, third, _]) = payload.first_chunk() else { return false };
    let wrong = u8::from(first != START[0]) + u8::from(second != START[1]) + u8::from(third != START[2]);
    // The CRC gives away a pack whose mark was altered, which would otherwise pass as a plain payload.
    wrong == 0 || wrong == 1 && (payload.starts_with(&CHANNEL_MARK) || has_right_checksum(payload))
}

fn has_right_checksum(pack: &[u8]) -> bool {
    pack.len() >= HEAD && pack[4..8] == checksum(&pack[8..]).to_le_bytes()
}

/// The payloads of a pack that has been checked whole.
#[derive(Debug, Default)]
pub struct Payloads(Bytes);

impl Payloads {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Iterator for Payloads {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        let len = self.0.try_get_u32_le().ok()?;
        Some(self.0.split_to(len as usize))
    }
}

/// Opens a pack whose contents take at most `max` bytes. With `keys`, it must be sealed.
pub fn open(channel: Channel, keys: Option<&Keys>, payload: &[u8], max: usize) -> Result<Payloads, OpenError> {
    if keys.is_some() || payload.starts_with(&CHANNEL_MARK) {
        unpack(&seal::open(keys, channel.into(), payload)?, max)
    } else {
        unpack(payload, max)
    }
}

fn unpack(pack: &[u8], max: usize) -> Result<Payloads, OpenError> {
    match pack.strip_prefix(&START[..3]) {
        Some([VERSION, ..]) if has_right_checksum(pack) => {}
        Some([VERSION, ..] | []) | None => return Err(OpenError::Damaged),
        Some(&[other, ..]) => return Err(OpenError::Version(other)),
    }
    let mut reader = Reader::new(&pack[8..]);
    let (len, block) = (reader.u32().ok_or(OpenError::Damaged)? as usize, reader.rest());
    if len > max {
        return Err(OpenError::TooLarge { len, max });
    }
    if len == 0 || len > block.len().saturating_mul(MAX_RATIO) {
        return Err(OpenError::Damaged);
    }
    let mut contents = vec![0; len];
    if lz4_flex::block::decompress_into(block, &mut contents).ok() != Some(len) {
        return Err(OpenError::Damaged);
    }
    // All the lengths are checked first, so that the subscriber gets all of a pack or none of it.
    let mut reader = Reader::new(&contents);
    while !reader.is_empty() {
        let payload = reader.u32().and_then(|len| reader.take(len as usize)).ok_or(OpenError::Damaged)?;
        // Only a single payload may exceed a full pack, or one small pack could open into millions of empty messages.
        if len > FULL && PER_PAYLOAD + payload.len() < len {
            return Err(OpenError::Damaged);
        }
    }
    Ok(Payloads(contents.into()))
}
