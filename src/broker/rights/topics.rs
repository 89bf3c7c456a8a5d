//! Checking routing keys against a user's topic permissions.

use foldhash::HashMap;

use crate::access::{NamePattern, Right};
use crate::broker::Broker;
use crate::broker::amqp::HostKey;
use crate::broker::connection::Slot;
use crate::store::ExchangeKind;

/// A key in a `CC` header may be longer than any routing key, and would then take too long to match.
const MAX_KEY_BYTES: usize = 255;
/// What compiling a permission's two patterns costs, in steps of matching.
const COMPILE_COST: usize = 16 * 1024;

/// The topic permissions that a connection has used, by exchange, with its user's and its host's names put in.
#[derive(Default)]
pub struct KeyPatterns(HashMap<Box<str>, Expanded>);

struct Expanded {
    write: NamePattern,
    read: NamePattern,
}

impl Broker {
    /// Whether [`Broker::has_topic_right`] can refuse a connection anything.
    #[inline]
    pub fn has_topic_permissions(&self, slot: Slot) -> bool {
        !self.user(slot).topics.is_empty()
    }

    /// Whether an AMQP connection may publish to an exchange with a key, or with [`Right::Read`] bind to it.
    pub fn has_topic_right(&mut self, slot: Slot, host: HostKey, right: Right, exchange: &str, key: &[u8]) -> bool {
        let Some(exchange) = self.find_exchange(host, exchange).filter(|it| it.kind == ExchangeKind::Topic) else {
            return true;
        };
        let (user, host, name) = (self.user(slot).clone(), &*exchange.resource.host, &*exchange.resource.name);
        let Some(written) = user.topic_patterns(host, name) else { return true };
        let (known, mut effort) = (&mut self.connections[slot].amqp().key_patterns.0, 0);
        if !known.contains_key(name) {
            // A pattern that the names make unusable allows nothing.
            let [write, read] =
                [&written.write, &written.read].map(|it| it.expand(&user.name, host).unwrap_or_default());
            known.insert(name.into(), Expanded { write, read });
            effort += COMPILE_COST;
        }
        let pattern = if right == Right::Write { &known[name].write } else { &known[name].read };
        let has_it = key.len() <= MAX_KEY_BYTES && pattern.matches(key);
        effort += pattern.cost(key.len());
        self.connections.budget.spend_on_matching(effort);
        has_it
    }
}
