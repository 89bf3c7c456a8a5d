//! What a shard does as a standby and while it serves, and how it changes between the two.

use std::mem;
use std::time::Instant;

use tracing::{error, info, warn};

use super::{Duty, Failover, Founding, Preparation, store_of, wall_of};
use crate::broker::{CopyHealth, Setup};
use crate::catalog::CONTROLLER;
use crate::cluster::leading;
use crate::cluster::members::is_joint;
use crate::cluster::note::{Note, Tenure};
use crate::cluster::replica::Replica;
use crate::cluster::report::CopyState;
use crate::cluster::standby::Standby;
use crate::message::stored::MessageId;
use crate::partition::store::files::CopyJob;
use crate::partition::store::{Store, replicated};
use crate::placement::ShardId;
use crate::sabotage::Sabotage;
use crate::session::{Phase, Sessions};
use crate::time::{Reading, Time};

impl Failover {
    pub(super) fn stand_by(&mut self, now: Instant, sessions: &mut Sessions, is_tick: bool) {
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
        files.discard(replica, sessions.broker.catalog(), &self.founding.placement);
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

    pub(super) fn open(&mut self, now: Instant, sessions: &mut Sessions, tenure: Box<Tenure>) {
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

    pub(super) fn begin(&mut self, now: Instant, sessions: &mut Sessions) {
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
            self.replica.seat.group,
            Setup { role: Default::default(), placement, tuning, catalog, boot, directory_id: id, secret },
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

    pub(super) fn serve(&mut self, sessions: &mut Sessions, is_tick: bool) {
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

    pub(super) fn on_ended(&mut self, now: Instant, sessions: &mut Sessions, term: u64) {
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

    pub(super) fn leave(&mut self, now: Instant, sessions: &mut Sessions) {
        if let Some(term) = self.own_term().filter(|&term| term > self.ended) {
            if !self.is_stopping && !self.files.has_mended {
                warn!(shard = %self.replica.seat.group, "this node can no longer commit, and stops serving; see `corecast cluster status`");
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
    pub(super) fn has_left(&self, sessions: &Sessions) -> bool {
        matches!(self.duty, Duty::Leaving { has_lent: false })
            && sessions.is_empty()
            && !replicated::has_file_job(self.store(sessions))
    }

    pub(super) fn finish_leaving(&mut self, now: Instant, sessions: &mut Sessions) {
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
    pub(super) fn reset_store(&mut self) {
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
