//! What an operator can see of a shard and do to it, with no connection. Long lists are read in parts.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::families::FamilyRow;
use super::handle::owners_of;
use super::state::{Broker, Operator};
use super::taps::Catch;
use crate::access::User;
use crate::address::{Address, Filter};
use crate::catalog::stream::{Stream, StreamRequest};
use crate::catalog::{CONTROLLER, CatalogError, DurableId, Queue, Reply, Request, Requester, Tally, ToController};
use crate::connections::{Awaited, ConnectionState, Eviction, Slot, SubscriptionRow};
use crate::context::{Counts, Part};
use crate::mesh::ToPartition;
use crate::mesh::stream::ToStream;
use crate::mesh::{AckMode, QueueRequest, Sequence};
use crate::message::stored::Refusal;
use crate::message::{ConnectionId, Draft, Message, MessageRef};
use crate::partition::{Env, Origin, PartitionAdmin};
use crate::placement::ShardId;

/// A shard as a whole.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    pub counts: Counts,
    pub connections: usize,
    /// The connections that have messages waiting in their outboxes.
    pub congested: usize,
    pub subscriptions: usize,
    /// These two leave out the scheduled messages, for which no consumer is late.
    pub waiting: u64,
    pub waiting_bytes: u64,
    pub scheduled: u64,
    pub unacknowledged: u64,
    pub subject_queues: usize,
    /// These two are the same on every shard.
    pub durables: usize,
    pub named_queues: usize,
    pub last_values: usize,
    /// What counts against the memory budget.
    pub memory_bytes: usize,
    /// This broker's share of that budget. In a cluster, the owners on a shard have shares of their own.
    pub memory_share: usize,
    pub disk_bytes: u64,
    pub is_disk_full: bool,
    /// Persistent messages come faster than the disk takes them, so their publishers wait.
    pub is_disk_behind: bool,
}

impl Summary {
    pub fn of(Broker { cx, connections, partition, catalog, .. }: &Broker) -> Self {
        let (store, mut counts) = (partition.store(), cx.counters.read());
        let (uncommitted_bytes, is_disk_behind) = partition.uncommitted();
        let Tally { waiting, waiting_bytes, unsettled } = store.backlogs.tally();
        let scheduled = store.backlogs.of_id(DurableId::SCHEDULED).map(|key| store.backlogs[key].tally());
        let scheduled = scheduled.unwrap_or_default();
        counts += connections.counts();
        let memory_bytes = connections.memory_bytes() + store.cached_bytes() + uncommitted_bytes;
        Self {
            counts,
            connections: connections.table.open_count(),
            congested: connections.congested(),
            subscriptions: connections.subscriptions.count(),
            waiting: waiting - scheduled.waiting,
            waiting_bytes: waiting_bytes - scheduled.waiting_bytes,
            scheduled: scheduled.waiting,
            unacknowledged: unsettled,
            subject_queues: store.backlogs.subject_count(),
            durables: catalog.durables().len(),
            named_queues: catalog.topology().queues().len(),
            last_values: store.last_values.count(),
            memory_bytes,
            memory_share: cx.memory_share(),
            disk_bytes: store.log.file_bytes(),
            is_disk_full: store.log.is_short_of_space(),
            is_disk_behind,
        }
    }

    /// Adds an owner's figures to those of its shard's home, which count the bytes of all the shard's logs already.
    pub fn add_owner(&mut self, owner: &Self) {
        self.counts += owner.counts;
        self.waiting += owner.waiting;
        self.waiting_bytes += owner.waiting_bytes;
        self.scheduled += owner.scheduled;
        self.unacknowledged += owner.unacknowledged;
        self.subject_queues += owner.subject_queues;
        self.last_values += owner.last_values;
        self.memory_bytes += owner.memory_bytes;
        self.memory_share += owner.memory_share;
        self.is_disk_full |= owner.is_disk_full;
        self.is_disk_behind |= owner.is_disk_behind;
    }
}

/// An operator's access to a shard.
pub struct Admin<'a>(pub &'a mut Broker);

impl<'a> Admin<'a> {
    fn start_request(&mut self, owners: [ShardId; 2], operator: Operator) -> Requester {
        let id = self.0.connections.table.make_id();
        self.0.operators.insert(id, (Awaited::new(owners), operator));
        Requester { home: self.0.cx.shard, id, is_operator: true }
    }

    pub fn ask_controller(mut self, request: Request, operator: Operator) {
        let requester = self.start_request(owners_of(&request, &self.0.cx.placement), operator);
        self.0.cx.send(CONTROLLER, ToController::Request(Some(requester), request));
        self.0.drain();
    }

    pub fn delete_queue(mut self, queue: Arc<Queue>, operator: Operator) {
        let requester = Some(self.start_request([queue.resource.owner(&self.0.cx.placement), CONTROLLER], operator));
        self.0.cx.ask_queue(requester, queue, QueueRequest::Delete { if_unused: false, if_empty: false });
        self.0.drain();
    }

    pub fn ask_stream(mut self, stream: &Stream, user: Arc<User>, request: StreamRequest, operator: Operator) {
        let owner = stream.owner(&self.0.cx.placement);
        let post = Box::new(ToStream::Request(self.start_request([owner; 2], operator), user, request));
        self.0.cx.send(owner, ToPartition::Stream(stream.id, post));
        self.0.drain();
    }

    /// Publishes a message of this user's, or schedules it if its headers ask for that. The reply counts what keeps it.
    pub fn publish(self, message: Message<'_>, user: &str, operator: Operator) {
        self.send(message, None, Some(user), operator);
    }

    /// Sends a message to its address, or to `only` one durable or named queue. A new message has a `publisher`. One
    /// that is sent back has none, and is neither scheduled nor given to a stream, since it has been through both.
    fn send(mut self, message: Message<'_>, only: Option<DurableId>, publisher: Option<&str>, operator: Operator) {
        let (Broker { cx, catalog, stop, .. }, mut bytes) = (&mut *self.0, Vec::new());
        if stop.is_asked {
            return;
        }
        let (owner, message) = match only.and_then(DurableId::queue).map(|id| catalog.topology().queue(id)) {
            Some(Some(queue)) => (queue.resource.owner(&cx.placement), message),
            Some(None) => return operator(Ok(Reply::Count(0))),
            None => {
                let (address, policies) = (message.address(), catalog.policies_mut());
                let choices = policies.complete(address, message.choices());
                if let Err(why) = policies.check_open(address) {
                    return operator(Err(CatalogError::Closed(why)));
                }
                if (choices.is_persistent() || choices.is_queue()) && matches!(address, Address::Channel(_)) {
                    return operator(Err(Refusal::NotOnChannels.into()));
                }
                (cx.placement.owner(address), Draft { choices, ..message.draft() }.encode(&mut bytes))
            }
        };
        let (mut kept, mut scheduled) = (Vec::new(), None);
        if let Some(user) = publisher {
            match self.0.as_scheduled(message, user, &mut kept) {
                Ok(message) => scheduled = message,
                Err(refusal) => return operator(Err(refusal.into())),
            }
        }
        let requester = self.start_request([owner; 2], operator);
        let (mut ack, message) =
            (AckMode::Operator(only), &MessageRef::new(requester.id, scheduled.unwrap_or(message)));
        // A stream gets a scheduled message only when that is due.
        if publisher.is_some() && scheduled.is_none() {
            ack = self.0.send_to_stream(ack, message).0;
        }
        self.0.send_to_owner(owner, ack, Sequence::NONE, message);
        self.0.drain();
    }

    /// Puts a dead letter's message in its origin's backlog and in no other. The reply counts none if that is gone.
    pub fn send_back(self, origin: &Origin, message: Message<'_>, operator: Operator) {
        let only = match origin {
            Origin::Subject(_) => return self.send(message, None, None, operator),
            Origin::Durable(name) => {
                let durable = self.0.catalog.find_durable(name);
                durable.filter(|it| Filter::from(it.pattern.clone()).matches(message.address())).map(|it| it.id)
            }
            Origin::Queue(resource) => self.0.catalog.topology().find_queue(resource).map(|queue| queue.id),
        };
        if only.is_some() { self.send(message, only, None, operator) } else { operator(Ok(Reply::Count(0))) }
    }

    /// Has a connection closed, and says whether it is on this shard.
    pub fn kick(self, id: ConnectionId) -> bool {
        let table = &mut self.0.connections.table;
        table.find(id).map(|slot| table.evict(slot, Eviction::Operator)).is_some()
    }

    pub fn connection_state(&self, slot: Slot) -> ConnectionState {
        ConnectionState::of(&self.0.connections.table, &self.0.connections.subscriptions, slot, self.0.cx.now)
    }

    pub fn list_subscriptions(&self, from: usize) -> Part<SubscriptionRow> {
        SubscriptionRow::list(&self.0.connections.table, &self.0.connections.subscriptions, &self.0.catalog, from)
    }

    pub fn families(self) -> Vec<FamilyRow> {
        self.0.families.rows(self.0.cx.now)
    }

    pub fn empty_tap(self, id: u64, filter: Filter) -> Catch {
        self.0.taps.empty(self.0.cx.now, id, filter)
    }

    pub fn partition(self) -> PartitionAdmin<'a> {
        let Broker { partition, cx, routing, catalog, protocol, .. } = self.0;
        partition.admin(Env { cx, routing, catalog, protocol: &**protocol })
    }
}
