//! Frames that break the protocol, and requests beyond the limits.

use std::io::Read;

use corecast::message::amqp::{MAX_DEPTH, Table};
use corecast::wire::amqp::methods::*;
use corecast::wire::amqp::{BODY, HEADER, HEARTBEAT, METHOD, PREFACE};

use super::peer::*;
use super::socket::*;
use crate::clients::numbered;

fn header(class: u16, body_size: u64, properties: &[u8]) -> Vec<u8> {
    frame(HEADER, 1, &[&class.to_be_bytes()[..], &[0, 0], &body_size.to_be_bytes(), properties].concat())
}

fn after_publish(frames: &[Vec<u8>]) -> Vec<u8> {
    [publish_frame("", "q"), frames.concat()].concat()
}

/// A table with tables or arrays in it, `depth` deep in all.
fn nested(letter: u8, depth: usize) -> Vec<u8> {
    let name: &[u8] = if letter == b'F' { b"\x01n" } else { b"" };
    let inner = (2..depth).fold(Vec::new(), |inner, _| [name, &[letter], &long(&inner)].concat());
    [&b"\x01n"[..], &[letter], &long(&inner)].concat()
}

/// Each case gets a connection that holds a message. That must end with the code, and the message go back.
fn assert_fatal(cases: &[(&str, Vec<u8>, u16)]) {
    with_peers("", async |broker, peer| {
        peer.queue("q", "").await;
        peer.publish("", "q", ["held"]).await;
        for (what, bytes, expected) in cases {
            eprintln!("{what}");
            let mut socket = Socket::connect(broker);
            socket.get("q");
            socket.write(bytes);
            let (code, text) = socket.farewell();
            assert_eq!(code, *expected, "{what}: {text}");
            peer.await_count("q", 1).await;
        }
        assert_eq!(peer.drain("q").await, ["held"]);
    });
}

#[test]
fn a_malformed_frame_closes_the_connection_and_its_messages_go_back() {
    let declare = |arguments| frame_of(1, QueueDeclare { queue: "n", arguments, ..QueueDeclare::default() });
    assert_fatal(&[
        ("an unknown type", frame(9, 1, b""), 501),
        ("a wrong end", b"\x08\0\0\0\0\0\0\0".into(), 501),
        ("the head of a frame of 4 GiB", b"\x03\0\x01\xff\xff\xff\xff".into(), 501),
        ("the head of a frame just too large", frame(BODY, 1, &[0; FRAME_MAX + 1])[..7].into(), 501),
        ("an empty method", frame(METHOD, 1, b""), 501),
        ("a method cut short", frame(METHOD, 1, b"\0\x3c\0\x50\0"), 501),
        ("a method with more behind it", frame(METHOD, 1, b"\0\x5a\0\x0a\0"), 501),
        ("an unknown method", frame(METHOD, 1, b"\0\x3c\0\xff"), 503),
        ("a field of an unknown type", declare(Table::trusted(b"\x01a?")), 501),
        ("a field longer than its table", declare(Table::trusted(b"\x01aS\xff\xff\xff\xff")), 501),
        ("a header cut short", after_publish(&[frame(HEADER, 1, b"\0\x3c")]), 501),
        ("a property that is announced and missing", after_publish(&[header(60, 0, b"\x80\0")]), 501),
    ]);
}

#[test]
fn a_frame_out_of_turn_closes_the_connection_and_its_messages_go_back() {
    let started = || header(60, 2, b"\0\0");
    assert_fatal(&[
        ("a header without a publish", started(), 505),
        ("a body without a publish", frame(BODY, 1, b"x"), 505),
        ("a body without a header", after_publish(&[frame(BODY, 1, b"x")]), 505),
        ("a method for a header", after_publish(&[frame_of(1, Qos::default())]), 505),
        ("two headers", after_publish(&[started(), started()]), 505),
        ("a header of another class", after_publish(&[header(50, 0, b"\0\0")]), 505),
        ("a publish in a body", after_publish(&[started(), frame(BODY, 1, b"x"), publish_frame("", "q")]), 505),
        ("too long a body", after_publish(&[started(), frame(BODY, 1, b"xyz")]), 505),
        ("a body on channel 0", frame(BODY, 0, b"x"), 505),
        ("a heartbeat on a channel", frame(HEARTBEAT, 1, b""), 505),
        ("a channel that is not open", frame_of(2, Qos::default()), 504),
        ("a channel opened twice", frame_of(1, ChannelOpen::default()), 504),
        ("a channel's method on channel 0", frame_of(0, Qos::default()), 504),
        ("a second handshake", frame_of(0, TuneOk::default()), 504),
        ("a method of the broker's", frame_of(1, Deliver::default()), 503),
    ]);
}

#[test]
fn nesting_past_the_limit_closes_the_connection() {
    for letter in *b"FA" {
        let [over, far_over] = [MAX_DEPTH + 1, 10_000].map(|depth| nested(letter, depth));
        let arguments = Table::trusted(&over);
        assert_fatal(&[
            ("arguments", frame_of(1, QueueDeclare { queue: "n", arguments, ..QueueDeclare::default() }), 501),
            ("headers", after_publish(&[header(60, 0, &with_headers(&over))]), 501),
            ("very deep headers", after_publish(&[header(60, 0, &with_headers(&far_over))]), 501),
        ]);
    }
}

#[test]
fn nesting_up_to_the_limit_is_stored_and_dead_lettered() {
    with_peers("", async |broker, peer| {
        peer.queue("q", &format!("x-message-ttl=0 {TO_DEAD}")).await;
        peer.queue("dead", "").await;
        let (headers, mut socket) = (nested(b'F', MAX_DEPTH), Socket::connect(broker));
        socket.publish("", "q", &with_headers(&headers), b"deep");
        peer.await_count("dead", 1).await;
        drop(socket);
        broker.stop();
        broker.restart();
        let (_, properties, _) = Socket::connect(broker).get("dead");
        assert!(properties.windows(headers.len()).any(|window| window == headers));
    });
}

#[test]
fn no_step_of_the_handshake_can_be_skipped() {
    with_peers("", async |broker, _| {
        let open = frame_of(0, Open { virtual_host: "/", ..Open::default() });
        for (bytes, code) in [(open, 503), (frame_of(0, TuneOk::default()), 503), (publish_frame("", "q"), 505)] {
            let mut socket = Socket::greeted(broker);
            socket.write(&bytes);
            assert_eq!(socket.farewell().0, code);
        }
    });
}

#[test]
fn another_protocol_is_told_which_one_to_speak() {
    with_peers("", async |broker, _| {
        for greeting in [&b"AMQP\0\x01\0\0"[..], b"GET / HTTP/1.1\r\n\r\n"] {
            let (mut socket, mut answer) = (Socket::open(broker), Vec::new());
            socket.write(greeting);
            socket.stream().read_to_end(&mut answer).unwrap();
            assert_eq!(answer, PREFACE);
        }
    });
}

#[test]
fn a_body_over_the_limit_is_refused_at_its_header_and_closes_only_its_channel() {
    with_peers(r#"limits.max_payload = "1 KiB""#, async |broker, peer| {
        peer.queue("q", "").await;
        peer.publish("", "q", ["x".repeat(1024)]).await;
        let mut socket = Socket::connect(broker);
        for size in [1025, u64::MAX] {
            socket.get("q");
            socket.write(&after_publish(&[header(60, size, b"\0\0")]));
            let Method::ChannelClose(close) = socket.method() else { panic!("the channel stays open") };
            assert_eq!((close.code, close.class, close.method), (406, 60, 40));
            assert!(String::from_utf8_lossy(close.text.0).contains("limits.max_payload"));
            // A client has sent the body before it hears of this.
            socket.write(&frame(BODY, 1, &[0; 1025]));
            socket.send(ChannelCloseOk {});
            assert!(matches!(socket.call(ChannelOpen::default()), Method::ChannelOpenOk(_)));
        }
        assert_eq!(peer.drain("q").await, ["x".repeat(1024)]);
    });
}

#[test]
fn a_client_that_vanishes_anywhere_in_a_publish_leaves_no_part_of_it() {
    with_peers("", async |broker, peer| {
        peer.queue("q", "").await;
        peer.publish("", "q", ["held"]).await;
        let whole = after_publish(&[header(60, 2, PERSISTENT), frame(BODY, 1, b"x"), frame(BODY, 1, b"y")]);
        for len in 0..whole.len() {
            let mut socket = Socket::connect(broker);
            socket.get("q");
            socket.write(&whole[..len]);
            drop(socket);
            peer.await_count("q", 1).await;
        }
        assert_eq!(peer.drain("q").await, ["held"]);
    });
}

#[test]
fn definitions_are_refused_at_their_limit_until_one_is_deleted() {
    with_peers(r#"limits.definitions = "4 KiB""#, async |broker, mut peer| {
        let (names, durable) = (numbered(100, 100), QueueDeclareOptions::durable());
        let (filler, mut made) = (peer.sibling().await, 0);
        while filler.queue_with(&names[made], durable, "").await.is_ok() {
            made += 1;
        }
        assert!((20..40).contains(&made), "{made} queues fit");
        for _ in 0..2 {
            let (name, cause) = ("n".repeat(200), "limits.definitions");
            assert_refused(peer.sibling().await.queue_with(&names[made], durable, "").await, 406, cause);
            assert_refused(peer.sibling().await.queue_with(&name, Default::default(), "").await, 406, cause);
            assert_refused(
                peer.sibling().await.exchange_with(&name, "topic", durable_exchange(), "").await,
                406,
                cause,
            );
            assert_refused(peer.sibling().await.bind_with(&names[0], "amq.topic", &name, "").await, 406, cause);
            peer.queue(&names[0], "").await;
            peer = Peer::after_restart(broker).await;
        }
        peer.delete(&names[0]).await;
        peer.queue(&names[made], "").await;
    });
}
