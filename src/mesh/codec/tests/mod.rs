//! Tests the bytes of batches, and the ways in which a batch is divided on its way between nodes.

mod samples;

use fastrand::Rng;
use proptest::collection::vec;
use proptest::prelude::*;

use self::samples::{Samples, filters, user};
use super::*;
use crate::address::{Filter, Pattern, Subject};
use crate::catalog::ToController;
use crate::mesh::stream::ToStream;
use crate::mesh::{Item, Sequence};
use crate::message::{Draft, Notes};

/// Makes the same batch for the same seed, with `count` items.
fn batch(seed: u64, count: usize) -> Batch {
    let (mut samples, mut batch) = (Samples(Rng::with_seed(seed)), Batch::default());
    let mut posts = samples.posts();
    for _ in 0..count {
        let (hop, message) = (samples.one(Samples::hops), samples.message());
        match samples.0.u8(..4) {
            0 if !posts.is_empty() => {
                batch.push_post(posts.swap_remove(samples.0.usize(..posts.len())));
                continue;
            }
            1 => batch.push_shared(hop, message),
            _ => batch.push_message(hop, &message.view()),
        }
        if has_ack(hop) {
            batch.push_ack(samples.one(Samples::acks));
        }
    }
    batch
}

fn of_posts(posts: impl IntoIterator<Item = Post>) -> Batch {
    let mut batch = Batch::default();
    posts.into_iter().for_each(|post| batch.push_post(post));
    batch
}

/// Describes each item, which also reads every part of each message.
fn items(mut batch: Batch) -> Vec<String> {
    let show =
        |it: &MessageRef<'_>| format!("{} {} {:?} {:?}", it.publisher, it.address(), it.draft(), Notes::of(**it));
    let next = || {
        Some(match batch.pop()? {
            Item::Copied(hop, ack, message) => format!("copied {hop:?} {ack:?} {}", show(&message)),
            Item::Shared(hop, ack, message) => format!("shared {hop:?} {ack:?} {}", show(&message.view())),
            Item::Post(post) => format!("{post:?}"),
        })
    };
    std::iter::from_fn(next).collect()
}

fn encoded(batches: &[Batch]) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode(batches, &mut bytes);
    bytes
}

fn value_bytes(value: &impl serde::Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    to_bytes(value, &mut bytes);
    bytes
}

fn assert_arrive(batches: Vec<Batch>) {
    let arrived = decode(&encoded(&batches)).expect("the bytes are batches");
    assert_eq!(Vec::from_iter(arrived.into_iter().map(items)), Vec::from_iter(batches.into_iter().map(items)));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

    #[test]
    fn every_kind_of_post_arrives_as_it_was_sent(seed: u64) {
        assert_arrive(vec![of_posts(Samples(Rng::with_seed(seed)).posts())]);
    }

    #[test]
    fn batches_arrive_as_they_were_sent(batches in vec((any::<u64>(), 0..30_usize), 0..3)) {
        assert_arrive(batches.into_iter().map(|(seed, count)| batch(seed, count)).collect());
    }

    #[test]
    fn changed_bytes_are_refused_or_can_be_read(seed: u64) {
        let (whole, mut rng) = (encoded(&[batch(seed, 6)]), Rng::with_seed(seed));
        for _ in 0..30 {
            let (mut bytes, place) = (whole.clone(), rng.usize(..whole.len()));
            prop_assert!(decode(&bytes[..place]).is_none());
            bytes[place] = if rng.bool() { rng.u8(..) } else { bytes[place] ^ (1 << rng.u8(..8)) };
            decode(&bytes).into_iter().flatten().for_each(|batch| _ = items(batch));
        }
    }

    #[test]
    fn any_bytes_are_refused_or_can_be_read(bytes in vec(prop_oneof![0..4_u8, any::<u8>()], 0..60)) {
        decode(&bytes).into_iter().flatten().for_each(|batch| _ = items(batch));
        _ = from_bytes::<Post>(&bytes);
    }

    #[test]
    fn the_parts_of_a_split_batch_fit_and_hold_its_items_in_order(seed: u64, most in 0..2000_usize) {
        let (mut rest, mut arrived) = (batch(seed, 30), Vec::new());
        while !rest.is_empty() {
            let front = rest.split_front(most);
            let part = items(decode(&encoded(std::slice::from_ref(&front))).unwrap().remove(0));
            prop_assert!(part.len() == 1 || !part.is_empty() && front.size() <= most);
            arrived.extend(part);
        }
        prop_assert_eq!(arrived, items(batch(seed, 30)));
    }

    #[test]
    fn the_size_is_near_that_of_the_bytes(seed: u64) {
        let batch = batch(seed, 30);
        let (size, len) = (batch.size(), encoded(std::slice::from_ref(&batch)).len());
        prop_assert!(len <= size + size / 4 && size <= 2 * len, "{size} for {len}");
    }
}

#[test]
fn what_several_batches_share_is_written_once_and_shared_again() {
    let mut samples = Samples(Rng::with_seed(1));
    let (message, deliveries) = (samples.message(), samples.deliveries());
    let batch = |_| {
        let mut batch = of_posts([ToSubscriptions::Deliveries(None, deliveries.clone()).into()]);
        batch.push_shared(Hop::Owner { number: 0, sequence: Sequence::NONE }, message.clone());
        batch
    };
    let batches = [0, 1].map(batch);
    assert!(encoded(&batches).len() <= encoded(&batches[..1]).len() + 10);
    let mut arrived = decode(&encoded(&batches)).unwrap();
    let [first, second] = [0, 1].map(|index| {
        let Some(Item::Post(Post::Subscriptions(ToSubscriptions::Deliveries(_, deliveries)))) = arrived[index].pop()
        else {
            panic!("the deliveries come first")
        };
        let Some(Item::Shared(_, _, message)) = arrived[index].pop() else { panic!("the message is shared") };
        (deliveries, message)
    });
    assert!(Arc::ptr_eq(&first.0, &second.0) && first.1.view().is_same_as(&second.1));
    assert_eq!(first.1, message);
}

#[test]
fn a_small_message_takes_four_bytes_beside_its_own() {
    let (mut batch, mut bytes) = (Batch::default(), Vec::new());
    let message =
        MessageRef::new(ConnectionId(u64::MAX), Draft::new(Subject::new("a.b").unwrap(), b"hello").encode(&mut bytes));
    (0..100).for_each(|number| batch.push_message(Hop::Owner { number, sequence: Sequence(number) }, &message));
    assert!(encoded(&[batch]).len() <= 100 * (4 + message.size()) + 16);
}

#[test]
fn answers_are_taken_out_in_order_and_the_rest_stays() {
    let answers = || [ToShard::Probed(1).into(), ToController::Logged(Ok(())).into(), ToShard::Probed(2).into()];
    let mut mixed = Batch::default();
    let message = Samples(Rng::with_seed(1)).message();
    let fill = |batch: &mut Batch, number| {
        batch.push_message(Hop::Owner { number, sequence: Sequence::NONE }, &message.view());
        batch.push_post(ToShard::Probe(number).into());
    };
    let mut others = Batch::default();
    for (number, answer) in (0..).zip(answers()) {
        mixed.push_post(answer);
        fill(&mut mixed, number);
        fill(&mut others, number);
    }
    assert_eq!(items(mixed.take_answers()), items(of_posts(answers())));
    assert_eq!(items(mixed), items(others));
}

#[test]
fn filters_arrive_exactly_and_broken_ones_are_refused() {
    let arrived: Vec<Filter> = from_bytes(&value_bytes(&filters())).unwrap();
    assert_eq!(format!("{arrived:?}"), format!("{:?}", filters()));
    for broken in [("a..b", false), ("a.b", true), (&*format!("#.{}#", "a.".repeat(129)), false)] {
        assert_eq!(from_bytes::<Pattern>(&value_bytes(&broken)), None);
    }
}

#[test]
fn a_user_that_comes_again_is_the_same_allocation() {
    let bytes = value_bytes(&ToStream::FlowControl { user: user(), consumer: "c".into(), number: 1 });
    let [first, second] = [0, 1].map(|_| match from_bytes(&bytes) {
        Some(ToStream::FlowControl { user, .. }) => user,
        other => panic!("{other:?}"),
    });
    assert!(Arc::ptr_eq(&first, &second) && first == user());
}

#[test]
fn a_value_with_bytes_behind_it_or_too_deep_is_refused() {
    assert_eq!(from_bytes::<u8>(&[1]), Some(1));
    for bytes in [&[1, 1][..], &[1, 0x91], &[1, 0xcc], &[1, 0x81]] {
        assert_eq!(from_bytes::<u8>(bytes), None);
    }
    assert!(from_bytes::<serde::de::IgnoredAny>(&[vec![0x91; 100_000], vec![1]].concat()).is_none());
}
