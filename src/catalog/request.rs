//! What connections and operators ask of the catalog's controller or of a queue's owner, and what they get back.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::amqp::{Binding, Definition, Exchange, Queue, Resource};
use super::durable::{Durable, DurableName};
use super::roster::Roster;
use super::setting::{Setting, SettingName};
use super::stream::{Action, Stream, StreamConfig, StreamError, StreamReply};
use crate::access::User;
use crate::address::Pattern;
use crate::message::ConnectionId;
use crate::message::stored::Refusal;
use crate::placement::ShardId;
use crate::time::Timestamp;

/// Where a response goes. An operator's request has an ID that no connection has.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Requester {
    pub home: ShardId,
    pub id: ConnectionId,
    pub is_operator: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Request {
    /// Makes a durable, unless it is there.
    Open(DurableName, Pattern),
    Delete(DurableName),
    /// Lists a user's durables with their counts.
    List(Box<str>),
    /// Makes a definition, unless there is one of its name. The controller gives a queue its ID.
    Define(Definition),
    /// Removes a binding, or a queue that its owner has closed, and gives this reply.
    Undefine(Definition, Reply),
    DeleteExchange {
        resource: Resource,
        if_unused: bool,
    },
    /// Deletes a connection's exclusive queues.
    Release(ConnectionId),
    /// Removes just these definitions, and not other users' bindings that are like them.
    Remove(Vec<Definition>),
    /// Gives the administrators a binding like this one, or removes this one once they have that.
    HandOver(Arc<Binding>),
    /// Adds a setting, or replaces the one of its name.
    Set(Setting),
    /// Removes a setting, if it is there. A user's durables and bindings to subjects go with the user.
    Unset(SettingName),
    /// Completes and checks a stream's settings and the user's rights to them, and then makes or changes the stream.
    SetStream {
        user: Arc<User>,
        config: Box<StreamConfig>,
        action: Action,
        now: Timestamp,
    },
    DeleteStream {
        user: Arc<User>,
        name: Arc<str>,
    },
    /// Replaces a cluster's roster, if this one's version is the next. Otherwise the reply is [`Reply::Stale`].
    SetRoster(Arc<Roster>),
}

pub type Response = Result<Reply, CatalogError>;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Reply {
    Done,
    /// What the request was about has changed meanwhile, so the requester must look again and ask anew.
    Stale,
    /// The durables that the request was about. Only a list has their counts.
    Durables(Tallies),
    /// The exchange of that name, whether it is new or not.
    Exchange(Arc<Exchange>),
    Queue {
        queue: Arc<Queue>,
        messages: u64,
        consumers: usize,
    },
    /// How many waiting messages were removed, or how many backlogs took an operator's message.
    Count(u64),
    /// There was no message to fetch.
    Empty,
    /// The stream of that name, whether it is new or not.
    Stream(Arc<Stream>),
    /// What a stream's owner has answered.
    OfStream(StreamReply),
}

pub type Tallies = Vec<(Arc<Durable>, Tally)>;

/// The counts of a durable's messages.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Tally {
    pub waiting: u64,
    pub waiting_bytes: u64,
    pub unsettled: u64,
}

impl Tally {
    pub fn plus(self, other: Self) -> Self {
        let (waiting, unsettled) = (self.waiting + other.waiting, self.unsettled + other.unsettled);
        Self { waiting, waiting_bytes: self.waiting_bytes + other.waiting_bytes, unsettled }
    }
}

#[derive(Debug, PartialEq, Eq, Deserialize, Serialize, thiserror::Error)]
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
    #[error(transparent)]
    Stream(#[from] StreamError),
    /// This and the next are about an operator's publish.
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("{0}")]
    Closed(String),
    /// The texts of this and the rest follow the name of an exchange or a queue.
    #[error("in use")]
    InUse,
    #[error("not empty")]
    NotEmpty,
    #[error("in exclusive use")]
    InExclusiveUse,
}
