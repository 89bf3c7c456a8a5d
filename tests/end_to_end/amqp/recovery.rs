//! What a restart keeps, and what it must not bring back.

use lapin::BasicProperties;

use super::peer::*;
use crate::clients::{SMALL_SEGMENTS, eventually, numbered, with_broker};
use crate::harness::Broker;

/// Each has the dead-letter arguments too.
const RULES: [(&str, &str); 8] = [
    ("ranked", "x-max-priority=10"),
    ("short", "x-max-length=2"),
    ("light", "x-max-length-bytes=4 x-overflow=reject-publish"),
    ("strict", "x-max-length=1 x-overflow=reject-publish-dlx"),
    ("brief", "x-message-ttl=1"),
    ("limited", "x-queue-type=quorum x-delivery-limit=1"),
    ("single", "x-single-active-consumer=true"),
    ("idle", "x-expires=3600000 x-queue-mode=lazy"),
];
const KINDS: [&str; 4] = ["direct", "fanout", "topic", "headers"];

fn internal() -> ExchangeDeclareOptions {
    ExchangeDeclareOptions { internal: true, ..durable_exchange() }
}

fn auto_delete() -> ExchangeDeclareOptions {
    ExchangeDeclareOptions { auto_delete: true, ..durable_exchange() }
}

async fn declare_all(peer: &Peer) {
    for (queue, arguments) in RULES {
        peer.queue(queue, &format!("{arguments} {TO_DEAD}")).await;
    }
    for kind in KINDS {
        peer.exchange(kind, kind).await;
    }
    peer.exchange_with("inner", "fanout", internal(), "").await.unwrap();
    peer.exchange_with("picky", "direct", durable_exchange(), "alternate-exchange=inner").await.unwrap();
}

/// Makes what is to last.
async fn furnish(peer: &Peer) {
    declare_all(peer).await;
    for queue in ["dead", "routed", "emptied"] {
        peer.queue(queue, "").await;
    }
    for queue in QUEUES {
        peer.queue(queue, "").await;
        peer.bind(queue, "fanout", "").await;
    }
    for (exchange, key, arguments) in [
        ("direct", "a.*", ""),
        ("topic", "a.*", ""),
        ("amq.topic", "#.z", ""),
        ("inner", "", ""),
        ("headers", "", "x-match=all a=1 b=two"),
        ("headers", "", "x-match=any c=3 d=true"),
    ] {
        peer.bind_with("routed", exchange, key, arguments).await.unwrap();
    }
    peer.exchange_bind("inner".into(), "topic".into(), "via.#".into(), Default::default(), table("")).await.unwrap();
}

/// Leaves messages, and things that are to go, for [`check`] to look at.
async fn stock(peer: &Peer) {
    peer.publish("", "ranked", ["A", "B"]).await;
    assert!(peer.offer("", "ranked", "middle", persistent().with_priority(5)).await);
    peer.publish("", "short", ["1", "2"]).await;
    peer.publish("", "light", ["abc"]).await;
    peer.publish("", "strict", ["first"]).await;
    peer.publish("", "limited", ["tried"]).await;
    peer.requeue(&peer.get("limited").await).await;
    // A quorum queue keeps a transient message too.
    assert!(peer.offer("", "limited", "transient", BasicProperties::default()).await);

    peer.publish("fanout", "", numbered(QUEUES.len(), 100)).await;
    for (taken, queue) in QUEUES.into_iter().enumerate() {
        for _ in 0..taken {
            peer.ack(&peer.get(queue).await).await;
        }
        // Its confirm shows that the acknowledgements before it are stored.
        peer.publish("", queue, ["own"]).await;
    }

    peer.queue_with("passing", QueueDeclareOptions::durable().auto_delete(), "").await.unwrap();
    peer.exchange_with("passing", "fanout", auto_delete(), "").await.unwrap();
    peer.bind("passing", "passing", "").await;
    stock_what_goes(peer).await;
}

async fn stock_what_goes(peer: &Peer) {
    let exclusive = QueueDeclareOptions { durable: true, ..QueueDeclareOptions::exclusive() };
    peer.queue_with("exclusive", exclusive, "").await.unwrap();
    peer.queue_with("transient", Default::default(), "").await.unwrap();
    peer.queue("deleted", "").await;
    peer.queue("reborn", "x-max-length=9").await;
    for queue in ["exclusive", "transient", "deleted", "reborn"] {
        peer.bind(queue, "direct", "gone").await;
    }
    peer.publish("direct", "gone", ["gone"]).await;
    assert_eq!([peer.delete("deleted").await, peer.delete("reborn").await], [1, 1]);
    peer.queue("reborn", "").await;

    peer.exchange_with("transient", "fanout", Default::default(), "").await.unwrap();
    peer.exchange("deleted", "fanout").await;
    for exchange in ["transient", "deleted", "direct"] {
        peer.bind("routed", exchange, "gone").await;
    }
    peer.exchange_delete("deleted".into(), Default::default()).await.unwrap();
    peer.unbind("routed", "direct", "gone").await;

    peer.publish("", "emptied", ["purged"]).await;
    assert_eq!(peer.purge("emptied").await, 1);
    assert!(peer.offer("", "emptied", "transient", BasicProperties::default()).await);
}

/// Leaves things as [`furnish`] did.
async fn check(peer: &Peer) {
    for (queue, _) in RULES {
        assert!(peer.has_queue(queue).await, "{queue}");
    }
    check_what_goes(peer).await;
    check_rules(peer).await;
    check_routes(peer).await;
    // Any difference would be refused.
    declare_all(peer).await;
    for (taken, queue) in QUEUES.into_iter().enumerate() {
        assert_eq!(peer.drain(queue).await, [&numbered(QUEUES.len(), 100)[taken..], &["own".into()]].concat());
    }
    assert!(peer.has_exchange("passing").await);
    peer.cancel(peer.consume("passing", "").await).await;
    assert!(!peer.has_queue("passing").await && !peer.has_exchange("passing").await);
}

async fn check_what_goes(peer: &Peer) {
    for name in ["exclusive", "transient", "deleted"] {
        assert!(!peer.has_queue(name).await && !peer.has_exchange(name).await, "{name}");
    }
    assert!(!peer.is_routed("direct", "gone").await);
    for exchange in ["transient", "deleted"] {
        peer.exchange(exchange, "fanout").await;
        assert!(!peer.is_routed(exchange, "gone").await, "{exchange}");
        peer.exchange_delete(exchange.into(), Default::default()).await.unwrap();
    }
    peer.queue("reborn", "").await;
    assert_eq!((peer.delete("reborn").await, peer.count("emptied").await), (0, 0));
}

async fn check_rules(peer: &Peer) {
    let next_death = async || {
        let letter = peer.await_get("dead").await;
        peer.ack(&letter).await;
        format!("{}: {}", body(&letter), deaths(&letter).join(", "))
    };
    assert!(peer.offer("", "ranked", "C", persistent().with_priority(9)).await);
    assert_eq!(peer.drain("ranked").await, ["C", "middle", "A", "B"]);

    peer.publish("", "short", ["3"]).await;
    assert_eq!(next_death().await, "1: short maxlen 1");
    assert_eq!(peer.drain("short").await, ["2", "3"]);

    assert!(!peer.offer("", "light", "de", persistent()).await && peer.offer("", "light", "d", persistent()).await);
    assert_eq!(peer.drain("light").await, ["abc", "d"]);

    assert!(!peer.offer("", "strict", "second", persistent()).await);
    assert_eq!(next_death().await, "second: strict maxlen 1");
    assert_eq!(peer.drain("strict").await, ["first"]);

    peer.publish("", "brief", ["late"]).await;
    assert_eq!(next_death().await, "late: brief expired 1");

    let tried = peer.get("limited").await;
    assert!(tried.redelivered);
    peer.requeue(&tried).await;
    assert_eq!(next_death().await, "tried: limited delivery_limit 1");
    assert_eq!(peer.drain("limited").await, ["transient"]);

    let (mut active, waiting) = (peer.consume("single", "").await, peer.consume("single", "").await);
    peer.publish("", "single", numbered(4, 1)).await;
    assert_eq!(peer.cancel(waiting).await.len(), 0);
    for delivery in receive(&mut active, 4).await {
        peer.ack(&delivery).await;
    }
    peer.cancel(active).await;
}

async fn check_routes(peer: &Peer) {
    let mut expected = Vec::new();
    for (exchange, key, headers, is_routed) in [
        ("direct", "a.*", "", true),
        ("direct", "a.b", "", false),
        ("topic", "a.b", "", true),
        ("topic", "b.a", "", false),
        ("topic", "via.inner", "", true),
        ("amq.topic", "x.y.z", "", true),
        ("picky", "unknown", "", true),
        ("headers", "", "a=1 b=two", true),
        ("headers", "", "a=1", false),
        ("headers", "", "d=true", true),
        ("headers", "", "c=4", false),
    ] {
        let label = format!("{exchange} {key} {headers}");
        assert!(peer.offer(exchange, key, &label, persistent().with_headers(table(headers))).await);
        expected.extend(is_routed.then_some(label));
    }
    assert_eq!(peer.drain("routed").await, expected);
    let other = peer.sibling().await;
    other.confirm_select(Default::default()).await.unwrap();
    assert_refused(other.send("inner", "", "", persistent()).await.await, 403, "internal");
}

/// Stocks, lets `interrupt` end the broker, and checks, `rounds` times over.
async fn survive(broker: &mut Broker, mut peer: Peer, rounds: usize, interrupt: impl AsyncFn(&mut Broker, usize)) {
    furnish(&peer).await;
    for round in 0..rounds {
        stock(&peer).await;
        // The broker's going is not the consumer's leaving, so the auto-delete queue stays.
        let _consumer = peer.consume("passing", "").await;
        interrupt(broker, round).await;
        peer = Peer::after_restart(broker).await;
        check(&peer).await;
    }
}

#[test]
fn a_clean_restart_keeps_all_that_is_durable_and_nothing_else() {
    with_peers("", async |broker, peer| survive(broker, peer, 2, async |broker, _| broker.stop()).await);
}

#[test]
fn kill_9_keeps_all_that_is_durable_and_nothing_else() {
    with_peers("", async |broker, peer| survive(broker, peer, 2, async |broker, _| broker.kill()).await);
}

#[test]
fn other_shard_counts_keep_all_that_is_durable_and_nothing_else() {
    with_broker(1, "", async |broker, _| {
        let peer = Peer::connect(broker).await;
        survive(broker, peer, 3, async |broker, round| broker.reconfigure([3, 2, 1][round], "")).await;
    });
}

#[test]
fn shared_messages_survive_several_moves_to_other_shard_counts_in_a_row() {
    with_broker(1, "", async |broker, _| {
        let peer = Peer::connect(broker).await;
        let move_twice = async |broker: &mut Broker, _| {
            broker.reconfigure(3, "");
            broker.restart();
            broker.reconfigure(2, "");
        };
        survive(broker, peer, 1, move_twice).await;
    });
}

#[test]
fn reclaiming_the_log_keeps_all_that_is_durable_and_nothing_else() {
    let reclaim = async |broker: &mut Broker, _| {
        let is_segment = |path: &std::path::PathBuf| path.extension().is_some_and(|it| it == "segment");
        let old = Vec::from_iter(broker.files().into_iter().map(|(path, _)| path).filter(is_segment));
        let peer = Peer::connect(broker).await;
        let churn = async || {
            for queue in QUEUES.map(|name| format!("churn.{name}")) {
                peer.queue(&queue, "").await;
                peer.publish("", &queue, numbered(10, 10_000)).await;
                peer.delete(&queue).await;
            }
            !old.iter().any(|path| path.exists())
        };
        eventually("the old segments are gone", churn).await;
    };
    with_peers(SMALL_SEGMENTS, async |broker, peer| survive(broker, peer, 2, &reclaim).await);
}

#[test]
fn what_is_published_after_each_crash_follows_what_was_there() {
    with_peers("", async |broker, mut peer| {
        peer.queue("q", "").await;
        for body in ["A", "B", "C"] {
            peer.publish("", "q", [body]).await;
            peer = Peer::after_restart(broker).await;
        }
        peer.publish("", "q", ["D"]).await;
        broker.stop();
        assert_eq!(Peer::after_restart(broker).await.drain("q").await, ["A", "B", "C", "D"]);
    });
}

#[test]
fn a_crash_in_mid_stream_keeps_every_confirmed_message_and_leaves_no_gap() {
    with_peers(SMALL_SEGMENTS, async |broker, peer| {
        let sent = numbered(1000, 500);
        for queue in QUEUES {
            peer.queue(queue, "").await;
            peer.bind(queue, "amq.fanout", "").await;
        }
        let mut confirms = Vec::new();
        for body in &sent {
            confirms.push(peer.send("amq.fanout", "", body, persistent()).await);
        }
        assert!(confirms.swap_remove(300).await.unwrap().is_ack());
        Peer::after_restart(broker).await.publish("amq.fanout", "", ["after"]).await;
        let peer = Peer::after_restart(broker).await;
        for queue in QUEUES {
            let mut kept = peer.drain(queue).await;
            assert_eq!(kept.pop().unwrap(), "after");
            assert!(kept.len() > 300 && sent.starts_with(&kept), "{queue} has {}", kept.len());
        }
    });
}

#[test]
fn what_was_unacknowledged_at_a_crash_comes_again_in_its_place_and_marked() {
    with_peers("", async |broker, peer| {
        peer.queue("q", "").await;
        peer.publish("", "q", ["held", "done"]).await;
        peer.get("q").await;
        peer.ack(&peer.get("q").await).await;
        peer.publish("", "q", ["fresh"]).await;
        let peer = Peer::after_restart(broker).await;
        let (first, second) = (peer.get("q").await, peer.get("q").await);
        assert_eq!((body(&first), first.redelivered, body(&second)), ("held", true, "fresh"));
    });
}
