//! Reads a list of records straight from the segments, for a job that needs far more of them than the cache holds.

use std::ops::Range;
use std::sync::Arc;

use super::blocks::{Blocks, round_down, round_up};
use super::disk::{Disk, DiskError};
use super::fetcher::{JOIN_GAP, READ_BYTES};
use super::format::{self, Place};
use super::segments::Segments;

pub struct RecordReader {
    segments: Arc<Segments>,
    salt: u64,
    /// The positions whose bytes are at the start of `blocks`.
    window: Range<u64>,
    blocks: Blocks,
}

impl RecordReader {
    pub(super) fn new(segments: Arc<Segments>, salt: u64) -> Self {
        Self { segments, salt, window: 0..0, blocks: Blocks::default() }
    }

    /// Decodes a record's body. If that takes a read, it also covers those of the `later` records that follow closely.
    pub fn read<'a, T>(
        &'a mut self,
        disk: &dyn Disk,
        place: Place,
        later: impl Iterator<Item = Place>,
        decode: impl FnOnce(&'a [u8]) -> Option<T>,
    ) -> Result<T, DiskError> {
        if place.position < self.window.start || place.end() > self.window.end {
            let (start, mut end) = (round_down(place.position), place.end());
            for next in later.take_while(|next| next.end() <= start + READ_BYTES) {
                if !(end..end + JOIN_GAP).contains(&next.position) {
                    break;
                }
                end = next.end();
            }
            let len = (round_up(end) - start) as usize;
            if self.blocks.len() < len {
                self.blocks = Blocks::zeroed(len.next_power_of_two());
            }
            self.segments.read_into(disk, start, &mut self.blocks[..len])?;
            self.window = start..start + len as u64;
        }
        let bytes = &self.blocks[(place.position - self.window.start) as usize..][..place.size as usize];
        let record = format::open_record(self.salt, place.position, bytes).and_then(decode);
        record.ok_or_else(|| self.segments.damage(disk, place.position, "has a damaged record").into())
    }
}
