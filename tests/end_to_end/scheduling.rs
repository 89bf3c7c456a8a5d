//! Messages for later, back-off and order keys, through the commands and the Rust client.
//!
//! A test may find that something came too early, and never that it came too late, so a busy machine fails none.

use std::collections::BTreeSet;
use std::time::{Duration, Instant, SystemTime};

use async_nats::HeaderMap;
use corecast::address::Channel;
use corecast::client::{Client, ErrorCode, Headers, Keys, PublishError, StoreError, Subscription};
use futures_lite::StreamExt;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::clients::*;
use crate::harness::{Broker, shard_counts};
use crate::http::{ADMIN, Api};
use crate::streams::run;
use crate::tool::Tool;

const DELAY: Duration = Duration::from_millis(150);
const HOUR: Duration = Duration::from_secs(3600);

async fn worker(client: &Client, prefetch: u32) -> Subscription {
    client.subscribe("jobs").manual_ack().prefetch(prefetch).await.unwrap()
}

/// Checks that the queue of `jobs` has nothing ahead of a message that is scheduled now.
async fn assert_no_more_jobs(client: &Client, jobs: &mut Subscription) {
    client.publish("jobs", "end").queue().delay(Duration::from_millis(1)).persistent().await.unwrap();
    assert_eq!(consume(jobs, 1).await, ["end"]);
}

#[test]
fn a_delay_or_a_time_holds_a_message_back_and_it_is_routed_when_it_is_due() {
    with_brokers("", async |broker, client| {
        let mut mail = client.subscribe("mail").await.unwrap();
        let start = Instant::now();
        Tool::start(broker, "pub mail delayed --delay 150ms --header Lang:en").succeeds();
        let message = mail.next().await.unwrap();
        assert!(start.elapsed() >= DELAY);
        assert_eq!(Vec::from_iter(message.headers().iter()), [("Lang", &b"en"[..])]);

        let time = SystemTime::now() + DELAY;
        Tool::start(broker, &format!("pub mail timed --at {}", humantime::format_rfc3339_nanos(time))).succeeds();
        assert_eq!(consume(&mut mail, 1).await, ["timed"]);
        assert!(SystemTime::now() >= time);

        client.publish("mail", "past").at(SystemTime::UNIX_EPOCH - HOUR).await.unwrap();
        assert_eq!(consume(&mut mail, 1).await, ["past"]);
        // It has no receiver yet, and that is no failure.
        Tool::start(broker, "pub nobody x --persistent --delay 1h").succeeds();
    });
}

#[test]
fn a_persistent_message_fires_once_through_kills() {
    with_brokers("", async |broker, client| {
        let start = Instant::now();
        client.publish("jobs", "once").queue().delay(2 * DELAY).persistent().await.unwrap();
        client.publish("jobs", "kept").queue().delay(HOUR).schedule_id("far").persistent().await.unwrap();
        let client = restart(broker).await;
        let mut jobs = worker(&client, 10).await;
        assert_eq!(consume(&mut jobs, 1).await, ["once"]);
        assert!(start.elapsed() >= 2 * DELAY);
        drop(jobs);
        client.close().await.unwrap();

        let client = restart(broker).await;
        assert_no_more_jobs(&client, &mut worker(&client, 10).await).await;
        assert_eq!(client.unschedule("jobs", "far").await, Ok(true));
    });
}

#[test]
fn a_schedule_id_replaces_and_cancels_within_its_subject() {
    with_brokers("", async |broker, client| {
        let mut jobs = worker(&client, 10).await;
        for id in ["a", "b"] {
            Tool::start(broker, &format!("pub jobs old --queue --persistent --delay 1h --schedule-id {id}")).succeeds();
        }
        client.publish("jobs", "new").queue().schedule_id("a").persistent().await.unwrap();
        assert_eq!(consume(&mut jobs, 1).await, ["new"]);
        assert_eq!(client.unschedule("jobs", "a").await, Ok(false));
        assert_eq!(client.unschedule("jobs.other", "b").await, Ok(false));

        assert_eq!(run(broker, "unschedule jobs b"), r#"cancelled the message with the ID "b" for "jobs""#);
        Tool::start(broker, "unschedule jobs b").fails_with(r#"no message with the ID "b" is scheduled"#);
        assert_no_more_jobs(&client, &mut jobs).await;
    });
}

#[test]
fn a_message_is_dropped_if_its_publisher_has_lost_the_right_to_write() {
    with_brokers("", async |broker, guest| {
        guest.close().await.unwrap();
        let api = Api::of(broker).add_administrator();
        api.add_user(json!({ "name": "ann", "password": "open-sesame", "write": "jobs.#" }));
        let url = |(name, password): (&str, &str)| format!("corecast://{name}:{password}@{}", broker.address);
        let admin = Client::connect(&url(ADMIN)).await.unwrap();
        let ann = Client::connect(&url(("ann", "open-sesame"))).await.unwrap();
        // On a busy machine the message may be due before the right is gone, and a longer delay is then tried.
        for delay in [DELAY, 10 * DELAY, 100 * DELAY] {
            api.change_user("ann", json!({ "write": "jobs.#" }));
            let start = Instant::now();
            ann.publish("jobs", "late").delay(delay).persistent().await.unwrap();
            api.change_user("ann", json!({ "write": "other" }));
            let mut jobs = worker(&admin, 10).await;
            if start.elapsed() < delay {
                broker.await_log("dropping scheduled messages of user");
                assert_no_more_jobs(&admin, &mut jobs).await;
                let Err(StoreError::Refused(refused)) = ann.unschedule("jobs", "a").await else { panic!("allowed") };
                assert_eq!(refused.code, ErrorCode::FORBIDDEN);
                return;
            }
            sleep(delay).await;
        }
        panic!("the right was never taken away in time");
    });
}

#[test]
fn a_message_waits_for_room_in_a_full_backlog_and_holds_up_no_other() {
    let config = r#"policy = [{ subjects = "jobs.full", max_messages = 1 }]"#;
    with_broker(shard_counts()[1], config, async |_, client| {
        let mut other = client.subscribe("jobs.full.other").await.unwrap();
        enqueue(&client, "jobs.full", ["first"]).await;
        for (subject, payload) in [("jobs.full", "second"), ("jobs.full.other", "passes")] {
            client.publish(subject, payload).queue().delay(Duration::from_millis(1)).persistent().await.unwrap();
        }
        assert_eq!(consume(&mut other, 1).await, ["passes"]);
        assert_eq!(consume(&mut worker(&client, 1).await, 2).await, ["first", "second"]);
    });
}

#[test]
fn a_stream_gets_a_message_when_it_is_due() {
    with_brokers("", async |broker, client| {
        run(broker, "stream add ais");
        let start = Instant::now();
        client.publish("ais.a", "cancelled").delay(HOUR).schedule_id("a").persistent().await.unwrap();
        assert_eq!(client.unschedule("ais.a", "a").await, Ok(true));
        client.publish("ais.a", "later").delay(DELAY).persistent().await.unwrap();
        let mut reader = client.replay("ais").await.unwrap();
        let first = reader.next().await.unwrap().unwrap();
        assert!(start.elapsed() >= DELAY);
        assert_eq!((first.sequence(), first.payload()), (1, &b"later"[..]));
        store(&client, "ais.a", ["next"]).await;
        assert_eq!(reader.next().await.unwrap().unwrap().payload(), b"next");
    });
}

#[test]
fn a_nats_client_schedules_with_headers() {
    with_brokers("", async |broker, _| {
        let nats = async_nats::connect(&broker.nats).await.unwrap();
        let mut mail = nats.subscribe("mail").await.unwrap();
        let start = Instant::now();
        for (delay, payload) in [("1h", "replaced"), ("150ms", "later")] {
            let mut headers = HeaderMap::new();
            headers.insert("corecast-delay", delay);
            headers.insert("Corecast-Schedule-Id", "a");
            nats.publish_with_headers("mail", headers, payload.into()).await.unwrap();
        }
        let message = mail.next().await.unwrap();
        assert!(start.elapsed() >= DELAY);
        assert_eq!((&message.payload[..], message.headers.is_none()), (&b"later"[..], true));
        Tool::start(broker, "unschedule mail a").fails_with("no message");
    });
}

#[test]
fn scrambled_and_packed_messages_are_scheduled_like_any_other() {
    with_broker(1, "", async |_, client| {
        let (keys, start) = (Keys::generate().parse::<Keys>().unwrap(), Instant::now());
        let mut mail = client.subscribe("mail").await.unwrap().unscramble(&keys);
        client.publish("mail", "secret").scramble(&keys).delay(DELAY).order_key("k").await.unwrap();
        let message = mail.next().await.unwrap().unwrap();
        assert!(start.elapsed() >= DELAY);
        assert_eq!((message.payload(), message.order_key()), (&b"secret"[..], Some(&b"k"[..])));

        let (channel, start) = ("news".parse::<Channel>().unwrap(), Instant::now());
        let mut news = client.subscribe_channels("news").await.unwrap().unpack();
        client.publish(channel, "packed").pack().delay(DELAY).await.unwrap();
        assert_eq!(news.next().await.unwrap().unwrap().payload(), b"packed");
        assert!(start.elapsed() >= DELAY);
    });
}

#[test]
fn a_line_of_json_has_its_own_schedule_and_its_order_key_reads_back() {
    with_broker(1, "", async |broker, client| {
        let sub = Tool::start(broker, "sub mail --json --count 2").subscribed();
        let lines = [
            json!({ "subject": "mail", "payload": "a", "schedule_id": "far" }),
            json!({ "subject": "mail", "payload": "b", "at": "2001-01-01T00:00:00+02:00" }),
            json!({ "subject": "mail", "payload": "c", "delay": "100ms", "order_key": "own" }),
        ];
        let input = lines.map(|line| line.to_string()).join("\n");
        Tool::start(broker, "pub --json --delay 1h --order-key flag").feed(input).succeeds();
        let printed = sub.succeeds();
        let expected = [("b", "flag"), ("c", "own")]
            .map(|(payload, key)| json!({ "subject": "mail", "payload": payload, "order_key": key }));
        assert_eq!(Vec::from_iter(printed.iter().map(|line| serde_json::from_str::<Value>(line).unwrap())), expected);
        assert_eq!(client.unschedule("mail", "far").await, Ok(true));

        let again = Tool::start(broker, "sub mail --json --count 2").subscribed();
        Tool::start(broker, "pub --json").feed(printed.join("\n")).succeeds();
        assert_eq!(again.succeeds(), printed);
    });
}

#[track_caller]
fn assert_bad_flags(broker: &Broker, flags: &str, cause: &str) {
    let outcome = Tool::start(broker, &format!("pub jobs x --queue {flags}")).finish();
    assert!(outcome.code == Some(2) && outcome.stderr[0].contains(cause), "{outcome:?}");
}

#[test]
fn bad_times_and_keys_are_refused_with_a_remedy_and_nothing_is_sent() {
    with_broker(1, "", async |broker, client| {
        assert_bad_flags(broker, "--at 2030-01-31T09:00:00", "such as 2030-01-31T09:00:00Z");
        assert_bad_flags(broker, "--delay 10", "such as 90s");
        assert_bad_flags(broker, "--delay 11years", "3,650 days");
        assert_bad_flags(broker, "--delay 1s --at 2030-01-31T09:00:00Z", "cannot be used with");
        Tool::start(broker, "pub jobs x --queue --order-key=").fails_with("1 to 255 bytes");
        Tool::start(broker, "pub jobs x --queue --header Corecast-Delay:soon").fails_with("such as 90s");
        let line = r#"{"subject":"jobs","payload":"x","queue":true,"at":"tomorrow"}"#;
        Tool::start(broker, "pub --json").feed(line).fails_with(r#"line 1: "at" is "tomorrow"; write a time"#);

        let (job, long) = (|| client.publish("jobs", "x").queue(), "k".repeat(256));
        assert_eq!(job().delay(Duration::MAX).await, Err(PublishError::TooLate));
        assert_eq!(job().at(SystemTime::now() + HOUR * 24 * 3651).await, Err(PublishError::TooLate));
        assert_eq!(job().order_key(&long).await, Err(PublishError::OrderKey));
        assert_eq!(job().schedule_id("a\nb").await, Err(PublishError::ScheduleId));
        assert_eq!(client.unschedule("jobs", "").await, Err(StoreError::Publish(PublishError::ScheduleId)));
        let mut headers = Headers::new();
        headers.append("Corecast-Deliver-At", "2030-01-31").unwrap();
        assert_eq!(refusal_code(job().headers(&headers).persistent().await), ErrorCode::BAD_MESSAGE);
        assert_no_more_jobs(&client, &mut worker(&client, 10).await).await;
    });
}

#[test]
fn a_retried_job_waits_and_others_pass_it_at_a_prefetch_of_one() {
    with_brokers(r#"policy = [{ subjects = "jobs", retry_delays = ["150ms", "1h"] }]"#, async |_, client| {
        enqueue(&client, "jobs", ["fails"]).await;
        let mut jobs = worker(&client, 1).await;
        let (job, start) = (jobs.next().await.unwrap(), Instant::now());
        jobs.retry(&job);
        let job = jobs.next().await.unwrap();
        assert!(start.elapsed() >= DELAY);

        // The receiver's own delay stands in for the policy's hour.
        let start = Instant::now();
        jobs.retry_after(&job, DELAY);
        let job = jobs.next().await.unwrap();
        assert!(start.elapsed() >= DELAY);
        assert_eq!((text(&job), job.deliveries()), ("fails".into(), 3));

        enqueue(&client, "jobs", ["also fails", "passes"]).await;
        jobs.retry(&job);
        let job = jobs.next().await.unwrap();
        assert_eq!(text(&job), "also fails");
        jobs.retry_after(&job, Duration::MAX);
        assert_eq!(consume(&mut jobs, 1).await, ["passes"]);
    });
}

#[test]
fn a_worker_that_says_it_is_working_keeps_its_job_past_the_timeout() {
    with_brokers(r#"policy = [{ subjects = "jobs", ack_timeout = "300ms" }]"#, async |broker, client| {
        let timeout = Duration::from_millis(300);
        let mut slow = worker(&client, 1).await;
        let mut last_report = Instant::now();
        enqueue(&client, "jobs", ["long"]).await;
        let job = slow.next().await.unwrap();
        slow.unsubscribe();
        let mut idle = worker(&connect(broker).await, 1).await;
        for _ in 0..4 {
            sleep(timeout / 3).await;
            let reported = Instant::now();
            slow.working(&job);
            client.flush().await.unwrap();
            // On a busy machine a report may be too late to count.
            if last_report.elapsed() >= timeout - Duration::from_millis(10) {
                break;
            }
            last_report = reported;
        }
        let again = idle.next().await.unwrap();
        // The broker's clock counts whole milliseconds, and is read once in a turn.
        assert!(last_report.elapsed() >= timeout - Duration::from_millis(20));
        assert_eq!((again.id(), again.deliveries()), (job.id(), 2));
    });
}

#[test]
fn a_key_is_with_one_worker_at_a_time_and_keeps_its_order_through_a_restart() {
    with_brokers("", async |broker, client| {
        for payload in ["a1", "a2", "a3", "b1", "b2", "c1"] {
            client.publish("jobs", payload).queue().order_key(&payload[..1]).persistent().await.unwrap();
        }
        let mut workers = Vec::new();
        for expected in ["a1", "b1", "c1"] {
            let mut jobs = worker(&client, 1).await;
            let job = jobs.next().await.unwrap();
            assert_eq!((job.payload(), job.order_key()), (expected.as_bytes(), Some(&expected.as_bytes()[..1])));
            workers.push((jobs, job));
        }
        let (first, job) = &mut workers[0];
        first.ack(job);
        assert_eq!(text(&first.next().await.unwrap()), "a2");
        client.close().await.unwrap();

        let client = restart(broker).await;
        let mut jobs = worker(&client, 10).await;
        let oldest = take(&mut jobs, 3).await;
        assert_eq!(BTreeSet::from_iter(oldest.iter().map(text)), BTreeSet::from(["a2", "b1", "c1"].map(String::from)));
        assert_no_more_jobs(&client, &mut jobs).await;
        for (done, next) in [("b1", "b2"), ("a2", "a3")] {
            jobs.ack(oldest.iter().find(|job| text(job) == done).unwrap());
            assert_eq!(consume(&mut jobs, 1).await, [next]);
        }
    });
}
