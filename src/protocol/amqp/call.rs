//! Holds what the handlers of a channel's methods work with, and the lookups and requests that they all need.

use std::cell::RefMut;
use std::sync::Arc;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sha2::{Digest, Sha256};

use super::channel::Channel;
use super::equivalence::locked;
use super::fault::{Fault, Named, Outcome, fault};
use super::outbound::OutboundChannel;
use super::shared::Shared;
use crate::access::Right;
use crate::catalog::{Definition, Exchange, Queue, Request, Resource};
use crate::mesh::QueueRequest;
use crate::protocol::conversation::Call;
use crate::wire::amqp::Method;

/// A connection's [`Call`], narrowed to the channel that a frame has arrived on.
pub struct ChannelCall<'a, 'c> {
    pub call: &'a mut Call<'c>,
    pub shared: &'a mut Shared,
    pub channel: &'a mut Channel,
}

impl ChannelCall<'_, '_> {
    /// Lends the state that the channel shares with the encoder. It must be dropped before any call to the broker.
    pub fn outbound(&self) -> RefMut<'_, OutboundChannel> {
        RefMut::map(self.shared.outbound.borrow_mut(), |outbound| outbound.channel(self.channel.number))
    }

    /// Sends a method's reply, unless the client has asked for none.
    pub fn reply<'m>(&mut self, no_wait: bool, method: impl Into<Method<'m>>) -> Outcome {
        if !no_wait {
            self.call.reply(|out| method.into().put(self.channel.number, out));
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Outcome {
        Ok(self.call.broker.flush()?)
    }

    /// Waits until the queues that the channel has stopped consuming know that, and any that were auto-deleted are
    /// gone.
    pub fn await_left_queues(&mut self) -> Outcome {
        self.flush()?;
        self.channel.left_queues.pop().map_or(Ok(()), |queue| self.ask_queue(queue, QueueRequest::Count))
    }

    /// Names a resource in the connection's virtual host. Line breaks are removed, as RabbitMQ removes them.
    pub fn resource(&self, name: &str) -> Resource {
        Resource { host: self.shared.host_name.clone(), name: name.replace(['\r', '\n'], "").into() }
    }

    /// Makes a name that nothing else has had in this data directory, and that nobody can guess.
    pub fn make_name(&mut self, prefix: &str) -> String {
        self.shared.serial += 1;
        let id = self.call.broker.connection_id().0;
        let numbers = [id, self.shared.serial].map(u64::to_le_bytes);
        let hash = Sha256::new_with_prefix(self.call.broker.secret()).chain_update(numbers.as_flattened()).finalize();
        format!("{prefix}{}", BASE64_URL_SAFE_NO_PAD.encode(&hash[..16]))
    }

    /// Names a queue. An empty name stands for the last one that the channel has declared.
    pub fn queue_named(&self, name: &str) -> Outcome<Resource> {
        let name = if name.is_empty() { self.channel.last_queue.as_deref() } else { Some(name) };
        name.map(|name| self.resource(name)).ok_or_else(|| fault!(NotFound, "no previously declared queue"))
    }

    pub fn exchange_named(&self, name: &str) -> Outcome<Resource> {
        let resource = Some(self.resource(name)).filter(|resource| !resource.name.is_empty());
        resource.ok_or_else(|| fault!(AccessRefused, "operation not permitted on the default exchange"))
    }

    pub fn existing_queue(&self, resource: &Resource) -> Outcome<Arc<Queue>> {
        let queue = self.call.broker.catalog().topology().find_queue(resource).cloned();
        queue.ok_or_else(|| fault!(NotFound, "no {}", Named("queue", resource)))
    }

    pub fn existing_exchange(&self, resource: &Resource) -> Outcome<Arc<Exchange>> {
        let exchange = self.call.broker.catalog().topology().exchange(resource);
        exchange.ok_or_else(|| fault!(NotFound, "no {}", Named("exchange", resource)))
    }

    pub fn check_access(&self, queue: &Queue) -> Outcome {
        let own = self.call.broker.connection_id();
        if queue.connection.is_none_or(|owner| owner == own) { Ok(()) } else { Err(locked(queue)) }
    }

    /// Gives a queue that is not another connection's, and that the user has this right to.
    pub fn usable_queue(&mut self, name: &str, right: Right) -> Outcome<Arc<Queue>> {
        let resource = self.queue_named(name)?;
        self.require(right, "queue", &*resource.name)?;
        let queue = self.existing_queue(&resource)?;
        self.check_access(&queue).map(|()| queue)
    }

    /// Starts a request. The method is handled again with the response.
    pub fn ask_queue(&mut self, queue: Arc<Queue>, request: QueueRequest) -> Outcome {
        self.call.broker.ask_queue(queue, request);
        Err(Fault::Again)
    }

    /// Starts a request. The method is handled again with the response.
    pub fn ask_controller(&mut self, request: Request) -> Outcome {
        self.call.broker.ask_controller(request);
        Err(Fault::Again)
    }

    pub fn define(&mut self, definition: Definition) -> Outcome {
        self.ask_controller(Request::Define(definition))
    }
}
