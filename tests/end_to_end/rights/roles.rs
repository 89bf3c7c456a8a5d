//! The rights that go with a role, and the advice for a list that was misread.

use serde_json::json;

use super::{PASSWORD, assert_refused, with_sites};
use crate::amqp::peer::Peer;
use crate::http::ADMIN;
use crate::tool::Tool;

#[test]
fn a_monitor_touches_no_message_however_it_became_one() {
    with_sites("", async |site| {
        let monitor = json!({ "admin": false, "monitor": true });
        for (name, role) in [("new", monitor.clone()), ("boss", json!({ "admin": true })), ("client", json!({}))] {
            site.add(name, role);
            site.api.change_user(name, monitor.clone());
            assert!(Peer::open(&format!("amqp://{name}:{PASSWORD}@{}/%2f", site.broker.amqp)).await.is_err());
            let client = site.client(name).await;
            assert_refused(client.subscribe("jobs").await, "it may read nothing");
            assert_refused(client.publish("jobs", "").persistent().await, "it may write nothing");
        }
        site.add("chief", json!({ "admin": true }));
        site.api.change_user("chief", json!({ "admin": false, "monitor": true, "read": "quotes" }));
        site.client("chief").await.subscribe("quotes").await.unwrap();
    });
}

#[test]
fn a_short_word_in_a_list_gets_the_same_advice_from_the_command_and_from_a_refusal() {
    with_sites("", async |site| {
        let advice = r##""ais" is read as channels; for subjects, write "ais.#""##;
        let http = format!("{}:{}@{}", ADMIN.0, ADMIN.1, site.broker.http);
        let add = format!("user add feed --write ais --read ais --password-stdin --http {http}");
        let notes = Tool::start(site.broker, &add).feed(PASSWORD).finish().stderr;
        assert!(notes.contains(&format!("note: in --write, {advice}")), "{notes:?}");
        let feed = site.client("feed").await;
        assert_refused(feed.publish("ais.x", "").persistent().await, advice);
        assert_refused(feed.subscribe("ais.*").await, advice);
    });
}

#[test]
fn demotion_gives_no_right_that_the_administrator_lacked() {
    with_sites("", async |site| {
        let all = json!({ "configure": ".*", "write": ".*", "read": ".*" });
        let only_read = json!({ "/": { "configure": "", "write": "", "read": r"^amq\.gen-" } });
        for (name, amqp, left) in [
            ("elsewhere", json!({ "*": null, "/": null, "shop": all }), json!({})),
            ("shut-out", json!({ "/": { "read": "^orders$" } }), json!({})),
            ("reader", json!({ "/": { "read": ".*" } }), only_read),
        ] {
            site.add(name, json!({ "admin": true, "amqp": amqp }));
            assert_eq!(site.api.change_user(name, json!({ "admin": false }))["amqp"], left, "{name}");
        }
    });
}
