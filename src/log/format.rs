//! Encodes and checks the log's groups and records, as `docs/storage.md` specifies them. Record bodies are opaque here.
//!
//! ```text
//! group:   "CCL" version u8 | CRC u32 | salt u64 | position u64 | synced u64 | length u32 | digest u32 | records
//! record:  CRC u32 | length u32 | body
//! ```
//!
//! A position counts bytes through all of a log's segments. Every CRC covers the log's random salt and its own
//! position, so that a stale, misplaced or foreign block fails it, and no payload can pass for a group.

use crate::message::Reader;

const MAGIC: [u8; 4] = *b"CCL\x01";
pub const GROUP_HEAD: usize = 40;
pub const RECORD_HEAD: usize = 8;

/// A record's position in the log, and its size including its head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub position: u64,
    pub size: u32,
}

impl Place {
    #[inline]
    pub fn end(self) -> u64 {
        self.position + u64::from(self.size)
    }
}

/// Records that are recovered all together, or not at all. A group starts on a fresh block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group {
    pub salt: u64,
    pub position: u64,
    /// Everything before this position was synced when the group was written.
    pub synced: u64,
    /// The group's size, including its head and excluding its padding.
    pub len: u32,
    /// A digest of the records' CRCs. It ties them to this head, and not to an earlier, torn one at the same position.
    pub digest: u32,
}

#[inline]
fn checksum(salt: u64, position: u64, bytes: &[u8]) -> u32 {
    let seed = salt ^ position;
    crc32c::crc32c_append((seed ^ seed >> 32) as u32, bytes)
}

impl Group {
    pub fn encode(&self) -> [u8; GROUP_HEAD] {
        let mut head = [0; GROUP_HEAD];
        head[..4].copy_from_slice(&MAGIC);
        head[8..16].copy_from_slice(&self.salt.to_le_bytes());
        head[16..24].copy_from_slice(&self.position.to_le_bytes());
        head[24..32].copy_from_slice(&self.synced.to_le_bytes());
        head[32..36].copy_from_slice(&self.len.to_le_bytes());
        head[36..].copy_from_slice(&self.digest.to_le_bytes());
        let crc = crc32c::crc32c(&head[8..]);
        head[4..8].copy_from_slice(&crc.to_le_bytes());
        head
    }

    /// Reads a group's head that was written for `position`. The caller must check that the salt is its log's.
    pub fn decode(bytes: &[u8], position: u64) -> Option<Self> {
        let mut reader = Reader::new(bytes.strip_prefix(&MAGIC)?.get(4..)?);
        let (salt, _, synced) = (reader.u64()?, reader.u64()?, reader.u64()?);
        let group = Self { salt, position, synced, len: reader.u32()?, digest: reader.u32()? };
        (bytes.starts_with(&group.encode()) && group.len as usize >= GROUP_HEAD).then_some(group)
    }

    pub fn end(&self) -> u64 {
        self.position + u64::from(self.len)
    }
}

/// Adds the record at the start of `bytes` to a digest.
#[inline]
pub fn digest(sum: u32, bytes: &[u8]) -> u32 {
    sum.rotate_left(5) ^ Reader::new(bytes).u32().unwrap_or(0)
}

/// Fills in the head of a record whose body follows it.
#[inline]
pub fn seal_record(salt: u64, position: u64, record: &mut [u8]) {
    let len = (record.len() - RECORD_HEAD) as u32;
    record[4..8].copy_from_slice(&len.to_le_bytes());
    let crc = checksum(salt, position, &record[4..]);
    record[..4].copy_from_slice(&crc.to_le_bytes());
}

/// The size that the record at the start of `bytes` claims to have, with its head.
#[inline]
pub fn record_size(bytes: &[u8]) -> Option<usize> {
    Some(RECORD_HEAD + Reader::new(bytes.get(4..)?).u32()? as usize)
}

/// The body of the record at the start of `bytes`, if it is whole.
#[inline]
pub fn open_record(salt: u64, position: u64, bytes: &[u8]) -> Option<&[u8]> {
    let record = bytes.get(..record_size(bytes)?).filter(|record| record.len() > RECORD_HEAD)?;
    (record[..4] == checksum(salt, position, &record[4..]).to_le_bytes()).then_some(&record[RECORD_HEAD..])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_record_opens_only_whole_at_its_own_position_and_in_its_own_log(
            salt: u64,
            position in 0..1u64 << 50,
            body in proptest::collection::vec(any::<u8>(), 1..99),
            flipped: prop::sample::Index,
            bit in 0..8u8,
        ) {
            let mut record = [&[0; RECORD_HEAD], &body[..]].concat();
            seal_record(salt, position, &mut record);
            prop_assert_eq!(open_record(salt, position, &record), Some(&body[..]));
            prop_assert_eq!(open_record(salt, position + 4096, &record), None);
            prop_assert_eq!(open_record(salt ^ 1, position, &record), None);
            prop_assert_eq!(open_record(salt, position, &record[..record.len() - 1]), None);
            *flipped.get_mut(&mut record) ^= 1u8 << bit;
            prop_assert_eq!(open_record(salt, position, &record), None);
        }

        #[test]
        fn a_group_head_likewise(salt: u64, position: u64, synced: u64, flipped: prop::sample::Index, bit in 0..8u8) {
            let group = Group { salt, position, synced, len: 99, digest: 7 };
            let mut head = group.encode();
            prop_assert_eq!(Group::decode(&head, position), Some(group));
            prop_assert_eq!(Group::decode(&head, position ^ 4096), None);
            *flipped.get_mut(&mut head) ^= 1u8 << bit;
            prop_assert_eq!(Group::decode(&head, position), None);
        }
    }
}
