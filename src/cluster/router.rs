//! Takes a shard's parcels to their brokers: on this shard, on another of this node, or over the link to another node.
//!
//! All parcels from one broker to another go the same way, and so keep their order. They are lost only while a node is
//! out of reach, and the channels to a node end when it goes out of reach.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use super::TICKS;
use super::frame::{BadFrame, LinkKind};
use super::parcel::{self, Parcel};
use super::peers::Links;
use crate::catalog::{MAX_NODES, NodeId, Roster};
use crate::placement::ShardId;

/// A node that has sent nothing for this many ticks is out of reach.
const MAX_SILENCE: u32 = 2 * TICKS;

pub struct Router {
    pub node: NodeId,
    pub shard: ShardId,
    pub roster: Arc<Roster>,
    links: Vec<Link>,
    /// The nodes that have gone out of reach, and whose channels are yet to be ended.
    pub lost: Vec<NodeId>,
    /// A node has come within reach, so channels to it need not wait for the next tick.
    pub has_found: bool,
    /// The parcels for this shard's brokers, and for those of the node's other shards.
    pub local: VecDeque<Parcel>,
    pub for_shards: VecDeque<(ShardId, Parcel)>,
}

#[derive(Default)]
struct Link {
    is_up: bool,
    is_reachable: bool,
    silence: u32,
    waiting: VecDeque<Parcel>,
    /// A frame is to be sent even if no parcel waits.
    is_due: bool,
}

impl Router {
    pub fn new(node: NodeId, shard: ShardId, roster: Arc<Roster>) -> Self {
        let (links, (lost, has_found, local, for_shards)) =
            ((0..MAX_NODES).map(|_| Link::default()).collect(), Default::default());
        Self { node, shard, roster, links, lost, has_found, local, for_shards }
    }

    pub fn reaches(&self, node: NodeId) -> bool {
        node == self.node || self.links.get(node.index()).is_some_and(|link| link.is_reachable)
    }

    /// Gives the roster's nodes that are within reach, this one included.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.roster.nodes.iter().map(|node| node.id).filter(|&node| self.reaches(node))
    }

    pub fn set_link(&mut self, node: NodeId, is_up: bool) {
        self.lose(node);
        (self.links[node.index()].is_up, self.links[node.index()].is_due) = (is_up, is_up);
    }

    fn lose(&mut self, node: NodeId) {
        let link = &mut self.links[node.index()];
        link.waiting.clear();
        self.lost.extend(mem::take(&mut link.is_reachable).then_some(node));
    }

    pub fn tick(&mut self) {
        for node in (0..MAX_NODES as u8).map(NodeId) {
            let link = &mut self.links[node.index()];
            (link.silence, link.is_due) = (link.silence.saturating_add(1), link.is_up);
            if link.silence >= MAX_SILENCE {
                self.lose(node);
            }
        }
    }

    /// Notes that bytes have come from a node. One large frame may take long, so they need not be a whole one.
    pub fn on_heard(&mut self, node: NodeId) {
        let link = &mut self.links[node.index()];
        link.silence = 0;
        // Until its channels have been ended, they must not go on as if nothing had been lost.
        if link.is_up && !self.lost.contains(&node) {
            self.has_found |= !mem::replace(&mut link.is_reachable, true);
        }
    }

    pub fn on_frame(&mut self, node: NodeId, frame: &[u8]) -> Result<(), BadFrame> {
        for parcel in parcel::decode(node, frame)? {
            let is_elsewhere = |id, node| self.roster.node_of_home(id).is_some_and(|it| it != node);
            if is_elsewhere(parcel.head.from, node) || is_elsewhere(parcel.head.to, self.node) {
                return Err(BadFrame);
            }
            self.deliver(parcel);
        }
        Ok(())
    }

    pub fn send(&mut self, parcel: Parcel) {
        if parcel.node == self.node {
            self.deliver(parcel);
        } else if self.reaches(parcel.node) {
            self.links[parcel.node.index()].waiting.push_back(parcel);
        }
    }

    fn deliver(&mut self, parcel: Parcel) {
        match self.roster.shard_of(parcel.head.to) {
            shard if shard == self.shard => self.local.push_back(parcel),
            shard => self.for_shards.push_back((shard, parcel)),
        }
    }

    /// Gives each link the frames that it has room for.
    pub fn flush(&mut self, links: &mut dyn Links) {
        for node in self.roster.nodes.iter().map(|node| node.id) {
            let link = &mut self.links[node.index()];
            while (link.is_due || !link.waiting.is_empty())
                && let Some(out) = links.output(node, LinkKind::Mesh)
            {
                parcel::encode(&mut link.waiting, out);
                link.is_due = false;
            }
        }
    }

    pub fn has_work(&self) -> bool {
        !self.local.is_empty() || !self.lost.is_empty() || self.has_found
    }
}
