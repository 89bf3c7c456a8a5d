//! Exchanges, queues and bindings as both file formats write them, which is as RabbitMQ does. Reading one runs the
//! checks of a client's declaration; storing it is left to the import.

use std::fmt::{self, Display};
use std::sync::{Arc, LazyLock};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::arguments::Arguments;
use super::{MAX_NAME_BYTES, named, named_in};
use crate::access::User;
use crate::catalog::{Binding, Destination, DurableId, Exchange, Queue, Resource};
use crate::protocol::amqp::equivalence::{
    check_binding, check_new_exchange, check_new_queue, check_not_bridges, check_not_reserved, kind_named,
};

/// Returns the value of `durable` for an entry that leaves it out.
pub fn durable() -> bool {
    true
}

/// Returns `/`, the virtual host of an entry that names none. All such entries share one allocation.
pub fn default_host() -> Arc<str> {
    static HOST: LazyLock<Arc<str>> = LazyLock::new(|| "/".into());
    HOST.clone()
}

/// Tells an entry that names no virtual host from one that names `/`, which has an allocation of its own.
pub fn is_host_omitted(host: &Arc<str>) -> bool {
    Arc::ptr_eq(host, &default_host())
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct ExchangeEntry {
    #[serde(default = "default_host")]
    #[schema(default = "/")]
    pub vhost: Arc<str>,
    pub name: Arc<str>,
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(default = "durable")]
    #[schema(default = true)]
    pub durable: bool,
    #[serde(default)]
    #[schema(default = false)]
    pub auto_delete: bool,
    #[serde(default)]
    #[schema(default = false)]
    pub internal: bool,
    #[serde(default)]
    pub arguments: Arguments,
}

/// A queue. RabbitMQ's exports also give its `type`, but like RabbitMQ, an import goes only by the argument
/// `x-queue-type`.
#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct QueueEntry {
    #[serde(default = "default_host")]
    #[schema(default = "/")]
    pub vhost: Arc<str>,
    pub name: Arc<str>,
    #[serde(default = "durable")]
    #[schema(default = true)]
    pub durable: bool,
    #[serde(default)]
    #[schema(default = false)]
    pub auto_delete: bool,
    #[serde(default)]
    pub arguments: Arguments,
}

#[derive(Debug, Deserialize, Serialize, ToSchema)]
pub struct BindingEntry {
    #[serde(default = "default_host")]
    #[schema(default = "/")]
    pub vhost: Arc<str>,
    pub source: Arc<str>,
    pub destination: Arc<str>,
    pub destination_type: End,
    #[serde(default)]
    pub routing_key: Box<str>,
    #[serde(default)]
    pub arguments: Arguments,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<Arc<str>>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = DestinationType)]
pub enum End {
    Queue,
    Exchange,
}

/// Checks that a client could use the name, and pairs it with its virtual host.
fn resource(host: &Arc<str>, name: &Arc<str>) -> Result<Resource, &'static str> {
    let is_usable = (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(['\r', '\n']);
    let resource = is_usable.then(|| Resource { host: host.clone(), name: name.clone() });
    resource.ok_or("a name must have 1 to 255 bytes, and no line break; rename it")
}

impl ExchangeEntry {
    pub fn of(exchange: &Exchange) -> Self {
        Self {
            vhost: exchange.resource.host.clone(),
            name: exchange.resource.name.clone(),
            kind: exchange.kind.name().into(),
            durable: exchange.is_durable,
            auto_delete: exchange.is_auto_delete,
            internal: exchange.is_internal,
            arguments: (&exchange.arguments).into(),
        }
    }

    pub fn read(&self) -> Result<Exchange, String> {
        let exchange = Exchange {
            resource: resource(&self.vhost, &self.name)?,
            kind: kind_named(&self.kind).map_err(|it| {
                String::from(it) + "; use direct, fanout, topic, headers, x-consistent-hash or x-delayed-message"
            })?,
            is_durable: self.durable,
            is_auto_delete: self.auto_delete,
            is_internal: self.internal,
            arguments: self.arguments.to_table()?,
        };
        if !Exchange::built_in(&self.vhost).any(|built_in| built_in.resource == exchange.resource) {
            check_new_exchange(&exchange)?;
        }
        Ok(exchange)
    }
}

impl QueueEntry {
    pub fn of(queue: &Queue) -> Self {
        Self {
            vhost: queue.resource.host.clone(),
            name: queue.resource.name.clone(),
            durable: queue.is_durable,
            auto_delete: queue.is_auto_delete,
            arguments: (&queue.arguments).into(),
        }
    }

    pub fn read(&self) -> Result<Queue, String> {
        const TYPE: &str = "x-queue-type";
        let mut arguments = self.arguments.clone();
        // Some releases of RabbitMQ write this for a queue that was declared with none.
        arguments.0.retain(|name, value| name != TYPE || value != "undefined");
        let queue = Queue {
            id: DurableId(0),
            resource: resource(&self.vhost, &self.name)?,
            is_durable: self.durable,
            is_auto_delete: self.auto_delete,
            connection: None,
            arguments: arguments.to_table()?,
        };
        // A queue that the broker has named may be durable, and so be in an export.
        if !self.name.starts_with("amq.gen-") {
            check_not_reserved("queue", &queue.resource)?;
        }
        check_new_queue(&queue)?;
        Ok(queue)
    }
}

impl BindingEntry {
    /// Makes the entry for a binding. `queue_name` is called only for a binding to a queue, and if it finds none there
    /// is no entry.
    pub fn of(binding: &Binding, queue_name: impl FnOnce(DurableId) -> Option<Arc<str>>) -> Option<Self> {
        let (destination, destination_type) = match &binding.destination {
            Destination::Queue(id) => (queue_name(*id)?, End::Queue),
            Destination::Exchange(exchange) => (exchange.name.clone(), End::Exchange),
        };
        Some(Self {
            vhost: binding.source.host.clone(),
            source: binding.source.name.clone(),
            destination,
            destination_type,
            routing_key: binding.key.clone(),
            arguments: (&binding.arguments).into(),
            user: binding.user.clone(),
        })
    }

    /// Checks the entry, and makes its binding. `exchange` and `queue` look up the binding's ends in the broker.
    pub fn read(
        &self,
        exchange: impl Fn(&Resource) -> Option<Arc<Exchange>>,
        queue: impl Fn(&Resource) -> Option<DurableId>,
    ) -> Result<Binding, String> {
        let (from, to) = (resource(&self.vhost, &self.source)?, resource(&self.vhost, &self.destination)?);
        let missing =
            |kind, end: &Resource| format!("there is no {}; declare it, and import again", named(kind, &end.name));
        let source = exchange(&from).ok_or_else(|| missing("exchange", &from))?;
        let destination = match self.destination_type {
            End::Queue => Destination::Queue(queue(&to).ok_or_else(|| missing("queue", &to))?),
            End::Exchange => {
                exchange(&to).ok_or_else(|| missing("exchange", &to))?;
                check_not_bridges(&from, &to)?;
                Destination::Exchange(to)
            }
        };
        if self.routing_key.len() > MAX_NAME_BYTES {
            return Err("its key has more than 255 bytes; shorten it".into());
        }
        match self.user.as_deref() {
            Some(_) if !from.is_bridge() => return Err("only a binding to a bridge has a user; leave it out".into()),
            None | Some(User::ANONYMOUS | User::ADMINISTRATORS) => {}
            Some(name) => User::check_name(name)?,
        }
        let (key, user) = (self.routing_key.clone(), self.user.clone().filter(|name| &**name != User::GUEST));
        let binding = Binding { source: from, destination, key, arguments: self.arguments.to_table()?, user };
        check_binding(&source, &binding)?;
        Ok(binding)
    }
}

impl Display for ExchangeEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&named_in("exchange", &self.name, &self.vhost))
    }
}

impl Display for QueueEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&named_in("queue", &self.name, &self.vhost))
    }
}

impl Display for BindingEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (key, from) = (named("binding", &self.routing_key), named("from", &self.source));
        write!(f, "{key} {from} {}", named_in("to", &self.destination, &self.vhost))
    }
}
