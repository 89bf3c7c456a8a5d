//! `corecast backup`, and starting from one.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use corecast::client::Client;
use serde_json::json;
use tempfile::TempDir;
use tokio::task::block_in_place;

use crate::amqp::peer::{Peer, persistent};
use crate::carriers::UDP;
use crate::clients::*;
use crate::full_disk::on_small_disk;
use crate::harness::{BAD_DATA, Broker, files_in, shard_counts};
use crate::http::Api;
use crate::tool::Tool;

const FAMILIES: [&str; 5] = ["a", "b", "c", "d", "e"];

pub fn back_up(broker: &Broker, dir: &std::path::Path) -> String {
    let mut outcome = Tool::start(broker, &format!("backup {}", dir.display())).finish();
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
    outcome.stderr.remove(0)
}

pub fn restore(dir: &std::path::Path, shards: usize, config: &str) -> Broker {
    let mut broker = Broker::with_config(shards, config);
    broker.kill();
    fs::remove_dir_all(broker.data_dir()).unwrap();
    fs::rename(dir, broker.data_dir()).unwrap();
    broker.restart();
    broker
}

/// Numbers from 0, each stored before the next is sent, beside traffic that is consumed and so frees segments.
async fn publish(client: Client, acknowledged: Arc<AtomicUsize>) {
    let mut passing = client.subscribe("*.passing").take_queue().await.unwrap();
    for number in 0.. {
        let family = FAMILIES[number % FAMILIES.len()];
        let stored = client.publish(&format!("{family}.kept"), &number.to_string()).queue().persistent().await;
        acknowledged.store(stored.map(|_| number + 1).unwrap(), SeqCst);
        client.publish(&format!("{family}.passing"), &[0; 20_000]).queue().persistent().await.unwrap();
        passing.next().await.unwrap();
    }
}

#[test]
fn a_backup_under_load_has_every_message_that_was_acknowledged_before_it_with_any_shard_count() {
    // Each message moves on to a queue of another family, and so between the shards' logs.
    let moving = FAMILIES
        .map(|it| format!("[[policy]]\nsubjects = '{it}.kept'\nttl = '100ms'\ndead_letter = 'dead{it}.moved'\n"));
    with_brokers(&(SMALL_SEGMENTS.to_owned() + &moving.concat()), async |broker, client| {
        let (dir, acknowledged) = (TempDir::new().unwrap(), Arc::<AtomicUsize>::default());
        let load = tokio::spawn(publish(client, acknowledged.clone()));
        let mut backups = Vec::new();
        for shards in [1, 2, 5] {
            let before = acknowledged.load(SeqCst);
            eventually("there are more", async || acknowledged.load(SeqCst) > before + 50).await;
            backups.push((acknowledged.load(SeqCst), dir.path().join(shards.to_string()), shards));
            block_in_place(|| back_up(broker, &dir.path().join(shards.to_string())));
        }
        assert!(!load.is_finished());
        load.abort();

        for (acknowledged, dir, shards) in backups {
            let restored = restore(&dir, shards, &moving.concat());
            let client = connect(&restored).await;
            let (mut kept, mut missing) =
                (client.subscribe("*.moved").take_queue().await.unwrap(), BTreeSet::from_iter(0..acknowledged));
            while !missing.is_empty() {
                missing.remove(&text(&kept.next().await.unwrap()).parse().unwrap());
            }
        }
    });
}

#[test]
fn a_backup_has_users_durables_amqp_queues_last_values_and_the_udp_certificate() {
    with_started(Broker::over(UDP, shard_counts()[1], ""), async |broker, client| {
        declare(&client, "audit", "orders").await;
        store(&client, "orders.new", ["tea"]).await;
        client.publish("quotes.ACME", "101").latest().persistent().await.unwrap();
        let peer = Peer::connect(broker).await;
        peer.queue("work", "").await;
        assert!(peer.offer("", "work", "job", persistent()).await);
        Api::of(broker).add_user(json!({ "name": "ann", "password": "p" }));

        // One that exists already, as a mount point does.
        let dir = TempDir::new().unwrap().keep();
        assert!(back_up(broker, &dir).starts_with("backed up 2 waiting message(s)"));
        let restored = restore(&dir, 1, "");
        let copy = connect(&restored).await;
        assert_eq!(drain(&copy, "audit", "orders").await, ["tea"]);
        assert_eq!(text(&copy.subscribe("quotes").last_values().await.unwrap().next().await.unwrap()), "101");
        assert_eq!(Peer::connect(&restored).await.drain("work").await, ["job"]);
        Api::of(&restored).get("/api/users/ann").ok();
        let certificate = |broker: &Broker| fs::read(broker.data_dir().join("udp-certificate.pem")).unwrap();
        assert_eq!(certificate(&restored), certificate(broker));
        assert_ne!(copy.directory_id(), client.directory_id());
        assert!(copy.connection_id().unwrap().0 >> 40 > 1000, "its IDs are apart from the original's");
    });
}

#[test]
fn a_backup_that_fails_leaves_nothing_and_none_replaces_anything() {
    let (broker, dir) = (Broker::start(1), TempDir::new().unwrap());
    let (target, args) = (dir.path().join("copy"), format!("backup {}/copy", dir.path().display()));
    fs::create_dir_all(dir.path().join(".copy.partial/logs-7")).unwrap();
    back_up(&broker, &target);
    assert!(!target.join("logs-7").exists());
    Tool::start(&broker, &args).fails_with("is not empty");

    fs::remove_dir_all(&target).unwrap();
    Api::of(&broker).add_administrator();
    Tool::start(&broker, &args).fails_with("needs an administrator's login");
    Tool::start(&broker, &format!("{args}/of/monday")).fails_with("needs an administrator's login");
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

/// Leaves the broker's data directory as a backup into it would if it were killed with only `moved` in their places.
fn interrupt(broker: &Broker, staging: &str, moved: &[&str]) {
    let (dir, aside) = (broker.data_dir(), broker.data_dir().with_extension("aside"));
    fs::rename(&dir, &aside).unwrap();
    fs::create_dir(&dir).unwrap();
    moved.iter().for_each(|name| fs::rename(aside.join(name), dir.join(name)).unwrap());
    fs::rename(aside, dir.join(staging)).unwrap();
}

#[test]
fn a_backup_that_is_killed_while_it_moves_into_a_directory_is_whole_or_absent() {
    shard_counts().into_iter().for_each(|shards| {
        with_broker(shards, "", async |source, client| {
            declare(&client, "audit", "orders").await;
            store(&client, "orders.new", ["tea"]).await;
            let dir = TempDir::new().unwrap().keep();
            back_up(source, &dir);
            let mut copy = restore(&dir, shards, "");
            let names = ["lock", "logs-1", "state"];
            for moved in (0..=names.len()).map(|count| &names[..count]) {
                copy.kill();
                interrupt(&copy, ".whole", moved);
                assert!(Tool::start(&copy, "check").finish().stdout.concat().contains("\"audit\": 1 messages"));
                interrupt(&copy, ".whole", moved);
                assert_eq!(held(&restart(&mut copy).await, "audit").await, 1);
                assert!(!copy.data_dir().join(".whole").exists());
            }

            copy.kill();
            interrupt(&copy, ".partial", &[]);
            assert!(copy.refusal(BAD_DATA).contains("only an unfinished backup"));
            assert_eq!(Tool::start(&copy, "repair").finish().code, Some(BAD_DATA));
            back_up(source, &copy.data_dir());
            assert_eq!(drain(&restart(&mut copy).await, "audit", "orders").await, ["tea"]);
        })
    });
}

/// A backup of which next to nothing is read, so that it holds the log.
fn stalled_backup(broker: &Broker) -> std::net::TcpStream {
    let (api, mut start) = (Api::of(broker), [0; 2048]);
    let mut stream = api.connect();
    stream.write_all(api.head("GET", "/api/backup", 0).as_bytes()).unwrap();
    stream.read_exact(&mut start).unwrap();
    stream
}

#[test]
fn a_slow_backup_keeps_what_is_consumed_meanwhile_until_it_ends() {
    with_broker(1, "storage.segment = \"1 MiB\"", async |broker, client| {
        let size = || files_in(&broker.data_dir()).iter().map(|(_, len)| len).sum::<u64>();
        declare(&client, "d", "a").await;
        store(&client, "a", numbered(1000, 50_000)).await;
        let backup = stalled_backup(broker);
        Api::of(broker).get("/api/backup").refused(409, "another backup");
        assert_eq!(drain(&client, "d", "a").await.len(), 1000);
        store(&client, "b", ["still served"]).await;
        assert!(size() > 25_000_000);
        drop(backup);
        broker.await_log("backup failed: its client has gone");
        eventually("the room is given back", async || size() < 15_000_000).await;
    });
}

#[test]
fn a_full_disk_takes_its_room_back_from_a_backup_which_then_breaks_off() {
    on_small_disk(|| {
        with_broker(1, SMALL_SEGMENTS, async |broker, client| {
            let offer = async || client.publish("a", &[0; 20_000]).persistent().await.is_ok();
            declare(&client, "d", "a").await;
            while offer().await {}
            let mut backup = stalled_backup(broker);
            _ = client.flush().await;
            drain(&client, "d", "a").await;
            for _ in 0..600 {
                eventually("there is room", offer).await;
            }
            let mut rest = Vec::new();
            _ = backup.read_to_end(&mut rest);
            assert!(!rest.ends_with(b"0\r\n\r\n"));
            broker.await_log("backup failed: the disk is full");
        });
    });
}
