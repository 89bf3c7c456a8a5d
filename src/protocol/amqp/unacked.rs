//! Holds a channel's unacknowledged deliveries, in the order of their delivery tags.

use crate::message::stored::MessageId;
use crate::message::{Disposition, IdMap};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delivered {
    pub subscription: u64,
    pub id: MessageId,
}

/// What a client has said of one delivery.
pub struct Settlement {
    pub tag: u64,
    pub delivered: Delivered,
    pub disposition: Disposition,
}

/// Tags are consecutive, so a lookup is usually one index into a chunk. Chunks are freed as they empty, so a delivery
/// that is never acknowledged keeps no memory of those after it, and dropping a million is quick.
#[derive(Default)]
pub struct Unacked(IdMap<Delivered>);

/// Spaces tags as consecutive message IDs are spaced, which is what the map guesses by.
#[inline]
fn key(tag: u64) -> Option<MessageId> {
    tag.checked_mul(1 << MessageId::LOW_BITS).map(MessageId)
}

impl Unacked {
    #[inline]
    pub fn insert(&mut self, tag: u64, delivered: Delivered) {
        self.0.insert(key(tag).expect("a channel has fewer than 2^55 deliveries"), delivered);
    }

    #[inline]
    pub fn contains(&self, tag: u64) -> bool {
        key(tag).is_some_and(|key| self.0.contains(key))
    }

    #[inline]
    pub fn remove(&mut self, tag: u64) -> Option<Delivered> {
        self.0.remove(key(tag)?)
    }

    /// Gives the oldest tag, if that is at most `last`.
    #[inline]
    pub fn first_through(&self, last: u64) -> Option<u64> {
        self.0.first().map(|(key, _)| key.0 >> MessageId::LOW_BITS).filter(|&tag| tag <= last)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_an_ordered_map_where_the_keys_pass_32_bits() {
        let (mut unacked, mut model, mut rng) = (Unacked::default(), BTreeMap::new(), fastrand::Rng::with_seed(1));
        let first = (1 << (32 - MessageId::LOW_BITS)) - 3000;
        for tag in first..first + 6000 {
            let delivered = Delivered { subscription: tag % 3, id: MessageId(rng.u64(..)) };
            unacked.insert(tag, delivered);
            model.insert(tag, delivered);
            let other = rng.u64(first..=tag + 1);
            assert_eq!(unacked.contains(other), model.contains_key(&other));
            assert_eq!(unacked.remove(other), model.remove(&other));
            assert_eq!(unacked.first_through(other), model.range(..=other).next().map(|(&tag, _)| tag));
        }
    }

    #[test]
    fn a_huge_tag_is_not_taken_for_a_small_one() {
        let mut unacked = Unacked::default();
        unacked.insert(1, Delivered { subscription: 0, id: MessageId(0) });
        assert!(!unacked.contains(1 << 63 | 1) && unacked.remove(1 << 63 | 1).is_none());
    }
}
