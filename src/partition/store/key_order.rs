//! Knows which message is the oldest of each order key, since only that one may be with a receiver.
//!
//! Among a million keys, looking one up misses the processor's caches. So only a new message does that, and a removal
//! goes straight to its key's line.

use std::collections::BTreeSet;
use std::mem;

use slab::Slab;

use super::split_map::SplitMap;
use crate::message::IdMap;
use crate::message::stored::{MessageId, OrderKey};

/// With room for more lines than this, the memory is given back once no message is left.
const MAX_IDLE_LINES: usize = 1024;

#[derive(Default)]
pub struct KeyOrder {
    lines: Slab<Line>,
    by_message: IdMap<u32>,
    /// A key stays here after its line has gone, until its room is needed.
    by_key: SplitMap<OrderKey, u32>,
}

/// The messages that have one key, oldest first. Most keys have one or two, which need no allocation.
struct Line {
    key: OrderKey,
    first: MessageId,
    second: Option<MessageId>,
    #[expect(clippy::box_collection, reason = "a small line saves cache misses")]
    rest: Option<Box<BTreeSet<MessageId>>>,
}

fn is_current(lines: &Slab<Line>, key: OrderKey, line: u32) -> bool {
    lines.get(line as usize).is_some_and(|line| line.key == key)
}

impl KeyOrder {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.by_message.is_empty()
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.by_message.len()
    }

    #[inline]
    pub fn has_key(&self, key: OrderKey) -> bool {
        self.by_key.get(&key).is_some_and(|&line| is_current(&self.lines, key, line))
    }

    pub fn iter_from(&self, first: MessageId) -> impl Iterator<Item = (MessageId, OrderKey)> {
        self.by_message.iter_from(first).map(|(id, &line)| (id, self.lines[line as usize].key))
    }

    pub fn key_of(&self, id: MessageId) -> Option<OrderKey> {
        self.by_message.get(id).map(|&line| self.lines[line as usize].key)
    }

    /// Whether an older message has the same key.
    pub fn is_behind(&self, id: MessageId) -> bool {
        self.by_message.get(id).is_some_and(|&line| self.lines[line as usize].first != id)
    }

    /// Adds a message. Gives the one that is now behind another: the new one, or in a recovery the one that was first.
    #[inline]
    pub fn add(&mut self, id: MessageId, key: OrderKey) -> Option<MessageId> {
        if !self.by_message.is_after_all(id) && self.by_message.contains(id) {
            return self.is_behind(id).then_some(id);
        }
        let (part, lines) = (self.by_key.part(&key), &mut self.lines);
        let Some(index) = part.get(&key).copied().filter(|&line| is_current(lines, key, line)) else {
            if part.len() == part.capacity() {
                part.retain(|&key, &mut line| is_current(lines, key, line));
                part.reserve(part.len());
            }
            let index = lines.insert(Line { key, first: id, second: None, rest: None }) as u32;
            part.insert(key, index);
            self.by_message.insert(id, index);
            return None;
        };
        self.by_message.insert(id, index);
        let line = &mut lines[index as usize];
        let behind = if id < line.first { mem::replace(&mut line.first, id) } else { id };
        match line.second.replace(line.second.map_or(behind, |second| second.min(behind))) {
            Some(second) => _ = line.rest.get_or_insert_default().insert(second.max(behind)),
            None => line.rest = None,
        }
        Some(behind)
    }

    /// Removes a message, and gives the one that has become the first of its key by that.
    #[inline]
    pub fn remove(&mut self, id: MessageId) -> Option<MessageId> {
        let index = self.by_message.remove(id)? as usize;
        let line = &mut self.lines[index];
        let Some(second) = line.second else {
            self.lines.remove(index);
            if self.lines.is_empty() && self.lines.capacity() > MAX_IDLE_LINES {
                *self = Self::default();
            }
            return None;
        };
        if id > second {
            line.rest.iter_mut().for_each(|rest| _ = rest.remove(&id));
            return None;
        }
        line.second = line.rest.as_mut().and_then(|rest| rest.pop_first());
        (id == line.first).then(|| line.first = second).map(|()| second)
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
        assert!(order.is_empty() && !order.has_key(a));
    }

    #[test]
    fn it_agrees_with_a_plain_tree_while_keys_come_and_go() {
        let (mut rng, mut order, mut model) = (fastrand::Rng::with_seed(1), KeyOrder::default(), BTreeSet::new());
        let first = |model: &BTreeSet<_>, key| {
            model.range((key, MessageId(0))..).next().filter(|it: &&(_, _)| it.0 == key).map(|it| it.1)
        };
        for step in 0..20_000_u32 {
            let (id, new) =
                (MessageId(rng.u64(..200)), OrderKey::new(&(step / 50 + rng.u32(..9)).to_le_bytes()).unwrap());
            assert_eq!(order.has_key(new), first(&model, new).is_some());
            if let Some(key) = order.key_of(id) {
                let was_first = first(&model, key) == Some(id);
                assert!(order.is_behind(id) != was_first && model.remove(&(key, id)));
                assert_eq!(order.remove(id), first(&model, key).filter(|_| was_first));
            } else {
                assert_eq!(order.add(id, new), first(&model, new).map(|it| it.max(id)));
                model.insert((new, id));
            }
        }
        assert!(order.by_key.part(&OrderKey([0; 8])).len() < 300, "the keys that are gone are still listed");
    }
}
