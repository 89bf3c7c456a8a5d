//! Requests and answers between users.

use serde_json::json;

use super::actor::{Actor, PROTOCOLS, Protocol};
use super::{PASSWORD, assert_refused, with_sites};
use crate::clients::{eventually, text};

#[test]
fn a_responder_with_no_right_to_write_answers_just_what_it_was_asked() {
    with_sites("", async |site| {
        site.add("asker", json!({ "write": "service" }));
        site.add("responder", json!({ "read": "service" }));
        for (number, (from, to)) in PROTOCOLS[..2].iter().flat_map(|&from| PROTOCOLS.map(|to| (from, to))).enumerate() {
            let mut asker = Actor::log_in(site.broker, from, "asker", PASSWORD).await.unwrap();
            let mut responder = Actor::log_in(site.broker, to, "responder", PASSWORD).await.unwrap();
            let [all, asked, other] = ["*", "1", "2"].map(|last| format!("_INBOX.word{number}.{last}"));
            asker.listen(&all).await.unwrap();
            responder.listen("service").await.unwrap();
            assert_refused(responder.publish(&asked, None).await, "may not publish");
            asker.publish("service", Some(&asked)).await.unwrap();
            assert_eq!(responder.next().await, "service");
            assert_refused(responder.publish(&other, None).await, "may not publish");
            responder.publish(&asked, None).await.unwrap();
            assert_eq!(asker.next().await, asked);
        }
    });
}

#[test]
fn a_request_that_waited_in_a_queue_may_be_answered_but_not_with_something_to_store() {
    with_sites("", async |site| {
        site.add("responder", json!({ "read": "service" }));
        let (responder, mut inbox) = (site.client("responder").await, site.admin.subscribe("_INBOX.a").await.unwrap());
        site.admin.publish("service", "").reply_to("_INBOX.a.1").queue().await.unwrap();
        let request = responder.subscribe("service").await.unwrap().next().await.unwrap();
        responder.reply(&request, "kept").queue().await.unwrap();
        assert_refused(responder.flush().await, "may not publish");
        responder.reply(&request, "answer").await.unwrap();
        assert_eq!(text(&inbox.next().await.unwrap()), "answer");
    });
}

#[test]
fn nobody_reads_the_inbox_of_another_user_whatever_its_rights() {
    with_sites("", async |site| {
        site.add("ann", json!({}));
        site.add("spy", json!({ "read": "*", "write": "service" }));
        let mut ann = Actor::log_in(site.broker, Protocol::Nats, "ann", PASSWORD).await.unwrap();
        ann.listen("_INBOX.ann.*").await.unwrap();
        let mut spies = Vec::new();
        for protocol in PROTOCOLS {
            let mut spy = Actor::log_in(site.broker, protocol, "spy", PASSWORD).await.unwrap();
            assert_refused(spy.listen("_INBOX.ann.1").await, "may not subscribe");
            assert_refused(spy.publish("service", Some("_INBOX.ann.1")).await, "may not ask");
            spy.listen("*.ann.>").await.unwrap();
            spies.push(spy);
        }
        site.admin.publish("_INBOX.ann.1", "").latest().await.unwrap();
        site.admin.flush().await.unwrap();
        assert_eq!(ann.next().await, "_INBOX.ann.1");
        site.publish(&["public.ann.1"]).await;
        for mut spy in spies {
            assert_eq!(spy.next().await, "public.ann.1");
        }
        let spy = site.client("spy").await;
        assert!(spy.subscribe("*").last_values().await.unwrap().next_last_value().await.is_none());

        let mut twin = Actor::log_in(site.broker, Protocol::Native, "ann", PASSWORD).await.unwrap();
        twin.listen("_INBOX.ann.2").await.unwrap();
        drop((ann, twin));
        eventually("the inbox is free", async || spy.subscribe("_INBOX.ann").await.is_ok()).await;
    });
}
