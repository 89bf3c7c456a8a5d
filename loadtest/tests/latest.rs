//! `slow` and `late-join`, briefly, against the real broker.

#[path = "common/broker.rs"]
mod broker;
mod common;

use broker::Broker;
use common::{failure, loadtest};
use serde_json::Value;
use tempfile::TempDir;

/// Calls `test` with a broker of 1 shard, and with one of 3.
fn on_one_shard_and_three(limits: &str, test: impl Fn(&Broker)) {
    for shards in [1, 3] {
        let dir = TempDir::new().unwrap();
        test(&Broker::start_in(dir.path(), shards, &format!("[limits]\n{limits}")));
    }
}

/// Runs a scenario, and returns a way to look its figures up.
fn figures(scenario: &str, url: &str) -> impl Fn(&str) -> f64 + use<> {
    let output = loadtest(&format!("{scenario} --server {url} --warm-up 50ms --timeout 60s --json"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    move |key| report["servers"][0]["figures"][key]["median"].as_f64().unwrap_or_else(|| panic!("no {key}: {report:#}"))
}

#[test]
fn slow_readers_are_stale_but_end_on_the_current_values() {
    for broker in [1, 3].map(Broker::start) {
        for url in [&broker.url, &broker.nats_url] {
            // With no healthy subscribers there may be few subjects, so that many messages are replaced.
            let scenario = "slow --subscribers 0 --slow 3 --read-rate 20000 --subjects 70 --size 1000 --duration 300ms";
            let figure = figures(scenario, url);
            assert_eq!((figure("slow_current"), figure("slow_closed")), (3.0, 0.0));
            assert!(figure("staleness_max_ns") > 50e6);
        }
    }
}

#[test]
fn healthy_subscribers_are_measured_before_and_with_stalled_ones() {
    for broker in [1, 3].map(Broker::start) {
        for url in [&broker.url, &broker.nats_url] {
            let figure = figures("slow --subscribers 3 --slow 3 --subjects 10000 --duration 200ms", url);
            for key in
                ["before_latency_p99_ns", "with_slow_latency_p99_ns", "broker_cpu_per_healthy_ns", "peak_memory_bytes"]
            {
                assert!(figure(key) > 0.0, "{key}");
            }
            assert_eq!(figure("slow_closed"), 0.0);
        }
    }
}

#[test]
fn stalled_subscribers_outlast_the_heartbeat_timeout() {
    on_one_shard_and_three("heartbeat = \"300ms\"\ndrain_timeout = \"100ms\"", |broker| {
        assert_eq!(figures("slow --subscribers 0 --slow 2 --duration 1500ms", &broker.url)("slow_closed"), 0.0);
    });
}

#[test]
fn shedding_and_closing_are_figures_and_not_failures() {
    on_one_shard_and_three("outbox = \"64 KiB\"\ndrain_timeout = \"100ms\"", |broker| {
        let scenario = "slow --subscribers 0 --slow 2 --size 4000 --rate 2000 --duration 600ms";
        assert_eq!(figures(&format!("{scenario} --plain --read-rate 10000"), &broker.url)("slow_closed"), 0.0);
        // The feed has more `latest` messages than the outbox holds, none of which may be shed.
        assert_eq!(figures(scenario, &broker.url)("slow_closed"), 2.0);
    });
}

#[test]
fn a_late_joiner_catches_up_and_the_run_deletes_its_last_values() {
    // There is room for the values of a few rounds, but not of all.
    on_one_shard_and_three("last_values = \"8 MiB\"", |broker| {
        let figure =
            figures("late-join --subjects 2000 --size 1000 --rate 500 --duration 50ms --rounds 6", &broker.url);
        assert!(figure("catch_up_ns") > 0.0 && figure("live_messages") > 0.0);
    });
}

#[test]
fn a_late_joiner_fails_if_values_are_missing() {
    on_one_shard_and_three("last_values = \"64 KiB\"", |broker| {
        let error = failure(&format!("late-join --subjects 5000 --warm-up 0s --server {}", broker.url));
        assert!(error.contains("not 5000"), "{error}");
    });
}

#[test]
fn over_amqp_both_scenarios_fail_with_the_remedy() {
    let broker = Broker::start(1);
    for scenario in ["slow", "late-join"] {
        assert!(failure(&format!("{scenario} --server {}", broker.amqp_url)).contains("give a corecast://"));
    }
}
