//! Connections and subscriptions as an operator sees them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::connection::{Phase, Slot};
use super::outbox::Losses;
use super::subscription::Subscriptions;
use super::table::Table;
use crate::address::Filter;
use crate::catalog::{Catalog, Durable};
use crate::context::{PART, Part};
use crate::mesh::{Registration, Source};
use crate::message::ConnectionId;
use crate::time::Time;

#[derive(Serialize, Deserialize)]
pub struct ConnectionState {
    pub id: ConnectionId,
    pub user: Arc<str>,
    pub subscriptions: usize,
    pub outbox_bytes: usize,
    /// Since when the oldest of what is unsent has waited.
    pub behind_since: Option<Time>,
    pub losses: Losses,
    pub unacknowledged: usize,
    pub messages_in: u64,
    pub messages_out: u64,
    pub publish_rate: f64,
}

#[derive(Serialize, Deserialize)]
pub struct SubscriptionRow {
    pub slot: Slot,
    pub connection: ConnectionId,
    pub user: Arc<str>,
    registration: Arc<Registration>,
    pub durable: Option<Arc<Durable>>,
    pub delivered: u64,
    pub unacknowledged: usize,
}

impl ConnectionState {
    pub fn of(table: &Table, subscriptions: &Subscriptions, slot: Slot, now: Time) -> Self {
        let (connection, outbox) = (&table[slot], table.outbox(slot));
        let keys = connection.subscribing.live.values().chain(&connection.subscribing.ending);
        Self {
            id: connection.id,
            user: connection.login.user.name.clone(),
            subscriptions: connection.subscribing.live.len(),
            outbox_bytes: outbox.queued_bytes() + outbox.unsent_bytes(),
            behind_since: outbox.behind_since(),
            losses: outbox.losses(),
            unacknowledged: keys.map(|&key| subscriptions[key].unsettled()).sum(),
            messages_in: connection.publishing.count,
            messages_out: outbox.delivered,
            publish_rate: connection.publishing.rate.per_second(now),
        }
    }
}

impl SubscriptionRow {
    pub fn list(table: &Table, subscriptions: &Subscriptions, catalog: &Catalog, from: usize) -> Part<Self> {
        let (all, end) = (&subscriptions.slab, subscriptions.slab.capacity().min(from.saturating_add(PART)));
        let live = (from..end).filter_map(|index| all.get(index));
        let rows = live.filter(|it| !it.is_ending && table[it.slot].phase == Phase::Open).map(|it| Self {
            slot: it.slot,
            connection: table[it.slot].id,
            user: table[it.slot].login.user.name.clone(),
            registration: it.registration.clone(),
            durable: it.registration.durable.and_then(|id| catalog.durable(id)).cloned(),
            delivered: it.delivered,
            unacknowledged: it.unsettled(),
        });
        Part { rows: rows.collect(), next: (end < all.capacity()).then_some(end) }
    }

    /// Gives its filter, or else the name of its queue.
    pub fn source(&self) -> Result<&Filter, &str> {
        match &self.registration.source {
            Source::Filter(subscriber) => Ok(&subscriber.filter),
            Source::Queue(consumer, _) => Err(&consumer.queue.resource.name),
        }
    }

    pub fn group(&self) -> Option<&str> {
        self.registration.subscriber()?.group.as_deref()
    }
}
