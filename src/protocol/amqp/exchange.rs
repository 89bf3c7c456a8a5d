//! Handles exchange.declare and delete.

use std::sync::Arc;

use super::call::ChannelCall;
use super::equivalence::{check_new_exchange, check_same_exchange, kind_named};
use super::fault::{Named, Outcome, fault};
use crate::access::Right;
use crate::catalog::{CatalogError, Definition, Exchange, Reply, Request, Response};
use crate::wire::amqp::methods::{ExchangeDeclare, ExchangeDeclareOk, ExchangeDelete, ExchangeDeleteOk};

pub fn declare(on: &mut ChannelCall<'_, '_>, declare: ExchangeDeclare<'_>, response: Option<Response>) -> Outcome {
    let resource = on.exchange_named(declare.exchange)?;
    if declare.passive {
        // A bridge is governed by the user's read and write lists, so it needs no right to the exchange.
        if !resource.is_bridge() {
            on.require_any("exchange", &resource.name)?;
        }
        return on.existing_exchange(&resource).and_then(|_| on.reply(declare.no_wait, ExchangeDeclareOk {}));
    }
    on.require(Right::Configure, "exchange", &*resource.name)?;
    let exchange = Exchange {
        resource,
        kind: kind_named(declare.kind)?,
        is_durable: declare.durable,
        is_auto_delete: declare.auto_delete,
        is_internal: declare.internal,
        arguments: declare.arguments.into(),
    };
    let may_make = on.require_forwarding("exchange", &exchange.resource.name, exchange.alternate());
    let current = match (response, may_make.and_then(|()| check_new_exchange(&exchange))) {
        (Some(Ok(Reply::Exchange(current))), _) => current,
        (Some(Err(error)), _) => return Err(fault!(PreconditionFailed, "{error}")),
        // An exchange that this user may not create may exist already, and is then only compared.
        (_, Err(fault)) => on.existing_exchange(&exchange.resource).map_err(|_| fault)?,
        (_, Ok(())) => return on.define(Definition::Exchange(Arc::new(exchange))),
    };
    check_same_exchange(&exchange, &current)?;
    on.reply(declare.no_wait, ExchangeDeclareOk {})
}

pub fn delete(on: &mut ChannelCall<'_, '_>, delete: ExchangeDelete<'_>, response: Option<Response>) -> Outcome {
    let resource = on.exchange_named(delete.exchange)?;
    on.require(Right::Configure, "exchange", &*resource.name)?;
    let exchange = Named("exchange", &resource);
    match response {
        _ if resource.is_reserved() => Err(fault!(AccessRefused, "deletion of system {exchange} not allowed")),
        Some(Err(error @ CatalogError::InUse)) => Err(fault!(PreconditionFailed, "{exchange} {error}")),
        Some(_) => on.reply(delete.no_wait, ExchangeDeleteOk {}),
        None => on.ask_controller(Request::DeleteExchange { resource, if_unused: delete.if_unused }),
    }
}
