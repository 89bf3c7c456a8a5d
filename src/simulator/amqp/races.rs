//! This scenario owns AMQP clients that send random methods about the same few names at once, and sometimes break off.

use std::time::Instant;

use fastrand::Rng;

use super::link::{Event, FRAME_MAX, Link, frames};
use crate::message::amqp::{Properties, Property, TableBuilder, Value};
use crate::simulator::calm::CalmRun;
use crate::simulator::server::Server;
use crate::simulator::wire::Wires;
use crate::wire::amqp::methods::*;
use crate::wire::amqp::{METHOD, put_content};

const QUEUES: [&str; 4] = ["a", "b", "c", "amq.rabbitmq.reply-to"];
const EXCHANGES: [&str; 5] = ["x", "y", "amq.topic", "amq.subjects", ""];
const CHANNELS: u16 = 3;

#[derive(Default)]
struct Client {
    link: Link,
    /// It holds each channel's delivery tags, some of which are no longer valid.
    tags: [Vec<u64>; CHANNELS as usize + 1],
    is_closed: bool,
}

fn arguments(rng: &mut Rng) -> TableBuilder {
    let (table, number) = (TableBuilder::default(), rng.i64(0..3));
    match rng.u8(..10) {
        0 => table.with_integer("x-max-length", number).with_text("x-overflow", "reject-publish-dlx"),
        1 => table.with_integer("x-max-length", number),
        2 => table.with_integer("x-message-ttl", 20 * number),
        3 => table.with_integer("x-expires", 1 + 100 * number),
        4 => table.with("x-single-active-consumer", Value::TRUE),
        5 => table.with_integer("x-max-priority", 3).with_integer("x-delivery-limit", number),
        _ => table,
    }
    .with_text("x-dead-letter-exchange", rng.choice(["x", "amq.topic", ""]).unwrap())
}

impl Client {
    fn act(&mut self, rng: &mut Rng) {
        let (queue, exchange) = (rng.choice(QUEUES).unwrap(), rng.choice(EXCHANGES).unwrap());
        let (channel, routing_key) = (rng.u16(1..=CHANNELS), rng.choice(["a", "b", "#"]).unwrap());
        let [often, seldom, rarely] = [2, 4, 12].map(|odds| rng.u8(..odds) == 0);
        let (table, tags) = (arguments(rng), &mut self.tags[usize::from(channel)]);
        let (arguments, consumer_tag) = (table.as_table(), rng.u8(..).to_string().into_bytes());
        let method: Method<'_> = match rng.u8(..32) {
            0..3 => QueueDeclare {
                queue,
                durable: often,
                auto_delete: seldom,
                exclusive: rarely,
                arguments,
                ..Default::default()
            }
            .into(),
            3 => QueueDelete { queue, if_unused: often, if_empty: seldom, ..Default::default() }.into(),
            4 => QueuePurge { queue, ..Default::default() }.into(),
            5 | 6 => QueueBind { queue, exchange, routing_key, ..Default::default() }.into(),
            7 => QueueUnbind { queue, exchange, routing_key, ..Default::default() }.into(),
            8 => {
                ExchangeDeclare { exchange, kind: "fanout", durable: often, auto_delete: seldom, ..Default::default() }
                    .into()
            }
            9 if seldom => ExchangeDelete { exchange, ..Default::default() }.into(),
            9 => ExchangeBind { source: exchange, destination: "x", routing_key, ..Default::default() }.into(),
            10..13 => {
                let consumer_tag = if seldom { &consumer_tag[..] } else { &[] };
                Consume { queue, consumer_tag, no_ack: often, exclusive: rarely, ..Default::default() }.into()
            }
            13 => Cancel { consumer_tag: &consumer_tag, no_wait: often }.into(),
            14 | 15 => Get { queue, no_ack: seldom, ticket: 0 }.into(),
            16 => Qos { prefetch_count: rng.u16(..4), global: often, prefetch_size: 0 }.into(),
            17 => rng
                .choice([ConfirmSelect::default().into(), TxSelect {}.into(), Recover { requeue: true }.into()])
                .unwrap(),
            18 if seldom => rng.choice([TxCommit {}.into(), TxCommit {}.into(), TxRollback {}.into()]).unwrap(),
            19..24 if !tags.is_empty() => match tags.swap_remove(rng.usize(..tags.len())) {
                tag if often => Ack { tag, multiple: rarely }.into(),
                tag => Nack { tag, multiple: rarely, requeue: !seldom }.into(),
            },
            _ => {
                let (exchange, mode, mut bytes) = (exchange.as_bytes(), [1 + u8::from(often)], Vec::new());
                self.link.send(
                    channel,
                    Publish { exchange, routing_key: routing_key.as_bytes(), mandatory: seldom, ..Default::default() },
                );
                let set = [(Property::DeliveryMode, Some(&mode[..])), (Property::Priority, Some(&mode[..]))];
                return put_content(
                    channel,
                    Properties::NONE.with(&set, &mut bytes),
                    b"body",
                    FRAME_MAX,
                    &mut self.link.output,
                );
            }
        };
        self.link.send(channel, method);
    }

    fn step(&mut self, place: (Instant, &mut Server, &mut Wires), rng: &mut Rng) {
        let Event::Received(bytes, _) = self.link.drive(place, rng) else {
            self.tags = Default::default();
            return (1..=CHANNELS).for_each(|channel| self.link.send(channel, ChannelOpen::default()));
        };
        for frame in frames(&bytes).filter(|frame| frame.kind == METHOD) {
            let (channel, tags) = (frame.channel, &mut self.tags[usize::from(frame.channel)]);
            match Method::decode(frame.payload).unwrap() {
                Method::Deliver(Deliver { tag, .. }) | Method::GetOk(GetOk { tag, .. }) => tags.push(tag),
                Method::ChannelClose(_) => {
                    tags.clear();
                    self.link.send(channel, ChannelCloseOk {});
                    self.link.send(channel, ChannelOpen::default());
                }
                Method::CloseOk(_) => self.is_closed = true,
                _ => {}
            }
        }
    }
}

fn step(run: &mut CalmRun, client: &mut Client) {
    client.step((run.now, &mut run.server, &mut run.wires), &mut run.rng);
    run.step();
}

/// Has a client send some last methods and close its connection, and waits for the answer to the close.
fn finish(run: &mut CalmRun, client: &mut Client, methods: &[Method<'_>]) {
    let mut wire = None;
    for _ in 0..100_000 {
        step(run, client);
        if client.is_closed {
            return;
        } else if std::mem::replace(&mut wire, client.link.wire) != wire {
            methods.iter().for_each(|&method| client.link.send(1, method));
            client.link.send(0, Close::default());
        }
    }
    panic!("a connection hangs");
}

/// Panics unless every connection gets to its end, and deleting the queues leaves nothing behind.
pub fn run(seed: u64) -> u64 {
    let mut rng = Rng::with_seed(seed);
    let (mut run, mut clients) = (CalmRun::new(rng.usize(1..=3), rng), <[Client; 3]>::default());
    for _ in 0..4000 {
        let client = run.rng.choice(&mut clients).unwrap();
        match run.rng.u16(..1000) {
            0..3 => client.link.cut(&mut run.wires, &mut run.rng),
            3..200 => client.act(&mut run.rng),
            _ => step(&mut run, client),
        }
    }
    clients.iter_mut().for_each(|client| finish(&mut run, client, &[]));
    run.wires.iter_mut().for_each(|wire| wire.is_hung_up = true);
    run.run_until_idle();
    finish(&mut run, &mut Client::default(), &QUEUES.map(|queue| QueueDelete { queue, ..Default::default() }.into()));
    run.check_nothing_leaks();
    run.rng.get_seed()
}
