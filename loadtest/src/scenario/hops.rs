//! What a message costs each shard that it passes, and the shards that it does not.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use corecast::address::Subject;
use corecast::placement::Placement;

use super::Run;
use super::throughput::{Limit, TIMED_EVERY, flood};
use crate::args::Hops;
use crate::feed::{Plan, ShardPlacement, unique_word};
use crate::measure::{Measurement, Metric, Unit};
use crate::protocol::Native;

const INGRESS: Metric = Metric::new("ingress_cpu_ns", "CPU per message, ingress", Unit::Nanoseconds);
const OWNER: Metric = Metric::new("owner_cpu_ns", "CPU per message, owner", Unit::Nanoseconds);
const EGRESS: Metric = Metric::new("egress_cpu_ns", "CPU per message, egress", Unit::Nanoseconds);
const IDLE: Metric = Metric::new("idle_shards_cpu_ns", "CPU per message, other shards", Unit::Nanoseconds);

pub fn measure(run: &Run, args: &Hops) -> Result<Measurement> {
    let broker = run.server.process.as_ref().context("hops reads the broker's threads; run it here, or give --pid")?;
    let (shards, hops) = (broker.shard_times().len(), usize::from(args.hops));
    ensure!(shards > hops, "the broker has {shards} shard(s); start it with --shards {}, or lower --hops", hops + 1);

    let (placement, owner) = (Placement::new(shards, []), hops / 2);
    let is_owned = |name: &String| Subject::new(name).is_ok_and(|it| placement.owner(it.into()).index() == owner);
    let family = (1000..).map(|number| format!("load{number}")).find(is_owned).expect("every shard owns some");
    let mut plan = Plan::broadcast_on(format!("{family}.{}", unique_word()), 1, 1);
    plan.placement = Some(ShardPlacement { shards, publishers: 0, subscribers: hops });

    let mut feed = run.open::<Native>(plan, run.settings())?;
    if !run.options.warm_up.is_zero() {
        run.progress.begin("warming up");
        flood::<TIMED_EVERY>(run, &mut feed, Limit::Time(run.options.warm_up))?;
    }
    feed.drain()?;
    let before = broker.shard_times();
    let span = run.metered(&mut feed, |feed| flood::<TIMED_EVERY>(run, feed, Limit::Time(run.options.duration)))?;
    let spent: Vec<_> =
        broker.shard_times().values().zip(before.values()).map(|(now, then)| now.saturating_sub(*then)).collect();

    let mut measurement = span.report(feed)?;
    // A shard that plays several roles is reported under the first of them.
    let parts: &[Metric] = if hops == 2 { &[INGRESS, OWNER, EGRESS] } else { &[INGRESS, EGRESS][..=hops] };
    let others: Duration = spent.iter().skip(parts.len()).sum();
    for (&metric, time) in parts.iter().zip(&spent).chain([(&IDLE, &others)]) {
        measurement.add(metric, time.as_nanos() as f64 / span.publishes as f64);
    }
    Ok(measurement)
}
