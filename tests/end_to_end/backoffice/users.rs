//! `/api/users`, and who may use it.

use std::io::{Read, Write};
use std::thread;

use serde_json::json;

use super::gets_in;
use crate::harness::{Broker, shard_counts};
use crate::http::{ADMIN, Answer, Api};

#[test]
fn a_user_is_added_shown_changed_and_removed_and_each_change_is_logged_without_secrets() {
    for shards in shard_counts() {
        let mut broker = Broker::start(shards);
        let api = Api::of(&broker).add_administrator();
        let added = api.add_user(json!({ "name": "a/ü", "password": "first-secret", "read": "ICE, ICE.A" }));
        let server_named = json!({ "configure": r"^amq\.gen-", "write": r"^amq\.gen-", "read": r"^amq\.gen-" });
        let expected = json!({
            "name": "a/ü", "admin": false, "monitor": false, "disabled": false, "has_password": true,
            "max_connections": null, "manage_streams": false,
            "read": "ICE,ICE.A", "read_as": "channels starting with ICE; subject ICE.A and all beneath it",
            "write": "-", "write_as": "nothing", "amqp": { "/": server_named }, "topics": {},
        });
        let (name, path) = ("a%2F%C3%BC", "/api/users/a%2F%C3%BC");
        assert_eq!(added, expected);
        assert_eq!((&api.get(path).ok(), &api.get("/api/users").ok()["items"][0]), (&expected, &expected));

        let fields = json!({ "write": "*", "max_connections": 2, "amqp": { "/": null, "shop": { "read": "x" } } });
        let changed = api.change_user(name, fields);
        assert_eq!((&changed["read"], &changed["write_as"]), (&expected["read"], &json!("every subject")));
        assert_eq!(changed["amqp"], json!({ "shop": { "configure": "", "write": "", "read": "x" } }));
        assert_eq!(api.change_user(name, json!({ "admin": false }))["max_connections"], 2);
        assert!(api.change_user(name, json!({ "max_connections": null }))["max_connections"].is_null());

        api.call("PUT", &format!("{path}/password"), json!({ "password": "second-secret" })).ok();
        assert!(gets_in(&broker, name, "second-secret") && !gets_in(&broker, name, "first-secret"));
        assert_eq!(api.call("DELETE", path, "").status, 204);
        api.get(path).refused(404, "there is no user");

        broker.stop();
        let log = Vec::from_iter(broker.rest_of_log());
        assert!(!log.iter().any(|line| line.contains("secret") || line.contains("argon2")), "{log:#?}");
        let by_admin = |what| log.iter().filter(|it| it.contains(what) && it.contains(r#"by="admin""#)).count();
        assert_eq!(["added user", "changed user", "changed the password", "removed user"].map(by_admin), [1, 3, 1, 1]);
    }
}

#[test]
fn users_survive_a_kill_and_a_change_of_shard_count() {
    let [few, many] = shard_counts();
    let mut broker = Broker::start(few);
    let api = Api::of(&broker).add_administrator();
    api.add_user(json!({ "name": "kept", "password": "p", "read": "quotes", "max_connections": 9 }));
    api.add_user(json!({ "name": "gone", "password": "p" }));
    api.call("DELETE", "/api/users/gone", "").ok();
    let before = api.get("/api/users").ok();
    for shards in [few, many, few] {
        broker.reconfigure(shards, "");
        broker.restart();
        assert_eq!(api.get("/api/users").ok(), before);
        assert!(gets_in(&broker, "kept", "p") && !gets_in(&broker, "gone", "p"));
    }
}

#[test]
fn only_administrators_get_in_and_guest_until_there_is_one() {
    let broker = Broker::with_config(2, "anonymous = { read = '*', write = '*' }");
    let nobody = Api::of(&broker);
    nobody.as_user("guest", "guest").add_user(json!({ "name": "plain", "password": "p" }));
    let first = nobody.add_user(json!({ "name": "root", "password": "a:b", "admin": true, "max_connections": 1 }));
    assert_eq!((&first["guest_ended"], &first["read_as"]), (&json!(true), &json!("every channel; every subject")));
    let root = nobody.as_user("root", "a:b");
    let second = root.add_user(json!({ "name": "off", "password": "p", "admin": true, "disabled": true }));
    assert!(second["guest_ended"].is_null());

    assert!(nobody.get("/api/users").head.contains("www-authenticate: Basic"));
    for (method, path) in [
        ("GET", "/api/users"),
        ("POST", "/api/users"),
        ("GET", "/api/users/plain"),
        ("PATCH", "/api/users/plain"),
        ("DELETE", "/api/users/plain"),
        ("PUT", "/api/users/plain/password"),
    ] {
        nobody.call(method, path, "{}").refused(401, "needs a user and a password");
        nobody.as_user("plain", "p").call(method, path, "{}").refused(403, "not an administrator");
    }
    for (name, password) in [("guest", "guest"), ("root", "wrong"), ("unknown", "p"), ("off", "p")] {
        nobody.as_user(name, password).get("/api/users").refused(401, "the user or the password is wrong");
    }
    nobody.with("Authorization", "Bearer abc").get("/api/users").refused(401, "send Basic");
}

#[test]
fn a_request_that_guest_began_is_refused_once_there_is_an_administrator() {
    let broker = Broker::start(1);
    let (api, body) = (Api::of(&broker), json!({ "name": "late", "password": "p", "admin": true }).to_string());
    let mut stream = api.connect();
    stream.write_all(api.with("Expect", "100-continue").head("POST", "/api/users", body.len()).as_bytes()).unwrap();
    stream.read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()]).unwrap();
    api.add_administrator();
    stream.write_all(body.as_bytes()).unwrap();
    Answer::read(stream).refused(403, "rights have changed");
}

#[test]
fn a_bad_request_names_its_cause_quotes_no_password_and_changes_nothing() {
    let broker = Broker::start(1);
    let api = Api::of(&broker).add_administrator();
    let before = api.get("/api/users").ok();
    for (body, cause) in [
        ("", "not a JSON object"),
        (r#"["a", "4242"]"#, "not a JSON object"),
        (r#"{"name": "a", "password": "4242"#, "not valid JSON"),
        (r#"{"name": "a", "password": "4242"} x"#, "trailing characters"),
        (r#"{"name": "a", "password": 4242}"#, "password: wrong value; write a string"),
        (r#"{"name": "a", "password": "p", "admin": ", expected 4242"}"#, "admin: wrong value; write a boolean"),
        (r#"{"name": "a", "pasword": "4242"}"#, "unknown field `pasword`"),
        (r#"{"name": "a"}"#, "needs a name and a password"),
        (r#"{"name": "a", "password": ""}"#, "1 to 1024 bytes"),
        (r#"{"name": "a:b", "password": "4242"}"#, "no colon"),
        (r#"{"name": "anonymous", "password": "4242"}"#, "choose another"),
        (r#"{"name": "a", "password": "4242", "read": "a..b"}"#, "read: item"),
        (r#"{"name": "a", "password": "4242", "max_connections": 0}"#, "a whole number above 0"),
        (r#"{"name": "a", "password": "4242", "amqp": {"/": {"read": "("}}}"#, "regular expression"),
        (r#"{"name": "a", "password": "4242", "amqp": {"": {}}}"#, "name a virtual host"),
    ] {
        assert!(!api.call("POST", "/api/users", body).refused(400, cause).contains("4242"), "{body}");
    }
    let admin = format!("/api/users/{}", ADMIN.0);
    api.call("POST", "/api/users", json!({ "name": ADMIN.0, "password": "p" })).refused(409, "already");
    api.call("PATCH", &admin, json!({ "name": "other" })).refused(400, "cannot be renamed");
    api.call("PATCH", &admin, json!({ "admin": false })).refused(409, "last administrator");
    api.call("PATCH", &admin, json!({ "disabled": true })).refused(409, "last administrator");
    api.call("DELETE", &admin, "").refused(409, "last administrator");
    api.call("PUT", &format!("{admin}/password"), "{}").refused(400, "missing field `password`");
    api.call("PATCH", "/api/users/nobody", "{}").refused(404, "there is no user");
    api.get("/api/users/%ff").refused(400, "not UTF-8");
    api.get("/api/nothing").refused(404, "no such route");
    assert!(api.call("PUT", "/api/users", "{}").head.contains("allow: GET"));
    api.call("PUT", "/api/users", "{}").refused(405, "does not take that method");
    api.with("Content-Type", "text/plain").call("PATCH", &admin, "{}").refused(415, "application/json");
    api.call("PATCH", &admin, json!({ "read": " ".repeat(4 << 20) })).refused(413, "over the limit of 256");
    assert_eq!(api.get("/api/users").ok(), before);
}

#[test]
fn changes_made_at_once_all_take_effect_and_a_name_is_taken_once() {
    let broker = Broker::start(shard_counts()[1]);
    let api = &Api::of(&broker);
    let statuses = thread::scope(|scope| {
        let work = |host: usize| {
            let status = api.call("POST", "/api/users", json!({ "name": "a", "password": "p", "amqp": {} })).status;
            api.change_user("a", json!({ "password": "q", "amqp": { host.to_string(): {} } }));
            status
        };
        std::array::from_fn::<_, 8, _>(|host| scope.spawn(move || work(host))).map(|it| it.join().unwrap())
    });
    assert_eq!(statuses.iter().filter(|&&status| status == 201).count(), 1);
    assert_eq!(api.get("/api/users/a").ok()["amqp"].as_object().unwrap().len(), 8);
}
