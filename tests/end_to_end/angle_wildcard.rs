//! A last `>` is one or more words, wherever a pattern is typed.

use serde_json::json;

use crate::amqp::peer::with_peers;
use crate::clients::*;
use crate::fixture::replace_data;
use crate::http::Api;
use crate::last_values::set;
use crate::nats::Telnet;
use crate::tool::Tool;

/// Version 0.1.0 wrote it, with `>` as an ordinary word. It has the policies `ticks.>`, `both.*.#` and `both.>`, and
/// had one for `gone.>`. The durables `tree` and `exact` are on `ticks.>`.
const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1-angle");

fn scopes(api: &Api) -> Vec<String> {
    let policies = api.get("/api/policies").ok();
    policies["items"].as_array().unwrap().iter().map(|it| it["scope"].as_str().unwrap().into()).collect()
}

#[test]
fn policies_and_subscribers_take_all_beneath_it() {
    with_brokers(r#"policy = [{ subjects = "ticks.*.>", priority = 8 }]"#, async |broker, client| {
        Tool::start(broker, "policy set --subjects ticks.> persistent=true").finish();
        assert_eq!(scopes(&Api::of(broker)), ["ticks.*.>", "ticks.>"]);
        declare(&client, "all", "ticks.>").await;
        let live = Tool::start(broker, "sub ticks.> --count 2").subscribed();
        for subject in ["ticks", "ticks.a", "ticks.a.b"] {
            client.publish(subject, subject).await.unwrap();
        }
        client.flush().await.unwrap();
        assert_eq!(live.succeeds(), ["ticks.a", "ticks.a.b"]);

        let client = restart(broker).await;
        assert_eq!(held(&client, "all").await, 2);
        let kept = take(&mut client.subscribe("ticks.>").durable("all").await.unwrap(), 2).await;
        assert_eq!(Vec::from_iter(kept.iter().map(|it| it.choices().priority().get())), [8, 4]);
    });
}

#[test]
fn last_values_are_listed_and_forgotten_by_it() {
    with_brokers("", async |broker, client| {
        set(&client, ["quotes", "quotes.a", "quotes.a.b"].map(|subject| (subject, "1"))).await;
        let api = Api::of(broker);
        let count = |pattern: &str| {
            api.get(&format!("/api/last-values?pattern={pattern}")).ok()["items"].as_array().unwrap().len()
        };
        assert_eq!(["%3E", "quotes.%3E"].map(count), [3, 2]);
        Tool::start(broker, "forget quotes.>").succeeds();
        assert_eq!(["%3E", "quotes.%3E"].map(count), [1, 0]);
    });
}

#[test]
fn a_rights_list_grants_all_beneath_it_and_not_the_subject_above() {
    with_brokers("", async |broker, _| {
        let ann = json!({ "name": "ann", "password": "open-sesame", "read": ">", "write": "ais.>" });
        Api::of(broker).add_administrator().add_user(ann);
        let mut ann = Telnet::log_in(broker, "ann", "open-sesame");
        assert_eq!(ann.ask("SUB > 1|PUB ais.a.b 0|"), "MSG ais.a.b 1 0||");
        assert!(ann.ask("PUB ais 0|").starts_with(r#"-ERR 'Permissions Violation for Publish to "ais""#));
    });
}

#[test]
fn it_is_a_wildcard_in_a_binding_to_subjects_and_a_word_in_a_topic_exchange() {
    with_peers("", async |_, peer| {
        for (queue, exchange) in [("bridged", "amq.subjects"), ("topic", "amq.topic")] {
            peer.queue(queue, "").await;
            peer.bind(queue, exchange, "a.>").await;
            for key in ["a", "a.b", "a.>"] {
                peer.publish(exchange, key, [key]).await;
            }
        }
        peer.await_count("bridged", 2).await;
        assert_eq!(peer.drain("bridged").await, ["a.b", "a.>"]);
        assert_eq!(peer.drain("topic").await, ["a.>"]);
    });
}

#[test]
fn what_was_stored_with_it_as_a_word_starts_to_match() {
    with_brokers(SMALL_SEGMENTS, async |broker, client| {
        drop(client);
        replace_data(broker, STORED);
        let client = restart(broker).await;
        assert_eq!(scopes(&Api::of(broker)), ["both.*.#", "both.>", "ticks.>"]);
        let mut both = client.subscribe("both").await.unwrap();
        client.publish("both.a", "").await.unwrap();
        client.publish("ticks.a", "after").await.unwrap();
        client.flush().await.unwrap();
        let choices = take(&mut both, 1).await[0].choices();
        assert_eq!((choices.priority().get(), choices.qos().get()), (7, 6));

        Tool::start(broker, "policy remove --subjects both.>").finish();
        let client = restart(broker).await;
        assert_eq!(scopes(&Api::of(broker)), ["both.*.#", "ticks.>"]);
        for name in ["tree", "exact"] {
            assert_eq!(drain(&client, name, "ticks.>").await.last().unwrap(), "after");
        }
    });
}
