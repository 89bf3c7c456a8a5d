//! `/metrics` and `/healthz`. Prometheus's own tools judge the format, in `tests/clients`.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::json;

use crate::amqp::peer::Peer;
use crate::clients::*;
use crate::harness::{Broker, shard_counts};
use crate::http::Api;

/// Each series' value, by its name and labels.
pub fn scrape(api: &Api) -> BTreeMap<String, f64> {
    let mut stream = api.connect();
    stream.write_all(api.head("GET", "/metrics", 0).as_bytes()).unwrap();
    let reply = io::read_to_string(stream).unwrap();
    let (head, body) = reply.split_once("\r\n\r\n").unwrap();
    assert!(head.starts_with("HTTP/1.1 200") && head.contains("text/plain; version=0.0.4"), "{reply}");
    let series = body.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap());
    series.map(|(name, value)| (name.into(), value.parse().unwrap())).collect()
}

#[test]
fn all_backlogs_count_in_the_totals_and_only_the_twenty_largest_have_series() {
    with_brokers("", async |broker, client| {
        for size in 1..=25 {
            enqueue(&client, &format!("jobs{size}"), numbered(size, 8)).await;
        }
        declare(&client, "audit", "orders").await;
        store(&client, "orders", numbered(30, 8)).await;
        let peer = Peer::connect(broker).await;
        peer.queue("a\"b\\c", "").await;
        peer.publish("", "a\"b\\c", numbered(40, 8)).await;

        let metrics = scrape(&Api::of(broker));
        for (series, value) in [
            ("corecast_waiting_messages", 395.0),
            ("corecast_received_messages_total", 395.0),
            ("corecast_connections", 2.0),
            (r#"corecast_backlogs{kind="queue"}"#, 25.0),
            (r#"corecast_backlogs{kind="durable"}"#, 1.0),
            (r#"corecast_backlogs{kind="amqp"}"#, 1.0),
            (r#"corecast_backlog_waiting_messages{kind="amqp",name="a\"b\\c",virtual_host="/"}"#, 40.0),
            (r#"corecast_backlog_waiting_messages{kind="durable",name="audit",user="guest"}"#, 30.0),
            (r#"corecast_backlog_waiting_messages{kind="queue",name="jobs8"}"#, 8.0),
        ] {
            assert_eq!(metrics.get(series), Some(&value), "{series} in {metrics:#?}");
        }
        assert_eq!(metrics.keys().filter(|it| it.starts_with("corecast_backlog_waiting_messages{")).count(), 20);
        let ages = metrics.iter().filter(|(it, _)| it.starts_with("corecast_backlog_oldest")).map(|(_, &age)| age);
        assert!(ages.fold(0.0, f64::max) <= metrics["corecast_oldest_message_age_seconds"]);
        assert!(metrics["corecast_sync_duration_seconds_count"] >= 1.0 && metrics["process_open_fds"] >= 6.0);
    });
}

#[test]
fn no_label_gives_an_inboxs_word_away() {
    with_brokers("", async |broker, client| {
        enqueue(&client, "_INBOX.secret1.a", ["a", "b"]).await;
        enqueue(&client, "_INBOX.secret2.a", ["c"]).await;
        let metrics = scrape(&Api::of(broker));
        assert!(!metrics.keys().any(|series| series.contains("secret")), "{metrics:#?}");
        assert_eq!(metrics["corecast_waiting_messages"], 3.0);
    });
}

#[test]
fn metrics_need_a_monitor_and_a_known_host_and_health_needs_neither() {
    for shards in shard_counts() {
        let broker = Broker::start(shards);
        let nobody = Api::of(&broker);
        let admin = nobody.add_administrator();
        admin.add_user(json!({ "name": "prometheus", "password": "p", "monitor": true }));
        admin.add_user(json!({ "name": "app", "password": "p" }));

        let monitor = nobody.as_user("prometheus", "p");
        assert_eq!(scrape(&monitor).keys().filter(|it| it.starts_with("corecast_shard_connections{")).count(), shards);
        assert_eq!(nobody.get("/metrics").status, 401);
        nobody.as_user("app", "p").get("/metrics").refused(403, "monitor");
        monitor.with("Host", "balancer.test").get("/metrics").refused(403, "http_hosts");

        let balancer = nobody.with("Host", "balancer.test");
        assert_eq!(balancer.get("/healthz").ok(), json!({ "status": "ok" }));
        assert_eq!(balancer.call("HEAD", "/healthz?from=here", "").status, 200);
        balancer.get("/healthz/../api/users").refused(403, "http_hosts");
    }
}
