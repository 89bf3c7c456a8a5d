//! queue.declare, purge and delete.

use std::sync::Arc;

use super::channel::{Answer, Turn};
use super::equivalence::{check_new_queue, check_not_reserved, check_same_queue, locked};
use super::fault::{Fault, Named, fault};
use crate::access::Right;
use crate::catalog::Reply;
use crate::catalog::{Definition, DurableId, Queue, Resource};
use crate::mesh::QueueRequest;
use crate::wire::amqp::methods::{
    Cancel, QueueDeclare, QueueDeclareOk, QueueDelete, QueueDeleteOk, QueuePurge, QueuePurgeOk,
};

fn count(number: impl TryInto<u32>) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

impl Turn<'_, '_> {
    /// An empty name stands for the last one that the channel has declared.
    pub fn queue_named(&self, name: &str) -> Result<Resource, Fault> {
        let name = if name.is_empty() { self.channel.last_queue.as_deref() } else { Some(name) };
        name.map(|name| self.resource(name)).ok_or_else(|| fault!(NotFound, "no previously declared queue"))
    }

    fn existing_queue(&self, resource: &Resource) -> Result<Arc<Queue>, Fault> {
        let queue = self.call.broker.catalog().topology().find_queue(resource).cloned();
        queue.ok_or_else(|| fault!(NotFound, "no {}", Named("queue", resource)))
    }

    pub fn check_access(&self, queue: &Queue) -> Result<(), Fault> {
        let own = self.call.broker.connection_id();
        if queue.connection.is_none_or(|owner| owner == own) { Ok(()) } else { Err(locked(queue)) }
    }

    /// Gives a queue that is not another connection's, and that the user has this right to.
    pub fn usable_queue(&mut self, name: &str, right: Right) -> Result<Arc<Queue>, Fault> {
        let resource = self.queue_named(name)?;
        self.require(right, "queue", &*resource.name)?;
        let queue = self.existing_queue(&resource)?;
        self.check_access(&queue).map(|()| queue)
    }

    pub fn ask_queue(&mut self, queue: Arc<Queue>, request: QueueRequest) -> Fault {
        self.call.broker.ask_queue(queue, request);
        Fault::Again
    }

    pub fn declare_queue(&mut self, declare: &QueueDeclare<'_>, answer: Answer) -> Result<(), Fault> {
        let QueueDeclare { queue: name, passive, durable, exclusive, auto_delete, no_wait, arguments, .. } = *declare;
        if name == Resource::REPLY_TO {
            return self.reply(no_wait, QueueDeclareOk { queue: name, messages: 0, consumers: 1 });
        }
        let mut wanted = Queue {
            id: DurableId(0),
            resource: self.resource(name),
            is_durable: durable && !exclusive,
            is_auto_delete: auto_delete,
            connection: exclusive.then(|| self.call.broker.connection_id()),
            arguments: arguments.into(),
        };
        self.call.broker.catalog().give_default_type(&mut wanted);
        // A responder may look whether its requester is still there.
        let is_inbox = wanted.resource.is_for_replies();
        match answer {
            Some(Ok(Reply::Queue { queue, messages, consumers })) => {
                match passive {
                    _ if is_inbox => {}
                    true => self.check_access(&queue)?,
                    false => check_same_queue(&wanted, &queue)?,
                }
                self.channel.last_queue = Some(queue.resource.name.clone());
                let (messages, consumers) = (count(messages), count(consumers));
                self.reply(no_wait, QueueDeclareOk { queue: &queue.resource.name, messages, consumers })
            }
            Some(Err(error)) => Err(fault!(PreconditionFailed, "{error}")),
            _ if passive || is_inbox => {
                if !is_inbox {
                    self.require_any("queue", &wanted.resource.name)?;
                }
                Err(self.ask_queue(self.existing_queue(&wanted.resource)?, QueueRequest::Count))
            }
            _ => {
                check_not_reserved("queue", &wanted.resource)?;
                if wanted.resource.name.is_empty() {
                    wanted.resource.name = self.make_name("amq.gen-").into();
                }
                self.require(Right::Configure, "queue", &*wanted.resource.name)?;
                let may_make =
                    self.require_forwarding("queue", &wanted.resource.name, arguments.get("x-dead-letter-exchange"));
                Err(match may_make.and_then(|()| check_new_queue(&wanted)) {
                    Ok(()) => self.define(Definition::Queue(Arc::new(wanted))),
                    // What could not be made may be there all the same. If the two differ, the client hears how.
                    Err(fault) => {
                        self.ask_queue(self.existing_queue(&wanted.resource).map_err(|_| fault)?, QueueRequest::Count)
                    }
                })
            }
        }
    }

    pub fn purge_queue(&mut self, purge: &QueuePurge<'_>, answer: Answer) -> Result<(), Fault> {
        match answer {
            Some(Ok(Reply::Count(messages))) => self.reply(purge.no_wait, QueuePurgeOk { messages: count(messages) }),
            _ => self
                .usable_queue(purge.queue, Right::Read)
                .and_then(|queue| Err(self.ask_queue(queue, QueueRequest::Purge))),
        }
    }

    pub fn delete_queue(&mut self, delete: &QueueDelete<'_>, answer: Answer) -> Result<(), Fault> {
        let QueueDelete { queue: name, if_unused, if_empty, no_wait, .. } = *delete;
        let resource = self.queue_named(name)?;
        self.require(Right::Configure, "queue", &*resource.name)?;
        let messages = match (answer, self.existing_queue(&resource)) {
            (Some(Ok(Reply::Count(messages))), _) => count(messages),
            (Some(Err(error)), _) => return Err(fault!(PreconditionFailed, "{} {error}", Named("queue", &resource))),
            (_, Err(_)) => 0,
            (_, Ok(queue)) => {
                self.check_access(&queue)?;
                let own = self.link.ledger.borrow_mut().take_consumers(self.channel.number, queue.id);
                self.channel.doomed_consumers.extend(own);
                return Err(self.ask_queue(queue, QueueRequest::Delete { if_unused, if_empty }));
            }
        };
        self.reply(no_wait, QueueDeleteOk { messages })?;
        let is_unheard = !self.link.ledger.borrow().hears_of_cancels;
        let tags = std::mem::take(&mut self.channel.doomed_consumers);
        tags.iter().try_for_each(|consumer_tag| self.reply(is_unheard, Cancel { consumer_tag, no_wait: true }))
    }
}
