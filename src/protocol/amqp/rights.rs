//! Checks a connection's rights to the exchanges, queues and routing keys of its virtual host.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::call::ChannelCall;
use super::fault::{Fault, Named, fault};
use crate::access::{NamePattern, Right, User};
use crate::broker::Handle;
use crate::catalog::{ExchangeKind, Resource};
use crate::message::amqp::{Envelope, Value};

/// How many names a connection is remembered to have the write right to.
const MAX_WRITABLE: usize = 256;
/// A key in a `CC` header may be longer than any routing key, and would then take too long to match.
const MAX_KEY_BYTES: usize = 255;
/// What compiling a permission's two patterns costs, in steps of matching.
const COMPILE_COST: usize = 16 * 1024;

/// What has been worked out from a user's rights. It is dropped when the user changes.
#[derive(Default)]
pub struct Rights {
    user: Arc<User>,
    writable: HashSet<Box<[u8]>>,
    /// The write and the read pattern for each topic exchange, with the user's and the host's names put in.
    topics: HashMap<Arc<str>, [NamePattern; 2]>,
}

impl Rights {
    #[inline]
    fn refresh(&mut self, broker: &Handle<'_>) {
        if !Arc::ptr_eq(&self.user, broker.user()) {
            *self = Self { user: broker.user().clone(), ..Self::default() };
        }
    }

    /// Whether the user has a right to the exchange or the queue of this name.
    #[inline]
    pub fn has(&mut self, broker: &mut Handle<'_>, host: &str, right: Right, name: &[u8]) -> bool {
        self.refresh(broker);
        if right == Right::Write && self.writable.contains(name) {
            return true;
        }
        let Some(pattern) = self.user.patterns(host).map(|patterns| patterns.of(right)) else { return false };
        broker.count_matching(pattern.cost(name.len()));
        let has_it = pattern.matches(name);
        if has_it && right == Right::Write {
            if self.writable.len() == MAX_WRITABLE {
                self.writable.clear();
            }
            self.writable.insert(name.into());
        }
        has_it
    }

    /// Whether the user may publish to an exchange with a key, or with [`Right::Read`] bind to it with that key.
    pub fn has_topic(&mut self, broker: &mut Handle<'_>, exchange: &Resource, right: Right, key: &[u8]) -> bool {
        self.refresh(broker);
        let is_topic =
            || broker.catalog().topology().exchange(exchange).is_some_and(|it| it.kind == ExchangeKind::Topic);
        let Some(written) = self.user.topic_patterns(&exchange.host, &exchange.name).filter(|_| is_topic()) else {
            return true;
        };
        let [write, read] = self.topics.entry(exchange.name.clone()).or_insert_with(|| {
            broker.count_matching(COMPILE_COST);
            // A pattern that the names make unusable allows nothing.
            [&written.write, &written.read].map(|it| it.expand(&self.user.name, &exchange.host).unwrap_or_default())
        });
        let pattern = if right == Right::Write { write } else { read };
        broker.count_matching(pattern.cost(key.len()));
        key.len() <= MAX_KEY_BYTES && pattern.matches(key)
    }
}

impl ChannelCall<'_, '_> {
    /// Succeeds if the user has a right to the exchange or the queue of this name.
    #[inline]
    pub fn require(&mut self, right: Right, kind: &'static str, name: impl AsRef<[u8]>) -> Result<(), Fault> {
        let name = Some(name.as_ref()).filter(|name| !name.is_empty()).unwrap_or(b"amq.default");
        if self.shared.rights.has(&mut self.call.broker, &self.shared.host_name, right, name) {
            return Ok(());
        }
        let (resource, user) = (self.resource(&String::from_utf8_lossy(name)), self.call.broker.user());
        Err(fault!(AccessRefused, "{right} access to {} refused for user '{}'", Named(kind, &resource), user.name))
    }

    /// Succeeds if the user has any right to the exchange or the queue of this name, and so may know of it.
    pub fn require_any(&mut self, kind: &'static str, name: &str) -> Result<(), Fault> {
        self.require(Right::Read, kind, name)
            .or_else(|_| self.require(Right::Write, kind, name))
            .or_else(|_| self.require(Right::Configure, kind, name))
    }

    /// Succeeds if the user may make a queue or an exchange that passes messages on to `target`, if it has one.
    pub fn require_forwarding(
        &mut self,
        kind: &'static str,
        name: &str,
        target: Option<Value<'_>>,
    ) -> Result<(), Fault> {
        let Some(target) = target.and_then(Value::text) else { return Ok(()) };
        self.require(Right::Read, kind, name)?;
        self.require(Right::Write, "exchange", target)
    }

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
        if self.shared.rights.has_topic(&mut self.call.broker, &resource, right, key.as_ref()) {
            return Ok(());
        }
        let user = &self.call.broker.user().name;
        let (exchange, key) = (Named("exchange", &resource), String::from_utf8_lossy(key.as_ref()));
        Err(fault!(AccessRefused, "{right} access to topic '{key}' in {exchange} refused for user '{user}'"))
    }
}
