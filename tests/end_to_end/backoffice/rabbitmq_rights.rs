//! What RabbitMQ's permissions allow once they are imported. The refusals are those of RabbitMQ 4.2.5.

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};
use serde_json::{Value, json};

use super::rabbitmq::EXPORT;
use super::{export, import, skipped};
use crate::amqp::peer::*;
use crate::harness::Broker;
use crate::http::Api;
use crate::tool::Tool;

fn file_for(user: &str, configure: &str, topics: Value) -> Value {
    json!({
        "users": [{ "name": user, "password": "secret", "tags": [] }],
        "permissions": [{ "user": user, "vhost": "/", "configure": configure, "write": ".*", "read": ".*" }],
        "topic_permissions": topics,
    })
}

fn topic(user: &str, exchange: &str, write: &str, read: &str) -> Value {
    json!({ "user": user, "vhost": "/", "exchange": exchange, "write": write, "read": read })
}

async fn log_in(broker: &Broker, user: &str) -> Peer {
    Peer::open(&format!("amqp://{user}:secret@{}/%2f", broker.amqp)).await.unwrap()
}

/// Publishes on a new channel, with a further key in a header if one is named, and gives what became of the channel.
async fn publish(peer: &Peer, exchange: &str, key: &str, header: Option<(&str, &str)>) -> lapin::Result<()> {
    let (peer, mut headers) = (peer.sibling().await, FieldTable::default());
    if let Some((name, key)) = header {
        headers.insert(name.into(), AMQPValue::FieldArray(vec![AMQPValue::LongString(key.into())].into()));
    }
    peer.confirm_select(Default::default()).await?;
    peer.send(exchange, key, "m", BasicProperties::default().with_headers(headers)).await.await.map(drop)
}

#[test]
fn topic_permissions_limit_the_keys_of_publishes_and_bindings_on_topic_exchanges() {
    with_peers("", async |broker, guest| {
        let topics =
            ["amq.topic", "amq.direct"].map(|exchange| topic("a.b", exchange, r"^{username}\.{vhost}\.", "^r"));
        assert_eq!(skipped(&import(&Api::of(broker), file_for("a.b", ".*", json!(topics)))), NOTHING);
        guest.queue("all", "").await;
        guest.bind("all", "amq.topic", "#").await;
        guest.exchange("free", "topic").await;
        let peer = log_in(broker, "a.b").await;
        for (exchange, key) in [("amq.topic", "a.b./.x"), ("amq.direct", "other"), ("free", "other")] {
            publish(&peer, exchange, key, None).await.unwrap();
        }
        let refusal = "write access to topic 'axb./.x' in exchange 'amq.topic' in vhost '/' refused for user 'a.b'";
        assert_refused(publish(&peer, "amq.topic", "axb./.x", None).await, 403, refusal);
        for header in ["CC", "BCC"] {
            assert_refused(publish(&peer, "amq.topic", "a.b./.x", Some((header, "axb./.x"))).await, 403, refusal);
        }
        assert_eq!(guest.count("all").await, 1);

        peer.bind("all", "amq.topic", "r.#").await;
        let refusal = "read access to topic '#' in exchange 'amq.topic'";
        let (all, source, free, key) = (|| "all".into(), || "amq.topic".into(), || "free".into(), || "#".into());
        assert_refused(peer.sibling().await.bind_with("all", "amq.topic", "#", "").await, 403, refusal);
        assert_refused(peer.sibling().await.queue_unbind(all(), source(), key(), table("")).await, 403, refusal);
        let bound = peer.sibling().await.exchange_bind(free(), source(), key(), Default::default(), table("")).await;
        assert_refused(bound, 403, refusal);
        let unbound =
            peer.sibling().await.exchange_unbind(free(), source(), key(), Default::default(), table("")).await;
        assert_refused(unbound, 403, refusal);
    });
}

#[test]
fn topic_permissions_outlast_edits_restarts_and_exports_and_a_change_reaches_open_connections() {
    with_peers("", async |broker, _| {
        import(&Api::of(broker), file_for("app", ".*", json!([topic("app", "amq.topic", "^a", "")])));
        let patterns = json!({ "/": { "configure": "", "write": "topic", "read": "" } });
        Api::of(broker).change_user("app", json!({ "password": "secret", "read": "quotes", "amqp": patterns }));
        broker.restart();
        let (api, copy) = (Api::of(broker), Broker::start(2));
        import(&Api::of(&copy), export(&api));
        assert_refused(publish(&log_in(&copy, "app").await, "amq.topic", "b", None).await, 403, "topic 'b'");
        let peer = log_in(broker, "app").await;
        assert_refused(publish(&peer, "amq.topic", "b", None).await, 403, "topic 'b'");

        let topics = json!({ "/": { "amq.topic": { "write": "^b", "read": "" } } });
        assert_eq!(api.change_user("app", json!({ "topics": topics }))["topics"], topics);
        publish(&peer, "amq.topic", "b", None).await.unwrap();
        assert_refused(publish(&peer, "amq.topic", "a", None).await, 403, "topic 'a'");
        api.change_user("app", json!({ "topics": { "/": null } }));
        publish(&peer, "amq.topic", "a", None).await.unwrap();
    });
}

#[test]
fn a_look_ahead_works_in_a_permission_and_in_a_policy() {
    with_peers("", async |broker, guest| {
        let mut file = file_for("app", r"^(?!amq\.).*", json!([]));
        file["policies"] = json!([{ "name": "p", "pattern": r"^(?!keep\.).*", "definition": { "max-length": 1 } }]);
        assert_eq!(skipped(&import(&Api::of(broker), file)), NOTHING);
        let peer = log_in(broker, "app").await;
        for (queue, kept) in [("keep.all", 2), ("other", 1)] {
            peer.queue(queue, "").await;
            peer.publish("", queue, ["1", "2"]).await;
            assert_eq!(guest.count(queue).await, kept);
        }
        assert_refused(peer.queue_with("", Default::default(), "").await, 403, "configure access to queue 'amq.gen-");
    });
}

#[test]
fn a_permission_that_cannot_be_read_allows_nothing_even_to_a_user_who_had_more() {
    with_peers("", async |broker, _| {
        let api = Api::of(broker);
        import(&api, file_for("app", ".*", json!([])));
        let peer = log_in(broker, "app").await;
        let listed = skipped(&import(&api, file_for("app", ".*", json!([topic("app", "amq.topic", ".*", r"\Qa\E")]))));
        assert!(listed.len() == 1 && listed[0].starts_with(r#"the topic permission of "app""#), "{listed:#?}");
        assert_refused(publish(&peer, "amq.topic", "", None).await, 403, "write access to topic ''");

        let listed = skipped(&import(&api, file_for("app", "a*+a", json!([]))));
        assert!(listed.len() == 1 && listed[0].contains("possessive"), "{listed:#?}");
        assert_refused(publish(&peer, "amq.direct", "", None).await, 403, "write access to exchange");
    });
}

#[test]
fn an_administrator_that_a_file_demotes_has_only_the_files_rights() {
    let broker = Broker::start(2);
    let api = Api::of(&broker).add_administrator();
    api.add_user(json!({ "name": "app", "password": "secret", "admin": true }));
    import(&api, json!({ "users": [{ "name": "app", "password": "secret", "tags": [] }] }));
    let user = api.get("/api/users/app").ok();
    assert_eq!(json!([user["admin"], user["read"], user["write"], user["amqp"]]), json!([false, "-", "-", {}]));
}

#[test]
fn a_guest_with_another_password_gets_a_notice_too() {
    let broker = Broker::start(2);
    let report = import(&Api::of(&broker), file_for("guest", "", json!([])));
    assert!(report["notices"][0].as_str().unwrap().contains("the password that it had"), "{report}");
}

#[test]
fn an_import_says_that_it_brings_a_guest_administrator() {
    let broker = Broker::start(2);
    let outcome = Tool::start(&broker, "definitions import -").feed(EXPORT).finish();
    let said = format!("{:?}", outcome.stderr);
    assert!(outcome.code == Some(0) && said.contains("the administrator") && said.contains("well-known"), "{said}");
}

#[test]
fn a_permission_matches_the_bytes_of_a_name_or_is_listed() {
    with_peers("", async |broker, _| {
        for (pattern, name, listed) in [
            ("^.{1,3}$", "ééé", 0),
            ("^[^é]+$", "è", 0),
            (r"^\W+$", "é", 0),
            (r"^(?!\w)", "ê", 0),
            ("^a{ 2}$", "aa", 1),
        ] {
            assert_eq!(skipped(&import(&Api::of(broker), file_for("app", pattern, json!([])))).len(), listed);
            let declared = log_in(broker, "app").await.queue_with(name, QueueDeclareOptions::durable(), "").await;
            assert_refused(declared, 403, "configure access");
        }
    });
}
