//! Messages that expire, are rejected or fail too often.

use lapin::types::AMQPValue;

use super::peer::*;
use crate::clients::{eventually, numbered};
use crate::harness::Broker;
use crate::http::Api;

fn lasting(millis: &str) -> lapin::BasicProperties {
    persistent().with_expiration(millis.into())
}

#[test]
fn a_message_expires_unprompted_however_the_one_ahead_of_it_left() {
    with_peers("", async |_, peer| {
        peer.queue("q", TO_DEAD).await;
        peer.queue("dead", "").await;
        // Only this consumer is watched, since a look at the queue itself would prompt it.
        let mut dead = peer.consume("dead", "").await;
        for ahead in [persistent(), lasting("3600000")] {
            peer.send("", "q", "A", ahead).await;
            peer.send("", "q", "B", lasting("200")).await;
            let first = peer.get("q").await;
            assert_eq!(body(&first), "A");
            peer.ack(&first).await;
            assert_eq!(bodies(&receive(&mut dead, 1).await), ["B"]);
        }
        for (body, millis) in [("1", "20"), ("2", "100"), ("3", "200")] {
            peer.send("", "q", body, lasting(millis)).await;
        }
        assert_eq!(bodies(&receive(&mut dead, 3).await), ["1", "2", "3"]);
    });
}

#[test]
fn a_message_expires_unprompted_after_a_requeue_and_after_a_restart() {
    with_peers("", async |broker, peer| {
        peer.queue("q", &format!("x-message-ttl=300 {TO_DEAD}")).await;
        peer.queue("dead", "").await;
        let holder = peer.sibling().await;
        let mut held = holder.consume("q", "").await;
        peer.publish("", "q", ["requeued", "recovered"]).await;
        let deliveries = receive(&mut held, 2).await;
        holder.cancel(held).await;
        holder.requeue(&deliveries[0]).await;
        peer.await_count("dead", 1).await;
        broker.stop();

        let peer = Peer::after_restart(broker).await;
        peer.await_count("dead", 2).await;
        assert_eq!(peer.drain("dead").await, ["requeued", "recovered"]);
    });
}

#[test]
fn a_retry_loop_goes_round_as_often_as_it_is_rejected_and_counts() {
    with_peers("", async |_, peer| {
        peer.queue("work", "x-dead-letter-exchange= x-dead-letter-routing-key=wait").await;
        peer.queue("wait", "x-dead-letter-exchange= x-dead-letter-routing-key=work x-message-ttl=20").await;
        let mut work = peer.consume("work", "").await;
        peer.publish("", "work", ["job"]).await;
        let mut job = receive(&mut work, 1).await.remove(0);
        for round in 1..=5 {
            peer.reject(&job).await;
            job = receive(&mut work, 1).await.remove(0);
            assert_eq!(deaths(&job), [format!("wait expired {round}"), format!("work rejected {round}")]);
        }
    });
}

#[test]
fn a_cycle_without_a_rejection_ends_and_other_queues_still_get_the_letter() {
    with_peers("", async |broker, peer| {
        peer.queue("a", "x-dead-letter-exchange= x-dead-letter-routing-key=b x-message-ttl=1").await;
        peer.queue("b", "x-dead-letter-exchange=amq.fanout x-message-ttl=1").await;
        peer.queue("witness", "").await;
        for queue in ["a", "witness"] {
            peer.bind(queue, "amq.fanout", "").await;
        }
        let mut witness = peer.consume("witness", "").await;
        // A message that went round again would come before the next one.
        for sent in numbered(3, 1) {
            peer.publish("", "a", [&sent]).await;
            let letter = receive(&mut witness, 1).await.remove(0);
            assert_eq!(body(&letter), sent);
            assert_eq!(deaths(&letter), ["b expired 1", "a expired 1"]);
        }
        eventually("each copy that was kept from `a` is counted", async || drops(broker) == [3, 0]).await;
    });
}

#[test]
fn a_delivery_limit_counts_requeues_and_closed_channels() {
    with_peers("", async |_, peer| {
        peer.queue("q", &format!("x-queue-type=quorum x-delivery-limit=2 {TO_DEAD}")).await;
        peer.queue("dead", "").await;
        peer.publish("", "q", ["poison", "next"]).await;
        peer.requeue(&peer.get("q").await).await;
        let crashing = peer.sibling().await;
        assert_eq!(body(&crashing.get("q").await), "poison");
        crashing.close().await;
        let last = peer.get("q").await;
        assert_eq!(last.properties.headers(), &Some(table("x-delivery-count=2")));
        peer.requeue(&last).await;
        assert_eq!(deaths(&peer.await_get("dead").await), ["q delivery_limit 1"]);
        assert_eq!(peer.drain("q").await, ["next"]);
    });
}

/// Makes `source`, whose dead letters go to all of [`QUEUES`]. `q3` has `arguments`.
async fn bury_in_all(peer: &Peer, arguments: &str) {
    peer.queue("source", "x-dead-letter-exchange=amq.fanout").await;
    for queue in QUEUES {
        peer.queue(queue, if queue == "q3" { arguments } else { "" }).await;
        peer.bind(queue, "amq.fanout", "").await;
    }
}

#[test]
fn dead_letters_reach_several_queues_once_in_order_and_durably() {
    with_peers("", async |broker, peer| {
        bury_in_all(&peer, "").await;
        peer.publish("", "source", numbered(200, 3)).await;
        let mut consumer = peer.consume("source", "").await;
        let last = receive(&mut consumer, 200).await[199].delivery_tag;
        peer.basic_nack(last, BasicNackOptions { multiple: true, requeue: false }).await.unwrap();
        for queue in QUEUES {
            peer.await_count(queue, 200).await;
        }
        broker.stop();
        let peer = Peer::after_restart(broker).await;
        assert_eq!(peer.count("source").await, 0);
        for queue in QUEUES {
            assert_eq!(peer.drain(queue).await, numbered(200, 3), "{queue}");
        }
    });
}

#[test]
fn a_dead_letter_waits_at_its_source_while_its_queue_is_full_and_arrives_once() {
    for restarts in [false, true] {
        with_peers("", async |broker, mut peer| {
            peer.queue("source", TO_DEAD).await;
            peer.queue("dead", "x-max-length=1 x-overflow=reject-publish").await;
            peer.publish("", "dead", ["in the way"]).await;
            peer.publish("", "source", ["letter", "alive"]).await;
            peer.reject(&peer.get("source").await).await;
            assert_eq!([peer.count("source").await, peer.count("dead").await], [1, 1]);
            if restarts {
                broker.stop();
                peer = Peer::after_restart(broker).await;
            }
            assert_eq!(body(&peer.get("dead").await), "in the way");
            let letter = peer.await_get("dead").await;
            assert_eq!((body(&letter), deaths(&letter)), ("letter", vec!["source rejected 1".into()]));
            // A repeat would come before this one.
            peer.reject(&peer.get("source").await).await;
            assert_eq!(body(&peer.await_get("dead").await), "alive");
        });
    }
}

#[test]
fn a_full_queue_among_several_does_not_make_the_others_get_a_dead_letter_twice() {
    with_peers("", async |_, peer| {
        bury_in_all(&peer, "x-max-length=1 x-overflow=reject-publish").await;
        peer.publish("", "q3", ["in the way"]).await;
        peer.publish("", "source", ["letter", "end"]).await;
        peer.reject(&peer.get("source").await).await;
        assert_eq!(body(&peer.await_get("q0").await), "letter");
        assert_eq!(body(&peer.get("q3").await), "in the way");
        assert_eq!(body(&peer.await_get("q3").await), "letter");
        peer.reject(&peer.get("source").await).await;
        assert_eq!(body(&peer.await_get("q3").await), "end");
        assert_eq!(body(&peer.await_get("q0").await), "end");
        for queue in QUEUES.into_iter().filter(|queue| !["q0", "q3"].contains(queue)) {
            assert_eq!(bodies(&[peer.await_get(queue).await, peer.await_get(queue).await]), ["letter", "end"]);
        }
    });
}

/// The broker's counts of dead letters that it has dropped, as `[cycle, unroutable]`.
fn drops(broker: &Broker) -> [u64; 2] {
    let overview = Api::of(broker).get("/api/overview").ok();
    ["cycle", "unroutable"].map(|reason| overview["now"]["dropped"][reason].as_u64().unwrap())
}

#[test]
fn a_task_that_is_published_again_with_its_headers_goes_down_a_ladder_of_ttl_queues_every_time() {
    with_peers("", async |broker, peer| {
        peer.queue("work", "x-queue-type=quorum").await;
        for (rung, next) in [("upper", "lower"), ("lower", "work")] {
            let onward = format!("x-dead-letter-exchange= x-dead-letter-routing-key={next}");
            peer.queue(rung, &format!("x-queue-type=quorum x-message-ttl=1 {onward}")).await;
        }
        let (mut work, mut properties) = (peer.consume("work", "").await, persistent().with_headers(table("own=1")));
        for start in ["upper", "upper", "lower", "upper"] {
            assert!(peer.offer("", start, "task", properties).await);
            let task = receive(&mut work, 1).await.remove(0);
            assert_eq!(deaths(&task), ["lower expired 1", "upper expired 1"][..if start == "upper" { 2 } else { 1 }]);
            let headers = task.properties.headers().as_ref().unwrap().inner();
            assert_eq!(headers["x-first-death-queue"].as_long_string().unwrap().to_string(), start);
            assert!(headers.contains_key("own"));
            peer.ack(&task).await;
            properties = task.properties;
        }
        assert_eq!(drops(broker), [0, 0]);
    });
}

#[test]
fn an_at_least_once_queue_keeps_a_dead_letter_until_it_has_a_route() {
    with_peers("", async |broker, peer| {
        let strategy = "x-queue-type=quorum x-overflow=reject-publish x-dead-letter-strategy=at-least-once";
        peer.queue("source", &format!("{strategy} {TO_DEAD}")).await;
        peer.publish("", "source", ["letter"]).await;
        peer.reject(&peer.get("source").await).await;
        assert_eq!(peer.count("source").await, 0);
        peer.queue("dead", "").await;
        assert_eq!(body(&peer.await_get("dead").await), "letter");
        assert_eq!(drops(broker), [0, 0]);
    });
}

#[test]
fn dead_letters_that_are_dropped_are_all_counted_and_the_first_is_logged() {
    with_peers("", async |broker, peer| {
        peer.queue("loop", "x-message-ttl=0 x-dead-letter-exchange= x-dead-letter-routing-key=loop").await;
        peer.queue("astray", "x-message-ttl=0 x-dead-letter-exchange=missing").await;
        peer.publish("", "loop", ["1", "2", "3"]).await;
        peer.publish("", "astray", ["1", "2"]).await;
        eventually("all are counted", async || drops(broker) == [3, 2]).await;
        broker.stop();
        let log = Vec::from_iter(broker.rest_of_log().filter(|line| line.contains("dropping dead letters")));
        let has = |queue: &str, cause: &str| log.iter().any(|line| line.contains(queue) && line.contains(cause));
        assert!(log.len() == 2 && has("loop", "in a cycle") && has("astray", "exchange is missing"), "{log:#?}");
    });
}

#[test]
fn a_dead_letter_is_routed_by_its_bcc_keys_too_even_after_a_restart_and_does_not_show_them() {
    with_peers("", async |broker, peer| {
        peer.queue("source", "x-dead-letter-exchange=amq.direct").await;
        peer.queue("hidden", "x-dead-letter-exchange=amq.direct x-dead-letter-routing-key=replaced").await;
        peer.queue("last", "").await;
        peer.bind("hidden", "amq.direct", "secret").await;
        peer.bind("last", "amq.direct", "replaced").await;
        let mut headers = table("");
        headers.insert("BCC".into(), AMQPValue::FieldArray(vec![AMQPValue::LongString("secret".into())].into()));
        assert!(peer.offer("", "source", "letter", persistent().with_headers(headers)).await);

        let peer = Peer::after_restart(broker).await;
        peer.reject(&peer.get("source").await).await;
        let letter = peer.await_get("hidden").await;
        assert_eq!((body(&letter), letter.routing_key.as_str()), ("letter", "source"));
        assert!(!letter.properties.headers().as_ref().unwrap().inner().contains_key("BCC"));
        peer.reject(&letter).await;
        assert_eq!(deaths(&peer.await_get("last").await), ["hidden rejected 1", "source rejected 1"]);
        assert_eq!(peer.count("hidden").await, 0);
    });
}
