//! Knows which message is the oldest of each order key, since only that one may be with a receiver.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::mem;

use super::split_map::SplitMap;
use crate::message::IdMap;
use crate::message::stored::{MessageId, OrderKey};

#[derive(Default)]
pub struct KeyOrder {
    keys: IdMap<OrderKey>,
    lines: SplitMap<OrderKey, Line>,
}

/// The messages that have one key.
struct Line {
    first: MessageId,
    #[expect(clippy::box_collection, reason = "most keys have one message, and a small line saves cache misses")]
    rest: Option<Box<BTreeSet<MessageId>>>,
}

impl KeyOrder {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.keys.len()
    }

    #[inline]
    pub fn has_key(&self, key: OrderKey) -> bool {
        self.lines.get(&key).is_some()
    }

    pub fn iter_from(&self, first: MessageId) -> impl Iterator<Item = (MessageId, OrderKey)> {
        self.keys.iter_from(first).map(|(id, &key)| (id, key))
    }

    pub fn key_of(&self, id: MessageId) -> Option<OrderKey> {
        self.keys.get(id).copied()
    }

    /// Whether an older message has the same key.
    pub fn is_behind(&self, id: MessageId) -> bool {
        self.keys.get(id).and_then(|key| self.lines.get(key)).is_some_and(|line| line.first != id)
    }

    /// Adds a message. Gives the one that is now behind another: the new one, or in a recovery the one that was first.
    #[inline]
    pub fn add(&mut self, id: MessageId, key: OrderKey) -> Option<MessageId> {
        self.keys.insert(id, key);
        let line = self.lines.part(&key).entry(key).or_insert(Line { first: id, rest: None });
        let behind = if id < line.first { mem::replace(&mut line.first, id) } else { id };
        (behind != line.first).then(|| line.rest.get_or_insert_default().insert(behind)).map(|_| behind)
    }

    /// Removes a message, and gives the one that has become the first of its key by that.
    #[inline]
    pub fn remove(&mut self, id: MessageId) -> Option<MessageId> {
        let key = self.keys.remove(id)?;
        let Entry::Occupied(mut entry) = self.lines.part(&key).entry(key) else { unreachable!("each key has a line") };
        let line = entry.get_mut();
        if line.first != id {
            line.rest.iter_mut().for_each(|rest| _ = rest.remove(&id));
            return None;
        }
        let next = line.rest.as_mut().and_then(|rest| rest.pop_first());
        match next {
            Some(next) => line.first = next,
            None => _ = entry.remove(),
        }
        next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_of_a_key_is_first_in_whatever_order_they_come_and_go() {
        let (mut order, [a, b]) = (KeyOrder::default(), [b"a", b"b"].map(|key| OrderKey::new(key).unwrap()));
        let behind =
            [(5, a), (6, b), (7, a), (3, a), (9, a)].map(|(id, key)| order.add(MessageId(id), key).map(|it| it.0));
        assert_eq!(behind, [None, None, Some(7), Some(5), Some(9)]);
        assert_eq!([3, 5, 6].map(|id| order.is_behind(MessageId(id))), [false, true, false]);
        let next = [7, 3, 6, 5, 9].map(|id| order.remove(MessageId(id)).map(|it| it.0));
        assert_eq!(next, [None, Some(5), None, Some(9), None]);
        assert!(order.is_empty() && order.lines.get(&a).is_none());
    }
}
