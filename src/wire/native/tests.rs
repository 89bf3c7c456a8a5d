use proptest::prelude::*;

use super::*;
use crate::address::Subject;
use crate::message::{ClientId, ConnectionId, Delivery, Disposition, Draft, Identity};

fn whole(bytes: &[u8]) -> (u8, &[u8]) {
    let head = Head::peek(bytes).unwrap().unwrap();
    assert_eq!(head.size, bytes.len());
    (head.kind, head.body(bytes).unwrap())
}

/// These bytes are the example in `docs/protocol.md`. Clients depend on them, so they may never change.
#[test]
fn frames_have_the_documented_bytes() {
    let mut out = Vec::new();
    ClientFrame::Hello(Hello::default()).encode(&mut out);
    ClientFrame::Subscribe(Subscribe::new(1, FilterKind::Pattern, b"a")).encode(&mut out);
    encode_publish(&Draft::new(Subject::new("a.b").unwrap(), b"hi"), &mut out);
    let documented: [&[u8]; 3] =
        [b"\x09\0\0\0\x01\x01\0\x01\0\0\0\0\0", b"\x09\0\0\0\x03\x01\0\0\0\0\x01\0a", b"\x08\0\0\0\x02\0\x03a.bhi"];
    assert_eq!(out, documented.concat());

    out.clear();
    BrokerFrame::Subscribed { id: 1 }.encode(&mut out);
    BrokerFrame::Message {
        id: 1,
        publisher: ConnectionId(1 << 40 | 1),
        delivery: Delivery::default(),
        message: b"\0\x03a.bhi",
    }
    .encode(&mut out);
    assert_eq!(out, b"\x05\0\0\0\x83\x01\0\0\0\x15\0\0\0\x82\x01\0\0\0\x01\0\0\0\0\x01\0\0\0\0\x03a.bhi");
}

#[test]
fn dispositions_have_the_documented_bytes() {
    let documented: [(Disposition, &[u8]); 6] = [
        (Disposition::Ack, b"\0"),
        (Disposition::Retry, b"\x01"),
        (Disposition::Reject, b"\x02"),
        (Disposition::Unseen, b"\x03"),
        (Disposition::RetryAfter(258), b"\x04\x02\x01\0\0"),
        (Disposition::Working, b"\x05"),
    ];
    for (disposition, bytes) in documented {
        let (frame, mut out) = (ClientFrame::Settle { id: 1, disposition, messages: &[[7; 8]] }, Vec::new());
        frame.encode(&mut out);
        let body = [&b"\x01\0\0\0"[..], bytes, &[7; 8]].concat();
        assert_eq!(whole(&out), (0x08, &body[..]));
        assert_eq!(ClientFrame::decode(0x08, &body), Ok(frame));
    }
    for body in [&b"\x01\0\0\0\x06"[..], b"\x01\0\0\0\x04", b"\x01\0\0\0\x04\x07\0\0\0\0\0\0\0"] {
        assert_eq!(ClientFrame::decode(0x08, body), Err(FrameError::Malformed(0x08)));
    }
}

#[test]
fn a_hello_may_carry_fields_from_a_later_version() {
    let frame = ClientFrame::decode(0x01, b"\x01\0\x09\0\0\0\0\0\x63\x01\0?\x01\x02\0me");
    assert_eq!(frame, Ok(ClientFrame::Hello(Hello { max_version: 9, name: Some("me"), ..Hello::default() })));
}

#[test]
fn a_password_is_never_shown() {
    assert!(!format!("{:?}", Hello { password: Some("hunter2"), ..Hello::default() }).contains("hunter2"));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn every_client_frame_reads_back(id: u32, text in ".{0,9}", option in proptest::option::of(".{0,9}")) {
        let (bytes, option) = (text.as_bytes(), option.as_deref());
        for frame in [
            ClientFrame::Hello(Hello { heartbeat_ms: id, name: option, password: Some(&text), ..Hello::default() }),
            ClientFrame::Publish(bytes),
            ClientFrame::Subscribe(Subscribe { group: option, ..Subscribe::new(id, FilterKind::ChannelSet, bytes) }),
            ClientFrame::Hello(Hello { identity: Some(Identity { client: ClientId([7; 16]), epoch: id }), ..Hello::default() }),
            ClientFrame::Subscribe(Subscribe { durable: option, prefetch: Some(id), last_values: true, lossy: true, single_active: true, ..Subscribe::new(id, FilterKind::Pattern, bytes) }),
            ClientFrame::Unsubscribe { id, give_back: option.is_some() },
            ClientFrame::Store { sequence: id.into(), floor: 3, message: bytes },
            ClientFrame::Settle { id, disposition: Disposition::Reject, messages: &[[1; 8], [2; 8]] },
            ClientFrame::Settle { id, disposition: Disposition::RetryAfter(!id), messages: &[[1; 8], [2; 8]] },
            ClientFrame::Settle { id, disposition: Disposition::Working, messages: &[[1; 8]] },
            ClientFrame::Gap { count: id },
            ClientFrame::Forget { token: id, kind: FilterKind::ExactPattern, filter: bytes },
            ClientFrame::ListDurables { token: id },
            ClientFrame::DeleteDurable { token: id, name: &text },
            ClientFrame::Flush { token: id },
            ClientFrame::Heartbeat,
        ] {
            let mut out = Vec::new();
            frame.encode(&mut out);
            let (kind, body) = whole(&out);
            prop_assert_eq!(ClientFrame::decode(kind, body), Ok(frame));
        }
    }

    #[test]
    fn every_broker_frame_reads_back(id: u32, count: u64, code: u16, text in ".{0,9}") {
        let (text, connection) = (text.as_str(), ConnectionId(count));
        let delivery = Delivery { redelivered: true, to_settle: Some((count, id)), last_value: Some(false) };
        for frame in [
            BrokerFrame::Welcome(
                Welcome { version: code, connection, max_payload: id, heartbeat_ms: !id, server: Some(text), directory: count, nodes: Some(text) },
            ),
            BrokerFrame::Message { id, publisher: connection, delivery: Delivery::default(), message: text.as_bytes() },
            BrokerFrame::Message { id, publisher: connection, delivery, message: text.as_bytes() },
            BrokerFrame::Stored { first: count, count: id, backlogs: !id, is_unroutable: code % 2 == 0 },
            BrokerFrame::Durable(DurableReport { name: text, pattern: "a", waiting: count, waiting_bytes: 1, unsettled: 2 }),
            BrokerFrame::CaughtUp { id },
            BrokerFrame::Lost { count: id },
            BrokerFrame::Done { token: id },
            BrokerFrame::Refused { what: Refusal::Store { sequence: count }, code: ErrorCode(code), text },
            BrokerFrame::Refused { what: Refusal::Request { token: id }, code: ErrorCode(code), text },
            BrokerFrame::Subscribed { id },
            BrokerFrame::Unsubscribed { id },
            BrokerFrame::Flushed { token: id },
            BrokerFrame::Heartbeat,
            BrokerFrame::Missed { id, count, is_discarded: code % 2 == 0 },
            BrokerFrame::NoResponders { id, reply: text },
            BrokerFrame::Refused { what: Refusal::Publish { number: count }, code: ErrorCode(code), text },
            BrokerFrame::Refused { what: Refusal::Subscribe { id }, code: ErrorCode(code), text },
            BrokerFrame::Closing { reason: CloseReason(code), text, nodes: Some(text) },
        ] {
            let mut out = Vec::new();
            frame.encode(&mut out);
            let (kind, body) = whole(&out);
            prop_assert_eq!(BrokerFrame::decode(kind, body), Ok(frame));
        }
    }

    #[test]
    fn any_body_gives_a_frame_or_an_error_that_names_its_type(body in proptest::collection::vec(0..4u8, 0..24)) {
        for kind in 0..=u8::MAX {
            for error in [ClientFrame::decode(kind, &body).err(), BrokerFrame::decode(kind, &body).err()] {
                let named = error.is_none_or(|error| error.to_string().contains(&format!("{kind:#04x}")));
                prop_assert!(named);
            }
        }
    }
}
