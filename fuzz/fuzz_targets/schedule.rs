//! The headers that schedule a message, and the note that keeps its schedule, also as another node may send it.
#![no_main]

use corecast::address::Subject;
use corecast::message::schedule::{self, Request, Schedule, When};
use corecast::message::{Draft, Headers, MAX_DELAY, MAX_KEY_BYTES, Message};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some(message) = Message::from_peer(input).filter(|&it| Schedule::of(it).is_some()) {
        assert_eq!(Schedule::of(schedule::detach(message, &mut Headers::new(), &mut Vec::new())), None);
    }

    // Each line is a header, as in NATS.
    let mut headers = Headers::new();
    for line in input.split(|&byte| byte == b'\n') {
        if let Some(colon) = line.iter().position(|&byte| byte == b':') {
            _ = headers.append(&line[..colon], line[colon + 1..].trim_ascii());
        }
    }
    let fields = headers.as_ref().iter().map(|(name, value)| (name.as_bytes(), value));
    let Ok(Some(request)) = Request::read(fields) else { return };
    assert!(request.id.is_none_or(|id| id.len() <= MAX_KEY_BYTES));

    let (mut sent, mut kept, mut fired) = (Vec::new(), Vec::new(), Vec::new());
    let draft = Draft { headers: headers.as_ref(), ..Draft::new(Subject::new("a").unwrap(), b"x") };
    let kept = request.attach(draft.encode(&mut sent), "ann", &mut kept);
    let noted = Schedule::of(Message::from_peer(kept.as_bytes()).unwrap()).unwrap();
    match (request.when, noted.when) {
        // The note rounds a delay up to a millisecond.
        (When::After(asked), When::After(delay)) => assert!(asked <= delay && delay <= MAX_DELAY),
        (asked, when) => assert_eq!(asked, when),
    }
    let fired = schedule::detach(kept, &mut Headers::new(), &mut fired);
    assert!(fired.payload() == b"x" && !fired.headers().iter().any(|(name, _)| schedule::is_header(name.as_bytes())));
});
