//! A subscriber joins a live feed with its last values.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use humantime::format_duration;

use super::pace::{Pacer, count_within};
use super::{Run, latency};
use crate::args::LateJoin;
use crate::check::{Join, Stamp};
use crate::feed::{Drive, Feed, Plan, SUBSCRIPTION};
use crate::measure::{Latencies, Measurement, Metric, Unit};
use crate::net::{Listener, Network};
use crate::protocol::{Joining, Native};

const FIRST: Metric = Metric::new("first_value_ns", "first value", Unit::Nanoseconds);
const CATCH_UP: Metric = Metric::new("catch_up_ns", "caught up", Unit::Nanoseconds);
const VALUES: Metric = Metric::new("last_values_per_second", "last values", Unit::PerSecond);
const LIVE: Metric = Metric::new("live_messages", "live messages", Unit::Count);

/// Only the joiner's socket can wake the loop, so a blocked publisher is looked at this often.
const POLL: Duration = Duration::from_millis(1);

/// The subscriber that joins late. Its times are on its own network's clock.
struct Joiner {
    join: Join,
    first_value: Option<u64>,
    /// When the newest value came, or the end marker.
    progress: u64,
    live: u64,
}

impl Listener<Native> for Joiner {
    fn listen(&mut self, now: u64, input: &mut &[u8], _: &mut Latencies, _: &mut Vec<u8>) -> Result<()> {
        while let Some(joining) = Native::take_joining(input) {
            match joining {
                Joining::Value(payload) => {
                    self.join.value(payload)?;
                    self.first_value.get_or_insert(now);
                    self.progress = now;
                }
                Joining::End => {
                    self.join.end()?;
                    self.progress = now;
                }
                Joining::Live(payload) => {
                    self.join.live(payload)?;
                    self.live += 1;
                }
            }
        }
        Ok(())
    }
}

pub fn measure(run: &Run, args: &LateJoin) -> Result<Measurement> {
    run.with_last_values(Plan::board(args.subjects, 0), |plan| {
        let mut feed = run.open::<Native>(plan, run.settings())?;
        fill(run, &mut feed, args.subjects.into())?;
        run.progress.begin("warming up");
        latency::publish(run, &mut feed, args.rate, count_within(run.options.warm_up, args.rate))?;
        join(run, args, &mut feed)
    })
}

fn fill(run: &Run, feed: &mut Feed<Native>, total: u64) -> Result<()> {
    run.progress.begin("filling");
    while feed.sent() < total {
        // Each batch is flushed, since no subscriber is there to show a stall.
        feed.publish(Instant::now(), total - feed.sent(), |_| Stamp::UNTIMED)?;
        feed.drain()?;
        run.progress.show(feed.sent() as f64 / total as f64);
    }
    Ok(())
}

fn join(run: &Run, args: &LateJoin, feed: &mut Feed<Native>) -> Result<Measurement> {
    run.progress.begin("measuring");
    let (timeout, duration) = (run.options.timeout, run.options.duration);
    let mut network = Network::<Native, Joiner>::new(&run.server.target, 2, timeout)?;
    let joiner = Joiner { join: Join::new(args.subjects, run.options.size), first_value: None, progress: 0, live: 0 };
    let id = network.connect(joiner)?;

    let mut pacer = Pacer::new(args.rate, u64::MAX);
    // The first live message and the subscription race each other.
    pacer.publish(feed)?;
    let start = Instant::now();
    let started = network.heard.latencies.time(start);
    network.say(id, |out| Native::subscribe_with_last_values(SUBSCRIPTION, &feed.plan.patterns[0], out))?;
    while let Some(next) = pacer.publish(feed)? {
        let now = feed.turn(start)?;
        let now = network.turn(next.min(now + POLL))?;
        let joiner = network.listener(id);
        if joiner.join.is_caught_up && now - start >= duration {
            break;
        }
        let silence = Duration::from_nanos(network.heard.latencies.time(now) - joiner.progress.max(started));
        ensure!(
            joiner.join.is_caught_up || silence < timeout,
            "the server stalled: neither a last value nor the end marker came for {}; see its log",
            format_duration(timeout),
        );
        run.progress.show((now - start).div_duration_f64(duration));
    }

    feed.finish()?;
    network.flush_and_wait(&[id])?;
    let joiner = network.listener(id);
    let outdated = joiner.join.board.outdated(feed.sent());
    ensure!(outdated == 0, "messages were lost: {outdated} subjects did not end on their current value");

    let mut measurement = Measurement { product: feed.product.clone(), ..Measurement::default() };
    let catch_up = (joiner.progress - started) as f64;
    measurement.add(FIRST, joiner.first_value.map_or(0, |time| time - started) as f64);
    measurement.add(CATCH_UP, catch_up);
    measurement.add(VALUES, f64::from(args.subjects) * 1e9 / catch_up);
    measurement.add(LIVE, joiner.live as f64);
    Ok(measurement)
}
