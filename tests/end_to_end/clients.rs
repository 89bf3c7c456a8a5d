//! What the tests that use the Rust client share.

use std::time::{Duration, Instant};

use corecast::client::{Client, ErrorCode, Message, StoreError, Stored, Subscription};
use tokio::runtime::Runtime;

use crate::harness::{Broker, PATIENCE, shard_counts};

pub const SMALL_SEGMENTS: &str = "storage.segment = \"64 KiB\"\n";

/// Runs `test` once for each shard count, with a broker and a client of it.
pub fn with_brokers(config: &str, test: impl AsyncFn(&mut Broker, Client)) {
    for shards in shard_counts() {
        with_broker(shards, config, &test);
    }
}

pub fn with_broker(shards: usize, config: &str, test: impl AsyncFnOnce(&mut Broker, Client)) {
    eprintln!("on {shards} shard(s)");
    with_started(Broker::with_config(shards, config), test);
}

pub fn with_started(mut broker: Broker, test: impl AsyncFnOnce(&mut Broker, Client)) {
    let run = async {
        let client = connect(&broker).await;
        tokio::time::timeout(PATIENCE, test(&mut broker, client)).await
    };
    Runtime::new().unwrap().block_on(run).expect("the test ends");
}

pub async fn connect(broker: &Broker) -> Client {
    broker.options().connect(&broker.url()).await.unwrap()
}

/// Kills the broker and starts it again. A new client need not wait to reconnect, and hides no repeats.
pub async fn restart(broker: &mut Broker) -> Client {
    broker.restart();
    connect(broker).await
}

/// Makes a durable, and leaves it.
pub async fn declare(client: &Client, name: &str, pattern: &str) {
    drop(client.subscribe(pattern).durable(name).await.unwrap());
    client.flush().await.unwrap();
}

/// Publishes persistent messages, all at once, and waits until they are stored.
pub async fn store(client: &Client, subject: &str, payloads: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    let mut receipts = Vec::new();
    for payload in payloads {
        receipts.push(client.publish(subject, &payload).persistent().send().await.unwrap());
    }
    for receipt in receipts {
        receipt.await.unwrap();
    }
}

/// Publishes transient queue messages, and flushes.
pub async fn enqueue(client: &Client, subject: &str, payloads: impl IntoIterator<Item = impl AsRef<[u8]>>) {
    for payload in payloads {
        client.publish(subject, &payload).queue().await.unwrap();
    }
    client.flush().await.unwrap();
}

/// Fills the socket and the encoded buffer of a receiver that does not read, so that what follows waits in its outbox.
/// Says how many messages that took. They have QoS 0.
pub async fn clog(client: &Client, subject: &str) -> usize {
    for _ in 0..100 {
        client.publish(subject, &"0".repeat(10_000)).qos(0).await.unwrap();
    }
    client.flush().await.unwrap();
    100
}

/// The next `count` messages, without a verdict.
pub async fn take(subscription: &mut Subscription, count: usize) -> Vec<Message> {
    let mut messages = Vec::new();
    while messages.len() < count {
        messages.push(subscription.next().await.expect("the subscription lasts"));
    }
    messages
}

/// The payloads of the next `count` messages, which are acknowledged.
pub async fn consume(subscription: &mut Subscription, count: usize) -> Vec<String> {
    let mut payloads = Vec::new();
    while payloads.len() < count {
        let message = subscription.next().await.expect("the subscription lasts");
        subscription.ack(&message);
        payloads.push(text(&message));
    }
    payloads
}

/// Consumes all that a durable has.
pub async fn drain(client: &Client, name: &str, pattern: &str) -> Vec<String> {
    let count = held(client, name).await;
    let mut subscription = client.subscribe(pattern).durable(name).await.unwrap();
    let payloads = consume(&mut subscription, count).await;
    client.flush().await.unwrap();
    payloads
}

/// How many messages a durable has, waiting or with subscribers.
pub async fn held(client: &Client, name: &str) -> usize {
    let durable = client.durables().await.unwrap().into_iter().find(|durable| durable.name == name).unwrap();
    (durable.waiting + durable.unsettled) as usize
}

pub fn text(message: &Message) -> String {
    String::from_utf8(message.payload().into()).unwrap()
}

pub fn header(message: &Message, name: &str) -> Option<String> {
    message.headers().iter().find(|(it, _)| *it == name).map(|(_, value)| String::from_utf8_lossy(value).into())
}

/// Numbers from 0, each padded to `len` bytes.
pub fn numbered(count: usize, len: usize) -> Vec<String> {
    (0..count).map(|number| format!("{number:0len$}")).collect()
}

#[track_caller]
pub fn refusal_code(answer: Result<Stored, StoreError>) -> ErrorCode {
    let Err(StoreError::Refused(refused)) = answer else { panic!("expected a refusal, and got {answer:?}") };
    refused.code
}

/// Waits for something that the broker announces to nobody.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE / 2;
    while !holds().await {
        assert!(Instant::now() < deadline, "it never happened that {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
