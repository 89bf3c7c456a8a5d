//! Who may take a queue message, and when the Rust client acknowledges it.

use corecast::client::Client;
use futures_lite::StreamExt;
use rustix::process::Signal;
use serde_json::Value;

use crate::clients::*;
use crate::harness::Broker;
use crate::http::Api;
use crate::nats_congestion::Plain;
use crate::tool::Tool;

async fn store_jobs(client: &Client, subject: &str, payloads: &[String]) {
    for payload in payloads {
        drop(client.publish(subject, payload).queue().persistent().send().await.unwrap());
    }
    client.flush().await.unwrap();
}

/// The messages of all backlogs, waiting or with subscribers.
fn jobs(broker: &Broker) -> u64 {
    let now = &Api::of(broker).get("/api/overview").ok()["now"];
    now["waiting"].as_u64().unwrap() + now["unacknowledged"].as_u64().unwrap()
}

pub fn alarm(broker: &Broker, kind: &str) -> Option<Value> {
    Api::of(broker).get("/api/overview").ok()["alarms"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["kind"] == kind)
        .cloned()
}

#[test]
fn a_nats_subscriber_takes_no_persistent_job_and_the_log_and_status_say_why() {
    for pattern in [">", "jobs.*"] {
        with_brokers("", async |broker, client| {
            store_jobs(&client, "jobs.a", &numbered(100, 1)).await;
            let mut nats = Plain::connect(broker, true);
            assert_eq!(nats.run(&format!("SUB {pattern} 1\r\n")), []);
            let line = broker.await_log("cannot acknowledge");
            assert!(line.contains("jobs.a") && line.contains("auto_ack = true"), "{line}");
            let status = Tool::start(broker, "status").succeeds().join("\n");
            assert!(
                status.contains("100 messages in the queue of \"jobs.a\"") && status.contains("auto_ack"),
                "{status}"
            );
            assert_eq!(nats.run(""), []);
            drop(nats);

            let mut worker = client.subscribe("jobs").await.unwrap();
            let all = take(&mut worker, 100).await;
            assert!(all.iter().map(text).eq(numbered(100, 1)) && !all.iter().any(|job| job.is_redelivery()));
            assert_eq!(alarm(broker, "jobs_unacknowledgeable"), None);
        });
    }
}

#[test]
fn a_nats_subscriber_takes_the_transient_jobs_from_behind_persistent_ones() {
    with_brokers("", async |broker, client| {
        let nats = async_nats::connect(&broker.nats).await.unwrap();
        for round in ["0", "1"] {
            store_jobs(&client, "jobs", &[format!("persistent {round}")]).await;
            enqueue(&client, "jobs", [round]).await;
        }
        let mut transient = nats.subscribe("jobs").await.unwrap();
        for round in ["0", "1"] {
            assert_eq!(transient.next().await.unwrap().payload, round);
        }
        enqueue(&client, "jobs", ["2"]).await;
        assert_eq!(transient.next().await.unwrap().payload, "2");
        assert_eq!(consume(&mut client.subscribe("jobs").await.unwrap(), 2).await, ["persistent 0", "persistent 1"]);
    });
}

#[test]
fn auto_ack_gives_a_subjects_jobs_to_nats_subscribers_that_are_waiting_already() {
    with_brokers("", async |broker, client| {
        let nats = async_nats::connect(&broker.nats).await.unwrap();
        let mut all = nats.subscribe(">").await.unwrap();
        store_jobs(&client, "other", &numbered(1, 1)).await;
        store_jobs(&client, "jobs.a", &numbered(3, 1)).await;
        broker.await_log("cannot acknowledge");
        Tool::start(broker, "policy set --subjects jobs auto_ack=true").finish();
        for payload in numbered(3, 1) {
            let job = all.next().await.unwrap();
            assert_eq!((job.subject.as_str(), &job.payload[..]), ("jobs.a", payload.as_bytes()));
        }
        eventually("only the other subject's job is left", async || jobs(broker) == 1).await;
    });
}

#[test]
fn a_pattern_that_starts_with_a_wildcard_takes_jobs_only_if_it_asks() {
    with_brokers("", async |broker, client| {
        store_jobs(&client, "jobs.a", &numbered(2, 1)).await;
        enqueue(&client, "jobs.a", ["transient"]).await;
        let watchers = ["*", "*.a", "#", "* --durable audit", "* --group g"]
            .map(|flags| Tool::start(broker, &format!("sub {flags} --count 1")).subscribed());
        assert!(broker.await_log("start with a wildcard").contains("--take-queue"));
        assert!(alarm(broker, "jobs_not_asked_for").is_some());
        client.publish("jobs.a", "plain").await.unwrap();
        watchers.into_iter().for_each(|watcher| assert_eq!(watcher.succeeds(), ["plain"]));

        let asked = Tool::start(broker, "sub * --take-queue --count 3").subscribed().succeeds();
        assert_eq!(asked, ["0", "1", "transient"]);
    });
}

#[test]
fn a_worker_that_panics_loses_no_job() {
    with_brokers("", async |_, client| {
        store_jobs(&client, "jobs", &numbered(3, 1)).await;
        let mut subscription = client.subscribe("jobs").await.unwrap();
        let worker = tokio::spawn(async move {
            while let Some(job) = subscription.next().await {
                assert_ne!(text(&job), "1", "the worker fails on purpose");
            }
        });
        assert!(worker.await.unwrap_err().is_panic());
        let rest = take(&mut client.subscribe("jobs").await.unwrap(), 2).await;
        assert_eq!(
            Vec::from_iter(rest.iter().map(|it| (text(it), it.is_redelivery()))),
            [("1".into(), true), ("2".into(), false)]
        );
    });
}

#[test]
fn a_job_is_acknowledged_when_the_worker_asks_for_the_next_or_ends_in_good_order() {
    with_brokers("", async |broker, client| {
        store_jobs(&client, "jobs", &numbered(5, 1)).await;
        let mut subscription = client.subscribe("jobs").await.unwrap();
        for left in [5, 4] {
            take(&mut subscription, 1).await;
            client.flush().await.unwrap();
            assert_eq!(jobs(broker), left);
        }
        drop(subscription);
        client.flush().await.unwrap();
        assert_eq!(jobs(broker), 3);

        let mut subscription = client.subscribe("jobs").prefetch(1).await.unwrap();
        let job = subscription.next().await.unwrap();
        subscription.retry(&job);
        assert_eq!(subscription.next().await.unwrap().deliveries(), 2);
        client.close().await.unwrap();
        assert_eq!(jobs(broker), 2);
    });
}

#[test]
fn at_a_signal_sub_acknowledges_all_that_it_has_printed() {
    for (signal, status) in [(Signal::INT, 130), (Signal::TERM, 143)] {
        with_brokers("", async |broker, client| {
            let payloads = numbered(20_000, 5);
            declare(&client, "d", "orders").await;
            store(&client, "orders", &payloads).await;
            let sub = Tool::start(broker, "sub orders --durable d").subscribed();
            let first = sub.next_line();
            sub.signal(signal);
            let outcome = sub.finish();
            assert_eq!((outcome.code, outcome.stderr), (Some(status), vec![]));
            assert!([vec![first], outcome.stdout, drain(&client, "d", "orders").await].concat() == payloads);
        });
    }
}
