//! Defines the command line, and checks the rules that span several options. Running a scenario is left to `scenario`.

mod kept;
mod latest;
mod scheduling;
mod streams;
mod tools;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use clap::builder::RangedU64ValueParser;
use clap::{Args, Parser, value_parser};
use corecast::client::Fingerprint;
pub use kept::{Backlog, Persistent, Queue};
pub use latest::{LateJoin, Slow};
pub use scheduling::{Keyed, Scheduled};
use serde::{Serialize, Serializer};
pub use streams::{KeyValue, Replay};
pub use tools::{Compare, Relay, Soak};

use crate::check::Stamp;
use crate::server::{Scheme, Url};

/// Bounds that keep lane numbers and clock arithmetic far from overflow.
const MAX_PUBLISHERS: i64 = 256;
const MAX_CLIENTS: i64 = 250_000;
const MAX_SUBJECTS: i64 = 10_000_000;
const MAX_RATE: u64 = 1_000_000_000;
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

/// Measures corecast, NATS and AMQP servers, and checks every message for loss, repeats and order.
#[derive(Parser)]
#[command(version, subcommand_value_name = "SCENARIO", subcommand_help_heading = "Scenarios")]
pub enum Command {
    #[command(flatten)]
    Scenario(Box<Scenario>),
    /// Many scenarios on many servers, from a plan, as a Markdown table and a chart
    Compare(Compare),
    /// Serve as relay://, which only copies bytes between two sockets
    Relay(Relay),
    /// Run a broker under all protocols, with restarts, and fail if it leaks or loses anything
    Soak(Soak),
}

#[derive(Parser, Serialize)]
#[serde(tag = "scenario", rename_all = "kebab-case")]
pub enum Scenario {
    /// Throughput to one subscriber
    OneToOne(OneToOne),
    /// Throughput to many subscribers, each of which gets every message
    FanOut(FanOut),
    /// Throughput over many subjects, shared out among wildcard subscribers
    Wildcards(Wildcards),
    /// Throughput over several first words to one subscriber, which must get each publisher's messages in order
    Families(Families),
    /// Latency at a fixed rate, timed from when each message was due
    Latency(Latency),
    /// The cost of idle subscribed connections, and the time to reach them all
    Idle(Idle),
    /// A soak: a steady feed, while connections and subscriptions come and go
    Churn(Churn),
    /// Acknowledged persistent publishes into a durable subscription's backlog
    #[command(mut_arg("size", |size| size.default_value("1024")))]
    Persistent(Persistent),
    /// Throughput of a queue, shared by workers that acknowledge each message
    Queue(Queue),
    /// Filling a durable subscription's backlog, its memory, and draining it
    Backlog(Backlog),
    /// How late scheduled messages arrive, their memory, and what they cost another client, on corecast:// only
    Scheduled(Scheduled),
    /// Draining a queue whose messages have order keys, on corecast:// only
    Keyed(Keyed),
    /// Reading a stream from its start with a pull consumer, on corecast:// and nats://
    Replay(Replay),
    /// Acknowledged puts and direct gets in a key-value bucket, on corecast:// and nats://
    KeyValue(KeyValue),
    /// What slow or stalled subscribers cost the publisher, the healthy ones and the broker
    Slow(Slow),
    /// Joining a live feed with its last values, on corecast:// only
    LateJoin(LateJoin),
    /// CPU per message on each shard that a message passes, on corecast:// only
    Hops(Hops),
}

impl Scenario {
    /// Reads a command line without the program's name.
    pub fn from_words<'a>(words: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        Self::try_parse_from([env!("CARGO_PKG_NAME")].into_iter().chain(words)).map_err(|error| {
            let text = error.to_string();
            anyhow!("{}; see --help", text.lines().next().unwrap_or_default().trim_start_matches("error: "))
        })
    }

    pub fn common(&self) -> &Common {
        match self {
            Self::OneToOne(OneToOne { common, .. })
            | Self::FanOut(FanOut { common, .. })
            | Self::Wildcards(Wildcards { common, .. })
            | Self::Families(Families { common, .. })
            | Self::Latency(Latency { common, .. })
            | Self::Idle(Idle { common, .. })
            | Self::Churn(Churn { common, .. })
            | Self::Persistent(Persistent { common, .. })
            | Self::Queue(Queue { common, .. })
            | Self::Backlog(Backlog { common, .. })
            | Self::Scheduled(Scheduled { common, .. })
            | Self::Keyed(Keyed { common, .. })
            | Self::Replay(Replay { common, .. })
            | Self::KeyValue(KeyValue { common, .. })
            | Self::Slow(Slow { common, .. })
            | Self::Hops(Hops { common, .. })
            | Self::LateJoin(LateJoin { common, .. }) => common,
        }
    }

    /// Checks the rules that span several options.
    pub fn check(&self) -> Result<()> {
        let Common { servers, pids, .. } = self.common();
        ensure!(pids.is_empty() || pids.len() == servers.len(), "give one --pid for each --server, or none");
        if let Some(other) = &self.common().subscriber_server {
            let is_alike = matches!(&servers[..], [url] if url.has_scheme_of(other) && !url.is_udp());
            ensure!(is_alike, "--subscriber-server needs one --server over TCP; give both the same scheme");
            ensure!(
                matches!(self, Self::OneToOne(_) | Self::FanOut(_) | Self::Wildcards(_) | Self::Families(_))
                    || matches!(self, Self::Latency(_) | Self::Persistent(_) | Self::Queue(_) | Self::Backlog(_)),
                "this scenario measures one server; leave out --subscriber-server"
            );
        }
        let is_native = servers.iter().all(|url| url.scheme == Scheme::Corecast);
        ensure!(is_native || !self.common().lossy, "only corecast has --lossy; give a corecast+udp:// server");
        let is_one_to_one = matches!(
            self,
            Self::OneToOne(OneToOne { traffic: Traffic { publishers: 1, .. }, .. })
                | Self::Latency(Latency { subscribers: 1, traffic: Traffic { publishers: 1, .. }, .. })
        );
        ensure!(
            is_one_to_one || servers.iter().all(|url| url.scheme != Scheme::Relay),
            "a relay joins one publisher to one subscriber; use it in one-to-one or latency"
        );
        if let Self::Hops(_) = self {
            let is_placed = is_native && !servers.iter().any(Url::is_udp);
            ensure!(is_placed, "hops chooses the shards of TCP connections; give a corecast:// server");
        }
        if let Self::Wildcards(Wildcards { subjects, subscribers, subscriptions, .. }) = self {
            ensure!(
                subscriptions.is_none_or(|count| count >= *subjects),
                "some subjects would have no subscription; raise --subscriptions to {subjects}"
            );
            ensure!(
                subjects >= subscribers,
                "some subscribers would have no subject; raise --subjects to {subscribers}"
            );
        }
        if let Self::Slow(_) = self {
            ensure!(!servers.iter().any(Url::is_udp), "slow stalls TCP sockets; give a corecast:// server");
            ensure!(
                servers.iter().all(|url| url.scheme != Scheme::Amqp),
                "slow measures what a server drops or replaces, and an AMQP queue keeps everything; \
                 give a corecast:// or nats:// server"
            );
        }
        if let Self::Replay(_) | Self::KeyValue(_) = self {
            let has_jetstream = servers.iter().all(|url| matches!(url.scheme, Scheme::Corecast | Scheme::Nats));
            ensure!(has_jetstream, "this scenario uses JetStream's API; give a corecast:// or nats:// server");
        }
        if let Self::Scheduled(_) | Self::Keyed(_) = self {
            ensure!(is_native, "this scenario speaks only the native protocol; give a corecast:// server");
        }
        if let Self::Keyed(Keyed { stuck: 1.., subscribers: 1, prefetch: 1, .. }) = self {
            bail!("the stuck message would take up the only worker; raise --subscribers or --prefetch");
        }
        if let Self::LateJoin(_) = self {
            ensure!(
                servers.iter().all(|url| url.scheme == Scheme::Corecast),
                "late-join asks for last values, which NATS and AMQP have no command for; give a corecast:// server"
            );
        }
        Ok(())
    }
}

#[derive(Args, Serialize)]
pub struct OneToOne {
    #[command(flatten)]
    #[serde(flatten)]
    pub traffic: Traffic,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}

#[derive(Args, Serialize)]
pub struct FanOut {
    /// Subscribers, each on its own connection
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(1..=MAX_CLIENTS))]
    pub subscribers: u32,
    #[command(flatten)]
    #[serde(flatten)]
    pub traffic: Traffic,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}

#[derive(Args, Serialize)]
pub struct Wildcards {
    /// Distinct subjects, published to in turn
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u32).range(1..=MAX_SUBJECTS))]
    pub subjects: u32,
    /// Subscribers, each with a pattern that matches its share of the subjects
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = value_parser!(u32).range(1..=MAX_CLIENTS))]
    pub subscribers: u32,
    /// Instead of patterns, subscribe to this many subjects by name; the first --subjects of them get messages
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MAX_SUBJECTS))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subscriptions: Option<u32>,
    #[command(flatten)]
    #[serde(flatten)]
    pub traffic: Traffic,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}

#[derive(Args, Serialize)]
pub struct Families {
    /// Subjects, each with a first word of its own, published to in turn
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u32).range(1..=MAX_SUBJECTS))]
    pub families: u32,
    #[command(flatten)]
    #[serde(flatten)]
    pub traffic: Traffic,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}

#[derive(Args, Serialize)]
pub struct Hops {
    /// How often a message changes shards: 2 sets publisher, owner and subscriber apart, and 1 only the subscriber
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u8).range(0..=2))]
    pub hops: u8,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}

#[derive(Args, Serialize)]
pub struct Latency {
    /// Messages a second, from all publishers together
    #[arg(long, value_name = "N", default_value_t = 20_000, value_parser = value_parser!(u64).range(1..=MAX_RATE))]
    pub rate: u64,
    /// Subscribers, each of which gets every message
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=MAX_CLIENTS))]
    pub subscribers: u32,
    #[command(flatten)]
    #[serde(flatten)]
    pub traffic: Traffic,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}

#[derive(Args, Serialize)]
pub struct Idle {
    /// Connections, each with one subscription
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u32).range(1..=MAX_CLIENTS))]
    pub connections: u32,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}

#[derive(Args, Serialize)]
pub struct Churn {
    /// Messages a second in the steady feed
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u64).range(1..=MAX_RATE))]
    pub rate: u64,
    /// Short-lived connections that are open at a time
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(1..=MAX_CLIENTS))]
    pub connections: u32,
    /// How many of them are replaced each second
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = value_parser!(u64).range(1..=MAX_RATE))]
    pub turnover: u64,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}

#[derive(Args, Serialize)]
pub struct Traffic {
    /// Publishing connections
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=MAX_PUBLISHERS))]
    pub publishers: u32,
    /// Measure this many messages, instead of for a duration
    #[arg(long, value_name = "N", conflicts_with = "duration", value_parser = value_parser!(u64).range(1..))]
    pub messages: Option<u64>,
}

#[derive(Args, Serialize)]
#[command(next_help_heading = "Options of every scenario")]
pub struct Common {
    /// SCHEME://[USER:PASSWORD@]HOST[:PORT][/VHOST], with corecast, nats or amqp, for TLS corecast+tls, tls or
    /// amqps, or for WebSocket corecast+ws[s] or NATS's ws[s]; repeat it to compare servers with the last
    #[arg(long = "server", value_name = "URL", default_value = "corecast://127.0.0.1:7400")]
    #[serde(skip)]
    pub servers: Vec<Url>,
    /// Connect the subscribers to this other node of the cluster, with the scheme and the login of --server
    #[arg(long, value_name = "URL")]
    #[serde(skip)]
    pub subscriber_server: Option<Url>,
    /// The broker's process, once for each --server [default: the one that listens there]
    #[arg(long = "pid", value_name = "PID", value_parser = value_parser!(i32).range(1..))]
    #[serde(skip)]
    pub pids: Vec<i32>,
    /// For TLS, trust the CAs in this PEM file [default: the system's]
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub ca: Option<PathBuf>,
    /// For corecast+udp, trust only the certificate with this SHA-256 hash
    #[arg(long, value_name = "HEX")]
    #[serde(skip)]
    pub fingerprint: Option<Fingerprint>,
    /// Publish and subscribe as lossy, and count what corecast+udp loses instead of failing
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lossy: bool,
    /// Bytes in each payload, at least 16
    #[arg(long, value_name = "BYTES", default_value_t = 128)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(Stamp::SIZE as u64..))]
    pub size: usize,
    /// How long to measure each server in each round
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = positive_duration)]
    #[serde(rename = "duration_seconds", serialize_with = "seconds")]
    pub duration: Duration,
    /// How long to run before measuring
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = duration)]
    #[serde(rename = "warm_up_seconds", serialize_with = "seconds")]
    pub warm_up: Duration,
    /// How many times to measure each server; the servers take turns
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub rounds: u32,
    /// How many messages publishers may be ahead of the slowest subscriber, up to 16 MiB
    #[arg(long, value_name = "N", default_value_t = 20_000, value_parser = value_parser!(u64).range(1..))]
    pub window: u64,
    /// Fail if the server makes no progress for this long
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = positive_duration)]
    #[serde(skip)]
    pub timeout: Duration,
    /// Print JSON instead of a table
    #[arg(long)]
    #[serde(skip)]
    pub json: bool,
}

fn duration(text: &str) -> Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    ensure!(duration <= MAX_DURATION, "it must be at most a year");
    Ok(duration)
}

fn positive_duration(text: &str) -> Result<Duration> {
    let duration = duration(text)?;
    ensure!(!duration.is_zero(), "it must be longer than zero");
    Ok(duration)
}

fn seconds<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(duration.as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<()> {
        Scenario::try_parse_from(["corecast-loadtest"].into_iter().chain(line.split(' ')))?.check()
    }

    #[test]
    fn every_scenario_has_defaults_for_everything() {
        for scenario in [
            "one-to-one",
            "fan-out",
            "wildcards",
            "families",
            "latency",
            "idle",
            "churn",
            "persistent",
            "queue",
            "backlog",
            "scheduled",
            "keyed",
            "slow",
            "late-join",
            "hops",
        ] {
            parse(scenario).unwrap();
        }
    }

    #[test]
    fn options_that_cannot_work_are_refused_by_name() {
        let error = |line| parse(line).unwrap_err().to_string();
        assert!(error("one-to-one --size 15").contains("--size"));
        assert!(error("one-to-one --duration 0s").contains("longer than zero"));
        assert!(error("one-to-one --duration 1s --messages 5").contains("cannot be used with"));
        assert!(error("one-to-one --pid 1 --pid 2").contains("one --pid for each"));
        assert!(error("wildcards --subjects 3").contains("raise --subjects to 20"));
        assert!(error("late-join --server nats://127.0.0.1").contains("give a corecast:// server"));
        assert!(error("late-join --server amqp://127.0.0.1").contains("give a corecast:// server"));
        assert!(error("slow --server amqp://127.0.0.1").contains("give a corecast:// or nats:// server"));
        assert!(error("wildcards --subscriptions 30").contains("raise --subscriptions to 10000"));
        assert!(error("fan-out --server relay://127.0.0.1").contains("use it in one-to-one or latency"));
        assert!(error("hops --server nats://127.0.0.1").contains("give a corecast:// server"));
        assert!(error("one-to-one --subscriber-server nats://127.0.0.1").contains("give both the same scheme"));
        assert!(error("idle --subscriber-server corecast://127.0.0.1").contains("leave out --subscriber-server"));
        assert!(error("backlog --fill-only").contains("--name"));
        assert!(error("backlog --name a.b").contains("letters, digits"));
        assert!(error("backlog --name a --drain-only --rounds 2").contains("cannot be used with"));
    }
}
