use super::*;

/// Makes and sends a request, and gives its number and reply address.
fn ask(rig: &mut Rig) -> (u64, String) {
    let number = rig.engine.request(&draft("service", b"")).unwrap();
    (number, rig.sent().last().unwrap().strip_prefix("publish service ").unwrap().into())
}

#[test]
fn requests_share_one_inbox_that_is_subscribed_first() {
    let mut rig = Rig::online(Options::new());
    for _ in 0..2 {
        rig.engine.request(&draft("service", b"")).unwrap();
    }
    let sent = rig.sent();
    let word = sent[0].strip_prefix("subscribe _INBOX.").unwrap();
    assert_eq!(sent[1..], [1, 2].map(|number| format!("publish service _INBOX.{word}.{number}")));
}

#[test]
fn a_request_gets_its_own_first_answer_and_a_forgotten_one_gets_none() {
    let mut rig = Rig::online(Options::new());
    let ((forgotten, late_reply), (number, reply)) = (ask(&mut rig), ask(&mut rig));
    rig.engine.forget_request(forgotten);
    rig.hear_message(INBOX, &late_reply, b"late");
    rig.hear_message(INBOX, &reply, b"first");
    rig.hear_message(INBOX, &reply, b"second");

    let [Notice::Answered(answered, Ok(answer))] = &rig.notices()[..] else { panic!("not one answer") };
    assert_eq!((*answered, answer.payload()), (number, &b"first"[..]));
}

#[test]
fn with_nobody_subscribed_a_request_fails_at_once() {
    let mut rig = Rig::online(Options::new());
    let (number, reply) = ask(&mut rig);
    rig.hear(BrokerFrame::NoResponders { id: INBOX.0, reply: &reply });
    assert_eq!(rig.notices(), [Notice::Answered(number, Err(RequestError::NoResponders))]);
}

#[test]
fn a_break_fails_the_requests_that_were_sent_and_the_rest_go_on_the_next_connection() {
    let mut rig = Rig::online(Options::new());
    let (sent, _) = ask(&mut rig);
    let unsent = rig.engine.request(&draft("service", b"")).unwrap();
    rig.cut();
    let broke = Notice::Answered(sent, Err(RequestError::Disconnected(Disconnect::Ended)));
    assert_eq!(rig.notices(), [broke, disconnected(Disconnect::Ended)]);

    rig.accept();
    assert_eq!(rig.sent().len(), 2);
    // The broker counts from the start of its own connection.
    let error = rig.hear_refusal(Refusal::Publish { number: 1 });
    assert_eq!(rig.notices()[0], Notice::Answered(unsent, Err(RequestError::Refused(error))));
}

#[test]
fn a_refused_inbox_fails_the_request_and_is_asked_for_again_by_the_next() {
    let mut rig = Rig::online(Options::new());
    let (number, _) = ask(&mut rig);
    let error = rig.hear_refusal(Refusal::Subscribe { id: INBOX.0 });
    assert_eq!(rig.notices(), [Notice::Answered(number, Err(RequestError::Refused(error)))]);

    rig.engine.request(&draft("service", b"")).unwrap();
    assert!(rig.sent()[0].starts_with("subscribe _INBOX."));
}
