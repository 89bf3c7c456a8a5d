//! Checks a connection's life: its handshake, its heartbeats, its share of a turn and its close.

use std::time::Duration;

use corecast::config::Limits;
use corecast::protocol::Protocol;
use corecast::session::Action;
use corecast::wire::native::{ClientFrame, FilterKind, Hello, PREFACE, Subscribe, encode_publish};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::cluster::Receiver;
use crate::rig::*;

const SECOND: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(1);

fn greeting() -> Vec<u8> {
    [&PREFACE[..], &encode(&[ClientFrame::Hello(Hello { heartbeat_ms: 1000, ..Hello::default() })])].concat()
}

/// Runs a test with one client on the first shard. The other shards never answer.
fn with_client(shards: usize, limits: Limits, test: impl FnOnce(&mut Rig<'_>, usize)) {
    with_limits(shards, limits, |rig| {
        let client = rig.accept(0, Protocol::Native, greeting());
        assert!(rig.read(client)[0].starts_with("Welcome"));
        test(rig, client);
    });
}

/// Gives the shard one turn with these bytes, and says what the session then asks for.
fn after_one_turn(rig: &mut Rig<'_>, client: usize, bytes: Vec<u8>) -> Option<Action> {
    (rig.read_bytes, rig.clients[client].to_broker) = (usize::MAX, bytes);
    rig.turn(0);
    rig.clients[client].asked
}

#[test]
fn a_silent_client_is_closed_at_the_handshake_timeout_and_no_sooner() {
    with_shards(1, |rig| {
        let client = rig.accept(0, Protocol::Native, Vec::new());
        assert!(rig.read_after(client, 10 * SECOND - TICK).is_empty());
        assert!(rig.read_after(client, TICK)[0].starts_with("Closing { reason: handshake-timeout"));
        assert!(rig.clients[client].is_finished && !rig.clients[client].is_aborted);
        rig.wait(SECOND);
        let sessions = &rig.shards[0].sessions;
        assert!(sessions.is_empty() && sessions.next_deadline(Duration::ZERO).is_none());
    });
}

#[test]
fn a_closed_connection_lingers_while_its_last_bytes_travel_and_no_longer_than_the_drain_timeout() {
    with_client(1, Limits { drain_timeout: 3 * SECOND, ..Limits::default() }, |rig, client| {
        let now = rig.now;
        rig.clients[client].is_unacknowledged = true;
        rig.shards[0].sessions.stop(now);
        rig.settle();
        assert!(rig.clients[client].is_finished);
        for is_aborted in [false, false, true] {
            rig.wait(SECOND);
            assert_eq!(rig.clients[client].is_aborted, is_aborted);
        }
    });
}

#[test]
fn subscriptions_wait_for_a_slow_shard_rather_than_pile_up() {
    with_client(2, Limits::default(), |rig, client| {
        rig.say(client, &[subscribe(1, "*"), UNSUBSCRIBE].repeat(10_000));
        assert_eq!(rig.clients[client].asked, None);
        assert!(rig.summary(0).subscriptions <= 1024);
    });
}

#[test]
fn costly_filters_count_for_more_and_use_up_a_turn_sooner() {
    with_client(1, Limits { subscriptions: 5000, ..Limits::default() }, |rig, client| {
        (0..51).for_each(|id| rig.say(client, &[subscribe(id, &format!("{}.z{id}", ["#"; 99].join(".")))]));
        assert_eq!(rig.read(client).iter().position(|frame| frame.contains("code: limit")), Some(50));

        let mut bytes = Vec::new();
        (0..50).for_each(|n| encode_publish(&draft(&format!("{}{n}", "a.".repeat(100)), ""), &mut bytes));
        assert_eq!(after_one_turn(rig, client, bytes), Some(Action::Resume));
    });
}

#[test]
fn a_client_is_closed_after_three_silent_intervals_and_any_frame_starts_the_count_again() {
    with_client(1, Limits::default(), |rig, client| {
        for second in 1..=6 {
            assert_eq!(rig.read_after(client, SECOND), ["Heartbeat"]);
            if second == 3 {
                rig.say(client, &[ClientFrame::Heartbeat]);
            }
        }
        assert!(rig.read_after(client, SECOND)[0].starts_with("Closing { reason: heartbeat-timeout"));
    });
}

#[test]
fn a_client_that_the_broker_keeps_waiting_is_not_read_and_not_timed_out() {
    with_client(2, Limits::default(), |rig, client| {
        rig.say(client, &[subscribe(1, "*"), FLUSH]);
        assert_eq!(rig.clients[client].asked, None);
        assert!((1..20).all(|_| rig.read_after(client, SECOND) == ["Heartbeat"]));
    });
}

#[test]
fn a_firehose_yields_its_turn_and_loses_nothing() {
    with_client(1, Limits::default(), |rig, client| {
        let mut bytes = encode(&[subscribe(1, "a")]);
        (0..20_000).for_each(|_| encode_publish(&draft("a", "x"), &mut bytes));
        assert_eq!(after_one_turn(rig, client, bytes), Some(Action::Resume));
        assert_eq!(rig.read(client).len(), 1 + 20_000);
    });
}

#[test]
fn a_client_that_hangs_up_is_still_sent_its_answers() {
    with_client(1, Limits::default(), |rig, client| {
        (rig.clients[client].receiver, rig.clients[client].is_hung_up) = (Receiver::Stalls, true);
        rig.say(client, &[FLUSH]);
        assert!(rig.clients[client].asked.is_none() && !rig.clients[client].is_aborted);
        rig.clients[client].receiver = Receiver::Keeps;
        assert_eq!(rig.read(client), [FLUSHED]);
        assert!(rig.clients[client].is_aborted);
    });
}

#[test]
fn a_client_that_asks_and_never_reads_is_closed_as_a_slow_consumer() {
    with_client(1, Limits { outbox: Some(64 * 1024), ..Limits::default() }, |rig, client| {
        rig.clients[client].receiver = Receiver::Stalls;
        rig.say(client, &[FLUSH]);
        (0..100).for_each(|_| rig.say(client, &[FLUSH; 100]));
        rig.clients[client].receiver = Receiver::Keeps;
        let frames = rig.read(client);
        assert!(frames.len() < 2000 && frames.last().unwrap().starts_with("Closing { reason: slow-consumer"));
    });
}

#[test]
fn a_bad_subscription_is_refused_by_its_id() {
    with_client(1, Limits { subscriptions: 1, ..Limits::default() }, |rig, client| {
        let request = pattern(2, "abcde");
        rig.say(client, &[subscribe(1, "a")]);
        rig.read(client);
        for (request, refusal) in [
            (pattern(2, "a..b"), "id: 2 }, code: bad-address"),
            (Subscribe { kind: FilterKind::ChannelSet, ..request }, "id: 2 }, code: bad-address"),
            (Subscribe { group: Some(""), ..request }, "id: 2 }, code: bad-subscription"),
            (Subscribe { unknown_field: Some(99), ..request }, "id: 2 }, code: unsupported"),
            (pattern(1, "b"), "id: 1 }, code: bad-subscription"),
            (pattern(2, "b"), "id: 2 }, code: limit"),
        ] {
            rig.say(client, &[ClientFrame::Subscribe(request)]);
            assert!(rig.read(client)[0].contains(refusal), "{request:?}");
        }
    });
}

/// Gives all that a new client is sent, if the broker reads its bytes in pieces of this size.
fn answers_to(bytes: &[u8], piece: usize) -> Vec<String> {
    with_shards(1, |rig| {
        rig.read_bytes = piece;
        let client = rig.accept(0, Protocol::Native, bytes.into());
        rig.read(client)
    })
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
        let frames = answers_to(&[&PREFACE[..], &after_preface].concat(), usize::MAX);
        assert!(frames.last().unwrap().contains(reason), "{after_preface:?}");
    }
}

proptest! {
    #![proptest_config(Config { failure_persistence: None, rng_seed: RngSeed::Fixed(7400), ..Config::default() })]

    #[test]
    fn damaged_input_gets_the_same_answers_however_it_is_cut(
        damage in proptest::collection::vec(any::<(prop::sample::Index, u8)>(), 0..3),
        piece in 1..40usize,
    ) {
        let frames = [subscribe(1, "a"), ClientFrame::Publish(b"\x02\x03a.b\x01rpayload"), UNSUBSCRIBE, FLUSH];
        let mut bytes = [greeting(), encode(&frames)].concat();
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);

        let whole = answers_to(&bytes, usize::MAX);
        prop_assert!(!damage.is_empty() || whole.len() == 5);
        prop_assert_eq!(whole, answers_to(&bytes, piece));
    }
}
