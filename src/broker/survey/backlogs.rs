//! An owner's backlogs, and the messages that wait in them.

use std::sync::Arc;

use super::{PART, Part};
use crate::address::Subject;
use crate::broker::rights::inbox_of;
use crate::broker::{Broker, Origin, PassedOver};
use crate::message::Held;
use crate::store::{BacklogKey, Durable, DurableId, MessageId, Purpose, Queue};
use crate::time::Time;

/// The most bytes of messages in one part.
const PART_BYTES: usize = 1024 * 1024;

/// The same on every shard. A feed goes under its queue's.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum BacklogId {
    Subject(Box<[u8]>),
    Numbered(DurableId),
}

/// Whose a backlog is.
#[derive(Clone)]
pub enum Title {
    Subject(Box<[u8]>),
    Durable(Arc<Durable>),
    Amqp(Arc<Queue>),
}

/// One shard's share of a backlog, or several shards' together.
#[derive(Clone)]
pub struct BacklogRow {
    pub title: Title,
    pub waiting: u64,
    pub waiting_bytes: u64,
    pub unacknowledged: usize,
    /// Dead letters, and what a feed holds.
    pub leaving: usize,
    pub consumers: usize,
    pub passed_over: Option<PassedOver>,
    /// The transient messages that it has had no room for, and that no subscriber has been told of.
    pub missed: u64,
    /// When the oldest that waits came; `Some(None)` if that was before the broker started.
    pub oldest: Option<Option<Time>>,
    pub in_rate: f64,
    pub out_rate: f64,
    pub max_messages: Option<u64>,
    pub max_bytes: Option<u64>,
}

/// A copy of a waiting message.
pub struct Waiter {
    pub id: MessageId,
    pub deliveries: u32,
    pub message: Held,
}

impl Title {
    pub fn id(&self) -> BacklogId {
        match self {
            Self::Subject(subject) => BacklogId::Subject(subject.clone()),
            Self::Durable(durable) => BacklogId::Numbered(durable.id),
            Self::Amqp(queue) => BacklogId::Numbered(queue.id),
        }
    }

    /// Whether its name would give an inbox away.
    pub fn is_in_inbox(&self) -> bool {
        matches!(self, Self::Subject(subject) if inbox_of(Subject::trusted(subject).into()).is_some())
    }

    pub fn place(&self) -> Origin {
        match self {
            Self::Subject(_) => Origin::Subject(self.name().into()),
            Self::Durable(durable) => Origin::Durable(durable.name.clone()),
            Self::Amqp(queue) => Origin::Amqp(queue.resource.clone()),
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Subject(subject) => Subject::trusted(subject).as_str(),
            Self::Durable(durable) => &durable.name.name,
            Self::Amqp(queue) => &queue.resource.name,
        }
    }
}

impl BacklogRow {
    pub fn merge(&mut self, other: &Self) {
        // A limit is for each shard, so it counts once for each that has messages.
        let are_both_used = self.waiting > 0 && other.waiting > 0;
        for (own, other) in [(&mut self.max_messages, other.max_messages), (&mut self.max_bytes, other.max_bytes)] {
            *own = own.iter().copied().chain(other).reduce(if are_both_used { u64::saturating_add } else { u64::max });
        }
        self.waiting += other.waiting;
        self.waiting_bytes += other.waiting_bytes;
        self.unacknowledged += other.unacknowledged;
        self.leaving += other.leaving;
        self.missed += other.missed;
        // Each consumer is known to every shard that has a share.
        self.consumers = self.consumers.max(other.consumers);
        self.oldest = self.oldest.into_iter().chain(other.oldest).min();
        self.in_rate += other.in_rate;
        self.out_rate += other.out_rate;
    }
}

impl Broker {
    pub(in crate::broker) fn backlog_key(&self, id: &BacklogId) -> Option<BacklogKey> {
        match id {
            BacklogId::Subject(subject) => self.store.queue(subject),
            BacklogId::Numbered(id) => self.store.durable(*id).filter(|_| !id.is_feed()),
        }
    }

    /// With `only_busy`, just the shares that have messages or have missed some.
    pub fn survey_backlogs(&mut self, from: usize, only_busy: bool) -> Part<BacklogRow> {
        let (all, end) = (self.store.backlogs.capacity(), self.store.backlogs.capacity().min(from + PART));
        let row = |index| {
            let key = BacklogKey(index as u32);
            let is_idle = self.store.backlogs.get(index)?.is_empty() && self.store.missed(key) == 0;
            (!(only_busy && is_idle)).then(|| self.backlog_row(key))?
        };
        let rows = (from..end).filter_map(row).collect();
        Part { rows, next: (end < all).then_some(end) }
    }

    /// This shard's share of one, and of its feed.
    pub fn survey_backlog(&mut self, id: &BacklogId) -> Vec<BacklogRow> {
        let queue = if let BacklogId::Numbered(id) = id { id.queue().filter(|queue| queue == id) } else { None };
        let keys = [self.backlog_key(id), queue.and_then(|queue| self.store.durable(queue.feed()))];
        keys.into_iter().filter_map(|key| self.backlog_row(key?)).collect()
    }

    pub(in crate::broker) fn title_of(&self, key: BacklogKey) -> Option<Title> {
        Some(match (&self.store.backlogs.get(key.index())?.purpose, &self.flows[key].amqp) {
            (_, Some(amqp)) => Title::Amqp(amqp.queue.clone()),
            (Purpose::Durable(id), _) => Title::Durable(self.store.catalog.get(*id)?.clone()),
            (Purpose::Queue(subject), _) => Title::Subject(subject.clone()),
        })
    }

    fn backlog_row(&mut self, key: BacklogKey) -> Option<BacklogRow> {
        let title = self.title_of(key)?;
        let (consumers, passed_over) = match (&title, &self.flows[key].amqp) {
            (_, Some(amqp)) => (amqp.consumer_count(), None),
            (Title::Subject(_), _) => self.queue_consumers(key),
            _ => (self.flows[key].subscribers, None),
        };
        let (backlog, flow) = (&self.store.backlogs[key.index()], &self.flows[key]);
        let own = |count: u64| if flow.is_feed() { 0 } else { count };
        let [in_rate, out_rate] = [flow.arrivals, flow.removals].map(|it| own(1) as f64 * it.per_second(self.now));
        Some(BacklogRow {
            title,
            waiting: own(backlog.waiting),
            waiting_bytes: own(backlog.waiting_bytes),
            unacknowledged: backlog.out.len(),
            leaving: backlog.len() - backlog.out.len() - own(backlog.waiting) as usize,
            consumers,
            passed_over,
            missed: self.store.missed(key),
            oldest: backlog.oldest().filter(|_| !flow.is_feed()).map(|id| self.store.timeline.time_of(id)),
            in_rate,
            out_rate,
            max_messages: flow.rules.max_messages,
            max_bytes: flow.rules.max_bytes,
        })
    }

    /// Up to `most` waiting messages, oldest first, from the ID `from` on.
    ///
    /// One that is not in memory ends the part, and is read meanwhile.
    pub fn peek(&mut self, backlog: &BacklogId, from: MessageId, most: usize) -> Part<Waiter, MessageId> {
        let (mut rows, mut holders, mut bytes) = (Vec::new(), Vec::new(), 0);
        let Some(key) = self.backlog_key(backlog) else { return Part { rows, next: None } };
        let ids = self.store.backlogs[key.index()].waiting_from(from, most + 1);
        for (place, &id) in ids.iter().enumerate() {
            if place == most || bytes > PART_BYTES {
                return Part { rows, next: Some(id) };
            }
            let Some(parcel) = self.store.load(id, None, &mut holders) else {
                self.store.log.commit(self.store.log.end());
                ids[place..].iter().take(64).for_each(|&id| self.store.fetch(id));
                return Part { rows, next: Some(id) };
            };
            bytes += parcel.size();
            let deliveries = self.store.backlogs[key.index()].deliveries(id).unwrap_or(0);
            rows.push(Waiter { id, deliveries, message: parcel.hold() });
        }
        Part { rows, next: None }
    }
}
