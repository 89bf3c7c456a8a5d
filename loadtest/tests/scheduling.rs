//! The scenarios with scheduled messages and order keys, briefly, against the real broker.

#[path = "common/broker.rs"]
#[allow(dead_code, reason = "these scenarios speak only the native protocol")]
mod broker;
mod common;

use broker::Broker;
use common::{failure, loadtest};
use serde_json::Value;
use tempfile::TempDir;

/// Runs a scenario, and checks that each of the `figures` is above zero.
fn run(broker: &Broker, scenario: &str, figures: &[&str]) {
    let output = loadtest(&format!("{scenario} --server {} --timeout 60s --json", broker.url));
    assert!(output.status.success(), "{scenario}: {}", String::from_utf8_lossy(&output.stderr));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    for figure in figures {
        let median = report["servers"][0]["figures"][figure]["median"].as_f64();
        assert!(median > Some(0.0), "no {figure} in {report:#}");
    }
}

#[test]
fn scheduled_times_the_messages_and_another_client() {
    let broker = Broker::start(3);
    let scenario = "scheduled --messages 500 --rate 10000 --shuffle --lead 1s --probe --duration 20ms";
    run(&broker, scenario, &["late_p99_ns", "probe_max_ns", "probe_alone_max_ns"]);
    assert!(failure(&format!("scheduled --messages 500 --lead 1ns --server {}", broker.url)).contains("raise --lead"));
}

#[test]
fn scheduled_messages_are_checked_across_a_restart() {
    let (dir, scenario) =
        (TempDir::new().unwrap(), "scheduled --messages 500 --at-once --persistent --name a --lead 2s");
    run(&Broker::start_in(dir.path(), 1, ""), &format!("{scenario} --fill-only"), &["fill_per_second"]);
    run(&Broker::start_in(dir.path(), 1, ""), &format!("{scenario} --drain-only"), &["memory_bytes", "late_max_ns"]);
}

#[test]
fn keyed_drains_without_keys_with_them_and_past_a_stuck_one() {
    let broker = Broker::start(3);
    for options in ["--keys 0", "--keys 50 --stuck 20", "--keys 500 --stuck 20 --leave-stuck --persistent"] {
        run(&broker, &format!("keyed --messages 1000 --subscribers 5 {options}"), &["drain_per_second"]);
    }
}
