//! Writes what a client says, in each protocol. The allocation tests, the benchmarks and the fuzz targets use it too.
#![allow(dead_code, reason = "each program that includes this uses a part of it")]

use corecast::address::Subject;
use corecast::message::Draft;
use corecast::message::amqp::Properties;
use corecast::protocol::Protocol;
use corecast::wire::amqp::{self, methods};
use corecast::wire::native::{self, ClientFrame, FilterKind, Hello, Subscribe};

pub const FRAME_MAX: usize = 128 * 1024;

pub fn hello(protocol: Protocol) -> Vec<u8> {
    let mut out = Vec::new();
    match protocol {
        Protocol::Native => {
            out.extend(native::PREFACE);
            ClientFrame::Hello(Hello::default()).encode(&mut out);
        }
        Protocol::Nats => out.extend(b"CONNECT {\"verbose\":false,\"headers\":true}\r\n"),
        Protocol::Amqp => {
            out.extend(amqp::PREFACE);
            methods::StartOk { mechanism: "ANONYMOUS", ..Default::default() }.put(0, &mut out);
            methods::TuneOk { frame_max: FRAME_MAX as u32, ..Default::default() }.put(0, &mut out);
            methods::Open { virtual_host: "/", ..Default::default() }.put(0, &mut out);
            methods::ChannelOpen::default().put(1, &mut out);
        }
    }
    out
}

/// A hello, and a subscription to a subject or, in AMQP, to a new queue that is bound by its name.
pub fn subscriber(protocol: Protocol, name: &str) -> Vec<u8> {
    let mut out = hello(protocol);
    match protocol {
        Protocol::Native => {
            ClientFrame::Subscribe(Subscribe::new(1, FilterKind::Pattern, name.as_bytes())).encode(&mut out);
        }
        Protocol::Nats => out.extend(format!("SUB {name} 1\r\n").bytes()),
        Protocol::Amqp => {
            let (queue, exchange) = (name, "amq.topic");
            methods::QueueDeclare { queue, auto_delete: true, ..Default::default() }.put(1, &mut out);
            methods::QueueBind { queue, exchange, routing_key: name, ..Default::default() }.put(1, &mut out);
            methods::Consume { queue, no_ack: true, ..Default::default() }.put(1, &mut out);
        }
    }
    out
}

pub fn publish(protocol: Protocol, name: &str, payload: &str) -> Vec<u8> {
    let mut out = Vec::new();
    match protocol {
        Protocol::Native => {
            native::encode_publish(&Draft::new(Subject::new(name).unwrap(), payload.as_bytes()), &mut out)
        }
        Protocol::Nats => out.extend(format!("PUB {name} {}\r\n{payload}\r\n", payload.len()).bytes()),
        Protocol::Amqp => {
            let (exchange, routing_key) = (b"amq.topic", name.as_bytes());
            methods::Publish { exchange, routing_key, ..Default::default() }.put(1, &mut out);
            amqp::put_content(1, Properties::parse(&[0, 0]).unwrap(), payload.as_bytes(), FRAME_MAX, &mut out);
        }
    }
    out
}
