//! Delayed and consistent-hash exchanges, the headers that schedule and order messages, and consumers that time out.

use std::time::{Duration, Instant};

use lapin::BasicProperties;

use super::peer::*;
use crate::clients::eventually;

fn with(headers: &str) -> BasicProperties {
    persistent().with_headers(table(headers))
}

async fn delayed_exchange(peer: &Peer, name: &str, kind: &str) {
    let arguments = format!("x-delayed-type={kind}");
    peer.exchange_with(name, "x-delayed-message", durable_exchange(), &arguments).await.unwrap();
}

#[test]
fn a_delayed_exchange_delays_what_comes_by_a_publish_a_binding_or_a_death() {
    with_peers("", async |_, peer| {
        delayed_exchange(&peer, "later", "topic").await;
        peer.queue("out", "").await;
        peer.queue("work", "x-dead-letter-exchange=later").await;
        peer.bind("out", "later", "#").await;
        peer.bind("work", "amq.fanout", "").await;
        let (to, from) = ("later".into(), "amq.fanout".into());
        peer.exchange_bind(to, from, "".into(), Default::default(), table("")).await.unwrap();
        assert!(peer.offer("later", "a", "never", with("x-delay=3600000")).await);
        assert!(peer.offer("later", "a", "now", with("x-delay=0")).await);
        assert_eq!(peer.drain("out").await, ["now"]);

        let start = Instant::now();
        assert!(peer.offer("amq.fanout", "a", "twice", with("x-delay=150")).await);
        peer.reject(&peer.get("work").await).await;
        let first = peer.await_get("out").await;
        assert!(start.elapsed() >= Duration::from_millis(150));
        let second = peer.await_get("out").await;

        let headers = [&first, &second].map(|it| it.properties.headers().clone().unwrap());
        assert!(headers.iter().all(|it| it.inner()["x-delay"].as_long_int() == Some(-150)));
        assert_eq!(headers.iter().filter(|it| it.inner().contains_key("x-death")).count(), 1);
        assert_eq!((peer.count("out").await, peer.count("work").await), (0, 0));
    });
}

#[test]
fn headers_schedule_replace_and_cancel_on_any_exchange() {
    with_peers("", async |_, peer| {
        peer.queue("out", "").await;
        for (body, headers) in [
            ("replaced", "Corecast-Delay=1h Corecast-Schedule-Id=a"),
            ("kept", "corecast-delay=50ms Corecast-Schedule-Id=a"),
            ("waiting", "Corecast-Delay=1h Corecast-Schedule-Id=b"),
            ("", "Corecast-Unschedule=b"),
        ] {
            assert!(peer.offer("", "out", body, with(headers)).await);
        }
        let due = peer.await_get("out").await;
        assert_eq!((body(&due), due.properties.headers().is_none(), peer.count("out").await), ("kept", true, 0));

        let long_key = format!("Corecast-Order-Key={}", "k".repeat(256));
        for (exchange, headers, cause) in [
            ("", "Corecast-Delay=10", "such as 90s"),
            ("amq.subjects", "Corecast-Deliver-At=2030-01-01T09:00:00", "no zone"),
            ("", "Corecast-Deliver-At=2200-01-01T09:00:00Z", "3,650 days"),
            ("", &*long_key, "shorten it"),
        ] {
            let other = peer.sibling().await;
            other.confirm_select(Default::default()).await.unwrap();
            assert_refused(other.send(exchange, "out", "bad", with(headers)).await.await, 406, cause);
        }
    });
}

#[test]
fn a_key_keeps_its_queue_through_a_restart() {
    async fn spread(peer: &Peer) {
        for user in (0..30).map(|user| user.to_string()) {
            peer.send("hash", "same", &user, with(&format!("user={user}"))).await;
        }
        // The reply to a method says that the publishes before it are on disk.
        peer.count("q0").await;
    }
    with_peers("", async |broker, peer| {
        peer.exchange_with("hash", "x-consistent-hash", durable_exchange(), "hash-header=user").await.unwrap();
        for queue in ["q1", "q0"] {
            peer.queue(queue, "").await;
            peer.bind(queue, "hash", "10").await;
        }
        assert_refused(peer.sibling().await.bind_with("q0", "hash", "heavy", "").await, 406, "must be an integer");
        spread(&peer).await;
        let peer = Peer::after_restart(broker).await;
        spread(&peer).await;
        let all = [peer.drain("q0").await, peer.drain("q1").await];
        let has_each_twice = |keys: &Vec<String>| !keys.is_empty() && keys[..keys.len() / 2] == keys[keys.len() / 2..];
        assert!(all.iter().all(has_each_twice) && all.concat().len() == 60, "{all:?}");
    });
}

#[test]
fn an_exchange_with_bad_arguments_is_refused() {
    with_peers("", async |_, peer| {
        for (kind, arguments, cause) in [
            ("x-delayed-message", "", "must be an existing exchange type"),
            ("x-delayed-message", "x-delayed-type=x-delayed-message", "can't be used"),
            ("x-delayed-message", "x-delayed-type=x-consistent-hash hash-property=type", "Unsupported property"),
            ("x-consistent-hash", "hash-header=a hash-property=timestamp", "mutually exclusive"),
        ] {
            let other = peer.sibling().await;
            assert_refused(other.exchange_with("bad", kind, durable_exchange(), arguments).await, 406, cause);
        }
    });
}

#[test]
fn a_stuck_worker_loses_its_channel_and_its_key_goes_on_in_order() {
    with_peers("", async |_, peer| {
        peer.queue("jobs", "x-consumer-timeout=300").await;
        for (body, key) in [("a1", "a"), ("a2", "a"), ("b1", "b")] {
            assert!(peer.offer("", "jobs", body, with(&format!("Corecast-Order-Key={key}"))).await);
        }
        let stuck = peer.sibling().await;
        let mut consumer = stuck.consume("jobs", "").await;
        assert_eq!(bodies(&receive(&mut consumer, 2).await), ["a1", "b1"]);

        eventually("the channel is closed", async || !stuck.status().connected()).await;

        let mut consumer = peer.consume("jobs", "").await;
        let again = receive(&mut consumer, 2).await;
        assert_eq!(bodies(&again), ["a1", "b1"]);
        peer.basic_ack(again[1].delivery_tag, BasicAckOptions { multiple: true }).await.unwrap();
        assert_eq!(bodies(&receive(&mut consumer, 1).await), ["a2"]);
    });
}
