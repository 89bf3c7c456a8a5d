//! Hands each post to the component that it is for.

use std::sync::Arc;

use super::state::Broker;
use crate::access::User;
use crate::catalog::{CONTROLLER, CatalogUpdate, Change, Command, Setting, SettingName, ToController, Tuning};
use crate::connections::Publishers;
use crate::mesh::stream::PartResult;
use crate::mesh::{Batch, Item, Post, QueueRequest, Registration, ToPartition, ToShard, ToSubscriptions};
use crate::placement::ShardId;

impl Broker {
    /// Works through the peers' batches, for as long as the turn's budget lasts.
    pub(super) fn read_batches(&mut self) {
        while let Some((from, mut batch)) = self.incoming.pop_front() {
            while !batch.is_empty() {
                if self.cx.is_busy() {
                    return self.incoming.push_front((from, batch));
                }
                self.read_item::<true>(from, &mut batch);
                self.drain();
            }
            self.cx.mesh.recycle(batch);
        }
    }

    /// Hands on what the shard's components have sent to each other.
    ///
    /// A message to a subject of this shard's takes no queue, so this must be called before the next one is routed.
    #[inline(always)]
    pub(super) fn drain(&mut self) {
        if self.cx.mesh.has_local() {
            self.read_local();
        }
    }

    #[inline(never)]
    fn read_local(&mut self) {
        while let Some(mut batch) = self.cx.mesh.take_local() {
            while !batch.is_empty() {
                self.read_item::<false>(self.cx.shard, &mut batch);
            }
            self.cx.mesh.recycle(batch);
        }
    }

    /// The sender of a message within this shard has counted it against the budget already.
    #[inline(always)]
    fn read_item<const IS_REMOTE: bool>(&mut self, from: ShardId, batch: &mut Batch) {
        let shared;
        let (hop, ack, message) = match batch.pop() {
            Some(Item::Copied(hop, ack, message)) => (hop, ack, message),
            Some(Item::Shared(hop, ack, message)) => {
                shared = message;
                (hop, ack, shared.view())
            }
            Some(Item::Post(post)) => return self.on_post(from, post),
            None => return,
        };
        if IS_REMOTE {
            self.cx.budget.spend_on_input(message.size());
        }
        self.on_message(from, hop, ack, &message);
    }

    #[inline(never)]
    fn on_post(&mut self, from: ShardId, post: Post) {
        self.cx.budget.spend_on_matching(4);
        match post {
            Post::Shard(post) => self.on_shard_post(from, post),
            Post::Partition(post) => self.with_partition(|partition, env| partition.on_post(env, from, post)),
            Post::Publishers(post) => {
                self.connections.publishers.on_post(&mut self.connections.table, &mut self.cx, from, post)
            }
            Post::Subscriptions(post) => self.connections.home(&mut self.cx).on_post(&mut self.routing, from, post),
            Post::Controller(post) => self.on_controller_post(*post),
        }
    }

    fn on_shard_post(&mut self, from: ShardId, post: ToShard) {
        match post {
            ToShard::Register(registration) => self.register(from, registration),
            ToShard::Unregister(registration) => {
                self.cx.budget.spend_on_subscription(registration.weight());
                self.partition.unregister(&mut self.cx, &registration);
                if let Some(subscriber) = registration.subscriber() {
                    self.routing.unregister(from, registration.key, subscriber);
                    self.watches.review(&mut self.cx, &mut self.routing, &subscriber.filter);
                }
                self.cx.send(from, ToSubscriptions::Unregistered(registration.key));
            }
            ToShard::Undelivered(copy) => self.on_undelivered(copy.0.as_deref(), copy.1, &copy.2.view()),
            ToShard::Unanswered(copy) => {
                if self.requests.count_returned(copy.0, copy.1) {
                    self.connections.home(&mut self.cx).on_post(
                        &mut self.routing,
                        from,
                        ToSubscriptions::NoResponders(copy.2),
                    );
                }
            }
            ToShard::Flush { id, must_commit } => {
                if self.with_partition(|partition, env| partition.flush(env, from, id, must_commit)) {
                    self.probes.ask(from, id);
                }
            }
            ToShard::PartDone(part) => self.on_part_done(*part),
            ToShard::Deliver(deliveries) => self.forward_deliveries(deliveries),
            ToShard::Watch(watch) => self.watches.set(&mut self.cx, &mut self.routing, from, *watch),
            ToShard::Probe(round) => self.cx.send(from, ToShard::Probed(round)),
            ToShard::Probed(round) => self.probes.on_probed(round),
            ToShard::Catalog(CatalogUpdate::Changes(changes)) => {
                changes.iter().for_each(|change| self.apply(change));
                self.owes_applied = true;
                self.review_subscriptions();
            }
            ToShard::Catalog(CatalogUpdate::Census(ids)) => {
                self.cx.send(from, ToController::Applied(ids.iter().map(|&id| self.partition.tally(id)).collect()));
            }
            ToShard::Respond(id, response) => match self.connections.table.find(id) {
                Some(slot) => self.connections.table.respond(slot, response),
                None => self.operators.remove(&id).into_iter().zip([response]).for_each(|(operator, it)| operator(*it)),
            },
            ToShard::Unreported(client, counts) => self.connections.losses.set(client, counts, from == self.cx.shard),
            ToShard::Quiet => self.stop.publishing.remove(from),
            ToShard::Drained => self.stop.forwarding.remove(from),
        }
    }

    fn on_part_done(&mut self, part: PartResult) {
        let Some((publisher, ack, whole)) = self.joins.finish(part) else { return };
        self.partition.answer(&mut self.cx, publisher, ack, whole);
        let table = &mut self.connections.table;
        // A publisher must have its confirms before it hears that its flush is done.
        if table.find(publisher).is_some_and(|slot| Publishers::finish_join(table, slot)) {
            self.partition.send_confirms(&mut self.cx);
        }
    }

    fn register(&mut self, home: ShardId, registration: Arc<Registration>) {
        self.cx.budget.spend_on_subscription(registration.weight());
        let (key, subscriber) = (registration.key, registration.subscriber());
        let routed = subscriber.and_then(|subscriber| self.routing.register(home, key, subscriber));
        if subscriber.is_none() || routed.is_some() {
            self.cx.send(home, ToSubscriptions::Registered(key));
            subscriber.into_iter().for_each(|it| self.watches.review(&mut self.cx, &mut self.routing, &it.filter));
            return self.with_partition(|partition, env| partition.register(env, registration, routed));
        }
        self.cx.send(home, ToSubscriptions::Barred(key));
        if registration.snapshot.is_some() {
            self.cx.send(home, ToSubscriptions::LastValues(key, Vec::new(), true));
        }
    }

    fn on_controller_post(&mut self, post: ToController) {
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
