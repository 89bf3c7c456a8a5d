//! `/api/policies` and `corecast policy`.

use corecast::client::ErrorCode;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{column, commands};
use crate::clients::{declare, refusal_code, restart, store, with_brokers};
use crate::harness::{Broker, shard_counts};
use crate::http::Api;
use crate::tool::Tool;

const PATH: &str = "/api/policies";

fn path_of(item: &Value) -> String {
    format!("{PATH}?id={}", item["id"].as_str().unwrap())
}

#[test]
fn a_stored_policy_takes_effect_at_once_and_survives_a_kill() {
    with_brokers("", async |broker, client| {
        let api = Api::of(broker);
        declare(&client, "all", "orders").await;
        store(&client, "orders", ["a"]).await;
        let policy = json!({ "subjects": "orders", "max_messages": 1 });
        let item = api.call("PUT", PATH, &policy).ok();
        let id = &item["id"];
        let expected =
            json!({ "id": id, "source": "stored", "overridden": false, "scope": "orders.#", "policy": policy });
        assert_eq!(item, expected);
        assert_eq!(refusal_code(client.publish("orders", "b").persistent().await), ErrorCode::BACKLOG_FULL);
        assert!(broker.await_log("set the policy for orders").contains(r#"by="guest""#));

        let client = restart(broker).await;
        assert_eq!(api.get(PATH).ok(), json!({ "items": [item], "total": 1 }));
        assert_eq!(refusal_code(client.publish("orders", "b").persistent().await), ErrorCode::BACKLOG_FULL);
        assert_eq!(api.call("PUT", PATH, json!({ "subjects": "orders.#", "max_messages": 2 })).ok()["id"], *id);
        store(&client, "orders", ["b"]).await;
        assert_eq!(api.call("DELETE", &path_of(&item), "").status, 204);
        store(&client, "orders", ["c"]).await;
        broker.await_log("removed the policy for orders");
        broker.restart();
        assert_eq!(api.get(PATH).ok()["total"], 0);
    });
}

#[test]
fn a_patch_changes_only_its_keys_and_never_brings_back_a_policy_that_was_removed() {
    for shards in shard_counts() {
        let broker = Broker::start(shards);
        let api = Api::of(&broker);
        let path = path_of(&api.call("PATCH", PATH, json!({ "subjects": "a", "qos": 1, "ttl": "1s" })).ok());
        api.call("PATCH", PATH, json!({ "subjects": "a.#", "disabled": true })).ok();
        let changed = api.call("PATCH", &path, json!({ "qos": 2, "ttl": null })).ok();
        assert_eq!(changed["policy"], json!({ "subjects": "a.#", "disabled": true, "qos": 2 }));
        api.call("PATCH", &path, json!({ "subjects": "b" })).refused(400, "scope cannot be changed");
        api.call("PATCH", &path, json!({ "qos": 10 })).refused(400, "qos: ");
        assert_eq!(api.get(PATH).ok()["items"], json!([changed]));
        api.call("DELETE", &path, "").ok();
        api.call("PATCH", &path, json!({ "qos": 3 })).refused(404, "no policy has that ID");
    }
}

#[test]
fn the_config_files_policy_hides_a_stored_one_and_cannot_be_changed() {
    let mut broker = Broker::start(2);
    let (api, policy) = (Api::of(&broker), json!({ "subjects": "a.b", "ttl": "1s" }));
    api.call("PUT", PATH, &policy).ok();
    api.call("PUT", PATH, json!({ "queues": "^Work", "virtual_host": "/", "max_messages": 1 })).ok();
    broker.reconfigure(2, r#"policy = [{ subjects = "a.b", ttl = "2s" }]"#);
    broker.signal(Signal::HUP);
    broker.await_log("reloaded");
    assert_eq!(column(&api, PATH, "source"), json!(["config", "stored", "stored"]));
    assert_eq!(column(&api, PATH, "overridden"), json!([false, true, false]));
    assert_eq!(column(&api, "/api/policies?search=work", "scope"), json!([r#"the queues "^Work" in "/""#]));

    api.call("PUT", PATH, &policy).refused(409, "the config file has");
    api.call("DELETE", &path_of(&api.get(PATH).ok()["items"][0]), "").refused(409, "the config file has");
    commands::run(&broker, "policy remove --subjects a.b", "");
    Tool::start(&broker, "policy remove --subjects a.b").fails_with("the config file has");
    assert_eq!(column(&api, PATH, "overridden"), json!([false, false]));
}

#[test]
fn a_bad_policy_is_refused_and_changes_nothing() {
    let broker = Broker::start(1);
    let api = Api::of(&broker);
    let kept = api.call("PUT", PATH, json!({ "subjects": "a", "qos": 1 })).ok();
    for (policy, cause) in [
        (json!({}), "either subjects, channels or queues"),
        (json!({ "subjects": "a..b" }), "a..b"),
        (json!({ "queues": "(" }), "not a usable regular expression"),
        (json!({ "subjects": "a", "ttl": 5 }), "ttl: not a duration"),
        (json!({ "subjects": "a", "colour": 5 }), "unknown field `colour`"),
        (json!({ "channels": "ICE", "persistent": true }), "channels have no backlogs"),
    ] {
        api.call("PUT", PATH, policy).refused(400, cause);
    }
    api.call("DELETE", PATH, "").refused(400, "the parameter id is missing");
    api.call("DELETE", "/api/policies?id=a", "").refused(404, "no policy has that ID");
    assert_eq!(api.get(PATH).ok()["items"], json!([kept]));
}

#[test]
fn policies_are_managed_from_the_command_line() {
    for shards in shard_counts() {
        let broker = Broker::start(shards);
        let run = |args: &str| Tool::start(&broker, &format!("policy {args}"));
        let change = |args: &str| commands::run(&broker, &format!("policy {args}"), "").1;
        change("set --subjects orders persistent=true ttl=30s max_messages=5");
        change("set --subjects orders.# max_messages= dead_letter=dead.orders");
        assert_eq!(change("set --channels ICE latest=true"), "set the policy for the channels ICE: latest=true");
        change("set --queues ^a --virtual-host / max_bytes=1KiB");
        let table = run("list").succeeds();
        let cells = |row: &String| Vec::from_iter(row.split_whitespace()).join(" ");
        let expected = [
            "SCOPE SOURCE SETTINGS",
            "orders.# stored dead_letter=dead.orders persistent=true ttl=30s",
            "the channels ICE stored latest=true",
            r#"the queues "^a" in "/" stored max_bytes=1024"#,
        ];
        assert_eq!(Vec::from_iter(table.iter().map(cells)), expected);

        run("set --subjects orders ttl=soon").fails_with("not a duration");
        run("set --subjects orders tll=").fails_with("has no key \"tll\"");
        run("set --subjects a..b ttl=1s").fails_with("a..b");
        run("remove --queues ^a").fails_with("there is no policy");
        for usage in ["set ttl=1s", "set --subjects a", "set --subjects a ttl", "remove --subjects a --channels b"] {
            assert_eq!(run(usage).finish().code, Some(2), "{usage}");
        }
        assert_eq!(run("list").succeeds(), table);
        change("remove --subjects orders");
        change("remove --queues ^a --virtual-host /");
        let left = Value::from_iter(run("list --json").succeeds().iter().map(|line| line.parse::<Value>().unwrap()));
        assert_eq!(left, Api::of(&broker).get("/api/policies?search=ICE").ok()["items"]);
    }
}
