//! Packed channels in the Rust client.

use std::{env, fs};

use corecast::address::Channel;
use corecast::client::{Headers, Keys, OpenError};

use super::recorder::Recorder;
use super::{consume, new_keys, next, next_error};
use crate::clients::{connect, header, numbered, take, text, with_brokers};
use crate::harness::Broker;

fn news() -> Channel {
    "news".parse().unwrap()
}

#[test]
fn packed_large_and_plain_messages_keep_their_order_with_no_flush() {
    with_brokers("", async |_, client| {
        let mut subscription = client.subscribe_channels("news").await.unwrap().unpack();
        let mut payloads = numbered(5000, 40);
        (payloads[7], payloads[8]) = (String::new(), "large ".repeat(50_000));
        for (number, payload) in payloads.iter().enumerate() {
            let publish = client.publish(news(), payload);
            if number % 2000 == 100 { publish } else { publish.pack() }.await.unwrap();
        }
        assert!(consume(&mut subscription, 5000).await == payloads);

        // The connection is idle by now, so only the pause can send this.
        client.publish(news(), "last").pack().await.unwrap();
        assert_eq!(text(&next(&mut subscription).await), "last");
    });
}

#[test]
fn each_message_keeps_its_channel_headers_and_choices_and_close_sends_them() {
    with_brokers("", async |broker, client| {
        let (publisher, keys, mut headers) = (connect(broker).await, new_keys(), Headers::new());
        headers.append("Lang", "en").unwrap();
        let mut subscription = client.subscribe_channels("news").await.unwrap().unscramble(&keys);
        let publish = |payload| publisher.publish(news(), payload).pack().scramble(&keys);
        publish("a").await.unwrap();
        publish("b").headers(&headers).await.unwrap();
        publish("c").headers(&headers).await.unwrap();
        publish("d").qos(9).await.unwrap();
        publisher.close().await.unwrap();

        for expected in ["news a None 4", r#"news b Some("en") 4"#, r#"news c Some("en") 4"#, "news d None 9"] {
            let it = next(&mut subscription).await;
            let seen = format!("{} {} {:?} {}", it.address(), text(&it), header(&it, "Lang"), it.choices().qos().get());
            assert_eq!(seen, expected);
        }
    });
}

#[test]
fn the_last_value_of_a_packed_channel_is_one_message() {
    with_brokers("", async |_, client| {
        for price in ["1", "2", "3"] {
            client.publish(news(), price).pack().latest().await.unwrap();
        }
        client.flush().await.unwrap();
        let mut subscription = client.subscribe_channels("news").last_values().await.unwrap().unpack();
        assert_eq!(text(&subscription.next_last_value().await.unwrap().unwrap()), "3");
        assert_eq!(subscription.next_last_value().await, None);
    });
}

#[test]
fn only_a_subscriber_that_unpacks_looks_into_a_payload() {
    with_brokers("", async |_, client| {
        let mut plain = client.subscribe_channels("news").await.unwrap();
        let mut unpacking = client.subscribe_channels("news").await.unwrap().unpack();
        client.publish(news(), "inside").pack().await.unwrap();
        let pack = plain.next().await.unwrap().into_payload();
        assert!(pack.starts_with(b"\xc0CP\x01"));

        let lookalike = [&pack[..], b"!"].concat();
        client.publish(news(), &lookalike).await.unwrap();
        client.publish(news(), &pack).pack().await.unwrap();
        assert_eq!(take(&mut plain, 1).await[0].payload(), lookalike);

        assert_eq!(text(&next(&mut unpacking).await), "inside");
        let error = next_error(&mut unpacking).await;
        assert_eq!((error.cause(), error.message().payload()), (&OpenError::Damaged, &lookalike[..]));
        assert_eq!(next(&mut unpacking).await.payload(), pack);
    });
}

#[test]
fn packs_keep_to_a_small_limit_and_one_that_would_unpack_past_it_is_refused() {
    with_brokers("limits.max_payload = 1000", async |_, client| {
        let generous = Broker::start(1);
        let other = connect(&generous).await;
        let mut packs = other.subscribe_channels("news").await.unwrap();
        other.publish(news(), &[0; 5000]).pack().await.unwrap();

        let mut subscription = client.subscribe_channels("news").await.unwrap().unpack();
        client.publish(news(), packs.next().await.unwrap().payload()).await.unwrap();
        let error = next_error(&mut subscription).await;
        assert!(matches!(error.cause(), OpenError::TooLarge { len: 5004, max: 1000, .. }), "{error}");

        let payloads = numbered(300, 30);
        for payload in &payloads {
            client.publish(news(), payload).pack().await.unwrap();
        }
        assert_eq!(consume(&mut subscription, 300).await, payloads);
    });
}

/// Position reports of 300 ships that take turns at random, as `MMSI,time,longitude,latitude`.
fn made_up_feed() -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(7400);
    let ship = |_| (random.u32(366_000_000..369_000_000), random.f64() * -50.0 - 70.0, random.f64() * 25.0 + 24.0);
    let mut ships = Vec::from_iter((0..300).map(ship));
    let report = |number: u32| {
        let (mmsi, longitude, latitude) = &mut ships[random.usize(..300)];
        (*longitude, *latitude) = (*longitude + random.f64() / 2000.0, *latitude + random.f64() / 2000.0);
        let [hour, minute, second] = [number / 3 / 3600, number / 3 / 60 % 60, number / 3 % 60];
        format!("{mmsi},2020-06-30 {hour:02}:{minute:02}:{second:02},{longitude:.5},{latitude:.5}")
    };
    (0..20_000).map(report).collect()
}

/// All that a publisher sends for `payloads`, from its greeting to its flush.
async fn bytes_sent(broker: &Broker, payloads: &[String], pack: bool, keys: Option<&Keys>) -> usize {
    let subscription = connect(broker).await.subscribe_channels("news").await.unwrap();
    let mut subscription = if let Some(keys) = keys { subscription.unscramble(keys) } else { subscription.unpack() };
    let (recorder, client) = Recorder::connect(broker).await;
    // Nothing else runs on this thread meanwhile, so the connection's task sees no pause but a full buffer.
    for payload in payloads {
        let mut publish = client.publish(news(), payload);
        if let Some(keys) = keys {
            publish = publish.scramble(keys);
        }
        if pack { publish.pack() } else { publish }.await.unwrap();
    }
    client.flush().await.unwrap();
    assert!(consume(&mut subscription, payloads.len()).await == payloads);
    recorder.sent().len()
}

/// `PACKING_FEED` names a file to measure in place of the made-up feed, with a payload on each line.
#[tokio::test]
async fn packing_saves_at_least_two_fifths_of_the_bytes_of_a_position_feed() {
    let read = |path| fs::read_to_string(path).unwrap().lines().map(String::from).collect();
    let (broker, payloads) = (Broker::start(1), env::var_os("PACKING_FEED").map_or_else(made_up_feed, read));
    let plain = bytes_sent(&broker, &payloads, false, None).await;
    for keys in [None, Some(new_keys())] {
        let packed = bytes_sent(&broker, &payloads, true, keys.as_ref()).await;
        let saved = 100.0 - 100.0 * packed as f64 / plain as f64;
        eprintln!("{plain} bytes plain, {packed} packed (sealed: {}): {saved:.1}% saved", keys.is_some());
        assert!(saved >= 40.0);
    }
}
