//! Reading records back. What is not in memory is fetched, and the caller asks again after the next job is done.

use super::blocks::{BLOCK, round_up};
use super::format::{self, GROUP_HEAD, Group, RECORD_HEAD};
use super::{Log, Place, Work};

const CURSOR_READ: u64 = 512 * 1024;

/// A place in a walk through the records.
#[derive(Clone, Copy, Debug)]
pub struct Cursor {
    pub position: u64,
    group_end: u64,
}

impl Cursor {
    pub fn at_group(position: u64) -> Self {
        Self { position, group_end: position }
    }
}

/// What a cursor is at.
pub enum Step {
    /// [`Log::record`] has it, and the cursor comes after it.
    Record(Place, Cursor),
    /// The start of a group, or padding; the cursor comes after it.
    Framing(Cursor),
    Fetching,
}

impl Log {
    /// The bytes from `position` on, as far as they are in one piece in memory.
    #[inline]
    fn bytes_from(&self, position: u64) -> &[u8] {
        let bytes = match &self.writing {
            _ if position >= self.tail.position => self.tail.blocks.get((position - self.tail.position) as usize..),
            Some(blocks) if position >= self.written => blocks.get((position - self.written) as usize..),
            _ => self.cache.from(position),
        };
        bytes.unwrap_or_default()
    }

    /// A record's body, if it is in memory. It is checked each time, since the disk may have changed it.
    ///
    /// If it is not given, call [`Log::fetch`].
    #[inline]
    pub fn record(&self, place: Place) -> Option<&[u8]> {
        let bytes = self.bytes_from(place.position).get(..place.size as usize)?;
        format::open_record(self.space.manifest.salt, place.position, bytes)
            .filter(|it| it.len() + RECORD_HEAD == bytes.len())
    }

    /// Asks for a record that [`Log::record`] did not give. If that was because it is damaged, the next job fails.
    pub fn fetch(&mut self, place: Place) {
        if !self.has(place) {
            self.read_ahead(place.position, place.size.into());
        } else if self.record(place).is_none() {
            self.report_damage(place.position);
        }
    }

    /// Whether a record is in memory.
    #[inline]
    pub fn has(&self, place: Place) -> bool {
        self.bytes_from(place.position).len() >= place.size as usize
    }

    /// Asks for bytes that will soon be needed, unless they are here or gone. Says whether more may be asked for.
    #[inline]
    pub fn read_ahead(&mut self, position: u64, len: u64) -> bool {
        let is_needed =
            (self.start()..self.written).contains(&position) && (self.bytes_from(position).len() as u64) < len;
        !is_needed || self.reading.is_none() && self.cache.want(position..self.written.min(position + len))
    }

    /// Keeps about `len` bytes from `position` on in memory.
    pub fn stay_ahead(&mut self, position: u64, len: u64) {
        let here = self.bytes_from(position).len() as u64;
        if here < len / 2 {
            // With an overlap, for the record that is cut at the end of what is here.
            self.read_ahead(position + here.saturating_sub(BLOCK as u64), len);
        }
    }

    /// Makes the next job fail, and so stops the broker.
    pub fn report_damage(&mut self, position: u64) {
        self.damaged_at.get_or_insert(position);
    }

    /// Looks at what a cursor is at. That must be written already.
    pub fn step(&mut self, cursor: Cursor) -> Step {
        let Cursor { position, group_end } = cursor;
        if position >= group_end && position != round_up(position) {
            return Step::Framing(Cursor::at_group(round_up(position)));
        }
        let bytes = self.bytes_from(position);
        let size = if position < group_end { format::record_size(bytes).unwrap_or(RECORD_HEAD) } else { GROUP_HEAD };
        if position < group_end && position + size as u64 > group_end {
            self.report_damage(position);
        } else if bytes.len() < size {
            self.read_ahead(position, CURSOR_READ.max(size as u64));
        } else if position < group_end {
            let place = Place { position, size: size as u32 };
            return Step::Record(place, Cursor { position: place.end(), group_end });
        } else if let Some(group) = Group::decode(bytes, position) {
            return Step::Framing(Cursor { position: position + GROUP_HEAD as u64, group_end: group.end() });
        } else {
            self.report_damage(position);
        }
        Step::Fetching
    }

    /// Keeps the cache within `bytes`, and within the size that the log was opened with.
    pub fn limit_cache(&mut self, bytes: usize) {
        self.cache.limit = self.cache.configured_limit.min(bytes);
    }

    pub fn cached_bytes(&self) -> usize {
        self.cache.bytes
    }

    /// All before this position has been handed to the disk.
    pub fn written(&self) -> u64 {
        self.written
    }

    pub(super) fn next_read(&mut self) -> Option<Work> {
        if self.reading.is_some() {
            return None;
        }
        if let Some(position) = self.damaged_at {
            self.reading = Some(position);
            return Some(Work::Fail { position });
        }
        let ranges = self.cache.take_wanted();
        self.reading = Some(ranges.iter().map(|range| range.start).min()?);
        Some(Work::Read(ranges))
    }
}
