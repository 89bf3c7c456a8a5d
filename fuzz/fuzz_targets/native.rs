//! Native frames in both directions, and messages: what is decoded survives a round trip.
#![no_main]

use corecast::message::Message;
use corecast::wire::native::{BrokerFrame, ClientFrame, Head};

fn body(frame: &[u8]) -> (u8, &[u8]) {
    let head = Head::peek(frame).unwrap().unwrap();
    assert_eq!(head.size, frame.len());
    (head.kind, head.body(frame).unwrap())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&kind, bytes)) = input.split_first() else { return };
    if let Ok(frame) = ClientFrame::decode(kind, bytes) {
        let mut out = Vec::new();
        frame.encode(&mut out);
        let (kind, bytes) = body(&out);
        assert_eq!(ClientFrame::decode(kind, bytes), Ok(frame));
    }
    if let Ok(frame) = BrokerFrame::decode(kind, bytes) {
        let mut out = Vec::new();
        frame.encode(&mut out);
        let (kind, bytes) = body(&out);
        assert_eq!(BrokerFrame::decode(kind, bytes), Ok(frame));
    }
    if let Ok(message) = Message::parse(input) {
        let mut out = Vec::new();
        let again = Message::parse(message.draft().encode(&mut out).as_bytes()).unwrap();
        assert_eq!((again.address(), again.reply()), (message.address(), message.reply()));
        assert_eq!((again.choices(), again.payload()), (message.choices(), message.payload()));
        assert!(again.headers().iter().eq(message.headers().iter()));
        assert_eq!(Message::framed(input).unwrap().payload(), message.payload());
    }
});
