//! The steps that a group takes in each turn of its shard, whatever its duty.

use std::mem;

use super::{Duty, Group, Host, store_of};
use crate::catalog::CONTROLLER;
use crate::cluster::peers::Links;
use crate::cluster::{TICKS, leading};
use crate::context::Counts;
use crate::time::{Reading, Time};

/// A copy that has more than this left to apply does not stand for election, since another may be able to serve at once.
const MAX_UNAPPLIED: u64 = 64 * 1024 * 1024;
/// A copy that has led for this many ticks, and still has no owner, lets another try.
const PATIENCE: u32 = 3 * TICKS;

impl Group {
    /// Acts on all that has arrived, and runs the owner's turn. `reading` is that of the home's clocks.
    ///
    /// If an owner has ended, it gives what that has counted.
    pub fn work(&mut self, host: &mut Host<'_>, is_tick: bool, reading: Option<Reading>) -> Option<Counts> {
        self.has_worked = is_tick || self.is_due(host);
        if !self.has_worked {
            return None;
        }
        self.has_more = false;
        let mut counts = None;
        if !matches!(self.duty, Duty::Leaving) {
            if is_tick {
                self.tick(host);
            }
            self.drive(host);
            counts = self.must_leave(host).then(|| self.leave(host)).flatten();
        }
        match self.duty {
            Duty::Following => self.follow(host, is_tick),
            Duty::Opening(..) if !self.has_lent => self.begin(host),
            Duty::Leaving if self.has_left() => self.finish_leaving(host),
            Duty::Opening(..) | Duty::Serving | Duty::Leaving => {}
        }
        if self.owner.is_some() {
            self.serve(host, is_tick, reading);
        }
        counts
    }

    fn is_due(&self, host: &Host<'_>) -> bool {
        // A leader that has no owner yet may be waiting for its shard's lease.
        let is_preparing = self.owner.is_none() && self.replica.is_leader();
        (self.has_more
            || self.has_work()
            || self.replica.peers.has_waiting()
            || is_preparing
            || host.is_stopping
            || self.must_leave(host))
            || self.next_deadline(host.clock).is_some_and(|at| at <= host.now)
    }

    /// Proposes what the turn has begun to write, and gives each link the frames that it has room for.
    pub fn send(&mut self, host: &mut Host<'_>, links: &mut dyn Links) {
        if !self.has_worked {
            return;
        } else if !matches!(self.duty, Duty::Leaving) {
            self.has_more |= self.drive(host) || self.must_leave(host);
        }
        let time = self.owner.as_ref().map_or(Time(0), |owner| owner.sessions.broker.now());
        let may_lead = self.may_serve(host) && self.is_willing(host) && !matches!(self.duty, Duty::Leaving);
        let log = &mut store_of(&mut self.store, &mut self.owner).log;
        self.has_more |= self.replica.send(log, links, self.files.whole_through, time, may_lead);
    }

    /// Partition 0 gives the leases, and needs none.
    pub(super) fn may_serve(&self, host: &Host<'_>) -> bool {
        self.replica.seat.group == CONTROLLER || host.lease.is_held(host.now)
    }

    fn is_willing(&self, host: &Host<'_>) -> bool {
        let history = self.replica.history();
        let unapplied = history.end_of(self.replica.committed) - history.end_of(self.standby.applied);
        unapplied <= MAX_UNAPPLIED && !self.standby.is_stuck && !host.is_stopping
    }

    fn must_leave(&self, host: &Host<'_>) -> bool {
        let is_done = self.owner.as_ref().is_some_and(|owner| owner.has_moved() || owner.is_overdue());
        let is_entitled = self.replica.is_leader() && self.may_serve(host) && !self.files.has_mended;
        matches!(self.duty, Duty::Opening(..) | Duty::Serving) && (is_done || !is_entitled)
    }

    fn tick(&mut self, host: &mut Host<'_>) {
        let (now, is_willing) = (self.time(host.home.now()), self.is_willing(host));
        let store = store_of(&mut self.store, &mut self.owner);
        self.replica.tick(&mut store.log, now, is_willing);
        self.files.tick(&mut self.replica, store);
        let is_idle = self.replica.is_leader() && matches!(self.duty, Duty::Following);
        self.idle_ticks = if is_idle { self.idle_ticks + 1 } else { 0 };
        if is_idle {
            self.pass_lead(host);
        }
    }

    /// Gives a lead that has no owner to another node, if that should have it or this one cannot serve.
    pub(super) fn pass_lead(&mut self, host: &Host<'_>) {
        let (replica, log) = (&mut self.replica, &mut store_of(&mut self.store, &mut self.owner).log);
        let is_spent = self.opened_in == replica.term() || host.is_stopping;
        let any = || (is_spent || self.idle_ticks > PATIENCE).then(|| leading::any_successor(replica)).flatten();
        let next = leading::successor(replica).or_else(any);
        let is_passing =
            replica.raft.raft.lead_transferee.is_some() || next.is_some_and(|it| leading::hand_over(replica, log, it));
        if is_spent && (!is_passing || self.idle_ticks > TICKS) {
            replica.propose(log);
            replica.step_down();
            log.follow();
        }
    }

    /// Lets Raft work. Says whether anything has moved on.
    fn drive(&mut self, host: &Host<'_>) -> bool {
        let (now, is_willing) = (self.time(host.home.now()), self.is_willing(host));
        let (replica, log) = (&mut self.replica, &mut store_of(&mut self.store, &mut self.owner).log);
        replica.work(log, now, !matches!(self.duty, Duty::Following), is_willing);
        let mut has_progress = mem::take(&mut replica.has_progress);
        if replica.is_leader() {
            has_progress |= log.set_majority(leading::majority_allocation(replica, log));
        } else if let Some(leader) = replica.peers.find(replica.raft.raft.leader_id) {
            log.match_room(leader.sender.allocation.end, leader.sender.room);
        }
        if mem::take(&mut replica.has_restarted) {
            self.reset_store();
        } else if let Some(owner) = self.owner.as_mut().filter(|_| has_progress) {
            owner.sessions.broker.wake_stalled();
        }
        has_progress
    }
}
