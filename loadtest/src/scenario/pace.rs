//! Open loop: things happen when they are due, whether or not the server has kept up.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use humantime::format_duration;

use crate::feed::Drive;
use crate::measure::Latencies;
use crate::net::TICK;

const NANOS_PER_SECOND: u128 = 1_000_000_000;

/// Events at a fixed rate, numbered from 0. Each time is worked out from the start, so no error builds up.
#[derive(Clone, Copy)]
pub struct Schedule {
    pub start: Instant,
    pub per_second: u64,
}

impl Schedule {
    pub fn due(self, number: u64) -> Instant {
        self.start
            + Duration::from_nanos((u128::from(number) * NANOS_PER_SECOND).div_ceil(self.per_second.into()) as u64)
    }

    /// How many events are due at or before `now`.
    fn due_by(self, now: Instant) -> u64 {
        ((now - self.start).as_nanos() * u128::from(self.per_second) / NANOS_PER_SECOND) as u64 + 1
    }
}

/// How many events at that rate fall within `duration`.
pub fn count_within(duration: Duration, per_second: u64) -> u64 {
    (duration.as_nanos() * u128::from(per_second)).div_ceil(NANOS_PER_SECOND) as u64
}

/// Publishes on a schedule. Each message carries the time when it was due, so a server that holds the publisher up
/// is charged for the wait.
pub struct Pacer {
    schedule: Schedule,
    total: u64,
    sent: u64,
    is_patient: bool,
    /// How late each batch left.
    pub lag: Latencies,
}

impl Pacer {
    pub fn new(per_second: u64, total: u64) -> Self {
        Self {
            lag: Latencies::default(),
            schedule: Schedule { start: Instant::now(), per_second },
            total,
            sent: 0,
            is_patient: false,
        }
    }

    /// Lets the publisher fall behind its schedule without failing the run.
    pub fn patient(self) -> Self {
        Self { is_patient: true, ..self }
    }

    /// The share of the messages that have gone.
    pub fn progress(&self) -> f64 {
        self.sent as f64 / self.total as f64
    }

    /// Publishes what is due, and returns when to call again; `None` once the last message's interval is over.
    pub fn publish(&mut self, feed: &mut impl Drive) -> Result<Option<Instant>> {
        let (now, next_due) = (Instant::now(), self.schedule.due(self.sent));
        if now < next_due {
            return Ok(Some(next_due));
        }
        if self.sent == self.total {
            return Ok(None);
        }
        ensure!(
            self.is_patient || now - next_due < feed.timeout(),
            "publishing fell {} behind: the server stalled, or {} messages a second is too many; lower --rate",
            format_duration(feed.timeout()),
            self.schedule.per_second,
        );

        let wanted = self.schedule.due_by(now).min(self.total) - self.sent;
        let first = feed.time(next_due);
        let interval = NANOS_PER_SECOND as f64 / self.schedule.per_second as f64;
        match feed.publish(now, wanted, |place| first + (place as f64 * interval) as u64)? {
            0 => Ok(Some(now + TICK)),
            count => {
                self.lag.record(self.lag.time(next_due), self.lag.time(now));
                self.sent += count;
                Ok(Some(self.schedule.due(self.sent)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_due_at_its_time_and_not_a_nanosecond_sooner() {
        let schedule = Schedule { start: Instant::now(), per_second: 30_000 };
        for number in [1, 2, 3, 29_999, 1 << 36] {
            assert_eq!(schedule.due_by(schedule.due(number)), number + 1);
            assert_eq!(schedule.due_by(schedule.due(number) - Duration::from_nanos(1)), number);
        }
    }

    #[test]
    fn a_rate_that_does_not_divide_a_second_does_not_drift() {
        let schedule = Schedule { start: Instant::now(), per_second: 7 };
        assert_eq!(schedule.due(7 * 3600) - schedule.start, Duration::from_secs(3600));
    }

    #[test]
    fn any_time_at_all_holds_the_first_event() {
        let count = |millis| count_within(Duration::from_millis(millis), 10);
        assert_eq!([count(0), count(1), count(100), count(101)], [0, 1, 1, 2]);
    }
}
