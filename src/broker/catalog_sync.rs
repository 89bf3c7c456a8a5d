//! How the catalog reaches the brokers. In a cluster it goes from the controller to each home, and from there to the owners
//! on that home's shard.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use super::cluster::ClusterView;
use crate::access::User;
use crate::catalog::{
    Answer, CONTROLLER, CatalogCache, CatalogUpdate, Change, Command, Controller, Definition, Queue, Request,
    Requester, Setting, SettingName, Snapshot, ToController, Tuning,
};
use crate::connections::Connections;
use crate::context::{Context, Role};
use crate::log::LeadCheck;
use crate::mesh::{QueueRequest, ToPartition, ToShard};
use crate::message::ConnectionId;
use crate::partition::store::{Store, replicated};
use crate::partition::{Env, Partition, QueueProtocol};
use crate::placement::{ShardId, ShardSet};
use crate::routing::Routing;

#[derive(Default)]
pub(super) struct CatalogSync {
    version: u64,
    /// The controller has yet to hear that this broker has applied that version.
    owes_applied: bool,
    /// The changes that a home has applied, and the owners on its shard have not.
    for_owners: Vec<Change>,
    /// The controller's answers that wait for a check of the lead, since a successor may have changed the catalog.
    unchecked: VecDeque<(LeadCheck, Requester, Answer)>,
}

impl CatalogSync {
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn take_for_owners(&mut self) -> Vec<Change> {
        mem::take(&mut self.for_owners)
    }

    #[inline]
    pub fn has_checked_answer(&self, store: &Store) -> bool {
        self.unchecked.front().is_some_and(|&(check, ..)| store.log.is_confirmed(check))
    }

    #[inline]
    pub fn send_checked_answers(&mut self, cx: &mut Context, store: &Store) {
        while self.has_checked_answer(store)
            && let Some((_, requester, answer)) = self.unchecked.pop_front()
        {
            send_answer(cx, Some(requester), answer);
        }
    }

    /// A change is in force, and the controller is told so, once no subscription is left that it forbids.
    pub fn review_subscriptions(&mut self, connections: &mut Connections, cx: &mut Context, catalog: &CatalogCache) {
        if connections.review_subscriptions(cx, catalog) && self.owes_applied {
            self.owes_applied = false;
            cx.send(CONTROLLER, ToController::Applied(self.version));
        }
    }
}

/// Borrows a broker's catalog and the components that depend on it, in order to change them together.
pub(super) struct CatalogKeeper<'a> {
    pub sync: &'a mut CatalogSync,
    pub catalog: &'a mut CatalogCache,
    pub controller: &'a mut Option<Controller>,
    pub cluster: &'a mut Option<Box<ClusterView>>,
    pub cx: &'a mut Context,
    pub connections: &'a mut Connections,
    pub routing: &'a mut Routing,
    pub partition: &'a mut Partition,
    pub protocol: &'a dyn QueueProtocol,
}

/// Only the broker that has the controller acts on these calls.
impl CatalogKeeper<'_> {
    pub fn on_joined(&mut self, peer: ShardId) {
        if let Some(controller) = self.controller.as_ref().filter(|_| self.cx.is_home(peer)) {
            let whole = CatalogUpdate::Whole(controller.version(), Arc::new(Snapshot::of(self.catalog)));
            self.cx.send(peer, ToShard::Catalog(whole));
        }
    }

    pub fn on_lost(&mut self, peer: ShardId) {
        self.controller.iter_mut().for_each(|controller| controller.on_lost(peer));
        self.run_controller();
    }

    /// Says whether the controller is here and had other homes.
    pub fn set_leased(&mut self, homes: ShardSet) -> bool {
        let Some(controller) = self.controller.as_mut().filter(|it| *it.leased() != homes) else { return false };
        controller.set_leased(homes);
        self.run_controller();
        self.remove_orphans(self.catalog.topology().exclusive_queues().cloned().collect());
        true
    }

    pub fn is_controller_idle(&self) -> bool {
        self.controller.as_ref().is_none_or(Controller::is_idle) && self.sync.unchecked.is_empty()
    }

    pub fn on_controller_post(&mut self, from: ShardId, post: ToController) {
        let controller = self.controller.as_mut().expect("the post is for the controller's shard");
        controller.receive(self.catalog, &self.cx.placement, from, post);
        self.run_controller();
    }

    fn run_controller(&mut self) {
        let Self { controller: Some(controller), catalog, cx, partition, sync, .. } = self else { return };
        while let Some(command) = controller.next_command(catalog, &cx.placement) {
            match command {
                Command::Answer(Some(requester), answer) if cx.role == Role::Owner => {
                    sync.unchecked.push_back((partition.store_mut().log.check_lead(0), requester, answer))
                }
                Command::Answer(requester, answer) => send_answer(cx, requester, answer),
                Command::Log { changes, needs_room } => {
                    cx.send(CONTROLLER, ToPartition::LogCatalog { changes, needs_room })
                }
                Command::Announce(shards, update) => {
                    shards.for_each(|shard| cx.send(shard, ToShard::Catalog(update.clone())));
                    if cx.role == Role::Owner && matches!(update, CatalogUpdate::Changes(..)) {
                        cx.broadcast(|| ToShard::Catalog(update.clone()));
                    }
                }
                Command::Finish(requester, response) => {
                    replicated::note_told(partition.store_mut());
                    cx.mesh.respond(requester, response)
                }
            }
        }
    }
}

fn send_answer(cx: &mut Context, requester: Option<Requester>, answer: Answer) {
    match answer {
        Answer::Respond(response) => cx.mesh.respond(requester, response),
        Answer::CountQueue(queue) => cx.ask_queue(requester, queue, QueueRequest::Count),
    }
}

/// These calls keep any broker's copy of the catalog up to date.
impl CatalogKeeper<'_> {
    /// Applies changes that the controller need not hear about.
    pub fn follow(&mut self, changes: &[Change], version: u64) {
        changes.iter().for_each(|change| self.apply(change));
        self.sync.version = version;
    }

    pub fn on_update(&mut self, update: CatalogUpdate) {
        match update {
            // It comes from a controller that has been replaced.
            CatalogUpdate::Changes(version, _) | CatalogUpdate::Whole(version, _) if version < self.sync.version => {}
            CatalogUpdate::Changes(version, changes) => {
                self.advance_catalog(version, &changes);
                if let [Change::Defined(Definition::Queue(queue))] = &*changes {
                    self.remove_orphans(vec![queue.clone()]);
                }
            }
            CatalogUpdate::Whole(version, whole) => {
                let is_news = version > self.sync.version;
                self.advance_catalog(version, &if is_news { whole.changes_from(self.catalog) } else { Vec::new() });
                self.catalog.use_ids_through(whole.last_id);
                self.cluster.iter_mut().for_each(|cluster| cluster.knows_users = true);
                self.remove_orphans(self.catalog.topology().exclusive_queues().cloned().collect());
            }
            CatalogUpdate::Census(number, ids) => {
                let tallies = ids.iter().map(|&id| self.partition.tally(id)).collect();
                self.cx.send(CONTROLLER, ToController::Counted(number, tallies));
            }
        }
    }

    fn advance_catalog(&mut self, version: u64, changes: &[Change]) {
        changes.iter().for_each(|change| self.apply(change));
        if let Role::Home { .. } = self.cx.role {
            self.sync.for_owners.extend_from_slice(changes);
        }
        (self.sync.version, self.sync.owes_applied) = (version, true);
        self.sync.review_subscriptions(self.connections, self.cx, self.catalog);
    }

    /// Asks for the removal of those of the queues that are exclusive to a connection which will not release them.
    ///
    /// A home knows that of its own connections, whose requests may have been lost. The controller knows it of a home that
    /// has no lease.
    fn remove_orphans(&mut self, queues: Vec<Arc<Queue>>) {
        let table = &self.connections.table;
        let is_gone = |id: ConnectionId| match (self.cx.role, &*self.controller) {
            (Role::Home { .. }, _) => {
                id.home() == self.cx.shard && table.find(id).is_none_or(|slot| !table[slot].login.owns_queues)
            }
            (Role::Owner, Some(controller)) => !controller.leased().contains(id.home()),
            _ => false,
        };
        let orphans = queues.into_iter().filter(|queue| queue.connection.is_some_and(is_gone));
        let orphans = Vec::from_iter(orphans.map(Definition::Queue));
        if !orphans.is_empty() {
            self.cx.send(CONTROLLER, ToController::Request(None, Request::Remove(orphans)));
        }
    }

    /// Changes this shard's copy of the catalog, and tells the components that depend on the change.
    fn apply(&mut self, change: &Change) {
        let before = self.guest_rights();
        self.catalog.apply(change);
        self.protocol.apply(self.cx, self.catalog, change);
        self.with_partition(|partition, env| partition.apply(env, change));
        match change {
            Change::Set(Setting::User(user)) => self.review_user(&user.name, before),
            Change::Unset(SettingName::User(name)) => self.review_user(name, before),
            Change::Unset(SettingName::VirtualHost(_)) => {
                self.connections.review.start(&mut self.connections.table, self.catalog, |_| true)
            }
            Change::Set(Setting::Policy(_)) | Change::Unset(SettingName::Policy(_)) => {
                self.partition.refresh_policies()
            }
            _ => {}
        }
    }

    pub fn retune(&mut self, tuning: Tuning) {
        let (before, hosts) = (self.guest_rights(), self.catalog.virtual_hosts());
        self.cx.limits = tuning.limits.clone();
        self.catalog.retune(tuning);
        self.partition.retune(self.cx);
        self.connections.table.set_limits(&self.cx.limits);
        self.review_user(User::ANONYMOUS, before);
        if hosts.iter().any(|host| !self.catalog.has_host(host)) {
            self.connections.review.start(&mut self.connections.table, self.catalog, |_| true);
        }
    }

    fn with_partition(&mut self, call: impl FnOnce(&mut Partition, &mut Env<'_>)) {
        let Self { partition, cx, routing, catalog, protocol, .. } = self;
        call(partition, &mut Env { cx, routing, catalog, protocol: *protocol })
    }

    /// Guest's rights depend on whether there are users, and on whether there is an administrator.
    fn guest_rights(&self) -> (bool, bool) {
        (self.catalog.users().guards_inboxes(), self.catalog.users().has_administrator())
    }

    fn review_user(&mut self, name: &str, guest_rights: (bool, bool)) {
        self.routing.guards_inboxes = self.catalog.users().guards_inboxes();
        for name in [name].into_iter().chain((guest_rights != self.guest_rights()).then_some(User::GUEST)) {
            self.with_partition(|partition, env| partition.review_user(env, name));
            self.connections.review.start(&mut self.connections.table, self.catalog, |user| *user.name == *name);
        }
    }
}
