//! Encodes and checks the log's groups and records, as `docs/storage.md` specifies them. Record bodies are opaque here.
//!
//! ```text
//! group:   "CCL" version u8 | CRC u32 | salt u64 | position u64 | synced u64 | length u32 | digest u32 | records
//! record:  CRC u32 | length u32 | body
//! entry:   a group of version 2, with term u64 | index u64 | commit u64 | start u64 | kind u64 ahead of its records
//! ```
//!
//! A position counts bytes through all of a log's segments. Every CRC covers the log's random salt and its own
//! position, so that a stale, misplaced or foreign block fails it, and no payload can pass for a group.

use smallvec::SmallVec;

use super::blocks::round_up;
use crate::message::Reader;

const MAGIC: [u8; 3] = *b"CCL";
pub const GROUP_HEAD: usize = 40;
/// The size of the head of a group that is an [`Entry`]. No head is larger.
pub const ENTRY_HEAD: usize = 80;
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
    /// Every group of a replicated log has this.
    pub entry: Option<Entry>,
}

/// What makes a group one of Raft's entries. It is the same in every copy of the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    pub term: u64,
    /// It is 0 until the group is proposed.
    pub index: u64,
    /// The entries up to this one were committed when the group was proposed.
    pub commit: u64,
    /// Once the group is committed, no copy needs what is before this position.
    pub start: u64,
    /// Its one record lists the log's members, and is not for the log's owner.
    pub holds_members: bool,
}

#[inline]
fn checksum(salt: u64, position: u64, bytes: &[u8]) -> u32 {
    let seed = salt ^ position;
    crc32c::crc32c_append((seed ^ seed >> 32) as u32, bytes)
}

impl Group {
    pub fn encode(&self) -> SmallVec<[u8; ENTRY_HEAD]> {
        let mut head = SmallVec::from_slice(&MAGIC);
        head.extend_from_slice(&[1 + u8::from(self.entry.is_some()), 0, 0, 0, 0]);
        head.extend_from_slice([self.salt, self.position, self.synced].map(u64::to_le_bytes).as_flattened());
        head.extend_from_slice([self.len, self.digest].map(u32::to_le_bytes).as_flattened());
        if let Some(Entry { term, index, commit, start, holds_members }) = self.entry {
            head.extend_from_slice(
                [term, index, commit, start, holds_members.into()].map(u64::to_le_bytes).as_flattened(),
            );
        }
        let crc = crc32c::crc32c(&head[8..]);
        head[4..8].copy_from_slice(&crc.to_le_bytes());
        head
    }

    /// Reads a group's head that was written for `position`. The caller must check that the salt is its log's.
    pub fn decode(bytes: &[u8], position: u64) -> Option<Self> {
        Self::decode_anywhere(bytes).filter(|group| group.position == position)
    }

    /// Reads a group's head, whichever position it was written for.
    pub fn decode_anywhere(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader::new(bytes.strip_prefix(&MAGIC)?);
        let (version, _) = (reader.u8()?, reader.u32()?);
        let (salt, position, synced) = (reader.u64()?, reader.u64()?, reader.u64()?);
        let mut group = Self { salt, position, synced, len: reader.u32()?, digest: reader.u32()?, entry: None };
        if version == 2 {
            let (term, index, commit, start) = (reader.u64()?, reader.u64()?, reader.u64()?, reader.u64()?);
            group.entry = Some(Entry { term, index, commit, start, holds_members: reader.u64()? == 1 });
        }
        (bytes.starts_with(&group.encode()) && group.len as usize >= group.head_len()).then_some(group)
    }

    #[inline]
    pub fn head_len(&self) -> usize {
        if self.entry.is_some() { ENTRY_HEAD } else { GROUP_HEAD }
    }

    pub fn holds_members(&self) -> bool {
        self.entry.is_some_and(|entry| entry.holds_members)
    }

    pub fn end(&self) -> u64 {
        self.position + u64::from(self.len)
    }

    /// Where the group after this one starts.
    pub fn next(&self) -> u64 {
        round_up(self.end())
    }

    /// Whether `bytes`, which start with the head, are this group's and have all its records undamaged.
    pub fn is_whole(&self, bytes: &[u8]) -> bool {
        let Some(bytes) = bytes.get(..self.len as usize) else { return false };
        let (mut at, mut sum) = (self.head_len(), 0);
        while let Some(body) = open_record(self.salt, self.position + at as u64, &bytes[at..]) {
            sum = digest(sum, &bytes[at..]);
            at += RECORD_HEAD + body.len();
        }
        (at, sum) == (bytes.len(), self.digest)
    }

    /// Yields the place and the body of each record in the bytes of a group that [is whole](Group::is_whole).
    pub fn records<'a>(&self, bytes: &'a [u8]) -> impl Iterator<Item = (Place, &'a [u8])> + use<'a> {
        let (mut position, mut rest) =
            (self.position + self.head_len() as u64, &bytes[self.head_len()..self.len as usize]);
        std::iter::from_fn(move || {
            let (record, after) = rest.split_at(record_size(rest)?);
            let place = Place { position, size: record.len() as u32 };
            (position, rest) = (place.end(), after);
            Some((place, &record[RECORD_HEAD..]))
        })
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
        fn a_group_head_likewise([salt, position, synced]: [u64; 3], index: Option<u64>, flipped: prop::sample::Index, bit in 0..8u8) {
            let entry = index.map(|index| Entry { term: !index, index, commit: index / 2, start: synced / 2, holds_members: bit > 3 });
            let group = Group { salt, position, synced, len: 99, digest: 7, entry };
            let mut head = group.encode();
            prop_assert_eq!(Group::decode(&head, position), Some(group));
            prop_assert_eq!(Group::decode(&head, position ^ 4096), None);
            *flipped.get_mut(&mut head) ^= 1u8 << bit;
            prop_assert_eq!(Group::decode(&head, position), None);
        }
    }
}
