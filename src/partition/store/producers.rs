//! The publisher's half of once-only: what became of each message that a client may yet send again.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::message::stored::{Claim, PublishResult, Refusal};
use crate::message::{ClientId, MAX_UNANSWERED};
use crate::sabotage::Sabotage;

/// Beyond either of these limits, the producers that have been quiet the longest are forgotten.
const MAX_PRODUCERS: usize = 65_536;
const MAX_RUNS: usize = 512 * 1024;

/// Sequence numbers in a row with one result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub first: u64,
    pub last: u64,
    pub result: PublishResult,
}

impl Run {
    /// The most that it takes in a record.
    pub const BYTES: usize = 20;

    #[inline]
    pub fn of(claim: &Claim, result: PublishResult) -> Self {
        Self { first: claim.sequence, last: claim.sequence, result }
    }

    #[inline]
    fn is_followed_by(&self, next: &Self) -> bool {
        self.result == next.result && self.last.checked_add(1) == Some(next.first)
    }
}

#[derive(Default)]
pub struct Producer {
    pub floor: u64,
    /// This is a set, because a high-water mark would acknowledge a resent message that was never stored.
    pub runs: VecDeque<Run>,
    /// The refusals since the last stored message. They must be logged before the next, or after a crash a
    /// refused message could be sent again and stored behind that one.
    unlogged: VecDeque<Run>,
    used_at: u64,
}

#[derive(Default)]
pub struct Producers {
    all: HashMap<ClientId, Producer>,
    runs: usize,
    uses: u64,
}

impl Producers {
    /// The result that a message has had already, or must have for its numbers.
    #[inline]
    pub fn recall(&self, claim: &Claim) -> Option<PublishResult> {
        let known = self.all.get(&claim.producer);
        let floor = known.map_or(0, |producer| producer.floor).max(claim.floor);
        if claim.sequence.checked_sub(floor).is_none_or(|ahead| ahead >= MAX_UNANSWERED) {
            return Some(Err(Refusal::OutOfWindow));
        }
        let runs = &known?.runs;
        if runs.back()?.last < claim.sequence {
            return None;
        }
        let run = runs[runs.partition_point(|run| run.last < claim.sequence)];
        if Sabotage::DedupeByHighWaterMark.is_on() {
            return Some(Ok(run.result.unwrap_or(1)));
        }
        (run.first <= claim.sequence).then_some(run.result)
    }

    /// Remembers a refusal that has been applied, so that it is logged ahead of the producer's next message.
    pub fn defer(&mut self, claim: &Claim, refusal: Refusal) {
        let Some(Producer { unlogged, floor, .. }) = self.all.get_mut(&claim.producer) else { return };
        let run = Run::of(claim, Err(refusal));
        match unlogged.back_mut() {
            Some(last) if last.is_followed_by(&run) => last.last = run.last,
            _ => unlogged.push_back(run),
        }
        // Each run above the floor has a number of its own in the window, so this many cannot all be needed.
        if unlogged.len() > 2 * MAX_UNANSWERED as usize {
            unlogged.retain(|run| run.last >= *floor);
        }
        while unlogged.front().is_some_and(|run| run.last < *floor) {
            unlogged.pop_front();
        }
    }

    /// How many runs must be logged before the producer's next message.
    #[inline]
    pub fn count_unlogged(&self, id: ClientId) -> usize {
        self.all.get(&id).map_or(0, |producer| producer.unlogged.len())
    }

    #[inline]
    pub fn take_unlogged(&mut self, id: ClientId) -> Vec<Run> {
        self.all.get_mut(&id).map(|producer| std::mem::take(&mut producer.unlogged).into()).unwrap_or_default()
    }

    /// Adds what is known from a record, or from another shard.
    #[inline]
    pub fn merge(&mut self, id: ClientId, floor: u64, runs: impl IntoIterator<Item = Run>) {
        if self.all.len() > MAX_PRODUCERS || self.runs > MAX_RUNS {
            self.forget_the_quietest();
        }
        let producer = self.all.entry(id).or_default();
        self.runs -= producer.runs.len();
        self.uses += 1;
        (producer.used_at, producer.floor) = (self.uses, producer.floor.max(floor));
        runs.into_iter().for_each(|run| producer.add(run));
        while producer.runs.front().is_some_and(|run| run.last < producer.floor) {
            producer.runs.pop_front();
        }
        if producer.runs.capacity() > 64 + 4 * producer.runs.len() {
            producer.runs.shrink_to(2 * producer.runs.len());
        }
        self.runs += producer.runs.len();
    }

    pub fn get(&self, id: ClientId) -> Option<&Producer> {
        self.all.get(&id)
    }

    /// Gives the producers with the quietest first, so that recovery learns their order too.
    pub fn by_age(&self) -> Vec<ClientId> {
        let mut all = Vec::from_iter(self.all.iter().map(|(&id, producer)| (producer.used_at, id)));
        all.sort_unstable_by_key(|&(used_at, _)| used_at);
        all.into_iter().map(|(_, id)| id).collect()
    }

    /// The most that all of them take in a checkpoint.
    pub fn size(&self) -> usize {
        40 * self.all.len() + Run::BYTES * self.runs
    }

    #[cold]
    fn forget_the_quietest(&mut self) {
        for id in self.by_age() {
            if self.all.len() <= MAX_PRODUCERS / 8 * 7 && self.runs <= MAX_RUNS / 8 * 7 {
                break;
            }
            self.runs -= self.all.remove(&id).map_or(0, |producer| producer.runs.len());
        }
    }
}

impl Producer {
    /// Where `new` overlaps what is known, that stays.
    #[inline]
    fn add(&mut self, mut new: Run) {
        match self.runs.back_mut() {
            Some(run) if run.is_followed_by(&new) => return run.last = new.last,
            Some(run) if run.last >= new.first => {}
            _ => return self.runs.push_back(new),
        }
        let mut index = self.runs.partition_point(|run| run.last < new.first);
        while let Some(&known) = self.runs.get(index).filter(|known| known.first <= new.last) {
            if new.first < known.first {
                self.runs.insert(index, Run { last: known.first - 1, ..new });
                index += 1;
            }
            if known.last >= new.last {
                return;
            }
            (new.first, index) = (known.last + 1, index + 1);
        }
        self.runs.insert(index, new);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ID: ClientId = ClientId([7; 16]);

    fn note(producers: &mut Producers, claim: &Claim, result: PublishResult) {
        producers.merge(claim.producer, claim.floor, [Run::of(claim, result)]);
        result.err().into_iter().for_each(|refusal| producers.defer(claim, refusal));
    }

    fn claim(sequence: u64, floor: u64) -> Claim {
        Claim { producer: ID, sequence, floor }
    }

    #[test]
    fn a_resent_message_gets_its_own_result_and_a_skipped_one_none() {
        let mut producers = Producers::default();
        for (sequence, result) in [(1, Ok(2)), (2, Err(Refusal::DiskFull)), (4, Ok(2))] {
            note(&mut producers, &claim(sequence, 1), result);
        }
        let results = [1, 2, 3, 4, 5].map(|sequence| producers.recall(&claim(sequence, 1)));
        assert_eq!(results, [Some(Ok(2)), Some(Err(Refusal::DiskFull)), None, Some(Ok(2)), None]);
        assert_eq!(producers.take_unlogged(ID), [Run { first: 2, last: 2, result: Err(Refusal::DiskFull) }]);

        note(&mut producers, &claim(5, 5), Ok(2));
        for outside in [claim(3, 1), claim(5 + MAX_UNANSWERED, 5)] {
            assert_eq!(producers.recall(&outside), Some(Err(Refusal::OutOfWindow)));
        }
        assert_eq!(producers.runs, 1);
    }

    #[test]
    fn the_quietest_producers_are_forgotten_first() {
        let mut producers = Producers::default();
        for n in 0..2 * MAX_PRODUCERS as u128 {
            note(&mut producers, &Claim { producer: ClientId(n.to_le_bytes()), ..claim(1, 1) }, Ok(1));
            note(&mut producers, &claim(1, 1), Ok(1));
        }
        assert!(producers.all.len() <= MAX_PRODUCERS + 1 && producers.runs == producers.all.len());
        assert_eq!(producers.recall(&claim(1, 1)), Some(Ok(1)));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn runs_merge_in_any_order(runs in proptest::collection::vec((0..30u64, 0..9u64, 0..2u32), 0..9)) {
            let mut producers = Producers::default();
            for &(first, more, backlogs) in &runs {
                producers.merge(ID, 0, [Run { first, last: first + more, result: Ok(backlogs) }]);
            }
            for sequence in 0..40 {
                let expected = runs.iter().find(|(first, more, _)| (*first..=first + more).contains(&sequence));
                prop_assert_eq!(producers.recall(&claim(sequence, 0)), expected.map(|run| Ok(run.2)));
            }
        }
    }
}
