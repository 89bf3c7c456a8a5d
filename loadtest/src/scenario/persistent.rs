//! Acknowledged persistent publishes into a durable's backlog.

use std::time::Duration;

use anyhow::{Context, Result};

use super::kept::random_name;
use super::pace::count_within;
use super::throughput::{Limit, flood};
use super::{Run, latency};
use crate::args::{Common, Persistent};
use crate::feed::Drive;
use crate::measure::{Measurement, Metric, Unit, time_bare_sync};
use crate::protocol::{Backlog, Keeping, Kind};

const ACKNOWLEDGED: Metric = Metric::new("acknowledged_per_second", "acknowledged publishes", Unit::PerSecond);
const BROKER_COST: Metric = Metric::new("broker_cpu_per_message_ns", "broker CPU per message", Unit::Nanoseconds);
const BARE_SYNC: Metric = Metric::new("bare_sync_p50_ns", "bare write and sync p50", Unit::Nanoseconds);
/// The longest that the bare disk is timed.
const BARE_TIME: Duration = Duration::from_secs(1);

pub fn measure<P: Keeping>(run: &Run, args: &Persistent) -> Result<Measurement> {
    let Common { size, duration, warm_up, .. } = *run.options;
    // This comes first, while the server has nothing to write or reclaim.
    let bare = args.disk.as_ref().map(|dir| {
        time_bare_sync(dir, size, duration.min(BARE_TIME))
            .with_context(|| format!("cannot write in {dir:?}; correct --disk"))
    });
    let bare = bare.transpose()?;

    let backlog = Backlog {
        name: random_name(),
        kind: Kind::Durable,
        queue_type: args.amqp.queue_type,
        consumers: 1,
        prefetch: args.prefetch,
        pulls: args.pull,
        placement: args.placement.clone(),
    };
    run.with_new_backlog::<P>(backlog, args.in_flight, |feed, measurement| {
        if args.drain {
            feed.consume()?;
        }
        if !warm_up.is_zero() {
            run.metered_kept("warming up", feed, |feed| publish(run, feed, args.rate, Limit::Time(warm_up)))?;
        }
        let (before, limit) = (feed.sent(), args.messages.map_or(Limit::Time(duration), Limit::Messages));
        let usage = run.metered_kept("measuring", feed, |feed| publish(run, feed, args.rate, limit))?;

        let messages = feed.sent() - before;
        usage.report_rate(ACKNOWLEDGED, messages, measurement);
        usage.report_broker_cost(BROKER_COST, messages, measurement);
        usage.report_cpu(0, measurement);
        feed.latencies().report(measurement);
        if let Some(bare) = bare {
            measurement.add(BARE_SYNC, bare.as_nanos() as f64);
        }

        if !args.drain {
            run.metered_kept("checking", feed, |feed| feed.consume())?;
        }
        feed.finish()?;
        feed.check_placement()?;
        feed.remove()
    })
}

fn publish(run: &Run, feed: &mut impl Drive, rate: Option<u64>, limit: Limit) -> Result<()> {
    match (rate, limit) {
        (None, _) => flood::<1>(run, feed, limit),
        (Some(rate), Limit::Time(time)) => latency::publish(run, feed, rate, count_within(time, rate)).map(drop),
        (Some(rate), Limit::Messages(total)) => latency::publish(run, feed, rate, total).map(drop),
    }
}
