//! Gathers records into groups for the next write. The writer decides when that write starts.

use std::mem;

use super::blocks::{BLOCK, Blocks};
use super::format::{self, ENTRY_HEAD, Entry, Group, Place, RECORD_HEAD};

/// Recovery holds a whole group in memory, and repair loses less in a small one.
const GROUP_BYTES: u32 = 1024 * 1024;

/// Numbers the groups of a log that leads its copies, as they leave the tail.
pub struct Proposals {
    /// What the next group gets.
    pub next: Entry,
    /// The start that has been released. Only the last group of a write gets it, since it depends on all before.
    pub start: u64,
    /// The groups that have been numbered, and that Raft has yet to be given.
    pub made: Vec<Group>,
}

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
    pub proposals: Option<Proposals>,
}

impl Tail {
    pub fn new(salt: u64, segment_size: u64, position: u64) -> Self {
        let (blocks, groups, open, usual_len, proposals) = Default::default();
        Self { salt, segment_size, position, blocks, groups, open, usual_len, proposals }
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
        self.start(self.proposals.as_ref().map(|_| Entry::default())).position
    }

    fn start(&mut self, entry: Option<Entry>) -> Group {
        self.start_block();
        let mut group = Group { salt: self.salt, position: self.end(), synced: 0, len: 0, digest: 0, entry };
        group.len = group.head_len() as u32;
        self.groups.push(group);
        self.blocks.extend(&[0; ENTRY_HEAD][..group.head_len()]);
        self.open = true;
        group
    }

    fn start_block(&mut self) {
        if self.blocks.capacity() == 0 {
            self.blocks = Blocks::with_capacity(self.usual_len);
        }
        self.blocks.pad();
    }

    /// Appends one of Raft's own entries, which has `record` unless that is empty. It must fit in a block.
    pub fn append_entry(&mut self, entry: Entry, record: &[u8]) -> Group {
        self.start(Some(entry));
        if !record.is_empty() {
            self.append(&[record]);
        }
        self.open = false;
        self.blocks.pad();
        *self.groups.last().expect("a group was started")
    }

    /// Appends a group that the leader has sent. `bytes` are all of it.
    pub fn append_copy(&mut self, group: Group, bytes: &[u8]) {
        self.start_block();
        assert_eq!(group.position, self.end(), "every copy has a group at the same position");
        self.groups.push(group);
        self.blocks.extend(bytes);
        self.blocks.pad();
    }

    fn first_unproposed(&self) -> Option<usize> {
        self.groups.iter().position(|group| group.entry.is_some_and(|entry| entry.index == 0))
    }

    /// Whether some of its groups are yet to be numbered, and one of those is what `is_wanted`.
    pub fn has_unproposed(&self, is_wanted: impl Fn(&Group) -> bool) -> bool {
        self.first_unproposed().is_some_and(|first| self.groups[first..].iter().any(is_wanted))
    }

    /// Drops the groups that have not been numbered, and a release that none has announced.
    pub fn drop_unproposed(&mut self) {
        if let Some(first) = self.first_unproposed() {
            self.blocks.truncate((self.groups[first].position - self.position) as usize);
            self.groups.truncate(first);
        }
        self.open = false;
        self.proposals.iter_mut().for_each(|proposals| proposals.start = proposals.next.start);
    }

    fn number_groups(&mut self) {
        let (first, last) = (self.first_unproposed(), self.groups.len().saturating_sub(1));
        let Some((first, Proposals { next, start, made })) = first.zip(self.proposals.as_mut()) else { return };
        for (place, group) in self.groups.iter_mut().enumerate().skip(first) {
            next.start = if place == last { *start } else { next.start };
            group.entry = Some(Entry { holds_members: group.holds_members(), ..*next });
            next.index += 1;
            made.push(*group);
        }
    }

    /// Fills in the groups' heads, and returns the blocks to write at what was [`Tail::position`] before this call.
    pub fn take(&mut self, synced: u64) -> Blocks {
        self.blocks.pad();
        self.number_groups();
        for group in self.groups.drain(..) {
            assert!(
                synced <= group.position && group.position % BLOCK as u64 == 0,
                "a group must start on a fresh block"
            );
            let start = (group.position - self.position) as usize;
            self.blocks[start..][..group.head_len()].copy_from_slice(&Group { synced, ..group }.encode());
        }
        (self.position, self.open, self.usual_len) = (self.end(), false, self.blocks.len().min(GROUP_BYTES as usize));
        mem::take(&mut self.blocks)
    }
}
