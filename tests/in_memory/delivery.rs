//! Checks who gets a message, and what a subscription, a flush and a stop promise across shards.

use corecast::address::Subject;
use corecast::catalog::{Binding, CatalogError, Definition, Destination, DurableId, Queue, Reply, Request, Resource};
use corecast::mesh::Item;
use corecast::message::Draft;
use corecast::protocol::Protocol;
use corecast::wire::native::{ClientFrame, Subscribe};

use crate::rig::*;
use crate::script;

#[test]
fn after_subscribed_nothing_is_missed_and_after_flush_all_is_in_the_outboxes() {
    for_many_timings(|rig| {
        let subscribers = [0, 1, 2, 3].map(|shard| rig.subscriber(shard, "*", None));
        let (publisher, subjects) = (rig.client(0), [0, 1, 2, 3].map(|shard| rig.subject_on(shard)));
        subjects.iter().for_each(|subject| rig.publish(publisher, subject, "x"));
        rig.flush(publisher);
        for subscriber in subscribers {
            assert_eq!(rig.read(subscriber), subjects.each_ref().map(|subject| format!("{subject} x")));
        }
    });
}

#[test]
fn a_flush_covers_messages_that_an_earlier_round_of_probes_is_still_following() {
    for_many_timings(|rig| {
        let subject = rig.subject_on(1);
        let (subscriber, early, late) = (rig.subscriber(2, &subject, None), rig.client(0), rig.client(3));
        rig.publish(late, &subject, "late");
        rig.publish(early, &subject, "early");
        rig.say(early, &[FLUSH]);
        assert!(rig.read(early).is_empty());
        (0..2).for_each(|_| _ = rig.step());
        rig.flush(late);
        assert!(rig.read(subscriber).contains(&format!("{subject} late")));
    });
}

#[test]
fn a_message_crosses_to_a_shard_once_however_many_subscribe_there() {
    with_shards(2, |rig| {
        let (subject, publisher) = (rig.subject_on(0), rig.client(0));
        let subscribers = [&subject, &subject, "*"].map(|pattern| rig.subscriber(1, pattern, None));
        rig.publish(publisher, &subject, "x");
        let mut batch = rig.shards[0].links[1].pop_front().unwrap();
        assert!(matches!(batch.pop(), Some(Item::Copied(..))));
        assert!(batch.is_empty() && rig.shards[0].links[1].is_empty());

        rig.publish(publisher, &subject, "y");
        rig.settle();
        assert!(subscribers.iter().all(|&subscriber| rig.read(subscriber) == [format!("{subject} y")]));
    });
}

#[test]
fn a_subscription_gets_what_its_connection_published_between_its_start_and_its_end() {
    for_many_timings(|rig| {
        let (subject, client) = (rig.subject_on(1), rig.client(0));
        // A neighbour draws every message to this shard.
        rig.subscriber(0, &subject, None);
        rig.publish(client, &subject, "before");
        rig.say(client, &[subscribe(1, &subject)]);
        rig.publish(client, &subject, "between");
        rig.say(client, &[UNSUBSCRIBE]);
        rig.publish(client, &subject, "after");
        assert_eq!(rig.flush(client), [SUBSCRIBED, &format!("{subject} between"), UNSUBSCRIBED]);
    });
}

#[test]
fn each_group_gets_one_copy_in_turn_whatever_its_members_patterns() {
    with_shards(3, |rig| {
        let workers = [(0, "job"), (1, "job.*"), (2, "*")].map(|(shard, to)| rig.subscriber(shard, to, Some("work")));
        let others = [Some("audit"), None].map(|group| rig.subscriber(1, "job", group));
        let publisher = rig.client(2);
        (0..9).for_each(|n| rig.publish(publisher, "job.a", &n.to_string()));
        rig.flush(publisher);

        let shares = workers.map(|worker| rig.read(worker));
        assert!(shares.iter().all(|share| share.len() == 3));
        let mut shared = shares.concat();
        shared.sort();
        assert!(others.iter().all(|&other| rig.read(other) == shared));
    });
}

#[test]
fn a_member_that_leaves_its_group_loses_nothing_that_was_on_its_way() {
    for_many_timings(|rig| {
        let (subject, publisher) = (rig.subject_on(0), rig.client(3));
        let [leaving, staying] = [1, 2].map(|shard| rig.subscriber(shard, &subject, Some("g")));
        for n in 0..10 {
            rig.publish(publisher, &subject, "x");
            rig.step();
            if n == 4 {
                rig.say(leaving, &[UNSUBSCRIBE]);
            }
        }
        rig.settle();
        let frames = rig.read(leaving);
        assert_eq!(frames.last().unwrap(), UNSUBSCRIBED);
        assert_eq!(frames.len() - 1 + rig.read(staying).len(), 10);
    });
}

fn nats_client(rig: &mut Rig<'_>, shard: usize, commands: &str) -> usize {
    let hello = br#"CONNECT {"verbose":false,"headers":true,"no_responders":true,"echo":false}"#;
    let client = rig.accept(shard, Protocol::Nats, [&hello[..], b"\r\n"].concat());
    assert!(matches!(&rig.nats(client, commands)[..], [info] if info.starts_with("INFO")));
    client
}

#[test]
fn what_was_chosen_for_a_member_past_its_maximum_reaches_another_before_a_flush_returns() {
    for_many_timings(|rig| {
        let (subject, publisher) = (rig.subject_on(0), rig.client(3));
        let capped = nats_client(rig, 1, &format!("SUB {subject} g 1\r\nUNSUB 1 2\r\n"));
        let other = rig.subscriber(2, &subject, Some("g"));
        (0..10).for_each(|_| rig.publish(publisher, &subject, "x"));
        rig.flush(publisher);
        assert_eq!(rig.read(other).len(), 8);
        rig.settle();
        assert_eq!(rig.nats(capped, ""), [&format!("MSG {subject} 1 1"), "x"].repeat(2));
        assert_eq!(rig.summary(1).subscriptions, 0);
    });
}

#[test]
fn without_echo_a_connection_neither_gets_nor_counts_as_hearing_its_own_messages() {
    for group in [None, Some("g")] {
        with_shards(2, |rig| {
            let subject = rig.subject_on(1);
            let client =
                nats_client(rig, 0, &format!("SUB _INBOX.me 1\r\nSUB {subject} {} 2\r\n", group.unwrap_or("")));
            let request = format!("PUB {subject} _INBOX.me 0\r\n\r\n");
            let lines = rig.nats(client, &request);
            assert!(lines[0].starts_with("HMSG _INBOX.me 1") && lines[1] == "NATS/1.0 503", "{lines:?}");
            assert_eq!(lines.iter().filter(|line| line.contains("MSG")).count(), 1);

            let neighbour = rig.subscriber(0, &subject, group);
            assert_eq!((rig.nats(client, &request.repeat(4)).len(), rig.read(neighbour).len()), (0, 4));
        });
    }
}

#[test]
fn only_the_requester_hears_that_nobody_is_subscribed() {
    for owner in [0, 1] {
        with_shards(2, |rig| {
            let [bystander, requester] = [(); 2].map(|()| rig.subscriber(0, "_INBOX.me", None));
            let (subject, reply) = (rig.subject_on(owner), Some(Subject::new("_INBOX.me.1").unwrap()));
            rig.send(requester, [Draft { reply, ..draft(&subject, "") }]);
            assert_eq!(rig.flush(requester), [r#"NoResponders { id: 1, reply: "_INBOX.me.1" }"#]);
            assert!(rig.read(bystander).is_empty());
        });
    }
}

#[test]
fn connections_that_vanish_at_any_moment_leave_nothing_behind() {
    for_many_timings(|rig| {
        let subjects = [0, 1].map(|shard| rig.subject_on(shard));
        for _ in 0..30 {
            let shard = rig.rng.usize(..4);
            let client = rig.accept(shard, Protocol::Native, script::hello(Protocol::Native));
            let member = ClientFrame::Subscribe(Subscribe { group: Some("g"), ..pattern(2, &subjects[0]) });
            rig.send(client, subjects.iter().chain(&subjects).map(|subject| draft(subject, "x")));
            rig.say(client, &[subscribe(1, "*"), member, subscribe(3, &subjects[0])]);
            (0..rig.rng.u8(..6)).for_each(|_| _ = rig.step());
            rig.say(client, &[UNSUBSCRIBE, FLUSH]);
            (0..rig.rng.u8(..3)).for_each(|_| _ = rig.step());
            // A failed send ends a connection even while its socket is not being read.
            let (now, slot) = (rig.now, rig.clients[client].slot.unwrap());
            rig.shards[shard].sessions.hang_up(now, slot, "reset");
        }
        rig.settle();
        assert!(rig.shards.iter().all(|shard| shard.sessions.is_empty() && shard.sessions.broker.is_empty()));
    });
}

#[test]
fn a_stopping_shard_closes_its_connections_only_once_the_last_message_has_reached_them() {
    for_many_timings(|rig| {
        let (subjects, now) = ([1, 3, 1].map(|shard| rig.subject_on(shard)), rig.now);
        let (subscriber, publisher) = (rig.subscriber(2, "*", None), rig.client(0));
        rig.send(publisher, subjects.iter().map(|subject| draft(subject, "last")));
        rig.shards.iter_mut().for_each(|shard| shard.sessions.stop(now));
        rig.settle();
        let frames = rig.read(subscriber);
        assert_eq!(frames[..3], subjects.map(|subject| format!("{subject} last")));
        assert!(frames[3].starts_with("Closing { reason: shutdown"));
    });
}

#[test]
fn a_queue_that_matches_very_many_filters_still_finds_the_one_consumer_with_room() {
    with_shards(2, |rig| {
        let (client, subject) = (rig.client(0), "a.a.a.a.a.a");
        for id in 0..32 {
            let text = String::from_iter((0..5).map(|word| if id >> word & 1 == 1 { "a." } else { "*." })) + "*";
            let consumer = Subscribe { prefetch: Some(1), take_queue: true, ..pattern(id, &text) };
            rig.say(client, &[ClientFrame::Subscribe(consumer)]);
        }
        rig.send(client, [queued(subject); 40]);
        rig.settle();
        assert_eq!(rig.read(client).iter().filter(|frame| frame.starts_with(subject)).count(), 32);

        let late = rig.client(1);
        rig.say(late, &[subscribe(1, "a.a.a.a.a.*")]);
        rig.settle();
        assert_eq!(rig.read(late).len(), 1 + 8);
    });
}

#[test]
fn a_second_unsubscribe_is_not_answered_before_the_first() {
    with_shards(2, |rig| {
        let client = rig.subscriber(0, "*", None);
        rig.say(client, &[UNSUBSCRIBE; 2]);
        assert!(rig.read(client).is_empty());
        rig.settle();
        assert_eq!(rig.read(client), [UNSUBSCRIBED; 2]);
    });
}

#[test]
fn a_binding_that_reaches_the_controller_after_its_user_has_gone_is_refused() {
    with_shards(2, |rig| {
        let client = rig.client(1);
        let slot = rig.clients[client].slot.unwrap();
        let mut define = |definition| {
            rig.shards[1].sessions.handle(slot).ask_controller(Request::Define(definition));
            rig.settle();
            rig.shards[1].sessions.handle(slot).take_response().unwrap().unwrap()
        };
        let named = |name: &str| Resource { host: "/".into(), name: name.into() };
        let (is_durable, is_auto_delete, connection, arguments) = Default::default();
        let queue = Queue { id: DurableId(0), resource: named("q"), is_durable, is_auto_delete, connection, arguments };
        let Ok(Reply::Queue { queue, .. }) = define(Definition::Queue(queue.into())) else { panic!("no queue") };
        let binding = Binding {
            source: named("amq.subjects"),
            destination: Destination::Queue(queue.id),
            key: "a.#".into(),
            arguments: Default::default(),
            user: Some("bob".into()),
        };
        assert_eq!(define(Definition::Binding(binding.into())).err(), Some(CatalogError::Revoked));
    });
}
