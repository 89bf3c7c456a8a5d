//! AMQP frames, methods, field tables and properties.
#![no_main]

use corecast::message::amqp::{Properties, Property, Table, TableBuilder, Value};
use corecast::wire::amqp::{Frame, FrameError, Header, Method};

const MAX: usize = 1 << 20;

/// Every reader takes for granted what the parser has checked.
fn visit(value: Value<'_>) {
    let _ = (value.to_string(), value.plain(), value.integer(), value.float(), value.boolean(), value.type_name());
    value.items().for_each(visit);
    value.table().into_iter().flat_map(Table::iter).for_each(|(_, value)| visit(value));
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    match Frame::parse(input, MAX) {
        Ok(frame) => {
            let mut out = Vec::new();
            Frame::put(frame.kind, frame.channel, &mut out, |out| out.extend(frame.payload));
            assert!(input.starts_with(&out));
            assert!((0..out.len()).all(|cut| matches!(Frame::parse(&out[..cut], MAX), Err(FrameError::Need(_)))));
        }
        Err(FrameError::Need(size)) => assert!(input.len() < size && size <= MAX + Frame::OVERHEAD),
        Err(_) => {}
    }
    if let Ok(method) = Method::decode(input) {
        let mut out = Vec::new();
        method.put(1, &mut out);
        assert_eq!(Method::decode(Frame::parse(&out, MAX).unwrap().payload), Ok(method));
    }
    if let Ok(table) = Table::parse(input) {
        visit(Value::from_table(table));
        assert_eq!(table.iter().collect::<TableBuilder>().as_table().as_bytes(), input);
    }
    if let Ok(properties) = Properties::parse(input) {
        visit(Value::from_table(properties.headers()));
        let mut out = Vec::new();
        let changed = Properties::parse(properties.with(&[(Property::Expiration, None)], &mut out).as_bytes()).unwrap();
        assert_eq!((changed.ttl(), changed.priority()), (None, properties.priority()));
        assert_eq!(changed.headers(), properties.headers());

        let mut out = Vec::new();
        Header::put(1, 7, properties, &mut out);
        assert_eq!(
            Header::decode(Frame::parse(&out, MAX).unwrap().payload).unwrap().properties.ttl(),
            properties.ttl()
        );
    }
});
