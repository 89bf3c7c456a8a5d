//! The subjects that a stream has messages on. A subject is forgotten with its last message, and its key is used again.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::{Bound, Index};
use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;

use crate::address::Subject;
use crate::message::SequenceMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SubjectKey(u32);

#[derive(Default)]
pub struct Subjects {
    all: Slab<OnSubject>,
    by_name: HashMap<Arc<[u8]>, SubjectKey>,
    in_order: BTreeMap<Arc<[u8]>, SubjectKey>,
    name_bytes: usize,
}

/// The messages that have one subject.
pub struct OnSubject {
    name: Arc<[u8]>,
    pub(super) logged: SequenceMap<()>,
    /// How many are filed.
    pub(super) filed: u64,
    /// None of the filed ones is before this number. Searches raise it, so that they need not read the same part twice.
    pub(super) filed_from: Cell<u64>,
    /// None of the filed ones is after this number, which is that of the last unless that has been removed.
    pub(super) filed_through: u64,
}

impl SubjectKey {
    /// No subject has this key.
    pub const NONE: Self = Self(u32::MAX);
}

impl OnSubject {
    #[inline]
    pub fn name(&self) -> Subject<'_> {
        Subject::trusted(&self.name)
    }

    #[inline]
    pub fn count(&self) -> u64 {
        self.logged.len() as u64 + self.filed
    }

    pub fn logged(&self) -> &SequenceMap<()> {
        &self.logged
    }

    pub fn filed(&self) -> u64 {
        self.filed
    }

    /// Gives the number of its first message, unless that is filed.
    pub fn first_if_logged(&self) -> Option<u64> {
        self.logged.first().filter(|_| self.filed == 0)
    }

    /// Gives the number of the message before this one, which is in the log. A filed one may have been removed since.
    pub fn before(&self, sequence: u64) -> Option<u64> {
        self.logged.last_through(sequence - 1).or((self.filed > 0).then_some(self.filed_through))
    }
}

impl Index<SubjectKey> for Subjects {
    type Output = OnSubject;

    #[inline]
    fn index(&self, key: SubjectKey) -> &OnSubject {
        &self.all[key.0 as usize]
    }
}

impl Subjects {
    pub fn count(&self) -> usize {
        self.all.len()
    }

    #[inline]
    pub fn get(&self, key: SubjectKey) -> Option<&OnSubject> {
        self.all.get(key.0 as usize)
    }

    #[inline]
    pub fn find(&self, name: &[u8]) -> Option<SubjectKey> {
        self.by_name.get(name).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = &OnSubject> {
        self.all.iter().map(|(_, subject)| subject)
    }

    /// Tests each subject now, and gives a function that looks the answer up by the subject's key.
    pub(super) fn table<F: Fn(Subject<'_>) -> bool>(&self, test: F) -> impl Fn(SubjectKey) -> bool + use<F> {
        let mut answers = vec![false; self.all.capacity()];
        self.all.iter().for_each(|(index, subject)| answers[index] = test(subject.name()));
        move |key| answers.get(key.0 as usize) == Some(&true)
    }

    /// Gives the subjects that start with `start` and come after the subject `after`, in order.
    pub fn starting_with(&self, start: &[u8], after: &[u8]) -> impl Iterator<Item = &OnSubject> {
        let first = if after < start { Bound::Included(start) } else { Bound::Excluded(after) };
        let names = self.in_order.range::<[u8], _>((first, Bound::Unbounded));
        names.take_while(move |(name, _)| name.starts_with(start)).map(|(_, &key)| &self[key])
    }

    /// Estimates the memory that they take.
    #[inline]
    pub(super) fn bytes(&self) -> usize {
        448 * self.all.len() + self.name_bytes
    }

    /// Gives a subject's key. A new subject must be given a message next.
    #[inline]
    pub(super) fn open(&mut self, name: &[u8]) -> SubjectKey {
        self.find(name).unwrap_or_else(|| {
            let (name, (logged, filed, filed_from, filed_through)) = (Arc::<[u8]>::from(name), Default::default());
            let new = OnSubject { name: name.clone(), logged, filed, filed_from, filed_through };
            let key = SubjectKey(self.all.insert(new) as u32);
            self.name_bytes += name.len();
            self.in_order.insert(name.clone(), key);
            self.by_name.insert(name, key);
            key
        })
    }

    /// Adds or removes messages of a subject, and forgets the subject if it is left with none.
    #[inline]
    pub(super) fn change(&mut self, key: SubjectKey, change: impl FnOnce(&mut OnSubject)) {
        let subject = &mut self.all[key.0 as usize];
        change(subject);
        if subject.count() == 0 {
            let OnSubject { name, .. } = self.all.remove(key.0 as usize);
            self.name_bytes -= name.len();
            self.by_name.remove(&name);
            self.in_order.remove(&name);
        }
    }
}
