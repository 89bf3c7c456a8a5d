//! Virtual hosts, exchanges, queues and bindings over HTTP.

use serde_json::{Value, json};

use super::{column, export};
use crate::amqp::peer::{Peer, QueueDeclareOptions, with_peers};
use crate::clients::{store, with_brokers};
use crate::harness::Broker;
use crate::http::{ADMIN, Answer, Api};

fn post(api: &Api, what: &str, body: Value) -> Answer {
    api.call("POST", &format!("/api/{what}"), body)
}

fn delete(api: &Api, what: &str) -> Answer {
    api.call("DELETE", &format!("/api/{what}"), "")
}

fn unbind(api: &Api, binding: &Value) -> Answer {
    delete(api, &format!("bindings?id={}", binding["id"].as_str().unwrap()))
}

fn binding(source: &str, kind: &str, destination: &str, key: &str) -> Value {
    json!({ "source": source, "destination_type": kind, "destination": destination, "routing_key": key })
}

#[test]
fn what_is_made_routes_at_once_survives_a_kill_and_can_be_deleted() {
    with_peers("", async |broker, peer| {
        let api = Api::of(broker);
        post(&api, "exchanges", json!({ "name": "in/ü", "type": "topic", "arguments": { "note": 1 } })).ok();
        post(&api, "exchanges", json!({ "name": "brief", "type": "fanout", "durable": false })).ok();
        assert_eq!(post(&api, "queues", json!({ "name": "q", "arguments": { "x-max-length": 1 } })).status, 201);
        let made = post(&api, "bindings", binding("in/ü", "queue", "q", "a.*")).ok();
        post(&api, "bindings", binding("brief", "exchange", "in/ü", "")).ok();
        peer.publish("brief", "a.b", ["old", "new"]).await;
        assert_eq!(peer.drain("q").await, ["new"]);
        for line in ["added exchange", "added queue", "added binding"] {
            assert!(broker.await_log(line).contains(r#"by="guest""#));
        }

        let peer = Peer::after_restart(broker).await;
        let exchange = json!({
            "virtual_host": "/", "name": "in/ü", "type": "topic", "durable": true, "auto_delete": false,
            "internal": false, "built_in": false, "arguments": { "note": 1 }, "bindings": 1,
        });
        assert_eq!(
            api.get("/api/exchanges?virtual_host=%2F&offset=7").ok(),
            json!({ "items": [exchange], "total": 8 })
        );
        let expected = json!({
            "id": made["id"], "virtual_host": "/", "source": "in/ü", "destination": "q", "destination_type": "queue",
            "routing_key": "a.*", "arguments": {},
        });
        assert_eq!((&made, &api.get("/api/bindings").ok()["items"]), (&expected, &json!([expected])));
        assert!(peer.is_routed("in/ü", "a.b").await);
        assert_eq!(unbind(&api, &made).status, 204);
        assert!(!peer.is_routed("in/ü", "a.b").await);
        assert_eq!(delete(&api, "exchanges?virtual_host=/&name=in%2F%C3%BC").status, 204);
        broker.await_log("removed binding");
        broker.await_log("removed exchange");
        assert!(!Peer::after_restart(broker).await.has_exchange("in/ü").await);
    });
}

#[test]
fn clients_bindings_are_sorted_filtered_and_told_apart_by_their_arguments() {
    with_peers("", async |broker, peer| {
        let api = Api::of(broker);
        for queue in ["z", "y"] {
            peer.queue(queue, "").await;
            peer.bind(queue, "amq.topic", "Key").await;
        }
        for arguments in ["a=1", "a=2"] {
            peer.bind_with("z", "amq.headers", "", arguments).await.unwrap();
        }
        let to = |query| column(&api, &format!("/api/bindings?{query}"), "destination");
        assert_eq!(to("virtual_host=&source=&destination="), json!(["z", "z", "y", "z"]));
        assert_eq!([to("source=amq.topic"), to("search=kEY")], [json!(["y", "z"]), json!(["y", "z"])]);
        assert_eq!([to("destination=y"), to("virtual_host=none")], [json!(["y"]), json!([])]);
        unbind(&api, &api.get("/api/bindings").ok()["items"][1]).ok();
        assert_eq!(column(&api, "/api/bindings?source=amq.headers", "arguments"), json!([{ "a": 1 }]));

        let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
        peer.queue_with("own", exclusive, "").await.unwrap();
        post(&api, "bindings", binding("amq.topic", "queue", "own", "")).refused(409, "exclusive");
    });
}

#[test]
fn a_binding_to_a_bridge_is_its_makers_and_is_listed_once() {
    with_brokers("", async |broker, client| {
        let (guest, feed) = (Api::of(broker), binding("amq.subjects", "queue", "q", "ticks.#"));
        post(&guest, "queues", json!({ "name": "q" })).ok();
        let made = post(&guest, "bindings", feed.clone()).ok();
        store(&client, "ticks.a", ["tick"]).await;
        let api = guest.add_administrator();
        assert_eq!(post(&api, "bindings", feed).ok(), made);
        assert_eq!(export(&api)["bindings"][0]["user"], ADMIN.0);
        assert_eq!(api.get("/api/bindings").ok()["items"], json!([made]));
        assert_eq!(column(&api, "/api/exchanges?search=subjects", "bindings"), json!([1]));
        let peer = Peer::open(&format!("amqp://{}:{}@{}/%2f", ADMIN.0, ADMIN.1, broker.amqp)).await.unwrap();
        assert_eq!(peer.await_get("q").await.data, b"tick");

        api.change_user(ADMIN.0, json!({ "read": "ticks" }));
        post(&api, "bindings", binding("amq.subjects", "queue", "q", "#")).refused(403, "may not collect");
        unbind(&api, &made).ok();
        assert_eq!(export(&api)["bindings"], json!([]));
    });
}

#[test]
fn a_virtual_host_opens_at_once_and_goes_only_when_it_is_empty() {
    with_brokers(r#"virtual_hosts = ["staging"]"#, async |broker, _| {
        let (api, url) = (Api::of(broker), format!("amqp://{}/shop", broker.amqp));
        let made = post(&api, "virtual-hosts", json!({ "name": "shop" })).ok();
        assert_eq!(made, json!({ "name": "shop", "source": "stored", "exchanges": 0, "queues": 0 }));
        Peer::open(&url).await.unwrap().queue("q", "").await;
        post(&api, "exchanges", json!({ "virtual_host": "shop", "name": "x", "type": "direct" })).ok();
        let mut link = binding("amq.topic", "exchange", "amq.fanout", "");
        link["virtual_host"] = json!("shop");
        let link = post(&api, "bindings", link).ok();

        broker.restart();
        assert_eq!(column(&api, "/api/virtual-hosts", "source"), json!(["built-in", "stored", "config"]));
        assert_eq!(column(&api, "/api/virtual-hosts", "queues"), json!([0, 1, 0]));
        assert_eq!(api.get("/api/exchanges?virtual_host=shop").ok()["total"], 6);
        delete(&api, "virtual-hosts?name=shop").refused(409, "1 exchange(s) and 1 queue(s); delete them first");
        Peer::open(&url).await.unwrap().delete("q").await;
        delete(&api, "exchanges?virtual_host=shop&name=x").ok();
        delete(&api, "virtual-hosts?name=shop").refused(409, "still has bindings");
        unbind(&api, &link).ok();
        assert_eq!(delete(&api, "virtual-hosts?name=shop").status, 204);
        assert!(Peer::open(&url).await.is_err());
        broker.await_log("removed virtual host \"shop\"");
        delete(&api, "virtual-hosts?name=staging").refused(409, "in the config file");
    });
}

#[test]
fn a_bad_request_is_refused_with_its_reason_and_changes_nothing() {
    let broker = Broker::start(2);
    let api = Api::of(&broker);
    post(&api, "exchanges", json!({ "name": "x", "type": "topic" })).ok();
    post(&api, "queues", json!({ "name": "q" })).ok();
    post(&api, "bindings", binding("x", "queue", "q", "k")).ok();
    let before = export(&api);
    for (what, body, status, cause) in [
        ("virtual-hosts", json!({ "name": "" }), 400, "1 to 255 bytes"),
        ("virtual-hosts", json!({ "name": "*" }), 400, "stands for every host"),
        ("virtual-hosts", json!({ "name": "/" }), 409, "there already"),
        ("exchanges", json!({ "name": "x", "type": "direct" }), 409, "there already"),
        ("exchanges", json!({ "name": "amq.topic", "type": "topic" }), 409, "there already"),
        ("exchanges", json!({ "name": "amq.new", "type": "topic" }), 400, "reserved prefix"),
        ("exchanges", json!({ "name": "y", "type": "dice" }), 400, "use direct, fanout"),
        ("exchanges", json!({ "name": "y", "type": "topic", "vhost": "a" }), 400, "unknown field `vhost`"),
        ("exchanges", json!({ "name": "y", "type": "topic", "virtual_host": "a" }), 404, "no virtual host"),
        ("queues", json!({ "name": "q" }), 409, "there already"),
        ("queues", json!({ "name": "" }), 400, "1 to 255 bytes"),
        ("queues", json!({ "name": "amq.gen-a" }), 400, "reserved prefix"),
        ("queues", json!({ "name": "r", "arguments": { "x-max-length": -1 } }), 400, "x-max-length"),
        ("queues", json!({ "name": "r", "virtual_host": "a" }), 404, "no virtual host"),
        ("bindings", binding("x", "queue", "q", "k"), 409, "there already"),
        ("bindings", binding("y", "queue", "q", ""), 404, "no exchange \"y\""),
        ("bindings", binding("x", "queue", "r", ""), 404, "no queue \"r\""),
        ("bindings", binding("x", "exchange", "q", ""), 404, "no exchange \"q\""),
        ("bindings", binding("x", "topic", "q", ""), 400, "destination_type"),
        ("bindings", binding("x", "queue", "q", &"k".repeat(256)), 400, "255 bytes"),
        ("bindings", binding("amq.subjects", "exchange", "x", "a"), 400, "cannot be bound to an exchange"),
        ("bindings", binding("amq.subjects", "queue", "q", "a..b"), 400, "a..b"),
    ] {
        post(&api, what, body).refused(status, cause);
    }
    for (what, status, cause) in [
        ("virtual-hosts", 400, "the parameter name is missing"),
        ("virtual-hosts?name=/", 409, "built in"),
        ("virtual-hosts?name=a", 404, "no virtual host"),
        ("exchanges?name=x", 400, "the parameter virtual_host is missing"),
        ("exchanges?virtual_host=/&name=amq.topic", 409, "built in"),
        ("exchanges?virtual_host=/&name=y", 404, "no exchange"),
        ("bindings?id=a", 404, "no binding has that ID"),
    ] {
        delete(&api, what).refused(status, cause);
    }
    assert_eq!(export(&api), before);
}
