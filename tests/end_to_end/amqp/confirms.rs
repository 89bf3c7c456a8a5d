//! Publisher confirms among refusals.

use std::collections::BTreeMap;

use corecast::wire::amqp::methods::*;
use futures_lite::StreamExt;

use super::peer::*;
use super::socket::{PERSISTENT, Socket};

/// Reads the answers to `count` publishes, and gives for each tag whether it was acknowledged.
fn settle(socket: &mut Socket, count: u64) -> BTreeMap<u64, bool> {
    let (mut settled, mut lowest) = (BTreeMap::new(), 1);
    while lowest <= count {
        let (tag, multiple, is_stored) = match socket.method() {
            Method::Ack(Ack { tag, multiple }) => (tag, multiple, true),
            Method::Nack(Nack { tag, multiple, .. }) => (tag, multiple, false),
            other => panic!("expected a confirm, and got {other:?}"),
        };
        assert!(tag <= count && !settled.contains_key(&tag), "{tag} is settled twice, or was never sent");
        for tag in if multiple { lowest } else { tag }..=tag {
            settled.entry(tag).or_insert(is_stored);
        }
        lowest = (lowest..).find(|tag| !settled.contains_key(tag)).unwrap();
    }
    assert!(matches!(socket.call(Qos::default()), Method::QosOk(_)), "no confirm is left over");
    settled
}

/// Sends the numbers from 1 to `count`, every third one transient, and gives those that were acknowledged.
fn pipeline(socket: &mut Socket, count: u64, route: impl Fn(u64) -> (&'static str, &'static str)) -> Vec<String> {
    assert!(matches!(socket.call(ConfirmSelect::default()), Method::ConfirmSelectOk(_)));
    for tag in 1..=count {
        let (exchange, key) = route(tag);
        socket.publish(exchange, key, if tag % 3 == 0 { b"\0\0" } else { PERSISTENT }, tag.to_string().as_bytes());
    }
    settle(socket, count).into_iter().filter(|&(_, is_stored)| is_stored).map(|(tag, _)| tag.to_string()).collect()
}

#[test]
fn each_tag_is_settled_once_and_the_acknowledged_messages_are_the_consumed_ones() {
    with_peers("", async |broker, peer| {
        peer.queue("q", "x-max-length=10 x-overflow=reject-publish").await;
        peer.prefetch(5, false).await;
        let mut consumer = peer.consume("q", "").await;
        let consuming = tokio::spawn(async move {
            let mut consumed = Vec::new();
            while let Some(delivery) = consumer.next().await.map(Result::unwrap).filter(|it| body(it) != "end") {
                delivery.ack(Default::default()).await.unwrap();
                consumed.push(body(&delivery).to_owned());
            }
            consumed
        });
        let acknowledged = pipeline(&mut Socket::connect(broker), 5000, |_| ("", "q"));
        peer.await_count("q", 0).await;
        peer.publish("", "q", ["end"]).await;
        assert_eq!(consuming.await.unwrap(), acknowledged);
    });
}

#[test]
fn confirms_from_several_shards_are_not_mixed_up() {
    with_peers("", async |broker, peer| {
        for (index, queue) in QUEUES.into_iter().enumerate() {
            peer.queue(queue, &format!("x-max-length={} x-overflow=reject-publish", 30 * index)).await;
        }
        let acknowledged = pipeline(&mut Socket::connect(broker), 2000, |tag| ("", QUEUES[tag as usize % 8]));
        let mut stored = Vec::new();
        for (index, queue) in QUEUES.into_iter().enumerate() {
            assert_eq!(peer.count(queue).await, 30 * index);
            stored.extend(peer.drain(queue).await);
        }
        stored.sort_by_key(|body| body.parse::<u64>().unwrap());
        assert_eq!(stored, acknowledged);
    });
}

#[test]
fn one_full_queue_refuses_a_message_once_and_the_others_keep_it() {
    with_peers("", async |broker, peer| {
        for queue in QUEUES {
            peer.queue(queue, if queue == "q3" { "x-max-length=100 x-overflow=reject-publish" } else { "" }).await;
            peer.bind(queue, "amq.fanout", "").await;
        }
        let acknowledged = pipeline(&mut Socket::connect(broker), 500, |_| ("amq.fanout", ""));
        assert_eq!(acknowledged, Vec::from_iter((1..=100).map(|tag| tag.to_string())));
        for queue in QUEUES {
            assert_eq!(peer.count(queue).await, if queue == "q3" { 100 } else { 500 });
        }
    });
}
