//! This scenario owns one node that runs the jobs, through power cuts, clean stops and steps of its wall clock.

use std::mem;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::clients::{Clients, config};
use super::ledger::Clocks;
use super::worker::Stage;
use crate::config::Config;
use crate::data_dir::{self, Layout};
use crate::partition::store::Store;
use crate::session::Phase;
use crate::simulator::disk::FakeDisk;
use crate::simulator::replay::{self, Omissions};
use crate::simulator::server::Server;
use crate::simulator::wire::Wires;
use crate::time::{Clock, Reading, Time};

const ROUNDS: u32 = 2000;
/// Any sum of these is either nothing, or so large that the broker takes it for a step and not for drift.
const WALL_STEPS: [i64; 4] = [-2000, -500, 500, 2000];
/// How long the broker may take to finish, in the simulator's time, once nothing goes wrong any more.
const TIME_LIMIT: Duration = Duration::from_secs(120);

struct Run {
    rng: Rng,
    now: Instant,
    clocks: Clocks,
    /// The sum of the wall clock's steps forward that the log may lack. A start takes those for time that has passed.
    unlogged: u64,
    config: Config,
    disk: FakeDisk,
    server: Option<Server>,
    wires: Wires,
    clients: Clients,
    has_faults: bool,
}

/// Panics if the broker breaks a guarantee.
pub fn run(seed: u64) -> u64 {
    let (mut rng, now) = (Rng::with_seed(seed), Instant::now());
    let (config, clients, clocks) =
        (config(&mut rng), Clients::new(now, &mut rng), Clocks { time: 0, wall: 1_800_000_000_000 });
    let (unlogged, disk, server, wires, has_faults) = Default::default();
    let mut run = Run { rng, now, clocks, unlogged, config, disk, server, wires, clients, has_faults };
    run.start();
    run.clients.create_stream(now, run.server.as_mut().unwrap(), &mut run.wires, &mut run.rng);
    run.until("the clients are set up", |it| it.clients.is_set_up());
    run.clients.publish_stuck(&mut run.rng);

    run.has_faults = true;
    let fault_odds = run.rng.choice([60, 120]).unwrap();
    for _ in 0..ROUNDS {
        if run.rng.u32(..fault_odds) == 0 {
            run.inject_fault();
        }
        if run.rng.u8(..16) == 0 {
            run.clients.publish(&mut run.rng);
        }
        let millis = run.rng.u64(1..=4);
        run.round(millis);
        // A replay finds a lost record before any client can, so the even seeds leave that to the clients.
        if run.rng.u8(..100) == 0 && seed % 2 == 1 {
            run.check_replays();
        }
    }

    (run.has_faults, run.clients.stage) = (false, Stage::Finishing);
    run.disk.state().fail_at.take_if(|left| *left > 0);
    run.until("all but the stuck key's jobs are done", |it| it.clients.missing().is_none());
    run.clients.stage = Stage::Unstuck;
    run.until("all jobs are done", |it| it.is_serving() && it.stores().all(|store| it.clients.is_done(store)));
    run.clients.check_stream(run.stores());
    run.until("every log is committed", Run::check_replays);
    run.rng.get_seed()
}

impl Run {
    fn stores(&self) -> impl Iterator<Item = &Store> {
        self.server.iter().flat_map(Server::brokers).map(|broker| broker.store())
    }

    fn is_in(&self, phase: Phase) -> bool {
        self.server.as_ref().is_some_and(|server| server.shards.iter().all(|it| it.sessions.phase == phase))
    }

    fn is_serving(&self) -> bool {
        self.is_in(Phase::Serving) && !self.disk.state().has_stopped()
    }

    fn inject_fault(&mut self) {
        match self.rng.u8(..10) {
            0..3 => self.clients.cut_one(self.now, &mut self.wires, &mut self.rng),
            3 | 4 => {
                let step = self.rng.choice(WALL_STEPS).unwrap();
                self.clocks.wall = self.clocks.wall.saturating_add_signed(step);
                self.unlogged += step.max(0) as u64;
                // A real broker takes a turn every few seconds, which is longer than a run can wait.
                self.server.iter_mut().flat_map(|it| &mut it.shards).for_each(|shard| shard.is_woken = true);
            }
            5 if self.is_serving() => {
                for shard in self.server.iter_mut().flat_map(|it| &mut it.shards) {
                    shard.sessions.stop(self.now);
                    shard.is_woken = true;
                }
            }
            // The broker stops now, or in the middle of some job.
            _ => _ = self.disk.state().fail_at.get_or_insert(self.rng.u32(..12)),
        }
    }

    /// Time passes in whole milliseconds, so that no rounding at a start moves the broker's time.
    fn pass(&mut self, millis: u64) {
        self.now += Duration::from_millis(millis);
        self.clocks = Clocks { time: self.clocks.time + millis, wall: self.clocks.wall + millis };
    }

    /// Lets some time pass, in which the shards, the disk and the clients may take a step.
    fn round(&mut self, millis: u64) {
        self.pass(millis);
        if self.disk.state().has_stopped() || self.is_in(Phase::Stopped) {
            self.go_down();
        } else if let Some(server) = &mut self.server {
            server.wall = Some(Time(self.clocks.wall));
            for _ in 0..server.shards.len() {
                server.run_turn(self.now, &mut self.wires, &mut self.rng);
            }
            if let Err(error) = server.run_job(&self.disk, &mut self.rng) {
                assert!(self.disk.state().has_stopped(), "{error}");
            }
            if self.unlogged > 0 && self.has_logged_its_clock() {
                self.unlogged = 0;
            }
        } else {
            self.start();
        }
        let Self { rng, now, clocks, server, wires, clients, .. } = self;
        clients.step(*clocks, wires, rng, |peer, wires, rng| _ = peer.drive(*now, server.as_mut(), wires, rng));
    }

    /// Whether every shard's log has on the disk how the two clocks now stand to each other.
    fn has_logged_its_clock(&self) -> bool {
        let mut shards = self.server.iter().flat_map(|server| &server.shards);
        shards.all(|shard| {
            let (store, time) = (shard.sessions.broker.store(), shard.sessions.clock().time(self.now));
            let reading = Reading { time, wall: Time(self.clocks.wall) };
            !store.clock().disagrees_with(reading) && store.log.committed() == store.log.end()
        })
    }

    /// Ends the process, mostly with a power cut, and leaves the node down for a while.
    fn go_down(&mut self) {
        self.server = None;
        self.wires.iter_mut().for_each(|wire| wire.is_closed = true);
        self.disk.state().recover(self.rng.u8(..3) > 0, &mut self.rng);
        let millis = self.rng.choice([0, 30, 300]).unwrap();
        self.pass(millis);
    }

    /// Starts the broker, perhaps with another number of shards. That start may be cut off too.
    fn start(&mut self) {
        self.disk.state().fail_at = (self.has_faults && self.rng.u8(..6) == 0).then(|| self.rng.u32(1..120));
        let shards = (self.rng.u8(..4) == 0).then(|| self.rng.usize(1..=3));
        let layout = Layout { shards, default_shards: 2, spreads: Default::default() };
        match data_dir::open(&self.disk, &layout, &self.config.storage, self.rng.u64(..)) {
            Ok(opened) => {
                let clock = Clock::resume(Store::last_reading(&opened.stores), self.now, Time(self.clocks.wall));
                self.server = Some(Server::new(opened, &self.config, clock, self.now));
                self.clocks.time += mem::take(&mut self.unlogged);
            }
            Err(error) => assert!(self.disk.state().has_stopped(), "{error}"),
        }
    }

    fn until(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) {
        let deadline = self.now + TIME_LIMIT;
        while !is_done(self) {
            assert!(self.now < deadline, "gave up waiting until {what}: {:?}", self.clients.missing());
            (0..16).for_each(|_| self.round(5));
        }
    }

    /// Compares each shard that has committed everything with a replay of its log. Says whether that was every shard.
    fn check_replays(&self) -> bool {
        let Some(server) = self.server.as_ref().filter(|_| self.is_serving()) else { return false };
        let mut is_every_shard = true;
        for (shard, broker) in server.brokers().enumerate() {
            let omissions = Omissions { due_through: broker.now(), ..Omissions::default() };
            match replay::is_committed(broker.store()) {
                true => replay::check(&self.disk, shard, broker.store(), broker.catalog(), omissions),
                false => is_every_shard = false,
            }
        }
        is_every_shard
    }
}
