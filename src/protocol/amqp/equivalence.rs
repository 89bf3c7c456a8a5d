//! Checks whether a declaration agrees with what exists, and whether it may create something new.

use std::fmt::Display;

use super::fault::{Fault, Named, Outcome, fault};
use crate::address::Filter;
use crate::catalog::{
    Binding, Exchange, ExchangeKind, HashOn, Matching, QUEUE_ARGUMENTS, Queue, Resource, read_arguments, read_timeout,
    read_weight,
};
use crate::config::QueueKind;
use crate::message::amqp::{Table, Value};

fn differs(what: Named<'_>, name: &str, received: impl Display, current: impl Display) -> Fault {
    fault!(PreconditionFailed, "inequivalent arg '{name}' for {what}: received {received} but current is {current}")
}

fn same<T: PartialEq + Display>(what: Named<'_>, name: &str, received: T, current: T) -> Outcome {
    if received == current { Ok(()) } else { Err(differs(what, name, format!("'{received}'"), format!("'{current}'"))) }
}

fn same_argument(what: Named<'_>, name: &str, received: Table<'_>, current: Table<'_>) -> Outcome {
    let in_full = |value: Option<Value<'_>>| {
        value.map_or("none".into(), |value| format!("the value '{value}' of type '{}'", value.type_name()))
    };
    match (received.get(name), current.get(name)) {
        (None, None) => Ok(()),
        (Some(received), Some(current)) if received.is_like(current) => Ok(()),
        (Some(received), Some(current)) if received.type_name() == current.type_name() => {
            Err(differs(what, name, format!("'{received}'"), format!("'{current}'")))
        }
        (received, current) => Err(differs(what, name, in_full(received), in_full(current))),
    }
}

pub fn check_same_exchange(received: &Exchange, current: &Exchange) -> Outcome {
    let what = Named("exchange", &current.resource);
    same(what, "type", received.kind.name(), current.kind.name())?;
    same(what, "durable", received.is_durable, current.is_durable)?;
    same(what, "auto_delete", received.is_auto_delete, current.is_auto_delete)?;
    same(what, "internal", received.is_internal, current.is_internal)?;
    same_argument(what, "alternate-exchange", received.arguments.as_table(), current.arguments.as_table())
}

pub fn check_same_queue(received: &Queue, current: &Queue) -> Outcome {
    let (what, [new, old]) = (Named("queue", &current.resource), [received, current].map(|it| it.arguments.as_table()));
    if received.connection != current.connection {
        return Err(locked(current));
    }
    same(what, "durable", received.is_durable, current.is_durable)?;
    same(what, "auto_delete", received.is_auto_delete, current.is_auto_delete)?;
    QUEUE_ARGUMENTS.iter().try_for_each(|name| same_argument(what, name, new, old))?;
    let [new, old] = [new, old].map(|it| it.get("x-queue-type").map_or("classic".into(), |kind| kind.to_string()));
    same(what, "x-queue-type", new, old)
}

pub fn locked(queue: &Queue) -> Fault {
    fault!(
        ResourceLocked,
        "cannot obtain exclusive access to locked {}. It could be originally declared on another connection or the \
         exclusive property value does not match that of the original declaration.",
        Named("queue", &queue.resource)
    )
}

pub fn check_not_reserved(kind: &str, resource: &Resource) -> Outcome {
    match resource.is_reserved() {
        true => Err(fault!(AccessRefused, "{kind} name '{}' contains reserved prefix 'amq.*'", resource.name)),
        false => Ok(()),
    }
}

/// Checks an argument that names an exchange, which need not exist yet.
fn check_exchange_name(what: Named<'_>, name: &str, value: Option<Value<'_>>) -> Outcome {
    let Some(value) = value else { return Ok(()) };
    if value.text().is_none() {
        return Err(fault!(PreconditionFailed, "invalid type '{}' for arg '{name}' in {what}", value.type_name()));
    }
    match (Resource { host: what.1.host.clone(), name: value.to_string().into() }).is_bridge() {
        true => Err(fault!(PreconditionFailed, "invalid arg '{name}' for {what}: only clients may publish to {value}")),
        false => Ok(()),
    }
}

pub fn kind_named(name: &str) -> Outcome<ExchangeKind> {
    ExchangeKind::named(name.as_bytes()).ok_or_else(|| fault!(PreconditionFailed, "invalid exchange type '{name}'"))
}

/// Checks that neither end of a binding between two exchanges is a bridge.
pub fn check_not_bridges(from: &Resource, to: &Resource) -> Outcome {
    let Some(bridge) = [from, to].into_iter().find(|it| it.is_bridge()) else { return Ok(()) };
    let bridge = Named("exchange", bridge);
    Err(fault!(AccessRefused, "{bridge} cannot be bound to an exchange; bind a queue, or publish to it"))
}

/// Gives what the binding subscribes to, if its source is a bridge.
pub fn check_binding(source: &Exchange, binding: &Binding) -> Outcome<Option<Filter>> {
    let checked = match source.routing_kind() {
        _ if source.resource.is_bridge() => binding.filter().map(Some).map_err(|error| error.to_string()),
        ExchangeKind::Headers => Matching::read(binding.arguments.as_table()).map(|_| None),
        ExchangeKind::ConsistentHash => read_weight(&binding.key).map(|_| None),
        _ => Ok(None),
    };
    checked.map_err(|why| fault!(PreconditionFailed, "{why}"))
}

pub fn check_new_exchange(exchange: &Exchange) -> Outcome {
    check_not_reserved("exchange", &exchange.resource)?;
    if exchange.kind == ExchangeKind::Delayed {
        let invalid = |why: &str| fault!(PreconditionFailed, "Invalid argument, {why}");
        let name =
            exchange.delayed_type().ok_or_else(|| invalid("'x-delayed-type' must be an existing exchange type"))?;
        if kind_named(&String::from_utf8_lossy(name))? == ExchangeKind::Delayed {
            return Err(invalid("'x-delayed-message' can't be used for 'x-delayed-type'"));
        }
    }
    if exchange.routing_kind() == ExchangeKind::ConsistentHash {
        HashOn::read(exchange.arguments.as_table()).map_err(|why| fault!(PreconditionFailed, "{why}"))?;
    }
    check_exchange_name(Named("exchange", &exchange.resource), "alternate-exchange", exchange.alternate())
}

pub fn check_new_queue(queue: &Queue) -> Outcome {
    let (what, arguments) = (Named("queue", &queue.resource), queue.arguments.as_table());
    check_exchange_name(what, "x-dead-letter-exchange", arguments.get("x-dead-letter-exchange"))?;
    let settings = read_timeout(arguments)
        .and_then(|_| read_arguments(arguments))
        .map_err(|(name, why)| fault!(PreconditionFailed, "invalid arg '{name}' for {what}: {why}"))?;
    let properties = [
        ("auto-delete", queue.is_auto_delete),
        ("exclusive-owner", queue.connection.is_some()),
        ("non-durable", !queue.is_durable),
        ("server-named", settings.kind == QueueKind::Stream && queue.resource.is_reserved()),
    ];
    match properties.iter().find(|(_, is_set)| *is_set && settings.kind != QueueKind::Classic) {
        Some((property, _)) => Err(fault!(PreconditionFailed, "invalid property '{property}' for {what}")),
        None => Ok(()),
    }
}
