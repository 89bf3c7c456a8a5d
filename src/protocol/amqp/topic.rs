//! Refusing the routing keys that a user's topic permissions do not allow.

use super::channel::Turn;
use super::fault::{Fault, Named, fault};
use crate::access::Right;
use crate::message::amqp::Envelope;

impl Turn<'_, '_> {
    /// Succeeds if the user may publish with all of a message's keys, those in `CC` and `BCC` included.
    #[inline]
    pub fn require_keys(&mut self, envelope: &Envelope<'_>) -> Result<(), Fault> {
        if self.call.broker.user().topics.is_empty() {
            return Ok(());
        }
        let exchange = String::from_utf8_lossy(envelope.exchange);
        let mut keys = [envelope.routing_key].into_iter().chain(envelope.keys_in("CC")).chain(envelope.keys_in("BCC"));
        keys.try_for_each(|key| self.require_key(Right::Write, &exchange, key))
    }

    /// Succeeds if the user may publish to an exchange with a key, or with [`Right::Read`] bind and unbind with it.
    pub fn require_key(&mut self, right: Right, exchange: &str, key: impl AsRef<[u8]>) -> Result<(), Fault> {
        let resource = self.resource(exchange);
        if self.link.rights.has_topic(&mut self.call.broker, &resource, right, key.as_ref()) {
            return Ok(());
        }
        let user = &self.call.broker.user().name;
        let (exchange, key) = (Named("exchange", &resource), String::from_utf8_lossy(key.as_ref()));
        Err(fault!(AccessRefused, "{right} access to topic '{key}' in {exchange} refused for user '{user}'"))
    }
}
