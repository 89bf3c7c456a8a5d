//! Connections, and the overview.

use corecast::client::Options;
use corecast::wire::native::{BrokerFrame, CloseReason};
use serde_json::{Value, json};

use super::items;
use crate::clients::{clog, connect, declare, enqueue, eventually, store, take, with_brokers};
use crate::congestion::SMALL_OUTBOX;
use crate::http::Api;
use crate::raw::Raw;

fn alarm(api: &Api, kind: &str) -> Option<String> {
    let overview = api.get("/api/overview").ok();
    let alarm = overview["alarms"].as_array().unwrap().iter().find(|alarm| alarm["kind"] == kind)?;
    Some(alarm["text"].as_str().unwrap().into())
}

#[test]
fn a_stalled_subscriber_is_named_first_and_can_be_closed() {
    with_brokers(SMALL_OUTBOX, async |broker, client| {
        let (api, mut stalled) = (Api::of(broker), Raw::subscriber(broker, "feed").with_fixed_buffer());
        let id = stalled.id.to_string();
        clog(&client, "feed").await;
        eventually("it is an alarm", async || alarm(&api, "slow_receivers").is_some_and(|it| it.contains(&id))).await;
        assert!(alarm(&api, "dropping").unwrap().contains("have missed"));
        let slowest = &items(&api, "/api/connections")[0];
        assert_eq!(
            (&slowest["id"], &slowest["user"], &slowest["subscriptions"]),
            (&json!(id), &json!("guest"), &json!(1))
        );
        assert!(
            slowest["outbox_bytes"].as_u64() > Some(200_000) && slowest["outbox_age_seconds"].as_f64() >= Some(2.0)
        );
        assert_eq!(slowest["missed"], api.get("/api/overview").ok()["now"]["dropped"]["shed"]);

        api.call("DELETE", &format!("/api/connections/{id}"), "").ok();
        assert!(broker.await_log("closed connection").contains(&id));
        api.get(&format!("/api/connections/{id}")).refused(404, "is not open");
        let closed = &items(&api, "/api/closed-connections?by=broker")[0];
        assert_eq!((&closed["id"], &closed["reason"]), (&json!(id), &json!("kicked")));
        while !matches!(stalled.next().unwrap(), BrokerFrame::Closing { reason: CloseReason::KICKED, .. }) {}
        assert_eq!(alarm(&api, "slow_receivers"), None);
    });
}

#[test]
fn connections_are_searched_sorted_and_paged_across_shards() {
    with_brokers("", async |broker, _| {
        let (api, mut clients) = (Api::of(broker), Vec::new());
        for name in ["App-c", "App-a", "App-d", "App-b"] {
            clients.push(Options::new().name(name).connect(&broker.url()).await.unwrap());
        }
        let names = |query| {
            Vec::from_iter(
                items(&api, &format!("/api/connections?search=app&{query}")).iter().map(|it| it["name"].clone()),
            )
        };
        assert_eq!(names("sort=name&offset=1&limit=2"), ["App-b", "App-c"]);
        enqueue(&clients[2], "jobs", ["1", "2", "3"]).await;
        let mut jobs = clients[1].subscribe("jobs").manual_ack().await.unwrap();
        take(&mut jobs, 3).await;
        assert_eq!(
            (names("sort=publishing&limit=1"), names("sort=unacknowledged&limit=1")),
            (vec![json!("App-d")], vec![json!("App-a")])
        );
        let subscription = &items(&api, "/api/subscriptions?search=JOBS")[0];
        assert_eq!(
            (&subscription["name"], &subscription["filter"], &subscription["unacknowledged"]),
            (&json!("App-a"), &json!("jobs.#"), &json!(3))
        );

        clients[0].close().await.unwrap();
        eventually("it has left", async || items(&api, "/api/closed-connections?by=client&search=app-c").len() == 1)
            .await;
        assert_eq!(api.get("/api/connections?search=app&limit=0").ok()["total"], 3);
        api.get("/api/connections?sort=speed").refused(400, "the parameter sort");
        api.call("DELETE", "/api/connections/7", "").refused(400, "such as 3-17");
    });
}

#[test]
fn the_overview_counts_what_came_went_and_was_refused_and_names_the_full_backlog() {
    with_brokers("[[policy]]\nsubjects = 'a'\nmax_messages = 3", async |broker, client| {
        let (api, other) = (Api::of(broker), connect(broker).await);
        declare(&client, "kept", "a").await;
        let mut live = other.subscribe("a").await.unwrap();
        store(&client, "a.b", ["12", "34", "56"]).await;
        take(&mut live, 3).await;
        client.publish("a.b", "78").persistent().await.unwrap_err();

        let overview = api.get("/api/overview").ok();
        let figures = [
            "messages_in",
            "bytes_in",
            "messages_out",
            "bytes_out",
            "waiting",
            "waiting_bytes",
            "backlogs",
            "connections",
        ];
        assert_eq!(figures.map(|name| overview["now"][name].clone()), [4, 8, 3, 6, 3, 6, 1, 2].map(Value::from));
        assert_eq!(
            (&overview["now"]["refused"]["backlog_full"], &overview["largest"][0]["name"]),
            (&json!(1), &json!("kept"))
        );
        assert!(overview["now"]["syncs"].as_u64() > Some(0) && overview["now"]["disk_bytes"].as_u64() > Some(0));
        assert!(alarm(&api, "refusing").unwrap().contains("durable \"kept\""));
        assert_eq!(items(&api, "/api/history")[0]["messages_in"], 0);
        assert!(
            alarm(&api, "no_administrator").is_some() && alarm(&api.add_administrator(), "no_administrator").is_none()
        );
    });
}

#[test]
fn a_backlog_that_pushes_messages_out_is_an_alarm() {
    with_brokers("[[policy]]\nsubjects = 'a'\nmax_messages = 1\noverflow = 'drop-oldest'", async |broker, client| {
        enqueue(&client, "a", ["x"; 1235]).await;
        let says = "pushed out 1,234 messages, because the queue of \"a\" is full";
        eventually(says, async || alarm(&Api::of(broker), "overflowing").is_some_and(|it| it.contains(says))).await;
    });
}
