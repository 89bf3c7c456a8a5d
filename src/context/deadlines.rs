//! The collection that timers are kept in.

use std::collections::BTreeSet;

/// Keys in the order of their deadlines. The owner of a key remembers its deadline, in order to cancel it.
pub struct Deadlines<T, K>(BTreeSet<(T, K)>);

impl<T, K> Default for Deadlines<T, K> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<T: Copy + Ord, K: Copy + Ord> Deadlines<T, K> {
    /// Moves a key from its `old` deadline to a `new` one. `None` stands for no deadline.
    #[inline]
    pub fn reset(&mut self, key: K, old: Option<T>, new: Option<T>) {
        if old != new {
            old.into_iter().for_each(|at| _ = self.0.remove(&(at, key)));
            self.0.extend(new.map(|at| (at, key)));
        }
    }

    #[inline]
    pub fn next(&self) -> Option<T> {
        self.0.first().map(|&(at, _)| at)
    }

    /// Gives a key whose deadline has come. It stays until its deadline is reset.
    #[inline]
    pub fn due(&self, now: T) -> Option<K> {
        self.0.first().filter(|&&(at, _)| at <= now).map(|&(_, key)| key)
    }

    pub fn keys(&self) -> impl Iterator<Item = K> {
        self.0.iter().map(|&(_, key)| key)
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.0.len()
    }
}
