//! Measures throughput in a closed loop, by publishing as fast as the window allows. The subjects and subscribers are
//! left to the plan.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::Run;
use crate::check::Stamp;
use crate::feed::{Drive, Plan};
use crate::measure::Measurement;
use crate::net::TICK;
use crate::protocol::Protocol;

/// One message in this many is timed, since recording a time costs more than all the checks.
pub const TIMED_EVERY: u64 = 64;

#[derive(Clone, Copy)]
pub enum Limit {
    Time(Duration),
    Messages(u64),
}

pub fn measure<P: Protocol>(run: &Run, plan: Plan, messages: Option<u64>) -> Result<Measurement> {
    let mut feed = run.open::<P>(plan, run.settings())?;
    if !run.options.warm_up.is_zero() {
        run.progress.begin("warming up");
        flood::<TIMED_EVERY>(run, &mut feed, Limit::Time(run.options.warm_up))?;
    }
    let limit = messages.map_or(Limit::Time(run.options.duration), Limit::Messages);
    run.metered(&mut feed, |feed| flood::<TIMED_EVERY>(run, feed, limit))?.report(feed)
}

/// Publishes as fast as the window allows until `limit`, and times one message in `EVERY`.
pub fn flood<const EVERY: u64>(run: &Run, feed: &mut impl Drive, limit: Limit) -> Result<()> {
    let start = Instant::now();
    let (mut now, mut sent) = (start, 0);
    loop {
        let (done, wanted) = match limit {
            Limit::Time(duration) => ((now - start).div_duration_f64(duration), u64::MAX),
            Limit::Messages(total) => (sent as f64 / total as f64, total - sent),
        };
        if done >= 1.0 {
            return Ok(());
        }
        run.progress.show(done);

        let time = feed.time(now);
        let sample = |place: u64| if (sent + place).is_multiple_of(EVERY) { time } else { Stamp::UNTIMED };
        let count = feed.publish(now, wanted, sample)?;
        sent += count;
        // Only a socket can make room for more, so there is no point in looking again before one is ready.
        now = feed.turn(if count == 0 { now + TICK } else { now })?;
    }
}
