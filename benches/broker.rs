//! The hot path without the kernel: matching, parsing and fan-out.
#![allow(missing_docs)]

use std::hint::black_box;
use std::time::Instant;

use corecast::address::{Address, Pattern, Subject};
use corecast::broker::Broker;
use corecast::config::Limits;
use corecast::connections::Slot;
use corecast::message::{Draft, Message};
use corecast::placement::{Placement, ShardId};
use corecast::protocol::{Endpoints, Protocol};
use corecast::routing::matcher::Matcher;
use corecast::session::{Action, Sessions};
use corecast::time::Time;
use corecast::wire::native::{ClientFrame, FilterKind, Head, Hello, PREFACE, Subscribe, encode_publish};
use corecast::wire::nats::{Command, Parsed};
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};

/// About as many 128-byte messages as one receive brings.
const BATCH: usize = 400;

fn publishes() -> Vec<u8> {
    let mut bytes = Vec::new();
    (0..BATCH).for_each(|_| encode_publish(&Draft::new(Subject::new("feed.nyse.IBM").unwrap(), &[7; 128]), &mut bytes));
    bytes
}

/// A million subjects do not fit the cache, so that case measures the trie.
fn matching(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("matching");
    group.throughput(Throughput::Elements(1));
    for count in [1_000, 1_000_000] {
        let mut matcher = Matcher::default();
        for id in 0..1000 {
            matcher.insert(&Pattern::new(&format!("f{}.*.s{id}", id % 50)).unwrap().into(), id);
        }
        let names: Vec<_> = (0..count).map(|n| format!("f{}.m{}.s{}", n % 50, n / 1000, n % 1000)).collect();
        let addresses: Vec<_> = names.iter().map(|name| Address::from(Subject::new(name).unwrap())).collect();
        let mut next = addresses.iter().cycle();
        group.bench_function(BenchmarkId::new("subjects", count), |bencher| {
            bencher.iter(|| matcher.matches(*next.next().unwrap()).len());
        });
    }
}

fn parsing(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("parsing");
    group.throughput(Throughput::Elements(BATCH as u64));
    let bytes = publishes();
    group.bench_function("native", |bencher| {
        bencher.iter(|| {
            let mut rest = black_box(&bytes[..]);
            while let Some(head) = Head::peek(rest).unwrap() {
                black_box(Message::parse(head.body(rest).unwrap()).unwrap());
                rest = &rest[head.size..];
            }
        });
    });
    let text = format!("PUB feed.nyse.IBM 128\r\n{}\r\n", "7".repeat(128)).repeat(BATCH);
    group.bench_function("nats", |bencher| {
        bencher.iter(|| {
            let mut rest = black_box(text.as_bytes());
            while let Parsed::Whole(command, size) = Command::parse(rest, 128).unwrap() {
                black_box(command);
                rest = &rest[size..];
            }
        });
    });
}

/// One shard, whose sockets take everything at once.
struct Shard(Sessions);

impl Shard {
    fn connect(&mut self, frames: &[ClientFrame<'_>]) -> Slot {
        let address = ([127, 0, 0, 1], 1).into();
        let slot = self.0.open(Instant::now(), Protocol::Native, Endpoints { local: address, peer: address });
        let mut bytes = PREFACE.to_vec();
        [ClientFrame::Hello(Hello::default())].iter().chain(frames).for_each(|frame| frame.encode(&mut bytes));
        self.receive(slot, &bytes);
        slot
    }

    fn receive(&mut self, slot: Slot, mut bytes: &[u8]) {
        let (sessions, now) = (&mut self.0, Instant::now());
        loop {
            sessions.broker.start_turn(Time(0));
            sessions.receive(now, slot, std::mem::take(&mut bytes));
            sessions.broker.end_turn();
            while let Some((slot, output)) = sessions.broker.next_output() {
                sessions.sent(now, slot, black_box(output), true);
            }
            if std::iter::from_fn(|| sessions.next_action()).last() != Some((slot, Action::Resume)) {
                return;
            }
        }
    }
}

/// From a publisher's bytes to the subscribers' bytes, for each delivery.
fn fan_out(criterion: &mut Criterion) {
    let (mut group, bytes) = (criterion.benchmark_group("fan-out"), publishes());
    for subscribers in [1, 100, 10_000] {
        let mut shard =
            Shard(Sessions::new(Broker::without_disk(ShardId(0), Placement::new(1, []), Limits::default())));
        for _ in 0..subscribers {
            shard.connect(&[ClientFrame::Subscribe(Subscribe::new(1, FilterKind::Pattern, b"feed"))]);
        }
        let publisher = shard.connect(&[]);
        group.throughput(Throughput::Elements((BATCH * subscribers) as u64));
        group.bench_function(BenchmarkId::from_parameter(subscribers), |bencher| {
            bencher.iter(|| shard.receive(publisher, &bytes));
        });
    }
}

criterion_group!(benches, matching, parsing, fan_out);
criterion_main!(benches);
