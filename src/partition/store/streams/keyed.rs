//! Knows the order keys of the messages that a consumer has come to and is not done with, and which of those it holds.

use crate::message::SequenceMap;
use crate::message::stored::{MessageId, OrderKey};
use crate::partition::store::key_order::KeyOrder;

/// Each of its messages is either unacknowledged or *held*. The cursor has passed a held one without delivering it,
/// because an older message had the same key.
#[derive(Default)]
pub struct Keyed {
    order: KeyOrder,
    held: SequenceMap<()>,
    ready: SequenceMap<()>,
}

impl Keyed {
    /// The most that one message takes in a record.
    pub const RECORD_BYTES: usize = 16;

    #[inline]
    pub fn count(&self) -> usize {
        self.order.count()
    }

    #[inline]
    pub fn has_key(&self, key: OrderKey) -> bool {
        self.order.has_key(key)
    }

    /// Whether a message that the consumer is not done with has a key.
    #[inline]
    pub fn contains(&self, sequence: u64) -> bool {
        !self.order.is_empty() && self.order.key_of(MessageId::at_offset(sequence)).is_some()
    }

    #[inline]
    pub fn held(&self) -> &SequenceMap<()> {
        &self.held
    }

    /// Gives the held messages that have become the oldest of their keys, and so may be delivered.
    #[inline]
    pub fn ready(&self) -> &SequenceMap<()> {
        &self.ready
    }

    pub fn iter_from(&self, first: u64) -> impl Iterator<Item = (u64, OrderKey)> {
        self.order.iter_from(MessageId::at_offset(first)).map(|(id, key)| (id.offset(), key))
    }

    /// Adds a message. In a recovery it may be here already, or be older than the others of its key.
    pub(super) fn add(&mut self, sequence: u64, key: OrderKey, is_held: bool) {
        let behind = self.order.add(MessageId::at_offset(sequence), key).map(MessageId::offset);
        if is_held {
            self.held.insert(sequence, ());
        }
        if is_held && behind != Some(sequence) {
            self.ready.insert(sequence, ());
        }
        behind.into_iter().for_each(|it| _ = self.ready.remove(it));
    }

    /// Stops holding a message. It keeps its place at the head of its key.
    #[inline]
    pub(super) fn release(&mut self, sequence: u64) {
        if self.held.remove(sequence).is_some() {
            self.ready.remove(sequence);
        }
    }

    /// Removes a message, which may make the next of its key ready.
    #[inline]
    pub(super) fn remove(&mut self, sequence: u64) {
        if self.order.is_empty() {
            return;
        }
        self.release(sequence);
        let next = self.order.remove(MessageId::at_offset(sequence)).map(MessageId::offset);
        if let Some(next) = next.filter(|&it| self.held.contains(it)) {
            self.ready.insert(next, ());
        }
    }
}
