//! The world owns one run with clients, a broker and a disk. It injects the faults, and checks the state at the end.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::amqp::{Applications, SHORT_LIVED};
use super::checkpoint::{commit, idle_durable, sync};
use super::disk::FakeDisk;
use super::peer::Peer;
use super::publisher::{LAST_VALUES, Model, Publisher};
use super::replay::{self, Omissions};
use super::server::Server;
use super::subscriber::{Role, Subscriber};
use super::wire::Wires;
use crate::catalog::CONTROLLER;
use crate::config::{Config, Storage};
use crate::data_dir::{self, DataDirError, Layout};
use crate::time::{Clock, Time};

/// No heartbeat falls within a run, so that none can hide a shard that should have woken and did not.
pub const CONFIG: &str = r#"
    limits = { heartbeat = "1h", outbox = "64 KiB" }
    storage = { segment = "64 KiB", id_window = "1h" }
    policy = [
        { subjects = "full", max_messages = 6 },
        { subjects = "fails", max_deliveries = 3, dead_letter = "dead" },
        { subjects = "expires", dead_letter = "dead" },
        { subjects = "shared", ack_timeout = "300ms" },
    ]"#;
pub const SUBSCRIBERS: [(&str, Role); 10] = [
    ("*.x", Role::Sole),
    ("a", Role::Sole),
    ("full", Role::Sole),
    ("solo", Role::Sole),
    ("dead", Role::Sole),
    ("shared", Role::Worker),
    ("shared", Role::Worker),
    ("fails", Role::Failing),
    ("b", Role::Listener),
    ("*.x", Role::Listener),
];
const STEPS: u32 = 2500;
/// One seed in four starts with this many more durables, so that a checkpoint takes several turns.
const IDLE_DURABLES: u64 = 100;
/// How long the broker may take to finish, in the simulator's time, once nothing goes wrong any more.
const TIME_LIMIT: Duration = Duration::from_secs(120);

/// Panics if the broker breaks a guarantee.
pub fn run(seed: u64) -> u64 {
    let mut world = World::new(seed);
    world.run();
    world.rng.get_seed()
}

/// Describes something that is still due to the publishers, or to the subscribers that `counts` picks by their patterns.
pub fn missing(
    model: &Model,
    publishers: &[Publisher],
    subscribers: &[Subscriber],
    amqp: Option<&Applications>,
    counts: impl Fn(&str) -> bool,
) -> Option<String> {
    if !publishers.iter().all(Publisher::is_answered) {
        return Some("an answer".into());
    }
    if let Some(subscriber) = subscribers.iter().find(|it| counts(it.pattern) && !it.is_settled()) {
        return Some(format!("the confirmation of {}'s acknowledgements", subscriber.pattern));
    }
    if let Some(due) = amqp.filter(|_| counts("dead")).and_then(|amqp| amqp.missing(model)) {
        return Some(due);
    }
    model.0.iter().filter(|(_, sent)| sent.answer == Some(true)).find_map(|(stamp, sent)| {
        let due: &[&str] = match sent.subject {
            "a.x" => &["*.x", "a"],
            "full.x" => &["*.x", "full"],
            "fails" | "expires" => &["dead"],
            "solo" | "shared" => &[sent.subject],
            subject if LAST_VALUES.contains(&subject) => &[],
            _ => &["*.x"],
        };
        let consumers = subscribers.iter().filter(|it| it.role != Role::Listener);
        let has_it = |pattern: &str| consumers.clone().any(|it| it.pattern == pattern && it.seen.contains(stamp));
        let lacking = due.iter().find(|pattern| counts(pattern) && !has_it(pattern));
        lacking.map(|pattern| format!("{stamp:?} on {} for {pattern}", sent.subject))
    })
}

struct World {
    rng: Rng,
    now: Instant,
    clock: Clock,
    config: Config,
    disk: FakeDisk,
    /// The disk has been full, so counts of deliveries may have been lost.
    was_full: bool,
    shards: usize,
    idle_durables: u64,
    server: Option<Server>,
    wires: Wires,
    model: Model,
    publishers: Vec<Publisher>,
    subscribers: Vec<Subscriber>,
    /// These subscribers take nothing for now, so that their messages keep old segments on the disk.
    paused: BTreeSet<usize>,
    /// Only odd seeds have AMQP clients.
    amqp: Option<Applications>,
}

impl World {
    fn new(seed: u64) -> Self {
        let (mut rng, now, mut config) =
            (Rng::with_seed(seed), Instant::now(), Config::parse(CONFIG.as_bytes()).unwrap());
        config.storage.cache = rng.choice([0, 20_000, 1 << 20]).unwrap();
        Self {
            publishers: (0..2).map(|number| Publisher::new(Peer::new(now, &mut rng), number)).collect(),
            subscribers: SUBSCRIBERS
                .map(|(pattern, role)| Subscriber::new(Peer::new(now, &mut rng), pattern, role))
                .into(),
            paused: (0..SUBSCRIBERS.len()).filter(|_| rng.u8(..3) == 0).collect(),
            amqp: (seed % 2 == 1).then(Applications::default),
            shards: rng.usize(1..=3),
            idle_durables: if seed % 8 >= 6 { IDLE_DURABLES } else { 0 },
            clock: Clock::new(now, Time(1_800_000_000_000)),
            disk: FakeDisk::default(),
            was_full: false,
            server: None,
            wires: Vec::new(),
            model: Model::default(),
            rng,
            now,
            config,
        }
    }

    fn run(&mut self) {
        self.declare_idle_durables();
        self.disk.state().fail_at = Some(self.rng.u32(1..200));
        self.until("the durables are made", |world| world.subscribers.iter().all(Subscriber::is_subscribed));
        self.until("the queues are made", |world| world.amqp.iter().all(|amqp| amqp.publisher.is_declared));
        let (fault_odds, may_fill) = (self.rng.choice([30, 100, 400]).unwrap(), self.rng.u8(..3) == 0);
        for _ in 0..STEPS {
            if self.rng.u32(..fault_odds) == 0 {
                self.inject_fault(may_fill);
            }
            if self.rng.u8(..16) == 0 {
                let publisher = self.rng.choice(&mut self.publishers).unwrap();
                (0..self.rng.u8(1..6)).for_each(|_| publisher.publish(&mut self.model, &mut self.rng));
            }
            if let Some(amqp) = self.amqp.as_mut().filter(|_| self.rng.u8(..48) == 0) {
                (0..self.rng.u8(1..6)).for_each(|_| amqp.publisher.publish(&mut self.rng));
            }
            self.step();
            if self.rng.u8(..150) == 0 {
                self.check_replays();
            }
            self.now += Duration::from_micros(self.rng.u64(..4000));
        }

        self.paused.clear();
        self.amqp.iter_mut().for_each(|amqp| amqp.consumer.is_paused = false);
        self.disk.state().fail_at.take_if(|left| *left > 0);
        for (index, wire) in self.wires.iter_mut().enumerate() {
            let mut peers = self.publishers.iter().map(|it| &it.peer).chain(self.subscribers.iter().map(|it| &it.peer));
            wire.is_hung_up |= !peers.any(|peer| peer.is_on(index)) && !self.amqp.iter().any(|amqp| amqp.is_on(index));
        }
        // Only dead letters, and what AMQP publishers have waiting, need room on the disk.
        self.until("all is delivered", |world| world.missing(|pattern| pattern != "dead").is_none());
        self.disk.state().capacity = None;
        self.until("all is dead-lettered", |world| world.missing(|_| true).is_none());
        self.check_the_end();
    }

    fn declare_idle_durables(&mut self) {
        if self.idle_durables > 0 {
            let layout = Layout { shards: None, default_shards: self.shards, spreads: Default::default() };
            let mut opened = data_dir::open(&self.disk, &layout, &self.config.storage, self.rng.u64(..)).unwrap();
            let store = &mut opened.stores[CONTROLLER.index()];
            (1..=self.idle_durables).for_each(|number| commit(store, &self.disk, &idle_durable(number)));
            sync(store, &self.disk).unwrap();
        }
    }

    /// Compares each shard that has committed everything with a replay of its log. Says whether that was every shard.
    fn check_replays(&self) -> bool {
        let Some(server) = self.server.as_ref().filter(|_| !self.disk.state().has_stopped()) else { return false };
        let omissions = Omissions { counts: self.was_full, keys: self.amqp.is_some(), ..Omissions::default() };
        let mut is_every_shard = true;
        for (shard, broker) in server.brokers().enumerate() {
            match replay::is_committed(broker.store()) {
                true => replay::check(&self.disk, shard, broker.store(), broker.catalog(), omissions),
                false => is_every_shard = false,
            }
        }
        is_every_shard
    }

    fn inject_fault(&mut self, may_fill: bool) {
        let (subscriber, mut disk) = (self.rng.usize(..self.subscribers.len()), self.disk.state());
        match self.rng.u8(..if self.amqp.is_some() { 13 } else { 10 }) {
            10 | 11 => self.amqp.iter_mut().for_each(|amqp| amqp.cut(&mut self.wires, &mut self.rng)),
            12 => self.amqp.iter_mut().for_each(|amqp| amqp.consumer.is_paused ^= true),
            0 | 1 => self.rng.choice(&mut self.publishers).unwrap().peer.cut(self.now, &mut self.wires, &mut self.rng),
            2 | 3 => self.subscribers[subscriber].peer.cut(self.now, &mut self.wires, &mut self.rng),
            4 => {
                self.subscribers[subscriber].peer.cut(self.now, &mut self.wires, &mut self.rng);
                self.subscribers[subscriber].restart(Peer::new(self.now, &mut self.rng), self.server.is_none());
            }
            5 => _ = self.paused.remove(&subscriber) || self.paused.insert(subscriber),
            6 if may_fill => {
                disk.capacity =
                    (self.rng.u8(..4) > 0).then(|| disk.used() + self.rng.usize(..4) * Storage::MIN_SEGMENT);
                self.was_full = true;
            }
            // The broker stops now, or in the middle of some job.
            7 => disk.fail_at = Some(0),
            _ => disk.fail_at = disk.fail_at.or(Some(self.rng.u32(1..30))),
        }
    }

    /// Gives one client, shard or disk job a step. Says whether it had anything to do.
    fn step(&mut self) -> bool {
        let Self { rng, now, wires, model, .. } = self;
        let Some(server) = self.server.as_mut().filter(|_| !self.disk.state().has_stopped()) else {
            self.restart();
            return true;
        };
        match rng.u8(..if self.amqp.is_some() { 18 } else { 16 }) {
            16.. => self.amqp.as_mut().is_some_and(|amqp| amqp.step((*now, server, wires), self.was_full, rng)),
            0..6 => server.run_turn(*now, wires, rng),
            6..9 => server.run_job(&self.disk, rng).unwrap_or_else(|error| {
                assert!(self.disk.state().has_stopped(), "{error}");
                true
            }),
            9 | 10 => {
                let publisher = rng.choice(&mut self.publishers).unwrap();
                let has_moved = publisher.peer.drive(*now, Some(server), wires, rng);
                publisher.take_answers(model);
                has_moved
            }
            _ => {
                let index = rng.usize(..self.subscribers.len());
                let subscriber = &mut self.subscribers[index];
                subscriber.subscribe_and_poll(rng);
                let has_moved = subscriber.peer.drive(*now, Some(server), wires, rng);
                has_moved | (!self.paused.contains(&index) && subscriber.consume(model, !self.was_full, rng))
            }
        }
    }

    /// Stops a running broker, by a power cut or by kill -9. Otherwise it starts one, perhaps with another number of
    /// shards, and that start may fail too.
    fn restart(&mut self) {
        if self.server.take().is_some() || self.disk.state().has_stopped() {
            self.wires.iter_mut().for_each(|wire| wire.is_closed = true);
            self.amqp.iter_mut().for_each(|amqp| amqp.consumer.has_been_cut = false);
            let mut disk = self.disk.state();
            disk.recover(self.rng.u8(..3) > 0, &mut self.rng);
            disk.fail_at = (self.rng.u8(..4) == 0).then(|| self.rng.u32(1..120));
            return;
        }
        let shards = (self.rng.u8(..4) == 0).then(|| self.rng.usize(1..=4));
        let layout = Layout { shards, default_shards: self.shards, spreads: Default::default() };
        match data_dir::open(&self.disk, &layout, &self.config.storage, self.rng.u64(..)) {
            Ok(opened) => self.server = Some(Server::new(opened, &self.config, self.clock, self.now)),
            Err(DataDirError::NotMoved(_)) if self.was_full => {}
            Err(error) => assert!(self.disk.state().has_stopped(), "{error}"),
        }
    }

    fn until(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) {
        let deadline = self.now + TIME_LIMIT;
        while !is_done(self) {
            assert!(self.now < deadline, "gave up waiting until {what}: {:?}", self.missing(|_| true));
            let busy = (0..64).filter(|_| self.step()).count();
            self.now += Duration::from_millis(if busy == 0 { 100 } else { 1 });
        }
    }

    fn missing(&self, counts: impl Fn(&str) -> bool) -> Option<String> {
        missing(&self.model, &self.publishers, &self.subscribers, self.amqp.as_ref(), counts)
    }

    /// Checks that nothing refused was delivered, and that after a last power cut the disk is whole, empty and small.
    fn check_the_end(&mut self) {
        for stamp in self.subscribers.iter().flat_map(|subscriber| &subscriber.seen) {
            assert_eq!(self.model.0[stamp].answer, Some(true), "{stamp:?} was delivered");
        }
        self.disk.state().fail_at.take_if(|left| *left > 0);
        let quiet_at = self.now + Duration::from_secs(4);
        self.until("it is quiet", |world| world.now > quiet_at && world.missing(|_| true).is_none());
        self.until("every log is committed", Self::check_replays);
        self.disk.state().recover(true, &mut self.rng);
        let report = data_dir::check(&self.disk, &self.config.storage).unwrap();
        assert_eq!(
            (report.damage, report.durables.len(), report.queues.len()),
            (vec![], 5 + self.idle_durables as usize, 0)
        );
        assert!(report.durables.values().all(|&messages| messages == 0), "{:?}", report.durables);
        let left =
            report.amqp_queues.iter().filter(|(queue, _)| &*queue.name != SHORT_LIVED).map(|(_, &messages)| messages);
        assert_eq!(Vec::from_iter(left), vec![0; if self.amqp.is_some() { 8 } else { 0 }]);
        let used = self.disk.state().used();
        assert!(used <= report.shards * 20 * Storage::MIN_SEGMENT, "{used} bytes are left");
    }
}
