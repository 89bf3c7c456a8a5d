//! Starting and ending subscriptions.
//!
//! A subscription lives on its connection's shard, and registers with every owner that its filter can touch. Each
//! owner answers with a marker in its stream of messages. The subscription takes that owner's messages from the
//! `Registered` marker to the `Unregistered` one: none from before it, and none lost at the end.

use std::sync::Arc;

use super::connection::Slot;
use super::mesh::Control;
use super::outbox::{Label, Notice};
use super::placement::{ShardId, ShardSet};
use super::{Broker, Wait};
use crate::address::{Filter, Step};
use crate::message::ConnectionId;

const MAX_GROUP_BYTES: usize = 255;
/// How many of a connection's subscriptions may be starting or ending at once. It bounds their share of the mesh.
const MAX_CHANGING: usize = 4096;

/// A subscription's place on its shard. It is used again only once every owner has let go of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SubscriptionKey(pub u32);

impl SubscriptionKey {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What a session asks for in subscribing.
pub struct Wanted<'a> {
    pub filter: Filter,
    pub group: Option<&'a str>,
    /// Whether it takes its own connection's messages too.
    pub echo: bool,
}

impl Wanted<'_> {
    pub fn new(filter: impl Into<Filter>) -> Self {
        Self { filter: filter.into(), group: None, echo: true }
    }
}

/// What an owner is told of a subscription.
#[derive(Debug)]
pub struct Interest {
    pub key: SubscriptionKey,
    pub filter: Filter,
    pub group: Option<Arc<str>>,
    /// The publisher whose messages it does not take.
    pub deaf_to: Option<ConnectionId>,
}

/// What a filter counts for against limits and budgets: 1, unless it is unusually costly to hold or to match.
fn weight(filter: &Filter) -> usize {
    match filter {
        Filter::Channels(set) => set.ranges().len().div_ceil(4),
        // Matching may come back to a word behind `#` for every word of a subject.
        Filter::Subjects(pattern) => {
            let ahead = pattern.steps().take_while(|&step| step != Step::Many).count();
            1 + ahead / 16 + pattern.steps().count().saturating_sub(ahead + 1)
        }
    }
}

pub struct Subscription {
    /// `None` once the connection is closing.
    pub connection: Option<Slot>,
    pub label: Label,
    /// The owners whose messages it takes.
    pub owners: ShardSet,
    pub interest: Arc<Interest>,
    /// A copy of the interest's, to save a load for each delivery.
    pub deaf_to: Option<ConnectionId>,
    pub delivered: u64,
    /// It ends by itself once that many are delivered.
    pub max: u64,
    /// Its place among its filter's listeners, unless it is in a group.
    place: Option<usize>,
    registered_due: usize,
    unregistered_due: usize,
}

/// Why a subscription was refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SubscribeError {
    #[error("the connection already has a subscription with this ID; unsubscribe first, or use another")]
    LabelInUse,
    #[error("a group name must be 1 to {MAX_GROUP_BYTES} bytes")]
    BadGroup,
    #[error(
        "the connection has reached its limit of {0} subscriptions; use fewer or simpler ones, or raise limits.subscriptions"
    )]
    TooMany(usize),
}

impl Broker {
    /// Call before [`Broker::subscribe`].
    pub fn admit_subscription(&mut self, slot: Slot) -> Result<(), Wait> {
        let connection = &self.connections[slot];
        if connection.starting as usize + connection.ending.len() < MAX_CHANGING {
            Ok(())
        } else {
            Err(self.wait(slot))
        }
    }

    /// Starts a subscription. [`Notice::Subscribed`] follows when no later publish can miss it.
    pub fn subscribe(&mut self, slot: Slot, label: &[u8], wanted: Wanted<'_>) -> Result<(), SubscribeError> {
        let Wanted { filter, group, echo } = wanted;
        let weight = weight(&filter);
        self.connections.budget.spend_on_subscription(weight);
        let connection = &mut self.connections[slot];
        if connection.subscriptions.contains_key(label) {
            return Err(SubscribeError::LabelInUse);
        }
        if group.is_some_and(|name| !(1..=MAX_GROUP_BYTES).contains(&name.len())) {
            return Err(SubscribeError::BadGroup);
        }
        if connection.weight + weight > self.limits.subscriptions {
            return Err(SubscribeError::TooMany(self.limits.subscriptions));
        }

        let (key, label) = (SubscriptionKey(self.subscriptions.vacant_key() as u32), Label::from(label));
        connection.subscriptions.insert(label.clone(), key);
        connection.weight += weight;
        connection.starting += 1;
        let deaf_to = (!echo).then_some(connection.id);
        let owners = self.placement.owners(&filter);
        let place = group.is_none().then(|| self.audiences.add_listener(&filter, key));
        let interest = Arc::new(Interest { key, filter, group: group.map(Arc::from), deaf_to });
        self.subscriptions.insert(Subscription {
            connection: Some(slot),
            label,
            owners: ShardSet::default(),
            interest: interest.clone(),
            deaf_to,
            delivered: 0,
            max: u64::MAX,
            place,
            registered_due: owners.len(),
            unregistered_due: owners.len(),
        });
        for owner in owners {
            self.tell(owner, Control::Register(interest.clone()));
        }
        Ok(())
    }

    /// Ends a subscription, if there is one. [`Notice::Unsubscribed`] follows its last message.
    pub fn unsubscribe(&mut self, slot: Slot, label: &[u8]) {
        self.connections.budget.spend_on_subscription(1);
        let connection = &mut self.connections[slot];
        match connection.subscriptions.remove(label) {
            Some(key) => {
                connection.ending.insert(key);
                connection.weight -= weight(&self.subscriptions[key.index()].interest.filter);
                self.unregister(key);
            }
            None => self.connections.outbox(slot).notify(&label.into(), Notice::Unsubscribed),
        }
    }

    /// Ends a subscription once it has had `max` messages in all, which may be now.
    pub fn unsubscribe_after(&mut self, slot: Slot, label: &[u8], max: u64) -> Result<(), Wait> {
        if max > 0 {
            // The connection's own earlier messages are due to it, whatever the maximum.
            self.flush(slot)?;
        }
        match self.connections[slot].subscriptions.get(label).map(|key| &mut self.subscriptions[key.index()]) {
            Some(subscription) if subscription.delivered < max => subscription.max = max,
            _ => self.unsubscribe(slot, label),
        }
        Ok(())
    }

    #[cold]
    pub(super) fn end_used_up(&mut self) {
        while let Some(key) = self.connections.used_up.pop() {
            let Subscription { connection, label, .. } = &self.subscriptions[key.index()];
            if let Some(slot) = connection.filter(|&slot| !self.connections[slot].ending.contains(&key)) {
                self.unsubscribe(slot, &label.clone());
            }
        }
    }

    /// Ends all of a connection's subscriptions at once, and without notice.
    pub fn unsubscribe_all(&mut self, slot: Slot) {
        let connection = &mut self.connections[slot];
        let keys = std::mem::take(&mut connection.subscriptions);
        for key in std::mem::take(&mut connection.ending) {
            self.subscriptions[key.index()].connection = None;
        }
        for key in keys.into_values() {
            self.subscriptions[key.index()].connection = None;
            self.unregister(key);
        }
    }

    fn unregister(&mut self, key: SubscriptionKey) {
        let interest = self.subscriptions[key.index()].interest.clone();
        for owner in self.placement.owners(&interest.filter) {
            self.tell(owner, Control::Unregister(interest.clone()));
        }
    }

    pub(super) fn on_register(&mut self, home: ShardId, interest: &Interest) {
        self.connections.budget.spend_on_subscription(weight(&interest.filter));
        self.audiences.register(home, interest);
        self.tell(home, Control::Registered(interest.key));
    }

    pub(super) fn on_unregister(&mut self, home: ShardId, interest: &Interest) {
        self.connections.budget.spend_on_subscription(weight(&interest.filter));
        self.audiences.unregister(home, interest);
        self.tell(home, Control::Unregistered(interest.key));
    }

    pub(super) fn on_registered(&mut self, owner: ShardId, key: SubscriptionKey) {
        let subscription = &mut self.subscriptions[key.index()];
        subscription.owners.insert(owner);
        subscription.registered_due -= 1;
        if let (0, Some(slot)) = (subscription.registered_due, subscription.connection) {
            self.connections.outbox(slot).notify(&subscription.label, Notice::Subscribed);
            self.connections[slot].starting -= 1;
            self.connections.wake(slot);
        }
    }

    pub(super) fn on_unregistered(&mut self, owner: ShardId, key: SubscriptionKey) {
        let subscription = &mut self.subscriptions[key.index()];
        subscription.owners.remove(owner);
        subscription.unregistered_due -= 1;
        if subscription.unregistered_due > 0 {
            return;
        }
        let Subscription { connection, label, interest, place, .. } = self.subscriptions.remove(key.index());
        if let Some(moved) = place.and_then(|place| self.audiences.remove_listener(&interest.filter, place)) {
            self.subscriptions[moved.index()].place = place;
        }
        if let Some(slot) = connection {
            self.connections.outbox(slot).notify(&label, Notice::Unsubscribed);
            self.connections[slot].ending.remove(&key);
            self.connections.wake(slot);
        }
    }
}
