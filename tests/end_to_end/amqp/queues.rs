//! Queue types, expiry and purging.

use corecast::message::amqp::TableBuilder;
use corecast::wire::amqp::methods::*;

use super::peer::*;
use super::socket::{PERSISTENT, Socket};
use crate::clients::eventually;

/// Publishing is no use of a queue, whereas a passive declare is.
async fn await_expiry(peer: &Peer, queue: &str) {
    eventually(&format!("{queue} expires"), async || !peer.is_routed("", queue).await).await;
}

#[test]
fn a_queue_expires_only_while_it_has_no_consumer_and_stays_gone() {
    with_peers("", async |broker, peer| {
        // Sent together, so that the queues cannot expire in between.
        let (mut socket, arguments) = (Socket::connect(broker), TableBuilder::default().with_integer("x-expires", 700));
        let arguments = arguments.as_table();
        for queue in ["cancelled", "restarted"] {
            socket.send(QueueDeclare { queue, durable: true, no_wait: true, arguments, ..QueueDeclare::default() });
            socket.send(Consume { queue, consumer_tag: queue.as_bytes(), no_wait: true, ..Consume::default() });
        }
        assert!(matches!(socket.call(Qos::default()), Method::QosOk(_)));
        peer.queue("unused", "x-expires=800").await;
        await_expiry(&peer, "unused").await;
        assert!(peer.has_queue("cancelled").await && peer.has_queue("restarted").await);

        socket.send(Cancel { consumer_tag: b"cancelled", no_wait: true });
        await_expiry(&peer, "cancelled").await;
        let peer = Peer::after_restart(broker).await;
        assert!(!peer.has_queue("unused").await && !peer.has_queue("cancelled").await);
        await_expiry(&peer, "restarted").await;
    });
}

#[test]
fn quorum_queues_are_accepted_with_one_warning() {
    with_peers("", async |broker, peer| {
        for queue in QUEUES.repeat(2) {
            peer.queue(queue, "x-queue-type=quorum").await;
        }
        assert!(broker.await_log("quorum").contains("single node"));
        broker.stop();
        assert_eq!(Vec::from_iter(broker.rest_of_log().filter(|line| line.contains("quorum"))), NOTHING);
    });
}

#[test]
fn purging_a_large_queue_spares_what_is_held_and_what_follows_and_lasts() {
    const COUNT: u32 = 50_000;
    with_peers("", async |broker, peer| {
        peer.queue("q", &format!("x-max-priority=3 {TO_DEAD}")).await;
        peer.queue("dead", "").await;
        peer.publish("", "q", ["held"]).await;
        peer.get("q").await;
        let mut socket = Socket::connect(broker);
        let pair = [PERSISTENT, b"\x18\x00\x02\x03"].map(|properties| socket.frames_of("", "q", properties, b"purged"));
        socket.write(&pair.concat().repeat(COUNT as usize / 2));
        socket.send(QueuePurge { queue: "q", ..QueuePurge::default() });
        socket.publish("", "q", PERSISTENT, b"after");
        assert_eq!(socket.method(), QueuePurgeOk { messages: COUNT }.into());
        peer.await_count("q", 1).await;
        peer.publish("", "q", ["last"]).await;

        let peer = Peer::after_restart(broker).await;
        assert_eq!(peer.drain("q").await, ["held", "after", "last"]);
        assert_eq!(peer.count("dead").await, 0);
    });
}
