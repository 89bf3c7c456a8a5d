//! Clusters of real nodes. `tests/clients` has the long runs under load.

mod failures;
mod founding;
mod members;
mod one_broker;

use std::fs;
use std::path::PathBuf;

use corecast::client::Client;
use serde_json::Value;

use crate::clients::eventually;
use crate::harness::Broker;
use crate::tool::Tool;

const KEY: &str = "1111111111111111111111111111111111111111111111111111111111111111";

struct Cluster {
    /// The founders come first, in the order of their addresses.
    nodes: Vec<Broker>,
    shards: usize,
    config: String,
}

fn peer_address(node: &Broker) -> String {
    format!("{}:7500", node.address.split(':').next().unwrap())
}

fn key_file(node: &Broker) -> PathBuf {
    node.data_dir().with_file_name("key")
}

impl Cluster {
    /// Gives three single nodes that are running.
    fn apart(shards: usize, config: &str) -> Self {
        let mut cluster = Self { nodes: Vec::new(), shards, config: config.into() };
        (0..3).for_each(|_| cluster.add_single());
        cluster.nodes.sort_by_key(peer_address);
        cluster
    }

    fn add_single(&mut self) {
        let node = Broker::with_config(self.shards, &self.config);
        fs::write(key_file(&node), KEY).unwrap();
        self.nodes.push(node);
    }

    async fn found(shards: usize, config: &str) -> Self {
        let mut cluster = Self::apart(shards, config);
        cluster.join_all();
        cluster.await_spread().await;
        cluster
    }

    fn peers(&self) -> Vec<String> {
        self.nodes.iter().map(peer_address).collect()
    }

    fn join_all(&mut self) {
        self.nodes.iter_mut().for_each(Broker::kill);
        (0..3).for_each(|place| self.join(place, &self.peers()));
    }

    fn join(&mut self, place: usize, peers: &[String]) {
        self.configure(place, peers, "");
        self.nodes[place].respawn();
    }

    /// `more` follows the keys of `[cluster]` that every node has.
    fn configure(&mut self, place: usize, peers: &[String], more: &str) {
        let (node, config) = (&mut self.nodes[place], &self.config);
        let cluster =
            format!("address = {:?}\npeers = {peers:?}\nkey_file = 'key'\ntimeout = '250ms'", peer_address(node));
        node.reconfigure(self.shards, &format!("{config}\n[cluster]\n{cluster}\n{more}"));
    }

    /// Waits until just these nodes are members, all is well, and `holds` for each partition.
    async fn await_groups(&self, what: &str, holds: impl Fn(&Value) -> bool) {
        eventually(what, async || {
            let outcome = Tool::start(&self.nodes[1], "cluster status --json").finish();
            let status: Value = serde_json::from_str(&outcome.stdout.concat()).unwrap_or_default();
            outcome.code == Some(0)
                && status["nodes"].as_array().unwrap().len() == self.nodes.len()
                && status["groups"].as_array().unwrap().iter().all(&holds)
        })
        .await;
    }

    async fn await_whole(&self) {
        self.await_groups("the cluster is whole", |_| true).await;
    }

    async fn await_spread(&self) {
        self.await_groups("the leads are spread", |group| group["leader"] == group["wanted_leader"]).await;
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
