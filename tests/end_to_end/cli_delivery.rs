//! Queues, persistence and durables from the command line.

use crate::clients::numbered;
use crate::harness::{Broker, shard_counts};
use crate::tool::Tool;

fn lines(payloads: &[String]) -> String {
    payloads.join("\n") + "\n"
}

#[test]
fn pub_and_sub_ride_out_a_restart() {
    for shards in shard_counts() {
        let (mut broker, payloads) = (Broker::start(shards), numbered(3000, 4));
        let sub = Tool::start(&broker, "sub orders --durable d --count 3000").subscribed();
        let publisher = Tool::start(&broker, "pub orders --persistent").feed(lines(&payloads[..2000]));
        assert_eq!(sub.next_line(), payloads[0]);
        broker.kill();
        let publisher = publisher.feed(lines(&payloads[2000..]));
        broker.restart();

        let (published, received) = (publisher.finish(), sub.finish());
        assert_eq!((published.code, received.code), (Some(0), Some(0)), "{published:?} {:?}", received.stderr);
        assert_eq!(received.stdout, payloads[1..]);
        assert!(Tool::start(&broker, "durables --json").succeeds()[0].contains(r#""waiting":0"#));
    }
}

#[test]
fn pub_fails_when_nobody_will_get_a_message_or_it_is_refused() {
    for shards in shard_counts() {
        let broker = Broker::with_config(shards, r#"policy = [{ subjects = "jobs", max_messages = 2 }]"#);
        Tool::start(&broker, "pub orders a --persistent").fails_with("reached no subscriber");
        Tool::start(&broker, "pub orders a --persistent --latest").succeeds();
        let subs = ["orders.a", "orders.b --group g"]
            .map(|it| Tool::start(&broker, &format!("sub {it} --count 1")).subscribed());
        let input =
            ["a", "nobody", "nobody", "b"].map(|word| format!(r#"{{"subject":"orders.{word}","payload":"x"}}"#));
        let publisher = Tool::start(&broker, "pub --json --persistent").feed(lines(&input));
        publisher.fails_with("2 persistent message(s), the first on line 2, reached no subscriber");
        subs.into_iter().for_each(|sub| assert_eq!(sub.succeeds(), ["x"]));

        let line = Tool::start(&broker, "pub jobs --queue --persistent").feed("a\nb\nc\n").fails_with("backlog-full");
        assert!(line.contains("line 3") && line.contains("2 message(s) were stored, and 1 not"), "{line}");
        Tool::start(&broker, "pub jobs d --queue").fails_with("backlog-full");
        Tool::start(&broker, "pub abcd a --channel --persistent").fails_with("use a subject");
    }
}

#[test]
fn sub_with_a_count_gives_the_rest_back_unmarked() {
    for shards in shard_counts() {
        let mut broker = Broker::start(shards);
        Tool::start(&broker, "sub orders --durable d --count 0").subscribed().succeeds();
        for (publish, subscribe) in [("jobs --queue", "jobs"), ("orders", "orders --durable d")] {
            Tool::start(&broker, &format!("pub {publish} --persistent")).feed(lines(&numbered(9, 1))).succeeds();
            let sub = |broker: &Broker, flags| {
                Tool::start(broker, &format!("sub {subscribe} {flags}")).subscribed().succeeds()
            };
            assert_eq!(sub(&broker, "--count 2"), ["0", "1"]);
            assert_eq!(sub(&broker, "--count 2 --prefetch 100"), ["2", "3"]);
            broker.stop();
            broker.restart();
            let rest = sub(&broker, "--count 5 --json");
            assert!(rest[0].contains(r#""payload":"4""#) && !rest.concat().contains("redelivered"), "{rest:?}");
        }
    }
}

#[test]
fn durables_are_listed_and_deleted() {
    for shards in shard_counts() {
        let broker = Broker::start(shards);
        let sub = Tool::start(&broker, "sub orders --durable billing").subscribed();
        let table = Tool::start(&broker, "durables").succeeds();
        assert_eq!(Vec::from_iter(table[1].split_whitespace()), ["billing", "0", "0", "0", "orders.#"]);
        Tool::start(&broker, "sub other --durable billing").fails_with("collects \"orders.#\"");
        Tool::start(&broker, "durables --delete billing").succeeds();
        sub.fails_with("deleted");
        Tool::start(&broker, "durables --delete billing").fails_with("there is no durable");
    }
}

#[test]
fn a_message_that_nobody_got_leaves_its_id_free_and_a_repeat_of_one_that_somebody_got_succeeds() {
    for shards in shard_counts() {
        let broker = Broker::start(shards);
        let publish = || Tool::start(&broker, "pub orders tea --persistent --header Nats-Msg-Id:1");
        publish().fails_with("reached no subscriber");
        let sub = Tool::start(&broker, "sub orders --count 1").subscribed();
        publish().succeeds();
        assert_eq!(sub.succeeds(), ["tea"]);
        publish().succeeds();
    }
}
