//! Families, last values, the tail, publishing, and closed addresses.

use corecast::client::{ErrorCode, RequestError};
use serde_json::{Value, json};

use super::items;
use crate::amqp::peer::{Peer, assert_refused};
use crate::clients::{enqueue, header, refusal_code, restart, text, with_brokers};
use crate::http::Api;
use crate::nats::Telnet;

#[test]
fn a_tail_shows_what_passes_and_takes_nothing() {
    with_brokers("", async |broker, client| {
        let api = Api::of(broker);
        let path = format!(
            "/api/tail?pattern=*.seen&tail={}",
            api.get("/api/tail?pattern=*.seen").ok()["tail"].as_str().unwrap()
        );
        enqueue(&client, "a.seen", [&b"\x00\xff"[..]]).await;
        enqueue(&client, "a.other", ["no"]).await;
        assert_eq!(client.request("b.seen", "").await.unwrap_err(), RequestError::NoResponders);
        let mut seen = items(&api, &path);
        seen.sort_by_key(|it| it["subject"].to_string());
        assert_eq!((seen.len(), &seen[0]["payload_hex"], &seen[1]["subject"]), (2, &json!("00ff"), &json!("b.seen")));
        assert_eq!(client.subscribe("a.seen").await.unwrap().next().await.unwrap().payload(), b"\x00\xff");

        enqueue(&client, "a.seen", ["many"; 500]).await;
        let flood = api.get(&path).ok();
        assert_eq!((flood["items"].as_array().unwrap().len(), &flood["sampled"]), (100, &json!(true)));
        assert_eq!(items(&api, "/api/families")[0]["name"], "a");
        api.get("/api/tail?pattern=a..b").refused(400, "a..b");
    });
}

#[test]
fn last_values_are_paged_in_order_across_shards_and_deleted_for_good() {
    with_brokers("", async |broker, client| {
        let (api, subjects) = (Api::of(broker), Vec::from_iter((0..25).map(|it| format!("f{it:02}.price"))));
        for subject in &subjects {
            client.publish(subject.as_str(), subject).latest().persistent().await.unwrap();
        }
        let (mut seen, mut after) = (Vec::new(), json!(""));
        while let Value::String(cursor) = after {
            let page = api.get(&format!("/api/last-values?limit=10&max_bytes=3&after={cursor}")).ok();
            seen.extend(page["items"].as_array().unwrap().iter().map(|it| it["subject"].clone()));
            assert_eq!((&page["items"][0]["truncated"], &page["items"][0]["size"]), (&json!(true), &json!(9)));
            after = page["next"].clone();
        }
        assert_eq!(seen, subjects);
        api.call("DELETE", "/api/last-values", "").refused(400, "write * for all");
        api.call("DELETE", "/api/last-values?pattern=f03", "").ok();
        restart(broker).await;
        assert_eq!((items(&api, "/api/last-values").len(), items(&api, "/api/last-values?pattern=f03").len()), (24, 0));
    });
}

#[test]
fn a_test_message_arrives_as_it_was_described_and_a_bad_one_not_at_all() {
    with_brokers("", async |broker, client| {
        let (api, mut all) = (Api::of(broker), client.subscribe("*").take_queue().await.unwrap());
        for (fields, cause) in [
            (json!({ "payload": "x" }), "either a subject or a channel"),
            (json!({ "subject": "a.*" }), "a.*"),
            (json!({ "subject": "a", "qos": 10 }), "qos"),
            (json!({ "subject": "a", "headers": { "a:b": "" } }), "header"),
            (json!({ "subject": "a", "payload_base64": "?" }), "not base64"),
            (json!({ "channel": "abcd", "persistent": true }), "only transient"),
        ] {
            api.call("POST", "/api/publish", fields).refused(400, cause);
        }
        let fields =
            json!({ "subject": "a.b", "payload": "hi", "headers": { "Lang": "en" }, "queue": true, "priority": 7 });
        assert_eq!(api.call("POST", "/api/publish", fields).ok(), json!({ "backlogs": 1 }));
        let message = all.next().await.unwrap();
        assert_eq!(
            (text(&message), header(&message, "Lang"), message.choices().priority().get()),
            ("hi".into(), Some("en".into()), 7)
        );
    });
}

#[test]
fn a_policy_closes_addresses_in_every_protocol_and_a_more_specific_one_opens_them() {
    let config = r#"policy = [
        { subjects = "off", disabled = true },
        { subjects = "off.on", disabled = false },
        { subjects = "few", declared = ["few.a"] },
        { channels = "ab", declared = ["abcd"] },
    ]"#;
    with_brokers(config, async |broker, client| {
        for open in ["off.on.x", "few.a", "other"] {
            client.publish(open, "").persistent().await.unwrap();
        }
        for closed in ["off", "off.x", "few", "few.a.x"] {
            assert_eq!(refusal_code(client.publish(closed, "").persistent().await), ErrorCode::FORBIDDEN);
        }
        let mut nats = Telnet::connect(broker);
        assert_eq!(nats.ask("PUB $CH.abcd 0|"), "");
        assert!(nats.ask("PUB $CH.abce 0|").contains("takes only declared addresses"));
        let peer = Peer::connect(broker).await;
        assert_refused(peer.send("amq.subjects", "off", "", Default::default()).await.await, 403, "has disabled it");
        Api::of(broker).call("POST", "/api/publish", json!({ "subject": "off" })).refused(409, "has disabled it");
    });
}
