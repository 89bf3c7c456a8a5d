//! One shard's part in the cluster: its home's channels, its groups, and the parcels and frames between them all.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BytesMut;

use super::frame::{self, BadFrame, LinkKind};
use super::group::{Group, Host};
use super::history::History;
use super::home::Home;
use super::note::Note;
use super::parcel::{Head, Kind, Parcel};
use super::peers::Links;
use super::report::GroupReport;
use super::router::Router;
use super::stop::{Step, Stop};
use super::{Founding, Seat, TICKS};
use crate::broker::{AsHome, ClusterView, Setup};
use crate::catalog::{CONTROLLER, Catalog, NodeId, Roster, Tuning};
use crate::context::Role;
use crate::mesh::Batch;
use crate::partition::store::{Done, Job, Store, replicated};
use crate::placement::ShardId;
use crate::session::{Phase, Sessions};
use crate::time::{Clock, Reading};

/// All that a node's shards start from.
pub struct Start {
    pub founding: Founding,
    pub node: NodeId,
    pub roster: Arc<Roster>,
    /// A follower stands for election after one to two of these without word from its leader.
    pub timeout: Duration,
    /// Each partition's log, with a store that has applied nothing of it.
    pub copies: Vec<(Store, History)>,
    pub seed: u64,
}

/// What one shard starts from. Unlike a [`Member`], it can go to another thread.
pub struct ShardStart(Start, ShardId);

pub struct Member {
    founding: Founding,
    home: Home,
    /// The groups whose numbers are this shard's, modulo the number of shards.
    groups: Vec<Group>,
    router: Router,
    notes: VecDeque<(ShardId, Note)>,
    /// The nodes that another shard has lost, and whose channels are yet to be ended here.
    lost_elsewhere: Vec<NodeId>,
    random: fastrand::Rng,
    /// The version of the home's catalog that the owners have been given.
    catalog_version: u64,
    tick: Duration,
    tick_at: Instant,

    stop: Option<Stop>,
    /// What each other shard has said of its stop.
    steps: Vec<Option<Step>>,
}

impl Start {
    /// Deals the copies out to the shards.
    pub fn split(mut self) -> Vec<ShardStart> {
        let (mut random, copies) = (fastrand::Rng::with_seed(self.seed), mem::take(&mut self.copies));
        let part = |shard| {
            let (founding, roster) = (self.founding.clone(), self.roster.clone());
            ShardStart(
                Self { founding, roster, copies: Vec::new(), seed: random.u64(..), ..self },
                ShardId(shard as u8),
            )
        };
        let mut all = Vec::from_iter((0..self.roster.shards).map(part));
        copies.into_iter().enumerate().for_each(|(group, copy)| all[group % self.roster.shards].0.copies.push(copy));
        all
    }
}

impl Member {
    /// Gives the shard's sessions too, which are its home. They let no client in until they are told to.
    pub fn new(ShardStart(start, shard): ShardStart, tuning: Tuning, clock: Clock, now: Instant) -> (Self, Sessions) {
        let Start { founding, node, roster, timeout, copies, seed } = start;
        let (mut random, id) = (fastrand::Rng::with_seed(seed), roster.home(node, shard));
        let setup = Setup {
            role: Role::Home { shards: roster.shards },
            placement: founding.placement.clone(),
            tuning: Tuning { other_copies: roster.copy_count() - 1, ..tuning },
            catalog: Catalog::default(),
            // It keeps the IDs of connections apart from those of this home's earlier processes, and of a single node's.
            boot: random.u32(1 << 23..1 << 24),
            directory_id: founding.id,
            secret: founding.secret,
        };
        let mut sessions = Sessions::new(id, setup, replicated::no_store(), clock, now);
        let (name, places) = (format!("corecast-{:x}", founding.id), [(id, node)].into());
        sessions.broker.cluster = Some(Box::new(ClusterView { name, own: node.index(), places, ..Default::default() }));
        Home::set_roster(&mut sessions.broker, &roster);
        let group = |(number, copy): (usize, _)| {
            let seat = Seat { node, group: ShardId(number as u8), timeout };
            Group::new(seat, copy, &roster.copies[number], random.fork())
        };
        let groups = (shard.index()..).step_by(roster.shards).zip(copies).map(group).collect();
        let member = Self {
            founding,
            home: Home::new(id, timeout, random.fork()),
            groups,
            steps: vec![None; roster.shards],
            router: Router::new(node, shard, roster),
            notes: VecDeque::new(),
            lost_elsewhere: Vec::new(),
            random,
            catalog_version: 0,
            tick: timeout / TICKS,
            tick_at: now,

            stop: None,
        };
        (member, sessions)
    }

    pub fn roster(&self) -> &Arc<Roster> {
        &self.router.roster
    }

    /// Takes a roster that has been committed, unless it has a later one.
    pub fn set_roster(&mut self, home: &mut Sessions, roster: &Arc<Roster>) {
        if roster.version > self.router.roster.version {
            self.groups.iter_mut().for_each(|group| group.set_wanted(&roster.copies[group.seat().group.index()]));
            Home::set_roster(&mut home.broker, roster);
            (self.router.roster, self.router.has_found) = (roster.clone(), true);
        }
    }

    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    fn place_of(&self, group: ShardId) -> Option<usize> {
        let place = group.index() / self.router.roster.shards;
        self.groups.get(place).filter(|it| it.seat().group == group).map(|_| place)
    }

    /// Gives a partition's owner, if that is on this shard and serves.
    pub fn owner(&mut self, partition: ShardId) -> Option<&mut Sessions> {
        let owner = self.place_of(partition).and_then(|place| self.groups[place].wake_owner());
        owner.filter(|owner| owner.is_serving()).map(|owner| &mut owner.sessions)
    }

    pub fn retune(&mut self, home: &mut Sessions, tuning: Tuning) {
        let owners = self.groups.iter_mut().filter_map(|group| Some(&mut group.wake_owner()?.sessions));
        owners.chain([home]).for_each(|sessions| sessions.broker.retune(tuning.clone()));
    }

    /// Whether the shard has a lease, and may let clients in.
    pub fn is_leased(&self) -> bool {
        self.home.is_leased && self.stop.is_none()
    }

    pub fn reports(&self) -> impl Iterator<Item = (ShardId, GroupReport)> {
        self.groups.iter().map(|group| (group.seat().group, group.report()))
    }

    pub fn set_link(&mut self, node: NodeId, link: LinkKind, is_up: bool) {
        match link {
            LinkKind::Mesh => self.router.set_link(node, is_up),
            _ => self.groups.iter_mut().for_each(|group| group.set_link(node, link, is_up)),
        }
    }

    /// Takes the whole frames off what a link has brought.
    pub fn receive(
        &mut self,
        now: Instant,
        node: NodeId,
        link: LinkKind,
        input: &mut BytesMut,
    ) -> Result<(), BadFrame> {
        if link == LinkKind::Mesh && !input.is_empty() {
            self.router.on_heard(node);
        }
        while let Some(frame) = frame::next(input, link)? {
            if link == LinkKind::Mesh {
                self.router.on_frame(node, &frame)?;
                continue;
            }
            let frame = frame::decode(&frame, link)?;
            let place = self.place_of(frame.0.group).ok_or(BadFrame)?;
            self.groups[place].receive(now, node, frame)?;
        }
        Ok(())
    }

    pub fn on_note(&mut self, from: ShardId, note: Note) {
        match note {
            Note::Parcel(parcel) => self.router.local.push_back(*parcel),
            Note::Lost(node) => self.lost_elsewhere.push(node),
            Note::Stopping(step) => self.steps[from.index()] = Some(step),
        }
    }

    pub fn job_done(&mut self, home: &Sessions, now: Instant, group: ShardId, done: Done) {
        let place = self.place_of(group).expect("the job was this shard's");
        self.groups[place].wake_owner().into_iter().for_each(|owner| owner.sessions.set_time(now));
        self.groups[place].job_done(home.broker.now(), done);
    }

    /// Sends one of the home's batches.
    pub fn post(&mut self, home: &Sessions, to: ShardId, batch: Batch) {
        self.home.channels.post(&home.broker, &mut self.router, to, batch);
    }

    /// Starts a clean stop. The clients are told first, and then the partitions are handed over.
    pub fn stop(&mut self, now: Instant, home: &mut Sessions) {
        if self.stop.is_none() {
            self.stop = Some(Stop::default());
            home.stop(now);
        }
    }

    pub fn has_stopped(&self) -> bool {
        self.notes.is_empty() && self.steps.iter().all(|&step| step == Some(Step::Gone))
    }

    /// Whether another turn has something to do even if nothing new arrives.
    pub fn has_work(&self, home: &Sessions) -> bool {
        let has_request = self.home.lease.is_wanted() && self.home.channels.is_open(CONTROLLER);
        (self.router.has_work() || has_request || self.home.channels.has_work(&home.broker))
            || self.groups.iter().any(Group::has_work)
    }

    pub fn next_deadline(&self, home: &Sessions) -> Instant {
        self.groups.iter().filter_map(|group| group.next_deadline(home.clock())).fold(self.tick_at, Instant::min)
    }

    /// Gives the home what has come, ahead of its turn. Says whether this turn is a tick.
    pub(super) fn start_turn(&mut self, now: Instant, home: &mut Sessions) -> bool {
        let is_tick = self.tick_at <= now;
        if is_tick {
            // Ticks that a pause has missed are not made up for, since the other nodes' frames may be waiting unread.
            self.tick_at = now + self.tick;
            self.router.tick();
        }
        self.deal_parcels(home);
        if is_tick {
            self.home.channels.tick(&mut home.broker, &mut self.router);
            self.home.lease.tick();
        }
        if self.home.work(now, home, &mut self.router) {
            self.groups.iter_mut().for_each(Group::restart_timers);
        }
        is_tick
    }

    fn deal_parcels(&mut self, home: &mut Sessions) {
        let lost = mem::take(&mut self.router.lost);
        lost.iter().for_each(|&node| self.tell_others(|| Note::Lost(node)));
        let Self { home: Home { channels, .. }, groups, router, lost_elsewhere, .. } = self;
        for node in lost.into_iter().chain(lost_elsewhere.drain(..)) {
            channels.lose_node(&mut home.broker, router, node);
            groups.iter_mut().filter_map(Group::wake_owner).for_each(|owner| owner.lose_node(router, node));
        }
        if mem::take(&mut router.has_found) {
            channels.greet(router);
            groups.iter_mut().filter_map(Group::wake_owner).for_each(|owner| owner.greet(router));
        }
        for parcel in mem::take(&mut self.router.local) {
            let Head { from, to, sender, receiver, .. } = parcel.head;
            if to == self.home.id {
                self.home.channels.receive(&mut home.broker, &mut self.router, parcel);
            } else if let Some(owner) = self.place_of(to).and_then(|place| self.groups[place].wake_owner()) {
                owner.receive(&mut self.router, parcel);
            } else if !matches!(parcel.head.kind, Kind::Hello | Kind::Bye) {
                // The owner's own last word may have been lost with a link.
                let head = Head { from: to, to: from, sender: receiver, receiver: sender, catalog: 0, kind: Kind::Bye };
                self.router.send(Parcel { node: parcel.node, head, batch: Batch::default() });
            }
        }
    }

    /// Runs the groups and their owners, after the home's turn. `reading` is that of the home's clocks.
    pub(super) fn run_groups(&mut self, now: Instant, home: &mut Sessions, is_tick: bool, reading: Option<Reading>) {
        // The owners have each change before the home's word leaves that it has been applied.
        if mem::replace(&mut self.catalog_version, home.broker.catalog_version()) != self.catalog_version {
            let changes = AsHome(&mut home.broker).take_applied_changes();
            self.groups.iter_mut().for_each(|group| group.follow_catalog(&changes, self.catalog_version));
            home.broker.catalog().settings().roster().cloned().into_iter().for_each(|it| self.set_roster(home, &it));
        }
        self.deal_parcels(home);
        self.for_each_group(now, home, |group, host| {
            group.work(host, is_tick, reading).into_iter().for_each(|counts| host.home.add_counts(counts))
        });
        self.home.ask_for_lease(now, &mut self.router);
        self.advance_stop(home, is_tick);
    }

    fn for_each_group(&mut self, now: Instant, home: &Sessions, mut call: impl FnMut(&mut Group, &mut Host<'_>)) {
        let Self { founding, home: Home { lease, .. }, router, random, .. } = self;
        let (is_stopping, is_vacating) = (self.stop.is_some(), home.phase == Phase::Stopped);
        let mut host = Host {
            now,
            founding,
            home: &home.broker,
            clock: home.clock(),
            router,
            lease,
            random,
            is_vacating,
            is_stopping,
        };
        self.groups.iter_mut().for_each(|group| call(group, &mut host));
    }

    fn advance_stop(&mut self, home: &Sessions, is_tick: bool) {
        let Some(stop) = &mut self.stop else { return };
        let is_vacated = home.phase == Phase::Stopped && self.groups.iter().all(Group::is_vacated);
        let has_passed_on = self.home.channels.is_open(CONTROLLER) && !self.home.channels.awaits_successor();
        let Some(step) = stop.advance(is_tick, is_vacated, &self.steps, has_passed_on) else { return };
        if step == Step::Parted {
            self.home.channels.close(&mut self.router, &Kind::Bye);
        }
        self.steps[self.router.shard.index()] = Some(step);
        self.tell_others(|| Note::Stopping(step));
    }

    fn tell_others(&mut self, note: impl Fn() -> Note) {
        let others = (0..self.steps.len()).map(|it| ShardId(it as u8)).filter(|&it| it != self.router.shard);
        self.notes.extend(others.map(|shard| (shard, note())));
    }

    /// Proposes what the turn has begun to write, and gives each link the frames that it has room for.
    pub(super) fn send(&mut self, now: Instant, home: &Sessions, links: &mut dyn Links) {
        self.for_each_group(now, home, |group, host| group.send(host, links));
        self.router.flush(links);
    }

    pub(super) fn next_note(&mut self) -> Option<(ShardId, Note)> {
        let parcel = self.router.for_shards.pop_front().map(|(to, parcel)| (to, Note::Parcel(Box::new(parcel))));
        parcel.or_else(|| self.notes.pop_front())
    }

    pub(super) fn next_job(&mut self, home: &Sessions) -> Option<(ShardId, Job)> {
        self.groups.iter_mut().find_map(|group| Some((group.seat().group, group.next_job(home.broker.now())?)))
    }
}
