//! The buffers that all of a shard's sockets receive into. The kernel picks one when data comes, so an idle
//! connection holds none.

use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU16, Ordering};

use io_uring::types::BufRingEntry;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::ring::Ring;

pub const GROUP: u16 = 0;
pub const BUFFER_BYTES: usize = 64 * 1024;
const MAX_BUFFERS: u16 = 256;
/// The kernel takes buffers in rotation, so the fewer there are, the warmer they stay in the cache.
const FIRST_BUFFERS: u16 = 4;

/// A buffer that the kernel has filled. Give it back with [`Buffers::give_back`].
pub struct Filled {
    id: u16,
    len: usize,
}

/// Its memory is never unmapped: the kernel may hold a buffer for as long as the ring lives.
pub struct Buffers {
    entries: NonNull<BufRingEntry>,
    memory: NonNull<u8>,
    tail: u16,
    in_use: u16,
    with_kernel: u16,
}

fn map<T>(bytes: usize) -> io::Result<NonNull<T>> {
    // SAFETY: a new private mapping, at an address that the kernel chooses, overlaps nothing.
    let start =
        unsafe { mmap_anonymous(ptr::null_mut(), bytes, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE) };
    Ok(NonNull::new(start?.cast()).expect("a mapping is not at address 0"))
}

impl Buffers {
    pub fn register(ring: &Ring, group: u16) -> io::Result<Self> {
        let entries = map::<BufRingEntry>(usize::from(MAX_BUFFERS) * size_of::<BufRingEntry>())?;
        let memory = map(usize::from(MAX_BUFFERS) * BUFFER_BYTES)?;
        // SAFETY: the entries are page-aligned, zeroed, as many as stated, and never unmapped.
        unsafe { ring.submitter().register_buf_ring_with_flags(entries.as_ptr() as u64, MAX_BUFFERS, group, 0) }?;
        let mut buffers = Self { entries, memory, tail: 0, in_use: 0, with_kernel: 0 };
        buffers.grow();
        Ok(buffers)
    }

    /// Brings more buffers into use, up to the limit.
    pub fn grow(&mut self) {
        let from = self.in_use;
        self.in_use = (from + FIRST_BUFFERS).min(MAX_BUFFERS);
        (from..self.in_use).for_each(|id| self.offer(id));
    }

    pub fn available(&self) -> usize {
        self.with_kernel.into()
    }

    /// Takes the buffer that a completion names.
    ///
    /// # Safety
    ///
    /// `id` and `len` must come from one completion of a receive in this group, and be used only once.
    pub unsafe fn take(&mut self, id: u16, len: usize) -> Filled {
        self.with_kernel -= 1;
        Filled { id, len }
    }

    pub fn bytes<'a>(&self, filled: &'a Filled) -> &'a [u8] {
        // SAFETY: the kernel wrote `len` bytes there, and cannot touch them until `filled` is given back.
        unsafe { std::slice::from_raw_parts(self.start_of(filled.id), filled.len) }
    }

    pub fn give_back(&mut self, filled: Filled) {
        self.offer(filled.id);
    }

    fn start_of(&self, id: u16) -> *mut u8 {
        self.memory.as_ptr().wrapping_add(usize::from(id) * BUFFER_BYTES)
    }

    fn offer(&mut self, id: u16) {
        // SAFETY: the index is within the ring. It has an entry for every buffer, so the one at the tail is free.
        let entry = unsafe { self.entries.add((self.tail % MAX_BUFFERS).into()).as_mut() };
        entry.set_addr(self.start_of(id) as u64);
        entry.set_len(BUFFER_BYTES as u32);
        entry.set_bid(id);
        self.tail = self.tail.wrapping_add(1);
        self.with_kernel += 1;
        // SAFETY: the tail is an aligned `u16` in the first entry, which the kernel only reads.
        let tail = unsafe { AtomicU16::from_ptr(BufRingEntry::tail(self.entries.as_ptr()).cast_mut()) };
        tail.store(self.tail, Ordering::Release);
    }
}
