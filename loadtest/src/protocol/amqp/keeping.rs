//! A backlog over AMQP: a durable queue of the same name, which is published to through the default exchange.

use anyhow::{Context, Result, bail};

use super::confirms::Confirms;
use super::content::{Delivery, template};
use super::field::{EMPTY_TABLE, Fields, RESERVED, short_string, table, text_value};
use super::frame::{Frame, METHOD, method, method_frame, put_frame};
use super::notice::CUT_SHORT;
use super::{Amqp, CHANNEL, SIDE_CHANNEL, cancel_consumer, declare, declare_queue, open_channel, start_consumer};
use crate::login::Login;
use crate::protocol::{Backlog, Event, Keeping, Protocol, QueueType, Request, Template};

const CONSUMER: u32 = 0;
const NOT_FOUND: u16 = 404;
const SUCCESS: u16 = 200;
/// The flag of `basic.ack` that makes it cover all earlier numbers too.
const MULTIPLE: u8 = 1;

#[derive(Default)]
pub struct Receipts {
    confirms: Confirms,
    /// The tag of the newest delivery, until it is acknowledged.
    newest: Option<u64>,
    /// The frames that close the side channel.
    closing: Vec<u8>,
}

impl Keeping for Amqp {
    type Receipts = Receipts;

    fn introduce(login: &Login, out: &mut Vec<u8>) {
        Self::hello(login, out);
    }

    fn request(request: Request, backlog: &Backlog) -> Vec<Vec<u8>> {
        let name = &backlog.name;
        match request {
            Request::Create => {
                let queue_type = match backlog.queue_type {
                    QueueType::Quorum => "quorum",
                    QueueType::Classic => "classic",
                };
                let arguments = table(&[("x-queue-type", &text_value(queue_type))]);
                let confirm = method_frame(CHANNEL, method::CONFIRM_SELECT, &[&[0]]);
                vec![confirm, declare_queue(CHANNEL, name, declare::DURABLE, &arguments)]
            }
            Request::Locate | Request::HandOver => vec![],
            Request::Consume => {
                let prefetch = u16::try_from(backlog.prefetch).expect("--prefetch is at most 65,535");
                let (any_size, per_consumer) = ([0; 4], [0]);
                let qos =
                    method_frame(CHANNEL, method::BASIC_QOS, &[&any_size, &prefetch.to_be_bytes(), &per_consumer]);
                vec![qos, start_consumer(CONSUMER, name, 0)]
            }
            // RabbitMQ loses its last acknowledgements to a busy quorum queue if the client just hangs up.
            Request::Leave => vec![cancel_consumer(CONSUMER, 0)],
            Request::Count => {
                vec![open_channel(SIDE_CHANNEL), declare_queue(SIDE_CHANNEL, name, declare::PASSIVE, EMPTY_TABLE)]
            }
            Request::Remove => {
                vec![method_frame(CHANNEL, method::QUEUE_DELETE, &[RESERVED, &short_string(name), &[0]])]
            }
        }
    }

    fn store(backlog: &Backlog, size: usize) -> Template {
        // RabbitMQ syncs all that goes into a quorum queue, so every server is asked for the same.
        template("", &backlog.name, size, backlog.is_persistent() || backlog.queue_type == QueueType::Quorum)
    }

    /// Does nothing, since the server numbers a channel's publishes itself, also from 1.
    #[inline]
    fn number(_: &mut [u8], _: usize, _: u64, _: u64) {}

    #[inline]
    fn take_event<'a>(input: &mut &'a [u8], _: &Backlog, receipts: &mut Receipts) -> Result<Option<Event<'a>>> {
        if let Some(delivery) = Delivery::take(input) {
            receipts.newest = Some(delivery.tag().context(CUT_SHORT)?);
            return Ok(Some(Event::Delivery(delivery.payload)));
        }
        let mut rest = *input;
        let Some(frame) = Frame::take(&mut rest) else { return Ok(None) };
        let Some((method, arguments)) = frame.method() else { return Ok(None) };
        let mut fields = Fields(arguments);
        let done = Event::Answer { holds: None, is_last: true };

        let event = match (frame.channel, method) {
            (CHANNEL, method::BASIC_ACK) => {
                let [number @ .., flags] = fields.bytes::<9>().context(CUT_SHORT)?;
                receipts.confirms.add(u64::from_be_bytes(number), flags & MULTIPLE != 0)?
            }
            (CHANNEL, method::BASIC_NACK) => {
                let number = u64::from_be_bytes(fields.bytes().context(CUT_SHORT)?);
                bail!("the server refused publish number {number} with a nack; see its log and the queue's limits")
            }
            (CHANNEL, method::CONFIRM_SELECT_OK | method::QUEUE_DECLARE_OK | method::QUEUE_DELETE_OK)
            | (CHANNEL, method::BASIC_QOS_OK | method::BASIC_CONSUME_OK | method::BASIC_CANCEL_OK)
            | (SIDE_CHANNEL, method::CHANNEL_OPEN_OK | method::CHANNEL_CLOSE_OK) => done,
            // The side channel ends closed whether the queue is there or not, so every count can begin alike.
            (SIDE_CHANNEL, method::QUEUE_DECLARE_OK) => {
                let count = fields.short_string().and_then(|_| fields.bytes()).context(CUT_SHORT)?;
                let reason = [&SUCCESS.to_be_bytes()[..], &short_string(""), &[0; 4]];
                receipts.closing = method_frame(SIDE_CHANNEL, method::CHANNEL_CLOSE, &reason);
                Event::Answer { holds: Some(u32::from_be_bytes(count).into()), is_last: false }
            }
            (SIDE_CHANNEL, method::CHANNEL_CLOSE) if fields.bytes() == Some(NOT_FOUND.to_be_bytes()) => {
                receipts.closing = method_frame(SIDE_CHANNEL, method::CHANNEL_CLOSE_OK, &[]);
                done
            }
            _ => return Ok(None),
        };
        *input = rest;
        Ok(Some(event))
    }

    fn acknowledge(receipts: &mut Receipts, out: &mut Vec<u8>) {
        if let Some(tag) = receipts.newest.take() {
            put_frame(METHOD, CHANNEL, &[&method::BASIC_ACK.to_be_bytes(), &tag.to_be_bytes(), &[MULTIPLE]], out);
        }
        out.append(&mut receipts.closing);
    }
}
