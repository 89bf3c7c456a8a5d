//! A soak: a steady, checked feed while other connections come and go, with an eye on the broker's footprint.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Run;
use super::pace::{Pacer, Schedule, count_within};
use super::visitors::Visitors;
use crate::args::Churn;
use crate::feed::{Drive, Feed, Plan, Settings};
use crate::measure::{Measurement, Metric, Sample, Unit};
use crate::protocol::Protocol;

const PUBLISHERS: u32 = 2;
const SUBJECTS: u32 = 1000;
const STEADY_SUBSCRIBERS: u32 = 10;
/// The footprint is sampled at the start, and after each of this many equal parts.
const PARTS: u32 = 10;

const VISITS: Metric = Metric::new("connections_opened", "connections opened", Unit::Count);
const MEMORY: Metric = Metric::new("memory_bytes", "broker memory at the end", Unit::Bytes);
const GROWTH: Metric = Metric::new("memory_growth_bytes", "memory growth, second half", Unit::Bytes);
const DESCRIPTORS: Metric = Metric::new("descriptor_growth", "descriptor growth, second half", Unit::Count);

pub fn measure<P: Protocol>(run: &Run, args: &Churn) -> Result<Measurement> {
    let mut visitors = Visitors::new(args.connections as usize);
    let settings = Settings { other_connections: visitors.most_connections(), ..run.settings() };
    let mut feed = run.open::<P>(Plan::partitioned(PUBLISHERS, SUBJECTS, STEADY_SUBSCRIBERS), settings)?;
    visitors.fill(&mut feed)?;
    run.progress.begin("warming up");
    soak(run, args, &mut feed, &mut visitors, run.options.warm_up)?;

    let visits_before = visitors.arrivals();
    let mut timeline = Vec::new();
    let mut span = run.metered(&mut feed, |feed| {
        timeline = soak(run, args, feed, &mut visitors, run.options.duration)?;
        Ok(())
    })?;
    span.deliveries += visitors.take_received(&feed);

    let mut measurement = span.report(feed)?;
    measurement.add(VISITS, (visitors.arrivals() - visits_before) as f64);
    // Caches and allocators fill in the first half; what still grows in the second is likely a leak.
    if let Some((middle, end)) = timeline.get(timeline.len() / 2).zip(timeline.last()) {
        measurement.add(MEMORY, end.resident_bytes as f64);
        measurement.add(GROWTH, end.resident_bytes as f64 - middle.resident_bytes as f64);
        measurement.add(DESCRIPTORS, end.descriptors as f64 - middle.descriptors as f64);
    }
    Ok(Measurement { timeline, ..measurement })
}

/// Runs the feed and the turnover for `duration`, and returns the broker's footprint along the way.
fn soak<P: Protocol>(
    run: &Run,
    args: &Churn,
    feed: &mut Feed<P>,
    visitors: &mut Visitors,
    duration: Duration,
) -> Result<Vec<Sample>> {
    // The messages that visitors received before now are left out of this measurement.
    visitors.take_received(feed);
    let start = Instant::now();
    let mut pacer = Pacer::new(args.rate, count_within(duration, args.rate));
    let turnover = Schedule { start, per_second: args.turnover };
    let (mut replaced, mut parts_begun, mut timeline) = (0, 0, Vec::new());

    while let Some(next_message) = pacer.publish(feed)? {
        let now = feed.turn(next_message.min(turnover.due(replaced)))?;
        if parts_begun < PARTS && now - start >= duration * parts_begun / PARTS {
            timeline.extend(sample(run, start)?);
            parts_begun += 1;
        }
        if now >= turnover.due(replaced) {
            visitors.replace_one(feed)?;
            replaced += 1;
        }
        visitors.close_departed(feed);
        run.progress.show(pacer.progress());
    }
    timeline.extend(sample(run, start)?);
    Ok(timeline)
}

fn sample(run: &Run, start: Instant) -> Result<Option<Sample>> {
    let Some(broker) = &run.server.process else { return Ok(None) };
    let seconds = start.elapsed().as_secs_f64();
    Ok(Some(Sample { seconds, resident_bytes: broker.resident_bytes()?, descriptors: broker.descriptors()? }))
}
