//! Plans rosters. Each gives the nodes that stay equally many copies and leads, to within one.

use std::collections::VecDeque;

use super::roster::{MAX_NODES, NodeId, Roster, RosterNode};
use crate::placement::{MAX_COPIES, MAX_SHARDS};

/// Why the nodes cannot change as asked. The roster stays as it is.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RosterError {
    #[error(
        "the cluster has room for only {max} nodes; remove one first, or found a new cluster with fewer partitions or shards"
    )]
    NoRoom { max: usize },
    #[error("each partition has {copies} copies, so the cluster needs that many nodes; add another node first")]
    TooFewNodes { copies: usize },
    #[error("the cluster has no such node; see `corecast cluster status` for those that it has")]
    UnknownNode,
}

impl Roster {
    /// Gives the first roster. The nodes' IDs are the places of their `addresses`, which all founders must have sorted.
    ///
    /// Numbers that no cluster can have give a roster that is not valid.
    pub fn founding(addresses: &[String], shards: usize, partitions: usize, copies: usize, protocol: u32) -> Self {
        let node =
            |(address, id): (&String, u8)| RosterNode { id: NodeId(id), address: address.clone(), is_leaving: false };
        let nodes = Vec::from_iter(addresses.iter().zip(0..=u8::MAX).map(node));
        // The partitions take the nodes in turn, one shard's after another's, so each shard's are spread evenly too.
        let (count, mut order) = (nodes.len().max(1), Vec::from_iter(0..partitions));
        order.sort_by_key(|group| group % shards.max(1));
        // After this many partitions the same nodes come up again, and then the next of them leads.
        let period = (1..count).find(|turns| (turns * copies).is_multiple_of(count)).unwrap_or(count);
        let mut all = vec![Vec::new(); partitions];
        for (turn, group) in order.into_iter().enumerate() {
            let node = |place| NodeId(((turn * copies + (place + turn % count / period) % copies) % count) as u8);
            all[group] = (0..copies).map(node).collect();
        }
        Self { version: 0, shards, nodes, copies: all, balanced: 0, protocol }
    }

    /// Whether a roster from a peer or a disk is one that the nodes can work with.
    pub fn is_valid(&self) -> bool {
        let is_new = |(place, node): (usize, &RosterNode)| {
            self.nodes[..place].iter().all(|earlier| earlier.id < node.id && earlier.address != node.address)
        };
        let is_staying = |&id: &NodeId| self.node(id).is_some_and(|node| !node.is_leaving);
        let is_placed = |nodes: &Vec<NodeId>| {
            nodes.len() == self.copy_count()
                && nodes.iter().enumerate().all(|(place, id)| is_staying(id) && !nodes[..place].contains(id))
        };
        (1..=MAX_COPIES).contains(&self.copy_count())
            && self.nodes.iter().all(|node| node.id.index() < self.max_nodes() && !node.address.is_empty())
            && self.nodes.iter().enumerate().all(is_new)
            && self.copies.iter().all(is_placed)
            && (self.balanced..1 << 62).contains(&self.version)
    }

    /// How many copies each partition has.
    pub fn copy_count(&self) -> usize {
        self.copies.first().map_or(0, Vec::len)
    }

    /// How many nodes there may be, given that each partition and each home needs an ID.
    pub fn max_nodes(&self) -> usize {
        MAX_SHARDS.saturating_sub(self.copies.len()).checked_div(self.shards).unwrap_or(0).min(MAX_NODES)
    }

    /// Adds a node with the lowest free ID. One that is there already keeps its ID, and stays if it was leaving.
    pub fn with_node(&self, address: &str) -> Result<Self, RosterError> {
        let mut nodes = self.nodes.clone();
        if let Some(known) = nodes.iter_mut().find(|node| node.address == address) {
            known.is_leaving = false;
        } else {
            let max = self.max_nodes();
            let id =
                (0..max as u8).map(NodeId).find(|&id| self.node(id).is_none()).ok_or(RosterError::NoRoom { max })?;
            nodes.insert(id.index(), RosterNode { id, address: address.into(), is_leaving: false });
        }
        Ok(self.next(nodes))
    }

    /// Marks a node as leaving, and wants its copies elsewhere.
    pub fn without_node(&self, id: NodeId) -> Result<Self, RosterError> {
        let (mut nodes, copies) = (self.nodes.clone(), self.copy_count());
        nodes.iter_mut().find(|node| node.id == id).ok_or(RosterError::UnknownNode)?.is_leaving = true;
        if nodes.iter().filter(|node| !node.is_leaving).count() < copies {
            return Err(RosterError::TooFewNodes { copies });
        }
        Ok(self.next(nodes))
    }

    /// Takes a node out, if it is leaving.
    pub fn dropped(&self, id: NodeId) -> Self {
        self.next(self.nodes.iter().filter(|node| node.id != id || !node.is_leaving).cloned().collect())
    }

    /// Has every lead go to its wanted node, even where that loses transient state.
    pub fn balanced(&self) -> Self {
        Self { balanced: self.version + 1, ..self.next(self.nodes.clone()) }
    }

    fn next(&self, nodes: Vec<RosterNode>) -> Self {
        let staying = nodes.iter().filter(|node| !node.is_leaving).map(|node| node.id).collect();
        let mut plan = Plan { old: self, staying, copies: self.copies.clone() };
        plan.replace_leaving();
        while plan.level(Load::Copies) || plan.move_one_more() {}
        while plan.level(Load::Leads) {}
        Self { version: self.version + 1, nodes, copies: plan.copies, ..*self }
    }
}

/// The copies of the roster that follows `old`, while they are being chosen.
struct Plan<'a> {
    old: &'a Roster,
    staying: Vec<NodeId>,
    copies: Vec<Vec<NodeId>>,
}

#[derive(Clone, Copy)]
enum Load {
    Copies,
    Leads,
}

impl Load {
    fn is_on(self, node: NodeId, nodes: &[NodeId]) -> bool {
        match self {
            Self::Copies => nodes.contains(&node),
            Self::Leads => nodes[0] == node,
        }
    }
}

impl Plan<'_> {
    fn count(&self, load: Load, node: NodeId) -> usize {
        self.copies.iter().filter(|nodes| load.is_on(node, nodes)).count()
    }

    /// Counts only on the shard that runs `group`.
    fn count_beside(&self, load: Load, node: NodeId, group: usize) -> isize {
        let beside = self.copies.iter().skip(group % self.old.shards).step_by(self.old.shards);
        beside.filter(|nodes| load.is_on(node, nodes)).count() as isize
    }

    /// Gives the place of `from` in a group to `to`, which swaps with it if it has a place already.
    fn pass(&mut self, group: usize, from: NodeId, to: NodeId) {
        for node in self.copies[group].iter_mut().filter(|node| [from, to].contains(node)) {
            *node = if *node == from { to } else { from };
        }
    }

    fn replace_leaving(&mut self) {
        for (group, nodes) in self.old.copies.iter().enumerate() {
            for from in Vec::from_iter(nodes.iter().copied().filter(|node| !self.staying.contains(node))) {
                let free = self.staying.iter().copied().filter(|node| !self.copies[group].contains(node));
                let to =
                    free.min_by_key(|&to| (self.count(Load::Copies, to), self.count_beside(Load::Copies, to, group)));
                self.pass(group, from, to.expect("as many nodes stay as there are copies"));
            }
        }
    }

    /// Gives the group in which `to` can best take some load from `from`, without any more data having to move.
    fn free_pass(&self, load: Load, from: NodeId, to: NodeId) -> Option<usize> {
        let is_free = |&group: &usize| match load {
            Load::Copies => !self.old.copies[group].contains(&from) && !self.copies[group].contains(&to),
            Load::Leads => self.copies[group].contains(&to),
        };
        let groups = (0..self.copies.len()).filter(|&group| load.is_on(from, &self.copies[group])).filter(is_free);
        groups.max_by_key(|&group| self.count_beside(load, from, group) - self.count_beside(load, to, group))
    }

    /// Takes some load from a node to one that has at least two less, by the shortest chain of free passes. Says
    /// whether there was such a chain.
    fn level(&mut self, load: Load) -> bool {
        let mut counts = Vec::from_iter(self.staying.iter().map(|&node| (self.count(load, node), node)));
        counts.sort_unstable();
        for &(most, start) in counts.iter().rev().take_while(|(count, _)| *count > counts[0].0 + 1) {
            let (mut chains, mut unseen) = (VecDeque::from([(start, Vec::new())]), counts.clone());
            while let Some((from, chain)) = chains.pop_front() {
                for (count, to) in unseen.clone().into_iter().filter(|&(_, to)| to != start) {
                    let Some(group) = self.free_pass(load, from, to) else { continue };
                    let chain = [&chain[..], &[(group, from, to)]].concat();
                    if count + 1 < most {
                        chain.into_iter().rev().for_each(|(group, from, to)| self.pass(group, from, to));
                        return true;
                    }
                    unseen.retain(|&(_, node)| node != to);
                    chains.push_back((to, chain));
                }
            }
        }
        false
    }

    /// Moves a copy from the node with the most to the one with the fewest, unless they are even. Says whether it has.
    fn move_one_more(&mut self) -> bool {
        let loads = self.staying.iter().map(|&it| (self.count(Load::Copies, it), self.count(Load::Leads, it), it));
        let Some(((most, its_leads, from), (fewest, leads, to))) = loads.clone().max().zip(loads.min()) else {
            return false;
        };
        let is_movable = |&group: &usize| self.copies[group].contains(&from) && !self.copies[group].contains(&to);
        // A lead goes with its copy, which spares a later handover if the leads are uneven too.
        let merit = |&group: &usize| {
            let gap = self.count_beside(Load::Copies, from, group) - self.count_beside(Load::Copies, to, group);
            (gap, (self.copies[group][0] == from) == (its_leads > leads + 1))
        };
        let group = (0..self.copies.len()).filter(is_movable).max_by_key(merit).filter(|_| most > fewest + 1);
        group.map(|group| self.pass(group, from, to)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn founding(nodes: usize, shards: usize, partitions: usize, copies: usize) -> Roster {
        Roster::founding(&Vec::from_iter((0..nodes).map(|it| format!("n{it:02}"))), shards, partitions, copies, 1)
    }

    /// Whether the nodes that stay have equally many of these groups' copies and leads, to within one.
    fn is_even<'a>(roster: &Roster, groups: impl Iterator<Item = &'a Vec<NodeId>> + Clone) -> bool {
        [Load::Copies, Load::Leads].into_iter().all(|load| {
            let staying = roster.nodes.iter().filter(|node| !node.is_leaving);
            let counts = staying.map(|node| groups.clone().filter(|nodes| load.is_on(node.id, nodes)).count());
            counts.clone().max() <= counts.min().map(|fewest| fewest + 1)
        })
    }

    fn copies_on(roster: &Roster, node: NodeId) -> usize {
        roster.copies.iter().filter(|nodes| nodes.contains(&node)).count()
    }

    fn moved(old: &Roster, new: &Roster) -> usize {
        old.copies.iter().zip(&new.copies).map(|(old, new)| new.iter().filter(|it| !old.contains(it)).count()).sum()
    }

    #[test]
    fn a_cluster_neither_outgrows_its_ids_nor_shrinks_below_its_copies() {
        let roster = founding(3, 64, 64, 3);
        assert_eq!(roster.with_node("new"), Err(RosterError::NoRoom { max: 3 }));
        assert_eq!(roster.without_node(NodeId(1)), Err(RosterError::TooFewNodes { copies: 3 }));
        assert_eq!(roster.without_node(NodeId(3)), Err(RosterError::UnknownNode));
    }

    #[test]
    fn impossible_numbers_give_no_valid_roster() {
        for (nodes, shards, partitions, copies) in
            [(0, 1, 1, 3), (3, 0, 1, 3), (3, 1, 0, 3), (3, 1, 1, 0), (2, 1, 1, 3), (7, 1, 1, 7), (4, 64, 64, 3)]
        {
            assert!(!founding(nodes, shards, partitions, copies).is_valid());
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_founding_is_even_on_every_shard(spare in 0..9_usize, shards in 1..9_usize, partitions in 1..65_usize, five: bool) {
            let copies = if five { 5 } else { 3 };
            let roster = founding(copies + spare, shards, partitions, copies);
            prop_assert!(roster.is_valid() && is_even(&roster, roster.copies.iter()));
            prop_assert!((0..shards).all(|shard| is_even(&roster, roster.copies.iter().skip(shard).step_by(shards))));
        }

        #[test]
        fn every_change_leaves_the_nodes_even_and_moves_few_copies(
            spare in 0..4_usize,
            shards in 1..5_usize,
            partitions in 1..33_usize,
            five: bool,
            steps in prop::collection::vec((0..4, any::<prop::sample::Index>()), 1..10),
        ) {
            let copies = if five { 5 } else { 3 };
            let mut old = founding(copies + spare, shards, partitions, copies);
            for (what, pick) in steps {
                let id = pick.get(&old.nodes).id;
                let (new, most) = match what {
                    0 => {
                        let new = old.with_node(&format!("new{}", old.version)).unwrap();
                        let added = new.nodes.iter().find(|node| old.node(node.id).is_none()).unwrap().id;
                        prop_assert!((0..added.0).all(|lower| old.node(NodeId(lower)).is_some()));
                        let staying = new.nodes.iter().filter(|node| !node.is_leaving).count();
                        (new, partitions * copies / staying)
                    }
                    // A node that is short of copies may be in all the leaving one's groups, and must get others.
                    1 => match old.without_node(id) {
                        Ok(new) => (new, 2 * copies_on(&old, id)),
                        Err(_) => continue,
                    },
                    2 => (old.dropped(id), 0),
                    _ => (old.balanced(), 0),
                };
                prop_assert!(new.is_valid() && new.version == old.version + 1 && is_even(&new, new.copies.iter()));
                prop_assert!(moved(&old, &new) <= most && (what < 2 || new.copies == old.copies));
                old = new;
            }
        }
    }
}
