//! Point-to-point messages.

use std::time::Duration;

use corecast::address::Channel;
use corecast::client::{ErrorCode, FlushError};

use crate::clients::*;

#[test]
fn queue_messages_wait_and_come_by_priority_and_then_oldest_first() {
    with_brokers("", async |_, client| {
        for (payload, priority) in [("a", 4), ("low", 0), ("b", 4), ("high", 9), ("c", 4), ("high too", 9)] {
            client.publish("jobs.x", payload).queue().priority(priority).await.unwrap();
        }
        client.flush().await.unwrap();
        let mut jobs = client.subscribe("*.x").take_queue().await.unwrap();
        assert_eq!(consume(&mut jobs, 6).await, ["high", "high too", "a", "b", "c", "low"]);
    });
}

#[test]
fn receivers_take_turns_whether_durable_or_not_and_all_get_the_other_kind() {
    with_brokers("", async |broker, client| {
        let mut receivers = [
            connect(broker).await.subscribe("jobs").await.unwrap(),
            connect(broker).await.subscribe("jobs.*").durable("d").await.unwrap(),
            connect(broker).await.subscribe("jobs.x").exact().await.unwrap(),
        ];
        enqueue(&client, "jobs.x", numbered(30, 2)).await;
        let mut all = Vec::new();
        for receiver in &mut receivers {
            let share = consume(receiver, 10).await;
            assert!(share.is_sorted(), "{share:?}");
            all.extend(share);
        }
        all.sort();
        assert_eq!(all, numbered(30, 2));

        client.publish("jobs.x", "for all").await.unwrap();
        for receiver in &mut receivers {
            assert_eq!(consume(receiver, 1).await, ["for all"]);
        }
    });
}

#[test]
fn an_absent_durable_collects_no_queue_messages() {
    with_brokers("", async |_, client| {
        declare(&client, "away", "jobs").await;
        assert_eq!(client.publish("jobs", "a").queue().persistent().await.unwrap().backlogs, 1);
        assert_eq!(held(&client, "away").await, 0);
        assert_eq!(consume(&mut client.subscribe("jobs").await.unwrap(), 1).await, ["a"]);
    });
}

#[test]
fn prefetch_leaves_the_rest_for_others() {
    with_brokers("", async |broker, client| {
        enqueue(&client, "jobs", numbered(9, 1)).await;
        let mut slow = connect(broker).await.subscribe("jobs").manual_ack().prefetch(2).await.unwrap();
        let taken = take(&mut slow, 2).await;
        let mut other = client.subscribe("jobs").await.unwrap();
        assert_eq!(consume(&mut other, 7).await, numbered(9, 1)[2..]);
        drop(other);

        enqueue(&client, "jobs", ["last"]).await;
        slow.ack(&taken[0]);
        assert_eq!(consume(&mut slow, 1).await, ["last"]);
    });
}

#[test]
fn what_a_receiver_leaves_returns_to_the_front_marked_if_it_was_seen() {
    with_brokers("", async |broker, client| {
        enqueue(&client, "jobs", numbered(5, 1)).await;
        let leaver = connect(broker).await;
        let mut jobs = leaver.subscribe("jobs").manual_ack().prefetch(3).await.unwrap();
        let taken = take(&mut jobs, 2).await;
        jobs.ack(&taken[0]);
        drop(jobs);
        leaver.close().await.unwrap();

        let rest = take(&mut client.subscribe("jobs").await.unwrap(), 4).await;
        assert_eq!(Vec::from_iter(rest.iter().map(text)), ["1", "2", "3", "4"]);
        assert_eq!(Vec::from_iter(rest.iter().map(|it| it.is_redelivery())), [true, false, false, false]);
    });
}

#[test]
fn a_retried_message_comes_next_and_a_rejected_one_never() {
    with_brokers("", async |_, client| {
        enqueue(&client, "jobs", ["a", "b"]).await;
        let mut jobs = client.subscribe("jobs").manual_ack().prefetch(1).await.unwrap();
        for delivery in 1..=3 {
            let job = jobs.next().await.unwrap();
            assert_eq!((&*text(&job), job.deliveries(), job.is_redelivery()), ("a", delivery, delivery > 1));
            if delivery < 3 { jobs.retry(&job) } else { jobs.reject(&job) }
        }
        assert_eq!(consume(&mut jobs, 1).await, ["b"]);
    });
}

#[test]
fn deadlines_and_delivery_counts_survive_a_crash() {
    with_brokers("", async |broker, client| {
        let ttl = Duration::from_millis(500);
        client.publish("jobs", "tried").queue().ttl(Duration::from_secs(3600)).persistent().await.unwrap();
        let mut jobs = client.subscribe("jobs").manual_ack().prefetch(1).await.unwrap();
        let first = jobs.next().await.unwrap();
        jobs.retry(&first);
        assert_eq!(jobs.next().await.unwrap().deliveries(), 2);
        client.publish("jobs", "brief").queue().ttl(ttl).persistent().await.unwrap();
        client.publish("jobs", "last").queue().persistent().await.unwrap();

        broker.kill();
        drop((jobs, client));
        // The time passes while no broker runs.
        tokio::time::sleep(ttl).await;
        let jobs = take(&mut restart(broker).await.subscribe("jobs").await.unwrap(), 2).await;
        assert_eq!((&*text(&jobs[0]), jobs[0].deliveries(), jobs[0].id()), ("tried", 3, first.id()));
        assert_eq!((&*text(&jobs[1]), jobs[1].deliveries()), ("last", 1));
    });
}

#[test]
fn channels_refuse_what_would_be_kept() {
    with_brokers("", async |_, client| {
        let channel: Channel = "abcd".parse().unwrap();
        let error = client.publish(channel, "a").persistent().await.unwrap_err();
        assert!(error.to_string().contains("use a subject"), "{error}");
        client.publish(channel, "a").queue().await.unwrap();
        assert!(client.flush().await.unwrap_err().to_string().contains("use a subject"));
        let error = client.subscribe_channels("abcd").durable("d").await.unwrap_err();
        assert!(error.to_string().contains("use subjects"), "{error}");
        assert_eq!(client.durables().await.unwrap(), []);
    });
}

#[test]
fn the_number_of_queues_is_limited_until_one_is_emptied() {
    with_brokers("limits.queues = 1", async |_, client| {
        enqueue(&client, "jobs.a", ["a"]).await;
        client.publish("jobs.b", "b").queue().await.unwrap();
        assert!(matches!(client.flush().await, Err(FlushError::Refused(it)) if it.code == ErrorCode::LIMIT));
        let mut jobs = client.subscribe("jobs").await.unwrap();
        assert_eq!(consume(&mut jobs, 1).await, ["a"]);
        client.flush().await.unwrap();
        enqueue(&client, "jobs.b", ["c"]).await;
        assert_eq!(consume(&mut jobs, 1).await, ["c"]);
    });
}

#[test]
fn of_single_active_subscribers_the_oldest_gets_all_and_the_next_goes_on_in_order() {
    with_brokers("", async |broker, client| {
        let mut receivers = Vec::new();
        for _ in 0..3 {
            let client = connect(broker).await;
            receivers.push(client.subscribe("jobs").single_active().manual_ack().prefetch(4).await.unwrap());
        }
        let [mut first, second, mut third] = receivers.try_into().unwrap();
        let all = numbered(20, 2);
        enqueue(&client, "jobs.x", &all).await;
        assert_eq!(consume(&mut first, 10).await, all[..10]);

        // What it holds after it has left still keeps the others waiting.
        drop(second);
        let held = take(&mut first, 4).await;
        first.unsubscribe();
        assert_eq!(first.next().await, None);
        first.ack(&held[0]);
        drop(first);
        assert_eq!(consume(&mut third, 9).await, all[11..]);

        let refused = client.subscribe("jobs").single_active().durable("d").await.unwrap_err();
        assert!(refused.to_string().contains("leave out the durable"), "{refused}");
    });
}

#[test]
fn shards_that_poll_busily_still_hear_of_sockets_peers_the_disk_and_deadlines() {
    with_brokers("busy_poll = '1s'\n[[policy]]\nsubjects = 'a'\ndead_letter = 'b'", async |broker, client| {
        let mut dead = connect(broker).await.subscribe("b").await.unwrap();
        client.publish("a", "late").queue().ttl(Duration::from_millis(50)).persistent().await.unwrap();
        assert_eq!(consume(&mut dead, 1).await, ["late"]);
        broker.stop();
    });
}
