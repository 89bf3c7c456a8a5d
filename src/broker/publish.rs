//! How a connection publishes: it is admitted, its rights are checked, and its message goes to the owner.

use std::mem;

use smallvec::SmallVec;

use super::handle::Handle;
use super::state::Broker;
use crate::address::{Address, Filter};
use crate::catalog::{DurableId, Forbidden, Users};
use crate::connections::{Notice, Publishers, Wait};
use crate::context::Counter;
use crate::mesh::{AckMode, Confirms, HoldBack, Report, Sequence, ToPartition, ToSubscriptions};
use crate::message::schedule::Request;
use crate::message::stored::Refusal;
use crate::message::{Draft, LARGE, Message, MessageRef, stream_schedule};
use crate::placement::ShardId;

impl Handle<'_> {
    /// Succeeds if the connection may send something of `size` bytes to an owner now.
    #[inline(always)]
    pub fn admit(&mut self, size: usize) -> Result<(), Wait> {
        let Broker { connections, cx, .. } = self.broker;
        connections.publishers.admit(&mut connections.table, cx, self.slot, size)
    }

    /// Succeeds if the connection may publish this message now.
    #[inline(always)]
    pub fn admit_message(&mut self, message: Message<'_>) -> Result<(), Wait> {
        if self.has_backpressure() {
            self.admit_to_disk(message)?;
        }
        self.admit(message.as_bytes().len())
    }

    /// Whether some owner's disk is behind or full, so that it matters where a message goes.
    #[inline(always)]
    pub fn has_backpressure(&self) -> bool {
        self.connections.publishers.disks.has_backpressure()
    }

    #[cold]
    fn admit_to_disk(&mut self, message: Message<'_>) -> Result<(), Wait> {
        let choices = self.broker.catalog.policies_mut().complete(message.address(), message.choices());
        let kind = if choices.is_persistent() { HoldBack::Persistent } else { HoldBack::All };
        self.admit_to_address(message.address(), kind)
    }

    /// Succeeds unless the owner of an address, or of its stream, holds back publishes of this kind.
    pub fn admit_to_address(&mut self, address: Address<'_>, kind: HoldBack) -> Result<(), Wait> {
        let Broker { cx, catalog, .. } = self.broker;
        let (owner, keeper) =
            (cx.placement.owner(address), catalog.stream_of(address).map(|it| it.owner(&cx.placement)));
        keeper.map_or(Ok(()), |keeper| self.admit_to_owner(keeper, kind.min(HoldBack::Persistent)))?;
        self.admit_to_owner(owner, kind)
    }

    /// Succeeds unless `owner` holds back publishes of this kind.
    pub fn admit_to_owner(&mut self, owner: ShardId, kind: HoldBack) -> Result<(), Wait> {
        let connections = &mut self.broker.connections;
        connections.publishers.disks.admit(&mut connections.table, self.slot, owner, kind)
    }

    /// Call it between admitting a message and publishing it to a subject or a channel.
    #[inline(always)]
    pub fn check_publish(&mut self, message: Message<'_>) -> Result<(), Box<Forbidden>> {
        if self.login().allows_quickly(message) && !self.catalog.policies().closes_any() {
            return Ok(());
        }
        self.check_publish_in_full(message)
    }

    #[inline(never)]
    fn check_publish_in_full(&mut self, message: Message<'_>) -> Result<(), Box<Forbidden>> {
        let checked = self.login().check_publish(message).and_then(|()| {
            let policies = self.broker.catalog.policies_mut();
            let open = if policies.closes_any() { policies.check_open(message.address()) } else { Ok(()) };
            open.map_err(|why| Forbidden::new(self.user(), "publish to", message.address(), &why))
        });
        checked.inspect_err(|forbidden| {
            self.count(Counter::RefusedForbidden, 1);
            self.broker.connections.table.log_refusal(self.slot, forbidden);
        })
    }

    /// Publishes a message to its address, once it has been admitted and checked.
    ///
    /// The ack mode is made where it is used, since copying a value that has just been written stalls the processor.
    #[inline(always)]
    pub fn publish(&mut self, ack: impl FnOnce() -> AckMode, message: Message<'_>) {
        self.count_publish(message);
        if message.has_headers() && Request::read(message.headers().fields()) != Ok(None) {
            self.schedule(ack(), message)
        } else if self.catalog.policies().is_empty() && !self.catalog.has_streams() {
            self.send(ack(), message)
        } else {
            self.send_in_full(ack(), message)
        }
    }

    /// Sends a message whose headers ask for a later time to its owner, which keeps it until then.
    #[cold]
    fn schedule(&mut self, ack: AckMode, message: Message<'_>) {
        let (id, user, mut bytes) = (self.connection_id(), self.user().clone(), Vec::new());
        match self.broker.as_scheduled(message, &user.name, &mut bytes) {
            Ok(scheduled) => {
                let (message, owner) = (scheduled.unwrap_or(message), self.cx.placement.owner(message.address()));
                self.broker.send_to_owner(owner, ack, Sequence::NONE, &MessageRef::new(id, message));
                self.charge(owner, message.as_bytes().len());
            }
            Err(refusal) => {
                self.count_input(message.as_bytes().len());
                self.broker.partition.refuse(&mut self.broker.cx, ack, &MessageRef::new(id, message), refusal);
            }
        }
        self.broker.drain();
    }

    /// Gives a message to the stream that keeps its subject, and then to its owner with the policies' defaults.
    #[inline(never)]
    fn send_in_full(&mut self, ack: AckMode, message: Message<'_>) {
        let mut noted = Vec::new();
        let for_stream = if stream_schedule::is_about_schedule(message) {
            stream_schedule::for_stream(message, &self.user().name, &mut noted)
        } else {
            message
        };
        let (ack, keeper) = self.broker.send_to_stream(ack, &MessageRef::new(self.connection_id(), for_stream));
        if let Some(keeper) = keeper {
            if let AckMode::Part { .. } = ack {
                Publishers::start_join(&mut self.broker.connections.table, self.slot);
            }
            self.charge(keeper, message.as_bytes().len());
            self.broker.drain();
        }
        if self.catalog.policies().is_empty() {
            return self.send(ack, message);
        }
        let choices = self.broker.catalog.policies_mut().complete(message.address(), message.choices());
        let mut bytes = mem::take(&mut self.broker.completed);
        bytes.clear();
        self.send(
            ack,
            if choices == message.choices() {
                message
            } else {
                Draft { choices, ..message.draft() }.encode(&mut bytes)
            },
        );
        bytes.shrink_to(LARGE * 64);
        self.broker.completed = bytes;
    }

    #[inline(always)]
    fn send(&mut self, ack: AckMode, message: Message<'_>) {
        let (message, broker) = (&MessageRef::new(self.connection_id(), message), &mut *self.broker);
        let is_plain = !message.choices().is_persistent() && !message.choices().is_queue();
        if !is_plain && matches!(message.address(), Address::Channel(_)) {
            broker.count_input(message.size());
            broker.partition.refuse(&mut broker.cx, ack, message, Refusal::NotOnChannels);
            return broker.drain();
        }
        let (owner, connections) = (broker.cx.placement.owner(message.address()), &mut broker.connections);
        let may_overtake = is_plain && broker.cx.has_peers();
        let sequence = if may_overtake {
            connections.publishers.next_sequence(&mut connections.table, self.slot, owner)
        } else if message.choices().is_persistent() && !message.choices().is_queue() {
            connections.publishers.next_persistent_sequence(&mut connections.table, self.slot)
        } else {
            Sequence::NONE
        };
        if broker.send_to_owner(owner, ack, sequence, message) || sequence.is_numbered() {
            self.charge(owner, message.size());
        }
        self.broker.drain();
    }

    #[inline(always)]
    pub(super) fn charge(&mut self, owner: ShardId, size: usize) {
        let Broker { connections, cx, .. } = self.broker;
        connections.publishers.charge(&mut connections.table, cx, self.slot, owner, size);
    }

    /// Charges a change to what `owner` stores, so that the connection's next flush waits until that is committed.
    pub(super) fn charge_change(&mut self, owner: ShardId, size: usize) {
        let Broker { connections, cx, .. } = self.broker;
        connections.publishers.charge_change(&mut connections.table, cx, self.slot, owner, size);
    }

    #[inline(always)]
    fn count_publish(&mut self, message: Message<'_>) {
        Publishers::count(&mut self.broker.connections.table, &self.broker.cx, self.slot, message.payload().len());
    }

    /// Sends a blocking message to named queues, which are in the order of their owners. Each owner answers once.
    #[inline]
    pub fn enqueue(&mut self, report: Report, queues: &[(ShardId, DurableId)], message: Message<'_>) {
        self.count_publish(message);
        let message = MessageRef::new(self.connection_id(), message);
        for same_owner in queues.chunk_by(|a, b| a.0 == b.0) {
            let (owner, queues) = (same_owner[0].0, same_owner.iter().map(|&(_, id)| id).collect());
            self.expect(report);
            self.broker.send_to_owner(
                owner,
                AckMode::Blocking { report, queues, mandatory: None },
                Sequence::NONE,
                &message,
            );
            self.charge(owner, message.size() + size_of_val(same_owner));
        }
        self.broker.drain();
    }

    /// Publishes a blocking message to its address.
    ///
    /// `mandatory` has what goes back to the connection, under that number, if nobody gets it and nothing keeps it.
    pub fn publish_blocking(&mut self, report: Report, message: Message<'_>, mandatory: Option<(u16, Message<'_>)>) {
        let mandatory =
            mandatory.map(|(number, it)| Box::new((number, MessageRef::new(self.connection_id(), it).share())));
        self.expect(report);
        self.publish(|| AckMode::Blocking { report, queues: SmallVec::new(), mandatory }, message);
    }

    #[inline]
    fn expect(&mut self, report: Report) {
        if report == Report::Commit {
            Publishers::expect_commit(&mut self.broker.connections.table, self.slot);
        }
    }

    /// Succeeds once every message of the connection's transaction has its answer. Says whether all were stored.
    pub fn finish_commit(&mut self) -> Result<bool, Wait> {
        Publishers::finish_commit(&mut self.broker.connections.table, self.slot)
    }

    /// Counts a message that goes to no queue, and confirms it if `report` asks for that.
    pub fn drop_unroutable(&mut self, report: Report, message: Message<'_>) {
        self.count_input(message.as_bytes().len());
        self.count_publish(message);
        self.count(Counter::Unroutable, 1);
        if let Report::Confirm(first) = report {
            let confirms = Confirms { first, count: 1, backlogs: 0, is_unroutable: true };
            self.broker.connections.table.notify(self.slot, Notice::Confirmed(confirms));
        }
    }

    /// Answers a request as if nobody were subscribed to it.
    pub fn turn_away(&mut self, request: Message<'_>) {
        self.count_input(request.as_bytes().len());
        let post = ToSubscriptions::NoResponders(MessageRef::new(self.connection_id(), request).addresses());
        self.broker.cx.send(self.cx.shard, post);
        self.broker.drain();
    }

    /// Succeeds if the user may delete the last values that a filter matches.
    pub fn check_forget(&mut self, filter: &Filter) -> Result<(), Box<Forbidden>> {
        let mut effort = 0;
        let checked = Users::check_forget(self.user(), filter, &mut effort);
        self.count_matching(effort);
        checked
    }

    /// Deletes the last values that match. A flush then waits until that is committed.
    pub fn forget_last_values(&mut self, filter: Filter) {
        let (id, filter) = (self.connection_id(), std::sync::Arc::new(filter));
        for owner in self.cx.placement.owners(&filter) {
            self.broker.cx.send(owner, ToPartition::Forget(id, filter.clone()));
            self.charge_change(owner, 0);
        }
        self.broker.drain();
    }
}
