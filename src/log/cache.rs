//! Keeps the extents that were lately written or read in memory, within a limit. The fetcher decides what to read.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::blocks::Blocks;

pub struct Cache {
    /// The extents by their first position, for look-ups.
    extents: BTreeMap<u64, Arc<Blocks>>,
    /// The extents that count against the limit, oldest first, which is the order of eviction.
    order: VecDeque<(u64, Arc<Blocks>)>,
    bytes: usize,
    limit: usize,
    /// The value that the limit returns to when the memory budget allows.
    configured_limit: usize,
    /// The extents of the last read job. They stay until the next job's arrive, so that they can be used however small
    /// the cache is.
    last_read: Vec<(u64, Arc<Blocks>)>,
}

impl Cache {
    pub fn new(limit: usize) -> Self {
        let (extents, order, last_read) = Default::default();
        Self { extents, order, bytes: 0, limit, configured_limit: limit, last_read }
    }

    /// The bytes from `position` to the end of the extent that holds it.
    #[inline]
    pub fn from(&self, position: u64) -> Option<&[u8]> {
        let (start, blocks) = self.extents.range(..=position).next_back()?;
        blocks.get((position - start) as usize..)
    }

    /// Gives the extent that holds `position`, and the place of that position in it.
    pub fn share(&self, position: u64) -> Option<(Arc<Blocks>, usize)> {
        let (start, blocks) = self.extents.range(..=position).next_back()?;
        Some((blocks.clone(), (position - start) as usize))
    }

    /// Forgets everything, and goes back to the limit that it was made with.
    pub fn clear(&mut self) {
        *self = Self::new(self.configured_limit);
    }

    pub fn keep_written(&mut self, position: u64, blocks: Arc<Blocks>) {
        self.index(position, &blocks);
        self.enqueue(position, blocks);
    }

    pub fn keep_read(&mut self, extents: Vec<(u64, Blocks)>) {
        for (position, blocks) in std::mem::take(&mut self.last_read) {
            self.enqueue(position, blocks);
        }
        for (position, blocks) in extents {
            let blocks = Arc::new(blocks);
            self.index(position, &blocks);
            self.last_read.push((position, blocks));
        }
    }

    /// Makes an extent findable. No indexed extent lies within another, so the one that starts last before a position
    /// also reaches furthest.
    fn index(&mut self, position: u64, blocks: &Arc<Blocks>) {
        let end = position + blocks.len() as u64;
        if self.from(position).is_some_and(|known| known.len() > blocks.len()) {
            return;
        }
        while let Some((&inner, _)) =
            self.extents.range(position..end).next().filter(|&(start, it)| start + it.len() as u64 <= end)
        {
            self.extents.remove(&inner);
        }
        self.extents.insert(position, blocks.clone());
    }

    fn enqueue(&mut self, position: u64, blocks: Arc<Blocks>) {
        self.bytes += blocks.capacity();
        self.order.push_back((position, blocks));
        while self.bytes > self.limit
            && let Some((position, blocks)) = self.order.pop_front()
        {
            self.bytes -= blocks.capacity();
            if self.extents.get(&position).is_some_and(|kept| Arc::ptr_eq(kept, &blocks)) {
                self.extents.remove(&position);
            }
        }
    }

    /// The memory that counts against the limit.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Keeps the cache within `bytes`, and within the limit that it was made with.
    pub fn set_limit(&mut self, bytes: usize) {
        self.limit = self.configured_limit.min(bytes);
    }
}
