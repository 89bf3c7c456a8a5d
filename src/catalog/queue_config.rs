//! How a backlog behaves, as data. Policies and a named queue's arguments both produce it.

use std::time::Duration;

use crate::config::{Overflow, Policy, QueueKind, Rules};
use crate::message::Choices;

/// The longest TTL is ten years.
pub const MAX_MILLIS: i64 = 315_360_000_000;

#[derive(Clone, Debug, Default)]
pub struct QueueConfig {
    pub kind: QueueKind,
    pub rules: Rules,
    /// A message that finds the queue full becomes a dead letter, as well as being refused.
    pub dead_letters_refused: bool,
    /// A dead letter that has no route waits for one, instead of being dropped.
    pub keeps_unroutable: bool,
    pub ttl: Option<Duration>,
    /// The queue is deleted once it has been unused for this long.
    pub expires: Option<Duration>,
    pub max_priority: u8,
    /// These apply to the messages that do not choose for themselves.
    pub defaults: Choices,
    pub dead_letter_exchange: Option<Box<[u8]>>,
    pub dead_letter_key: Option<Box<[u8]>>,
    pub is_single_active: bool,
    /// These two limit what a stream queue keeps. Its backlog, which its messages only pass through, has no limit.
    pub max_age: Option<Duration>,
    pub max_stream_bytes: Option<u64>,
}

impl QueueConfig {
    /// Adds what a queue's ranked policies say, by RabbitMQ's rules, and then what its other policies say.
    pub(super) fn with_policies(mut self, mut ranked: Self, others: Self) -> Self {
        // A quorum queue of RabbitMQ's prefers its policy's overflow, and takes `reject-publish-dlx` for `drop-head`.
        if self.kind == QueueKind::Quorum && ranked.rules.overflow.is_some() {
            let overflow = if ranked.dead_letters_refused { Some(Overflow::DropOldest) } else { ranked.rules.overflow };
            (self.rules.overflow, self.dead_letters_refused, ranked.dead_letters_refused) = (overflow, false, false);
        }
        let own = self.limited_by(ranked);
        // A limit in RabbitMQ's style comes with RabbitMQ's default, and any other with that of other policies.
        let has_limit = own.rules.max_messages.or(own.rules.max_bytes).is_some();
        let mut all = own.limited_by(others);
        if all.kind == QueueKind::Stream {
            all.max_stream_bytes = all.rules.max_bytes.take();
        }
        all.rules.overflow.get_or_insert(if has_limit { Overflow::DropOldest } else { Overflow::Refuse });
        all
    }

    /// Takes what is left out here from `other`.
    pub(super) fn or(self, other: Self) -> Self {
        let overflowing = if self.rules.overflow.is_some() { &self } else { &other };
        Self {
            dead_letters_refused: overflowing.dead_letters_refused,
            rules: self.rules.or(&other.rules),
            ttl: self.ttl.or(other.ttl),
            expires: self.expires.or(other.expires),
            max_age: self.max_age.or(other.max_age),
            defaults: self.defaults.or(other.defaults),
            dead_letter_exchange: self.dead_letter_exchange.or(other.dead_letter_exchange),
            dead_letter_key: self.dead_letter_key.or(other.dead_letter_key),
            ..self
        }
    }

    /// Takes what is left out here from `other`, and the lower of two limits.
    pub(super) fn limited_by(mut self, other: Self) -> Self {
        fn lower<T: Ord + Copy>(own: &mut Option<T>, other: Option<T>) {
            *own = own.iter().copied().chain(other).min();
        }
        lower(&mut self.rules.max_messages, other.rules.max_messages);
        lower(&mut self.rules.max_bytes, other.rules.max_bytes);
        lower(&mut self.rules.max_deliveries, other.rules.max_deliveries);
        lower(&mut self.rules.ack_timeout, other.rules.ack_timeout);
        lower(&mut self.ttl, other.ttl);
        lower(&mut self.expires, other.expires);
        lower(&mut self.max_age, other.max_age);
        self.or(other)
    }
}

/// This is the config of a durable, or of a subject's queue.
impl From<Rules> for QueueConfig {
    fn from(rules: Rules) -> Self {
        Self { rules, ..Self::default() }
    }
}

/// A policy for named queues names an exchange, and not a subject, for their dead letters.
impl From<&Policy> for QueueConfig {
    fn from(Policy { defaults, rules, amqp, .. }: &Policy) -> Self {
        let capped = |time: Duration| time.min(Duration::from_millis(MAX_MILLIS as u64));
        Self {
            rules: Rules { dead_letter: None, ..rules.clone() },
            dead_letters_refused: amqp.dead_letters_refused,
            ttl: amqp.ttl.map(capped),
            expires: amqp.expires.map(capped),
            max_age: amqp.max_age,
            defaults: *defaults,
            dead_letter_exchange: rules.dead_letter.as_ref().map(|name| name.as_bytes().into()),
            dead_letter_key: amqp.dead_letter_key.as_ref().map(|key| key.as_bytes().into()),
            ..Self::default()
        }
    }
}
