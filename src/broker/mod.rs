//! One shard's share of the broker: its connections' subscriptions and outboxes, and the families that it owns.
//!
//! It does no I/O and knows no wire format. Sessions call it; it gives back bytes to send, batches for its peers
//! and jobs for the disk.

pub mod amqp;
mod audience;
mod budget;
mod clerk;
mod connection;
mod counters;
mod dead_letter;
mod discards;
mod dispatch;
mod errand;
mod flow;
mod gate;
mod intake;
mod interest;
mod last_values;
pub mod matcher;
mod mesh;
mod meter;
mod missed;
mod operator;
mod outbox;
mod output;
mod passed_over;
mod placement;
mod policies;
mod pool;
mod pressure;
mod publish;
mod rights;
mod send_back;
mod settings;
mod settle;
mod subscription;
mod survey;
mod takers;
#[cfg(test)]
pub(crate) mod tests;
mod ticket;
mod turn;
mod unsubscribe;
mod verdict;
mod window;

use std::collections::VecDeque;

use audience::Audiences;
use clerk::Clerk;
pub use clerk::Request;
use connection::Connections;
pub use connection::{Eviction, Slot};
pub use counters::{Counter, Counts};
use discards::UntoldDiscards;
pub use errand::{CatalogError, Outcome, Reply, Tally};
use flow::Flows;
use foldhash::{HashMap, HashSet};
use gate::Gate;
pub use interest::Wanted;
pub use mesh::Batch;
use mesh::Outgoing;
use meter::Meter;
pub use operator::Operator;
pub use outbox::{Encoder, Losses, Notice};
use outbox::{Label, Outbox};
pub use output::{Output, OutputPool};
pub use passed_over::PassedOver;
pub use placement::{MAX_SHARDS, Placement, ShardId, ShardSet};
use policies::Policies;
use pressure::Pressure;
pub use rights::Forbidden;
use rights::Rights;
pub use send_back::Origin;
pub use settings::Tuning;
use settle::Rounds;
use slab::Slab;
pub use subscription::SubscribeError;
use subscription::{Subscription, SubscriptionKey};
pub use survey::{
    BacklogId, BacklogRow, Catch, ConnectionState, FamilyRow, PART, Part, SubscriptionRow, Summary, Title, Waiter,
};
use survey::{Families, Tap};
use takers::Takers;
pub use ticket::{Answer, AnswerKind, Confirms, Report, Ticket};

use crate::config::Limits;
use crate::message::ConnectionId;
use crate::store::{BacklogKey, Store};
use crate::time::Time;

/// The call did nothing. Make it again once [`Broker::next_woken`] has named the connection.
#[derive(Debug, PartialEq, Eq)]
pub struct Wait;

/// What all the shards start from.
#[derive(Clone)]
pub struct Setup {
    pub placement: Placement,
    pub tuning: Tuning,
    /// The count of starts in this data directory, which keeps IDs unique.
    pub boot: u32,
    /// Keeps the names that the broker makes up from being guessed.
    pub secret: [u8; 16],
}

pub struct Broker {
    shard: ShardId,
    placement: Placement,
    tuning: Tuning,
    policies: Policies,
    rights: Rights,
    secret: [u8; 16],
    now: Time,

    // As the home of its connections.
    next_id: ConnectionId,
    connections: Connections,
    subscriptions: Slab<Subscription>,
    /// The windows that may have something to lend.
    windows: Vec<SubscriptionKey>,
    pools: Vec<(ConnectionId, u16)>,
    pressure: Pressure,
    untold_discards: UntoldDiscards,
    /// The owners whose disks are far behind, and the connections that wait for them.
    backed_up: ShardSet,
    held_back: HashSet<ConnectionId>,
    no_label: Label,
    /// Scratch space: a message with its policies' defaults.
    completed: Vec<u8>,
    /// Those whose errands are under way.
    operators: HashMap<ConnectionId, Operator>,

    // As the owner of its families.
    audiences: Audiences,
    store: Store,
    gate: Gate,
    flows: Flows,
    takers: Takers,
    rounds: Rounds,
    /// Confirms that are gathering for a connection, and its home.
    confirms: Option<(ShardId, ConnectionId, Confirms)>,
    targets: intake::Targets,
    scratch: dispatch::Scratch,
    /// The gate or the store has something to do that waits for nothing.
    has_more: bool,
    clerk: Clerk,
    amqp: amqp::State,
    families: Families,
    taps: Vec<Tap>,

    incoming: VecDeque<(ShardId, Batch)>,
    outgoing: Outgoing,
    /// The shards that may still publish, and those that may still forward a message.
    publishing: ShardSet,
    forwarding: ShardSet,
}

impl Broker {
    /// `store` is what the shard has recovered.
    pub fn new(shard: ShardId, setup: Setup, store: Store, now: Time) -> Self {
        let Setup { placement, tuning, boot, secret } = setup;
        let meter = Meter::new(tuning.limits.memory / placement.shard_count(), tuning.limits.max_payload);
        let mut broker = Self {
            shard,
            tuning: tuning.clone(),
            policies: Policies::new(&[]),
            rights: Rights::default(),
            secret,
            now,
            next_id: ConnectionId(u64::from(boot) << ConnectionId::SERIAL_BITS | (u64::from(shard.0) + 1)),
            connections: Connections::new(meter),
            subscriptions: Slab::new(),
            windows: Vec::new(),
            pools: Vec::new(),
            pressure: Pressure::default(),
            untold_discards: UntoldDiscards::default(),
            backed_up: ShardSet::default(),
            held_back: HashSet::default(),
            no_label: Label::default(),
            completed: Vec::new(),
            operators: HashMap::default(),
            audiences: Audiences::default(),
            store,
            gate: Gate::default(),
            flows: Flows::default(),
            takers: Takers::default(),
            rounds: Rounds::default(),
            confirms: None,
            targets: intake::Targets::default(),
            scratch: dispatch::Scratch::default(),
            has_more: true,
            clerk: Clerk::default(),
            amqp: amqp::State::default(),
            families: Families::default(),
            taps: Vec::new(),
            incoming: VecDeque::new(),
            outgoing: Outgoing::new(placement.shard_count()),
            publishing: placement.shards(),
            forwarding: placement.shards(),
            placement,
        };
        broker.retune(tuning);
        broker.store.catalog.settings.clone().users().for_each(|user| broker.set_user(&user.name, Some(user.clone())));
        let recovered: Vec<_> = broker.store.backlogs.iter().map(|(key, _)| BacklogKey(key as u32)).collect();
        recovered.into_iter().for_each(|key| broker.open_flow(key));
        broker.store.catalog.clone().iter().for_each(|durable| broker.start_collecting(durable));
        broker.start_amqp();
        broker.recover_untold_discards();
        broker
    }

    /// A shard whose store has no disk behind it, for tests and benchmarks of all else.
    pub fn without_disk(shard: ShardId, placement: Placement, limits: Limits) -> Self {
        let setup = Setup { placement, tuning: Tuning { limits, ..Tuning::default() }, boot: 1, secret: [0; 16] };
        Self::new(shard, setup, Store::without_disk(shard.0), Time::default())
    }

    #[inline]
    pub fn limits(&self) -> &Limits {
        &self.tuning.limits
    }

    pub fn open(&mut self, encoder: Box<dyn Encoder>) -> Slot {
        let id = self.make_id();
        self.count(Counter::ConnectionsOpened, 1);
        self.connections.open(id, Outbox::new(encoder, self.tuning.limits.outbox, &self.connections.meter))
    }

    fn make_id(&mut self) -> ConnectionId {
        let next = ConnectionId(self.next_id.0 + self.placement.shard_count() as u64);
        std::mem::replace(&mut self.next_id, next)
    }

    pub fn directory_id(&self) -> u64 {
        self.store.directory_id
    }

    pub fn secret(&self) -> [u8; 16] {
        self.secret
    }

    /// Replaces the encoder that the connection was opened with, for what is not yet encoded.
    pub fn set_encoder(&mut self, slot: Slot, encoder: Box<dyn Encoder>) {
        self.connections.outbox(slot).set_encoder(encoder);
    }

    pub fn connection_id(&self, slot: Slot) -> ConnectionId {
        self.connections[slot].id
    }

    /// Forgets a connection. What it has published is still delivered.
    pub fn remove(&mut self, slot: Slot) {
        self.unsubscribe_all(slot);
        self.connections.remove(slot);
    }

    /// Sends the bytes that `write` appends, after all that is already waiting for the connection.
    pub fn reply(&mut self, slot: Slot, write: impl FnOnce(&mut Vec<u8>)) {
        self.connections.budget.spend_on_input(0);
        self.connections.outbox(slot).reply(false, write);
    }

    /// The same, but ahead of all that has not been encoded.
    pub fn reply_first(&mut self, slot: Slot, write: impl FnOnce(&mut Vec<u8>)) {
        self.connections.outbox(slot).reply(true, write);
    }

    /// Counts what a session holds of frames that are not yet whole against the memory budget.
    pub fn hold_input(&mut self, slot: Slot, bytes: usize) {
        self.connections[slot].input.set(bytes);
    }

    /// Counts a copy of the output that is being sent against the memory budget, until [`Broker::sent`].
    pub fn hold_output(&mut self, slot: Slot, bytes: usize) {
        self.connections.hold_output(slot, bytes);
    }

    /// Whether a socket has not yet taken the connection's last output.
    pub fn is_sending(&self, slot: Slot) -> bool {
        self.connections.peek_outbox(slot).sending_bytes() > 0
    }

    pub fn losses(&self, slot: Slot) -> Losses {
        self.connections.peek_outbox(slot).losses()
    }

    /// A connection that must be closed.
    pub fn next_condemned(&mut self) -> Option<(Slot, Eviction)> {
        self.connections.next_condemned()
    }

    pub fn has_sent_all(&self, slot: Slot) -> bool {
        self.connections.peek_outbox(slot).is_idle()
    }

    /// Whether the client keeps asking and does not read the answers, which may not be dropped.
    pub fn is_overrun(&self, slot: Slot) -> bool {
        self.connections.peek_outbox(slot).is_overrun()
    }

    /// Whether this turn has done its share. Sessions then leave the rest of their input for a later one.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.connections.budget.is_spent()
    }

    /// Counts input that led to no other call against the turn's share.
    pub fn count_input(&mut self, bytes: usize) {
        self.connections.budget.spend_on_input(bytes);
    }

    /// Whether nothing is left of any subscription, backlog or message.
    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        let is_unused = self.subscriptions.is_empty() && self.takers.is_empty() && self.audiences.is_empty();
        is_unused && self.store.is_empty() && self.store.backlogs.is_empty() && self.flows.is_quiet()
    }

    /// Gives `work` a turn's share of its own, for what must be done before something else can be decided.
    fn beyond_budget(&mut self, work: impl FnOnce(&mut Self)) {
        let before = std::mem::take(&mut self.connections.budget);
        work(self);
        self.connections.budget.add(&before);
    }

    /// Whether backlogs still give out messages. After [`Broker::stop`], only what is assigned departs.
    fn is_serving(&self) -> bool {
        self.publishing.contains(self.shard)
    }

    fn wait(&mut self, slot: Slot) -> Wait {
        self.connections[slot].waiting = true;
        Wait
    }
}
