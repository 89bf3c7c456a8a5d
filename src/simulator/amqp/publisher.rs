//! This module owns the AMQP publisher, which declares the topology once and never sends a message twice.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use fastrand::Rng;

use super::link::{Event, FRAME_MAX, Link, frames};
use super::{DEAD_LETTER_QUEUES, FEED, PLAIN, SHORT_LIVED, SOURCES};
use crate::message::amqp::{Properties, Property, TableBuilder};
use crate::simulator::publisher::{Stamp, payload};
use crate::simulator::server::Server;
use crate::simulator::wire::Wires;
use crate::wire::amqp::methods::*;
use crate::wire::amqp::{METHOD, put_content};

#[derive(Default)]
pub struct Publisher {
    pub link: Link,
    pub is_declared: bool,
    pub confirmed: BTreeSet<Stamp>,
    /// A stamp starts with the connection's number, since only one connection's messages have an order.
    stamp: Stamp,
    last_tag: u64,
    /// The keys are delivery tags. A transient message has no stamp here.
    unconfirmed: BTreeMap<u64, Option<Stamp>>,
}

impl Publisher {
    pub fn is_answered(&self) -> bool {
        self.link.wire.is_some() && self.unconfirmed.is_empty()
    }

    pub fn step(&mut self, place: (Instant, &mut Server, &mut Wires), was_full: bool, rng: &mut Rng) -> bool {
        let Event::Received(bytes, has_moved) = self.link.drive(place, rng) else {
            (self.stamp.0, self.last_tag, self.unconfirmed) = (self.stamp.0.wrapping_add(1), 0, BTreeMap::new());
            (1..=2).for_each(|channel| self.link.send(channel, ChannelOpen::default()));
            if !self.is_declared {
                self.declare();
            }
            self.link.send(1, ConfirmSelect::default());
            return true;
        };
        for frame in frames(&bytes).filter(|frame| frame.kind == METHOD) {
            match Method::decode(frame.payload).unwrap() {
                Method::ConfirmSelectOk(_) => self.is_declared = true,
                Method::Ack(Ack { tag, multiple }) => {
                    assert!(self.unconfirmed.contains_key(&tag), "{tag} is confirmed twice");
                    let tags = if multiple { 0 } else { tag }..=tag;
                    self.confirmed
                        .extend(self.unconfirmed.extract_if(tags, |_, _| true).filter_map(|(_, stamp)| stamp));
                }
                // Nothing can be declared on a full disk, and another connection may have deleted the queue.
                Method::ChannelClose(close) if frame.channel == 2 => {
                    assert!(close.code == 406 && was_full || close.code == 404, "{}", close.text.0.escape_ascii())
                }
                method @ (Method::Nack(_) | Method::Close(_) | Method::ChannelClose(_)) => panic!("{method:?}"),
                _ => {}
            }
        }
        has_moved
    }

    fn declare(&mut self) {
        for exchange in ["fan", "dlx"] {
            self.link.send(1, ExchangeDeclare { exchange, kind: "fanout", durable: true, ..Default::default() });
        }
        let (none, with_dlx) =
            (TableBuilder::default(), TableBuilder::default().with_text("x-dead-letter-exchange", "dlx"));
        PLAIN.iter().for_each(|queue| self.bind(1, queue, "fan", &none));
        DEAD_LETTER_QUEUES.iter().for_each(|queue| self.bind(1, queue, "dlx", &none));
        self.bind(1, SOURCES[0], "fan", &with_dlx.clone().with_integer("x-message-ttl", 50));
        self.bind(1, SOURCES[1], "fan", &with_dlx.with_integer("x-delivery-limit", 2));
        self.bind(1, FEED, "amq.subjects", &none);
    }

    fn bind(&mut self, channel: u16, queue: &str, exchange: &str, arguments: &TableBuilder) {
        self.link.send(
            channel,
            QueueDeclare { queue, durable: true, arguments: arguments.as_table(), ..Default::default() },
        );
        self.link.send(channel, QueueBind { queue, exchange, routing_key: "a.x", ..Default::default() });
    }

    pub fn publish(&mut self, rng: &mut Rng) {
        match rng.u8(..40) {
            0 => self.bind(2, SHORT_LIVED, "fan", &TableBuilder::default().with_integer("x-max-length", 2)),
            1 => self.link.send(2, QueueDelete { queue: SHORT_LIVED, ..Default::default() }),
            _ => {}
        }
        let (most, is_persistent) = (rng.choice([9, 99, 999, 6000]).unwrap(), rng.u8(..6) > 0);
        let (mode, mut bytes) = ([1 + u8::from(is_persistent)], Vec::new());
        let properties = Properties::NONE.with(&[(Property::DeliveryMode, Some(&mode))], &mut bytes);
        self.link.send(1, Publish { exchange: b"fan", ..Default::default() });
        put_content(1, properties, &payload(self.stamp, rng.usize(..most)), FRAME_MAX, &mut self.link.output);
        self.last_tag += 1;
        self.unconfirmed.insert(self.last_tag, is_persistent.then_some(self.stamp));
        self.stamp.1 += 1;
    }
}
