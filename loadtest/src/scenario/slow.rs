//! A paced feed to healthy subscribers, measured before slow ones join them and after.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::pace::{Pacer, count_within};
use super::{Run, Span};
use crate::args::Slow;
use crate::check::Board;
use crate::feed::{Drive, Feed, Plan, SUBSCRIPTION, Settings};
use crate::measure::{Latencies, Measurement, Metric, Unit};
use crate::net::{HANDSHAKES, SlowSubscribers, TICK};
use crate::protocol::Protocol;

/// The figures that each half of the run has.
struct Half {
    publishes: Metric,
    latencies: [(f64, Metric); 4],
    cpu: Metric,
}

macro_rules! half {
    ($key:literal, $label:literal) => {
        Half {
            publishes: half!($key, $label, "publishes_per_second", "publishes", PerSecond),
            latencies: [
                (0.5, half!($key, $label, "latency_p50_ns", "latency p50", Nanoseconds)),
                (0.9, half!($key, $label, "latency_p90_ns", "latency p90", Nanoseconds)),
                (0.99, half!($key, $label, "latency_p99_ns", "latency p99", Nanoseconds)),
                (1.0, half!($key, $label, "latency_max_ns", "latency max", Nanoseconds)),
            ],
            cpu: half!($key, $label, "broker_cpu_cores", "broker CPU", Cores),
        }
    };
    ($half_key:literal, $half_label:literal, $key:literal, $label:literal, $unit:ident) => {
        Metric::new(concat!($half_key, "_", $key), concat!($half_label, ": ", $label), Unit::$unit)
    };
}

const BEFORE: Half = half!("before", "before");
const WITH_SLOW: Half = half!("with_slow", "with slow");
const HEALTHY_COST: Metric =
    Metric::new("broker_cpu_per_healthy_ns", "CPU per message, each healthy one", Unit::Nanoseconds);
const SLOW_COST: Metric = Metric::new("broker_cpu_per_slow_ns", "CPU per message, each slow one", Unit::Nanoseconds);
const STALENESS: [(f64, Metric); 3] = [
    (0.5, Metric::new("staleness_p50_ns", "staleness p50", Unit::Nanoseconds)),
    (0.99, Metric::new("staleness_p99_ns", "staleness p99", Unit::Nanoseconds)),
    (1.0, Metric::new("staleness_max_ns", "staleness max", Unit::Nanoseconds)),
];
const CLOSED: Metric = Metric::new("slow_closed", "slow ones closed", Unit::Count);
const CURRENT: Metric = Metric::new("slow_current", "slow ones that ended current", Unit::Count);
const PEAK: Metric = Metric::new("peak_memory_bytes", "broker memory at its peak", Unit::Bytes);

pub fn measure<P: Protocol>(run: &Run, args: &Slow) -> Result<Measurement> {
    let mut plan = Plan::board(args.subjects, args.subscribers);
    plan.is_latest = !args.plain;
    run.with_last_values(plan, |plan| {
        let mut feed = run.open::<P>(plan, Settings { other_connections: args.slow as usize, ..run.settings() })?;
        let mut slow = SlowSubscribers::new(args.read_rate, &feed.network.heard.latencies);
        let mut measurement = Measurement { product: feed.product.clone(), ..Measurement::default() };

        let before = measure_half(run, args, &mut feed, &mut slow, &BEFORE, &mut measurement)?;
        join(run, args, &mut feed, &mut slow)?;
        let with_slow = measure_half(run, args, &mut feed, &mut slow, &WITH_SLOW, &mut measurement)?;
        if let Some((before, with_slow)) = cost_per_publish(&before).zip(cost_per_publish(&with_slow)) {
            if args.subscribers > 0 {
                measurement.add(HEALTHY_COST, before / f64::from(args.subscribers));
            }
            measurement.add(SLOW_COST, (with_slow - before) / f64::from(args.slow));
        }
        report_quantiles(&slow.heard.latencies, &STALENESS, &mut measurement);

        finish(run, args, &mut feed, &mut slow, &mut measurement)?;
        if let Some(broker) = &run.server.process {
            measurement.add(PEAK, broker.peak_resident_bytes()? as f64);
        }
        Ok(measurement)
    })
}

fn measure_half<P: Protocol>(
    run: &Run,
    args: &Slow,
    feed: &mut Feed<P>,
    slow: &mut SlowSubscribers<P>,
    half: &Half,
    measurement: &mut Measurement,
) -> Result<Span> {
    run.progress.begin("warming up");
    publish(run, args.rate, feed, slow, run.options.warm_up)?;
    slow.heard.latencies.clear();
    let span = run.metered(feed, |feed| publish(run, args.rate, feed, slow, run.options.duration))?;

    span.usage.report_rate(half.publishes, span.publishes, measurement);
    report_quantiles(&feed.network.heard.latencies, &half.latencies, measurement);
    if let Some(cores) = span.usage.broker_cores() {
        measurement.add(half.cpu, cores);
    }
    Ok(span)
}

/// Publishes for a fixed time, however much has gone by then, so that a server that holds the publisher up shows in the
/// rate.
fn publish<P: Protocol>(
    run: &Run,
    rate: u64,
    feed: &mut Feed<P>,
    slow: &mut SlowSubscribers<P>,
    duration: Duration,
) -> Result<()> {
    let mut pacer = Pacer::new(rate, count_within(duration, rate)).patient();
    let end = Instant::now() + duration;
    while let Some(next) = pacer.publish(feed)? {
        let now = Instant::now();
        if now >= end {
            break;
        }
        feed.turn(next.min(slow.serve(now)?).min(end))?;
        run.progress.show(pacer.progress());
    }
    Ok(())
}

/// Connects the slow subscribers while the feed rests, so that it is known where each subject stood.
fn join<P: Protocol>(run: &Run, args: &Slow, feed: &mut Feed<P>, slow: &mut SlowSubscribers<P>) -> Result<()> {
    run.progress.begin("connecting");
    feed.finish()?;
    let Settings { timeout, size, .. } = feed.settings;
    let mut subscribe = Vec::new();
    P::subscribe(SUBSCRIPTION, &feed.plan.patterns[0], &mut subscribe);
    // Subscribers that never read need no lanes to follow.
    let lanes = if args.read_rate > 0 { args.subjects } else { 0 };
    for count in 1..=args.slow {
        slow.connect(&feed.settings.target, timeout, Board::new(lanes, feed.sent(), size), &subscribe)?;
        if count == args.slow || (count as usize).is_multiple_of(HANDSHAKES) {
            slow.catch_up(timeout, |deadline| feed.turn(deadline))?;
            if let Some(why) = slow.first_close() {
                bail!("a slow subscriber could not join: {why}");
            }
            run.progress.show(f64::from(count) / f64::from(args.slow));
        }
    }
    Ok(())
}

/// Ends the feed, and reports what became of the slow subscribers.
fn finish<P: Protocol>(
    run: &Run,
    args: &Slow,
    feed: &mut Feed<P>,
    slow: &mut SlowSubscribers<P>,
    measurement: &mut Measurement,
) -> Result<()> {
    run.progress.begin("finishing");
    feed.finish()?;
    if args.read_rate > 0 {
        slow.flush();
        slow.catch_up(run.options.timeout, |deadline| feed.turn(deadline))?;
        measurement.add(CURRENT, slow.open().filter(|board| board.outdated(feed.sent()) == 0).count() as f64);
    } else {
        // Stalled subscribers are only probed, since thousands of full outboxes would take too long to read.
        slow.probe();
        let end = Instant::now() + TICK;
        while feed.turn(end)? < end {}
    }
    measurement.add(CLOSED, f64::from(args.slow) - slow.open().count() as f64);
    Ok(())
}

/// Returns the broker's CPU time for a publish, in nanoseconds. Unlike a share of a core, it can be compared when the
/// rate has dropped.
fn cost_per_publish(span: &Span) -> Option<f64> {
    let cores = span.usage.broker_cores().filter(|_| span.publishes > 0)?;
    Some(cores * span.usage.elapsed.as_nanos() as f64 / span.publishes as f64)
}

fn report_quantiles(latencies: &Latencies, quantiles: &[(f64, Metric)], measurement: &mut Measurement) {
    for &(quantile, metric) in quantiles.iter().filter(|_| !latencies.is_empty()) {
        measurement.add(metric, latencies.quantile(quantile).as_nanos() as f64);
    }
}
