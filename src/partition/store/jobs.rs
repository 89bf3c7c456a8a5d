//! The blocking work of a store: that of its log, and that on its streams' files. The shard owns the threads.

use super::changes::Store;
use super::files::{CopyDone, CopyJob, FileDone, FileJob, note_damage};
use super::record::Record;
use super::streams::{Entry, FileId, Part, Unread};
use crate::catalog::stream::{StreamId, SubjectFilter};
use crate::log::{self, Disk, DiskError, Lane};
use crate::message::Message;
use crate::time::{Time, Timestamp};

/// How many sections are read ahead of a search that goes through a file.
const SECTIONS_AHEAD: usize = 7;

#[expect(clippy::large_enum_variant, reason = "most jobs are the log's, and a box would cost each write an allocation")]
pub enum Job {
    Log(log::Job),
    Files(FileJob),
    /// Only a cluster has these jobs, and it takes their results itself.
    Copy(CopyJob),
}

/// The result of a [`Job`], to be given back to the store.
pub enum Done {
    Log(log::Done),
    Files(FileDone),
    Copy(CopyDone),
}

impl Job {
    pub fn lane(&self) -> Lane {
        match self {
            Self::Log(job) => job.lane(),
            Self::Files(job) => job.lane(),
            Self::Copy(_) => Lane::Copy,
        }
    }

    /// Whether it is a sync that acknowledgements wait for.
    pub fn syncs(&self) -> bool {
        matches!(self, Self::Log(job) if job.syncs())
    }

    /// Does the work. After an error the store must not be used again.
    pub fn run(self, disk: &dyn Disk) -> Result<Done, DiskError> {
        match self {
            Self::Log(job) => job.run(disk).map(Done::Log),
            Self::Files(job) => job.run(disk).map(Done::Files),
            Self::Copy(job) => job.run(disk).map(Done::Copy),
        }
    }
}

impl Store {
    #[inline]
    pub fn next_job(&mut self, now: Time) -> Option<Job> {
        if self.log.is_held() {
            return None;
        }
        self.collect_dropped();
        // Deleting a file may need a sync, so the log is asked last.
        let job = self.reads.next_job(&self.state.streams).or_else(|| self.writes.next_job(&mut self.log));
        job.map(Job::Files).or_else(|| self.log.next_job(now).map(Job::Log))
    }

    pub fn job_done(&mut self, now: Time, done: Done) {
        let outcome = match done {
            Done::Log(done) => return self.log.done(now, done),
            Done::Copy(_) => unreachable!("the store has not started this job"),
            Done::Files(FileDone::Read(parts, buffer)) => {
                return self.reads.on_read(&mut self.state.streams, parts, buffer);
            }
            Done::Files(FileDone::Deleted) => return self.writes.on_done(),
            Done::Files(FileDone::Written(written)) => Ok(written),
            Done::Files(FileDone::Refused(error)) => Err(error),
            Done::Files(FileDone::Damaged(id, damage)) => {
                note_damage(&mut self.state.streams, id, damage.clone());
                Err(damage.into())
            }
        };
        self.writes.on_done();
        self.log.end_reading();
        self.written = Some(outcome);
    }

    /// Hands the files that have left their streams over to be deleted.
    #[inline]
    pub(super) fn collect_dropped(&mut self) {
        for id in self.state.streams.dropped.drain(..) {
            self.reads.forget_file(id);
            self.writes.drop_file(id);
        }
    }

    /// Gives a stream's message if it is in memory, and otherwise [`Store::fetch_entry`] must be called.
    #[inline]
    pub fn load_entry(&self, id: StreamId, sequence: u64, entry: Entry) -> Option<Message<'_>> {
        match entry.place() {
            Some(place) => Some(Record::appended(self.log.record(place)?)?.message),
            None => self.streams.get(id)?.messages.filed(sequence, entry).ok(),
        }
    }

    /// Gives `visit` a stream's messages from `first` on with their numbers and times, for as long as it returns true. It
    /// stops before the first that is not committed or not in memory, and may stop at the end of a part of a file.
    #[inline]
    pub fn visit_loaded(&self, id: StreamId, first: u64, mut visit: impl FnMut(u64, Timestamp, Message<'_>) -> bool) {
        let Some(messages) = self.streams.get(id).map(|stream| &stream.messages) else { return };
        if messages.is_filed(first) {
            return messages
                .files()
                .first_from(first)
                .into_iter()
                .for_each(|(file, first)| file.visit_loaded(first, &mut visit));
        }
        for (sequence, entry) in messages.logged().iter_from(first) {
            let place = entry.place().filter(|place| place.end() <= self.log.committed());
            let found = place.and_then(|place| Record::appended(self.log.record(place)?));
            if !found.is_some_and(|it| visit(sequence, it.time, it.message)) {
                return;
            }
        }
    }

    /// Has a stream's message read. Returns false if it is in a damaged part of a file.
    pub fn fetch_entry(&mut self, id: StreamId, sequence: u64, entry: Entry) -> bool {
        if let Some(place) = entry.place() {
            self.log.fetch(place);
            return true;
        }
        let messages = &self.state.streams.get(id).expect("the entry is of this stream").messages;
        let (Err(unread), Some(file)) = (messages.filed(sequence, entry), messages.files().holding(sequence)) else {
            unreachable!("the message is filed, and is not in memory");
        };
        let is_whole = !file.is_damaged(unread.part);
        if is_whole {
            self.reads.want(unread, Some(file.section_of(sequence)));
        }
        is_whole
    }

    /// Has a part of a file read, and with `reads_ahead` the next sections too. Returns false if the part is damaged.
    pub fn fetch_part(&mut self, unread: Unread, reads_ahead: bool) -> bool {
        let Some(file) = self.state.streams.file(unread.file).filter(|file| !file.is_damaged(unread.part)) else {
            return false;
        };
        self.reads.want(unread, None);
        if let (Part::Section(number), Some(summary), true) = (unread.part, file.summary(), reads_ahead) {
            let ahead = summary.layout.sections_with(file.live()).filter(|&it| it > number).take(SECTIONS_AHEAD);
            ahead.for_each(|it| self.reads.want_ahead(Unread { part: Part::Section(it), ..unread }));
        }
        true
    }

    /// Has up to `pages` pages read, for a reader of a stream's files that is about to go on from the message `first`.
    pub fn read_files_ahead(&mut self, id: StreamId, filters: &[SubjectFilter], first: u64, pages: usize) {
        let Some(stream) = self.state.streams.get(id).filter(|it| it.messages.is_filed(first)) else { return };
        let is_whole = |it: &Unread| stream.messages.files().get(it.file).is_some_and(|file| !file.is_damaged(it.part));
        let ahead = stream.messages.parts_ahead(filters, first, pages);
        ahead.into_iter().filter(is_whole).for_each(|unread| self.reads.want_ahead(unread));
    }

    /// Lists the files that a copy of the log as it is now may name, and keeps them until [`Store::end_copy_of_files`].
    pub fn start_copy_of_files(&mut self) -> Vec<FileId> {
        self.collect_dropped();
        self.writes.is_held = true;
        let made =
            self.writes.making().filter(|&id| matches!(self.written, Some(Ok(_))) && self.streams.file(id).is_none());
        self.streams.files().map(|file| file.id).chain(self.writes.dropped()).chain(made).collect()
    }

    pub fn end_copy_of_files(&mut self) {
        self.writes.is_held = false;
    }
}
