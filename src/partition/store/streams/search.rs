//! Finds and counts a stream's messages by their subjects and their times, a step at a time.
//!
//! A file's summary says which subjects it has, so a search reads only the index of a file that has what it wants.

use super::entry::Entry;
use super::file::{Part, Row, StreamFile, Unread};
use super::messages::Messages;
use super::subjects::{OnSubject, SubjectKey};
use crate::catalog::stream::SubjectFilter;
use crate::context::budget::{Budget, STEP};
use crate::time::Timestamp;

/// The most comparisons of a subject with a filter in one step. A summary is compared whole or not at all.
const ROW_COMPARISONS: usize = 8 * STEP;
const SUMMARY_COMPARISONS: usize = 256 * STEP;

/// The outcome of one step of a search.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Search {
    Found(u64),
    /// The step has ended, and the search goes on at this number.
    Paused(u64),
    None,
}

/// Says which subjects pass.
#[derive(Clone, Copy)]
enum Wanted<'a> {
    Only(SubjectKey),
    Any(&'a [SubjectFilter]),
}

impl Wanted<'_> {
    /// Gives the work of checking this many subjects, in comparisons with a filter.
    fn effort(self, count: usize) -> usize {
        if let Self::Any(filters) = self { count * filters.len().max(1) } else { count / 16 }
    }

    fn rows_in_a_step(self) -> usize {
        (ROW_COMPARISONS / self.effort(1).max(1)).max(2)
    }
}

impl Messages {
    #[inline]
    pub fn passes(&self, filters: &[SubjectFilter], entry: Entry) -> bool {
        filters.is_empty() || SubjectFilter::any_matches(filters, self.subject_of(entry))
    }

    /// Takes one step towards the first message from `first` on that passes any of the filters.
    #[inline]
    pub fn search(&self, filters: &[SubjectFilter], first: u64, budget: &mut Budget) -> Result<Search, Unread> {
        if filters.is_empty() {
            return Ok(self.first_from(first).map_or(Search::None, Search::Found));
        }
        self.search_for(self.wanted(filters), first, budget)
    }

    /// Takes one step towards a subject's first message from `first` on.
    pub fn search_on(&self, subject: SubjectKey, first: u64, budget: &mut Budget) -> Result<Search, Unread> {
        self.search_for(Wanted::Only(subject), first, budget)
    }

    /// Takes one step towards the last message up to `last` that passes any of the filters.
    pub fn search_back(&self, filters: &[SubjectFilter], last: u64, budget: &mut Budget) -> Result<Search, Unread> {
        if filters.is_empty() {
            return Ok(self.last_through(last).map_or(Search::None, Search::Found));
        }
        self.search_back_for(self.wanted(filters), last, budget)
    }

    /// Takes one step towards a subject's last message up to `last`.
    pub fn search_back_on(&self, subject: &OnSubject, last: u64, budget: &mut Budget) -> Result<Search, Unread> {
        if let Some(sequence) = subject.logged.last_through(last) {
            return Ok(Search::Found(sequence));
        }
        let key = self.subjects().find(subject.name().as_bytes());
        self.search_back_for(Wanted::Only(key.unwrap_or(SubjectKey::NONE)), last, budget)
    }

    /// Gives the first message that came at `time` or later. Times rise with the numbers, so it bisects.
    pub fn first_since(&self, time: Timestamp) -> Result<Option<u64>, Unread> {
        let is_earlier = |file: &StreamFile| file.last_time().is_some_and(|last| last < time);
        let is_logged = self.logged().iter_from(0).next().is_some_and(|(_, first)| first.time() < time);
        let earlier = self.files().iter().rposition(is_earlier).map_or(0, |index| index + 1);
        if let Some(file) = self.files().iter().nth(earlier).filter(|_| !is_logged) {
            let sections = file.summary().map_or(&[][..], |summary| &summary.layout.sections);
            let section = sections.partition_point(|section| section.last_time < time) as u32;
            // A section without live messages may have been lost to damage, so it is not read.
            let next = sections.get(section as usize).map(|it| self.first_from(file.sequence(it.first)));
            if let Some(next) =
                next.filter(|next| next.is_none_or(|it| it > file.last() || file.section_of(it) > section))
            {
                return Ok(next);
            }
            let rows = file.rows(section)?;
            return Ok(self.first_from(file.sequence(rows[rows.partition_point(|row| row.time < time)].offset)));
        }
        let logged = self.logged();
        let (mut low, mut high) = (logged.first().unwrap_or(0), logged.last_through(u64::MAX).map_or(0, |it| it + 1));
        while low < high {
            let middle = low + (high - low) / 2;
            match logged.iter_from(middle).next() {
                Some((found, entry)) if entry.time() < time => low = found + 1,
                _ => high = middle,
            }
        }
        Ok(logged.first_from(low))
    }

    /// Whether all its subjects are known to pass, in which case a count need not look at any message.
    pub fn all_pass(&self, filters: &[SubjectFilter], budget: &mut Budget) -> bool {
        let mut subjects = self.subjects().iter().inspect(|_| budget.spend_on_matching(filters.len()));
        self.files().knows_all_subjects()
            && self.subjects().count() * filters.len() <= SUMMARY_COMPARISONS
            && subjects.all(|subject| SubjectFilter::any_matches(filters, subject.name()))
    }

    /// Counts one step's worth of the messages from `first` on that pass any of the filters. Gives their count, and the
    /// number to go on from unless that was all. Messages whose rows are damaged count as passing.
    pub fn count_some(
        &self,
        filters: &[SubjectFilter],
        first: u64,
        budget: &mut Budget,
    ) -> Result<(u64, Option<u64>), Unread> {
        let (wanted, filed) = (self.wanted(filters), self.is_filed(first).then(|| self.files().first_from(first)));
        let count = match (wanted, filed.flatten()) {
            (Wanted::Any([]), _) => self.count_from(first),
            (_, Some((file, first))) => {
                let may_sum = matches!(wanted, Wanted::Any(_)) && first == file.first();
                let summed = may_sum.then(|| self.count_files(filters, first, budget)).flatten();
                let (count, next) = summed.map_or_else(|| self.count_in(file, wanted, first, budget), Ok)?;
                return Ok((count, Some(next)));
            }
            (Wanted::Only(key), None) => self.subjects().get(key).map_or(0, |it| it.logged.count_from(first) as u64),
            (Wanted::Any(_), None) => {
                let (mut entries, mut count) = (self.logged().iter_from(first), 0);
                for (_, entry) in entries.by_ref().take(wanted.rows_in_a_step()) {
                    budget.spend_on_matching(2 + filters.len());
                    count += u64::from(self.is_wanted(wanted, entry.subject));
                }
                return Ok((count, entries.next().map(|(next, _)| next)));
            }
        };
        budget.spend_on_matching(count.min(self.logged().len() as u64) as usize / 64);
        Ok((count, None))
    }

    /// Counts a file's messages that pass any of the filters, if its summary is enough to tell.
    pub fn count_in_file(&self, file: &StreamFile, filters: &[SubjectFilter], budget: &mut Budget) -> Option<u64> {
        if filters.is_empty() { Some(file.live().len()) } else { self.summed(file, self.wanted(filters), budget) }
    }

    /// Gives up to `most` pages that a reader will need from the message `first` on, and the section after those.
    pub fn parts_ahead(&self, filters: &[SubjectFilter], first: u64, most: usize) -> Vec<Unread> {
        let (wanted, mut parts) = (self.wanted(filters), Vec::new());
        let Some((file, first)) = self.files().first_from(first) else { return parts };
        let Ok((rows, index)) = file.rows_around(first) else { return parts };
        let mut ahead = &rows[index..rows.len().min(index + wanted.rows_in_a_step())];
        while let Some(row) =
            ahead.iter().find(|row| self.is_row_wanted(file, wanted, row)).filter(|_| parts.len() < most)
        {
            parts.push(Unread { file: file.id, part: Part::Page(row.page) });
            ahead = &ahead[ahead.partition_point(|other| other.page <= row.page)..];
        }
        let next = self.files().first_from(file.sequence(rows[rows.len() - 1].offset) + 1);
        let next = next.filter(|(next, _)| parts.len() < most && (next.id == file.id || filters.is_empty()));
        parts.extend(next.map(|(file, first)| Unread { file: file.id, part: Part::Section(file.section_of(first)) }));
        parts
    }

    #[inline]
    fn wanted<'a>(&self, filters: &'a [SubjectFilter]) -> Wanted<'a> {
        match filters {
            [only] if only.literal().is_some() => Wanted::Only(
                only.literal().and_then(|it| self.subjects().find(it.as_bytes())).unwrap_or(SubjectKey::NONE),
            ),
            _ => Wanted::Any(filters),
        }
    }

    #[inline]
    fn is_wanted(&self, wanted: Wanted<'_>, key: SubjectKey) -> bool {
        match wanted {
            Wanted::Only(only) => key == only,
            Wanted::Any(filters) => {
                self.subjects().get(key).is_some_and(|it| SubjectFilter::any_matches(filters, it.name()))
            }
        }
    }

    #[inline]
    fn is_row_wanted(&self, file: &StreamFile, wanted: Wanted<'_>, row: &Row) -> bool {
        self.is_wanted(wanted, file.subject_of(row)) && file.live().contains(row.offset)
    }

    /// Gives the subject that is wanted alone, if what it says of its filed messages can be trusted.
    #[inline]
    fn known_subject(&self, wanted: Wanted<'_>) -> Option<Option<&OnSubject>> {
        let Wanted::Only(key) = wanted else { return None };
        self.files().knows_all_subjects().then(|| self.subjects().get(key).filter(|it| it.filed > 0))
    }

    #[inline]
    fn search_for(&self, wanted: Wanted<'_>, first: u64, budget: &mut Budget) -> Result<Search, Unread> {
        match self.is_filed(first).then(|| self.known_subject(wanted)) {
            Some(Some(Some(subject))) if first <= subject.filed_through => {
                let from = subject.filed_from.get();
                let search = self.search_files(wanted, first.max(from), budget)?;
                if let (Search::Found(next) | Search::Paused(next), true) = (search, first <= from) {
                    subject.filed_from.set(next);
                }
                return Ok(search);
            }
            Some(None) => return self.search_files(wanted, first, budget),
            Some(Some(_)) | None => {}
        }
        Ok(match wanted {
            Wanted::Only(key) => {
                self.subjects().get(key).and_then(|it| it.logged.first_from(first)).map_or(Search::None, Search::Found)
            }
            _ if self.logged().get(first).is_some_and(|it| self.is_wanted(wanted, it.subject)) => Search::Found(first),
            _ => self.scan(wanted, self.logged().keys_from(first), budget),
        })
    }

    fn search_files(&self, wanted: Wanted<'_>, first: u64, budget: &mut Budget) -> Result<Search, Unread> {
        let Some((file, first)) = self.files().first_from(first) else { return Ok(Search::Paused(first)) };
        let (rows, index) = match file.rows_around(first) {
            Err(_) if self.summed(file, wanted, budget) == Some(0) => return Ok(Search::Paused(file.last() + 1)),
            found => found?,
        };
        let rows = &rows[index..rows.len().min(index + wanted.rows_in_a_step())];
        let found = rows.iter().position(|row| self.is_row_wanted(file, wanted, row));
        budget.spend_on_matching(2 + wanted.effort(found.unwrap_or(rows.len())));
        Ok(match found {
            Some(index) => Search::Found(file.sequence(rows[index].offset)),
            // The rows after the last live one may be of messages that are still in the log.
            None => Search::Paused(file.sequence(rows[rows.len() - 1].offset).min(file.last()) + 1),
        })
    }

    fn search_back_for(&self, wanted: Wanted<'_>, mut last: u64, budget: &mut Budget) -> Result<Search, Unread> {
        let logged = match wanted {
            Wanted::Only(key) => {
                self.subjects().get(key).and_then(|it| it.logged.last_through(last)).map_or(Search::None, Search::Found)
            }
            Wanted::Any(_) => {
                let before = |&sequence: &u64| self.logged().last_through(sequence - 1);
                self.scan(wanted, std::iter::successors(self.logged().last_through(last), before), budget)
            }
        };
        match self.known_subject(wanted) {
            _ if logged != Search::None => return Ok(logged),
            Some(None) => return Ok(Search::None),
            Some(Some(it)) if it.filed_through <= last && self.contains(it.filed_through) => {
                return Ok(Search::Found(it.filed_through));
            }
            Some(Some(subject)) => last = last.min(subject.filed_through),
            None => {}
        }
        let Some((file, last)) = self.files().last_through(last) else { return Ok(Search::None) };
        let (rows, index) = match file.rows_around(last) {
            Err(_) if self.summed(file, wanted, budget) == Some(0) => return Ok(Search::Paused(file.id.first - 1)),
            found => found?,
        };
        let rows = &rows[(index + 1).saturating_sub(wanted.rows_in_a_step())..=index];
        let found = rows.iter().rposition(|row| self.is_row_wanted(file, wanted, row));
        budget.spend_on_matching(2 + wanted.effort(rows.len() - found.unwrap_or(0)));
        let sequence = file.sequence(rows[found.unwrap_or(0)].offset);
        Ok(if found.is_some() { Search::Found(sequence) } else { Search::Paused(sequence - 1) })
    }

    /// Goes through a step's worth of messages in the log.
    fn scan(&self, wanted: Wanted<'_>, numbers: impl Iterator<Item = u64>, budget: &mut Budget) -> Search {
        for (seen, sequence) in numbers.enumerate() {
            budget.spend_on_matching(2 + wanted.effort(1));
            if self.logged().get(sequence).is_some_and(|entry| self.is_wanted(wanted, entry.subject)) {
                return Search::Found(sequence);
            } else if wanted.effort(seen + 1) > STEP && seen > 0 {
                return Search::Paused(sequence);
            }
        }
        Search::None
    }

    /// Counts a step's worth of a file's wanted messages from its message `first` on, and says where to go on.
    fn count_in(
        &self,
        file: &StreamFile,
        wanted: Wanted<'_>,
        first: u64,
        budget: &mut Budget,
    ) -> Result<(u64, u64), Unread> {
        let (all, end) = ((file.count_from(first), file.last() + 1), file.last() + 1);
        let rows = file.rows_around(first);
        match (rows.is_err() || first == file.first()).then(|| self.summed(file, wanted, budget)).flatten() {
            Some(count) if count == 0 || first == file.first() => return Ok((count, end)),
            Some(count) if count == file.live().len() => return Ok(all),
            _ if rows.is_err_and(|unread| file.is_damaged(unread.part)) => return Ok(all),
            _ => {}
        }
        let (rows, index) = rows?;
        let rows = &rows[index..rows.len().min(index + wanted.rows_in_a_step())];
        budget.spend_on_matching(2 + wanted.effort(rows.len()));
        let count = rows.iter().filter(|row| self.is_row_wanted(file, wanted, row)).count();
        Ok((count as u64, end.min(file.sequence(rows[rows.len() - 1].offset) + 1)))
    }

    /// Counts the messages that pass in a turn's worth of whole files, and says where to go on. Each subject is compared
    /// only once for them all, which pays if there are several files and not too many subjects.
    fn count_files(&self, filters: &[SubjectFilter], first: u64, budget: &mut Budget) -> Option<(u64, u64)> {
        let mut files = self.files().from(first).map_while(|file| Some((file, file.summary()?))).peekable();
        let (effort, slots) = (self.subjects().count() * filters.len(), files.peek()?.1.subjects.len());
        (effort <= SUMMARY_COMPARISONS / 8 && self.subjects().count() <= 4 * slots).then_some(())?;
        budget.spend_on_matching(effort);
        let (passes, mut count, mut next) =
            (self.subjects().table(|name| SubjectFilter::any_matches(filters, name)), 0, first);
        for (file, summary) in files {
            let slots = summary.subjects.iter().zip(&summary.counts);
            count += slots.map(|(&key, &count)| u64::from(count) * u64::from(passes(key))).sum::<u64>();
            next = file.last() + 1;
            budget.spend_on_matching(8 + summary.subjects.len() / 16);
            if budget.is_spent() {
                break;
            }
        }
        Some((count, next))
    }

    /// Counts a file's wanted messages by its summary, unless it has none or that would take more than a step.
    fn summed(&self, file: &StreamFile, wanted: Wanted<'_>, budget: &mut Budget) -> Option<u64> {
        let summary = file.summary().filter(|it| wanted.effort(it.subjects.len()) <= SUMMARY_COMPARISONS)?;
        budget.spend_on_matching(8 + wanted.effort(summary.subjects.len()));
        let slots = summary.subjects.iter().zip(&summary.counts);
        Some(match wanted {
            // This form has no branch, so that the compiler can compare many slots at once.
            Wanted::Only(only) => {
                slots.map(|(&key, &count)| u32::from(key == only) * u32::from(count)).sum::<u32>().into()
            }
            _ => slots
                .filter(|&(&key, &count)| count > 0 && self.is_wanted(wanted, key))
                .map(|it| u64::from(*it.1))
                .sum(),
        })
    }
}
