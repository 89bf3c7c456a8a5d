//! What RabbitMQ's policies and queue types do once they are imported. The counts are those of RabbitMQ 4.2.5.

use serde_json::{Value, json};

use super::{changes, column, export, import, skipped};
use crate::amqp::peer::*;
use crate::clients::eventually;
use crate::harness::Broker;
use crate::http::Api;

const QUORUM: &str = "x-queue-type=quorum";

fn policy(name: &str, pattern: &str, priority: i8, definition: Value) -> Value {
    typed_policy(name, pattern, priority, "queues", definition)
}

fn typed_policy(name: &str, pattern: &str, priority: i8, apply_to: &str, definition: Value) -> Value {
    json!({ "vhost": "/", "name": name, "pattern": pattern, "priority": priority, "apply-to": apply_to, "definition": definition })
}

#[track_caller]
fn import_whole(broker: &Broker, file: Value) {
    assert_eq!(skipped(&import(&Api::of(broker), file)), NOTHING);
}

/// Declares a queue, offers it 8 messages, and says how many it then has.
async fn kept_of_eight(peer: &Peer, queue: &str, arguments: &str) -> usize {
    peer.queue(queue, arguments).await;
    for _ in 0..8 {
        peer.offer("", queue, "m", persistent()).await;
    }
    peer.count(queue).await
}

#[test]
fn dead_letters_follow_a_policys_routing_key() {
    with_peers("", async |broker, peer| {
        let definition =
            json!({ "message-ttl": 1, "dead-letter-exchange": "amq.direct", "dead-letter-routing-key": "late" });
        import_whole(broker, json!({ "policies": [policy("retry", "^work$", 0, definition)] }));
        peer.queue("work", "").await;
        peer.queue("dead", "").await;
        peer.bind("dead", "amq.direct", "late").await;
        peer.publish("", "work", ["1", "2", "3"]).await;
        peer.await_count("dead", 3).await;
        assert_eq!(peer.get("dead").await.routing_key.as_str(), "late");
    });
}

#[test]
fn only_the_highest_policy_applies_also_after_a_restart_and_in_an_export() {
    with_peers("", async |broker, peer| {
        let policies = [
            policy("all", ".*", 0, json!({ "message-ttl": 0 })),
            policy("dead", "^dead$", 9, json!({ "max-length": 5 })),
        ];
        import_whole(broker, json!({ "policies": policies }));
        assert_eq!([kept_of_eight(&peer, "other", "").await, kept_of_eight(&peer, "dead", "").await], [0, 5]);
        assert_eq!(kept_of_eight(&Peer::after_restart(broker).await, "dead", "").await, 5);

        let copy = Broker::start(2);
        import_whole(&copy, export(&Api::of(broker)));
        let peer = Peer::connect(&copy).await;
        assert_eq!([kept_of_eight(&peer, "other", "").await, kept_of_eight(&peer, "dead", "").await], [0, 5]);
    });
}

#[test]
fn of_two_policies_with_one_priority_the_first_in_the_file_applies() {
    with_peers("", async |broker, peer| {
        let all = [("m", "^a", 2), ("z", "a$", 3), ("a", ".*", 4), ("b", "^a", 5)];
        let policies = all.map(|(name, pattern, limit)| policy(name, pattern, 0, json!({ "max-length": limit })));
        import(&Api::of(broker), json!({ "policies": policies }));
        for (queue, kept) in [("a", 2), ("ba", 3), ("b", 4)] {
            assert_eq!(kept_of_eight(&peer, queue, "").await, kept, "{queue}");
        }
    });
}

#[test]
fn a_policy_with_a_key_that_a_queues_type_lacks_is_passed_over_whole() {
    with_peers("", async |broker, peer| {
        let policies = [
            policy("limited", "^a", 5, json!({ "delivery-limit": 2, "max-length": 3 })),
            policy("lazy", "^l", 3, json!({ "queue-mode": "lazy" })),
            policy("low", ".*", 0, json!({ "max-length": 5 })),
        ];
        import(&Api::of(broker), json!({ "policies": policies }));
        for (queue, arguments, kept) in [("ac", "", 5), ("aq", QUORUM, 3), ("lc", "", 8), ("lq", QUORUM, 5)] {
            assert_eq!(kept_of_eight(&peer, queue, arguments).await, kept, "{queue}");
        }
    });
}

#[test]
fn a_policy_for_one_type_of_queue_applies_to_that_type() {
    with_peers("", async |broker, peer| {
        let policies = [
            typed_policy("quorum", "^b", 3, "quorum_queues", json!({ "max-length": 2 })),
            typed_policy("classic", "^b", 2, "classic_queues", json!({ "max-length": 4 })),
            policy("low", ".*", 0, json!({ "max-length": 1 })),
        ];
        import_whole(broker, json!({ "policies": policies }));
        assert_eq!([kept_of_eight(&peer, "bc", "").await, kept_of_eight(&peer, "bq", QUORUM).await], [4, 2]);
    });
}

#[test]
fn an_operator_policy_lowers_the_limit_of_a_queues_own_policy() {
    with_peers("", async |broker, peer| {
        let value = json!({ "pattern": "^o", "definition": { "max-length": 3 }, "priority": 0, "apply-to": "queues" });
        let parameters = [json!({ "component": "operator_policy", "vhost": "/", "name": "low", "value": value })];
        let policies = [policy("low", ".*", 0, json!({ "max-length": 5, "overflow": "reject-publish" }))];
        import_whole(broker, json!({ "policies": policies, "parameters": parameters }));
        assert_eq!([kept_of_eight(&peer, "o", "").await, kept_of_eight(&peer, "p", "").await], [3, 5]);
        assert!(!peer.offer("", "o", "m", persistent()).await);
    });
}

#[test]
fn policies_give_alternate_exchanges_expire_queues_and_bury_what_is_refused() {
    with_peers("", async |broker, peer| {
        peer.exchange("early", "direct").await;
        peer.queue("unused", "").await;
        let refusing =
            json!({ "max-length": 2, "overflow": "reject-publish-dlx", "dead-letter-exchange": "amq.fanout" });
        let policies = [
            typed_policy("ae", "^e", 0, "exchanges", json!({ "alternate-exchange": "amq.fanout" })),
            typed_policy("higher", "^exempt", 1, "all", json!({ "max-length": 1 })),
            policy("idle", "^unused", 0, json!({ "expires": 1 })),
            policy("refusing", "^full", 0, refusing),
        ];
        import_whole(broker, json!({ "policies": policies }));
        let is_gone = async || export(&Api::of(broker))["queues"] == json!([]);
        eventually("the unused queue has expired", is_gone).await;
        peer.queue("rest", "").await;
        peer.bind("rest", "amq.fanout", "").await;
        assert_eq!(kept_of_eight(&peer, "full", "").await, 2);
        peer.await_count("rest", 6).await;
        peer.exchange("events", "direct").await;
        peer.exchange("exempt", "direct").await;
        assert!(peer.is_routed("early", "k").await && peer.is_routed("events", "k").await);
        assert!(!peer.is_routed("exempt", "k").await);
        assert!(Peer::after_restart(broker).await.is_routed("events", "k").await);
    });
}

#[test]
fn no_lower_policy_trims_a_live_queue_whose_own_is_later_in_the_file_or_left_out() {
    with_peers("policy = [{ queues = '^configured', virtual_host = '/', priority = 1 }]", async |broker, peer| {
        for queue in ["roomy", "plugin", "configured", "other"] {
            kept_of_eight(&peer, queue, "").await;
        }
        let (api, low) = (Api::of(broker), policy("low", ".*", 0, json!({ "max-length": 1 })));
        let configured = policy("configured", "^configured", 1, json!({ "max-length": 9 }));
        let listed = skipped(&import(&api, json!({ "policies": [low, configured] })));
        assert!(listed.len() == 2 && listed[1].starts_with(r#"policy "low" in "/": it could drop"#), "{listed:#?}");
        assert_eq!(peer.count("configured").await, 8);

        let policies = [
            low,
            policy("roomy", "^roomy", 1, json!({ "max-length": 9 })),
            policy("plugin", "^plugin", 1, json!({ "max-length": 2, "x-unknown": true })),
        ];
        let listed = skipped(&import(&api, json!({ "policies": policies })));
        assert!(listed.len() == 1 && listed[0].contains("x-unknown"), "{listed:#?}");
        assert_eq!([peer.count("roomy").await, peer.count("plugin").await, peer.count("other").await], [8, 8, 1]);
    });
}

#[test]
fn a_policy_is_left_out_if_the_way_of_its_dead_letters_is() {
    with_peers("", async |broker, peer| {
        let mut file = json!({
            "policies": [policy("trim", "^work", 0, json!({ "max-length": 1, "dead-letter-exchange": "internal" }))],
            "queues": [{ "name": "dead" }, { "name": "own", "arguments": { "x-dead-letter-exchange": "internal" } }],
            "bindings": [{ "source": "internal", "destination": "dead", "destination_type": "queue" }],
        });
        let report = import(&Api::of(broker), &file);
        assert!(skipped(&report)[1].starts_with(r#"policy "trim" in "/": its dead letters need"#), "{report}");
        assert!(report["notices"][0].as_str().unwrap().contains(r#"queue "own""#), "{report}");
        assert_eq!(kept_of_eight(&peer, "work", "").await, 8);

        file["exchanges"] = json!([{ "name": "internal", "type": "fanout", "internal": true }]);
        import_whole(broker, file);
        peer.await_count("dead", 7).await;
    });
}

#[test]
fn a_policy_replaces_the_one_of_its_name_and_one_from_before_there_were_ranks() {
    let broker = Broker::start(2);
    let api = Api::of(&broker);
    import(
        &api,
        json!({ "corecast_definitions": 1, "policies": [{ "queues": ".*", "virtual_host": "/", "ttl": "1s" }] }),
    );
    let file =
        |name, pattern, priority| json!({ "policies": [policy(name, pattern, priority, json!({ "max-length": 1 }))] });
    for pattern in [".*", "^tmp"] {
        import_whole(&broker, file("trim", pattern, 1));
        let expected = json!({ "queues": pattern, "virtual_host": "/", "name": "trim", "rank": 1, "max_messages": 1 });
        assert_eq!(column(&api, "/api/policies", "policy"), json!([expected]));
    }
    let report = import(&api, file("lower", "^tmp", 0));
    assert!(changes(&report) == 0 && skipped(&report)[0].contains("always comes before"), "{report}");
}

#[test]
fn an_export_of_one_virtual_host_goes_into_that_host() {
    with_peers("", async |broker, peer| {
        kept_of_eight(&peer, "orders", "").await;
        let mut file = json!({
            "rabbit_version": "4.2.5", "rabbitmq_definition_format": "single_virtual_host",
            "metadata": { "description": "", "tags": [], "default_queue_type": "classic" },
            "description": "", "limits": [], "parameters": [],
            "policies": [{ "name": "trim", "pattern": ".*", "apply-to": "all", "definition": { "max-length": 2 } }],
            "exchanges": [{ "name": "events", "type": "fanout" }],
            "queues": [{ "name": "orders", "arguments": { "x-queue-type": "classic" } }],
            "bindings": [{ "source": "events", "destination": "orders", "destination_type": "queue" }],
        });
        Api::of(broker).call("POST", "/api/definitions", &file).refused(400, "original_vhost_name");
        file["original_vhost_name"] = json!("shop");
        import_whole(broker, file);
        let shop = Peer::open(&format!("amqp://{}/shop", broker.amqp)).await.unwrap();
        shop.publish("events", "", ["1", "2", "3"]).await;
        assert_eq!([shop.count("orders").await, peer.count("orders").await], [2, 8]);
        assert!(!peer.has_exchange("events").await);
    });
}

#[test]
fn a_queue_without_the_argument_has_its_hosts_default_type_whatever_the_files_type_says() {
    with_peers("", async |broker, peer| {
        peer.queue("older", "").await;
        let host = |name, kind| json!({ "name": name, "metadata": { "default_queue_type": kind } });
        let file = json!({
            "vhosts": [host("/", "quorum"), host("plain", "classic"), host("gone", "quorum")],
            "queues": [
                { "name": "exported", "type": "quorum", "arguments": { "x-queue-type": "quorum" } },
                { "name": "bare", "type": "classic" },
                { "name": "older" },
                { "name": "typed", "vhost": "plain", "type": "quorum" },
            ],
        });
        import_whole(broker, file.clone());
        let (peer, api) = (Peer::after_restart(broker).await, Api::of(broker));
        assert_eq!(changes(&import(&api, file)), 0);
        api.call("POST", "/api/queues", json!({ "name": "posted" })).ok();
        for queue in ["exported", "bare", "posted", "new"] {
            peer.queue(queue, "").await;
            peer.queue(queue, QUORUM).await;
        }
        peer.queue("older", "").await;
        for arguments in ["", "x-queue-type=classic"] {
            peer.queue_with("brief", QueueDeclareOptions::durable().auto_delete(), arguments).await.unwrap();
        }
        let plain = Peer::open(&format!("amqp://{}/plain", broker.amqp)).await.unwrap();
        plain.queue("typed", "x-queue-type=classic").await;

        api.call("DELETE", "/api/virtual-hosts?name=gone", "").ok();
        api.call("POST", "/api/virtual-hosts", json!({ "name": "gone" })).ok();
        let (exported, copy) = (export(&api), Broker::start(2));
        assert_eq!(exported["default_queue_types"], json!({ "/": "quorum" }));
        import_whole(&copy, exported.clone());
        assert_eq!(export(&Api::of(&copy)), exported);
    });
}

#[test]
fn importing_again_drops_nothing_that_both_the_old_and_the_new_policies_keep() {
    let limit = |name, pattern, priority, max: u32| policy(name, pattern, priority, json!({ "max-length": max }));
    let pair =
        |dead, high, all, low| json!({ "policies": [limit("dead", dead, high, 1000), limit("all", all, low, 1)] });
    let unranked = |pattern, max: u32, order: u8| json!({ "queues": pattern, "virtual_host": "/", "max_messages": max, "order": order });
    let with_operator = |overflow, max| {
        let own = policy("dead", "^dead$", 0, json!({ "max-length": max, "overflow": overflow }));
        let value = json!({ "pattern": ".*", "definition": { "max-length": max }, "apply-to": "queues" });
        json!({ "policies": [own], "parameters": [{ "component": "operator_policy", "vhost": "/", "name": "o", "value": value }] })
    };
    let histories = [
        vec![
            pair("^dead$", 20, ".*", 10),
            pair("^dead$", 2, ".*", 1),
            pair("^dead$", 20, ".*", 10),
            pair("^dead$", 2, "^.*", 1),
        ],
        vec![
            json!({ "corecast_definitions": 1, "policies": [unranked("^dead$", 1000, 0), unranked(".*", 1, 1)] }),
            pair("^dead$", 2, ".*", 1),
        ],
        vec![with_operator("drop-head", 1000), with_operator("reject-publish", 1), with_operator("drop-head", 1000)],
    ];
    for files in histories {
        with_peers("", async |broker, peer| {
            import_whole(broker, files[0].clone());
            assert_eq!(kept_of_eight(&peer, "dead", "").await, 8, "{}", files[0]);
            for file in &files[1..] {
                import_whole(broker, file.clone());
                assert_eq!(peer.count("dead").await, 8, "{file}");
            }
        });
    }
}

#[test]
fn a_policy_is_left_out_whole_if_a_key_that_decides_what_is_kept_cannot_be_carried_over() {
    with_peers("", async |broker, peer| {
        for (key, value, arguments, listed, kept) in [
            ("dead-letter-strategy", json!("at-least-once"), QUORUM, 1, 8),
            ("dead-letter-strategy", json!("at-most-once"), QUORUM, 0, 2),
            ("max-priority", json!(3), "", 1, 8),
        ] {
            let definition = json!({ "max-length": 2, "dead-letter-exchange": "amq.direct", key: value });
            let report = import(&Api::of(broker), json!({ "policies": [policy("p", "^q$", 0, definition)] }));
            assert_eq!(skipped(&report).iter().filter(|it| it.contains(key)).count(), listed, "{report}");
            assert_eq!(kept_of_eight(&peer, "q", arguments).await, kept, "{value}");
            peer.delete("q").await;
        }
    });
}

#[test]
fn a_policy_matches_the_bytes_of_a_name() {
    with_peers("", async |broker, peer| {
        import_whole(broker, json!({ "policies": [policy("p", "^u.$", 0, json!({ "max-length": 1 }))] }));
        assert_eq!([kept_of_eight(&peer, "ue", "").await, kept_of_eight(&peer, "ué", "").await], [1, 8]);
    });
}
