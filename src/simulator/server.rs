//! The server owns a broker's shards, and the batches and disk jobs between them, all in one thread.
//!
//! The seed chooses which shard has a turn, which job runs next, and how long each batch takes.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::disk::FakeDisk;
use super::shard::Shard;
use super::wire::{Wire, Wires};
use crate::broker::{Broker, Setup};
use crate::catalog::CONTROLLER;
use crate::config::Config;
use crate::data_dir::Opened;
use crate::log::DiskError;
use crate::placement::ShardId;
use crate::protocol::Protocol;
use crate::session::{Phase, Sessions};
use crate::time::{Clock, Time};

/// The most steps for which a batch is delayed. The later batches between the same two shards wait behind it.
const MAX_DELAY: u64 = 40;

pub struct Server {
    pub shards: Vec<Shard>,
    /// It counts the calls of [`Server::run_turn`].
    step: u64,
    /// How far its monotonic clock is behind the run's, and what its system's clock shows if that is set apart.
    pub lag: Duration,
    pub wall: Option<Time>,
}

impl Server {
    pub fn new(opened: Opened, config: &Config, clock: Clock, now: Instant) -> Self {
        let Opened { boot, directory_id, placement, stores } = opened;
        let catalog = stores[CONTROLLER.index()].catalog().clone();
        let setup = Setup {
            role: Default::default(),
            placement,
            tuning: config.into(),
            catalog,
            boot,
            directory_id,
            secret: [0; 16],
        };
        let shard = |(id, store)| Shard::new(Sessions::new(id, setup.clone(), store, clock, now));
        Self::of_shards(setup.placement.shards().zip(stores).map(shard).collect())
    }

    pub fn of_shards(shards: Vec<Shard>) -> Self {
        Self { shards, step: 0, lag: Duration::ZERO, wall: None }
    }

    /// Makes a connection to any of the shards, and gives the index of its wire.
    pub fn accept(&mut self, now: Instant, protocol: Protocol, wires: &mut Wires, rng: &mut Rng) -> usize {
        let shard = rng.choice(&mut self.shards).unwrap();
        let is_closed = shard.sessions.phase != Phase::Serving;
        if !is_closed {
            shard.accept(now - self.lag, protocol, wires.len());
        }
        wires.push(Wire { is_closed, is_to_cluster: shard.cluster.is_some(), ..Wire::default() });
        wires.len() - 1
    }

    pub fn brokers(&self) -> impl Iterator<Item = &Broker> {
        self.shards.iter().map(|shard| &shard.sessions.broker)
    }

    /// Whether no shard has a connection, a subscription or a message.
    pub fn is_empty(&self) -> bool {
        self.shards.iter().all(|shard| shard.sessions.is_empty() && shard.sessions.broker.is_empty())
    }

    /// Runs one of the disk's jobs, if there is any. Says whether there was.
    pub fn run_job(&mut self, disk: &FakeDisk, rng: &mut Rng) -> Result<bool, DiskError> {
        let busy: Vec<_> = self.shards.iter_mut().filter(|shard| shard.has_jobs()).collect();
        rng.choice(busy).map_or(Ok(false), |shard| shard.run_job(disk, rng).map(|()| true))
    }

    /// Gives a turn to one of the shards that the real event loop would have woken.
    ///
    /// Says whether there was one, or a delayed batch will wake one.
    pub fn run_turn(&mut self, now: Instant, wires: &mut Wires, rng: &mut Rng) -> bool {
        let now = now - self.lag;
        self.step += 1;
        // A single node's shard leaves its event loop once it has stopped.
        let is_running = |shard: &Shard| shard.cluster.is_some() || shard.sessions.phase != Phase::Stopped;
        let is_awake = |shard: &Shard| is_running(shard) && shard.is_awake(now, self.step, wires);
        let awake: Vec<_> = (0..self.shards.len()).filter(|&it| is_awake(&self.shards[it])).collect();
        let Some(index) = rng.choice(awake) else { return self.shards.iter().any(Shard::has_mail) };
        for (to, batch) in self.shards[index].turn(now, self.step, wires, rng, self.wall) {
            let delay = if rng.u8(..8) == 0 { rng.u64(..=MAX_DELAY) } else { 0 };
            self.shards[to.index()].post(ShardId(index as u8), self.step + delay, batch);
        }
        true
    }
}
