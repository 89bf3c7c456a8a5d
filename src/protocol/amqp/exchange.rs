//! Exchanges, and bindings of both kinds.

use std::sync::Arc;

use super::channel::{Answer, Turn};
use super::equivalence::{check_binding, check_new_exchange, check_not_bridges, check_same_exchange, kind_named};
use super::fault::{Fault, Named, fault};
use crate::access::{Right, User};
use crate::address::Filter;

use crate::catalog::{Binding, Definition, Destination, Exchange, Resource};
use crate::catalog::{CatalogError, Reply, Request};
use crate::message::amqp::Table;
use crate::wire::amqp::methods::*;

/// Succeeds if the controller has done it. Otherwise it is time to ask.
fn is_done(answer: Answer) -> Result<bool, Fault> {
    answer.transpose().map(|reply| reply.is_some()).map_err(|error| fault!(PreconditionFailed, "{error}"))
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

impl Turn<'_, '_> {
    fn exchange_named(&self, name: &str) -> Result<Resource, Fault> {
        let resource = self.resource(name);
        if resource.name.is_empty() {
            Err(fault!(AccessRefused, "operation not permitted on the default exchange"))
        } else {
            Ok(resource)
        }
    }

    fn existing(&self, resource: &Resource) -> Result<Arc<Exchange>, Fault> {
        let exchange = self.call.broker.catalog().topology().exchange(resource);
        exchange.ok_or_else(|| fault!(NotFound, "no {}", Named("exchange", resource)))
    }

    pub fn declare_exchange(&mut self, declare: &ExchangeDeclare<'_>, answer: Answer) -> Result<(), Fault> {
        let ExchangeDeclare {
            exchange: name, kind, passive, durable, auto_delete, internal, no_wait, arguments, ..
        } = *declare;
        let resource = self.exchange_named(name)?;
        if passive {
            // The bridge goes by the read and write lists, so its users need no right to its exchanges.
            if !resource.is_bridge() {
                self.require_any("exchange", &resource.name)?;
            }
            return self.existing(&resource).and_then(|_| self.reply(no_wait, ExchangeDeclareOk {}));
        }
        self.require(Right::Configure, "exchange", &*resource.name)?;
        let exchange = Exchange {
            resource,
            kind: kind_named(kind)?,
            is_durable: durable,
            is_auto_delete: auto_delete,
            is_internal: internal,
            arguments: arguments.into(),
        };
        let may_make = self.require_forwarding("exchange", &exchange.resource.name, exchange.alternate());
        let current = match (answer, may_make.and_then(|()| check_new_exchange(&exchange))) {
            (Some(Ok(Reply::Exchange(current))), _) => current,
            (Some(Err(error)), _) => return Err(fault!(PreconditionFailed, "{error}")),
            // What could not be made may be there all the same.
            (_, Err(fault)) => self.existing(&exchange.resource).map_err(|_| fault)?,
            (_, Ok(())) => return Err(self.define(Definition::Exchange(Arc::new(exchange)))),
        };
        check_same_exchange(&exchange, &current)?;
        self.reply(no_wait, ExchangeDeclareOk {})
    }

    pub fn define(&mut self, definition: Definition) -> Fault {
        self.call.broker.ask_controller(Request::Define(definition));
        Fault::Again
    }

    fn ask_controller(&mut self, request: Request) -> Fault {
        self.call.broker.ask_controller(request);
        Fault::Again
    }

    pub fn delete_exchange(&mut self, delete: &ExchangeDelete<'_>, answer: Answer) -> Result<(), Fault> {
        let resource = self.exchange_named(delete.exchange)?;
        self.require(Right::Configure, "exchange", &*resource.name)?;
        let exchange = Named("exchange", &resource);
        match answer {
            _ if resource.is_reserved() => Err(fault!(AccessRefused, "deletion of system {exchange} not allowed")),
            Some(Err(error @ CatalogError::InUse)) => Err(fault!(PreconditionFailed, "{exchange} {error}")),
            Some(_) => self.reply(delete.no_wait, ExchangeDeleteOk {}),
            None => Err(self.ask_controller(Request::DeleteExchange { resource, if_unused: delete.if_unused })),
        }
    }

    fn bind(&mut self, source: &Exchange, mut binding: Arc<Binding>) -> Fault {
        let checked = check_binding(source, &binding).and_then(|filter| {
            filter.map_or(Ok(()), |filter| self.claim_binding(Arc::make_mut(&mut binding), &filter))
        });
        checked.err().unwrap_or_else(|| self.define(Definition::Binding(binding)))
    }

    /// Makes a binding to a bridge the user's, if it may read all that the key matches.
    fn claim_binding(&mut self, binding: &mut Binding, filter: &Filter) -> Result<(), Fault> {
        let broker = &mut self.call.broker;
        broker.check_read(filter, true).map_err(|forbidden| fault!(AccessRefused, "{forbidden}"))?;
        binding.user = Some(broker.user().name.clone()).filter(|name| &**name != User::GUEST);
        Ok(())
    }

    fn unbind(&mut self, binding: Arc<Binding>) -> Fault {
        self.ask_controller(Request::Undefine(Definition::Binding(binding), Reply::Done))
    }

    pub fn bind_exchange(&mut self, bind: &ExchangeBind<'_>, answer: Answer) -> Result<(), Fault> {
        if is_done(answer)? {
            return self.reply(bind.no_wait, ExchangeBindOk {});
        }
        let (from, to) = self.ends_of_binding(bind.source, bind.destination)?;
        self.require_key(Right::Read, &from.name, bind.routing_key)?;
        let (source, _) = (self.existing(&from)?, self.existing(&to)?);
        check_not_bridges(&from, &to)?;
        Err(self.bind(&source, binding(from, Destination::Exchange(to), bind.routing_key, bind.arguments)))
    }

    pub fn unbind_exchange(&mut self, unbind: &ExchangeUnbind<'_>, answer: Answer) -> Result<(), Fault> {
        if is_done(answer)? {
            return self.reply(unbind.no_wait, ExchangeUnbindOk {});
        }
        let (from, to) = self.ends_of_binding(unbind.source, unbind.destination)?;
        self.require_key(Right::Read, &from.name, unbind.routing_key)?;
        Err(self.unbind(binding(from, Destination::Exchange(to), unbind.routing_key, unbind.arguments)))
    }

    pub fn bind_queue(&mut self, bind: &QueueBind<'_>, answer: Answer) -> Result<(), Fault> {
        if is_done(answer)? {
            return self.reply(bind.no_wait, QueueBindOk {});
        }
        let key = self.binding_key(bind.queue, bind.routing_key)?;
        let source = self.source_for_queue(bind.exchange, bind.queue)?;
        self.require_key(Right::Read, &source.name, &*key)?;
        let source = self.existing(&source)?;
        let queue = Destination::Queue(self.usable_queue(bind.queue, Right::Write)?.id);
        Err(self.bind(&source, binding(source.resource.clone(), queue, &key, bind.arguments)))
    }

    pub fn unbind_queue(&mut self, unbind: &QueueUnbind<'_>, answer: Answer) -> Result<(), Fault> {
        let (key, source) = (
            self.binding_key(unbind.queue, unbind.routing_key)?,
            self.source_for_queue(unbind.exchange, unbind.queue)?,
        );
        self.require_key(Right::Read, &source.name, &*key)?;
        let queue = self.call.broker.catalog().topology().find_queue(&self.queue_named(unbind.queue)?).cloned();
        let (Some(queue), false) = (queue, is_done(answer)?) else { return self.reply(false, QueueUnbindOk {}) };
        let binding = binding(source, Destination::Queue(queue.id), &key, unbind.arguments);
        if self.call.broker.catalog().topology().bindings_like(&binding).next().is_some() {
            self.check_access(&queue)?;
        }
        Err(self.unbind(binding))
    }

    /// Gives two exchanges, if the user may bind and unbind them.
    fn ends_of_binding(&mut self, source: &str, destination: &str) -> Result<(Resource, Resource), Fault> {
        let (from, to) = (self.exchange_named(source)?, self.exchange_named(destination)?);
        self.require(Right::Write, "exchange", &*to.name)?;
        self.require(Right::Read, "exchange", &*from.name).map(|()| (from, to))
    }

    /// Gives an exchange, if the user may bind and unbind the queue. A bridge goes by the read list instead.
    fn source_for_queue(&mut self, exchange: &str, queue: &str) -> Result<Resource, Fault> {
        let source = self.exchange_named(exchange)?;
        self.require(Right::Write, "queue", &*self.queue_named(queue)?.name)?;
        if !source.is_bridge() {
            self.require(Right::Read, "exchange", &*source.name)?;
        }
        Ok(source)
    }

    /// With no queue named, an empty key is the name of the last one declared.
    fn binding_key(&self, queue: &str, key: &str) -> Result<Arc<str>, Fault> {
        let name = self.queue_named(queue)?.name;
        Ok(if queue.is_empty() && key.is_empty() { name } else { key.into() })
    }
}
