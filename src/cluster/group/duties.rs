//! What a copy does while it follows and while it serves, and how it changes between the two.

use std::mem;

use tracing::{error, info, warn};

use super::{Duty, Group, Host, Preparation, store_of};
use crate::broker::{AsOwner, CopyHealth, Setup};
use crate::catalog::CONTROLLER;
use crate::cluster::members::is_joint;
use crate::cluster::owner::Owner;
use crate::cluster::parcel::End;
use crate::cluster::replica::Replica;
use crate::cluster::report::{CopyReport, CopyState};
use crate::cluster::standby::Standby;
use crate::cluster::{Founding, TICKS, leading};
use crate::context::{Counts, Role};
use crate::message::stored::MessageId;
use crate::partition::store::files::CopyJob;
use crate::partition::store::{Store, replicated};
use crate::sabotage::Sabotage;
use crate::session::Sessions;
use crate::time::{Clock, Reading, Time};

/// A partition moves to a node only once that has been fit to lead for this many ticks.
const SETTLING: u32 = TICKS;

impl Group {
    pub(super) fn follow(&mut self, host: &mut Host<'_>, is_tick: bool) {
        let Self { replica, standby, files, store: Some(store), .. } = self else {
            unreachable!("a follower has its store")
        };
        if replica.waits_for_idle() {
            return;
        }
        self.has_more |= standby.apply(store, replica.history(), replica.committed);
        let release = due_release(replica, standby.applied);
        let is_stale =
            |store: &Store| release.is_some_and(|(_, last)| store.log.has_live_before(replica.history().end_of(last)));
        if is_tick || self.is_tidying || is_stale(store) {
            self.is_tidying = replicated::tidy(store, self.clock.map_or(Time(0), |clock| clock.time(host.now)));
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
        let members = replica.members();
        let is_replaced = members.voters.contains(&replica.id()) && !is_joint(&members);
        let needs_room = replica.leader().is_some() && store.log.allocation().is_full;
        if (is_replaced || needs_room) && mem::replace(&mut self.tidied_for, replica.id()) != replica.id() {
            store.log.remove_set_aside();
        }
        if replica.is_leader() {
            files.review_soon();
        }
        files.stand_by(replica, store, standby.applied);
        if is_tick && host.lease.is_held(host.now) {
            files.discard(replica, host.home.catalog(), &host.founding.placement);
        }
        if self.prepare(host) {
            self.open(host);
        }
    }

    /// Says whether the partition can start to serve now.
    fn prepare(&mut self, host: &mut Host<'_>) -> bool {
        let (may_serve, replica) = (self.may_serve(host), &self.replica);
        if !replica.is_established() || replica.term() == self.opened_in || host.is_stopping {
            return false;
        }
        let (log, term) = (&mut store_of(&mut self.store, &mut self.owner).log, replica.term());
        self.preparation.take_if(|it| it.term != term);
        let Preparation { check, lease, .. } = *self.preparation.get_or_insert_with(|| Preparation {
            term,
            check: log.check_lead(0),
            lease: host.lease.want(),
        });
        let has_catalog = replica.seat.group == CONTROLLER || host.lease.is_answered(lease);
        let is_current =
            self.standby.applied == replica.history().last() && due_release(replica, replica.committed).is_none();
        let is_passing = replica.raft.raft.lead_transferee.is_some();
        log.is_confirmed(check)
            && (may_serve && has_catalog && is_current && !is_passing)
            && (leading::has_all_copies(replica) && self.files.is_ready(self.standby.applied))
    }

    /// Gives the number of the start that the owner of this term counts as, which keeps its messages' IDs unique.
    fn boot(&self, founding: &Founding) -> Option<u32> {
        u32::try_from(u64::from(founding.boot) + self.opened_in).ok().filter(|&boot| boot < MessageId::MAX_BOOT)
    }

    fn open(&mut self, host: &mut Host<'_>) {
        let is_controller = self.replica.seat.group == CONTROLLER;
        // The lease has brought the catalog up to date. Were that wrong, opening would delete messages.
        if !is_controller && replicated::is_ahead_of(self.store(), host.home.catalog()) {
            return;
        }
        self.opened_in = self.replica.term();
        let (Some(boot), Some(store)) = (self.boot(host.founding), &mut self.store) else {
            return error!(
                "the cluster has had too many elections, and has no IDs left; move its messages to a new cluster"
            );
        };
        let catalog = if is_controller { store.catalog() } else { &**host.home.catalog() }.clone();
        replicated::take_over(store, boot, &catalog);
        self.has_lent = store.streams.files().next().is_some();
        if self.has_lent {
            self.files.start_job(CopyJob::Open(replicated::lend_streams(store)));
        }
        self.duty = Duty::Opening(Box::new(catalog), Vec::new());
    }

    pub(super) fn begin(&mut self, host: &mut Host<'_>) {
        let (Duty::Opening(catalog, since), Some(mut store), Some(boot)) =
            (self.take_duty(Duty::Serving), self.store.take(), self.boot(host.founding))
        else {
            unreachable!("the group was opening");
        };
        let (seat, now, last, wall) = (self.replica.seat, host.now, store.clock(), Time(host.home.wall().millis()));
        // Partition 0 keeps the cluster's time, whatever this node's clock shows. The homes get it with their leases.
        let time = match seat.group {
            CONTROLLER => self.clock.unwrap_or_else(|| Clock::resume(last, now, wall)).time(now),
            _ => host.home.now(),
        };
        let clock = Clock::new(now, time.max(last.time));
        store.log.restart_timers();
        replicated::note_start(&mut store, Reading { time: clock.time(now), wall });

        let (Founding { id, placement, secret, .. }, tuning) =
            (host.founding.clone(), host.home.catalog().configured().clone());
        let setup = Setup { role: Role::Owner, placement, tuning, catalog: *catalog, boot, directory_id: id, secret };
        let mut sessions = Sessions::new(seat.group, setup, store, clock, now);
        AsOwner(&mut sessions.broker).follow_catalog(&since, host.home.catalog_version());
        let end = End { term: self.opened_in, predecessor: self.standby.last_served, nonce: 0 };
        let (id, random) = ((seat.group, end), host.random.fork());
        self.owner = Some(Owner::new(sessions, id, host.router, (seat.timeout, now), random));
        (self.clock, self.successor, self.balanced) = (Some(clock), None, host.router.roster.balanced);
        info!(partition = %seat.group, term = self.opened_in, "this node leads a partition");
    }

    pub(super) fn serve(&mut self, host: &mut Host<'_>, is_tick: bool, reading: Option<Reading>) {
        let (replica, Some(owner)) = (&mut self.replica, &mut self.owner) else { return };
        let store = owner.sessions.broker.store_mut();
        self.standby.applied = replica.committed;
        let release = due_release(replica, replica.committed)
            .filter(|&(by, last)| !leading::is_awaited(replica, &store.log, by, last));
        release.into_iter().for_each(|(_, last)| replica.free(&mut store.log, last));
        if self.files.serve(replica, store) {
            owner.sessions.broker.wake_stalled();
        }
        owner.sessions.set_time(host.now);
        let now = owner.sessions.broker.now();
        owner.sessions.broker.set_wall(host.home.wall());
        if let Some(reading) = reading {
            // The owner's clock runs as the home's does, and differs only by where it has started.
            let time = Time((reading.time.0 + now.0).saturating_sub(host.home.now().0));
            owner.sessions.note_clock(Reading { time, ..reading });
        }
        if is_tick || owner.copies().is_empty() {
            let health = |CopyReport { node, state, .. }| {
                let known = owner.copies().iter().find(|it| it.0 == node).and_then(|(_, it)| it.silent_since);
                let silent_since = (state == CopyState::Silent).then(|| known.unwrap_or(now));
                (node, CopyHealth { is_in_step: state == CopyState::InStep, silent_since })
            };
            let copies = leading::report_copies(replica).into_iter().map(health).collect();
            owner.set_copies(host.router, copies);
        }
        if is_tick {
            owner.tick(host.router, host.now);
            let ticks_of = |node| self.successor.filter(|it| it.0 == node).map_or(0, |(_, ticks)| ticks + 1);
            self.successor = leading::successor(replica).map(|node| (node, ticks_of(node)));
        }
        let roster = &host.router.roster;
        let is_forced = || {
            roster.balanced > self.balanced || !roster.copies[replica.seat.group.index()].contains(&replica.seat.node)
        };
        let is_due = is_tick && self.successor.is_some_and(|(_, ticks)| ticks >= SETTLING);
        if host.is_vacating || is_due && (is_forced() || !AsOwner(&mut owner.sessions.broker).would_lose_by_moving()) {
            owner.start_moving(leading::any_successor(replica).is_some());
        }
        owner.turn(host.now, host.router, &mut self.jobs);
    }

    /// Ends the owner, if there is one yet, and gives what it has counted.
    pub(super) fn leave(&mut self, host: &mut Host<'_>) -> Option<Counts> {
        self.duty = Duty::Leaving;
        store_of(&mut self.store, &mut self.owner).log.freeze();
        let (owner, partition) = (self.owner.take()?, self.replica.seat.group);
        if owner.has_moved() {
            info!(%partition, "this node hands a partition over");
        } else if !self.files.has_mended {
            warn!(%partition, "this node can no longer serve a partition; see `corecast cluster status`");
        }
        let broker = owner.end(host.router).broker;
        let counts = broker.counts();
        self.store = Some(broker.into_store());
        Some(counts)
    }

    /// Whether no job is under way that only the store which has served can finish.
    pub(super) fn has_left(&self) -> bool {
        !self.has_lent && !replicated::has_file_job(self.store())
    }

    pub(super) fn finish_leaving(&mut self, host: &Host<'_>) {
        self.duty = Duty::Following;
        self.reset_store();
        if self.replica.is_leader() {
            self.pass_lead(host);
        }
    }

    /// Forgets all that has been applied, and starts again from the log's start.
    pub(super) fn reset_store(&mut self) {
        self.store = self.store.take().map(replicated::reset);
        (self.standby, self.preparation, self.has_more) = (Standby::new(self.replica.history()), None, true);
        self.restart_timers();
        self.files.restart();
    }
}

/// Gives the last entry up to `applied` that has released a part of the log, and the last entry of that part.
fn due_release(replica: &Replica, applied: u64) -> Option<(u64, u64)> {
    let known = if Sabotage::ReleaseBeforeCommit.is_on() { replica.raft.raft.raft_log.persisted } else { applied };
    replica.history().release_at(known).filter(|&(_, last)| last <= applied)
}
