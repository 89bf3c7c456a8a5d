//! Export and import, in corecast's own format.

use std::fs;

use lapin::types::{AMQPValue, FieldTable};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{changes, export, gets_in, import, skipped};
use crate::amqp::peer::*;
use crate::clients::{store, with_brokers};
use crate::harness::{BAD_SETTINGS, Broker, corecast, shard_counts};
use crate::http::Api;

fn file(mut parts: Value) -> Value {
    parts["corecast_definitions"] = json!(1);
    parts
}

fn binding(source: &str, key: &str, queue: &str) -> Value {
    json!({ "source": source, "routing_key": key, "destination": queue, "destination_type": "queue" })
}

#[test]
fn an_export_imports_into_an_empty_broker_as_the_same_and_into_its_own_as_no_change() {
    let config =
        "virtual_hosts = ['shop']\npolicy = [{ subjects = 'z', ttl = '90s' }, { queues = 'a', max_bytes = '1 MiB' }]";
    with_brokers(config, async |broker, _| {
        let api = Api::of(broker);
        let everything = json!({ "*": { "configure": ".*", "write": ".*", "read": ".*" } });
        api.add_user(json!({ "name": "app", "password": "p", "read": "ticks", "amqp": everything }));
        let peer = Peer::open(&format!("amqp://app:p@{}/%2F", broker.amqp)).await.unwrap();
        for (queue, arguments) in [("work", "x-max-priority=5 x-dead-letter-exchange=events"), ("feed", "")] {
            peer.queue(queue, arguments).await;
        }
        peer.queue_with("", QueueDeclareOptions::durable(), "").await.unwrap();
        peer.queue_with("transient", Default::default(), "").await.unwrap();
        peer.exchange("events", "topic").await;
        peer.exchange_with("fleeting", "fanout", Default::default(), "").await.unwrap();
        for (queue, exchange) in [("work", "events"), ("transient", "events"), ("work", "fleeting")] {
            peer.bind(queue, exchange, "a.#").await;
        }
        peer.bind("feed", "amq.subjects", "ticks.#").await;
        let mut odd = FieldTable::default();
        odd.insert("narrow".into(), AMQPValue::ShortInt(3));
        odd.insert("time".into(), AMQPValue::Timestamp(7));
        peer.queue_bind("work".into(), "amq.headers".into(), "".into(), Default::default(), odd).await.unwrap();
        peer.exchange_bind("events".into(), "amq.fanout".into(), "".into(), Default::default(), table(""))
            .await
            .unwrap();

        let exported = export(&api);
        let count = |key: &str| exported[key].as_array().unwrap().len();
        assert_eq!(
            ["users", "virtual_hosts", "policies", "exchanges", "queues", "bindings"].map(count),
            [1, 2, 2, 1, 3, 4]
        );
        assert_eq!(exported["bindings"][2]["user"], "app");
        let again = import(&api, &exported);
        assert_eq!((changes(&again), skipped(&again)), (0, vec![]));

        let mut other = Broker::start(3);
        let report = import(&Api::of(&other), &exported);
        assert_eq!((changes(&report), skipped(&report)), (12, vec![]));
        other.reconfigure(2, "");
        other.restart();
        assert_eq!(export(&Api::of(&other)), exported);
        assert_eq!(changes(&import(&Api::of(&other), &exported)), 0);

        let peer = Peer::open(&format!("amqp://app:p@{}/%2F", other.amqp)).await.unwrap();
        peer.publish("amq.fanout", "a.b", ["routed"]).await;
        store(&crate::clients::connect(&other).await, "ticks.a", ["bridged"]).await;
        assert_eq!([body(&peer.await_get("work").await), body(&peer.await_get("feed").await)], ["routed", "bridged"]);
    });
}

#[test]
fn the_policy_that_wins_a_tie_in_the_config_file_still_wins_after_an_export_and_an_import() {
    let config = "policy = [
        { queues = 'b', max_messages = 1 }, { queues = 'a', max_messages = 2 },
        { subjects = 'x.*', disabled = true }, { subjects = '*.y', disabled = false },
    ]";
    with_brokers(config, async |broker, _| {
        let (exported, copy) = (export(&Api::of(broker)), Broker::start(2));
        let again = import(&Api::of(broker), &exported);
        assert_eq!((changes(&again), skipped(&again)), (0, vec![]));
        import(&Api::of(&copy), &exported);
        assert_eq!(export(&Api::of(&copy)), exported);
        for broker in [&*broker, &copy] {
            let peer = Peer::connect(broker).await;
            peer.queue("ab", "").await;
            peer.publish("", "ab", ["1", "2"]).await;
            assert!(!peer.offer("", "ab", "3", persistent()).await);
            Api::of(broker).call("POST", "/api/publish", json!({ "subject": "x.y", "payload": "m" })).ok();
        }
    });
}

#[test]
fn what_a_client_could_not_declare_is_listed_and_the_rest_is_imported() {
    let broker = Broker::with_config(2, "policy = [{ subjects = 'a', qos = 1 }]");
    let api = Api::of(&broker).add_administrator();
    import(&api, file(json!({ "queues": [{ "name": "old" }], "exchanges": [{ "name": "x", "type": "topic" }] })));
    let with = |mut entry: Value, key: &str, value: Value| {
        entry[key] = value;
        entry
    };
    let report = import(
        &api,
        file(json!({
            "users": [{ "name": "admin" }],
            "policies": [{ "subjects": "a", "qos": 2 }],
            "exchanges": [{ "name": "x", "type": "direct" }, { "name": "amq.mine", "type": "direct" }],
            "queues": [
                { "name": "new" },
                { "name": "old", "arguments": { "x-max-length": 1 } },
                { "name": "bad", "arguments": { "x-message-ttl": -1 } },
                { "name": "lost", "vhost": "nowhere" },
                { "name": "n".repeat(256) },
            ],
            "bindings": [
                binding("x", "k", "new"),
                binding("x", "k", "bad"),
                binding("amq.subjects", "a..b", "new"),
                with(binding("amq.headers", "", "new"), "arguments", json!({ "x-match": "some" })),
                with(binding("amq.subjects", "a", "x"), "destination_type", json!("exchange")),
                with(binding("x", "k", "old"), "user", json!("admin")),
            ],
        })),
    );
    let causes = [
        "reserved prefix",
        "invalid arg 'x-message-ttl'",
        "1 to 255 bytes",
        "inequivalent arg 'type'",
        "inequivalent arg 'x-max-length'",
        "no virtual host \"nowhere\"",
        "no queue \"bad\"",
        "binding \"a..b\"",
        "Invalid x-match",
        "cannot be bound to an exchange",
        "only a binding to a bridge has a user",
        "the config file has another",
        "last administrator",
    ];
    let listed = skipped(&report);
    assert!(
        listed.len() == causes.len() && listed.iter().zip(causes).all(|(it, cause)| it.contains(cause)),
        "{listed:#?}"
    );
    assert_eq!((changes(&report), &report["changed"]["queues"]), (2, &json!(1)));
}

#[test]
fn a_malformed_file_changes_nothing_and_only_an_administrator_may_send_one() {
    let broker = Broker::start(1);
    let (nobody, api) = (Api::of(&broker), Api::of(&broker).add_administrator());
    api.add_user(json!({ "name": "plain", "password": "p" }));
    let before = export(&api);
    let good = file(json!({ "virtual_hosts": ["new"], "queues": [{ "name": "q" }] }));
    for (key, value, cause) in [
        ("bindings", json!([{ "source": "x" }]), "bindings[0]: missing field"),
        ("users", json!([{ "name": "a", "password_hash": "hunter2" }]), "users[0].password_hash: the password hash"),
        ("policies", json!([{ "subjects": "a", "qos": 10 }]), "from 0 to 9"),
    ] {
        let mut bad = good.clone();
        bad[key] = value;
        assert!(!api.call("POST", "/api/definitions", bad).refused(400, cause).contains("hunter2"));
    }
    for method in ["GET", "POST"] {
        nobody.call(method, "/api/definitions", &good).refused(401, "password");
        nobody.as_user("plain", "p").call(method, "/api/definitions", &good).refused(403, "not an administrator");
    }
    assert_eq!(export(&api), before);
}

#[test]
fn an_import_that_meets_the_limit_says_so_and_a_second_does_the_rest() {
    for shards in shard_counts() {
        let mut broker = Broker::with_config(shards, "limits.definitions = '20 KiB'");
        let (api, names) = (Api::of(&broker), || (0..500).map(|number| format!("q{number}")));
        let many = file(json!({
            "queues": Value::from_iter(names().map(|name| json!({ "name": name }))),
            "bindings": Value::from_iter(names().map(|name| binding("amq.direct", &name, &name))),
        }));
        api.call("POST", "/api/definitions", &many).refused(409, "stopped part way");
        broker.reconfigure(shards, "");
        broker.restart();
        let report = import(&api, &many);
        assert!(report["unchanged"].as_u64() > Some(0), "{report}");
        assert_eq!(changes(&report) + report["unchanged"].as_u64().unwrap(), 1000);
        assert_eq!(export(&api)["bindings"].as_array().unwrap().len(), 500);
    }
}

#[test]
fn an_import_that_meets_the_limit_among_its_policies_leaves_the_old_ones_with_their_limits() {
    let broker = Broker::with_config(2, "limits.definitions = '8 KiB'");
    let api = Api::of(&broker);
    let policies = |count: u32, max: u32| {
        let policy = |number| json!({ "subjects": format!("s{number}"), "max_messages": max });
        file(json!({ "policies": Value::from_iter((0..count).map(policy)) }))
    };
    assert_eq!(changes(&import(&api, policies(3, 5))), 3);
    let before = export(&api);

    api.call("POST", "/api/definitions", policies(500, 7)).refused(409, "stopped part way");
    assert_eq!(export(&api), before);
}

#[test]
fn a_file_is_imported_at_start_and_a_bad_one_fails_the_check_and_the_start() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("definitions.json");
    let check = || corecast().args(["serve", "--check"]).env("CORECAST_DEFINITIONS", &path).output().unwrap();
    assert!(String::from_utf8_lossy(&check().stderr).contains("cannot be read"));
    fs::write(&path, super::rabbitmq::EXPORT).unwrap();
    assert!(check().status.success() && String::from_utf8_lossy(&check().stderr).contains("MD5"));

    for shards in shard_counts() {
        fs::write(&path, super::rabbitmq::EXPORT).unwrap();
        let mut broker = Broker::with_config(shards, &format!("definitions = {path:?}"));
        assert!(gets_in(&broker, "shop", "shop-secret"));
        broker.respawn();
        assert!(broker.await_log("imported definitions").contains("0 user(s), 0 virtual host(s), 0 policy(ies)"));

        fs::write(&path, r#"{"users": [{}]}"#).unwrap();
        assert!(broker.refusal(BAD_SETTINGS).contains("users[0]: missing field `name`"));
        assert_eq!(check().status.code(), Some(BAD_SETTINGS));
    }
}
