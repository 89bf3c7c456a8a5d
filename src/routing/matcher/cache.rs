//! Remembers which filters each recent address has passed. Matching an unknown address is left to the caller.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::FilterId;
use super::channels::start_of;
use crate::address::{Address, Filter, Subject};

const MAX_ENTRIES: usize = 48 * 1024;
const MAX_ADDRESS_BYTES: usize = 4 * 1024 * 1024;
const MAX_RESULTS: usize = 1024 * 1024;
/// A miss counts as at least this many steps of matching.
const STEPS_OF_A_MISS: usize = 16;
const MAX_STEPS_WHILE_FULL: usize = 16 * MAX_ENTRIES * STEPS_OF_A_MISS;
const PREFIX_BUCKETS: usize = 4096;

/// Addresses and results lie in two shared arrays, so that a miss allocates nothing. A full cache takes no more for
/// a while, since filling it costs more than it gives if few addresses come twice, and then starts again.
///
/// A filter that comes or goes outdates only the addresses beneath its literal prefix: churn in one family leaves
/// the others cached.
pub struct Cache {
    entries: Vec<Entry>,
    /// The indices of the entries, by hash. Holding only indices keeps the table in the processor's cache.
    places: HashTable<u32>,
    /// The index that was found last. It is tried first, since messages to one address often come in runs.
    last: usize,
    /// The steps that misses have taken since the cache became full.
    steps_while_full: usize,
    addresses: Vec<u8>,
    results: Vec<FilterId>,
    found: Vec<FilterId>,
    changes: Changes,
}

/// Writes an address's result into an empty list, and says how many steps that took.
pub trait Find: FnOnce(&mut Vec<FilterId>) -> usize {}

impl<F: FnOnce(&mut Vec<FilterId>) -> usize> Find for F {}

struct Entry {
    hash: u64,
    address: Range<u32>,
    is_channel: bool,
    result: Range<u32>,
    checked_at: u64,
}

/// Records when a filter last changed beneath each prefix, by the prefix's hash. Time is a count of changes.
struct Changes {
    now: u64,
    by_prefix: Box<[u64]>,
    hasher: RandomState,
}

impl Default for Cache {
    fn default() -> Self {
        let changes = Changes { now: 0, by_prefix: vec![0; PREFIX_BUCKETS].into(), hasher: RandomState::default() };
        let (entries, places, last, steps_while_full, addresses, results, found) = Default::default();
        Self { entries, places, last, steps_while_full, addresses, results, found, changes }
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

    /// Returns the result for `address`, and calls `find` only if that is not cached.
    #[inline(always)]
    pub fn get_or_find(&mut self, address: &Address<'_>, find: impl Find) -> &[FilterId] {
        if !self.is_at(self.last, address) {
            let hash = self.changes.hasher.hash_one(address.as_bytes());
            match self.places.find(
                hash,
                #[inline(always)]
                |&place| self.is_at(place as usize, address),
            ) {
                Some(&place) => self.last = place as usize,
                None => return self.add(hash, address, find),
            }
        }
        if self.entries[self.last].checked_at != self.changes.now {
            return self.check_last(address, find);
        }
        part(&self.results, &self.entries[self.last].result)
    }

    #[inline(always)]
    fn is_at(&self, place: usize, address: &Address<'_>) -> bool {
        let Some(entry) = self.entries.get(place) else { return false };
        entry.is_channel == matches!(address, Address::Channel(_))
            && is_same(part(&self.addresses, &entry.address), address.as_bytes())
    }

    #[inline(never)]
    fn add(&mut self, hash: u64, address: &Address<'_>, find: impl Find) -> &[FilterId] {
        self.found.clear();
        let steps = find(&mut self.found);
        if self.entries.len() >= MAX_ENTRIES
            || self.addresses.len() >= MAX_ADDRESS_BYTES
            || self.results.len() >= MAX_RESULTS
        {
            self.steps_while_full += steps.max(STEPS_OF_A_MISS);
            if self.steps_while_full >= MAX_STEPS_WHILE_FULL {
                self.clear();
            }
            return &self.found;
        }
        self.last = self.entries.len();
        self.entries.push(Entry {
            hash,
            address: append(&mut self.addresses, address.as_bytes()),
            is_channel: matches!(address, Address::Channel(_)),
            result: append(&mut self.results, &self.found),
            checked_at: self.changes.now,
        });
        self.places.insert_unique(hash, self.last as u32, |&place| self.entries[place as usize].hash);
        &self.found
    }

    /// Returns the last entry's result, and first renews it if a filter that could match has come or gone since its
    /// last use.
    #[inline(never)]
    fn check_last(&mut self, address: &Address<'_>, find: impl Find) -> &[FilterId] {
        let entry = &mut self.entries[self.last];
        if self.changes.latest(address) <= std::mem::replace(&mut entry.checked_at, self.changes.now) {
            return part(&self.results, &self.entries[self.last].result);
        }
        self.found.clear();
        find(&mut self.found);
        if self.found.len() <= entry.result.len() {
            self.results[entry.result.start as usize..][..self.found.len()].copy_from_slice(&self.found);
            entry.result.end = entry.result.start + self.found.len() as u32;
        } else if self.results.len() < MAX_RESULTS {
            entry.result = append(&mut self.results, &self.found);
        } else {
            self.clear();
        }
        &self.found
    }

    fn clear(&mut self) {
        self.entries.clear();
        self.places.clear();
        self.addresses.clear();
        self.results.clear();
        self.steps_while_full = 0;
    }
}

/// Compares two addresses. For the usual lengths it saves a call, and starts at the end, where subjects differ most.
#[inline(always)]
fn is_same(one: &[u8], other: &[u8]) -> bool {
    match one.len() {
        len if len != other.len() => false,
        8..=16 => one.last_chunk::<8>() == other.last_chunk() && one.first_chunk::<8>() == other.first_chunk(),
        17..=32 => one.last_chunk::<16>() == other.last_chunk() && one.first_chunk::<16>() == other.first_chunk(),
        _ => one == other,
    }
}

impl Changes {
    fn bucket(&self, prefix: &[u8]) -> usize {
        // Hashing every prefix of a long NATS subject in full would take the square of its length.
        self.hasher.hash_one(&prefix[..prefix.len().min(Subject::MAX_BYTES)]) as usize % PREFIX_BUCKETS
    }

    fn note(&mut self, prefix: &[u8]) {
        self.now += 1;
        self.by_prefix[self.bucket(prefix)] = self.now;
    }

    /// Returns the time of the last change that could affect `address`.
    fn latest(&self, address: &Address<'_>) -> u64 {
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
        let result = cache.get_or_find(&Subject::new(subject).unwrap().into(), |found| {
            missed = true;
            found.push(subject.len() as u32);
            subject.len()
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
    fn addresses_of_any_length_differ_by_any_one_byte() {
        for (len, at) in (1..40).flat_map(|len| (0..len).map(move |at| (len, at))) {
            let (one, mut other) = (vec![b'a'; len], vec![b'a'; len]);
            assert!(is_same(&one, &other) && !is_same(&one, &other[1..]));
            other[at] = b'b';
            assert!(!is_same(&one, &other));
        }
    }

    #[test]
    fn the_cache_stays_bounded_however_many_addresses_pass() {
        let mut cache = Cache::default();
        for n in 0..3 * MAX_ENTRIES {
            assert!(misses(&mut cache, &format!("s.{n}")));
        }
        assert!(cache.entries.len() <= MAX_ENTRIES && cache.results.len() <= MAX_ENTRIES);
        assert!(!misses(&mut cache, "s.0"));
        assert!((0..=MAX_STEPS_WHILE_FULL / STEPS_OF_A_MISS).any(|_| !misses(&mut cache, "newly.busy")));
    }

    #[test]
    fn a_full_cache_starts_again_sooner_for_an_address_that_is_costly_to_match() {
        let mut cache = Cache::default();
        (0..MAX_ENTRIES).for_each(|n| assert!(misses(&mut cache, &format!("s.{n}"))));
        cache.get_or_find(&Subject::new("costly").unwrap().into(), |_| MAX_STEPS_WHILE_FULL);
        assert_eq!([(); 2].map(|()| misses(&mut cache, "costly")), [true, false]);
    }
}
