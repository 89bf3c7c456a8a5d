//! NATS commands, header blocks and subjects.
#![no_main]

use corecast::message::{Draft, Headers, Message};
use corecast::wire::nats::headers::{self, BlockError};
use corecast::wire::nats::{Command, MAX_CONTROL_LINE, Parsed, subject};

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
    // The parser hands on no subject that is empty, is longer than a line, or holds a blank.
    if !(1..=MAX_CONTROL_LINE).contains(&input.len()) || input.iter().any(|byte| b" \t\r\n".contains(byte)) {
        return;
    }
    let [mut room, mut reply_room, mut text, mut bytes, mut again] = Default::default();
    let Ok(reply) = subject::reply(input, &mut reply_room) else { return };
    subject::put(reply.into(), &mut text);
    assert_eq!(text, input);
    if let Ok(address) = subject::address(input, &mut room) {
        Draft { reply: Some(reply), ..Draft::new(address, b"") }.encode(&mut bytes);
        let message = Message::parse(&bytes).unwrap();
        assert_eq!((message.address(), message.reply()), (address, Some(reply)));
        text.clear();
        subject::put(address, &mut text);
        assert_eq!(subject::address(&text, &mut again).ok(), Some(address));
    }
    if let (Ok(filter), Ok(_)) = (subject::filter(input), str::from_utf8(input)) {
        assert_eq!(subject::filter(subject::text_of(&filter).as_bytes()).ok(), Some(filter));
    }
});
