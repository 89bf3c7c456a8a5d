//! NATS commands, header blocks and subjects.
#![no_main]

use corecast::message::Headers;
use corecast::wire::nats::headers::{self, BlockError};
use corecast::wire::nats::{Command, Parsed, subject};

const MAX_PAYLOAD: usize = 64;

fn read_headers(block: &[u8]) -> Result<Headers, BlockError> {
    let mut all = Headers::new();
    headers::read(block, |name, value| all.append(name, value).map_err(BlockError::from)).map(|()| all)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    match Command::parse(input, MAX_PAYLOAD) {
        // Wherever a command is cut, the parser waits, and never for more than the command has.
        Ok(Parsed::Whole(command, size)) => {
            assert_eq!(Command::parse(&input[..size], MAX_PAYLOAD), Ok(Parsed::Whole(command, size)));
            for cut in 0..size.min(256) {
                let parsed = Command::parse(&input[..cut], MAX_PAYLOAD);
                assert!(matches!(parsed, Ok(Parsed::Need(need)) if cut < need && need <= size), "{cut}: {parsed:?}");
            }
        }
        Ok(Parsed::Need(need)) => assert!(need > input.len()),
        Err(violation) => assert!(!violation.to_string().contains(['\r', '\n'])),
    }
    if let Ok(all) = read_headers(input) {
        let mut block = Vec::new();
        headers::put(all.as_ref().iter(), &mut block);
        assert_eq!(read_headers(&block).unwrap().as_ref().iter().count(), all.as_ref().iter().count());
    }
    if let Ok(address) = subject::address(input) {
        let mut text = Vec::new();
        subject::put(address, &mut text);
        assert_eq!(subject::address(&text).ok(), Some(address));
    }
    if let Ok(filter) = subject::filter(input) {
        assert_eq!(subject::filter(subject::text_of(&filter).as_bytes()).ok(), Some(filter));
    }
});
