//! This scenario owns the check that streams and their consumers come through power cuts: nothing acknowledged is lost,
//! no sequence number is used twice, and no message comes again once its acknowledgement has been confirmed.
//!
//! The client speaks JetStream over NATS. It repeats each request until that has an answer, also on a new connection.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::{Value, json};

use super::disk::FakeDisk;
use super::replay::{self, Omissions};
use super::server::Server;
use super::wire::{Wire, Wires};
use crate::config::{Config, Storage};
use crate::data_dir::{self, Layout};
use crate::protocol::Protocol;
use crate::time::{Clock, Time};

pub const CONFIG: &str = "limits = { heartbeat = \"1h\" }\nstorage = { segment = \"64 KiB\" }";
/// Each of these streams has the consumer `c`. `copy` mirrors `all`, and `last` keeps only its newest messages.
const STREAMS: [&str; 4] = ["all", "work", "last", "copy"];
const STEPS: u32 = 2500;
/// How long the broker may take to finish, in the simulator's time, once nothing goes wrong any more.
const TIME_LIMIT: Duration = Duration::from_secs(120);

/// It names a message by its stream and its sequence number there.
type Place = (String, u64);

enum Request {
    Setup,
    /// It has the publisher's number for the message.
    Publish(u32),
    /// It has the message's reply subject.
    Ack(Place, String),
}

#[derive(Default)]
pub struct Client {
    pub wire: Option<usize>,
    serial: u32,
    /// The requests that have no answer yet, by the last word of their reply subjects, with their commands.
    unanswered: BTreeMap<u32, (Request, Vec<u8>)>,
    /// The message that each place has been seen to hold, in an acknowledgement or in a delivery.
    places: BTreeMap<Place, u32>,
    settled: BTreeSet<Place>,
    /// The acknowledgements that were refused because a crash had undone their deliveries, and that are to be sent again.
    refused: Vec<(Place, String)>,
    /// An acknowledgement that is sent again may settle the next delivery, and its answer may overtake that.
    sent_again: BTreeSet<Place>,
    pub next_pull: Option<Instant>,
}

impl Client {
    fn request(&mut self, wires: &mut Wires, request: Request, subject: &str, body: &[u8]) {
        self.serial += 1;
        let headers = format!("NATS/1.0\r\nNats-Msg-Id: {}\r\n\r\n", self.serial);
        let line = format!("HPUB {subject} in.{} {} {}\r\n", self.serial, headers.len(), headers.len() + body.len());
        let command = [line.as_bytes(), headers.as_bytes(), body, b"\r\n"].concat();
        self.wire.into_iter().for_each(|wire| wires[wire].to_broker.extend(&command));
        self.unanswered.insert(self.serial, (request, command));
    }

    pub fn set_up(&mut self, wires: &mut Wires) {
        for name in STREAMS {
            let mut config =
                json!({ "name": name, "subjects": [format!("{name}.*")], "duplicate_window": 1_u64 << 42 });
            match name {
                "work" => config["retention"] = "workqueue".into(),
                // Such a stream has files only if it is compressed.
                "last" => (config["max_msgs_per_subject"], config["compression"]) = (2.into(), "s2".into()),
                "copy" => config = json!({ "name": name, "mirror": { "name": "all" } }),
                _ => {}
            }
            self.request(
                wires,
                Request::Setup,
                &format!("$JS.API.STREAM.CREATE.{name}"),
                config.to_string().as_bytes(),
            );
            let config = json!({ "durable_name": "c", "ack_policy": "explicit", "ack_wait": 400_000_000 });
            let body = json!({ "stream_name": name, "config": config }).to_string();
            self.request(wires, Request::Setup, &format!("$JS.API.CONSUMER.CREATE.{name}.c"), body.as_bytes());
        }
    }

    pub fn publish(&mut self, wires: &mut Wires, rng: &mut Rng) {
        let (number, stream) = (self.serial + 1, rng.choice(&STREAMS[..3]).unwrap());
        let most = if *stream == "all" { 300 } else { rng.choice([9, 999, 20_000]).unwrap() };
        let payload = format!("{number} {}", "x".repeat(rng.usize(..most)));
        self.request(wires, Request::Publish(number), &format!("{stream}.{}", rng.u8(..3)), payload.as_bytes());
    }

    pub fn step(&mut self, now: Instant, server: &mut Server, wires: &mut Wires, rng: &mut Rng) {
        let Some(wire) = self.wire.filter(|&wire| !wires[wire].is_closed) else {
            let wire = *self.wire.insert(server.accept(now, Protocol::Nats, wires, rng));
            let out = &mut wires[wire].to_broker;
            out.extend(b"CONNECT {\"verbose\":false,\"headers\":true}\r\nSUB in.* 1\r\n");
            self.unanswered.values().for_each(|(_, command)| out.extend(command));
            return write!(out, "SUB pull{wire} 2\r\n").unwrap();
        };
        if self.next_pull.is_some_and(|at| at <= now) {
            self.next_pull = Some(now + Duration::from_millis(100));
            for (place, reply) in std::mem::take(&mut self.refused) {
                self.sent_again.insert(place.clone());
                self.request(wires, Request::Ack(place, reply.clone()), &reply, b"+ACK");
            }
            let body = json!({ "batch": rng.u8(1..20), "expires": 100_000_000 }).to_string();
            for name in STREAMS {
                let subject = format!("$JS.API.CONSUMER.MSG.NEXT.{name}.c");
                write!(wires[wire].to_broker, "PUB {subject} pull{wire} {}\r\n{body}\r\n", body.len()).unwrap();
            }
        }
        while let Some((words, payload)) = next_message(&mut wires[wire]) {
            match (words[1].strip_prefix("in."), words[3].starts_with("$JS.ACK.")) {
                (Some(number), _) => self.on_answer(number.parse().unwrap(), words[0] == "HMSG", &payload),
                (None, true) => self.on_delivery(wires, &words[3], &payload, rng),
                (None, false) => {}
            }
        }
    }

    fn on_answer(&mut self, number: u32, has_status: bool, payload: &str) {
        let answer: Value = serde_json::from_str(payload).unwrap_or_default();
        assert!(answer.get("error").is_none(), "a request was refused: {answer}");
        match self.unanswered.remove(&number) {
            Some((Request::Publish(number), _)) => {
                self.note((answer["stream"].as_str().unwrap().into(), answer["seq"].as_u64().unwrap()), number)
            }
            Some((Request::Ack(place, reply), _)) if has_status => self.refused.push((place, reply)),
            Some((Request::Ack(place, _), _)) => _ = self.settled.insert(place),
            Some((Request::Setup, _)) | None => {}
        }
    }

    fn on_delivery(&mut self, wires: &mut Wires, reply: &str, payload: &str, rng: &mut Rng) {
        let words = Vec::from_iter(reply.split('.'));
        let place: Place = (words[2].into(), words[5].parse().unwrap());
        let number = payload.split(' ').next().unwrap().parse().unwrap();
        // A redelivery may cross the acknowledgement of an earlier one, so only a first delivery proves a loss.
        let is_anew = words[4] == "1" && !self.sent_again.contains(&place);
        assert!(!self.settled.contains(&place) || !is_anew, "{place:?} has come anew after it was settled");
        self.note(place.clone(), number);
        if place.0 == "copy" {
            self.note(("all".into(), place.1), number);
        }
        if rng.u8(..8) > 0 {
            self.request(wires, Request::Ack(place, reply.into()), reply, b"+ACK");
        }
    }

    fn note(&mut self, place: Place, number: u32) {
        let known = *self.places.entry(place.clone()).or_insert(number);
        assert_eq!(known, number, "{place:?} has been used for two messages");
    }

    pub fn is_answered(&self) -> bool {
        self.unanswered.is_empty()
    }

    /// Checks that no message was stored twice, and gives how many the stream `all` must have.
    pub fn check_stored(&self) -> u64 {
        let stored = BTreeSet::from_iter(self.places.iter().map(|((stream, _), number)| (stream, number)));
        assert_eq!(stored.len(), self.places.len(), "a message that was sent again has been stored twice");
        self.places.keys().filter(|(stream, _)| stream == "all").count() as u64
    }

    /// Describes something that is still due.
    pub fn missing(&self) -> Option<String> {
        let copies = self.places.keys().filter(|(stream, _)| stream == "all").map(|(_, at)| ("copy".into(), *at));
        let mut due = self.places.keys().filter(|(stream, _)| stream != "last").cloned().chain(copies);
        let line = |command: &[u8]| String::from_utf8_lossy(command).lines().next().unwrap_or_default().to_owned();
        let unanswered = self.unanswered.values().next().map(|(_, command)| format!("the answer to {}", line(command)));
        unanswered.or_else(|| due.find(|place| !self.settled.contains(place)).map(|place| format!("{place:?}")))
    }
}

/// Takes the next whole MSG or HMSG, and gives the words of its line and its payload.
pub fn next_message(wire: &mut Wire) -> Option<(Vec<String>, String)> {
    let bytes = &mut wire.to_client;
    loop {
        let start = memchr::memmem::find(bytes, b"\r\n")? + 2;
        let words = Vec::from_iter(str::from_utf8(&bytes[..start - 2]).unwrap().split(' ').map(String::from));
        assert!(words[0] != "-ERR" || wire.is_to_cluster && words[1] == "'unavailable:", "{words:?}");
        if !words[0].ends_with("MSG") {
            bytes.drain(..start);
            continue;
        }
        let number = |from_end: usize| words[words.len() - from_end].parse::<usize>().unwrap();
        let (headers, end) = (if words[0] == "HMSG" { number(2) } else { 0 }, start + number(1));
        let payload = str::from_utf8(bytes.get(start + headers..end + 2)?).unwrap().trim_end().into();
        bytes.drain(..end + 2);
        return Some((words, payload));
    }
}

struct Run {
    rng: Rng,
    now: Instant,
    clock: Clock,
    config: Config,
    disk: FakeDisk,
    server: Option<Server>,
    wires: Wires,
    client: Client,
}

impl Run {
    fn step(&mut self) {
        let Self { rng, now, wires, .. } = self;
        match self.server.as_mut().filter(|_| !self.disk.state().has_stopped()) {
            None => self.restart(),
            Some(server) => match rng.u8(..8) {
                0..4 => _ = server.run_turn(*now, wires, rng),
                4..7 => {
                    _ = server
                        .run_job(&self.disk, rng)
                        .inspect_err(|it| assert!(self.disk.state().has_stopped(), "{it}"))
                }
                _ => self.client.step(*now, server, wires, rng),
            },
        }
    }

    /// Stops a running broker, by a power cut or by kill -9. Otherwise it starts one, perhaps with other shards.
    fn restart(&mut self) {
        if self.server.take().is_some() || self.disk.state().has_stopped() {
            self.wires.iter_mut().for_each(|wire| wire.is_closed = true);
            let mut disk = self.disk.state();
            disk.recover(self.rng.u8(..3) > 0, &mut self.rng);
            disk.fail_at = (self.rng.u8(..4) == 0).then(|| self.rng.u32(1..120));
            return;
        }
        let shards = (self.rng.u8(..3) == 0).then(|| self.rng.usize(1..=4));
        let layout = Layout { shards, default_shards: 2, spreads: Default::default() };
        match data_dir::open(&self.disk, &layout, &self.config.storage, self.rng.u64(..)) {
            Ok(opened) => self.server = Some(Server::new(opened, &self.config, self.clock, self.now)),
            Err(error) => assert!(self.disk.state().has_stopped(), "{error}"),
        }
    }

    fn until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let deadline = self.now + TIME_LIMIT;
        while !is_done(self) {
            assert!(self.now < deadline, "gave up waiting for {:?}", self.client.missing());
            (0..64).for_each(|_| self.step());
            self.now += Duration::from_millis(10);
        }
    }

    /// Compares each shard that has committed everything with a replay of its log. Says whether that was every shard.
    fn check_replays(&self) -> bool {
        let Some(server) = self.server.as_ref().filter(|_| !self.disk.state().has_stopped()) else { return false };
        let committed = server.brokers().enumerate().filter(|(_, broker)| replay::is_committed(broker.store()));
        let check = |(shard, it): &(_, &crate::broker::Broker)| {
            replay::check(&self.disk, *shard, it.store(), it.catalog(), Omissions::default())
        };
        committed.inspect(check).count() == server.brokers().count()
    }
}

/// Panics if the broker breaks a guarantee.
pub fn run(seed: u64) -> u64 {
    let (mut rng, now, mut config) = (Rng::with_seed(seed), Instant::now(), Config::parse(CONFIG.as_bytes()).unwrap());
    config.storage.cache = rng.choice([0, 20_000, 1 << 20]).unwrap();
    config.storage.stream_file = rng.choice([4 << 10, 4 << 10, 32 << 10, 1 << 20]).unwrap();
    let (clock, (disk, server, wires, client)) = (Clock::new(now, Time(1_800_000_000_000)), Default::default());
    let mut run = Run { rng, now, clock, config, disk, server, wires, client };
    run.client.set_up(&mut run.wires);
    run.until(|run| run.client.is_answered());
    run.client.next_pull = Some(now);
    let fault_odds = run.rng.choice([100, 400]).unwrap();
    for _ in 0..STEPS {
        match run.rng.u32(..fault_odds) {
            0 => _ = run.disk.state().fail_at.get_or_insert(run.rng.u32(..20)),
            1 => run.client.wire.take().into_iter().for_each(|wire| run.wires[wire].cut(&mut run.rng)),
            2 => _ = run.check_replays(),
            _ => {}
        }
        if run.rng.u8(..24) == 0 {
            (0..run.rng.u8(1..5)).for_each(|_| run.client.publish(&mut run.wires, &mut run.rng));
        }
        run.step();
        run.now += Duration::from_micros(run.rng.u64(..2000));
    }
    run.disk.state().fail_at.take_if(|left| *left > 0);
    run.until(|run| run.client.missing().is_none());
    let all = run.client.check_stored();
    run.client.next_pull = None;
    run.until(Run::check_replays);
    run.disk.state().recover(true, &mut run.rng);
    let report = data_dir::check(&run.disk, &run.config.storage).unwrap();

    assert_eq!((report.damage, ["all", "copy", "work"].map(|it| report.streams[it])), (vec![], [all, all, 0]));
    assert!(run.disk.state().used() <= report.shards * 20 * Storage::MIN_SEGMENT, "the disk's space has not come back");
    run.rng.get_seed()
}
