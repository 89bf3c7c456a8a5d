//! Owns a shard's io_uring, which is the only place where the shard waits. Each operation's memory is left to its
//! caller.

use std::io;
use std::time::Duration;

use io_uring::types::{SubmitArgs, Timespec};
use io_uring::{IoUring, squeue};

use crate::connections::Slot;

const SUBMISSIONS: u32 = 512;
/// The kernel keeps completions beyond this for later, and loses none.
const COMPLETIONS: u32 = 4096;

/// What a completion is for. A slot is not used again while an operation on it is under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Waker,
    Accept(u32),
    Receive(Slot),
    Send(Slot),
    /// These two are for the UDP socket.
    Packets,
    PacketsSent(u32),
    /// These two are for the links to other nodes.
    LinkReceive(u32),
    LinkSend(u32),
}

impl Token {
    fn pack(self) -> u64 {
        let (kind, index) = match self {
            Self::Waker => (0, 0),
            Self::Accept(listener) => (1, listener),
            Self::Receive(slot) => (2, slot.0),
            Self::Send(slot) => (3, slot.0),
            Self::Packets => (4, 0),
            Self::PacketsSent(key) => (5, key),
            Self::LinkReceive(key) => (6, key),
            Self::LinkSend(key) => (7, key),
        };
        kind << 32 | u64::from(index)
    }

    fn unpack(data: u64) -> Self {
        match (data >> 32, data as u32) {
            (0, _) => Self::Waker,
            (1, listener) => Self::Accept(listener),
            (2, slot) => Self::Receive(Slot(slot)),
            (3, slot) => Self::Send(Slot(slot)),
            (4, _) => Self::Packets,
            (5, key) => Self::PacketsSent(key),
            (6, key) => Self::LinkReceive(key),
            (_, key) => Self::LinkSend(key),
        }
    }
}

pub struct Completion {
    pub token: Token,
    result: i32,
    pub flags: u32,
}

impl Completion {
    pub fn result(&self) -> io::Result<usize> {
        usize::try_from(self.result).map_err(|_| io::Error::from_raw_os_error(-self.result))
    }
}

pub struct Ring(IoUring);

impl Ring {
    /// Makes a ring for the calling thread alone. The kernel then does its share of the work only when asked, in
    /// batches, and never interrupts a turn.
    pub fn new() -> io::Result<Self> {
        let mut builder = IoUring::builder();
        builder.setup_cqsize(COMPLETIONS).setup_submit_all();
        builder.setup_single_issuer().setup_defer_taskrun().setup_taskrun_flag();
        let ring = builder.build(SUBMISSIONS)?;
        // A seccomp filter may allow making a ring, and not entering it.
        ring.submit_and_wait(0)?;
        Ok(Self(ring))
    }

    pub fn submitter(&self) -> io_uring::Submitter<'_> {
        self.0.submitter()
    }

    /// Queues an operation.
    ///
    /// # Safety
    ///
    /// All that `entry` points to, and its descriptor, must stay valid until its last completion is reaped.
    pub unsafe fn push(&mut self, token: Token, entry: squeue::Entry) {
        let entry = entry.user_data(token.pack());
        // SAFETY: the caller keeps the entry's memory alive.
        while unsafe { self.0.submission().push(&entry) }.is_err() {
            check(self.0.submit());
        }
    }

    /// Hands the queued operations to the kernel, without waiting.
    pub fn submit(&mut self) {
        let queue = self.0.submission();
        let needed = !queue.is_empty() || queue.taskrun() || queue.cq_overflow();
        drop(queue);
        if needed {
            check(self.0.submit());
        }
    }

    /// Hands the queued operations to the kernel, and sleeps until something completes or `timeout` has passed.
    pub fn submit_and_wait(&mut self, timeout: Option<Duration>) {
        check(match timeout.map(Timespec::from) {
            Some(timeout) => self.0.submitter().submit_with_args(1, &SubmitArgs::new().timespec(&timeout)),
            None => self.0.submit_and_wait(1),
        });
    }

    /// Whether something has completed, or would with the next [`Ring::submit`]. It makes no system call.
    pub fn has_completions(&mut self) -> bool {
        self.0.submission().taskrun() || !self.0.completion().is_empty()
    }

    pub fn reap(&mut self, completions: &mut Vec<Completion>) {
        completions.extend(self.0.completion().map(|entry| Completion {
            token: Token::unpack(entry.user_data()),
            result: entry.result(),
            flags: entry.flags(),
        }));
    }
}

/// Panics on a lasting error. After a signal, a timeout or a shortage in the kernel, the next turn tries again.
fn check(entered: io::Result<usize>) {
    if let Err(error) = entered {
        let passing = matches!(error.raw_os_error(), Some(libc::EINTR | libc::ETIME | libc::EBUSY | libc::EAGAIN));
        assert!(passing, "io_uring_enter failed: {error}");
    }
}
