//! The scenarios, each of which measures one server once, in any protocol. Taking turns is left to `rounds`, and
//! printing to `report`.

mod backlog;
mod churn;
mod exchange;
mod hops;
mod idle;
mod kept;
mod late_join;
mod latency;
mod latest;
mod pace;
mod persistent;
mod queue;
mod scheduling;
mod slow;
mod streams;
mod throughput;
mod visitors;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, bail};
pub use kept::random_name;
pub use latency::publish as publish_at_rate;

use crate::args::{Common, Scenario};
use crate::feed::{Feed, Plan, Settings};
use crate::measure::{Measurement, Meter, Metric, Process, Unit, Usage};
use crate::progress::Progress;
use crate::protocol::{Amqp, Bare, Keeping, Lossy, Native, Nats, Protocol};
use crate::server::{Scheme, Server};

/// How long a cluster is given to tell its other nodes of a subscription. nats-server answers a flush before it has.
const SPREADING: Duration = Duration::from_millis(250);

/// One server's turn in one round.
pub struct Run<'a> {
    pub options: &'a Common,
    pub server: &'a Server,
    /// The node that the subscribers connect to, if it is not `server`.
    pub subscriber_address: Option<SocketAddr>,
    pub generator: &'a Process,
    pub is_first_round: bool,
    pub progress: Progress,
}

impl Run<'_> {
    pub fn measure(&self, scenario: &Scenario) -> Result<Measurement> {
        match self.server.url.scheme {
            Scheme::Corecast if self.options.lossy => self.measure_feed::<Lossy>(scenario),
            Scheme::Corecast => self.measure_in::<Native>(scenario),
            Scheme::Nats => self.measure_in::<Nats>(scenario),
            Scheme::Amqp => self.measure_in::<Amqp>(scenario),
            Scheme::Relay => self.measure_feed::<Bare>(scenario),
        }
    }

    /// Runs one of the scenarios that need only a plain feed, and so may be lossy.
    fn measure_feed<P: Protocol>(&self, scenario: &Scenario) -> Result<Measurement> {
        match scenario {
            Scenario::OneToOne(args) => {
                throughput::measure::<P>(self, Plan::broadcast(args.traffic.publishers, 1), args.traffic.messages)
            }
            Scenario::FanOut(args) => {
                let plan = Plan::broadcast(args.traffic.publishers, args.subscribers);
                throughput::measure::<P>(self, plan, args.traffic.messages)
            }
            Scenario::Wildcards(args) => {
                let (publishers, subjects, subscribers) = (args.traffic.publishers, args.subjects, args.subscribers);
                let plan = match args.subscriptions {
                    Some(subscriptions) => Plan::named(publishers, subjects, subscribers, subscriptions),
                    None => Plan::partitioned(publishers, subjects, subscribers),
                };
                throughput::measure::<P>(self, plan, args.traffic.messages)
            }
            Scenario::Families(args) => {
                let plan = Plan::across_families(args.traffic.publishers, args.families);
                throughput::measure::<P>(self, plan, args.traffic.messages)
            }
            Scenario::Latency(args) => latency::measure::<P>(self, args),
            _ => bail!("--lossy is for one-to-one, fan-out, wildcards, families and latency; leave it out"),
        }
    }

    fn measure_in<P: Keeping>(&self, scenario: &Scenario) -> Result<Measurement> {
        match scenario {
            Scenario::OneToOne(_)
            | Scenario::FanOut(_)
            | Scenario::Wildcards(_)
            | Scenario::Families(_)
            | Scenario::Latency(_) => self.measure_feed::<P>(scenario),
            Scenario::Idle(args) => idle::measure::<P>(self, args),
            Scenario::Churn(args) => churn::measure::<P>(self, args),
            Scenario::Persistent(args) => persistent::measure::<P>(self, args),
            Scenario::Queue(args) => queue::measure::<P>(self, args),
            Scenario::Backlog(args) => backlog::measure::<P>(self, args),
            Scenario::Scheduled(args) => scheduling::measure_scheduled(self, args),
            Scenario::Keyed(args) => scheduling::measure_keyed(self, args),
            Scenario::Slow(args) => slow::measure::<P>(self, args),
            Scenario::Replay(_) | Scenario::KeyValue(_) => match self.server.url.scheme {
                Scheme::Nats => streams::measure::<Nats>(self, scenario),
                _ => streams::measure::<Native>(self, scenario),
            },
            Scenario::LateJoin(args) => late_join::measure(self, args),
            Scenario::Hops(args) => hops::measure(self, args),
        }
    }

    pub fn settings(&self) -> Settings {
        let Common { size, window, timeout, .. } = *self.options;
        let (target, subscriber_address) = (self.server.target.clone(), self.subscriber_address);
        Settings { target, subscriber_address, size, window, timeout, other_connections: 0 }
    }

    /// Opens a feed, and returns it once all its subscribers are live.
    fn open<P: Protocol>(&self, plan: Plan, settings: Settings) -> Result<Feed<P>> {
        self.progress.begin("connecting");
        let mut feed = Feed::new(plan, settings)?;
        feed.subscribe(|share| self.progress.show(share))?;
        if self.subscriber_address.is_some() {
            std::thread::sleep(SPREADING);
        }
        Ok(feed)
    }

    /// Meters `drive`. Nothing is in flight at either end, so the CPU counted is for exactly the messages counted.
    fn metered<P: Protocol>(&self, feed: &mut Feed<P>, drive: impl FnOnce(&mut Feed<P>) -> Result<()>) -> Result<Span> {
        feed.drain()?;
        feed.network.heard.latencies.clear();
        self.progress.begin("measuring");
        let (sent_before, lost_before) = (feed.sent(), feed.lost());
        let meter = Meter::start(self.generator, self.server.process.as_ref())?;
        drive(feed)?;
        feed.drain()?;
        let (publishes, lost) = (feed.sent() - sent_before, feed.lost() - lost_before);
        Ok(Span {
            usage: meter.stop()?,
            publishes,
            deliveries: publishes * u64::from(feed.plan.subscribers_per_audience) - lost,
            lost,
        })
    }
}

/// The measured part of a run.
struct Span {
    usage: Usage,
    publishes: u64,
    deliveries: u64,
    lost: u64,
}

impl Span {
    /// Ends the feed, and gives its rates, CPU and latencies.
    fn report<P: Protocol>(&self, mut feed: Feed<P>) -> Result<Measurement> {
        feed.finish()?;
        let mut measurement = Measurement { product: feed.product, ..Measurement::default() };
        self.usage.report_rates(self.publishes, self.deliveries, &mut measurement);
        self.usage.report_cpu(self.deliveries, &mut measurement);
        if P::IS_LOSSY {
            measurement.add(Metric::new("lost_count", "deliveries lost", Unit::Count), self.lost as f64);
        }
        feed.network.heard.latencies.report(&mut measurement);
        Ok(measurement)
    }
}
