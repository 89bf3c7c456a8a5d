//! Takes a shard from standing by to serving, and back.
//!
//! ```text
//! Standby ── Begin ──► Opening ──► Serving
//!    ▲                    │           │   Ended: any shard of the node has lost its lead
//!    └───── Leaving ◄─────┴───────────┘
//! ```
//!
//! A standby has sessions too, with an empty broker that turns clients away. Nothing is ever rolled back: a shard that has
//! served closes its clients, drops its broker, and applies its log again.

mod duties;
mod steps;

use std::collections::VecDeque;
use std::mem;
use std::time::Instant;

use super::Seat;
use super::coordinator::Coordinator;
use super::files::Files;
use super::frame::{BadFrame, Body, LinkKind, Sender};
use super::history::History;
use super::members::NodeId;
use super::note::{Note, Tenure};
use super::replica::Replica;
use super::report::GroupReport;
use super::standby::Standby;
use crate::broker::{CopyHealth, Setup};
use crate::catalog::{CONTROLLER, Catalog, Tuning};
use crate::log::LeadCheck;
use crate::mesh::Batch;
use crate::partition::store::files::CopyDone;
use crate::partition::store::{Done, Store};
use crate::placement::{Placement, ShardId};
use crate::session::Sessions;
use crate::time::{Clock, Time};

/// What the nodes of a cluster have in common since its founding, and this process's secret.
#[derive(Clone)]
pub struct Founding {
    /// Clients take it for the data directory's.
    pub id: u64,
    /// A tenure counts as the start with this number plus its term, which keeps the IDs of messages and connections unique.
    pub boot: u32,
    pub placement: Placement,
    pub secret: [u8; 16],
}

pub struct Failover {
    founding: Founding,
    replica: Replica,
    files: Files,
    standby: Standby,
    coordinator: Option<Coordinator>,
    duty: Duty,
    /// The store, unless the sessions' broker has it.
    store: Option<Store>,
    /// Group 0's leader and term, as shard 0 has told them.
    leader: (Option<NodeId>, u64),
    preparation: Option<Preparation>,
    /// The tenure that each shard's batches belong to, and the last tenure that has ended.
    began: Vec<u64>,
    ended: u64,
    /// The batches of a tenure that has yet to begin on this shard.
    early: VecDeque<(u64, ShardId, Batch)>,
    notes_in: VecDeque<(ShardId, Note)>,
    notes_out: VecDeque<(ShardId, Note)>,
    /// The broker's time as the last serving node had it. A tenure goes on from that, whatever this node's clock shows.
    clock: Option<Clock>,
    tick_at: Instant,
    /// What the other copies were last told of this one's room, and the other shards of the copies.
    told_copies: Vec<CopyHealth>,
    /// The copy whose earlier, damaged files have been removed.
    tidied_for: u64,
    is_tidying: bool,
    has_more: bool,
    is_stopping: bool,
}

enum Duty {
    Standby,
    /// It waits for the standby's clients to be gone, and if it `has_lent` its streams for them to be back.
    Opening {
        tenure: Box<Tenure>,
        has_lent: bool,
    },
    Serving(u64),
    /// It waits for the clients to be gone, and for the store's jobs to end.
    Leaving {
        has_lent: bool,
    },
}

/// How far a shard is with getting ready for one tenure, as the leader in one term of its own group.
#[derive(Clone, Copy)]
struct Preparation {
    terms: (u64, u64),
    check: LeadCheck,
    is_reported: bool,
}

fn store_of<'a>(own: &'a mut Option<Store>, sessions: &'a mut Sessions) -> &'a mut Store {
    own.as_mut().unwrap_or_else(|| sessions.broker.store_mut())
}

fn wall_of(sessions: &Sessions) -> Time {
    Time(sessions.broker.wall().millis())
}

impl Failover {
    /// `store` has its log open, and has applied nothing of it. `history` is what recovery has found there.
    pub fn new(
        seat: Seat,
        wanted: &[NodeId],
        founding: Founding,
        (mut store, history): (Store, History),
        seed: u64,
        now: Instant,
    ) -> Self {
        let (standby, began) = (Standby::new(&history), vec![0; founding.placement.shard_count()]);
        let (files, leader, preparation, ended, early, notes_in, notes_out, clock, told_copies) = Default::default();
        Self {
            founding,
            replica: Replica::new(seat, wanted, history, &mut store.log, fastrand::Rng::with_seed(seed)),
            files,
            standby,
            coordinator: (seat.group == CONTROLLER).then(Coordinator::default),
            duty: Duty::Standby,
            store: Some(store),
            leader,
            preparation,
            began,
            ended,
            early,
            notes_in,
            notes_out,
            clock,
            tick_at: now,

            told_copies,
            tidied_for: 0,
            is_tidying: false,
            has_more: true,
            is_stopping: false,
        }
    }

    /// Gives what a standby's sessions start from. Their broker knows only the users, and is alone with its one shard.
    pub fn standby_setup(founding: &Founding, tuning: Tuning, catalog: &Catalog) -> Setup {
        let (placement, catalog) = (Placement::new(1, []), catalog.only_users());
        Setup {
            role: Default::default(),
            placement,
            tuning,
            catalog,
            boot: 0,
            directory_id: founding.id,
            secret: founding.secret,
        }
    }

    pub fn set_link(&mut self, node: NodeId, link: LinkKind, is_up: bool) {
        self.replica.set_link(node, link, is_up);
        if is_up {
            self.files.ask_again();
        }
    }

    /// Takes a frame from another node.
    pub fn receive(&mut self, now: Instant, node: NodeId, (sender, body): (Sender, Body)) -> Result<(), BadFrame> {
        let message = self.replica.receive(node, (sender, body))?;
        if sender.time > Time(0) && self.replica.leader() == Some(node) {
            self.clock = Some(Clock::new(now, sender.time));
        }
        message.into_iter().for_each(|it| self.files.receive(&self.replica, sender.id, it));
        Ok(())
    }

    pub fn on_note(&mut self, from: ShardId, note: Note) {
        match note {
            Note::Began(term) => self.began[from.index()] = term,
            note => self.notes_in.push_back((from, note)),
        }
    }

    pub fn on_batch(&mut self, sessions: &mut Sessions, from: ShardId, batch: Batch) {
        match self.began[from.index()] {
            term if self.tenure() == Some(term) => sessions.broker.accept_batch(from, batch),
            term if term > self.ended => self.early.push_back((term, from, batch)),
            _ => {}
        }
    }

    pub fn job_done(&mut self, sessions: &mut Sessions, done: Done) {
        match (done, &mut self.store) {
            (Done::Copy(done), own) => {
                let store = store_of(own, sessions);
                if let Some(CopyDone::Opened(streams)) = self.files.job_done(&mut self.replica, store, done) {
                    store.streams = *streams;
                    if let Duty::Opening { has_lent, .. } | Duty::Leaving { has_lent } = &mut self.duty {
                        *has_lent = false;
                    }
                }
            }
            (done, Some(store)) => store.job_done(sessions.broker.now(), done),
            (done, None) => sessions.broker.job_done(done),
        }
    }

    /// Gives the tenure in which this shard serves. Its clients get in once the host has opened the broker for them.
    pub fn tenure(&self) -> Option<u64> {
        if let Duty::Serving(term) = self.duty { Some(term) } else { None }
    }

    /// Starts a clean stop. A standby has nothing to save.
    pub fn stop(&mut self, now: Instant, sessions: &mut Sessions) {
        if !mem::replace(&mut self.is_stopping, true) {
            match self.duty {
                Duty::Serving(_) => sessions.stop(now),
                _ => self.leave(now, sessions),
            }
        }
    }

    /// Whether another turn has something to do even if nothing new arrives.
    pub fn has_work(&self, sessions: &Sessions) -> bool {
        match self.duty {
            _ if !self.notes_in.is_empty() => true,
            Duty::Leaving { .. } => self.has_left(sessions),
            Duty::Opening { has_lent: false, .. } if sessions.is_empty() => true,
            _ => self.has_more || self.store(sessions).log.has_proposals(),
        }
    }

    fn store<'a>(&'a self, sessions: &'a Sessions) -> &'a Store {
        self.store.as_ref().unwrap_or(sessions.broker.store())
    }

    pub fn next_deadline(&self, sessions: &Sessions) -> Instant {
        let of_log = self.store.as_ref().and_then(|store| sessions.clock().instant(store.log.next_deadline()?));
        of_log.map_or(self.tick_at, |at| at.min(self.tick_at))
    }

    pub fn report(&self, sessions: &Sessions) -> GroupReport {
        let is_serving = self.tenure().is_some() && sessions.broker.cluster.as_ref().is_some_and(|it| it.is_open);
        self.replica.report(&self.store(sessions).log, is_serving)
    }

    /// Gives the log, its history, and the last entry that this copy knows to be committed.
    #[cfg(test)]
    pub fn inspect<'a>(&'a self, sessions: &'a Sessions) -> (&'a crate::log::Log, &'a History, u64) {
        (&self.store(sessions).log, self.replica.history(), self.replica.committed)
    }
}
