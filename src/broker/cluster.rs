//! What a shard's broker knows of the cluster that its node is in, for telling its clients. `cluster` keeps it current.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::catalog::{NodeId, Roster};
use crate::placement::ShardId;
use crate::time::Time;

#[derive(Clone, Debug, Default)]
pub struct ClusterView {
    pub name: String,
    /// They are at the places of their IDs. A number that no node has is one with an empty address.
    pub nodes: Vec<Node>,
    /// The places among those of this node, and of the one that leads partition 0.
    pub own: usize,
    pub leader: Option<usize>,
    pub roster: Arc<Roster>,
    /// The node of each broker that this home has a channel to, be it a partition's owner or another home.
    pub places: BTreeMap<ShardId, NodeId>,
    /// Whether clients get in.
    pub is_open: bool,
    /// Until this node has the users, it would take the cluster for one that has none, and let guest in.
    pub knows_users: bool,
    /// The nodes that have a copy of each partition, and how each copy is doing.
    pub copies: BTreeMap<ShardId, Vec<(NodeId, CopyHealth)>>,
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    /// Where the other nodes reach it, which is also its name.
    pub address: String,
    /// Where clients reach it, each as `scheme://host:port`.
    pub urls: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyHealth {
    pub is_in_step: bool,
    pub silent_since: Option<Time>,
}

impl Node {
    pub const NATIVE: &str = "corecast";
    pub const UDP: &str = "corecast+udp";
    pub const WEBSOCKET: &str = "corecast+ws";
    pub const NATS: &str = "nats";
    pub const HTTP: &str = "http";

    /// Gives the `host:port` of the listener with one of those schemes.
    pub fn listener(&self, scheme: &str) -> Option<&str> {
        self.urls.iter().find_map(|url| url.strip_prefix(scheme)?.strip_prefix("://"))
    }
}

impl ClusterView {
    pub fn set_roster(&mut self, roster: Arc<Roster>) {
        for place in 0..roster.nodes.last().map_or(0, |it| it.id.index() + 1).max(self.nodes.len()) {
            let (id, address) = (NodeId(place as u8), roster.node(NodeId(place as u8)).map(|it| it.address.clone()));
            let node = self.node(id);
            // A node's URLs may come before the roster that has it.
            if address.is_none() && !node.address.is_empty() {
                node.urls.clear();
            }
            node.address = address.unwrap_or_default();
        }
        self.roster = roster;
    }

    pub fn set_urls(&mut self, node: NodeId, urls: Vec<String>) {
        self.node(node).urls = urls;
    }

    fn node(&mut self, id: NodeId) -> &mut Node {
        self.nodes.resize_with(self.nodes.len().max(id.index() + 1), Node::default);
        &mut self.nodes[id.index()]
    }

    /// Says why no client gets in, unless they do.
    pub fn refusal(&self) -> Option<&'static str> {
        match self.leader {
            _ if self.is_open => None,
            Some(_) => Some("this node has no lease from the leader of partition 0; try again, or try another node"),
            None => {
                Some("this node cannot reach a leader of partition 0; try another, and see that most nodes are running")
            }
        }
    }

    /// Gives the name of a node, unless this one has yet to hear of it.
    pub fn address_of(&self, node: NodeId) -> Option<&str> {
        self.nodes.get(node.index()).map(|node| node.address.as_str()).filter(|address| !address.is_empty())
    }

    /// Lists all the URLs that a native client could use, separated by commas.
    pub fn native_urls(&self) -> String {
        let all = self.nodes.iter().flat_map(|node| &node.urls).filter(|url| url.starts_with(Node::NATIVE));
        Vec::from_iter(all.map(String::as_str)).join(",")
    }

    /// Lists the nodes that have a copy which is not in step.
    pub fn lagging_nodes(&self) -> Vec<String> {
        let lagging = BTreeSet::from_iter(self.copies.values().flatten().filter(|it| !it.1.is_in_step).map(|it| it.0));
        lagging.into_iter().filter_map(|node| self.address_of(node)).map(String::from).collect()
    }
}
