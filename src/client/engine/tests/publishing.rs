use super::super::timers::CONFIRM_AFTER;
use super::*;

#[test]
fn all_that_was_published_goes_out_as_one_batch_and_makes_room() {
    let mut rig = Rig::online(Options::new().send_buffer(16));
    rig.publish("a");
    assert!(rig.engine.has_room());
    rig.publish("b");
    assert!(!rig.engine.has_room());
    assert_eq!(rig.sent(), ["publish a", "publish b"]);
    assert!(rig.engine.has_room());
}

#[test]
fn a_payload_over_the_brokers_limit_is_refused_here() {
    let mut rig = Rig::online(Options::new());
    let payload = vec![0; MAX_PAYLOAD + 1];
    let too_large = PublishError::TooLarge { len: MAX_PAYLOAD + 1, max: MAX_PAYLOAD };
    assert_eq!(rig.engine.publish(&draft("over", &payload)), Err(too_large));
    assert_eq!(rig.engine.publish(&draft("at", &payload[1..])), Ok(()));
    assert_eq!(rig.sent(), ["publish at"]);
}

#[test]
fn a_flush_fails_when_the_connection_breaks_and_only_unsent_messages_go_on_the_next() {
    let mut rig = Rig::online(Options::new());
    rig.publish("sent");
    rig.sent();
    rig.publish("unsent");
    let token = rig.engine.flush(0);
    rig.cut();
    let lost = FlushError::Unconfirmed { count: 1, reason: Disconnect::Ended };
    assert_eq!(rig.notices(), [flush_failed(token, lost), disconnected(Disconnect::Ended)]);

    rig.accept();
    assert_eq!(rig.sent(), ["publish unsent"]);
}

#[test]
fn a_loss_fails_later_flushes_until_their_caller_has_heard_of_it() {
    let mut rig = Rig::online(Options::new());
    rig.publish("a");
    rig.sent();
    rig.cut();
    rig.accept();
    rig.notices();

    let (unaware, aware) = (rig.engine.flush(0), rig.engine.flush(1));
    rig.hear(BrokerFrame::Flushed { token: unaware });
    rig.hear(BrokerFrame::Flushed { token: aware });
    let lost = FlushError::Unconfirmed { count: 1, reason: Disconnect::Ended };
    assert_eq!(rig.notices(), [flush_failed(unaware, lost), Notice::Flushed(aware, Ok(()))]);
}

#[test]
fn a_flush_of_buffered_messages_waits_through_failed_attempts_for_the_next_connection() {
    let mut rig = Rig::online(Options::new());
    rig.cut();
    rig.notices();
    rig.publish("a");
    let token = rig.engine.flush(0);
    rig.next_deadline();
    rig.engine.opened();
    assert_eq!(rig.sent(), ["hello"]);
    rig.cut();

    rig.accept();
    assert_eq!(rig.sent(), ["publish a", "flush"]);
    rig.hear(BrokerFrame::Flushed { token });
    assert_eq!(rig.notices(), [connected("a:1"), Notice::Flushed(token, Ok(()))]);
}

#[test]
fn a_refused_message_is_an_event_and_fails_the_next_flush() {
    let mut rig = Rig::online(Options::new());
    rig.publish("a");
    rig.sent();
    let error = rig.hear_refusal(Refusal::Publish { number: 1 });
    assert_eq!(rig.notices(), [Notice::Event(Event::Refused { subscription: None, error: error.clone() })]);

    let token = rig.engine.flush(0);
    rig.hear(BrokerFrame::Flushed { token });
    assert_eq!(rig.notices(), [flush_failed(token, FlushError::Refused(error))]);
}

#[test]
fn messages_are_confirmed_unasked_so_that_a_later_break_does_not_put_them_in_doubt() {
    let mut rig = Rig::online(Options::new());
    rig.publish("a");
    rig.sent();
    assert_eq!(rig.next_deadline(), CONFIRM_AFTER);
    assert_eq!(rig.sent(), ["flush"]);
    rig.hear(BrokerFrame::Flushed { token: 1 });
    rig.cut();

    let token = rig.engine.flush(0);
    assert_eq!(rig.notices(), [disconnected(Disconnect::Ended), Notice::Flushed(token, Ok(()))]);
}

#[test]
fn closing_takes_no_more_messages_and_waits_for_those_it_has() {
    let mut rig = Rig::online(Options::new());
    rig.publish("a");
    rig.engine.close();
    assert_eq!(rig.engine.publish(&draft("b", b"")), Err(Closed::ByApplication.into()));
    assert_eq!(rig.sent(), ["publish a", "flush"]);
    assert_eq!(rig.engine.link(), Link::Open);

    rig.hear(BrokerFrame::Flushed { token: 1 });
    assert_eq!((rig.engine.link(), rig.notices()), (Link::Finished, vec![closed()]));
}

#[test]
fn closing_without_a_connection_reports_what_was_not_sent() {
    let mut rig = Rig::online(Options::new());
    rig.cut();
    rig.notices();
    rig.publish("a");
    let token = rig.engine.flush(0);
    rig.engine.close();
    let abandoned = FlushError::Abandoned { count: 1, cause: Closed::ByApplication };
    assert_eq!(rig.notices(), [flush_failed(token, abandoned), closed()]);
}
