//! A clean stop keeps the transient messages of durables and of subjects' queues.

use std::io::BufRead;
use std::time::Duration;

use rustix::process::Signal;

use crate::clients::*;
use crate::http::Api;
use crate::nats_congestion::Plain;

/// So small that most of the messages below are in the log before the stop, and the rest only in memory.
const SMALL_CACHE: &str = "storage.cache = \"1 MiB\"\nstorage.segment = \"64 KiB\"";

#[test]
fn they_come_once_and_in_order_through_stops_crashes_and_a_change_of_shards() {
    with_brokers(SMALL_CACHE, async |broker, client| {
        let payloads = numbered(300, 5000);
        for name in ["quick", "slow"] {
            declare(&client, name, "feed").await;
        }
        for (number, payload) in payloads.iter().enumerate() {
            let publish = client.publish("feed", payload);
            if number % 50 == 0 { _ = publish.persistent().await.unwrap() } else { publish.await.unwrap() }
        }
        enqueue(&client, "jobs", &payloads).await;
        let (mut client, mut done) = (client, 0);
        for step in ["stop", "crash", "reshard"] {
            let mut quick = client.subscribe("feed").durable("quick").await.unwrap();
            let mut jobs = client.subscribe("jobs").await.unwrap();
            for subscription in [&mut quick, &mut jobs] {
                assert!(consume(subscription, 90).await == payloads[done..][..90], "before the {step}");
            }
            client.flush().await.unwrap();
            drop((quick, jobs));
            client.close().await.unwrap();
            if step != "crash" {
                broker.stop();
            }
            if step == "reshard" {
                broker.reconfigure(2, SMALL_CACHE);
            }
            (client, done) = (restart(broker).await, done + 90);
        }
        assert!(drain(&client, "quick", "feed").await == payloads[done..]);
        assert!(drain(&client, "slow", "feed").await == payloads);
        assert!(consume(&mut client.subscribe("jobs").await.unwrap(), 30).await == payloads[done..]);
    });
}

#[test]
fn they_keep_their_priority_deadline_and_count_of_deliveries() {
    const TTL: Duration = Duration::from_millis(300);
    with_brokers("", async |broker, client| {
        enqueue(&client, "jobs", ["seen"]).await;
        let mut worker = client.subscribe("jobs").manual_ack().await.unwrap();
        take(&mut worker, 1).await;
        drop(worker);
        client.flush().await.unwrap();
        client.publish("jobs", "brief").queue().ttl(TTL).await.unwrap();
        client.publish("jobs", "lasting").queue().ttl(Duration::from_secs(3600)).await.unwrap();
        client.publish("jobs", "urgent").queue().priority(9).await.unwrap();
        client.flush().await.unwrap();
        broker.stop();
        tokio::time::sleep(TTL).await;

        let jobs = take(&mut restart(broker).await.subscribe("jobs").await.unwrap(), 3).await;
        let seen = Vec::from_iter(jobs.iter().map(|job| format!("{} {}", text(job), job.deliveries())));
        assert_eq!(seen, ["urgent 1", "seen 2", "lasting 1"]);
        assert!(!jobs.iter().any(|job| job.choices().is_persistent()));
    });
}

#[test]
fn a_subscriber_that_rides_out_the_stop_sees_none_twice() {
    with_brokers("", async |broker, client| {
        let mut durable = client.subscribe("feed").durable("d").await.unwrap();
        client.publish("feed", "unacknowledged").await.unwrap();
        client.flush().await.unwrap();
        let first = durable.next().await.unwrap();
        broker.stop();
        let publisher = restart(broker).await;
        publisher.publish("feed", "next").await.unwrap();
        assert_eq!(consume(&mut durable, 1).await, ["next"]);
        durable.ack(&first);
        client.flush().await.unwrap();
        assert_eq!(held(&publisher, "d").await, 0);
    });
}

#[test]
fn jobs_that_go_back_to_their_queue_at_the_stop_are_not_sent_to_a_slow_nats_worker_too() {
    with_brokers("", async |broker, client| {
        let mut worker = Plain::connect(broker, false);
        worker.run("SUB jobs 1\r\n");
        enqueue(&client, "jobs", numbered(6000, 1000)).await;
        broker.signal(Signal::TERM);
        while client.connection_id().is_some() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let sent = worker.0.lines().map_while(Result::ok).filter(|line| line.len() == 1000).count() as u64;
        assert!(broker.wait().success());
        broker.restart();
        let waiting = Api::of(broker).get("/api/overview").ok()["now"]["waiting"].as_u64().unwrap();
        // Only the write that was under way, of up to 512 KiB, may come twice.
        assert!((6000..6600).contains(&(sent + waiting)), "{sent} were sent, and {waiting} wait");
    });
}
