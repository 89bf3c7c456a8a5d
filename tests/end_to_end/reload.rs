//! SIGHUP, and `serve --check`.

use std::fs;

use corecast::client::{ConnectError, ErrorCode};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::certificates::Authority;
use crate::clients::{connect, declare, enqueue, numbered, refusal_code, store, take, text, with_brokers};
use crate::harness::{Broker, corecast};
use crate::http::Api;
use crate::tls::with_secured;

fn reload(broker: &mut Broker, config: &str, line: &str) -> String {
    broker.reconfigure(1, config);
    broker.signal(Signal::HUP);
    broker.await_log(line)
}

#[test]
fn policies_and_limits_reach_open_connections_and_backlogs() {
    with_brokers("", async |broker, client| {
        let id = client.connection_id();
        declare(&client, "all", "a").await;
        store(&client, "a", ["1"]).await;
        reload(broker, "limits.max_payload = 9\n[[policy]]\nsubjects = 'a'\nmax_messages = 1", "reloaded");
        assert_eq!(refusal_code(client.publish("a", "2").persistent().await), ErrorCode::BACKLOG_FULL);
        assert_eq!(refusal_code(client.publish("b", "0123456789").persistent().await), ErrorCode::TOO_LARGE);
        reload(broker, "", "reloaded");
        store(&client, "a", ["0123456789"]).await;
        assert_eq!(client.connection_id(), id);
    });
}

#[test]
fn a_bad_file_changes_nothing_and_a_setting_that_needs_a_restart_is_named() {
    with_brokers("limits.max_payload = 9", async |broker, client| {
        let line = reload(
            broker,
            "limits.max_payload = 99\ntls = { certificate = 'none.pem', key = 'none.key' }",
            "not reloaded",
        );
        assert!(line.contains("none.pem"), "{line}");
        assert!(reload(broker, "limts.outbox = 1", "not reloaded").contains("did you mean \"limits\""));
        assert_eq!(connect(broker).await.max_payload(), 9);
        assert!(reload(broker, "storage.sync = '1s'", "only after a restart").contains("[storage]"));
        client.flush().await.unwrap();
    });
}

#[test]
fn the_log_level_changes() {
    with_brokers("log_level = 'error'", async |broker, _| {
        reload(broker, "log_level = 'info'", "reloaded");
        let client = connect(broker).await;
        assert!(broker.await_log(" connected").contains(&client.connection_id().unwrap().to_string()));
    });
}

#[test]
fn a_certificate_is_replaced_under_load_and_no_connection_notices() {
    with_secured("", async |secured| {
        let (publisher, subscriber, payloads) =
            (secured.connect().await, secured.connect().await, numbered(20_000, 100));
        let ids = [&publisher, &subscriber].map(|client| client.connection_id());
        let (mut subscription, new_ca) = (subscriber.subscribe("load").await.unwrap(), Authority::new());
        let identity = new_ca.issue(secured.broker.address.split(':').next().unwrap());
        secured.broker.reconfigure(1, &identity.config());
        for (number, payload) in payloads.iter().enumerate() {
            publisher.publish("load", payload).await.unwrap();
            if number == payloads.len() / 2 {
                secured.broker.signal(Signal::HUP);
            }
        }
        secured.broker.await_log("reloaded");
        assert_eq!(Vec::from_iter(take(&mut subscription, payloads.len()).await.iter().map(text)), payloads);
        publisher.flush().await.unwrap();
        assert_eq!([&publisher, &subscriber].map(|client| client.connection_id()), ids);

        assert!(matches!(secured.options().connect(&secured.url()).await, Err(ConnectError::Tls { .. })));
        secured.options().ca_file(&new_ca.file).connect(&secured.url()).await.unwrap();
    });
}

#[test]
fn check_judges_the_settings_and_their_files_and_starts_nothing() {
    let dir = TempDir::new().unwrap();
    let check = |config: &str| {
        fs::write(dir.path().join("c.toml"), config).unwrap();
        let output = corecast().current_dir(&dir).args(["serve", "--check", "--config", "c.toml"]).output().unwrap();
        (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };
    assert_eq!(check("[anonymous]\nread = 'public'"), (true, "the settings are valid\n".into()));
    for (config, cause) in [
        ("log_level = 'loud'", "log level"),
        ("nats = '127.0.0.1:7400'", "two listeners"),
        ("data_dir = 'c.toml'", "not a directory"),
        ("policy = [{ subjects = 'a', ack_timeout = '0s' }]", "at least 1ms"),
        ("[anonymous]\nread = 'a..b'", "line 2: anonymous.read: item \"a..b\""),
        ("tls = { certificate = 'none.pem', key = 'none.key' }", "none.pem"),
    ] {
        let (is_valid, text) = check(config);
        assert!(!is_valid && text.contains(cause), "{text}");
    }
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
}

#[test]
fn the_caches_grow_again_when_the_memory_budget_does() {
    with_brokers("", async |broker, client| {
        reload(broker, "limits.memory = '4 MiB'", "reloaded");
        reload(broker, "limits.memory = '1 GiB'", "reloaded");
        enqueue(&client, "jobs", numbered(500, 10_000)).await;
        assert_eq!(Api::of(broker).get("/api/overview").ok()["now"]["disk_bytes"], 0, "5 MB fit in the cache");
    });
}
