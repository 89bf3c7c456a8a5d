//! The broker's time, which does not jump when the system's clock is set. The shards read the clock, and the core is
//! only given the time.

use std::fmt;
use std::ops::Add;
use std::time::{Duration, Instant, SystemTime};

use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

/// The system's clock counts as having been set once it differs from the broker's by more than this.
const MAX_DRIFT_MILLIS: u64 = 250;
/// A reading of both clocks that takes longer than this is repeated, since it would look as if one had been set.
const MAX_READ_TIME: Duration = Duration::from_millis(10);

/// Milliseconds since 1970, less every step that the system's clock has taken while a broker ran on this data. So a
/// deadline means the same after a step, and after a restart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct Time(pub u64);

impl Add<Duration> for Time {
    type Output = Self;

    #[inline]
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis().try_into().unwrap_or(u64::MAX)))
    }
}

/// Nanoseconds since 1970 by the system's clock, which is what a stream notes of each message. Its text is RFC 3339.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Timestamp(pub u64);

impl Timestamp {
    pub fn now() -> Self {
        Self(0) + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }
    pub fn millis(self) -> u64 {
        self.0 / 1_000_000
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_nanos(SystemTime::UNIX_EPOCH + Duration::from_nanos(self.0)).fmt(f)
    }
}

impl From<Timestamp> for String {
    fn from(timestamp: Timestamp) -> Self {
        timestamp.to_string()
    }
}

/// A time outside the years that a timestamp can hold is read as the nearest that it can.
impl TryFrom<String> for Timestamp {
    type Error = time::error::Parse;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let nanos = OffsetDateTime::parse(&text, &Rfc3339)?.unix_timestamp_nanos();
        Ok(Self(nanos.clamp(0, u64::MAX.into()) as u64))
    }
}

/// What the system's clock showed at one moment of the broker's time. The default says that the two are the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub time: Time,
    pub wall: Time,
}

impl Reading {
    /// What the system's clock shows at `time`, for a timestamp that people read.
    pub fn wall_at(self, time: Time) -> Time {
        Time(self.wall.0.saturating_add(time.0).saturating_sub(self.time.0))
    }

    /// Whether the system's clock has been set between this reading and a later one.
    #[inline]
    pub fn disagrees_with(self, later: Self) -> bool {
        self.wall_at(later.time).0.abs_diff(later.wall.0) > MAX_DRIFT_MILLIS
    }
}

/// Derives the broker's time from the monotonic clock, so that setting the system's clock moves no deadline.
#[derive(Clone, Copy)]
pub struct Clock {
    started: Instant,
    at: Time,
}

impl Clock {
    /// Starts the clock from `last`, which is the latest reading in the logs.
    pub fn start(last: Reading) -> Self {
        let (started, wall) = read_both();
        Self::resume(last, started, wall)
    }

    /// Makes a clock that goes on from `last`, plus the time that the system's clock says has passed since.
    pub fn resume(last: Reading, started: Instant, wall: Time) -> Self {
        Self::new(started, Time(last.time.0.saturating_add(wall.0.saturating_sub(last.wall.0))))
    }

    pub fn read(&self) -> Reading {
        let (instant, wall) = read_both();
        Reading { time: self.time(instant), wall }
    }

    pub fn new(started: Instant, at: Time) -> Self {
        Self { started, at }
    }

    pub fn started_at(&self) -> Time {
        self.at
    }

    #[inline]
    pub fn time(&self, instant: Instant) -> Time {
        self.at + instant.saturating_duration_since(self.started)
    }

    pub fn instant(&self, time: Time) -> Option<Instant> {
        self.started.checked_add(Duration::from_millis(time.0.saturating_sub(self.at.0)))
    }
}

/// Reads the monotonic clock and the system's at the same moment.
fn read_both() -> (Instant, Time) {
    loop {
        let (instant, wall) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        if instant.elapsed() <= MAX_READ_TIME {
            return (instant, Time(0) + wall);
        }
    }
}
