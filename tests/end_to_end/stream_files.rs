//! The files that a stream's older messages move to: through restarts, damage, backups and a full disk.

use std::fs;
use std::path::PathBuf;

use corecast::client::{Client, ReplayError};
use tempfile::TempDir;

use crate::backup::{back_up, restore};
use crate::clients::*;
use crate::full_disk::{ballast, on_small_disk};
use crate::harness::{BAD_DATA, Broker, shard_counts};
use crate::http::Api;
use crate::streams::{run, sub};
use crate::tool::Tool;

pub const SMALL_FILES: &str = "[storage]\nsegment = '64KiB'\nstream_file = '64KiB'\n";
const COUNT: usize = 4000;
const ALL: &str = "ais --from start --until now";

/// Lists the streams' files, oldest first, with their sizes.
pub fn stream_files(broker: &Broker) -> Vec<(PathBuf, u64)> {
    broker.files().into_iter().filter(|(path, _)| path.parent().unwrap().ends_with("streams")).collect()
}

fn bytes_in_files(broker: &Broker) -> u64 {
    stream_files(broker).iter().map(|(_, len)| len).sum()
}

/// Fills the stream `ais`, and waits until most of it is in files. Ten early messages are on `ais.rare`.
async fn fill(broker: &Broker, client: &Client) -> Vec<String> {
    let payloads = numbered(COUNT, 200);
    store(client, "ais.north", &payloads[..500]).await;
    store(client, "ais.rare", &payloads[500..510]).await;
    store(client, "ais.south", &payloads[510..]).await;
    eventually("the stream has files", async || stream_files(broker).len() >= 10).await;
    payloads
}

/// Flips a bit of a message in the file that has it, and gives the file's name.
fn damage(broker: &Broker, payload: &str) -> String {
    let find = |path| Some((memchr::memmem::find(&fs::read(&path).unwrap(), payload.as_bytes())?, path));
    let (offset, path) = stream_files(broker).into_iter().find_map(|(path, _)| find(path)).unwrap();
    let mut bytes = fs::read(&path).unwrap();
    bytes[offset] ^= 4;
    fs::write(&path, bytes).unwrap();
    path.file_name().unwrap().to_str().unwrap().into()
}

#[test]
fn files_are_read_after_a_kill_and_a_change_of_shards_and_leave_with_their_messages() {
    let [few, many] = shard_counts();
    for (before, after) in [(few, many), (many, few)] {
        with_broker(before, SMALL_FILES, async |broker, client| {
            run(broker, "stream add ais");
            let payloads = fill(broker, &client).await;
            let middle = sub(broker, "ais --from 2000 --count 1 --json").remove(0);
            let time = serde_json::from_str::<serde_json::Value>(&middle).unwrap()["time"].as_str().unwrap().to_owned();
            let since = format!("ais --since {time} --until now");
            let late = sub(broker, &since);
            assert!(late.ends_with(&payloads[1999..]) && late.len() < COUNT - 500);

            broker.reconfigure(after, SMALL_FILES);
            restart(broker).await;
            assert!(sub(broker, ALL) == payloads && sub(broker, &since) == late);
            assert_eq!(sub(broker, "ais.rare --from start --until now"), payloads[500..510]);

            run(broker, "stream set ais --max-messages 1000");
            eventually("old files are deleted", async || bytes_in_files(broker) < 400_000).await;
            restart(broker).await;
            assert!(sub(broker, "ais --from 3001 --until now") == payloads[3000..]);
            run(broker, "stream remove ais");
            eventually("all files are deleted", async || stream_files(broker).is_empty()).await;
        });
    }
}

#[test]
fn a_compressed_stream_takes_less_room_and_reads_the_same() {
    with_broker(1, SMALL_FILES, async |broker, client| {
        let api = Api::of(broker);
        let config = serde_json::json!({ "name": "ais", "subjects": ["ais", "ais.>"], "compression": "s2" });
        api.call("POST", "/api/streams", config).ok();
        let payloads = fill(broker, &client).await;
        assert!(stream_files(broker).iter().all(|(_, len)| *len < 32 * 1024), "{:?}", stream_files(broker));
        restart(broker).await;
        assert!(sub(broker, ALL) == payloads);
    });
}

#[test]
fn a_damaged_file_is_named_while_all_else_is_served_and_repair_loses_one_page() {
    with_brokers(SMALL_FILES, async |broker, client| {
        run(broker, "stream add ais");
        run(broker, "stream add other");
        store(&client, "other", ["whole"]).await;
        let payloads = fill(broker, &client).await;
        broker.stop();
        let name = damage(broker, &payloads[1000]);

        let client = restart(broker).await;
        let (mut reader, mut read) = (client.replay("ais").await.unwrap(), 0);
        let error = loop {
            match reader.next().await.unwrap() {
                Ok(message) => assert_eq!(text(&message), payloads[read]),
                Err(error) => break error,
            }
            read += 1;
        };
        assert!(matches!(&error, ReplayError::Refused(why) if why.contains(&name)), "{error}");
        assert!((995..=1000).contains(&read), "{read}");
        broker.await_log(&name);
        let api = Api::of(broker);
        assert!(api.get("/api/streams/ais").ok()["damage"][0].as_str().unwrap().contains(&name));
        eventually("the alarm names it", async || api.get("/api/overview").ok().to_string().contains(&name)).await;
        assert_eq!(sub(broker, "other --from start --until now"), ["whole"]);
        assert!(sub(broker, "ais --from 1010 --until now") == payloads[1009..]);
        store(&client, "ais", ["new"]).await;

        drop(reader);
        broker.stop();
        let check = Tool::start(broker, "check").finish();
        assert!(check.code == Some(BAD_DATA) && check.stdout[0].contains(&name), "{check:?}");
        assert_eq!(Tool::start(broker, "repair").finish().code, Some(0));
        assert_eq!(Tool::start(broker, "check").finish().stderr, ["no damage"]);
        restart(broker).await;
        let saved = Tool::start(broker, &format!("sub {ALL}")).finish().stdout;
        let lost = Vec::from_iter((0..COUNT).filter(|&number| !saved.contains(&payloads[number])));
        assert!(lost.contains(&1000) && lost.len() <= 4 && saved.last().unwrap() == "new", "{lost:?}");
    });
}

#[test]
fn a_purged_file_is_written_anew_and_repair_finds_that_version_when_its_record_is_lost() {
    with_broker(1, SMALL_FILES, async |broker, client| {
        run(broker, "stream add ais");
        let payloads = fill(broker, &client).await;
        run(broker, "stream purge ais --subjects ais.north");
        let compacted =
            || stream_files(broker).into_iter().find(|(path, _)| path.to_str().unwrap().ends_with("-1.stream"));
        eventually("a file is written anew", async || compacted().is_some()).await;
        let (new, _) = compacted().unwrap();
        let old = PathBuf::from(new.to_str().unwrap().replace("-1.stream", "-0.stream"));
        eventually("its old version is deleted", async || !old.exists()).await;
        broker.stop();

        // The record has the kinds `stream` and `filed`, the stream's ID, the file's first number and the version 1.
        let first: u64 = new.to_str().unwrap().rsplit('-').nth(1).unwrap().parse().unwrap();
        let record = [19, 1, 9, first as u8 | 0x80, (first >> 7) as u8, 1];
        let find = |path| Some((memchr::memmem::find(&fs::read(&path).unwrap(), &record)?, path));
        let (offset, segment) = broker.files().into_iter().find_map(|(path, _)| find(path)).unwrap();
        let mut bytes = fs::read(&segment).unwrap();
        bytes[offset] ^= 4;
        fs::write(segment, bytes).unwrap();
        assert_eq!(Tool::start(broker, "repair").finish().code, Some(0));
        restart(broker).await;
        assert!(sub(broker, "ais --from 501 --until now") == payloads[500..]);
    });
}

#[test]
fn a_missing_file_is_named_and_serves_again_once_it_is_put_back() {
    with_broker(2, SMALL_FILES, async |broker, client| {
        run(broker, "stream add ais");
        let payloads = fill(broker, &client).await;
        broker.stop();
        let (path, _) = stream_files(broker).remove(3);
        let bytes = fs::read(&path).unwrap();
        fs::remove_file(&path).unwrap();
        restart(broker).await;
        let outcome = Tool::start(broker, &format!("sub {ALL}")).finish();
        let name = path.file_name().unwrap().to_str().unwrap();
        assert!(outcome.code != Some(0) && outcome.stderr.last().unwrap().contains(name), "{:?}", outcome.stderr);
        fs::write(&path, bytes).unwrap();
        restart(broker).await;
        assert!(sub(broker, ALL) == payloads);
    });
}

#[test]
fn a_backup_has_the_files() {
    with_brokers(SMALL_FILES, async |broker, client| {
        run(broker, "stream add ais");
        let (payloads, dir) = (fill(broker, &client).await, TempDir::new().unwrap());
        let summary = back_up(broker, &dir.path().join("copy"));
        assert!(summary.contains("4000 in streams"), "{summary}");
        assert!(sub(&restore(&dir.path().join("copy"), 3, SMALL_FILES), ALL) == payloads);
    });
}

#[test]
fn on_a_full_disk_retention_and_purging_delete_files() {
    on_small_disk(|| {
        with_broker(1, SMALL_FILES, async |broker, client| {
            run(broker, "stream add ais");
            let payloads = fill(broker, &client).await;
            let mut ballasts = vec![ballast()];
            while client.publish("ais", &payloads[0]).persistent().await.is_ok() {}
            run(broker, "stream set ais --max-messages 2000");
            eventually("retention deletes files", async || bytes_in_files(broker) < 600_000).await;
            ballasts.push(ballast());
            run(broker, "stream purge ais");
            eventually("the purge deletes files", async || stream_files(broker).is_empty()).await;
            eventually("publishing resumes", async || client.publish("ais", "new").persistent().await.is_ok()).await;
        });
    });
}
