//! Checks the memory limit on subscriptions, and that long jobs are spread over many turns.

use corecast::config::Limits;
use corecast::message::{Choices, Draft};
use corecast::wire::native::{ClientFrame, FilterKind, Subscribe};

use crate::cluster::Cluster;
use crate::rig::*;

/// How many items a long job has in these tests.
pub const MANY: u64 = 60_000;

/// Runs the broker until it rests, and requires that `count` goes to `end` in steps of at most a third of [`MANY`].
#[track_caller]
pub fn assert_stepwise(rig: &mut Rig<'_>, end: u64, count: impl Fn(&Cluster<'_>) -> u64) {
    assert_eq!(count(rig).abs_diff(end), MANY);
    let largest = rig.largest_change(&count);
    assert!(largest <= MANY / 3, "one turn did {largest}");
    assert_eq!(count(rig), end);
}

pub fn stored(cluster: &Cluster<'_>) -> u64 {
    cluster.shards.iter().map(|shard| shard.sessions.broker.store().backlogs.message_count() as u64).sum()
}

#[test]
fn subscriptions_of_all_connections_together_get_half_of_the_memory_and_give_it_back() {
    with_limits(1, Limits { memory: 4 << 20, ..Limits::default() }, |rig| {
        let fill = |rig: &mut Rig<'_>| {
            let client = rig.client(0);
            let accepted = (0..10_000).position(|id| {
                rig.say(client, &[subscribe(id, &format!("a.{id:05}"))]);
                let frame = rig.read(client).remove(0);
                assert!(frame.starts_with("Subscribed") || frame.contains("raise limits.memory"), "{frame}");
                frame.starts_with("Refused")
            });
            (client, accepted.unwrap())
        };
        let (first, count) = fill(rig);
        assert!(((2 << 20) - 4096..(2 << 20) + (256 << 10)).contains(&rig.summary(0).memory_bytes));
        assert_eq!(fill(rig).1, 0);
        rig.say(first, &[UNSUBSCRIBE]);
        assert_eq!(fill(rig).1, 1);
        assert!(rig.hang_up());
        assert_eq!(fill(rig).1, count);
    });
}

#[test]
fn a_connection_with_very_many_subscriptions_is_closed_in_steps() {
    with_limits(2, Limits { subscriptions: MANY as usize, memory: 1 << 30, ..Limits::default() }, |rig| {
        let (client, names) = (rig.client(0), Vec::from_iter((0..MANY).map(|n| format!("s{n}"))));
        rig.say(client, &Vec::from_iter((0..).zip(&names).map(|(id, name)| subscribe(id, name))));
        rig.settle();
        rig.clients[client].is_hung_up = true;
        assert_stepwise(rig, 0, |cluster| cluster.summary(0).subscriptions as u64);
        assert!(rig.shards.iter().all(|shard| shard.sessions.broker.is_empty()));
    });
}

#[test]
fn a_large_durable_is_deleted_in_steps() {
    with_shards(1, |rig| {
        let client = rig.client(0);
        rig.say(client, &[ClientFrame::Subscribe(Subscribe { durable: Some("d"), ..pattern(1, "a") }), UNSUBSCRIBE]);
        let persistent = Draft { choices: Choices::default().with_persistent(true), ..draft("a", "") };
        rig.send(client, (0..MANY).map(|_| persistent));
        rig.flush(client);
        rig.clients[client].to_broker = encode(&[ClientFrame::DeleteDurable { token: 1, name: "d" }]);
        assert_stepwise(rig, 0, stored);
    });
}

#[test]
fn very_many_last_values_are_forgotten_in_steps_and_a_later_one_stays() {
    with_shards(1, |rig| {
        let (client, names) = (rig.client(0), Vec::from_iter((0..MANY).map(|n| format!("a.{n}"))));
        let latest = |name| Draft { choices: Choices::default().with_latest(true), ..draft(name, "") };
        let forget = ClientFrame::Forget { token: 1, kind: FilterKind::Pattern, filter: b"a" };
        rig.send(client, names.iter().map(|name| latest(name)));
        rig.clients[client].to_broker = encode(&[forget]);
        assert_stepwise(rig, 0, |cluster| cluster.summary(0).last_values as u64);

        let other = rig.client(0);
        rig.send(client, names.iter().map(|name| latest(name)));
        rig.clients[client].to_broker = encode(&[forget]);
        rig.turn(0);
        assert!((1..MANY as usize).contains(&rig.summary(0).last_values));
        rig.send(other, [latest("a.0"), latest("a.9999")]);
        assert_eq!(rig.summary(0).last_values, 2);
    });
}
