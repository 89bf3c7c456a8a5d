//! A data directory of format 1, which every later build must open whole. Never make it again; add another.
//!
//! It is stored without the zeros at the ends of its files' blocks: each file is a run of `length u16 | bytes`, one
//! for each block of 4,096 bytes.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use crate::clients::*;
use crate::harness::{Broker, files_in};
use crate::tool::Tool;

pub const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");
const BLOCK: usize = 4096;
const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
pub const CONFIG: &str = r#"
    storage = { segment = "64 KiB", id_window = "36500d" }
    family.ais.spread = 2
    policy = [{ subjects = "jobs", max_messages = 3 }]
"#;
const CELLS: [&str; 4] = ["ais.a", "ais.b", "ais.c", "ais.d"];

fn unpack(mut packed: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let Some((len, rest)) = packed.split_first_chunk() {
        let block;
        (block, packed) = rest.split_at(u16::from_le_bytes(*len).into());
        bytes.extend(block.iter().chain(&[0; BLOCK]).take(BLOCK));
    }
    bytes
}

fn convert(from: &Path, to: &Path, change: fn(&[u8]) -> Vec<u8>) {
    for (path, _) in files_in(from) {
        let copy = to.join(path.strip_prefix(from).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::write(copy, change(&fs::read(path).unwrap())).unwrap();
    }
}

/// The kinds of record in a directory's segments, read as `docs/storage.md` says.
pub fn record_kinds(broker: &Broker) -> BTreeSet<u8> {
    let segments = broker.files().into_iter().filter(|(path, _)| path.extension().is_some_and(|it| it == "segment"));
    let bytes = Vec::from_iter(segments.flat_map(|(path, _)| fs::read(path).unwrap()));
    let number = |at: usize| u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap()) as usize;
    let mut kinds = BTreeSet::new();
    for group in (0..bytes.len()).step_by(BLOCK).filter(|&at| bytes[at..].starts_with(b"CCL\x01")) {
        let mut record = group + 40;
        while record < group + number(group + 32) {
            kinds.insert(bytes[record + 8]);
            record += 8 + number(record + 4);
        }
    }
    kinds
}

/// Kills the broker, and puts a stored directory in the place of its own.
pub fn replace_data(broker: &mut Broker, stored: &str) {
    broker.kill();
    fs::remove_dir_all(broker.data_dir()).unwrap();
    convert(Path::new(stored), &broker.data_dir(), unpack);
}

fn large() -> String {
    format!("start{}end", "\0".repeat(70_000))
}

#[test]
fn format_1_opens_whole_on_its_own_shards_and_on_others() {
    for shards in [2, 1, 3] {
        with_broker(shards, CONFIG, async |broker, client| {
            drop(client);
            replace_data(broker, STORED);
            assert_eq!(record_kinds(broker), (1..=8).collect());
            let report = Tool::start(broker, "check").finish();
            let expected = [
                "shards: 2",
                "durable \"cells\": 8 messages",
                "durable \"empty\": 0 messages",
                "durable \"帳單\": 2 messages",
                "queue \"jobs\": 3 messages",
            ];
            assert_eq!((report.code, report.stdout), (Some(0), expected.map(String::from).into()));

            let client = restart(broker).await;
            assert!(client.connection_id().unwrap().to_string().starts_with("2-"));
            for id in ["reclaimed", "recent"] {
                client.publish("orders.a", "repeat").persistent().id(id).await.unwrap();
            }
            assert_eq!(held(&client, "帳單").await, 2);
            let orders = take(&mut client.subscribe("orders").durable("帳單").await.unwrap(), 2).await;
            assert_eq!((&*text(&orders[0]), orders[0].reply_to().unwrap().as_str()), ("with all parts", "desk.7"));
            assert_eq!((header(&orders[0], "Lang").unwrap(), orders[0].choices().ttl()), ("en".into(), Some(CENTURY)));
            assert!(text(&orders[1]) == large());

            let jobs = take(&mut client.subscribe("jobs").await.unwrap(), 3).await;
            let jobs = Vec::from_iter(jobs.iter().map(|job| format!("{} {}", text(job), job.deliveries())));
            assert_eq!(jobs, ["urgent 1", "tried 2", "after the refusal 1"]);
            let mut cells = drain(&client, "cells", "ais.*").await;
            cells.sort_by_key(|payload| payload[..5].to_owned());
            assert_eq!(cells, CELLS.map(|cell| [format!("{cell} 1"), format!("{cell} 2")]).concat());
        });
    }
}
