//! Refuses the methods that a user has no right to, in RabbitMQ's words. Looking rights up is left to `rights`.

use super::call::ChannelCall;
use super::fault::{Named, Outcome, fault};
use crate::access::Right;
use crate::message::amqp::{Envelope, Value};

impl ChannelCall<'_, '_> {
    /// Succeeds if the user has a right to the exchange or the queue of this name.
    #[inline]
    pub fn require(&mut self, right: Right, kind: &'static str, name: impl AsRef<[u8]>) -> Outcome {
        let name = Some(name.as_ref()).filter(|name| !name.is_empty()).unwrap_or(b"amq.default");
        let (broker, mut effort) = (&mut self.call.broker, 0);
        let has_it = self.shared.rights.has(broker.user(), &self.shared.host_name, right, name, &mut effort);
        if effort > 0 {
            broker.count_matching(effort);
        }
        if has_it {
            return Ok(());
        }
        let (resource, user) = (self.resource(&String::from_utf8_lossy(name)), self.call.broker.user());
        Err(fault!(AccessRefused, "{right} access to {} refused for user '{}'", Named(kind, &resource), user.name))
    }

    /// Succeeds if the user has any right to the exchange or the queue of this name, and so may know of it.
    pub fn require_any(&mut self, kind: &'static str, name: &str) -> Outcome {
        self.require(Right::Read, kind, name)
            .or_else(|_| self.require(Right::Write, kind, name))
            .or_else(|_| self.require(Right::Configure, kind, name))
    }

    /// Succeeds if the user may make a queue or an exchange that passes messages on to `target`, if it has one.
    pub fn require_forwarding(&mut self, kind: &'static str, name: &str, target: Option<Value<'_>>) -> Outcome {
        let Some(target) = target.and_then(Value::text) else { return Ok(()) };
        self.require(Right::Read, kind, name)?;
        self.require(Right::Write, "exchange", target)
    }

    /// Succeeds if the user may publish with all of a message's keys, those in `CC` and `BCC` included.
    #[inline]
    pub fn require_keys(&mut self, envelope: &Envelope<'_>) -> Outcome {
        if self.call.broker.user().topics.is_empty() {
            return Ok(());
        }
        let exchange = String::from_utf8_lossy(envelope.exchange);
        let mut keys = [envelope.routing_key].into_iter().chain(envelope.keys_in("CC")).chain(envelope.keys_in("BCC"));
        keys.try_for_each(|key| self.require_key(Right::Write, &exchange, key))
    }

    /// Succeeds if the user may publish to an exchange with a key, or with [`Right::Read`] bind and unbind with it.
    pub fn require_key(&mut self, right: Right, exchange: &str, key: impl AsRef<[u8]>) -> Outcome {
        let resource = self.resource(exchange);
        let (broker, mut effort) = (&mut self.call.broker, 0);
        let has_it = self.shared.rights.has_topic(
            (broker.user(), broker.catalog()),
            &resource,
            right,
            key.as_ref(),
            &mut effort,
        );
        broker.count_matching(effort);
        if has_it {
            return Ok(());
        }
        let user = &self.call.broker.user().name;
        let (exchange, key) = (Named("exchange", &resource), String::from_utf8_lossy(key.as_ref()));
        Err(fault!(AccessRefused, "{right} access to topic '{key}' in {exchange} refused for user '{user}'"))
    }
}
