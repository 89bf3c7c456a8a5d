//! Plans, the relay, and the scenarios that only plans use.

#[path = "common/broker.rs"]
mod broker;
mod common;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use broker::Broker;
use common::{LOADTEST, failure, loadtest};

const PLANS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/plans");
const BRIEFLY: &str = "--rounds 2 --duration 30ms --warm-up 0s";

struct Relay(Child);

impl Drop for Relay {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn stdout(line: &str) -> String {
    let output = loadtest(line);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_plan_compares_a_broker_with_the_relay_in_a_table_and_a_chart() {
    let (broker, dir) = (Broker::start(1), tempfile::tempdir().unwrap());
    let mut command = Command::new(LOADTEST);
    let mut relay = Relay(command.args(["relay", "--listen", "127.0.0.1:0"]).stderr(Stdio::piped()).spawn().unwrap());
    let ready = BufReader::new(relay.0.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let servers =
        format!("--server native={} --server {}", broker.url, ready.replace("ready relay=", "relay=relay://"));

    let chart = dir.path().join("chart.svg");
    let rows = format!("--row native --row latency --chart {}", chart.display());
    let table = stdout(&format!("compare {PLANS}/peers.toml {servers} {rows} {BRIEFLY}"));

    assert_eq!(table.matches("| bare relay |").count(), 5, "{table}");
    let chart = std::fs::read_to_string(chart).unwrap();
    assert_eq!((chart.matches(">bare relay<").count(), chart.matches("<polyline").count()), (2, 2));
}

#[test]
fn only_the_shards_on_a_messages_path_work_for_it() {
    let broker = Broker::start(4);
    let json = stdout(&format!("hops --server {} --json --window 100 --duration 200ms --warm-up 50ms", broker.url));
    let json: serde_json::Value = serde_json::from_str(&json).unwrap();
    let cost = |part| json["servers"][0]["figures"][format!("{part}_cpu_ns")]["median"].as_f64().unwrap();
    assert!(["ingress", "owner", "egress"].into_iter().all(|part| cost(part) > cost("idle_shards")), "{json}");
}

#[test]
fn subjects_reach_subscriptions_by_name_in_every_protocol() {
    let broker = Broker::start(2);
    let servers = format!("--server {} --server {} --server {}", broker.url, broker.nats_url, broker.amqp_url);
    let table = stdout(&format!(
        "wildcards --subjects 30 --subscribers 4 --subscriptions 50 --messages 500 --warm-up 0s {servers}"
    ));
    assert!(table.contains("50 subscriptions") && table.contains("No message was lost"), "{table}");
}

#[test]
fn the_families_row_measures_a_broker_that_keeps_the_publishers_order() {
    let broker = Broker::start(1);
    let servers = format!("--server nats-unpinned={0} --server nats-server-unpinned={0}", broker.nats_url);
    let table = stdout(&format!("compare {PLANS}/peers.toml {servers} --row families {BRIEFLY}"));
    assert!(table.contains("16 families") && table.matches("| nats-server |").count() == 2, "{table}");
}

#[test]
fn a_row_or_a_plan_that_is_not_there_is_refused_by_name() {
    assert!(failure(&format!("compare {PLANS}/scaling.toml --row hop")).contains("choose from hops, "));
    assert!(failure(&format!("compare {PLANS}/../Cargo.toml")).contains("unknown field"));
}
