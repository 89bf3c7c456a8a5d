//! Owns a client's subscriptions and their unread messages, which outlast its connections.

use std::collections::hash_map::Entry::{Occupied, Vacant};
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::task::Poll;

use foldhash::HashMap;

use super::dispositions::Settlement;
use super::queue::{Batch, Queue};
use super::{Notice, Notices};
use crate::address::{ChannelSet, Pattern};
use crate::client::{Closed, ConnectionId, Event, Refused, SubscribeError, SubscriptionId};
use crate::message::{Delivery, Disposition, Message as Encoded};
use crate::wire::native::{ClientFrame, FilterKind, Subscribe};

/// The client's own subscription, for the answers to its requests.
pub const INBOX: SubscriptionId = SubscriptionId(0);

/// What a subscription asks of the broker, checked against the rules.
#[derive(Clone, Debug)]
pub struct Interest {
    kind: FilterKind,
    filter: String,
    group: Option<String>,
    durable: Option<String>,
    prefetch: Option<u32>,
    pub last_values: bool,
    pub lossy: bool,
    pub single_active: bool,
    pub take_queue: bool,
    pub tail: bool,
    /// Whether the subscription ends once a message has been discarded, so that the application cannot overlook that.
    pub ends_at_gap: bool,
}

impl Interest {
    pub fn new(kind: FilterKind, filter: &str, group: Option<&str>) -> Result<Self, SubscribeError> {
        match kind {
            FilterKind::Pattern | FilterKind::ExactPattern => drop(Pattern::exact(filter)?),
            FilterKind::ChannelSet => drop(filter.parse::<ChannelSet>()?),
        }
        if group.is_some_and(|name| !(1..=255).contains(&name.len())) {
            return Err(SubscribeError::GroupName);
        }
        Ok(Self::unchecked(kind, filter, group))
    }

    /// Like [`Interest::new`], for deleting last values. It also accepts a subject that is too long to subscribe to.
    pub fn to_forget(kind: FilterKind, filter: &str) -> Result<Self, SubscribeError> {
        if kind != FilterKind::ChannelSet && Pattern::of_subject(filter.as_bytes(), true).is_some() {
            return Ok(Self::unchecked(kind, filter, None));
        }
        Self::new(kind, filter, None)
    }

    fn unchecked(kind: FilterKind, filter: &str, group: Option<&str>) -> Self {
        Self {
            kind,
            filter: filter.into(),
            group: group.map(Into::into),
            durable: None,
            prefetch: None,
            last_values: false,
            lossy: false,
            single_active: false,
            take_queue: false,
            tail: false,
            ends_at_gap: false,
        }
    }

    /// Has the application settle the messages that come from backlogs, with this many unsettled at most.
    pub fn settling(self, durable: Option<&str>, prefetch: u32) -> Result<Self, SubscribeError> {
        if durable.is_some_and(|name| !(1..=255).contains(&name.len())) {
            return Err(SubscribeError::DurableName);
        }
        Ok(Self { durable: durable.map(Into::into), prefetch: Some(prefetch), ..self })
    }

    /// The frame that deletes the last values which match this filter.
    pub(super) fn forget_frame(&self, token: u32) -> ClientFrame<'_> {
        ClientFrame::Forget { token, kind: self.kind, filter: self.filter.as_bytes() }
    }

    pub(super) fn frame(&self, id: SubscriptionId) -> ClientFrame<'_> {
        let subscribe = Subscribe::new(id.0, self.kind, self.filter.as_bytes());
        let (group, durable) = (self.group.as_deref(), self.durable.as_deref());
        ClientFrame::Subscribe(Subscribe {
            group,
            durable,
            prefetch: self.prefetch,
            last_values: self.last_values,
            lossy: self.lossy,
            single_active: self.single_active,
            take_queue: self.take_queue,
            tail: self.tail,
            ..subscribe
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The application waits for the broker's first answer.
    New,
    Live,
    /// UNSUBSCRIBE is sent, and messages may still come.
    Leaving,
    /// No more messages will come, and only the queued ones are left to read.
    Ended,
}

struct Entry {
    interest: Interest,
    stage: Stage,
    queue: Queue,
    missed: u64,
    /// How many of the missed messages were dropped without a QoS that allows it.
    discarded: u64,
    /// The queue message that the application is working on, which is acknowledged for it when it is done.
    in_progress: Option<u64>,
    /// The messages from backlogs that have arrived, each with its disposition, until the broker has committed that. A
    /// message that arrives again meanwhile is hidden, so that the application sees it only once.
    received: HashMap<u64, Option<Disposition>>,
    /// Whether the subscription had ended when a connection was lost, so that no broker knows it any more.
    is_cut_off: bool,
    /// Whether all the last values have arrived on this connection.
    is_caught_up: bool,
}

pub struct Subscriptions {
    entries: BTreeMap<SubscriptionId, Entry>,
    last_id: u32,
    /// The most unread bytes in one queue.
    limit: usize,
    /// The unread bytes in all the queues.
    unread: usize,
    /// The subscriptions that the broker has yet to confirm on this connection.
    unanswered: BTreeSet<SubscriptionId>,
    /// The subscriptions that the application has found empty, and waits on.
    awaited: BTreeSet<SubscriptionId>,
    /// The counts of missed messages that are not yet reported. They are gathered so that a flood of drops makes one
    /// event.
    unreported_missed: BTreeMap<SubscriptionId, u64>,
    /// The subscriptions that must be ended because a message has been discarded.
    at_gap: BTreeSet<SubscriptionId>,
}

impl Subscriptions {
    pub fn new(limit: usize) -> Self {
        let (entries, unanswered, awaited, unreported_missed, at_gap) = Default::default();
        Self { entries, last_id: 0, limit, unread: 0, unanswered, awaited, unreported_missed, at_gap }
    }

    #[inline]
    pub fn unread(&self) -> usize {
        self.unread
    }

    /// Whether the application waits for a confirmation or a message.
    #[inline]
    pub fn is_awaited(&self) -> bool {
        !self.unanswered.is_empty() || !self.awaited.is_empty()
    }

    pub fn all_answered(&self) -> bool {
        self.unanswered.is_empty()
    }

    pub fn contains(&self, id: SubscriptionId) -> bool {
        self.entries.contains_key(&id)
    }

    pub fn missed(&self, id: SubscriptionId) -> u64 {
        self.entries.get(&id).map_or(0, |entry| entry.missed)
    }

    pub fn discarded(&self, id: SubscriptionId) -> u64 {
        self.entries.get(&id).map_or(0, |entry| entry.discarded)
    }

    /// Sets the message that the application is working on, and gives the one before it.
    #[inline]
    pub fn replace_in_progress(&mut self, id: SubscriptionId, message: Option<u64>) -> Option<u64> {
        mem::replace(&mut self.entries.get_mut(&id)?.in_progress, message)
    }

    pub fn ids(&self) -> Vec<SubscriptionId> {
        self.entries.keys().copied().collect()
    }

    /// Returns an ID for a new subscription. IDs cycle through all of `u32`, so a late message for a forgotten
    /// subscription cannot reach a new one.
    pub fn unused_id(&mut self) -> SubscriptionId {
        loop {
            self.last_id = self.last_id.wrapping_add(1);
            let id = SubscriptionId(self.last_id);
            if id != INBOX && !self.contains(id) {
                return id;
            }
        }
    }

    pub fn add(&mut self, id: SubscriptionId, interest: Interest) {
        let stage = if id == INBOX { Stage::Live } else { Stage::New };
        let ((queue, received), is_caught_up) = (Default::default(), !interest.last_values);
        self.entries.insert(
            id,
            Entry {
                interest,
                stage,
                queue,
                missed: 0,
                discarded: 0,
                in_progress: None,
                received,
                is_cut_off: false,
                is_caught_up,
            },
        );
        self.unanswered.insert(id);
    }

    pub fn remove(&mut self, id: SubscriptionId) {
        self.unread -= self.entries.remove(&id).map_or(0, |entry| entry.queue.len());
        self.unanswered.remove(&id);
        self.awaited.remove(&id);
    }

    /// The frames that make every subscription again on a new connection.
    pub fn renew(&mut self) -> Vec<u8> {
        let mut frames = Vec::new();
        for (&id, entry) in self.entries.iter_mut().filter(|(_, entry)| entry.stage != Stage::Ended) {
            entry.is_caught_up = !entry.interest.last_values;
            entry.interest.frame(id).encode(&mut frames);
            self.unanswered.insert(id);
        }
        frames
    }

    pub fn confirmed(&mut self, id: SubscriptionId, notices: &mut Notices) {
        self.unanswered.remove(&id);
        if let Some(entry) = self.entries.get_mut(&id).filter(|entry| entry.stage == Stage::New) {
            entry.stage = Stage::Live;
            notices.push_back(Notice::Subscribed(id, Ok(())));
        }
    }

    pub fn caught_up(&mut self, id: SubscriptionId, notices: &mut Notices) {
        self.entries.entry(id).and_modify(|entry| entry.is_caught_up = true);
        notices.extend(self.awaited.remove(&id).then_some(Notice::Readable(id)));
    }

    /// Whether nothing is queued, and no last value is still to come.
    pub fn has_no_last_values(&self, id: SubscriptionId) -> bool {
        self.entries.get(&id).is_none_or(|entry| entry.is_caught_up && entry.queue.len() == 0)
    }

    pub fn refused(&mut self, id: SubscriptionId, error: Refused, notices: &mut Notices) {
        notices.push_back(match self.entries.get(&id).map(|entry| entry.stage) {
            Some(Stage::New) => Notice::Subscribed(id, Err(SubscribeError::Refused(error))),
            Some(_) => Notice::Event(Event::Refused { subscription: Some(id), error }),
            None => return,
        });
        self.end(id, notices);
    }

    /// Queues a message for the application. If it repeats one that already has a disposition, returns that to be sent
    /// again.
    #[inline]
    pub fn deliver(
        &mut self,
        id: SubscriptionId,
        publisher: ConnectionId,
        delivery: Delivery,
        message: Encoded<'_>,
        notices: &mut Notices,
    ) -> Option<Settlement> {
        let entry = self.entries.get_mut(&id)?;
        match delivery.to_settle {
            Some((message, _)) => match entry.received.entry(message) {
                Occupied(known) => {
                    return known.get().map(|disposition| Settlement { subscription: id, disposition, message });
                }
                Vacant(new) => _ = new.insert(None),
            },
            // Messages from backlogs are never dropped: the prefetch limits them.
            None if entry.queue.len() >= self.limit || entry.discarded > 0 && entry.interest.ends_at_gap => {
                self.miss(id, 1, !message.choices().is_sheddable());
                return None;
            }
            None => {}
        }
        if entry.queue.len() == 0 && self.awaited.remove(&id) {
            notices.push_back(Notice::Readable(id));
        }
        self.unread += entry.queue.push(publisher, delivery, message);
        None
    }

    /// Records a message's disposition, and returns whether the broker can be told of it. Returns `None` if the message
    /// is unknown or already has one.
    #[inline]
    pub fn settle(&mut self, id: SubscriptionId, message: u64, disposition: Disposition) -> Option<bool> {
        let entry = self.entries.get_mut(&id)?;
        *entry.received.get_mut(&message).filter(|earlier| earlier.is_none())? = Some(disposition);
        entry.in_progress.take_if(|in_progress| *in_progress == message);
        if !disposition.is_final() {
            // The message is forgotten, so that its redelivery is not hidden.
            entry.received.remove(&message);
        }
        Some(!entry.is_cut_off)
    }

    /// Whether a message has arrived and has no disposition yet, on a subscription that the broker still knows.
    pub fn is_unsettled(&self, id: SubscriptionId, message: u64) -> bool {
        self.entries.get(&id).is_some_and(|entry| !entry.is_cut_off && entry.received.get(&message) == Some(&None))
    }

    /// Forgets a message whose disposition the broker has committed, since it will not be sent again.
    #[inline]
    pub fn forget_message(&mut self, settlement: &Settlement) {
        let received = self.entries.get_mut(&settlement.subscription).map(|entry| &mut entry.received);
        if let Some(Occupied(known)) = received.map(|received| received.entry(settlement.message))
            && *known.get() == Some(settlement.disposition)
        {
            known.remove();
        }
    }

    /// The messages that the application has seen and not settled, if the broker still knows the subscription.
    pub fn seen_and_unsettled(&mut self, id: SubscriptionId, unread: Batch) -> Option<Vec<u64>> {
        let entry = self.entries.get_mut(&id).filter(|entry| !entry.is_cut_off)?;
        if entry.received.is_empty() {
            return (entry.stage != Stage::Ended).then(Vec::new);
        }
        self.unread -= entry.queue.len();
        for message in unread.chain(std::iter::from_fn(|| entry.queue.pop()).flatten()) {
            if let Some(id) = message.id() {
                entry.received.remove(&id);
            }
        }
        let mut seen: Vec<_> =
            entry.received.iter().filter(|(_, disposition)| disposition.is_none()).map(|(&id, _)| id).collect();
        seen.sort_unstable();
        Some(seen)
    }

    /// Whether the next connection will have the subscription.
    pub fn is_renewed(&self, id: SubscriptionId) -> bool {
        self.entries.get(&id).is_some_and(|entry| entry.stage != Stage::Ended)
    }

    pub fn cut_off_ended(&mut self) {
        self.entries.values_mut().for_each(|entry| entry.is_cut_off = entry.stage == Stage::Ended);
    }

    pub fn miss(&mut self, id: SubscriptionId, count: u64, is_discarded: bool) {
        if let Some(entry) = self.entries.get_mut(&id) {
            if is_discarded {
                self.at_gap.extend((entry.discarded == 0 && entry.interest.ends_at_gap).then_some(id));
                entry.discarded = entry.discarded.saturating_add(count);
            }
            entry.missed = entry.missed.saturating_add(count);
            let unreported_missed = self.unreported_missed.entry(id).or_default();
            *unreported_missed = unreported_missed.saturating_add(count);
        }
    }

    /// Returns a subscription that must end because a message was discarded. A new one is returned only after its
    /// confirmation.
    #[inline]
    pub fn next_at_gap(&mut self) -> Option<SubscriptionId> {
        let is_new = |id: &SubscriptionId| self.entries.get(id).is_some_and(|entry| entry.stage == Stage::New);
        self.at_gap.extract_if(.., |id| !is_new(id)).next()
    }

    pub fn report_missed(&mut self, notices: &mut Notices) {
        let unreported_missed = mem::take(&mut self.unreported_missed).into_iter();
        notices.extend(
            unreported_missed.map(|(subscription, count)| Notice::Event(Event::Missed { subscription, count })),
        );
    }

    pub fn read(&mut self, id: SubscriptionId) -> Poll<Option<Batch>> {
        let Some(entry) = self.entries.get_mut(&id) else { return Poll::Ready(None) };
        let before = entry.queue.len();
        let batch = entry.queue.pop();
        self.unread -= before - entry.queue.len();
        if batch.is_none() && entry.stage != Stage::Ended {
            self.awaited.insert(id);
            return Poll::Pending;
        }
        Poll::Ready(batch)
    }

    /// Starts to end a subscription. Returns whether the broker must be told.
    pub fn leave(&mut self, id: SubscriptionId) -> bool {
        let active = self.entries.get_mut(&id).filter(|entry| matches!(entry.stage, Stage::New | Stage::Live));
        active.map(|entry| entry.stage = Stage::Leaving).is_some()
    }

    pub fn end(&mut self, id: SubscriptionId, notices: &mut Notices) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.stage = Stage::Ended;
        }
        self.unanswered.remove(&id);
        if self.awaited.remove(&id) {
            notices.push_back(Notice::Readable(id));
        }
    }

    pub fn end_leaving(&mut self, notices: &mut Notices) {
        for id in self.in_stage(Stage::Leaving) {
            self.end(id, notices);
        }
    }

    pub fn end_all(&mut self, cause: &Closed, notices: &mut Notices) {
        for id in self.in_stage(Stage::New) {
            notices.push_back(Notice::Subscribed(id, Err(cause.clone().into())));
        }
        for id in self.ids() {
            self.end(id, notices);
        }
    }

    fn in_stage(&self, stage: Stage) -> Vec<SubscriptionId> {
        self.entries.iter().filter(|(_, entry)| entry.stage == stage).map(|(&id, _)| id).collect()
    }
}
