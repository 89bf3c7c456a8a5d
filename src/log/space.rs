//! Counts the live bytes of each segment, and says how much room must be reserved behind the tail. The resizer acts on
//! that.
//!
//! ```text
//! start                          tail                                          end
//!   | records, live and dead ...   | for publishes | for bookkeeping | for copying |
//! ```
//!
//! The room is in segments that are already allocated. So on a full disk publishes stop first, consumers go on, and
//! there is always room to copy the oldest segment's live records forward and free it.

use std::collections::VecDeque;

use super::blocks::BLOCK;
use super::format::Place;
use super::segments::Manifest;
use crate::sabotage::Sabotage;

/// The most that padding and a group's head add to a record.
const FRAMING: u64 = 3 * BLOCK as u64;
/// A replicated log keeps this much more for Raft's own entries, so that a full disk does not prevent an election.
const RAFT_RESERVE: u64 = 16 * BLOCK as u64;
/// The most segments that are prepared for publishes.
const MAX_AHEAD: u64 = 4;

#[derive(Clone, Copy, Default)]
struct Usage {
    /// The bytes of the live records that start in the segment.
    live: u64,
    /// The size of the largest record that has been live since the segment last had none.
    largest: u32,
    first_group: Option<u64>,
}

/// How far the segments of one copy of a log reach, or those of a majority.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Allocation {
    pub end: u64,
    /// A disk has refused to let it reach further.
    pub is_full: bool,
}

impl Allocation {
    pub const UNLIMITED: Self = Self { end: u64::MAX, is_full: false };
}

pub struct Space {
    pub manifest: Manifest,
    /// The leader's reserve counts from the end that a majority has. Otherwise full followers could never take the
    /// acknowledgements that would free them.
    pub majority: Allocation,
    /// The room that is kept behind everything else.
    slack: u64,
    /// The usage of each segment, beginning with the one that holds the manifest's start.
    usage: VecDeque<Usage>,
    pub live: u64,
    largest: u64,
    /// The size of a checkpoint. A new one must be written before the last one can be deleted.
    pub checkpoint: u64,
}

impl Space {
    pub fn new(manifest: Manifest) -> Self {
        let (majority, slack) = (Allocation::UNLIMITED, FRAMING + manifest.replica.map_or(0, |_| RAFT_RESERVE));
        Self { manifest, majority, slack, usage: VecDeque::new(), live: 0, largest: 0, checkpoint: 0 }
    }

    /// The position up to which records may be appended.
    #[inline]
    pub fn limit(&self) -> u64 {
        self.manifest.end.min(self.majority.end)
    }

    /// Forgets the groups from `position` on, which must have no live records.
    pub fn cut(&mut self, position: u64) {
        while self.usage.back().is_some_and(|last| last.first_group.is_none_or(|first| first >= position)) {
            self.usage.pop_back();
        }
    }

    /// Counts every record as dead.
    pub fn let_go_of_all(&mut self) {
        self.usage.iter_mut().for_each(|usage| (usage.live, usage.largest) = (0, 0));
        (self.live, self.largest) = (0, 0);
    }

    /// The size of the largest live record, or more.
    pub fn largest(&self) -> u64 {
        self.largest
    }

    #[inline]
    fn index(&self, position: u64) -> usize {
        debug_assert!(position >= self.manifest.start, "the position is in a deleted segment");
        let shift = self.manifest.segment_size.trailing_zeros();
        ((position >> shift) - (self.manifest.start >> shift)) as usize
    }

    #[inline]
    pub fn note_group(&mut self, position: u64) {
        let index = self.index(position);
        if self.usage.len() <= index {
            self.usage.resize(index + 1, Usage::default());
            self.usage[index].first_group = Some(position);
        }
    }

    #[inline]
    pub fn hold(&mut self, place: Place) {
        let index = self.index(place.position);
        let usage = &mut self.usage[index];
        usage.live += u64::from(place.size);
        usage.largest = usage.largest.max(place.size);
        self.live += u64::from(place.size);
        self.largest = self.largest.max(place.size.into());
    }

    #[inline]
    pub fn let_go(&mut self, place: Place) {
        let index = self.index(place.position);
        let usage = &mut self.usage[index];
        debug_assert!(usage.live >= u64::from(place.size), "a record was let go that was not held");
        usage.live -= u64::from(place.size);
        self.live -= u64::from(place.size);
        if usage.live == 0 {
            usage.largest = 0;
        }
    }

    /// Yields the first group of each segment that has one, from the segment of `position` on, and whether that segment
    /// has live records.
    pub fn groups_from(&self, position: u64) -> impl Iterator<Item = (u64, bool)> {
        let usage = self.usage.range(self.index(position).min(self.usage.len())..);
        usage.filter_map(|usage| Some((usage.first_group?, usage.live > 0)))
    }

    /// Adopts the manifest that is now on disk, and forgets the segments before its start.
    pub fn resized(&mut self, manifest: Manifest) {
        assert!(manifest.start >= self.manifest.start, "the log's start only moves forward");
        assert!(manifest.end >= self.manifest.end, "room that was reserved has been taken away");
        let deleted = self.usage.drain(..self.index(manifest.start).min(self.usage.len()));
        let lost: u64 = deleted.map(|usage| usage.live).sum();
        // The planted fault is left for the simulator's own checks to find.
        assert!(lost == 0 || Sabotage::ReclaimOutOfOrder.is_on(), "a segment with live records was deleted");
        assert_eq!(
            lost + self.usage.iter().map(|usage| usage.live).sum::<u64>(),
            self.live,
            "live bytes are miscounted"
        );
        self.live -= lost;
        self.largest = self.usage.iter().map(|usage| usage.largest).max().unwrap_or(0).into();
        self.manifest = manifest;
    }

    /// Where the log must end for `size` more bytes of copies to fit behind `tail`.
    #[inline]
    pub fn end_for_copy(&self, tail: u64, size: u64) -> u64 {
        tail + size + self.slack
    }

    /// Where the log must end for `size` bytes of bookkeeping to fit, and to leave room for copying one segment.
    #[inline]
    pub fn end_for_bookkeeping(&self, tail: u64, size: u64) -> u64 {
        self.end_for_copy(tail, size) + self.checkpoint + self.segment_copy().min(2 * self.live)
    }

    /// The most that copying one segment's live records can take.
    #[inline]
    fn segment_copy(&self) -> u64 {
        self.manifest.segment_size * 3 / 2 + self.largest
    }

    /// Where the log must end for a publish of `size` bytes to fit, and to leave room for bookkeeping and copying. A
    /// long log reserves more for bookkeeping, since copying takes longer to free space there.
    #[inline]
    pub fn end_for_publish(&self, tail: u64, size: u64) -> u64 {
        let bookkeeping = (self.manifest.segment_size / 2).max((tail - self.manifest.start) / 128);
        let copying = self.checkpoint + self.segment_copy() + size.saturating_sub(self.largest);
        self.end_for_copy(tail, size) + copying + bookkeeping
    }

    /// How much room to allocate ahead for publishes. A log that has grown more gets more.
    pub fn ahead(&self, tail: u64) -> u64 {
        let size = self.manifest.segment_size;
        (tail - self.manifest.start).clamp(size / 2, MAX_AHEAD * size)
    }
}
