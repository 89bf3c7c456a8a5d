//! Hands each post to the component that it is for.

use std::sync::Arc;

use super::state::Broker;
use crate::connections::Publishers;
use crate::context::Role;
use crate::mesh::handover::{Carried, CarriedConsumer};
use crate::mesh::stream::PartResult;
use crate::mesh::{Batch, Item, Post, Registration, ToShard, ToSubscriptions};
use crate::placement::ShardId;

impl Broker {
    /// Takes a peer's batch, to be worked through in the coming turns.
    pub fn accept_batch(&mut self, from: ShardId, batch: Batch) {
        self.incoming.push_back((from, batch));
    }

    /// Whether some batch from `peer` has not been worked through yet.
    pub fn has_unread_from(&self, peer: ShardId) -> bool {
        self.incoming.iter().any(|(from, _)| *from == peer)
    }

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
            Post::Controller(post) => self.catalog_keeper().on_controller_post(from, *post),
        }
    }

    fn on_shard_post(&mut self, from: ShardId, post: ToShard) {
        match post {
            ToShard::Register(registration) => self.register(from, registration),
            ToShard::Unregister(registration) => {
                self.unregister(&registration);
                self.cx.send(from, ToSubscriptions::Unregistered(registration.key));
            }
            ToShard::Undelivered(copy) => {
                let (decliner, transit, message) = *copy;
                // While a cluster's owner hands over, the member's `Unregister` is held for the successor. That answers
                // it without ever having had the member.
                let registered = decliner.as_ref().and_then(|it| self.registrations.get(&(from, it.0))).cloned();
                if let Some(registration) = registered {
                    self.unregister(&registration);
                }
                self.on_undelivered(decliner.as_ref().map(|it| &*it.1), transit, &message.view());
            }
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
            ToShard::PartDone(part) => self.on_part_done(from, *part),
            ToShard::Deliver(deliveries) => self.forward_deliveries(deliveries),
            ToShard::Watch(watch) => self.watches.set(&mut self.cx, &mut self.routing, from, *watch),
            ToShard::Probe(round) => self.cx.send(from, ToShard::Probed(round)),
            ToShard::Probed(round) => self.probes.on_probed(from, round),
            ToShard::Catalog(update) => self.catalog_keeper().on_update(update),
            ToShard::Respond(id, response) if self.cx.role == Role::Owner && !self.operators.contains_key(&id) => {
                self.partition.on_response(&mut self.cx, id, *response)
            }
            ToShard::Respond(id, response) => match self.connections.table.find(id) {
                Some(slot) => self.connections.table.respond(slot, response),
                None => {
                    self.operators.remove(&id).into_iter().zip([response]).for_each(|((_, operator), it)| operator(*it))
                }
            },
            ToShard::Unreported(client, counts) => self.connections.losses.set(client, counts, from == self.cx.shard),
            ToShard::Resume(carried) => self.resume(from, *carried),
            ToShard::Quiet => self.stop.publishing.remove(from),
            ToShard::Drained => self.stop.forwarding.remove(from),
        }
    }

    fn on_part_done(&mut self, from: ShardId, part: PartResult) {
        let Some((publisher, ack, whole)) = self.joins.finish(from, part) else { return };
        self.partition.answer(&mut self.cx, publisher, ack, whole);
        let table = &mut self.connections.table;
        // A publisher must have its confirms before it hears that its flush is done.
        if table.find(publisher).is_some_and(|slot| Publishers::finish_join(table, slot)) {
            self.partition.send_confirms(&mut self.cx);
        }
    }

    /// Takes something that the previous owner has passed on by way of `home`.
    fn resume(&mut self, home: ShardId, carried: Carried) {
        match carried {
            Carried::Subscription(registration, consumer) => self.resume_subscription(registration, consumer),
            Carried::Flush(id) => self.probes.ask(home, id),
            other => self.with_partition(|partition, env| partition.resume(env, home, other)),
        }
    }

    fn resume_subscription(&mut self, registration: Arc<Registration>, consumer: Option<CarriedConsumer>) {
        self.cx.budget.spend_on_subscription(registration.weight());
        let ((home, key), subscriber) = (registration.id(), registration.subscriber());
        let routed = subscriber.and_then(|subscriber| self.routing.register(home, key, subscriber));
        // Another user may have claimed the inbox, if the subscription has come after the start.
        if subscriber.is_some() && routed.is_none() {
            return self.cx.send(home, ToSubscriptions::Deleted(key));
        }
        subscriber.into_iter().for_each(|it| self.watches.review(&mut self.cx, &mut self.routing, &it.filter));
        self.registrations.insert((home, key), registration.clone());
        if let Some(consumer) = consumer {
            self.with_partition(|partition, env| partition.resume_subscription(env, (registration, routed), consumer));
        }
    }

    pub(super) fn unregister(&mut self, registration: &Registration) {
        self.cx.budget.spend_on_subscription(registration.weight());
        if self.cx.role == Role::Owner && self.registrations.remove(&registration.id()).is_none() {
            return;
        }
        self.partition.unregister(&mut self.cx, registration);
        if let Some(subscriber) = registration.subscriber() {
            self.routing.unregister(registration.home, registration.key, subscriber);
            self.watches.review(&mut self.cx, &mut self.routing, &subscriber.filter);
        }
    }

    fn register(&mut self, home: ShardId, registration: Arc<Registration>) {
        self.cx.budget.spend_on_subscription(registration.weight());
        let (key, subscriber) = (registration.key, registration.subscriber());
        let routed = subscriber.and_then(|subscriber| self.routing.register(home, key, subscriber));
        if subscriber.is_none() || routed.is_some() {
            self.cx.send(home, ToSubscriptions::Registered(key));
            if self.cx.role == Role::Owner {
                self.registrations.insert(registration.id(), registration.clone());
            }
            subscriber.into_iter().for_each(|it| self.watches.review(&mut self.cx, &mut self.routing, &it.filter));
            return self.with_partition(|partition, env| partition.register(env, registration, routed));
        }
        self.cx.send(home, ToSubscriptions::Barred(key));
        if registration.snapshot.is_some() {
            self.cx.send(home, ToSubscriptions::LastValues(key, Vec::new(), true));
        }
    }
}
