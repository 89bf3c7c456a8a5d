//! Stream queues, which every consumer reads from a place of its own.

use std::time::{Duration, SystemTime};

use lapin::message::Delivery;
use lapin::types::{AMQPValue, FieldTable};

use super::peer::*;
use crate::clients::{eventually, numbered, with_broker};
use crate::harness::shard_counts;
use crate::stream_files::{SMALL_FILES, stream_files};

const STREAM: &str = "x-queue-type=stream";

fn offset(delivery: &Delivery) -> i64 {
    delivery.properties.headers().as_ref().unwrap().inner()["x-stream-offset"].as_long_long_int().unwrap()
}

/// Reads and acknowledges `count` messages of the queue `s`, on a channel of its own.
async fn read(peer: &Peer, arguments: FieldTable, count: usize) -> Vec<Delivery> {
    let (peer, mut all) = (peer.sibling().await, Vec::new());
    peer.prefetch(100, false).await;
    let mut consumer = peer.basic_consume("s".into(), "".into(), Default::default(), arguments).await.unwrap();
    while all.len() < count {
        all.extend(receive(&mut consumer, 1).await);
        peer.ack(all.last().unwrap()).await;
    }
    peer.close().await;
    all
}

async fn first_offset(peer: &Peer, from: &str) -> i64 {
    offset(&read(peer, table(&format!("x-stream-offset={from}")), 1).await[0])
}

#[test]
fn a_consumer_starts_where_it_asks_and_takes_nothing_away() {
    with_peers("", async |_, peer| {
        peer.queue("s", STREAM).await;
        peer.publish("", "s", ["a", "b", "c"]).await;
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap();
        tokio::time::sleep(Duration::from_secs(since_epoch.as_secs() + 1) - since_epoch).await;
        peer.publish("", "s", ["d", "e"]).await;

        let all = read(&peer, table("x-stream-offset=first"), 5).await;
        assert_eq!(bodies(&all), ["a", "b", "c", "d", "e"]);
        assert_eq!(Vec::from_iter(all.iter().map(offset)), [0, 1, 2, 3, 4]);
        for (from, first) in [("first", 0), ("2", 2), ("last", 4), ("1h", 0)] {
            assert_eq!(first_offset(&peer, from).await, first, "{from}");
        }
        let mut by_time = FieldTable::default();
        by_time.insert("x-stream-offset".into(), AMQPValue::Timestamp(since_epoch.as_secs() + 1));
        assert_eq!(bodies(&read(&peer, by_time, 2).await), ["d", "e"]);

        peer.prefetch(10, false).await;
        let mut waiting = Vec::new();
        for arguments in ["", "x-stream-offset=next", "x-stream-offset=999"] {
            waiting.push(peer.consume("s", arguments).await);
        }
        peer.publish("", "s", ["f"]).await;
        for consumer in &mut waiting {
            assert_eq!(bodies(&receive(consumer, 1).await), ["f"]);
        }
        assert_eq!(peer.count("s").await, 6);
    });
}

#[test]
fn a_filter_passes_only_the_messages_with_its_values() {
    with_peers("", async |_, peer| {
        peer.queue("s", STREAM).await;
        for value in ["red", "", "green", "blue", "red"] {
            let headers = if value.is_empty() { String::new() } else { format!("x-stream-filter-value={value}") };
            assert!(peer.offer("", "s", value, persistent().with_headers(table(&headers))).await);
        }
        let mut arguments = table("x-stream-offset=first x-stream-filter=red");
        assert_eq!(bodies(&read(&peer, arguments.clone(), 2).await), ["red", "red"]);
        let values = ["red", "blue"].map(|value| AMQPValue::LongString(value.into()));
        arguments.insert("x-stream-filter".into(), AMQPValue::FieldArray(values.to_vec().into()));
        arguments.insert("x-stream-match-unfiltered".into(), true.into());
        assert_eq!(bodies(&read(&peer, arguments, 4).await), ["red", "", "blue", "red"]);
    });
}

#[test]
fn prefetch_bounds_a_consumer_and_no_settlement_brings_a_message_again() {
    with_peers("", async |_, peer| {
        peer.queue("s", STREAM).await;
        peer.publish("", "s", numbered(9, 1)).await;
        peer.prefetch(2, false).await;
        let mut consumer = peer.consume("s", "x-stream-offset=first").await;
        let held = receive(&mut consumer, 2).await;
        peer.requeue(&held[0]).await;
        assert_eq!(bodies(&receive(&mut consumer, 1).await), ["2"]);
        assert_eq!(bodies(&peer.cancel(consumer).await), NOTHING);
    });
}

#[test]
fn a_queue_is_read_whole_from_its_files_after_a_kill_and_a_change_of_shards() {
    let [few, many] = shard_counts();
    for (before, after) in [(few, many), (many, few)] {
        with_broker(before, SMALL_FILES, async |broker, _| {
            let (peer, payloads) = (Peer::connect(broker).await, numbered(3000, 200));
            peer.queue("s", STREAM).await;
            peer.bind("s", "amq.topic", "ais.#").await;
            peer.publish("amq.topic", "ais.north", &payloads[..2500]).await;
            eventually("the queue has files", async || stream_files(broker).len() >= 5).await;
            peer.publish("amq.topic", "ais.north", &payloads[2500..]).await;

            broker.reconfigure(after, SMALL_FILES);
            let peer = Peer::after_restart(broker).await;
            let all = read(&peer, table("x-stream-offset=first"), 3000).await;
            assert!(bodies(&all) == payloads && all.iter().map(offset).eq(0..3000));
            assert_eq!((all[0].exchange.as_str(), all[0].routing_key.as_str()), ("amq.topic", "ais.north"));
            assert_eq!(peer.delete("s").await, 3000);
            eventually("its files are deleted", async || stream_files(broker).is_empty()).await;
        });
    }
}

#[test]
fn old_messages_leave_by_size_and_by_age_and_offsets_go_on() {
    with_peers("", async |_, peer| {
        peer.queue("s", &format!("{STREAM} x-max-length-bytes=10000")).await;
        peer.publish("", "s", numbered(100, 1000)).await;
        eventually("the oldest have left", async || (90..=95).contains(&first_offset(&peer, "first").await)).await;
        peer.delete("s").await;

        peer.queue("s", &format!("{STREAM} x-max-age=1s")).await;
        peer.publish("", "s", ["old"]).await;
        peer.await_count("s", 0).await;
        peer.prefetch(1, false).await;
        let mut consumer = peer.consume("s", "x-stream-offset=first").await;
        peer.publish("", "s", ["new"]).await;
        let delivery = receive(&mut consumer, 1).await.remove(0);
        assert_eq!((body(&delivery), offset(&delivery)), ("new", 1));
    });
}

#[test]
fn what_a_stream_queue_cannot_do_is_refused_by_name() {
    with_peers("", async |broker, peer| {
        let durable = QueueDeclareOptions::durable();
        for (arguments, cause) in [("x-max-age=7d", "x-max-age"), ("x-message-ttl=1", "x-message-ttl")] {
            let arguments = format!("{STREAM} {arguments}");
            assert_refused(peer.sibling().await.queue_with("s", durable, &arguments).await, 406, cause);
        }
        assert_refused(peer.sibling().await.queue_with("s", Default::default(), STREAM).await, 406, "non-durable");
        peer.queue("s", STREAM).await;
        assert_refused(peer.sibling().await.queue_with("s", durable, "").await, 406, "x-queue-type");

        let consume = async |prefetch, no_ack, arguments| {
            let peer = Peer::connect(broker).await;
            peer.prefetch(prefetch, false).await;
            let options = BasicConsumeOptions { no_ack, ..Default::default() };
            peer.basic_consume("s".into(), "".into(), options, table(arguments)).await
        };
        assert_refused(consume(0, false, "").await, 406, "prefetch");
        assert_refused(consume(1, false, "x-stream-offset=soon").await, 406, "x-stream-offset");
        assert_refused(consume(1, false, "x-stream-filter=7").await, 406, "x-stream-filter");
        assert_refused(consume(1, true, "").await, 540, "acknowledgement");
        assert_refused(Peer::connect(broker).await.basic_get("s".into(), Default::default()).await, 540, "basic.get");
        assert_refused(Peer::connect(broker).await.queue_purge("s".into(), Default::default()).await, 540, "purge");
    });
}
