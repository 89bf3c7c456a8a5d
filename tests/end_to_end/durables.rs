//! Durable subscriptions, and once-only.

use corecast::client::{ErrorCode, RequestError, SubscribeError};

use crate::carriers::with_carriers;
use crate::clients::*;
use crate::http::Api;

#[test]
fn a_durable_collects_while_away_and_resumes_behind_what_was_acknowledged() {
    with_carriers("", async |broker, client| {
        assert_eq!(client.publish("orders.a", "too early").persistent().await.unwrap().backlogs, 0);
        declare(&client, "billing", "orders").await;
        declare(&client, "audit", "*").await;
        client.publish("orders.a", "transient").await.unwrap();
        assert_eq!(client.publish("orders.b", "first").persistent().await.unwrap().backlogs, 2);
        store(&client, "orders.a", ["second", "third"]).await;

        let mut billing = client.subscribe("orders").durable("billing").prefetch(1).await.unwrap();
        assert_eq!(consume(&mut billing, 2).await, ["transient", "first"]);
        drop(billing);
        client.close().await.unwrap();

        let client = restart(broker).await;
        assert_eq!(drain(&client, "billing", "orders").await, ["second", "third"]);
        assert_eq!(drain(&client, "audit", "*").await, ["first", "second", "third"]);
        let client = restart(broker).await;
        assert_eq!([held(&client, "billing").await, held(&client, "audit").await], [0, 0]);
    });
}

#[test]
fn connections_on_one_name_share_its_messages() {
    with_brokers("", async |broker, client| {
        let mut first = connect(broker).await.subscribe("orders").durable("d").await.unwrap();
        let mut second = connect(broker).await.subscribe("orders").durable("d").await.unwrap();
        store(&client, "orders", numbered(20, 2)).await;
        take(&mut first, 10).await;
        drop(first);
        let mut all = take(&mut second, 20).await;
        assert_eq!(all.iter().filter(|message| message.is_redelivery()).count(), 10);
        all.sort_by_key(text);
        assert_eq!(Vec::from_iter(all.iter().map(text)), numbered(20, 2));
    });
}

#[test]
fn another_pattern_a_group_and_one_durable_too_many_are_refused() {
    with_brokers("limits.durables = 1", async |broker, client| {
        declare(&client, "d", "orders").await;
        let client = restart(broker).await;
        for (subscribe, code, cause) in [
            (client.subscribe("other").durable("d"), ErrorCode::BAD_SUBSCRIPTION, "collects \"orders.#\""),
            (client.subscribe("orders").exact().durable("d"), ErrorCode::BAD_SUBSCRIPTION, "collects"),
            (client.subscribe("orders").group("g").durable("d"), ErrorCode::BAD_SUBSCRIPTION, "group"),
            (client.subscribe("orders").durable("a\nb"), ErrorCode::BAD_SUBSCRIPTION, "control characters"),
            (client.subscribe("orders").durable("e"), ErrorCode::LIMIT, "limits.durables"),
        ] {
            let Err(SubscribeError::Refused(refused)) = subscribe.await else { panic!("no refusal for {cause}") };
            assert!(refused.code == code && refused.text.contains(cause), "{refused}");
        }
        client.subscribe("orders.#").durable("d").await.unwrap();
    });
}

#[test]
fn the_list_adds_up_all_shards_and_a_deleted_durable_stays_deleted() {
    with_brokers("", async |broker, client| {
        let mut subscription = connect(broker).await.subscribe("*").durable("d").prefetch(1).await.unwrap();
        for family in ["a", "b", "c", "d", "e"] {
            store(&client, family, ["12345"]).await;
        }
        subscription.next().await.unwrap();
        let [it] = &client.durables().await.unwrap()[..] else { panic!("not one durable") };
        assert_eq!((&*it.name, &*it.pattern, it.waiting, it.waiting_bytes, it.unsettled), ("d", "#", 4, 20, 1));

        client.delete_durable("d").await.unwrap();
        assert_eq!(subscription.next().await, None);
        let client = restart(broker).await;
        let again = client.delete_durable("d").await;
        assert!(matches!(again, Err(RequestError::Refused(it)) if it.code == ErrorCode::NOT_FOUND));

        declare(&client, "d", "a").await;
        store(&client, "a", ["new"]).await;
        assert_eq!(drain(&restart(broker).await, "d", "a").await, ["new"]);
    });
}

#[test]
fn a_live_subscriber_is_not_shown_again_what_it_has_yet_to_acknowledge() {
    with_carriers("", async |broker, client| {
        let mut orders = client.subscribe("orders").durable("d").await.unwrap();
        store(&client, "orders", ["a", "b"]).await;
        let taken = take(&mut orders, 2).await;
        broker.kill();
        orders.ack(&taken[0]);
        let receipt = client.publish("orders", "c").persistent().send().await.unwrap();
        broker.restart();
        receipt.await.unwrap();
        assert_eq!(consume(&mut orders, 1).await, ["c"]);
        orders.ack(&taken[1]);
        client.flush().await.unwrap();
        assert_eq!(held(&client, "d").await, 0);
    });
}

#[test]
fn messages_come_once_and_in_order_though_connections_are_cut_in_mid_flow() {
    with_carriers("", async |broker, publisher| {
        let (subscriber, sent) = (connect(broker).await, numbered(600, 500));
        let mut orders = subscriber.subscribe("orders").durable("d").await.unwrap();
        let (mut receipts, mut seen) = (Vec::new(), Vec::new());
        for (batch, victim) in sent.chunks(300).zip([&publisher, &subscriber]) {
            let id = victim.connection_id().unwrap();
            for payload in batch {
                receipts.push(publisher.publish("orders", payload).persistent().send().await.unwrap());
            }
            seen.extend(consume(&mut orders, 10).await);
            assert_eq!(Api::of(broker).call("DELETE", &format!("/api/connections/{id}"), "").status, 204);
        }
        seen.extend(consume(&mut orders, sent.len() - seen.len()).await);
        for receipt in receipts {
            assert_eq!(receipt.await.unwrap().backlogs, 1);
        }
        store(&publisher, "orders", ["end"]).await;
        assert!(seen == sent);
        assert_eq!(consume(&mut orders, 1).await, ["end"]);
    });
}

#[test]
fn a_rejection_that_was_flushed_survives_a_crash() {
    for config in ["", r#"policy = [{ subjects = "orders", dead_letter = "dead" }]"#] {
        with_brokers(config, async |broker, client| {
            let mut orders = client.subscribe("orders").durable("d").await.unwrap();
            store(&client, "orders", ["bad"]).await;
            let bad = orders.next().await.unwrap();
            orders.reject(&bad);
            client.flush().await.unwrap();
            broker.restart();
            store(&client, "orders", ["good"]).await;
            assert_eq!(consume(&mut orders, 1).await, ["good"], "with {config:?}");
        });
    }
}

#[test]
fn an_own_id_is_taken_once_for_each_subject_through_restarts_of_both_sides() {
    with_carriers("", async |broker, client| {
        declare(&client, "d", "orders").await;
        client.publish("orders.a", "first").persistent().id("7").await.unwrap();
        assert_eq!(drain(&client, "d", "orders").await, ["first"]);

        let client = restart(broker).await;
        for (subject, payload, id) in [("orders.a", "again", "7"), ("orders.b", "b", "7"), ("orders.a", "8", "8")] {
            assert_eq!(client.publish(subject, payload).persistent().id(id).await.unwrap().backlogs, 1);
        }
        assert_eq!(drain(&client, "d", "orders").await, ["b", "8"]);
    });
}

#[test]
fn an_own_id_is_forgotten_after_its_window() {
    with_brokers("storage.id_window = \"100ms\"", async |_, client| {
        declare(&client, "d", "orders").await;
        eventually("the ID is taken again", async || {
            client.publish("orders", "a").persistent().id("7").await.unwrap();
            held(&client, "d").await == 2
        })
        .await;
    });
}
