//! Checks AMQP's acknowledgements and shared prefetch, above all where one method covers very many deliveries.

use std::time::Duration;

use corecast::context::Counter;
use corecast::message::amqp::Properties;
use corecast::protocol::Protocol;
use corecast::wire::amqp::methods::*;
use corecast::wire::amqp::{Frame, METHOD, put_content};

use crate::cluster::Cluster;
use crate::limits::{MANY, assert_stepwise, stored};
use crate::rig::{Rig, for_many_timings, with_config, with_shards};
use crate::script::{self, FRAME_MAX};

/// Leaves a method for the broker to read in its next turn.
fn put<'m>(rig: &mut Rig<'_>, client: usize, method: impl Into<Method<'m>>) {
    method.into().put(1, &mut rig.clients[client].to_broker);
}

/// Lets the broker work, and gives the tags of the client's new deliveries and the other methods that it was sent.
fn read(rig: &mut Rig<'_>, client: usize) -> (Vec<u64>, Vec<String>) {
    rig.settle();
    let (bytes, mut tags, mut others) = (rig.read_bytes(client), Vec::new(), Vec::new());
    let mut rest = &bytes[..];
    while let Ok(frame) = Frame::parse(rest, FRAME_MAX) {
        match (frame.kind == METHOD).then(|| Method::decode(frame.payload).unwrap()) {
            Some(Method::Deliver(deliver)) => tags.push(deliver.tag),
            Some(method) => others.push(format!("{method:?}")),
            None => {}
        }
        rest = &rest[frame.size()..];
    }
    (tags, others)
}

fn fill(rig: &mut Rig<'_>, client: usize, queue: &str, count: u64) {
    let mut bytes = Vec::new();
    Publish { routing_key: queue.as_bytes(), ..Default::default() }.put(1, &mut bytes);
    put_content(1, Properties::NONE, b"", FRAME_MAX, &mut bytes);
    put(rig, client, QueueDeclare { queue, ..Default::default() });
    rig.clients[client].to_broker.extend(bytes.repeat(count as usize));
    rig.wait(Duration::ZERO);
}

fn cancel(rig: &mut Rig<'_>, client: usize) {
    put(rig, client, Cancel { consumer_tag: b"c", no_wait: false });
    assert!(read(rig, client).1[0].starts_with("CancelOk"));
}

/// Runs a test with a consumer that has `count` unacknowledged deliveries from the queue `q`.
fn with_unacked(count: u64, test: impl FnOnce(&mut Rig<'_>, usize)) {
    with_shards(1, |rig| {
        let client = rig.connect(0, Protocol::Amqp, script::hello(Protocol::Amqp));
        fill(rig, client, "q", count);
        put(rig, client, Consume { queue: "q", consumer_tag: b"c", ..Default::default() });
        assert_eq!(read(rig, client).0, Vec::from_iter(1..=count));
        test(rig, client);
    });
}

fn waiting(cluster: &Cluster<'_>) -> u64 {
    cluster.summary(0).waiting
}

#[test]
fn an_ack_of_very_many_is_done_in_steps_and_leaves_the_later_ones() {
    with_unacked(MANY + 2, |rig, client| {
        put(rig, client, Ack { tag: 1, multiple: false });
        put(rig, client, Ack { tag: MANY, multiple: true });
        assert_stepwise(rig, 2, stored);
        put(rig, client, Ack { tag: MANY + 2, multiple: false });
        put(rig, client, Ack { tag: MANY, multiple: true });
        assert!(read(rig, client).1[0].starts_with("ChannelClose(ChannelClose { code: 406"));
        assert_eq!((stored(rig), waiting(rig)), (1, 1));
    });
}

#[test]
fn a_nack_or_a_recover_of_all_returns_each_delivery_once() {
    for method in [Method::from(Nack { tag: 0, multiple: true, requeue: true }), Recover { requeue: true }.into()] {
        with_unacked(MANY, |rig, client| {
            put(rig, client, method);
            assert_eq!(read(rig, client).0, Vec::from_iter(MANY + 1..=2 * MANY));
            cancel(rig, client);
            put(rig, client, method);
            assert_stepwise(rig, MANY, waiting);
        });
    }
}

#[test]
fn a_transaction_of_very_many_acks_is_rolled_back_and_committed_in_steps() {
    with_unacked(MANY, |rig, client| {
        put(rig, client, TxSelect {});
        put(rig, client, Ack { tag: MANY, multiple: true });
        read(rig, client);
        put(rig, client, TxRollback {});
        (0..3).for_each(|_| _ = rig.round());
        assert!(rig.clients[client].from_broker.is_empty());
        put(rig, client, Ack { tag: 1, multiple: false });
        put(rig, client, Ack { tag: MANY, multiple: true });
        assert_eq!(read(rig, client).1, ["TxRollbackOk(TxRollbackOk)"]);
        put(rig, client, TxCommit {});
        assert_stepwise(rig, 0, stored);
        assert_eq!(read(rig, client).1, ["TxCommitOk(TxCommitOk)"]);
    });
}

#[test]
fn a_consumer_that_hangs_up_has_its_deliveries_requeued_in_steps() {
    with_unacked(MANY, |rig, client| {
        rig.clients[client].is_hung_up = true;
        assert_stepwise(rig, MANY, waiting);
    });
}

#[test]
fn closing_a_channel_requeues_in_steps_what_a_cancelled_consumer_and_an_open_transaction_hold() {
    with_unacked(MANY, |rig, client| {
        cancel(rig, client);
        put(rig, client, TxSelect {});
        put(rig, client, Ack { tag: 0, multiple: true });
        put(rig, client, ChannelClose::default());
        assert_stepwise(rig, MANY, waiting);
        assert_eq!(rig.summary(0).subscriptions, 0);
    });
}

#[test]
fn a_large_queue_is_purged_or_deleted_in_steps() {
    let (purge, delete) =
        (QueuePurge { queue: "q", ..Default::default() }, QueueDelete { queue: "q", ..Default::default() });
    for method in [Method::from(purge), delete.into()] {
        with_shards(2, |rig| {
            let client = rig.connect(0, Protocol::Amqp, script::hello(Protocol::Amqp));
            fill(rig, client, "q", MANY);
            put(rig, client, method);
            assert_stepwise(rig, 0, stored);
            assert!(read(rig, client).1.last().unwrap().contains(&format!("messages: {MANY}")));
        });
    }
}

#[test]
fn a_channels_prefetch_is_shared_by_its_consumers_on_all_shards() {
    for_many_timings(|rig| {
        let client = rig.connect(0, Protocol::Amqp, script::hello(Protocol::Amqp));
        let queues = [0, 1, 2].map(|shard| rig.queue_on(shard));
        queues.iter().zip([1, 20, 20]).for_each(|(queue, count)| fill(rig, client, queue, count));
        put(rig, client, Qos { prefetch_size: 0, prefetch_count: 4, global: true });
        queues.iter().for_each(|queue| put(rig, client, Consume { queue, ..Default::default() }));
        for received in (0..41).step_by(4) {
            assert_eq!(read(rig, client).0.len(), 4.min(41 - received));
            if received == 12 {
                assert!((1..3).all(|shard| rig.summary(shard).waiting < 20));
            }
            put(rig, client, Ack { tag: 0, multiple: true });
        }
        rig.settle();
        assert_eq!(stored(rig), 0);
    });
}

#[test]
fn a_disk_that_is_behind_holds_up_only_the_publishers_of_its_own_queues() {
    with_config(2, &Default::default(), |rig| {
        let (queues, body) = ([0, 1].map(|shard| rig.queue_on(shard)), vec![0; 1 << 20]);
        let persistent = Properties::parse(b"\x10\x00\x02").unwrap();
        let publish = |rig: &mut Rig<'_>, queue: &str, body: &[u8], is_transaction: bool| {
            let client = rig.connect(0, Protocol::Amqp, script::hello(Protocol::Amqp));
            is_transaction.then(|| put(rig, client, TxSelect {}));
            put(rig, client, Publish { routing_key: queue.as_bytes(), ..Default::default() });
            put_content(1, persistent, body, FRAME_MAX, &mut rig.clients[client].to_broker);
            is_transaction.then(|| put(rig, client, TxCommit {}));
            let before = rig.summary(0).counts[Counter::MessagesIn];
            rig.settle();
            rig.summary(0).counts[Counter::MessagesIn] > before
        };
        let declarer = rig.connect(0, Protocol::Amqp, script::hello(Protocol::Amqp));
        queues.iter().for_each(|queue| put(rig, declarer, QueueDeclare { queue, durable: true, ..Default::default() }));
        rig.settle();
        (rig.is_disk_stalled, rig.read_bytes) = (true, usize::MAX);
        assert!((0..40).any(|_| !publish(rig, &queues[1], &body, false)));
        for (body, is_transaction) in [(&b""[..], false), (b"x", false), (b"x", true)] {
            assert_eq!(queues.each_ref().map(|queue| publish(rig, queue, body, is_transaction)), [true, false]);
        }
    });
}
