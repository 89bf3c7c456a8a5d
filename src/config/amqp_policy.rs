//! The parts of a policy that are only for AMQP's queues and exchanges. Reading and checking the keys is left to
//! `policy`.

use std::cmp::Ordering;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Number;
use utoipa::ToSchema;

use crate::access::NamePattern;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = QueueType)]
pub enum QueueKind {
    #[default]
    Classic,
    /// A quorum queue makes every message persistent.
    Quorum,
    /// A stream queue keeps its messages until its limits remove them, and each consumer reads all of them.
    Stream,
}

impl QueueKind {
    /// Gives its name, as `x-queue-type` has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Classic => "classic",
            Self::Quorum => "quorum",
            Self::Stream => "stream",
        }
    }
}

/// The queues or exchanges that a policy is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AmqpScope {
    pub target: Target,
    pub pattern: NamePattern,
    /// The virtual host, or `None` for every virtual host.
    pub host: Option<String>,
    /// Operator policies are ranked apart from the others, so that a queue can have one of each.
    pub is_operator: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// The queues of one type, or of all.
    Queues(Option<QueueKind>),
    Exchanges,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AmqpRules {
    /// How long a message may wait in the queue. Unlike a message's own TTL, it may be 0.
    pub ttl: Option<Duration>,
    pub expires: Option<Duration>,
    /// How long a stream queue keeps a message.
    pub max_age: Option<Duration>,
    pub dead_letter_key: Option<String>,
    /// Whether a message that a full queue refuses is a dead letter too.
    pub dead_letters_refused: bool,
    pub alternate_exchange: Option<String>,
}

/// A policy's place among those of which only one applies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rank {
    pub number: Number,
    /// The policy's name, by which an import recognises a policy whose pattern has changed.
    pub name: Option<String>,
}

impl Rank {
    pub fn level(&self) -> f64 {
        self.number.as_f64().unwrap_or_default()
    }

    /// Orders ranks with the highest first.
    pub fn precedence(&self, other: &Self) -> Ordering {
        other.level().total_cmp(&self.level())
    }
}

impl AmqpScope {
    /// Returns whether the scope covers a queue of this `kind`, or an exchange if `kind` is `None`. The result is
    /// `None` if the name takes too long to match.
    pub fn covers(&self, host: &str, name: &str, kind: Option<QueueKind>) -> Option<bool> {
        let is_target = match (self.target, kind) {
            (Target::Queues(wanted), Some(kind)) => wanted.is_none_or(|wanted| wanted == kind),
            (target, kind) => target == Target::Exchanges && kind.is_none(),
        };
        if is_target && self.host.as_deref().is_none_or(|own| own == host) {
            self.pattern.try_match(name)
        } else {
            Some(false)
        }
    }
}

impl fmt::Display for AmqpScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let target = match self.target {
            Target::Queues(None) => "queues",
            Target::Queues(Some(QueueKind::Classic)) => "classic queues",
            Target::Queues(Some(QueueKind::Quorum)) => "quorum queues",
            Target::Queues(Some(QueueKind::Stream)) => "stream queues",
            Target::Exchanges => "exchanges",
        };
        write!(f, "the {target} {:?}", self.pattern.as_str())?;
        if let Some(host) = &self.host {
            write!(f, " in {host:?}")?;
        }
        f.write_str(if self.is_operator { " (operator)" } else { "" })
    }
}
