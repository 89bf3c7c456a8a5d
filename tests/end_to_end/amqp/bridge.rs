//! `amq.subjects` and `amq.channels`: between AMQP and the other protocols.

use std::time::Duration;

use corecast::client::Headers;
use corecast::message::amqp::Properties;
use corecast::wire::amqp::methods::{Method, Publish, TxCommit, TxCommitOk, TxSelect, TxSelectOk};
use corecast::wire::amqp::put_content;
use futures_lite::StreamExt;
use lapin::types::AMQPValue;
use lapin::{BasicProperties, Confirmation};

use super::peer::*;
use super::socket::{FRAME_MAX, PERSISTENT, Socket, frame_of};
use crate::clients::{connect, consume, declare, drain, header, numbered, restart, store, take, text};

const SUBJECTS: &str = "amq.subjects";
const CHANNELS: &str = "amq.channels";
const FAMILIES: [&str; 4] = ["a", "b", "c", "d"];

/// Order holds within a family only.
fn by_family(mut bodies: Vec<String>) -> Vec<String> {
    bodies.sort_by_key(|body| body.as_bytes()[0]);
    bodies
}

fn feed(family: &str, count: usize) -> Vec<String> {
    numbered(count, 3).iter().map(|number| format!("{family} {number}")).collect()
}

#[test]
fn a_queue_takes_native_and_nats_publishes_in_order_and_once_however_many_bindings_match() {
    with_peers("", async |broker, peer| {
        peer.queue("q", "").await;
        for key in ["#", "a.#", "a.x", "*.x", "b.*"] {
            peer.bind("q", SUBJECTS, key).await;
        }
        let mut consumer = peer.consume("q", "").await;
        let (client, nats) = (connect(broker).await, async_nats::connect(&broker.nats).await.unwrap());
        for family in ["a", "c"] {
            for body in feed(family, 200) {
                client.publish(&format!("{family}.x"), &body).await.unwrap();
            }
        }
        for family in ["b", "d"] {
            for body in feed(family, 200) {
                nats.publish(format!("{family}.x"), body.into()).await.unwrap();
            }
        }
        let deliveries = receive(&mut consumer, 800).await;
        assert_eq!(by_family(bodies(&deliveries)), FAMILIES.map(|family| feed(family, 200)).concat());
        for delivery in deliveries {
            assert_eq!(delivery.exchange.as_str(), SUBJECTS);
            assert_eq!(delivery.routing_key.as_str(), format!("{}.x", &body(&delivery)[..1]));
        }
        assert_eq!(peer.cancel(consumer).await.len(), 0);
    });
}

#[test]
fn a_key_without_wildcards_is_exact_and_unbinding_ends_only_that_binding() {
    with_peers("", async |_, peer| {
        peer.queue("q", "").await;
        for key in ["a.x", "a.*"] {
            peer.bind("q", SUBJECTS, key).await;
        }
        let taken = async || {
            for subject in ["a", "a.x", "a.y", "a.x.z"] {
                peer.publish(SUBJECTS, subject, [subject]).await;
            }
            peer.drain("q").await
        };
        assert_eq!(taken().await, ["a.x", "a.y"]);
        peer.unbind("q", SUBJECTS, "a.*").await;
        assert_eq!(taken().await, ["a.x"]);
        peer.unbind("q", SUBJECTS, "a.x").await;
        assert_eq!(taken().await, NOTHING);
    });
}

#[test]
fn a_queue_takes_channels_in_order_and_once_and_a_publish_reaches_their_subscribers() {
    with_peers("", async |broker, peer| {
        peer.queue("q", "").await;
        for key in ["abcd", "abcd,wxyz"] {
            peer.bind("q", CHANNELS, key).await;
        }
        let mut consumer = peer.consume("q", "").await;
        let (client, nats) = (connect(broker).await, async_nats::connect(&broker.nats).await.unwrap());
        let channel = |name: &str| name.parse::<corecast::address::Channel>().unwrap();
        client.publish(channel("othr"), "unwanted").await.unwrap();
        for body in numbered(50, 2) {
            client.publish(channel("abcd"), &body).await.unwrap();
        }
        let deliveries = receive(&mut consumer, 50).await;
        assert_eq!(bodies(&deliveries), numbered(50, 2));
        assert_eq!((deliveries[0].exchange.as_str(), deliveries[0].routing_key.as_str()), (CHANNELS, "abcd"));
        nats.publish("$CH.wxyz", "from NATS".into()).await.unwrap();
        assert_eq!(bodies(&receive(&mut consumer, 1).await), ["from NATS"]);

        let mut subscription = client.subscribe_channels("wxyz").await.unwrap();
        assert!(peer.offer(CHANNELS, "wxyz", "from AMQP", BasicProperties::default()).await);
        assert_eq!(text(&take(&mut subscription, 1).await[0]), "from AMQP");
        assert_eq!(bodies(&receive(&mut consumer, 1).await), ["from AMQP"]);
    });
}

#[test]
fn stored_publishes_are_in_a_bound_queue_once_after_kill_9_and_the_binding_goes_on() {
    with_peers("", async |broker, peer| {
        peer.queue("q", "").await;
        for key in ["#", "*.x"] {
            peer.bind("q", SUBJECTS, key).await;
        }
        let mut client = connect(broker).await;
        for round in [0..100, 100..200] {
            for family in FAMILIES {
                store(&client, &format!("{family}.x"), &feed(family, 200)[round.clone()]).await;
            }
            drop(client);
            client = restart(broker).await;
        }
        // These are behind whatever was still on its way.
        for family in FAMILIES {
            store(&client, &format!("{family}.x"), &feed(family, 201)[200..]).await;
        }
        let (peer, mut all) = (Peer::connect(broker).await, Vec::new());
        let mut consumer = peer.consume("q", "").await;
        for _ in FAMILIES {
            all.extend(bodies(&receive(&mut consumer, 1).await));
            while !all.last().unwrap().ends_with("200") {
                all.extend(bodies(&receive(&mut consumer, 1).await));
            }
        }
        assert_eq!(all.len(), 804);
        assert_eq!(by_family(all), FAMILIES.map(|family| feed(family, 201)).concat());
    });
}

#[test]
fn a_feed_waits_for_a_full_queue_and_keeps_its_order() {
    with_peers("", async |broker, peer| {
        peer.queue("q", "x-max-length=5 x-overflow=reject-publish").await;
        peer.bind("q", SUBJECTS, "a").await;
        store(&connect(broker).await, "a", numbered(12, 2)).await;
        peer.await_count("q", 5).await;
        assert_eq!(bodies(&receive(&mut peer.consume("q", "").await, 12).await), numbered(12, 2));
    });
}

#[test]
fn a_native_messages_headers_and_choices_become_properties() {
    with_peers("", async |broker, peer| {
        peer.queue("q", "").await;
        peer.bind("q", SUBJECTS, "orders.#").await;
        let (client, mut headers) = (connect(broker).await, Headers::new());
        for (name, value) in [("Content-Type", "text/plain"), ("correlation-id", "c7"), ("Lang", "en")] {
            headers.append(name, value).unwrap();
        }
        let publish = client.publish("orders.a", "body").headers(&headers).reply_to("desk.7").priority(7);
        publish.ttl(Duration::from_secs(3600)).persistent().await.unwrap();
        let expected = persistent()
            .with_content_type("text/plain".into())
            .with_correlation_id("c7".into())
            .with_headers(table("Lang=en"))
            .with_reply_to("desk.7".into())
            .with_priority(7)
            .with_expiration("3600000".into());
        assert_eq!(peer.await_get("q").await.properties, expected);
    });
}

#[test]
fn a_publish_reaches_subscribers_and_durables_with_its_properties_mapped() {
    with_peers("", async |broker, peer| {
        let (client, nats) = (connect(broker).await, async_nats::connect(&broker.nats).await.unwrap());
        declare(&client, "d", "orders").await;
        let mut over_nats = nats.subscribe("orders.*").await.unwrap();
        // Once it hears itself, the broker has the subscription.
        nats.publish("orders.ready", "".into()).await.unwrap();
        over_nats.next().await.unwrap();
        let mut online = client.subscribe("orders.a").await.unwrap();
        let properties = persistent()
            .with_content_type("text/plain".into())
            .with_message_id("m1".into())
            .with_headers(table("Lang=en Count=3 Urgent=true"))
            .with_reply_to("desk.7".into())
            .with_priority(200)
            .with_expiration("3600000".into());
        assert!(peer.offer(SUBJECTS, "orders.a", "body", properties).await);
        let message = over_nats.next().await.unwrap();
        assert_eq!(message.headers.unwrap().get("Lang").unwrap().as_str(), "en");
        let live = take(&mut online, 1).await.remove(0);
        drop((online, client, over_nats, nats));

        let client = restart(broker).await;
        let stored = take(&mut client.subscribe("orders").durable("d").await.unwrap(), 1).await.remove(0);
        for message in [live, stored] {
            assert_eq!((&*text(&message), message.reply_to().unwrap().as_str()), ("body", "desk.7"));
            let headers = ["Content-Type", "Message-Id", "Lang", "Count", "Urgent"].map(|name| header(&message, name));
            assert_eq!(headers.map(Option::unwrap), ["text/plain", "m1", "en", "3", "true"]);
            let choices = message.choices();
            assert_eq!((choices.priority().get(), choices.ttl()), (9, Some(Duration::from_secs(3600))));
            assert!(choices.is_persistent());
        }
    });
}

#[test]
fn publishes_keep_their_order_and_a_full_backlog_refuses_them() {
    with_peers(r#"policy = [{ subjects = "orders", max_messages = 100 }]"#, async |broker, peer| {
        let client = connect(broker).await;
        declare(&client, "d", "orders").await;
        let mut online = client.subscribe("orders").await.unwrap();
        peer.publish(SUBJECTS, "orders.a", numbered(100, 2)).await;
        assert!(!peer.offer(SUBJECTS, "orders.a", "too many", persistent()).await);
        assert_eq!(consume(&mut online, 100).await, numbered(100, 2));
        assert_eq!(drain(&client, "d", "orders").await, numbered(100, 2));
    });
}

#[test]
fn what_is_no_address_closes_the_channel() {
    with_peers("", async |broker, peer| {
        peer.queue("q", "").await;
        for (exchange, key) in [(SUBJECTS, ""), (SUBJECTS, "a.*"), (CHANNELS, "too long a name"), (CHANNELS, "abcd")] {
            // The last is an address, but channels keep nothing.
            let confirm = Peer::connect(broker).await;
            assert_refused(confirm.send(exchange, key, "", persistent()).await.await, 406, "PRECONDITION_FAILED");
        }
        for (exchange, key) in [(SUBJECTS, "a..b"), (CHANNELS, "too long a name")] {
            assert_refused(peer.sibling().await.bind_with("q", exchange, key, "").await, 406, "PRECONDITION_FAILED");
        }
    });
}

#[test]
fn a_get_straight_after_an_unconfirmed_publish_to_a_subject_sees_it() {
    with_peers("", async |_, peer| {
        let peer = peer.sibling().await;
        for queue in QUEUES {
            peer.queue(queue, "").await;
            peer.bind(queue, SUBJECTS, "#").await;
        }
        for (round, queue) in QUEUES.into_iter().enumerate() {
            peer.purge(queue).await;
            for (family, mode) in FAMILIES.into_iter().flat_map(|family| [(family, 1), (family, 2)]) {
                let sent = format!("{round} {family} {mode}");
                peer.send(SUBJECTS, family, &sent, BasicProperties::default().with_delivery_mode(mode)).await;
                assert_eq!(body(&peer.get(queue).await), sent);
            }
        }
    });
}

#[test]
fn a_consumer_takes_the_queue_messages_of_subjects_and_no_others() {
    with_peers("", async |broker, peer| {
        let client = connect(broker).await;
        let as_job = || BasicProperties::default().with_delivery_mode(2).with_headers(table("Corecast-Queue=true"));
        assert!(peer.offer(SUBJECTS, "a.jobs", "first", as_job()).await);
        let sibling = peer.sibling().await;
        let mut consumer = sibling.consume("amq.subjects.*.jobs", "").await;
        client.publish("a.jobs", "for all").await.unwrap();
        client.publish("a.jobs", "second").queue().priority(4).await.unwrap();

        let deliveries = receive(&mut consumer, 2).await;
        assert_eq!(bodies(&deliveries), ["first", "second"]);
        assert_eq!((deliveries[0].exchange.as_str(), deliveries[0].routing_key.as_str()), (SUBJECTS, "a.jobs"));
        sibling.ack(&deliveries[0]).await;
        assert_eq!(sibling.cancel(consumer).await.len(), 0);
        sibling.close().await;

        let returned = client.subscribe("a.jobs").await.unwrap().next().await.unwrap();
        assert_eq!((text(&returned), returned.is_redelivery()), ("second".into(), true));
        let bad = peer.basic_consume("amq.subjects.a..b".into(), "".into(), Default::default(), table("")).await;
        assert!(bad.unwrap_err().to_string().contains("PRECONDITION_FAILED"));
    });
}

#[test]
fn headers_that_are_too_large_for_a_subject_or_a_channel_are_refused_and_others_keep_their_bytes() {
    with_peers("", async |broker, peer| {
        let with_headers = |values: &[&[u8]]| {
            let mut headers = table("");
            for (name, &value) in ["A", "B"].into_iter().zip(values) {
                headers.insert(name.into(), AMQPValue::LongString(value.into()));
            }
            BasicProperties::default().with_headers(headers)
        };
        let client = connect(broker).await;
        let mut subscription = client.subscribe("a").await.unwrap();
        let large = [b'x'; 70_000];
        for (exchange, key) in [(SUBJECTS, "a"), (CHANNELS, "abcd")] {
            for values in [&[&large[..]][..], &[&large[..35_000], &large[..35_000]]] {
                let peer = Peer::connect(broker).await;
                let confirm = peer.send(exchange, key, "refused", with_headers(values)).await;
                assert_refused(confirm.await, 406, "headers take more than 65535 bytes");
            }
        }
        assert!(peer.offer(SUBJECTS, "a", "taken", with_headers(&[&large[..65_000], b"\xff"])).await);
        let message = subscription.next().await.unwrap();
        let headers = Vec::from_iter(message.headers().iter());
        assert!(text(&message) == "taken" && headers == [("A", &large[..65_000]), ("B", b"\xff")]);
    });
}

#[test]
fn headers_of_any_type_are_refused_if_too_large_and_otherwise_cross_as_one_line() {
    with_peers("", async |broker, peer| {
        let with_headers = |fields: Vec<(&str, AMQPValue)>| {
            let mut headers = table("");
            for (name, value) in fields {
                headers.insert(name.into(), value);
            }
            BasicProperties::default().with_headers(headers)
        };
        let string = |text: &str| AMQPValue::LongString(text.into());
        let bytes = |text: &str| AMQPValue::ByteArray(text.as_bytes().into());
        let list = |item| AMQPValue::FieldArray(vec![item].into());
        let large = "x".repeat(70_000);
        // The last is too large only as JSON.
        for value in [string(&format!("{large}\n")), bytes(&large), list(string(&large)), string(&"\n".repeat(40_000))]
        {
            let peer = Peer::connect(broker).await;
            let confirm = peer.send(SUBJECTS, "a", "refused", with_headers(vec![("A", value)])).await;
            assert_refused(confirm.await, 406, "headers take more than 65535 bytes");
        }
        let client = connect(broker).await;
        let mut subscription = client.subscribe("a").await.unwrap();
        let properties = with_headers(vec![
            ("BCC", list(string("secret"))),
            ("Corecast-Id", AMQPValue::Void),
            ("a b:", string("name")),
            ("bytes", bytes("raw")),
            ("lines", string("a\nb")),
            ("raw-lines", bytes("\n")),
            ("x-death", list(AMQPValue::FieldTable(table("count=3")))),
        ]);
        assert!(peer.offer(SUBJECTS, "a", "taken", properties.with_type("c\rd".into())).await);
        let message = subscription.next().await.unwrap();
        let headers = message.headers().iter().map(|(name, value)| (name, str::from_utf8(value).unwrap()));
        let wanted = [
            ("Message-Type", r#""c\rd""#),
            ("a%20b%3A", "name"),
            ("bytes", "raw"),
            ("lines", r#""a\nb""#),
            ("raw-lines", r#"{"$amqp":"eAAAAAEK"}"#),
            ("x-death", r#"[{"count":3}]"#),
        ];
        assert_eq!(Vec::from_iter(headers), wanted);
    });
}

#[test]
fn a_key_or_a_reply_address_that_stands_for_no_utf8_is_refused() {
    with_peers("", async |broker, _| {
        for (key, reply, why) in [("p.%FF", "r", "holds '%'"), ("p", "r.%FF", "is not UTF-8")] {
            let peer = Peer::connect(broker).await;
            let confirm = peer.send(SUBJECTS, key, "", BasicProperties::default().with_reply_to(reply.into())).await;
            assert_refused(confirm.await, 406, why);
        }
    });
}

#[test]
fn a_mandatory_message_comes_back_if_no_subscriber_gets_it_and_nothing_keeps_it() {
    with_peers("", async |broker, peer| {
        let mandatory = BasicPublishOptions { mandatory: true, immediate: false };
        for (family, mode) in FAMILIES.into_iter().zip([1, 2, 1, 2]) {
            let properties = BasicProperties::default().with_delivery_mode(mode).with_headers(table("count=3"));
            let confirm = peer.basic_publish(SUBJECTS.into(), family.into(), mandatory, b"lonely", properties.clone());
            let Confirmation::Ack(Some(returned)) = confirm.await.unwrap().await.unwrap() else { panic!("it stayed") };
            assert_eq!((returned.reply_code, returned.routing_key.as_str()), (312, family));
            assert_eq!((body(&returned), &returned.properties), ("lonely", &properties));
        }
        assert!(!peer.is_routed(CHANNELS, "abcd").await);

        let client = connect(broker).await;
        let mut live = client.subscribe("a").await.unwrap();
        declare(&client, "away", "b").await;
        peer.queue("q", "").await;
        peer.bind("q", SUBJECTS, "c").await;
        for family in FAMILIES {
            assert_eq!(peer.is_routed(SUBJECTS, family).await, family != "d", "{family}");
        }
        assert_eq!(text(&live.next().await.unwrap()), "probe");
        let job = BasicProperties::default().with_headers(table("Corecast-Queue=true"));
        let confirm = peer.basic_publish(SUBJECTS.into(), "d".into(), mandatory, b"waits", job);
        assert!(matches!(confirm.await.unwrap().await.unwrap(), Confirmation::Ack(None)));
    });
}

#[test]
fn a_mandatory_message_comes_back_without_confirms_and_ahead_of_its_commit() {
    with_peers("", async |broker, _| {
        let publish =
            Publish { exchange: SUBJECTS.as_bytes(), routing_key: b"a", mandatory: true, ..Publish::default() };
        let mut frames = frame_of(1, publish);
        put_content(1, Properties::parse(PERSISTENT).unwrap(), b"lonely", FRAME_MAX, &mut frames);
        let mut socket = Socket::connect(broker);
        socket.write(&frames);
        assert!(matches!(socket.method(), Method::Return(_)) && socket.content().1 == b"lonely");

        assert_eq!(socket.call(TxSelect {}), TxSelectOk {}.into());
        socket.write(&frames);
        assert!(matches!(socket.call(TxCommit {}), Method::Return(_)) && socket.content().1 == b"lonely");
        assert_eq!(socket.method(), TxCommitOk {}.into());
    });
}
