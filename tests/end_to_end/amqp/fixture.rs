//! A data directory with AMQP's definitions and messages, which every later build must open whole. Never make it
//! again; add another. It is packed as [`crate::fixture`] says.

use lapin::BasicProperties;

use super::peer::*;
use crate::clients::{connect, store, with_broker};
use crate::fixture::{record_kinds, replace_data};
use crate::http::Api;
use crate::tool::Tool;

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1-amqp");
const CONFIG: &str = r#"
    storage.segment = "64 KiB"
    virtual_hosts = ["帳單"]
"#;
const SHARING: [&str; 4] = ["q0", "q1", "q2", "q3"];
const WORK: &str = "x-max-priority=5 x-dead-letter-exchange= x-dead-letter-routing-key=dead";

fn all_properties() -> BasicProperties {
    persistent()
        .with_content_type("text/plain".into())
        .with_content_encoding("utf-8".into())
        .with_headers(table("lang=en count=3 urgent=true"))
        .with_priority(4)
        .with_correlation_id("c".into())
        .with_reply_to("desk".into())
        .with_message_id("m".into())
        .with_timestamp(1_700_000_000)
        .with_type("order".into())
        .with_user_id("guest".into())
        .with_app_id("shop".into())
}

fn large() -> String {
    format!("start{}end", "\0".repeat(70_000))
}

async fn check_messages(peer: &Peer) {
    for (taken, queue) in SHARING.into_iter().enumerate() {
        assert!(peer.drain(queue).await == ["0".into(), "1".into(), "2".into(), large()][taken..], "{queue}");
    }
    peer.queue("work", WORK).await;
    let (first, second) = (peer.get("work").await, peer.get("work").await);
    assert_eq!((body(&first), &first.properties), ("with all parts", &all_properties()));
    assert_eq!((first.exchange.as_str(), first.routing_key.as_str()), ("topic", "work.eu"));
    assert_eq!((body(&second), second.redelivered, peer.count("work").await), ("tried", true, 0));

    for queue in ["dead", "feed"] {
        peer.queue(queue, "x-max-length=1 x-overflow=reject-publish").await;
    }
    // The second dead letter, and the feed's second message, were waiting for room.
    for expected in ["buried", "condemned"] {
        let letter = peer.await_get("dead").await;
        assert_eq!((body(&letter), deaths(&letter)), (expected, vec!["work rejected 1".into()]));
    }
    for expected in ["fed", "still in the feed"] {
        let message = peer.await_get("feed").await;
        assert_eq!((body(&message), message.routing_key.as_str()), (expected, "ticks.a"));
    }
}

async fn check_definitions(peer: &Peer) {
    let flags = ExchangeDeclareOptions { internal: true, auto_delete: true, ..durable_exchange() };
    assert!(
        peer.has_exchange("inner").await && !peer.has_exchange("deleted").await && !peer.has_queue("deleted").await
    );
    peer.exchange_with("inner", "headers", flags, "").await.unwrap();
    peer.queue_with("routed", QueueDeclareOptions::durable().auto_delete(), "").await.unwrap();
    for (exchange, key, headers) in [
        ("direct", "key", ""),
        ("direct", "unbound", ""),
        ("topic", "in.a", "lang=en"),
        ("topic", "in.b", "lang=de"),
        ("amq.channels", "abcd", ""),
    ] {
        assert!(peer.offer(exchange, key, key, BasicProperties::default().with_headers(table(headers))).await);
    }
    assert_eq!(peer.drain("routed").await, ["key", "in.a", "abcd"]);
    assert_eq!(peer.drain("q0").await, ["unbound"], "through the alternate exchange");
}

#[test]
fn a_stored_dead_letter_has_no_record_of_its_origin_so_it_is_not_sent_back_and_stays() {
    with_broker(2, CONFIG, async |broker, client| {
        drop(client);
        replace_data(broker, STORED);
        let (peer, api) = (Peer::after_restart(broker).await, Api::of(broker));
        let id = api.get("/api/backlogs?name=dead").ok()["items"][0]["id"].clone();
        let report = api.call("POST", &format!("/api/backlogs/{}/send-back", id.as_str().unwrap()), "{}").ok();
        assert!(report["left"] == 1 && report["reason"].as_str().unwrap().contains("earlier release"), "{report}");
        assert_eq!(body(&peer.get("dead").await), "buried");
    });
}

#[test]
fn stored_definitions_messages_and_feeds_open_whole_on_their_own_shards_and_on_others() {
    for shards in [2, 1, 3] {
        with_broker(shards, CONFIG, async |broker, client| {
            drop(client);
            replace_data(broker, STORED);
            assert_eq!(record_kinds(broker), [1, 2, 3, 6, 8, 11, 12].into());
            let report = Tool::start(broker, "check").finish();
            let expected = [
                "shards: 2",
                r#"AMQP queue "dead" in "/": 1 messages"#,
                r#"AMQP queue "feed" in "/": 2 messages"#,
                r#"AMQP queue "q0" in "/": 4 messages"#,
                r#"AMQP queue "q1" in "/": 3 messages"#,
                r#"AMQP queue "q2" in "/": 2 messages"#,
                r#"AMQP queue "q3" in "/": 1 messages"#,
                r#"AMQP queue "routed" in "/": 0 messages"#,
                r#"AMQP queue "work" in "/": 3 messages"#,
                r#"AMQP queue "work" in "帳單": 1 messages"#,
            ];
            assert_eq!((report.code, report.stdout), (Some(0), expected.map(String::from).into()));

            let peer = Peer::after_restart(broker).await;
            check_messages(&peer).await;
            check_definitions(&peer).await;
            store(&connect(broker).await, "ticks.b", ["new"]).await;
            assert_eq!(body(&peer.await_get("feed").await), "new");
            let other = Peer::open(&format!("amqp://{}/%E5%B8%B3%E5%96%AE", broker.amqp)).await.unwrap();
            other.queue("work", "x-queue-type=quorum").await;
            assert_eq!(other.drain("work").await, ["elsewhere"]);
        });
    }
}
