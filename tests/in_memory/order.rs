//! Checks that one publisher's messages keep their order through several owners, however late the batches arrive.

use corecast::message::LARGE;

use crate::rig::*;

#[test]
fn a_message_waits_for_an_earlier_one_on_a_late_link_only_where_both_are_wanted() {
    for late_link in [(0, 1), (1, 3)] {
        with_shards(4, |rig| {
            let (slow, fast, publisher) = (rig.subject_on(1), rig.subject_on(2), rig.client(0));
            let [both, one] = ["*", &fast].map(|pattern| rig.subscriber(3, pattern, None));
            rig.send(publisher, [draft(&slow, "1"), draft(&fast, "2")]);
            while rig.step_except(|from, to| (from, to) == late_link) {}
            assert_eq!((rig.read(both), rig.read(one)), (vec![], vec![format!("{fast} 2")]));
            rig.settle();
            assert_eq!((rig.read(both), rig.read(one)), (vec![format!("{slow} 1"), format!("{fast} 2")], vec![]));
        });
    }
}

#[test]
fn a_late_publisher_does_not_hold_up_another() {
    with_shards(4, |rig| {
        let ([slow, fast], subscriber) = ([1, 2].map(|shard| rig.subject_on(shard)), rig.subscriber(3, "*", None));
        let (late, other) = (rig.client(0), rig.client(2));
        rig.send(late, [draft(&slow, "late"), draft(&fast, "late")]);
        while rig.step_except(|from, to| (from, to) == (0, 1)) {}
        rig.send(other, [draft(&slow, "1"), draft(&fast, "2")]);
        while rig.step_except(|from, to| (from, to) == (0, 1)) {}
        assert_eq!(rig.read(subscriber), [format!("{slow} 1"), format!("{fast} 2")]);
    });
}

#[test]
fn publishers_that_cross_keep_their_own_orders_and_a_familys_subscribers_agree() {
    for_many_timings(|rig| {
        let subjects = [0, 1, 2, 3].map(|shard| rig.subject_on(shard));
        let wide = [(0, None), (3, None), (2, Some("g"))].map(|(shard, group)| rig.subscriber(shard, "*", group));
        let narrow = [0, 2].map(|shard| rig.subscriber(shard, &subjects[1], None));
        let (publishers, mut sent) = ([0, 1].map(|shard| rig.client(shard)), [vec![], vec![]]);
        for number in 0..120 {
            let (which, subject) = (rig.rng.usize(..2), &subjects[rig.rng.usize(..4)]);
            let padding = " ".repeat(if rig.rng.u8(..10) == 0 { LARGE } else { 0 });
            rig.publish(publishers[which], subject, &format!("{number}/{which}{padding}"));
            sent[which].push(format!("{subject} {number}/{which}"));
            (0..rig.rng.u8(..4)).for_each(|_| _ = rig.step());
        }
        rig.settle();
        for frames in wide.map(|subscriber| rig.read(subscriber)) {
            let (first, second): (Vec<_>, _) = frames.into_iter().partition(|frame| frame.ends_with("/0"));
            assert_eq!([first, second], sent);
        }
        let count = sent.concat().iter().filter(|frame| frame.split(' ').next() == Some(&subjects[1])).count();
        let [first, second] = narrow.map(|subscriber| rig.read(subscriber));
        assert_eq!((first.len(), first), (count, second));
    });
}

#[test]
fn held_messages_are_delivered_although_their_publisher_has_gone() {
    for_many_timings(|rig| {
        let subjects = [1, 2, 0, 1].map(|shard| rig.subject_on(shard));
        let (subscriber, publisher) = (rig.subscriber(3, "*", None), rig.client(0));
        rig.clients[publisher].is_hung_up = true;
        rig.send(publisher, subjects.iter().map(|subject| draft(subject, "x")));
        assert!(rig.clients[publisher].is_aborted);
        rig.settle();
        assert_eq!(rig.read(subscriber), subjects.map(|subject| format!("{subject} x")));
        assert!(rig.hang_up() && rig.shards.iter().all(|shard| shard.sessions.broker.is_empty()));
    });
}

#[test]
fn a_subscription_ends_only_after_the_messages_that_are_held_for_it() {
    with_shards(4, |rig| {
        let [slow, fast] = [1, 2].map(|shard| rig.subject_on(shard));
        let (subscriber, publisher) = (rig.subscriber(3, "*", None), rig.client(0));
        let is_late = |from, to| (from, to) == (1, 0);
        rig.send(publisher, [draft(&slow, "1"), draft(&fast, "2")]);
        while rig.step_except(is_late) {}
        rig.say(subscriber, &[UNSUBSCRIBE]);
        while rig.step_except(is_late) {}
        rig.settle();
        assert_eq!(rig.read(subscriber), [&format!("{slow} 1"), &format!("{fast} 2"), UNSUBSCRIBED]);
    });
}

#[test]
fn a_connection_that_starts_to_listen_to_a_second_owner_never_goes_back_in_time() {
    for_many_timings(|rig| {
        let subjects = [1, 2].map(|shard| rig.subject_on(shard));
        let (subscriber, publisher) = (rig.subscriber(3, &subjects[0], None), rig.client(0));
        for number in 0..60 {
            rig.publish(publisher, &subjects[number % 2], &number.to_string());
            (0..rig.rng.u8(..3)).for_each(|_| _ = rig.step());
            if number == 20 {
                rig.say(subscriber, &[subscribe(2, &subjects[1])]);
            }
        }
        rig.settle();
        let frames = rig.read(subscriber);
        let numbers = Vec::from_iter(frames.iter().filter_map(|frame| frame.split_once(' ')?.1.parse::<u8>().ok()));
        assert!(numbers.is_sorted(), "{numbers:?}");
        assert_eq!(numbers.iter().filter(|&number| number % 2 == 0).count(), 30);
    });
}
