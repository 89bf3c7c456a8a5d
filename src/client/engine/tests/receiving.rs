use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

/// A client with a subscription that holds more than its receive buffer.
fn lagging() -> (Rig, SubscriptionId) {
    let mut rig = Rig::online(Options::new().receive_buffer(1000).subscription_limit(3000).send_buffer(8));
    let id = rig.subscribe("a");
    rig.hear_message(id, "a", &[0; 1000]);
    assert!(!rig.engine.wants_input());
    (rig, id)
}

#[test]
fn a_reader_that_found_nothing_is_told_once_when_messages_come() {
    let mut rig = Rig::online(Options::new());
    let id = rig.subscribe("a");
    assert_eq!(rig.engine.read(id), Poll::Pending);
    rig.hear_message(id, "a.b", b"1");
    rig.hear_message(id, "a.b", b"2");
    assert_eq!(rig.notices(), [Notice::Readable(id)]);
    assert_eq!(rig.drain(id), [b"1", b"2"]);
}

#[test]
fn reading_resumes_when_the_application_catches_up_or_drops_the_subscription() {
    let (mut rig, id) = lagging();
    assert!(rig.engine.read(id).is_ready());
    assert!(rig.engine.wants_input());

    let (mut rig, id) = lagging();
    rig.engine.forget_subscription(id, Batch::default());
    assert_eq!(rig.sent(), ["unsubscribe"]);
    assert!(rig.engine.wants_input());
}

#[test]
fn a_client_that_is_not_reading_sends_heartbeats_and_does_not_blame_the_broker() {
    let (mut rig, id) = lagging();
    for _ in 0..10 {
        assert_eq!(rig.next_deadline(), HEARTBEAT);
        assert_eq!(rig.sent(), ["heartbeat"]);
    }
    rig.drain(id);
    rig.advance(Duration::ZERO);
    rig.wait(2 * HEARTBEAT);
    assert_eq!(rig.engine.link(), Link::Open);
    rig.wait(HEARTBEAT);
    assert_eq!(rig.engine.link(), Link::Idle);
}

#[test]
fn reading_goes_on_while_a_flush_a_request_or_a_publisher_waits() {
    let (mut rig, _) = lagging();
    let token = rig.engine.flush(0);
    rig.sent();
    assert!(rig.engine.wants_input());
    rig.hear(BrokerFrame::Flushed { token });
    assert!(!rig.engine.wants_input());

    let number = rig.engine.request(&draft("b", b"")).unwrap();
    rig.sent();
    rig.hear(BrokerFrame::Subscribed { id: INBOX.0 });
    assert!(rig.engine.wants_input());
    rig.engine.forget_request(number);
    assert!(!rig.engine.wants_input());

    rig.publish("b");
    assert!(rig.engine.wants_input());
    rig.sent();
    assert!(!rig.engine.wants_input());
}

#[test]
fn reading_goes_on_while_another_subscription_waits() {
    let (mut rig, _) = lagging();
    let other = rig.engine.subscribe(interest("b")).unwrap();
    rig.sent();
    assert!(rig.engine.wants_input());
    rig.hear(BrokerFrame::Subscribed { id: other.0 });
    assert!(!rig.engine.wants_input());

    assert_eq!(rig.engine.read(other), Poll::Pending);
    assert!(rig.engine.wants_input());
    rig.hear_message(other, "b", b"");
    assert!(!rig.engine.wants_input());
}

#[test]
fn past_its_limit_a_subscription_drops_new_messages_and_counts_them_with_the_brokers() {
    let (mut rig, id) = lagging();
    let flood: Vec<u8> = (1..=9).flat_map(|n| message_frame(id, "a", &[n; 1000])).collect();
    rig.engine.receive(rig.now, &flood);
    rig.hear(BrokerFrame::Missed { id: id.0, count: 100, is_discarded: false });

    let missed = |count| Notice::Event(Event::Missed { subscription: id, count });
    assert_eq!(rig.notices(), [missed(7), missed(100)]);
    assert_eq!((rig.engine.missed(id), rig.engine.discarded(id)), (107, 7));
    assert_eq!(rig.drain(id), [[0; 1000], [1; 1000], [2; 1000]]);
}

#[test]
fn a_subscription_goes_on_after_shed_messages_and_ends_before_discarded_ones() {
    let mut rig = Rig::online(Options::new());
    let mut interest = interest("a");
    interest.ends_at_gap = true;
    let id = rig.engine.subscribe(interest).unwrap();
    rig.sent();
    rig.hear(BrokerFrame::Subscribed { id: id.0 });
    rig.hear(BrokerFrame::Missed { id: id.0, count: 3, is_discarded: false });
    rig.hear_message(id, "a", b"before");
    assert!(rig.sent().is_empty());

    rig.hear(BrokerFrame::Missed { id: id.0, count: 5, is_discarded: true });
    rig.hear_message(id, "a", b"beyond");
    assert_eq!(rig.sent(), ["unsubscribe"]);
    rig.hear(BrokerFrame::Unsubscribed { id: id.0 });
    assert_eq!(rig.drain(id), [b"before"]);
    assert_eq!(rig.engine.read(id), Poll::Ready(None));
    assert_eq!((rig.engine.missed(id), rig.engine.discarded(id)), (9, 6));
}

#[test]
fn unsubscribing_lets_messages_on_their_way_drain() {
    let mut rig = Rig::online(Options::new());
    let id = rig.subscribe("a");
    rig.engine.unsubscribe(id);
    rig.engine.unsubscribe(id);
    assert_eq!(rig.sent(), ["unsubscribe"]);
    rig.hear_message(id, "a", b"late");
    rig.hear(BrokerFrame::Unsubscribed { id: id.0 });
    assert_eq!(rig.drain(id), [b"late"]);
    assert_eq!(rig.engine.read(id), Poll::Ready(None));
}

#[test]
fn a_subscription_that_was_leaving_ends_with_the_connection() {
    let mut rig = Rig::online(Options::new());
    let id = rig.subscribe("a");
    rig.engine.unsubscribe(id);
    rig.cut();
    assert_eq!(rig.engine.read(id), Poll::Ready(None));
    rig.accept();
    assert!(rig.sent().is_empty());
}

#[test]
fn a_refusal_fails_a_new_subscription_and_ends_a_renewed_one() {
    let mut rig = Rig::online(Options::new());
    let old = rig.subscribe("old");
    let new = rig.engine.subscribe(interest("new")).unwrap();
    let error = rig.hear_refusal(Refusal::Subscribe { id: new.0 });
    assert_eq!(rig.notices(), [Notice::Subscribed(new, Err(SubscribeError::Refused(error.clone())))]);

    rig.cut();
    rig.accept();
    rig.notices();
    rig.hear_refusal(Refusal::Subscribe { id: old.0 });
    assert_eq!(rig.notices(), [Notice::Event(Event::Refused { subscription: Some(old), error }), connected("a:1")]);
    assert_eq!(rig.engine.read(old), Poll::Ready(None));
}

#[test]
fn half_a_frame_does_not_reach_the_next_connection() {
    let mut rig = Rig::online(Options::new());
    let id = rig.subscribe("a");
    rig.engine.receive(rig.now, &message_frame(id, "a", b"torn")[..20]);
    rig.cut();
    rig.accept();
    rig.hear_message(id, "a", b"whole");
    assert_eq!(rig.drain(id), [b"whole"]);
}

#[test]
fn a_frame_over_the_limit_ends_the_connection_before_it_is_buffered() {
    let mut rig = Rig::online(Options::new());
    rig.engine.receive(rig.now, &[0, 0, 0, 0x80, 0x82]);
    let reason = Disconnect::Protocol("a frame of 2147483652 bytes is over every broker's limit".into());
    assert_eq!(rig.notices(), [disconnected(reason)]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn messages_arrive_whole_wherever_the_stream_is_split(
        sizes in vec(prop_oneof![4 => 0..40usize, 1 => 30_000..=MAX_PAYLOAD], 1..12),
        pieces in vec(prop_oneof![1..8usize, 1..70_000usize], 1..8),
    ) {
        let mut rig = Rig::online(Options::new());
        let id = rig.subscribe("a");
        let payloads: Vec<_> = sizes.iter().zip(0..).map(|(&size, byte)| vec![byte; size]).collect();
        let stream = payloads.iter().map(|payload| message_frame(id, "a", payload)).collect::<Vec<_>>().concat();

        let mut rest = &stream[..];
        for piece in pieces.into_iter().cycle().take(200) {
            rig.engine.receive(rig.now, rest.split_off(..piece.min(rest.len())).unwrap());
        }
        rig.engine.receive(rig.now, rest);
        prop_assert!(rig.drain(id) == payloads);
    }

    #[test]
    fn any_frames_either_pass_or_end_the_connection_with_a_reason(
        frames in vec((0x80..0x8cu8, vec(prop_oneof![4 => 0..3u8, 1 => any::<u8>()], 0..24)), 1..8),
    ) {
        let mut rig = Rig::online(Options::new());
        let id = rig.subscribe("a");
        rig.engine.flush(0);
        for (kind, body) in frames {
            rig.engine.receive(rig.now, &[&[body.len() as u8 + 1, 0, 0, 0, kind], &body[..]].concat());
        }
        rig.drain(id);
        let told = rig.notices().iter().any(|notice| matches!(notice, Notice::Event(Event::Disconnected { .. })));
        prop_assert_eq!(told, rig.engine.link() == Link::Idle);
    }
}
