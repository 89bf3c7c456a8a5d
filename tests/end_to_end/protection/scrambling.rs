//! Scrambled subjects in the Rust client.

use std::fs;

use corecast::address::{Channel, Subject};
use corecast::client::{Headers, Keys, OpenError, RequestError};
use futures_lite::StreamExt;

use super::recorder::Recorder;
use super::{consume, holds, new_keys, next, next_error};
use crate::amqp::peer::with_peers;
use crate::clients::{SMALL_SEGMENTS, declare, header, held, numbered, restart, take, text, with_brokers};

#[test]
fn neither_the_wire_nor_the_data_directory_holds_a_scrambled_text() {
    const SECRET: &str = "the-combination-is-1234";
    const PLAIN: &str = "this-one-is-not-scrambled";
    with_brokers(SMALL_SEGMENTS, async |broker, _| {
        let ((recorder, client), keys) = (Recorder::connect(broker).await, new_keys());
        let news: Channel = "news".parse().unwrap();
        let mut orders = client.subscribe("orders").durable("d").await.unwrap().unscramble(&keys);
        let mut packs = client.subscribe_channels("news").await.unwrap().unscramble(&keys);

        let publish = || client.publish("orders.new", SECRET).scramble(&keys);
        publish().await.unwrap();
        publish().persistent().await.unwrap();
        publish().queue().persistent().await.unwrap();
        publish().latest().persistent().await.unwrap();
        client.publish(news, SECRET).scramble(&keys).pack().await.unwrap();
        client.publish(news, SECRET).scramble(&keys).latest().await.unwrap();
        client.publish("orders.new", PLAIN).persistent().await.unwrap();
        client.flush().await.unwrap();

        let mut outcomes = Vec::new();
        for _ in 0..5 {
            outcomes.push(orders.next().await.unwrap().ok().map(|message| text(&message)));
        }
        assert_eq!(Vec::from_iter(outcomes.into_iter().flatten()), [SECRET; 4]);
        assert_eq!(consume(&mut packs, 2).await, [SECRET; 2]);

        broker.stop();
        let stored = Vec::from_iter(broker.files().into_iter().flat_map(|(path, _)| fs::read(path).unwrap()));
        for (place, bytes) in [("sent", recorder.sent()), ("received", recorder.received()), ("stored", stored)] {
            // The plain text shows that the search would have found the other.
            assert_eq!((holds(&bytes, PLAIN), holds(&bytes, SECRET)), (true, false), "{place}");
        }
    });
}

#[test]
fn persistent_messages_come_once_through_a_crash_and_a_change_of_key() {
    with_brokers("", async |broker, client| {
        let ([old, new], payloads) = ([(); 2].map(|()| Keys::generate()), numbered(1000, 4));
        let both = format!("{new}\n{old}").parse().unwrap();
        let [old, new] = [old, new].map(|line| line.parse().unwrap());
        declare(&client, "d", "orders").await;
        let mut receipts = Vec::new();
        for (number, payload) in payloads.iter().enumerate() {
            if number == 600 {
                broker.kill();
            }
            let keys = if number < 300 { &old } else { &new };
            receipts.push(client.publish("orders", payload).scramble(keys).persistent().send().await.unwrap());
        }
        let subscriber = restart(broker).await;
        for receipt in receipts {
            receipt.await.unwrap();
        }
        assert_eq!(held(&subscriber, "d").await, 1000);
        let mut orders = subscriber.subscribe("orders").durable("d").await.unwrap().unscramble(&both);
        assert_eq!(consume(&mut orders, 1000).await, payloads);
    });
}

#[test]
fn last_values_open_with_their_headers() {
    with_brokers("", async |_, client| {
        let (keys, mut headers) = (new_keys(), Headers::new());
        headers.append("Lang", "en").unwrap();
        for price in ["1", "2"] {
            client.publish("quotes.A", price).headers(&headers).latest().scramble(&keys).await.unwrap();
        }
        client.flush().await.unwrap();
        let mut quotes = client.subscribe("quotes").last_values().await.unwrap().unscramble(&keys);
        let value = quotes.next_last_value().await.unwrap().unwrap();
        assert_eq!((&*text(&value), value.is_last_value(), header(&value, "Lang")), ("2", true, Some("en".into())));
        assert_eq!(quotes.next_last_value().await, None);
    });
}

#[test]
fn what_cannot_be_opened_is_an_error_and_alone_stays_in_its_queue() {
    with_brokers("", async |_, client| {
        let (keys, stranger) = (new_keys(), new_keys());
        let sealed = |keys: &Keys, subject| keys.scramble(Subject::new(subject).unwrap(), b"job");
        let mut altered = sealed(&keys, "jobs");
        altered[33] ^= 1;
        let id = |keys: &Keys| keys.ids().next().unwrap();
        let bad = [
            (b"job".to_vec(), OpenError::NotSealed),
            (sealed(&stranger, "jobs"), OpenError::UnknownKey(id(&stranger))),
            (sealed(&keys, "chores"), OpenError::NotAuthentic(id(&keys))),
            (altered, OpenError::NotAuthentic(id(&keys))),
        ];
        let mut jobs = client.subscribe("jobs").await.unwrap().unscramble(&keys);
        for (payload, cause) in &bad {
            client.publish("jobs", payload).queue().await.unwrap();
            client.publish("jobs", "good").queue().scramble(&keys).await.unwrap();
            assert_eq!(next_error(&mut jobs).await.cause(), cause);
            assert_eq!(text(&next(&mut jobs).await), "good");
        }
        drop(jobs);
        client.flush().await.unwrap();

        client.publish("jobs", "end").queue().await.unwrap();
        let left = take(&mut client.subscribe("jobs").await.unwrap(), 5).await;
        assert!(left.iter().map(|it| it.payload()).eq(bad.iter().map(|it| &it.0[..]).chain([&b"end"[..]])));
    });
}

#[test]
fn a_dead_letter_opens_only_when_asked_for_and_only_for_the_subject_that_it_had() {
    with_brokers(r#"policy = [{ subjects = "jobs", dead_letter = "dead" }]"#, async |_, client| {
        let keys = new_keys();
        client.publish("jobs.a", "job").queue().scramble(&keys).await.unwrap();
        let mut jobs = client.subscribe("jobs").await.unwrap().unscramble(&new_keys());
        let unopened = next_error(&mut jobs).await;
        jobs.reject(unopened.message());

        let mut dead = client.subscribe("dead").await.unwrap().unscramble(&keys);
        let unopened = next_error(&mut dead).await;
        assert_eq!(unopened.cause(), &OpenError::DeadLetter);
        dead.retry(unopened.message());

        let mut dead = dead.dead_letters();
        let letter = next(&mut dead).await;
        assert_eq!((&*text(&letter), header(&letter, "Corecast-Dead-Subject")), ("job", Some("jobs.a".into())));

        client.publish("dead", "not from there").headers(letter.headers()).scramble(&keys).await.unwrap();
        assert!(matches!(next_error(&mut dead).await.cause(), OpenError::NotAuthentic(_)));
    });
}

#[test]
fn a_scrambled_request_takes_only_a_scrambled_reply() {
    with_brokers("", async |_, client| {
        let keys = new_keys();
        let mut requests = client.subscribe("echo").await.unwrap().unscramble(&keys);
        let service = async {
            let request = next(&mut requests).await;
            client.reply(&request, request.payload()).scramble(&keys).await.unwrap();
            client.reply(&next(&mut requests).await, "plain").await.unwrap();
        };
        let ask = || client.request("echo", "hello").scramble(&keys).timeout(crate::harness::PATIENCE);
        let ((), (first, second)) = tokio::join!(service, async { (ask().await, ask().await) });
        assert_eq!(text(&first.unwrap()), "hello");
        assert!(matches!(second, Err(RequestError::Unopened(it)) if *it.cause() == OpenError::NotSealed));
    });
}

#[test]
fn a_replayed_request_cannot_have_a_message_sealed_for_another_subject() {
    with_brokers("", async |_, client| {
        let keys = new_keys();
        let mut requests = client.subscribe("echo").await.unwrap().unscramble(&keys);
        let recorded = keys.scramble(Subject::new("echo").unwrap(), b"sell");
        client.publish("echo", &recorded).reply_to("orders.new").await.unwrap();
        let request = next(&mut requests).await;
        let sent = client.reply(&request, request.payload()).scramble(&keys).await;
        assert_eq!(sent, Err(corecast::client::PublishError::NotAnInbox));
        assert_eq!(client.reply(&request, "plain").await, Ok(()));
    });
}

#[test]
fn a_scrambled_payload_passes_through_nats_and_amqp() {
    with_peers("", async |broker, peer| {
        let (keys, subject) = (new_keys(), Subject::new("orders.new").unwrap());
        let (client, nats) = (crate::clients::connect(broker).await, async_nats::connect(&broker.nats).await.unwrap());
        peer.queue("q", "").await;
        peer.bind("q", "amq.subjects", "orders.new").await;
        let mut native = client.subscribe("orders").await.unwrap().unscramble(&keys);
        let mut over_nats = nats.subscribe("orders.new").await.unwrap();

        nats.publish("orders.new", keys.scramble(subject, b"order").into()).await.unwrap();
        assert_eq!(text(&next(&mut native).await), "order");
        assert_eq!(keys.unscramble(subject, &over_nats.next().await.unwrap().payload).unwrap(), b"order");
        assert_eq!(keys.unscramble(subject, &peer.await_get("q").await.data).unwrap(), b"order");
    });
}
