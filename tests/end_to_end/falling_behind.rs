//! A receiver that falls behind gets every message for which no QoS was chosen, or cannot overlook that it has not.

use std::io::Read;

use corecast::client::{Client, Options};
use rustix::process::Signal;

use crate::clients::*;
use crate::congestion::stalled;
use crate::harness::Broker;
use crate::nats_congestion::Plain;
use crate::tool::Tool;

/// Runs `test` with a budget of 4 MiB for each shard.
fn with_little_memory(test: impl AsyncFn(&mut Broker, Client)) {
    for shards in crate::harness::shard_counts() {
        with_broker(shards, &format!("limits.max_payload = 1048576\nlimits.memory = \"{} MiB\"", 4 * shards), &test);
    }
}

async fn publish(client: &Client, payloads: &[String]) {
    for payload in payloads {
        client.publish("a", payload).await.unwrap();
    }
    client.flush().await.unwrap();
}

/// The count in the last line of a `sub` that has failed for a gap.
fn lacking(notes: &[String]) -> usize {
    let rest = notes.last().unwrap().strip_prefix("corecast: the output lacks ").unwrap_or_else(|| panic!("{notes:?}"));
    rest.split(' ').next().unwrap().parse().unwrap()
}

#[test]
fn a_nats_subscriber_that_stops_reading_gets_all_of_a_burst_of_180_mb() {
    with_brokers("limits.memory = \"2 GiB\"", async |broker, client| {
        let (mut slow, filler) = (Plain::connect(broker, false), "x".repeat(30_000));
        slow.run("SUB a 1\r\n");
        let payloads = Vec::from_iter((0..6000).map(|number| format!("{number}{filler}")));
        publish(&client, &payloads).await;
        assert!(slow.run("").into_iter().map(|it| it.1).eq(payloads));
    });
}

#[test]
fn a_paused_sub_prints_all_of_a_piped_file_of_100_mb() {
    with_brokers("limits.memory = \"2 GiB\"", async |broker, _| {
        let lines = Vec::from_iter((0..100_000).map(|number| number.to_string() + &"x".repeat(1000)));
        let sub = Tool::start(broker, "sub a --count 100000").subscribed();
        sub.signal(Signal::STOP);
        Tool::start(broker, "pub a").feed(lines.join("\n")).succeeds();
        sub.signal(Signal::CONT);
        assert!(sub.succeeds() == lines);
    });
}

#[test]
fn messages_with_a_qos_are_shed_at_32_mib_and_take_no_others_with_them() {
    with_brokers("limits.memory = \"2 GiB\"", async |broker, client| {
        let (mut slow, payload) = (stalled(broker, "a"), "x".repeat(100_000));
        for _ in 0..400 {
            client.publish("a.plain", &payload).await.unwrap();
            client.publish("a.feed", &payload).qos(8).await.unwrap();
        }
        client.flush().await.unwrap();
        let (messages, missed) = slow.catch_up();
        let count = |subject| messages.iter().filter(|it| it.0 == subject).count();
        assert_eq!((count("a.plain"), count("a.feed") + missed), (400, 400));
        assert!((335..360).contains(&count("a.feed")), "{missed} were shed");
    });
}

#[test]
fn when_memory_is_short_a_nats_subscriber_is_closed_with_no_gap_before_that() {
    with_little_memory(async |broker, client| {
        let mut slow = Plain::connect(broker, true);
        slow.run("SUB a 1\r\n");
        publish(&client, &numbered(10_000, 1000)).await;
        broker.await_log("limits.memory");
        let mut text = String::new();
        // The broker may have reset the connection by now, which ends it too.
        let end = slow.0.read_to_string(&mut text).err().map(|error| error.kind());
        assert!(matches!(end, None | Some(std::io::ErrorKind::ConnectionReset)), "{end:?}");
        let payloads = Vec::from_iter(text.lines().filter(|line| line.len() == 1000));
        assert!(payloads.len() < 10_000 && payloads == numbered(payloads.len(), 1000) && !text.contains("-ERR"));
    });
}

#[test]
fn when_memory_is_short_sub_goes_on_and_fails_with_the_count() {
    with_little_memory(async |broker, client| {
        let sub = Tool::start(broker, "sub a").subscribed();
        sub.signal(Signal::STOP);
        publish(&client, &numbered(30_000, 1000)).await;
        client.publish("a", "end").qos(9).await.unwrap();
        client.flush().await.unwrap();
        sub.signal(Signal::CONT);
        let printed = std::iter::repeat_with(|| sub.next_line()).take_while(|line| line != "end").count();
        sub.signal(Signal::INT);
        let outcome = sub.finish();
        assert_eq!((outcome.code, printed + lacking(&outcome.stderr)), (Some(1), 30_000));
    });
}

#[test]
fn a_sub_that_was_closed_while_it_could_not_read_is_told_on_its_next_connection() {
    with_little_memory(async |broker, client| {
        let sub = Tool::start(broker, "sub a").subscribed();
        sub.signal(Signal::STOP);
        for payload in numbered(30_000, 1000) {
            client.publish("a", &payload).qos(9).await.unwrap();
        }
        client.flush().await.unwrap();
        broker.await_log("limits.memory");
        sub.signal(Signal::CONT);
        while !sub.next_note().starts_with("missed ") {}
        sub.signal(Signal::INT);
        let outcome = sub.finish();
        assert!(outcome.code == Some(1) && lacking(&outcome.stderr) > 1000, "{:?}", outcome.stderr);
    });
}

#[test]
fn the_plain_loop_ends_before_a_gap_that_the_broker_has_made() {
    with_little_memory(async |broker, client| {
        let (reader, payloads) = (connect(broker).await, numbered(30_000, 1000));
        let mut subscription = reader.subscribe("a").await.unwrap();
        publish(&client, &payloads).await;
        let mut received = Vec::new();
        while let Some(message) = subscription.next().await {
            received.push(text(&message));
        }
        assert!(received.len() < payloads.len() && payloads.starts_with(&received));
        assert_eq!(received.len() as u64 + subscription.discarded(), 30_000);
    });
}

#[test]
fn the_subscription_limit_ends_the_plain_loop_unless_gaps_are_allowed_or_a_qos_was_chosen() {
    with_brokers("", async |broker, _| {
        let client = Options::new().subscription_limit(100_000).connect(&broker.url()).await.unwrap();
        let mut plain = client.subscribe("a").await.unwrap();
        let mut tolerant = client.subscribe("a").allow_gaps().await.unwrap();
        let mut feed = client.subscribe("feed").await.unwrap();
        let payloads = numbered(500, 1000);
        for payload in &payloads {
            client.publish("feed", payload).qos(1).await.unwrap();
        }
        publish(&client, &payloads).await;

        let kept = 500 - tolerant.discarded() as usize;
        assert!(kept < 110 && consume(&mut plain, kept).await == payloads[..kept]);
        assert!(plain.next().await.is_none() && plain.discarded() > 0 && feed.discarded() == 0);
        for (subject, subscription) in [("a", &mut tolerant), ("feed", &mut feed)] {
            take(subscription, 500 - subscription.missed() as usize).await;
            client.publish(subject, "later").await.unwrap();
            assert_eq!(consume(subscription, 1).await, ["later"]);
        }
    });
}

#[test]
fn a_sub_that_cannot_read_its_outbox_before_a_stop_is_told_after_the_restart() {
    const CONFIG: &str = "limits.drain_timeout = '100ms'";
    with_brokers(CONFIG, async |broker, client| {
        let sub = Tool::start(broker, "sub a").subscribed();
        sub.signal(Signal::STOP);
        publish(&client, &numbered(30_000, 1000)).await;
        broker.stop();
        let line = broker.await_log("message(s) unsent");
        broker.reconfigure(2, CONFIG);
        broker.restart();
        sub.signal(Signal::CONT);
        while !sub.next_note().starts_with("missed ") {}
        sub.signal(Signal::INT);
        let outcome = sub.finish();
        assert!(outcome.code == Some(1) && line.contains(&format!(" {} ", lacking(&outcome.stderr))), "{line}");
    });
}

#[test]
fn a_sub_that_was_paused_past_its_heartbeats_still_prints_what_its_socket_holds() {
    with_brokers("limits.heartbeat = '400ms'", async |broker, client| {
        let (sub, payloads) = (Tool::start(broker, "sub a --count 20").subscribed(), numbered(20, 100));
        sub.signal(Signal::STOP);
        publish(&client, &payloads).await;
        broker.await_log("heartbeat-timeout");
        sub.signal(Signal::CONT);
        assert_eq!(sub.finish().stdout, payloads);
    });
}
