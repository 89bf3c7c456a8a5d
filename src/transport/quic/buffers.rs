//! Bounds the sum of the QUIC buffers of a shard's connections.
//!
//! quinn does not say how much it holds, and a peer may fill any window that it has been given. So the windows are what
//! is limited. Each of a connection's three buffers has a small base size, and leases anything beyond that from a pool.
//! When a pool is empty, its connections keep to the base size and are only slower.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// The size that each of a connection's buffers may have without a lease.
pub const BASE_BYTES: usize = 32 * 1024;
/// Each pool has one part in this many of the memory that [`Pools::limit`] is given.
const POOL_DIVISOR: usize = 16;

/// The three pools of a shard. They are separate so that connections which exhaust one do not affect the others.
#[derive(Default)]
pub struct Pools {
    /// The pool for stream data that has been sent and is not yet acknowledged.
    pub(super) send: Arc<Pool>,
    /// The pool for stream data that a peer may send before it is read, in order or not.
    pub(super) receive: Arc<Pool>,
    /// The pool for datagrams that have arrived and are not yet read.
    pub(super) datagrams: Arc<Pool>,
}

impl Pools {
    /// Makes pools that never run out, for a client's one connection.
    pub fn unlimited() -> Self {
        let pools = Self::default();
        pools.limit(usize::MAX);
        pools
    }

    /// Sizes the pools for a shard that has this share of `limits.memory`. Leases above a lowered limit run out.
    pub fn limit(&self, memory: usize) {
        for pool in [&self.send, &self.receive, &self.datagrams] {
            pool.limit.store(memory / POOL_DIVISOR, Relaxed);
        }
    }
}

/// Only one thread uses a pool at a time. The counters are atomic because a client's connection moves between threads.
#[derive(Default)]
pub(super) struct Pool {
    limit: AtomicUsize,
    leased: AtomicUsize,
}

/// One buffer's part of a pool. Dropping it returns that part.
pub(super) struct Lease {
    pool: Arc<Pool>,
    /// The bytes beyond [`BASE_BYTES`].
    extra: usize,
}

impl Lease {
    pub fn new(pool: &Arc<Pool>) -> Self {
        Self { pool: pool.clone(), extra: 0 }
    }

    /// The size that the buffer may have now.
    pub fn size(&self) -> usize {
        BASE_BYTES + self.extra
    }

    /// The size that the buffer could have if it took all that is left in the pool.
    pub fn max_size(&self) -> usize {
        self.size() + self.pool.limit.load(Relaxed).saturating_sub(self.pool.leased.load(Relaxed))
    }

    /// Takes from the pool, or returns to it, so that the buffer may have `size` bytes.
    pub fn resize(&mut self, size: usize) {
        debug_assert!(size <= self.max_size(), "the pool does not have that much");
        let extra = size.saturating_sub(BASE_BYTES);
        self.pool.leased.store(self.pool.leased.load(Relaxed) - self.extra + extra, Relaxed);
        self.extra = extra;
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// Fits a connection's flow-control window to the rate at which its stream is read.
pub(super) struct ReceiveWindow {
    /// The lease covers all the credit that the peer may have. Credit cannot be taken back, so after the window has
    /// shrunk the lease stays larger until the peer has used the difference.
    lease: Lease,
    size: usize,
    /// The start of the present round, which lasts until a whole lease's worth has been read.
    round_start: Option<Instant>,
    read_in_round: usize,
}

impl ReceiveWindow {
    /// A round that takes less than this, plus a few round trips, shows that the window limits the peer.
    const FAST_ROUND: Duration = Duration::from_millis(20);
    /// A round that takes this many times as long shows that the window is larger than the peer needs.
    const SLOW_FACTOR: u32 = 16;

    pub fn new(pool: &Arc<Pool>) -> Self {
        Self { lease: Lease::new(pool), size: BASE_BYTES, round_start: None, read_in_round: 0 }
    }

    pub fn on_read(&mut self, bytes: usize) {
        self.read_in_round = self.read_in_round.saturating_add(bytes);
    }

    /// At the end of a round, returns the size for the next one, which is at most `max`.
    pub fn next_size(&mut self, now: Instant, rtt: Duration, max: usize) -> Option<usize> {
        let elapsed = now - *self.round_start.get_or_insert(now);
        if self.read_in_round < self.lease.size() {
            return None;
        }
        (self.round_start, self.read_in_round) = (Some(now), 0);
        self.lease.resize(self.size);
        let fast = Self::FAST_ROUND + 4 * rtt;
        if elapsed < fast {
            self.size = (2 * self.size).min(max).min(self.lease.max_size());
            self.lease.resize(self.size);
        } else if elapsed > Self::SLOW_FACTOR * fast {
            self.size = (self.size / 2).max(BASE_BYTES);
        }
        Some(self.size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_peers_credit_returns_to_the_pool_only_once_it_is_used() {
        let (pools, mut now) = (Pools::default(), Instant::now());
        pools.limit(POOL_DIVISOR * 3 * BASE_BYTES);
        let mut window = ReceiveWindow::new(&pools.receive);
        let mut round = |seconds| {
            now += Duration::from_secs(seconds);
            window.on_read(window.lease.size());
            let size = window.next_size(now, Duration::ZERO, usize::MAX).unwrap();
            (size / BASE_BYTES, pools.receive.leased.load(Relaxed) / BASE_BYTES)
        };
        assert_eq!([0, 0, 0].map(&mut round), [(2, 1), (4, 3), (4, 3)]);
        assert_eq!([9, 9, 9].map(&mut round), [(2, 3), (1, 1), (1, 0)]);
    }
}
