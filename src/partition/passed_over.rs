//! Explains why a subject's queue messages wait although the subject has subscribers.

use super::engine::Engine;
use super::store::BacklogKey;
use crate::routing::{Routing, Takes};

/// Why the subscribers that match a queue take none of its waiting messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum PassedOver {
    CannotAcknowledge,
    NotAsked,
}

impl PassedOver {
    pub fn cause(self) -> &'static str {
        match self {
            Self::CannotAcknowledge => "its subscribers cannot acknowledge them",
            Self::NotAsked => "its subscribers have patterns that start with a wildcard",
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::CannotAcknowledge => {
                "Start a worker that acknowledges, or set auto_ack = true in the subject's policy to let NATS clients take them."
            }
            Self::NotAsked => "Start a worker whose pattern begins with a word, or one that asks with --take-queue.",
        }
    }
}

/// Counts the subscriptions that may take what waits in a backlog. If there are only others, says why those may not.
pub fn count_consumers(engine: &Engine, routing: &mut Routing, key: BacklogKey) -> (usize, Option<PassedOver>) {
    let (backlog, state) = (&engine.store.backlogs[key], &engine.states[key]);
    let Some(subject) = backlog.subject() else { return (state.consumer_count(), None) };
    let matched = routing.matches(subject.into());
    let [all, transient, only_with_auto_ack, nothing] =
        [Takes::All, Takes::Transient, Takes::OnlyWithAutoAck, Takes::Nothing].map(|takes| matched.count(takes));
    let able = match state.config.rules.auto_ack {
        Some(true) => all + transient + only_with_auto_ack,
        _ if backlog.has_persistent_waiting() => all,
        _ => all + transient,
    };
    let why = (transient + only_with_auto_ack > 0).then_some(PassedOver::CannotAcknowledge);
    (able, why.or((nothing > 0).then_some(PassedOver::NotAsked)).filter(|_| able == 0 && backlog.ready() > 0))
}
