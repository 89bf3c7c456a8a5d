//! Shards' numbers, and which shard owns an address or a named queue.

use std::fmt;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::address::{Address, Filter, Step, Subject};
pub use crate::log::MAX_COPIES;
use crate::message::ConnectionId;

/// The most shards in a broker.
pub const MAX_SHARDS: usize = 256;

/// A shard's number, from 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct ShardId(pub u8);

impl ShardId {
    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }
}

impl fmt::Display for ShardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl ConnectionId {
    /// The home that has made this ID. It means something only in a cluster, where a home's IDs rise by [`MAX_SHARDS`].
    pub fn home(self) -> ShardId {
        ShardId((self.0.wrapping_sub(1) % MAX_SHARDS as u64) as u8)
    }
}

/// A set of shards. Iterating takes them out of it, lowest first, at no cost for those that are not in it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct ShardSet(pub [u64; MAX_SHARDS / 64]);

impl ShardSet {
    #[inline]
    pub fn insert(&mut self, shard: ShardId) {
        self.0[shard.index() / 64] |= 1 << (shard.0 % 64);
    }

    #[inline]
    pub fn remove(&mut self, shard: ShardId) {
        self.0[shard.index() / 64] &= !(1 << (shard.0 % 64));
    }

    #[inline]
    pub fn contains(&self, shard: ShardId) -> bool {
        self.0[shard.index() / 64] & (1 << (shard.0 % 64)) != 0
    }

    #[inline]
    pub fn insert_all(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(mine, theirs)| *mine |= theirs);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.iter().fold(0, |any, word| any | word) == 0
    }

    /// Calls `visit` for each shard. It is quicker than iterating, since it changes nothing.
    #[inline(always)]
    pub fn visit(&self, mut visit: impl FnMut(ShardId)) {
        for (index, mut word) in self.0.into_iter().enumerate() {
            while word != 0 {
                visit(ShardId((index * 64) as u8 + word.trailing_zeros() as u8));
                word &= word - 1;
            }
        }
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }
}

impl Iterator for ShardSet {
    type Item = ShardId;

    #[inline]
    fn next(&mut self) -> Option<ShardId> {
        let (index, word) = self.0.iter_mut().enumerate().find(|(_, word)| **word != 0)?;
        let shard = index * 64 + word.trailing_zeros() as usize;
        *word &= *word - 1;
        Some(ShardId(shard as u8))
    }
}

impl FromIterator<ShardId> for ShardSet {
    fn from_iter<I: IntoIterator<Item = ShardId>>(shards: I) -> Self {
        let mut set = Self::default();
        shards.into_iter().for_each(|shard| set.insert(shard));
        set
    }
}

/// Gives each family one owner, by a hash that is the same in every run and release.
///
/// A family is one channel, or a subject's first word, or its first few if that word is *spread*.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    shards: usize,
    spreads: HashMap<Box<[u8]>, usize>,
    /// Says by a word's first byte whether the word may be spread, which saves most messages a lookup.
    may_spread: [bool; 256],
}

impl Placement {
    pub fn new<'a>(shards: usize, spreads: impl IntoIterator<Item = (&'a str, usize)>) -> Self {
        assert!((1..=MAX_SHARDS).contains(&shards));
        let spreads = [(Subject::INBOX, 2)].into_iter().chain(spreads);
        let spreads: HashMap<Box<[u8]>, _> = spreads.map(|(word, words)| (word.as_bytes().into(), words)).collect();
        let may_spread = std::array::from_fn(|byte| spreads.keys().any(|word| word.first() == Some(&(byte as u8))));
        Self { shards, spreads, may_spread }
    }

    pub fn shard_count(&self) -> usize {
        self.shards
    }

    pub fn shards(&self) -> ShardSet {
        (0..self.shards).map(|shard| ShardId(shard as u8)).collect()
    }

    #[inline(always)]
    pub fn owner(&self, address: Address<'_>) -> ShardId {
        if self.shards == 1 { ShardId(0) } else { self.owner_of_family(self.family_hash(address)) }
    }

    pub fn owner_of_queue(&self, host: &str, name: &str) -> ShardId {
        self.owner_of_family(xxh3_64_with_seed(name.as_bytes(), xxh3_64(host.as_bytes())))
    }

    /// Gives a hash that is equal for the addresses of one family.
    #[inline(always)]
    pub fn family_hash(&self, address: Address<'_>) -> u64 {
        match address {
            Address::Subject(subject) => xxh3_64(self.family(subject)),
            Address::Channel(channel) => xxh3_64(channel.as_bytes()),
        }
    }

    /// Every shard that may own an address which passes `filter`.
    pub fn owners(&self, filter: &Filter) -> ShardSet {
        let certain = match filter {
            Filter::Channels(set) => set.ranges().iter().map(|range| Some(self.owner(range.only()?.into()))).collect(),
            Filter::Subjects(pattern) => {
                let word = |step| if let Step::Word(word) = step { Some(word) } else { None };
                let family_words =
                    pattern.steps().next().and_then(word).map_or(1, |first| self.spread(first.as_bytes()));
                let family: Option<Vec<_>> = pattern.steps().take(family_words).map(word).collect();
                family.map(|words| ShardSet::from_iter([self.owner_of_family(xxh3_64(words.join(".").as_bytes()))]))
            }
        };
        certain.unwrap_or_else(|| self.shards())
    }

    #[inline]
    pub fn family<'a>(&self, subject: Subject<'a>) -> &'a [u8] {
        let mut words = subject.words();
        let first = words.next().unwrap_or_default();
        if first.first().is_none_or(|&byte| !self.may_spread[usize::from(byte)]) {
            return first;
        }
        let more: usize = words.take(self.spread(first) - 1).map(|word| 1 + word.len()).sum();
        &subject.as_bytes()[..first.len() + more]
    }

    #[inline]
    fn spread(&self, first_word: &[u8]) -> usize {
        self.spreads.get(first_word).copied().unwrap_or(1)
    }

    #[inline]
    fn owner_of_family(&self, hash: u64) -> ShardId {
        ShardId((((hash >> 32) * self.shards as u64) >> 32) as u8)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::address::{ChannelSet, Pattern};

    fn owners_of(placement: &Placement, subject: impl Fn(usize) -> String) -> usize {
        (0..200).map(|n| placement.owner(Subject::new(&subject(n)).unwrap().into())).collect::<ShardSet>().len()
    }

    #[test]
    fn a_first_word_has_one_owner_unless_it_is_spread() {
        let placement = Placement::new(8, [("ais", 2)]);
        assert_eq!(owners_of(&placement, |n| format!("ICE.{n}")), 1);
        assert_eq!(owners_of(&placement, |n| format!("ais.{n}")), 8);
        assert_eq!(owners_of(&placement, |n| format!("ais.cell.{n}")), 1);
        assert_eq!(owners_of(&placement, |n| format!("_INBOX.{n}")), 8);
    }

    #[test]
    fn a_filter_inside_one_family_needs_one_owner() {
        let placement = Placement::new(200, [("ais", 2)]);
        let subjects = |text: &str| placement.owners(&Pattern::new(text).unwrap().into()).len();
        assert_eq!(["ICE", "ICE.*", "ais.cell", "ais", "*.A"].map(subjects), [1, 1, 1, 200, 200]);
        let channels = |text: &str| placement.owners(&text.parse::<ChannelSet>().unwrap().into()).len();
        assert_eq!(["abcd", "abc", "abcd-f"].map(channels), [1, 200, 200]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_filter_reaches_the_owner_of_all_that_it_matches(pattern in r"[abc*#](\.[abc*#]){0,2}", exact: bool) {
            let placement = Placement::new(100, [("b", 2), ("c", 3)]);
            let filter = Filter::from(if exact { Pattern::exact(&pattern) } else { Pattern::new(&pattern) }.unwrap());
            for subject in ["a", "b", "c", "a.b", "b.a", "b.c", "c.a", "a.b.c", "b.a.a", "c.a.b", "c.a.b.c"] {
                let address = Subject::new(subject).unwrap().into();
                prop_assert!(!filter.matches(address) || placement.owners(&filter).contains(placement.owner(address)));
            }
        }
    }
}
