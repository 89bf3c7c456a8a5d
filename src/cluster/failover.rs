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

use std::collections::VecDeque;
use std::mem;
use std::time::Instant;

use tracing::{error, info, warn};

use super::coordinator::Coordinator;
use super::files::Files;
use super::frame::{BadFrame, Body, LinkKind, Sender};
use super::history::History;
use super::members::{NodeId, is_joint};
use super::note::{Note, Tenure};
use super::replica::Replica;
use super::report::{CopyState, GroupReport};
use super::standby::Standby;
use super::turn::Links;
use super::{LEASE, Seat, TICKS, leading};
use crate::broker::{CopyHealth, Setup};
use crate::catalog::{CONTROLLER, Catalog, Tuning};
use crate::log::{Allocation, LeadCheck};
use crate::mesh::Batch;
use crate::message::stored::MessageId;
use crate::partition::store::files::{CopyDone, CopyJob};
use crate::partition::store::{Done, Job, Store, replicated};
use crate::placement::{Placement, ShardId};
use crate::sabotage::Sabotage;
use crate::session::{Phase, Sessions};
use crate::time::{Clock, Reading, Time};

/// A copy that has more than this left to apply does not stand for election, since another may be able to serve at once.
const MAX_UNAPPLIED: u64 = 64 * 1024 * 1024;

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
    told_room: Allocation,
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
    Time(sessions.broker.wall().0 / 1_000_000)
}

/// What a shard's host calls.
impl Failover {
    /// `store` has its log open, and has applied nothing of it. `history` is what recovery has found there.
    pub fn new(
        seat: Seat,
        founding: Founding,
        (mut store, history): (Store, History),
        seed: u64,
        now: Instant,
    ) -> Self {
        let (standby, began) = (Standby::new(&history), vec![0; founding.placement.shard_count()]);
        let (files, leader, preparation, ended, early, notes_in, notes_out, clock, told_room, told_copies) =
            Default::default();
        Self {
            founding,
            replica: Replica::new(seat, history, &mut store.log, fastrand::Rng::with_seed(seed)),
            files,
            standby,
            coordinator: (seat.shard == CONTROLLER).then(Coordinator::default),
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
            told_room,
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
        Setup { placement, tuning, catalog, boot: 0, directory_id: founding.id, secret: founding.secret }
    }

    pub fn set_link(&mut self, node: NodeId, link: LinkKind, is_up: bool) {
        self.replica.set_link(node, link, is_up);
        if is_up {
            self.files.ask_again();
        }
    }

    /// Takes a frame from another node.
    pub fn receive(&mut self, now: Instant, node: NodeId, (sender, body): (Sender, Body)) -> Result<(), BadFrame> {
        if NodeId::of(sender.id) != node {
            return Err(BadFrame);
        }
        self.replica.peers.on_frame(node, sender);
        if sender.time > Time(0) && self.replica.leader() == Some(node) {
            self.clock = Some(Clock::new(now, sender.time));
        }
        match body {
            Body::Raft(message) if message.to == self.replica.id() => self.replica.inbox.push(*message),
            Body::Snapshot(snapshot) if snapshot.to == self.replica.id() => {
                self.replica.inbox.push_snapshot(sender.id, snapshot)
            }
            Body::Files(message) => self.files.receive(&self.replica, sender.id, message),
            // The rest is for a copy that this node no longer has.
            Body::Presence | Body::Raft(_) | Body::Snapshot(_) => {}
        }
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
        let (replica, log) = (&self.replica, &self.store(sessions).log);
        GroupReport {
            id: replica.id(),
            term: replica.term(),
            has_leader: replica.leader().is_some(),
            is_serving: self.tenure().is_some() && sessions.broker.cluster.as_ref().is_some_and(|it| it.is_open),
            disk_bytes: log.file_bytes(),
            is_disk_full: log.allocation().is_full,
            copies: if replica.is_established() { leading::report_copies(replica) } else { Vec::new() },
        }
    }

    /// Gives the log, its history, and the last entry that this copy knows to be committed.
    #[cfg(test)]
    pub fn inspect<'a>(&'a self, sessions: &'a Sessions) -> (&'a crate::log::Log, &'a History, u64) {
        (&self.store(sessions).log, self.replica.history(), self.replica.committed)
    }
}

/// The parts of a turn.
impl Failover {
    pub(super) fn next_note(&mut self) -> Option<(ShardId, Note)> {
        self.notes_out.pop_front()
    }

    pub(super) fn next_job(&mut self, sessions: &mut Sessions) -> Option<Job> {
        let now = sessions.broker.now();
        let is_own = self.store.is_some();
        let store = store_of(&mut self.store, sessions);
        let job = self.files.next_job(store, self.replica.seat.shard.index()).map(Job::Copy);
        job.or_else(|| if is_own { store.log.next_job(now).map(Job::Log) } else { store.next_job(now) })
    }

    /// Acts on all that has arrived, ahead of the sessions' turn.
    pub(super) fn work(&mut self, now: Instant, sessions: &mut Sessions) {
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
    pub(super) fn send(&mut self, now: Instant, sessions: &mut Sessions, links: &mut dyn Links) {
        if !matches!(self.duty, Duty::Leaving { .. }) {
            self.has_more |= self.drive(now, sessions);
        }
        let time = if self.tenure().is_some() { sessions.broker.now() } else { Time(0) };
        let (Replica { seat, raft, peers, committed, .. }, log) =
            (&mut self.replica, &mut store_of(&mut self.store, sessions).log);
        let allocation = log.allocation();
        let (room, whole_through) = (allocation.end.saturating_sub(log.end()), self.files.whole_through);
        let sender = Sender { id: raft.raft.id, allocation, room, whole_through, time };
        let has_news = mem::replace(&mut self.told_room, allocation) != allocation;
        for node in seat.others() {
            if has_news {
                peers.send(node, Body::Presence);
            }
            for link in LinkKind::BOTH {
                while links
                    .output(node, link)
                    .is_some_and(|out| peers.encode_next((node, link), &sender, (raft.store(), *committed), log, out))
                {
                }
            }
        }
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
        let was_leader = replica.is_leader();
        replica.tick(&mut store.log, now, is_willing);
        self.files.tick(replica, store);
        if was_leader && replica.is_leader() {
            leading::tick(replica, &mut store.log);
        } else if replica.leader().is_none() || replica.leaderless_ticks() > 2 {
            // A leader learns of a new copy only in this way.
            replica.seat.others().for_each(|node| replica.peers.send(node, Body::Presence));
        }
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

    fn tell_all(&mut self, note: &Note) {
        self.founding.placement.shards().for_each(|shard| self.tell(shard, note.clone()));
    }

    fn tell(&mut self, shard: ShardId, note: Note) {
        if shard == self.replica.seat.shard {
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
                Note::Copies(copies) => _ = view.copies.insert(from, copies),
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

/// The duties, and the changes between them.
impl Failover {
    fn stand_by(&mut self, now: Instant, sessions: &mut Sessions, is_tick: bool) {
        let Self { replica, standby, files, store: Some(store), .. } = self else {
            unreachable!("a standby has its store")
        };
        if replica.waits_for_idle() {
            return;
        }
        self.has_more |= standby.apply(store, replica.history(), replica.committed);
        let release = due_release(replica, standby.applied);
        let is_stale =
            |store: &Store| release.is_some_and(|(_, last)| store.log.has_live_before(replica.history().end_of(last)));
        if is_tick || self.is_tidying || is_stale(store) {
            self.is_tidying = replicated::tidy(store, self.clock.map_or(Time(0), |clock| clock.time(now)));
            self.has_more |= self.is_tidying;
        }
        // The leader has dropped something without a record, which a store that starts behind it never has.
        let is_stale = is_stale(store);
        if let Some((_, last)) = release.filter(|_| !(is_stale && self.is_tidying)) {
            replica.free(&mut store.log, last);
            if is_stale {
                return self.reset_store();
            }
        }
        let is_current = standby.applied == replica.committed && replica.history().is_complete_at(standby.applied);
        if is_tick && is_current && !mem::replace(&mut standby.has_told_users, true) {
            sessions.broker.replace_users(store.catalog());
        }
        let members = replica.members();
        let is_replaced = members.voters.contains(&replica.id()) && !is_joint(&members);
        let needs_room = replica.leader().is_some() && store.log.allocation().is_full;
        if (is_replaced || needs_room) && mem::replace(&mut self.tidied_for, replica.id()) != replica.id() {
            store.log.remove_set_aside();
        }
        if self.leader.0 == Some(replica.seat.node) {
            files.review_soon();
        }
        files.stand_by(replica, store, standby.applied);
        self.prepare();
    }

    /// Whether the shard could start to serve now.
    fn is_ready(&self) -> bool {
        let replica = &self.replica;
        // A copy that has led since an earlier tenure may have entries of that which are yet to be committed.
        let is_current =
            self.standby.applied == replica.history().last() && due_release(replica, replica.committed).is_none();
        is_current && replica.is_established() && leading::has_all_copies(replica) && !self.is_stopping
    }

    fn prepare(&mut self) {
        let (terms, is_ready) =
            ((self.leader.1, self.replica.term()), self.is_ready() && self.files.is_ready(self.standby.applied));
        let is_chosen = self.leader.0 == Some(self.replica.seat.node) && terms.0 > self.ended;
        let Some(store) = self.store.as_mut().filter(|_| is_chosen && self.replica.is_established()) else {
            return self.preparation = None;
        };
        if self.coordinator.is_none() {
            self.replica.raft.raft.abort_leader_transfer();
        }
        self.preparation.take_if(|it| it.terms != terms);
        let preparation = self.preparation.get_or_insert_with(|| Preparation {
            terms,
            check: store.log.check_lead(0),
            is_reported: false,
        });
        if is_ready && store.log.is_confirmed(preparation.check) && !mem::replace(&mut preparation.is_reported, true) {
            let reading = store.clock();
            self.tell(CONTROLLER, Note::Prepared(terms.0, reading));
        }
    }

    fn open(&mut self, now: Instant, sessions: &mut Sessions, tenure: Box<Tenure>) {
        let is_prepared = self.preparation.take().is_some_and(|it| it.terms == (tenure.term, self.replica.term()));
        // The entries since it has prepared hold no records, so it need not have applied them.
        let is_ready = is_prepared && self.replica.is_established() && self.replica.raft.raft.lead_transferee.is_none();
        let boot =
            u32::try_from(u64::from(self.founding.boot) + tenure.term).ok().filter(|&boot| boot < MessageId::MAX_BOOT);
        if boot.is_none() {
            error!("the cluster has had too many elections, and has no IDs left; move its messages to a new cluster");
        }
        let (Some(boot), Duty::Standby, Some(store), true) =
            (boot, &self.duty, &mut self.store, is_ready && tenure.term > self.ended)
        else {
            return self.tell_all(&Note::Ended(tenure.term));
        };
        replicated::take_over(store, boot, &tenure.catalog);
        let has_lent = store.streams.files().next().is_some();
        if has_lent {
            self.files.start_job(CopyJob::Open(replicated::lend_streams(store)));
        }
        sessions.abandon(now);
        self.duty = Duty::Opening { tenure, has_lent };
    }

    fn begin(&mut self, now: Instant, sessions: &mut Sessions) {
        let (Duty::Opening { tenure, .. }, Some(mut store)) =
            (mem::replace(&mut self.duty, Duty::Standby), self.store.take())
        else {
            unreachable!("the shard was opening");
        };
        let (Tenure { term, catalog, clock }, Founding { id, boot, placement, secret }) =
            (*tenure, self.founding.clone());
        let (tuning, boot) = (sessions.broker.catalog().configured().clone(), boot + term as u32);
        store.log.restart_timers();
        replicated::note_start(&mut store, Reading { time: clock.time(now), wall: wall_of(sessions) });
        sessions.succeed(
            self.replica.seat.shard,
            Setup { placement, tuning, catalog, boot, directory_id: id, secret },
            store,
            clock,
            now,
        );
        sessions.broker.cluster.iter_mut().for_each(|view| view.knows_users = true);
        (self.duty, self.clock, self.told_copies) = (Duty::Serving(term), Some(clock), Vec::new());
        self.tell_all(&Note::Began(term));
        for (_, from, batch) in self.early.drain(..).filter(|it| it.0 == term) {
            sessions.broker.accept_batch(from, batch);
        }
        self.serve(sessions, true);
    }

    fn serve(&mut self, sessions: &mut Sessions, is_tick: bool) {
        let (now, replica, store) = (sessions.broker.now(), &mut self.replica, sessions.broker.store_mut());
        self.standby.applied = replica.committed;
        let release = due_release(replica, replica.committed)
            .filter(|&(by, last)| !leading::is_awaited(replica, &store.log, by, last));
        release.into_iter().for_each(|(_, last)| replica.free(&mut store.log, last));
        if self.files.serve(replica, store) {
            sessions.broker.wake_stalled();
        }
        if self.files.has_mended
            && let Some(term) = self.tenure()
        {
            self.tell_all(&Note::Ended(term));
        }
        if is_tick {
            let health = |(node, state): (usize, CopyState)| {
                let known = self.told_copies.get(node).and_then(|it| it.silent_since);
                CopyHealth {
                    is_in_step: state == CopyState::InStep,
                    silent_since: (state == CopyState::Silent).then(|| known.unwrap_or(now)),
                }
            };
            let copies = Vec::from_iter(
                leading::report_copies(&self.replica).into_iter().map(|it| it.state).enumerate().map(health),
            );
            if mem::replace(&mut self.told_copies, copies.clone()) != copies {
                self.tell_all(&Note::Copies(copies));
            }
        }
    }

    /// Gives the tenure that this shard has, or is about to have.
    fn own_term(&self) -> Option<u64> {
        if let Duty::Opening { tenure, .. } = &self.duty { Some(tenure.term) } else { self.tenure() }
    }

    fn on_ended(&mut self, now: Instant, sessions: &mut Sessions, term: u64) {
        self.ended = self.ended.max(term);
        self.early.retain(|it| it.0 > term);
        if self.own_term().is_some_and(|own| own <= term) {
            self.leave(now, sessions);
        }
        // The next tenure needs a term of its own.
        if self.coordinator.is_some() && self.replica.is_leader() && self.replica.term() <= term {
            self.replica.propose(&mut store_of(&mut self.store, sessions).log);
            self.replica.step_down();
            self.store.iter_mut().filter(|_| matches!(self.duty, Duty::Standby)).for_each(|store| store.log.follow());
        }
    }

    fn leave(&mut self, now: Instant, sessions: &mut Sessions) {
        if let Some(term) = self.own_term().filter(|&term| term > self.ended) {
            if !self.is_stopping && !self.files.has_mended {
                warn!(shard = %self.replica.seat.shard, "this node can no longer commit, and stops serving; see `corecast cluster status`");
            }
            self.ended = term;
            self.tell_all(&Note::Ended(term));
        }
        let has_lent = matches!(self.duty, Duty::Opening { has_lent: true, .. } | Duty::Leaving { has_lent: true });
        self.duty = Duty::Leaving { has_lent };
        store_of(&mut self.store, sessions).log.freeze();
        sessions.abandon(now);
    }

    /// Whether nothing uses the broker any more that is being left.
    fn has_left(&self, sessions: &Sessions) -> bool {
        matches!(self.duty, Duty::Leaving { has_lent: false })
            && sessions.is_empty()
            && !replicated::has_file_job(self.store(sessions))
    }

    fn finish_leaving(&mut self, now: Instant, sessions: &mut Sessions) {
        if self.is_stopping {
            return sessions.phase = Phase::Stopped;
        }
        let catalog = sessions.broker.catalog();
        let setup = Self::standby_setup(&self.founding, catalog.configured().clone(), catalog);
        let served = sessions.succeed(ShardId(0), setup, replicated::no_store(), sessions.clock(), now);
        self.store.get_or_insert(served);
        self.duty = Duty::Standby;
        self.reset_store();
        if self.coordinator.is_some() {
            info!("this node is a standby");
        }
    }

    /// Forgets all that has been applied, and starts again from the log's start.
    fn reset_store(&mut self) {
        self.store = self.store.take().map(replicated::reset);
        (self.standby, self.preparation, self.has_more) = (Standby::new(self.replica.history()), None, true);
        self.files.restart();
    }
}

/// Gives the last entry up to `applied` that has released a part of the log, and the last entry of that part.
fn due_release(replica: &Replica, applied: u64) -> Option<(u64, u64)> {
    let known = if Sabotage::ReleaseBeforeCommit.is_on() { replica.raft.raft.raft_log.persisted } else { applied };
    replica.history().release_at(known).filter(|&(_, last)| last <= applied)
}
