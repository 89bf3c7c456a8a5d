//! What a shard's broker knows of the cluster that its node is in, for telling its clients. `cluster` keeps it current.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::catalog::{NodeId, Roster};

use crate::placement::ShardId;
use crate::time::Time;

#[derive(Clone, Debug, Default)]
pub struct ClusterView {
    pub name: String,
    pub nodes: Vec<Node>,
    /// The places among those of this node, and of the one that serves or is about to.
    pub own: usize,
    pub leader: Option<usize>,
    pub roster: Arc<Roster>,
    /// The node of each broker that this home has a channel to, be it a partition's owner or another home.
    pub places: BTreeMap<ShardId, NodeId>,
    /// Whether clients get in.
    pub is_open: bool,
    /// Until this node has the users, it would take the cluster for one that has none, and let guest in.
    pub knows_users: bool,
    /// How each node's copy of each shard's log is doing, while this node serves.
    pub copies: BTreeMap<ShardId, Vec<CopyHealth>>,
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    /// Where the other nodes reach it, which is also its name.
    pub address: String,
    /// Where clients reach it, each as `scheme://host:port`.
    pub urls: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// Says why no client gets in, unless they do.
    pub fn refusal(&self) -> Option<&'static str> {
        match self.leader {
            _ if self.is_open => None,
            Some(leader) if leader != self.own => {
                Some("this node is a standby; connect to another node of the cluster")
            }
            Some(_) => Some("this node is waiting for the other copies before it serves; try again in a moment"),
            None => Some("this node knows of no leader; try another, and see that most nodes are running"),
        }
    }

    /// Lists all the URLs that a native client could use, separated by commas.
    pub fn native_urls(&self) -> String {
        let all = self.nodes.iter().flat_map(|node| &node.urls).filter(|url| url.starts_with(Node::NATIVE));
        Vec::from_iter(all.map(String::as_str)).join(",")
    }

    /// Lists the nodes that have a copy which is not in step.
    pub fn lagging_nodes(&self) -> Vec<String> {
        let is_lagging =
            |place: usize| self.copies.values().any(|copies| copies.get(place).is_some_and(|it| !it.is_in_step));
        self.nodes
            .iter()
            .enumerate()
            .filter(|&(place, _)| is_lagging(place))
            .map(|(_, node)| node.address.clone())
            .collect()
    }
}
