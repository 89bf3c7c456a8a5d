//! Bit sets of places in a long subject, with which the trie matches 64 places at a time.

use std::{iter, mem};

/// Bit `n` stands for the place behind `n` words. All the sets for one subject have the same size.
#[derive(Clone)]
pub struct Positions(Box<[u64]>);

impl Positions {
    /// Makes an empty set for a subject of this many words.
    pub fn new(words: usize) -> Self {
        Self(vec![0; words / 64 + 1].into())
    }

    /// Makes the set of all places from `first` to the end of a subject of this many words.
    pub fn onwards(first: usize, words: usize) -> Self {
        let mut set = Self::new(words);
        set.0[first / 64..].fill(u64::MAX);
        set.0[first / 64] &= u64::MAX << (first % 64);
        set.0[words / 64] &= u64::MAX >> (63 - words % 64);
        set
    }

    pub fn insert(&mut self, place: usize) {
        self.0[place / 64] |= 1 << (place % 64);
    }

    pub fn contains(&self, place: usize) -> bool {
        self.0[place / 64] >> (place % 64) & 1 == 1
    }

    pub fn count(&self) -> usize {
        self.0.iter().map(|block| block.count_ones() as usize).sum()
    }

    /// Gives the places that are in the set, lowest first.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().enumerate().flat_map(|(index, &block)| {
            let rests = iter::successors(Some(block), |rest| Some(rest & rest.wrapping_sub(1)));
            rests.take_while(|&rest| rest != 0).map(move |rest| index * 64 + rest.trailing_zeros() as usize)
        })
    }

    /// Moves the places that are also in `starts` on by one word, and returns them if there are any.
    pub fn advance(&self, starts: &Self) -> Option<Self> {
        let (both, mut carry) = (self.0.iter().zip(&starts.0).map(|(own, other)| own & other), 0);
        let is_any = both.clone().any(|block| block != 0);
        is_any.then(|| Self(both.map(|block| block << 1 | mem::replace(&mut carry, block >> 63)).collect()))
    }
}
