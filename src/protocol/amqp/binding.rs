//! Handles the methods that bind and unbind queues and exchanges. Each asks the controller, and `dispatch` answers the
//! client once that is done.

use std::sync::Arc;

use super::call::ChannelCall;
use super::equivalence::{check_binding, check_not_bridges};
use super::fault::{Outcome, fault};
use crate::access::{Right, User};
use crate::catalog::{Binding, Definition, Destination, Exchange, Reply, Request, Resource};
use crate::message::amqp::Table;
use crate::wire::amqp::methods::{ExchangeBind, ExchangeUnbind, QueueBind, QueueUnbind, QueueUnbindOk};

pub fn bind_exchange(on: &mut ChannelCall<'_, '_>, bind: ExchangeBind<'_>) -> Outcome {
    let (from, to) = exchanges(on, bind.source, bind.destination, bind.routing_key)?;
    let (source, _) = (on.existing_exchange(&from)?, on.existing_exchange(&to)?);
    check_not_bridges(&from, &to)?;
    add(on, &source, binding(from, Destination::Exchange(to), bind.routing_key, bind.arguments))
}

pub fn unbind_exchange(on: &mut ChannelCall<'_, '_>, unbind: ExchangeUnbind<'_>) -> Outcome {
    let (from, to) = exchanges(on, unbind.source, unbind.destination, unbind.routing_key)?;
    remove(on, binding(from, Destination::Exchange(to), unbind.routing_key, unbind.arguments))
}

pub fn bind_queue(on: &mut ChannelCall<'_, '_>, bind: QueueBind<'_>) -> Outcome {
    let (from, key) = source_and_key(on, bind.exchange, bind.queue, bind.routing_key)?;
    let source = on.existing_exchange(&from)?;
    let queue = on.usable_queue(bind.queue, Right::Write)?;
    add(on, &source, binding(from, Destination::Queue(queue.id), &key, bind.arguments))
}

pub fn unbind_queue(on: &mut ChannelCall<'_, '_>, unbind: QueueUnbind<'_>) -> Outcome {
    let (from, key) = source_and_key(on, unbind.exchange, unbind.queue, unbind.routing_key)?;
    let Ok(queue) = on.existing_queue(&on.queue_named(unbind.queue)?) else { return on.reply(false, QueueUnbindOk {}) };
    let binding = binding(from, Destination::Queue(queue.id), &key, unbind.arguments);
    if on.call.broker.catalog().topology().bindings_like(&binding).next().is_some() {
        on.check_access(&queue)?;
    }
    remove(on, binding)
}

fn binding(source: Resource, destination: Destination, key: &str, arguments: Table<'_>) -> Binding {
    let arguments = arguments.sorted_fields().into_iter().collect();
    Binding { source, destination, key: key.into(), arguments, user: None }
}

fn add(on: &mut ChannelCall<'_, '_>, source: &Exchange, mut binding: Binding) -> Outcome {
    // A binding to a bridge belongs to its user, who must have the right to read all that the key matches.
    if let Some(filter) = check_binding(source, &binding)? {
        on.call.broker.check_read(&filter, true).map_err(|forbidden| fault!(AccessRefused, "{forbidden}"))?;
        binding.user = Some(on.call.broker.user().name.clone()).filter(|name| &**name != User::GUEST);
    }
    on.define(Definition::Binding(Arc::new(binding)))
}

fn remove(on: &mut ChannelCall<'_, '_>, binding: Binding) -> Outcome {
    on.ask_controller(Request::Undefine(Definition::Binding(Arc::new(binding)), Reply::Done))
}

/// Gives two exchanges, if the user may bind and unbind them with this key.
fn exchanges(on: &mut ChannelCall<'_, '_>, from: &str, to: &str, key: &str) -> Outcome<(Resource, Resource)> {
    let (from, to) = (on.exchange_named(from)?, on.exchange_named(to)?);
    on.require(Right::Write, "exchange", &*to.name)?;
    on.require(Right::Read, "exchange", &*from.name)?;
    on.require_key(Right::Read, &from.name, key).map(|()| (from, to))
}

/// Gives an exchange and a key, if the user may bind and unbind the queue with them.
fn source_and_key(on: &mut ChannelCall<'_, '_>, from: &str, queue: &str, key: &str) -> Outcome<(Resource, Arc<str>)> {
    let (name, from) = (on.queue_named(queue)?.name, on.exchange_named(from)?);
    on.require(Right::Write, "queue", &*name)?;
    // For a bridge, the read list is checked later instead.
    if !from.is_bridge() {
        on.require(Right::Read, "exchange", &*from.name)?;
    }
    // With no queue named, an empty key is the name of the last one declared.
    let key = if queue.is_empty() && key.is_empty() { name } else { key.into() };
    on.require_key(Right::Read, &from.name, &*key).map(|()| (from, key))
}
