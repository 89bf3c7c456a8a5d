//! Speaks the native protocol and NATS to a [`Cluster`], and lets its batches arrive in a seeded order.

use std::mem;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use corecast::address::Subject;
use corecast::config::{Config, Limits};
use corecast::message::{Choices, Draft, Message};
use corecast::protocol::Protocol;
use corecast::wire::native::{BrokerFrame, ClientFrame, FilterKind, Head, Subscribe, encode_publish};

use crate::cluster::{Cluster, small_segments};
use crate::disk::FakeDisk;
use crate::script;

pub const SUBSCRIBED: &str = "Subscribed { id: 1 }";
pub const UNSUBSCRIBED: &str = "Unsubscribed { id: 1 }";
pub const FLUSHED: &str = "Flushed { token: 0 }";
pub const FLUSH: ClientFrame<'_> = ClientFrame::Flush { token: 0 };
pub const UNSUBSCRIBE: ClientFrame<'_> = ClientFrame::Unsubscribe { id: 1, give_back: false };

pub struct Rig<'a> {
    cluster: Cluster<'a>,
    pub rng: fastrand::Rng,
}

impl<'a> Deref for Rig<'a> {
    type Target = Cluster<'a>;

    fn deref(&self) -> &Cluster<'a> {
        &self.cluster
    }
}

impl DerefMut for Rig<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.cluster
    }
}

pub fn with_config<T>(shards: usize, config: &Config, test: impl FnOnce(&mut Rig<'_>) -> T) -> T {
    let disk = FakeDisk::default();
    test(&mut Rig { cluster: Cluster::with_config(&disk, shards, config), rng: fastrand::Rng::with_seed(0) })
}

pub fn with_limits<T>(shards: usize, limits: Limits, test: impl FnOnce(&mut Rig<'_>) -> T) -> T {
    with_config(shards, &Config { limits, ..small_segments() }, test)
}

pub fn with_shards<T>(shards: usize, test: impl FnOnce(&mut Rig<'_>) -> T) -> T {
    with_limits(shards, Limits::default(), test)
}

/// Runs a test on four shards, each time with another order of arrivals.
pub fn for_many_timings(test: impl Fn(&mut Rig<'_>)) {
    for seed in 0..40 {
        println!("seed {seed}");
        with_shards(4, |rig| {
            rig.rng.seed(seed);
            test(rig);
        });
    }
}

pub fn encode(frames: &[ClientFrame<'_>]) -> Vec<u8> {
    let mut bytes = Vec::new();
    frames.iter().for_each(|frame| frame.encode(&mut bytes));
    bytes
}

pub fn pattern(id: u32, pattern: &str) -> Subscribe<'_> {
    Subscribe::new(id, FilterKind::Pattern, pattern.as_bytes())
}

pub fn subscribe(id: u32, text: &str) -> ClientFrame<'_> {
    ClientFrame::Subscribe(pattern(id, text))
}

pub fn draft<'a>(subject: &'a str, payload: &'a str) -> Draft<'a> {
    Draft::new(Subject::new(subject).unwrap(), payload.as_bytes())
}

pub fn queued(subject: &str) -> Draft<'_> {
    Draft { choices: Choices::default().with_queue(true), ..draft(subject, "") }
}

impl Rig<'_> {
    /// Connects a native client, and takes its welcome.
    pub fn client(&mut self, shard: usize) -> usize {
        let client = self.accept(shard, Protocol::Native, script::hello(Protocol::Native));
        assert!(self.read(client)[0].starts_with("Welcome"));
        client
    }

    /// Connects a native client with a subscription that every owner knows of.
    pub fn subscriber(&mut self, shard: usize, text: &str, group: Option<&str>) -> usize {
        let client = self.client(shard);
        self.say(client, &[ClientFrame::Subscribe(Subscribe { group, ..pattern(1, text) })]);
        self.step_until_sent(client, SUBSCRIBED);
        assert_eq!(self.read(client), [SUBSCRIBED]);
        client
    }

    /// Sends bytes, and lets the client's shard do all that it can by itself.
    pub fn write(&mut self, client: usize, bytes: &[u8]) {
        self.clients[client].to_broker.extend_from_slice(bytes);
        self.cluster.work(self.cluster.clients[client].shard);
    }

    pub fn say(&mut self, client: usize, frames: &[ClientFrame<'_>]) {
        self.write(client, &encode(frames));
    }

    /// Sends messages in one piece, so that the shard finds them together.
    pub fn send<'d>(&mut self, client: usize, drafts: impl IntoIterator<Item = Draft<'d>>) {
        let mut bytes = Vec::new();
        drafts.into_iter().for_each(|draft| encode_publish(&draft, &mut bytes));
        self.write(client, &bytes);
    }

    pub fn publish(&mut self, client: usize, subject: &str, payload: &str) {
        self.send(client, [draft(subject, payload)]);
    }

    /// Gives each shard a turn, and lets one batch arrive on a link chosen at random. Says whether anything happened.
    pub fn step(&mut self) -> bool {
        self.step_except(|_, _| false)
    }

    /// Does the same, while nothing arrives on the links that `is_late` names by sender and receiver.
    pub fn step_except(&mut self, is_late: impl Fn(usize, usize) -> bool) -> bool {
        let shards = 0..self.shards.len();
        let is_busy = shards.clone().filter(|&shard| self.turn(shard)).count() > 0;
        let links = shards.clone().flat_map(|from| shards.clone().map(move |to| (from, to)));
        let ready =
            Vec::from_iter(links.filter(|&(from, to)| !self.shards[from].links[to].is_empty() && !is_late(from, to)));
        self.rng.choice(ready).is_some_and(|(from, to)| self.deliver(from, to)) || is_busy
    }

    pub fn settle(&mut self) {
        while self.step() {}
    }

    /// Steps until a frame has been sent to a native client, and no further.
    pub fn step_until_sent(&mut self, client: usize, frame: &str) {
        let mut seen = 0;
        loop {
            let bytes = &self.clients[client].from_broker;
            if describe(&bytes[mem::replace(&mut seen, bytes.len())..]).iter().any(|it| it == frame) {
                return;
            }
            assert!(self.step(), "the client waits for ever");
        }
    }

    /// Flushes, and gives the other frames that the client has been sent.
    pub fn flush(&mut self, client: usize) -> Vec<String> {
        self.say(client, &[FLUSH]);
        self.step_until_sent(client, FLUSHED);
        self.read(client).into_iter().filter(|frame| frame != FLUSHED).collect()
    }

    /// Takes what a client has been sent, with no further batch arriving.
    pub fn read_bytes(&mut self, client: usize) -> Vec<u8> {
        self.write(client, &[]);
        mem::take(&mut self.clients[client].from_broker)
    }

    pub fn read(&mut self, client: usize) -> Vec<String> {
        describe(&self.read_bytes(client))
    }

    /// Lets time pass, and takes what a client has then been sent.
    pub fn read_after(&mut self, client: usize, time: Duration) -> Vec<String> {
        self.now += time;
        self.read(client)
    }

    /// Sends NATS commands, and gives the lines that come before the answer to a PING.
    pub fn nats(&mut self, client: usize, commands: &str) -> Vec<String> {
        self.write(client, format!("{commands}PING\r\n").as_bytes());
        while memchr::memmem::find(&self.clients[client].from_broker, b"PONG\r\n").is_none() {
            assert!(self.step(), "the client waits for ever");
        }
        let text = String::from_utf8(self.read_bytes(client)).unwrap();
        text.lines().filter(|line| !["", "PONG"].contains(line)).map(String::from).collect()
    }

    /// Runs rounds until nothing happens, and gives the most by which one of them has changed `count`.
    pub fn largest_change(&mut self, count: impl Fn(&Cluster<'_>) -> u64) -> u64 {
        let (mut largest, mut is_busy) = (0, true);
        while is_busy {
            let before = count(self);
            is_busy = self.round();
            largest = largest.max(count(self).abs_diff(before));
        }
        largest
    }
}

pub fn frames(mut bytes: &[u8]) -> impl Iterator<Item = BrokerFrame<'_>> {
    std::iter::from_fn(move || {
        let head = Head::peek(bytes).unwrap()?;
        let frame = BrokerFrame::decode(head.kind, head.body(bytes).unwrap()).unwrap();
        bytes = &bytes[head.size..];
        Some(frame)
    })
}

/// Writes a message as its address and the first word of its payload, and any other frame as it is debugged.
fn describe(bytes: &[u8]) -> Vec<String> {
    let describe = |frame| match frame {
        BrokerFrame::Message { message, .. } => {
            let message = Message::parse(message).unwrap();
            let word = message.payload().split(|&byte| byte == b' ').next().unwrap();
            format!("{} {}", message.address(), word.escape_ascii())
        }
        other => format!("{other:?}"),
    };
    frames(bytes).map(describe).collect()
}
