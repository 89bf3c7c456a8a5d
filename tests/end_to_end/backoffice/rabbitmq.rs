//! Importing RabbitMQ's definitions.

use serde_json::json;

use super::{changes, export, gets_in, import, skipped};
use crate::amqp::peer::*;
use crate::clients::with_brokers;
use crate::harness::Broker;
use crate::http::Api;

/// From `rabbitmqctl export_definitions`, with line breaks added. It leaves out the internal exchange `sorted`.
pub const EXPORT: &str = include_str!("rabbitmq-4.2.5.json");

#[test]
fn a_real_export_imports_with_its_passwords_routes_and_policies_and_the_rest_is_listed() {
    with_brokers("", async |broker, _| {
        let report = import(&Api::of(broker), format!("\u{feff}{}", EXPORT.replace('\n', "\r\n")));
        let changed =
            json!({ "users": 5, "virtual_hosts": 1, "policies": 2, "exchanges": 2, "queues": 3, "bindings": 2 });
        assert_eq!((&report["changed"], &report["guest_ended"]), (&changed, &json!(true)));
        let expected = [
            r#"virtual host "*""#,
            r#"the limits of virtual host "shop""#,
            r#"the password of user "legacy": its hash is MD5"#,
            r#"the limit "max-channels" of user "shop""#,
            r#"the permissions of user "watcher" in "*""#,
            "vhost-limits parameter",
            r#"exchange "amq.rabbitmq.log""#,
            r#"exchange "dice""#,
            "global parameter",
            r#"binding "audit.#""#,
            r#"binding "" from "sorted""#,
        ];
        let listed = skipped(&report);
        assert_eq!(listed.len(), expected.len(), "{listed:#?}");
        assert!(listed.iter().zip(expected).all(|(it, start)| it.starts_with(start)), "{listed:#?}");

        // Its hash is SHA-512, and the others' SHA-256.
        let api = Api::of(broker).as_user("ops", "ops-secret");
        let user = |name: &str| api.get(&format!("/api/users/{name}")).ok();
        assert_eq!(json!([user("ops")["read"], user("shop")["read"]]), json!(["0x01-0xff,*", "-"]));
        assert_eq!(json!([user("shop")["max_connections"], user("legacy")["has_password"]]), json!([5, false]));
        assert_eq!(user("watcher")["amqp"], json!({}));

        let open = async |login: &str| Peer::open(&format!("amqp://{login}@{}/shop", broker.amqp)).await;
        let (shop, ops) = (open("shop:shop-secret").await.unwrap(), open("ops:ops-secret").await.unwrap());
        assert!(open("watcher:watch").await.is_err());
        shop.queue("orders", "x-max-priority=5").await;
        shop.publish("events", "order.new", ["1", "2", "3"]).await;
        assert_eq!(ops.drain("orders").await, ["2", "3"], "the policy drops the oldest");
        assert_eq!(ops.count("history").await, 3, "the stream queue keeps them all");

        let before = export(&api);
        assert_eq!((changes(&import(&api, EXPORT)), export(&api)), (0, before));
    });
}

#[test]
fn a_file_in_the_older_spelling_imports_and_users_that_exist_keep_their_lists() {
    let broker = Broker::start(2);
    let api = Api::of(&broker).add_administrator();
    for name in ["feed", "weak", "listed"] {
        api.add_user(json!({ "name": name, "password": "old", "read": "quotes" }));
    }
    let permission = |user: &str| json!({ "user": user, "vhost": "/", "configure": "", "write": "^a", "read": ".*" });
    let file = json!({
        "rabbit_version": "3.7.28",
        "users": [
            { "name": "feed", "password": "plain", "tags": "" },
            { "name": "weak", "password_hash": "1O4+8yuZ5qS6uv+IdKEjHhxCgCY=", "hashing_algorithm": null, "tags": "" },
            { "name": "boss", "password_hash": "kI3GCqW5JLMJa4iX1lo7X4D6XbYqlLgxIs30+P6tENUV2POR",
              "tags": "management, administrator", "limits": [] },
            { "name": "barred", "password": "p", "limits": { "max-connections": 0 } },
        ],
        "permissions": [permission("feed"), permission("listed"), permission("unknown")],
        "parameters": [{ "component": "shovel", "vhost": "/", "name": "s", "value": { "src-uri": "amqp://a:hunter2@b" } }],
        "queues": [{ "name": "q", "vhost": "/", "durable": true, "auto_delete": false, "arguments": [] }],
        "exchanges": [{ "name": "amq.direct", "vhost": "/", "type": "direct", "durable": true, "arguments": {} }],
    });
    let report = import(&api, &file);
    assert_eq!((changes(&report), skipped(&report).len()), (5, 3), "{report}");
    assert!(!report.to_string().contains("hunter2"));
    for (name, password) in [("feed", "plain"), ("weak", "old"), ("listed", "old"), ("boss", "test12")] {
        assert!(gets_in(&broker, name, password), "{name}");
    }
    assert!(!gets_in(&broker, "barred", "p"));
    for name in ["feed", "listed"] {
        let user = api.as_user("boss", "test12").get(&format!("/api/users/{name}")).ok();
        assert_eq!(json!([user["read"], user["amqp"]["/"]["write"]]), json!(["quotes", "^a"]));
    }
    assert_eq!(changes(&import(&api, &file)), 0);
}
