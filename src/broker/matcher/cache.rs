//! Remembers which filters each recent address passed.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::FilterId;
use super::channels::start_of;
use crate::address::{Address, Filter};

const MAX_ENTRIES: usize = 48 * 1024;
const MAX_ADDRESS_BYTES: usize = 4 * 1024 * 1024;
const MAX_RESULTS: usize = 1024 * 1024;
const PREFIX_BUCKETS: usize = 4096;

/// Addresses and results lie in two shared arrays, so that a miss allocates nothing. A full cache starts again.
///
/// A filter that comes or goes outdates only the addresses beneath its literal prefix: churn in one family leaves
/// the others cached.
pub struct Cache {
    entries: HashTable<Entry>,
    addresses: Vec<u8>,
    results: Vec<FilterId>,
    found: Vec<FilterId>,
    changes: Changes,
}

struct Entry {
    hash: u64,
    address: Range<u32>,
    is_channel: bool,
    result: Range<u32>,
    checked_at: u64,
}

/// When a filter last changed beneath each prefix, by the prefix's hash. Time is a count of changes.
struct Changes {
    now: u64,
    by_prefix: Box<[u64]>,
    hasher: RandomState,
}

impl Default for Cache {
    fn default() -> Self {
        let changes = Changes { now: 0, by_prefix: vec![0; PREFIX_BUCKETS].into(), hasher: RandomState::default() };
        Self { entries: HashTable::new(), addresses: vec![], results: vec![], found: vec![], changes }
    }
}

#[inline]
fn part<'a, T>(all: &'a [T], range: &Range<u32>) -> &'a [T] {
    &all[range.start as usize..range.end as usize]
}

fn append<T: Copy>(all: &mut Vec<T>, more: &[T]) -> Range<u32> {
    all.extend_from_slice(more);
    (all.len() - more.len()) as u32..all.len() as u32
}

impl Cache {
    pub fn outdate(&mut self, filter: &Filter) {
        match filter {
            Filter::Channels(set) => set.ranges().iter().for_each(|range| self.changes.note(&start_of(range))),
            Filter::Subjects(pattern) => self.changes.note(pattern.literal_start().as_bytes()),
        }
    }

    /// The result for `address`. If it is not known, `find` writes it into an empty list.
    #[inline]
    pub fn get_or_find(&mut self, address: Address<'_>, find: impl FnOnce(&mut Vec<FilterId>)) -> &[FilterId] {
        let (bytes, is_channel) = (address.as_bytes(), matches!(address, Address::Channel(_)));
        let hash = self.changes.hasher.hash_one(bytes);
        let is_it = |entry: &Entry| entry.is_channel == is_channel && part(&self.addresses, &entry.address) == bytes;
        let mut stale = None;
        if let Ok(mut slot) = self.entries.find_entry(hash, is_it) {
            let entry = slot.get_mut();
            if entry.checked_at == self.changes.now || self.changes.latest(address) <= entry.checked_at {
                entry.checked_at = self.changes.now;
                return part(&self.results, &entry.result);
            }
            stale = Some(slot.remove().0);
        }
        self.found.clear();
        find(&mut self.found);
        self.remember(hash, address, stale);
        &self.found
    }

    fn remember(&mut self, hash: u64, address: Address<'_>, mut stale: Option<Entry>) {
        if self.entries.len() >= MAX_ENTRIES
            || self.addresses.len() >= MAX_ADDRESS_BYTES
            || self.results.len() >= MAX_RESULTS
        {
            self.entries.clear();
            self.addresses.clear();
            self.results.clear();
            stale = None;
        }
        let result = match &stale {
            Some(Entry { result, .. }) if result.len() >= self.found.len() => {
                self.results[result.start as usize..][..self.found.len()].copy_from_slice(&self.found);
                result.start..result.start + self.found.len() as u32
            }
            _ => append(&mut self.results, &self.found),
        };
        let entry = Entry {
            hash,
            address: stale.map_or_else(|| append(&mut self.addresses, address.as_bytes()), |entry| entry.address),
            is_channel: matches!(address, Address::Channel(_)),
            result,
            checked_at: self.changes.now,
        };
        self.entries.insert_unique(hash, entry, |entry| entry.hash);
    }
}

impl Changes {
    fn bucket(&self, prefix: &[u8]) -> usize {
        self.hasher.hash_one(prefix) as usize % PREFIX_BUCKETS
    }

    fn note(&mut self, prefix: &[u8]) {
        self.now += 1;
        self.by_prefix[self.bucket(prefix)] = self.now;
    }

    /// The time of the last change that could bear on `address`.
    fn latest(&self, address: Address<'_>) -> u64 {
        let bytes = address.as_bytes();
        let ends_prefix = |&len: &usize| matches!(address, Address::Channel(_)) || bytes[len] == b'.';
        let lengths = (1..bytes.len()).filter(ends_prefix).chain([0, bytes.len()]);
        lengths.map(|len| self.by_prefix[self.bucket(&bytes[..len])]).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::{Pattern, Subject};

    /// Looks `subject` up, and says whether that was a miss.
    fn misses(cache: &mut Cache, subject: &str) -> bool {
        let mut missed = false;
        let result = cache.get_or_find(Subject::new(subject).unwrap().into(), |found| {
            missed = true;
            found.push(subject.len() as u32);
        });
        assert_eq!(result, [subject.len() as u32]);
        missed
    }

    #[test]
    fn churn_in_one_family_leaves_the_others_cached() {
        let mut cache = Cache::default();
        let others: Vec<_> = (0..1000).map(|n| format!("f{n}.x")).collect();
        assert!(others.iter().all(|subject| misses(&mut cache, subject)) && misses(&mut cache, "busy.x"));

        cache.outdate(&Pattern::new("busy.*").unwrap().into());
        assert!(misses(&mut cache, "busy.x"));
        // A prefix may share its bucket by chance; the empty one, which all subjects have, is set aside here.
        if cache.changes.bucket(b"busy") != cache.changes.bucket(b"") {
            assert!(others.iter().filter(|subject| misses(&mut cache, subject)).count() < 20);
        }
    }

    #[test]
    fn the_cache_stays_bounded_however_many_addresses_pass() {
        let mut cache = Cache::default();
        for n in 0..3 * MAX_ENTRIES {
            assert!(misses(&mut cache, &format!("s.{n}")));
        }
        assert!(cache.entries.len() <= MAX_ENTRIES && cache.results.len() <= MAX_ENTRIES);
    }
}
