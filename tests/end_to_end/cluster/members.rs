//! Joining and removing nodes, where that goes wrong.

use std::fs;

use super::{Cluster, peer_address};
use crate::clients::*;
use crate::harness::{BAD_SETTINGS, Broker};
use crate::tool::Tool;

/// Adds a machine with an empty data directory, whose node is not running.
fn add_empty(cluster: &mut Cluster) {
    cluster.add_single();
    let node = cluster.nodes.last_mut().unwrap();
    node.kill();
    fs::remove_dir_all(node.data_dir()).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn settings_that_differ_from_the_clusters_and_the_removal_of_one_of_three_nodes_are_refused() {
    let mut cluster = Cluster::found(1, SMALL_SEGMENTS).await;
    let peers = cluster.peers();
    add_empty(&mut cluster);
    // A newcomer is refused, and so is a member that starts again.
    for place in [3, 2] {
        for (shards, more, cause) in
            [(1, "partitions = 7", "partitions"), (1, "[family.ais]\nspread = 2", "spreads"), (2, "", "shards")]
        {
            cluster.shards = shards;
            cluster.configure(place, &peers, more);
            let refusal = cluster.nodes[place].refusal(BAD_SETTINGS);
            assert!(refusal.contains("the cluster") && refusal.contains(cause), "{refusal}");
        }
    }
    cluster.nodes.pop();
    cluster.shards = 1;
    cluster.join(2, &peers);
    cluster.await_whole().await;

    let remove = |address: &str| Tool::start(&cluster.nodes[0], &format!("cluster remove {address}"));
    remove(&peers[1]).fails_with("copies");
    remove(&peers[1].replace(":7500", ":7501")).fails_with("the cluster has no node");
    for command in ["cluster balance", "cluster upgrade"] {
        let outcome = Tool::start(&cluster.nodes[2], command).finish();
        assert_eq!(outcome.code, Some(0), "{outcome:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_removal_keeps_every_majority_can_be_cut_off_and_run_again_and_is_final() {
    let mut cluster = Cluster::found(2, SMALL_SEGMENTS).await;
    let (client, sent) = (connect(&cluster.nodes[0]).await, numbered(100, 2000));
    declare(&client, "d", "*.x").await;
    for family in 0..12 {
        store(&client, &format!("f{family}.x"), &sent).await;
    }
    drop(client);
    add_empty(&mut cluster);
    cluster.join(3, &cluster.peers()[..1]);
    cluster.await_spread().await;

    let command = format!("cluster remove {}", peer_address(&cluster.nodes[2]));
    cluster.nodes[3].kill();
    Tool::start(&cluster.nodes[0], &command).fails_with("would not have most of its copies");
    cluster.nodes[3].restart();
    cluster.await_whole().await;

    let removal = Tool::start(&cluster.nodes[0], &command);
    assert!(removal.next_note().contains("partitions that still need"));
    drop(removal);
    cluster.nodes.iter_mut().for_each(Broker::kill);
    cluster.nodes.iter_mut().for_each(Broker::respawn);
    eventually("the removal ends", async || Tool::start(&cluster.nodes[1], &command).finish().code == Some(0)).await;

    let mut removed = cluster.nodes.remove(2);
    removed.await_log("has been removed from its cluster");
    assert_eq!(removed.wait().code(), Some(BAD_SETTINGS));
    assert!(removed.refusal(BAD_SETTINGS).contains("start it with an empty data directory"));
    cluster.await_whole().await;
    let mut kept = drain(&connect(&cluster.nodes[2]).await, "d", "*.x").await;
    kept.sort();
    assert!(kept.chunks(12).eq(sent.iter().map(|payload| vec![payload.clone(); 12])), "{} are kept", kept.len());
}
