//! Three nodes: founding, failover, refusals, and replacing what is lost. `tests/clients` has the long runs under load.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::path::PathBuf;

use corecast::client::{Client, Options};
use serde_json::{Value, json};

use crate::clients::*;
use crate::fixture::{self, replace_data};
use crate::harness::{BAD_SETTINGS, Broker, files_in, shard_counts};
use crate::http::Api;
use crate::tool::Tool;

const KEY: &str = "1111111111111111111111111111111111111111111111111111111111111111";

/// The nodes, in the order of their addresses.
struct Cluster {
    nodes: [Broker; 3],
    shards: usize,
    config: String,
}

fn peer_address(node: &Broker) -> String {
    format!("{}:7500", node.address.split(':').next().unwrap())
}

fn key_file(node: &Broker) -> PathBuf {
    node.data_dir().with_file_name("key")
}

fn contents(node: &Broker) -> Vec<(PathBuf, Vec<u8>)> {
    node.files().into_iter().map(|(path, _)| (path.clone(), fs::read(path).unwrap())).collect()
}

impl Cluster {
    /// Gives three single nodes that are running.
    fn apart(shards: usize, config: &str) -> Self {
        let mut nodes = [(); 3].map(|()| Broker::with_config(shards, config));
        nodes.sort_by_key(peer_address);
        nodes.iter().for_each(|node| fs::write(key_file(node), KEY).unwrap());
        Self { nodes, shards, config: config.into() }
    }

    async fn found(shards: usize, config: &str) -> Self {
        let mut cluster = Self::apart(shards, config);
        cluster.join_all();
        cluster.await_whole().await;
        cluster
    }

    fn join_all(&mut self) {
        self.nodes.iter_mut().for_each(Broker::kill);
        (0..3).for_each(|place| self.join(place, self.nodes.each_ref().map(peer_address)));
    }

    fn join(&mut self, place: usize, peers: [String; 3]) {
        let (node, config) = (&mut self.nodes[place], &self.config);
        let cluster =
            format!("address = {:?}\npeers = {peers:?}\nkey_file = 'key'\ntimeout = '500ms'", peer_address(node));
        node.reconfigure(self.shards, &format!("{config}\n[cluster]\n{cluster}"));
        node.respawn();
    }

    async fn await_whole(&self) {
        eventually("the cluster is whole", async || {
            Tool::start(&self.nodes[1], "cluster status").finish().code == Some(0)
        })
        .await;
    }

    fn serving(&self) -> usize {
        self.nodes.iter().position(|node| Api::of(node).get("/healthz").status == 200).unwrap()
    }

    async fn wipe(&mut self, place: usize) {
        self.nodes[place].kill();
        fs::remove_dir_all(self.nodes[place].data_dir()).unwrap();
        self.nodes[place].restart();
        self.await_whole().await;
    }
}

async fn ask(client: &Client, subject: &str, body: Value) -> Value {
    serde_json::from_slice(client.request(subject, &body.to_string()).await.unwrap().payload()).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_knows_one_standby_finds_each_serving_node_and_a_minority_refuses_it() {
    for shards in shard_counts() {
        let mut cluster = Cluster::found(shards, SMALL_SEGMENTS).await;
        let first = cluster.serving();
        let standby = &cluster.nodes[(first + 1) % 3];
        assert_eq!(["/healthz", "/livez"].map(|path| Api::of(standby).get(path).status), [503, 200]);
        Api::of(standby).get("/api/backlogs").refused(503, &cluster.nodes[first].http);
        let info = BufReader::new(TcpStream::connect(&standby.nats).unwrap()).lines().next().unwrap().unwrap();
        let info: Value = serde_json::from_str(&info["INFO ".len()..]).unwrap();
        assert_eq!(info["connect_urls"], json!(cluster.nodes.each_ref().map(|node| &node.nats)));

        let (client, sent) = (connect(standby).await, numbered(600, 500));
        declare(&client, "d", "*.x").await;
        store(&client, "a.x", &sent[..200]).await;
        let under_way = store(&client, "a.x", &sent[200..400]);
        tokio::join!(under_way, async { cluster.nodes[first].kill() });
        let outcome = Tool::start(&cluster.nodes[(first + 2) % 3], "cluster status").finish();
        assert!(outcome.code == Some(1) && outcome.stdout.concat().contains("does not answer"), "{outcome:?}");

        // A clean stop hands over what was only in memory too.
        cluster.nodes[first].restart();
        cluster.await_whole().await;
        store(&client, "a.x", &sent[400..]).await;
        enqueue(&client, "transient", ["kept"]).await;
        let second = cluster.serving();
        cluster.nodes[second].stop();
        store(&client, "unrouted", ["once another node serves"]).await;
        assert_eq!(drain(&client, "d", "*.x").await, sent);
        assert_eq!(consume(&mut client.subscribe("transient").await.unwrap(), 1).await, ["kept"]);

        let [gone, left] = [1, 2].map(|step| (second + step) % 3);
        cluster.nodes[gone].kill();
        let refusal = async || {
            Options::new().retry_first_connect(Default::default()).connect(&cluster.nodes[left].url()).await.err()
        };
        eventually("the last node refuses", async || {
            refusal().await.is_some_and(|it| it.to_string().contains("unavailable"))
        })
        .await;
        let mut receipt = Box::pin(client.publish("a.x", "waits").persistent().send().await.unwrap());
        assert!(futures_lite::future::poll_once(&mut receipt).await.is_none());
        cluster.nodes[gone].restart();
        assert_eq!(receipt.await.unwrap().backlogs, 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_directory_of_format_1_founds_a_cluster_that_outlives_it_and_becomes_a_single_node_again() {
    let mut cluster = Cluster::apart(3, fixture::CONFIG);
    replace_data(&mut cluster.nodes[2], fixture::STORED);
    let holdings = |node: &Broker| Tool::start(node, "check").finish().stdout.split_off(1);
    let before = holdings(&cluster.nodes[2]);
    cluster.join_all();
    cluster.await_whole().await;
    cluster.wipe(2).await;

    let mut single = Broker::with_config(3, fixture::CONFIG);
    single.kill();
    fs::remove_dir_all(single.data_dir()).unwrap();
    let (serving, backup) = (cluster.serving(), format!("backup {}", single.data_dir().display()));
    Tool::start(&cluster.nodes[(serving + 1) % 3], &backup).fails_with("this node is a standby");
    assert_eq!(Tool::start(&cluster.nodes[serving], &backup).finish().code, Some(0));
    assert_eq!(holdings(&single), before);
    assert_eq!(held(&restart(&mut single).await, "cells").await, 8);

    cluster.nodes.iter_mut().for_each(Broker::kill);
    let last = &mut cluster.nodes[2];
    last.reconfigure(3, fixture::CONFIG);
    assert!(last.refusal(BAD_SETTINGS).contains("corecast repair --alone"));
    assert_eq!(Tool::start(last, "repair").finish().code, Some(BAD_SETTINGS));
    assert_eq!(Tool::start(last, "repair --alone").finish().code, Some(0));
    assert_eq!(holdings(last), before);
    assert_eq!(drain(&restart(last).await, "帳單", "orders").await.len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_log_and_a_lost_file_of_a_stream_are_fetched_again() {
    let mut cluster = Cluster::found(1, "storage = { segment = '64 KiB', stream_file = '16 KiB' }").await;
    let (first, client) = (cluster.serving(), connect(&cluster.nodes[0]).await);
    let create = async |copies: u8| {
        ask(&client, "$JS.API.STREAM.CREATE.s", json!({ "name": "s", "num_replicas": copies })).await
    };
    assert_eq!(create(5).await["error"]["err_code"], 10005);
    assert_eq!(create(2).await["cluster"], json!(null));
    let info = ask(&client, "$JS.API.STREAM.INFO.s", json!({})).await;
    assert_eq!(
        (&info["config"]["num_replicas"], &info["cluster"]["leader"]),
        (&json!(2), &json!(peer_address(&cluster.nodes[first])))
    );
    assert_eq!(info["cluster"]["replicas"].as_array().unwrap().len(), 2);
    store(&client, "s", numbered(300, 500)).await;

    let place = (first + 1) % 3;
    let (dir, kind) = (cluster.nodes[place].data_dir(), |(path, _): &(PathBuf, u64), kind| {
        path.extension().is_some_and(|it| it == kind)
    });
    let find = |extension| files_in(&dir).into_iter().filter(|it| kind(it, extension)).min().map(|(path, _)| path);
    eventually("the standby has a file", async || find("stream").is_some()).await;
    cluster.nodes[place].kill();
    fs::remove_file(find("stream").unwrap()).unwrap();
    fs::write(find("segment").unwrap(), "").unwrap();
    cluster.nodes[place].respawn();
    cluster.nodes[place].await_log("is cut short");
    cluster.await_whole().await;
    eventually("the damaged files are gone", async || files_in(&dir.join("damaged")).is_empty()).await;

    // A standby has the users too, so guest ends there as well.
    Api::of(&cluster.nodes[cluster.serving()]).add_administrator();
    eventually("guest is refused", async || Api::of(&cluster.nodes[place]).get("/api/cluster").status == 401).await;
    cluster.nodes.iter_mut().for_each(Broker::kill);
    let report = Tool::start(&cluster.nodes[place], "check").finish();
    assert_eq!((report.code, report.stdout.last().unwrap().as_str()), (Some(0), "stream \"s\": 300 messages"));

    // A node that is yet to be filled knows no users, and must not take that for a cluster without any.
    let other = (place + 1) % 3;
    fs::remove_dir_all(&dir).unwrap();
    [other, place].into_iter().for_each(|place| cluster.nodes[place].restart());
    Api::of(&cluster.nodes[place]).get("/api/cluster").refused(503, "it can check no login");
    cluster.nodes[place].kill();
    let outcome = Tool::start(&cluster.nodes[place], "repair --alone").finish();
    assert!(outcome.code != Some(0) && outcome.stderr.concat().contains("has not been filled yet"), "{outcome:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_founding_that_cannot_be_right_is_refused_and_changes_no_data() {
    let mut cluster = Cluster::apart(1, SMALL_SEGMENTS);
    for node in &mut cluster.nodes[1..] {
        store(&connect(node).await, "a", ["data"]).await;
        node.stop();
    }
    let (before, peers) = (cluster.nodes.each_ref().map(contents), cluster.nodes.each_ref().map(peer_address));
    cluster.join(0, peers.clone());

    fs::write(key_file(&cluster.nodes[1]), KEY.replace('1', "2")).unwrap();
    cluster.join(1, peers.clone());
    cluster.nodes[..2].iter().for_each(|node| _ = node.await_log("has another key; copy the same key file"));
    fs::write(key_file(&cluster.nodes[1]), format!("\u{feff}{KEY}\r\n")).unwrap();

    cluster.join(1, [peers[0].clone(), peers[1].clone(), peers[1].replace(":7500", ":7501")]);
    cluster.nodes[..2].iter().for_each(|node| _ = node.await_log("give every node the same --peers"));
    // A node may log its refusal of the other's call before it has made its own, which is what its status tells of.
    let status = || Tool::start(&cluster.nodes[0], "cluster status");
    eventually("the status is current", async || status().finish().stderr.concat().contains("has the peers")).await;
    status().fails_with("give every node the same --peers");
    assert_eq!(Api::of(&cluster.nodes[0]).get("/livez").status, 200);

    cluster.join(1, peers.clone());
    cluster.join(2, peers);
    cluster.nodes[2].await_log("only one node can bring data to a founding");
    assert_eq!(cluster.nodes[2].wait().code(), Some(BAD_SETTINGS));
    assert!(cluster.nodes.each_ref().map(contents) == before, "the data has changed");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_of_another_cluster_is_refused_and_keeps_its_data() {
    let mut cluster = Cluster::found(1, SMALL_SEGMENTS).await;
    cluster.nodes.iter_mut().for_each(Broker::kill);
    let (dir, saved) = (cluster.nodes[2].data_dir(), cluster.nodes[2].data_dir().with_file_name("saved"));
    fs::rename(&dir, &saved).unwrap();
    cluster.nodes[..2].iter().for_each(|node| fs::remove_dir_all(node.data_dir()).unwrap());
    cluster.join_all();
    cluster.await_whole().await;

    cluster.nodes[2].kill();
    fs::remove_dir_all(&dir).and_then(|()| fs::rename(&saved, &dir)).unwrap();
    let segments = |node: &Broker| {
        Vec::from_iter(contents(node).into_iter().filter(|(path, _)| path.to_string_lossy().ends_with("0.segment")))
    };
    let before = segments(&cluster.nodes[2]);
    cluster.nodes[2].respawn();
    cluster.nodes.iter().for_each(|node| _ = node.await_log("belongs to another cluster"));
    store(&connect(&cluster.nodes[0]).await, "a", ["for the two that belong together"]).await;
    assert!(!before.is_empty() && segments(&cluster.nodes[2]) == before, "the data has changed");

    cluster.shards = 2;
    cluster.join(0, cluster.nodes.each_ref().map(peer_address));
    assert!(cluster.nodes[0].refusal(BAD_SETTINGS).contains("the cluster has 1 shards"));
}
