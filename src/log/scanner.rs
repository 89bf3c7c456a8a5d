//! Reads a log's files from start to end for recovery, with threads that read ahead. It does not interpret the bytes.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::panic::resume_unwind;
use std::thread::{Scope, ScopedJoinHandle};

use super::blocks::{Blocks, round_down};
use super::disk::{Disk, DiskError};
use super::segments::Segments;

const CHUNK: u64 = 2 * 1024 * 1024;
/// How many chunks are read at once.
const DEPTH: u64 = 3;

type Chunk = Result<Blocks, DiskError>;

/// A reader of ranges of the log. Bytes that are missing from the files read as zeros.
pub struct Scanner<'scope, 'env> {
    files: SegmentFiles<'env>,
    scope: &'scope Scope<'scope, 'env>,
    /// The chunk that is being read from, with its number.
    current: Option<(u64, Blocks)>,
    coming: BTreeMap<u64, ScopedJoinHandle<'scope, Chunk>>,
    spare: Blocks,
    /// A copy of the last range that spanned chunks.
    joined: Vec<u8>,
}

#[derive(Clone, Copy)]
pub struct SegmentFiles<'a> {
    pub disk: &'a dyn Disk,
    pub segments: &'a Segments,
    /// The length of each segment file that exists, by its number.
    pub lengths: &'a BTreeMap<u64, u64>,
}

impl SegmentFiles<'_> {
    fn chunk_size(&self) -> u64 {
        CHUNK.min(self.segments.size)
    }

    /// How many bytes of a chunk exist in the files.
    fn present(&self, chunk: u64) -> usize {
        let (position, size) = (chunk * self.chunk_size(), self.segments.size);
        let len = self.lengths.get(&(position / size)).map_or(0, |&len| round_down(len));
        len.saturating_sub(position % size).min(self.chunk_size()) as usize
    }

    fn read(&self, chunk: u64, spare: Blocks) -> Chunk {
        let mut blocks = if spare.is_empty() { Blocks::zeroed(self.chunk_size() as usize) } else { spare };
        let (there, missing) = blocks.split_at_mut(self.present(chunk));
        missing.fill(0);
        self.segments.read_into(self.disk, chunk * self.chunk_size(), there).map(|()| blocks)
    }
}

impl<'scope, 'env> Scanner<'scope, 'env> {
    pub fn new(files: SegmentFiles<'env>, scope: &'scope Scope<'scope, 'env>) -> Self {
        Self { files, scope, current: None, coming: BTreeMap::new(), spare: Blocks::default(), joined: vec![] }
    }

    pub fn get(&mut self, range: Range<u64>) -> Result<&[u8], DiskError> {
        let size = self.files.chunk_size();
        let part =
            |chunk: u64| range.start.saturating_sub(chunk * size) as usize..size.min(range.end - chunk * size) as usize;
        let (first, last) = (range.start / size, (range.end - 1) / size);
        if first == last {
            return Ok(&self.chunk(first)?[part(first)]);
        }
        let mut joined = mem::take(&mut self.joined);
        joined.clear();
        for chunk in first..=last {
            joined.extend_from_slice(&self.chunk(chunk)?[part(chunk)]);
        }
        self.joined = joined;
        Ok(&self.joined)
    }

    fn chunk(&mut self, chunk: u64) -> Result<&[u8], DiskError> {
        if let Some((_, blocks)) = self.current.take_if(|(number, _)| *number != chunk) {
            self.spare = blocks;
        }
        if self.current.is_none() {
            let files = self.files;
            // Only full-sized chunks are read ahead, since smaller ones are not worth a thread.
            for later in (chunk + 1..=chunk + DEPTH).filter(|&later| files.present(later) as u64 == CHUNK) {
                self.coming.entry(later).or_insert_with(|| {
                    let spare = mem::take(&mut self.spare);
                    self.scope.spawn(move || files.read(later, spare))
                });
            }
            let blocks = match self.coming.remove(&chunk) {
                Some(reader) => reader.join().unwrap_or_else(|panic| resume_unwind(panic)),
                None => files.read(chunk, mem::take(&mut self.spare)),
            };
            self.current = Some((chunk, blocks?));
        }
        Ok(self.current.as_ref().map_or(&[], |(_, blocks)| blocks))
    }
}
