//! Tests of frames against tungstenite's, and of the two halves of the handshake against each other.

use std::io::Cursor;

use proptest::collection::vec;
use proptest::prelude::*;
use tungstenite::protocol::frame::coding::{Control, Data, OpCode};
use tungstenite::protocol::frame::{Frame, FrameHeader};
use tungstenite::protocol::{self, WebSocket};

use super::*;

fn frame(opcode: OpCode, is_final: bool, payload: &[u8]) -> Vec<u8> {
    let header = FrameHeader { opcode, is_final, mask: Some([1, 20, 3, payload.len() as u8]), ..Default::default() };
    let mut bytes = Vec::new();
    Frame::from_payload(header, payload.to_vec().into()).format(&mut bytes).unwrap();
    bytes
}

fn control(opcode: Control, payload: &[u8]) -> Vec<u8> {
    frame(OpCode::Control(opcode), true, payload)
}

/// Feeds `bytes` in pieces whose lengths cycle through `cuts`, and returns the data.
fn feed(frames: &mut Frames, mut bytes: &[u8], cuts: &[usize]) -> Vec<u8> {
    let (mut data, mut cuts) = (Vec::new(), cuts.iter().cycle());
    while !bytes.is_empty() {
        let mut piece = bytes.split_off(..bytes.len().min(*cuts.next().unwrap())).unwrap().to_vec();
        let len = frames.receive(&mut piece);
        data.extend(&piece[..len]);
        assert!(frames.held_bytes() <= 4096);
    }
    data
}

fn ending_of(bytes: &[u8]) -> Option<Ending> {
    let mut frames = Frames::new(Role::Server);
    feed(&mut frames, bytes, &[1]);
    frames.ending()
}

fn lengths() -> impl Strategy<Value = usize> {
    prop_oneof![8 => 0..10usize, 4 => 120..130usize, 1 => 65_530..65_540usize]
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn data_passes_whole_however_it_is_fragmented_and_cut(
        messages in vec(vec((lengths(), any::<bool>()), 1..4), 0..4),
        cuts in vec(1..300usize, 1..6),
    ) {
        let (mut wire, mut sent, mut pongs) = (Vec::new(), Vec::new(), Vec::new());
        for fragments in messages {
            for (index, &(len, has_ping)) in fragments.iter().enumerate() {
                let payload = Vec::from_iter((sent.len()..).take(len).map(|n| (n % 251) as u8));
                let opcode = OpCode::Data(if index == 0 { Data::Binary } else { Data::Continue });
                wire.extend(frame(opcode, index + 1 == fragments.len(), &payload));
                sent.extend(payload);
                if has_ping {
                    wire.extend(control(Control::Ping, &[len as u8]));
                    pongs.extend([0x8a, 1, len as u8]);
                }
            }
        }
        let mut frames = Frames::new(Role::Server);
        prop_assert!(feed(&mut frames, &wire, &cuts) == sent);
        prop_assert_eq!((frames.ending(), frames.take_own_bytes(), frames.held_bytes()), (None, pongs, 0));
    }

    #[test]
    fn text_is_taken_exactly_if_it_is_utf8(
        text in "[aé行😀]{0,6}", damage in vec((0..24usize, any::<u8>()), 0..2), split in 0..24usize, cut in 1..9usize,
    ) {
        let mut bytes = text.into_bytes();
        for (at, byte) in damage {
            bytes.insert(at.min(bytes.len()), byte);
        }
        let (head, tail) = bytes.split_at(split.min(bytes.len()));
        let wire = [frame(OpCode::Data(Data::Text), false, head), frame(OpCode::Data(Data::Continue), true, tail)];
        let mut frames = Frames::new(Role::Server);
        feed(&mut frames, &wire.concat(), &[cut]);
        prop_assert_eq!(frames.ending(), str::from_utf8(&bytes).err().map(|_| Ending::Failed(Fault::Text)));
    }

    #[test]
    fn any_bytes_end_the_same_however_they_are_cut(
        bytes in vec(prop_oneof![any::<u8>(), 0x80..0x8bu8, 0..3u8], 0..200), cuts in vec(1..20usize, 1..4),
    ) {
        let [mut whole, mut cut] = [Role::Server; 2].map(Frames::new);
        let data = [feed(&mut whole, &bytes, &[usize::MAX]), feed(&mut cut, &bytes, &cuts)];
        prop_assert_eq!((whole.ending(), whole.take_own_bytes()), (cut.ending(), cut.take_own_bytes()));
        // When bad text is split, the pieces before the bad one still pass, so the data may differ.
        prop_assert!(data[0] == data[1] || whole.ending() == Some(Ending::Failed(Fault::Text)));
    }

    #[test]
    fn what_either_end_wraps_is_read_by_tungstenite_and_by_the_other(len in lengths(), is_client in any::<bool>()) {
        let (role, other, theirs) = match is_client {
            true => (Role::Client, Role::Server, protocol::Role::Server),
            false => (Role::Server, Role::Client, protocol::Role::Client),
        };
        let (payload, mut wire) = (Vec::from_iter((0..len).map(|n| n as u8)), Vec::new());
        Frames::new(role).wrap(&payload, &mut wire);
        prop_assert!(feed(&mut Frames::new(other), &wire, &[77]) == payload);
        prop_assert!(WebSocket::from_raw_socket(Cursor::new(wire), theirs, None).read().unwrap().into_data() == payload);
    }
}

#[test]
fn each_broken_rule_is_named() {
    let start = frame(OpCode::Data(Data::Binary), false, b"a");
    for (bytes, fault) in [
        (b"\x82\x00".to_vec(), Fault::Mask),
        (b"\xc2\x80mask".to_vec(), Fault::Reserved),
        (b"\x83\x80mask".to_vec(), Fault::Reserved),
        (b"\x8b\x80mask".to_vec(), Fault::Reserved),
        (b"\x82\xfe\x00\x7dmask".to_vec(), Fault::Length),
        (b"\x82\xff\x80\0\0\0\0\0\0\0mask".to_vec(), Fault::Length),
        (b"\x09\x80mask".to_vec(), Fault::Control),
        (control(Control::Ping, &[0; 126]), Fault::Control),
        (b"\x80\x80mask".to_vec(), Fault::Fragments),
        (start.repeat(2), Fault::Fragments),
        (control(Control::Close, b"\x03"), Fault::CloseCode),
        (control(Control::Close, &1005u16.to_be_bytes()), Fault::CloseCode),
        (control(Control::Close, b"\x03\xe8\xff"), Fault::Text),
    ] {
        assert_eq!(ending_of(&bytes), Some(Ending::Failed(fault)), "{bytes:x?}");
        assert!(fault.to_string().len() <= 123);
    }
}

#[test]
fn a_close_frame_ends_the_input_and_its_code_is_echoed_once() {
    let (data, mut frames) = (frame(OpCode::Data(Data::Binary), true, b"a"), Frames::new(Role::Server));
    assert_eq!(feed(&mut frames, &[&data[..], &control(Control::Close, b"\x0f\xa0bye"), &data].concat(), &[5]), b"a");
    frames.close();
    frames.close();
    assert_eq!(frames.take_own_bytes(), b"\x88\x02\x0f\xa0");
}

#[test]
fn of_a_flood_of_pings_the_last_is_answered() {
    let pings = Vec::from_iter((0..10_000u32).flat_map(|n| control(Control::Ping, &n.to_be_bytes())));
    let mut frames = Frames::new(Role::Server);
    feed(&mut frames, &pings, &[4000]);
    assert!(frames.take_own_bytes().ends_with(&9999u32.to_be_bytes()));
}

#[cfg(feature = "server")]
mod handshakes {
    use super::*;
    use crate::config::Origins;

    #[test]
    fn both_halves_may_come_byte_by_byte_and_leave_nothing_held() {
        let ((mut dial, mut request), mut server) = (Dial::new("a:1", "/amqp"), Server::new(Origins::default()));
        Frames::new(Role::Client).wrap(b"early", &mut request);
        let mut data = Vec::new();
        for byte in request {
            let mut piece = vec![byte];
            assert_eq!(server.receive(&mut piece), None);
            data.extend(piece);
        }
        assert_eq!((&data[..], server.take_route(), server.take_route()), (&b"early"[..], Some(Route::Amqp), None));
        let response = server.take_own_bytes();
        let (last, rest) = response.split_last().unwrap();
        assert!(rest.iter().all(|&byte| dial.receive(&[byte]) == Ok(None)));
        assert_eq!((dial.receive(&[*last, 7]), server.held_bytes()), (Ok(Some(vec![7])), 0));
        assert_eq!(Dial::new("a:1", "/amqp").0.receive(&response), Err(DialError::NotWebSocket));
    }

    #[test]
    fn an_endless_request_is_refused_and_then_costs_nothing() {
        let mut server = Server::new(Origins::default());
        assert_eq!(server.receive(&mut b"GET /".to_vec()), None);
        assert_eq!((0..100).filter_map(|_| server.receive(&mut vec![b'a'; 1000])).count(), 1);
        let refusal = Dial::new("a:1", "/").0.receive(&server.take_own_bytes());
        assert_eq!(refusal, Err(DialError::Refused { status: 431, reason: Refusal::TooLong.to_string() }));
        assert_eq!(server.held_bytes(), 0);
    }
}
