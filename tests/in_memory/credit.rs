//! Checks the credit that bounds what publishers have under way, and the windows that bound what consumers hold.

use corecast::config::Limits;
use corecast::connections::CREDIT;
use corecast::context::Counter;
use corecast::message::{Choices, Disposition, Draft};
use corecast::wire::native::{BrokerFrame, ClientFrame, Subscribe};

use crate::rig::*;

/// How many messages the first shard has accepted.
fn accepted(rig: &Rig<'_>) -> usize {
    rig.summary(0).counts[Counter::MessagesIn] as usize
}

#[test]
fn a_publisher_without_credit_waits_until_its_messages_are_placed() {
    for owner in [0, 1] {
        with_shards(3, |rig| {
            let (subject, payload) = (rig.subject_on(owner), " ".repeat(100_000));
            let (subscriber, publisher) = (rig.subscriber(2, &subject, None), rig.client(0));
            rig.send(publisher, [draft(&subject, &payload); 60]);
            assert_eq!(accepted(rig), CREDIT.div_ceil(payload.len()));
            rig.flush(publisher);
            assert_eq!(rig.read(subscriber).len(), 60);
        });
    }
}

#[test]
fn many_publishers_share_one_credit_and_one_that_sends_little_goes_past_them() {
    with_shards(2, |rig| {
        let (subject, payload) = (rig.subject_on(1), " ".repeat(10_000));
        let subscriber = rig.subscriber(1, &subject, None);
        for _ in 0..100 {
            let publisher = rig.client(0);
            rig.send(publisher, [draft(&subject, &payload); 5]);
        }
        let (before, light) = (accepted(rig), rig.client(0));
        assert!((CREDIT..=2 * CREDIT + payload.len()).contains(&(before * payload.len())), "{before}");
        rig.publish(light, &subject, "light");
        assert_eq!(accepted(rig), before + 1);
        rig.settle();
        assert_eq!(rig.read(subscriber).len(), 501);
    });
}

#[test]
fn the_shared_credit_still_covers_the_messages_of_publishers_that_have_gone() {
    with_limits(2, Limits { memory: 16 << 20, ..Limits::default() }, |rig| {
        let (subject, payload) = (rig.subject_on(1), " ".repeat(10_000));
        for _ in 0..100 {
            let publisher = rig.client(0);
            rig.clients[publisher].is_hung_up = true;
            rig.publish(publisher, &subject, &payload);
        }
        assert_eq!(accepted(rig), ((8 << 20) / 32usize).div_ceil(payload.len()));
        rig.settle();
        assert_eq!(accepted(rig), 100);
        assert!(rig.shards[0].sessions.broker.is_empty());
    });
}

#[test]
fn while_a_disk_is_far_behind_new_connections_cannot_add_persistent_messages_but_others_flow() {
    with_config(2, &Default::default(), |rig| {
        let (subject, payload) = (rig.subject_on(1), " ".repeat(1 << 20));
        let transient = draft(&subject, &payload);
        let persistent = Draft { choices: Choices::default().with_persistent(true).with_queue(true), ..transient };
        (rig.is_disk_stalled, rig.read_bytes) = (true, usize::MAX);
        for draft in [persistent; 36].into_iter().chain([transient]) {
            let client = rig.client(0);
            rig.clients[client].is_hung_up = true;
            rig.send(client, [draft]);
            rig.settle();
        }
        assert_eq!(accepted(rig), 32 + 1);
        rig.is_disk_stalled = false;
        rig.settle();
        assert_eq!(accepted(rig), 37);
    });
}

#[test]
fn one_prefetch_holds_across_owners_and_none_of_them_is_starved() {
    for_many_timings(|rig| {
        let (subjects, publisher) = ([0, 1, 2, 3].map(|shard| rig.subject_on(shard)), rig.client(0));
        rig.send(publisher, subjects.iter().flat_map(|subject| [queued(subject); 20]));
        rig.flush(publisher);
        let consumer = rig.client(1);
        rig.say(
            consumer,
            &[ClientFrame::Subscribe(Subscribe { prefetch: Some(3), take_queue: true, ..pattern(1, "*") })],
        );
        let mut received = 0;
        while received < 80 {
            rig.settle();
            let ids = Vec::from_iter(frames(&rig.read_bytes(consumer)).filter_map(|frame| match frame {
                BrokerFrame::Message { delivery, .. } => delivery.to_settle.map(|(id, _)| id.to_le_bytes()),
                _ => None,
            }));
            assert_eq!(ids.len(), 3.min(80 - received));
            received += ids.len();
            if received == 30 {
                assert!((0..4).all(|shard| rig.summary(shard).waiting < 20));
            }
            rig.say(consumer, &[ClientFrame::Settle { id: 1, disposition: Disposition::Ack, messages: &ids }]);
        }
        rig.settle();
        assert!((0..4).all(|shard| rig.summary(shard).waiting + rig.summary(shard).unacknowledged == 0));
    });
}
