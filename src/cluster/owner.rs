//! A partition's broker with its channels, from the start of a lead to its end.
//!
//! ```text
//! Gathering ──► Serving ──► Preparing ──► Holding ──► Moved
//! ```
//!
//! Partitions move one at a time, since the posts that an owner keeps for another's successor would go with it. Of two that
//! start together, the one with the higher number goes back to preparing.
//!
//! It may be dropped at any of these, as when the lead is lost. Its peers then clean up as after a crash.

use std::mem;
use std::time::{Duration, Instant};

use super::TICKS;
use super::channels::{self, Channels, News};
use super::lease::Leases;
use super::parcel::{End, Kind, Parcel};
use super::router::Router;
use crate::broker::{AsOwner, CopyHealth};
use crate::catalog::{CONTROLLER, NodeId};
use crate::connections::{Output, Slot};
use crate::mesh::Batch;
use crate::partition::store::Job;
use crate::placement::ShardId;
use crate::session::{self, Action, Io, Sessions};

/// A new owner waits this many ticks for the homes' subscriptions.
const MAX_GATHERING: u32 = TICKS;
/// A handover is given up if the saving ahead of it, or the rest, takes more ticks than this.
const MAX_PREPARING: u32 = 20 * TICKS;
const MAX_HOLDING: u32 = 3 * TICKS;

pub struct Owner {
    id: ShardId,
    pub sessions: Sessions,
    channels: Channels,
    stage: Stage,
    /// The ticks since that stage began.
    ticks: u32,
    /// How often it has asked its peers to hold their posts.
    attempts: u32,
    /// The broker has begun to hand over, and can never serve again.
    has_begun: bool,
    /// No node can take over, as when all are stopping. So it waits for no other partition's move.
    is_last: bool,
    /// Only partition 0 has these.
    leases: Option<Leases>,
    copies: Vec<(NodeId, CopyHealth)>,
    /// The stage may be able to end without anything new.
    has_more: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Gathering,
    Serving,
    Preparing,
    Holding,
    Moved,
}

/// An owner has no sockets, so its turn only makes batches and jobs.
struct OwnerIo<'a> {
    sessions: &'a mut Sessions,
    channels: &'a mut Channels,
    router: &'a mut Router,
    jobs: &'a mut Vec<Job>,
}

impl Owner {
    /// `id` is the partition's, and `end` has the terms of this owner and the last.
    pub fn new(
        sessions: Sessions,
        (id, end): (ShardId, End),
        router: &mut Router,
        (timeout, now): (Duration, Instant),
        random: fastrand::Rng,
    ) -> Box<Self> {
        let mut channels = Channels::new(id, end, random);
        channels.greet(router);
        let leases = (id == CONTROLLER).then(|| Leases::new(&router.roster, timeout, now));
        let stage = Stage::Gathering;
        Box::new(Self {
            id,
            sessions,
            channels,
            stage,
            ticks: 0,
            attempts: 0,
            has_begun: false,
            is_last: false,
            leases,
            copies: Vec::new(),
            has_more: true,
        })
    }

    fn enter(&mut self, stage: Stage) {
        (self.stage, self.ticks, self.has_more) = (stage, 0, true);
    }

    pub fn is_serving(&self) -> bool {
        matches!(self.stage, Stage::Serving | Stage::Preparing)
    }

    pub fn has_moved(&self) -> bool {
        self.stage == Stage::Moved
    }

    /// Whether its handover has taken too long.
    pub fn is_overdue(&self) -> bool {
        self.stage == Stage::Holding && self.ticks > MAX_HOLDING
    }

    /// Starts a handover, once it serves.
    pub fn start_moving(&mut self, has_successor: bool) {
        self.is_last = !has_successor;
        if self.stage == Stage::Serving {
            self.enter(Stage::Preparing);
        }
    }

    pub fn receive(&mut self, router: &mut Router, parcel: Parcel) {
        self.channels.receive(&mut self.sessions.broker, router, parcel);
    }

    pub fn lose_node(&mut self, router: &mut Router, node: NodeId) {
        self.channels.lose_node(&mut self.sessions.broker, router, node);
    }

    pub fn greet(&mut self, router: &mut Router) {
        self.channels.greet(router);
    }

    pub fn tick(&mut self, router: &mut Router, now: Instant) {
        self.ticks = self.ticks.saturating_add(1);
        self.channels.tick(&mut self.sessions.broker, router);
        self.leases.iter_mut().for_each(|leases| leases.expire(now));
    }

    pub fn copies(&self) -> &[(NodeId, CopyHealth)] {
        &self.copies
    }

    /// Tells the homes how the partition's copies are doing, if that is news.
    pub fn set_copies(&mut self, router: &mut Router, copies: Vec<(NodeId, CopyHealth)>) {
        if mem::replace(&mut self.copies, copies) != self.copies {
            self.channels.open_peers().for_each(|peer| self.tell_copies(router, peer));
        }
    }

    fn tell_copies(&mut self, router: &mut Router, peer: ShardId) {
        if router.roster.node_of_home(peer).is_some() {
            self.channels.say(router, peer, 0, Kind::Copies(self.copies.clone()));
        }
    }

    /// Runs the broker's turn, and adds its jobs to `jobs`.
    pub fn turn(&mut self, now: Instant, router: &mut Router, jobs: &mut Vec<Job>) {
        self.has_more = false;
        self.channels.deliver(&mut self.sessions.broker, router);
        for (peer, news) in mem::take(&mut self.channels.news) {
            match (news, &mut self.leases) {
                (News::Opened(_), _) => self.tell_copies(router, peer),
                (News::Said(Kind::Renew(number)), Some(leases)) => {
                    leases.on_request(&mut self.sessions.broker.store_mut().log, peer, number)
                }
                (News::Said(Kind::Hold(attempt)), _) => self.on_rival(router, peer, attempt),
                (News::Said(Kind::Bye), Some(leases)) => leases.on_given_up(peer),
                _ => {}
            }
        }
        let granted = self.grant_leases(now);
        let Self { sessions, channels, .. } = self;
        session::turn(&mut OwnerIo { sessions, channels, router, jobs }, now);
        // A lease follows the posts that bring its holder's catalog up to this version.
        let (version, time) = (self.sessions.broker.catalog_version(), self.sessions.broker.now());
        granted.into_iter().for_each(|(home, it)| self.channels.say(router, home, version, Kind::Renewed(it, time)));
        self.advance(router);
    }

    /// Answers another owner that has asked for a hold while this one is doing the same.
    fn on_rival(&mut self, router: &mut Router, rival: ShardId, attempt: u32) {
        let goes_first = self.stage == Stage::Holding && self.id < rival;
        if self.stage == Stage::Holding && !goes_first && !self.is_last && !self.has_begun {
            self.channels.say_to_all(router, &Kind::GoOn);
            (self.stage, self.channels.stage) = (Stage::Preparing, channels::Stage::Open);
        }
        if !goes_first || self.is_last {
            self.channels.hold(&mut self.sessions.broker, router, rival, attempt);
        }
    }

    fn grant_leases(&mut self, now: Instant) -> Vec<(ShardId, u64)> {
        let (Some(leases), broker) = (&mut self.leases, &mut self.sessions.broker) else { return Vec::new() };
        let granted = std::iter::from_fn(|| leases.next_grant(&broker.store().log, now)).collect();
        leases.take_change().into_iter().for_each(|homes| AsOwner(broker).set_leased(homes));
        granted
    }

    fn advance(&mut self, router: &mut Router) {
        let (broker, channels) = (&mut self.sessions.broker, &mut self.channels);
        match self.stage {
            Stage::Gathering if self.ticks > MAX_GATHERING || channels.has_all_fronts(broker, router) => {
                channels.stage = channels::Stage::Open;
                AsOwner(broker).start_serving();
                self.enter(Stage::Serving);
            }
            Stage::Preparing
                if AsOwner(broker).prepare_handover()
                    && AsOwner(broker).is_controller_idle()
                    && (self.is_last || !channels.awaits_successor())
                    || self.ticks > MAX_PREPARING =>
            {
                (channels.stage, self.attempts) = (channels::Stage::Closing, self.attempts + 1);
                channels.say_to_all(router, &Kind::Hold(self.attempts));
                self.enter(Stage::Holding);
            }
            Stage::Holding if channels.are_all_held(broker, self.attempts) && AsOwner(broker).is_controller_idle() => {
                self.has_begun = true;
                let Some(fronts) = AsOwner(broker).hand_over() else { return };
                channels.collect(broker, router);
                fronts.into_iter().for_each(|(to, it)| channels.send(broker, router, to, &Kind::ForSuccessor, it));
                channels.close(router, &Kind::Moved);
                self.enter(Stage::Moved);
            }
            _ => {}
        }
    }

    pub fn has_work(&self) -> bool {
        self.has_more || self.sessions.has_work() || self.channels.has_work(&self.sessions.broker)
    }

    /// Tells the peers that it is gone, and gives its sessions.
    pub fn end(mut self: Box<Self>, router: &mut Router) -> Sessions {
        self.channels.close(router, &Kind::Bye);
        self.sessions
    }
}

impl Io for OwnerIo<'_> {
    fn sessions(&mut self) -> &mut Sessions {
        self.sessions
    }

    fn read(&mut self) -> bool {
        false
    }

    fn act(&mut self, _: Slot, _: Action) {
        unreachable!("an owner has no connections");
    }

    fn send(&mut self, _: Slot, _: Output) {
        unreachable!("an owner has no connections");
    }

    fn send_batch(&mut self, to: ShardId, batch: Batch) {
        self.channels.post(&self.sessions.broker, self.router, to, batch);
    }

    fn start_job(&mut self, job: Job) {
        self.jobs.push(job);
    }
}
