//! A histogram of delays, with the clock that its times are read on.

use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use super::{Measurement, Metric, Unit};

/// The longest delay that can be recorded. A longer one counts as this.
const LONGEST: Duration = Duration::from_secs(3600);

const PERCENTILES: [(f64, Metric); 5] = [
    (0.5, Metric::new("latency_p50_ns", "latency p50", Unit::Nanoseconds)),
    (0.9, Metric::new("latency_p90_ns", "latency p90", Unit::Nanoseconds)),
    (0.99, Metric::new("latency_p99_ns", "latency p99", Unit::Nanoseconds)),
    (0.999, Metric::new("latency_p999_ns", "latency p99.9", Unit::Nanoseconds)),
    (1.0, Metric::new("latency_max_ns", "latency max", Unit::Nanoseconds)),
];

pub struct Latencies {
    epoch: Instant,
    nanoseconds: Histogram<u64>,
}

impl Default for Latencies {
    fn default() -> Self {
        let nanoseconds = Histogram::new_with_max(LONGEST.as_nanos() as u64, 3).expect("the bounds are valid");
        Self { epoch: Instant::now(), nanoseconds }
    }
}

impl Latencies {
    /// An empty histogram on the same clock.
    pub fn sibling(&self) -> Self {
        Self { epoch: self.epoch, ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.nanoseconds.is_empty()
    }

    /// Converts an instant to the time that a message carries, which is in nanoseconds and never 0.
    pub fn time(&self, instant: Instant) -> u64 {
        (instant - self.epoch).as_nanos() as u64 + 1
    }

    pub fn record(&mut self, from: u64, to: u64) {
        self.nanoseconds.saturating_record(to.saturating_sub(from));
    }

    pub fn clear(&mut self) {
        self.nanoseconds.reset();
    }

    pub fn quantile(&self, quantile: f64) -> Duration {
        Duration::from_nanos(self.nanoseconds.value_at_quantile(quantile))
    }

    pub fn report(&self, measurement: &mut Measurement) {
        for (quantile, metric) in PERCENTILES {
            measurement.add(metric, self.quantile(quantile).as_nanos() as f64);
        }
    }
}
