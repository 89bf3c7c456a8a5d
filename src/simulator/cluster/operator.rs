//! The operator owns the changes to a cluster's roster: it has nodes join, removes them, and balances the leads.

use std::sync::Arc;

use fastrand::Rng;

use super::node::Node;
use crate::catalog::{NodeId, Request, Roster};

#[derive(Default)]
pub struct Operator {
    /// The latest roster that any node has known.
    pub roster: Arc<Roster>,
    /// A request holds a clone of this until it is answered or lost.
    is_asking: Arc<()>,
}

impl Operator {
    pub fn new(roster: Arc<Roster>) -> Self {
        Self { roster, ..Self::default() }
    }

    /// Starts the nodes that have joined, and drops a leaving node once no group needs it, as the commands would.
    pub fn step(&mut self, nodes: &mut [Node], rng: &mut Rng) {
        let latest = nodes.iter().filter_map(|node| node.roster.as_ref()).max_by_key(|it| it.version);
        latest.filter(|it| it.version > self.roster.version).into_iter().for_each(|it| self.roster = it.clone());
        let leaving = self.roster.nodes.iter().find(|it| it.is_leaving).map(|it| it.id);
        if let Some(id) = leaving.filter(|&id| rng.u8(..32) == 0 && self.is_unneeded(nodes, id)) {
            self.ask(nodes, self.roster.dropped(id), rng);
        }
    }

    fn is_unneeded(&self, nodes: &[Node], id: NodeId) -> bool {
        let all = Vec::from_iter(nodes.iter().map(Node::reports));
        (0..self.roster.copies.len()).all(|group| {
            let last = all.iter().filter_map(|it| it.get(group)).max_by_key(|it| (it.term, it.copies.len()));
            last.is_some_and(|it| !it.copies.is_empty() && it.copies.iter().all(|copy| copy.node != id))
        })
    }

    /// Has the first node join that is not in the roster, and so gets its place as its ID.
    pub fn grow(&mut self, nodes: &mut [Node], rng: &mut Rng) {
        let spare = nodes.iter().find(|node| self.roster.node(node.id).is_none());
        if let Some(roster) =
            spare.filter(|it| it.server.is_none()).and_then(|it| self.roster.with_node(&it.address).ok())
        {
            self.ask(nodes, roster, rng);
        }
    }

    pub fn remove(&mut self, nodes: &mut [Node], id: NodeId, rng: &mut Rng) {
        self.roster.without_node(id).into_iter().for_each(|roster| self.ask(nodes, roster, rng));
    }

    pub fn balance(&mut self, nodes: &mut [Node], rng: &mut Rng) {
        self.ask(nodes, self.roster.balanced(), rng);
    }

    pub fn is_idle(&self) -> bool {
        Arc::strong_count(&self.is_asking) == 1
    }

    fn ask(&mut self, nodes: &mut [Node], roster: Roster, rng: &mut Rng) {
        let open = Vec::from_iter(nodes.iter_mut().filter(|node| node.is_open()));
        if let Some(node) = rng.choice(open).filter(|_| self.is_idle()) {
            let (home, token) = (&mut node.server.as_mut().unwrap().shards[0], self.is_asking.clone());
            home.sessions.admin().ask_controller(Request::SetRoster(roster.into()), Box::new(move |_| drop(token)));
        }
    }
}
