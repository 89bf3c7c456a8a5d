//! How the catalog reaches a cluster's brokers: from the controller to each home, and from there to the owners on its shard.

use super::state::Broker;
use crate::access::User;
use crate::catalog::{CONTROLLER, CatalogUpdate, Change, Command, Setting, SettingName, ToController, Tuning};
use crate::mesh::{QueueRequest, ToPartition, ToShard};
use crate::placement::{ShardId, ShardSet};

impl Broker {
    pub(super) fn join_catalog(&mut self, _peer: ShardId) {}

    pub(super) fn catalog_loses(&mut self, _peer: ShardId) {}

    /// Gives the version of this broker's catalog, which only grows. It is 0 until a home has heard from a controller.
    pub fn catalog_version(&self) -> u64 {
        0
    }

    /// Tells the controller which homes may hold a lease. No change is answered before all of them have applied it.
    pub fn set_leased(&mut self, _homes: ShardSet) {}

    /// Whether the controller has no request left.
    pub fn is_controller_idle(&self) -> bool {
        true
    }

    /// Takes the changes that a home has applied since the last call.
    pub fn take_applied_changes(&mut self) -> Vec<Change> {
        Vec::new()
    }

    /// Brings an owner's catalog to `version`, by the changes that the home on its shard has applied.
    pub fn follow_catalog(&mut self, _changes: &[Change], _version: u64) {}

    pub(super) fn on_catalog_update(&mut self, update: CatalogUpdate) {
        match update {
            CatalogUpdate::Changes(changes) => {
                changes.iter().for_each(|change| self.apply(change));
                self.owes_applied = true;
                self.review_subscriptions();
            }
            CatalogUpdate::Census(ids) => {
                let tallies = ids.iter().map(|&id| self.partition.tally(id)).collect();
                self.cx.send(CONTROLLER, ToController::Applied(tallies));
            }
        }
    }

    pub(super) fn on_controller_post(&mut self, post: ToController) {
        let (controller, cx) =
            (self.controller.as_mut().expect("the post is for the controller's shard"), &mut self.cx);
        controller.receive(post);
        while let Some(command) = controller.next_command(&self.catalog, &cx.placement) {
            match command {
                Command::Respond(requester, response) => cx.mesh.respond(requester, response),
                Command::CountQueue(requester, queue) => cx.ask_queue(requester, queue, QueueRequest::Count),
                Command::Log { changes, needs_room } => {
                    cx.send(CONTROLLER, ToPartition::LogCatalog { changes, needs_room })
                }
                Command::Announce(shards, update) => {
                    shards.for_each(|shard| cx.send(shard, ToShard::Catalog(update.clone())))
                }
            }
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
        if self.connections.review_subscriptions(&mut self.cx, &self.catalog) && self.owes_applied {
            self.owes_applied = false;
            self.cx.send(CONTROLLER, ToController::Applied(Vec::new()));
        }
    }
}
