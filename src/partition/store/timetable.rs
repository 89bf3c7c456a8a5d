//! Keeps a time for each of very many messages, and finds the one whose time comes first.
//!
//! A heap or a tree by time would take 16 bytes or more for each message, and could not find one by its ID. Here the
//! times are kept by ID, in 12 bytes each, and only the earliest of each *run* of neighbouring IDs is also in a tree.

use std::collections::{BTreeMap, BTreeSet};

use crate::message::IdMap;
use crate::message::stored::MessageId;
use crate::time::Time;

/// The most messages in a run. Removing the earliest of a run looks at all its others.
const MAX_RUN: usize = 128;

/// It has the time above the lowest byte, which is the priority.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
struct Entry(u64);

#[derive(Clone, Copy)]
struct Run {
    len: usize,
    earliest: (Time, MessageId),
}

#[derive(Default)]
pub struct Timetable {
    entries: IdMap<Entry>,
    /// A run has the messages from its key up to the next run's.
    runs: BTreeMap<MessageId, Run>,
    earliest: BTreeSet<(Time, MessageId)>,
}

impl Entry {
    fn time(self) -> Time {
        Time(self.0 >> 8)
    }
}

impl Timetable {
    #[inline]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn time_of(&self, id: MessageId) -> Option<Time> {
        self.entries.get(id).map(|entry| entry.time())
    }

    /// Gives the message whose time comes first. Of several with one time, that is the oldest.
    #[inline]
    pub fn first(&self) -> Option<(Time, MessageId)> {
        self.earliest.first().copied()
    }

    pub fn ids_from(&self, first: MessageId) -> impl Iterator<Item = MessageId> {
        self.entries.iter_from(first).map(|(id, _)| id)
    }

    /// Adds a message that is not here.
    pub fn insert(&mut self, id: MessageId, time: Time, priority: u8) {
        let entry = Entry(time.0.min(u64::MAX >> 8) << 8 | u64::from(priority));
        let is_last = self.entries.is_after_all(id);
        assert!(self.entries.insert(id, entry).is_none(), "a message has one time");
        let new = (entry.time(), id);
        let is_in_last_run = self.runs.last_key_value().is_some_and(|(&start, _)| start <= id);
        let run =
            if is_in_last_run { self.runs.iter_mut().next_back() } else { self.runs.range_mut(..=id).next_back() };
        match run {
            Some((_, run)) if run.len < MAX_RUN => {
                run.len += 1;
                if new < run.earliest {
                    self.earliest.remove(&std::mem::replace(&mut run.earliest, new));
                    self.earliest.insert(new);
                }
            }
            // Rising IDs fill the runs completely.
            Some((&start, &mut run)) if !is_last => {
                self.earliest.remove(&run.earliest);
                let middle = self.ids_from(start).nth(MAX_RUN / 2).expect("the run is full");
                self.set_run(start, MAX_RUN / 2);
                self.set_run(middle, MAX_RUN / 2 + 1);
            }
            Some(_) => self.set_run(id, 1),
            None => self.set_run(MessageId(0), 1),
        }
    }

    /// Gives the priority of the message, if it was here.
    pub fn remove(&mut self, id: MessageId) -> Option<u8> {
        let entry = self.entries.remove(id)?;
        let (&start, run) = self.runs.range_mut(..=id).next_back().expect("each message is in a run");
        run.len -= 1;
        if let Run { len, earliest } = *run
            && earliest.1 == id
        {
            self.earliest.remove(&earliest);
            self.set_run(start, len);
        }
        Some(entry.0 as u8)
    }

    /// Makes a run of the first `len` messages from `start` on, or removes the run if that is none.
    fn set_run(&mut self, start: MessageId, len: usize) {
        match self.entries.iter_from(start).take(len).map(|(id, entry)| (entry.time(), id)).min() {
            Some(earliest) => {
                self.runs.insert(start, Run { len, earliest });
                self.earliest.insert(earliest);
            }
            None => _ = self.runs.remove(&start),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_tree_whatever_the_order_of_changes() {
        for seed in 0..12 {
            let (mut rng, mut table, mut model) =
                (fastrand::Rng::with_seed(seed), Timetable::default(), BTreeSet::new());
            for step in 0..3000 {
                let id = MessageId(if rng.u64(..3) < seed % 4 { 1000 + step } else { rng.u64(..1000) } << 9);
                let id = table.first().filter(|_| rng.u64(..6000) < step).map_or(id, |(_, first)| first);
                match table.time_of(id) {
                    Some(time) => assert!(model.remove(&(time, id)) && table.remove(id) == Some(time.0 as u8)),
                    None => {
                        let time = Time(rng.u64(..500));
                        table.insert(id, time, time.0 as u8);
                        model.insert((time, id));
                    }
                }
                assert_eq!((table.first(), table.len()), (model.first().copied(), model.len()));
            }
            model.iter().for_each(|&(_, id)| _ = table.remove(id).unwrap());
            assert!(table.runs.is_empty() && table.earliest.is_empty());
        }
    }
}
