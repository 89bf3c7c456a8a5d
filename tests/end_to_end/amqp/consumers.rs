//! Who gets a queue's messages, and how many at a time.

use super::peer::*;
use crate::clients::{eventually, numbered};

const EACH: usize = 20;

/// Fills all of [`QUEUES`], and consumes from each.
async fn consume_all(peer: &Peer) -> Vec<lapin::Consumer> {
    let mut consumers = Vec::new();
    for queue in QUEUES {
        peer.queue(queue, "").await;
        peer.publish("", queue, numbered(EACH, 2)).await;
        consumers.push(peer.consume(queue, "").await);
    }
    consumers
}

/// How many messages have left each of [`QUEUES`].
async fn taken(peer: &Peer) -> Vec<usize> {
    let mut taken = Vec::new();
    for queue in QUEUES {
        taken.push(EACH - peer.count(queue).await);
    }
    taken
}

/// Waits until so many have left in all, and checks that no more follow.
async fn await_taken(peer: &Peer, total: usize) {
    let sum = async || taken(peer).await.iter().sum::<usize>();
    eventually(&format!("{total} are taken"), async || sum().await >= total).await;
    assert_eq!(sum().await, total);
}

async fn ack_through(peer: &Peer, tag: usize) {
    peer.basic_ack(tag as u64, BasicAckOptions { multiple: true }).await.unwrap();
}

#[test]
fn each_consumer_has_its_own_prefetch_and_a_change_reaches_those_that_run() {
    with_peers("", async |_, peer| {
        peer.prefetch(2, false).await;
        let mut consumers = consume_all(&peer).await;
        await_taken(&peer, 16).await;
        peer.ack(&receive(&mut consumers[5], 1).await[0]).await;
        await_taken(&peer, 17).await;
        assert_eq!(taken(&peer).await, [2, 2, 2, 2, 2, 3, 2, 2]);

        peer.prefetch(5, false).await;
        await_taken(&peer, 41).await;
        peer.prefetch(1, false).await;
        let held = receive(&mut consumers[0], 5).await;
        for (delivery, total) in held.iter().zip([41, 41, 41, 41, 42]) {
            peer.ack(delivery).await;
            await_taken(&peer, total).await;
        }
        peer.prefetch(0, false).await;
        await_taken(&peer, 8 * EACH).await;
    });
}

#[test]
fn a_channels_prefetch_is_shared_by_consumers_on_all_shards_and_a_change_reaches_them() {
    with_peers("", async |_, peer| {
        peer.prefetch(3, true).await;
        let mut consumers = consume_all(&peer).await;
        await_taken(&peer, 3).await;
        peer.prefetch(10, true).await;
        await_taken(&peer, 10).await;
        // Once a consumer's queue is empty, its share goes to the others.
        peer.prefetch(2, true).await;
        ack_through(&peer, 8).await;
        await_taken(&peer, 10).await;
        for tag in (10..8 * EACH).step_by(2) {
            ack_through(&peer, tag).await;
            await_taken(&peer, tag + 2).await;
        }
        for consumer in &mut consumers {
            assert_eq!(bodies(&receive(consumer, EACH).await), numbered(EACH, 2));
        }
    });
}

#[test]
fn both_prefetches_hold_at_once_and_neither_binds_another_channel() {
    with_peers("", async |_, peer| {
        peer.prefetch(2, false).await;
        peer.prefetch(11, true).await;
        let _consumers = consume_all(&peer).await;
        await_taken(&peer, 11).await;
        assert!(taken(&peer).await.iter().all(|&count| count <= 2));
        peer.prefetch(0, true).await;
        await_taken(&peer, 16).await;
        let other = peer.sibling().await;
        assert_eq!(bodies(&receive(&mut other.consume("q0", "").await, EACH - 2).await), numbered(EACH, 2)[2..]);
    });
}

#[test]
fn idle_consumers_do_not_use_up_a_channels_prefetch() {
    with_peers("", async |broker, peer| {
        peer.prefetch(1, true).await;
        let (publisher, mut consumers) = (Peer::connect(broker).await, Vec::new());
        for queue in QUEUES {
            peer.queue(queue, "").await;
            consumers.push(peer.consume(queue, "").await);
        }
        for index in (0..8).chain((0..8).rev()) {
            publisher.publish("", QUEUES[index], [QUEUES[index]]).await;
            let delivery = receive(&mut consumers[index], 1).await.remove(0);
            assert_eq!(body(&delivery), QUEUES[index]);
            peer.ack(&delivery).await;
        }
    });
}

#[test]
fn a_lower_priority_consumer_gets_only_what_the_higher_has_no_room_for() {
    with_peers("", async |broker, peer| {
        let (low, high) = (Peer::connect(broker).await, Peer::connect(broker).await);
        high.prefetch(3, false).await;
        for queue in &QUEUES[..4] {
            peer.queue(queue, "").await;
            let (mut second, mut first) = (low.consume(queue, "").await, high.consume(queue, "x-priority=5").await);
            let last = low.consume(queue, "x-priority=-1").await;
            peer.publish("", queue, numbered(6, 1)).await;
            assert_eq!(bodies(&receive(&mut second, 3).await), ["3", "4", "5"]);
            let held = receive(&mut first, 3).await;
            assert_eq!(bodies(&held), ["0", "1", "2"]);
            high.ack(&held[0]).await;
            high.publish("", queue, ["6", "7"]).await;
            assert_eq!(bodies(&receive(&mut second, 1).await), ["7"]);
            assert_eq!(bodies(&high.cancel(first).await), ["6"]);
            assert_eq!(low.cancel(last).await.len(), 0);
        }
    });
}

#[test]
fn a_single_active_consumer_gets_everything_and_the_oldest_other_takes_over() {
    with_peers("", async |broker, peer| {
        peer.queue("q", "x-single-active-consumer=true").await;
        let mut all = Vec::new();
        for _ in 0..3 {
            let own = Peer::connect(broker).await;
            own.prefetch(2, false).await;
            all.push((own.consume("q", "").await, own));
        }
        let [(mut first, a), (mut second, b), (mut third, _c)] = all.try_into().ok().unwrap();
        peer.publish("", "q", numbered(5, 1)).await;
        let held = receive(&mut first, 2).await;
        assert_eq!((bodies(&held), peer.count("q").await), (numbered(2, 1), 3), "the others wait though it is full");

        // Its unacknowledged messages stay first in line.
        a.connection.close(200, "".into()).await.unwrap();
        let again = receive(&mut second, 2).await;
        assert_eq!((bodies(&again), again[0].redelivered), (numbered(2, 1), true));
        assert_eq!(b.cancel(second).await.len(), 0);
        assert_eq!(bodies(&receive(&mut third, 2).await), ["2", "3"]);
    });
}

#[test]
fn a_higher_priority_takes_over_a_single_active_quorum_queue_once_the_active_consumer_has_settled() {
    with_peers("", async |broker, peer| {
        peer.queue("q", "x-queue-type=quorum x-single-active-consumer=true").await;
        let (low, high) = (Peer::connect(broker).await, Peer::connect(broker).await);
        let mut first = low.consume("q", "").await;
        peer.publish("", "q", ["1"]).await;
        let held = receive(&mut first, 1).await.remove(0);
        let mut second = high.consume("q", "x-priority=5").await;
        peer.publish("", "q", ["2"]).await;
        assert_eq!(peer.count("q").await, 1, "neither gets it while an earlier one may come back");
        low.requeue(&held).await;
        let taken = receive(&mut second, 2).await;
        assert_eq!(bodies(&taken), ["1", "2"]);

        let mut lesser = low.consume("q", "x-priority=3").await;
        let mut equal = low.consume("q", "x-priority=5").await;
        peer.publish("", "q", ["3"]).await;
        assert_eq!(bodies(&receive(&mut second, 1).await), ["3"]);
        assert_eq!(high.cancel(second).await.len(), 0);
        peer.publish("", "q", ["4"]).await;
        assert_eq!(bodies(&receive(&mut equal, 1).await), ["4"]);
        assert_eq!(low.cancel(equal).await.len(), 0);
        peer.publish("", "q", ["5"]).await;
        low.ack(&receive(&mut lesser, 1).await[0]).await;

        // An idle consumer is replaced at once.
        let mut highest = high.consume("q", "x-priority=9").await;
        peer.publish("", "q", ["6"]).await;
        assert_eq!(bodies(&receive(&mut highest, 1).await), ["6"]);
        assert_eq!([low.cancel(first).await.len(), low.cancel(lesser).await.len()], [0, 0]);
    });
}

#[test]
fn a_single_active_consumer_goes_on_with_its_whole_prefetch_after_a_higher_one_has_come_and_gone() {
    with_peers("", async |broker, peer| {
        peer.queue("q", "x-queue-type=quorum x-single-active-consumer=true").await;
        let (low, high) = (Peer::connect(broker).await, Peer::connect(broker).await);
        low.prefetch(2, false).await;
        let mut consumer = low.consume("q", "").await;
        peer.publish("", "q", numbered(8, 1)).await;
        for pair in numbered(8, 1).chunks(2) {
            let held = receive(&mut consumer, 2).await;
            assert_eq!(bodies(&held), pair);
            assert_eq!(high.cancel(high.consume("q", "x-priority=5").await).await.len(), 0);
            low.basic_ack(held[1].delivery_tag, BasicAckOptions { multiple: true }).await.unwrap();
        }
    });
}

#[test]
fn a_single_active_classic_queue_does_not_go_by_priority() {
    with_peers("", async |_, peer| {
        peer.queue("q", "x-single-active-consumer=true").await;
        let (mut first, second) = (peer.consume("q", "").await, peer.consume("q", "x-priority=5").await);
        peer.publish("", "q", ["1"]).await;
        assert_eq!(bodies(&receive(&mut first, 1).await), ["1"]);
        assert_eq!(peer.cancel(second).await.len(), 0);
    });
}

#[test]
fn direct_reply_to_brings_each_requester_its_own_answers_while_it_consumes() {
    const REPLY_TO: &str = "amq.rabbitmq.reply-to";
    with_peers("", async |broker, server| {
        server.queue("rpc", "").await;
        let mut requesters = Vec::new();
        for name in ["a", "b", "c", "d"] {
            let (peer, no_ack) =
                (Peer::connect(broker).await, BasicConsumeOptions { no_ack: true, ..Default::default() });
            let replies = peer.basic_consume(REPLY_TO.into(), "".into(), no_ack, table("")).await.unwrap();
            assert!(peer.offer("", "rpc", name, persistent().with_reply_to(REPLY_TO.into())).await);
            let inbox = server.get("rpc").await.properties.reply_to().clone().unwrap();
            requesters.push((name, peer, replies, inbox));
        }
        for (name, _, _, inbox) in &requesters {
            server.publish("", inbox.as_str(), [name, "end"]).await;
        }
        for (name, peer, mut replies, inbox) in requesters {
            assert_eq!(bodies(&receive(&mut replies, 2).await), [name, "end"]);
            assert!(server.has_queue(inbox.as_str()).await);
            peer.cancel(replies).await;
            assert!(!server.has_queue(inbox.as_str()).await && !server.is_routed("", inbox.as_str()).await);
            let request = peer.send("", "rpc", name, persistent().with_reply_to(REPLY_TO.into())).await;
            assert_refused(request.await, 406, "fast reply consumer does not exist");
        }
    });
}
