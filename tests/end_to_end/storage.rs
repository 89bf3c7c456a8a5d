//! The log, as clients and operators see it.

use crate::clients::*;
use crate::harness::Broker;
use crate::tool::Tool;

fn disk_use(broker: &Broker) -> u64 {
    broker.files().iter().map(|(_, len)| len).sum()
}

#[test]
fn other_shard_counts_and_spreads_keep_messages_order_counts_and_ids() {
    with_brokers(SMALL_SEGMENTS, async |broker, client| {
        let subjects = ["ais.a", "ais.b", "ais.c", "x", "y", "z"];
        declare(&client, "d", "*").await;
        client.publish("jobs", "job").queue().persistent().id("7").await.unwrap();
        drop(client);
        let spread = format!("{SMALL_SEGMENTS}family.ais.spread = 2");
        let layouts = [(4, SMALL_SEGMENTS), (4, &spread), (2, &spread), (1, SMALL_SEGMENTS)];
        for (round, (shards, config)) in layouts.into_iter().enumerate() {
            let client = connect(broker).await;
            for subject in subjects {
                store(&client, subject, (0..20).map(|n| format!("{subject} {:01000}", 20 * round + n))).await;
            }
            client.publish("jobs", "repeat").queue().persistent().id("7").await.unwrap();
            let mut jobs = client.subscribe("jobs").manual_ack().await.unwrap();
            assert_eq!(jobs.next().await.unwrap().deliveries() as usize, round + 1);
            broker.kill();
            drop((jobs, client));
            broker.reconfigure(shards, config);
            broker.restart();
        }
        let client = connect(broker).await;
        assert_eq!(held(&client, "d").await, 480);
        let all = consume(&mut client.subscribe("*").durable("d").take_queue().await.unwrap(), 481).await;
        for subject in subjects {
            let own = all.iter().filter_map(|payload| payload.strip_prefix(subject)?.strip_prefix(' '));
            assert!(own.eq(&numbered(80, 1000)), "{subject}");
        }
        assert!(all.contains(&"job".into()));
        assert_eq!(std::fs::read_dir(broker.data_dir()).unwrap().count(), 3, "lock, state and one directory of logs");
    });
}

#[test]
fn moving_to_other_shards_works_straight_after_a_crash_that_left_a_spare_segment() {
    with_broker(1, SMALL_SEGMENTS, async |broker, client| {
        declare(&client, "d", "orders").await;
        store(&client, "orders", ["a"]).await;
        broker.kill();
        // It was allocated, and the manifest does not name it yet.
        std::fs::write(broker.data_dir().join("logs-1/000-000000000099.segment"), vec![0; 64 * 1024]).unwrap();
        broker.reconfigure(2, SMALL_SEGMENTS);
        assert_eq!(drain(&restart(broker).await, "d", "orders").await, ["a"]);
    });
}

#[test]
fn a_sync_interval_is_warned_of_and_loses_nothing_to_kill_9() {
    with_brokers("storage.sync = \"1h\"", async |broker, client| {
        declare(&client, "d", "orders").await;
        store(&client, "orders", numbered(100, 3)).await;
        broker.respawn();
        broker.await_log("a power cut may lose");
        broker.await_log("ready");
        assert_eq!(drain(&connect(broker).await, "d", "orders").await, numbered(100, 3));
    });
}

#[test]
fn messages_larger_than_a_segment_and_the_cache_come_back_whole() {
    with_brokers(&format!("{SMALL_SEGMENTS}storage.cache = \"64 KiB\""), async |broker, client| {
        let mut random = fastrand::Rng::with_seed(1);
        let payloads = [65_400, 0, 65_536, 1 << 20, 9, 200_000, 3 << 20]
            .map(|len| String::from_iter(std::iter::repeat_with(|| random.alphanumeric()).take(len)));
        declare(&client, "first", "files").await;
        declare(&client, "second", "files").await;
        store(&client, "files", &payloads).await;
        assert!(drain(&client, "first", "files").await == payloads);
        assert!(drain(&restart(broker).await, "second", "files").await == payloads);
    });
}

#[test]
fn transient_messages_beyond_the_cache_wait_on_disk() {
    with_brokers(&format!("{SMALL_SEGMENTS}storage.cache = \"64 KiB\""), async |broker, client| {
        let payloads = numbered(1000, 1000);
        enqueue(&client, "jobs", &payloads).await;
        assert!(disk_use(broker) > 900_000);
        assert!(consume(&mut client.subscribe("jobs").await.unwrap(), 1000).await == payloads);
    });
}

#[test]
fn space_comes_back_by_consuming_and_by_deleting_even_behind_an_old_message() {
    with_brokers(SMALL_SEGMENTS, async |broker, client| {
        declare(&client, "pin", "orders.old").await;
        store(&client, "orders.old", ["old"]).await;
        for is_deleted in [false, true] {
            declare(&client, "d", "orders.new").await;
            store(&client, "orders.new", numbered(400, 10_000)).await;
            assert!(disk_use(broker) > 4_000_000);
            match is_deleted {
                true => client.delete_durable("d").await.unwrap(),
                false => assert_eq!(drain(&client, "d", "orders.new").await.len(), 400),
            }
            eventually("the space comes back", async || disk_use(broker) < 1_200_000).await;
        }
        assert_eq!(drain(&restart(broker).await, "pin", "orders.old").await, ["old"]);
    });
}

#[test]
fn check_and_repair_keep_off_a_directory_that_is_in_use() {
    let broker = Broker::start(1);
    for tool in ["check", "repair"].map(|command| Tool::start(&broker, command)) {
        tool.fails_with("another broker is using");
    }
}
