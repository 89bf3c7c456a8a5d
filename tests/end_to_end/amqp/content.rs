//! Bodies and headers arrive byte for byte.

use corecast::message::amqp::Properties;
use corecast::wire::amqp::MIN_FRAME;
use corecast::wire::amqp::methods::*;

use super::peer::*;
use super::socket::{FRAME_MAX, PERSISTENT, Socket, long, with_headers};
use crate::harness::Broker;

/// Bytes that show any shift or mix-up.
fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

async fn fan_out(broker: &Broker, peer: &Peer, frame_max: usize, bodies: &[Vec<u8>]) {
    for queue in &QUEUES[..3] {
        peer.queue(queue, "").await;
        peer.bind(queue, "amq.fanout", "").await;
    }
    let mut socket = Socket::tuned(broker, frame_max, 0);
    socket.send(ConfirmSelect { no_wait: true });
    for body in bodies {
        socket.publish("amq.fanout", "", PERSISTENT, body);
        assert!(matches!(socket.method(), Method::Ack(_)));
    }
}

fn expect_pushed(broker: &Broker, queue: &str, frame_max: usize, bodies: &[Vec<u8>]) {
    let mut socket = Socket::tuned(broker, frame_max, 0);
    socket.send(Consume { queue, no_ack: true, no_wait: true, ..Consume::default() });
    for body in bodies {
        assert!(matches!(socket.method(), Method::Deliver(_)));
        assert!(socket.content().1 == *body, "{} bytes in frames of {frame_max}", body.len());
    }
}

#[test]
fn bodies_around_the_frame_size_reach_every_queue_whole_whatever_each_side_agreed() {
    let edges = |frame_max: usize| [0, frame_max - 8, frame_max - 7, 2 * (frame_max - 8), 3 * frame_max + 1];
    let bodies = Vec::from_iter([MIN_FRAME, FRAME_MAX].into_iter().flat_map(edges).map(noise));
    for frame_max in [MIN_FRAME, FRAME_MAX] {
        with_peers("", async |broker, peer| {
            fan_out(broker, &peer, frame_max, &bodies).await;
            expect_pushed(broker, "q0", MIN_FRAME, &bodies);
            for body in &bodies {
                assert!(peer.get("q1").await.data == *body, "{} bytes", body.len());
            }
            broker.restart();
            expect_pushed(broker, "q2", FRAME_MAX, &bodies);
        });
    }
}

#[test]
fn a_body_of_16_mib_reaches_every_queue_whole_in_the_smallest_frames() {
    let bodies = [noise(16 << 20), noise(1)];
    with_peers("", async |broker, peer| {
        fan_out(broker, &peer, MIN_FRAME, &bodies).await;
        expect_pushed(broker, "q0", MIN_FRAME, &bodies);
        expect_pushed(broker, "q1", FRAME_MAX, &bodies);
        broker.restart();
        assert!(Socket::tuned(broker, MIN_FRAME, 0).get("q2").2 == bodies[0]);
    });
}

/// A field for each type letter, named after it. The numbers have their top bits set, and the floats are NaNs.
fn every_type() -> Vec<Vec<u8>> {
    let field = |letter: u8, value: &[u8]| [&[1, letter, letter], value].concat();
    let sizes = b"tbBsuIifDldTV".iter().zip([1, 1, 1, 2, 2, 4, 4, 4, 5, 8, 8, 8, 0]);
    let mut fields =
        Vec::from_iter(sizes.map(|(&letter, len)| field(letter, &b"\xff\xfe\xfd\xfc\x04\x03\x02\x01"[..len])));
    fields.extend([field(b'S', &long(b"not \xff UTF-8")), field(b'x', &long(b"\0\xce"))]);
    let array = Vec::from_iter(fields.iter().flat_map(|field| field[2..].to_vec()));
    fields.extend([field(b'A', &long(&array)), field(b'F', &long(&fields.concat()))]);
    fields
}

#[test]
fn headers_of_every_type_keep_their_letter_and_bytes_when_stored_and_dead_lettered() {
    with_peers("", async |broker, peer| {
        peer.queue("q", TO_DEAD).await;
        peer.queue("dead", "").await;
        let (fields, mut socket) = (every_type(), Socket::connect(broker));
        let sent = with_headers(&fields.concat());
        socket.publish("", "q", &sent, b"body");
        assert_eq!(socket.get("q").1, sent);
        broker.stop();

        let peer = Peer::after_restart(broker).await;
        let mut socket = Socket::connect(broker);
        let (tag, properties, _) = socket.get("q");
        assert_eq!(properties, sent);
        socket.send(Reject { tag, requeue: false });
        peer.await_count("dead", 1).await;
        let (_, properties, body) = socket.get("dead");
        let headers = Properties::parse(&properties).unwrap().headers();
        assert!(headers.get("x-death").is_some() && body == b"body");
        for field in fields {
            let is_kept = headers.as_bytes().windows(field.len()).any(|window| window == field);
            assert!(is_kept, "{}", field.escape_ascii());
        }
    });
}
