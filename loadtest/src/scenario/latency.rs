//! Latency at a fixed rate.

use anyhow::Result;

use super::Run;
use super::pace::{Pacer, count_within};
use crate::args::Latency;
use crate::feed::{Drive, Plan};
use crate::measure::{Latencies, Measurement, Metric, Unit};
use crate::protocol::Protocol;

/// The part of the latency that had passed before the message left.
const LAG: [(f64, Metric); 2] = [
    (0.5, Metric::new("send_lag_p50_ns", "send lag p50", Unit::Nanoseconds)),
    (0.99, Metric::new("send_lag_p99_ns", "send lag p99", Unit::Nanoseconds)),
];

pub fn measure<P: Protocol>(run: &Run, args: &Latency) -> Result<Measurement> {
    let mut feed = run.open::<P>(Plan::broadcast(args.traffic.publishers, args.subscribers), run.settings())?;
    run.progress.begin("warming up");
    publish(run, &mut feed, args.rate, count_within(run.options.warm_up, args.rate))?;

    let total = args.traffic.messages.unwrap_or(count_within(run.options.duration, args.rate));
    let mut lag = Latencies::default();
    let span = run.metered(&mut feed, |feed| {
        lag = publish(run, feed, args.rate, total)?;
        Ok(())
    })?;

    let mut measurement = span.report(feed)?;
    for (quantile, metric) in LAG {
        measurement.add(metric, lag.quantile(quantile).as_nanos() as f64);
    }
    Ok(measurement)
}

/// Publishes `total` messages, and returns how late they left.
pub fn publish(run: &Run, feed: &mut impl Drive, rate: u64, total: u64) -> Result<Latencies> {
    let mut pacer = Pacer::new(rate, total);
    while let Some(next) = pacer.publish(feed)? {
        feed.turn(next)?;
        run.progress.show(pacer.progress());
    }
    Ok(pacer.lag)
}
