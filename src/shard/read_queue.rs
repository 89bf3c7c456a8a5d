//! Decides which connection is read next, so that one that sends little does not wait for hundreds that send much.

use std::collections::VecDeque;

/// A heavy connection has its turn after this many light ones, which together are about as much work.
const LIGHT_IN_A_ROW: usize = 64;

pub struct ReadQueue<T> {
    light: VecDeque<T>,
    heavy: VecDeque<T>,
    light_in_a_row: usize,
}

impl<T> Default for ReadQueue<T> {
    fn default() -> Self {
        Self { light: VecDeque::new(), heavy: VecDeque::new(), light_in_a_row: 0 }
    }
}

impl<T> ReadQueue<T> {
    pub fn push(&mut self, is_light: bool, item: T) {
        if is_light { self.light.push_back(item) } else { self.heavy.push_back(item) }
    }

    pub fn pop(&mut self) -> Option<T> {
        if self.heavy.is_empty() {
            self.light.pop_front()
        } else if self.light_in_a_row < LIGHT_IN_A_ROW && !self.light.is_empty() {
            self.light_in_a_row += 1;
            self.light.pop_front()
        } else {
            self.light_in_a_row = 0;
            self.heavy.pop_front()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.light.is_empty() && self.heavy.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn light_connections_go_first_but_cannot_starve_the_heavy() {
        let mut queue = ReadQueue::default();
        (1000..1002).for_each(|n| queue.push(false, n));
        (0..100).for_each(|n| queue.push(true, n));
        let order = Vec::from_iter(std::iter::from_fn(|| queue.pop()));
        assert_eq!(order, Vec::from_iter((0..64).chain([1000]).chain(64..100).chain([1001])));
    }
}
