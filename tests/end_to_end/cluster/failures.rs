//! Nodes that die, stop, or lose their files.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::path::PathBuf;

use corecast::client::Options;
use serde_json::{Value, json};

use super::{Cluster, ask, peer_address};
use crate::clients::*;
use crate::harness::{Broker, files_in};
use crate::http::Api;
use crate::tool::Tool;

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_knows_one_node_finds_the_others_and_a_minority_refuses_it() {
    for shards in [1, 2] {
        let mut cluster = Cluster::found(shards, SMALL_SEGMENTS).await;
        let info = BufReader::new(TcpStream::connect(&cluster.nodes[1].nats).unwrap()).lines().next().unwrap().unwrap();
        let info: Value = serde_json::from_str(&info["INFO ".len()..]).unwrap();
        assert_eq!(info["connect_urls"], json!(Vec::from_iter(cluster.nodes.iter().map(|node| &node.nats))));

        let (client, sent) = (connect(&cluster.nodes[0]).await, numbered(600, 500));
        declare(&client, "d", "*.x").await;
        store(&client, "a.x", &sent[..200]).await;
        let under_way = store(&client, "a.x", &sent[200..400]);
        tokio::join!(under_way, async { cluster.nodes[0].kill() });
        let outcome = Tool::start(&cluster.nodes[2], "cluster status").finish();
        assert!(outcome.code == Some(1) && outcome.stdout.concat().contains("does not answer"), "{outcome:?}");
        cluster.nodes[0].restart();
        cluster.await_spread().await;
        store(&client, "a.x", &sent[400..]).await;

        // A clean stop hands over what was only in memory too, and one of these nodes has it.
        enqueue(&client, "transient", ["kept"]).await;
        for place in 0..3 {
            cluster.nodes[place].stop();
            cluster.nodes[place].restart();
            cluster.await_whole().await;
        }
        assert_eq!(drain(&client, "d", "*.x").await, sent);
        assert_eq!(consume(&mut client.subscribe("transient").await.unwrap(), 1).await, ["kept"]);

        cluster.nodes[..2].iter_mut().for_each(Broker::kill);
        let last = &cluster.nodes[2];
        eventually("its lease ends", async || Api::of(last).get("/healthz").status == 503).await;
        assert_eq!(Api::of(last).get("/livez").status, 200);
        Api::of(last).get("/api/backlogs").refused(503, "unavailable");
        let refusal = async || Options::new().retry_first_connect(Default::default()).connect(&last.url()).await.err();
        eventually("the last node refuses", async || {
            refusal().await.is_some_and(|it| it.to_string().contains("unavailable"))
        })
        .await;
        let mut receipt = Box::pin(client.publish("a.x", "waits").persistent().send().await.unwrap());
        assert!(futures_lite::future::poll_once(&mut receipt).await.is_none());
        cluster.nodes[0].restart();
        assert_eq!(receipt.await.unwrap().backlogs, 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_damaged_log_and_a_lost_file_of_a_stream_are_fetched_again() {
    let config = "storage = { segment = '64 KiB', stream_file = '16 KiB' }";
    let (mut cluster, place) = (Cluster::found(1, config).await, 2);
    let client = connect(&cluster.nodes[0]).await;
    let create = async |copies: u8| {
        ask(&client, "$JS.API.STREAM.CREATE.s", json!({ "name": "s", "num_replicas": copies })).await
    };
    assert_eq!(create(5).await["error"]["err_code"], 10005);
    assert_eq!(create(2).await["cluster"], json!(null));
    let info = ask(&client, "$JS.API.STREAM.INFO.s", json!({})).await;
    assert_eq!(info["config"]["num_replicas"], 2);
    assert!(cluster.nodes.iter().any(|node| info["cluster"]["leader"] == peer_address(node)), "{info}");
    assert_eq!(info["cluster"]["replicas"].as_array().unwrap().len(), 2);
    store(&client, "s", numbered(300, 500)).await;

    let (dir, kind) = (cluster.nodes[place].data_dir(), |(path, _): &(PathBuf, u64), kind| {
        path.extension().is_some_and(|it| it == kind)
    });
    let find = |extension| files_in(&dir).into_iter().filter(|it| kind(it, extension)).min().map(|(path, _)| path);
    eventually("the node has a file", async || find("stream").is_some()).await;
    cluster.nodes[place].kill();
    fs::remove_file(find("stream").unwrap()).unwrap();
    fs::write(find("segment").unwrap(), "").unwrap();
    cluster.nodes[place].respawn();
    cluster.nodes[place].await_log("is cut short");
    cluster.await_whole().await;
    eventually("the damaged files are gone", async || files_in(&dir.join("damaged")).is_empty()).await;

    // Every node has the users, so guest ends on all of them.
    Api::of(&cluster.nodes[0]).add_administrator();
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
