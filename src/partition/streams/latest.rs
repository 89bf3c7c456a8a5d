//! The last message of each subject, for a consumer that starts with those. They are found in steps when it is opened.

use roaring::RoaringTreemap;

use crate::catalog::stream::SubjectFilter;
use crate::context::budget::Budget;
use crate::partition::store::streams::{Messages, Part, Search, Unread};

#[derive(Default)]
pub struct Latest {
    /// Those that have been found, and that the consumer has not been given.
    pub sequences: RoaringTreemap,
    is_complete: bool,
    last_subject: Vec<u8>,
    /// The subject whose search has been cut short, and the number to go on at.
    searching: Option<(Box<[u8]>, u64)>,
}

impl Latest {
    /// Whether a message is among them, or may yet turn out to be.
    pub fn may_have(&self, sequence: u64) -> bool {
        !self.is_complete || self.sequences.contains(sequence)
    }

    /// Finds the last message up to `last` of each subject that passes, unless that is before `first`. Says whether it
    /// got through the subjects in this turn.
    pub fn complete(
        &mut self,
        messages: &Messages,
        filters: &[SubjectFilter],
        (first, last): (u64, u64),
        budget: &mut Budget,
    ) -> Result<bool, Unread> {
        // A file without its summary may have subjects that no other has, which must not be left out in silence.
        let mut files = messages.files().from(first).take_while(|file| file.first() <= last && !self.is_complete);
        if !messages.files().knows_all_subjects()
            && let Some(file) = files.find(|file| file.summary().is_none())
        {
            return Err(Unread { file: file.id, part: Part::Section(0) });
        }
        let start = if let [only] = filters { only.pattern().literal_start().as_bytes() } else { &[] };
        for subject in
            messages.subjects().starting_with(start, &self.last_subject.clone()).take_while(|_| !self.is_complete)
        {
            let name = subject.name().as_bytes();
            let mut next = SubjectFilter::any_matches(filters, subject.name()).then_some(last);
            next = self.searching.as_ref().filter(|(searched, _)| **searched == *name).map(|it| it.1).or(next);
            budget.spend_on_matching(4 + filters.len());
            while let Some(through) = next.filter(|&through| through >= first && !budget.is_spent()) {
                budget.spend_on_stored(1);
                next = match messages.search_back_on(subject, through, budget)? {
                    Search::Found(sequence) => (self.sequences.extend((sequence >= first).then_some(sequence)), None).1,
                    Search::Paused(sequence) => Some(self.searching.insert((name.into(), sequence)).1),
                    Search::None => None,
                };
            }
            if next.is_none_or(|through| through < first) {
                name.clone_into(&mut self.last_subject);
            }
            if budget.is_spent() {
                return Ok(false);
            }
        }
        self.is_complete = true;
        Ok(true)
    }
}
