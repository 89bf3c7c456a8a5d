//! A map from filters to values that can be searched by address.

use std::hash::BuildHasher;
use std::ops::{Index, IndexMut};

use foldhash::fast::RandomState;

use slab::Slab;

use super::matcher::{FilterId, IdTable, Matcher};
use crate::address::{Address, Filter};

/// A value of a [`FilterMap`], which keeps a filter only while its value is in use.
pub trait Vacancy: Default {
    fn is_vacant(&self) -> bool;
}

impl<T> Vacancy for Vec<T> {
    fn is_vacant(&self) -> bool {
        self.is_empty()
    }
}

#[derive(Default)]
pub struct FilterMap<T> {
    values: Values<T>,
    ids: IdTable,
    hasher: RandomState,
    matcher: Matcher,
}

/// The values of a [`FilterMap`], by the IDs of their filters.
#[derive(Default)]
pub struct Values<T>(Slab<(Filter, T)>);

impl<T: Vacancy> FilterMap<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.values.0.is_empty()
    }

    /// Changes a filter's value, which starts as the default and is removed once it is vacant.
    pub fn change<R>(&mut self, filter: &Filter, change: impl FnOnce(&mut T, FilterId) -> R) -> R {
        let (hash, values) = (self.hasher.hash_one(filter) as u32, &mut self.values.0);
        let id = self.ids.find(hash, |id| values[id as usize].0 == *filter).unwrap_or_else(|| {
            let id = values.insert((filter.clone(), T::default())) as FilterId;
            self.ids.insert(hash, id);
            self.matcher.insert(filter, id);
            id
        });
        let result = change(&mut values[id as usize].1, id);
        if values[id as usize].1.is_vacant() {
            self.ids.remove(hash, id);
            values.remove(id as usize);
            self.matcher.remove(filter, id);
        }
        result
    }

    /// Gives the IDs of the filters that an address passes, and the values to look them up in.
    #[inline(always)]
    pub fn find(&mut self, address: &Address<'_>) -> (&[FilterId], &mut Values<T>) {
        (self.matcher.matches(address), &mut self.values)
    }

    #[inline]
    pub fn matches(&mut self, address: Address<'_>) -> impl Iterator<Item = &T> {
        let values = &self.values;
        self.matcher.matches(&address).iter().map(|&id| &values[id])
    }

    /// Gives the steps of matching since the last call, for the turn's budget.
    #[inline]
    pub fn take_effort(&mut self) -> usize {
        self.matcher.take_effort()
    }
}

impl<T> Values<T> {
    pub fn filter(&self, id: FilterId) -> &Filter {
        &self.0[id as usize].0
    }
}

impl<T> Index<FilterId> for Values<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: FilterId) -> &T {
        &self.0[id as usize].1
    }
}

impl<T> IndexMut<FilterId> for Values<T> {
    #[inline]
    fn index_mut(&mut self, id: FilterId) -> &mut T {
        &mut self.0[id as usize].1
    }
}
