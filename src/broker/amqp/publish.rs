//! A message's path from its publisher's shard into its queues.

use std::collections::hash_map::Entry;
use std::mem;

use super::{HostKey, QueueKind, Route};
use crate::broker::connection::Slot;
use crate::broker::intake::Targets;
use crate::broker::outbox::Notice;
use crate::broker::placement::ShardId;
use crate::broker::ticket::{Burial, Confirms, Report, Ticket};
use crate::broker::{Broker, Counter, Wait};
use crate::config::Overflow;
use crate::message::amqp::Envelope;
use crate::message::{ConnectionId, Message, Parcel};
use crate::store::{Holder, Refusal};

impl Broker {
    /// Call before publishing.
    #[inline]
    pub fn admit_amqp(&mut self, slot: Slot) -> Result<(), Wait> {
        if !(self.amqp.short.is_empty() && self.backed_up.is_empty()) {
            self.tell_of_alarm(slot);
            if !(self.amqp.full.is_empty() && self.backed_up.is_empty()) {
                self.held_back.insert(self.connections[slot].id);
                return Err(self.wait(slot));
            }
        }
        self.admit(slot)
    }

    /// Finds a message's queues, for [`Broker::enqueue`].
    #[inline]
    pub fn route_amqp(&mut self, host: HostKey, envelope: &Envelope<'_>) -> Route {
        let mut effort = 0;
        let route = self.amqp.routes.route(host, envelope, false, &mut effort);
        self.connections.budget.spend_on_matching(effort);
        route
    }

    /// Sends a message to the queues that were found last. Each of their shards answers once.
    #[inline]
    pub fn enqueue(&mut self, slot: Slot, report: Report, message: Message<'_>) {
        self.count_publish(slot, message.payload().len());
        let (found, parcel) = (mem::take(&mut self.amqp.routes.found), Parcel::new(self.connections[slot].id, message));
        for same_owner in found.chunk_by(|a, b| a.0 == b.0) {
            let (owner, queues) = (same_owner[0].0, same_owner.iter().map(|&(_, id)| id).collect());
            self.connections[slot].amqp().uncommitted += usize::from(report == Report::Commit);
            self.send_to(owner, Ticket::Patient(report, queues), &parcel);
            self.charge(slot, owner, parcel.size() + size_of_val(same_owner));
        }
        self.amqp.routes.found = found;
    }

    /// Publishes a message to its own address. It gets one answer.
    ///
    /// `mandatory` is a channel's number, and the message to return to it if nobody gets this one and nothing keeps it.
    pub fn publish_patiently(
        &mut self,
        slot: Slot,
        report: Report,
        message: Message<'_>,
        mandatory: Option<(u16, Message<'_>)>,
    ) {
        self.connections[slot].amqp().uncommitted += usize::from(report == Report::Commit);
        let ticket = match mandatory {
            Some((channel, published)) => {
                Ticket::Mandatory(report, channel, Parcel::new(self.connections[slot].id, published).hold())
            }
            None => Ticket::Patient(report, Default::default()),
        };
        self.publish(slot, ticket, message);
    }

    /// Counts a message that goes to no queue.
    pub fn count_unrouted(&mut self, slot: Slot, message: Message<'_>) {
        self.count_input(message.as_bytes().len());
        self.count_publish(slot, message.payload().len());
        self.count(Counter::Unroutable, 1);
    }

    /// Confirms one.
    pub fn confirm_unrouted(&mut self, slot: Slot, number: u64) {
        let confirms = Confirms { first: number, count: 1, backlogs: 0, is_unroutable: true };
        self.connections.outbox(slot).notify(&self.no_label, Notice::Stored(confirms));
    }

    /// Succeeds once every [`Report::Commit`] has its answer. Says whether all were stored.
    pub fn finish_commit(&mut self, slot: Slot) -> Result<bool, Wait> {
        let client = self.connections[slot].amqp();
        if client.uncommitted > 0 { Err(self.wait(slot)) } else { Ok(!mem::take(&mut client.is_refused)) }
    }

    pub(in crate::broker) fn on_committed(&mut self, publisher: ConnectionId, is_stored: bool) {
        let Some(slot) = self.connections.find(publisher) else { return };
        let client = self.connections[slot].amqp();
        client.uncommitted -= 1;
        client.is_refused |= !is_stored;
        if client.uncommitted == 0 {
            self.connections.wake(slot);
        }
    }

    /// Where a refusal is noted for a message from a feed. Those that follow it are refused too, to keep their order.
    pub(in crate::broker) fn break_in_feed(&mut self, ticket: &Ticket) -> Option<Entry<'_, ShardId, Refusal>> {
        let Ticket::DeadLetter(Burial { queue: Some(queue), feed: Some((shard, follows)), .. }) = *ticket else {
            return None;
        };
        let broken = &mut self.queue_flow(self.store.durable(queue)?).broken_feeds;
        if !follows {
            broken.remove(&shard);
        }
        Some(broken.entry(shard))
    }

    /// As the owner. Each queue takes or refuses a message for itself; one that has been deleted does neither.
    #[inline]
    pub(in crate::broker) fn find_queues(&mut self, ticket: &Ticket, parcel: &Parcel<'_>, targets: &mut Targets) {
        let (properties, len) = (Envelope::of(parcel.message).properties, parcel.message.payload().len() as u64);
        let (is_persistent, ttl) = (properties.is_persistent(), properties.ttl());
        self.connections.budget.spend_on_matching(8 * ticket.queues().len());
        for &id in ticket.queues() {
            let Some(key) = self.store.durable(id) else { continue };
            let is_full = |broker: &Self| {
                let (rules, backlog) = (&broker.flows[key].rules, &broker.store.backlogs[key.index()]);
                rules.overflow == Some(Overflow::Refuse)
                    && !rules.allow(backlog.waiting + 1, backlog.waiting_bytes + len)
            };
            // What has expired, or a consumer has room for, does not count.
            if is_full(self) && self.is_serving() {
                self.beyond_budget(|broker| broker.serve_queue(key));
                self.flows.wake(key);
            }
            let is_clogged =
                self.flows[key].amqp.as_ref().is_some_and(|it| it.is_clogged(&self.store.backlogs[key.index()]));
            // Two queues that send each other dead letters must not both stop taking them.
            if is_clogged && ticket.is_patient() {
                targets.refusal = Some(Refusal::BacklogFull);
                continue;
            }
            let (is_refused, now) = (is_full(self), self.now);
            let flow = self.queue_flow(key);
            let settings = &flow.settings;
            if is_refused {
                targets.refusal = Some(Refusal::BacklogFull);
                // A dead letter stays with its source.
                if !settings.buries_refused || !ticket.is_patient() {
                    continue;
                }
                targets.overflowing.push(key);
            }
            let priority = if settings.max_priority > 0 {
                properties.priority().or(settings.defaults.chosen_priority()).unwrap_or(0)
            } else {
                0
            };
            targets.is_persistent |= flow.queue.is_durable
                && (is_persistent || settings.kind == QueueKind::Quorum || settings.defaults.is_persistent());
            targets.keys.push(key);
            targets.holders.push(Holder {
                durable: Some(id),
                priority: priority.min(settings.max_priority),
                deadline: settings.ttl.into_iter().chain(ttl).min().map(|ttl| now + ttl),
                deliveries: 0,
            });
        }
    }
}
