//! The IDs of a group's copies, and how its list of members changes.
//!
//! An ID lives and dies with its log. A copy that came back empty under its old ID could vote twice in one term, or
//! help to elect a leader that lacks what it had acknowledged. So it joins as a learner with a new ID, and takes the old
//! voter's place once it has been filled. A copy moves to another node in the same way.
//!
//! Only an empty copy is ever added. So one that has been removed stays out for good, and may be erased.

use raft::prelude::{ConfChangeSingle, ConfChangeTransition, ConfChangeType, ConfChangeV2, ConfState};
use raft::{RawNode, Storage};

use crate::catalog::MAX_NODES;
pub use crate::catalog::NodeId;
use crate::log::{Base, MAX_COPIES, Members};
use crate::message::Reader;
use crate::sabotage::Sabotage;

pub fn new_replica_id(node: NodeId, random: &mut fastrand::Rng) -> u64 {
    let unique = if Sabotage::ReuseReplicaId.is_on() { 1 } else { random.u64(1..1 << 53) };
    unique << 8 | u64::from(node.0)
}

/// Gives what a new group starts from: its founder is the only voter.
pub fn founding_base(founder: u64) -> Base {
    Base { index: 1, term: 1, members: Members { voters: list([founder]), ..Members::default() } }
}

/// Some nodes, with a bit for each.
#[derive(Clone, Copy, Default)]
pub struct NodeSet(u64);

const _: () = assert!(MAX_NODES <= u64::BITS as usize);

impl NodeSet {
    pub fn insert(&mut self, node: NodeId) {
        self.0 |= 1 << node.0;
    }

    pub fn iter(self) -> impl Iterator<Item = NodeId> + Clone {
        let rests = std::iter::successors(Some(self.0), |rest| Some(rest & rest.wrapping_sub(1)));
        rests.take_while(|&rest| rest != 0).map(|rest| NodeId(rest.trailing_zeros() as u8))
    }
}

type List = [u64; MAX_COPIES];

pub fn ids(list: &List) -> impl Iterator<Item = u64> + Clone {
    list.iter().copied().filter(|&id| id != 0)
}

/// Gives the IDs in all three lists, some of them twice.
pub fn all(Members { voters, outgoing, learners }: &Members) -> impl Iterator<Item = u64> {
    [voters, outgoing, learners].into_iter().flat_map(ids)
}

fn list(ids: impl IntoIterator<Item = u64>) -> List {
    let mut sorted = Vec::from_iter(ids);
    sorted.sort_unstable_by_key(|&id| NodeId::of(id));
    std::array::from_fn(|place| sorted.get(place).copied().unwrap_or(0))
}

pub fn on_node(list: &List, node: NodeId) -> Option<u64> {
    ids(list).find(|&id| NodeId::of(id) == node)
}

pub fn is_joint(members: &Members) -> bool {
    ids(&members.outgoing).next().is_some()
}

/// Gives the highest value that a majority of the voters have, and also a majority of any outgoing ones.
pub fn of_majority<T: Ord + Copy>(members: &Members, value: impl Fn(u64) -> T) -> Option<T> {
    let of_list = |list: &List| {
        let mut values = smallvec::SmallVec::<[T; MAX_COPIES]>::from_iter(ids(list).map(&value));
        values.sort_unstable();
        values.get(values.len().checked_sub(1)? / 2).copied()
    };
    of_list(&members.voters).into_iter().chain(of_list(&members.outgoing)).min()
}

pub fn encode(Members { voters, outgoing, learners }: &Members, out: &mut Vec<u8>) {
    out.extend([voters, outgoing, learners].into_iter().flatten().flat_map(|id| id.to_le_bytes()));
}

/// Reads members that Raft can work with: there is a voter, no list has a node twice, and no learner votes.
pub fn decode(reader: &mut Reader<'_>) -> Option<Members> {
    let mut lists = [List::default(); 3];
    lists.as_flattened_mut().iter_mut().try_for_each(|id| reader.u64().map(|read| *id = read))?;
    let is_valid = |list: &List| {
        let is_alone = |id| ids(list).filter(|&it| NodeId::of(it) == NodeId::of(id)).count() == 1;
        ids(list).all(|id| id < 1 << 62 && NodeId::of(id).index() < MAX_NODES && is_alone(id))
    };
    let [voters, outgoing, learners] = lists;
    let are_apart = ids(&learners).all(|id| !voters.contains(&id) && !outgoing.contains(&id));
    (lists.iter().all(is_valid) && are_apart && ids(&voters).next().is_some()).then_some(Members {
        voters,
        outgoing,
        learners,
    })
}

pub fn conf_state(members: &Members) -> ConfState {
    let [voters, voters_outgoing, learners] =
        [&members.voters, &members.outgoing, &members.learners].map(|it| ids(it).collect());
    ConfState { voters, voters_outgoing, learners, ..ConfState::default() }
}

/// Makes Raft use these members. An entry has the whole list rather than a change, so that no protobuf is ever parsed.
pub fn apply(raft: &mut RawNode<impl Storage>, members: &Members) {
    let (old, new) = (raft.raft.prs().conf().to_conf_state(), conf_state(members));
    let mut change = |transition, changes: Vec<ConfChangeSingle>| {
        // Only members that no leader would have listed can be refused, and Raft then keeps those that it has.
        _ = raft.apply_conf_change(&ConfChangeV2 { transition, changes: changes.into(), ..ConfChangeV2::default() });
    };
    let only_in = |these: &[u64], others: &[u64], change_type| {
        let single = |&node_id| ConfChangeSingle { change_type, node_id, ..ConfChangeSingle::default() };
        Vec::from_iter(these.iter().filter(|id| !others.contains(id)).map(single))
    };
    if !old.voters_outgoing.is_empty() {
        change(ConfChangeTransition::Auto, Vec::new());
    }
    if is_joint(members) {
        let added = only_in(&new.voters, &old.voters, ConfChangeType::AddNode);
        change(
            ConfChangeTransition::Explicit,
            [added, only_in(&old.voters, &new.voters, ConfChangeType::RemoveNode)].concat(),
        );
    }
    let removed = only_in(&old.learners, &[&new.learners[..], &new.voters].concat(), ConfChangeType::RemoveNode);
    for single in removed.into_iter().chain(only_in(&new.learners, &old.learners, ConfChangeType::AddLearnerNode)) {
        change(ConfChangeTransition::Auto, vec![single]);
    }
}

/// A copy on another node that has lately been heard.
#[derive(Clone, Copy)]
pub struct Heard {
    pub id: u64,
    pub is_empty: bool,
    pub is_filled: bool,
}

/// Gives the `leader`'s next step towards one voter on each of the `wanted` nodes, which may be the members as they are.
pub fn next(members: &Members, leader: u64, wanted: &[NodeId], heard: &[Heard]) -> Members {
    let is_filled = |id| id == leader || heard.iter().any(|it| it.id == id && it.is_filled);
    if is_joint(members) {
        // The entries are on most of the new voters by now, but a stream's latest file may be only on the former ones.
        let left = Members { outgoing: List::default(), ..*members };
        return if of_majority(&left, is_filled) == Some(true) { left } else { *members };
    }
    let learner_on = |&node: &NodeId| match heard.iter().find(|it| NodeId::of(it.id) == node) {
        Some(it) if members.voters.contains(&it.id) => None,
        Some(it) => (it.is_empty || members.learners.contains(&it.id)).then_some(it.id),
        None => on_node(&members.learners, node),
    };
    let learners = Vec::from_iter(wanted.iter().filter_map(learner_on));
    if list(learners.iter().copied()) != members.learners {
        return Members { learners: list(learners), ..*members };
    }
    let filled = Vec::from_iter(learners.iter().copied().filter(|&id| is_filled(id)));
    let Some(voters) = next_voters(&members.voters, leader, wanted, &filled, heard) else { return *members };
    Members { voters, outgoing: members.voters, learners: list(learners.into_iter().filter(|id| !voters.contains(id))) }
}

/// Gives the voters after one of the `filled` learners has taken another's place, if any can.
fn next_voters(voters: &List, leader: u64, wanted: &[NodeId], filled: &[u64], heard: &[Heard]) -> Option<List> {
    let swap = |old: u64, new: u64| list(ids(voters).filter(|&id| id != old).chain([new]));
    if let Some((old, new)) = filled.iter().find_map(|&new| Some((on_node(voters, NodeId::of(new))?, new))) {
        return Some(swap(old, new));
    }
    // A founder adds all the voters at once. With two, the loss of the other one would stop the group for good.
    if let missing @ 1.. = wanted.len().saturating_sub(ids(voters).count()) {
        return Some(list(ids(voters).chain(filled.get(..missing)?.iter().copied())));
    }
    let unwanted = ids(voters).filter(|&id| id != leader && !wanted.contains(&NodeId::of(id)));
    let old = unwanted.min_by_key(|&id| heard.iter().find(|it| it.id == id).map(|it| it.is_filled))?;
    Some(swap(old, *filled.first()?))
}
