//! Gathers the ranges that callers want from the disk into read jobs, one job at a time.
//!
//! The bytes that a job returns are kept by the cache.

use std::mem;
use std::ops::Range;

use super::blocks::{round_down, round_up};
use super::job::Work;

/// Ranges that are at most this far apart are joined, because reading the gap costs less than a second read.
pub const JOIN_GAP: u64 = 32 * 1024;
/// A job takes no more ranges once it has this many bytes, or this many ranges.
pub const READ_BYTES: u64 = 2 * 1024 * 1024;
const READ_RANGES: usize = 32;

#[derive(Default)]
pub struct Fetcher {
    /// The ranges for the next job, in whole blocks.
    wanted: Vec<Range<u64>>,
    wanted_bytes: u64,
    /// The lowest position of the job that is under way.
    reading_from: Option<u64>,
    /// The position of the first damaged record that was reported.
    damaged_at: Option<u64>,
}

impl Fetcher {
    /// Adds a range to the next job. Returns false if that job is full, or if another is still under way.
    pub fn want(&mut self, range: Range<u64>) -> bool {
        if self.reading_from.is_some() || self.wanted_bytes >= READ_BYTES || self.wanted.len() >= READ_RANGES {
            return false;
        }
        let (start, end) = (round_down(range.start), round_up(range.end));
        match self.wanted.iter_mut().rev().find(|wanted| (wanted.start..=wanted.end + JOIN_GAP).contains(&start)) {
            Some(wanted) => {
                self.wanted_bytes += end.saturating_sub(wanted.end);
                wanted.end = wanted.end.max(end);
            }
            None => {
                self.wanted_bytes += end - start;
                self.wanted.push(start..end);
            }
        }
        true
    }

    /// Makes the next job fail with an error that names this position.
    pub fn report_damage(&mut self, position: u64) {
        self.damaged_at.get_or_insert(position);
    }

    pub fn damaged_at(&self) -> Option<u64> {
        self.damaged_at
    }

    /// Whether the job under way reads anything before `position`, whose file must then stay.
    pub fn is_reading_before(&self, position: u64) -> bool {
        self.reading_from.is_some_and(|from| from < position)
    }

    pub fn next_read(&mut self) -> Option<Work> {
        if self.reading_from.is_some() {
            return None;
        }
        if let Some(position) = self.damaged_at {
            self.reading_from = Some(position);
            return Some(Work::Fail { position });
        }
        self.reading_from = Some(self.wanted.iter().map(|range| range.start).min()?);
        self.wanted_bytes = 0;
        Some(Work::Read(mem::take(&mut self.wanted)))
    }

    pub fn on_read(&mut self) {
        self.reading_from.take().expect("a read was under way");
    }
}
