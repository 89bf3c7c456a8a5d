//! Every scenario, briefly, against the real broker.

#[path = "common/broker.rs"]
mod broker;
mod common;

use broker::Broker;
use common::{failure, loadtest};
use serde_json::Value;

/// Runs a scenario in each protocol on 1 shard and on 3, checks that all report the `figures`, and returns the reports.
fn on_one_shard_and_three(scenario: &str, figures: &[&str]) -> Vec<Value> {
    let brokers = [1, 3].map(Broker::start);
    let urls = brokers.iter().flat_map(|it| [&it.url, &it.nats_url, &it.amqp_url]);
    let servers = urls.map(|url| format!("--server {url}")).collect::<Vec<_>>().join(" ");
    let output = loadtest(&format!("{scenario} {servers} --warm-up 20ms --timeout 60s --json"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let servers = report["servers"].as_array().unwrap();
    assert_eq!(servers.len(), 3 * brokers.len());
    for (server, broker) in servers.iter().zip(brokers.iter().flat_map(|broker| [broker; 3])) {
        assert_eq!(server["pid"], broker.process.id());
        for figure in figures {
            assert!(server["figures"][figure]["median"].is_number(), "no {figure} in {server:#}");
        }
    }
    servers.clone()
}

fn deliveries_per_publish(server: &Value) -> f64 {
    let rate = |figure: &str| server["figures"][figure]["median"].as_f64().unwrap();
    (rate("deliveries_per_second") / rate("publishes_per_second")).round()
}

#[test]
fn one_to_one_measures_each_server_in_every_round_and_compares_them() {
    let servers = on_one_shard_and_three("one-to-one --duration 50ms --rounds 2", &["broker_cpu_per_delivery_ns"]);
    let rate = &servers[0]["figures"]["deliveries_per_second"];
    assert_eq!(rate["rounds"].as_array().unwrap().len(), 2);
    assert!(rate["ratio"].is_number());
}

#[test]
fn messages_larger_than_the_buffers_arrive_and_overflow_no_outbox() {
    on_one_shard_and_three("one-to-one --size 3000000 --messages 30", &["deliveries_per_second"]);
}

#[test]
fn fan_out_delivers_each_message_to_every_subscriber() {
    let scenario = "fan-out --subscribers 7 --publishers 3 --messages 5000 --window 500";
    for server in on_one_shard_and_three(scenario, &["latency_p99_ns"]) {
        assert_eq!(deliveries_per_publish(&server), 7.0);
    }
}

#[test]
fn wildcards_delivers_each_message_to_one_subscriber() {
    for server in on_one_shard_and_three("wildcards --publishers 2 --messages 30000", &["latency_p99_ns"]) {
        assert_eq!(deliveries_per_publish(&server), 1.0);
    }
}

#[test]
fn latency_reports_percentiles_and_its_own_lag() {
    on_one_shard_and_three("latency --rate 2000 --messages 200", &["latency_p50_ns", "send_lag_p99_ns"]);
}

#[test]
fn idle_reports_memory_cpu_and_the_broadcast() {
    let figures = ["memory_per_connection_bytes", "broker_cpu_cores", "broadcast_all_ns"];
    on_one_shard_and_three("idle --connections 300 --duration 50ms", &figures);
}

#[test]
fn churn_reports_the_brokers_footprint_over_time() {
    let scenario = "churn --rate 2000 --connections 10 --turnover 500 --duration 300ms";
    for server in on_one_shard_and_three(scenario, &["connections_opened", "memory_growth_bytes"]) {
        assert!(server["timelines"][0][0]["descriptors"].is_number());
    }
}

#[test]
fn subscribers_on_a_server_outside_the_publishers_cluster_get_nothing() {
    let [first, second] = [1, 1].map(Broker::start);
    let line = |other: &Broker| {
        format!("one-to-one --messages 100 --warm-up 0s --server {} --subscriber-server {}", first.url, other.url)
    };
    assert!(loadtest(&line(&first)).status.success());
    assert!(failure(&format!("{} --timeout 500ms", line(&second))).contains("the server stalled"));
}

#[test]
fn a_size_over_the_brokers_limit_fails_with_the_limit() {
    let broker = Broker::start(1);
    assert!(failure(&format!("one-to-one --size 20000000 --server {}", broker.url)).contains("at most 16777216"));
}

#[test]
fn the_wrong_scheme_fails_with_the_remedy() {
    let broker = Broker::start(1);
    for url in [broker.url.replace("corecast:", "nats:"), broker.nats_url.replace("nats:", "amqp:")] {
        assert!(failure(&format!("one-to-one --server {url}")).contains("check the URL's scheme"));
    }
}
