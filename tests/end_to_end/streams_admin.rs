//! Streams as an operator sees them: the `stream` command, the HTTP API, the definitions, the metrics and the alarm.

use std::time::Duration;

use serde_json::{Value, json};

use crate::backoffice::metrics::scrape;
use crate::clients::*;
use crate::full_disk::{ballast, on_small_disk};
use crate::harness::Broker;
use crate::http::Api;
use crate::streams::run;
use crate::tool::Tool;

#[track_caller]
fn info(broker: &Broker, name: &str) -> Value {
    serde_json::from_str(&Tool::start(broker, &format!("stream info {name} --json")).succeeds()[0]).unwrap()
}

#[test]
fn a_stream_is_added_changed_purged_and_removed_by_commands() {
    with_brokers("", async |broker, client| {
        let added = run(broker, "stream add ships --subjects ais,buoys.* --max-age 7d --max-bytes 100GiB");
        assert_eq!(added, r#"added stream "ships" on ais,ais.>,buoys.*, with --max-age 7days --max-bytes 100.0GiB"#);
        for subject in ["ais", "ais.a.b", "buoys.a", "buoys", "buoys.a.b", "aisle"] {
            store(&client, subject, ["1", "2"]).await;
        }
        run(broker, "sub ais --from start --durable desk --count 1");
        let stream = info(broker, "ships");
        assert_eq!(json!([stream["messages"], stream["subjects"], stream["consumers"][0]["lag"]]), json!([6, 3, 3]));
        let list = Tool::start(broker, "stream list").succeeds();
        assert!(list[1].starts_with("ships ") && list[1].ends_with(" 3  ais,ais.>,buoys.*"), "{list:?}");
        assert!(Tool::start(broker, "stream info ships").succeeds().last().unwrap().starts_with("desk "));

        let changed = run(broker, "stream set ships --max-age 1m --max-bytes none");
        assert!(changed.ends_with("ais,ais.>,buoys.*, with --max-age 1m"), "{changed}");
        Tool::start(broker, "stream add ships --subjects other").fails_with("already in use");
        Tool::start(broker, "stream add other --subjects ais.a").fails_with("overlap");
        Tool::start(broker, "stream set other --max-age 1m").fails_with("there is no stream \"other\"");
        Tool::start(broker, "stream remove ships --consumer none").fails_with("consumer not found");

        assert!(run(broker, "stream purge ships --subjects ais --keep 1").starts_with("removed 3 "));
        assert!(run(broker, "stream purge ships").starts_with("removed 3 "));
        run(broker, "stream remove ships --consumer desk");
        assert_eq!(info(broker, "ships")["consumers"], json!([]));
        run(broker, "stream remove ships");
        assert_eq!(Tool::start(broker, "stream list --json").succeeds(), [""; 0]);
    });
}

#[test]
fn a_stream_answers_a_nats_request_only_if_it_is_told_to() {
    with_broker(2, "", async |broker, client| {
        run(broker, "stream add orders");
        let nats = async_nats::connect(&broker.nats).await.unwrap();
        let mut requests = client.subscribe("orders").await.unwrap();
        let serve = async {
            let request = requests.next().await.unwrap();
            // An acknowledgement would have been sent by the time that a later message is stored.
            store(&client, "orders", ["later"]).await;
            tokio::time::sleep(Duration::from_millis(20)).await;
            client.reply(&request, "served").await.unwrap();
        };
        assert_eq!(tokio::join!(nats.request("orders.new", "1".into()), serve).0.unwrap().payload, "served");

        run(broker, "stream set orders --jetstream-acks");
        let answer = nats.request("orders.new", "2".into()).await.unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&answer.payload).unwrap()["seq"], 3);
    });
}

#[test]
fn messages_are_read_by_time_and_subject_and_only_by_an_administrator() {
    with_brokers("", async |broker, client| {
        let api = Api::of(broker);
        let config = json!({ "name": "a&b?", "subjects": ["ais.>"], "deny_purge": true });
        assert_eq!(api.call("POST", "/api/streams", config).ok()["config"]["no_ack"], true);
        for subject in ["ais.a", "ais.b", "ais.a.x", "ais.a"] {
            store(&client, subject, [subject]).await;
        }
        let (stream, messages) = ("/api/streams/a%26b%3F", "/api/streams/a%26b%3F/messages");
        let page = |query: &str| {
            let page = api.get(&format!("{messages}?{query}")).ok();
            json!([
                Value::from_iter(page["items"].as_array().unwrap().iter().map(|it| it["sequence"].clone())),
                page["next"]
            ])
        };
        assert_eq!(page("pattern=ais.a&limit=2"), json!([[1, 3], "3"]));
        assert_eq!(page("pattern=ais.a&limit=1&after=3"), json!([[4], null]));
        assert_eq!(page("pattern=ais.a&exact=true"), json!([[1, 4], null]));
        let mut reader = client.replay("ais").from_sequence(3).await.unwrap();
        let since = humantime::format_rfc3339_nanos(reader.next().await.unwrap().unwrap().time());
        assert_eq!(page(&format!("since={since}")), json!([[3, 4], null]));

        api.call("DELETE", &format!("{messages}/2"), "").ok();
        api.call("DELETE", &format!("{messages}/2"), "").refused(404, "sequence 2 not found");
        api.call("DELETE", messages, "").refused(409, "deny_purge");
        api.call("DELETE", &format!("{messages}?subject=ais.a"), "").refused(400, "unknown field `subject`");
        api.get(&format!("{messages}?since=yesterday")).refused(400, "the parameter since");
        api.call("PATCH", stream, json!({ "name": "c" })).refused(400, "cannot be changed");
        api.call("PATCH", stream, json!({ "max_size": 1 })).refused(400, "unknown field `max_size`");

        api.add_user(json!({ "name": "eye", "password": "p", "monitor": true }));
        let monitor = api.as_user("eye", "p");
        assert_eq!(monitor.get(stream).ok()["messages"], 3);
        assert_eq!(monitor.get(&format!("{stream}/consumers")).ok()["total"], 1);
        monitor.get(messages).refused(403, "not an administrator");
    });
}

#[test]
fn streams_and_their_durable_consumers_are_in_the_metrics_and_move_with_the_definitions() {
    with_broker(2, "", async |broker, client| {
        run(broker, r#"stream add a"b --subjects ais --max-messages 9"#);
        store(&client, "ais", numbered(12, 8)).await;
        run(broker, "sub ais --from start --durable desk --count 2");
        let _passing = client.replay("ais").await.unwrap();
        let metrics = scrape(&Api::of(broker));
        for (series, value) in [
            (r#"corecast_stream_messages{stream="a\"b"}"#, 9.0),
            (r#"corecast_stream_stored_messages_total{stream="a\"b"}"#, 12.0),
            (r#"corecast_stream_consumer_lag_messages{stream="a\"b",consumer="desk"}"#, 7.0),
        ] {
            assert_eq!(metrics.get(series), Some(&value), "{series} in {metrics:#?}");
        }
        assert_eq!(metrics.keys().filter(|it| it.starts_with("corecast_stream_consumer_lag")).count(), 1);

        let mut file = Api::of(broker).get("/api/definitions").ok();
        file["users"] = json!([{ "name": "app", "read": "ais.#", "write": "ais.#" }]);
        file["streams"][0]["user"] = "app".into();
        let other = Broker::start(1);
        let import = |file: &Value| Api::of(&other).call("POST", "/api/definitions", file).ok();
        let report = import(&file);
        assert_eq!(json!([report["changed"]["streams"], report["changed"]["consumers"]]), json!([1, 1]), "{report}");
        assert_eq!(Api::of(&other).get("/api/definitions").ok()["streams"], file["streams"]);
        assert_eq!(import(&file)["unchanged"], 4);
        file["streams"][0]["config"]["max_msgs"] = 1.into();
        assert_eq!(import(&file)["skipped"][0]["what"], r#"stream "a\"b""#);
        assert_eq!(info(&other, "a\"b")["config"]["max_msgs"], 9);
    });
}

#[test]
fn a_stream_that_has_missed_messages_on_a_full_disk_raises_an_alarm() {
    on_small_disk(|| {
        with_broker(1, "", async |broker, client| {
            run(broker, "stream add ais");
            let (api, _ballast) = (Api::of(broker), ballast());
            let overflow = async || {
                client.publish("ais", &[0; 256 * 1024]).await.unwrap();
                !api.get("/api/streams/ais").ok()["gap"].is_null()
            };
            eventually("the stream has a gap", overflow).await;
            let alarms = api.get("/api/overview").ok()["alarms"].to_string();
            assert!(alarms.contains("stream_gap") && alarms.contains(r#"Stream \"ais\" had no room"#), "{alarms}");
            assert!(scrape(&api)[r#"corecast_stream_missed_messages_total{stream="ais"}"#] >= 1.0);
            run(broker, "stream purge ais");
        });
    });
}
