//! The last `latest` message of each address that a partition owns.
//!
//! They are all in memory. A persistent one is logged with its message, and the rest when the broker stops.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Bound;

use slab::Slab;

use super::record::{Name, name_of};
use crate::address::Filter;
use crate::context::Deadlines;
use crate::log::Place;
use crate::message::stored::LastValue;
use crate::time::Time;

/// It stands for no entry in the list.
const NONE: u32 = u32::MAX;

pub struct LastValues {
    /// The keys of the subjects' entries, and then those of the channels'.
    index: [BTreeMap<Box<[u8]>, u32>; 2],
    entries: Slab<Entry>,
    /// The ends of a list of the entries in the order of their changes, so that an eviction needs no search.
    oldest: u32,
    newest: u32,
    deadlines: Deadlines<Time, u32>,
    /// The live record of each address that has one.
    pub(super) saved: BTreeMap<Name, Place>,
    bytes: usize,
    pub(super) limit: usize,
    version: u64,
}

pub struct Entry {
    pub value: LastValue,
    /// What [`LastValues::version`] was once the value had been set.
    pub version: u64,
    /// The log has this value, and not an earlier one.
    is_saved: bool,
    older: u32,
    newer: u32,
}

impl LastValues {
    pub(super) fn new(limit: usize) -> Self {
        let (index, entries, deadlines, saved) = Default::default();
        Self { index, entries, oldest: NONE, newest: NONE, deadlines, saved, bytes: 0, limit, version: 0 }
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// It rises with each change, so a scan that takes several turns can tell the values that are newer than it is.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Gives at least the values that match, in the order of their addresses, from behind the address `after`.
    pub fn near<'a>(&'a self, filter: &'a Filter, after: &[u8]) -> impl Iterator<Item = &'a Entry> + use<'a> {
        let (index, start) = match filter {
            Filter::Subjects(pattern) => (&self.index[0], pattern.literal_start().as_bytes()),
            Filter::Channels(set) => (&self.index[1], if let [only] = set.ranges() { only.fixed() } else { &[] }),
        };
        let first = if after < start { Bound::Included(start) } else { Bound::Excluded(after) };
        let keys = index.range::<[u8], _>((first, Bound::Unbounded));
        keys.take_while(move |(address, _)| address.starts_with(start)).map(|(_, &key)| &self.entries[key as usize])
    }

    /// Gives the addresses whose values the log has.
    pub fn saved(&self) -> &BTreeMap<Name, Place> {
        &self.saved
    }

    /// Makes a value its address's, and gives the entry that it replaces.
    #[inline]
    pub(super) fn set(&mut self, value: LastValue, is_saved: bool) -> Option<Entry> {
        (self.version, self.bytes) = (self.version + 1, self.bytes + value.size());
        let (is_channel, address) = value.message.address_bytes();
        let (index, deadline, is_too_large) =
            (&mut self.index[usize::from(is_channel)], value.deadline, value.size() > self.limit / 2);
        let known = index.get(address).copied();
        let key = known.unwrap_or_else(|| *index.entry(address.into()).or_insert(self.entries.vacant_key() as u32));
        known.into_iter().for_each(|key| self.detach(key));

        // A value that could never fit is evicted first, or it would take all the others with it.
        let (older, newer) = if is_too_large { (NONE, self.oldest) } else { (self.newest, NONE) };
        let entry = Entry { value, version: self.version, is_saved, older, newer };
        let old = match known {
            Some(key) => Some(mem::replace(&mut self.entries[key as usize], entry)),
            None => (self.entries.insert(entry), None).1,
        };
        self.link(older, key);
        self.link(key, newer);
        self.deadlines.reset(key, None, deadline);
        old
    }

    /// Removes an address's value, and gives the place of its record if it has one.
    pub(super) fn remove(&mut self, name @ (is_channel, address): &Name) -> Option<Place> {
        if let Some(key) = self.index[usize::from(*is_channel)].remove(address) {
            self.detach(key);
            self.entries.remove(key as usize);
        }
        self.saved.remove(name)
    }

    /// Gives a value that has expired, or else beyond the limit the longest unchanged. Says whether it is current.
    #[inline]
    pub(super) fn next_to_evict(&self, now: Time) -> Option<(Name, bool)> {
        let key = self.deadlines.due(now).or((self.bytes > self.limit).then_some(self.oldest))?;
        let value = &self.entries[key as usize].value;
        Some((name_of(value.message.view().address()), value.is_current(now)))
    }

    /// Gives the values that the log does not have, with the longest unchanged last.
    pub(super) fn unsaved(&self) -> Vec<LastValue> {
        let entry = |key: u32| self.entries.get(key as usize);
        let all = std::iter::successors(entry(self.newest), |it| entry(it.older));
        all.filter(|entry| !entry.is_saved).map(|entry| entry.value.clone()).collect()
    }

    /// Gives the entry of a value that is still its address's, unless the log has a value for that address.
    ///
    /// The log's may be a later one that is not shown yet, which this one must not replace.
    pub(super) fn find_unlogged(&self, value: &LastValue) -> Option<u32> {
        let name @ (is_channel, address) = &name_of(value.message.view().address());
        let key = *self.index[usize::from(*is_channel)].get(address)?;
        (std::ptr::eq(&*self.entries[key as usize].value, &**value) && !self.saved.contains_key(name)).then_some(key)
    }

    pub(super) fn mark_saved(&mut self, key: u32) {
        self.entries[key as usize].is_saved = true;
    }

    #[inline]
    fn detach(&mut self, key: u32) {
        let Entry { ref value, older, newer, .. } = self.entries[key as usize];
        value.mark_outdated();
        self.bytes -= value.size();
        self.deadlines.reset(key, value.deadline, None);
        self.link(older, newer);
    }

    #[inline]
    fn link(&mut self, older: u32, newer: u32) {
        *self.entries.get_mut(older as usize).map_or(&mut self.oldest, |entry| &mut entry.newer) = newer;
        *self.entries.get_mut(newer as usize).map_or(&mut self.newest, |entry| &mut entry.older) = older;
    }
}
