//! The CPU that the broker and the load generator use over a stretch of time, and which of them was the limit.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Figure, Measurement, Metric, Process, Unit};

const DELIVERIES: Metric = Metric::new("deliveries_per_second", "deliveries", Unit::PerSecond);
const PUBLISHES: Metric = Metric::new("publishes_per_second", "publishes", Unit::PerSecond);
const BROKER_COST: Metric = Metric::new("broker_cpu_per_delivery_ns", "broker CPU per delivery", Unit::Nanoseconds);
const BROKER_CPU: Metric = Metric::new("broker_cpu_cores", "broker CPU", Unit::Cores);
const OWN_COST: Metric = Metric::new("generator_cpu_per_delivery_ns", "generator CPU per delivery", Unit::Nanoseconds);
const OWN_CPU: Metric = Metric::new("generator_cpu_cores", "generator CPU", Unit::Cores);

/// Whatever is busy for this share of the time has nothing more to give.
const SATURATED: f64 = 0.9;

pub struct Meter<'a> {
    start: Instant,
    own: Reading<'a>,
    broker: Option<Reading<'a>>,
}

impl<'a> Meter<'a> {
    pub fn start(own: &'a Process, broker: Option<&'a Process>) -> Result<Self> {
        Ok(Self { broker: broker.map(Reading::take).transpose()?, own: Reading::take(own)?, start: Instant::now() })
    }

    pub fn stop(self) -> Result<Usage> {
        let elapsed = self.start.elapsed();
        let load = |reading: Reading| reading.load_since(elapsed);
        Ok(Usage { elapsed, own: load(self.own)?, broker: self.broker.map(load).transpose()? })
    }
}

struct Reading<'a> {
    process: &'a Process,
    cpu_time: Duration,
    busy_times: HashMap<i32, Duration>,
}

impl<'a> Reading<'a> {
    fn take(process: &'a Process) -> Result<Self> {
        Ok(Self { process, cpu_time: process.cpu_time()?, busy_times: process.busy_times() })
    }

    fn load_since(self, elapsed: Duration) -> Result<Load> {
        let now = Self::take(self.process)?;
        let cores = (now.cpu_time - self.cpu_time).div_duration_f64(elapsed);
        let before = |thread| self.busy_times.get(thread).copied().unwrap_or_default();
        let busiest = now.busy_times.iter().map(|(thread, time)| time.saturating_sub(before(thread))).max();
        // A broker with a thread for each core is limited by its busiest thread, and one with a pool of threads by its
        // cores.
        let busy =
            f64::max(busiest.unwrap_or_default().div_duration_f64(elapsed), cores / self.process.cores()? as f64);
        Ok(Load { cores, saturated: busy >= SATURATED })
    }
}

#[derive(Clone, Copy)]
struct Load {
    cores: f64,
    saturated: bool,
}

pub struct Usage {
    pub elapsed: Duration,
    own: Load,
    broker: Option<Load>,
}

impl Usage {
    /// The generator sleeps whenever it has nothing to do, so if it was saturated, that was by real work.
    fn generator_was_the_limit(&self) -> bool {
        self.own.saturated && !self.broker.is_some_and(|broker| broker.saturated)
    }

    /// The share of a core that the broker used, if its process is known.
    pub fn broker_cores(&self) -> Option<f64> {
        self.broker.map(|load| load.cores)
    }

    pub fn report_deliveries(&self, deliveries: u64, measurement: &mut Measurement) {
        self.report_rate(DELIVERIES, deliveries, measurement);
    }

    pub fn report_rates(&self, publishes: u64, deliveries: u64, measurement: &mut Measurement) {
        for (metric, count) in [(DELIVERIES, deliveries), (PUBLISHES, publishes)] {
            self.report_rate(metric, count, measurement);
        }
    }

    pub fn report_rate(&self, metric: Metric, count: u64, measurement: &mut Measurement) {
        let value = count as f64 / self.elapsed.as_secs_f64();
        measurement.figures.push(Figure { metric, value, lower_bound: self.generator_was_the_limit() });
    }

    /// Reports the broker's CPU time for each of `count` messages, if its process is known.
    pub fn report_broker_cost(&self, metric: Metric, count: u64, measurement: &mut Measurement) {
        if let Some(Load { cores, .. }) = self.broker {
            measurement.add(metric, cores * self.elapsed.as_nanos() as f64 / count as f64);
        }
    }

    /// Reports the share of a core that each side used, and what a delivery cost it if there were any.
    pub fn report_cpu(&self, deliveries: u64, measurement: &mut Measurement) {
        for (load, cost, share) in [(self.broker, BROKER_COST, BROKER_CPU), (Some(self.own), OWN_COST, OWN_CPU)] {
            let Some(Load { cores, .. }) = load else { continue };
            if deliveries > 0 {
                measurement.add(cost, cores * self.elapsed.as_nanos() as f64 / deliveries as f64);
            }
            measurement.add(share, cores);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn usage(own_saturated: bool, broker_saturated: Option<bool>) -> Usage {
        let load = |saturated| Load { cores: 0.5, saturated };
        Usage { elapsed: Duration::from_secs(2), own: load(own_saturated), broker: broker_saturated.map(load) }
    }

    #[test]
    fn a_rate_is_a_lower_bound_when_only_the_generator_is_known_to_be_saturated() {
        assert!(usage(true, Some(false)).generator_was_the_limit());
        assert!(usage(true, None).generator_was_the_limit());
        assert!(!usage(true, Some(true)).generator_was_the_limit());
        assert!(!usage(false, Some(false)).generator_was_the_limit());
    }

    #[test]
    fn half_a_core_for_two_seconds_is_a_microsecond_for_each_of_a_million_deliveries() {
        let mut measurement = Measurement::default();
        usage(false, Some(false)).report_cpu(1_000_000, &mut measurement);
        let cost = measurement.figures.iter().find(|figure| figure.metric == BROKER_COST);
        assert_eq!(cost.unwrap().value, 1000.0);
    }
}
