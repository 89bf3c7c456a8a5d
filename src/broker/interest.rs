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
            1 + ahead / 16 + pattern.steps().count().saturating_sub(ahead + 1)
        }
    }
}
