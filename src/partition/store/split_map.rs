//! A hash map for millions of entries. It splits into parts that grow one at a time, so that it never pauses for long.

use std::hash::{BuildHasher, Hash};
use std::mem;

use foldhash::HashMap;
use foldhash::fast::RandomState;

/// A map of up to this many entries stays in one part.
const MAX_WHOLE: usize = 16 * 1024;
const PARTS: usize = 256;

pub struct SplitMap<K, V> {
    parts: Vec<HashMap<K, V>>,
    hasher: RandomState,
}

impl<K, V> Default for SplitMap<K, V> {
    fn default() -> Self {
        Self { parts: vec_of(1), hasher: RandomState::default() }
    }
}

fn vec_of<K, V>(parts: usize) -> Vec<HashMap<K, V>> {
    (0..parts).map(|_| HashMap::default()).collect()
}

impl<K: Hash + Eq, V> SplitMap<K, V> {
    #[inline]
    pub fn get(&self, key: &K) -> Option<&V> {
        self.parts[self.index(key)].get(key)
    }

    /// Gives the part that has this key, or is to get it.
    #[inline]
    pub fn part(&mut self, key: &K) -> &mut HashMap<K, V> {
        if self.parts.len() == 1 && self.parts[0].len() >= MAX_WHOLE {
            self.split();
        }
        let index = self.index(key);
        &mut self.parts[index]
    }

    #[inline]
    fn index(&self, key: &K) -> usize {
        self.hasher.hash_one(key) as usize & (self.parts.len() - 1)
    }

    #[cold]
    fn split(&mut self) {
        for (key, value) in mem::replace(&mut self.parts, vec_of(PARTS)).into_iter().flatten() {
            self.part(&key).insert(key, value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_entry_is_found_after_the_split() {
        let mut map = SplitMap::default();
        (0..2 * MAX_WHOLE).for_each(|key| _ = map.part(&key).insert(key, !key));
        assert!(map.parts.len() == PARTS && (0..2 * MAX_WHOLE).all(|key| map.get(&key) == Some(&!key)));
    }
}
