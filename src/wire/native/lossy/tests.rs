use proptest::prelude::*;

use super::*;
use crate::address::Subject;
use crate::message::{Choices, ConnectionId, Delivery, Draft, Message};
use crate::wire::native::{BrokerFrame, ClientFrame, Head, encode_lossy_publish, encode_publish};

const ROOM: usize = 200;

fn payload(number: usize, size: usize) -> Vec<u8> {
    [vec![number as u8], vec![0; size]].concat()
}

fn draft(payload: &[u8]) -> Draft<'_> {
    Draft::new(Subject::new("a").unwrap(), payload)
}

fn encoded(frame: BrokerFrame<'_>) -> Vec<u8> {
    let mut out = Vec::new();
    frame.encode(&mut out);
    out
}

fn message(id: u32, draft: &Draft<'_>) -> Vec<u8> {
    let (mut bytes, publisher, delivery) = (Vec::new(), ConnectionId(1), Delivery::default());
    encoded(BrokerFrame::Message { id, publisher, delivery, message: draft.encode(&mut bytes).as_bytes() })
}

fn frames(mut bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let head = Head::peek(bytes).unwrap()?;
        Some((head.kind, &bytes.split_off(..head.size).unwrap()[Head::SIZE..]))
    })
}

fn items(splitter: &mut Splitter) -> Vec<Item> {
    std::iter::from_fn(|| splitter.pop()).collect()
}

/// Makes a splitter in which subscription 1 is lossy.
fn subscribed() -> Splitter {
    let mut splitter = Splitter::new(Sender::Broker);
    splitter.want(1);
    splitter.feed(&encoded(BrokerFrame::Subscribed { id: 1 }), ROOM);
    splitter
}

/// Carries items over a bad network and merges them. Each of `fates` delays one piece by that many places, or with
/// `None` loses it if it is a datagram. The stream keeps its order.
fn carry(sender: Sender, items: Vec<Item>, cut: usize, fates: &[Option<usize>]) -> Vec<u8> {
    let (mut fates, mut arrivals, mut stream_time) = (fates.iter().cycle(), Vec::new(), 0);
    for (time, item) in items.iter().enumerate() {
        match item {
            Item::Datagram(bytes) => arrivals.extend(fates.next().unwrap().map(|late| (time + late, true, &bytes[..]))),
            Item::Stream(bytes) => bytes.chunks(cut).for_each(|piece| {
                stream_time = stream_time.max(time + fates.next().unwrap().unwrap_or(9));
                arrivals.push((stream_time, false, piece));
            }),
        }
    }
    arrivals.sort_by_key(|&(time, ..)| time);
    let (mut merger, mut out) = (Merger::new(sender, 1 << 20), Vec::new());
    for (_, is_datagram, bytes) in arrivals {
        if is_datagram { merger.take_datagram(bytes, &mut out) } else { merger.take_stream(bytes, &mut out, drop) }
    }
    assert_eq!(merger.held_bytes(), 0);
    out
}

fn sizes() -> impl Strategy<Value = usize> {
    prop_oneof![6 => 0..120usize, 1 => 200..5000usize]
}

fn fates() -> impl Strategy<Value = Vec<Option<usize>>> {
    proptest::collection::vec(proptest::option::weighted(0.8, 0..5usize), 1..30)
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn each_delivery_comes_in_order_or_is_counted_in_its_place(
        sent in proptest::collection::vec((1..4u32, sizes()), 0..60), cut in 1..3000usize, fates in fates(),
    ) {
        let mut splitter = subscribed();
        splitter.want(2);
        let mut bytes = encoded(BrokerFrame::Subscribed { id: 2 });
        let mut counts = [0; 4];
        for &(id, size) in &sent {
            bytes.extend(message(id, &draft(&payload(counts[id as usize], size))));
            counts[id as usize] += 1;
        }
        bytes.chunks(cut).for_each(|piece| splitter.feed(piece, ROOM));
        splitter.mark();

        let (out, mut next, mut large) = (carry(Sender::Broker, items(&mut splitter), cut, &fates), [0; 4], 0);
        for (kind, body) in frames(&out) {
            match BrokerFrame::decode(kind, body).unwrap() {
                BrokerFrame::Message { id, message, .. } => {
                    prop_assert_eq!(usize::from(Message::trusted(message).payload()[0]), next[id as usize]);
                    next[id as usize] += 1;
                    large += usize::from(message.len() > ROOM);
                }
                BrokerFrame::Missed { id: id @ (1 | 2), count, .. } => next[id as usize] += count as usize,
                frame => prop_assert!(matches!(frame, BrokerFrame::Subscribed { .. }), "{frame:?}"),
            }
        }
        prop_assert_eq!((next, large), (counts, sent.iter().filter(|(_, size)| *size >= ROOM).count()));
    }

    #[test]
    fn each_publish_before_a_flush_comes_in_order_or_is_counted_and_only_lossy_ones_are_lost(
        sent in proptest::collection::vec((proptest::bool::weighted(0.8), sizes()), 0..60),
        cut in 1..3000usize,
        fates in fates(),
    ) {
        let (mut splitter, mut bytes) = (Splitter::new(Sender::Client), PREFACE.to_vec());
        for (number, &(is_lossy, size)) in sent.iter().enumerate() {
            let encode = if is_lossy { encode_lossy_publish } else { encode_publish };
            encode(&draft(&payload(number, size)), &mut bytes);
        }
        ClientFrame::Flush { token: 7 }.encode(&mut bytes);
        bytes.chunks(cut).for_each(|piece| splitter.feed(piece, ROOM));

        let (out, mut next) = (carry(Sender::Client, items(&mut splitter), cut, &fates), 0);
        for (kind, body) in frames(out.strip_prefix(PREFACE).unwrap()) {
            match ClientFrame::decode(kind, body).unwrap() {
                ClientFrame::Publish(message) => {
                    prop_assert_eq!(usize::from(Message::trusted(message).payload()[0]), next);
                    next += 1;
                }
                ClientFrame::Gap { count } => {
                    prop_assert!(sent[next..][..count as usize].iter().all(|&(is_lossy, size)| is_lossy && size < ROOM));
                    next += count as usize;
                }
                frame => prop_assert_eq!((frame, next), (ClientFrame::Flush { token: 7 }, sent.len())),
            }
        }
        prop_assert_eq!(next, sent.len());
    }

    #[test]
    fn any_datagram_gives_whole_frames_or_nothing_and_what_waits_is_bounded(
        datagrams in proptest::collection::vec(proptest::collection::vec(prop_oneof![8 => Just(0), 1 => 0..14u8], 0..40), 0..40),
    ) {
        let (mut merger, mut out) = (Merger::new(Sender::Client, 500), Vec::new());
        merger.take_stream(PREFACE, &mut Vec::new(), drop);
        datagrams.iter().for_each(|datagram| merger.take_datagram(datagram, &mut out));
        prop_assert!(merger.held_bytes() < 600);
        prop_assert_eq!(frames(&out).map(|(_, body)| Head::SIZE + body.len()).sum::<usize>(), out.len());
    }

    #[test]
    fn any_bytes_without_a_mark_pass_through_the_stream_unchanged(
        bytes in proptest::collection::vec(prop_oneof![3 => Just(0), 1 => 0..12u8], 0..300), cut in 1..40usize,
    ) {
        let mut splitter = Splitter::new(Sender::Client);
        bytes.chunks(cut).for_each(|piece| splitter.feed(piece, ROOM));
        // These bytes complete any frame start that the splitter still holds.
        splitter.feed(&[1; 2048], ROOM);
        prop_assert!(carry(Sender::Client, items(&mut splitter), cut, &[Some(0)]).starts_with(&bytes));
    }
}

#[test]
fn persistent_and_queue_messages_keep_to_the_stream() {
    let mut splitter = subscribed();
    for choices in [Choices::default().with_persistent(true), Choices::default().with_queue(true)] {
        splitter.feed(&message(1, &Draft { choices, ..draft(b"x") }), ROOM);
    }
    splitter.feed(&message(1, &draft(b"x")), ROOM);
    assert!(matches!(&items(&mut splitter)[..], [Item::Stream(_), Item::Datagram(last)] if last.len() == 42));
}

#[test]
fn a_late_datagram_never_reaches_a_new_subscription_with_its_id() {
    let mut splitter = subscribed();
    splitter.feed(&[message(1, &draft(b"old")), encoded(BrokerFrame::Unsubscribed { id: 1 })].concat(), ROOM);
    splitter.want(1);
    splitter.feed(&encoded(BrokerFrame::Subscribed { id: 1 }), ROOM);

    let out = carry(Sender::Broker, items(&mut splitter), 999, &[Some(0), Some(5)]);
    let subscribed = BrokerFrame::Subscribed { id: 1 };
    let expected = [
        subscribed,
        BrokerFrame::Missed { id: 1, count: 1, is_discarded: false },
        BrokerFrame::Unsubscribed { id: 1 },
        subscribed,
    ];
    assert_eq!(out, expected.map(encoded).concat());
}

#[test]
fn a_datagram_does_not_wait_for_another_subscriptions_stream() {
    let mut splitter = subscribed();
    let (mut merger, mut out, lossy) = (Merger::new(Sender::Broker, 999), Vec::new(), message(1, &draft(b"x")));
    let Some(Item::Stream(start)) = splitter.pop() else { panic!("SUBSCRIBED goes by the stream") };
    merger.take_stream(&start, &mut Vec::new(), drop);
    splitter.feed(&[message(2, &draft(b"reliable")), lossy.clone()].concat(), ROOM);

    let [Item::Stream(reliable), Item::Datagram(datagram)] = &items(&mut splitter)[..] else { panic!("one of each") };
    merger.take_stream(&reliable[..9], &mut out, drop);
    merger.take_datagram(datagram, &mut out);
    assert_eq!(out, lossy);
}
