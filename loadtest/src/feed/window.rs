//! Keeps publishers a bounded distance ahead of the slowest subscriber.

use std::time::{Duration, Instant};

/// The most bytes that may be in flight, which is little enough that a healthy broker never has cause to drop a
/// message.
const MAX_BYTES: u64 = 16 << 20;
/// A generous guess at what a message takes beside its payload.
const OVERHEAD: u64 = 64;

/// Counts the messages in flight. A message is *in flight* until every subscriber that should get it has.
pub struct Window {
    size: u64,
    sent: u64,
    arrived: u64,
    waiting_since: Instant,
}

impl Window {
    pub fn new(messages: u64, payload_size: usize, now: Instant) -> Self {
        let size = messages.min(MAX_BYTES / (payload_size as u64 + OVERHEAD)).max(1);
        Self { size, sent: 0, arrived: 0, waiting_since: now }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn sent(&self) -> u64 {
        self.sent
    }

    pub fn in_flight(&self) -> u64 {
        self.sent.saturating_sub(self.arrived)
    }

    pub fn room(&self) -> u64 {
        self.size.saturating_sub(self.in_flight())
    }

    pub fn has_room_for(&self, count: u64) -> bool {
        self.in_flight() + count <= self.size
    }

    pub fn add_sent(&mut self, count: u64, now: Instant) {
        if self.in_flight() == 0 {
            self.waiting_since = now;
        }
        self.sent += count;
    }

    /// Restarts the stall timer, after a time in which nothing could have arrived.
    pub fn restart_wait(&mut self, now: Instant) {
        self.waiting_since = now;
    }

    pub fn set_arrived(&mut self, total: u64, now: Instant) {
        if total > self.arrived {
            (self.arrived, self.waiting_since) = (total, now);
        }
    }

    /// Whether messages are in flight, and none has arrived for `timeout`.
    pub fn is_stalled(&self, now: Instant, timeout: Duration) -> bool {
        self.in_flight() > 0 && now - self.waiting_since >= timeout
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn room_comes_back_as_messages_arrive() {
        let now = Instant::now();
        let mut window = Window::new(10, 128, now);
        window.add_sent(10, now);
        assert!(!window.has_room_for(1));
        window.set_arrived(3, now);
        assert!(window.has_room_for(3) && !window.has_room_for(4));
    }

    #[test]
    fn large_messages_shrink_the_window_but_never_shut_it() {
        let size = |payload| Window::new(20_000, payload, Instant::now()).size();
        assert_eq!([size(128), size(1 << 20), size(16 << 20)], [20_000, 15, 1]);
    }

    #[test]
    fn a_last_message_that_never_arrives_is_a_stall_and_a_pause_is_not() {
        let start = Instant::now();
        let mut window = Window::new(10, 128, start);
        assert!(!window.is_stalled(start + 60 * SECOND, 5 * SECOND));

        window.add_sent(2, start + 60 * SECOND);
        assert!(!window.is_stalled(start + 61 * SECOND, 5 * SECOND));
        window.set_arrived(1, start + 62 * SECOND);
        window.set_arrived(1, start + 66 * SECOND);
        assert!(!window.is_stalled(start + 66 * SECOND, 5 * SECOND));
        assert!(window.is_stalled(start + 67 * SECOND, 5 * SECOND));
    }
}
