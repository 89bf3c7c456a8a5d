//! What a subscription is for: as a session asks for it, and as its owners know it.

use std::sync::Arc;

use super::amqp::Consumer;
use super::errand::Asker;
use super::last_values::Snapshot;
use super::placement::{Placement, ShardSet};
use super::rights::inbox_in;
use super::subscription::SubscriptionKey;
use super::takers::Lineage;
use crate::address::{Filter, Step};
use crate::message::{ConnectionId, Identity};
use crate::store::DurableId;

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
    /// Whether it takes queue messages even if its pattern starts with a wildcard.
    pub asks_for_queue: bool,
    /// Whether it only watches: it gets a copy of queue messages too, and is no responder to a request.
    pub is_tail: bool,
}

/// Which of the queue messages that match a subscription it may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Takes {
    All,
    /// It cannot acknowledge, so it takes persistent ones only where a policy has `auto_ack`.
    Transient,
    /// It cannot acknowledge and its pattern starts with a wildcard, so it takes any only where a policy has `auto_ack`.
    OnlyWithAutoAck,
    /// Its pattern starts with a wildcard, and it has not asked for them.
    Nothing,
    /// It is a tail, which gets a copy of each and takes none.
    Copies,
}

impl Wanted<'_> {
    pub fn takes(&self) -> Takes {
        let is_narrow = matches!(&self.filter, Filter::Subjects(pattern) if !pattern.literal_start().is_empty());
        let asks = is_narrow || self.asks_for_queue || self.is_single_active || self.is_queue_only;
        // An AMQP consumer that does not acknowledge has chosen that itself.
        match (asks, self.prefetch.is_some() || self.is_queue_only) {
            _ if self.is_tail => Takes::Copies,
            (true, true) => Takes::All,
            (true, false) => Takes::Transient,
            (false, false) => Takes::OnlyWithAutoAck,
            (false, true) => Takes::Nothing,
        }
    }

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
            asks_for_queue: false,
            is_tail: false,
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
    Filter(Filter, Takes),
    /// With who waits to hear whether the owner takes it.
    Queue(Consumer, Asker),
}

impl Interest {
    pub fn filter(&self) -> Option<&Filter> {
        if let Source::Filter(filter, _) = &self.source { Some(filter) } else { None }
    }

    pub fn takes(&self) -> Takes {
        if let Source::Filter(_, takes) = self.source { takes } else { Takes::All }
    }

    pub fn is_tail(&self) -> bool {
        self.takes() == Takes::Copies
    }

    pub fn owners(&self, placement: &Placement) -> ShardSet {
        match &self.source {
            Source::Filter(filter, _) => placement.owners(filter),
            Source::Queue(consumer, _) => ShardSet::from_iter([placement.owner_of_queue(&consumer.queue.resource)]),
        }
    }

    /// The word of the inbox that it claims, and for whom.
    pub fn claim(&self) -> Option<(&[u8], &Arc<str>)> {
        self.claimant.as_ref().and_then(|user| Some((inbox_in(self.filter()?)?, user)))
    }

    pub fn weight(&self) -> usize {
        self.filter().map_or(1, weight)
    }

    /// Whether it gets all that matches, as it is published.
    pub fn is_listener(&self) -> bool {
        self.group.is_none() && self.durable.is_none() && !self.is_queue_only
    }
}

/// What a filter counts for against limits and budgets: 1, unless it is unusually costly to hold or to match.
pub fn weight(filter: &Filter) -> usize {
    match filter {
        Filter::Channels(set) => set.ranges().len().div_ceil(4),
        // Matching may come back to a word behind `#` for every word of a subject.
        Filter::Subjects(pattern) => {
            let ahead = pattern.steps().take_while(|&step| step != Step::Many).count();
            1 + (ahead / 16).max(pattern.as_str().len() / 512) + pattern.steps().count().saturating_sub(ahead + 1)
        }
    }
}
