//! Addresses, which say where a message goes, and filters, which say what a subscriber wants. This module parses,
//! checks and matches them one at a time, and leaves indexing them to the broker.
//!
//! A message has an [`Address`]: a subject or a [`Channel`]. A subscription has a [`Filter`]: a subject
//! [`Pattern`] or a [`ChannelSet`]. The caller always says which kind it means; the two never meet.

mod channel;
mod channel_set;
pub(crate) mod escape;
mod nats_filters;
mod pattern;
mod quote;
mod rules;
mod subject;

use std::fmt;

pub use channel::{Channel, ChannelError};
pub use channel_set::{ChannelRange, ChannelSet};
pub use pattern::{Pattern, Step};
pub(crate) use quote::quote;
pub use rules::SubjectError;
pub use subject::Subject;

/// The destination of one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Address<'a> {
    /// Words joined by dots.
    Subject(Subject<'a>),
    /// Four bytes.
    Channel(Channel),
}

impl Address<'_> {
    /// The subject's text, or the channel's four bytes.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Subject(subject) => subject.as_bytes(),
            Self::Channel(channel) => channel.as_bytes(),
        }
    }

    /// The steps to charge to a turn's budget for trying one filter on this address. A long subject may have a word in
    /// every two bytes.
    #[cfg(feature = "server")]
    pub(crate) fn matching_steps(self) -> usize {
        match self {
            Self::Subject(subject) if subject.is_long() => subject.as_bytes().len() / 2,
            _ => 4,
        }
    }
}

impl<'a> From<Subject<'a>> for Address<'a> {
    fn from(subject: Subject<'a>) -> Self {
        Self::Subject(subject)
    }
}

impl From<Channel> for Address<'_> {
    fn from(channel: Channel) -> Self {
        Self::Channel(channel)
    }
}

impl fmt::Display for Address<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Subject(subject) => subject.fmt(f),
            Self::Channel(channel) => channel.fmt(f),
        }
    }
}

/// The addresses that a subscription wants.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "server", derive(serde::Deserialize, serde::Serialize))]
pub enum Filter {
    /// The subjects that match a pattern.
    Subjects(Pattern),
    /// The channels in a set.
    Channels(ChannelSet),
}

impl Filter {
    /// Whether a message to `address` passes.
    pub fn matches(&self, address: Address<'_>) -> bool {
        match (self, address) {
            (Self::Subjects(pattern), Address::Subject(subject)) => pattern.matches(subject),
            (Self::Channels(set), Address::Channel(channel)) => set.contains(channel),
            _ => false,
        }
    }
}

impl From<Pattern> for Filter {
    fn from(pattern: Pattern) -> Self {
        Self::Subjects(pattern)
    }
}

impl From<ChannelSet> for Filter {
    fn from(set: ChannelSet) -> Self {
        Self::Channels(set)
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Subjects(pattern) => pattern.fmt(f),
            Self::Channels(set) => set.fmt(f),
        }
    }
}
