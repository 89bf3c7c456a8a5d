//! Scheduled messages, and those that back off or are behind their key, as an operator sees and changes them.

use serde_json::{Value, json};

use super::metrics::scrape;
use super::{column, items};
use crate::clients::{consume, eventually, restart, take, with_broker};
use crate::http::Api;
use crate::tool::Tool;

fn messages_path(backlog: &Value) -> String {
    format!("/api/backlogs/{}/messages", backlog["id"].as_str().unwrap())
}

#[test]
fn the_scheduled_messages_of_all_shards_are_one_backlog_to_read_remove_and_send_now() {
    with_broker(2, "", async |broker, _client| {
        let api = Api::of(broker);
        let publish = |fields: Value| api.call("POST", "/api/publish", fields);
        publish(json!({ "subject": "a", "delay": "10" })).refused(400, "such as 90s");
        publish(json!({ "subject": "a", "at": "2500-01-01T00:00:00Z" })).refused(400, "3,650 days");
        for (subject, delay) in [("a", "9h"), ("a", "2h"), ("b", "1h"), ("c", "3h"), ("d", "4h")] {
            let fields = json!({
                "subject": subject, "payload": delay, "delay": delay, "schedule_id": "x", "queue": true, "persistent": true,
            });
            publish(fields).ok();
        }

        let client = restart(broker).await;
        let row = items(&api, "/api/backlogs").remove(0);
        let figures = ["kind", "waiting", "waiting_bytes", "delayed", "oldest_seconds"].map(|key| &row[key]);
        assert_eq!(json!(figures), json!(["scheduled", 4, 8, 4, null]));
        let metrics = scrape(&api);
        assert_eq!((metrics["corecast_scheduled_messages"], metrics["corecast_waiting_messages"]), (4.0, 0.0));
        let only = |subject: &str| {
            let mut found = items(&api, &format!("{}?pattern={subject}", messages_path(&row)));
            assert_eq!(found.len(), 1, "{found:?}");
            found.remove(0)
        };
        let (a, b) = (only("a"), only("b"));
        assert_eq!(json!([a["payload"], a["schedule_id"], a["scheduled_by"]]), json!(["2h", "x", "guest"]));
        let now = api.get("/api/overview").ok()["now"]["at"].as_u64().unwrap();
        for due in [&b["due_at"], &row["next_due_at"]] {
            assert!(due.as_u64().unwrap().abs_diff(now + 3_600_000) < 60_000, "{due} at {now}");
        }

        let run = |args: &str| assert_eq!(Tool::start(broker, args).finish().code, Some(0), "{args}");
        assert_eq!(Tool::start(broker, "peek scheduled").succeeds().len(), 5);
        run(&format!("purge scheduled --id {} --yes", b["id"].as_str().unwrap()));
        run(&format!("send-now scheduled {}", a["id"].as_str().unwrap()));
        assert_eq!(consume(&mut client.subscribe("a").await.unwrap(), 1).await, ["2h"]);
        assert_eq!(column(&api, "/api/backlogs?kind=scheduled", "waiting"), json!([2]));
        Tool::start(broker, "purge scheduled --yes").fails_with("--kind scheduled");
        run("purge scheduled --kind scheduled --yes");
        assert_eq!(column(&api, "/api/backlogs?kind=scheduled", "waiting"), json!([]));
    });
}

#[test]
fn a_backlog_counts_what_backs_off_or_is_behind_its_key_and_a_back_off_can_be_ended() {
    with_broker(1, "[[policy]]\nsubjects = 'jobs'\nretry_delays = ['1h']", async |broker, client| {
        let api = Api::of(broker);
        for payload in ["first", "second", "third"] {
            let fields = json!({ "subject": "jobs", "payload": payload, "queue": true, "order_key": "k" });
            api.call("POST", "/api/publish", fields).ok();
        }
        let mut jobs = client.subscribe("jobs").await.unwrap();
        let first = take(&mut jobs, 1).await.remove(0);
        jobs.retry(&first);
        eventually("it backs off", async || column(&api, "/api/backlogs", "delayed") == json!([1])).await;

        let row = items(&api, "/api/backlogs").remove(0);
        assert_eq!(json!([row["waiting"], row["behind_key"]]), json!([3, 2]));
        let waiting = items(&api, &messages_path(&row));
        assert_eq!(Vec::from_iter(waiting.iter().map(|it| it["due_at"].is_u64())), [true, false, false]);
        let path = format!("/api/backlogs/{}/send-now", row["id"].as_str().unwrap());
        api.call("POST", &path, json!({ "message": waiting[1]["id"] })).refused(404, "not waiting for its time");
        api.call("POST", &path, json!({ "message": waiting[0]["id"] })).ok();
        assert_eq!(consume(&mut jobs, 3).await, ["first", "second", "third"]);
    });
}
