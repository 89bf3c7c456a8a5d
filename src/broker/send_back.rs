//! Where a dead letter came from, and the message that it was there.

use std::fmt;
use std::sync::Arc;

use super::dead_letter::own_headers;
use super::{Broker, Operator, Reply};
use crate::address::{Filter, Subject};
use crate::message::amqp::Envelope;
use crate::message::{Draft, Message, Notes};
use crate::store::{Durable, DurableName, Resource};

/// A backlog by its name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The queue of its subject.
    Subject(Box<str>),
    Durable(DurableName),
    Amqp(Resource),
}

impl Origin {
    /// Replaces `out` with the message as it was. `host` is that of the AMQP queue that it is in, if it is in one.
    ///
    /// It goes by the broker's notes, so a message that only has a dead letter's headers has no origin.
    pub fn of(letter: Message<'_>, host: Option<&Arc<str>>, out: &mut Vec<u8>) -> Option<Self> {
        let Notes { source, durable, bcc, .. } = Notes::of(letter);
        let source = source?;
        if let Some(host) = host {
            // The broker wrote the whole `x-death` of a message that has a source.
            let envelope = Envelope::of(letter);
            let death = envelope.properties.headers().get("x-death")?.items().next()?.table()?;
            let (exchange, routing_key) =
                (death.get("exchange")?.text()?, death.get("routing-keys")?.items().next()?.text()?);
            Envelope { exchange, routing_key, ..envelope }.encode(&[], out);
            Notes { bcc, ..Notes::default() }.finish(letter.payload(), out);
            return Some(Self::Amqp(Resource { host: host.clone(), name: source.into() }));
        }
        let (address, headers) = (Subject::trusted(source.as_bytes()).into(), own_headers(letter));
        let choices = letter.choices().with_queue(durable.is_none());
        out.clear();
        Draft { address, choices, headers: headers.as_ref(), ..letter.draft() }.encode(out);
        Some(match durable {
            Some((user, name)) => Self::Durable(DurableName::new(user, name)),
            None => Self::Subject(source.into()),
        })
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
