//! An ordered map by a number that mostly rises by one, such as a stream's sequence number or a delivery tag.

use super::id_map::IdMap;
use super::stored::MessageId;

/// The highest number that a [`SequenceMap`] holds.
pub const MAX_SEQUENCE: u64 = (u64::MAX >> MessageId::LOW_BITS) - 1;

pub struct SequenceMap<V>(IdMap<V>);

impl<V> Default for SequenceMap<V> {
    fn default() -> Self {
        Self(IdMap::default())
    }
}

/// Spaces the numbers as consecutive message IDs are spaced, which is what the map guesses by. A client may name any
/// number, and all that are too high become one that is never in the map.
#[inline]
fn key(sequence: u64) -> MessageId {
    MessageId(sequence.min(MAX_SEQUENCE + 1) << MessageId::LOW_BITS)
}

#[inline]
fn sequence_of(key: MessageId) -> u64 {
    key.0 >> MessageId::LOW_BITS
}

impl<V> SequenceMap<V> {
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn contains(&self, sequence: u64) -> bool {
        self.0.contains(key(sequence))
    }

    #[inline]
    pub fn get(&self, sequence: u64) -> Option<&V> {
        self.0.get(key(sequence))
    }

    #[inline]
    pub fn get_mut(&mut self, sequence: u64) -> Option<&mut V> {
        self.0.get_mut(key(sequence))
    }

    /// Gives the value that the new one replaces.
    #[inline]
    pub fn insert(&mut self, sequence: u64, value: V) -> Option<V> {
        assert!(sequence <= MAX_SEQUENCE, "no count goes this high");
        self.0.insert(key(sequence), value)
    }

    #[inline]
    pub fn remove(&mut self, sequence: u64) -> Option<V> {
        self.0.remove(key(sequence))
    }

    #[inline]
    pub fn first(&self) -> Option<u64> {
        self.0.first().map(|(key, _)| sequence_of(key))
    }

    /// Gives the highest number that is at most `last`.
    #[inline]
    pub fn last_through(&self, last: u64) -> Option<u64> {
        self.0.last_through(key(last)).map(sequence_of)
    }

    /// Gives the lowest number that is at least `first`.
    #[inline]
    pub fn first_from(&self, first: u64) -> Option<u64> {
        if self.contains(first) { Some(first) } else { self.keys_from(first).next() }
    }

    pub fn count_from(&self, first: u64) -> usize {
        self.0.count_from(key(first))
    }

    pub fn iter_from(&self, first: u64) -> impl Iterator<Item = (u64, &V)> {
        self.0.iter_from(key(first)).map(|(key, value)| (sequence_of(key), value))
    }

    pub fn keys_from(&self, first: u64) -> impl Iterator<Item = u64> {
        self.iter_from(first).map(|(sequence, _)| sequence)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_finds_and_counts_as_a_tree_does() {
        let (mut random, mut map, mut tree) = (fastrand::Rng::with_seed(1), SequenceMap::default(), BTreeSet::new());
        // The numbers straddle a point at which the high half of their keys changes.
        let mut number = move || (1 << 23) - 2000 + random.u64(..4000);
        for round in 0..6000 {
            let (new, old, at) = (number(), number(), number());
            assert_eq!(map.insert(new, ()).is_none(), tree.insert(new));
            if round > 3000 {
                (old..old + 3).for_each(|old| assert_eq!(map.remove(old).is_some(), tree.remove(&old)));
            }
            assert_eq!(map.last_through(at), tree.range(..=at).next_back().copied());
            assert_eq!(map.first_from(at), tree.range(at..).next().copied());
            assert!(round % 50 > 0 || map.count_from(at) == tree.range(at..).count());
        }
        assert_eq!((map.last_through(u64::MAX), map.first_from(u64::MAX)), (tree.last().copied(), None));
    }
}
