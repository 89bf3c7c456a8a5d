//! Puts publisher confirms in order. A server may send them in any, each for one publish or for all up to it.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use corecast::message::MAX_UNANSWERED;

use crate::protocol::Event;

#[derive(Default)]
pub struct Confirms {
    /// All publishes up to this number are confirmed.
    done: u64,
    /// The numbers of the publishes that were confirmed ahead of an earlier one.
    early: BTreeSet<u64>,
}

impl Confirms {
    /// Records a confirm, and returns the publishes, if any, that now have none unconfirmed before them.
    #[inline]
    pub fn add(&mut self, number: u64, is_multiple: bool) -> Result<Event<'static>> {
        let first = self.done + 1;
        let is_new = number >= first && (is_multiple || !self.early.contains(&number));
        ensure!(is_new, "an acknowledgement was repeated: number {number} came a second time");
        ensure!(number - first < MAX_UNANSWERED, "the server acknowledged a publish that was never sent");
        if is_multiple || number == first {
            self.done = number;
        } else {
            self.early.insert(number);
        }
        while let Some(&next) = self.early.first().filter(|&&next| next <= self.done + 1) {
            self.done = self.done.max(next);
            self.early.pop_first();
        }
        Ok(Event::Stored { first, count: self.done + 1 - first })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the first number and the count that each confirm releases.
    fn confirm(all: &[(u64, bool)]) -> Result<Vec<(u64, u64)>> {
        let mut confirms = Confirms::default();
        let add = |&(number, is_multiple)| match confirms.add(number, is_multiple)? {
            Event::Stored { first, count } => Ok((first, count)),
            other => panic!("{other:?}"),
        };
        all.iter().map(add).collect()
    }

    #[test]
    fn an_early_confirm_counts_once_the_gap_before_it_is_filled() {
        assert_eq!(
            confirm(&[(2, false), (4, false), (1, false), (3, false)]).unwrap(),
            [(1, 0), (1, 0), (1, 2), (3, 2)]
        );
    }

    #[test]
    fn a_multiple_confirm_covers_early_ones_and_joins_the_next() {
        assert_eq!(confirm(&[(2, false), (5, false), (4, true), (9, true)]).unwrap(), [(1, 0), (1, 0), (1, 5), (6, 4)]);
    }

    #[test]
    fn a_repeated_or_impossible_confirm_is_caught() {
        let error = |all| confirm(all).unwrap_err().to_string();
        assert!(error(&[(3, true), (2, false)]).contains("repeated"));
        assert!(error(&[(3, true), (3, true)]).contains("repeated"));
        assert!(error(&[(3, false), (3, false)]).contains("repeated"));
        assert!(error(&[(u64::MAX, false)]).contains("never sent"));
    }
}
