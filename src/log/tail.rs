//! Gathers records into groups for the next write. The writer decides when that write starts.

use std::mem;

use super::blocks::{BLOCK, Blocks};
use super::format::{self, GROUP_HEAD, Group, Place, RECORD_HEAD};

/// Recovery holds a whole group in memory, and repair loses less in a small one.
const GROUP_BYTES: u32 = 1024 * 1024;

/// The groups that are not yet being written. All of a group's records start in the same segment as the group, so a log
/// can be cut at any segment's first group.
pub struct Tail {
    salt: u64,
    segment_size: u64,
    /// Where `blocks` will be written.
    pub position: u64,
    pub blocks: Blocks,
    groups: Vec<Group>,
    /// Whether the last group takes more records.
    open: bool,
    /// The size of the last write, as a guess at that of the next.
    usual_len: usize,
}

impl Tail {
    pub fn new(salt: u64, segment_size: u64, position: u64) -> Self {
        Self { salt, segment_size, position, blocks: Blocks::default(), groups: vec![], open: false, usual_len: 0 }
    }

    #[inline]
    pub fn end(&self) -> u64 {
        self.position + self.blocks.len() as u64
    }

    /// Appends a record made of `parts`. Returns its place, and the position of its group.
    #[inline]
    pub fn append(&mut self, parts: &[&[u8]]) -> (Place, u64) {
        let size = RECORD_HEAD + parts.iter().map(|part| part.len()).sum::<usize>();
        let offset_mask = self.segment_size - 1;
        let segment_end = |group: &Group| (group.position | offset_mask) + 1;
        let fits = |group: &Group| group.len < GROUP_BYTES && group.end() + size as u64 <= segment_end(group);
        if !(self.open && self.groups.last().is_some_and(fits)) {
            self.start_group();
        }
        let (start, position) = (self.blocks.len(), self.end());
        self.blocks.extend(&[0; RECORD_HEAD]);
        parts.iter().for_each(|part| self.blocks.extend(part));
        let record = &mut self.blocks[start..];
        format::seal_record(self.salt, position, record);
        let group = self.groups.last_mut().expect("a group is open");
        debug_assert!(size > RECORD_HEAD, "recovery takes an empty record for the end of its group");
        debug_assert_eq!(position, group.end(), "a group's records must be contiguous");
        debug_assert!(position < segment_end(group), "a record must start in the segment of its group");
        group.len += size as u32;
        group.digest = format::digest(group.digest, record);
        (Place { position, size: size as u32 }, group.position)
    }

    /// Starts a group on a fresh block, and returns its position.
    pub fn start_group(&mut self) -> u64 {
        if self.blocks.capacity() == 0 {
            self.blocks = Blocks::with_capacity(self.usual_len);
        }
        self.blocks.pad();
        let position = self.end();
        self.groups.push(Group { salt: self.salt, position, synced: 0, len: GROUP_HEAD as u32, digest: 0 });
        self.blocks.extend(&[0; GROUP_HEAD]);
        self.open = true;
        position
    }

    /// Fills in the groups' heads, and returns the blocks to write at what was [`Tail::position`] before this call.
    pub fn take(&mut self, synced: u64) -> Blocks {
        self.blocks.pad();
        for group in self.groups.drain(..) {
            assert!(
                synced <= group.position && group.position % BLOCK as u64 == 0,
                "a group must start on a fresh block"
            );
            let start = (group.position - self.position) as usize;
            self.blocks[start..][..GROUP_HEAD].copy_from_slice(&Group { synced, ..group }.encode());
        }
        (self.position, self.open, self.usual_len) = (self.end(), false, self.blocks.len().min(GROUP_BYTES as usize));
        mem::take(&mut self.blocks)
    }
}
