//! AMQP 0-9-1, with RabbitMQ's usual extensions. A subscription is an exclusive queue whose consumer does not
//! acknowledge, bound to `amq.direct`, or to `amq.topic` if it has wildcards.

mod confirms;
mod content;
mod field;
mod frame;
mod keeping;
mod notice;
#[cfg(test)]
mod tests;

use anyhow::Result;
use content::{Delivery, template};
use field::{EMPTY_TABLE, RESERVED, TRUE, long_string, short_string, table, table_value, text_value};
use frame::{method, method_frame, put_frame};

use super::{Notice, Protocol, Template};
use crate::login::Login;

/// The channel that all messages go over.
const CHANNEL: u16 = 1;
/// The channel for asking about a queue, since the server closes the channel if the queue is not there.
const SIDE_CHANNEL: u16 = 2;
const DIRECT: &str = "amq.direct";
const TOPIC: &str = "amq.topic";

/// The flags of `queue.declare`, of which `exchange.declare` shares the first.
mod declare {
    pub const PASSIVE: u8 = 1;
    pub const DURABLE: u8 = 2;
    pub const EXCLUSIVE: u8 = 4;
    pub const AUTO_DELETE: u8 = 8;
    pub const NO_WAIT: u8 = 16;
}

/// The flags of `basic.consume`.
mod consume {
    pub const NO_ACK: u8 = 2;
    pub const NO_WAIT: u8 = 8;
}

/// The only flag of `queue.bind` and `basic.cancel`.
const NO_WAIT: u8 = 1;

pub struct Amqp;

impl Protocol for Amqp {
    fn hello(_: &Login, out: &mut Vec<u8>) {
        out.extend_from_slice(b"AMQP\x00\x00\x09\x01");
    }

    fn handshake(login: &Login) -> Vec<Vec<u8>> {
        // Without these capabilities a server would go silent, or hang up, where it could say what is wrong.
        let capabilities = ["authentication_failure_close", "connection.blocked", "consumer_cancel_notify"];
        let capabilities = table_value(&capabilities.map(|name| (name, TRUE)));
        let properties = table(&[("product", &text_value(env!("CARGO_PKG_NAME"))), ("capabilities", &capabilities)]);
        let response = long_string(format!("\0{}\0{}", login.user, login.password).as_bytes());
        let start = [&properties[..], &short_string("PLAIN"), &response, &short_string("en_US")];
        let no_heartbeats = [0; 2];
        let tune = [&SIDE_CHANNEL.to_be_bytes()[..], &(frame::MAX_SIZE as u32).to_be_bytes(), &no_heartbeats];
        let open = method_frame(0, method::CONNECTION_OPEN, &[&short_string(&login.vhost), RESERVED]);
        vec![
            method_frame(0, method::CONNECTION_START_OK, &start),
            [method_frame(0, method::CONNECTION_TUNE_OK, &tune), open].concat(),
            open_channel(CHANNEL),
            // This empty step makes all that follows the handshake wait until the channel is open.
            Vec::new(),
        ]
    }

    /// None of the three methods is answered, so the queue's name cannot be left to the server.
    fn subscribe(id: u32, pattern: &str, out: &mut Vec<u8>) {
        let queue = format!("load-{:016x}", fastrand::u64(..));
        let exchange = if pattern.contains('*') { TOPIC } else { DIRECT };
        let [name, exchange, key] = [&queue, exchange, pattern].map(short_string);
        let flags = declare::EXCLUSIVE | declare::AUTO_DELETE | declare::NO_WAIT;
        out.extend(declare_queue(CHANNEL, &queue, flags, EMPTY_TABLE));
        out.extend(method_frame(
            CHANNEL,
            method::QUEUE_BIND,
            &[RESERVED, &name, &exchange, &key, &[NO_WAIT], EMPTY_TABLE],
        ));
        out.extend(start_consumer(id, &queue, consume::NO_ACK | consume::NO_WAIT));
    }

    /// Cancels the consumer, which also deletes its queue.
    fn unsubscribe(id: u32, out: &mut Vec<u8>) {
        out.extend(cancel_consumer(id, NO_WAIT));
    }

    /// AMQP has no ping, but a channel answers in order, and asking after an exchange changes nothing.
    fn flush(out: &mut Vec<u8>) {
        let arguments = [RESERVED, &short_string(DIRECT), &short_string("direct"), &[declare::PASSIVE], EMPTY_TABLE];
        out.extend(method_frame(CHANNEL, method::EXCHANGE_DECLARE, &arguments));
    }

    fn heartbeat(out: &mut Vec<u8>) {
        put_frame(frame::HEARTBEAT, 0, &[], out);
    }

    fn publish(subject: &str, size: usize) -> Template {
        template(DIRECT, subject, size, false)
    }

    fn publish_to_wildcards(subject: &str, size: usize) -> Template {
        template(TOPIC, subject, size, false)
    }

    #[inline(always)]
    fn take_message<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
        Delivery::take(input).map(|delivery| delivery.payload)
    }

    fn take_notice(input: &mut &[u8]) -> Result<Option<Notice>> {
        notice::take(input)
    }
}

fn open_channel(channel: u16) -> Vec<u8> {
    method_frame(channel, method::CHANNEL_OPEN, &[&short_string("")])
}

fn declare_queue(channel: u16, queue: &str, flags: u8, arguments: &[u8]) -> Vec<u8> {
    method_frame(channel, method::QUEUE_DECLARE, &[RESERVED, &short_string(queue), &[flags], arguments])
}

fn cancel_consumer(id: u32, flags: u8) -> Vec<u8> {
    method_frame(CHANNEL, method::BASIC_CANCEL, &[&short_string(&id.to_string()), &[flags]])
}

fn start_consumer(id: u32, queue: &str, flags: u8) -> Vec<u8> {
    let arguments = [RESERVED, &short_string(queue), &short_string(&id.to_string()), &[flags], EMPTY_TABLE];
    method_frame(CHANNEL, method::BASIC_CONSUME, &arguments)
}
