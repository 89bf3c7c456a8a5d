//! The timers of an established connection, for sending heartbeats, noticing a silent broker and confirming messages.

use std::time::{Duration, Instant};

use crate::wire::native::MISSED_HEARTBEATS;

/// How long a message stays unconfirmed before the client flushes by itself. Without that, a broken connection would
/// put in doubt everything since the application's last flush, however long ago.
pub const CONFIRM_AFTER: Duration = Duration::from_secs(1);

/// The shortest interval that the protocol allows.
const MIN_INTERVAL: Duration = Duration::from_millis(100);

/// A timer that is later than this shows that the process was paused.
const PAUSE: Duration = Duration::from_millis(250);

pub struct Timers {
    interval: Duration,
    last_sent: Instant,
    /// The time since which the client has been reading and has received nothing. Time spent not reading does not count
    /// against the broker.
    silent_since: Option<Instant>,
    confirm_at: Option<Instant>,
}

impl Timers {
    pub fn new(now: Instant, interval: Duration) -> Self {
        Self { interval: interval.max(MIN_INTERVAL), last_sent: now, silent_since: Some(now), confirm_at: None }
    }

    pub fn sent(&mut self, now: Instant, needs_flush: bool) {
        self.last_sent = now;
        self.confirm_at = needs_flush.then(|| self.confirm_at.unwrap_or(now + CONFIRM_AFTER));
    }

    pub fn heard(&mut self, now: Instant, listening: bool) {
        self.silent_since = listening.then_some(now);
    }

    /// How long the broker has been silent, if that is too long.
    pub fn silence(&mut self, now: Instant, listening: bool) -> Option<Duration> {
        // A process that was paused has not listened, and its socket may be full of messages.
        let since = self.silent_since.filter(|_| now <= self.deadline() + PAUSE);
        self.silent_since = listening.then(|| since.unwrap_or(now));
        (now >= self.silent_since? + self.timeout()).then(|| self.timeout())
    }

    /// Returns true once for each interval in which nothing was sent.
    pub fn heartbeat_due(&mut self, now: Instant) -> bool {
        let due = now >= self.last_sent + self.interval;
        if due {
            self.last_sent = now;
        }
        due
    }

    /// Returns true once, when messages have been unconfirmed for [`CONFIRM_AFTER`].
    pub fn confirmation_due(&mut self, now: Instant) -> bool {
        self.confirm_at.take_if(|at| now >= *at).is_some()
    }

    pub fn deadline(&self) -> Instant {
        let give_up = self.silent_since.map(|since| since + self.timeout());
        give_up.into_iter().chain(self.confirm_at).fold(self.last_sent + self.interval, Instant::min)
    }

    fn timeout(&self) -> Duration {
        self.interval * MISSED_HEARTBEATS
    }
}
