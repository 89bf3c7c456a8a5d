use proptest::prelude::*;

use super::*;
use crate::address::Subject;
use crate::broker::{Placement, ShardId};
use crate::config::Limits;
use crate::message::Draft;
use crate::time::Time;
use crate::wire::native::{BrokerFrame, ClientFrame, FilterKind, Head, Hello, PREFACE, Subscribe, encode_publish};

const SECOND: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(1);

/// One connection to the first of some shards. The others never answer.
struct Rig {
    sessions: Sessions,
    slot: Slot,
    start: Instant,
}

fn encode(frames: &[ClientFrame<'_>]) -> Vec<u8> {
    let mut bytes = Vec::new();
    frames.iter().for_each(|frame| frame.encode(&mut bytes));
    bytes
}

fn greeting() -> Vec<u8> {
    [&PREFACE[..], &encode(&[ClientFrame::Hello(Hello { heartbeat_ms: 1000, ..Hello::default() })])].concat()
}

fn subscribe(id: u32, pattern: &str) -> ClientFrame<'_> {
    ClientFrame::Subscribe(Subscribe::new(id, FilterKind::Pattern, pattern.as_bytes()))
}

impl Rig {
    fn new(shards: usize, limits: Limits) -> Self {
        let (mut sessions, start) =
            (Sessions::new(Broker::without_disk(ShardId(0), Placement::new(shards, []), limits)), Instant::now());
        let address = ([127, 0, 0, 1], 1).into();
        let slot = sessions.open(start, Protocol::Native, Endpoints { local: address, peer: address });
        assert_eq!(sessions.next_action(), Some((slot, Action::Read)));
        Self { sessions, slot, start }
    }

    fn greeted(shards: usize, limits: Limits) -> Self {
        let mut rig = Self::new(shards, limits);
        assert_eq!(rig.receive(&greeting()), [Action::Read]);
        assert!(rig.frames()[0].starts_with("Welcome"));
        rig
    }

    fn receive(&mut self, bytes: &[u8]) -> Vec<Action> {
        self.sessions.broker.start_turn(Time(0));
        self.sessions.receive(self.start, self.slot, bytes);
        self.actions()
    }

    fn actions(&mut self) -> Vec<Action> {
        std::iter::from_fn(|| self.sessions.next_action()).map(|(_, action)| action).collect()
    }

    fn frames(&mut self) -> Vec<String> {
        let (mut bytes, mut frames) = (Vec::new(), Vec::new());
        while let Some((slot, output)) = self.sessions.broker.next_output() {
            bytes.extend(output.chunks(0).flatten());
            self.sessions.sent(self.start, slot, output, true);
        }
        let mut rest = &bytes[..];
        while let Some(head) = Head::peek(rest).unwrap() {
            frames.push(format!("{:?}", BrokerFrame::decode(head.kind, head.body(rest).unwrap()).unwrap()));
            rest = &rest[head.size..];
        }
        frames
    }

    fn frames_at(&mut self, elapsed: Duration) -> Vec<String> {
        self.sessions.expire(self.start + elapsed, |_| false);
        self.frames()
    }
}

#[test]
fn a_silent_client_is_closed_at_the_handshake_timeout_and_no_sooner() {
    let mut rig = Rig::new(1, Limits::default());
    assert!(rig.frames_at(10 * SECOND - TICK).is_empty());
    assert!(rig.frames_at(10 * SECOND)[0].starts_with("Closing { reason: handshake-timeout"));
    assert_eq!(rig.actions(), [Action::Finish]);
    rig.sessions.expire(rig.start + 10 * SECOND + LINGER, |_| false);
    assert_eq!(rig.actions(), [Action::Abort]);
    rig.sessions.release(rig.slot);
    assert!(rig.sessions.is_empty() && rig.sessions.next_deadline().is_none());
}

#[test]
fn a_closed_connection_lingers_while_its_last_bytes_travel_and_no_longer_than_the_drain_timeout() {
    let mut rig = Rig::greeted(1, Limits::default());
    rig.sessions.close_all(rig.start, rig.start + 3 * SECOND);
    rig.frames();
    for (second, actions) in [(1, &[Action::Finish][..]), (2, &[]), (3, &[Action::Abort])] {
        rig.sessions.expire(rig.start + second * SECOND, |_| true);
        assert_eq!(rig.actions(), actions);
    }
}

#[test]
fn subscriptions_wait_for_a_slow_shard_rather_than_pile_up() {
    let mut rig = Rig::greeted(2, Limits::default());
    let churn = encode(&[subscribe(1, "*"), ClientFrame::Unsubscribe { id: 1, give_back: false }]);
    assert!((0..10_000).any(|_| rig.receive(&churn).is_empty()));
}

#[test]
fn costly_filters_count_for_more_and_use_up_a_turn_sooner() {
    let mut rig = Rig::greeted(1, Limits { subscriptions: 5000, ..Limits::default() });
    for id in 0..51 {
        rig.receive(&encode(&[subscribe(id, &format!("{}.z{id}", ["#"; 99].join(".")))]));
    }
    assert_eq!(rig.frames().iter().position(|frame| frame.contains("code: limit")), Some(50));

    let mut bytes = Vec::new();
    for n in 0..50 {
        encode_publish(&Draft::new(Subject::new(&format!("{}{n}", "a.".repeat(100))).unwrap(), b""), &mut bytes);
    }
    assert_eq!(rig.receive(&bytes), [Action::Resume]);
}

#[test]
fn a_client_is_closed_after_three_silent_intervals_and_any_frame_starts_the_count_again() {
    let mut rig = Rig::greeted(1, Limits::default());
    for second in 1..=6 {
        assert_eq!(rig.frames_at(second * SECOND), ["Heartbeat"]);
        if second == 3 {
            rig.receive(&encode(&[ClientFrame::Heartbeat]));
        }
    }
    assert!(rig.frames_at(7 * SECOND)[0].starts_with("Closing { reason: heartbeat-timeout"));
}

#[test]
fn a_client_that_the_broker_keeps_waiting_is_not_read_and_not_timed_out() {
    let mut rig = Rig::greeted(2, Limits::default());
    assert_eq!(rig.receive(&encode(&[subscribe(1, "*"), ClientFrame::Flush { token: 1 }])), []);
    assert!((1..20).all(|second| rig.frames_at(second * SECOND) == ["Heartbeat"]));
}

#[test]
fn a_firehose_yields_its_turn_and_loses_nothing() {
    let mut rig = Rig::greeted(1, Limits::default());
    let mut bytes = encode(&[subscribe(1, "a")]);
    (0..20_000).for_each(|_| encode_publish(&Draft::new(Subject::new("a").unwrap(), b"x"), &mut bytes));
    assert_eq!(rig.receive(&bytes), [Action::Resume]);
    while rig.receive(&[]) == [Action::Resume] {}
    assert_eq!(rig.frames().len(), 1 + 20_000);
}

#[test]
fn a_client_that_hangs_up_is_still_sent_its_answers() {
    let mut rig = Rig::greeted(1, Limits::default());
    rig.receive(&encode(&[ClientFrame::Flush { token: 4 }]));
    rig.sessions.hang_up(rig.start, rig.slot, "gone");
    assert_eq!(rig.actions(), []);
    assert_eq!(rig.frames(), ["Flushed { token: 4 }"]);
    assert_eq!(rig.actions(), [Action::Abort]);
}

#[test]
fn a_client_that_asks_and_never_reads_is_closed_as_a_slow_consumer() {
    let mut rig = Rig::greeted(1, Limits { outbox: Some(64 * 1024), ..Limits::default() });
    rig.receive(&encode(&[ClientFrame::Flush { token: 0 }]));
    let (slot, unread) = rig.sessions.broker.next_output().unwrap();
    (0..100).for_each(|_| _ = rig.receive(&encode(&[ClientFrame::Flush { token: 0 }; 100])));
    rig.sessions.sent(rig.start, slot, unread, true);
    let frames = rig.frames();
    assert!(frames.len() < 2000 && frames.last().unwrap().starts_with("Closing { reason: slow-consumer"));
}

#[test]
fn a_bad_subscription_is_refused_by_its_id() {
    let mut rig = Rig::greeted(1, Limits { subscriptions: 1, ..Limits::default() });
    let request = Subscribe::new(2, FilterKind::Pattern, b"abcde");
    rig.receive(&encode(&[subscribe(1, "a")]));
    rig.frames();
    for (frame, refusal) in [
        (subscribe(2, "a..b"), "id: 2 }, code: bad-address"),
        (ClientFrame::Subscribe(Subscribe { kind: FilterKind::ChannelSet, ..request }), "id: 2 }, code: bad-address"),
        (ClientFrame::Subscribe(Subscribe { group: Some(""), ..request }), "id: 2 }, code: bad-subscription"),
        (ClientFrame::Subscribe(Subscribe { unknown_field: Some(99), ..request }), "id: 2 }, code: unsupported"),
        (subscribe(1, "b"), "id: 1 }, code: bad-subscription"),
        (subscribe(2, "b"), "id: 2 }, code: limit"),
    ] {
        rig.receive(&encode(&[frame]));
        assert!(rig.frames()[0].contains(refusal), "{frame:?}");
    }
}

#[test]
fn a_bad_start_closes_the_connection_with_its_reason() {
    let newer = ClientFrame::Hello(Hello { min_version: 2, max_version: 3, ..Hello::default() });
    for (after_preface, reason) in [
        (encode(&[newer]), "unsupported-version"),
        (encode(&[subscribe(1, "a")]), "protocol-error"),
        (encode(&[ClientFrame::Hello(Hello::default()); 2]), "protocol-error"),
        (vec![0, 0, 0, 0], "protocol-error"),
        (vec![0, 0, 1, 0, 0x02], "protocol-error"),
    ] {
        let mut rig = Rig::new(1, Limits::default());
        rig.receive(&[&PREFACE[..], &after_preface].concat());
        assert!(rig.frames().last().unwrap().contains(reason), "{after_preface:?}");
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn damaged_input_gets_the_same_answers_however_it_is_cut(
        damage in proptest::collection::vec(any::<(prop::sample::Index, u8)>(), 0..3),
        piece in 1..40usize,
    ) {
        let frames = [
            subscribe(1, "a"),
            ClientFrame::Publish(b"\x02\x03a.b\x01rpayload"),
            ClientFrame::Unsubscribe { id: 1, give_back: false },
            ClientFrame::Flush { token: 1 },
        ];
        let mut bytes = [greeting(), encode(&frames)].concat();
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);

        let [whole, cut] = [bytes.len(), piece].map(|size| {
            let mut rig = Rig::new(1, Limits::default());
            bytes.chunks(size).for_each(|chunk| _ = rig.receive(chunk));
            rig.frames()
        });
        prop_assert!(!damage.is_empty() || whole.len() == 5);
        prop_assert_eq!(whole, cut);
    }
}
