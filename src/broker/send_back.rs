//! Where a dead letter came from, and the message that it was there.

use std::fmt;
use std::sync::Arc;

use super::dead_letter::{DURABLE, PREFIX, SUBJECT, USER};
use super::{Broker, Operator, Reply};
use crate::access::User;
use crate::address::{Filter, Subject};
use crate::message::amqp::{Envelope, Value};
use crate::message::{Draft, Headers, Message};
use crate::store::{Durable, DurableName, Resource};

/// A backlog by its name, as a dead letter's headers have it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The queue of its subject.
    Subject(Box<str>),
    Durable(DurableName),
    Amqp(Resource),
}

impl Origin {
    /// Replaces `out` with the message as it was. `host` is that of the AMQP queue that it is in, if it is in one.
    pub fn of(letter: Message<'_>, host: Option<&Arc<str>>, out: &mut Vec<u8>) -> Option<Self> {
        let text = |bytes| str::from_utf8(bytes).ok();
        if let Some(host) = host {
            let envelope = Envelope::of(letter);
            let death = envelope.properties.headers().get("x-death")?.items().next()?.table()?;
            let name = |value: Option<Value<'_>>| value?.text().filter(|it| it.len() <= 255).map(<[u8]>::to_vec);
            let (exchange, key) = (name(death.get("exchange"))?, name(death.get("routing-keys")?.items().next())?);
            Envelope { exchange: &exchange, routing_key: &key, ..envelope }.encode(letter.payload(), out);
            return Some(Self::Amqp(Resource { host: host.clone(), name: text(death.get("queue")?.text()?)?.into() }));
        }
        let (all, mut own) = (letter.headers(), Headers::new());
        let (subject, durable) = (Subject::new(all.get(SUBJECT)?).ok()?, all.get(DURABLE).and_then(text));
        all.iter()
            .filter(|(name, _)| !name.starts_with(PREFIX))
            .try_for_each(|(name, it)| own.append(name, it))
            .ok()?;
        let choices = letter.choices().with_queue(durable.is_none());
        out.clear();
        Draft { address: subject.into(), choices, headers: own.as_ref(), ..letter.draft() }.encode(out);
        let user = all.get(USER).and_then(text).unwrap_or(User::GUEST);
        Some(durable.map_or(Self::Subject(subject.as_str().into()), |name| Self::Durable(DurableName::new(user, name))))
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Subject(subject) => write!(f, "the queue of {subject:?}"),
            Self::Durable(DurableName { user, name }) => write!(f, "durable {name:?} of user {user:?}"),
            Self::Amqp(Resource { host, name }) => write!(f, "AMQP queue {name:?} in {host:?}"),
        }
    }
}

impl Broker {
    /// Puts a message in its origin's backlog and in no other. The reply counts none if that is gone.
    pub fn send_back(&mut self, origin: &Origin, message: Message<'_>, operator: Operator) {
        let catalog = &self.store.catalog;
        let collects = |durable: &&Arc<Durable>| Filter::from(durable.pattern.clone()).matches(message.address());
        let only = match origin {
            Origin::Subject(_) => return self.publish_as_operator(message, None, operator),
            Origin::Durable(name) => catalog.find(name).filter(collects).map(|durable| durable.id),
            Origin::Amqp(resource) => catalog.topology.find_queue(resource).map(|queue| queue.id),
        };
        if only.is_some() { self.publish_as_operator(message, only, operator) } else { operator(Ok(Reply::Count(0))) }
    }
}
