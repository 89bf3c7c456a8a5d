//! One copy of a log, as Raft drives it. It carries Raft's orders to the log, and tells Raft what the log has saved.
//!
//! An entry is one group of records. The leader proposes it as its write starts, and sends it from the same buffer.

use std::collections::VecDeque;
use std::mem;

use raft::prelude::{Entry, Message, MessageType};
use raft::{Config, RawNode, SnapshotStatus, StateRole};
use tracing::{error, info};

use super::frame::{Body, Snapshot};
use super::history::{History, members_in};
use super::inbox::{Inbox, Next};
use super::lead::Leading;
use super::members::{self, NodeId, new_replica_id};
use super::peers::Peers;
use super::{Seat, TICKS};
use crate::log::{BLOCK, Group, Log, Members, Room};
use crate::time::Time;

/// An append has entries up to this size, or one larger one, and this many appends may be unanswered.
const APPEND_BYTES: u64 = 1024 * 1024;
const APPENDS_UNDER_WAY: usize = 16;

/// After this many ticks without a leader, a copy stands even if it could not serve yet. It may have entries that the
/// others lack, and then none of those can win. It hands the lead over once they have them.
const MAX_RELUCTANCE: usize = 4 * TICKS as usize;

pub struct Replica {
    pub seat: Seat,
    /// The nodes that should have a copy, by this node's roster. The first should lead.
    wanted: Vec<NodeId>,
    pub raft: RawNode<History>,
    pub peers: Peers,
    pub inbox: Inbox,
    pub leading: Leading,
    /// The last entry that is both committed and synced here.
    pub committed: u64,
    /// What Raft may be told and may send once the log has saved enough, oldest first.
    unsaved: VecDeque<Unsaved>,
    /// The groups that Raft has just been given, and the snapshot.
    proposed: VecDeque<Group>,
    snapshot: Option<Box<Snapshot>>,
    /// Why the copy must never vote again, and is about to become a new one.
    end: Option<End>,
    /// After how many ticks without a leader it stands for election.
    patience: usize,
    random: fastrand::Rng,
    /// Whatever waits for the log should look again.
    pub has_progress: bool,
    /// The log has been emptied, so whatever was applied from it must be forgotten.
    pub has_restarted: bool,
}

#[derive(Clone, Copy)]
enum End {
    /// The log lacks what this copy has acknowledged.
    Lost,
    Dismissed,
}

struct Unsaved {
    ready: u64,
    position: u64,
    messages: Vec<Message>,
}

fn start_raft(history: History, log: &mut Log) -> RawNode<History> {
    let (id, applied) = (history.id(), history.recovered_commit());
    log.set_committed(applied, history.end_of(applied));
    let config = Config {
        id,
        applied,
        election_tick: TICKS as usize,
        heartbeat_tick: 1,
        max_size_per_msg: APPEND_BYTES,
        max_inflight_msgs: APPENDS_UNDER_WAY,
        check_quorum: true,
        pre_vote: true,
        // Followers learn of a commit with the next append or heartbeat. No client reads their copies, so that will do.
        skip_bcast_commit: true,
        ..Config::default()
    };
    let raft =
        RawNode::new(&config, history, &slog::Logger::root(slog::Discard, slog::o!())).expect("the settings are valid");
    log.set_vote(raft.raft.term, raft.raft.vote);
    raft
}

impl Replica {
    /// `history` has what recovery has found in `log`.
    pub fn new(seat: Seat, wanted: &[NodeId], history: History, log: &mut Log, random: fastrand::Rng) -> Self {
        let (inbox, leading, unsaved, proposed, snapshot, end, has_progress, has_restarted) = Default::default();
        let (committed, peers, patience) = (history.recovered_commit(), Peers::default(), TICKS as usize);
        let raft = start_raft(history, log);
        Self {
            seat,
            wanted: wanted.into(),
            raft,
            peers,
            inbox,
            leading,
            committed,
            unsaved,
            proposed,
            snapshot,
            end,
            patience,
            random,
            has_progress,
            has_restarted,
        }
    }

    pub fn id(&self) -> u64 {
        self.raft.raft.id
    }

    pub fn term(&self) -> u64 {
        self.raft.raft.term
    }

    pub fn history(&self) -> &History {
        self.raft.store()
    }

    pub fn members(&self) -> Members {
        self.history().members_at(self.committed)
    }

    pub fn wanted(&self) -> &[NodeId] {
        &self.wanted
    }

    pub fn set_wanted(&mut self, wanted: &[NodeId]) {
        wanted.clone_into(&mut self.wanted);
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted.contains(&self.seat.node)
    }

    /// Whether this node has none of the group's log. Such a copy only answers, until a leader fills it.
    pub fn is_empty(&self) -> bool {
        self.history().last() == 0
    }

    pub fn leader(&self) -> Option<NodeId> {
        Some(self.raft.raft.leader_id).filter(|&id| id != 0).map(NodeId::of)
    }

    pub fn is_leader(&self) -> bool {
        self.raft.raft.state == StateRole::Leader && self.end.is_none()
    }

    /// Whether it leads, and has committed an entry of its own term and so all of the earlier ones.
    pub fn is_established(&self) -> bool {
        self.is_leader() && self.history().term_at(self.committed) == self.term()
    }

    /// For how many ticks a follower has not heard from a leader.
    pub fn leaderless_ticks(&self) -> usize {
        self.raft.raft.election_elapsed
    }

    /// Whether no new read of the log should be started, because it has to be idle for a change.
    pub fn waits_for_idle(&self) -> bool {
        self.end.is_some() || self.inbox.waits_for_idle
    }

    pub fn step_down(&mut self) {
        self.raft.raft.become_follower(self.term(), 0);
    }

    /// Whether it could lead at once. Raft makes a new leader's first entry by itself, so that must have its room.
    fn may_stand(&self, log: &mut Log, now: Time) -> bool {
        let has_room = |log: &mut Log| log.room_up_to(now, log.end() + BLOCK as u64) == Room::Ready;
        self.raft.raft.promotable() && self.end.is_none() && self.unsaved.is_empty() && has_room(log)
    }

    pub(super) fn tick_raft(&mut self, log: &mut Log, now: Time, is_willing: bool) {
        self.propose(log);
        if self.leaderless_ticks() == 0 {
            self.patience = self.random.usize(TICKS as usize..2 * TICKS as usize);
        }
        let is_needed = self.leaderless_ticks() > MAX_RELUCTANCE;
        if self.is_leader() || (is_willing || is_needed) && self.may_stand(log, now) {
            // Raft would draw this by itself, and no run of the simulator could be repeated.
            self.raft.raft.set_randomized_election_timeout(self.patience);
            self.raft.tick();
        } else {
            self.raft.raft.election_elapsed += 1;
        }
    }

    /// Does all that Raft and the messages that have come call for, as far as the log allows.
    ///
    /// While the log's owner `is_serving`, it stops as soon as the lead is lost. That owner must go before the log changes.
    pub fn work(&mut self, log: &mut Log, now: Time, is_serving: bool, is_willing: bool) {
        self.propose(log);
        if let Some(position) = log.damage().filter(|_| self.end.is_none()) {
            self.lose(format_args!("is damaged at position {position}"));
        }
        while self.is_leader() || !is_serving {
            if self.end.is_some() && !self.replace(log) {
                return;
            }
            if !self.is_leader() && log.lead_term().is_some() {
                log.follow();
            }
            self.finish_saved(log);
            if self.raft.has_ready() {
                self.take_ready(log);
                continue;
            }
            if self.is_established()
                && let Some(check) = log.start_check()
            {
                self.raft.read_index(check.0.to_le_bytes().into());
                continue;
            }
            match self.inbox.next(&self.raft, log, now, self.unsaved.is_empty()) {
                None => return,
                Some(Next::Follow(term, leader)) => self.raft.raft.become_follower(term, leader),
                Some(Next::Lost) => self.lose(format_args!("lacks entries that it has acknowledged")),
                Some(Next::Dismissed) => {
                    info!(group = %self.seat.group, "this node's copy of the log has moved to another node, and is deleted");
                    self.end = Some(End::Dismissed);
                }
                Some(Next::Step(it, _))
                    if it.msg_type == MessageType::MsgTimeoutNow && !(is_willing && self.may_stand(log, now)) => {}
                Some(Next::Step(message, snapshot)) => {
                    self.snapshot = snapshot;
                    // Raft refuses only an answer from a copy that is no member.
                    _ = self.raft.step(*message);
                }
            }
        }
    }

    fn lose(&mut self, what: std::fmt::Arguments<'_>) {
        error!(group = %self.seat.group, "this node's log {what}; it is set aside and filled again. Check the disk");
        self.end = Some(End::Lost);
    }

    /// Starts again as a new and empty copy, once the log is idle. Says whether it has.
    fn replace(&mut self, log: &mut Log) -> bool {
        if log.is_idle() {
            let id = new_replica_id(self.seat.node, &mut self.random);
            if let Some(End::Dismissed) = self.end {
                log.erase(id)
            } else {
                log.replace(id)
            }
            self.raft = start_raft(History::new(log.manifest()), log);
            (self.inbox, self.unsaved, self.proposed, self.committed, self.end) = Default::default();
            self.has_restarted = true;
        }
        self.end.is_none()
    }

    /// Gives Raft the groups whose write has started. Nothing else may reach Raft between that start and this call.
    pub fn propose(&mut self, log: &mut Log) {
        for group in log.take_proposals() {
            self.raft.propose(Vec::new(), Vec::new()).expect("a leader that hands over appends nothing");
            self.proposed.push_back(group);
        }
        if !self.proposed.is_empty() {
            self.take_ready(log);
        }
    }

    fn take_ready(&mut self, log: &mut Log) {
        let mut ready = self.raft.ready();
        if let Some(state) = ready.hs() {
            log.set_vote(state.term, state.vote);
        }
        if let Some(snapshot) = self.snapshot.take().filter(|_| !ready.snapshot().is_empty()) {
            log.restart_at(snapshot.salt, snapshot.segment_size, snapshot.start, snapshot.base);
            *self.raft.mut_store() = History::new(log.manifest());
            (self.committed, self.has_restarted) = (snapshot.base.index, true);
        }
        ready.take_entries().into_iter().for_each(|entry| self.append(log, &entry));
        if !ready.read_states().is_empty() {
            log.confirm_check();
            self.has_progress = true;
        }
        // The answer to a heartbeat promises no entry, and a slow disk must not make the copy look dead.
        let is_prompt = |it: &Message| it.msg_type == MessageType::MsgHeartbeatResponse && log.is_saved(0);
        let (prompt, messages): (Vec<_>, _) = ready.take_persisted_messages().into_iter().partition(is_prompt);
        let number = ready.number();
        if ready.must_sync() || !messages.is_empty() {
            self.unsaved.push_back(Unsaved { ready: number, position: self.history().end(), messages });
        }
        let (sent, committed) = (ready.take_messages(), ready.take_committed_entries().last().map(|entry| entry.index));
        self.raft.advance_append_async(ready);
        if self.unsaved.is_empty() {
            self.raft.on_persist_ready(number);
        }
        sent.into_iter().chain(prompt).for_each(|message| self.post(log, message));
        committed.into_iter().for_each(|index| self.commit(log, index));
    }

    fn append(&mut self, log: &mut Log, entry: &Entry) {
        let (group, members) = if let Some(group) = self.proposed.pop_front() {
            (group, group.holds_members().then_some(self.leading.next_members))
        } else if let Some(group) = Group::decode_anywhere(&entry.data) {
            if entry.index <= self.history().last() {
                log.cut(self.raft.mut_store().cut(entry.index));
            }
            log.append_copy(group, &entry.data);
            (group, group.holds_members().then(|| members_in(&group, &entry.data)).flatten())
        } else {
            self.leading = Leading::new(entry.index);
            (log.lead_with_entry(entry.term, entry.index, self.committed), None)
        };
        assert_eq!(
            group.entry.map(|it| (it.term, it.index)),
            Some((entry.term, entry.index)),
            "the log and Raft disagree"
        );
        self.raft.mut_store().push(&group, members);
    }

    fn commit(&mut self, log: &mut Log, index: u64) {
        let before = mem::replace(&mut self.committed, index);
        if self.history().last_change_of_members() > before {
            for index in before + 1..=index {
                let members = self.history().members_at(index);
                if members != self.history().members_at(index - 1) {
                    members::apply(&mut self.raft, &members);
                }
            }
            // Raft lets a leader go on that has been replaced as a voter.
            if self.is_leader() && !self.raft.raft.promotable() {
                self.step_down();
            }
        }
        log.set_committed(index, self.history().end_of(index));
        self.has_progress = true;
    }

    fn finish_saved(&mut self, log: &Log) {
        while self.unsaved.front().is_some_and(|it| log.is_saved(it.position)) {
            let Unsaved { ready, messages, .. } = self.unsaved.pop_front().expect("it is there");
            self.raft.on_persist_ready(ready);
            messages.into_iter().for_each(|message| self.post(log, message));
        }
        let entries = &self.raft.raft.raft_log;
        if (entries.applied + 1..=entries.persisted).contains(&self.committed) {
            self.raft.advance_apply_to(self.committed);
        }
    }

    fn post(&mut self, log: &Log, message: Message) {
        let (to, term) = (message.to, message.term);
        let body = if message.msg_type == MessageType::MsgSnapshot {
            // If it is lost, the follower refuses the next append, and is sent another.
            self.raft.report_snapshot(to, SnapshotStatus::Finish);
            let (history, salt, segment_size) = (self.history(), log.manifest().salt, log.segment_size());
            Body::Snapshot(Box::new(Snapshot {
                to,
                term,
                salt,
                segment_size,
                start: history.start(),
                base: history.base,
            }))
        } else {
            Body::Raft(Box::new(message))
        };
        self.peers.send(NodeId::of(to), body);
    }

    /// Deletes the entries up to `last`, which a committed entry has released.
    pub fn free(&mut self, log: &mut Log, last: u64) {
        self.raft.mut_store().compact(last);
        log.free(self.history().start(), self.history().base);
    }
}
