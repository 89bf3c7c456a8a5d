//! Streams as the Rust client and `sub` replay them.

use std::time::{Duration, Instant, SystemTime};

use corecast::client::{Client, Keys, ReplayError, StreamMessage, StreamReader};
use serde_json::{Value, json};

use crate::clients::*;
use crate::harness::{Broker, shard_counts};
use crate::http::Api;
use crate::tool::Tool;

/// Runs a command that succeeds with one line on stderr, and gives that line.
#[track_caller]
pub fn run(broker: &Broker, args: &str) -> String {
    let mut outcome = Tool::start(broker, args).finish();
    assert!(outcome.code == Some(0) && outcome.stderr.len() == 1, "{outcome:?}");
    outcome.stderr.remove(0)
}

#[track_caller]
pub fn sub(broker: &Broker, args: &str) -> Vec<String> {
    Tool::start(broker, &format!("sub {args}")).subscribed().succeeds()
}

async fn read(reader: &mut StreamReader, count: usize) -> Vec<StreamMessage> {
    let mut messages = Vec::new();
    while messages.len() < count {
        messages.push(reader.next().await.unwrap().unwrap());
    }
    messages
}

async fn sequences(reader: &mut StreamReader, count: usize) -> Vec<u64> {
    read(reader, count).await.iter().map(StreamMessage::sequence).collect()
}

/// Publishes numbered messages to three subjects in turn, and gives their payloads once they are on the disk.
async fn feed(client: &Client, count: usize) -> Vec<String> {
    let payloads = numbered(count, 8);
    for (payload, subject) in payloads[..count - 1].iter().zip(["ais", "ais.north", "ais.south.x"].iter().cycle()) {
        client.publish(subject, payload).await.unwrap();
    }
    store(client, "ais", &payloads[count - 1..]).await;
    payloads
}

#[test]
fn a_feed_is_replayed_whole_and_in_order_after_a_kill_and_a_change_of_shards() {
    let [few, many] = shard_counts();
    for (before, after) in [(few, many), (many, few)] {
        with_broker(before, "", async |broker, client| {
            run(broker, "stream add ships --subjects ais --max-age 7d --max-bytes 100GiB");
            // This is more than two pulls ask for.
            let mut expected = feed(&client, 20_000).await;
            assert_eq!(sub(broker, "ais --from start --durable desk --count 7"), expected[..7]);
            let following = Tool::start(broker, "sub ais --since 10m --count 20002").subscribed();
            assert_eq!(following.next_line(), expected[0]);

            broker.reconfigure(after, "");
            let client = restart(broker).await;
            store(&client, "ais.east", ["live", "later"]).await;
            expected.extend(["live".into(), "later".into()]);
            let outcome = following.finish();
            assert!(outcome.code == Some(0) && outcome.stdout == expected[1..], "{:?}", outcome.stderr);
            assert!(sub(broker, "ais --from start --durable desk --count 19995") == expected[7..]);
            assert_eq!(sub(broker, "ais --durable desk --until now"), [""; 0]);
            let north = Vec::from_iter(expected[..19_999].iter().skip(1).step_by(3).cloned());
            assert!(sub(broker, "ais.north --from start --until now") == north);
        });
    }
}

#[test]
fn sub_starts_and_ends_by_time_or_number_and_its_json_can_be_published_again() {
    with_broker(2, "", async |broker, client| {
        run(broker, "stream add ais");
        for payload in ["a", "b", "c", "d"] {
            store(&client, "ais.x", [payload]).await;
        }
        let lines = sub(broker, "ais --from 2 --until 3 --json");
        let [second, third] = [0, 1].map(|index| serde_json::from_str::<Value>(&lines[index]).unwrap());
        let [since, until] = [&second, &third].map(|it| it["time"].as_str().unwrap());
        assert_eq!(second, json!({ "sequence": 2, "time": since, "subject": "ais.x", "payload": "b" }));
        assert_eq!(sub(broker, &format!("ais --since {since} --until {until}")), ["b", "c"]);
        assert_eq!(sub(broker, "ais --exact --until now"), [""; 0]);

        let waiting = Tool::start(broker, "sub ais --from 4 --until 6").subscribed();
        Tool::start(broker, "pub --json").feed(lines.join("\n")).succeeds();
        assert_eq!(waiting.succeeds(), ["d", "b", "c"]);
    });
}

#[test]
fn sub_says_what_is_not_kept_and_what_has_been_trimmed() {
    with_broker(1, "", async |broker, client| {
        let advice = Tool::start(broker, "sub ais.north --since 10m").fails_with("no stream keeps");
        run(broker, advice.split('`').nth(1).unwrap().strip_prefix("corecast ").unwrap());
        store(&client, "ais.north", numbered(10, 1)).await;
        assert_eq!(sub(broker, "ais.north --from start --durable desk --count 2"), ["0", "1"]);

        run(broker, "stream set ais --max-messages 1");
        let outcome = Tool::start(broker, "sub ais --from 4 --until now").finish();
        assert_eq!((outcome.code, outcome.stdout), (Some(0), vec!["9".into()]));
        assert!(outcome.stderr[1].contains("keeps only ais.north,") && outcome.stderr[2].starts_with("missed 6 "));
        let outcome = Tool::start(broker, "sub ais.north --durable desk --until now").finish();
        assert!(outcome.stdout == ["9"] && outcome.stderr[1].starts_with("missed 7 "), "{outcome:?}");

        run(broker, "stream add south --subjects ais.south");
        Tool::start(broker, "sub ais --from start").fails_with("ais, south each keep a part");
        Tool::start(broker, "sub ais --stream ais --durable desk").fails_with("another pattern");
        Tool::start(broker, "sub ais --stream none").fails_with("there is no stream \"none\"");
        Tool::start(broker, "sub #.north --from start").fails_with("cannot be a stream's filter");
    });
}

#[test]
fn a_durable_reader_goes_on_through_a_restart_and_comes_back_to_what_it_has_not_acknowledged() {
    with_brokers("", async |broker, client| {
        run(broker, "stream add ais");
        store(&client, "ais", numbered(6, 1)).await;
        let mut reader = client.replay("ais").from_sequence(2).durable("desk").await.unwrap();
        let first = read(&mut reader, 3).await;
        reader.ack(&first[1]);

        store(&restart(broker).await, "ais", ["6"]).await;
        assert_eq!(sequences(&mut reader, 3).await, [5, 6, 7]);
        reader.flush().await.unwrap();
        drop(reader);
        let mut reader = client.replay("ais").durable("desk").await.unwrap();
        store(&client, "ais", ["7"]).await;
        assert_eq!(sequences(&mut reader, 5).await, [4, 5, 6, 7, 8]);

        run(broker, "stream remove ais");
        assert_eq!(reader.next().await, Some(Err(ReplayError::NoStream("ais".into()))));
        assert_eq!(reader.next().await, None);
    });
}

#[test]
fn a_replay_keeps_the_pace_opens_scrambled_messages_and_ends_at_a_time_to_come() {
    with_broker(1, "", async |broker, client| {
        run(broker, "stream add ais");
        let keys: Keys = Keys::generate().parse().unwrap();
        client.publish("ais", "one").scramble(&keys).persistent().await.unwrap();
        store(&client, "ais", ["plain"]).await;
        tokio::time::sleep(Duration::from_millis(20)).await;
        client.publish("ais", "two").scramble(&keys).persistent().await.unwrap();

        let (began, end) = (Instant::now(), SystemTime::now() + Duration::from_millis(300));
        let mut reader = client.replay("ais").speed(0.2).until(end).unscramble(&keys).await.unwrap();
        let one = reader.next().await.unwrap().unwrap();
        assert!(matches!(reader.next().await, Some(Err(ReplayError::Unopened(_)))));
        let two = reader.next().await.unwrap().unwrap();
        assert!(began.elapsed() >= 5 * two.time().duration_since(one.time()).unwrap());
        assert_eq!([text(&one), text(&two)], ["one", "two"]);
        assert!(reader.next().await.is_none() && SystemTime::now() >= end);

        let api = Api::of(broker);
        eventually("the consumers are gone", async || api.get("/api/streams/ais").ok()["consumers"] == 0).await;
    });
}

#[test]
fn a_reader_needs_the_right_to_read_its_pattern_and_no_right_to_write() {
    with_broker(2, "", async |broker, client| {
        run(broker, "stream add ais");
        feed(&client, 6).await;
        Api::of(broker).add_user(json!({ "name": "eye", "password": "p", "read": "ais.north" }));
        let eye = Client::connect(&format!("corecast://eye:p@{}", broker.address)).await.unwrap();
        assert!(matches!(eye.replay("ais").await, Err(ReplayError::NotKept(_))));
        assert!(matches!(eye.replay("ais").stream("ais").await, Err(ReplayError::Refused(_))));
        let mut reader = eye.replay("ais.north").durable("eye").await.unwrap();
        let messages = read(&mut reader, 2).await;
        assert_eq!([messages[0].sequence(), messages[1].sequence()], [2, 5]);
        reader.ack(&messages[1]);
        reader.flush().await.unwrap();
    });
}
