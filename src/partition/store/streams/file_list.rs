//! A stream's files in order, and what can be said of their messages without reading anything.

use std::collections::VecDeque;

use super::file::{FileId, StreamFile};

/// The most that a file takes in a checkpoint beside the set of its messages.
const RECORD_BYTES: usize = 48;

#[derive(Default)]
pub struct FileList {
    all: VecDeque<StreamFile>,
    /// These are sums over the files, which [`FileList::change`] keeps true.
    messages: u64,
    index_bytes: usize,
    checkpoint_bytes: usize,
    without_summary: usize,
    last: u64,
}

impl FileList {
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &StreamFile> + ExactSizeIterator {
        self.all.iter()
    }

    #[inline]
    pub fn messages(&self) -> u64 {
        self.messages
    }

    #[inline]
    pub(super) fn index_bytes(&self) -> usize {
        self.index_bytes
    }

    pub(super) fn checkpoint_bytes(&self) -> usize {
        self.checkpoint_bytes
    }

    /// Whether the subjects of all the filed messages are known, which they are not if a summary is damaged.
    #[inline]
    pub fn knows_all_subjects(&self) -> bool {
        self.without_summary == 0
    }

    /// Gives the number of the last filed message, or 0. All the messages that are in the log come after it.
    #[inline]
    pub fn last(&self) -> u64 {
        self.last
    }

    /// Gives the index of the file in whose range a number lies, or 0 for one before all the files.
    #[inline]
    fn index_of(&self, sequence: u64) -> usize {
        self.all.partition_point(|file| file.id.first <= sequence).saturating_sub(1)
    }

    /// Gives the files that have messages from `first` on.
    pub fn from(&self, first: u64) -> impl Iterator<Item = &StreamFile> {
        self.all.range(self.index_of(first)..).skip_while(move |file| file.last() < first)
    }

    /// Gives the file in which a message is live.
    #[inline]
    pub fn holding(&self, sequence: u64) -> Option<&StreamFile> {
        self.all.get(self.index_of(sequence)).filter(|file| file.contains(sequence))
    }

    pub fn get(&self, id: FileId) -> Option<&StreamFile> {
        self.all.get(self.index_of(id.first)).filter(|file| file.id == id)
    }

    pub fn starting_at(&self, first: u64) -> Option<&StreamFile> {
        self.all.get(self.index_of(first)).filter(|file| file.id.first == first)
    }

    /// Gives the lowest number that is at least `first`, with its file.
    #[inline]
    pub fn first_from(&self, first: u64) -> Option<(&StreamFile, u64)> {
        self.holding(first).map(|file| (file, first)).or_else(|| {
            let file = self.from(first).next()?;
            Some((file, file.sequence(file.live.range(file.offset(first)..).next()?)))
        })
    }

    /// Gives the highest number that is at most `last`, with its file.
    pub fn last_through(&self, last: u64) -> Option<(&StreamFile, u64)> {
        let file = self.all.iter().take(self.index_of(last) + 1).rev().find(|file| file.first() <= last)?;
        Some((file, file.sequence(file.live.range(..=file.offset(last)).next_back()?)))
    }

    pub fn keys_from(&self, first: u64) -> impl Iterator<Item = u64> {
        self.from(first).flat_map(move |file| file.live.range(file.offset(first)..).map(|offset| file.sequence(offset)))
    }

    pub fn count_from(&self, first: u64) -> u64 {
        self.from(first).map(|file| file.count_from(first)).sum()
    }

    /// Changes the file that starts where `id` does, which is made if there is none.
    pub(super) fn change<T>(&mut self, id: FileId, change: impl FnOnce(&mut StreamFile) -> T) -> T {
        let index = self.all.partition_point(|file| file.id.first < id.first);
        if self.all.get(index).is_some_and(|file| file.id.first == id.first) {
            self.count(index, -1);
        } else {
            self.all.insert(index, StreamFile::new(id));
        }
        let result = change(&mut self.all[index]);
        self.count(index, 1);
        self.last = self.all.iter().rev().find(|file| !file.live.is_empty()).map_or(0, StreamFile::last);
        result
    }

    /// Gives a file whose parts are to be kept or forgotten, which changes none of the sums.
    pub(super) fn get_mut(&mut self, id: FileId) -> Option<&mut StreamFile> {
        self.all.get_mut(self.index_of(id.first)).filter(|file| file.id == id)
    }

    pub(super) fn remove(&mut self, first: u64) -> Option<StreamFile> {
        let index = self.starting_at(first).map(|_| self.index_of(first))?;
        self.count(index, -1);
        let file = self.all.remove(index);
        self.last = self.all.back().map_or(0, StreamFile::last);
        file
    }

    /// Adds a file to the sums, or with a `sign` of -1 takes it out of them.
    fn count(&mut self, index: usize, sign: isize) {
        let (file, add) =
            (&self.all[index], |sum: usize, amount: usize| sum.wrapping_add_signed(sign * amount as isize));
        self.messages = add(self.messages as usize, file.live.len() as usize) as u64;
        self.index_bytes = add(self.index_bytes, file.bytes());
        self.checkpoint_bytes = add(self.checkpoint_bytes, RECORD_BYTES + file.live.serialized_size());
        self.without_summary = add(self.without_summary, file.summary.is_none().into());
    }
}
