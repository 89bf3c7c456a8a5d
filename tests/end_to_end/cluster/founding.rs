//! Founding a cluster, and leaving one with its data.

use std::fs;
use std::path::PathBuf;

use super::{Cluster, KEY, key_file};
use crate::clients::*;
use crate::fixture::{self, replace_data};
use crate::harness::{BAD_SETTINGS, Broker};
use crate::http::Api;
use crate::tool::Tool;

fn contents(node: &Broker) -> Vec<(PathBuf, Vec<u8>)> {
    node.files().into_iter().map(|(path, _)| (path.clone(), fs::read(path).unwrap())).collect()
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
    cluster.await_spread().await;
    let outcome = Tool::start(&cluster.nodes[1], &format!("backup {}", single.data_dir().display())).finish();
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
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
async fn a_founding_that_cannot_be_right_is_refused_and_changes_no_data() {
    let mut cluster = Cluster::apart(1, SMALL_SEGMENTS);
    for node in &mut cluster.nodes[1..] {
        store(&connect(node).await, "a", ["data"]).await;
        node.stop();
    }
    let (before, peers) = (Vec::from_iter(cluster.nodes.iter().map(contents)), cluster.peers());
    cluster.join(0, &peers);

    fs::write(key_file(&cluster.nodes[1]), KEY.replace('1', "2")).unwrap();
    cluster.join(1, &peers);
    cluster.nodes[..2].iter().for_each(|node| _ = node.await_log("has another key; copy the same key file"));
    fs::write(key_file(&cluster.nodes[1]), format!("\u{feff}{KEY}\r\n")).unwrap();

    cluster.join(1, &[peers[0].clone(), peers[1].clone(), peers[1].replace(":7500", ":7501")]);
    cluster.nodes[..2].iter().for_each(|node| _ = node.await_log("give every node the same --peers"));
    // A node may log its refusal of the other's call before it has made its own, which is what its status tells of.
    let status = || Tool::start(&cluster.nodes[0], "cluster status");
    eventually("the status is current", async || status().finish().stderr.concat().contains("has the peers")).await;
    status().fails_with("give every node the same --peers");
    assert_eq!(Api::of(&cluster.nodes[0]).get("/livez").status, 200);

    cluster.join(1, &peers);
    cluster.join(2, &peers);
    cluster.nodes[2].await_log("only one node can bring data to a founding");
    assert_eq!(cluster.nodes[2].wait().code(), Some(BAD_SETTINGS));
    assert!(Vec::from_iter(cluster.nodes.iter().map(contents)) == before, "the data has changed");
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
}
