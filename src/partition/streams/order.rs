//! Decides which of a consumer's new messages must be held, so that only the oldest of each order key is with a receiver.
//!
//! Only consumers with explicit acknowledgements keep that order. With the ack policy `all`, one acknowledgement covers
//! every earlier message, and so would cover the held ones too.

use foldhash::HashSet;

use super::append::subject_of;
use crate::address::Subject;
use crate::catalog::Policies;
use crate::catalog::stream::AckPolicy;
use crate::config::Rules;
use crate::message::Message;
use crate::message::stored::OrderKey;
use crate::partition::order_key::order_key_of;
use crate::partition::store::streams::{StoredConsumer, StoredStreams};

/// The most messages that one consumer holds. At this limit its cursor stops at the next that it would have to hold.
const MAX_HELD: usize = 2_000_000;
/// About how much memory a held message takes.
const HELD_BYTES: usize = 40;

/// What one round of deliveries has done to a consumer's keys. It is stored only at the round's end.
pub struct Order {
    is_kept: bool,
    /// The new messages that have keys, in rising order, whether they were delivered or held.
    pub keys: Vec<(u64, OrderKey)>,
    /// The keys of the new messages that were delivered.
    taken: HashSet<OrderKey>,
    /// How many messages the consumer holds, and how many of those are ready.
    pub held: u64,
    pub ready: u64,
    /// How many more it may hold.
    room: usize,
    /// The ready messages before this one have been dealt with.
    ready_from: u64,
    /// The ready messages, in rising order, that have left the stream or that the consumer's filters no longer pass.
    pub dropped: Vec<u64>,
}

impl Order {
    /// `memory` is the shard's share, of which all its consumers' held messages may take an eighth.
    pub fn new(streams: &StoredStreams, consumer: &StoredConsumer, memory: usize) -> Self {
        let (held, in_shard) = (consumer.keyed.held().len(), MAX_HELD.max(memory / 8 / HELD_BYTES));
        Self {
            is_kept: consumer.definition.config.ack_policy == AckPolicy::Explicit,
            keys: Vec::new(),
            taken: HashSet::default(),
            held: held as u64,
            ready: consumer.keyed.ready().len() as u64,
            room: MAX_HELD.saturating_sub(held).min(in_shard.saturating_sub(streams.held_count())),
            ready_from: 0,
            dropped: Vec::new(),
        }
    }

    /// Gives a new message's key. The policy is that of the message's subject, as it is for dead letters.
    #[inline]
    pub fn key_of(&self, policies: &mut Policies, message: Message<'_>) -> Option<OrderKey> {
        match () {
            () if !self.is_kept => None,
            () if policies.orders_any() => {
                order_key_of(&policies.rules_for_queue(Subject::trusted(subject_of(message))), message, true)
            }
            () if message.headers().is_empty() => None,
            () => order_key_of(&Rules::default(), message, true),
        }
    }

    /// Whether an older message has this key.
    #[inline]
    pub fn is_taken(&self, consumer: &StoredConsumer, key: OrderKey) -> bool {
        consumer.keyed.has_key(key) || self.taken.contains(&key)
    }

    /// Notes that a new message with this key has been delivered.
    pub fn take(&mut self, sequence: u64, key: OrderKey) {
        self.taken.insert(key);
        self.keys.push((sequence, key));
    }

    /// Holds a new message if the limits allow that, and says whether they did.
    pub fn hold(&mut self, sequence: u64, key: OrderKey) -> bool {
        let Some(room) = self.room.checked_sub(1) else { return false };
        (self.room, self.held) = (room, self.held + 1);
        self.keys.push((sequence, key));
        true
    }

    /// Gives the oldest held message whose turn has come.
    #[inline]
    pub fn next_ready(&self, consumer: &StoredConsumer) -> Option<u64> {
        if self.ready == 0 { None } else { consumer.keyed.ready().first_from(self.ready_from) }
    }

    /// Notes that the message from [`Order::next_ready`] is no longer held.
    pub fn release(&mut self, sequence: u64) {
        (self.held, self.ready, self.ready_from) = (self.held - 1, self.ready - 1, sequence + 1);
    }
}
