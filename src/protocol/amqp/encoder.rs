//! Encodes deliveries and notices as AMQP methods. A message gets its delivery tag here, as it enters the outbox's
//! buffer.

use std::cell::RefCell;
use std::rc::Rc;

use super::confirms::channel_of;
use super::outbound::{Outbound, Role, Subscription};
use super::unacked::Delivered;
use crate::address::Subject;
use crate::config::QueueKind;
use crate::connections::{Encoder, Notice, Output};
use crate::mesh::{AckKind, Confirms};
use crate::message::amqp::{Envelope, Properties, Property, TableBuilder};
use crate::message::stored::MessageId;
use crate::message::{Delivery, Message, MessageRef};
use crate::protocol::amqp::bridge;
use crate::wire::amqp::methods::{Blocked, Cancel, Deliver, GetOk, Return, Unblocked};
use crate::wire::amqp::{BODY, Code, END, Frame, Header, put_content};

const DELIVERY_COUNT: &str = "x-delivery-count";
const STREAM_OFFSET: &str = "x-stream-offset";

pub struct AmqpEncoder(pub(super) Rc<RefCell<Outbound>>);

#[inline]
fn serial_of(label: &[u8]) -> u64 {
    u64::from_le_bytes(label.try_into().expect("the label is a subscription's number"))
}

impl Encoder for AmqpEncoder {
    fn message(&mut self, label: &[u8], message: &MessageRef<'_>, delivery: &Delivery, out: &mut Output) {
        let Outbound { channels, subscriptions, frame_max, .. } = &mut *self.0.borrow_mut();
        let serial = serial_of(label);
        // If its channel has closed, the message has gone back to its queue.
        let Some(subscription) = subscriptions.get_mut(&serial).filter(|it| !it.is_ended) else { return };
        let Subscription { channel, kind, ref role, ref queue, ref mut unsettled, .. } = *subscription;
        let Some(state) = channels.get_mut(&channel) else { return };
        state.last_tag += 1;
        let (tag, redelivered) = (state.last_tag, delivery.redelivered);
        if let Some((id, _)) = delivery.to_settle {
            *unsettled += 1;
            state.unacked.insert(tag, Delivered { subscription: serial, id: MessageId(id) });
        }

        let mut bridged = Vec::new();
        let Envelope { exchange, routing_key, properties } = Envelope::of(match queue {
            Some(_) => **message,
            None => bridge::envelope_for(**message, &mut bridged),
        });
        match *role {
            Role::Consumer(ref consumer_tag) => {
                Deliver { consumer_tag, tag, redelivered, exchange, routing_key }.put(channel, out.bytes())
            }
            Role::Fetcher(messages) => {
                GetOk { tag, redelivered, exchange, routing_key, messages }.put(channel, out.bytes())
            }
        }
        let (len, end) = (message.payload().len(), message.size());
        let mut bytes = Vec::new();
        let properties = match (kind, delivery.to_settle) {
            (QueueKind::Quorum, Some((_, count))) if redelivered => {
                with_header(properties, DELIVERY_COUNT, (count - 1).into(), &mut bytes)
            }
            (QueueKind::Stream, Some((id, _))) => {
                with_header(properties, STREAM_OFFSET, MessageId(id).offset(), &mut bytes)
            }
            _ => properties,
        };
        Header::put(channel, len, properties, out.bytes());
        let mut start = end - len;
        while start < end {
            let part = start..end.min(start + *frame_max - Frame::OVERHEAD);
            start = part.end;
            Frame::put_head(BODY, channel, part.len(), out.bytes());
            out.put_part_of(message, part);
            out.bytes().push(END);
        }
    }

    #[inline]
    fn reply_in_queued<'m>(&self, message: Message<'m>) -> Option<Subject<'m>> {
        bridge::reply_of(message)
    }

    fn note_timeout(&mut self, label: &[u8]) -> bool {
        let Outbound { subscriptions, timed_out, .. } = &mut *self.0.borrow_mut();
        match subscriptions.get(&serial_of(label)) {
            Some(Subscription { channel, queue: Some(queue), .. }) => {
                timed_out.insert(*channel, queue.clone()).is_none()
            }
            _ => false,
        }
    }

    fn notice(&mut self, label: &[u8], notice: &Notice, out: &mut Vec<u8>) {
        let outbound = &mut *self.0.borrow_mut();
        match *notice {
            Notice::Confirmed(Confirms { first, count, .. }) => confirm(outbound, first, count, true, out),
            Notice::Acked(ref answer) => match answer.kind {
                AckKind::Confirm(number) => confirm(outbound, number, 1, answer.result.is_ok(), out),
                AckKind::Return(channel) if outbound.channels.contains_key(&channel) => {
                    put_return(channel, *answer.message.view(), outbound.frame_max, out)
                }
                _ => {}
            },
            Notice::Left(left) => {
                let role = outbound.subscriptions.get_mut(&serial_of(label)).map(|it| &mut it.role);
                if let Some(Role::Fetcher(count)) = role {
                    *count = left.try_into().unwrap_or(u32::MAX);
                }
            }
            Notice::Deleted | Notice::Forbidden(_) => cancel(outbound, serial_of(label), out),
            Notice::Unsubscribed => outbound.end(serial_of(label)),
            Notice::Blocked(true) if outbound.wants_blocked => Blocked { reason: "low on disk" }.put(0, out),
            Notice::Blocked(false) if outbound.wants_blocked => Unblocked {}.put(0, out),
            _ => {}
        }
    }
}

/// Appends basic.return, with a mandatory message that has gone nowhere.
pub fn put_return(channel: u16, message: Message<'_>, frame_max: usize, out: &mut Vec<u8>) {
    let Envelope { exchange, routing_key, properties } = Envelope::of(message);
    Return { code: Code::NoRoute as u16, text: Code::NoRoute.name(), exchange, routing_key }.put(channel, out);
    put_content(channel, properties, message.payload(), frame_max, out);
}

/// Frees the tag of a consumer that the broker has ended, and tells the client, unless that has cancelled it already.
fn cancel(Outbound { subscriptions, channels, wants_cancels, .. }: &mut Outbound, serial: u64, out: &mut Vec<u8>) {
    let Some(Subscription { channel, role: Role::Consumer(tag), .. }) = subscriptions.get(&serial) else { return };
    let Some(state) = channels.get_mut(channel).filter(|it| it.consumers.get(tag) == Some(&serial)) else { return };
    state.consumers.remove(tag);
    if *wants_cancels {
        Cancel { consumer_tag: tag, no_wait: true }.put(*channel, out);
    }
}

fn confirm(outbound: &mut Outbound, first: u64, count: u32, is_stored: bool, out: &mut Vec<u8>) {
    if let Some(state) = outbound.channels.get_mut(&channel_of(first)) {
        outbound.unconfirmed -= state.confirms.on_answer(first, count, is_stored, out);
    }
}

#[inline(never)]
fn with_header<'o>(properties: Properties<'_>, name: &str, number: u64, out: &'o mut Vec<u8>) -> Properties<'o> {
    let others: TableBuilder = properties.headers().iter().filter(|(other, _)| *other != name.as_bytes()).collect();
    let headers = others.with_integer(name, number as i64);
    properties.with(&[(Property::Headers, Some(headers.as_table().as_bytes()))], out)
}
