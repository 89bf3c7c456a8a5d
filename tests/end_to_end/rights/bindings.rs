//! What becomes of bindings to the bridge when their makers go.

use serde_json::{Value, json};

use super::{PASSWORD, Site, with_sites};
use crate::amqp::peer::{Peer, QueueDeclareOptions};
use crate::clients::{store, with_brokers};
use crate::http::{ADMIN, Api};

async fn open(site: &Site<'_>, (name, password): (&str, &str)) -> Peer {
    Peer::open(&format!("amqp://{name}:{password}@{}/%2f", site.broker.amqp)).await.unwrap()
}

fn makers(api: &Api) -> Value {
    api.get("/api/definitions").ok()["bindings"].as_array().unwrap().iter().map(|it| it["user"].clone()).collect()
}

fn bind(api: &Api, queue: &str) {
    api.call("POST", "/api/queues", json!({ "name": queue })).ok();
    let key = format!("{queue}.#");
    let binding =
        json!({ "source": "amq.subjects", "destination": queue, "destination_type": "queue", "routing_key": key });
    api.call("POST", "/api/bindings", binding).ok();
}

#[test]
fn a_removed_users_binding_goes_even_if_another_has_made_the_same() {
    with_sites("", async |site| {
        let rights = json!({ "read": "*", "amqp": { "/": { "configure": ".*", "write": ".*" } } });
        for name in ["alice", "bob"] {
            site.add(name, rights.clone());
            let peer = open(site, (name, PASSWORD)).await;
            peer.queue("q", "").await;
            peer.bind("q", "amq.subjects", "feeds.#").await;
        }
        site.api.call("DELETE", "/api/users/bob", "").ok();
        site.restart().await;
        assert_eq!(makers(&site.api), json!(["alice"]));
        site.add("bob", rights);
        store(&site.admin, "feeds.a", ["for alice"]).await;
        site.api.call("DELETE", "/api/users/alice", "").ok();
        assert_eq!(site.admin.publish("feeds.a", "for nobody").persistent().await.unwrap().backlogs, 0);
    });
}

#[test]
fn an_administrators_binding_collects_on_whatever_becomes_of_the_account() {
    with_sites("", async |site| {
        let fates = [
            ("removed", "DELETE", json!({})),
            ("disabled", "PATCH", json!({ "disabled": true })),
            ("demoted", "PATCH", json!({ "admin": false, "monitor": true })),
            ("client", "PATCH", json!({ "admin": false })),
        ];
        for (name, method, change) in &fates {
            site.add(name, json!({ "admin": true }));
            bind(&site.api.as_user(name, PASSWORD), name);
            open(site, (name, PASSWORD)).await.bind(name, "amq.subjects", "amqp.#").await;
            site.api.call(method, &format!("/api/users/{name}"), change).ok();
            store(&site.admin, &format!("{name}.a"), ["at once"]).await;
            assert_eq!(open(site, ADMIN).await.await_get(name).await.data, b"at once");
        }
        site.restart().await;
        assert_eq!(makers(&site.api), Value::from_iter([":administrators"; 8]));
        let export = site.api.get("/api/definitions").ok();
        assert_eq!(site.api.call("POST", "/api/definitions", export).ok()["skipped"], json!([]));
        assert_eq!(site.admin.publish("amqp.a", "").persistent().await.unwrap().backlogs, 4);
    });
}

#[test]
fn guests_binding_outlives_a_user_that_takes_its_name() {
    with_brokers("", async |broker, client| {
        let api = Api::of(broker);
        bind(&api, "ticks");
        api.add_user(json!({ "name": "guest", "password": "p" }));
        api.call("DELETE", "/api/users/guest", "").ok();
        store(&client, "ticks.a", ["tick"]).await;
        assert_eq!(Peer::connect(broker).await.await_get("ticks").await.data, b"tick");
    });
}

#[test]
fn an_administrator_gets_nothing_through_its_bindings_that_it_may_no_longer_read() {
    with_sites("", async |site| {
        let reads = |pattern| json!({ "admin": false, "amqp": { "/": { "read": pattern } } });
        let changes = [
            ("narrowed", json!({ "read": "public.#" })),
            ("reader", reads("^reader$")),
            ("sexton", reads("^graves$")),
            ("paused", json!({ "disabled": true, "read": "-" })),
        ];
        for (name, change) in changes {
            site.add(name, json!({ "admin": true }));
            let peer = open(site, (name, PASSWORD)).await;
            peer.queue("graves", "").await;
            peer.bind("graves", "amq.fanout", "").await;
            peer.queue(name, "x-dead-letter-exchange=amq.fanout").await;
            peer.bind(name, "amq.subjects", "secret.#").await;
            site.api.change_user(name, change);
            assert_eq!(site.admin.publish("secret.x", "").persistent().await.unwrap().backlogs, 0, "{name}");
        }
    });
}

#[test]
fn the_bindings_of_an_administrators_private_queues_stay_its_own() {
    with_sites("", async |site| {
        site.add("a1", json!({ "admin": true }));
        let (peer, plain) = (open(site, ("a1", PASSWORD)).await, QueueDeclareOptions::default());
        let (exclusive, durable) = (QueueDeclareOptions { exclusive: true, ..plain }, QueueDeclareOptions::durable());
        for (name, options) in [("", exclusive), ("", durable), ("own", exclusive), ("brief", durable.auto_delete())] {
            let queue = peer.queue_declare(name.into(), options, Default::default()).await.unwrap();
            peer.bind(queue.name().as_str(), "amq.subjects", "secret.#").await;
        }
        assert_eq!(site.admin.publish("secret.x", "").persistent().await.unwrap().backlogs, 4);
        site.api.change_user("a1", json!({ "admin": false, "read": "-" }));
        assert_eq!(site.admin.publish("secret.x", "").persistent().await.unwrap().backlogs, 0);
    });
}
