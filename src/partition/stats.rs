//! A partition's backlogs, and the messages that wait in them, as an operator sees them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::engine::Engine;
use super::letter::Origin;
use super::passed_over::{PassedOver, count_consumers};
use super::readers;
use super::store::{BacklogKey, Store};
use crate::address::Subject;
use crate::catalog::{Durable, DurableId, Queue};
use crate::context::{Context, Part};
use crate::message::SharedMessage;
use crate::message::stored::MessageId;
use crate::routing::{Routing, inbox_of};
use crate::time::{Reading, Time};

/// The most bytes of messages in one part.
pub(super) const PART_BYTES: usize = 1024 * 1024;

/// It names a backlog in the same way on every shard. A shovel goes under its queue's ID.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum BacklogId {
    Subject(Box<[u8]>),
    Numbered(DurableId),
}

/// Says whose a backlog is.
#[derive(Clone, Serialize, Deserialize)]
pub enum Title {
    Subject(Box<str>),
    Durable(Arc<Durable>),
    Queue(Arc<Queue>),
    /// The messages that are to be routed later, wherever they go.
    Scheduled,
}

/// One shard's share of a backlog, or several shards' together.
#[derive(Clone, Serialize, Deserialize)]
pub struct BacklogRow {
    pub title: Title,
    pub waiting: u64,
    pub waiting_bytes: u64,
    /// The waiting messages that are scheduled or backing off.
    pub delayed: u64,
    /// When the first of those is due, by the system's clock.
    pub next_due: Option<Time>,
    /// The waiting messages that are held only because an older one has their order key.
    pub behind_key: u64,
    pub unacknowledged: usize,
    /// The dead letters that have yet to leave, and what a shovel holds.
    pub leaving: usize,
    pub consumers: usize,
    pub passed_over: Option<PassedOver>,
    /// The transient messages that it has had no room for, and that no subscriber has been told of.
    pub missed: u64,
    /// When the oldest waiting message came, leaving out the delayed ones, which are meant to wait.
    pub oldest: Option<Arrival>,
    pub in_rate: f64,
    pub out_rate: f64,
    pub max_messages: Option<u64>,
    pub max_bytes: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Arrival {
    pub at: Time,
    /// If it is false, the message is from before its owner started, and `at` is the time of that start.
    pub is_known: bool,
}

/// A copy of a waiting message.
#[derive(Serialize, Deserialize)]
pub struct PeekedMessage {
    pub id: MessageId,
    pub deliveries: u32,
    /// When it is due by the system's clock, if it is scheduled or backing off.
    pub due: Option<Time>,
    pub message: SharedMessage,
}

impl Title {
    pub fn id(&self) -> BacklogId {
        match self {
            Self::Subject(subject) => BacklogId::Subject(subject.as_bytes().into()),
            Self::Durable(durable) => BacklogId::Numbered(durable.id),
            Self::Queue(queue) => BacklogId::Numbered(queue.id),
            Self::Scheduled => BacklogId::Numbered(DurableId::SCHEDULED),
        }
    }

    /// Whether its name would give an inbox away.
    pub fn is_in_inbox(&self) -> bool {
        matches!(self, Self::Subject(subject) if inbox_of(Subject::trusted(subject.as_bytes()).into()).is_some())
    }

    /// Names the backlog within a sentence.
    pub fn place(&self) -> String {
        match self {
            Self::Subject(_) => Origin::Subject(self.name().into()).to_string(),
            Self::Durable(durable) => Origin::Durable(durable.name.clone()).to_string(),
            Self::Queue(queue) => Origin::Queue(queue.resource.clone()).to_string(),
            Self::Scheduled => "the scheduled messages".into(),
        }
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Subject(subject) => subject,
            Self::Durable(durable) => &durable.name.name,
            Self::Queue(queue) => &queue.resource.name,
            Self::Scheduled => "scheduled",
        }
    }
}

impl BacklogRow {
    /// Gives the age of the oldest waiting message, or as much of it as is known.
    pub fn oldest_seconds(&self, now: Time) -> Option<f64> {
        self.oldest.map(|oldest| now.0.saturating_sub(oldest.at.0) as f64 / 1000.0)
    }

    pub fn merge(&mut self, other: &Self) {
        // A limit is for each shard, so it counts once for each that has messages.
        let are_both_used = self.waiting > 0 && other.waiting > 0;
        for (own, other) in [(&mut self.max_messages, other.max_messages), (&mut self.max_bytes, other.max_bytes)] {
            *own = own.iter().copied().chain(other).reduce(if are_both_used { u64::saturating_add } else { u64::max });
        }
        self.waiting += other.waiting;
        self.waiting_bytes += other.waiting_bytes;
        self.delayed += other.delayed;
        self.next_due = self.next_due.into_iter().chain(other.next_due).min();
        self.behind_key += other.behind_key;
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

impl BacklogId {
    pub(super) fn key_in(&self, store: &Store) -> Option<BacklogKey> {
        match self {
            Self::Subject(subject) => store.backlogs.of_subject(subject),
            Self::Numbered(id) => store.backlogs.of_id(*id).filter(|_| !id.is_shovel()),
        }
    }
}

pub(super) fn title_of(engine: &Engine, key: BacklogKey) -> Option<Title> {
    let backlog = engine.store.backlogs.get(key)?;
    if backlog.durable() == Some(DurableId::SCHEDULED) {
        return (!backlog.is_empty()).then_some(Title::Scheduled);
    }
    match (backlog.subject(), &engine.states[key].durable) {
        (Some(subject), _) => Some(Title::Subject(subject.as_str().into())),
        (None, Some(durable)) => Some(Title::Durable(durable.clone())),
        (None, None) => engine.states[key].named.as_ref().map(|named| Title::Queue(named.queue.clone())),
    }
}

pub(super) fn row_of(engine: &Engine, routing: &mut Routing, cx: &Context, key: BacklogKey) -> Option<BacklogRow> {
    let title = title_of(engine, key)?;
    let ((consumers, passed_over), store) = (count_consumers(engine, routing, key), &engine.store);
    let (backlog, state) = (&store.backlogs[key], &engine.states[key]);
    let in_stream = readers::messages_of(store, key).filter(|_| state.is_stream());
    let own = |count: u64| if state.is_shovel() { 0 } else { count };
    let [in_rate, out_rate] = [state.arrivals, state.removals].map(|rate| own(1) as f64 * rate.per_second(cx.now));
    let arrival = |at: Option<Time>| Arrival { at: at.unwrap_or(cx.started_at), is_known: at.is_some() };
    let (clocks, oldest) = (cx.clocks(), backlog.oldest_undelayed().filter(|_| !state.is_shovel()));
    Some(BacklogRow {
        title,
        waiting: own(backlog.waiting()) + in_stream.map_or(0, |it| it.count()),
        waiting_bytes: own(backlog.waiting_bytes()) + in_stream.map_or(0, |it| it.bytes()),
        delayed: own(backlog.delayed()),
        next_due: backlog.first_due(clocks).map(|(at, _)| clocks.wall_at(at)),
        behind_key: own(backlog.waiting() - backlog.ready() - backlog.delayed()),
        unacknowledged: backlog.unacked().len(),
        leaving: backlog.len() - backlog.unacked().len() - own(backlog.waiting()) as usize,
        consumers,
        passed_over,
        missed: store.missed(backlog.durable()),
        oldest: oldest.map(|id| arrival(store.timeline.time_of(id))),
        in_rate,
        out_rate,
        max_messages: state.config.rules.max_messages,
        max_bytes: state.config.rules.max_bytes,
    })
}

/// A message that is not in memory ends the part, and is read meanwhile.
pub(super) fn peek(
    store: &mut Store,
    clocks: Reading,
    key: BacklogKey,
    from: MessageId,
    most: usize,
) -> Part<PeekedMessage, MessageId> {
    let (ids, mut rows, mut bytes) = (store.backlogs[key].waiting_from(from, most + 1), Vec::new(), 0);
    for (place, &id) in ids.iter().enumerate() {
        if place == most || bytes > PART_BYTES {
            return Part { rows, next: Some(id) };
        }
        let Some(message) = store.load(id, None) else {
            store.log.commit(store.log.end());
            ids[place..].iter().take(64).for_each(|&id| store.fetch(id));
            return Part { rows, next: Some(id) };
        };
        bytes += message.size();
        let deliveries = store.backlogs[key].deliveries(id).unwrap_or(0);
        let due = store.backlogs[key].due(id).map(|due| clocks.wall_at(due.time(clocks)));
        rows.push(PeekedMessage { id, deliveries, due, message: message.share() });
    }
    Part { rows, next: None }
}
