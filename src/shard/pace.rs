//! Decides how much may wait unsent in a socket. The rest waits in the outbox, where QoS, priority and `latest` act.

use std::time::{Duration, Instant};

pub const UNSENT_BYTES: u32 = 32 * 1024;
/// A fast socket gets a higher limit. The kernel spaces packets out, so with room for only one it would fall behind a
/// firehose.
const UNSENT_BYTES_IF_FAST: u32 = 512 * 1024;
/// A socket is fast if it sends [`UNSENT_BYTES_IF_FAST`] in this time.
const FAST: Duration = Duration::from_millis(8);
/// The rate is measured over this long, so that filling a stalled receiver's buffers does not look fast.
const PERIOD: Duration = Duration::from_millis(64);

/// Measures the rate at which a socket takes bytes.
pub struct Pace {
    since: Instant,
    bytes: u32,
    unsent: u32,
}

impl Pace {
    pub fn new(now: Instant) -> Self {
        Self { since: now, bytes: 0, unsent: UNSENT_BYTES }
    }

    /// Counts bytes that the socket took. Gives its new limit, if that changes.
    pub fn count(&mut self, now: Instant, bytes: usize) -> Option<u32> {
        self.bytes = self.bytes.saturating_add(bytes as u32);
        let elapsed = now - self.since;
        if elapsed < PERIOD {
            return None;
        }
        let is_fast = FAST * (self.bytes / UNSENT_BYTES_IF_FAST) >= elapsed;
        let (old, unsent) = (self.unsent, if is_fast { UNSENT_BYTES_IF_FAST } else { UNSENT_BYTES });
        *self = Self { since: now, bytes: 0, unsent };
        (unsent != old).then_some(unsent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_socket_that_stays_fast_may_hold_more() {
        let start = Instant::now();
        let mut pace = Pace::new(start);
        let mut count = |millis, mebibytes: usize| pace.count(start + Duration::from_millis(millis), mebibytes << 20);
        assert_eq!([count(1, 3), count(64, 0)], [None, None], "a burst");
        assert_eq!([count(100, 2), count(128, 2), count(192, 9)], [None, Some(UNSENT_BYTES_IF_FAST), None]);
        assert_eq!([count(200, 9), count(1000, 1)], [None, Some(UNSENT_BYTES)], "a stall");
    }
}
