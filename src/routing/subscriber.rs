//! What routing knows of one subscription.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::inbox::inbox_in;
use crate::address::{Filter, Step};
use crate::message::ConnectionId;

/// A subscription's place on its home shard. It is used again only once every owner has forgotten the subscription.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct SubscriptionKey(pub u32);

impl SubscriptionKey {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Subscriber {
    pub filter: Filter,
    pub takes: Takes,
    pub group: Option<Arc<str>>,
    /// Its own connection, if it does not want that connection's messages.
    pub no_echo: Option<ConnectionId>,
    /// A listener gets every matching message as it is published. Members of groups and consumers of backlogs do not.
    pub is_listener: bool,
    /// The user who claims the inbox that it listens on, if it listens on one.
    pub claimant: Option<Arc<str>>,
}

/// Which of the queue messages that match a subscription it may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum Takes {
    All,
    /// It cannot acknowledge, so it takes persistent ones only where a policy has `auto_ack`.
    Transient,
    /// It cannot acknowledge and its pattern starts with a wildcard, so it takes any only where a policy has `auto_ack`.
    OnlyWithAutoAck,
    /// Its pattern starts with a wildcard, and it has not asked for queue messages.
    Nothing,
    /// It is a tail, which gets a copy of each and takes none.
    Copies,
}

impl Subscriber {
    pub fn is_tail(&self) -> bool {
        self.takes == Takes::Copies
    }

    /// Gives the word of the inbox that it claims, and the user that it claims it for.
    pub fn claim(&self) -> Option<(&[u8], &Arc<str>)> {
        self.claimant.as_ref().and_then(|user| Some((inbox_in(&self.filter)?, user)))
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
