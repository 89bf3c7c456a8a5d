//! What a leader makes of the other copies: which are in step, which should vote, and how much room they have.

use tracing::{info, warn};

use super::TICKS;
use super::frame::{Body, Sender};
use super::lead::Leading;
use super::members::{self, Heard, NodeId, ids, is_joint, of_majority, on_node};
use super::replica::Replica;
use super::report::{CopyReport, CopyState};
use crate::log::{Allocation, Log};

/// A leader that commits nothing for this many ticks, while entries wait, steps down.
const MAX_STALL: u32 = 5 * TICKS;
/// Released segments stay for a follower that is catching up, until the log has grown by this much since their release.
const MAX_HELD: u64 = 1024 * 1024 * 1024;

/// Does what a leader does at each tick.
pub fn tick(replica: &mut Replica, log: &mut Log) {
    let (committed, is_waiting) = (replica.committed, replica.committed < replica.history().last());
    let Leading { marks, ticks, stall, .. } = &mut replica.leading;
    *ticks += 1;
    if *ticks % (TICKS / 2) == 0 {
        *marks = [marks[1], committed.max(marks[1])];
    }
    *stall = (committed, if is_waiting && stall.0 == committed { stall.1 + 1 } else { 0 });
    if stall.1 > MAX_STALL {
        warn!(group = %replica.seat.group, "nothing has been committed for too long, so this node stops leading; check the disks");
        return replica.step_down();
    }
    invite(replica);
    change_members(replica, log);
}

/// Asks each wanted node for its copy's ID, unless a member there is answering. An empty copy says nothing unasked.
fn invite(replica: &mut Replica) {
    for node in replica.others() {
        let is_answering =
            replica.peers.active_on(node).is_some_and(|it| it.silence <= 2 && is_member(replica, it.sender.id));
        if !is_answering && replica.wanted().contains(&node) {
            replica.peers.send(node, Body::Invitation);
        }
    }
}

fn is_member(replica: &Replica, id: u64) -> bool {
    members::all(&replica.members()).any(|member| member == id)
}

/// Whether this copy leads, and knows that no election can need the copy `id` again, even after restarts.
pub fn is_removed(replica: &Replica, id: u64) -> bool {
    let history = replica.history();
    replica.is_established()
        && history.settled_at(replica.committed) == history.last_change_of_members()
        && !is_member(replica, id)
}

fn change_members(replica: &mut Replica, log: &mut Log) {
    let is_changing = log.has_unproposed_members() || replica.history().last_change_of_members() > replica.committed;
    if is_changing || !replica.is_established() || replica.raft.raft.lead_transferee.is_some() {
        return;
    }
    let (old, changed_at) = (replica.members(), replica.history().last_change_of_members());
    let filled_at = changed_at.max(replica.leading.marks[0]);
    let heard = Vec::from_iter(replica.peers.active().map(|peer| {
        let Sender { id, is_empty, .. } = peer.sender;
        Heard { id, is_empty, is_filled: has_through(replica, id, filled_at) }
    }));
    let new = members::next(&old, replica.id(), replica.wanted(), &heard);
    if new != old {
        if is_joint(&new) {
            info!(group = %replica.seat.group, "a new copy of the log has been filled, and gets its vote");
        }
        let mut record = Vec::new();
        members::encode(&new, &mut record);
        log.append_members(&record);
        replica.leading.next_members = new;
    } else if replica.history().settled_at(u64::MAX) < changed_at {
        log.want_entry();
    }
}

fn matched(replica: &Replica, id: u64) -> u64 {
    replica.raft.raft.prs().get(id).map_or(0, |progress| progress.matched)
}

/// Whether another copy has the entries up to `index`, has applied them, and has the files that they name.
fn has_through(replica: &Replica, id: u64, index: u64) -> bool {
    matched(replica, id) >= index && replica.peers.find(id).is_some_and(|peer| peer.sender.whole_through >= index)
}

/// Whether the group can do without any one node, which at the founding takes a while.
pub fn has_all_copies(replica: &Replica) -> bool {
    let (history, copies) = (replica.history(), replica.wanted().len());
    let members = history.members_at(history.settled_at(replica.committed));
    ids(&members.voters).count() >= copies && !(1..copies).contains(&ids(&members.outgoing).count())
}

/// Gives the node that should lead instead of this one, if it can: the wanted leader, or any wanted node if this is none.
pub fn successor(replica: &Replica) -> Option<NodeId> {
    let wanted = replica.wanted();
    any_successor(replica).filter(|node| wanted.first() == Some(node) || !replica.is_wanted() && wanted.contains(node))
}

/// Gives the best node that could lead instead of this one, which is stopping or cannot serve.
pub fn any_successor(replica: &Replica) -> Option<NodeId> {
    if !replica.is_established() {
        return None;
    }
    let may_lead = |&node: &NodeId| replica.peers.active_on(node).is_some_and(|peer| peer.sender.may_lead);
    let mut able = Vec::from_iter(
        replica.others().filter(may_lead).filter(|&node| report_copy(replica, node).state == CopyState::InStep),
    );
    let wanted = replica.wanted();
    if let Some(&first) = wanted.first().filter(|first| able.contains(first)) {
        return Some(first);
    }
    if able.iter().any(|node| wanted.contains(node)) {
        able.retain(|node| wanted.contains(node));
    }
    // The groups that one node leads have evenly spaced numbers, so a plain remainder could send them all one way.
    let scattered = u32::from(replica.seat.group.0).wrapping_mul(0x9E37_79B9).swap_bytes() as u8;
    able.get(usize::from(scattered).checked_rem(able.len())?).copied()
}

/// Starts to give the lead to a node, if its voter is there. Says whether it has.
pub fn hand_over(replica: &mut Replica, log: &Log, node: NodeId) -> bool {
    let voter =
        on_node(&replica.members().voters, node).filter(|&id| replica.peers.find(id).is_some_and(|it| it.is_active()));
    // Raft takes no proposal meanwhile, so nothing may be waiting to become one.
    let voter = voter.filter(|_| replica.is_established() && !log.has_unproposed());
    voter.map(|id| replica.raft.transfer_leader(id)).is_some()
}

/// Gives how far the segments of a majority reach.
pub fn majority_allocation(replica: &Replica, log: &Log) -> Allocation {
    let (members, own) = (replica.members(), log.allocation().end);
    let end_of =
        |id| if id == replica.id() { own } else { replica.peers.find(id).map_or(0, |peer| peer.sender.allocation.end) };
    let end = of_majority(&members, end_of).unwrap_or(0);
    let is_any_full = replica.peers.active().any(|peer| peer.sender.allocation.is_full);
    let may_grow = |id| replica.peers.find(id).is_some_and(|peer| peer.is_active() && !peer.sender.allocation.is_full);
    let is_full =
        end < own && is_any_full && of_majority(&members, |id| may_grow(id) || end_of(id) >= own) != Some(true);
    Allocation { end, is_full }
}

/// Whether the entries up to `last` should stay a while longer, though the entry `by` has released them.
///
/// A follower that lacks any of them would have to empty its log, and take all the rest anew.
pub fn is_awaited(replica: &Replica, log: &Log, by: u64, last: u64) -> bool {
    let is_catching_up = |id| replica.raft.raft.prs().get(id).is_some_and(|progress| progress.matched < last);
    let is_affordable = !log.is_short_of_space() && replica.history().end() - replica.history().end_of(by) < MAX_HELD;
    is_affordable
        && replica.peers.active().any(|peer| !peer.sender.allocation.is_full && is_catching_up(peer.sender.id))
}

/// Describes the copy on each node that is wanted or has a member.
pub fn report_copies(replica: &Replica) -> Vec<CopyReport> {
    replica.nodes().map(|node| report_copy(replica, node)).collect()
}

fn report_copy(replica: &Replica, node: NodeId) -> CopyReport {
    let (members, history) = (replica.members(), replica.history());
    let id = [&members.learners, &members.voters, &members.outgoing].into_iter().find_map(|it| on_node(it, node));
    let id = id.unwrap_or(0);
    let is_voter = if is_joint(&members) { members.outgoing.contains(&id) } else { members.voters.contains(&id) };
    let is_settled =
        !is_joint(&members) && history.settled_at(matched(replica, id)) == history.last_change_of_members();
    let state = match replica.peers.find(id) {
        _ if node == replica.seat.node => CopyState::InStep,
        _ if replica.peers.active_on(node).is_none() => CopyState::Silent,
        Some(_) if is_voter && is_settled && has_through(replica, id, replica.leading.marks[0]) => CopyState::InStep,
        Some(peer) if peer.sender.allocation.is_full => CopyState::Full,
        Some(_) if is_voter => CopyState::Behind,
        _ => CopyState::Filling,
    };
    let lag_bytes = history.end_of(replica.committed).saturating_sub(history.end_of(matched(replica, id)));
    CopyReport { node, id, is_wanted: replica.wanted().contains(&node), state, lag_bytes }
}
