//! This module owns the runs in which partitions move by plan, and the clients of a node that stays must notice nothing.

use std::collections::BTreeSet;

use super::{Cluster, Shape, TIMEOUT};
use crate::catalog::NodeId;
use crate::simulator::subscriber::Role;

/// Each node but the clients' is restarted, two more nodes join, and two are removed, all under load.
pub fn maintenance(seed: u64) -> u64 {
    let shape = Shape { spares: 2, ..Shape::random(3, seed) };
    let mut cluster = Cluster::new(seed, shape, false);
    let home = cluster.rng.usize(..3);

    cluster.clients.paused.clear();
    cluster.move_clients([Some(home); 2]);
    cluster.wait(8 * TIMEOUT);
    let wires = cluster.wires.len();
    for node in (0..3).filter(|&node| node != home) {
        let starts = cluster.nodes[node].starts;
        cluster.nodes[node].is_stopping = true;
        cluster.load_until("a node is back", |it| it.nodes[node].starts > starts && it.is_whole());
    }
    for count in [4, 5] {
        cluster.operator.grow(&mut cluster.nodes, &mut cluster.rng);
        cluster.load_until("a node has joined", |it| it.operator.roster.nodes.len() == count && it.is_whole());
    }
    for (node, count) in (0..3).filter(|&node| node != home).zip([4, 3]) {
        cluster.operator.remove(&mut cluster.nodes, NodeId(node as u8), &mut cluster.rng);
        cluster.load_until("a node is removed", |it| it.operator.roster.nodes.len() == count && it.is_whole());
    }
    cluster.wait(2 * TIMEOUT);
    assert_eq!(cluster.wires.len(), wires, "a client has had to connect again");
    let on_feed = cluster.clients.model.0.iter().filter(|(_, it)| !it.is_persistent && it.subject.ends_with(".x"));
    let listener = cluster.clients.subscribers.iter().rfind(|it| it.role == Role::Listener).unwrap();
    let missed = BTreeSet::from_iter(on_feed.map(|(stamp, _)| stamp).filter(|it| !listener.seen_plain.contains(it)));
    assert!(missed.is_empty(), "a listener has missed the plain messages {missed:?}");
    cluster.finish(None)
}

impl Cluster {
    fn load_until(&mut self, what: &str, is_done: impl Fn(&Self) -> bool) {
        self.run_until(
            what,
            |it| is_done(it) && it.operator.is_idle(),
            |it| if it.rng.u8(..4) == 0 { it.round_with_load() } else { it.round() },
        );
    }
}
