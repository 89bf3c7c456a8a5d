//! What an operator can see of a shard. A long list is read in parts, so that the shard is never held up.

mod backlogs;
mod families;
mod rate;
mod taps;

use std::sync::Arc;

pub use backlogs::{BacklogId, BacklogRow, Title, Waiter};
pub use families::{Families, FamilyRow};
pub use rate::Rate;
pub use taps::{Catch, Tap};

use super::connection::Slot;
use super::counters::{Counter, Counts};
use super::interest::{Interest, Source};
use super::rights::inbox_of;
use super::subscription::SubscriptionKey;
use super::{Broker, Losses};
use crate::access::User;
use crate::address::{Address, Filter, Subject};
use crate::message::{ConnectionId, Parcel};
use crate::store::{Durable, LastValue};
use crate::time::Time;

/// How many things one part looks at.
pub const PART: usize = 2048;

/// Some of a list, and where its next part starts.
pub struct Part<T, At = usize> {
    pub rows: Vec<T>,
    pub next: Option<At>,
}

/// A shard as a whole.
#[derive(Clone, Debug, Default)]
pub struct Summary {
    pub counts: Counts,
    pub connections: usize,
    /// Those that have messages waiting in their outboxes.
    pub congested: usize,
    pub subscriptions: usize,
    pub waiting: u64,
    pub waiting_bytes: u64,
    pub unacknowledged: u64,
    pub subject_queues: usize,
    /// These two are the same on every shard.
    pub durables: usize,
    pub amqp_queues: usize,
    pub last_values: usize,
    /// What counts against the memory budget.
    pub memory_bytes: usize,
    pub disk_bytes: u64,
    pub is_disk_full: bool,
    /// Persistent messages come faster than the disk takes them, so their publishers wait.
    pub is_disk_behind: bool,
}

pub struct ConnectionState {
    pub id: ConnectionId,
    pub user: Arc<User>,
    pub subscriptions: usize,
    pub outbox_bytes: usize,
    /// Since when the oldest of those has waited.
    pub behind_since: Option<Time>,
    pub losses: Losses,
    pub unacknowledged: usize,
    pub messages_in: u64,
    pub messages_out: u64,
    pub publish_rate: f64,
}

pub struct SubscriptionRow {
    pub slot: Slot,
    pub connection: ConnectionId,
    pub user: Arc<User>,
    interest: Arc<Interest>,
    pub durable: Option<Arc<Durable>>,
    pub delivered: u64,
    pub unacknowledged: usize,
}

impl SubscriptionRow {
    /// Its filter, or else the name of its AMQP queue.
    pub fn source(&self) -> Result<&Filter, &str> {
        match &self.interest.source {
            Source::Filter(filter, _) => Ok(filter),
            Source::Queue(consumer, _) => Err(&consumer.queue.resource.name),
        }
    }

    pub fn group(&self) -> Option<&str> {
        self.interest.group.as_deref()
    }
}

impl Broker {
    pub fn now(&self) -> Time {
        self.now
    }

    #[inline]
    pub fn count(&self, counter: Counter, count: u64) {
        self.connections.meter.counters.add(counter, count);
    }

    /// Counts a publish that a connection was allowed to make.
    #[inline(always)]
    pub(super) fn count_publish(&mut self, slot: Slot, payload_len: usize) {
        let connection = &mut self.connections[slot];
        connection.published += 1;
        connection.publishes.count(self.now, 1);
        self.count(Counter::MessagesIn, 1);
        self.count(Counter::BytesIn, payload_len as u64);
    }

    /// Call once a turn.
    #[inline]
    pub(super) fn tick_survey(&mut self) {
        self.families.tick(self.now);
        self.end_taps();
    }

    /// Takes note of a message, as its owner.
    #[inline(always)]
    pub(super) fn observe(&mut self, has_address: bool, parcel: &Parcel<'_>) {
        self.count(Counter::Routed, 1);
        if self.families.is_due() {
            self.sample(has_address, parcel);
        }
        if !self.taps.is_empty() && has_address {
            self.feed_taps(parcel);
        }
    }

    #[cold]
    fn sample(&mut self, has_address: bool, parcel: &Parcel<'_>) {
        let address = has_address.then(|| parcel.message.short_address());
        let family = address.as_ref().map(|address| match address {
            // An inbox's word is its user's secret.
            _ if inbox_of(*address).is_some() => (false, Subject::INBOX.as_bytes()),
            Address::Subject(subject) => (false, self.placement.family(*subject)),
            Address::Channel(channel) => (true, &channel.as_bytes()[..]),
        });
        self.families.sample(self.now, family, parcel.message.payload().len());
    }

    pub fn summary(&self) -> Summary {
        let (meter, store) = (&self.connections.meter, &self.store);
        let mut summary = Summary {
            counts: meter.counters.read(),
            connections: self.connections.len(),
            congested: meter.queues.get(),
            subscriptions: self.subscriptions.len(),
            subject_queues: store.queue_count(),
            durables: store.catalog.iter().len(),
            amqp_queues: store.catalog.topology.queues().len(),
            last_values: store.last_values.count(),
            memory_bytes: meter.used() + store.cached_bytes(),
            disk_bytes: store.log.file_bytes(),
            is_disk_full: store.log.is_short_of_space(),
            is_disk_behind: self.gate.is_backed_up(),
            ..Summary::default()
        };
        for (_, backlog) in &store.backlogs {
            summary.waiting += backlog.waiting;
            summary.waiting_bytes += backlog.waiting_bytes;
            summary.unacknowledged += backlog.out.len() as u64;
        }
        summary
    }

    pub fn families(&self) -> Vec<FamilyRow> {
        self.families.rows(self.now)
    }

    pub fn find_connection(&self, id: ConnectionId) -> Option<Slot> {
        self.connections.find(id)
    }

    pub fn connection_state(&self, slot: Slot) -> ConnectionState {
        let (connection, outbox) = (&self.connections[slot], self.connections.peek_outbox(slot));
        let keys = connection.subscriptions.values().chain(&connection.ending);
        ConnectionState {
            id: connection.id,
            user: connection.login.user.clone(),
            subscriptions: connection.subscriptions.len(),
            outbox_bytes: outbox.queued_bytes() + outbox.unsent_bytes(),
            behind_since: outbox.behind_since(),
            losses: outbox.losses(),
            unacknowledged: keys.map(|&key| self.unacknowledged(key)).sum(),
            messages_in: connection.published,
            messages_out: outbox.delivered,
            publish_rate: connection.publishes.per_second(self.now),
        }
    }

    fn unacknowledged(&self, key: SubscriptionKey) -> usize {
        self.subscriptions[key.index()].window.as_ref().map_or(0, |window| window.unsettled())
    }

    pub fn survey_subscriptions(&self, from: usize) -> Part<SubscriptionRow> {
        let end = self.subscriptions.capacity().min(from + PART);
        let row = |index| {
            let (subscription, key) = (self.subscriptions.get(index)?, SubscriptionKey(index as u32));
            let slot = subscription.connection.filter(|&slot| !self.connections[slot].ending.contains(&key))?;
            Some(SubscriptionRow {
                slot,
                connection: self.connections[slot].id,
                user: self.user(slot).clone(),
                interest: subscription.interest.clone(),
                durable: subscription.interest.durable.and_then(|id| self.store.catalog.get(id)).cloned(),
                delivered: subscription.delivered,
                unacknowledged: self.unacknowledged(key),
            })
        };
        Part { rows: (from..end).filter_map(row).collect(), next: (end < self.subscriptions.capacity()).then_some(end) }
    }

    /// Up to `most` of those that match, in order, from behind the address whose bytes are `after`.
    pub fn survey_last_values(&self, filter: &Filter, after: &[u8], most: usize) -> Part<LastValue, Box<[u8]>> {
        let mut rows = Vec::new();
        for (seen, value) in (1..).zip(self.store.last_values.near_after(filter, after)) {
            let address = value.message.parcel().message.address();
            let is_private = self.audiences.is_private(address);
            rows.extend((filter.matches(address) && value.is_current(self.now) && !is_private).then(|| value.clone()));
            if rows.len() == most || seen == 4 * PART {
                return Part { rows, next: Some(address.as_bytes().into()) };
            }
        }
        Part { rows, next: None }
    }
}
