//! Packs: what opens is within its limit, and what is packed opens again.
#![no_main]

use corecast::client::pack::{self, Contents, PER_PAYLOAD};
use corecast_fuzz::steps;

const MAX: usize = 100_000;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let channel = "TEST".parse().unwrap();
    // No mutation would get past the checksum.
    let start = b"\xc0CP\x01";
    let checksum = crc32c::crc32c_append(crc32c::crc32c(start), input).to_le_bytes();
    for bytes in [input, &[start, &checksum, input].concat()] {
        if let Ok(payloads) = pack::open(channel, None, bytes, MAX) {
            assert!(pack::is_pack(bytes));
            assert!(payloads.map(|payload| PER_PAYLOAD + payload.len()).sum::<usize>() <= MAX);
        }
    }

    let mut contents = Contents::default();
    steps(input).for_each(|(_, payload)| contents.push(payload));
    if !contents.is_empty() {
        let packed = contents.pack(channel, None);
        assert!(packed.starts_with(start));
        assert!(pack::open(channel, None, &packed, MAX).unwrap().eq(steps(input).map(|(_, payload)| payload)));
    }
});
