//! Handles the methods that declare and delete exchanges, and that bind and unbind queues and exchanges.

use std::sync::Arc;

use super::call::ChannelCall;
use super::equivalence::{check_binding, check_new_exchange, check_not_bridges, check_same_exchange, kind_named};
use super::fault::{Fault, Named, fault};
use crate::access::{Right, User};
use crate::address::Filter;
use crate::catalog::Response;

use crate::catalog::{Binding, Definition, Destination, Exchange, Resource};
use crate::catalog::{CatalogError, Reply, Request};
use crate::message::amqp::Table;
use crate::wire::amqp::methods::*;

/// Says whether the controller has carried out the request. If not, the request has yet to be made.
fn is_done(response: Option<Response>) -> Result<bool, Fault> {
    response.transpose().map(|reply| reply.is_some()).map_err(|error| fault!(PreconditionFailed, "{error}"))
}

fn binding(source: Resource, destination: Destination, key: &str, arguments: Table<'_>) -> Arc<Binding> {
    Arc::new(Binding {
        source,
        destination,
        key: key.into(),
        arguments: arguments.sorted_fields().into_iter().collect(),
        user: None,
    })
}

fn exchange_named(on: &ChannelCall<'_, '_>, name: &str) -> Result<Resource, Fault> {
    let resource = on.resource(name);
    if resource.name.is_empty() {
        Err(fault!(AccessRefused, "operation not permitted on the default exchange"))
    } else {
        Ok(resource)
    }
}

fn existing(on: &ChannelCall<'_, '_>, resource: &Resource) -> Result<Arc<Exchange>, Fault> {
    let exchange = on.call.broker.catalog().topology().exchange(resource);
    exchange.ok_or_else(|| fault!(NotFound, "no {}", Named("exchange", resource)))
}

pub fn declare_exchange(
    on: &mut ChannelCall<'_, '_>,
    declare: &ExchangeDeclare<'_>,
    response: Option<Response>,
) -> Result<(), Fault> {
    let ExchangeDeclare { exchange: name, kind, passive, durable, auto_delete, internal, no_wait, arguments, .. } =
        *declare;
    let resource = exchange_named(on, name)?;
    if passive {
        // A bridge is governed by the user's read and write lists, so it needs no right to the exchange.
        if !resource.is_bridge() {
            on.require_any("exchange", &resource.name)?;
        }
        return existing(on, &resource).and_then(|_| on.reply(no_wait, ExchangeDeclareOk {}));
    }
    on.require(Right::Configure, "exchange", &*resource.name)?;
    let exchange = Exchange {
        resource,
        kind: kind_named(kind)?,
        is_durable: durable,
        is_auto_delete: auto_delete,
        is_internal: internal,
        arguments: arguments.into(),
    };
    let may_make = on.require_forwarding("exchange", &exchange.resource.name, exchange.alternate());
    let current = match (response, may_make.and_then(|()| check_new_exchange(&exchange))) {
        (Some(Ok(Reply::Exchange(current))), _) => current,
        (Some(Err(error)), _) => return Err(fault!(PreconditionFailed, "{error}")),
        // An exchange that this user may not create may exist already, and is then only compared.
        (_, Err(fault)) => existing(on, &exchange.resource).map_err(|_| fault)?,
        (_, Ok(())) => return Err(on.define(Definition::Exchange(Arc::new(exchange)))),
    };
    check_same_exchange(&exchange, &current)?;
    on.reply(no_wait, ExchangeDeclareOk {})
}

pub fn delete_exchange(
    on: &mut ChannelCall<'_, '_>,
    delete: &ExchangeDelete<'_>,
    response: Option<Response>,
) -> Result<(), Fault> {
    let resource = exchange_named(on, delete.exchange)?;
    on.require(Right::Configure, "exchange", &*resource.name)?;
    let exchange = Named("exchange", &resource);
    match response {
        _ if resource.is_reserved() => Err(fault!(AccessRefused, "deletion of system {exchange} not allowed")),
        Some(Err(error @ CatalogError::InUse)) => Err(fault!(PreconditionFailed, "{exchange} {error}")),
        Some(_) => on.reply(delete.no_wait, ExchangeDeleteOk {}),
        None => Err(on.ask_controller(Request::DeleteExchange { resource, if_unused: delete.if_unused })),
    }
}

fn request_bind(on: &mut ChannelCall<'_, '_>, source: &Exchange, mut binding: Arc<Binding>) -> Fault {
    let checked = check_binding(source, &binding)
        .and_then(|filter| filter.map_or(Ok(()), |filter| assign_binding(on, Arc::make_mut(&mut binding), &filter)));
    checked.err().unwrap_or_else(|| on.define(Definition::Binding(binding)))
}

/// Records the user as the owner of a binding to a bridge, if the user may read all that the key matches.
fn assign_binding(on: &mut ChannelCall<'_, '_>, binding: &mut Binding, filter: &Filter) -> Result<(), Fault> {
    let broker = &mut on.call.broker;
    broker.check_read(filter, true).map_err(|forbidden| fault!(AccessRefused, "{forbidden}"))?;
    binding.user = Some(broker.user().name.clone()).filter(|name| &**name != User::GUEST);
    Ok(())
}

fn request_unbind(on: &mut ChannelCall<'_, '_>, binding: Arc<Binding>) -> Fault {
    on.ask_controller(Request::Undefine(Definition::Binding(binding), Reply::Done))
}

pub fn bind_exchange(
    on: &mut ChannelCall<'_, '_>,
    bind: &ExchangeBind<'_>,
    response: Option<Response>,
) -> Result<(), Fault> {
    if is_done(response)? {
        return on.reply(bind.no_wait, ExchangeBindOk {});
    }
    let (from, to) = ends_of_binding(on, bind.source, bind.destination)?;
    on.require_key(Right::Read, &from.name, bind.routing_key)?;
    let (source, _) = (existing(on, &from)?, existing(on, &to)?);
    check_not_bridges(&from, &to)?;
    Err(request_bind(on, &source, binding(from, Destination::Exchange(to), bind.routing_key, bind.arguments)))
}

pub fn unbind_exchange(
    on: &mut ChannelCall<'_, '_>,
    unbind: &ExchangeUnbind<'_>,
    response: Option<Response>,
) -> Result<(), Fault> {
    if is_done(response)? {
        return on.reply(unbind.no_wait, ExchangeUnbindOk {});
    }
    let (from, to) = ends_of_binding(on, unbind.source, unbind.destination)?;
    on.require_key(Right::Read, &from.name, unbind.routing_key)?;
    Err(request_unbind(on, binding(from, Destination::Exchange(to), unbind.routing_key, unbind.arguments)))
}

pub fn bind_queue(on: &mut ChannelCall<'_, '_>, bind: &QueueBind<'_>, response: Option<Response>) -> Result<(), Fault> {
    if is_done(response)? {
        return on.reply(bind.no_wait, QueueBindOk {});
    }
    let key = binding_key(on, bind.queue, bind.routing_key)?;
    let source = source_for_queue(on, bind.exchange, bind.queue)?;
    on.require_key(Right::Read, &source.name, &*key)?;
    let source = existing(on, &source)?;
    let queue = Destination::Queue(on.usable_queue(bind.queue, Right::Write)?.id);
    Err(request_bind(on, &source, binding(source.resource.clone(), queue, &key, bind.arguments)))
}

pub fn unbind_queue(
    on: &mut ChannelCall<'_, '_>,
    unbind: &QueueUnbind<'_>,
    response: Option<Response>,
) -> Result<(), Fault> {
    let (key, source) =
        (binding_key(on, unbind.queue, unbind.routing_key)?, source_for_queue(on, unbind.exchange, unbind.queue)?);
    on.require_key(Right::Read, &source.name, &*key)?;
    let queue = on.call.broker.catalog().topology().find_queue(&on.queue_named(unbind.queue)?).cloned();
    let (Some(queue), false) = (queue, is_done(response)?) else { return on.reply(false, QueueUnbindOk {}) };
    let binding = binding(source, Destination::Queue(queue.id), &key, unbind.arguments);
    if on.call.broker.catalog().topology().bindings_like(&binding).next().is_some() {
        on.check_access(&queue)?;
    }
    Err(request_unbind(on, binding))
}

/// Gives two exchanges, if the user may bind and unbind them.
fn ends_of_binding(
    on: &mut ChannelCall<'_, '_>,
    source: &str,
    destination: &str,
) -> Result<(Resource, Resource), Fault> {
    let (from, to) = (exchange_named(on, source)?, exchange_named(on, destination)?);
    on.require(Right::Write, "exchange", &*to.name)?;
    on.require(Right::Read, "exchange", &*from.name).map(|()| (from, to))
}

/// Gives an exchange, if the user may bind the queue to it. For a bridge, the read list is checked later instead.
fn source_for_queue(on: &mut ChannelCall<'_, '_>, exchange: &str, queue: &str) -> Result<Resource, Fault> {
    let source = exchange_named(on, exchange)?;
    on.require(Right::Write, "queue", &*on.queue_named(queue)?.name)?;
    if !source.is_bridge() {
        on.require(Right::Read, "exchange", &*source.name)?;
    }
    Ok(source)
}

/// With no queue named, an empty key is the name of the last one declared.
fn binding_key(on: &ChannelCall<'_, '_>, queue: &str, key: &str) -> Result<Arc<str>, Fault> {
    let name = on.queue_named(queue)?.name;
    Ok(if queue.is_empty() && key.is_empty() { name } else { key.into() })
}
