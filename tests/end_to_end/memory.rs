//! The memory budget, and the limit on connections.

use std::io::Read;
use std::net::TcpStream;
use std::time::Duration;

use corecast::address::Subject;
use corecast::client::Client;
use corecast::message::Draft;
use corecast::wire::native::{BrokerFrame, ClientFrame, CloseReason, FilterKind, Subscribe, encode_publish};

use crate::clients::*;
use crate::congestion::{feed_a_healthy_subscriber, stalled};
use crate::harness::{Broker, PATIENCE, shard_counts};
use crate::last_values::{many, set};
use crate::raw::Raw;

/// Runs `test` with a budget of this many MiB for each shard.
fn with_share(mib: usize, test: impl AsyncFn(&mut Broker, Client, usize)) {
    for shards in shard_counts() {
        let config = format!("limits.max_payload = 1048576\nlimits.memory = \"{} MiB\"", mib * shards);
        with_broker(shards, &config, async |broker, client| test(broker, client, shards).await);
    }
}

#[test]
fn the_worst_laggards_give_way_first_and_a_healthy_subscriber_not_at_all() {
    with_share(4, async |broker, client, shards| {
        // Connections go to the shards in turn, so each shard has one of each kind.
        let mild = Vec::from_iter((0..shards).map(|_| stalled(broker, "mild")));
        let worst = Vec::from_iter((0..shards).map(|_| stalled(broker, "worst")));
        let sent = clog(&client, "mild").await;
        feed_a_healthy_subscriber(broker, &client, "worst", 6000).await;
        for (mut mild, mut worst) in mild.into_iter().zip(worst) {
            let (messages, missed) = mild.catch_up();
            assert_eq!((messages.len(), missed), (sent, 0));
            let (messages, missed) = worst.catch_up();
            assert!(messages.len() < 4096 && messages.len() + missed == 6000, "{} and {missed}", messages.len());
        }
    });
}

#[test]
fn a_laggard_with_nothing_to_shed_is_closed() {
    with_share(1, async |broker, client, _| {
        let slow = stalled(broker, "a");
        for payload in numbered(300, 10_000) {
            client.publish("a", &payload).qos(9).await.unwrap();
        }
        client.flush().await.unwrap();
        let line = broker.await_log("limits.memory");
        assert!(line.contains(&format!("id={} ", slow.id)), "{line}");
    });
}

#[test]
fn half_received_messages_count() {
    with_share(1, async |broker, client, shards| {
        let mut frame = Vec::new();
        encode_publish(&Draft::new(Subject::new("a").unwrap(), &vec![0; 1 << 20]), &mut frame);
        let mut senders = Vec::from_iter((0..8 * shards).map(|_| Raw::connect(broker)));
        senders.iter_mut().for_each(|sender| sender.try_write(&frame[..800_000]));
        // A shard has room for one, and an overdraft for four more.
        (0..2 * shards).for_each(|_| _ = broker.await_log("limits.memory"));
        feed_a_healthy_subscriber(broker, &client, "a", 100).await;
    });
}

#[test]
fn a_message_larger_than_the_budget_gets_through() {
    with_brokers("limits.memory = \"1 MiB\"", async |broker, client| {
        let mut subscribers = [(); 3].map(|()| Raw::subscriber(broker, "a"));
        client.publish("a", &vec![7; 4 << 20]).await.unwrap();
        client.flush().await.unwrap();
        subscribers.iter_mut().for_each(|it| assert_eq!(it.message().payload().len(), 4 << 20));
    });
}

#[test]
fn a_message_larger_than_the_budget_gets_through_behind_others() {
    with_brokers("limits.memory = \"3 MiB\"", async |broker, client| {
        let mut subscriber = stalled(broker, "a");
        client.publish("a", &"1".repeat(300_000)).await.unwrap();
        client.flush().await.unwrap();
        client.publish("a", &"2".repeat(4 << 20)).await.unwrap();
        client.flush().await.unwrap();
        let (messages, missed) = subscriber.catch_up();
        assert_eq!((messages.len(), missed), (2, 0));
    });
}

#[test]
fn slow_joiners_are_not_closed_for_last_values_that_they_share_with_the_broker() {
    with_broker(1, "limits.memory = \"8 MiB\"", async |broker, client| {
        set(&client, many(1500, 1000)).await;
        let joiners = [(); 10].map(|()| {
            let mut joiner = Raw::connect(broker).with_fixed_buffer();
            let subscribe = Subscribe { last_values: true, ..Subscribe::new(1, FilterKind::Pattern, b"*") };
            joiner.send(ClientFrame::Subscribe(subscribe));
            assert_eq!(joiner.next(), Some(BrokerFrame::Subscribed { id: 1 }));
            joiner
        });
        // Beyond the time that a joiner has to catch up.
        tokio::time::sleep(Duration::from_millis(2500)).await;
        for mut joiner in joiners {
            (0..1500).for_each(|_| _ = joiner.message());
            assert_eq!(joiner.next(), Some(BrokerFrame::CaughtUp { id: 1 }));
        }
    });
}

#[test]
fn connections_beyond_the_limit_are_told_so_in_their_protocol() {
    with_brokers("limits.connections = 2", async |broker, client| {
        let second = async_nats::connect(&broker.nats).await.unwrap();
        let mut native = Raw::open(broker);
        assert!(matches!(native.next(), Some(BrokerFrame::Closing { reason: CloseReason::LIMIT, .. })));
        assert_eq!(native.next(), None);
        let (mut nats, mut said) = (TcpStream::connect(&broker.nats).unwrap(), String::new());
        nats.set_read_timeout(Some(PATIENCE)).unwrap();
        nats.read_to_string(&mut said).unwrap();
        assert!(said.starts_with("INFO ") && said.ends_with("-ERR 'maximum connections exceeded'\r\n"), "{said}");
        broker.await_log("raise limits.connections");
        let error = Client::connect(&broker.url()).await.unwrap_err().to_string();
        assert!(error.contains("too many connections"), "{error}");

        client.flush().await.unwrap();
        drop(second);
        eventually("there is room again", async || Client::connect(&broker.url()).await.is_ok()).await;
    });
}
