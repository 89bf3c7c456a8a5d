//! A file system that is really full.
//!
//! Each test runs itself again in a mount namespace of its own, with a small tmpfs for its temporary files. To try
//! another kind of file system, mount an empty one of 16 to 32 MiB, and run with `--test-threads 1`,
//! `CORECAST_SMALL_DISK=1` and `TMPDIR` set to it.

use std::io::{self, Write};
use std::process::Command;
use std::{env, thread};

use corecast::client::{Client, ErrorCode, FlushError, StoreError, SubscribeError};
use serde_json::json;
use tempfile::{NamedTempFile, TempDir};

use crate::clients::*;
use crate::harness::BAD_SETTINGS;
use crate::http::Api;
use crate::tool::Tool;

const FAMILIES: [&str; 4] = ["a", "b", "c", "d"];

pub fn on_small_disk(test: impl FnOnce()) {
    if env::var_os("CORECAST_SMALL_DISK").is_some() {
        return test();
    }
    let (dir, name) = (TempDir::new().unwrap(), thread::current().name().unwrap().to_owned());
    let mounted = |flags: &str| {
        let mut command = Command::new("unshare");
        command.args(flags.split(' ')).env("TMPDIR", dir.path()).env("CORECAST_SMALL_DISK", "1");
        command.args(["sh", "-c", r#"mount -t tmpfs -o size=16m tmpfs "$TMPDIR" && exec "$@""#, "sh"]);
        command
    };
    let works = |flags: &&str| mounted(flags).arg("true").output().is_ok_and(|output| output.status.success());
    let Some(flags) = ["--mount", "--user --map-root-user --mount"].into_iter().find(works) else {
        // Unlike `eprintln!`, this is not captured.
        let notice = format!("\n*** NOT RUN: {name} needs root or user namespaces, to mount a tmpfs ***\n");
        return io::stderr().write_all(notice.as_bytes()).unwrap();
    };
    let output = mounted(flags).arg(env::current_exe().unwrap()).args(["--exact", &name]).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}{}", String::from_utf8_lossy(&output.stderr));
}

/// Publishes to each family until it is refused, and gives what was stored. Every `pin`th message is to `*.pin`.
async fn fill(client: &Client, pin: usize) -> Vec<String> {
    let (mut stored, mut open, mut number) = (Vec::new(), FAMILIES.to_vec(), 0);
    while !open.is_empty() {
        let mut receipts = Vec::new();
        for family in open.repeat(25) {
            let word = if (number / FAMILIES.len()).is_multiple_of(pin) { "pin" } else { "rest" };
            let (subject, payload) = (format!("{family}.{word}"), format!("{family} {number:02000} {word}"));
            receipts.push((family, client.publish(&subject, &payload).persistent().send().await.unwrap(), payload));
            number += 1;
        }
        for (family, receipt, payload) in receipts {
            match receipt.await {
                Ok(_) => stored.push(payload),
                Err(StoreError::Refused(refused)) if refused.code == ErrorCode::DISK_FULL => {
                    assert!(refused.text.contains("disk is full"));
                    open.retain(|&it| it != family);
                }
                Err(other) => panic!("{other}"),
            }
        }
    }
    assert!(matches!(client.flush().await, Err(FlushError::Refused(_))));
    assert!(stored.len() > 2000, "only {} messages fit", stored.len());
    by_family(stored)
}

fn by_family(mut payloads: Vec<String>) -> Vec<String> {
    payloads.sort_by_key(|payload| payload.as_bytes()[0]);
    payloads
}

/// Takes all the space that is left, until it is dropped.
pub fn ballast() -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    let error = std::iter::repeat_with(|| file.write_all(&[1; 4096])).find_map(Result::err).unwrap();
    assert_eq!(error.kind(), io::ErrorKind::StorageFull);
    file
}

async fn await_publishing(client: &Client) {
    for family in FAMILIES {
        let publish = async || client.publish(family, &[b'x'; 2000]).persistent().await.is_ok();
        eventually("publishing resumes", publish).await;
    }
    // It tells of the refusals too.
    _ = client.flush().await;
}

#[test]
fn publishers_are_refused_and_restarting_and_consuming_work() {
    on_small_disk(|| {
        with_brokers("", async |broker, client| {
            declare(&client, "d", "*").await;
            let stored = fill(&client, 1).await;
            let _ballast = ballast();
            Tool::start(broker, "pub a --persistent").feed("x".repeat(1 << 20)).fails_with("disk is full");
            let mut online = client.subscribe("a").exact().await.unwrap();
            client.publish("a", "transient").await.unwrap();
            assert_eq!(consume(&mut online, 1).await, ["transient"]);
            drop((online, client));

            broker.restart();
            broker.stop();
            let client = restart(broker).await;
            assert!(by_family(drain(&client, "d", "*").await) == stored);
            await_publishing(&client).await;
            assert_eq!(held(&restart(broker).await, "d").await, FAMILIES.len());
        })
    });
}

#[test]
fn deleting_a_durable_works_and_publishing_resumes() {
    on_small_disk(|| {
        with_brokers("", async |broker, client| {
            declare(&client, "d", "*").await;
            fill(&client, 1).await;
            let _ballast = ballast();
            client.delete_durable("d").await.unwrap();
            await_publishing(&client).await;
            assert_eq!(restart(broker).await.durables().await.unwrap(), []);
        })
    });
}

#[test]
fn an_absent_durable_with_a_message_in_every_segment_does_not_keep_the_disk_full() {
    on_small_disk(|| {
        with_brokers("", async |broker, client| {
            declare(&client, "d", "*").await;
            declare(&client, "absent", "*.pin").await;
            let mut stored = fill(&client, 10).await;
            let _ballast = ballast();
            assert!(by_family(drain(&client, "d", "*").await) == stored);
            await_publishing(&client).await;
            stored.retain(|payload| payload.ends_with("pin"));
            assert!(by_family(drain(&restart(broker).await, "absent", "*.pin").await) == stored);
        })
    });
}

#[test]
fn a_consumer_that_flushes_each_acknowledgement_is_not_stuck_behind_an_absent_durable() {
    on_small_disk(|| {
        with_broker(1, "", async |_, client| {
            declare(&client, "d", "*").await;
            declare(&client, "absent", "*").await;
            fill(&client, 1).await;
            let _ballast = ballast();
            let mut subscription = client.subscribe("*").durable("d").prefetch(1).await.unwrap();
            for _ in 0..500 {
                consume(&mut subscription, 1).await;
                client.flush().await.unwrap();
            }
            client.delete_durable("absent").await.unwrap();
        })
    });
}

#[test]
fn a_disk_that_something_else_filled_refuses_until_that_is_gone() {
    on_small_disk(|| {
        with_brokers("", async |_, client| {
            let ballast = ballast();
            assert_eq!(refusal_code(client.publish("a", "a").queue().persistent().await), ErrorCode::DISK_FULL);
            let durable = client.subscribe("a").durable("d").await;
            assert!(matches!(durable, Err(SubscribeError::Refused(it)) if it.code == ErrorCode::DISK_FULL));
            drop(ballast);
            await_publishing(&client).await;
        })
    });
}

#[test]
fn moving_to_other_shards_without_room_changes_nothing() {
    on_small_disk(|| {
        with_broker(1, "", async |broker, client| {
            declare(&client, "d", "*").await;
            let stored = fill(&client, 1).await;
            broker.reconfigure(2, "");
            assert!(broker.refusal(BAD_SETTINGS).contains("the data is unchanged"));
            broker.reconfigure(1, "");
            assert!(by_family(drain(&restart(broker).await, "d", "*").await) == stored);
        })
    });
}

#[test]
fn a_user_can_be_disabled_for_good() {
    on_small_disk(|| {
        with_brokers("", async |broker, client| {
            let api = Api::of(broker);
            api.add_user(json!({ "name": "ann", "password": "secret" }));
            declare(&client, "d", "*").await;
            fill(&client, 1).await;
            let _ballast = ballast();
            api.change_user("ann", json!({ "disabled": true }));
            broker.restart();
            assert_eq!(api.get("/api/users/ann").ok()["disabled"], true);
        })
    });
}
