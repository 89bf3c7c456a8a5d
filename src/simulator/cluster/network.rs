//! The network owns the links between the nodes' shards. As with TCP, each brings its bytes in order until it is reset,
//! and a cut only holds them up.

use std::collections::BTreeMap;
use std::time::Instant;

use bytes::BytesMut;
use fastrand::Rng;

use super::node::Node;
use crate::cluster::frame::LinkKind;
use crate::simulator::shard::Shard;
use crate::simulator::wire::take_some;

pub struct Network {
    links: Vec<Link>,
    /// Nothing gets from the first node to the second until this time.
    cuts: BTreeMap<(usize, usize), Instant>,
}

struct Link {
    nodes: [usize; 2],
    shard: usize,
    kind: LinkKind,
    /// The starts of the processes that it was made between, or `None` once it has been reset.
    starts: Option<[u32; 2]>,
    /// What each end has received of its next frame.
    inputs: [BytesMut; 2],
}

impl Network {
    pub fn new(nodes: usize, shards: usize) -> Self {
        let pairs = (0..nodes).flat_map(|low| (low + 1..nodes).map(move |high| [low, high]));
        let all =
            pairs.flat_map(|nodes| (0..shards).flat_map(move |shard| LinkKind::ALL.map(|kind| (nodes, shard, kind))));
        let links =
            all.map(|(nodes, shard, kind)| Link { nodes, shard, kind, starts: None, inputs: Default::default() });
        Self { links: links.collect(), cuts: BTreeMap::new() }
    }

    pub fn cut(&mut self, from: usize, to: usize, until: Instant) {
        self.cuts.insert((from, to), until);
    }

    pub fn heal(&mut self) {
        self.cuts.clear();
    }

    /// Breaks any one link, which loses what is under way on it.
    pub fn reset_one(&mut self, rng: &mut Rng) {
        rng.choice(&mut self.links).unwrap().starts = None;
    }

    pub fn step(&mut self, nodes: &mut [Node], now: Instant, rng: &mut Rng) {
        let is_cut = |from, to| self.cuts.get(&(from, to)).is_some_and(|&until| now < until);
        for link in &mut self.links {
            let [low, high] = link.nodes;
            let starts = link.nodes.map(|it| nodes[it].server.as_ref().map_or(0, |_| nodes[it].starts));
            let are_known = nodes[low].knows(nodes[high].id) && nodes[high].knows(nodes[low].id);
            if link.starts == Some(starts) && are_known {
                for (end, from, to) in [(0, high, low), (1, low, high)] {
                    if !is_cut(from, to) && nodes[to].is_running(now) && rng.u8(..4) > 0 {
                        link.deliver(nodes, (end, from, to), now, rng);
                    }
                }
            } else if rng.u8(..8) == 0 {
                // An end that is cut off, or whose peer has lost its power, may not notice for a while.
                let is_reachable = !is_cut(low, high) && !is_cut(high, low);
                let can_greet = is_reachable && link.nodes.iter().all(|&it| nodes[it].is_running(now));
                for (from, to) in [(low, high), (high, low)].into_iter().filter(|_| can_greet) {
                    nodes[from].roster.clone().iter().for_each(|roster| nodes[to].learn(roster));
                }
                let is_up = can_greet && are_known;
                if is_up || is_reachable && rng.u8(..8) == 0 {
                    [(low, high), (high, low)].into_iter().for_each(|(own, other)| link.set(nodes, own, other, is_up));
                    (link.starts, link.inputs) = (is_up.then_some(starts), Default::default());
                }
            }
        }
    }
}

impl Link {
    fn shard<'a>(&self, node: &'a mut Node) -> Option<&'a mut Shard> {
        Some(&mut node.server.as_mut()?.shards[self.shard])
    }

    fn set(&self, nodes: &mut [Node], own: usize, other: usize, is_up: bool) {
        let key = (nodes[other].id, self.kind);
        let Some(Shard { cluster: Some((member, outputs)), is_woken, .. }) = self.shard(&mut nodes[own]) else {
            return;
        };
        if outputs.0.remove(&key).is_some() {
            member.set_link(key.0, key.1, false);
            *is_woken = true;
        }
        if is_up {
            outputs.0.insert(key, Vec::new());
            member.set_link(key.0, key.1, true);
        }
    }

    fn deliver(&mut self, nodes: &mut [Node], (end, from, to): (usize, usize, usize), now: Instant, rng: &mut Rng) {
        let (sender_id, receiver_id) = (nodes[from].id, nodes[to].id);
        let sender = self.shard(&mut nodes[from]).unwrap();
        let output = sender.cluster.as_mut().unwrap().1.0.get_mut(&(receiver_id, self.kind)).unwrap();
        if output.is_empty() {
            return;
        }
        // A sender may have more frames, for which the link has had no room.
        sender.is_woken |= output.len() >= 64 * 1024;
        self.inputs[end].extend_from_slice(&take_some(output, rng));
        let now = now - nodes[to].server.as_ref().unwrap().lag;
        let receiver = self.shard(&mut nodes[to]).unwrap();
        receiver.cluster.as_mut().unwrap().0.receive(now, sender_id, self.kind, &mut self.inputs[end]).unwrap();
        receiver.is_woken = true;
    }
}
