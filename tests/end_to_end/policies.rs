//! Policies: defaults, limits and dead letters.

use std::time::Duration;

use corecast::client::{Choices, ErrorCode, FlushError, Headers, Message};

use crate::clients::*;
use crate::http::Api;

/// A dead letter's payload, first subject and reason.
fn obituary(letter: &Message) -> String {
    let [subject, reason] = ["Subject", "Reason"].map(|it| header(letter, &format!("Corecast-Dead-{it}")).unwrap());
    format!("{} {subject} {reason}", text(letter))
}

#[test]
fn defaults_fill_in_what_the_publisher_left_open() {
    let config = r#"policy = [
        { subjects = "jobs", queue = true, persistent = true, priority = 2 },
        { subjects = "jobs.urgent", priority = 8, ttl = "1h" },
    ]"#;
    with_brokers(config, async |broker, client| {
        client.publish("jobs.urgent", "by policy").await.unwrap();
        client.publish("jobs.urgent", "chosen").priority(9).await.unwrap();
        client.publish("jobs.urgent", "transient").choices(Choices::default().with_persistent(false)).await.unwrap();
        client.flush().await.unwrap();

        let client = restart(broker).await;
        enqueue(&client, "jobs.urgent", ["new"]).await;
        let jobs = take(&mut client.subscribe("jobs").await.unwrap(), 3).await;
        assert_eq!(Vec::from_iter(jobs.iter().map(text)), ["chosen", "by policy", "new"]);
        let choices = jobs[1].choices();
        assert!(choices.is_queue() && choices.is_persistent());
        assert_eq!((choices.priority().get(), choices.ttl()), (8, Some(Duration::from_secs(3600))));
    });
}

#[test]
fn a_full_backlog_refuses_a_persistent_message_for_all_and_later_publishes_go_on() {
    with_brokers(r#"policy = [{ subjects = "orders", max_messages = 2 }]"#, async |broker, client| {
        declare(&client, "limited", "orders").await;
        declare(&client, "unlimited", "*").await;
        let mut online = connect(broker).await.subscribe("orders").await.unwrap();
        store(&client, "orders", ["a", "b"]).await;
        assert_eq!(refusal_code(client.publish("orders", "c").persistent().await), ErrorCode::BACKLOG_FULL);
        client.publish("orders", "transient").await.unwrap();
        assert!(matches!(client.flush().await, Err(FlushError::Refused(it)) if it.code == ErrorCode::BACKLOG_FULL));

        assert_eq!(drain(&client, "limited", "orders").await, ["a", "b"]);
        store(&client, "orders", ["d"]).await;
        assert_eq!(consume(&mut online, 4).await, ["a", "b", "transient", "d"]);
        assert_eq!(drain(&restart(broker).await, "unlimited", "*").await, ["a", "b", "d"]);
    });
}

#[test]
fn drop_oldest_makes_room_except_for_what_could_never_fit() {
    let config = r#"policy = [{ subjects = "jobs", max_bytes = 4, overflow = "drop-oldest", dead_letter = "dead" }]"#;
    with_brokers(config, async |_, client| {
        enqueue(&client, "jobs", ["aa", "bb", "c", "ddd"]).await;
        assert_eq!(refusal_code(client.publish("jobs", "large").queue().persistent().await), ErrorCode::TOO_LARGE);
        assert_eq!(consume(&mut client.subscribe("jobs").await.unwrap(), 2).await, ["c", "ddd"]);
        let letters = take(&mut client.subscribe("dead").await.unwrap(), 2).await;
        assert_eq!(Vec::from_iter(letters.iter().map(obituary)), ["aa jobs overflow", "bb jobs overflow"]);
    });
}

#[test]
fn what_fails_too_often_is_rejected_or_expires_is_a_dead_letter_that_lasts() {
    let config = r#"policy = [{ subjects = "orders", max_deliveries = 2, dead_letter = "dead" }]"#;
    with_brokers(config, async |broker, client| {
        let mut headers = Headers::new();
        headers.append("Own", "kept").unwrap();
        let mut orders = client.subscribe("orders").durable("d").prefetch(1).await.unwrap();
        let mut dead = client.subscribe("dead").manual_ack().await.unwrap();
        client.publish("orders.a", "poison").headers(&headers).persistent().await.unwrap();
        client.publish("orders.b", "stale").ttl(Duration::from_millis(1)).persistent().await.unwrap();
        store(&client, "orders.c", ["wrong"]).await;
        dead.next().await.unwrap();
        for _ in 0..2 {
            let poison = orders.next().await.unwrap();
            orders.retry(&poison);
        }
        dead.next().await.unwrap();
        let wrong = orders.next().await.unwrap();
        orders.reject(&wrong);
        dead.next().await.unwrap();
        drop((dead, orders));
        client.close().await.unwrap();
        broker.stop();

        let client = restart(broker).await;
        assert_eq!(held(&client, "d").await, 0);
        enqueue(&client, "dead", ["end"]).await;
        let letters = take(&mut client.subscribe("dead").await.unwrap(), 4).await;
        let expected = ["stale orders.b expired", "poison orders.a max-deliveries", "wrong orders.c rejected"];
        assert_eq!(Vec::from_iter(letters[..3].iter().map(obituary)), expected);
        assert_eq!(["Own", "Corecast-Dead-Durable"].map(|name| header(&letters[1], name).unwrap()), ["kept", "d"]);
        assert_eq!(text(&letters[3]), "end");
    });
}

#[test]
fn a_last_delivery_that_ends_in_a_crash_makes_a_dead_letter() {
    let config = r#"policy = [{ subjects = "jobs", max_deliveries = 1, dead_letter = "dead" }]"#;
    with_brokers(config, async |broker, client| {
        client.publish("jobs", "fatal").queue().persistent().await.unwrap();
        let mut jobs = client.subscribe("jobs").manual_ack().await.unwrap();
        jobs.next().await.unwrap();
        broker.kill();
        drop((jobs, client));
        let letter = restart(broker).await.subscribe("dead").await.unwrap().next().await.unwrap();
        assert_eq!(obituary(&letter), "fatal jobs max-deliveries");
    });
}

#[test]
fn a_message_that_is_held_too_long_goes_to_another_receiver() {
    with_brokers(r#"policy = [{ subjects = "jobs", ack_timeout = "100ms" }]"#, async |broker, client| {
        let mut stuck = connect(broker).await.subscribe("jobs").manual_ack().prefetch(1).await.unwrap();
        enqueue(&client, "jobs", ["a"]).await;
        stuck.next().await.unwrap();
        let job = client.subscribe("jobs").await.unwrap().next().await.unwrap();
        assert!(text(&job) == "a" && job.is_redelivery());
    });
}

#[test]
fn dead_letter_subjects_that_overflow_into_each_other_come_to_rest() {
    let config = r#"policy = [
        { subjects = "a", max_messages = 1, overflow = "drop-oldest", dead_letter = "b" },
        { subjects = "b", max_messages = 1, overflow = "drop-oldest", dead_letter = "a" },
    ]"#;
    with_broker(1, config, async |broker, client| {
        enqueue(&client, "a", ["1", "2", "3"]).await;
        // Every letter takes a new ID, so the next one shows how many there have been.
        let mut probes = client.subscribe("probe").await.unwrap();
        let mut ids = Vec::new();
        for _ in 0..20 {
            enqueue(&client, "probe", [""]).await;
            ids.push(probes.next().await.unwrap().id().unwrap());
        }
        assert_eq!((ids[19] - ids[18]) >> 9, 1, "dead letters still go round");
        broker.await_log("in a cycle");
        assert_eq!(Api::of(broker).get("/api/overview").ok()["now"]["dropped"]["cycle"], 1);
    });
}

#[test]
fn a_dead_letter_subject_under_its_sources_policy_keeps_every_letter() {
    let config =
        r#"policy = [{ subjects = "tasks", max_messages = 2, overflow = "drop-oldest", dead_letter = "tasks.dead" }]"#;
    with_brokers(config, async |broker, client| {
        enqueue(&client, "tasks", numbered(10, 1)).await;
        let api = Api::of(broker);
        let waiting = || api.get("/api/backlogs?name=tasks.dead").ok()["items"][0]["waiting"].clone();
        eventually("all the letters wait", async || waiting() == 8).await;
        assert_eq!(consume(&mut client.subscribe("tasks.dead").await.unwrap(), 8).await, numbered(8, 1));
    });
}

#[test]
fn a_dead_letter_passes_through_a_chain_of_full_queues() {
    let config = r#"policy = [
        { subjects = "a", max_messages = 1, overflow = "drop-oldest", dead_letter = "b" },
        { subjects = "b", max_messages = 1, overflow = "drop-oldest", dead_letter = "c" },
    ]"#;
    with_brokers(config, async |_, client| {
        enqueue(&client, "a", ["1", "2", "3", "4"]).await;
        let letters = take(&mut client.subscribe("c").await.unwrap(), 2).await;
        assert_eq!(Vec::from_iter(letters.iter().map(obituary)), ["1 b overflow", "2 b overflow"]);
    });
}
