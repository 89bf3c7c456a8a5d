//! Lossy lanes: merging is bounded and blind to cuts, and undoes splitting when nothing is lost.
#![no_main]

use corecast::wire::native::lossy::{Item, Merger, Sender, Splitter};
use corecast::wire::native::{PREFACE, PUBLISH, PUBLISH_LOSSY};
use corecast_fuzz::{native_frame, steps};

const MAX_HELD: usize = 512;
const ROOM: usize = 200;

fn merge(sender: Sender, input: &[u8], cut: usize) -> Vec<u8> {
    let (mut merger, mut out) = (Merger::new(sender, MAX_HELD), Vec::new());
    if sender == Sender::Client {
        merger.take_stream(PREFACE, &mut out, drop);
    }
    for (what, bytes) in steps(input) {
        match what % 3 {
            0 => merger.take_datagram(bytes, &mut out),
            1 => bytes.chunks(cut).for_each(|part| merger.take_stream(part, &mut out, drop)),
            _ => native_frame(bytes).chunks(cut).for_each(|part| merger.take_stream(part, &mut out, drop)),
        }
        assert!(merger.held_bytes() <= 2 * MAX_HELD);
    }
    out
}

fn split_and_merge(input: &[u8]) {
    let (mut splitter, mut merger) = (Splitter::new(Sender::Client), Merger::new(Sender::Client, MAX_HELD));
    let (mut sent, mut out) = (PREFACE.to_vec(), Vec::new());
    for (what, body) in steps(input) {
        sent.extend(native_frame(&[&[if what & 1 == 0 { PUBLISH } else { PUBLISH_LOSSY }], body].concat()));
    }
    sent.chunks(1 + input.len() % 64).for_each(|part| splitter.feed(part, ROOM));
    splitter.mark();
    while let Some(item) = splitter.pop() {
        match item {
            Item::Stream(bytes) => merger.take_stream(&bytes, &mut out, drop),
            Item::Datagram(bytes) => {
                assert!(bytes.len() <= ROOM);
                merger.take_datagram(&bytes, &mut out);
            }
        }
    }
    assert_eq!(out, sent);
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for sender in [Sender::Client, Sender::Broker] {
        assert_eq!(merge(sender, input, usize::MAX), merge(sender, input, 3));
    }
    split_and_merge(input);
});
