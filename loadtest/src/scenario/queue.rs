//! Queue messages, shared by workers that acknowledge them.

use anyhow::Result;

use super::Run;
use super::kept::random_name;
use super::throughput::{Limit, TIMED_EVERY, flood};
use crate::args::{Common, Queue};
use crate::measure::Measurement;
use crate::protocol::{Backlog, Keeping, Kind};

pub fn measure<P: Keeping>(run: &Run, args: &Queue) -> Result<Measurement> {
    let Common { duration, warm_up, .. } = *run.options;
    let kind = Kind::Queue { persistent: args.persistent };
    let backlog = Backlog {
        name: random_name(),
        kind,
        queue_type: args.amqp.queue_type,
        consumers: args.subscribers,
        prefetch: args.prefetch,
        pulls: false,
        placement: Default::default(),
    };
    run.with_new_backlog::<P>(backlog, args.in_flight, |feed, measurement| {
        feed.consume()?;
        if !warm_up.is_zero() {
            run.metered_kept("warming up", feed, |feed| flood::<TIMED_EVERY>(run, feed, Limit::Time(warm_up)))?;
        }
        let (before, limit) = (feed.sent(), args.messages.map_or(Limit::Time(duration), Limit::Messages));
        let usage = run.metered_kept("measuring", feed, |feed| flood::<TIMED_EVERY>(run, feed, limit))?;

        let messages = feed.sent() - before;
        usage.report_rates(messages, messages, measurement);
        usage.report_cpu(messages, measurement);
        feed.latencies().report(measurement);
        feed.finish()?;
        feed.remove()
    })
}
