//! Explaining why a subject's queue messages wait although the subject has subscribers.

use tracing::warn;

use super::Broker;
use super::interest::Takes;
use crate::address::Subject;
use crate::store::{BacklogKey, Purpose};

/// Why the subscribers that match a queue take none of its waiting messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
                "Start a native or AMQP worker, or set auto_ack = true in the subject's policy to let NATS clients take them."
            }
            Self::NotAsked => "Start a worker whose pattern begins with a word, or one that asks with --take-queue.",
        }
    }
}

impl Broker {
    /// How many subscriptions may take what waits in a subject's queue, and if there are only others, why those may not.
    pub(super) fn queue_consumers(&mut self, key: BacklogKey) -> (usize, Option<PassedOver>) {
        let backlog = &self.store.backlogs[key.index()];
        let Purpose::Queue(subject) = &backlog.purpose else { return (0, None) };
        let matched = self.audiences.of(Subject::trusted(subject).into());
        let [all, transient, only_with_auto_ack, nothing] =
            [Takes::All, Takes::Transient, Takes::OnlyWithAutoAck, Takes::Nothing].map(|takes| matched.takers(takes));
        let able = if self.flows[key].rules.auto_ack == Some(true) {
            all + transient + only_with_auto_ack
        } else if backlog.has_persistent_waiting() {
            all
        } else {
            all + transient
        };
        let why = if transient + only_with_auto_ack > 0 {
            Some(PassedOver::CannotAcknowledge)
        } else {
            (nothing > 0).then_some(PassedOver::NotAsked)
        };
        (able, why.filter(|_| able == 0 && backlog.waiting > 0))
    }

    #[cold]
    pub(super) fn warn_of_waiting_jobs(&mut self, key: BacklogKey) {
        if let (_, Some(why)) = self.queue_consumers(key)
            && self.flows.may_warn(key, self.now)
            && let Purpose::Queue(subject) = &self.store.backlogs[key.index()].purpose
        {
            let subject = Subject::trusted(subject).as_str();
            warn!("messages wait in the queue of {subject:?}, because {}. {}", why.cause(), why.remedy());
        }
    }
}
