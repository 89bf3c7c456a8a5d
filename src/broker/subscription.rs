//! Subscriptions, and starting them.
//!
//! A subscription lives on its connection's shard, and registers with every owner that its filter can touch. Each
//! owner answers with a marker in its stream of messages. The subscription takes that owner's messages from the
//! `Registered` marker to the `Unregistered` one: none from before it, and none lost at the end.

use std::sync::Arc;

use super::connection::{Connections, Slot};
use super::interest::{Interest, Source, Wanted, weight};
use super::last_values::Snapshot;
use super::mesh::Control;
use super::outbox::{Label, Notice};
use super::placement::{ShardId, ShardSet};
use super::rights::{Forbidden, inbox_in};
use super::window::Window;
use super::{Broker, Wait};
use crate::address::Filter;
use crate::message::{ConnectionId, Identity, MAX_PREFETCH};
use crate::store::LastValue;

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
    pub is_barred: bool,
    /// Its user may not have it, so it settles only the messages that it has had.
    pub is_forbidden: bool,
    pub pool: Option<u16>,
    /// Its place among its filter's listeners, if it is one.
    pub place: Option<usize>,
    registered_due: usize,
    pub unregistered_due: usize,
}

impl Subscription {
    /// Whether its session may have something to say of its messages after it has ended.
    pub fn is_settled_by_session(&self) -> bool {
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
    #[error("a tail only watches, so it cannot take queue messages, or be durable or in a group; leave those out")]
    NotOnlyTail,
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
        } else if wanted.is_tail
            && (is_durable || wanted.group.is_some() || wanted.is_single_active || wanted.asks_for_queue)
        {
            SubscribeError::NotOnlyTail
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

        let takes = wanted.takes();
        let Wanted { is_single_active, is_queue_only, is_tail, .. } = wanted;
        let Wanted { filter, group, echo, durable, prefetch, identity, last_values, .. } = wanted;
        let is_plain = group.is_none() && durable.is_none() && !is_queue_only && !is_tail;
        let is_offered = is_plain && self.policies.may_offer_last_values(&filter);
        let snapshot = last_values.then_some(Snapshot::Asked).or(is_offered.then_some(Snapshot::Offered));
        let lineage = identity.filter(|_| durable.is_some() || is_single_active);
        let lineage = lineage.map(|Identity { client, epoch }| ((client, durable, label.into()), epoch));
        let claimant = inbox_in(&filter).filter(|_| durable.is_none()).map(|_| self.user(slot).name.clone());
        let (key, label, source) = (self.vacant_subscription(), Label::from(label), Source::Filter(filter, takes));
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

    pub(super) fn on_register(&mut self, home: ShardId, interest: &Interest) {
        self.connections.budget.spend_on_subscription(interest.weight());
        if interest.claim().is_some_and(|(word, user)| !self.rights.claims.claim(word, user, (home, interest.key))) {
            return self.tell(home, Control::Barred(interest.key));
        }
        match &interest.source {
            Source::Filter(filter, _) => {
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
}
