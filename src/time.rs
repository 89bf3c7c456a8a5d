//! The broker's time.

use std::ops::Add;
use std::time::{Duration, Instant, SystemTime};

/// Milliseconds since 1970, so that a deadline means the same after a restart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(pub u64);

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis().try_into().unwrap_or(u64::MAX)))
    }
}

/// Reads the system's clock once, and from then on only counts. Setting the clock expires nothing while running.
#[derive(Clone, Copy)]
pub struct Clock {
    started: Instant,
    at: Time,
}

impl Clock {
    pub fn start() -> Self {
        Self::new(Instant::now(), Time(0) + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
    }

    pub fn new(started: Instant, at: Time) -> Self {
        Self { started, at }
    }

    #[inline]
    pub fn time(&self, instant: Instant) -> Time {
        self.at + instant.saturating_duration_since(self.started)
    }

    pub fn instant(&self, time: Time) -> Option<Instant> {
        self.started.checked_add(Duration::from_millis(time.0.saturating_sub(self.at.0)))
    }
}
