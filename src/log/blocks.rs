//! Buffers that are aligned for direct I/O, and the rounding of positions to whole blocks.

use std::ops::{Deref, DerefMut};

/// The unit of all reading and writing. A write never touches a block that holds synced data.
pub const BLOCK: usize = 4096;

pub fn round_up(position: u64) -> u64 {
    position.next_multiple_of(BLOCK as u64)
}

pub fn round_down(position: u64) -> u64 {
    position - position % BLOCK as u64
}

/// Bytes that start at a multiple of [`BLOCK`] in memory.
#[derive(Default)]
pub struct Blocks {
    /// The vector never grows in place, since a reallocation could break the alignment.
    bytes: Vec<u8>,
    start: usize,
}

impl Blocks {
    pub fn with_capacity(capacity: usize) -> Self {
        let mut bytes = Vec::<u8>::with_capacity(capacity + BLOCK);
        let start = bytes.as_ptr().addr().wrapping_neg() % BLOCK;
        bytes.resize(start, 0);
        Self { bytes, start }
    }

    pub fn zeroed(len: usize) -> Self {
        let mut bytes = vec![0u8; len + BLOCK];
        let start = bytes.as_ptr().addr().wrapping_neg() % BLOCK;
        bytes.truncate(start + len);
        Self { bytes, start }
    }

    /// The memory that the buffer takes, in bytes.
    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    #[inline]
    pub fn extend(&mut self, more: &[u8]) {
        // The slack of the alignment stays unused, or the capacity, and so the cache, would depend on an address.
        if self.len() + more.len() > self.bytes.capacity().saturating_sub(BLOCK) {
            self.grow(more.len());
        }
        self.bytes.extend_from_slice(more);
    }

    pub fn truncate(&mut self, len: usize) {
        self.bytes.truncate(self.start + len);
    }

    /// Fills the last block with zeros.
    pub fn pad(&mut self) {
        self.extend(&[0; BLOCK][..self.len().wrapping_neg() % BLOCK]);
    }

    #[cold]
    fn grow(&mut self, more: usize) {
        let mut larger = Self::with_capacity((self.len() + more).max(2 * self.len()).next_multiple_of(BLOCK));
        larger.bytes.extend_from_slice(self);
        *self = larger;
    }
}

impl Deref for Blocks {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[self.start..]
    }
}

impl DerefMut for Blocks {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..]
    }
}

impl AsRef<[u8]> for Blocks {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
