//! A lapin channel, with short forms of what the tests do all the time.

use std::ops::Deref;
use std::sync::Arc;

use futures_lite::StreamExt;
use lapin::message::Delivery;
pub use lapin::options::*;
use lapin::types::{AMQPValue, FieldTable};
use lapin::{
    BasicProperties, Channel, Confirmation, Connection, ConnectionProperties, Consumer, ErrorKind, ExchangeKind,
    PublisherConfirm,
};

use crate::clients::{eventually, with_brokers};
use crate::harness::Broker;

/// Names that are spread over all the shards, if there are few.
pub const QUEUES: [&str; 8] = ["q0", "q1", "q2", "q3", "q4", "q5", "q6", "q7"];
/// The arguments that send a queue's dead letters to the queue `dead`.
pub const TO_DEAD: &str = "x-dead-letter-exchange= x-dead-letter-routing-key=dead";
pub const NOTHING: [&str; 0] = [];

/// Runs `test` once for each shard count, with a broker and a confirming channel to it.
pub fn with_peers(config: &str, test: impl AsyncFn(&mut Broker, Peer)) {
    with_brokers(config, async |broker, client| {
        drop(client);
        let peer = Peer::connect(broker).await;
        test(broker, peer).await
    });
}

pub struct Peer {
    pub connection: Arc<Connection>,
    channel: Channel,
}

impl Deref for Peer {
    type Target = Channel;

    fn deref(&self) -> &Channel {
        &self.channel
    }
}

impl Peer {
    /// Its publishes are confirmed.
    pub async fn connect(broker: &Broker) -> Self {
        Self::open(&format!("amqp://{}/%2f", broker.amqp)).await.unwrap()
    }

    pub async fn open(url: &str) -> lapin::Result<Self> {
        let connection = Arc::new(Connection::connect(url, ConnectionProperties::default()).await?);
        let channel = connection.create_channel().await?;
        channel.confirm_select(Default::default()).await?;
        Ok(Self { connection, channel })
    }

    /// Kills the broker if it is running, starts it again, and connects.
    pub async fn after_restart(broker: &mut Broker) -> Self {
        broker.restart();
        Self::connect(broker).await
    }

    /// Another channel of its connection, without confirms.
    pub async fn sibling(&self) -> Self {
        Self { connection: self.connection.clone(), channel: self.connection.create_channel().await.unwrap() }
    }

    /// Declares a durable queue.
    pub async fn queue(&self, name: &str, arguments: &str) {
        self.queue_with(name, QueueDeclareOptions::durable(), arguments).await.unwrap();
    }

    pub async fn queue_with(&self, name: &str, options: QueueDeclareOptions, arguments: &str) -> lapin::Result<()> {
        self.queue_declare(name.into(), options, table(arguments)).await.map(drop)
    }

    /// Declares a durable exchange.
    pub async fn exchange(&self, name: &str, kind: &str) {
        self.exchange_with(name, kind, durable_exchange(), "").await.unwrap();
    }

    pub async fn exchange_with(
        &self,
        name: &str,
        kind: &str,
        options: ExchangeDeclareOptions,
        arguments: &str,
    ) -> lapin::Result<()> {
        self.exchange_declare(name.into(), ExchangeKind::Custom(kind.into()), options, table(arguments)).await
    }

    pub async fn bind(&self, queue: &str, exchange: &str, key: &str) {
        self.bind_with(queue, exchange, key, "").await.unwrap();
    }

    pub async fn bind_with(&self, queue: &str, exchange: &str, key: &str, arguments: &str) -> lapin::Result<()> {
        self.queue_bind(queue.into(), exchange.into(), key.into(), Default::default(), table(arguments)).await
    }

    pub async fn unbind(&self, queue: &str, exchange: &str, key: &str) {
        self.queue_unbind(queue.into(), exchange.into(), key.into(), table("")).await.unwrap();
    }

    pub async fn delete(&self, queue: &str) -> usize {
        self.queue_delete(queue.into(), Default::default()).await.unwrap() as usize
    }

    pub async fn purge(&self, queue: &str) -> usize {
        self.queue_purge(queue.into(), Default::default()).await.unwrap() as usize
    }

    /// It counts as a use of the queue.
    pub async fn has_queue(&self, name: &str) -> bool {
        is_found(self.sibling().await.queue_with(name, QueueDeclareOptions::default().passive(), "").await)
    }

    pub async fn has_exchange(&self, name: &str) -> bool {
        let passive = ExchangeDeclareOptions { passive: true, ..Default::default() };
        is_found(self.sibling().await.exchange_with(name, "direct", passive, "").await)
    }

    /// How many messages wait in a queue. Those that consumers have room for have left by then.
    pub async fn count(&self, queue: &str) -> usize {
        let passive = QueueDeclareOptions::default().passive();
        self.queue_declare(queue.into(), passive, table("")).await.unwrap().message_count() as usize
    }

    pub async fn await_count(&self, queue: &str, count: usize) {
        eventually(&format!("{queue} has {count} messages"), async || self.count(queue).await == count).await;
    }

    /// Publishes, and does not wait for the confirm.
    pub async fn send(&self, exchange: &str, key: &str, body: &str, properties: BasicProperties) -> PublisherConfirm {
        self.basic_publish(exchange.into(), key.into(), Default::default(), body.as_bytes(), properties).await.unwrap()
    }

    /// Says whether the message was not refused.
    pub async fn offer(&self, exchange: &str, key: &str, body: &str, properties: BasicProperties) -> bool {
        !self.send(exchange, key, body, properties).await.await.unwrap().is_nack()
    }

    /// Publishes persistent messages, all at once, and waits for their confirms.
    pub async fn publish(&self, exchange: &str, key: &str, bodies: impl IntoIterator<Item = impl AsRef<str>>) {
        let mut confirms = Vec::new();
        for body in bodies {
            confirms.push(self.send(exchange, key, body.as_ref(), persistent()).await);
        }
        for confirm in confirms {
            assert!(!confirm.await.unwrap().is_nack());
        }
    }

    /// Publishes a mandatory message, and says whether it stayed away.
    pub async fn is_routed(&self, exchange: &str, key: &str) -> bool {
        let mandatory = BasicPublishOptions { mandatory: true, immediate: false };
        let confirm = self.basic_publish(exchange.into(), key.into(), mandatory, b"probe", Default::default());
        matches!(confirm.await.unwrap().await.unwrap(), Confirmation::Ack(None))
    }

    /// The first message of a queue, which is still to be acknowledged.
    pub async fn get(&self, queue: &str) -> Delivery {
        let message = self.basic_get(queue.into(), Default::default()).await.unwrap();
        message.unwrap_or_else(|| panic!("{queue} is empty")).delivery
    }

    /// The same, once there is one.
    pub async fn await_get(&self, queue: &str) -> Delivery {
        eventually(&format!("{queue} has a message"), async || self.count(queue).await > 0).await;
        self.get(queue).await
    }

    /// Takes all that waits in a queue.
    pub async fn drain(&self, queue: &str) -> Vec<String> {
        let count = self.count(queue).await;
        let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let mut consumer = self.basic_consume(queue.into(), "".into(), options, table("")).await.unwrap();
        let mut deliveries = receive(&mut consumer, count).await;
        deliveries.extend(self.cancel(consumer).await);
        bodies(&deliveries)
    }

    pub async fn consume(&self, queue: &str, arguments: &str) -> Consumer {
        self.basic_consume(queue.into(), "".into(), Default::default(), table(arguments)).await.unwrap()
    }

    /// Gives what the consumer had been sent and had not read.
    pub async fn cancel(&self, consumer: Consumer) -> Vec<Delivery> {
        self.basic_cancel(consumer.tag(), Default::default()).await.unwrap();
        consumer.map(Result::unwrap).collect().await
    }

    /// For each consumer, or if `global` for the channel.
    pub async fn prefetch(&self, count: u16, global: bool) {
        self.basic_qos(count, BasicQosOptions { global }).await.unwrap();
    }

    pub async fn ack(&self, delivery: &Delivery) {
        self.basic_ack(delivery.delivery_tag, Default::default()).await.unwrap();
    }

    pub async fn reject(&self, delivery: &Delivery) {
        self.basic_reject(delivery.delivery_tag, BasicRejectOptions { requeue: false }).await.unwrap();
    }

    pub async fn requeue(&self, delivery: &Delivery) {
        self.basic_reject(delivery.delivery_tag, BasicRejectOptions { requeue: true }).await.unwrap();
    }

    pub async fn close(&self) {
        self.channel.close(200, "".into()).await.unwrap();
    }
}

pub fn durable_exchange() -> ExchangeDeclareOptions {
    ExchangeDeclareOptions { durable: true, ..Default::default() }
}

pub fn persistent() -> BasicProperties {
    BasicProperties::default().with_delivery_mode(2)
}

/// Reads `name=value name=value`. A value is a number or a boolean if it looks like one.
pub fn table(fields: &str) -> FieldTable {
    let mut table = FieldTable::default();
    for (name, text) in fields.split_whitespace().map(|field| field.split_once('=').unwrap()) {
        let value = text.parse().map(AMQPValue::LongLongInt).or(text.parse().map(AMQPValue::Boolean));
        table.insert(name.into(), value.unwrap_or(AMQPValue::LongString(text.into())));
    }
    table
}

/// The next `count` deliveries.
pub async fn receive(consumer: &mut Consumer, count: usize) -> Vec<Delivery> {
    let deliveries: Vec<_> = consumer.take(count).map(Result::unwrap).collect().await;
    assert_eq!(deliveries.len(), count, "the consumer ended");
    deliveries
}

pub fn body(delivery: &Delivery) -> &str {
    str::from_utf8(&delivery.data).unwrap()
}

pub fn bodies(deliveries: &[Delivery]) -> Vec<String> {
    deliveries.iter().map(|delivery| body(delivery).into()).collect()
}

/// The entries of `x-death`, each as `queue reason count`.
pub fn deaths(delivery: &Delivery) -> Vec<String> {
    let entries = delivery.properties.headers().as_ref().unwrap().inner()["x-death"].as_array().unwrap();
    let describe = |entry: &AMQPValue| {
        let fields = entry.as_field_table().unwrap().inner();
        let [queue, reason] = ["queue", "reason"].map(|name| fields[name].as_long_string().unwrap());
        format!("{queue} {reason} {}", fields["count"].as_long_long_int().unwrap())
    };
    entries.as_slice().iter().map(describe).collect()
}

#[track_caller]
pub fn assert_refused<T>(result: lapin::Result<T>, code: u16, cause: &str) {
    let Err(error) = result else { panic!("expected {code} {cause:?}, and it worked") };
    let ErrorKind::ProtocolError(reply) = error.kind() else { panic!("expected {code} {cause:?}, and got {error}") };
    assert!(reply.get_id() == code && reply.get_message().as_str().contains(cause), "{error}");
}

fn is_found(result: lapin::Result<()>) -> bool {
    result.is_ok() || {
        assert_refused(result, 404, "NOT_FOUND");
        false
    }
}
