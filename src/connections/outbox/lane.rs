//! A first-in, first-out list of items with rising numbers, from which any item can also be removed by its number.

use std::collections::VecDeque;

/// An item that is removed from the middle leaves a hole, so that no other has to move.
pub struct Lane<T> {
    /// The first place is never a hole.
    places: VecDeque<(u64, Option<T>)>,
    holes: usize,
}

impl<T> Default for Lane<T> {
    fn default() -> Self {
        Self { places: VecDeque::new(), holes: 0 }
    }
}

impl<T> Lane<T> {
    #[inline]
    pub fn push(&mut self, number: u64, item: T) {
        debug_assert!(self.places.back().is_none_or(|last| last.0 < number));
        self.places.push_back((number, Some(item)));
    }

    /// Returns the lowest number.
    #[inline]
    pub fn first(&self) -> Option<u64> {
        self.places.front().map(|&(number, _)| number)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.places.iter().filter_map(|(number, item)| Some((*number, item.as_ref()?)))
    }

    #[inline]
    pub fn get(&self, number: u64) -> Option<&T> {
        self.places[self.find(number)?].1.as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, number: u64) -> Option<&mut T> {
        let index = self.find(number)?;
        self.places[index].1.as_mut()
    }

    #[inline]
    pub fn remove(&mut self, number: u64) -> Option<T> {
        let index = self.find(number)?;
        let item = self.places[index].1.take()?;
        self.holes += 1;
        while self.places.front().is_some_and(|(_, item)| item.is_none()) {
            self.places.pop_front();
            self.holes -= 1;
        }
        // The memory budget reckons with about two places for each item.
        if self.holes > self.places.len() / 8 || self.places.len() + 16 < self.places.capacity() / 2 {
            self.tidy();
        }
        Some(item)
    }

    #[cold]
    fn tidy(&mut self) {
        self.places.retain(|(_, item)| item.is_some());
        self.places.shrink_to(self.places.len() / 2 * 3);
        self.holes = 0;
    }

    #[inline]
    fn find(&self, number: u64) -> Option<usize> {
        if self.first()? == number { Some(0) } else { self.places.binary_search_by_key(&number, |it| it.0).ok() }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_behaves_as_a_map_and_keeps_few_holes(removed in proptest::collection::vec(proptest::option::of(0..150_u64), 0..300)) {
            let (mut lane, mut map) = (Lane::default(), BTreeMap::new());
            for (number, removed) in (0..).zip(removed) {
                match removed {
                    Some(old) => prop_assert_eq!((lane.get(old).copied(), lane.remove(old)), (map.get(&old).copied(), map.remove(&old))),
                    None => {
                        lane.push(number, !number);
                        map.insert(number, !number);
                    }
                }
                prop_assert!(lane.iter().eq(map.iter().map(|(&number, item)| (number, item))));
                prop_assert_eq!(lane.first(), map.keys().next().copied());
                prop_assert!(lane.places.len() <= map.len() * 8 / 7 + 1);
                prop_assert!(lane.places.capacity() <= 2 * lane.places.len() + 33);
            }
        }
    }
}
