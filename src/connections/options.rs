//! What a protocol asks for in subscribing, and why that may be refused.

use crate::address::Filter;
use crate::catalog::{DurableId, Forbidden};
use crate::message::{Identity, MAX_PREFETCH};
use crate::routing::Takes;

const MAX_GROUP_BYTES: usize = 255;

pub struct SubscribeOptions<'a> {
    pub filter: Filter,
    pub group: Option<&'a str>,
    /// It takes its own connection's messages too.
    pub echo: bool,
    /// It takes messages from this durable, instead of as they are published.
    pub durable: Option<DurableId>,
    pub prefetch: Prefetch,
    pub identity: Option<Identity>,
    /// It starts with the last values of all that matches.
    pub last_values: bool,
    /// It takes queue messages only while it is the oldest such subscription with its filter.
    pub is_single_active: bool,
    /// It takes queue messages and no others.
    pub is_queue_only: bool,
    /// It takes queue messages even if its pattern starts with a wildcard.
    pub asks_for_queue: bool,
    /// It only watches: it gets a copy of queue messages too, and is no responder to a request.
    pub is_tail: bool,
}

/// How a subscription takes messages from backlogs.
#[derive(Clone, Copy, Default)]
pub struct Prefetch {
    /// How many messages it may have unsettled. Without a limit, sending a message settles it.
    pub limit: Option<u32>,
    /// The number of a window that it shares with other subscriptions of its connection.
    pub shared: Option<u16>,
    /// It gets no message until it is resumed.
    pub is_paused: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SubscribeError {
    #[error("the connection already has a subscription with this ID; unsubscribe first, or use another")]
    LabelInUse,
    #[error("a group name must be 1 to {MAX_GROUP_BYTES} bytes")]
    BadGroup,
    #[error(transparent)]
    TooMany(#[from] SubscriptionLimit),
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
    Forbidden(#[from] Box<Forbidden>),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SubscriptionLimit {
    #[error(
        "the connection has reached its limit of {0} subscriptions; use fewer or simpler ones, or raise limits.subscriptions"
    )]
    Connection(usize),
    #[error("subscriptions have taken their half of limits.memory; use fewer or simpler ones, or raise limits.memory")]
    Memory,
}

impl SubscribeOptions<'_> {
    pub fn new(filter: impl Into<Filter>) -> Self {
        let (group, durable, prefetch, identity) = Default::default();
        let (last_values, is_single_active, is_queue_only, asks_for_queue, is_tail) = Default::default();
        let (filter, echo) = (filter.into(), true);
        Self {
            filter,
            group,
            echo,
            durable,
            prefetch,
            identity,
            last_values,
            is_single_active,
            is_queue_only,
            asks_for_queue,
            is_tail,
        }
    }

    pub(super) fn takes(&self) -> Takes {
        let is_narrow = matches!(&self.filter, Filter::Subjects(pattern) if !pattern.literal_start().is_empty());
        let asks = is_narrow || self.asks_for_queue || self.is_single_active || self.is_queue_only;
        // A consumer of nothing but queue messages that does not acknowledge has chosen that itself.
        match (asks, self.prefetch.limit.is_some() || self.is_queue_only) {
            _ if self.is_tail => Takes::Copies,
            (true, true) => Takes::All,
            (true, false) => Takes::Transient,
            (false, false) => Takes::OnlyWithAutoAck,
            (false, true) => Takes::Nothing,
        }
    }

    /// Succeeds if the options go together. `is_durable` says whether the subscription is to have a durable.
    pub(super) fn check(&self, is_durable: bool) -> Result<(), SubscribeError> {
        let (is_channels, is_shared) = (matches!(self.filter, Filter::Channels(_)), is_durable || self.group.is_some());
        let faults = [
            (self.group.is_some_and(|name| !(1..=MAX_GROUP_BYTES).contains(&name.len())), SubscribeError::BadGroup),
            (self.prefetch.limit.is_some_and(|it| !(1..=MAX_PREFETCH).contains(&it)), SubscribeError::BadPrefetch),
            (is_durable && is_channels, SubscribeError::DurableOnChannels),
            (is_durable && self.group.is_some(), SubscribeError::DurableInGroup),
            (self.last_values && is_shared, SubscribeError::SharedLastValues),
            (self.is_single_active && (is_durable || is_channels), SubscribeError::NotSingleActive),
            (self.is_tail && (is_shared || self.is_single_active || self.asks_for_queue), SubscribeError::NotOnlyTail),
        ];
        faults.into_iter().try_for_each(|(holds, error)| if holds { Err(error) } else { Ok(()) })
    }
}
