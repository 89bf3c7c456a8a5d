//! What a change to a user does to all that is open.

use corecast::client::Event;
use corecast::message::Disposition;
use corecast::wire::native::{BrokerFrame, ClientFrame, FilterKind, Subscribe};
use serde_json::json;

use super::actor::{Actor, PROTOCOLS, Protocol};
use super::{PASSWORD, assert_refused, with_sites};
use crate::clients::{declare, drain, enqueue, store};

#[test]
fn narrower_rights_end_the_subscriptions_that_need_more_and_leave_the_rest() {
    with_sites("", async |site| {
        site.add("ann", json!({}));
        for protocol in PROTOCOLS {
            site.api.change_user("ann", json!({ "read": "feeds", "write": "orders" }));
            let mut ann = Actor::log_in(site.broker, protocol, "ann", PASSWORD).await.unwrap();
            ann.listen("feeds.a").await.unwrap();
            ann.listen("feeds.b.>").await.unwrap();
            ann.publish("orders.new", None).await.unwrap();

            site.api.change_user("ann", json!({ "read": "feeds.a", "write": "other" }));
            match protocol {
                Protocol::Native => assert_refused(ann.settle(), "may not subscribe to \"feeds.b.*.#\""),
                Protocol::Nats => {
                    assert_refused(ann.settle(), "Permissions Violation for Subscription to \"feeds.b.>\"")
                }
                Protocol::Amqp => {}
            }
            assert_refused(ann.publish("orders.new", None).await, "may not publish");
            ann.publish("other", None).await.unwrap();
            site.publish(&["feeds.b.1", "feeds.a"]).await;
            assert_eq!(ann.next().await, "feeds.a");
        }
    });
}

#[test]
fn a_user_that_is_disabled_or_removed_is_closed_and_stays_out() {
    with_sites("", async |site| {
        for (protocol, sign) in
            PROTOCOLS.into_iter().zip(["login-refused", "Authorization Violation", "CONNECTION_FORCED"])
        {
            site.add("ann", json!({}));
            let ann = Actor::log_in(site.broker, protocol, "ann", PASSWORD).await.unwrap();
            site.api.change_user("ann", json!({ "disabled": true }));
            assert_refused(Err::<(), _>(ann.farewell().await), sign);
            assert!(Actor::log_in(site.broker, protocol, "ann", PASSWORD).await.is_err());

            site.api.change_user("ann", json!({ "disabled": false }));
            let ann = Actor::log_in(site.broker, protocol, "ann", PASSWORD).await.unwrap();
            site.api.call("DELETE", "/api/users/ann", "").ok();
            assert_refused(Err::<(), _>(ann.farewell().await), sign);
        }
    });
}

#[test]
fn the_rust_client_gives_up_once_its_user_is_gone() {
    with_sites("", async |site| {
        site.add("ann", json!({}));
        let ann = site.client("ann").await;
        let mut events = ann.events();
        site.api.call("DELETE", "/api/users/ann", "").ok();
        while !matches!(events.next().await, Some(Event::Closed { .. })) {}
        assert_refused(ann.publish("a", "").await, "cannot log in");
    });
}

#[test]
fn a_durable_collects_only_while_its_user_may_read_it_and_goes_with_its_user() {
    with_sites("", async |site| {
        site.add("ann", json!({ "read": "feeds" }));
        declare(&site.client("ann").await, "all", "feeds").await;
        store(&site.admin, "feeds.a", ["before"]).await;
        for change in [json!({ "read": "feeds.b" }), json!({ "read": "feeds", "disabled": true })] {
            site.api.change_user("ann", change);
            store(&site.admin, "feeds.a", ["unseen"]).await;
            site.restart().await;
            store(&site.admin, "feeds.a", ["unseen"]).await;
        }
        site.api.change_user("ann", json!({ "disabled": false }));
        store(&site.admin, "feeds.a", ["after"]).await;
        assert_eq!(drain(&site.client("ann").await, "all", "feeds").await, ["before", "after"]);

        site.api.call("DELETE", "/api/users/ann", "").ok();
        site.restart().await;
        site.add("ann", json!({ "read": "feeds" }));
        assert_eq!(site.client("ann").await.durables().await.unwrap().len(), 0);
    });
}

#[test]
fn nobody_acknowledges_away_a_message_that_it_could_not_be_given() {
    with_sites("", async |site| {
        site.add("ann", json!({ "read": "*" }));
        let Ok(Actor::Native(mut ann, _)) = Actor::log_in(site.broker, Protocol::Native, "ann", PASSWORD).await else {
            panic!()
        };
        enqueue(&site.admin, "jobs.a.1", ["held"]).await;
        ann.send(ClientFrame::Subscribe(Subscribe {
            prefetch: Some(1),
            take_queue: true,
            ..Subscribe::new(1, FilterKind::Pattern, b"*.a.1")
        }));
        while !matches!(ann.next().unwrap(), BrokerFrame::Message { .. }) {}
        for (subject, read) in [("_INBOX.a.1", "*"), ("jobs.a.1", "-")] {
            site.api.change_user("ann", json!({ "read": read }));
            enqueue(&site.admin, subject, ["kept"]).await;
            let backlog = site.api.get(&format!("/api/backlogs?name={subject}")).ok()["items"][0]["id"].clone();
            let waiting = || site.api.get(&format!("/api/backlogs/{}/messages", backlog.as_str().unwrap())).ok();
            let id: u64 = waiting()["items"][0]["id"].as_str().unwrap().parse().unwrap();
            ann.send(ClientFrame::Settle { id: 1, disposition: Disposition::Ack, messages: &[id.to_le_bytes()] });
            ann.send(ClientFrame::Flush { token: 9 });
            while !matches!(ann.next().unwrap(), BrokerFrame::Flushed { .. }) {}
            assert_eq!(waiting()["items"][0]["payload"], "kept");
        }
    });
}
