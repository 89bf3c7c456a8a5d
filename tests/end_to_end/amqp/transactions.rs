//! Transactions that mix publishes and acknowledgements.

use super::peer::*;

/// In a transaction: acknowledges `a`, rejects `b`, requeues `c`, and publishes to queues on all shards.
async fn begin(peer: &Peer) -> Peer {
    peer.queue("in", TO_DEAD).await;
    peer.queue("dead", "").await;
    peer.publish("", "in", ["a", "b", "c"]).await;
    for queue in QUEUES {
        peer.queue(queue, "").await;
        peer.bind(queue, "amq.fanout", "").await;
    }
    let worker = peer.sibling().await;
    worker.tx_select().await.unwrap();
    let held = [worker.get("in").await, worker.get("in").await, worker.get("in").await];
    worker.publish("amq.fanout", "", ["first"]).await;
    worker.ack(&held[0]).await;
    worker.reject(&held[1]).await;
    worker.requeue(&held[2]).await;
    worker.publish("amq.fanout", "", ["second"]).await;
    for queue in QUEUES.into_iter().chain(["in", "dead"]) {
        assert_eq!(worker.count(queue).await, 0, "{queue} before the commit");
    }
    worker
}

async fn assert_state(peer: &Peer, input: &[&str], output: &[&str]) {
    assert_eq!(peer.drain("in").await, input);
    for queue in QUEUES {
        assert_eq!(peer.drain(queue).await, output, "{queue}");
    }
}

#[test]
fn a_commit_applies_publishes_and_verdicts_and_they_survive_kill_9() {
    with_peers("", async |broker, peer| {
        let worker = begin(&peer).await;
        worker.tx_commit().await.unwrap();
        let peer = Peer::after_restart(broker).await;
        assert_state(&peer, &["c"], &["first", "second"]).await;
        assert_eq!(body(&peer.await_get("dead").await), "b");
    });
}

#[test]
fn a_rollback_drops_the_publishes_and_leaves_the_messages_to_be_acknowledged_again() {
    with_peers("", async |_, peer| {
        let worker = begin(&peer).await;
        worker.tx_rollback().await.unwrap();
        assert_eq!(worker.count("in").await, 0);
        worker.basic_ack(2, BasicAckOptions { multiple: true }).await.unwrap();
        worker.publish("amq.fanout", "", ["instead"]).await;
        worker.tx_commit().await.unwrap();
        worker.close().await;
        assert_state(&peer, &["c"], &["instead"]).await;
        assert_eq!(peer.count("dead").await, 0);
    });
}

#[test]
fn closing_or_crashing_before_the_commit_undoes_everything() {
    for crashes in [false, true] {
        with_peers("", async |broker, mut peer| {
            let worker = begin(&peer).await;
            if crashes {
                peer = Peer::after_restart(broker).await;
            } else {
                worker.close().await;
            }
            assert_state(&peer, &["a", "b", "c"], &[]).await;
            assert_eq!(peer.count("dead").await, 0);
        });
    }
}

#[test]
fn a_commit_that_a_full_queue_refuses_fails_and_acknowledges_nothing() {
    with_peers("", async |_, peer| {
        peer.queue("full", "x-max-length=0 x-overflow=reject-publish").await;
        let worker = begin(&peer).await;
        worker.publish("", "full", ["refused"]).await;
        assert_refused(worker.tx_commit().await, 406, "partial tx completion");
        peer.await_count("in", 3).await;
        assert_eq!(peer.drain("in").await, ["a", "b", "c"]);
    });
}
