//! The reply subject of a stream's delivery: what is read from it is what it says.
#![no_main]

use corecast::client::stamp::{PREFIX, Stamp};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let reply = [PREFIX.as_bytes(), input].concat();
    if let Some(Stamp { sequence, delivery, time, pending }) = Stamp::read(&reply) {
        let words = input.rsplit(|&byte| byte == b'.').take(4);
        let numbers = words.map(|word| str::from_utf8(word).unwrap().parse::<u64>().unwrap());
        assert!(numbers.eq([pending, time, delivery, sequence]));
    }
});
