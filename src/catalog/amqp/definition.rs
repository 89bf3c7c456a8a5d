//! AMQP's exchanges, queues and bindings, as they were declared.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::access::User;
use crate::address::{ChannelSet, Filter, Pattern, SubjectError};
use crate::catalog::durable::DurableId;
use crate::message::amqp::{Table, TableBuilder, Value};
use crate::message::varint::{number, put, put_text, text};
use crate::message::{ConnectionId, Reader};
use crate::placement::{Placement, ShardId};

const EXCHANGE: u8 = 1;
const QUEUE: u8 = 2;
const BINDING: u8 = 3;
const USERS_BINDING: u8 = 4;
/// Only a cluster logs these three.
const TRANSIENT_EXCHANGE: u8 = 5;
const TRANSIENT_QUEUE: u8 = 6;
const EXCLUSIVE_QUEUE: u8 = 7;

/// A name in a virtual host.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct Resource {
    pub host: Arc<str>,
    pub name: Arc<str>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum ExchangeKind {
    #[default]
    Direct,
    Fanout,
    Topic,
    Headers,
    ConsistentHash,
    /// It keeps a message for as long as its header `x-delay` says, and then routes it as another kind would.
    Delayed,
}

impl ExchangeKind {
    pub const ALL: [Self; 6] =
        [Self::Direct, Self::Fanout, Self::Topic, Self::Headers, Self::ConsistentHash, Self::Delayed];

    pub fn named(name: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name().as_bytes() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Direct => "direct",
            Self::Fanout => "fanout",
            Self::Topic => "topic",
            Self::Headers => "headers",
            Self::ConsistentHash => "x-consistent-hash",
            Self::Delayed => "x-delayed-message",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Exchange {
    pub resource: Resource,
    pub kind: ExchangeKind,
    pub is_durable: bool,
    pub is_auto_delete: bool,
    pub is_internal: bool,
    pub arguments: TableBuilder,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Queue {
    pub id: DurableId,
    pub resource: Resource,
    /// An exclusive queue is never durable.
    pub is_durable: bool,
    pub is_auto_delete: bool,
    /// The connection that an exclusive queue belongs to.
    pub connection: Option<ConnectionId>,
    pub arguments: TableBuilder,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub enum Destination {
    Queue(DurableId),
    Exchange(Resource),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct Binding {
    pub source: Resource,
    pub destination: Destination,
    pub key: Box<str>,
    /// The arguments are in the order of their names.
    pub arguments: TableBuilder,
    /// A binding from a bridge depends on this user's read list, or on guest's if there is none.
    pub user: Option<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Definition {
    Exchange(Arc<Exchange>),
    Queue(Arc<Queue>),
    Binding(Arc<Binding>),
}

impl Definition {
    /// The most that it takes in a record.
    pub fn size(&self) -> usize {
        let (resource, arguments, more) = match self {
            Self::Exchange(exchange) => (&exchange.resource, &exchange.arguments, 0),
            Self::Queue(queue) => (&queue.resource, &queue.arguments, 0),
            Self::Binding(binding) => {
                let name = if let Destination::Exchange(it) = &binding.destination { it.name.len() } else { 0 };
                let user = binding.user.as_deref().map_or(0, str::len);
                (&binding.source, &binding.arguments, binding.key.len() + name + user)
            }
        };
        48 + resource.host.len() + resource.name.len() + arguments.as_table().as_bytes().len() + more
    }

    /// What it counts for against the limit. Each word of a key may be a node in memory, and matching may come back to
    /// one behind `#` for every word of a message's key.
    pub fn weight(&self) -> usize {
        let Self::Binding(binding) = self else { return self.size() };
        let words = || binding.key.split('.');
        self.size() + 64 * words().count() + 1024 * words().skip_while(|&word| word != "#").skip(1).count()
    }

    /// Appends a stored definition, as `docs/storage.md` specifies it.
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        let mut start = |kind, resource: &Resource| {
            out.push(kind);
            put_text(out, &resource.host);
            put_text(out, &resource.name);
        };
        let arguments = match self {
            Self::Exchange(exchange) => {
                start(if exchange.is_durable { EXCHANGE } else { TRANSIENT_EXCHANGE }, &exchange.resource);
                out.extend([exchange.kind as u8, exchange.is_auto_delete.into(), exchange.is_internal.into()]);
                &exchange.arguments
            }
            Self::Queue(queue) => {
                let kind = if queue.is_durable {
                    QUEUE
                } else {
                    queue.connection.map_or(TRANSIENT_QUEUE, |_| EXCLUSIVE_QUEUE)
                };
                start(kind, &queue.resource);
                put(out, queue.id.0);
                out.push(queue.is_auto_delete.into());
                queue.connection.iter().for_each(|connection| out.extend(connection.0.to_le_bytes()));
                &queue.arguments
            }
            Self::Binding(binding) => {
                start(if binding.user.is_some() { USERS_BINDING } else { BINDING }, &binding.source);
                binding.user.iter().for_each(|user| put_text(out, user));
                match &binding.destination {
                    Destination::Queue(id) => put(out, id.0),
                    Destination::Exchange(exchange) => {
                        put(out, 0);
                        put_text(out, &exchange.name);
                    }
                }
                put_text(out, &binding.key);
                &binding.arguments
            }
        };
        out.extend_from_slice(arguments.as_table().as_bytes());
    }

    pub(crate) fn decode(reader: &mut Reader<'_>) -> Option<Self> {
        let (kind, resource) = (reader.u8()?, Resource { host: text(reader)?.into(), name: text(reader)?.into() });
        let arguments = |reader: &Reader<'_>| Table::parse(reader.rest()).ok().map(TableBuilder::from);
        Some(match kind {
            EXCHANGE | TRANSIENT_EXCHANGE => Self::Exchange(Arc::new(Exchange {
                resource,
                kind: *ExchangeKind::ALL.get(usize::from(reader.u8()?))?,
                is_durable: kind == EXCHANGE,
                is_auto_delete: reader.u8()? != 0,
                is_internal: reader.u8()? != 0,
                arguments: arguments(reader)?,
            })),
            QUEUE | TRANSIENT_QUEUE | EXCLUSIVE_QUEUE => Self::Queue(Arc::new(Queue {
                id: DurableId(number(reader)?),
                resource,
                is_durable: kind == QUEUE,
                is_auto_delete: reader.u8()? != 0,
                connection: if kind == EXCLUSIVE_QUEUE { Some(ConnectionId(reader.u64()?)) } else { None },
                arguments: arguments(reader)?,
            })),
            BINDING | USERS_BINDING => Self::Binding(Arc::new(Binding {
                user: if kind == BINDING { None } else { Some(text(reader)?.into()) },
                destination: match number(reader)? {
                    0 => Destination::Exchange(Resource { host: resource.host.clone(), name: text(reader)?.into() }),
                    id => Destination::Queue(DurableId(id)),
                },
                source: resource,
                key: text(reader)?.into(),
                arguments: arguments(reader)?,
            })),
            _ => return None,
        })
    }
}

impl Exchange {
    /// The two exchanges of the virtual host `/` that lead to subjects and channels.
    pub const SUBJECTS: &str = "amq.subjects";
    pub const CHANNELS: &str = "amq.channels";

    /// Gives the argument that says where it sends what it cannot route.
    pub fn alternate(&self) -> Option<Value<'_>> {
        self.arguments.as_table().get("alternate-exchange")
    }

    /// Gives the name of the kind that it routes as, if it is a delayed exchange.
    pub fn delayed_type(&self) -> Option<&[u8]> {
        self.arguments.as_table().get("x-delayed-type")?.bytes()
    }

    /// Gives the kind that says what its bindings mean, which a delayed exchange has in an argument.
    pub fn routing_kind(&self) -> ExchangeKind {
        match self.kind {
            ExchangeKind::Delayed => self.delayed_type().and_then(ExchangeKind::named).unwrap_or_default(),
            kind => kind,
        }
    }

    /// Gives the exchanges that a virtual host always has, beside the default exchange.
    pub fn built_in(host: &Arc<str>) -> impl Iterator<Item = Arc<Self>> {
        use ExchangeKind::*;
        let usual = [("amq.direct", Direct), ("amq.fanout", Fanout), ("amq.topic", Topic), ("amq.headers", Headers)];
        let bridges = [(Self::SUBJECTS, Topic), (Self::CHANNELS, Topic)].into_iter().filter(|_| &**host == "/");
        usual.into_iter().chain([("amq.match", Headers)]).chain(bridges).map(|(name, kind)| {
            let resource = Resource { host: host.clone(), name: name.into() };
            Arc::new(Self { resource, kind, is_durable: true, ..Self::default() })
        })
    }
}

impl Binding {
    /// Gives what a binding from a bridge subscribes to.
    pub fn filter(&self) -> Result<Filter, Box<dyn std::error::Error>> {
        Ok(match (&*self.source.name, &*self.key) {
            (Exchange::CHANNELS, "#") => "0x01-0xff".parse::<ChannelSet>()?.into(),
            (Exchange::CHANNELS, set) => set.parse::<ChannelSet>()?.into(),
            (_, key) => Self::subjects(key)?.into(),
        })
    }

    /// Reads a key as a pattern of subjects. As in any topic exchange, a key without wildcards is exact.
    pub fn subjects(key: &str) -> Result<Pattern, SubjectError> {
        if key == "*" { Ok(Pattern::trusted("*")) } else { Pattern::exact(key) }
    }

    /// Gives the user who made a binding from a bridge.
    pub fn maker(&self) -> &str {
        self.user.as_deref().unwrap_or(User::GUEST)
    }

    /// Whether the two differ at most in their users.
    pub fn is_like(&self, Self { source, destination, key, arguments, .. }: &Self) -> bool {
        (&self.source, &self.destination, &self.key, &self.arguments) == (source, destination, key, arguments)
    }
}

impl Resource {
    /// Consuming from this makes an exclusive queue whose name starts so, and `reply_to` then stands for that.
    pub const REPLY_TO: &str = "amq.rabbitmq.reply-to";

    /// Names the queue of this name for an operator.
    pub fn describe_queue(&self) -> String {
        format!("AMQP queue {:?} in {:?}", self.name, self.host)
    }

    /// Gives the shard that owns the queue of this name.
    pub fn owner(&self, placement: &Placement) -> ShardId {
        placement.owner_of_queue(&self.host, &self.name)
    }

    /// Whether it names a queue that was made for direct reply-to.
    pub fn is_for_replies(&self) -> bool {
        self.name.strip_prefix(Self::REPLY_TO).is_some_and(|rest| rest.starts_with('.'))
    }

    /// Whether no client may make or delete an exchange or a queue of this name.
    pub fn is_reserved(&self) -> bool {
        self.name.starts_with("amq.")
    }

    pub fn is_bridge(&self) -> bool {
        &*self.host == "/" && [Exchange::SUBJECTS, Exchange::CHANNELS].contains(&&*self.name)
    }
}
