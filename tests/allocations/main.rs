//! Counts allocations from a publisher's bytes to a subscriber's. It is a program of its own, for its allocator.

#[path = "../in_memory/cluster.rs"]
mod cluster;
#[allow(dead_code, reason = "this disk never fails")]
#[path = "../../src/simulator/disk.rs"]
mod disk;
#[path = "../in_memory/script.rs"]
mod script;

use std::time::Duration;

use cluster::Cluster;
use corecast::log;
use corecast::protocol::Protocol;

/// About as many messages as one receive brings.
const BATCH: usize = 256;
const BATCHES: usize = 40;
/// A batch between shards may need new buffers, which double as they fill. That cost is shared by its messages.
const MOST_PER_BATCH: u64 = 32;

/// The allocations for `BATCHES` batches, once warm. With three shards, each message crosses the mesh twice.
fn allocations(protocol: Protocol, shards: usize) -> u64 {
    let disk = disk::FakeDisk::default();
    let mut cluster = Cluster::new(&disk, shards);
    let name = if protocol == Protocol::Amqp { cluster.queue_on(shards / 2) } else { cluster.subject_on(shards / 2) };
    let subscriber = cluster.connect(shards - 1, protocol, script::subscriber(protocol, &name));
    let publisher = cluster.connect(0, protocol, script::hello(protocol));

    let payload = format!("<{}>", "x".repeat(126));
    let (batch, finder) =
        (script::publish(protocol, &name, &payload).repeat(BATCH), memchr::memmem::Finder::new(&payload));
    let mut flow = || {
        for _ in 0..BATCHES {
            cluster.clients.iter_mut().for_each(|client| client.from_broker.clear());
            cluster.clients[publisher].to_broker.extend_from_slice(&batch);
            cluster.wait(Duration::from_micros(100));
            assert_eq!(finder.find_iter(&cluster.clients[subscriber].from_broker).count(), BATCH);
        }
    };
    flow();
    let count = allocation_counter::measure(flow).count_total;
    assert!(cluster.hang_up());
    println!("{protocol}, {shards} shard(s): {count} allocations for {} messages", BATCH * BATCHES);
    count
}

#[test]
fn a_flowing_message_allocates_nothing_on_one_shard() {
    assert_eq!([Protocol::Native, Protocol::Nats].map(|protocol| allocations(protocol, 1)), [0; 2]);
}

#[test]
fn between_shards_only_batches_allocate() {
    for protocol in [Protocol::Native, Protocol::Nats] {
        assert!(allocations(protocol, 3) <= MOST_PER_BATCH * BATCHES as u64);
    }
}

/// It passes through a queue, which holds a copy of it, and an index of those that it holds.
#[test]
fn an_amqp_message_allocates_little_more_than_its_copy_in_the_queue() {
    let most = (BATCH * BATCHES) as u64 * 5 / 4;
    assert!(allocations(Protocol::Amqp, 1) <= most);
    assert!(allocations(Protocol::Amqp, 3) <= most + MOST_PER_BATCH * BATCHES as u64);
}
