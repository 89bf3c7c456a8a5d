//! Holds a shard's components, and gives each its share of a turn.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;

use super::ack_run::AckRun;
use super::catalog_sync::{CatalogKeeper, CatalogSync};
use super::cluster::ClusterView;
use super::families::Families;
use super::home_timer::HomeTimer;
use super::joins::Joins;
use super::setup::Setup;
use super::taps::Taps;
use super::watches::Watches;
use crate::access::{Admission, LoginError, LoginRequest};
use crate::catalog::{CONTROLLER, CatalogCache, Controller, Response, Tuning};
use crate::config::Limits;
use crate::connections::{Awaited, Connections, Encoder, Eviction, Home, Output, PasswordCheck, Slot, Table};
use crate::context::{Context, Counter, Counts, Role};
use crate::mesh::{Batch, Probes, Registration, SubscriptionId, ToShard};
use crate::message::ConnectionId;
use crate::partition::store::Store;
use crate::partition::store::{Done, Job};
use crate::partition::{Committed, Env, Partition, QueueProtocol};
use crate::placement::{Placement, ShardId, ShardSet};
use crate::routing::{Member, Requests, Routing};
use crate::time::Timestamp;
use crate::time::{Reading, Time};

/// Takes the response to an operator's request. It is dropped if the request is lost.
pub type Operator = Box<dyn FnOnce(Response) + Send>;

pub struct Broker {
    /// A broker that is one node of several has this.
    pub cluster: Option<Box<ClusterView>>,
    pub(super) cx: Context,
    pub(super) connections: Connections,
    pub(super) routing: Routing,
    pub(super) partition: Partition,
    pub(super) catalog: CatalogCache,
    pub(super) controller: Option<Controller>,
    pub(super) protocol: Rc<dyn QueueProtocol>,
    pub(super) probes: Probes,
    pub(super) requests: Requests,
    pub(super) joins: Joins,
    pub(super) watches: Watches,
    /// A cluster's owner has its subscriptions here, so that it can end or hand over those of a home.
    pub(super) registrations: BTreeMap<SubscriptionId, Arc<Registration>>,
    pub(super) ack_run: AckRun,
    pub(super) families: Families,
    pub(super) taps: Taps,
    pub(super) incoming: VecDeque<(ShardId, Batch)>,
    pub(super) operators: HashMap<ConnectionId, (Awaited, Operator)>,
    pub(super) home_timer: HomeTimer,
    pub(super) logins: Vec<(ConnectionId, LoginRequest)>,
    pub(super) catalog_sync: CatalogSync,
    pub(super) stop: Stop,
    pub(super) directory_id: u64,
    pub(super) secret: [u8; 16],
    /// These two are kept from one message to the next, to save allocations.
    pub(super) members: Vec<Member>,
    pub(super) completed: Vec<u8>,
}

/// Each shard tells all that it publishes no more, and once it has heard that from all, that it forwards no more.
pub(super) struct Stop {
    pub is_asked: bool,
    pub publishing: ShardSet,
    pub forwarding: ShardSet,
}

impl Broker {
    /// `store` is what the shard has recovered.
    pub fn new(shard: ShardId, setup: Setup, mut store: Store, protocol: Rc<dyn QueueProtocol>, now: Time) -> Self {
        let Setup { role, placement, tuning, catalog, boot, directory_id, secret } = setup;
        let stop = Stop { is_asked: false, publishing: placement.shards(), forwarding: placement.shards() };
        let mut cx = Context::new(shard, role, placement, tuning.limits.clone(), now);
        let (entries, mut catalog) = (Vec::from_iter(catalog.changes_after(None)), CatalogCache::new(catalog, tuning));
        let mut routing = Routing::default();
        routing.guards_inboxes = catalog.users().guards_inboxes();
        store
            .take_unreported()
            .into_iter()
            .for_each(|it| cx.broadcast(|| ToShard::Unreported(it.client, it.counts.clone())));

        let env = &mut Env { cx: &mut cx, routing: &mut routing, catalog: &mut catalog, protocol: &*protocol };
        let mut partition = Partition::new(store, env);
        for change in &entries {
            protocol.apply(env.cx, env.catalog, change);
            partition.apply(env, change);
        }
        let connections = Connections::new(&cx, boot);
        let controller = (shard == CONTROLLER).then(|| match role {
            Role::Owner => Controller::of_cluster(boot, partition.store().untold().clone()),
            _ => Controller::new(boot),
        });
        let (probes, requests, families, taps, incoming, operators, logins, catalog_sync, members, completed) =
            Default::default();
        Self {
            cluster: None,
            cx,
            connections,
            routing,
            partition,
            catalog,
            controller,
            protocol,
            probes,
            requests,
            joins: Joins::default(),
            watches: Watches::new(role == Role::Owner),
            registrations: BTreeMap::new(),
            ack_run: AckRun::default(),
            families,
            taps,
            incoming,
            operators,
            home_timer: HomeTimer::default(),
            logins,
            catalog_sync,
            stop,
            directory_id,
            secret,
            members,
            completed,
        }
    }

    /// Lends the partition what it needs for one call.
    #[inline(always)]
    pub(super) fn with_partition<T>(&mut self, call: impl FnOnce(&mut Partition, &mut Env<'_>) -> T) -> T {
        let Self { partition, cx, routing, catalog, protocol, .. } = self;
        call(partition, &mut Env { cx, routing, catalog, protocol: &**protocol })
    }

    #[inline(always)]
    pub(super) fn home(&mut self) -> Home<'_> {
        self.connections.home(&mut self.cx)
    }

    pub(super) fn catalog_keeper(&mut self) -> CatalogKeeper<'_> {
        let Self { catalog_sync: sync, catalog, controller, cluster, cx, connections, routing, partition, .. } = self;
        let protocol = &*self.protocol;
        CatalogKeeper { sync, catalog, controller, cluster, cx, connections, routing, partition, protocol }
    }

    #[inline(always)]
    pub fn limits(&self) -> &Limits {
        &self.cx.limits
    }

    pub fn placement(&self) -> &Placement {
        &self.cx.placement
    }

    /// Whether it is a cluster's home, which has connections and no partition.
    pub fn is_home(&self) -> bool {
        matches!(self.cx.role, Role::Home { .. })
    }

    pub fn now(&self) -> Time {
        self.cx.now
    }

    #[inline]
    pub fn catalog(&self) -> &CatalogCache {
        &self.catalog
    }

    /// Gives the version of this broker's catalog, which only grows. It is 0 until a home has heard from a controller.
    pub fn catalog_version(&self) -> u64 {
        self.controller.as_ref().map_or(self.catalog_sync.version(), Controller::version)
    }

    /// Puts the settings of the config file into force.
    pub fn retune(&mut self, tuning: Tuning) {
        self.catalog_keeper().retune(tuning);
    }

    #[inline]
    pub fn connections(&self) -> &Table {
        &self.connections.table
    }

    pub fn store(&self) -> &Store {
        self.partition.store()
    }

    /// The cluster needs the store itself, to replicate its log and its files.
    pub fn store_mut(&mut self) -> &mut Store {
        self.partition.store_mut()
    }

    pub fn into_store(self) -> Store {
        self.partition.into_store()
    }

    /// Has whatever waits for the log look again, since the other copies have moved on.
    pub fn wake_stalled(&mut self) {
        self.partition.wake_stalled();
    }

    #[inline]
    pub fn count(&self, counter: Counter, count: u64) {
        self.cx.counters.add(counter, count);
    }

    pub fn counts(&self) -> Counts {
        self.cx.counters.read()
    }

    /// Has a home keep what an owner on its shard has counted, so that the node's counters do not fall when that ends.
    pub fn add_counts(&self, counts: Counts) {
        self.cx.counters.add_all(counts);
    }

    /// Whether this turn has done its share. Sessions then leave the rest of their input for a later one.
    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        self.cx.is_busy()
    }

    /// Counts input that led to no other call against the turn's share.
    #[inline]
    pub fn count_input(&mut self, bytes: usize) {
        self.cx.budget.spend_on_input(bytes);
    }

    pub fn open(&mut self, encoder: Box<dyn Encoder>) -> Slot {
        self.count(Counter::ConnectionsOpened, 1);
        self.connections.table.open(encoder, &self.cx.limits)
    }

    /// Whether a disk is so full that blocking publishers are blocked.
    pub fn is_disk_full(&self) -> bool {
        self.connections.publishers.disks.is_full()
    }

    pub fn has_memory_to_spare(&self) -> bool {
        self.connections.pressure.has_spare
    }

    pub fn is_burst_over(&mut self) -> bool {
        self.connections.pressure.is_burst_over()
    }

    /// Call it after a sleep, before anything else, since an outbox goes by how long its last send took.
    pub fn set_time(&mut self, now: Time) {
        self.cx.now = now;
        self.connections.set_time(now);
    }

    /// Says how many shards take turns on this one's core.
    pub fn share_core(&mut self, shards: usize) {
        self.cx.budget.share_among(shards);
    }

    pub fn wall(&self) -> Timestamp {
        self.cx.wall
    }

    /// Call it before each turn, with what the system's clock shows.
    pub fn set_wall(&mut self, wall: Timestamp) {
        self.cx.wall = wall;
    }

    pub fn note_clock(&mut self, reading: Reading) {
        self.partition.note_clock(reading);
    }

    pub fn job_done(&mut self, done: Done) {
        self.partition.job_done(self.cx.now, done);
    }

    /// Gives the passwords to be checked. Pass each result to [`Broker::on_login`].
    pub fn take_logins(&mut self) -> impl Iterator<Item = (ConnectionId, LoginRequest)> {
        self.logins.drain(..)
    }

    pub fn on_login(&mut self, id: ConnectionId, result: Result<Admission, LoginError>) {
        let table = &mut self.connections.table;
        if let Some(slot) = table.find(id) {
            table[slot].login.check = PasswordCheck::Done(Box::new(result));
            table.wake(slot);
        }
    }

    /// Works through a share of the peers' batches. The connections then get a share of their own.
    pub fn start_turn(&mut self) {
        self.families.tick(self.cx.now);
        self.taps.expire(self.cx.now);
        self.connections.table.start_turn();
        self.phase(Self::read_batches);
        self.cx.budget.renew();
    }

    /// Does what waited for the turn's input. Each phase has a budget of its own, so that none can starve another.
    pub fn end_turn(&mut self) {
        self.cx.budget.end_input();
        self.phase(|Self { ack_run, cx, .. }| ack_run.send(cx));
        self.phase(Self::pass_committed);
        self.phase(|Self { connections, cx, routing, .. }| connections.home(cx).deliver_released(routing));
        self.phase(|broker| {
            broker.with_partition(Partition::scan);
            broker.catalog_sync.review_subscriptions(&mut broker.connections, &mut broker.cx, &broker.catalog);
        });
        self.phase(|Self { connections, cx, routing, .. }| connections.home(cx).work(routing));
        self.phase(|broker| broker.with_partition(Partition::serve));
        self.phase(|broker| broker.with_partition(Partition::serve_streams));
        self.phase(|broker| broker.with_partition(Partition::file_streams));
        self.phase(Self::run_flushes);

        let store = self.partition.store();
        self.connections.watch_memory(&self.cx, store.cached_bytes(), store.index_bytes());
        self.partition.reclaim(self.cx.now);
        if self.is_home() {
            self.phase(|Self { home_timer, connections, cx, operators, .. }| {
                home_timer.run(cx.now, connections.peers(cx), operators)
            });
        }
        if self.stop.is_asked {
            self.phase(Self::advance_stop);
        }
        self.cx.budget.renew();
    }

    #[inline(always)]
    fn phase(&mut self, work: impl FnOnce(&mut Self)) {
        self.cx.budget.renew();
        work(self);
        self.drain();
    }

    fn pass_committed(&mut self) {
        self.catalog_sync.send_checked_answers(&mut self.cx, self.partition.store());
        self.with_partition(Partition::start_committing);
        while let Some(committed) = self.with_partition(Partition::next_committed) {
            match committed {
                Committed::Message(forward, message) => self.forward_stored(forward, &message.view()),
                Committed::Flush(home, id) => self.probes.ask(home, id),
            }
            self.drain();
        }
    }

    fn run_flushes(&mut self) {
        // A publisher must have its confirms before it hears that its flush is done.
        self.partition.send_confirms(&mut self.cx);
        self.connections.publishers.work(&mut self.connections.table, &mut self.cx);
        // Answering a connection of this shard may make it ask again at once.
        loop {
            self.drain();
            self.probes.start_round(&mut self.cx.mesh, self.partition.store().newest_id());
            self.probes.finish_rounds(&mut self.cx.mesh, |last| self.partition.has_shoveled(last));
            if !self.cx.mesh.has_local() {
                return;
            }
        }
    }

    fn advance_stop(&mut self) {
        let is_done = match self.cx.role {
            Role::Whole => return self.advance_whole_stop(),
            // A home is drained once all that its connections have published has arrived and been answered.
            Role::Home { .. } => {
                !self.is_drained() && self.connections.peers(&mut self.cx).finish_publishing() && self.joins.is_empty()
            }
            // An owner has no publishers of its own, so it is drained once it has passed on all that it has received.
            Role::Owner => self.incoming.is_empty() && self.partition.is_quiet(),
        };
        if is_done {
            self.stop.forwarding = ShardSet::default();
        }
    }

    fn advance_whole_stop(&mut self) {
        let shard = self.cx.shard;
        if self.stop.publishing.contains(shard) && !self.connections.publishers.is_numbering() {
            self.cx.broadcast(|| ToShard::Quiet);
            self.drain();
        }
        if self.stop.publishing.is_empty() && self.stop.forwarding.contains(shard) && self.partition.is_quiet() {
            self.cx.broadcast(|| ToShard::Drained);
        }
    }

    /// Whether another turn has something to do even if nothing new arrives.
    pub fn has_work(&self) -> bool {
        let for_mesh = !self.incoming.is_empty()
            || self.cx.mesh.has_local()
            || self.cx.mesh.has_remote()
            || self.probes.has_work();
        let has_answer = || self.catalog_sync.has_checked_answer(self.store());
        for_mesh || has_answer() || self.partition.has_work() || self.connections.has_work()
    }

    /// When another turn has something to do even if nothing arrives until then.
    pub fn next_deadline(&self) -> Option<Time> {
        self.partition
            .next_deadline()
            .into_iter()
            .chain(self.connections.pressure.review_at)
            .chain(self.home_timer.due_at)
            .min()
    }

    pub fn next_job(&mut self) -> Option<Job> {
        self.partition.next_job(self.cx.now)
    }

    pub fn next_batch(&mut self) -> Option<(ShardId, Batch)> {
        self.cx.mesh.take_remote()
    }

    /// Gives the next bytes to send, which may be none. Give each output back to its connection's handle.
    pub fn next_output(&mut self) -> Option<(Slot, Output)> {
        self.connections.table.next_output(&mut self.cx.budget)
    }

    pub fn next_woken(&mut self) -> Option<Slot> {
        self.connections.table.next_woken()
    }

    pub fn next_evicted(&mut self) -> Option<(Slot, Eviction)> {
        self.connections.table.next_evicted()
    }

    /// Promises that this shard's connections publish nothing more.
    pub fn stop(&mut self) {
        self.stop.is_asked = true;
        self.partition.stop();
    }

    /// Whether every shard has stopped, and the last message for this one is in its outboxes.
    pub fn is_drained(&self) -> bool {
        self.stop.forwarding.is_empty()
    }

    /// Saves what is only in memory, and syncs the log. Says whether that is done; until then, go on with turns.
    pub fn close(&mut self) -> bool {
        self.partition.close(&self.cx, || self.connections.losses.take_own().collect())
    }

    /// Whether some subscription of this shard's may still be known to an owner.
    pub fn has_subscriptions(&self) -> bool {
        self.connections.subscriptions.count() > 0
    }

    /// Whether nothing is left of any connection, subscription, backlog or message.
    pub fn is_empty(&self) -> bool {
        self.connections.table.count() + self.connections.subscriptions.count() == 0
            && self.routing.is_empty()
            && self.partition.is_empty()
    }
}
