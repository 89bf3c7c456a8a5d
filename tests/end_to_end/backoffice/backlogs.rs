//! Backlogs, and the messages that wait in them.

use serde_json::{Value, json};

use super::items;
use crate::amqp::peer::{Peer, TO_DEAD};
use crate::clients::{declare, drain, enqueue, eventually, held, numbered, restart, store, take, text, with_brokers};
use crate::http::Api;

fn backlog(api: &Api, name: &str) -> Value {
    items(api, &format!("/api/backlogs?name={name}")).pop().unwrap_or_default()
}

fn path_of(api: &Api, name: &str) -> String {
    format!("/api/backlogs/{}", backlog(api, name)["id"].as_str().unwrap())
}

/// All that wait, a page at a time.
fn peek(api: &Api, name: &str) -> Vec<Value> {
    let (path, mut all, mut after) = (path_of(api, name), Vec::new(), json!("0"));
    while let Value::String(cursor) = after {
        let page = api.get(&format!("{path}/messages?limit=7&after={cursor}")).ok();
        all.extend(page["items"].as_array().unwrap().iter().cloned());
        after = page["next"].clone();
    }
    all
}

fn payloads(messages: &[Value]) -> Vec<&str> {
    messages.iter().map(|message| message["payload"].as_str().unwrap()).collect()
}

fn send_back(api: &Api, name: &str, choice: Value) -> Value {
    api.call("POST", &format!("{}/send-back", path_of(api, name)), choice).ok()
}

#[test]
fn all_three_kinds_are_listed_with_their_figures_and_deleted() {
    with_brokers("", async |broker, client| {
        let (api, peer) = (Api::of(broker), Peer::connect(broker).await);
        let mut wide = client.subscribe("*.x").durable("wide").prefetch(1).await.unwrap();
        for family in ["a", "b", "c", "d", "e"] {
            store(&client, &format!("{family}.x"), ["12"]).await;
        }
        take(&mut wide, 1).await;
        enqueue(&client, "jobs", ["1", "2"]).await;
        peer.queue("work", "x-max-length=9").await;
        peer.publish("", "work", ["123"]).await;

        let keys = ["kind", "name", "waiting", "waiting_bytes", "unacknowledged", "consumers", "max_messages"];
        let rows = Value::from_iter(
            items(&api, "/api/backlogs").iter().map(|row| Value::from_iter(keys.map(|it| row[it].clone()))),
        );
        let expected = json!([
            ["durable", "wide", 4, 8, 1, 1, null],
            ["queue", "jobs", 2, 2, 0, 0, null],
            ["amqp", "work", 1, 3, 0, 0, 9]
        ]);
        assert_eq!(rows, expected);
        assert_eq!(items(&api, "/api/backlogs?kind=amqp")[0]["oldest_is_before_start"], false);

        let paths = ["wide", "jobs", "work"].map(|name| path_of(&api, name));
        paths.iter().for_each(|path| _ = api.call("DELETE", path, "").ok());
        assert!(wide.next().await.is_none() && !peer.has_queue("work").await);
        paths.iter().for_each(|path| _ = api.get(path).refused(404, "no such backlog"));
        api.get("/api/backlogs/wide").refused(400, "not a backlog's ID");
    });
}

#[test]
fn messages_are_read_from_the_disk_without_being_taken_and_stay_removed_after_a_crash() {
    with_brokers("storage.cache = 0", async |broker, client| {
        let (api, mut all) = (Api::of(broker), numbered(40, 3000));
        declare(&client, "wide", "*.x").await;
        for (number, payload) in all.iter().enumerate() {
            store(&client, &format!("f{}.x", number % 5), [payload]).await;
        }
        restart(broker).await;
        assert_eq!(backlog(&api, "wide")["oldest_is_before_start"], true);
        let messages = peek(&api, "wide");
        let mut seen = payloads(&messages);
        seen.sort_unstable();
        assert_eq!(seen, all);

        let path = format!("{}/messages/{}", path_of(&api, "wide"), messages[9]["id"].as_str().unwrap());
        api.call("DELETE", &path, "").ok();
        api.call("DELETE", &path, "").refused(404, "is not waiting");
        let client = restart(broker).await;
        all.retain(|payload| *payload != messages[9]["payload"]);
        let mut wide = client.subscribe("*.x").durable("wide").await.unwrap();
        let left = take(&mut wide, 39).await;
        assert!(left.iter().all(|message| !message.is_redelivery() && all.contains(&text(message))));
        assert_eq!(held(&client, "wide").await, 39);
    });
}

#[test]
fn a_purge_removes_what_waits_for_good_and_leaves_what_a_consumer_has() {
    with_brokers("", async |broker, client| {
        let (api, mut subscription) =
            (Api::of(broker), client.subscribe("a").durable("all").prefetch(1).await.unwrap());
        store(&client, "a", numbered(3000, 4)).await;
        take(&mut subscription, 1).await;
        assert_eq!(
            api.call("DELETE", &format!("{}/messages", path_of(&api, "all")), "").ok(),
            json!({ "removed": 2999 })
        );
        broker.kill();
        drop((subscription, client));
        assert_eq!(drain(&restart(broker).await, "all", "a").await, ["0000"]);
    });
}

#[test]
fn a_dead_letter_goes_back_to_its_own_backlog_and_no_other() {
    with_brokers("[[policy]]\nsubjects = 'a'\ndead_letter = 'dead'", async |broker, client| {
        let api = Api::of(broker);
        declare(&client, "bystander", "a.kept").await;
        let mut failing = client.subscribe("a").durable("failing").await.unwrap();
        client.publish("a.kept", "kept").persistent().id("once").await.unwrap();
        client.publish("a.job", "job").queue().persistent().id("once").await.unwrap();
        take(&mut failing, 2).await.iter().for_each(|message| failing.reject(message));
        eventually("both are dead", async || backlog(&api, "dead")["waiting"] == 2).await;
        enqueue(&client, "dead", ["stray"]).await;
        assert_eq!(api.get("/api/overview").ok()["now"]["dead"]["rejected"], 2);
        let kept = peek(&api, "dead").into_iter().find(|it| it["payload"] == "kept").unwrap();
        assert_eq!(kept["returns_to"], "durable \"failing\" of user \"guest\"");

        assert_eq!(send_back(&api, "dead", json!({ "message": kept["id"] }))["sent"], 1);
        let again = failing.next().await.unwrap();
        assert_eq!(
            (text(&again), again.headers().iter().count(), held(&client, "bystander").await),
            ("kept".into(), 1, 1)
        );
        let report = send_back(&api, "dead", json!({}));
        assert_eq!((&report["left"], &report["to"]), (&json!(1), &json!({ "the queue of \"a.job\"": 1 })));
        assert!(report["sent"] == 1 && report["reason"].as_str().unwrap().contains("no record"), "{report}");
        assert_eq!(failing.next().await.unwrap().address().to_string(), "a.job");
        assert_eq!(payloads(&peek(&api, "dead")), ["stray"]);
    });
}

#[test]
fn an_amqp_dead_letter_goes_back_to_its_queue_or_stays_if_that_is_full_or_gone() {
    with_brokers("", async |broker, _| {
        let (api, peer) = (Api::of(broker), Peer::connect(broker).await);
        peer.queue("dead", "").await;
        peer.queue("work", &format!("{TO_DEAD} x-max-length=2 x-overflow=reject-publish-dlx")).await;
        for body in ["1", "2", "3"] {
            peer.publish("", "work", [body]).await;
            peer.reject(&peer.get("work").await).await;
        }
        peer.await_count("dead", 3).await;
        assert!(peek(&api, "dead")[0]["headers"].to_string().contains("rejected"));
        let report = send_back(&api, "dead", json!({}));
        assert!(report["sent"] == 2 && report["reason"].as_str().unwrap().contains("is full"), "{report}");
        assert_eq!(peek(&api, "work")[0]["routing_key"], "work");
        assert_eq!(peer.drain("work").await, ["1", "2"]);
        peer.delete("work").await;
        assert!(send_back(&api, "dead", json!({}))["reason"].as_str().unwrap().contains("is gone"));
        assert_eq!(peer.drain("dead").await, ["3"]);
    });
}

/// The payload of each message that waits, and where sending it back would put it.
fn origins(api: &Api, name: &str) -> Value {
    peek(api, name).iter().map(|it| json!([it["payload"], it["returns_to"]])).collect()
}

#[test]
fn a_copy_of_a_dead_letters_headers_sends_nothing_back_while_the_letter_goes_back_even_after_a_restart() {
    with_brokers("[[policy]]\nsubjects = 'a'\ndead_letter = 'dead'", async |broker, client| {
        let mut failing = client.subscribe("a").durable("failing").await.unwrap();
        let mut dead = client.subscribe("dead").manual_ack().await.unwrap();
        store(&client, "a", ["real"]).await;
        let message = failing.next().await.unwrap();
        failing.reject(&message);
        let letter = dead.next().await.unwrap();
        client.publish("dead", "copy").headers(letter.headers()).queue().persistent().await.unwrap();
        broker.kill();
        drop((failing, dead, client));

        let (client, api) = (restart(broker).await, Api::of(broker));
        assert_eq!(origins(&api, "dead"), json!([["real", "durable \"failing\" of user \"guest\""], ["copy", null]]));
        let report = send_back(&api, "dead", json!({}));
        assert!(report["sent"] == 1 && report["left"] == 1, "{report}");
        assert_eq!(drain(&client, "failing", "a").await, ["real"]);
        assert_eq!(payloads(&peek(&api, "dead")), ["copy"]);
    });
}

#[test]
fn a_copy_of_x_death_sends_nothing_back_and_does_not_steer_a_later_death() {
    with_brokers("", async |broker, _| {
        let peer = Peer::connect(broker).await;
        peer.queue("dead", "").await;
        peer.queue("work", TO_DEAD).await;
        peer.bind("work", "amq.direct", "trusted").await;
        peer.publish("amq.direct", "trusted", ["real"]).await;
        peer.reject(&peer.get("work").await).await;
        let letter = peer.await_get("dead").await;
        assert!(peer.offer("", "dead", "copy", letter.properties.clone()).await);
        assert!(peer.offer("", "work", "rejected copy", letter.properties.clone()).await);
        peer.reject(&peer.get("work").await).await;
        peer.await_count("dead", 2).await;

        let (peer, api) = (Peer::after_restart(broker).await, Api::of(broker));
        let work = "AMQP queue \"work\" in \"/\"";
        assert_eq!(origins(&api, "dead"), json!([["real", work], ["copy", null], ["rejected copy", work]]));
        let report = send_back(&api, "dead", json!({}));
        assert!(report["sent"] == 2 && report["left"] == 1, "{report}");
        let back = Value::from_iter(peek(&api, "work").iter().map(|it| json!([it["routing_key"], it["returns_to"]])));
        assert_eq!(back, json!([["trusted", null], ["work", null]]));
        assert_eq!(peer.drain("dead").await, ["copy"]);
    });
}

#[test]
fn a_monitor_sees_figures_but_no_message_and_changes_nothing() {
    with_brokers("", async |broker, client| {
        enqueue(&client, "jobs", ["secret"]).await;
        enqueue(&client, "_INBOX.word.1", ["private"]).await;
        let admin = Api::of(broker).add_administrator();
        assert_eq!(admin.add_user(json!({ "name": "eye", "password": "eye", "monitor": true }))["amqp"], json!({}));
        let (monitor, path) = (admin.as_user("eye", "eye"), path_of(&admin, "jobs"));
        for path in [
            "/api/overview",
            "/api/history",
            "/api/connections",
            "/api/closed-connections",
            "/api/families",
            "/api/subscriptions",
            &path,
        ] {
            monitor.get(path).ok();
            Api::of(broker).get(path).refused(401, "needs a user");
        }
        let [messages, message, back] = ["messages", "messages/1", "send-back"].map(|rest| format!("{path}/{rest}"));
        let reads = [&messages, "/api/tail", "/api/last-values"].map(|it| ("GET", it));
        let removals =
            [&path, &messages, &message, "/api/connections/1-1", "/api/last-values?pattern=a"].map(|it| ("DELETE", it));
        for (method, path) in reads.into_iter().chain(removals).chain([("POST", &*back), ("POST", "/api/publish")]) {
            monitor.call(method, path, "{}").refused(403, "administrator");
        }
        assert_eq!(payloads(&peek(&admin, "jobs")), ["secret"]);
        let names_inbox = |api: &Api, path| api.get(path).ok().to_string().contains("_INBOX.word");
        assert!(names_inbox(&admin, "/api/backlogs"));
        assert!(!["/api/backlogs", "/api/overview", "/api/families"].iter().any(|path| names_inbox(&monitor, path)));
    });
}
