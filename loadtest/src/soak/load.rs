//! The clients of a soak. Each kind repeats a short, checked run on a thread of its own.

use std::path::Path;
use std::sync::{RwLock, RwLockReadGuard};

use anyhow::{Context, Result, ensure};

use super::broker::{Broker, CERTIFICATE};
use crate::args::Scenario;
use crate::feed::KeptFeed;
use crate::progress::Progress;
use crate::protocol::{Amqp, Backlog, Keeping, Kind, Native, QueueType};
use crate::rounds::Candidate;
use crate::scenario::{publish_at_rate, random_name};

const CHURN: &str = "churn --rate 100 --connections 10 --turnover 5 --duration 8s --warm-up 0s";
/// Each stalled subscriber is sent several times what its outbox holds.
const STALL: &str = "slow --plain --rate 50 --size 16384 --subjects 10 --subscribers 1 --slow 2 --window 32 \
                     --duration 4s --warm-up 1s";
const KEEP: &str = "persistent";
const KEPT_PER_SECOND: u64 = 50;
const KEPT_PER_RUN: u64 = 400;

pub struct Load {
    pub scheme: &'static str,
    listener: &'static str,
    line: &'static str,
}

pub const LOADS: [Load; 12] = [
    Load { scheme: "corecast", listener: "native", line: CHURN },
    Load { scheme: "corecast+tls", listener: "native", line: CHURN },
    Load { scheme: "corecast+ws", listener: "websocket", line: CHURN },
    Load { scheme: "corecast+udp", listener: "udp", line: CHURN },
    Load { scheme: "nats", listener: "nats", line: CHURN },
    Load { scheme: "wss", listener: "websocket", line: CHURN },
    Load { scheme: "amqp", listener: "amqp", line: CHURN },
    Load { scheme: "amqps", listener: "amqp", line: CHURN },
    Load { scheme: "corecast", listener: "native", line: STALL },
    Load { scheme: "nats", listener: "nats", line: STALL },
    Load { scheme: "corecast", listener: "native", line: KEEP },
    Load { scheme: "amqp", listener: "amqp", line: KEEP },
];

/// What the loads share. The broker is not restarted while any of them holds a read lock on it.
pub struct Stage<'a> {
    pub broker: RwLock<Broker>,
    pub dir: &'a Path,
}

impl Stage<'_> {
    pub fn hold(&self) -> RwLockReadGuard<'_, Broker> {
        self.broker.read().expect("no restart panics")
    }
}

#[derive(Default)]
pub struct Tally {
    pub whole_runs: u64,
    pub cut_runs: u64,
    /// How many messages were acknowledged as stored, and then read back.
    pub kept: u64,
}

impl Load {
    pub fn name(&self) -> String {
        format!("{} on {}://", self.line.split(' ').next().unwrap_or_default(), self.scheme)
    }

    pub fn run_once(&self, stage: &Stage, tally: &mut Tally) -> Result<()> {
        match (self.line, self.scheme) {
            (KEEP, "amqp") => self.keep::<Amqp>(stage, tally),
            (KEEP, _) => self.keep::<Native>(stage, tally),
            _ => self.pass(stage, tally),
        }
    }

    fn scenario(&self, stage: &Stage, broker: &Broker) -> Result<Scenario> {
        let (url, pid) = (format!("{}://{}", self.scheme, broker.address(self.listener)?), broker.process()?.pid());
        let (ca, pid) = (stage.dir.join(CERTIFICATE).display().to_string(), pid.to_string());
        Scenario::from_words(self.line.split_whitespace().chain(["--server", &url, "--pid", &pid, "--ca", &ca]))
    }

    /// Runs a scenario with transient messages, which only a restart may lose.
    fn pass(&self, stage: &Stage, tally: &mut Tally) -> Result<()> {
        let broker = stage.hold();
        let (scenario, restarts) = (self.scenario(stage, &broker)?, broker.restarts);
        let candidate = Candidate::all_of(&scenario)?.remove(0);
        drop(broker);
        let result = candidate.run(Progress::hidden()).measure(&scenario).map(drop);
        tally.note(result, stage.hold().restarts != restarts)
    }

    /// Fills a backlog, perhaps until the broker is killed, and reads back at least all that was acknowledged.
    fn keep<P: Keeping>(&self, stage: &Stage, tally: &mut Tally) -> Result<()> {
        let (name, kind, queue_type, placement) = (random_name(), Kind::Durable, QueueType::Quorum, Default::default());
        let backlog = Backlog { name, kind, queue_type, consumers: 1, prefetch: 64, pulls: false, placement };
        let broker = stage.hold();
        let (scenario, restarts) = (self.scenario(stage, &broker)?, broker.restarts);
        let candidate = Candidate::all_of(&scenario)?.remove(0);
        let run = candidate.run(Progress::hidden());
        let mut feed = KeptFeed::<P>::new(backlog.clone(), 64, run.settings())?;
        feed.create()?;
        drop(broker);
        let result = publish_at_rate(&run, &mut feed, KEPT_PER_SECOND, KEPT_PER_RUN).and_then(|_| feed.drain(drop));
        let (stored, sent) = (feed.stored(), feed.sent());
        drop(feed);

        let broker = stage.hold();
        tally.note(result, broker.restarts != restarts)?;
        let scenario = self.scenario(stage, &broker)?;
        let settings = Candidate::all_of(&scenario)?.remove(0).run(Progress::hidden()).settings();
        let mut feed = KeptFeed::<P>::new(backlog, 1, settings)?;
        let holds = feed.count()?.context("a backlog was lost")?;
        ensure!(
            (stored..=sent).contains(&holds),
            "{stored} of {sent} messages were acknowledged, and {holds} are kept"
        );
        feed.expect(holds);
        feed.consume()?;
        feed.drain(drop)?;
        feed.finish()?;
        tally.kept += stored;
        feed.remove()
    }
}

impl Tally {
    fn note(&mut self, result: Result<()>, was_restarted: bool) -> Result<()> {
        match result {
            Ok(()) => self.whole_runs += 1,
            Err(_) if was_restarted => self.cut_runs += 1,
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
