//! Damage to synced data: the broker refuses it, `check` names it, and `repair` saves the rest.

use std::fs;
use std::path::{Path, PathBuf};

use corecast::client::Client;

use crate::clients::*;
use crate::harness::{BAD_DATA, Broker};
use crate::tool::Tool;

const COUNT: usize = 300;

fn payloads() -> Vec<String> {
    numbered(COUNT, 1000)
}

/// Leaves the broker stopped, with several segments of messages for the durable `d`.
async fn fill(broker: &mut Broker, client: Client) {
    declare(&client, "d", "orders").await;
    store(&client, "orders", payloads()).await;
    client.close().await.unwrap();
    broker.stop();
}

fn contents(broker: &Broker) -> Vec<(PathBuf, Vec<u8>)> {
    broker.files().into_iter().map(|(path, _)| (path.clone(), fs::read(path).unwrap())).collect()
}

/// The last file that holds these bytes, and their offset. An earlier message and the next CRC may look the same.
fn find(broker: &Broker, wanted: &str) -> (PathBuf, usize) {
    let offset = |bytes: &[u8]| memchr::memmem::rfind(bytes, wanted.as_bytes());
    contents(broker).into_iter().rev().find_map(|(path, bytes)| Some((path, offset(&bytes)?))).unwrap()
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// Checks that `serve` and `check` name the damage and change nothing. Repairs it, and starts the broker.
async fn refuse_and_repair(broker: &mut Broker, path: &Path, what: &str) -> Client {
    let (before, name) = (contents(broker), path.file_name().unwrap().to_str().unwrap());
    let names_it = |line: &str| line.contains(name) && line.contains(what);
    let refusal = broker.refusal(BAD_DATA);
    assert!(names_it(&refusal) && refusal.contains("corecast repair"), "{refusal}");
    let check = Tool::start(broker, "check").finish();
    assert!(check.code == Some(BAD_DATA) && names_it(&check.stdout[0]), "{check:?}");
    assert!(contents(broker) == before, "the directory was changed");

    let repair = Tool::start(broker, "repair").finish();
    assert!(repair.code == Some(0) && repair.stdout == check.stdout, "{repair:?}");
    assert_eq!(Tool::start(broker, "check").finish().stderr, ["no damage"]);
    restart(broker).await
}

/// The numbers of the messages that `d` has lost. The rest must be in order, and ahead of a new one.
async fn lost(client: &Client) -> Vec<usize> {
    store(client, "orders", ["new"]).await;
    let mut saved = drain(client, "d", "orders").await;
    assert_eq!(saved.pop().unwrap(), "new");
    let saved = Vec::from_iter(saved.iter().map(|payload| payload.parse::<usize>().unwrap()));
    assert!(saved.is_sorted_by(|a, b| a < b), "{saved:?}");
    (0..COUNT).filter(|number| !saved.contains(number)).collect()
}

#[test]
fn a_whole_directory_is_reported_and_left_alone() {
    with_brokers(SMALL_SEGMENTS, async |broker, client| {
        client.publish("jobs", "a").queue().persistent().await.unwrap();
        fill(broker, client).await;
        let before = contents(broker);
        for command in ["check", "repair"] {
            let outcome = Tool::start(broker, command).finish();
            assert!(outcome.code == Some(0) && outcome.stderr[0].starts_with("no damage"), "{outcome:?}");
            assert_eq!(outcome.stdout[1..], ["durable \"d\": 300 messages", "queue \"jobs\": 1 messages"]);
        }
        assert!(contents(broker) == before);
    });
}

#[test]
fn a_flipped_bit_costs_one_message_even_in_the_last() {
    for victim in [COUNT / 2, COUNT - 1] {
        with_brokers(SMALL_SEGMENTS, async |broker, client| {
            fill(broker, client).await;
            let (path, offset) = find(broker, &payloads()[victim][900..]);
            edit(&path, |bytes| bytes[offset] ^= 4);
            assert_eq!(lost(&refuse_and_repair(broker, &path, "has a damaged record").await).await, [victim]);
        });
    }
}

#[test]
fn a_segment_that_is_cut_short_or_missing_costs_only_its_own_messages() {
    for what in ["is cut short", "is missing"] {
        with_brokers(SMALL_SEGMENTS, async |broker, client| {
            fill(broker, client).await;
            let (path, offset) = find(broker, &payloads()[COUNT / 2][900..]);
            match what {
                "is missing" => fs::remove_file(&path).unwrap(),
                _ => edit(&path, |bytes| bytes.truncate(offset)),
            }
            let lost = lost(&refuse_and_repair(broker, &path, what).await).await;
            assert!(lost.contains(&(COUNT / 2)) && lost[lost.len() - 1] - lost[0] <= 65, "{lost:?}");
        });
    }
}

#[test]
fn a_damaged_or_missing_manifest_or_state_costs_nothing() {
    for (file, what) in
        ["logs-1/000.manifest", "state"].into_iter().flat_map(|it| [(it, "is damaged"), (it, "is missing")])
    {
        with_brokers(SMALL_SEGMENTS, async |broker, client| {
            let old_id = client.connection_id().unwrap();
            fill(broker, client).await;
            let path = broker.data_dir().join(file);
            match what {
                "is missing" => fs::remove_file(&path).unwrap(),
                _ => edit(&path, |bytes| bytes.chunks_mut(4096).for_each(|half| half[20] ^= 1)),
            }
            let client = refuse_and_repair(broker, &path, what).await;
            assert!(client.connection_id().unwrap().0 >> 40 > old_id.0 >> 40);
            assert_eq!(lost(&client).await, [0; 0]);
        });
    }
}

#[test]
fn one_damaged_half_of_a_manifest_or_state_needs_no_repair() {
    with_brokers(SMALL_SEGMENTS, async |broker, client| {
        fill(broker, client).await;
        edit(&broker.data_dir().join("state"), |bytes| bytes[20] ^= 1);
        edit(&broker.data_dir().join("logs-1/000.manifest"), |bytes| bytes[4096 + 20] ^= 1);
        assert_eq!(lost(&restart(broker).await).await, [0; 0]);
    });
}

#[test]
fn messages_whose_durable_has_lost_its_record_get_a_new_one() {
    with_brokers(SMALL_SEGMENTS, async |broker, client| {
        fill(broker, client).await;
        let (path, offset) = find(broker, "guest");
        edit(&path, |bytes| bytes[offset] ^= 1);
        let client = refuse_and_repair(broker, &path, "has a damaged record").await;
        assert!(drain(&client, "recovered-1", "*._RECOVERED").await == payloads());
    });
}

#[test]
fn repair_keeps_the_configured_segment_size() {
    with_broker(1, SMALL_SEGMENTS, async |broker, client| {
        fill(broker, client).await;
        fs::remove_file(broker.data_dir().join("state")).unwrap();
        let config = broker.data_dir().with_file_name("corecast.toml");
        assert_eq!(Tool::start(broker, &format!("repair --config {}", config.display())).finish().code, Some(0));
        assert_eq!(broker.files().iter().map(|(_, len)| *len).max(), Some(64 * 1024));
    });
}
