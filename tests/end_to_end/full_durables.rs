//! A durable that has no room misses transient messages, and everybody else still gets them.

use corecast::client::{ErrorCode, Event};

use crate::clients::*;
use crate::full_disk::{ballast, on_small_disk};
use crate::tool::Tool;
use crate::workers::alarm;

const LIMIT: &str = r#"policy = [{ subjects = "*.forgotten", max_messages = 2 }]"#;

#[test]
fn a_full_durable_counts_what_it_misses_and_tells_its_subscriber_once() {
    with_brokers(LIMIT, async |broker, client| {
        declare(&client, "forgotten", "*.forgotten").await;
        declare(&client, "other", "feed").await;
        let (mut live, payloads) = (client.subscribe("feed").await.unwrap(), numbered(9, 1));
        Tool::start(broker, "pub feed.forgotten").feed(payloads.join("\n")).succeeds();
        assert_eq!(consume(&mut live, 9).await, payloads);
        assert_eq!(drain(&client, "other", "feed").await, payloads);
        assert_eq!(refusal_code(client.publish("feed.forgotten", "x").persistent().await), ErrorCode::BACKLOG_FULL);
        assert!(broker.await_log("misses transient messages").contains("\"forgotten\""));
        let text = alarm(broker, "backlog_missing").unwrap()["text"].to_string();
        assert!(text.contains("forgotten") && text.contains("7 messages"), "{text}");

        broker.stop();
        broker.reconfigure(2, LIMIT);
        broker.restart();
        let outcome = Tool::start(broker, "sub *.forgotten --durable forgotten --count 2").finish();
        assert_eq!((outcome.code, &outcome.stdout[..]), (Some(1), &payloads[..2]));
        assert!(outcome.stderr.last().unwrap().contains("lacks 7 message(s)"), "{outcome:?}");
        broker.restart();
        assert_eq!(alarm(broker, "backlog_missing"), None);
        Tool::start(broker, "sub *.forgotten --durable forgotten --count 0").subscribed().succeeds();
    });
}

#[test]
fn a_subscriber_that_is_online_and_too_slow_is_told_too_and_its_stream_goes_on() {
    with_brokers(LIMIT, async |_, client| {
        let mut events = client.events();
        let mut slow = client.subscribe("*.forgotten").durable("d").prefetch(1).await.unwrap();
        client.publish("a.forgotten", "held").await.unwrap();
        let held = slow.next().await.unwrap();
        for payload in numbered(5, 1) {
            client.publish("a.forgotten", &payload).await.unwrap();
        }
        client.flush().await.unwrap();
        slow.ack(&held);
        assert_eq!(consume(&mut slow, 2).await, ["0", "1"]);
        assert_eq!(slow.discarded(), 3);
        while !matches!(events.next().await.unwrap(), Event::Missed { subscription, .. } if subscription == slow.id()) {
        }
    });
}

#[test]
fn a_forgotten_durable_that_has_filled_the_disk_costs_the_others_nothing() {
    on_small_disk(|| {
        with_brokers("storage.cache = \"1 MiB\"", async |broker, client| {
            declare(&client, "forgotten", "feed").await;
            let mut live = client.subscribe("feed").await.unwrap();
            let mut attended = client.subscribe("feed").durable("attended").await.unwrap();
            let _ballast = ballast();
            for payloads in numbered(2000, 5000).chunks(5) {
                for payload in payloads {
                    client.publish("feed", payload).await.unwrap();
                }
                assert!(consume(&mut live, 5).await == payloads && consume(&mut attended, 5).await == payloads);
                client.flush().await.unwrap();
            }
            client.publish("feed", &[0; 1 << 20]).await.unwrap();
            assert_eq!(attended.next().await.unwrap().payload().len(), 1 << 20);
            assert!(alarm(broker, "backlog_missing").is_some());
            let kept = held(&client, "forgotten").await as u64;
            let returned = client.subscribe("feed").durable("forgotten").await.unwrap();
            assert!(kept < 2000 && kept + returned.discarded() == 2001, "{kept} and {}", returned.discarded());
        })
    });
}

#[test]
fn what_a_stop_cannot_save_on_a_full_disk_counts_as_missed() {
    on_small_disk(|| {
        with_broker(1, "storage.cache = \"4 MiB\"", async |broker, client| {
            declare(&client, "d", "feed").await;
            let _ballast = ballast();
            for payload in numbered(2000, 5000) {
                client.publish("feed", &payload).await.unwrap();
            }
            client.flush().await.unwrap();
            let before = held(&client, "d").await as u64;
            broker.stop();
            let client = restart(broker).await;
            let kept = held(&client, "d").await as u64;
            let missed = client.subscribe("feed").durable("d").await.unwrap().discarded();
            assert!(kept < before && kept + missed == 2000, "{before}, and then {kept} and {missed}");
        })
    });
}
