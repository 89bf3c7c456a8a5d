//! AMQP sessions, over a whole broker.
#![no_main]

use corecast::message::amqp::Table;
use corecast::protocol::Protocol;
use corecast::wire::amqp::{BODY, Frame, HEADER, Header, METHOD, Method, PREFACE, methods};
use corecast_fuzz::script::FRAME_MAX;
use corecast_fuzz::session;

fn frame(choice: u8, bytes: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    let put = |kind, channel, payload: &[u8], out: &mut _| Frame::put(kind, channel, out, |out| out.extend(payload));
    match (choice, bytes) {
        (0 | 1, _) => put(METHOD, choice.into(), bytes, &mut out),
        (2, _) => put(HEADER, 1, bytes, &mut out),
        (3, _) => put(BODY, 1, bytes, &mut out),
        // A whole message, with these properties.
        (4, [key, properties @ ..]) => {
            methods::Publish { routing_key: &[*key], mandatory: true, ..Default::default() }.put(1, &mut out);
            put(HEADER, 1, &[&[0, 60, 0, 0], &1u64.to_be_bytes()[..], properties].concat(), &mut out);
            put(BODY, 1, b"x", &mut out);
        }
        // A second queue, with these arguments.
        (5, [flags, arguments @ ..]) => {
            let (durable, arguments) = (flags & 1 == 1, Table::parse(arguments).unwrap_or_default());
            methods::QueueDeclare { queue: "b", durable, arguments, ..Default::default() }.put(1, &mut out);
            if flags & 2 == 2 {
                methods::Consume { queue: "b", ..Default::default() }.put(1, &mut out);
            }
        }
        // Any method, with zeros for as many arguments as are missing.
        (6, [class, number, arguments @ ..]) => {
            let padded = |zeros| [&[0, *class, 0, *number], arguments, &[0; 16][..zeros]].concat();
            let payload = (0..=16).map(padded).find(|payload| Method::decode(payload).is_ok());
            payload.iter().for_each(|payload| put(METHOD, 1, payload, &mut out));
        }
        _ => out.extend(bytes),
    }
    out
}

fn check(mut bytes: &[u8]) {
    while !bytes.is_empty() && bytes != PREFACE {
        let frame = Frame::parse(bytes, FRAME_MAX).unwrap();
        match frame.kind {
            METHOD => _ = Method::decode(frame.payload).unwrap(),
            HEADER => _ = Header::decode(frame.payload).unwrap(),
            _ => {}
        }
        bytes = &bytes[frame.size()..];
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| session::run(Protocol::Amqp, input, frame, check));
