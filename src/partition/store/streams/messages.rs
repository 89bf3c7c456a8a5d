//! The index of one stream's messages, by sequence number and by subject, and what each record does to it.

use roaring::RoaringBitmap;

use super::entry::Entry;
use super::file::{Content, FileId, Part, Summary, Unread};
use super::file_list::FileList;
use super::record::{Appended, Expiry};
use super::schedules::Schedules;
use super::subjects::{OnSubject, SubjectKey, Subjects};
use crate::address::Subject;
use crate::context::Deadlines;
use crate::context::budget::STEP;
use crate::log::{Damage, Log, Place};
use crate::message::{Message, SequenceMap};
use crate::time::Timestamp;

#[derive(Default)]
pub struct Messages {
    logged: SequenceMap<Entry>,
    files: FileList,
    subjects: Subjects,
    /// The messages that have TTLs of their own, by number and by time.
    expiries: SequenceMap<Expiry>,
    deadlines: Deadlines<Timestamp, u64>,
    pub(super) schedules: Schedules,
    /// What all the messages count for, and what those in the log take there.
    bytes: u64,
    logged_bytes: u64,
}

/// Questions about the messages. Only those that may give [`Unread`] need anything from the disk.
impl Messages {
    /// Gives the messages that are in the log. They all come after those in the files.
    #[inline]
    pub fn logged(&self) -> &SequenceMap<Entry> {
        &self.logged
    }

    pub fn logged_bytes(&self) -> u64 {
        self.logged_bytes
    }

    #[inline]
    pub fn files(&self) -> &FileList {
        &self.files
    }

    #[inline]
    pub fn subjects(&self) -> &Subjects {
        &self.subjects
    }

    #[inline]
    pub fn count(&self) -> u64 {
        self.logged.len() as u64 + self.files.messages()
    }

    #[inline]
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    #[inline]
    pub fn is_filed(&self, sequence: u64) -> bool {
        sequence <= self.files.last() && self.files.messages() > 0
    }

    #[inline]
    pub fn contains(&self, sequence: u64) -> bool {
        if self.is_filed(sequence) { self.files.holding(sequence).is_some() } else { self.logged.contains(sequence) }
    }

    /// Gives the lowest number that is at least `first`.
    #[inline]
    pub fn first_from(&self, first: u64) -> Option<u64> {
        if self.is_filed(first) { self.files.first_from(first).map(|it| it.1) } else { self.logged.first_from(first) }
    }

    /// Gives the highest number that is at most `last`.
    pub fn last_through(&self, last: u64) -> Option<u64> {
        self.logged.last_through(last).or_else(|| Some(self.files.last_through(last)?.1))
    }

    pub fn keys_from(&self, first: u64) -> impl Iterator<Item = u64> {
        self.files.keys_from(first).chain(self.logged.keys_from(first))
    }

    pub fn count_from(&self, first: u64) -> u64 {
        self.files.count_from(first) + self.logged.count_from(first) as u64
    }

    #[inline]
    pub fn entry(&self, sequence: u64) -> Result<Option<Entry>, Unread> {
        if !self.is_filed(sequence) {
            return Ok(self.logged.get(sequence).copied());
        }
        self.files.holding(sequence).map(|file| Ok(file.entry(file.row(sequence)?))).transpose()
    }

    /// Gives the messages from `first` on. It is no use to go on after one that is unread.
    pub fn entries_from(&self, first: u64) -> impl Iterator<Item = Result<(u64, Entry), Unread>> {
        let filed =
            self.files.keys_from(first).filter_map(|it| self.entry(it).map(|entry| Some((it, entry?))).transpose());
        filed.chain(self.logged.iter_from(first).map(|(sequence, &entry)| Ok((sequence, entry))))
    }

    /// Gives a message that is filed.
    #[inline]
    pub(in crate::partition::store) fn filed(&self, sequence: u64, entry: Entry) -> Result<Message<'_>, Unread> {
        self.files.holding(sequence).expect("the entry is of a filed message").message(entry)
    }

    #[inline]
    pub fn subject_of(&self, entry: Entry) -> Subject<'_> {
        self.subjects[entry.subject].name()
    }

    #[inline]
    pub fn on_subject(&self, subject: &[u8]) -> Option<&OnSubject> {
        self.subjects.find(subject).map(|key| &self.subjects[key])
    }

    pub fn expiry(&self, sequence: u64) -> Option<Expiry> {
        self.expiries.get(sequence).copied()
    }

    pub fn expiries(&self) -> &SequenceMap<Expiry> {
        &self.expiries
    }

    pub fn deadlines(&self) -> &Deadlines<Timestamp, u64> {
        &self.deadlines
    }

    #[inline]
    pub fn schedules(&self) -> &Schedules {
        &self.schedules
    }

    /// Gives the damage that has been found in its files.
    pub fn damage(&self) -> impl Iterator<Item = &Damage> {
        self.files.iter().filter_map(|file| file.damage())
    }

    /// Estimates the memory that the index takes.
    #[inline]
    pub fn index_bytes(&self) -> usize {
        let timed = 64 * self.expiries.len() + self.schedules.bytes();
        40 * self.logged.len() + timed + self.subjects.bytes() + self.files.index_bytes()
    }
}

/// What the records do. In recovery no file has a summary yet, so only the sets of their live messages change.
impl Messages {
    /// Applies a message's record, which may be a copy that replaces an earlier one.
    #[inline]
    pub(super) fn add(&mut self, log: &mut Log, new: &Appended<'_>, place: Place) {
        log.hold(place);
        let subject = self.subjects.open(new.message.address().as_bytes());
        self.subjects.change(subject, |it| _ = it.logged.insert(new.sequence, ()));
        (self.bytes, self.logged_bytes) = (self.bytes + u64::from(new.size), self.logged_bytes + u64::from(place.size));
        let old = self.logged.insert(new.sequence, Entry::logged(place, new.time, subject, new.size));
        old.into_iter().for_each(|old| self.let_go(log, old));
        new.expiry.into_iter().for_each(|expiry| self.set_expiry(new.sequence, Some(expiry)));
        if let Some((time, user)) = new.schedule {
            self.schedules.set(new.sequence, time, user.into());
        }
        if let Some((sequence, next)) = new.advances {
            self.schedules.advance(sequence, next);
        }
    }

    /// Removes messages. Those that are filed must have their rows in memory, unless their file has no summary.
    #[inline]
    pub(super) fn remove(&mut self, log: &mut Log, mut sequences: &[u64], dropped: &mut Vec<FileId>) {
        if !self.expiries.is_empty() {
            sequences.iter().for_each(|&sequence| self.set_expiry(sequence, None));
        }
        if self.schedules.count() > 0 {
            sequences.iter().for_each(|&sequence| self.schedules.remove(sequence));
        }
        while let Some((&first, rest)) = sequences.split_first() {
            sequences = match self.is_filed(first).then(|| self.files.holding(first)).flatten() {
                Some(file) => {
                    let (id, (own, rest)) =
                        (file.id, sequences.split_at(sequences.partition_point(|&it| it <= file.last())));
                    self.remove_filed(id, own, dropped);
                    rest
                }
                None => {
                    self.remove_logged(log, first);
                    rest
                }
            };
        }
    }

    fn remove_filed(&mut self, id: FileId, sequences: &[u64], dropped: &mut Vec<FileId>) {
        let is_empty = self.files.change(id, |file| {
            for &sequence in sequences {
                if !file.live.remove(file.offset(sequence)) || file.summary.is_none() {
                    continue;
                }
                let row = *file.row(sequence).expect("a message's row is read before it is removed");
                let Some(summary) = &mut file.summary else { continue };
                summary.counts[row.slot as usize] -= 1;
                (summary.bytes, self.bytes) = (summary.bytes - u64::from(row.size), self.bytes - u64::from(row.size));
                self.subjects.change(summary.subjects[row.slot as usize], |it| it.filed -= 1);
            }
            file.live.optimize();
            file.live.is_empty()
        });
        if is_empty {
            self.remove_file(id.first, dropped);
        }
    }

    /// Says whether the message was in the log.
    #[inline]
    fn remove_logged(&mut self, log: &mut Log, sequence: u64) -> bool {
        let Some(entry) = self.logged.remove(sequence) else { return false };
        self.let_go(log, entry);
        self.subjects.change(entry.subject, |it| _ = it.logged.remove(sequence));
        true
    }

    #[inline]
    fn let_go(&mut self, log: &mut Log, entry: Entry) {
        let place = entry.place().expect("the message was in the log");
        log.let_go(place);
        (self.bytes, self.logged_bytes) =
            (self.bytes - u64::from(entry.size), self.logged_bytes - u64::from(place.size));
    }

    /// Applies the record that moves messages from the log into a file.
    pub(super) fn file(&mut self, log: &mut Log, id: FileId, offsets: &RoaringBitmap, dropped: &mut Vec<FileId>) {
        let last = self.files.change(id, |file| {
            if file.id != id {
                dropped.push(std::mem::replace(&mut file.id, id));
                (file.live, file.parts) = Default::default();
            }
            file.live |= offsets;
            // Only damage to the log leaves a message in the file's range that no record has moved. It is in the file too.
            let skipped = self.logged.keys_from(id.first).take_while(|&it| it <= file.last());
            let skipped = Vec::from_iter(skipped.map(|it| file.offset(it)).filter(|&it| !offsets.contains(it)));
            file.live.extend(skipped);
            file.live.optimize();
            file.last()
        });
        while let Some(first) = self.logged.first().filter(|&first| first <= last) {
            self.remove_logged(log, first);
        }
    }

    pub(super) fn remove_file(&mut self, first: u64, dropped: &mut Vec<FileId>) {
        let Some(file) = self.files.remove(first) else { return };
        let with_expiry = Vec::from_iter(self.expiries.keys_from(first).take_while(|&it| it <= file.last()));
        with_expiry.into_iter().for_each(|sequence| self.set_expiry(sequence, None));
        let in_range = self.schedules.iter_from(first).map(|it| it.0).take_while(|&it| it <= file.last());
        let schedules = Vec::from_iter(in_range.filter(|&it| file.contains(it)));
        schedules.into_iter().for_each(|sequence| self.schedules.remove(sequence));
        if let Some(Summary { subjects, counts, bytes, .. }) = &file.summary {
            let slots = subjects.iter().zip(counts).filter(|(_, count)| **count > 0);
            slots.for_each(|(&subject, &count)| self.subjects.change(subject, |it| it.filed -= u64::from(count)));
            self.bytes -= bytes;
        }
        dropped.push(file.id);
    }

    /// Lets a step's worth of a deleted stream's records go, and says whether any are left.
    pub(super) fn free_some(&mut self, log: &mut Log) -> bool {
        Vec::from_iter(self.logged.keys_from(0).take(STEP)).into_iter().for_each(|it| _ = self.remove_logged(log, it));
        !self.logged.is_empty()
    }
}

/// The files' summaries and the parts that have been read. No record has them, since they can be read again.
impl Messages {
    pub(in crate::partition::store) fn set_expiry(&mut self, sequence: u64, new: Option<Expiry>) {
        let old =
            if let Some(new) = new { self.expiries.insert(sequence, new) } else { self.expiries.remove(sequence) };
        self.deadlines.reset(sequence, old.and_then(|it| it.at), new.and_then(|it| it.at));
    }

    /// Gives the key for a subject that [`Messages::count_filed`] is about to count a message on.
    pub(in crate::partition::store) fn open_subject(&mut self, name: &[u8]) -> SubjectKey {
        self.subjects.open(name)
    }

    /// Gives a file its summary, or replaces that with one that counts the same messages.
    pub(in crate::partition::store) fn set_summary(&mut self, id: FileId, summary: Summary) {
        self.files.change(id, |file| file.summary = Some(summary));
    }

    /// Counts messages in a file's summary. Each item has a slot, a count, and the number of the last of those messages.
    pub(in crate::partition::store) fn count_filed(
        &mut self,
        id: FileId,
        slots: impl Iterator<Item = (u32, u8, u64)>,
        bytes: u64,
    ) {
        let summary = self.files.get_mut(id).and_then(|file| file.summary.as_mut()).expect("the file has its summary");
        for (slot, count, last) in slots {
            summary.counts[slot as usize] += count;
            self.subjects.change(summary.subjects[slot as usize], |it| {
                (it.filed, it.filed_through) = (it.filed + u64::from(count), it.filed_through.max(last));
            });
        }
        (summary.bytes, self.bytes) = (summary.bytes + bytes, self.bytes + bytes);
    }

    /// Keeps a part that has been read, or with `None` forgets it.
    pub(in crate::partition::store) fn set_part(&mut self, id: FileId, part: Part, content: Option<Content>) {
        let Some(file) = self.files.get_mut(id) else { return };
        match content {
            Some(content) => _ = file.parts.insert(part, content),
            None if file.parts.remove(&part).is_some() && file.parts.is_empty() => file.parts.shrink_to_fit(),
            None => {}
        }
    }

    /// Says whether that is the first damage in the file.
    pub(in crate::partition::store) fn note_damage(&mut self, id: FileId, damage: Damage) -> bool {
        self.files.get_mut(id).filter(|file| file.damage.is_none()).map(|file| file.damage = Some(damage)).is_some()
    }
}
