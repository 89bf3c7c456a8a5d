//! The steps that a shard of a cluster takes in each turn, whatever its duty.

use std::mem;
use std::time::Instant;

use super::{Duty, Failover, store_of, wall_of};
use crate::cluster::members::NodeId;
use crate::cluster::note::{Note, Tenure};
use crate::cluster::peers::Links;
use crate::cluster::{LEASE, TICKS, leading};
use crate::partition::store::Job;
use crate::placement::ShardId;
use crate::session::Sessions;
use crate::time::{Clock, Time};

/// A copy that has more than this left to apply does not stand for election, since another may be able to serve at once.
const MAX_UNAPPLIED: u64 = 64 * 1024 * 1024;

impl Failover {
    pub(in crate::cluster) fn next_note(&mut self) -> Option<(ShardId, Note)> {
        self.notes_out.pop_front()
    }

    pub(in crate::cluster) fn next_job(&mut self, sessions: &mut Sessions) -> Option<Job> {
        let now = sessions.broker.now();
        let is_own = self.store.is_some();
        let store = store_of(&mut self.store, sessions);
        let job = self.files.next_job(store, self.replica.seat.group.index()).map(Job::Copy);
        job.or_else(|| if is_own { store.log.next_job(now).map(Job::Log) } else { store.next_job(now) })
    }

    /// Acts on all that has arrived, ahead of the sessions' turn.
    pub(in crate::cluster) fn work(&mut self, now: Instant, sessions: &mut Sessions) {
        self.has_more = false;
        self.read_notes(now, sessions);
        let is_tick = self.tick_at <= now;
        if is_tick {
            // Ticks that a pause has missed are not made up for, since the other copies' frames may be waiting unread.
            self.tick_at = now + self.replica.seat.timeout / TICKS;
        }
        if !matches!(self.duty, Duty::Leaving { .. }) {
            if is_tick {
                self.tick(sessions);
            }
            self.drive(now, sessions);
        }
        match self.duty {
            Duty::Standby => self.stand_by(now, sessions, is_tick),
            Duty::Opening { has_lent: false, .. } if sessions.is_empty() => self.begin(now, sessions),
            Duty::Serving(_) => self.serve(sessions, is_tick),
            Duty::Leaving { .. } if self.has_left(sessions) => self.finish_leaving(now, sessions),
            Duty::Opening { .. } | Duty::Leaving { .. } => {}
        }
        self.coordinate(now, sessions);
        self.read_notes(now, sessions);
    }

    /// Proposes what the turn has begun to write, and gives each link the frames that it has room for.
    pub(in crate::cluster) fn send(&mut self, now: Instant, sessions: &mut Sessions, links: &mut dyn Links) {
        if !matches!(self.duty, Duty::Leaving { .. }) {
            self.has_more |= self.drive(now, sessions);
        }
        let time = if self.tenure().is_some() { sessions.broker.now() } else { Time(0) };
        let (may_lead, log) = (self.is_willing(), &mut store_of(&mut self.store, sessions).log);
        self.has_more |= self.replica.send(log, links, self.files.whole_through, time, may_lead);
    }

    fn is_willing(&self) -> bool {
        let history = self.replica.history();
        let unapplied = history.end_of(self.replica.committed) - history.end_of(self.standby.applied);
        unapplied <= MAX_UNAPPLIED && !self.standby.is_stuck
    }

    fn tick(&mut self, sessions: &mut Sessions) {
        let (now, is_willing, is_standby) =
            (sessions.broker.now(), self.is_willing(), matches!(self.duty, Duty::Standby));
        let (replica, store) = (&mut self.replica, store_of(&mut self.store, sessions));
        replica.tick(&mut store.log, now, is_willing);
        self.files.tick(replica, store);
        match (&mut self.coordinator, self.leader.0) {
            (Some(coordinator), _) if is_standby => coordinator.tick(replica, &store.log),
            // Each check renews the lease.
            (Some(_), _) => _ = store.log.check_lead(0),
            (None, Some(node)) if is_standby && node != replica.seat.node => {
                _ = leading::hand_over(replica, &store.log, node)
            }
            (None, Some(_)) if is_standby && !replica.is_leader() => replica.stand(&mut store.log, now),
            (None, _) => {}
        }
    }

    /// Lets Raft work, and ends the tenure if the lead is gone. Says whether anything has moved on.
    fn drive(&mut self, now: Instant, sessions: &mut Sessions) -> bool {
        let (times, is_standby) = ((now, sessions.broker.now()), matches!(self.duty, Duty::Standby));
        let is_willing = self.is_willing();
        let (replica, log) = (&mut self.replica, &mut store_of(&mut self.store, sessions).log);
        replica.work(log, times, !is_standby, is_willing);
        let mut has_progress = mem::take(&mut replica.has_progress);
        if replica.is_leader() {
            has_progress |= log.set_majority(leading::majority_allocation(replica, log));
        } else if let Some(leader) = replica.peers.find(replica.raft.raft.leader_id) {
            log.match_room(leader.sender.allocation.end, leader.sender.room);
        }
        let is_leased = || replica.leading.confirmed_at.is_some_and(|at| now < at + LEASE * replica.seat.timeout);
        if !is_standby && !(replica.is_leader() && (self.coordinator.is_none() || is_leased())) {
            self.leave(now, sessions);
        } else if mem::take(&mut replica.has_restarted) {
            self.reset_store();
        } else if has_progress && self.store.is_none() {
            sessions.broker.wake_stalled();
        }
        has_progress
    }

    pub(super) fn tell_all(&mut self, note: &Note) {
        self.founding.placement.shards().for_each(|shard| self.tell(shard, note.clone()));
    }

    pub(super) fn tell(&mut self, shard: ShardId, note: Note) {
        if shard == self.replica.seat.group {
            self.on_note(shard, note)
        } else {
            self.notes_out.push_back((shard, note))
        }
    }

    fn read_notes(&mut self, now: Instant, sessions: &mut Sessions) {
        while let Some((from, note)) = self.notes_in.pop_front() {
            let view = sessions.broker.cluster.as_mut().expect("a node's broker knows its cluster");
            match note {
                Note::Leader(node, term) => {
                    (self.leader, view.leader) = ((node, term), node.map(NodeId::index));
                    // The groups follow group 0 at their next tick, which is now.
                    self.tick_at = if self.coordinator.is_none() && node.is_some() { now } else { self.tick_at };
                }
                Note::Prepared(term, reading) => {
                    self.coordinator.iter_mut().for_each(|it| it.on_prepared(from, term, reading))
                }
                Note::Begin(tenure) => self.open(now, sessions, tenure),
                Note::Began(_) => unreachable!("it takes effect as it arrives"),
                Note::Ended(term) => self.on_ended(now, sessions, term),
                Note::Copies(copies) => {
                    _ = view.copies.insert(from, (0..).map(crate::catalog::NodeId).zip(copies).collect())
                }
            }
        }
    }

    fn coordinate(&mut self, now: Instant, sessions: &mut Sessions) {
        if let Some((node, term)) = self.coordinator.as_mut().and_then(|it| it.news(&self.replica)) {
            self.tell_all(&Note::Leader(node, term));
        }
        let (Some(coordinator), Some(store), Duty::Standby) = (&mut self.coordinator, &mut self.store, &self.duty)
        else {
            return;
        };
        let shards = self.founding.placement.shard_count();
        let Some(last) = coordinator.begin(&mut self.replica, &mut store.log, shards) else { return };
        let time = self.clock.unwrap_or_else(|| Clock::resume(last, now, wall_of(sessions))).time(now).max(last.time);
        let tenure =
            Tenure { term: self.replica.term(), catalog: store.catalog().clone(), clock: Clock::new(now, time) };
        self.tell_all(&Note::Begin(Box::new(tenure)));
    }
}
