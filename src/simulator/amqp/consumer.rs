//! It consumes each queue on a channel of its own.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::time::Instant;

use fastrand::Rng;

use super::link::{Event, Link, frames};
use super::{DYING, FEED, GRAVES, PLAIN};
use crate::message::amqp::Value;
use crate::simulator::publisher::{Stamp, payload};
use crate::simulator::server::{Server, Wires};
use crate::wire::amqp::methods::*;
use crate::wire::amqp::{BODY, HEADER, Header, METHOD};

const QUEUES: [&str; 7] = [PLAIN[0], PLAIN[1], PLAIN[2], GRAVES[0], GRAVES[1], DYING[1], FEED];

/// A message's queue, the one that it died in if any, and its stamp.
pub type Sighting = (&'static str, &'static str, Stamp);

#[derive(Default)]
pub struct Consumer {
    pub link: Link,
    /// Every persistent message so far.
    pub seen: BTreeSet<Sighting>,
    /// Those whose acknowledgements a later method's reply has confirmed.
    done: BTreeSet<Sighting>,
    /// Since the broker started, so that a dead connection may still hold earlier messages.
    pub has_been_cut: bool,
    pub is_asleep: bool,
    connection: Connection,
}

#[derive(Default)]
struct Connection {
    /// The broker that it is to has had no other, so all comes in order.
    is_alone: bool,
    arriving: Arriving,
    latest: BTreeMap<(&'static str, u8), u32>,
    /// With each one's channel and tag.
    unsettled: VecDeque<(u16, u64, Option<Sighting>)>,
    acknowledged: Vec<Sighting>,
    confirming: Option<Vec<Sighting>>,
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
                    arriving.source = DYING.into_iter().find(|it| Some(it.as_bytes()) == source).unwrap_or_default();
                    (arriving.len, arriving.is_persistent) = (body_size as usize, properties.is_persistent());
                }
                BODY if arriving.body.len() + frame.payload.len() < arriving.len => arriving.body.extend(frame.payload),
                BODY => self.see(frame.channel, frame.payload, was_full),
                _ => {}
            }
        }
        has_moved | (!self.is_asleep && self.settle(rng))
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
        let sighting = (queue, source, stamp);
        assert!(body == payload(stamp, body.len() - 5), "{sighting:?} has changed");
        let is_tracked = is_persistent && queue != DYING[1];
        self.connection.unsettled.push_back((channel, tag, is_tracked.then_some(sighting)));
        if !is_tracked {
            return;
        }
        assert!(!self.done.contains(&sighting), "{sighting:?} came after its acknowledgement was confirmed");
        assert!(self.seen.insert(sighting) || is_redelivery || was_full, "{sighting:?} came again, unmarked");
        let earlier = self.connection.latest.insert((queue, stamp.0), stamp.1);
        let is_ordered = source.is_empty() && self.connection.is_alone;
        assert!(!is_ordered || earlier < Some(stamp.1), "{sighting:?} came after {earlier:?}");
    }

    fn settle(&mut self, rng: &mut Rng) -> bool {
        let (had_work, connection) = (!self.is_settled(), &mut self.connection);
        for (channel, tag, sighting) in connection.unsettled.drain(..rng.usize(..=connection.unsettled.len())) {
            match QUEUES[usize::from(channel - 1)] == DYING[1] {
                true => self.link.send(channel, Reject { tag, requeue: rng.bool() }),
                false => self.link.send(channel, Ack { tag, multiple: rng.bool() }),
            }
            connection.acknowledged.extend(sighting);
        }
        if connection.confirming.is_none() && !connection.acknowledged.is_empty() && rng.u8(..4) == 0 {
            connection.confirming = Some(mem::take(&mut connection.acknowledged));
            self.link.send(1, Flow { active: true });
        }
        had_work && connection.confirming.is_none()
    }
}
