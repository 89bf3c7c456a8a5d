//! Sleeps until a socket is ready or a deadline comes.

use std::os::fd::AsFd;
use std::time::Instant;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

const TIMER: u64 = u64::MAX;
const EVENTS_PER_WAIT: usize = 256;

/// A socket that needs attention.
#[derive(Clone, Copy)]
pub struct Ready {
    pub key: usize,
    /// There are bytes, or there is an error, to read.
    pub readable: bool,
    pub writable: bool,
}

/// An epoll instance. It is level-triggered, so one read per socket and turn is enough: that is fair, and no read comes
/// back empty.
pub struct Poller {
    epoll: Epoll,
    events: Box<[EpollEvent]>,
    /// The timer for deadlines. epoll's own timeout counts in milliseconds, which would show in every latency.
    timer: TimerFd,
    timer_set_for: Option<Instant>,
}

impl Poller {
    pub fn new() -> nix::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        epoll.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN, TIMER))?;
        Ok(Self { epoll, events: vec![EpollEvent::empty(); EVENTS_PER_WAIT].into(), timer, timer_set_for: None })
    }

    /// Watches `socket` for reading until it is closed.
    pub fn add(&self, socket: impl AsFd, key: usize) -> nix::Result<()> {
        self.epoll.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, key as u64))
    }

    pub fn watch_writes(&self, socket: impl AsFd, key: usize, watch: bool) -> nix::Result<()> {
        let writes = if watch { EpollFlags::EPOLLOUT } else { EpollFlags::empty() };
        self.epoll.modify(socket, &mut EpollEvent::new(EpollFlags::EPOLLIN | writes, key as u64))
    }

    /// Adds the sockets that need attention to `ready`, waiting for one until `deadline` at most.
    pub fn wait(&mut self, deadline: Instant, ready: &mut Vec<Ready>) -> nix::Result<()> {
        let left = deadline.saturating_duration_since(Instant::now());
        if !left.is_zero() && self.timer_set_for.replace(deadline) != Some(deadline) {
            // Setting the timer also clears its last expiry, so it is never read.
            self.timer.set(Expiration::OneShot(left.into()), TimerSetTimeFlags::empty())?;
        }
        let timeout = if left.is_zero() { EpollTimeout::ZERO } else { EpollTimeout::NONE };
        let count = match self.epoll.wait(&mut self.events, timeout) {
            Err(Errno::EINTR) => 0,
            result => result?,
        };
        ready.extend(self.events[..count].iter().filter(|event| event.data() != TIMER).map(|event| Ready {
            key: event.data() as usize,
            readable: event.events() != EpollFlags::EPOLLOUT,
            writable: event.events().contains(EpollFlags::EPOLLOUT),
        }));
        Ok(())
    }
}
