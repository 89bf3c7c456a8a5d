//! Starting and ending subscriptions.
//!
//! A subscription lives on its connection's shard, and registers with every owner that its filter can touch. Each
//! owner answers with a marker in its stream of messages. The subscription takes that owner's messages from the
//! `Registered` marker to the `Unregistered` one: none from before it, and none lost at the end.

use std::mem;
use std::sync::Arc;

use super::amqp::Consumer;
use super::connection::{Connections, Slot};
use super::errand::{Asker, Reply};
use super::last_values::Snapshot;
use super::mesh::Control;
use super::outbox::{Label, Notice};
use super::placement::{Placement, ShardId, ShardSet};
use super::rights::{Forbidden, inbox_in};
use super::takers::Lineage;
use super::window::Window;
use super::{Broker, Wait};
use crate::address::{Filter, Step};
use crate::message::{ConnectionId, Identity, MAX_PREFETCH, Verdict};
use crate::store::{DurableId, LastValue};

const MAX_GROUP_BYTES: usize = 255;
/// How many of a connection's subscriptions may be starting or ending at once. It bounds their share of the mesh.
const MAX_CHANGING: u32 = 4096;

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
    /// The durable to take messages from, instead of as they are published.
    pub durable: Option<DurableId>,
    /// How many messages from backlogs it may have unsettled. Without it, sending one settles it.
    pub prefetch: Option<u32>,
    pub identity: Option<Identity>,
    /// Whether it starts with the last values of all that matches.
    pub last_values: bool,
    /// Whether it takes queue messages only while it is the oldest such subscription with its filter.
    pub is_single_active: bool,
    /// Whether it takes queue messages and no others.
    pub is_queue_only: bool,
}

impl Wanted<'_> {
    pub fn new(filter: impl Into<Filter>) -> Self {
        Self {
            filter: filter.into(),
            group: None,
            echo: true,
            durable: None,
            prefetch: None,
            identity: None,
            last_values: false,
            is_single_active: false,
            is_queue_only: false,
        }
    }
}

/// What an owner is told of a subscription.
#[derive(Debug)]
pub struct Interest {
    pub key: SubscriptionKey,
    pub source: Source,
    pub group: Option<Arc<str>>,
    /// The publisher whose messages it does not take.
    pub deaf_to: Option<ConnectionId>,
    /// The durable or the AMQP queue that it takes messages from.
    pub durable: Option<DurableId>,
    pub is_single_active: bool,
    pub is_queue_only: bool,
    /// On a durable, or if single-active: what it has in common with itself on its client's other connections, and
    /// this one's epoch.
    pub lineage: Option<(Lineage, u32)>,
    pub snapshot: Option<Snapshot>,
    /// If it listens on an inbox: its user, who claims that.
    pub claimant: Option<Arc<str>>,
}

#[derive(Debug)]
pub enum Source {
    Filter(Filter),
    /// With who waits to hear whether the owner takes it.
    Queue(Consumer, Asker),
}

impl Interest {
    pub fn filter(&self) -> Option<&Filter> {
        if let Source::Filter(filter) = &self.source { Some(filter) } else { None }
    }

    pub fn owners(&self, placement: &Placement) -> ShardSet {
        match &self.source {
            Source::Filter(filter) => placement.owners(filter),
            Source::Queue(consumer, _) => ShardSet::from_iter([placement.owner_of_queue(&consumer.queue.resource)]),
        }
    }

    /// The word of the inbox that it claims, and for whom.
    fn claim(&self) -> Option<(&[u8], &Arc<str>)> {
        self.claimant.as_ref().and_then(|user| Some((inbox_in(self.filter()?)?, user)))
    }

    fn weight(&self) -> usize {
        self.filter().map_or(1, weight)
    }

    /// Whether it gets all that matches, as it is published.
    pub fn is_listener(&self) -> bool {
        self.group.is_none() && self.durable.is_none() && !self.is_queue_only
    }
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
    pub prefetch: Option<u32>,
    /// Made when an owner first has a message for it in a backlog.
    pub window: Option<Box<Window>>,
    /// Its owners have taken back what it had not settled.
    pub is_abandoned: bool,
    /// Its window lends nothing yet.
    pub is_paused: bool,
    /// An owner has found that its inbox is another user's.
    is_barred: bool,
    /// Its user may not have it, so it settles only the messages that it has had.
    pub is_forbidden: bool,
    pub pool: Option<u16>,
    /// Its place among its filter's listeners, if it is one.
    place: Option<usize>,
    registered_due: usize,
    unregistered_due: usize,
}

impl Subscription {
    /// Whether its session may have something to say of its messages after it has ended.
    fn is_settled_by_session(&self) -> bool {
        self.prefetch.is_some() || self.interest.filter().is_none() || self.interest.is_queue_only
    }

    #[inline]
    pub fn count_delivery(&mut self, key: SubscriptionKey, connections: &mut Connections) {
        self.delivered += 1;
        if self.delivered == self.max {
            connections.used_up.push(key);
        }
    }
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
    #[error("a prefetch must be from 1 to {MAX_PREFETCH}")]
    BadPrefetch,
    #[error("channels carry only transient messages, so a durable cannot collect them; use subjects")]
    DurableOnChannels,
    #[error("a durable cannot be in a group; all who subscribe with its name share its messages already")]
    DurableInGroup,
    #[error("last values are only for subscribers who get every message; leave out the group or the durable")]
    SharedLastValues,
    #[error("only queue messages can have a single active subscriber; use subjects, and leave out the durable")]
    NotSingleActive,
    #[error("the durable has been deleted just now; subscribe again to make it anew")]
    Deleted,
    #[error(transparent)]
    Forbidden(#[from] Forbidden),
}

impl Broker {
    /// Call before [`Broker::subscribe`].
    pub fn admit_subscription(&mut self, slot: Slot) -> Result<(), Wait> {
        let connection = &self.connections[slot];
        if connection.starting + connection.stopping < MAX_CHANGING && !connection.is_taking_snapshot {
            Ok(())
        } else {
            Err(self.wait(slot))
        }
    }

    /// Whether [`Broker::subscribe`] would succeed, once there is the durable if it `is_durable`.
    pub fn check_subscription(
        &mut self,
        slot: Slot,
        label: &[u8],
        wanted: &Wanted<'_>,
        is_durable: bool,
    ) -> Result<(), SubscribeError> {
        self.check_read(slot, &wanted.filter, is_durable)?;
        let (connection, limit) = (&self.connections[slot], self.tuning.limits.subscriptions);
        Err(if connection.subscriptions.contains_key(label) || connection.settling.contains_key(label) {
            SubscribeError::LabelInUse
        } else if wanted.group.is_some_and(|name| !(1..=MAX_GROUP_BYTES).contains(&name.len())) {
            SubscribeError::BadGroup
        } else if wanted.prefetch.is_some_and(|prefetch| !(1..=MAX_PREFETCH).contains(&prefetch)) {
            SubscribeError::BadPrefetch
        } else if is_durable && matches!(wanted.filter, Filter::Channels(_)) {
            SubscribeError::DurableOnChannels
        } else if is_durable && wanted.group.is_some() {
            SubscribeError::DurableInGroup
        } else if wanted.last_values && (is_durable || wanted.group.is_some()) {
            SubscribeError::SharedLastValues
        } else if wanted.is_single_active && (is_durable || matches!(wanted.filter, Filter::Channels(_))) {
            SubscribeError::NotSingleActive
        } else if wanted.durable.is_some_and(|id| self.store.catalog.get(id).is_none()) {
            SubscribeError::Deleted
        } else if connection.weight + weight(&wanted.filter) > limit {
            SubscribeError::TooMany(limit)
        } else {
            return Ok(());
        })
    }

    /// Starts a subscription. [`Notice::Subscribed`] follows when no later publish can miss it.
    pub fn subscribe(&mut self, slot: Slot, label: &[u8], wanted: Wanted<'_>) -> Result<(), SubscribeError> {
        self.connections.budget.spend_on_subscription(weight(&wanted.filter));
        self.check_subscription(slot, label, &wanted, wanted.durable.is_some())?;

        let Wanted { filter, group, echo, durable, prefetch, identity, last_values, is_single_active, is_queue_only } =
            wanted;
        let is_offered =
            group.is_none() && durable.is_none() && !is_queue_only && self.policies.may_offer_last_values(&filter);
        let snapshot = last_values.then_some(Snapshot::Asked).or(is_offered.then_some(Snapshot::Offered));
        let lineage = identity.filter(|_| durable.is_some() || is_single_active);
        let lineage = lineage.map(|Identity { client, epoch }| ((client, durable, label.into()), epoch));
        let claimant = inbox_in(&filter).filter(|_| durable.is_none()).map(|_| self.user(slot).name.clone());
        let (key, label, source) = (self.vacant_subscription(), Label::from(label), Source::Filter(filter));
        let deaf_to = (!echo).then_some(self.connections[slot].id);
        if snapshot.is_some() {
            self.connections[slot].is_taking_snapshot = true;
            self.connections.outbox(slot).start_snapshot(&label, last_values);
            self.connections.joining.insert(slot);
        }
        let interest = Interest {
            key,
            source,
            group: group.map(Arc::from),
            deaf_to,
            durable,
            is_single_active,
            is_queue_only,
            lineage,
            snapshot,
            claimant,
        };
        self.register(slot, label, interest, prefetch);
        Ok(())
    }

    /// The key of the next subscription.
    pub(super) fn vacant_subscription(&self) -> SubscriptionKey {
        SubscriptionKey(self.subscriptions.vacant_key() as u32)
    }

    pub(super) fn register(&mut self, slot: Slot, label: Label, interest: Interest, prefetch: Option<u32>) {
        let (key, owners, interest) = (interest.key, interest.owners(&self.placement), Arc::new(interest));
        let connection = &mut self.connections[slot];
        connection.subscriptions.insert(label.clone(), key);
        connection.weight += interest.weight();
        connection.starting += 1;
        self.subscriptions.insert(Subscription {
            connection: Some(slot),
            label,
            owners: ShardSet::default(),
            interest: interest.clone(),
            deaf_to: interest.deaf_to,
            delivered: 0,
            max: u64::MAX,
            prefetch,
            window: None,
            is_abandoned: false,
            is_paused: false,
            is_barred: false,
            is_forbidden: false,
            pool: None,
            place: interest.filter().filter(|_| interest.is_listener()).map(|it| self.audiences.add_listener(it, key)),
            registered_due: owners.len(),
            unregistered_due: owners.len(),
        });
        for owner in owners {
            self.tell(owner, Control::Register(interest.clone()));
        }
    }

    /// Ends a subscription, if there is one. [`Notice::Unsubscribed`] follows its last message.
    ///
    /// It may still settle the messages that it has, and its label stays in use until it has.
    pub fn unsubscribe(&mut self, slot: Slot, label: &[u8]) {
        self.connections.budget.spend_on_subscription(1);
        let connection = &mut self.connections[slot];
        let Some((label, key)) = connection.subscriptions.remove_entry(label) else {
            return self.connections.outbox(slot).notify(&label.into(), Notice::Unsubscribed);
        };
        connection.ending.insert(key);
        connection.stopping += 1;
        if self.subscriptions[key.index()].is_settled_by_session() {
            connection.settling.insert(label.clone(), key);
        }
        self.connections.outbox(slot).drop_snapshots(Some(&label));
        self.unregister(key);
    }

    /// Call before [`Broker::unsubscribe`], if its notice must not overtake that of an earlier one with this label.
    pub fn admit_unsubscribe(&mut self, slot: Slot, label: &[u8]) -> Result<(), Wait> {
        let connection = &self.connections[slot];
        if connection.stopping == 0 || connection.subscriptions.contains_key(label) {
            Ok(())
        } else {
            Err(self.wait(slot))
        }
    }

    /// Returns all that a subscription has not settled, with this verdict, and takes no more. Then unsubscribe.
    pub fn give_back(&mut self, slot: Slot, label: &[u8], verdict: Verdict) {
        let connection = &self.connections[slot];
        let Some(&key) = connection.subscriptions.get(label).or_else(|| connection.settling.get(label)) else { return };
        for owner in self.abandon(key, verdict) {
            self.charge_for_verdicts(slot, owner, 0);
        }
        self.free_if_done(key);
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

    /// Ends all of a connection's subscriptions at once, and without notice. Its exclusive queues go too.
    pub fn unsubscribe_all(&mut self, slot: Slot) {
        self.release_queues(slot);
        let connection = &mut self.connections[slot];
        let live = mem::take(&mut connection.subscriptions).into_values().map(|key| (key, true));
        let mut keys: Vec<_> =
            live.chain(mem::take(&mut connection.ending).into_iter().map(|key| (key, false))).collect();
        keys.sort_unstable_by_key(|(key, _)| key.0);
        connection.settling.clear();
        connection.amqp.iter_mut().for_each(|client| client.pools.clear());
        if self.connections.peek_outbox(slot).queued_bytes() > 0 || self.connections.joining.contains(&slot) {
            self.connections.outbox(slot).drop_snapshots(None);
        }
        for (key, is_live) in keys {
            self.subscriptions[key.index()].connection = None;
            self.abandon(key, Verdict::Retry);
            if is_live { self.unregister(key) } else { self.free_if_done(key) }
        }
    }

    /// Ends the subscriptions of a durable that has been deleted.
    pub(super) fn end_subscriptions_of(&mut self, durable: DurableId) {
        let own = self.subscriptions.iter().filter(|(_, it)| it.interest.durable == Some(durable));
        own.map(|(_, it)| it.interest.key).collect::<Vec<_>>().into_iter().for_each(|key| self.end_deleted(key));
    }

    pub(super) fn end_deleted(&mut self, key: SubscriptionKey) {
        self.end_with(key, Notice::Deleted);
    }

    /// Ends a subscription, unless it is ending already, and tells its connection why.
    pub(super) fn end_with(&mut self, key: SubscriptionKey, notice: Notice) {
        let Subscription { connection, label, .. } = &self.subscriptions[key.index()];
        if let Some(slot) = connection.filter(|&slot| !self.connections[slot].ending.contains(&key)) {
            let label = label.clone();
            self.connections.outbox(slot).notify(&label, notice);
            self.unsubscribe(slot, &label);
        }
    }

    fn unregister(&mut self, key: SubscriptionKey) {
        let interest = self.subscriptions[key.index()].interest.clone();
        for owner in interest.owners(&self.placement) {
            self.tell(owner, Control::Unregister(interest.clone()));
        }
    }

    pub(super) fn on_register(&mut self, home: ShardId, interest: &Interest) {
        self.connections.budget.spend_on_subscription(interest.weight());
        if interest.claim().is_some_and(|(word, user)| !self.rights.claims.claim(word, user, (home, interest.key))) {
            return self.tell(home, Control::Barred(interest.key));
        }
        match &interest.source {
            Source::Filter(filter) => {
                let (id, is_first) = self.audiences.register(home, filter, interest);
                self.add_taker(home, interest, id, is_first);
                let values = self.take_last_values(filter, interest);
                self.tell(home, Control::Registered(interest.key, values));
            }
            Source::Queue(consumer, asker) => {
                self.tell(home, Control::Registered(interest.key, Vec::new()));
                self.add_consumer(*asker, interest.key, consumer);
            }
        }
    }

    pub(super) fn on_unregister(&mut self, home: ShardId, interest: &Interest) {
        self.connections.budget.spend_on_subscription(interest.weight());
        if interest.claim().is_none_or(|(word, _)| self.rights.claims.release(word, (home, interest.key))) {
            self.remove_taker(home, interest);
            if let Some(filter) = interest.filter() {
                self.audiences.unregister(home, filter, interest);
            }
        }
        self.tell(home, Control::Unregistered(interest.key));
    }

    pub(super) fn on_barred(&mut self, owner: ShardId, key: SubscriptionKey) {
        self.subscriptions[key.index()].is_barred = true;
        self.on_registered(owner, key, Vec::new());
    }

    pub(super) fn on_registered(&mut self, owner: ShardId, key: SubscriptionKey, values: Vec<LastValue>) {
        let subscription = &mut self.subscriptions[key.index()];
        if !subscription.is_barred {
            subscription.owners.insert(owner);
        }
        subscription.registered_due -= 1;
        if let (Some(_), Some(slot)) = (subscription.interest.snapshot, subscription.connection) {
            let is_whole = subscription.registered_due == 0;
            self.connections.outbox(slot).add_to_snapshot(&subscription.label, values, is_whole);
            self.connections[slot].is_taking_snapshot = !is_whole;
        }
        let (0, Some(slot)) = (subscription.registered_due, subscription.connection) else { return };
        self.connections[slot].starting -= 1;
        self.connections.wake(slot);
        if let Some(filter) = subscription.interest.filter().filter(|_| subscription.is_barred).cloned() {
            return self.forbid_inbox(slot, key, &filter);
        }
        self.connections.outbox(slot).notify(&subscription.label, Notice::Subscribed);
        if let Some((word, _)) = subscription.interest.claim() {
            self.connections.count_inbox_listener(slot, word, true);
        }
    }

    pub(super) fn on_unregistered(&mut self, owner: ShardId, key: SubscriptionKey) {
        let subscription = &mut self.subscriptions[key.index()];
        subscription.owners.remove(owner);
        subscription.unregistered_due -= 1;
        if subscription.unregistered_due > 0 {
            return;
        }
        subscription.window.iter_mut().for_each(|window| window.close());
        if let (Some(slot), Some((word, _)), false) =
            (subscription.connection, subscription.interest.claim(), subscription.is_barred)
        {
            self.connections.count_inbox_listener(slot, word, false);
        }
        let (connection, label, place) =
            (subscription.connection, subscription.label.clone(), subscription.place.take());
        if let Some(moved) =
            place.and_then(|place| self.audiences.remove_listener(subscription.interest.filter()?, place))
        {
            self.subscriptions[moved.index()].place = place;
        }
        if let Some(slot) = connection {
            self.connections.outbox(slot).notify(&label, Notice::Unsubscribed);
            self.connections[slot].stopping -= 1;
            self.connections.end_fetch(slot, key, Reply::Stale);
            self.connections.wake(slot);
        }
        self.list_window(key);
        self.free_if_done(key);
    }

    /// Forgets a subscription once all its owners have let go of it, and it has nothing left to settle.
    pub(super) fn free_if_done(&mut self, key: SubscriptionKey) {
        let subscription = &self.subscriptions[key.index()];
        if subscription.unregistered_due > 0 || subscription.window.as_ref().is_some_and(|window| !window.is_settled())
        {
            return;
        }
        let is_settling = subscription.is_settled_by_session();
        let Subscription { connection, label, interest, pool, .. } = self.subscriptions.remove(key.index());
        if let Some((slot, pool)) = connection.zip(pool) {
            self.leave_pool(slot, pool, key);
        }
        if let Some(connection) = connection.map(|slot| &mut self.connections[slot]) {
            connection.ending.remove(&key);
            connection.choked.remove(&key);
            connection.weight -= interest.weight();
            if is_settling {
                connection.settling.remove(&label);
            }
        }
    }
}
