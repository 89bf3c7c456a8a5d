//! The monitor role, and the lists that it may read.

use serde_json::{Value, json};

use super::commands::run;
use super::{column, export, import};
use crate::harness::{Broker, shard_counts};
use crate::http::Api;
use crate::tool::Tool;

#[test]
fn a_monitor_may_look_and_is_refused_every_change() {
    for shards in shard_counts() {
        let mut broker = Broker::start(shards);
        run(&broker, "user add m --monitor --password-stdin", "p");
        let (nobody, admin) = (Api::of(&broker), Api::of(&broker).add_administrator());
        admin.add_user(json!({ "name": "plain", "password": "p" }));
        broker.restart();
        let (monitor, before) = (nobody.as_user("m", "p"), export(&admin));
        for list in ["users", "policies", "virtual-hosts", "exchanges", "bindings"] {
            let path = format!("/api/{list}");
            assert_eq!(monitor.get(&path).ok(), admin.get(&path).ok());
            nobody.as_user("plain", "p").get(&path).refused(403, "not an administrator or a monitor");
            nobody.get(&path).refused(401, "needs a user");
            monitor.get(&format!("{path}?limit=many")).refused(400, "the parameter limit");
        }
        monitor.call("POST", "/api/lists/read", json!({ "list": "*" })).ok();
        nobody.call("POST", "/api/lists/read", json!({ "list": "*" })).refused(401, "needs a user");
        for (methods, path) in [
            ("POST", "users"),
            ("PATCH DELETE", "users/m"),
            ("PUT", "users/m/password"),
            ("GET POST", "definitions"),
            ("PUT DELETE", "policies"),
            ("POST DELETE", "virtual-hosts"),
            ("POST DELETE", "exchanges"),
            ("POST", "queues"),
            ("POST DELETE", "bindings"),
        ] {
            for method in methods.split(' ') {
                monitor.call(method, &format!("/api/{path}"), "{}").refused(403, "not an administrator");
            }
        }
        assert_eq!(export(&admin), before);
    }
}

#[test]
fn the_role_comes_from_definitions_and_from_rabbitmqs_tag_and_can_be_taken_away() {
    let broker = Broker::start(1);
    let api = Api::of(&broker);
    import(&api, json!({ "corecast_definitions": 1, "users": [{ "name": "a", "monitor": true }, { "name": "b" }] }));
    let report = import(&api, json!({ "users": [{ "name": "c", "tags": "management, monitoring" }] }));
    assert_eq!((column(&api, "/api/users", "monitor"), &report["skipped"]), (json!([true, false, true]), &json!([])));
    run(&broker, "user set a --no-monitor", "");
    run(&broker, "user set b --monitor", "");
    let table = Tool::start(&broker, "user list").succeeds();
    assert_eq!(Vec::from_iter(table.iter().map(|row| row.contains("monitor"))), [false, false, true, true]);
}

#[test]
fn users_are_paged_and_searched_and_the_command_lists_them_all() {
    let broker = Broker::with_config(1, r#"storage.sync = "1s""#);
    let (api, names) = (Api::of(&broker), Vec::from_iter((0..1003).map(|number| format!("User{number:04}"))));
    let users = Value::from_iter(names.iter().map(|name| json!({ "name": name })));
    import(&api, json!({ "corecast_definitions": 1, "users": users }));
    assert_eq!(column(&api, "/api/users", "name"), json!(names[..50]));
    let path = "/api/users?search=uSER100&offset=1&limit=1";
    assert_eq!((column(&api, path, "name"), &api.get(path).ok()["total"]), (json!(["User1001"]), &json!(3)));
    let table = Tool::start(&broker, "user list").succeeds();
    assert_eq!(Vec::from_iter(table[1..].iter().map(|row| &row[..8])), names);
}

#[test]
fn a_list_is_read_and_an_address_tried_against_it_even_while_half_typed() {
    let broker = Broker::start(1);
    let read = |question| Api::of(&broker).call("POST", "/api/lists/read", question).ok();
    let list = "ICE, quotes.*";
    let expected = json!({
        "read_as": "channels starting with ICE; subjects quotes.*",
        "channels": ["ICE"], "subjects": ["quotes.*"], "allows": null, "error": null,
    });
    assert_eq!((&read(json!({ "list": list })), &read(json!({ "list": list, "address": "" }))), (&expected, &expected));
    for (address, channel, allows) in [
        ("quotes.a", false, true),
        ("quotes.a.b", false, false),
        ("quotes.*", false, true),
        ("quotes.#", false, false),
        ("ICEa", false, false),
        ("ICEa", true, true),
        ("IC", true, false),
    ] {
        assert_eq!(
            read(json!({ "list": list, "address": address, "channel": channel }))["allows"],
            allows,
            "{address}"
        );
    }
    assert_eq!(read(json!({ "list": "*.#,a.b", "address": "*" }))["allows"], true);
    let bad_address = read(json!({ "list": list, "address": "quotes." }));
    assert!(bad_address["error"].is_string() && bad_address["allows"].is_null());
    assert_eq!(bad_address["read_as"], expected["read_as"]);
    assert!(read(json!({ "list": "a..b" }))["error"].as_str().unwrap().starts_with("item \"a..b\""));
}
