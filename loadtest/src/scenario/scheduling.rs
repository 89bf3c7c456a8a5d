//! Queue messages that are due later, and those that have order keys.

use std::fmt::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use corecast::message::{DELIVER_AT_HEADER, ORDER_KEY_HEADER};
use corecast::time::Timestamp;

use super::Run;
use super::backlog::{DRAIN, DRAIN_COST, FILL, MEMORY, MEMORY_EACH, memory};
use super::kept::random_name;
use crate::args::{Keyed, Scheduled};
use crate::check::Stamp;
use crate::feed::JobFeed;
use crate::measure::{Latencies, Measurement, Meter, Metric, Unit};
use crate::protocol::{Backlog, Kind, QueueType};

const LATE: [(f64, Metric); 3] = [
    (0.5, Metric::new("late_p50_ns", "late p50", Unit::Nanoseconds)),
    (0.99, Metric::new("late_p99_ns", "late p99", Unit::Nanoseconds)),
    (1.0, Metric::new("late_max_ns", "late max", Unit::Nanoseconds)),
];
const PROBE_ALONE: [(f64, Metric); 2] = [
    (0.99, Metric::new("probe_alone_p99_ns", "round trip alone p99", Unit::Nanoseconds)),
    (1.0, Metric::new("probe_alone_max_ns", "round trip alone max", Unit::Nanoseconds)),
];
const PROBE: [(f64, Metric); 2] = [
    (0.99, Metric::new("probe_p99_ns", "round trip meanwhile p99", Unit::Nanoseconds)),
    (1.0, Metric::new("probe_max_ns", "round trip meanwhile max", Unit::Nanoseconds)),
];
/// The prefetch of the one worker that takes scheduled messages.
const PREFETCH: u32 = 16_384;
const NANOS_PER_MILLI: u64 = 1_000_000;

/// Schedules messages, and times them as they fall due. Each is a lane of its own, so they may come in any order.
pub fn measure_scheduled(run: &Run, args: &Scheduled) -> Result<Measurement> {
    run.progress.begin("connecting");
    let queue = queue(args.name.clone().unwrap_or_else(random_name), args.persistent, 1, PREFETCH);
    let mut feed = JobFeed::new(queue, args.messages, None, run.settings())?;
    let mut measurement = Measurement { product: feed.product.clone(), ..Measurement::default() };
    let (total, before) = (u64::from(args.messages), memory(run)?);
    if !args.fill_only {
        // The worker is there from the start, so that it sees a message that is early.
        feed.consume()?;
    }
    if args.probe {
        let round_trips = feed.probed(|feed| feed.wait(Instant::now() + run.options.duration))?;
        report(&round_trips, &PROBE_ALONE, &mut measurement);
    }

    let mut places: Vec<u32> = (0..args.messages).collect();
    if args.shuffle {
        fastrand::shuffle(&mut places);
    }
    let first_due = Instant::now() + args.lead;
    if args.drain_only {
        before.into_iter().for_each(|bytes| measurement.add(MEMORY, bytes));
    } else {
        // The times are whole milliseconds, since the broker would round any other up.
        let first = (Timestamp::now() + args.lead).millis() + 1;
        run.progress.begin("filling");
        let meter = Meter::start(run.generator, run.server.process.as_ref())?;
        feed.fill(total, DELIVER_AT_HEADER, |number, value| {
            let lane = places[number as usize];
            let offset = if args.at_once { 0 } else { u64::from(lane) * 1000 / args.rate };
            let due = Timestamp((first + offset) * NANOS_PER_MILLI);
            let _ = write!(value, "{due}");
            Stamp { lane, sequence: 0, time: due.0 }
        })?;
        let usage = meter.stop()?;
        let took = Duration::from_millis(usage.elapsed.as_millis() as u64);
        ensure!(Instant::now() < first_due, "publishing took {took:?}, so messages fell due meanwhile; raise --lead");
        usage.report_rate(FILL, total, &mut measurement);
        if let Some((before, after)) = before.zip(memory(run)?) {
            measurement.add(MEMORY, after);
            // Only the first round shows memory, since later rounds reuse what it has freed.
            if run.is_first_round {
                measurement.add(MEMORY_EACH, (after - before) / total as f64);
            }
        }
    }
    if args.fill_only {
        return Ok(measurement);
    }

    run.progress.begin("measuring");
    let work = |feed: &mut JobFeed| feed.work(total, first_due, |share| run.progress.show(share));
    if args.probe {
        // The probe starts a little early, so that it is connected when the first message is due.
        feed.wait(first_due - args.lead / 100)?;
        report(&feed.probed(work)?, &PROBE, &mut measurement);
    } else {
        work(&mut feed)?;
    }
    feed.finish(total)?;
    report(&feed.lateness(), &LATE, &mut measurement);
    Ok(measurement)
}

/// Fills a queue, and times its workers as they drain it. Each key is a lane, and so is each message without one.
pub fn measure_keyed(run: &Run, args: &Keyed) -> Result<Measurement> {
    run.progress.begin("connecting");
    let (messages, stuck) = (u64::from(args.messages), u64::from(args.stuck));
    let lanes = if args.keys == 0 { args.messages } else { args.keys };
    let queue = queue(random_name(), args.persistent, args.subscribers, args.prefetch);
    let mut feed = JobFeed::new(queue, lanes + 1, Some(lanes), run.settings())?;
    let mut measurement = Measurement { product: feed.product.clone(), ..Measurement::default() };

    run.progress.begin("filling");
    let meter = Meter::start(run.generator, run.server.process.as_ref())?;
    feed.fill(stuck + messages, ORDER_KEY_HEADER, |number, value| {
        let (lane, sequence) = match number.checked_sub(stuck) {
            None => (lanes, number as u32),
            Some(number) => (number as u32 % lanes, number as u32 / lanes),
        };
        if args.keys > 0 || number < stuck {
            let _ = write!(value, "{lane}");
        }
        Stamp { lane, sequence, time: Stamp::UNTIMED }
    })?;
    meter.stop()?.report_rate(FILL, stuck + messages, &mut measurement);

    run.progress.begin("draining");
    let meter = Meter::start(run.generator, run.server.process.as_ref())?;
    let unhindered = messages + stuck.min(1);
    feed.consume()?;
    feed.work(unhindered, Instant::now(), |share| run.progress.show(share))?;
    feed.finish(unhindered)?;
    let usage = meter.stop()?;
    usage.report_rate(DRAIN, messages, &mut measurement);
    usage.report_broker_cost(DRAIN_COST, messages, &mut measurement);

    if !args.leave_stuck {
        run.progress.begin("checking");
        feed.release()?;
        feed.work(stuck + messages, Instant::now(), |share| run.progress.show(share))?;
        feed.finish(stuck + messages)?;
    }
    Ok(measurement)
}

fn queue(name: String, persistent: bool, consumers: u32, prefetch: u32) -> Backlog {
    let (kind, queue_type) = (Kind::Queue { persistent }, QueueType::Quorum);
    Backlog { name, kind, queue_type, consumers, prefetch, pulls: false, placement: Default::default() }
}

fn report(times: &Latencies, metrics: &[(f64, Metric)], measurement: &mut Measurement) {
    for &(quantile, metric) in metrics {
        measurement.add(metric, times.quantile(quantile).as_nanos() as f64);
    }
}
