//! Fills a durable's backlog while nobody subscribes, and then drains it.

use anyhow::{Context, Result, ensure};

use super::Run;
use super::kept::random_name;
use super::throughput::{Limit, TIMED_EVERY, flood};
use crate::args;
use crate::feed::KeptFeed;
use crate::measure::{Measurement, Metric, Process, Unit};
use crate::protocol::{Backlog, Keeping, Kind};

pub const FILL: Metric = Metric::new("fill_per_second", "fill", Unit::PerSecond);
const FILL_COST: Metric = Metric::new("broker_cpu_per_fill_ns", "broker CPU per message filled", Unit::Nanoseconds);
pub const DRAIN: Metric = Metric::new("drain_per_second", "drain", Unit::PerSecond);
pub const DRAIN_COST: Metric =
    Metric::new("broker_cpu_per_drain_ns", "broker CPU per message drained", Unit::Nanoseconds);
pub const MEMORY: Metric = Metric::new("memory_bytes", "broker memory when full", Unit::Bytes);
pub const MEMORY_EACH: Metric = Metric::new("memory_per_message_bytes", "broker memory per message", Unit::Bytes);

pub fn measure<P: Keeping>(run: &Run, args: &args::Backlog) -> Result<Measurement> {
    let name = args.name.clone().unwrap_or_else(random_name);
    let backlog = Backlog {
        name,
        kind: Kind::Durable,
        queue_type: args.amqp.queue_type,
        consumers: 1,
        prefetch: args.prefetch,
        pulls: false,
        placement: Default::default(),
    };
    if args.drain_only {
        return resume::<P>(run, backlog, args.messages);
    }
    run.with_new_backlog::<P>(backlog, args.in_flight, |feed, measurement| {
        fill(run, feed, args.messages, measurement)?;
        if args.fill_only { Ok(()) } else { drain(run, feed, args.messages, measurement) }
    })
}

/// Drains what an earlier run has left. After a failure the backlog stays, to be looked into.
fn resume<P: Keeping>(run: &Run, backlog: Backlog, messages: u64) -> Result<Measurement> {
    let name = backlog.name.clone();
    let mut feed = KeptFeed::<P>::new(backlog, 1, run.settings())?;
    let holds = feed.count()?.with_context(|| format!("the server has no backlog {name}; make it with --fill-only"))?;
    ensure!(
        holds == messages,
        "the backlog holds {holds} messages, not {messages}: some were lost or repeated, or --messages is not that of the fill"
    );
    feed.expect(messages);

    let mut measurement = Measurement { product: feed.product.clone(), ..Measurement::default() };
    if let Some(bytes) = memory(run)? {
        measurement.add(MEMORY, bytes);
    }
    drain(run, &mut feed, messages, &mut measurement)?;
    Ok(measurement)
}

fn fill<P: Keeping>(run: &Run, feed: &mut KeptFeed<P>, messages: u64, measurement: &mut Measurement) -> Result<()> {
    let before = memory(run)?;
    let usage = run.metered_kept("filling", feed, |feed| flood::<TIMED_EVERY>(run, feed, Limit::Messages(messages)))?;
    feed.check_count()?;
    usage.report_rate(FILL, messages, measurement);
    usage.report_broker_cost(FILL_COST, messages, measurement);
    if let Some((before, after)) = before.zip(memory(run)?) {
        measurement.add(MEMORY, after);
        // Only the first round shows memory, since later rounds reuse what it has freed.
        if run.is_first_round {
            measurement.add(MEMORY_EACH, (after - before) / messages as f64);
        }
    }
    Ok(())
}

fn drain<P: Keeping>(run: &Run, feed: &mut KeptFeed<P>, messages: u64, measurement: &mut Measurement) -> Result<()> {
    let usage = run.metered_kept("draining", feed, KeptFeed::consume)?;
    usage.report_rate(DRAIN, messages, measurement);
    usage.report_broker_cost(DRAIN_COST, messages, measurement);
    feed.finish()?;
    feed.remove()
}

pub fn memory(run: &Run) -> Result<Option<f64>> {
    Ok(run.server.process.as_ref().map(Process::resident_bytes).transpose()?.map(|bytes| bytes as f64))
}
