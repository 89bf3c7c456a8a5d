//! The hot path without the kernel: matching, parsing and fan-out.
#![allow(missing_docs)]

#[path = "../tests/in_memory/cluster.rs"]
mod cluster;
#[allow(dead_code, reason = "this disk never fails")]
#[path = "../src/simulator/disk.rs"]
mod disk;
#[path = "../tests/in_memory/script.rs"]
mod script;

use std::hint::black_box;

use cluster::{Cluster, Receiver};
use corecast::address::{Address, Pattern, Subject};
use corecast::context::Counter;
use corecast::log;
use corecast::message::{Draft, Message};
use corecast::protocol::Protocol;
use corecast::routing::matcher::Matcher;
use corecast::wire::native::{Head, encode_publish};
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
            bencher.iter(|| matcher.matches(next.next().unwrap()).len());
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

/// From a publisher's bytes to the subscribers' bytes, for each delivery.
fn fan_out(criterion: &mut Criterion) {
    let (mut group, bytes) = (criterion.benchmark_group("fan-out"), publishes());
    for subscribers in [1, 100, 10_000] {
        let disk = disk::FakeDisk::default();
        let mut cluster = Cluster::new(&disk, 1);
        for _ in 0..subscribers {
            let subscriber = cluster.accept(0, Protocol::Native, script::subscriber(Protocol::Native, "feed"));
            cluster.clients[subscriber].receiver = Receiver::Discards;
        }
        let (publisher, mut batches) = (cluster.connect(0, Protocol::Native, script::hello(Protocol::Native)), 0);
        group.throughput(Throughput::Elements((BATCH * subscribers) as u64));
        group.bench_function(BenchmarkId::from_parameter(subscribers), |bencher| {
            bencher.iter(|| {
                cluster.clients[publisher].to_broker.extend_from_slice(&bytes);
                cluster.work(0);
                batches += 1;
            });
        });
        assert_eq!(cluster.summary(0).counts[Counter::MessagesOut], (batches * BATCH * subscribers) as u64);
    }
}

criterion_group!(benches, matching, parsing, fan_out);
criterion_main!(benches);
