use super::super::dialer::LONGEST_PAUSE;
use super::*;
use crate::client::CloseReason;

const MOMENT: Duration = Duration::from_millis(1);

/// The error of a client that has given up.
fn gave_up(rig: &mut Rig) -> String {
    match rig.notices().pop() {
        Some(Notice::Event(Event::Closed { cause: Closed::GaveUp(error) })) => error.to_string(),
        other => panic!("the last notice is {other:?}"),
    }
}

#[test]
fn hello_carries_the_name_the_heartbeat_and_the_servers_credentials() {
    let mut rig = Rig::dialing("corecast://ann:p%40ss@a", Options::new().name("feed").heartbeat(HEARTBEAT));
    let mut output = Vec::new();
    rig.engine.opened();
    rig.engine.transmit(rig.now, &mut output);

    let frame = output.strip_prefix(PREFACE).unwrap();
    let Ok(ClientFrame::Hello(hello)) = ClientFrame::decode(frame[4], &frame[5..]) else { panic!("not HELLO") };
    assert_eq!((hello.name, hello.user, hello.password), (Some("feed"), Some("ann"), Some("p@ss")));
    assert_eq!(hello.heartbeat_ms, 10_000);
}

#[test]
fn the_next_server_is_tried_at_once() {
    let mut rig = Rig::dialing("a:1,b:2", Options::new());
    rig.cut();
    assert_eq!(rig.next_deadline(), Duration::ZERO);
    rig.accept();
    assert_eq!(rig.notices(), [connected("b:2")]);
}

#[test]
fn giving_up_names_each_server_and_how_it_failed() {
    let mut rig = Rig::dialing("corecast://ann:secret@a:1,b:2", Options::new());
    rig.next_deadline();
    rig.next_deadline();
    rig.engine.opened();
    rig.engine.receive(rig.now, b"INFO {}\r\n");

    let expected =
        r#"cannot connect to a:1 (no answer for 3s) or b:2 (not the corecast protocol: it began with "INFO ")"#;
    assert!(gave_up(&mut rig).starts_with(expected));
    assert_eq!(rig.engine.link(), Link::Finished);
}

#[test]
fn a_first_connection_is_retried_for_as_long_as_asked() {
    let mut rig = Rig::dialing("a:1", Options::new().retry_first_connect(Duration::from_secs(5)));
    let start = rig.now;
    rig.cut();
    while !rig.engine.is_closed() {
        rig.next_deadline();
        rig.cut();
    }
    assert_eq!(rig.now - start, Duration::from_secs(5));
    assert!(gave_up(&mut rig).contains("a:1"));
}

#[test]
fn pauses_grow_to_a_limit_with_jitter_and_start_afresh_after_a_connection() {
    let mut rig = Rig::online(Options::new());
    let fail_and_wait = |rig: &mut Rig| {
        rig.cut();
        rig.next_deadline()
    };
    let pauses: Vec<_> = (0..20).map(|_| fail_and_wait(&mut rig)).collect();
    assert!(pauses[..5].is_sorted() && pauses[0] <= Duration::from_millis(100), "{pauses:?}");
    assert!(pauses[5..].iter().all(|pause| (LONGEST_PAUSE / 2..=LONGEST_PAUSE).contains(pause)), "{pauses:?}");
    assert_ne!(pauses[18], pauses[19]);

    rig.accept();
    assert!(fail_and_wait(&mut rig) <= Duration::from_millis(100));
}

#[test]
fn a_heartbeat_is_sent_only_after_an_interval_of_saying_nothing() {
    let mut rig = Rig::online(Options::new());
    rig.advance(HEARTBEAT / 2);
    rig.subscribe("a");
    rig.advance(HEARTBEAT - MOMENT);
    assert!(rig.sent().is_empty());
    assert_eq!(rig.next_deadline(), MOMENT);
    assert_eq!(rig.sent(), ["heartbeat"]);
}

#[test]
fn a_silent_broker_is_given_up_after_three_intervals_and_no_sooner() {
    let mut rig = Rig::online(Options::new());
    rig.advance(HEARTBEAT);
    rig.hear(BrokerFrame::Heartbeat);
    rig.wait(3 * HEARTBEAT - MOMENT);
    assert_eq!(rig.engine.link(), Link::Open);
    assert_eq!(rig.next_deadline(), MOMENT);
    assert_eq!(rig.notices(), [disconnected(Disconnect::Silence(3 * HEARTBEAT))]);
}

#[test]
fn a_pause_of_the_process_does_not_count_as_the_brokers_silence() {
    let mut rig = Rig::online(Options::new());
    rig.advance(10 * HEARTBEAT);
    rig.wait(3 * HEARTBEAT - MOMENT);
    assert_eq!(rig.engine.link(), Link::Open);
    rig.wait(MOMENT);
    assert_eq!(rig.notices(), [disconnected(Disconnect::Silence(3 * HEARTBEAT))]);
}

#[test]
fn the_brokers_reason_for_closing_is_passed_on() {
    let mut rig = Rig::online(Options::new());
    rig.hear(BrokerFrame::Closing { reason: CloseReason::SHUTDOWN, text: "bye", nodes: None });
    assert_eq!(rig.notices(), [disconnected(Disconnect::Broker { reason: CloseReason::SHUTDOWN, text: "bye".into() })]);
}

#[test]
fn a_new_connection_subscribes_again_before_it_publishes_and_is_announced_once_that_is_confirmed() {
    let mut rig = Rig::online(Options::new());
    let (kept, dropped) = (rig.subscribe("kept"), rig.subscribe("dropped"));
    rig.engine.forget_subscription(dropped, Batch::default());
    rig.cut();
    rig.publish("kept.a");
    rig.accept();
    assert_eq!(rig.sent(), ["subscribe kept", "publish kept.a"]);
    assert_eq!(rig.notices(), [disconnected(Disconnect::Ended)]);

    rig.hear(BrokerFrame::Subscribed { id: kept.0 });
    assert_eq!(rig.notices(), [connected("a:1")]);
}

#[test]
fn giving_up_on_reconnecting_fails_all_that_waits() {
    let mut rig = Rig::online(Options::new().retry_reconnect(Duration::ZERO));
    rig.cut();
    rig.notices();
    let number = rig.engine.request(&draft("a", b"")).unwrap();
    let (token, id) = (rig.engine.flush(0), rig.engine.subscribe(interest("a")).unwrap());
    rig.next_deadline();
    rig.cut();

    let cause = Closed::GaveUp(ConnectError::Unreachable { failures: vec![("a:1".into(), Disconnect::Ended)] });
    let expected = [
        Notice::Answered(number, Err(cause.clone().into())),
        flush_failed(token, FlushError::Abandoned { count: 1, cause: cause.clone() }),
        Notice::Subscribed(id, Err(cause.clone().into())),
        Notice::Event(Event::Closed { cause: cause.clone() }),
    ];
    assert_eq!(rig.notices(), expected);
    assert_eq!(rig.engine.publish(&draft("a", b"")), Err(cause.into()));
}

#[test]
fn an_unavailable_node_names_the_others_which_are_tried_soon_and_with_the_same_login() {
    let mut rig = Rig::dialing("corecast+tls://ann:secret@a:1", Options::new().retry_first_connect(Duration::MAX));
    let nodes = Some("corecast://a:1,corecast+udp://a:2,corecast://127.0.0.1:1,corecast://[::1]:1,corecast://b:1");
    let refuse = |rig: &mut Rig, reason| {
        let Link::Dial(server) = rig.engine.link() else { panic!("it does not dial") };
        assert!(server.is_tls && server.password.as_deref() == Some("secret"));
        rig.engine.opened();
        rig.hear(BrokerFrame::Closing { reason, text: "", nodes });
        server.to_string()
    };
    for expected in ["a:1", "b:1"].repeat(10) {
        assert_eq!(refuse(&mut rig, CloseReason::UNAVAILABLE), expected);
        assert!(rig.next_deadline() <= Duration::from_millis(250));
    }

    // All nodes have the same users, so one node's refusal is final.
    refuse(&mut rig, CloseReason::UNAVAILABLE);
    rig.next_deadline();
    refuse(&mut rig, CloseReason::LOGIN_REFUSED);
    assert_eq!(rig.engine.link(), Link::Finished);
}
