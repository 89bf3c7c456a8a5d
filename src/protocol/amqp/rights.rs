//! Checks a user's rights to the exchanges, queues and routing keys of one virtual host.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::access::{NamePattern, Right, User};
use crate::catalog::{CatalogCache, ExchangeKind, Resource};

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
    fn refresh(&mut self, user: &Arc<User>) {
        if !Arc::ptr_eq(&self.user, user) {
            *self = Self { user: user.clone(), ..Self::default() };
        }
    }

    /// Whether the user has a right to the exchange or the queue of this name. The steps of matching go to `effort`.
    #[inline]
    pub fn has(&mut self, user: &Arc<User>, host: &str, right: Right, name: &[u8], effort: &mut usize) -> bool {
        self.refresh(user);
        if right == Right::Write && self.writable.contains(name) {
            return true;
        }
        let Some(pattern) = self.user.patterns(host).map(|patterns| patterns.of(right)) else { return false };
        *effort += pattern.cost(name.len());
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
    pub fn has_topic(
        &mut self,
        (user, catalog): (&Arc<User>, &CatalogCache),
        exchange: &Resource,
        right: Right,
        key: &[u8],
        effort: &mut usize,
    ) -> bool {
        self.refresh(user);
        let is_topic =
            || catalog.topology().exchange(exchange).is_some_and(|it| it.routing_kind() == ExchangeKind::Topic);
        let Some(written) = self.user.topic_patterns(&exchange.host, &exchange.name).filter(|_| is_topic()) else {
            return true;
        };
        let [write, read] = self.topics.entry(exchange.name.clone()).or_insert_with(|| {
            *effort += COMPILE_COST;
            // A pattern that the names make unusable allows nothing.
            [&written.write, &written.read].map(|it| it.expand(&self.user.name, &exchange.host).unwrap_or_default())
        });
        let pattern = if right == Right::Write { write } else { read };
        *effort += pattern.cost(key.len());
        key.len() <= MAX_KEY_BYTES && pattern.matches(key)
    }
}
