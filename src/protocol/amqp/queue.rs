//! Handles queue.declare, purge and delete.

use std::sync::Arc;

use super::call::ChannelCall;
use super::consume::is_stream;
use super::equivalence::{check_new_queue, check_not_reserved, check_same_queue};
use super::fault::{Named, Outcome, fault};
use crate::access::Right;
use crate::catalog::{Definition, DurableId, Queue, Reply, Resource, Response};
use crate::mesh::QueueRequest;
use crate::wire::amqp::methods::{
    Cancel, QueueDeclare, QueueDeclareOk, QueueDelete, QueueDeleteOk, QueuePurge, QueuePurgeOk,
};

fn count(number: impl TryInto<u32>) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

pub fn declare(on: &mut ChannelCall<'_, '_>, declare: QueueDeclare<'_>, response: Option<Response>) -> Outcome {
    let QueueDeclare { queue: name, passive, durable, exclusive, auto_delete, no_wait, arguments, .. } = declare;
    if name == Resource::REPLY_TO {
        return on.reply(no_wait, QueueDeclareOk { queue: name, messages: 0, consumers: 1 });
    }
    let mut wanted = Queue {
        id: DurableId(0),
        resource: on.resource(name),
        is_durable: durable && !exclusive,
        is_auto_delete: auto_delete,
        connection: exclusive.then(|| on.call.broker.connection_id()),
        arguments: arguments.into(),
    };
    on.call.broker.catalog().give_default_type(&mut wanted);
    // A responder may declare a reply queue to see whether its requester is still there.
    let is_inbox = wanted.resource.is_for_replies();
    match response {
        Some(Ok(Reply::Queue { queue, messages, consumers })) => {
            match passive {
                _ if is_inbox => {}
                true => on.check_access(&queue)?,
                false => check_same_queue(&wanted, &queue)?,
            }
            on.channel.last_queue = Some(queue.resource.name.clone());
            let (messages, consumers) = (count(messages), count(consumers));
            on.reply(no_wait, QueueDeclareOk { queue: &queue.resource.name, messages, consumers })
        }
        Some(Err(error)) => Err(fault!(PreconditionFailed, "{error}")),
        _ if passive || is_inbox => {
            if !is_inbox {
                on.require_any("queue", &wanted.resource.name)?;
            }
            on.ask_queue(on.existing_queue(&wanted.resource)?, QueueRequest::Count)
        }
        _ => {
            check_not_reserved("queue", &wanted.resource)?;
            if wanted.resource.name.is_empty() {
                wanted.resource.name = on.make_name("amq.gen-").into();
            }
            on.require(Right::Configure, "queue", &*wanted.resource.name)?;
            let forwards_to = arguments.get("x-dead-letter-exchange");
            match on.require_forwarding("queue", &wanted.resource.name, forwards_to).and(check_new_queue(&wanted)) {
                Ok(()) => on.define(Definition::Queue(Arc::new(wanted))),
                // A queue that this user may not create may exist already. If the two differ, the client is told how.
                Err(fault) => on.ask_queue(on.existing_queue(&wanted.resource).or(Err(fault))?, QueueRequest::Count),
            }
        }
    }
}

pub fn purge(on: &mut ChannelCall<'_, '_>, purge: QueuePurge<'_>, response: Option<Response>) -> Outcome {
    match response {
        Some(Ok(Reply::Count(messages))) => on.reply(purge.no_wait, QueuePurgeOk { messages: count(messages) }),
        _ => match on.usable_queue(purge.queue, Right::Read)? {
            queue if is_stream(&queue) => Err(fault!(
                NotImplemented,
                "queue.purge not supported by stream queues {}",
                Named("queue", &queue.resource)
            )),
            queue => on.ask_queue(queue, QueueRequest::Purge),
        },
    }
}

pub fn delete(on: &mut ChannelCall<'_, '_>, delete: QueueDelete<'_>, response: Option<Response>) -> Outcome {
    let QueueDelete { queue: name, if_unused, if_empty, no_wait, .. } = delete;
    let resource = on.queue_named(name)?;
    on.require(Right::Configure, "queue", &*resource.name)?;
    let messages = match (response, on.existing_queue(&resource)) {
        (Some(Ok(Reply::Count(messages))), _) => count(messages),
        (Some(Err(error)), _) => return Err(fault!(PreconditionFailed, "{} {error}", Named("queue", &resource))),
        (_, Err(_)) => 0,
        (_, Ok(queue)) => {
            on.check_access(&queue)?;
            let own = on.shared.outbound.borrow_mut().take_consumers(on.channel.number, queue.id);
            on.channel.deleted_consumers.extend(own);
            return on.ask_queue(queue, QueueRequest::Delete { if_unused, if_empty });
        }
    };
    on.reply(no_wait, QueueDeleteOk { messages })?;
    let is_unwanted = !on.shared.outbound.borrow().wants_cancels;
    let tags = std::mem::take(&mut on.channel.deleted_consumers);
    tags.iter().try_for_each(|consumer_tag| on.reply(is_unwanted, Cancel { consumer_tag, no_wait: true }))
}
