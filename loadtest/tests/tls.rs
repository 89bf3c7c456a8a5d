//! TLS, WebSocket and UDP against the real broker, and logins against a listener that only listens.

#[path = "common/broker.rs"]
mod broker;
#[path = "../../tests/end_to_end/certificates.rs"]
mod certificates;
mod common;

use std::io::{Read, Write};
use std::net::TcpListener;
use std::thread;

use broker::Broker;
use certificates::Authority;
use common::{failure, loadtest};
use serde_json::Value;
use tempfile::TempDir;

fn over_tls(broker: &Broker) -> [String; 3] {
    [
        broker.url.replace("corecast:", "corecast+tls:"),
        broker.nats_url.replace("nats:", "tls:"),
        broker.amqp_url.replace("amqp:", "amqps:"),
    ]
}

#[test]
fn scenarios_run_over_tls_in_every_protocol() {
    let (ca, dir) = (Authority::new(), TempDir::new().unwrap());
    let broker = Broker::start_in(dir.path(), 2, &(ca.issue("127.0.0.1").config() + "tls.plain = \"never\""));
    let urls = over_tls(&broker);
    for (scenario, urls) in [
        ("fan-out --subscribers 3 --messages 5000", &urls[..]),
        ("one-to-one --size 3000000 --messages 5", &urls),
        ("idle --connections 50 --duration 50ms", &urls),
        ("slow --subscribers 2 --slow 2 --read-rate 100 --subjects 10 --duration 100ms", &urls[..2]),
        ("persistent --messages 1000 --drain", &urls[..1]),
    ] {
        let (servers, ca) = (urls.join(" --server "), ca.file.display());
        let output = loadtest(&format!("{scenario} --server {servers} --ca {ca} --warm-up 20ms --timeout 60s --json"));
        assert!(output.status.success(), "{scenario}: {}", String::from_utf8_lossy(&output.stderr));
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(report["servers"][urls.len() - 1]["pid"], broker.process.id());
    }

    assert!(failure(&format!("one-to-one --server {}", broker.nats_url)).contains("use tls://"));
    let other = Authority::new();
    assert!(failure(&format!("one-to-one --server {} --ca {}", urls[0], other.file.display())).contains("--ca"));
}

#[test]
fn scenarios_run_over_udp_and_a_lossy_run_counts_its_losses() {
    let dir = TempDir::new().unwrap();
    let broker = Broker::start_in(dir.path(), 2, "udp = '127.0.0.1:0'");
    let server = format!("--server corecast+udp://{} --warm-up 20ms --timeout 60s", broker.udp.as_ref().unwrap());
    for scenario in [
        "fan-out --subscribers 3 --messages 2000",
        "one-to-one --size 1000000 --messages 3",
        "one-to-one --lossy --messages 20000",
        "latency --lossy --rate 1000 --messages 50",
    ] {
        let output = loadtest(&format!("{scenario} {server}"));
        assert!(output.status.success(), "{scenario}: {}", String::from_utf8_lossy(&output.stderr));
        assert_eq!(String::from_utf8_lossy(&output.stdout).contains("deliveries lost"), scenario.contains("lossy"));
    }
    assert!(failure(&format!("queue --lossy {server}")).contains("leave it out"));
}

#[test]
fn scenarios_run_over_websocket_with_and_without_tls() {
    let (ca, dir) = (Authority::new(), TempDir::new().unwrap());
    let config = "websocket = '127.0.0.1:0'\nanonymous = { read = '*', write = '*' }";
    let broker = Broker::start_in(dir.path(), 2, &(ca.issue("127.0.0.1").config() + config));
    let address = broker.websocket.as_ref().unwrap();
    let servers = ["corecast+ws", "corecast+wss", "ws", "wss"].map(|scheme| format!("--server {scheme}://{address}"));
    for scenario in [
        "fan-out --subscribers 3 --messages 2000",
        "one-to-one --size 1000000 --messages 3",
        "slow --subscribers 2 --slow 2 --read-rate 100 --subjects 10 --duration 100ms",
    ] {
        let (servers, ca) = (servers.join(" "), ca.file.display());
        let output = loadtest(&format!("{scenario} {servers} --ca {ca} --warm-up 20ms --timeout 60s"));
        assert!(output.status.success(), "{scenario}: {}", String::from_utf8_lossy(&output.stderr));
    }
    let wrong_port = broker.nats_url.replace("nats:", "ws:");
    assert!(failure(&format!("one-to-one --server {wrong_port}")).contains("--websocket"));
}

#[test]
fn a_server_without_tls_fails_with_the_remedy() {
    let (ca, broker) = (Authority::new(), Broker::start(1));
    for (url, remedy) in over_tls(&broker).iter().zip(["has TLS", "use nats://", "has TLS"]) {
        assert!(failure(&format!("one-to-one --server {url} --ca {}", ca.file.display())).contains(remedy));
    }
}

#[test]
fn a_urls_user_and_password_are_sent_and_not_shown() {
    for (scheme, greeting) in [("corecast", ""), ("nats", "INFO {\"version\":\"1\",\"max_payload\":9999}\r\n")] {
        for scenario in ["one-to-one", "persistent"] {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let address = listener.local_addr().unwrap();
            let heard = thread::spawn(move || {
                // The first connection only looks whether the server is there.
                let (mut stream, mut bytes) = (listener.incoming().nth(1).unwrap().unwrap(), Vec::new());
                stream.write_all(greeting.as_bytes()).unwrap();
                _ = stream.read_to_end(&mut bytes);
                String::from_utf8_lossy(&bytes).into_owned()
            });
            let error = failure(&format!("{scenario} --server {scheme}://alice:se%2Fcret@{address} --timeout 300ms"));
            let heard = heard.join().unwrap();
            assert!(heard.contains("alice") && heard.contains("se/cret"), "{scheme} {scenario}: {heard:?}");
            assert!(!error.contains("cret"), "{error}");
        }
    }
}
