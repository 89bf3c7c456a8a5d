//! What idle connections cost the broker, and how long one message takes to reach them all.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Run;
use crate::args::Idle;
use crate::feed::{Drive, Feed, Plan};
use crate::measure::{Measurement, Metric, Process, Unit};
use crate::protocol::Protocol;

const EACH: Metric = Metric::new("memory_per_connection_bytes", "broker memory per connection", Unit::Bytes);
const MEMORY: Metric = Metric::new("memory_bytes", "broker memory", Unit::Bytes);
const REACH_HALF: Metric = Metric::new("broadcast_half_ns", "broadcast reaches half", Unit::Nanoseconds);
const REACH_ALL: Metric = Metric::new("broadcast_all_ns", "broadcast reaches all", Unit::Nanoseconds);

pub fn measure<P: Protocol>(run: &Run, args: &Idle) -> Result<Measurement> {
    let memory = || run.server.process.as_ref().map(Process::resident_bytes).transpose();

    // The publisher connects first, so that what the broker sets up only once is not charged to the subscribers.
    run.progress.begin("connecting");
    let mut feed = Feed::<P>::new(Plan::broadcast(1, args.connections), run.settings())?;
    let before = memory()?;
    feed.subscribe(|share| run.progress.show(share))?;
    run.progress.begin("settling");
    rest(run, &mut feed, run.options.warm_up)?;
    let quiet = run.metered(&mut feed, |feed| rest(run, feed, run.options.duration))?;
    let after = memory()?;

    let now = Instant::now();
    let time = feed.network.heard.latencies.time(now);
    while feed.publish(now, 1, |_| time)? == 0 {
        feed.turn(now)?;
    }
    feed.drain()?;
    feed.finish()?;

    let mut measurement = Measurement { product: feed.product, ..Measurement::default() };
    if let Some((before, after)) = before.zip(after) {
        // In later rounds a broker reuses the memory of the first, and would seem to need none.
        if run.is_first_round {
            measurement.add(EACH, after.saturating_sub(before) as f64 / f64::from(args.connections));
        }
        measurement.add(MEMORY, after as f64);
    }
    quiet.usage.report_cpu(0, &mut measurement);
    for (quantile, metric) in [(0.5, REACH_HALF), (1.0, REACH_ALL)] {
        measurement.add(metric, feed.network.heard.latencies.quantile(quantile).as_nanos() as f64);
    }
    Ok(measurement)
}

/// Does nothing but keep the connections alive.
fn rest<P: Protocol>(run: &Run, feed: &mut Feed<P>, duration: Duration) -> Result<()> {
    let start = Instant::now();
    loop {
        let elapsed = feed.turn(start + duration)? - start;
        if elapsed >= duration {
            return Ok(());
        }
        run.progress.show(elapsed.div_duration_f64(duration));
    }
}
