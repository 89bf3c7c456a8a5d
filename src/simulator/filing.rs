//! This scenario owns the check that no client can tell a stream's files from its log.
//!
//! Two brokers get the same JetStream requests at the same times. One files every few messages, and the other has all
//! in its log. Their answers must be the same, also after power cuts and changes of shards.

use std::io::Write;
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::{Value, json};

use super::disk::FakeDisk;
use super::replay::{self, Omissions};
use super::server::Server;
use super::streams::next_message;
use super::wire::Wires;
use crate::config::Config;
use crate::data_dir::{self, Layout};
use crate::log::Disk;
use crate::partition::store::files::DIR;
use crate::protocol::Protocol;
use crate::time::{Clock, Time, Timestamp};

const START: Time = Time(1_800_000_000_000);
const REQUESTS: usize = 250;
const FILTERS: [&str; 7] = ["s.>", "s.a.*", "s.*.0", "s.a.1", "s.b.2", "s.c.0", "s.none"];

struct Twin {
    rng: Rng,
    config: Config,
    clock: Clock,
    disk: FakeDisk,
    server: Option<Server>,
    wires: Wires,
}

impl Twin {
    fn new(seed: u64, now: Instant, stream_file: usize) -> Self {
        let (mut rng, mut config) = (Rng::with_seed(seed), Config::parse(super::streams::CONFIG.as_bytes()).unwrap());
        (config.storage.stream_file, config.storage.cache) = (stream_file, rng.choice([0, 16 << 20]).unwrap());
        Self { rng, config, clock: Clock::new(now, START), disk: FakeDisk::default(), server: None, wires: Vec::new() }
    }

    fn restart(&mut self, now: Instant, shards: usize) {
        self.disk.state().recover(true, &mut self.rng);
        let layout = Layout { shards: Some(shards), default_shards: shards, spreads: Default::default() };
        let opened = data_dir::open(&self.disk, &layout, &self.config.storage, self.rng.u64(..)).unwrap();
        let server = self.server.insert(Server::new(opened, &self.config, self.clock, now));
        server.accept(now, Protocol::Nats, &mut self.wires, &mut self.rng);
        self.ask(now, b"CONNECT {\"verbose\":false,\"headers\":true}\r\nSUB in 1\r\n");
    }

    /// Sends commands, and gives all that the broker says until it has nothing more to do.
    fn ask(&mut self, now: Instant, commands: &[u8]) -> Vec<(Vec<String>, String)> {
        let Self { rng, disk, wires, server: Some(server), .. } = self else { unreachable!("the broker has started") };
        wires.last_mut().unwrap().to_broker.extend(commands);
        let has_stopped =
            (0..1_000_000).any(|_| !(server.run_turn(now, wires, rng) | server.run_job(disk, rng).unwrap()));
        assert!(has_stopped, "the broker never rests");
        let answers = std::iter::from_fn(|| next_message(wires.last_mut().unwrap()));
        // The lengths are left out, since the count of trimmed messages in a header may be higher with files.
        let without_lengths = |(words, payload): (Vec<String>, _)| {
            (words.into_iter().skip(1).filter(|it| it.contains('.')).collect(), payload)
        };
        answers.map(without_lengths).collect()
    }

    fn check_replays(&self) {
        for (shard, broker) in self.server.iter().flat_map(Server::brokers).enumerate() {
            assert!(replay::is_committed(broker.store()));
            replay::check(&self.disk, shard, broker.store(), broker.catalog(), Omissions::default());
        }
    }
}

/// It makes the requests, from what the answers have said so far.
struct Script {
    rng: Rng,
    config: Value,
    published: u64,
    /// The reply subjects of the messages that have been delivered.
    unacked: Vec<String>,
}

fn request(subject: &str, body: &Value) -> Vec<u8> {
    let body = body.as_str().map_or_else(|| body.to_string(), String::from);
    format!("PUB {subject} in {}\r\n{body}\r\n", body.len()).into()
}

impl Script {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let retention = rng.choice(["limits", "limits", "limits", "interest", "workqueue"]);
        let config = json!({
            "name": "s", "subjects": ["s.>"], "retention": retention, "compression": rng.choice(["none", "s2"]),
            "allow_direct": true, "allow_rollup_hdrs": true, "allow_msg_ttl": true, "duplicate_window": 100_000_000,
        });
        Self { rng, config, published: 0, unacked: Vec::new() }
    }

    fn next(&mut self, wall: Timestamp) -> Vec<u8> {
        let (sequence, filter) = (self.rng.u64(1..self.published + 3), self.rng.choice(FILTERS).unwrap());
        let (consumer, time) = (self.rng.u8(..3), Timestamp(self.rng.u64(START.0 * 1_000_000..=wall.0)));
        let (action, body) = match self.rng.u8(..40) {
            0..12 => return (0..self.rng.u8(1..12)).flat_map(|_| self.publish()).collect(),
            12..16 if !self.unacked.is_empty() => return self.acknowledge(),
            12..20 => {
                (format!("CONSUMER.MSG.NEXT.s.c{consumer}"), json!({ "batch": self.rng.u8(1..40), "no_wait": true }))
            }
            20..23 => (format!("CONSUMER.CREATE.s.c{consumer}"), self.consumer(consumer, sequence, filter, time)),
            23 => (format!("CONSUMER.DELETE.s.c{consumer}"), json!("")),
            24..26 => (format!("CONSUMER.INFO.s.c{consumer}"), json!("")),
            26..29 => ("STREAM.INFO.s".into(), json!({ "subjects_filter": filter, "deleted_details": true })),
            29 => ("STREAM.MSG.GET.s".into(), json!({ "seq": sequence })),
            30..32 => ("STREAM.MSG.GET.s".into(), json!({ "last_by_subj": filter })),
            32 => ("STREAM.MSG.GET.s".into(), json!({ "seq": sequence, "next_by_subj": filter })),
            33 => ("DIRECT.GET.s".into(), json!({ "start_time": time, "batch": 9 })),
            34..37 => ("STREAM.MSG.DELETE.s".into(), json!({ "seq": sequence })),
            37 => {
                let purges = [
                    json!({ "seq": sequence / 2 + 2 }),
                    json!({ "filter": filter, "keep": sequence / 4 }),
                    json!({ "filter": filter, "seq": sequence + 1 }),
                ];
                ("STREAM.PURGE.s".into(), self.rng.choice(purges).unwrap())
            }
            _ => ("STREAM.UPDATE.s".into(), self.change_limits()),
        };
        request(&format!("$JS.API.{action}"), &body)
    }

    fn publish(&mut self) -> Vec<u8> {
        self.published += 1;
        // Some subjects are rare, and some come only in runs, so that most files lack them.
        let family = if self.published % 100 < 15 {
            "b"
        } else {
            self.rng.choice(["a"; 30].into_iter().chain(["c"]).collect::<Vec<_>>()).unwrap()
        };
        let header = match self.rng.u8(..60) {
            0 if family != "a" => "Nats-Rollup: sub".into(),
            1..4 => format!("Nats-TTL: {}", self.rng.u8(1..40)),
            4 => format!("Nats-Expected-Last-Subject-Sequence: {}", self.rng.u64(..2)),
            _ => format!("Number: {}", self.published),
        };
        let (headers, mut out) = (format!("NATS/1.0\r\n{header}\r\n\r\n"), Vec::new());
        let (subject, payload) = (format!("s.{family}.{}", self.rng.u8(..3)), "x".repeat(self.rng.usize(..300)));
        write!(out, "HPUB {subject} in {} {}\r\n{headers}{payload}\r\n", headers.len(), headers.len() + payload.len())
            .unwrap();
        out
    }

    fn acknowledge(&mut self) -> Vec<u8> {
        let count = self.unacked.len().min(30);
        let one = |_| {
            let reply = self.unacked.swap_remove(self.rng.usize(..self.unacked.len()));
            request(&reply, &json!(if self.rng.u8(..9) == 0 { "-NAK" } else { "+ACK" }))
        };
        (0..count).flat_map(one).collect()
    }

    fn consumer(&mut self, number: u8, sequence: u64, filter: &str, time: Timestamp) -> Value {
        let mut config =
            json!({ "durable_name": format!("c{number}"), "ack_policy": "explicit", "ack_wait": 1_u64 << 50 });
        match self.rng.u8(..4) {
            0 => {}
            1 => config["filter_subjects"] = json!(["s.b.*", "s.c.1"]),
            _ => config["filter_subject"] = filter.into(),
        }
        let (policy, start) = match self.rng.u8(..if self.config["retention"] == "workqueue" { 1 } else { 6 }) {
            0 | 1 => ("all", None),
            2 => ("last", None),
            3 => ("last_per_subject", None),
            4 => ("by_start_sequence", Some(("opt_start_seq", json!(sequence)))),
            _ => ("by_start_time", Some(("opt_start_time", json!(time)))),
        };
        config["deliver_policy"] = policy.into();
        start.into_iter().for_each(|(key, value)| config[key] = value);
        json!({ "stream_name": "s", "config": config })
    }

    fn change_limits(&mut self) -> Value {
        let limits =
            [("max_msgs", 400), ("max_bytes", 80_000), ("max_msgs_per_subject", 100), ("max_age", 60_000_000_000)];
        let (key, most): (_, u64) = self.rng.choice(limits).unwrap();
        self.config[key] = if self.rng.u8(..3) == 0 { 0 } else { self.rng.u64(most / 20..most) }.into();
        self.config.clone()
    }
}

/// Panics if the two brokers answer differently.
pub fn run(seed: u64) -> u64 {
    let (mut script, mut now) = (Script::new(seed), Instant::now());
    let mut twins = [4 << 10 << (seed % 3), 1 << 20].map(|stream_file| Twin::new(seed, now, stream_file));
    twins.iter_mut().for_each(|twin| twin.restart(now, 2));
    let mut commands = request("$JS.API.STREAM.CREATE.s", &script.config);
    for _ in 0..REQUESTS {
        let [filed, logged] = twins.each_mut().map(|twin| twin.ask(now, &commands));
        assert_eq!(filed, logged, "files have changed the answer to {:.200}", String::from_utf8_lossy(&commands));
        script.unacked.extend(filed.into_iter().flat_map(|(words, _)| words).filter(|it| it.starts_with("$JS.ACK.")));
        let (pause, shards) = (script.rng.choice([1, 1, 30, 30, 1100]).unwrap(), script.rng.usize(1..4));
        for _ in 0..2 {
            now += Duration::from_millis(pause);
            twins.iter_mut().for_each(|twin| assert_eq!(twin.ask(now, b""), []));
        }
        if script.rng.u8(..20) == 0 {
            // A record that nobody waits for is written within this time.
            for _ in 0..3 {
                now += Duration::from_millis(25);
                twins.iter_mut().for_each(|twin| assert_eq!(twin.ask(now, b""), []));
            }
            twins.iter_mut().for_each(|twin| twin.restart(now, shards));
        }
        commands = script.next(Timestamp(twins[0].clock.time(now).0 * 1_000_000));
    }
    twins.iter_mut().for_each(|twin| _ = twin.ask(now, &request("$JS.API.STREAM.MSG.GET.s", &json!({ "seq": 1 }))));
    let report = data_dir::check(&twins[0].disk, &twins[0].config.storage).unwrap();
    assert_eq!((report.damage, twins[1].disk.list(DIR).unwrap()), (vec![], vec![]));
    twins[0].ask(now, &request("$JS.API.STREAM.DELETE.s", &json!("")));
    twins[0].ask(now + Duration::from_secs(1), b"");
    twins[0].ask(now + Duration::from_secs(2), b"");
    twins[0].check_replays();
    assert_eq!(twins[0].disk.list(DIR).unwrap(), [""; 0], "a deleted stream has left files");
    twins[0].rng.get_seed()
}
