//! A connection's question to the clerk or to a queue's owner. It has one at a time, and waits for the reply.

use std::mem;
use std::sync::Arc;

use super::clerk::Post;
use super::connection::{Connections, Slot};
use super::placement::ShardId;
use super::subscription::SubscriptionKey;
use super::{Broker, Wait};
use crate::access::{Admission, LoginError};
use crate::message::ConnectionId;
use crate::store::{Durable, DurableName, Exchange, Queue, Refusal};

#[derive(Clone, Copy, Debug)]
pub struct Asker {
    pub home: ShardId,
    pub id: ConnectionId,
}

#[derive(Clone, Debug)]
pub enum Reply {
    Done,
    /// What the request was about has changed meanwhile. Look again, and ask anew.
    Stale,
    /// The durables that it was about, with their counts if it asked for a list.
    Durables(Tallies),
    /// The one of that name, new or not.
    Exchange(Arc<Exchange>),
    Queue {
        queue: Arc<Queue>,
        messages: u64,
        consumers: usize,
    },
    /// So many waiting messages have been removed, or backlogs have taken an operator's.
    Count(u64),
    /// There was no message to fetch.
    Empty,
    /// The authenticator's.
    Admission(Result<Admission, LoginError>),
}

pub type Tallies = Vec<(Arc<Durable>, Tally)>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub waiting: u64,
    pub waiting_bytes: u64,
    pub unsettled: u64,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CatalogError {
    #[error("a durable's name must be 1 to {} bytes, without control characters", DurableName::MAX_BYTES)]
    BadName,
    #[error("durable {0} collects {1}; subscribe with that pattern, or delete it, or choose another name")]
    OtherPattern(String, String),
    #[error("there is no durable {0}; list them with `corecast durables`")]
    NotFound(String),
    #[error("there are {0} durables, the limit; delete some, or raise limits.durables")]
    TooMany(usize),
    #[error("the users, exchanges, queues and bindings are at their limit; delete some, or raise limits.definitions")]
    TooManyDefinitions,
    #[error("the broker's disk is full; consume or delete backlogs, or free some space")]
    DiskFull,
    #[error("the user's rights have changed just now; try again")]
    Revoked,
    #[error("it is the last administrator who can log in; add another first")]
    LastAdministrator,
    /// These two are about an operator's publish.
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("{0}")]
    Closed(String),
    /// These follow the name of an exchange or a queue.
    #[error("in use")]
    InUse,
    #[error("not empty")]
    NotEmpty,
    #[error("in exclusive use")]
    InExclusiveUse,
}

pub type Outcome = Result<Reply, CatalogError>;

/// A connection's request, as its home knows it.
#[derive(Default)]
pub enum Errand {
    #[default]
    None,
    Asked,
    /// A message is on its way to this subscription.
    Fetching(SubscriptionKey),
    Answered(Box<Outcome>),
}

impl Connections {
    pub fn answer_errand(&mut self, slot: Slot, outcome: Outcome) {
        self[slot].errand = Errand::Answered(Box::new(outcome));
        self.wake(slot);
    }

    /// Answers the errand if it is that of a fetch for this subscription.
    #[inline]
    pub fn end_fetch(&mut self, slot: Slot, key: SubscriptionKey, reply: Reply) {
        if matches!(self[slot].errand, Errand::Fetching(fetcher) if fetcher == key) {
            self.answer_errand(slot, Ok(reply));
        }
    }
}

impl Broker {
    /// The reply to the connection's errand, if it has had one.
    pub fn take_reply(&mut self, slot: Slot) -> Result<Option<Outcome>, Wait> {
        match mem::take(&mut self.connections[slot].errand) {
            Errand::None => Ok(None),
            Errand::Answered(outcome) => Ok(Some(*outcome)),
            under_way => {
                self.connections[slot].errand = under_way;
                Err(self.wait(slot))
            }
        }
    }

    pub(super) fn start_errand(&mut self, slot: Slot) -> Asker {
        self.connections.budget.spend_on_subscription(1);
        self.connections[slot].errand = Errand::Asked;
        Asker { home: self.shard, id: self.connections[slot].id }
    }

    pub(super) fn send_reply(&mut self, asker: Option<Asker>, outcome: Outcome) {
        if let Some(Asker { home, id }) = asker {
            self.post(home, Post::Reply(id, outcome));
        }
    }
}
