//! AMQP's model on the backlog engine.
//!
//! A publisher's shard resolves the exchanges, and sends the message once to each shard that owns one of its queues.
//! A queue is a backlog there, and a consumer is a subscription with a window, like any other. A queue that is bound
//! to subjects or channels also has a *feed* on their owners: a backlog that passes all it gets on to the queue.

mod alarm;
pub mod bridge;
mod consumers;
mod death;
mod define;
mod policies;
mod publish;
mod queue;
mod routes;
mod settings;

use std::collections::VecDeque;
use std::sync::Arc;

pub use alarm::Alarm;
pub use consumers::Consumer;
use foldhash::{HashMap, HashSet};
pub use policies::AmqpPolicies;
pub use queue::{Inquiry, QueueFlow};
use routes::Routes;
pub use routes::{HostKey, Route};
pub use settings::{MAX_MILLIS, Matching, Settings, alternate_of, give_default_type};

use super::Broker;
use super::placement::{ShardId, ShardSet};
use super::pool::Pool;
use super::rights::KeyPatterns;
use super::ticket::Ticket;
use crate::access::Patterns;
pub use crate::config::QueueKind;
use crate::message::{ConnectionId, Held};
use crate::store::BacklogKey;
use crate::time::Time;

/// What a shard holds for AMQP.
#[derive(Default)]
pub struct State {
    routes: Routes,
    /// The feeds that may have messages.
    pub feeding: HashSet<BacklogKey>,
    /// Messages that wait for room on the disk, and when to look for that again.
    parked: VecDeque<(ShardId, Ticket, Held)>,
    parked_bytes: usize,
    parked_publishers: HashSet<ConnectionId>,
    pub unpark_at: Option<Time>,
    alarm: Alarm,
    /// The shards with any alarm, and with [`Alarm::Full`].
    short: ShardSet,
    full: ShardSet,
    /// As the clerk.
    transient_queues: u64,
    has_warned_of_quorum: bool,
}

/// What the broker holds for an AMQP connection.
#[derive(Default)]
pub struct Client {
    /// Its virtual host, and its user's rights there.
    pub host: Option<(Arc<str>, Arc<Patterns>)>,
    /// Names that it has been found to have the write right to.
    pub writable: HashSet<Box<[u8]>>,
    pub key_patterns: KeyPatterns,
    /// By channel.
    pub pools: HashMap<u16, Pool>,
    is_blocked: bool,
    /// The answers that its transaction waits for, and whether any so far was a refusal.
    uncommitted: usize,
    is_refused: bool,
    has_exclusive_queues: bool,
}

impl State {
    /// Lets clients connect to these virtual hosts. Says whether that shuts any other.
    pub fn admit_only(&mut self, hosts: &[Arc<str>]) -> bool {
        self.routes.admit_only(hosts)
    }

    /// Gives each exchange the alternate exchange that the policies now have for it.
    pub fn apply_policies(&mut self, policies: &AmqpPolicies) {
        self.routes.set_alternates(|exchange| policies.alternate_of(exchange));
    }
}

impl Broker {
    /// Sets up what the catalog has.
    pub(super) fn start_amqp(&mut self) {
        let definitions: Vec<_> = self.store.catalog.topology.iter().collect();
        definitions.iter().for_each(|definition| self.on_defined(definition));
    }
}
