//! This module owns the AMQP consumer, which takes each queue on a channel of its own and checks what arrives.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::time::Instant;

use fastrand::Rng;

use super::link::{Event, Link, frames};
use super::{DEAD_LETTER_QUEUES, FEED, PLAIN, SOURCES};
use crate::message::amqp::Value;
use crate::simulator::publisher::{Stamp, payload};
use crate::simulator::server::Server;
use crate::simulator::wire::Wires;
use crate::wire::amqp::methods::*;
use crate::wire::amqp::{BODY, HEADER, Header, METHOD};

const QUEUES: [&str; 7] =
    [PLAIN[0], PLAIN[1], PLAIN[2], DEAD_LETTER_QUEUES[0], DEAD_LETTER_QUEUES[1], SOURCES[1], FEED];

/// It holds a message's queue, the queue that dead-lettered it if any did, and its stamp.
pub type Delivery = (&'static str, &'static str, Stamp);

#[derive(Default)]
pub struct Consumer {
    pub link: Link,
    /// It holds every persistent message that has arrived.
    pub seen: BTreeSet<Delivery>,
    /// The reply to a later method has confirmed the acknowledgements of these messages.
    done: BTreeSet<Delivery>,
    /// A connection was cut since the broker started, and may still hold earlier messages.
    pub has_been_cut: bool,
    pub is_paused: bool,
    connection: Connection,
}

#[derive(Default)]
struct Connection {
    /// It is the consumer's first connection since the broker started, so all messages must come in order.
    is_alone: bool,
    arriving: Arriving,
    latest: BTreeMap<(&'static str, u8), u32>,
    /// Each delivery has its channel and its tag.
    unsettled: VecDeque<(u16, u64, Option<Delivery>)>,
    acknowledged: Vec<Delivery>,
    confirming: Option<Vec<Delivery>>,
}

#[derive(Default)]
struct Arriving {
    tag: u64,
    is_redelivery: bool,
    is_persistent: bool,
    source: &'static str,
    len: usize,
    body: Vec<u8>,
}

impl Consumer {
    pub fn is_settled(&self) -> bool {
        let Connection { unsettled, acknowledged, confirming, .. } = &self.connection;
        unsettled.is_empty() && acknowledged.is_empty() && confirming.is_none()
    }

    pub fn cut(&mut self, wires: &mut Wires, rng: &mut Rng) {
        self.link.cut(wires, rng);
        self.has_been_cut = true;
    }

    pub fn step(&mut self, place: (Instant, &mut Server, &mut Wires), was_full: bool, rng: &mut Rng) -> bool {
        let Event::Received(bytes, has_moved) = self.link.drive(place, rng) else {
            self.connection = Connection { is_alone: !self.has_been_cut, ..Connection::default() };
            for (channel, queue) in (1..).zip(QUEUES) {
                self.link.send(channel, ChannelOpen::default());
                self.link.send(
                    channel,
                    Qos { prefetch_count: rng.choice([0, 1, 5, 50]).unwrap(), global: rng.bool(), prefetch_size: 0 },
                );
                self.link.send(channel, Consume { queue, ..Default::default() });
            }
            return true;
        };
        for frame in frames(&bytes) {
            let arriving = &mut self.connection.arriving;
            match frame.kind {
                METHOD => self.on_method(Method::decode(frame.payload).unwrap()),
                HEADER => {
                    let Header { body_size, properties, .. } = Header::decode(frame.payload).unwrap();
                    let source = properties.headers().get("x-first-death-queue").and_then(Value::text);
                    arriving.source = SOURCES.into_iter().find(|it| Some(it.as_bytes()) == source).unwrap_or_default();
                    (arriving.len, arriving.is_persistent) = (body_size as usize, properties.is_persistent());
                }
                BODY if arriving.body.len() + frame.payload.len() < arriving.len => arriving.body.extend(frame.payload),
                BODY => self.see(frame.channel, frame.payload, was_full),
                _ => {}
            }
        }
        has_moved | (!self.is_paused && self.settle(rng))
    }

    fn on_method(&mut self, method: Method<'_>) {
        match method {
            Method::Deliver(Deliver { tag, redelivered, .. }) => {
                self.connection.arriving = Arriving { tag, is_redelivery: redelivered, ..Arriving::default() }
            }
            Method::FlowOk(_) => self.done.extend(self.connection.confirming.take().unwrap()),
            Method::Close(_) | Method::ChannelClose(_) | Method::Cancel(_) => panic!("{method:?}"),
            _ => {}
        }
    }

    fn see(&mut self, channel: u16, end: &[u8], was_full: bool) {
        let Arriving { tag, is_redelivery, is_persistent, source, body, .. } = mem::take(&mut self.connection.arriving);
        let (body, queue) = ([&body, end].concat(), QUEUES[usize::from(channel - 1)]);
        let stamp = (body[0], u32::from_le_bytes(body[1..5].try_into().unwrap()));
        let delivery = (queue, source, stamp);
        assert!(body == payload(stamp, body.len() - 5), "{delivery:?} has changed");
        let is_tracked = is_persistent && queue != SOURCES[1];
        self.connection.unsettled.push_back((channel, tag, is_tracked.then_some(delivery)));
        if !is_tracked {
            return;
        }
        assert!(!self.done.contains(&delivery), "{delivery:?} came after its acknowledgement was confirmed");
        assert!(self.seen.insert(delivery) || is_redelivery || was_full, "{delivery:?} came again, unmarked");
        let earlier = self.connection.latest.insert((queue, stamp.0), stamp.1);
        let is_ordered = source.is_empty() && self.connection.is_alone;
        assert!(!is_ordered || earlier < Some(stamp.1), "{delivery:?} came after {earlier:?}");
    }

    fn settle(&mut self, rng: &mut Rng) -> bool {
        let (had_work, connection) = (!self.is_settled(), &mut self.connection);
        for (channel, tag, delivery) in connection.unsettled.drain(..rng.usize(..=connection.unsettled.len())) {
            match QUEUES[usize::from(channel - 1)] == SOURCES[1] {
                true => self.link.send(channel, Reject { tag, requeue: rng.bool() }),
                false => self.link.send(channel, Ack { tag, multiple: rng.bool() }),
            }
            connection.acknowledged.extend(delivery);
        }
        if connection.confirming.is_none() && !connection.acknowledged.is_empty() && rng.u8(..4) == 0 {
            connection.confirming = Some(mem::take(&mut connection.acknowledged));
            self.link.send(1, Flow { active: true });
        }
        had_work && connection.confirming.is_none()
    }
}
