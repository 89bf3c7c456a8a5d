//! INFO, and the text of each -ERR, by which NATS clients decide whether to stay, reconnect or give up.

use std::io::{BufRead, BufReader};

use serde_json::{Value, json};

use crate::clients::*;
use crate::harness::{Broker, shard_counts};
use crate::http::Api;
use crate::nats::Telnet;
use crate::tls::{NEVER_PLAIN, Secured, open};

fn info(line: &str) -> Value {
    serde_json::from_str(line.strip_prefix("INFO ").unwrap()).unwrap()
}

#[test]
fn info_gives_the_compatible_version_and_corecasts_own_beside_it() {
    with_brokers("", async |broker, _| {
        assert!(async_nats::connect(&broker.nats).await.unwrap().is_server_compatible(2, 10, 0));
        let info = info(&BufReader::new(open(&broker.nats)).lines().next().unwrap().unwrap());
        assert_eq!([&info["server_name"], &info["corecast_version"]], ["corecast", env!("CARGO_PKG_VERSION")]);
    });
}

#[test]
fn a_client_beyond_the_connection_limit_gets_the_real_info() {
    for shards in shard_counts() {
        let secured = Secured::start(shards, &format!("{NEVER_PLAIN}limits.connections = 1\n"));
        let mut admitted = BufReader::new(open(&secured.broker.nats)).lines();
        let usual = info(&admitted.next().unwrap().unwrap());
        let said = Vec::from_iter(BufReader::new(open(&secured.broker.nats)).lines().map(Result::unwrap));
        assert_eq!(said[1..], ["-ERR 'maximum connections exceeded'"]);
        let mut turned_away = info(&said[0]);
        for key in ["client_id", "server_id"] {
            turned_away[key] = usual[key].clone();
        }
        assert_eq!((&turned_away, &usual["tls_required"]), (&usual, &json!(true)));
    }
}

#[test]
fn a_forbidden_subscription_is_named_with_its_queue_group() {
    with_brokers("", async |broker, _| {
        let api = Api::of(broker).add_administrator();
        api.add_user(json!({ "name": "ann", "password": "open-sesame", "read": "orders" }));
        let mut ann = Telnet::log_in(broker, "ann", "open-sesame");
        let refusal =
            |subject| format!(r#"-ERR 'Permissions Violation for Subscription to "{subject}" using queue "q": "#);
        let answer = ann.ask("SUB it's,secret.> q 1");
        assert!(answer.starts_with(&refusal("it's,secret.>")), "{answer}");

        assert_eq!(ann.ask("SUB orders.a,b.> q 2"), "");
        api.change_user("ann", json!({ "read": "-" }));
        let answer = ann.line();
        assert!(answer.starts_with(&refusal("orders.a,b.>")), "{answer}");
    });
}

#[test]
fn what_nats_server_would_take_is_refused_with_the_error_that_clients_survive() {
    let broker = Broker::with_config(1, "limits.subscriptions = 1");
    let mut client = Telnet::connect(&broker);
    client.ask(r#"CONNECT {"pedantic":false}"#);
    for (lines, what, cause) in [
        ("PUB a..b 0|", r#"Publish to "a..b""#, "empty word"),
        ("PUB $CH.abcde 0|", r#"Publish to "$CH.abcde""#, "not 4 bytes"),
        ("HPUB a 2 2|hi", r#"Publish to "a""#, "must start with NATS/1.0"),
        ("HPUB a 30 30|NATS/1.0|Corecast-QoS: 10||", r#"Publish to "a""#, "a number from 0 to 9"),
        ("SUB $CH.abcde 1", r#"Subscription to "$CH.abcde""#, "abcde"),
        (&format!("SUB a {} 1", "q".repeat(256)), r#"Subscription to "a" using queue "qq"#, "1 to 255 bytes"),
    ] {
        let answer = client.ask(lines);
        assert!(answer.starts_with(&format!("-ERR 'Permissions Violation for {what}")), "{answer}");
        assert!(answer.contains(cause), "{answer}");
    }
    let answer = client.ask("SUB a 1|SUB b 2");
    assert!(
        answer.starts_with(r#"-ERR 'maximum subscriptions exceeded: Permissions Violation for Subscription to "b""#)
    );
}

#[test]
fn a_connected_client_with_wrong_arguments_is_closed_in_silence_so_that_it_reconnects() {
    let broker = Broker::start(1);
    let mut client = Telnet::connect(&broker);
    client.send("PUB a subject with blanks 0\r\n\r\n");
    assert_eq!(client.until_closed(), "");
    broker.await_log("do not fit their command");
}

#[test]
fn a_slow_subscriber_is_closed_without_an_error_so_that_it_reconnects() {
    with_brokers("limits.outbox = \"64 KiB\"", async |broker, client| {
        let mut slow = Telnet::connect(broker);
        slow.ask("SUB a 1");
        for payload in numbered(2000, 10_000) {
            client.publish("a", &payload).qos(9).await.unwrap();
        }
        client.flush().await.unwrap();
        broker.await_log("slow-consumer");
        let said = slow.until_closed();
        assert!(said.starts_with("HMSG a 1 ") && !said.contains("-ERR"));
    });
}
