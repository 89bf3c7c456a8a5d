//! How the catalog reaches the brokers. In a cluster it goes from the controller to each home, and from there to the owners
//! on that home's shard.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use super::state::Broker;
use crate::access::User;
use crate::catalog::{
    Answer, CONTROLLER, CatalogUpdate, Change, Command, Controller, Definition, Queue, Request, Requester, Setting,
    SettingName, Snapshot, ToController, Tuning,
};
use crate::context::{Context, Role};
use crate::log::LeadCheck;
use crate::mesh::{QueueRequest, ToPartition, ToShard};
use crate::message::ConnectionId;
use crate::partition::store::replicated;
use crate::placement::{ShardId, ShardSet};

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

/// The controller's side.
impl Broker {
    pub(super) fn join_catalog(&mut self, peer: ShardId) {
        if let Some(controller) = self.controller.as_ref().filter(|_| self.cx.is_home(peer)) {
            let whole = CatalogUpdate::Whole(controller.version(), Arc::new(Snapshot::of(&self.catalog)));
            self.cx.send(peer, ToShard::Catalog(whole));
        }
    }

    pub(super) fn catalog_loses(&mut self, peer: ShardId) {
        self.controller.iter_mut().for_each(|controller| controller.on_lost(peer));
        self.run_controller();
    }

    /// Tells the controller which homes may hold a lease. No change is answered before all of them have applied it.
    pub fn set_leased(&mut self, homes: ShardSet) {
        let Some(controller) = self.controller.as_mut().filter(|it| *it.leased() != homes) else { return };
        controller.set_leased(homes);
        self.run_controller();
        self.remove_orphans(self.catalog.topology().exclusive_queues().cloned().collect());
        self.drain();
    }

    /// Whether the controller has no request left.
    pub fn is_controller_idle(&self) -> bool {
        self.controller.as_ref().is_none_or(Controller::is_idle) && self.catalog_sync.unchecked.is_empty()
    }

    pub(super) fn on_controller_post(&mut self, from: ShardId, post: ToController) {
        let controller = self.controller.as_mut().expect("the post is for the controller's shard");
        controller.receive(&self.catalog, &self.cx.placement, from, post);
        self.run_controller();
    }

    fn run_controller(&mut self) {
        let Self { controller: Some(controller), catalog, cx, partition, catalog_sync, .. } = self else { return };
        while let Some(command) = controller.next_command(catalog, &cx.placement) {
            match command {
                Command::Answer(Some(requester), answer) if cx.role == Role::Owner => {
                    catalog_sync.unchecked.push_back((partition.store_mut().log.check_lead(0), requester, answer))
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

    #[inline]
    pub(super) fn has_checked_answer(&self) -> bool {
        self.catalog_sync.unchecked.front().is_some_and(|&(check, ..)| self.store().log.is_confirmed(check))
    }

    #[inline]
    pub(super) fn send_checked_answers(&mut self) {
        while self.has_checked_answer()
            && let Some((_, requester, answer)) = self.catalog_sync.unchecked.pop_front()
        {
            send_answer(&mut self.cx, Some(requester), answer);
        }
    }
}

fn send_answer(cx: &mut Context, requester: Option<Requester>, answer: Answer) {
    match answer {
        Answer::Respond(response) => cx.mesh.respond(requester, response),
        Answer::CountQueue(queue) => cx.ask_queue(requester, queue, QueueRequest::Count),
    }
}

/// Every broker's side.
impl Broker {
    /// Gives the version of this broker's catalog, which only grows. It is 0 until a home has heard from a controller.
    pub fn catalog_version(&self) -> u64 {
        self.controller.as_ref().map_or(self.catalog_sync.version, Controller::version)
    }

    /// Takes the changes that a home has applied since the last call. Its version may grow without any.
    pub fn take_applied_changes(&mut self) -> Vec<Change> {
        mem::take(&mut self.catalog_sync.for_owners)
    }

    /// Brings an owner's catalog to `version`, by the changes that the home on its shard has applied.
    ///
    /// The controller's broker is left as it is, since it has applied them first.
    pub fn follow_catalog(&mut self, changes: &[Change], version: u64) {
        if self.controller.is_none() {
            changes.iter().for_each(|change| self.apply(change));
            self.catalog_sync.version = version;
            self.drain();
        }
    }

    pub(super) fn on_catalog_update(&mut self, update: CatalogUpdate) {
        match update {
            // It comes from a controller that has been replaced.
            CatalogUpdate::Changes(version, _) | CatalogUpdate::Whole(version, _)
                if version < self.catalog_sync.version => {}
            CatalogUpdate::Changes(version, changes) => {
                self.advance_catalog(version, &changes);
                if let [Change::Defined(Definition::Queue(queue))] = &*changes {
                    self.remove_orphans(vec![queue.clone()]);
                }
            }
            CatalogUpdate::Whole(version, whole) => {
                let is_news = version > self.catalog_sync.version;
                self.advance_catalog(version, &if is_news { whole.changes_from(&self.catalog) } else { Vec::new() });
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
            self.catalog_sync.for_owners.extend_from_slice(changes);
        }
        (self.catalog_sync.version, self.catalog_sync.owes_applied) = (version, true);
        self.review_subscriptions();
    }

    /// Asks for the removal of those of the queues that are exclusive to a connection which will not release them.
    ///
    /// A home knows that of its own connections, whose requests may have been lost. The controller knows it of a home that
    /// has no lease.
    fn remove_orphans(&mut self, queues: Vec<Arc<Queue>>) {
        let table = &self.connections.table;
        let is_gone = |id: ConnectionId| match (self.cx.role, &self.controller) {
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
        self.protocol.apply(&self.cx, &self.catalog, change);
        self.with_partition(|partition, env| partition.apply(env, change));
        match change {
            Change::Set(Setting::User(user)) => self.review_user(&user.name, before),
            Change::Unset(SettingName::User(name)) => self.review_user(name, before),
            Change::Unset(SettingName::VirtualHost(_)) => {
                self.connections.review.start(&mut self.connections.table, &self.catalog, |_| true)
            }
            Change::Set(Setting::Policy(_)) | Change::Unset(SettingName::Policy(_)) => {
                self.partition.refresh_policies()
            }
            _ => {}
        }
    }

    /// Puts the settings of the config file into force.
    pub fn retune(&mut self, tuning: Tuning) {
        let (before, hosts) = (self.guest_rights(), self.catalog.virtual_hosts());
        self.cx.limits = tuning.limits.clone();
        self.catalog.retune(tuning);
        self.partition.retune(&self.cx);
        self.connections.table.set_limits(&self.cx.limits);
        self.review_user(User::ANONYMOUS, before);
        if hosts.iter().any(|host| !self.catalog.has_host(host)) {
            self.connections.review.start(&mut self.connections.table, &self.catalog, |_| true);
        }
    }

    /// Guest's rights depend on whether there are users, and on whether there is an administrator.
    fn guest_rights(&self) -> (bool, bool) {
        (self.catalog.users().guards_inboxes(), self.catalog.users().has_administrator())
    }

    fn review_user(&mut self, name: &str, guest_rights: (bool, bool)) {
        self.routing.guards_inboxes = self.catalog.users().guards_inboxes();
        for name in [name].into_iter().chain((guest_rights != self.guest_rights()).then_some(User::GUEST)) {
            self.with_partition(|partition, env| partition.review_user(env, name));
            self.connections.review.start(&mut self.connections.table, &self.catalog, |user| *user.name == *name);
        }
    }

    /// A change is in force, and the controller is told so, once no subscription is left that it forbids.
    pub(super) fn review_subscriptions(&mut self) {
        if self.connections.review_subscriptions(&mut self.cx, &self.catalog) && self.catalog_sync.owes_applied {
            self.catalog_sync.owes_applied = false;
            self.cx.send(CONTROLLER, ToController::Applied(self.catalog_sync.version));
        }
    }
}
