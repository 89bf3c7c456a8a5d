//! The index of one stream's messages, by sequence number and by subject. The messages themselves are in the log.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use slab::Slab;

use super::record::{Appended, Expiry};
use crate::address::Subject;
use crate::catalog::stream::SubjectFilter;
use crate::context::Deadlines;
use crate::context::budget::{Budget, STEP};
use crate::log::{Log, Place};
use crate::message::SequenceMap;
use crate::time::Timestamp;

/// It takes 28 bytes. With 4 for its number, and 4 in its subject's list, that is all that a message costs in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, packed(4))]
pub struct Entry {
    position: u64,
    time: u64,
    record_size: u32,
    subject: u32,
    /// What the message counts for against the stream's limit on bytes.
    pub size: u32,
}

#[derive(Default)]
pub struct Messages {
    entries: SequenceMap<Entry>,
    subjects: Slab<(Arc<[u8]>, SequenceMap<()>)>,
    by_name: BTreeMap<Arc<[u8]>, u32>,
    /// The messages that have TTLs of their own, by number and by time.
    expiries: SequenceMap<Expiry>,
    deadlines: Deadlines<Timestamp, u64>,
    bytes: u64,
    name_bytes: usize,
}

/// The outcome of one step of a search.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Search {
    Found(u64),
    /// The step has ended, and the search goes on at this number.
    Paused(u64),
    None,
}

impl Entry {
    #[inline]
    pub fn place(self) -> Place {
        Place { position: self.position, size: self.record_size }
    }

    #[inline]
    pub fn time(self) -> Timestamp {
        Timestamp(self.time)
    }
}

impl Messages {
    #[inline]
    pub fn entries(&self) -> &SequenceMap<Entry> {
        &self.entries
    }

    #[inline]
    pub fn count(&self) -> u64 {
        self.entries.len() as u64
    }

    #[inline]
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    #[inline]
    pub fn get(&self, sequence: u64) -> Option<Entry> {
        self.entries.get(sequence).copied()
    }

    #[inline]
    pub fn subject_of(&self, entry: Entry) -> Subject<'_> {
        Subject::trusted(&self.subjects[entry.subject as usize].0)
    }

    /// Gives the numbers of all the messages that have this one's subject.
    #[inline]
    pub fn siblings_of(&self, entry: Entry) -> &SequenceMap<()> {
        &self.subjects[entry.subject as usize].1
    }

    #[inline]
    pub fn on_subject(&self, subject: &[u8]) -> Option<&SequenceMap<()>> {
        self.by_name.get(subject).map(|&key| &self.subjects[key as usize].1)
    }

    /// Estimates the memory that the index takes.
    #[inline]
    pub fn index_bytes(&self) -> usize {
        40 * self.entries.len() + 64 * self.expiries.len() + 384 * self.subjects.len() + self.name_bytes
    }

    pub fn subject_count(&self) -> usize {
        self.subjects.len()
    }

    /// Gives the subjects that start with `start` and come behind the subject `after`, each with its count of messages.
    pub fn subjects_from(&self, start: &[u8], after: &[u8]) -> impl Iterator<Item = (Subject<'_>, u64)> {
        let first = if after < start { Bound::Included(start) } else { Bound::Excluded(after) };
        let names = self.by_name.range::<[u8], _>((first, Bound::Unbounded));
        let names = names.take_while(move |(name, _)| name.starts_with(start));
        names.map(|(name, &key)| (Subject::trusted(name), self.subjects[key as usize].1.len() as u64))
    }

    pub fn expiry(&self, sequence: u64) -> Option<Expiry> {
        self.expiries.get(sequence).copied()
    }

    pub fn deadlines(&self) -> &Deadlines<Timestamp, u64> {
        &self.deadlines
    }

    /// Gives the first message that came at `time` or later. Times rise with the numbers, so it bisects.
    pub fn first_since(&self, time: Timestamp) -> Option<u64> {
        let (mut low, mut high) = (self.entries.first()?, self.entries.last_through(u64::MAX)? + 1);
        while low < high {
            let middle = low + (high - low) / 2;
            match self.entries.iter_from(middle).next() {
                Some((found, entry)) if entry.time() < time => low = found + 1,
                _ => high = middle,
            }
        }
        self.entries.first_from(low)
    }

    /// Takes one step towards the first message from `first` on that passes any of the filters.
    #[inline]
    pub fn search(&self, filters: &[SubjectFilter], first: u64, budget: &mut Budget) -> Search {
        let found = match filters {
            [] => self.entries.first_from(first),
            [only] if only.literal().is_some() => self.on_literal(only).and_then(|all| all.first_from(first)),
            _ if self.get(first).is_some_and(|entry| self.passes(filters, entry)) => Some(first),
            _ => return self.scan(filters, self.entries.keys_from(first), budget),
        };
        found.map_or(Search::None, Search::Found)
    }

    /// Takes one step towards the last message up to `last` that passes any of the filters.
    pub fn search_back(&self, filters: &[SubjectFilter], last: u64, budget: &mut Budget) -> Search {
        if let [only] = filters
            && only.literal().is_some()
        {
            return self.on_literal(only).and_then(|all| all.last_through(last)).map_or(Search::None, Search::Found);
        }
        let before = |&sequence: &u64| self.entries.last_through(sequence - 1);
        self.scan(filters, std::iter::successors(self.entries.last_through(last), before), budget)
    }

    #[inline]
    pub fn passes(&self, filters: &[SubjectFilter], entry: Entry) -> bool {
        SubjectFilter::any_matches(filters, self.subject_of(entry))
    }

    fn on_literal(&self, filter: &SubjectFilter) -> Option<&SequenceMap<()>> {
        self.on_subject(filter.literal()?.as_bytes())
    }

    fn scan(&self, filters: &[SubjectFilter], numbers: impl Iterator<Item = u64>, budget: &mut Budget) -> Search {
        for (seen, sequence) in numbers.enumerate() {
            budget.spend_on_matching(2 + filters.len());
            if self.get(sequence).is_some_and(|entry| self.passes(filters, entry)) {
                return Search::Found(sequence);
            } else if (seen + 1) * filters.len() > STEP && seen > 0 {
                return Search::Paused(sequence);
            }
        }
        Search::None
    }

    /// Applies a message's record, which may be a copy that replaces an earlier one.
    #[inline]
    pub(super) fn add(&mut self, log: &mut Log, new: &Appended<'_>, place: Place) {
        log.hold(place);
        if let Some(entry) = self.entries.get_mut(new.sequence) {
            log.let_go(entry.place());
            (entry.position, entry.record_size) = (place.position, place.size);
            return;
        }
        let address = new.message.address();
        let subject = self.by_name.get(address.as_bytes()).copied().unwrap_or_else(|| {
            let name = Arc::<[u8]>::from(address.as_bytes());
            self.name_bytes += name.len();
            *self.by_name.entry(name.clone()).or_insert(self.subjects.insert((name, SequenceMap::default())) as u32)
        });
        self.subjects[subject as usize].1.insert(new.sequence, ());
        let (Place { position, size: record_size }, time) = (place, new.time.0);
        self.entries.insert(new.sequence, Entry { position, time, record_size, subject, size: new.size });
        self.bytes += u64::from(new.size);
        if let Some(expiry) = new.expiry {
            self.expiries.insert(new.sequence, expiry);
            self.deadlines.reset(new.sequence, None, expiry.at);
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, log: &mut Log, sequence: u64) {
        let Some(entry) = self.entries.remove(sequence) else { return };
        log.let_go(entry.place());
        self.bytes -= u64::from(entry.size);
        self.deadlines.reset(sequence, self.expiries.remove(sequence).and_then(|expiry| expiry.at), None);
        let (_, siblings) = &mut self.subjects[entry.subject as usize];
        if siblings.remove(sequence).is_some() && siblings.is_empty() {
            let (name, _) = self.subjects.remove(entry.subject as usize);
            self.name_bytes -= name.len();
            self.by_name.remove(&name);
        }
    }
}
