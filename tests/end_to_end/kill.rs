//! `kill -9` at random moments, under load. `CORECAST_KILL_ROUNDS=100` runs more rounds.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use corecast::client::{Client, Subscription};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::carriers::{Carrier, TCP, runs};
use crate::clients::*;
use crate::harness::{Broker, PATIENCE};

const FAMILIES: [&str; 5] = ["a", "b", "c", "d", "e"];
const PUBLISHERS: usize = 2;

/// By subject, which is a family and a publisher.
type Counts = HashMap<String, usize>;

fn payload(number: usize) -> String {
    format!("{number} {}", "x".repeat(if number % 500 == 499 { 70_000 } else { number * 37 % 600 }))
}

/// Publishes until it is told to stop. Every message must be acknowledged.
async fn publish(client: Client, name: usize, stop: Arc<AtomicBool>) -> Counts {
    let (mut counts, mut receipts) = (Counts::new(), std::collections::VecDeque::new());
    while !stop.load(Relaxed) {
        let subject = format!("{}.{name}", fastrand::choice(FAMILIES).unwrap());
        let count = counts.entry(subject.clone()).or_default();
        receipts.push_back(client.publish(&subject, &payload(*count)).persistent().send().await.unwrap());
        *count += 1;
        if receipts.len() > 64 {
            assert!(receipts.pop_front().unwrap().await.unwrap().backlogs > 0);
        }
    }
    for receipt in receipts {
        assert!(receipt.await.unwrap().backlogs > 0);
    }
    counts
}

/// Each subject's messages must come once each, whole and in order.
async fn receive(mut subscription: Subscription, seen: watch::Sender<Counts>) {
    while let Some(message) = subscription.next().await {
        subscription.ack(&message);
        seen.send_modify(|counts| {
            let next = counts.entry(message.address().to_string()).or_default();
            let got = text(&message);
            assert!(got == payload(*next), "{}: expected {next}, and got {got:.12}", message.address());
            *next += 1;
        });
    }
}

async fn run(carrier: Carrier, shards: usize, rounds: usize) {
    let mut broker = Broker::over(carrier, shards, &format!("{SMALL_SEGMENTS}storage.cache = \"256 KiB\""));
    let (subscriber, stop) = (connect(&broker).await, Arc::new(AtomicBool::new(false)));
    // Its messages stay live throughout, so reclaiming has to copy them.
    declare(&subscriber, "absent", "*.pinned").await;
    for family in FAMILIES {
        store(&subscriber, &format!("{family}.pinned"), [family]).await;
    }
    let (progress, mut seen) = watch::channel(Counts::new());
    let receiver = tokio::spawn(receive(subscriber.subscribe("*").durable("d").await.unwrap(), progress));
    let mut publishers = Vec::new();
    for name in 0..PUBLISHERS {
        publishers.push(tokio::spawn(publish(connect(&broker).await, name, stop.clone())));
    }

    for _ in 0..rounds {
        // Without this, most kills would find the clients still waiting to reconnect.
        let goal = seen.borrow().values().sum::<usize>() + 500;
        let flowing = seen.wait_for(|counts| counts.values().sum::<usize>() >= goal);
        drop(timeout(PATIENCE, flowing).await.expect("messages flow").expect("the receiver lives"));
        sleep(Duration::from_millis(fastrand::u64(..150))).await;
        if fastrand::u8(..4) == 0 {
            // The next kill comes during recovery.
            broker.respawn();
            sleep(Duration::from_millis(fastrand::u64(..30))).await;
        }
        broker.restart();
    }

    stop.store(true, Relaxed);
    let mut sent = Counts::new();
    for publisher in publishers {
        sent.extend(timeout(PATIENCE, publisher).await.expect("all is acknowledged").unwrap());
    }
    drop(timeout(PATIENCE, seen.wait_for(|counts| *counts == sent)).await.expect("all arrives").unwrap());
    subscriber.close().await.unwrap();
    receiver.await.unwrap();

    let client = restart(&mut broker).await;
    assert_eq!(held(&client, "d").await, 0);
    let mut pinned = drain(&client, "absent", "*.pinned").await;
    pinned.sort();
    assert_eq!(pinned, FAMILIES);
    let has_reclaimed = !broker.data_dir().join("logs-1/000-000000000000.segment").exists();
    eprintln!("{shards} shard(s), {rounds} rounds, {} messages", sent.values().sum::<usize>());
    assert!(has_reclaimed || shards > 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_acknowledged_is_lost_repeated_or_out_of_order() {
    let rounds = std::env::var("CORECAST_KILL_ROUNDS").map_or(4, |rounds| rounds.parse().unwrap());
    for (carrier, shards) in runs() {
        eprintln!("over {}", carrier.scheme);
        run(carrier, shards, if carrier == TCP { rounds } else { usize::div_ceil(rounds, 2) }).await;
    }
}
