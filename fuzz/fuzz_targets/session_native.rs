//! Native sessions, over a whole broker.
#![no_main]

use corecast::message::Message;
use corecast::protocol::Protocol;
use corecast::wire::native::{BrokerFrame, Head};
use corecast_fuzz::{native_frame, session};

fn frame(choice: u8, bytes: &[u8]) -> Vec<u8> {
    if choice == 7 { bytes.into() } else { native_frame(bytes) }
}

fn check(mut bytes: &[u8]) {
    while !bytes.is_empty() {
        let head = Head::peek(bytes).unwrap().unwrap();
        if let BrokerFrame::Message { message, .. } = BrokerFrame::decode(head.kind, head.body(bytes).unwrap()).unwrap()
        {
            Message::parse(message).unwrap();
        }
        bytes = &bytes[head.size..];
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| session::run(Protocol::Native, input, frame, check));
