//! Wakes a shard when another thread has something for it. The items themselves travel by other channels.
//!
//! A shard sleeps on its own ring, not in glommio, so that one system call both sends a turn's output and waits for the
//! next input. A glommio channel cannot wake it there, and stores a task's waker each time that it is polled while
//! empty. So a sender also notifies the receiver's [`Waker`], and the receiver takes exactly as many items as it was
//! notified of.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use io_uring::opcode;
use io_uring::types::Fd;
use rustix::event::{EventfdFlags, eventfd};

use super::ring::{Ring, Token};
use crate::placement::{MAX_SHARDS, ShardId, ShardSet};

/// It is aligned so that no two shards' wakers share a cache line.
#[repr(align(128))]
pub struct Waker {
    /// The senders whose counts may be above zero, so that a turn spends nothing on idle peers.
    senders: [AtomicU64; MAX_SHARDS / 64],
    asleep: AtomicBool,
    stop: AtomicBool,
    counts: Box<[AtomicU32]>,
    eventfd: OwnedFd,
}

impl Waker {
    pub fn new(shards: usize) -> io::Result<Self> {
        let (senders, asleep, stop) = Default::default();
        let counts = (0..shards).map(|_| AtomicU32::new(0)).collect();
        Ok(Self { senders, asleep, stop, counts, eventfd: eventfd(0, EventfdFlags::CLOEXEC)? })
    }

    /// Announces one item, which is already in the channel from `sender`.
    pub fn notify(&self, sender: ShardId) {
        self.counts[sender.index()].fetch_add(1, SeqCst);
        self.senders[sender.index() / 64].fetch_or(1 << (sender.0 % 64), SeqCst);
        if self.asleep.swap(false, SeqCst) {
            self.wake();
        }
    }

    pub fn ask_to_stop(&self) {
        self.stop.store(true, SeqCst);
        self.wake();
    }

    pub fn is_asked_to_stop(&self) -> bool {
        self.stop.load(SeqCst)
    }

    /// Returns how many items each shard has sent since the last call.
    pub fn take(&self) -> impl Iterator<Item = (ShardId, u32)> {
        let senders = self.senders.each_ref().map(|word| if word.load(SeqCst) == 0 { 0 } else { word.swap(0, SeqCst) });
        ShardSet(senders).map(|sender| (sender, self.counts[sender.index()].swap(0, SeqCst)))
    }

    pub fn is_notified(&self) -> bool {
        self.senders.iter().any(|word| word.load(SeqCst) != 0)
    }

    /// Runs `sleep`, unless an item has come. An item that comes later wakes the shard.
    pub fn sleep_unless_notified(&self, sleep: impl FnOnce()) {
        // Either the sender sees this flag, or the check below sees its mark.
        self.asleep.store(true, SeqCst);
        if !self.is_notified() {
            sleep();
        }
        self.asleep.store(false, SeqCst);
    }

    /// Makes each wake-up a completion on `ring`. Call it again after a completion that says that no more will follow.
    pub fn listen(&self, ring: &mut Ring) {
        // A repeating poll fires on every write, so the counter never needs reading.
        let poll = opcode::PollAdd::new(Fd(self.eventfd.as_raw_fd()), libc::POLLIN as u32).multi(true).build();
        // SAFETY: it points to no memory, and the waker outlives the shard.
        unsafe { ring.push(Token::Waker, poll) };
    }

    /// Wakes the shard, or keeps it from its next sleep.
    pub fn wake(&self) {
        rustix::io::write(&self.eventfd, &1u64.to_ne_bytes()).expect("an eventfd takes a write");
    }
}
