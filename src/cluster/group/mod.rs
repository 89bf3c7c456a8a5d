//! One node's part in one partition's Raft group: its copy of the log, and while it leads the partition's owner.
//!
//! ```text
//! Following ──► Opening ──► Serving
//!     ▲            │           │   the lead or the shard's lease is lost, or the partition has moved
//!     └──── Leaving ◄──────────┘
//! ```
//!
//! Nothing is ever rolled back: a copy that has served drops its owner, and applies its log again.

mod duties;
mod steps;

use std::mem;
use std::time::Instant;

use super::files::Files;
use super::frame::{BadFrame, Body, LinkKind, Sender};
use super::history::History;
use super::lease::Lease;
use super::owner::Owner;
use super::replica::Replica;
use super::report::GroupReport;
use super::router::Router;
use super::standby::Standby;
use super::{Founding, Seat};
use crate::broker::{AsOwner, Broker};
use crate::catalog::{Catalog, Change, NodeId};
use crate::log::LeadCheck;
use crate::partition::store::files::CopyDone;
use crate::partition::store::{Done, Job, Store};
use crate::time::{Clock, Time};

pub struct Group {
    replica: Replica,
    files: Files,
    standby: Standby,
    duty: Duty,
    /// The store, unless the owner has it.
    store: Option<Store>,
    owner: Option<Box<Owner>>,
    jobs: Vec<Job>,
    preparation: Option<Preparation>,
    /// The last term in which this copy has opened. The next owner needs a term of its own, for its IDs.
    opened_in: u64,
    /// For how many ticks it has led without an owner, and for how many another node has been fit to take over.
    idle_ticks: u32,
    successor: Option<(NodeId, u32)>,
    /// The roster's `balanced` when the owner began.
    balanced: u64,
    /// The partition's time as its last owner had it.
    clock: Option<Clock>,
    /// The copy whose earlier, damaged files have been removed.
    tidied_for: u64,
    is_tidying: bool,
    /// A job has the store's streams, to read their files.
    has_lent: bool,
    /// Something has arrived, or the last turn has left something to do. Most turns are for other groups, and skip this one.
    has_more: bool,
    has_worked: bool,
}

enum Duty {
    Following,
    /// It waits for its streams' files to be read. The owner starts from this catalog, and then gets the changes since.
    Opening(Box<Catalog>, Vec<Change>),
    Serving,
    /// It waits for the store's jobs to end.
    Leaving,
}

/// What a leader waits for, in one term, before it opens: a check of its lead, and a lease that brings the catalog.
#[derive(Clone, Copy)]
struct Preparation {
    term: u64,
    check: LeadCheck,
    lease: u64,
}

/// What a shard lends to its groups for one call.
pub struct Host<'a> {
    pub now: Instant,
    pub founding: &'a Founding,
    pub home: &'a Broker,
    /// A copy that has no owner goes by this clock, which is the home's.
    pub clock: Clock,
    pub router: &'a mut Router,
    pub lease: &'a mut Lease,
    pub random: &'a mut fastrand::Rng,
    /// The node is stopping, and its home is done. It hands its partitions over.
    pub is_vacating: bool,
    pub is_stopping: bool,
}

fn store_of<'a>(own: &'a mut Option<Store>, owner: &'a mut Option<Box<Owner>>) -> &'a mut Store {
    own.as_mut().or_else(|| Some(owner.as_mut()?.sessions.broker.store_mut())).expect("one of them has the store")
}

impl Group {
    /// `store` has its log open, and has applied nothing of it. `history` is what recovery has found there.
    pub fn new(seat: Seat, (mut store, history): (Store, History), wanted: &[NodeId], random: fastrand::Rng) -> Self {
        let (files, owner, jobs, preparation, opened_in, idle_ticks, successor, balanced, clock, tidied_for) =
            Default::default();
        Self {
            standby: Standby::new(&history),
            replica: Replica::new(seat, wanted, history, &mut store.log, random),
            files,
            duty: Duty::Following,
            store: Some(store),
            owner,
            jobs,
            preparation,
            opened_in,
            idle_ticks,
            successor,
            balanced,
            clock,
            tidied_for,
            is_tidying: false,
            has_lent: false,
            has_more: true,
            has_worked: false,
        }
    }

    pub fn seat(&self) -> Seat {
        self.replica.seat
    }

    #[cfg(test)]
    pub fn owner(&self) -> Option<&Owner> {
        self.owner.as_deref()
    }

    /// Gives the owner, if there is one, which then has a turn.
    pub fn wake_owner(&mut self) -> Option<&mut Owner> {
        self.has_more |= self.owner.is_some();
        self.owner.as_deref_mut()
    }

    pub fn set_wanted(&mut self, nodes: &[NodeId]) {
        self.replica.set_wanted(nodes);
    }

    pub fn set_link(&mut self, node: NodeId, link: LinkKind, is_up: bool) {
        self.has_more = true;
        self.replica.set_link(node, link, is_up);
        if is_up {
            self.files.ask_again();
        }
    }

    /// Takes a frame from another node.
    pub fn receive(&mut self, now: Instant, node: NodeId, (sender, body): (Sender, Body)) -> Result<(), BadFrame> {
        if sender.time > Time(0) && self.replica.leader() == Some(node) {
            self.clock = Some(Clock::new(now, sender.time));
        }
        self.has_more = true;
        let message = self.replica.receive(node, (sender, body))?;
        message.into_iter().for_each(|it| self.files.receive(&self.replica, sender.id, it));
        Ok(())
    }

    /// Passes on the changes that the shard's home has applied, which bring the catalog to `version`.
    pub fn follow_catalog(&mut self, changes: &[Change], version: u64) {
        self.has_more = true;
        match (&mut self.duty, &mut self.owner) {
            (Duty::Opening(_, since), _) => since.extend_from_slice(changes),
            (_, Some(owner)) => AsOwner(&mut owner.sessions.broker).follow_catalog(changes, version),
            _ => {}
        }
    }

    /// Call it when the home's clock has been set, which a follower's log goes by.
    pub fn restart_timers(&mut self) {
        self.store.iter_mut().for_each(|store| store.log.restart_timers());
    }

    /// `now` is the home's time.
    pub fn job_done(&mut self, now: Time, done: Done) {
        self.has_more = true;
        match (done, &mut self.owner) {
            (Done::Copy(done), owner) => {
                let store = store_of(&mut self.store, owner);
                if let Some(CopyDone::Opened(streams)) = self.files.job_done(&mut self.replica, store, done) {
                    (store.streams, self.has_lent) = (*streams, false);
                }
            }
            (done, Some(owner)) => owner.sessions.broker.job_done(done),
            (done, owner) => store_of(&mut self.store, owner).job_done(now, done),
        }
    }

    /// Whether a node that is stopping may go, as far as this group is concerned.
    pub fn is_vacated(&self) -> bool {
        self.owner.is_none() && !self.replica.is_leader()
    }

    /// Whether another turn has something to do even if nothing new arrives.
    pub fn has_work(&self) -> bool {
        match self.duty {
            Duty::Leaving => self.has_left(),
            Duty::Opening(..) if !self.has_lent => true,
            _ => {
                self.has_more || self.store().log.has_proposals() || self.owner.as_ref().is_some_and(|it| it.has_work())
            }
        }
    }

    pub fn store(&self) -> &Store {
        self.store.as_ref().or_else(|| Some(self.owner.as_ref()?.sessions.broker.store())).expect("one of them has it")
    }

    /// `clock` is the home's.
    pub fn next_deadline(&self, clock: Clock) -> Option<Instant> {
        match &self.owner {
            Some(owner) => owner.sessions.next_deadline(Default::default()),
            None if matches!(self.duty, Duty::Leaving) => None,
            None => clock.instant(self.store().log.next_deadline()?),
        }
    }

    pub fn report(&self) -> GroupReport {
        let is_serving = self.owner.as_ref().is_some_and(|owner| owner.is_serving());
        self.replica.report(&self.store().log, is_serving)
    }

    /// Gives the history, and the last entry that this copy knows to be committed.
    #[cfg(test)]
    pub fn inspect(&self) -> (&History, u64) {
        (self.replica.history(), self.replica.committed)
    }

    /// `now` is the home's time.
    pub fn next_job(&mut self, now: Time) -> Option<Job> {
        if !self.has_worked {
            return None;
        }
        let (now, is_serving) = (self.time(now), self.owner.is_some());
        let store = store_of(&mut self.store, &mut self.owner);
        let job =
            self.jobs.pop().or_else(|| self.files.next_job(store, self.replica.seat.group.index()).map(Job::Copy));
        job.or_else(|| if is_serving { store.next_job(now) } else { store.log.next_job(now).map(Job::Log) })
    }

    /// Gives the time that the log goes by, which without an owner is the home's.
    fn time(&self, home: Time) -> Time {
        self.owner.as_ref().map_or(home, |owner| owner.sessions.broker.now())
    }

    fn take_duty(&mut self, next: Duty) -> Duty {
        mem::replace(&mut self.duty, next)
    }
}
