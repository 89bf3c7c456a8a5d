//! Last values: joining late, their limits, and restarts.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use corecast::client::{Client, Subscription};

use crate::clients::*;
use crate::congestion::SMALL_OUTBOX;
use crate::tool::Tool;

type Values = BTreeMap<String, String>;

async fn snapshot(subscription: &mut Subscription) -> Values {
    let mut values = Values::new();
    while let Some(value) = subscription.next_last_value().await {
        assert!(value.is_last_value());
        assert_eq!(values.insert(value.address().to_string(), text(&value)), None, "one value for each address");
    }
    values
}

async fn values(client: &Client, pattern: &str) -> Values {
    snapshot(&mut client.subscribe(pattern).last_values().await.unwrap()).await
}

/// The same, as `address=value` with spaces between.
async fn listed(client: &Client, pattern: &str) -> String {
    Vec::from_iter(values(client, pattern).await.iter().map(|(address, value)| format!("{address}={value}"))).join(" ")
}

pub async fn set(client: &Client, values: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>) {
    for (subject, value) in values {
        client.publish(subject.as_ref(), value.as_ref()).latest().await.unwrap();
    }
    client.flush().await.unwrap();
}

/// Values for subjects in several families.
pub fn many(count: usize, len: usize) -> Values {
    numbered(count, len).into_iter().enumerate().map(|(n, value)| (format!("f{}.{n}", n % 64), value)).collect()
}

#[test]
fn a_subscriber_that_asks_gets_the_last_values_and_then_the_live_stream() {
    with_brokers("", async |_, client| {
        assert_eq!(listed(&client, "*").await, "");
        set(&client, [("a.x", "1"), ("a.y", "2"), ("ab", "3"), ("a.x", "4")]).await;
        client.publish("a.x", "not latest").await.unwrap();
        client.publish("a.job", "for one receiver").latest().queue().await.unwrap();
        consume(&mut client.subscribe("a.job").await.unwrap(), 1).await;
        assert_eq!(listed(&client, "*").await, "a.x=4 a.y=2 ab=3");
        assert_eq!(listed(&client, "*.y").await, "a.y=2");

        let mut asking = client.subscribe("a").last_values().await.unwrap();
        let mut plain = client.subscribe("a").await.unwrap();
        set(&client, [("a.x", "5")]).await;
        assert_eq!(snapshot(&mut asking).await.len(), 2);
        for live in [asking.next().await.unwrap(), plain.next().await.unwrap()] {
            assert_eq!((text(&live).as_str(), live.is_last_value()), ("5", false));
        }
        assert!(client.subscribe("a").last_values().group("g").await.is_err());
        assert!(client.subscribe("a").last_values().durable("d").await.is_err());
    });
}

#[test]
fn the_commands_set_read_and_forget_values_of_subjects_and_channels() {
    with_brokers("", async |broker, client| {
        for args in ["abcd 1", "abcd 2", "abcd.e 3", "abcd 4 --channel", "abce 5 --channel", "news 6 --channel"] {
            Tool::start(broker, &format!("pub {args} --latest")).succeeds();
        }
        let sub = Tool::start(broker, "sub abcd --last-values --count 3").subscribed();
        assert_eq!(sub.next_note(), "caught up");
        Tool::start(broker, "pub abcd live --qos 9").succeeds();
        assert_eq!(sub.succeeds(), ["2", "3", "live"]);

        Tool::start(broker, "forget abcd --exact").succeeds();
        Tool::start(broker, "forget abce --channel").succeeds();
        assert_eq!(listed(&client, "*").await, "abcd.e=3");
        let lines = Tool::start(broker, "sub ab --channel --last-values --json --idle-exit 100ms").finish().stdout;
        assert!(lines.len() == 1 && lines[0].contains(r#""last_value":true"#), "{lines:?}");

        // A capture plays back as `latest` messages.
        client.forget_channels("0x01-0xff").await.unwrap();
        Tool::start(broker, "pub --json").feed(&lines[0]).succeeds();
        let channels = snapshot(&mut client.subscribe_channels("0x01-0xff").last_values().await.unwrap()).await;
        assert_eq!(Vec::from_iter(channels.values()), ["4"]);
    });
}

#[test]
fn a_late_joiner_under_load_has_no_gap_and_no_repeat() {
    with_brokers("", async |broker, client| {
        let subjects = Vec::from_iter(many(500, 1).into_keys());
        set(&client, subjects.iter().map(|subject| (subject, "0"))).await;
        let is_done = AtomicBool::new(false);
        let feed = async {
            for round in (1..).take_while(|_| !is_done.load(Relaxed)) {
                set(&client, subjects.iter().map(|subject| (subject, round.to_string()))).await;
            }
        };
        let join = async {
            for _ in 0..5 {
                let mut joiner = connect(broker).await.subscribe("*").last_values().await.unwrap();
                let mut values = snapshot(&mut joiner).await;
                assert_eq!(values.len(), subjects.len());
                for message in take(&mut joiner, 1000).await {
                    let before = values.insert(message.address().to_string(), text(&message)).unwrap();
                    assert_eq!(text(&message), (before.parse::<u32>().unwrap() + 1).to_string());
                }
            }
            is_done.store(true, Relaxed);
        };
        tokio::join!(feed, join);
    });
}

#[test]
fn there_may_be_more_values_than_an_outbox_holds() {
    with_brokers(SMALL_OUTBOX, async |_, client| {
        let all = many(4000, 1000);
        set(&client, &all).await;
        assert!(values(&client, "*").await == all);
    });
}

#[test]
fn a_value_expires_also_across_a_restart() {
    const TTL: Duration = Duration::from_millis(100);
    with_brokers("", async |broker, client| {
        set(&client, [("brief", "old")]).await;
        client.publish("lasting", "1").latest().ttl(Duration::from_secs(3600)).await.unwrap();
        client.publish("brief", "2").latest().ttl(TTL).await.unwrap();
        client.publish("stored", "3").latest().ttl(TTL).persistent().await.unwrap();
        client.flush().await.unwrap();
        tokio::time::sleep(2 * TTL).await;
        assert_eq!(listed(&client, "*").await, "lasting=1");
        drop(client);
        broker.stop();
        assert_eq!(listed(&restart(broker).await, "*").await, "lasting=1");
    });
}

#[test]
fn at_the_memory_limit_the_longest_unchanged_go() {
    with_brokers("limits.last_values = \"512 KiB\"", async |broker, client| {
        for n in 0..1000 {
            client.publish(&format!("a.{n}"), &"x".repeat(1000)).latest().await.unwrap();
            client.publish("a.busy", "1").latest().await.unwrap();
        }
        client.publish("a.huge", &"x".repeat(600_000)).latest().await.unwrap();
        client.flush().await.unwrap();
        let mut kept = values(&client, "a").await;
        assert!(kept.remove("a.busy").is_some() && (1..512).contains(&kept.len()), "{}", kept.len());
        assert!((1000 - kept.len()..1000).all(|n| kept.contains_key(&format!("a.{n}"))));
        broker.await_log("raise limits.last_values");
    });
}

#[test]
fn a_lowered_memory_limit_holds_from_the_start() {
    with_broker(1, "", async |broker, client| {
        set(&client, many(1000, 1000)).await;
        drop(client);
        broker.stop();
        broker.reconfigure(1, "limits.last_values = \"256 KiB\"");
        let count = values(&restart(broker).await, "*").await.len();
        assert!((1..256).contains(&count), "{count} values of 1,000 bytes");
    });
}

#[test]
fn values_survive_a_clean_stop_and_resharding_and_forgotten_ones_stay_gone() {
    with_brokers(SMALL_SEGMENTS, async |broker, client| {
        let mut all = many(500, 500);
        set(&client, &all).await;
        drop(client);
        Tool::start(broker, "pub news 1 --channel --latest").succeeds();
        for (round, shards) in [2, 2, 1].into_iter().enumerate() {
            broker.stop();
            broker.reconfigure(shards, SMALL_SEGMENTS);
            let client = restart(broker).await;
            assert!(values(&client, "*").await == all, "round {round}");
            assert_eq!(snapshot(&mut client.subscribe_channels("news").last_values().await.unwrap()).await.len(), 1);
            client.forget(&format!("f{round}")).await.unwrap();
            all.retain(|subject, _| !subject.starts_with(&format!("f{round}.")));
            set(&client, [("f9.9", round.to_string())]).await;
            all.insert("f9.9".into(), round.to_string());
        }
    });
}

#[test]
fn persistent_values_survive_kill_9_and_reclaiming_and_forgotten_ones_stay_gone() {
    with_brokers(SMALL_SEGMENTS, async |broker, client| {
        for subject in ["a.old", "a.early", "a.late", "b"] {
            client.publish(subject, "1").latest().persistent().await.unwrap();
        }
        client.forget("a.early").await.unwrap();
        let payloads = numbered(1000, 4000);
        for payloads in payloads.chunks(20) {
            for payload in payloads {
                drop(client.publish("a.busy", payload).latest().persistent().send().await.unwrap());
            }
            client.flush().await.unwrap();
        }
        eventually("the log shrinks", async || broker.files().iter().map(|it| it.1).sum::<u64>() < 2 << 20).await;
        client.forget("a.late").await.unwrap();
        drop(client);
        let expected = format!("a.busy={} a.old=1 b=1", payloads[999]);
        assert!(listed(&restart(broker).await, "*").await == expected);
        broker.reconfigure(2, SMALL_SEGMENTS);
        assert!(listed(&restart(broker).await, "*").await == expected);
    });
}
