//! Measures how often something has happened in the last few seconds.

use crate::time::Time;

const WINDOW_MILLIS: u64 = 4000;

/// The counts of two windows. It needs no timer, so an idle one costs nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rate {
    /// The end of the current window.
    until: u64,
    current: u64,
    previous: u64,
}

impl Rate {
    #[inline]
    pub fn count(&mut self, now: Time, count: u64) {
        if now.0 >= self.until {
            self.turn(now);
        }
        self.current += count;
    }

    #[cold]
    fn turn(&mut self, now: Time) {
        let until = (now.0 / WINDOW_MILLIS + 1) * WINDOW_MILLIS;
        let previous = if until == self.until + WINDOW_MILLIS { self.current } else { 0 };
        *self = Self { until, current: 0, previous };
    }

    pub fn per_second(mut self, now: Time) -> f64 {
        self.count(now, 0);
        let rest = (self.until - now.0) as f64 / WINDOW_MILLIS as f64;
        (self.current as f64 + self.previous as f64 * rest) * 1000.0 / WINDOW_MILLIS as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_rate_reads_true_at_any_moment_and_falls_to_nothing_once_it_ends() {
        let mut rate = Rate::default();
        for millis in (0..20_000).step_by(10) {
            assert!(millis < WINDOW_MILLIS || (rate.per_second(Time(millis)) - 300.0).abs() < 0.01);
            rate.count(Time(millis), 3);
        }
        assert_eq!([22_000, 24_000, 99_000].map(|millis| rate.per_second(Time(millis))), [150.0, 0.0, 0.0]);
    }
}
