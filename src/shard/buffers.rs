//! The buffers that all of a shard's sockets receive into. The kernel picks one when data comes, so an idle
//! connection holds none.

use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU16, Ordering};

use io_uring::types::BufRingEntry;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::ring::Ring;

/// A set of buffers of one size.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Group {
    pub id: u16,
    pub buffer_bytes: usize,
    most: u16,
    /// How many buffers are added at a time. The kernel takes them in rotation, so with fewer they stay in the
    /// processor's cache.
    step: u16,
}

pub const USUAL: Group = Group { id: 0, buffer_bytes: 64 * 1024, most: 256, step: 4 };
pub const PACKETS: Group = Group { id: 1, ..USUAL };
/// These buffers are for a socket that has more waiting than a usual one takes. A larger turn needs fewer sends for
/// each message.
pub const BULK: Group = Group { id: 2, buffer_bytes: 224 * 1024, most: 8, step: 1 };

/// A buffer that the kernel has filled. Give it back with [`Buffers::give_back`].
pub struct Filled {
    id: u16,
    len: usize,
}

/// Its memory is never unmapped: the kernel may hold a buffer for as long as the ring lives.
pub struct Buffers {
    group: Group,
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
    pub fn register(ring: &Ring, group: Group) -> io::Result<Self> {
        let entries = map::<BufRingEntry>(usize::from(group.most) * size_of::<BufRingEntry>())?;
        let memory = map(usize::from(group.most) * group.buffer_bytes)?;
        // SAFETY: the entries are page-aligned, zeroed, as many as stated, and never unmapped.
        unsafe { ring.submitter().register_buf_ring_with_flags(entries.as_ptr() as u64, group.most, group.id, 0) }?;
        let mut buffers = Self { group, entries, memory, tail: 0, in_use: 0, with_kernel: 0 };
        buffers.grow();
        Ok(buffers)
    }

    /// Brings more buffers into use, up to the limit.
    pub fn grow(&mut self) {
        let from = self.in_use;
        self.in_use = (from + self.group.step).min(self.group.most);
        (from..self.in_use).for_each(|id| self.offer(id));
    }

    pub fn bytes_in_use(&self) -> usize {
        usize::from(self.in_use) * self.group.buffer_bytes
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
        self.memory.as_ptr().wrapping_add(usize::from(id) * self.group.buffer_bytes)
    }

    fn offer(&mut self, id: u16) {
        // SAFETY: the index is within the ring. It has an entry for every buffer, so the one at the tail is free.
        let entry = unsafe { self.entries.add((self.tail % self.group.most).into()).as_mut() };
        entry.set_addr(self.start_of(id) as u64);
        entry.set_len(self.group.buffer_bytes as u32);
        entry.set_bid(id);
        self.tail = self.tail.wrapping_add(1);
        self.with_kernel += 1;
        // SAFETY: the tail is an aligned `u16` in the first entry, which the kernel only reads.
        let tail = unsafe { AtomicU16::from_ptr(BufRingEntry::tail(self.entries.as_ptr()).cast_mut()) };
        tail.store(self.tail, Ordering::Release);
    }
}
