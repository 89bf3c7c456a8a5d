//! How a connection subscribes, settles the messages that it gets from backlogs, and unsubscribes.

use std::sync::Arc;

use super::handle::Handle;
use super::state::Broker;
use crate::address::Filter;
use crate::catalog::{Forbidden, Queue};
use crate::connections::{Prefetch, PrefetchLimit, SubscribeError, SubscribeOptions, SubscriptionLimit, Wait};
use crate::mesh::{QueueConsumer, QueueRequest};
use crate::message::Disposition;
use crate::message::stored::MessageId;
use crate::routing::weight;

impl Handle<'_> {
    /// Succeeds if the connection may start a subscription with this filter now.
    pub fn admit_subscription(&mut self, filter: &Filter) -> Result<(), Wait> {
        self.broker.home().admit(self.slot, filter)
    }

    /// `collects` says whether the filter is for a durable or a binding, rather than for a subscription.
    pub fn check_read(&mut self, filter: &Filter, collects: bool) -> Result<(), Box<Forbidden>> {
        let mut effort = 0;
        let checked = self.catalog.users().check_read(self.user(), filter, collects, &mut effort);
        self.count_matching(effort);
        checked.inspect_err(|forbidden| self.broker.connections.table.log_refusal(self.slot, forbidden))
    }

    /// Says whether [`Handle::subscribe`] would succeed, once there is the durable if it `is_durable`.
    pub fn check_subscription(
        &mut self,
        label: &[u8],
        options: &SubscribeOptions<'_>,
        is_durable: bool,
    ) -> Result<(), SubscribeError> {
        self.check_read(&options.filter, is_durable)?;
        self.broker.home().check(self.slot, label, options, is_durable)?;
        options.durable.is_none_or(|id| self.catalog.has(id)).then_some(()).ok_or(SubscribeError::Deleted)
    }

    /// Starts a subscription. A notice follows when no later publish can miss it.
    pub fn subscribe(&mut self, label: &[u8], options: SubscribeOptions<'_>) -> Result<(), SubscribeError> {
        self.broker.cx.budget.spend_on_subscription(weight(&options.filter));
        self.check_subscription(label, &options, options.durable.is_some())?;
        let Broker { connections, cx, routing, catalog, .. } = self.broker;
        connections.home(cx).subscribe(routing, catalog, self.slot, label, options);
        self.broker.drain();
        Ok(())
    }

    /// Starts a subscription to a named queue, and a request whose response says whether the owner has accepted it.
    pub fn consume(
        &mut self,
        label: &[u8],
        consumer: QueueConsumer,
        prefetch: Prefetch,
    ) -> Result<(), SubscriptionLimit> {
        self.broker.home().consume(self.slot, label, consumer, prefetch)?;
        self.broker.drain();
        Ok(())
    }

    /// Lets a paused subscription have messages from the end of the turn on. Says whether it has not ended.
    pub fn resume(&mut self, label: &[u8]) -> bool {
        self.broker.home().resume(self.slot, label)
    }

    /// Whether the connection has a subscription with this label that has not ended.
    pub fn is_subscribed(&self, label: &[u8]) -> bool {
        self.connections().is_subscribed(self.slot, label)
    }

    /// Gives the named queue of a subscription that has not ended.
    pub fn queue_of(&self, label: &[u8]) -> Option<Arc<Queue>> {
        self.connections.subscriptions.queue_of(self.connections(), self.slot, label).map(|(_, queue)| queue)
    }

    /// Starts a request for one message, which is done once the message is in the outbox. Says whether it did.
    pub fn fetch(&mut self, label: &[u8]) -> bool {
        let consumer = self.connections.subscriptions.queue_of(self.connections(), self.slot, label);
        consumer.map(|(key, queue)| self.ask_queue(queue, QueueRequest::Fetch(key))).is_some()
    }

    /// Limits what the members of a shared window may have unsettled. A flush waits until the limit holds.
    pub fn set_prefetch(&mut self, window: u16, limit: PrefetchLimit) {
        let owners = self.broker.home().set_prefetch(self.slot, window, limit);
        owners.for_each(|owner| self.charge(owner, 0));
        self.broker.drain();
    }

    /// Settles messages, once that has been admitted. A flush then waits until it is committed.
    pub fn settle(&mut self, label: &[u8], disposition: Disposition, ids: impl Iterator<Item = MessageId>) {
        let told = self.broker.home().settle(self.slot, label, disposition, ids);
        told.into_iter().for_each(|(owner, size)| self.charge_change(owner, size));
        self.broker.drain();
    }

    /// Returns all that a subscription has not settled, and takes no more for it. Unsubscribe next.
    pub fn give_back(&mut self, label: &[u8], disposition: Disposition) {
        let owners = self.broker.home().give_back(self.slot, label, disposition);
        owners.for_each(|owner| self.charge_change(owner, 0));
        self.broker.drain();
    }

    /// Succeeds if an unsubscribe may go on now, without its notice overtaking that of an earlier one.
    pub fn admit_unsubscribe(&mut self, label: &[u8]) -> Result<(), Wait> {
        self.broker.home().admit_unsubscribe(self.slot, label)
    }

    /// Ends a subscription. It may still settle the messages that it has, and its label stays in use until it has.
    pub fn unsubscribe(&mut self, label: &[u8]) {
        self.unsubscribe_after(label, 0);
    }

    /// Ends a subscription once it has had `max` messages in all, which may be now.
    pub fn unsubscribe_after(&mut self, label: &[u8], max: u64) {
        self.broker.home().unsubscribe(self.slot, label, max);
        self.broker.drain();
    }
}
