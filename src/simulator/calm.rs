//! This module owns a run whose disk never fails and whose broker never restarts, for the scenarios about races.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::disk::FakeDisk;
use super::server::Server;
use super::wire::Wires;
use crate::config::Config;
use crate::data_dir::{self, Layout};
use crate::time::{Clock, Time};

pub struct CalmRun {
    pub now: Instant,
    pub server: Server,
    pub wires: Wires,
    pub rng: Rng,
    disk: FakeDisk,
}

impl CalmRun {
    pub fn new(shards: usize, mut rng: Rng) -> Self {
        let (now, disk) = (Instant::now(), FakeDisk::default());
        let config = Config::parse(br#"storage.segment = "64 KiB""#).unwrap();
        let layout = Layout { shards: None, default_shards: shards, spreads: Default::default() };
        let opened = data_dir::open(&disk, &layout, &config.storage, rng.u64(..)).unwrap();
        let server = Server::new(opened, &config, Clock::new(now, Time(1_800_000_000_000)), now);
        Self { now, server, wires: Vec::new(), rng, disk }
    }

    /// Runs a turn and a disk job. Says whether the broker had anything to do.
    pub fn step(&mut self) -> bool {
        self.now += Duration::from_micros(200);
        self.server.run_turn(self.now, &mut self.wires, &mut self.rng)
            | self.server.run_job(&self.disk, &mut self.rng).unwrap()
    }

    /// Steps until the broker has nothing to do.
    pub fn run_until_idle(&mut self) {
        assert!((0..100_000).any(|_| !self.step()), "a shard never becomes idle");
    }

    /// Ends every connection, and checks that the broker then holds nothing.
    pub fn check_nothing_leaks(&mut self) {
        self.wires.iter_mut().for_each(|wire| wire.is_hung_up = true);
        self.run_until_idle();
        assert!(self.server.is_empty(), "a connection, a subscription or a message is left");
    }
}
