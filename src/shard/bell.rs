//! How a shard learns that it has mail.
//!
//! A shard sleeps on its own ring, not in glommio, so that one system call both sends a turn's output and waits for
//! the next input. A glommio channel cannot wake it there, and cannot be polled while empty without storing a waker
//! each time. So a sender also rings the receiver's bell, and the receiver takes just as many items as were rung.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use io_uring::opcode;
use io_uring::types::Fd;
use rustix::event::{EventfdFlags, eventfd};

use super::ring::{Ring, Token};
use crate::placement::{MAX_SHARDS, ShardId, ShardSet};

/// Aligned so that no two shards' bells share a cache line.
#[repr(align(128))]
pub struct Bell {
    /// The senders whose counts may be above zero, so that a turn spends nothing on idle peers.
    senders: [AtomicU64; MAX_SHARDS / 64],
    asleep: AtomicBool,
    stop: AtomicBool,
    counts: Box<[AtomicU32]>,
    alarm: OwnedFd,
}

impl Bell {
    pub fn new(shards: usize) -> io::Result<Self> {
        let (senders, asleep, stop) = Default::default();
        let counts = (0..shards).map(|_| AtomicU32::new(0)).collect();
        Ok(Self { senders, asleep, stop, counts, alarm: eventfd(0, EventfdFlags::CLOEXEC)? })
    }

    /// Announces one item, which is already in the channel from `sender`.
    pub fn ring(&self, sender: ShardId) {
        self.counts[sender.index()].fetch_add(1, SeqCst);
        self.senders[sender.index() / 64].fetch_or(1 << (sender.0 % 64), SeqCst);
        if self.asleep.swap(false, SeqCst) {
            self.sound_alarm();
        }
    }

    pub fn ask_to_stop(&self) {
        self.stop.store(true, SeqCst);
        self.sound_alarm();
    }

    pub fn is_asked_to_stop(&self) -> bool {
        self.stop.load(SeqCst)
    }

    /// Who has sent how many items since the last call.
    pub fn take(&self) -> impl Iterator<Item = (ShardId, u32)> {
        let senders = self.senders.each_ref().map(|word| if word.load(SeqCst) == 0 { 0 } else { word.swap(0, SeqCst) });
        ShardSet(senders).map(|sender| (sender, self.counts[sender.index()].swap(0, SeqCst)))
    }

    pub fn is_rung(&self) -> bool {
        self.senders.iter().any(|word| word.load(SeqCst) != 0)
    }

    /// Runs `sleep`, unless there is mail. Mail that comes later sounds the alarm.
    pub fn sleep_unless_rung(&self, sleep: impl FnOnce()) {
        // Either the sender sees this flag, or the check below sees its mark.
        self.asleep.store(true, SeqCst);
        if !self.is_rung() {
            sleep();
        }
        self.asleep.store(false, SeqCst);
    }

    /// Has each alarm complete on `ring`, until a completion says that no more will.
    pub fn listen(&self, ring: &mut Ring) {
        // A repeating poll fires on every write, so the counter never needs reading.
        let poll = opcode::PollAdd::new(Fd(self.alarm.as_raw_fd()), libc::POLLIN as u32).multi(true).build();
        // SAFETY: it points to no memory, and the bell outlives the shard.
        unsafe { ring.push(Token::Bell, poll) };
    }

    /// Wakes the shard, or keeps it from its next sleep.
    pub fn sound_alarm(&self) {
        rustix::io::write(&self.alarm, &1u64.to_ne_bytes()).expect("an eventfd takes a write");
    }
}
