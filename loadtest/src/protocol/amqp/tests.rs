//! Tests the AMQP driver as a whole, by feeding it what a server would send.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::content::HEADER_START;
use super::frame::{BODY, Frame, HEADER, MAX_BODY, NOT_AMQP};
use super::keeping::Receipts;
use super::*;
use crate::protocol::{Backlog, Event, Greeting, Keeping, Kind, QueueType};

#[derive(Clone, Debug, PartialEq)]
enum Heard {
    /// A message, with as much of it as is checked: its first bytes, and its size.
    Message(Vec<u8>, usize),
    Notice(Notice),
}

const CHECKED: usize = 16;

fn message(payload: &[u8]) -> Heard {
    Heard::Message(payload.iter().copied().take(CHECKED).collect(), payload.len())
}

/// Decodes as a connection does, keeping what is left of one piece for the next.
fn decode<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Result<Vec<Heard>> {
    let (mut heard, mut kept) = (Vec::new(), Vec::new());
    for piece in pieces {
        kept.extend_from_slice(piece);
        let mut input = &kept[..];
        loop {
            if let Some(payload) = Amqp::take_message(&mut input) {
                heard.push(message(payload));
            } else if let Some(notice) = Amqp::take_notice(&mut input)? {
                heard.push(Heard::Notice(notice));
            } else {
                break;
            }
        }
        kept = input.to_vec();
    }
    Ok(heard)
}

/// A delivery that claims `size` bytes, with a body frame for each of the `parts`.
fn delivery<'a>(tag: u64, key: &str, size: usize, parts: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    let arguments = [&short_string("0")[..], &tag.to_be_bytes(), &[0], &short_string(DIRECT), &short_string(key)];
    let mut out = method_frame(CHANNEL, method::BASIC_DELIVER, &arguments);
    put_frame(HEADER, CHANNEL, &[HEADER_START, &(size as u64).to_be_bytes(), &[0, 0]], &mut out);
    parts.into_iter().for_each(|part| put_frame(BODY, CHANNEL, &[part], &mut out));
    out
}

fn close(channel: u16, method: u32, code: u16, text: &str) -> Vec<u8> {
    method_frame(channel, method, &[&code.to_be_bytes(), &short_string(text), &[0; 4]])
}

fn tune(frame_max: u32) -> Vec<u8> {
    method_frame(0, method::CONNECTION_TUNE, &[&[0, 9], &frame_max.to_be_bytes(), &[0, 60]])
}

fn any_frames() -> impl Strategy<Value = (Vec<u8>, Heard)> {
    let notice = |bytes, notice| Just((bytes, Heard::Notice(notice)));
    let properties = table(&[
        ("capabilities", &table_value(&[("product", &text_value("nested"))])),
        ("shards", b"I\0\0\0\x02"),
        ("version", &text_value("4.2")),
        ("product", &text_value("Hare")),
    ]);
    let start = method_frame(0, method::CONNECTION_START, &[&[0, 9], &properties]);
    let greeting = Greeting { product: "Hare 4.2".into(), max_payload: 512 << 20, heartbeat: None, connection: None };
    // Payloads that look like framing are the ones that could mislead a parser.
    let payload = prop::collection::vec(prop::sample::select(&[0u8, 1, 2, 3, 60, 0xCE][..]), 0..100);
    let delivered = (any::<u64>(), "[a-z.]{0,30}", payload, CHECKED..120).prop_map(|(tag, key, payload, part)| {
        (delivery(tag, &key, payload.len(), payload.chunks(part)), message(&payload))
    });
    prop_oneof![
        5 => delivered,
        1 => notice(start, Notice::Greeting(greeting)),
        1 => notice(tune(0), Notice::Proceed),
        1 => notice(method_frame(CHANNEL, method::EXCHANGE_DECLARE_OK, &[]), Notice::Flushed),
        1 => notice(b"\x08\0\0\0\0\0\0\xCE".to_vec(), Notice::Other),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(5672), failure_persistence: None, cases: 64, ..ProptestConfig::default()
    })]

    #[test]
    fn frames_read_the_same_when_split_at_any_byte(sent in prop::collection::vec(any_frames(), 1..8)) {
        let (bytes, heard): (Vec<_>, Vec<_>) = sent.into_iter().unzip();
        let bytes = bytes.concat();
        for cut in 0..=bytes.len() {
            prop_assert_eq!(&decode([&bytes[..cut], &bytes[cut..]]).unwrap(), &heard);
        }
        prop_assert_eq!(decode(bytes.chunks(1)).unwrap(), heard);
    }
}

#[test]
fn whatever_spoils_a_measurement_is_an_error_in_the_servers_words() {
    let error = |bytes: &[u8]| decode([bytes]).unwrap_err().to_string();
    assert!(error(&close(0, method::CONNECTION_CLOSE, 403, "who?")).ends_with("a connection (403): who?"));
    assert!(error(&close(1, method::CHANNEL_CLOSE, 406, "too\nbig")).ends_with("a channel (406): too big"));
    assert!(error(&method_frame(0, method::CONNECTION_BLOCKED, &[&short_string("no disk")])).ends_with("no disk"));
    assert!(error(&method_frame(1, method::BASIC_CANCEL, &[])).contains("cancelled"));
    assert!(error(&method_frame(1, method::CHANNEL_CLOSE, &[])).contains("lacks"));
    assert!(error(&tune(4096)).contains("frame_max is 4096"));
    assert!(error(&delivery(1, "a", 2, [&b"abc"[..]])).contains("malformed"));
    assert!(error(&[delivery(1, "a", 4, [&b"abc"[..]]), tune(0)].concat()).contains("malformed"));
    assert!(error(b"\x08\0\0\0\0\0\0\0").contains("does not end"));
    assert_eq!(error(b"INFO {\"version\""), NOT_AMQP);
    assert_eq!(error(b"AMQP\0\x01\0\0"), NOT_AMQP);
}

#[test]
fn a_publish_is_as_the_specification_spells_it() {
    let Template { frame, subject_at, payload_at } = Amqp::publish_to_wildcards("a.b", 2);
    let method = b"\x01\0\x01\0\0\0\x15\0\x3c\0\x28\0\0\x09amq.topic\x03a.b\0\xCE";
    let header = b"\x02\0\x01\0\0\0\x0f\0\x3c\0\0\0\0\0\0\0\0\0\x02\x10\0\x01\xCE";
    assert_eq!(frame, [&method[..], header, b"\x03\0\x01\0\0\0\x02\0\0\xCE"].concat());
    assert_eq!((&frame[subject_at..][..3], payload_at), (&b"a.b"[..], frame.len() - 3));
}

#[test]
fn a_large_publish_is_cut_into_frames() {
    let mut bytes = &Amqp::publish("a", 2 * MAX_BODY + 1).frame[..];
    let sizes: Vec<_> = std::iter::from_fn(|| Frame::take(&mut bytes)).skip(2).map(|frame| frame.body.len()).collect();
    assert_eq!(sizes, [MAX_BODY, MAX_BODY, 1]);
}

fn backlog(kind: Kind, queue_type: QueueType) -> Backlog {
    let placement = Default::default();
    Backlog { name: "a".into(), kind, queue_type, consumers: 1, prefetch: 1, pulls: false, placement }
}

/// The events in `input`, and what the client says to them.
fn converse(mut input: &[u8]) -> Result<(Vec<Event<'_>>, Vec<u8>)> {
    let (mut receipts, mut events, mut out) = (Receipts::default(), Vec::new(), Vec::new());
    while let Some(event) = Amqp::take_event(&mut input, &backlog(Kind::Durable, QueueType::Quorum), &mut receipts)? {
        events.push(event);
    }
    // The second call must add nothing.
    (0..2).for_each(|_| Amqp::acknowledge(&mut receipts, &mut out));
    Ok((events, out))
}

#[test]
fn only_a_classic_queue_that_need_not_persist_gets_transient_messages() {
    let mode = |kind, queue_type| {
        let Template { frame, payload_at, .. } = Amqp::store(&backlog(kind, queue_type), 16);
        frame[payload_at - frame::HEAD_SIZE - 2]
    };
    assert_eq!(mode(Kind::Durable, QueueType::Classic), 2);
    assert_eq!(mode(Kind::Queue { persistent: false }, QueueType::Quorum), 2);
    assert_eq!(mode(Kind::Queue { persistent: false }, QueueType::Classic), 1);
}

#[test]
fn one_acknowledgement_covers_all_the_whole_deliveries() {
    let bytes = [1, 2, 3].map(|tag| delivery(tag, "a", 2, [&b"hi"[..]])).concat();
    let (events, said) = converse(&bytes[..bytes.len() - 1]).unwrap();
    assert_eq!(events, [Event::Delivery(b"hi"), Event::Delivery(b"hi")]);
    assert_eq!(said, method_frame(CHANNEL, method::BASIC_ACK, &[&2u64.to_be_bytes(), &[1]]));
}

#[test]
fn a_confirm_is_counted_and_a_nack_is_an_error() {
    let answer = |method| method_frame(CHANNEL, method, &[&7u64.to_be_bytes(), &[1]]);
    assert_eq!(converse(&answer(method::BASIC_ACK)).unwrap().0, [Event::Stored { first: 1, count: 7 }]);
    assert!(converse(&answer(method::BASIC_NACK)).unwrap_err().to_string().contains("refused publish number 7"));
}

#[test]
fn a_count_leaves_its_channel_closed_whether_the_queue_is_there_or_not() {
    let found = method_frame(SIDE_CHANNEL, method::QUEUE_DECLARE_OK, &[&short_string("a"), &[0, 0, 0, 5], &[0; 4]]);
    let closing = close(SIDE_CHANNEL, method::CHANNEL_CLOSE, 200, "");
    assert_eq!(converse(&found).unwrap(), (vec![Event::Answer { holds: Some(5), is_last: false }], closing));

    let refusal = |code| close(SIDE_CHANNEL, method::CHANNEL_CLOSE, code, "no");
    let closed = method_frame(SIDE_CHANNEL, method::CHANNEL_CLOSE_OK, &[]);
    assert_eq!(converse(&refusal(404)).unwrap(), (vec![Event::Answer { holds: None, is_last: true }], closed));
    // Any other refusal is left to be reported as a notice.
    assert_eq!(converse(&refusal(403)).unwrap(), (vec![], vec![]));
}
