//! What a slow receiver gets: `latest`, QoS, priority and TTL in its outbox.

use std::collections::BTreeMap;
use std::time::Duration;

use corecast::client::Client;
use corecast::wire::native::{BrokerFrame, CloseReason};

use crate::clients::*;
use crate::harness::Broker;
use crate::raw::Raw;
use crate::tool::Tool;

pub const SMALL_OUTBOX: &str = "limits.outbox = \"256 KiB\"\n";

/// A subscriber that reads only when the test says so.
pub fn stalled(broker: &Broker, pattern: &str) -> Raw {
    Raw::subscriber(broker, pattern).with_fixed_buffer()
}

/// The numbers that were sent to one subject.
fn numbers(messages: &[(String, String)], subject: &str) -> Vec<usize> {
    messages.iter().filter(|it| it.0 == subject).map(|it| it.1.parse().unwrap()).collect()
}

#[test]
fn a_stalled_subscriber_ends_on_every_current_value() {
    with_brokers(SMALL_OUTBOX, async |broker, client| {
        let mut slow = stalled(broker, "*");
        let mut current = BTreeMap::new();
        for (n, payload) in numbered(5000, 1000).into_iter().enumerate() {
            let subject = format!("f{}.s{}", n % 5, n % 100);
            client.publish(&subject, &payload).latest().await.unwrap();
            current.insert(subject, payload);
        }
        client.flush().await.unwrap();
        let (messages, missed) = slow.catch_up();
        assert!(missed == 0 && messages.len() < 1000, "{missed} missed and {} received", messages.len());
        assert!(current.keys().all(|subject| numbers(&messages, subject).is_sorted_by(|a, b| a < b)));
        assert!(BTreeMap::from_iter(messages.iter().cloned()) == current);
        drop(slow);
        broker.await_log(&format!("(0 shed, 0 expired, {} replaced)", 5000 - messages.len()));
    });
}

#[test]
fn the_lowest_qos_is_shed_first_and_every_loss_is_counted() {
    with_brokers(SMALL_OUTBOX, async |broker, client| {
        let mut slow = stalled(broker, "a");
        let filler = clog(&client, "a.filler").await;
        for (n, payload) in numbered(2000, 1000).iter().enumerate() {
            let (subject, qos) = if n % 20 == 0 { ("a.high", 8) } else { ("a.low", 2) };
            client.publish(subject, payload).qos(qos).await.unwrap();
        }
        client.flush().await.unwrap();
        let (messages, missed) = slow.catch_up();
        assert!(missed > 1500);
        assert_eq!(messages.len() + missed, filler + 2000);
        assert_eq!(numbers(&messages, "a.high"), Vec::from_iter((0..2000).step_by(20)));
        assert!(messages.iter().map(|it| it.1.parse::<usize>().unwrap()).is_sorted(), "QoS never reorders");
    });
}

#[test]
fn priority_9_overtakes_all_that_waits_for_a_receiver_at_a_tenth_of_the_rate() {
    with_brokers("", async |broker, client| {
        let (mut slow, payload) = (stalled(broker, "a"), "x".repeat(1000));
        for round in 0..3 {
            for _ in 0..40 {
                for _ in 0..100 {
                    client.publish("a.bulk", &payload).await.unwrap();
                }
                client.flush().await.unwrap();
                (0..10).for_each(|_| _ = slow.message());
            }
            client.publish("a.alarm", "").priority(9).await.unwrap();
            client.flush().await.unwrap();
            let ahead: usize = std::iter::repeat_with(|| slow.message().payload().len()).take_while(|&n| n > 0).sum();
            eprintln!("round {round}: {ahead} bytes were ahead of the alarm");
            // The two sockets' buffers, and the test's own.
            assert!(ahead < 256 * 1024, "{ahead}");
        }
    });
}

#[test]
fn a_message_expires_in_an_outbox_and_counts_as_missed() {
    const TTL: Duration = Duration::from_millis(50);
    with_brokers("", async |broker, client| {
        let mut slow = stalled(broker, "a");
        let filler = clog(&client, "a.filler").await;
        for payload in numbered(10, 1) {
            client.publish("a.brief", &payload).ttl(TTL).await.unwrap();
            client.publish("a.lasting", &payload).ttl(Duration::from_secs(3600)).await.unwrap();
        }
        client.flush().await.unwrap();
        tokio::time::sleep(2 * TTL).await;
        let (messages, missed) = slow.catch_up();
        assert_eq!((messages.len(), missed), (filler + 10, 10));
        assert_eq!(numbers(&messages, "a.lasting"), Vec::from_iter(0..10));
        drop(slow);
        broker.await_log("(0 shed, 10 expired, 0 replaced)");
    });
}

/// Publishes 1,000-byte messages, and checks that a subscriber which keeps up gets each of them, in order.
pub async fn feed_a_healthy_subscriber(broker: &Broker, client: &Client, subject: &str, count: usize) {
    let mut healthy = Raw::subscriber(broker, subject);
    for payloads in numbered(count, 1000).chunks(50) {
        for payload in payloads {
            client.publish(subject, payload).await.unwrap();
        }
        client.flush().await.unwrap();
        payloads.iter().for_each(|payload| assert!(healthy.message().payload() == payload.as_bytes()));
    }
    healthy.flush();
}

#[test]
fn a_healthy_subscriber_beside_stalled_ones_gets_everything_in_order() {
    with_brokers(SMALL_OUTBOX, async |broker, client| {
        let slow = [(); 3].map(|()| stalled(broker, "a"));
        feed_a_healthy_subscriber(broker, &client, "a", 3000).await;
        for (messages, missed) in slow.map(|mut it| it.catch_up()) {
            assert!(missed > 0 && messages.len() + missed == 3000);
        }
    });
}

#[test]
fn a_message_that_may_not_be_shed_closes_a_slow_consumer() {
    with_brokers(SMALL_OUTBOX, async |broker, client| {
        for kind in ["persistent", "latest", "qos"] {
            let mut slow = stalled(broker, kind);
            let payloads = numbered(150, 10_000);
            for (n, payload) in payloads.iter().enumerate() {
                let subject = format!("{kind}.{n}");
                let publish = client.publish(&subject, payload);
                match kind {
                    "persistent" => drop(publish.persistent().send().await.unwrap()),
                    "latest" => publish.latest().await.unwrap(),
                    _ => publish.qos(9).await.unwrap(),
                }
            }
            client.flush().await.unwrap();
            let mut received = 0;
            loop {
                match slow.next() {
                    Some(BrokerFrame::Message { message, .. }) => {
                        assert!(message.ends_with(payloads[received].as_bytes()), "nothing follows a gap");
                        received += 1;
                    }
                    Some(BrokerFrame::Missed { .. }) => {}
                    Some(BrokerFrame::Closing { reason: CloseReason::SLOW_CONSUMER, .. }) => break,
                    other => panic!("{kind}: {other:?}"),
                }
            }
            assert_eq!(slow.next(), None);
            assert!(broker.await_log("slow-consumer").contains("limits.outbox"));
        }
    });
}

#[test]
fn sub_reports_what_it_missed() {
    use rustix::process::{Pid, Signal, kill_process};
    with_brokers(SMALL_OUTBOX, async |broker, client| {
        let sub = Tool::start(broker, "sub a").subscribed();
        kill_process(Pid::from_child(&sub.process), Signal::STOP).unwrap();
        let sent = clog(&client, "a").await + clog(&client, "a").await;
        client.publish("a", "end").qos(9).await.unwrap();
        client.flush().await.unwrap();
        kill_process(Pid::from_child(&sub.process), Signal::CONT).unwrap();
        let mut counted = std::iter::repeat_with(|| sub.next_line()).take_while(|line| line != "end").count();
        assert!(counted < sent);
        while counted < sent {
            let note = sub.next_note();
            counted += note.strip_prefix("missed ").unwrap().split(' ').next().unwrap().parse::<usize>().unwrap();
        }
        assert_eq!(counted, sent);
    });
}
