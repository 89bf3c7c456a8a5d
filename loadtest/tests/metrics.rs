//! The broker's counters against what the load generator sent and received.

#[path = "common/broker.rs"]
mod broker;
#[expect(dead_code, reason = "no run here is meant to fail")]
mod common;

use std::io::{self, Write};
use std::net::TcpStream;

use broker::Broker;
use common::loadtest;

const SIZE: u64 = 100;

/// Returns the counts of messages and bytes in, of messages and bytes out, and of all messages that were lost or
/// refused.
fn counters(broker: &Broker) -> [u64; 5] {
    let mut stream = TcpStream::connect(&broker.http).unwrap();
    write!(stream, "GET /metrics HTTP/1.1\r\nHost: {}\r\nConnection: close\r\n\r\n", broker.http).unwrap();
    let reply = io::read_to_string(stream).unwrap();
    let sum = |name: &str| {
        let series = reply.lines().filter(|line| line.starts_with(&format!("corecast_{name}_total")));
        let values = series.map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap());
        values.reduce(|sum, value| sum + value).unwrap_or_else(|| panic!("no {name} in {reply}"))
    };
    let lost = ["dropped_messages", "dead_messages", "refused_messages"].map(sum).iter().sum();
    [sum("received_messages"), sum("received_bytes"), sum("delivered_messages"), sum("delivered_bytes"), lost]
}

/// The generator fails unless each subscriber gets exactly its messages, so success says what was received.
#[track_caller]
fn assert_counted(broker: &Broker, url: &str, scenario: &str, sent: u64, received: u64) {
    let before = counters(broker);
    let output =
        loadtest(&format!("{scenario} --messages {sent} --size {SIZE} --warm-up 0s --timeout 60s --server {url}"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let added = Vec::from_iter(counters(broker).iter().zip(before).map(|(after, before)| after - before));
    assert_eq!(added, [sent, sent * SIZE, received, received * SIZE, 0], "{scenario} at {url}");
}

#[test]
fn the_counters_agree_exactly_with_a_run_in_each_protocol() {
    for broker in [1, 3].map(Broker::start) {
        for url in [&broker.url, &broker.nats_url, &broker.amqp_url] {
            assert_counted(&broker, url, "one-to-one", 5000, 5000);
            assert_counted(&broker, url, "fan-out --subscribers 7 --publishers 3 --window 500", 3000, 21_000);
        }
        for url in [&broker.url, &broker.amqp_url] {
            assert_counted(&broker, url, "queue --persistent", 2000, 2000);
        }
    }
}
