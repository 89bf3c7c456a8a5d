//! One table of what a user may and may not do.

use serde_json::json;

use super::actor::{Actor, PROTOCOLS, Protocol};
use super::{PASSWORD, assert_refused, with_sites};
use crate::clients::{enqueue, take, text};

#[derive(Clone, Copy, Debug)]
enum Action {
    Listen(&'static str),
    Publish(&'static str),
    /// A publish to `orders.new` with this reply address.
    Ask(&'static str),
}

use Action::*;

const READ: &str = "Abcd,ICE.A,dead.orders,prices.*.close";
const WRITE: &str = "wxy,orders";

/// With what the refusal says, if there is one.
const TABLE: [(Action, Option<&str>); 23] = [
    (Listen("ICE.A"), None),
    (Listen("ICE.A.>"), None),
    (Listen("ICE.A.*.x"), None),
    (Listen("prices.*.close"), None),
    (Listen("$CH.Abcd"), None),
    (Listen("ICE.AB"), Some("it may read channel Abcd; subject ICE.A and all beneath it")),
    (Listen("ICE.*"), Some("may not subscribe")),
    (Listen(">"), Some("may not subscribe")),
    (Listen("prices.>"), Some("may not subscribe")),
    (Listen("orders.new"), Some("may not subscribe")),
    (Listen("dead.>"), Some("may not subscribe")),
    (Listen("$CH.Abc"), Some("may not subscribe")),
    (Listen("_INBOX.>"), Some("an inbox is private")),
    (Listen("_INBOX.*.1"), Some("an inbox is private")),
    (Publish("orders.new"), None),
    (Publish("$CH.wxyz"), None),
    (Publish("ordersx"), Some("it may write channels starting with wxy; subject orders and all beneath it")),
    (Publish("ICE.A"), Some("may not publish")),
    (Publish("dead.orders"), Some("may not publish")),
    (Publish("$CH.Abcd"), Some("may not publish")),
    (Publish("_INBOX.other.1"), Some("may not publish")),
    (Ask("ICE.A.answers"), None),
    (Ask("_INBOX.other.1"), Some("may not ask for an answer")),
];

#[test]
fn each_protocol_allows_and_refuses_the_same() {
    with_sites("", async |site| {
        site.add("ann", json!({ "read": READ, "write": WRITE }));
        let mut subjects = site.admin.subscribe("*").await.unwrap();
        let mut channels = site.admin.subscribe_channels("0x01-0xff").await.unwrap();
        for protocol in PROTOCOLS {
            let mut ann = Actor::log_in(site.broker, protocol, "ann", PASSWORD).await.unwrap();
            for (action, refusal) in TABLE {
                eprintln!("{protocol:?}: {action:?}");
                let outcome = match action {
                    Listen(pattern) => ann.listen(pattern).await,
                    Publish(to) => ann.publish(to, None).await,
                    Ask(reply) => ann.publish("orders.new", Some(reply)).await,
                };
                let Some(cause) = refusal else {
                    outcome.unwrap();
                    continue;
                };
                assert_refused(outcome.clone(), cause);
                let sign = match (protocol, action) {
                    (Protocol::Native, _) => "forbidden: ",
                    (Protocol::Nats, Listen(pattern)) => {
                        &format!("-ERR 'Permissions Violation for Subscription to \"{pattern}\"")
                    }
                    (Protocol::Nats, _) => "-ERR 'Permissions Violation for Publish to \"",
                    (Protocol::Amqp, _) => "ACCESS_REFUSED - ",
                };
                assert_refused(outcome, sign);
            }

            // Nothing that was refused has had any effect.
            site.publish(&["ICE.AB", "ICE.B", "ICE.A"]).await;
            assert_eq!(ann.next().await, "ICE.A");
            site.admin.publish("last".parse::<corecast::address::Channel>().unwrap(), "").await.unwrap();
            let mut seen = [take(&mut subjects, 5).await, take(&mut channels, 2).await].concat();
            seen.sort_by_key(|message| message.address().to_string());
            let seen = Vec::from_iter(seen.iter().map(|message| message.address().to_string()));
            assert_eq!(seen, ["ICE.A", "ICE.AB", "ICE.B", "last", "orders.new", "orders.new", "wxyz"]);
        }
    });
}

#[test]
fn dead_letters_go_where_the_policy_says_and_only_their_readers_get_them() {
    with_sites("[[policy]]\nsubjects = 'orders'\ndead_letter = 'dead.orders'", async |site| {
        site.add("worker", json!({ "read": "orders", "write": "orders" }));
        site.add("auditor", json!({ "read": "dead.orders" }));
        let (worker, auditor) = (site.client("worker").await, site.client("auditor").await);
        enqueue(&worker, "orders.new", ["bad"]).await;
        let mut orders = worker.subscribe("orders").manual_ack().await.unwrap();
        let order = orders.next().await.unwrap();
        orders.reject(&order);
        assert_refused(worker.subscribe("dead.orders").await, "may not subscribe");
        assert_eq!(text(&auditor.subscribe("dead.orders").await.unwrap().next().await.unwrap()), "bad");
    });
}

#[test]
fn durables_and_last_values_need_rights_too_and_each_user_has_durables_of_its_own() {
    with_sites("", async |site| {
        ["ann", "bob"].iter().for_each(|name| site.add(name, json!({ "read": "ICE.A", "write": "ICE.A.own" })));
        let (ann, bob) = (site.client("ann").await, site.client("bob").await);
        assert_refused(ann.subscribe("ICE").durable("wide").await, "may not subscribe");
        assert_refused(ann.subscribe("_INBOX.mine").durable("inbox").await, "only a plain subscription");
        assert_refused(ann.publish("ICE.A", "").persistent().await, "may not publish");
        assert_refused(ann.forget("ICE.A").await, "may not delete the last values");
        ann.forget("ICE.A.own").await.unwrap();

        drop(ann.subscribe("ICE.A").durable("feed").await.unwrap());
        site.publish(&["ICE.A.1"]).await;
        assert_eq!(bob.durables().await.unwrap().len(), 0);
        assert_refused(bob.delete_durable("feed").await, "there is no durable");
        let mut own = bob.subscribe("ICE.A").durable("feed").await.unwrap();
        site.publish(&["ICE.A.2"]).await;
        assert_eq!(text(&own.next().await.unwrap()), "ICE.A.2");
        assert_eq!(Vec::from_iter(ann.durables().await.unwrap().into_iter().map(|it| it.name)), ["feed"]);
    });
}
