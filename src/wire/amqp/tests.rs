use proptest::prelude::*;

use super::methods::*;
use super::*;
use crate::message::amqp::TableBuilder;

#[test]
fn booleans_in_a_row_share_a_byte() {
    let arguments = TableBuilder::default();
    let declare = QueueDeclare {
        queue: "q",
        durable: true,
        no_wait: true,
        arguments: arguments.as_table(),
        ..Default::default()
    };
    let mut bytes = Vec::new();
    declare.put(3, &mut bytes);
    assert_eq!(bytes, b"\x01\0\x03\0\0\0\x0d\0\x32\0\x0a\0\0\x01q\x12\0\0\0\0\xce");
    assert_eq!(Method::decode(Frame::parse(&bytes, MIN_FRAME).unwrap().payload), Ok(declare.into()));
}

#[test]
fn an_oversized_frame_is_refused_by_its_head() {
    let error = Frame::parse(b"\x03\0\x01\xff\xff\xff\xff", MIN_FRAME);
    assert_eq!(error, Err(FrameError::TooLarge { size: u32::MAX as usize + 8, max: MIN_FRAME }));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn whatever_decodes_is_written_again_with_the_same_meaning(
        class in proptest::sample::select(&[10_u8, 20, 40, 50, 60, 85, 90][..]),
        number in (1..9_u8, 0..2_u8).prop_map(|(tens, ones)| 10 * tens + ones),
        arguments in proptest::collection::vec(prop_oneof![3 => Just(0), 1 => 0..3_u8], 0..16),
    ) {
        let payload = [&[0, class, 0, number], &arguments[..]].concat();
        for method in (0..=payload.len()).filter_map(|len| Method::decode(&payload[..len]).ok()) {
            let mut bytes = Vec::new();
            method.put(1, &mut bytes);
            prop_assert_eq!(Method::decode(Frame::parse(&bytes, MIN_FRAME).unwrap().payload), Ok(method));
        }
    }

    #[test]
    fn content_is_split_into_frames_that_fit_and_no_start_of_one_is_an_error(len in 0..3 * MIN_FRAME) {
        let (body, mut bytes, mut joined) = (Vec::from_iter((0..len).map(|it| it as u8)), Vec::new(), Vec::new());
        put_content(1, Properties::NONE, &body, MIN_FRAME, &mut bytes);
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let frame = Frame::parse(rest, MIN_FRAME).unwrap();
            let cut = len % frame.size();
            prop_assert!(matches!(Frame::parse(&rest[..cut], MIN_FRAME), Err(FrameError::Need(need)) if need > cut));
            prop_assert!(frame.size() <= MIN_FRAME);
            match frame.kind {
                HEADER => prop_assert_eq!(Header::decode(frame.payload).unwrap().body_size, len as u64),
                _ => joined.extend_from_slice(frame.payload),
            }
            rest = &rest[frame.size()..];
        }
        prop_assert_eq!(joined, body);
    }
}
