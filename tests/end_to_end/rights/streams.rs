//! What users may read and change through streams and their consumers.

use corecast::client::Client;
use serde_json::{Value, json};

use super::{Site, assert_refused, with_sites};
use crate::clients::{store, take, text};

async fn call(client: &Client, name: &str, body: Value) -> Result<Value, String> {
    let answer = client.request(&*format!("$JS.API.{name}"), &body.to_string()).await.unwrap();
    let answer: Value = serde_json::from_slice(answer.payload()).unwrap();
    answer.get("error").map_or(Ok(answer.clone()), |error| Err(error.to_string()))
}

async fn add_stream(client: &Client, config: Value) -> Result<Value, String> {
    call(client, &format!("STREAM.CREATE.{}", config["name"].as_str().unwrap()), config).await
}

async fn add_consumer(client: &Client, config: Value) -> Result<Value, String> {
    call(client, "CONSUMER.CREATE.s", json!({ "stream_name": "s", "config": config })).await
}

/// The stream `s` has one message that the user may read, behind one that it may not.
async fn with_partial_reader(site: &Site<'_>) -> Client {
    add_stream(&site.admin, json!({ "name": "s", "subjects": ["s.>"], "allow_direct": true })).await.unwrap();
    store(&site.admin, "s.secret", ["secret"]).await;
    store(&site.admin, "s.open", ["open"]).await;
    site.add("ann", json!({ "read": "s.open, out.#, mine.#", "write": "mine.#" }));
    site.client("ann").await
}

#[test]
fn nobody_reads_through_a_stream_what_the_read_list_forbids() {
    with_sites("", async |site| {
        let ann = with_partial_reader(site).await;
        assert_refused(add_stream(&ann, json!({ "name": "t", "subjects": ["t"] })).await, "may not keep");
        assert_refused(add_stream(&ann, json!({ "name": "m", "mirror": { "name": "s" } })).await, "may not copy");
        assert_refused(add_consumer(&ann, json!({})).await, "may not read");
        add_consumer(&ann, json!({ "filter_subject": "s.open" })).await.unwrap();
        assert_refused(call(&ann, "STREAM.MSG.GET.s", json!({ "seq": 1 })).await, "may not read");
        let next = call(&ann, "STREAM.MSG.GET.s", json!({ "next_by_subj": ">" })).await.unwrap();
        assert_eq!(next["message"]["seq"], 2);
        let info = call(&ann, "STREAM.INFO.s", json!({ "subjects_filter": ">" })).await.unwrap();
        assert_eq!(info["state"]["subjects"], json!({ "s.open": 1 }));

        add_consumer(&site.admin, json!({ "name": "all", "inactive_threshold": 1_u64 << 40 })).await.unwrap();
        for (subject, body) in [("DIRECT.GET.s", r#"{"seq":1}"#), ("CONSUMER.MSG.NEXT.s.all", "1")] {
            let answer = ann.request(&*format!("$JS.API.{subject}"), body).await.unwrap();
            assert!(answer.payload().is_empty() && answer.headers().get("NATS/1.0").unwrap().starts_with(b"403"));
        }

        let mut pushed = ann.subscribe("out").await.unwrap();
        add_consumer(&site.admin, json!({ "deliver_subject": "out" })).await.unwrap();
        assert_eq!(text(&take(&mut pushed, 1).await[0]), "open");
    });
}

#[test]
fn nobody_has_a_stream_write_where_the_write_list_forbids() {
    with_sites("", async |site| {
        let ann = with_partial_reader(site).await;
        let republishing = json!({ "name": "t", "subjects": ["mine"], "republish": { "src": "mine", "dest": "out" } });
        assert_refused(add_stream(&ann, republishing).await, "may not have a stream write");
        let pushing_to = |subject| json!({ "filter_subject": "s.open", "deliver_subject": subject });
        assert_refused(add_consumer(&ann, pushing_to("out")).await, "may not write");

        let mut foreign = site.admin.subscribe("_INBOX.root").await.unwrap();
        let name = add_consumer(&ann, pushing_to("_INBOX.root")).await.unwrap()["name"].as_str().unwrap().to_owned();
        crate::clients::eventually("the consumer has delivered", async || {
            call(&ann, &format!("CONSUMER.INFO.s.{name}"), json!({})).await.unwrap()["num_pending"] == 0
        })
        .await;
        site.publish(&["_INBOX.root"]).await;
        assert_eq!(text(&take(&mut foreign, 1).await[0]), "_INBOX.root");

        let mut own = ann.subscribe("_INBOX.ann").await.unwrap();
        add_consumer(&ann, pushing_to("_INBOX.ann")).await.unwrap();
        assert_eq!(text(&take(&mut own, 1).await[0]), "open");
    });
}

#[test]
fn changing_another_users_stream_needs_a_right_of_its_own() {
    with_sites("", async |site| {
        with_partial_reader(site).await;
        site.add("bob", json!({ "read": "*", "write": "*" }));
        site.add("eve", json!({ "read": "*", "manage_streams": true }));
        let (bob, eve) = (site.client("bob").await, site.client("eve").await);
        for (name, body) in [
            ("STREAM.UPDATE.s", json!({ "name": "s", "subjects": ["s.>"], "max_msgs": 9 })),
            ("STREAM.MSG.DELETE.s", json!({ "seq": 1 })),
            ("STREAM.PURGE.s", json!({})),
            ("STREAM.DELETE.s", json!({})),
        ] {
            assert_refused(call(&bob, name, body.clone()).await, "manage_streams");
            call(&eve, name, body).await.unwrap();
        }
    });
}

#[test]
fn a_schedule_needs_its_publishers_rights() {
    with_sites("", async |site| {
        add_stream(&site.admin, json!({ "name": "s", "subjects": ["s.>"], "allow_msg_schedules": true }))
            .await
            .unwrap();
        site.add("ann", json!({ "read": "s.open", "write": "s.mine.#" }));
        let options = async_nats::ConnectOptions::with_user_and_password("ann".into(), super::PASSWORD.into());
        let ann = options.connect(&site.broker.nats).await.unwrap();
        let (yearly, own) = (("Nats-Schedule", "@yearly"), ("Nats-Schedule-Target", "s.mine.out"));
        for (headers, code) in [
            (vec![yearly, ("Nats-Schedule-Target", "s.open")], json!(403)),
            (vec![yearly, own, ("Nats-Schedule-Source", "s.secret")], json!(403)),
            (vec![("Nats-Schedule-Next", "purge"), ("Nats-Scheduler", "s.theirs")], json!(403)),
            (vec![yearly, own, ("Nats-Schedule-Source", "s.open")], Value::Null),
        ] {
            let answer = crate::stream_schedules::send(&ann, "s.mine.job", &headers, "").await;
            assert_eq!(answer["error"]["code"], code, "{headers:?}");
        }
    });
}
