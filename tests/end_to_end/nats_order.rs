//! What a NATS connection sends takes effect in the order sent, whichever shards own its subjects.

use crate::harness::{Broker, shard_counts};
use crate::nats::Telnet;

fn for_each_family(count: usize, line: impl Fn(usize, usize) -> String) -> String {
    Vec::from_iter((0..count).map(|n| line(n % 16, n))).join("|")
}

#[test]
fn a_maximum_counts_messages_in_the_order_sent() {
    for shards in shard_counts() {
        let broker = Broker::start(shards);
        let (mut subscriber, mut publisher) = (Telnet::connect(&broker), Telnet::connect(&broker));
        subscriber.ask("SUB > 1|UNSUB 1 100");
        publisher.ask(&for_each_family(200, |family, n| format!("PUB f{family}.{n} 0|")));
        assert_eq!(subscriber.ask(""), for_each_family(100, |family, n| format!("MSG f{family}.{n} 1 0|")) + "|");
    }
}

#[test]
fn a_subscription_gets_what_its_own_connection_publishes_between_sub_and_unsub() {
    for shards in shard_counts() {
        let broker = Broker::start(shards);
        let answer = Telnet::connect(&broker).ask(&for_each_family(64, |family, n| {
            format!("PUB f{family}.early 0||SUB > 1|PUB f{family}.{n} 0||UNSUB 1|PUB f{family}.late 0|")
        }));
        assert_eq!(answer, for_each_family(64, |family, n| format!("MSG f{family}.{n} 1 0|")) + "|");
    }
}

#[test]
fn a_subscription_that_has_reached_its_maximum_is_no_responder() {
    for shards in shard_counts() {
        let broker = Broker::start(shards);
        let (mut responder, mut requester) = (Telnet::connect(&broker), Telnet::connect(&broker));
        responder.ask(&for_each_family(16, |family, n| format!("SUB f{family} {n}|UNSUB {n} 1")));
        requester.ask("SUB reply.* 1");
        let answer = requester.ask(&for_each_family(32, |family, n| format!("PUB f{family} reply.{n} 0|")));
        assert_eq!(answer.matches("NATS/1.0 503").count(), 16, "{answer}");
        assert!((16..32).all(|n| answer.contains(&format!("HMSG reply.{n} "))), "{answer}");
    }
}

#[test]
fn a_subscription_past_the_memory_limit_is_refused_and_the_connection_stays() {
    for shards in shard_counts() {
        let broker = Broker::with_config(shards, "limits.memory = '8 MiB'");
        let mut client = Telnet::connect(&broker);
        let answer = client.ask(&for_each_family(4500, |family, n| format!("SUB f{family}.{n} {n}")));
        assert!(answer.starts_with("-ERR 'maximum subscriptions") && answer.contains("limits.memory"), "{answer}");
        assert_eq!(client.ask("PUB f0.0 0|"), "MSG f0.0 0 0||");

        client.ask(&for_each_family(100, |_, n| format!("UNSUB {n}")));
        assert_eq!(client.ask("SUB again 1|PUB again 0|"), "MSG again 1 0||");
    }
}
