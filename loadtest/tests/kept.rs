//! The scenarios with a backlog, briefly, against the real broker.

#[path = "common/broker.rs"]
mod broker;
mod common;

use broker::Broker;
use common::{failure, loadtest};
use serde_json::Value;
use tempfile::TempDir;

/// Runs a scenario, checks that it reports the `figures`, and returns the report.
fn run(url: &str, scenario: &str, figures: &[&str]) -> Value {
    let output = loadtest(&format!("{scenario} --server {url} --warm-up 20ms --timeout 60s --json"));
    assert!(output.status.success(), "{scenario} on {url}: {}", String::from_utf8_lossy(&output.stderr));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    for figure in figures {
        assert!(report["servers"][0]["figures"][figure]["median"].is_number(), "no {figure} in {report:#}");
    }
    report
}

fn on_one_shard_and_three(scenarios: &[&str], figures: &[&str]) {
    for broker in [1, 3].map(Broker::start) {
        for url in [&broker.url, &broker.amqp_url, &broker.nats_url] {
            scenarios.iter().for_each(|scenario| _ = run(url, scenario, figures));
        }
    }
}

fn assert_is_removed(url: &str, name: &str) {
    assert!(failure(&format!("backlog --drain-only --name {name} --server {url}")).contains("no backlog"));
}

#[test]
fn persistent_times_acknowledgements_flat_out_draining_and_at_a_rate() {
    let scenarios = [
        "persistent --messages 3000 --rounds 2",
        "persistent --messages 3000 --drain --prefetch 100",
        "persistent --messages 3000 --drain --pull --prefetch 10",
        "persistent --duration 50ms --rate 1000 --drain",
        "persistent --messages 5 --size 1000000",
    ];
    on_one_shard_and_three(&scenarios, &["acknowledged_per_second", "latency_p99_ns", "broker_cpu_per_message_ns"]);
}

#[test]
fn persistent_times_the_bare_disk_and_leaves_no_file() {
    let dir = TempDir::new().unwrap();
    let scenario = format!("persistent --in-flight 1 --duration 50ms --disk {}", dir.path().display());
    let report = run(&Broker::start(1).url, &scenario, &["bare_sync_p50_ns", "latency_p50_ns"]);
    assert_eq!(report["settings"]["size"], 1024);
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

#[test]
fn queue_gives_each_message_to_one_worker() {
    let scenarios = ["queue --messages 10000 --subscribers 5", "queue --messages 3000 --persistent --prefetch 10"];
    on_one_shard_and_three(&scenarios, &["deliveries_per_second", "latency_p50_ns"]);
}

#[test]
fn backlog_fills_and_drains() {
    let figures = ["fill_per_second", "memory_per_message_bytes", "drain_per_second"];
    on_one_shard_and_three(&["backlog --messages 20000 --name twice --rounds 2"], &figures);
}

#[test]
fn a_stream_is_replayed_in_both_protocols_and_a_bucket_is_put_and_got() {
    for broker in [1, 3].map(Broker::start) {
        for url in [&broker.url, &broker.nats_url] {
            run(url, "replay --messages 5000 --batch 300", &["fill_per_second", "deliveries_per_second"]);
        }
        run(&broker.nats_url, "key-value --messages 1000 --keys 30", &["puts_per_second", "gets_per_second"]);
        assert!(failure(&format!("replay --server {}", broker.amqp_url)).contains("uses JetStream's API"));
    }
}

#[test]
fn a_backlog_is_checked_across_a_restart() {
    for shards in [1, 3] {
        let dir = TempDir::new().unwrap();
        let start = || Broker::start_in(dir.path(), shards, "");
        run(&start().url, "backlog --fill-only --name a --messages 5000", &["fill_per_second"]);

        let broker = start();
        let error = |options| failure(&format!("backlog --name a {options} --server {}", broker.url));
        assert!(error("--fill-only").contains("already"));
        assert!(error("--drain-only --messages 5001").contains("holds 5000 messages"));
        run(&broker.url, "backlog --drain-only --name a --messages 5000", &["drain_per_second", "memory_bytes"]);
        assert_is_removed(&broker.url, "a");
    }
}

#[test]
fn an_amqp_queue_of_either_type_is_kept_across_a_restart_and_then_deleted() {
    for queue_type in ["quorum", "classic"] {
        let dir = TempDir::new().unwrap();
        let start = || Broker::start_in(dir.path(), 3, "");
        let backlog = format!("backlog --name a --messages 5000 --queue-type {queue_type}");
        run(&start().amqp_url, &format!("{backlog} --fill-only"), &["fill_per_second"]);

        let broker = start();
        run(&broker.amqp_url, &format!("{backlog} --drain-only"), &["drain_per_second"]);
        assert_is_removed(&broker.amqp_url, "a");
    }
}

#[test]
fn a_refusal_fails_the_run_and_its_backlog_is_removed() {
    let dir = TempDir::new().unwrap();
    let broker = Broker::start_in(dir.path(), 1, r#"policy = [{ subjects = "kept", max_messages = 100 }]"#);
    for scenario in ["persistent", "backlog --name a"] {
        assert!(failure(&format!("{scenario} --server {}", broker.url)).contains("(backlog-full)"));
    }
    assert_is_removed(&broker.url, "a");
}

#[test]
fn messages_that_a_backlog_drops_fail_the_run() {
    let dir = TempDir::new().unwrap();
    let config = r#"policy = [{ subjects = "kept", max_messages = 100, overflow = "drop-oldest" }]"#;
    let broker = Broker::start_in(dir.path(), 1, config);
    assert!(failure(&format!("persistent --warm-up 0s --messages 500 --server {}", broker.url)).contains("lost"));
}
