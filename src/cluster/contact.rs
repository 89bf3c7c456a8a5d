//! What a copy does at each tick, and with the frames that come from and go to the other copies.

use std::mem;

use super::frame::{BadFrame, Body, Dismissal, FileMessage, LinkKind, Sender};
use super::members::{self, NodeId, NodeSet};
use super::peers::Links;
use super::replica::Replica;
use super::report::GroupReport;
use super::{TICKS, leading};
use crate::catalog::MAX_NODES;
use crate::log::Log;
use crate::time::Time;

impl Replica {
    /// Gives the nodes that are wanted or have a member, in the order of their IDs.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> + Clone + use<> {
        let (members, mut nodes) = (self.members(), NodeSet::default());
        members::all(&members).map(NodeId::of).chain(self.wanted().iter().copied()).for_each(|node| nodes.insert(node));
        nodes.iter()
    }

    /// Gives those nodes but this one.
    pub fn others(&self) -> impl Iterator<Item = NodeId> + Clone + use<> {
        let own = self.seat.node;
        self.nodes().filter(move |&node| node != own)
    }

    /// Moves time on by one tick. A copy that is not willing still votes, but is the last to stand.
    pub fn tick(&mut self, log: &mut Log, now: Time, is_willing: bool) {
        self.peers.tick();
        let was_leader = self.is_leader();
        self.tick_raft(log, now, is_willing);
        if was_leader && self.is_leader() {
            leading::tick(self, log);
        } else if !self.is_empty() && (self.leader().is_none() || self.leaderless_ticks() > 2) {
            // A leader sends nothing to a copy that has been removed, unless that asks in this way.
            self.others().for_each(|node| self.peers.send(node, Body::Presence));
        }
    }

    /// Takes a frame of this group from another node. One about streams' files is given back.
    pub fn receive(&mut self, node: NodeId, (sender, body): (Sender, Body)) -> Result<Option<FileMessage>, BadFrame> {
        if NodeId::of(sender.id) != node || node.index() >= MAX_NODES || sender.group != self.seat.group {
            return Err(BadFrame);
        }
        self.peers.on_frame(node, sender);
        match body {
            Body::Raft(message) if message.to == self.id() => self.inbox.push(*message),
            Body::Snapshot(snapshot) if snapshot.to == self.id() => self.inbox.push_snapshot(sender.id, snapshot),
            Body::Dismissal(dismissal) if dismissal.to == self.id() => self.inbox.dismissal = Some(dismissal),
            Body::Files(message) => return Ok(Some(message)),
            Body::Invitation => self.peers.send(node, Body::Presence),
            // A copy that stands for election has no leader, and so it sends these too.
            Body::Presence if !sender.is_empty && leading::is_removed(self, sender.id) => {
                let dismissal = Dismissal { to: sender.id, term: self.term(), index: self.committed };
                self.peers.send(node, Body::Dismissal(dismissal));
            }
            // The rest needs no answer, or is for a copy that this node no longer has.
            Body::Presence | Body::Raft(_) | Body::Snapshot(_) | Body::Dismissal(_) => {}
        }
        Ok(None)
    }

    /// Gives each link the frames that it has room for. Says whether another call could send more at once.
    ///
    /// Call it for all of a shard's groups in each turn, since a group may be waiting for another to use a link.
    pub fn send(
        &mut self,
        log: &mut Log,
        links: &mut dyn Links,
        whole_through: u64,
        time: Time,
        may_lead: bool,
    ) -> bool {
        let (allocation, is_empty) = (log.allocation(), self.is_empty());
        if mem::replace(&mut self.peers.told_room, allocation) != allocation && !is_empty {
            // A copy that is being filled may not know yet that its leader is a member.
            let leader = self.leader().filter(|&leader| self.others().all(|node| node != leader));
            self.others().chain(leader).for_each(|node| self.peers.send(node, Body::Presence));
        }
        let (group, id, room) = (self.seat.group, self.id(), allocation.end.saturating_sub(log.end()));
        let sender = Sender { group, id, allocation, room, whole_through, time, may_lead, is_empty };
        self.peers.flush(links, &sender, (self.raft.store(), self.committed), log)
    }

    pub fn set_link(&mut self, node: NodeId, link: LinkKind, is_up: bool) {
        self.peers.set_link(node, link, is_up);
        // A leader whose process has ended need not be waited for. If it is only this link, the others refuse to vote.
        if !is_up && link == LinkKind::Control && self.leader() == Some(node) {
            self.raft.raft.election_elapsed = self.raft.raft.election_elapsed.max(TICKS as usize);
        }
    }

    /// `is_serving` says whether this node's owner of the group serves.
    pub fn report(&self, log: &Log, is_serving: bool) -> GroupReport {
        GroupReport {
            id: self.id(),
            has_copy: !self.is_empty(),
            term: self.term(),
            has_leader: self.leader().is_some(),
            is_serving,
            disk_bytes: log.file_bytes(),
            is_disk_full: log.allocation().is_full,
            copies: if self.is_established() { leading::report_copies(self) } else { Vec::new() },
        }
    }
}
