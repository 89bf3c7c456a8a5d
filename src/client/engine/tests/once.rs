//! Tests of once-only delivery, which sends again until there is an answer and hides what arrives again.

use super::*;

impl Rig {
    fn hear_kept(&mut self, id: SubscriptionId, message: u64) {
        let mut encoded = Vec::new();
        let bytes = draft("a", &[message as u8]).encode(&mut encoded).as_bytes();
        let delivery = Delivery { to_settle: Some((message, 1)), ..Delivery::default() };
        self.hear(BrokerFrame::Message { id: id.0, publisher: ConnectionId(9), delivery, message: bytes });
    }
}

#[test]
fn unanswered_messages_go_again_ahead_of_new_ones_and_a_flush_waits_for_them() {
    let mut rig = Rig::online(Options::new());
    (0..3).for_each(|_| _ = rig.engine.store(&draft("a", b"")));
    let token = rig.engine.flush(0);
    rig.sent();
    rig.hear(BrokerFrame::Stored { first: 2, count: 1, backlogs: 4, is_unroutable: false });
    rig.engine.store(&draft("a", b"")).unwrap();
    rig.cut();
    assert_eq!(
        rig.notices(),
        [Notice::Stored(2, Ok(Stored { backlogs: 4, is_unroutable: false })), disconnected(Disconnect::Ended)]
    );

    // A connection that is lost before it sends anything changes nothing.
    rig.accept();
    rig.cut();
    rig.accept();
    assert_eq!(rig.sent(), ["store 1 from 1", "store 3 from 1", "store 4 from 1", "flush"]);
    rig.hear(BrokerFrame::Stored { first: 1, count: 4, backlogs: 4, is_unroutable: false });
    rig.hear(BrokerFrame::Flushed { token });
    assert_eq!(rig.notices().last(), Some(&Notice::Flushed(token, Ok(()))));
    rig.engine.store(&draft("a", b"")).unwrap();
    assert_eq!(rig.sent(), ["store 5 from 5"]);
}

#[test]
fn a_message_is_shown_once_until_its_acknowledgement_is_committed_unless_it_is_retried() {
    let mut rig = Rig::online(Options::new());
    let id = rig.subscribe("a");
    (1..=3).for_each(|message| rig.hear_kept(id, message));
    assert_eq!(rig.drain(id), [[1], [2], [3]]);
    rig.engine.settle(id, 1, Disposition::Ack);
    rig.engine.settle(id, 3, Disposition::Retry);
    rig.sent();
    rig.cut();

    rig.accept();
    assert_eq!(rig.sent(), ["subscribe a", "Ack [1]"]);
    (1..=3).for_each(|message| rig.hear_kept(id, message));
    assert_eq!(rig.drain(id), [[3]]);
    assert_eq!(rig.sent(), ["Ack [1]"]);
}

#[test]
fn a_delayed_retry_shows_the_message_again_and_a_report_of_work_leaves_it_unsettled() {
    let mut rig = Rig::online(Options::new());
    let id = rig.subscribe("a");
    (1..=2).for_each(|message| rig.hear_kept(id, message));
    assert_eq!(rig.drain(id), [[1], [2]]);
    rig.engine.settle(id, 1, Disposition::RetryAfter(250));
    [1, 2, 2, 3].into_iter().for_each(|message| rig.engine.settle(id, message, Disposition::Working));
    assert_eq!(rig.sent(), ["Working [2]", "RetryAfter(250) [1]"]);
    rig.engine.settle(id, 2, Disposition::Working);
    rig.cut();

    rig.accept();
    assert_eq!(rig.sent(), ["subscribe a"]);
    (1..=2).for_each(|message| rig.hear_kept(id, message));
    assert_eq!(rig.drain(id), [[1]]);
    rig.engine.settle(id, 2, Disposition::Ack);
    assert_eq!(rig.sent(), ["Ack [2]"]);
}

#[test]
fn dropping_a_subscription_counts_only_what_the_application_has_seen_as_failed() {
    let mut rig = Rig::online(Options::new());
    let id = rig.subscribe("a");
    (1..=3).for_each(|message| rig.hear_kept(id, message));
    let Poll::Ready(Some(mut batch)) = rig.engine.read(id) else { panic!("no messages") };
    batch.by_ref().take(2).for_each(drop);
    rig.hear_kept(id, 4);
    rig.engine.settle(id, 1, Disposition::Ack);
    rig.engine.forget_subscription(id, batch);
    assert_eq!(rig.sent(), ["Ack [1]", "Retry [2]", "unsubscribe"]);

    let token = rig.engine.flush(0);
    rig.notices();
    rig.cut();
    assert_eq!(rig.notices()[0], flush_failed(token, FlushError::AcksLost));
}
