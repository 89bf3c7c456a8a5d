//! Runs the jobs that change the directory of streams' files, one at a time, and says when a file may be deleted.

use std::collections::VecDeque;

use super::job::{FileJob, Task};
use crate::log::Log;
use crate::partition::store::streams::FileId;

#[derive(Default)]
pub struct Writes {
    /// The file that is being written, or whose messages are being moved into it.
    making: Option<FileId>,
    task: Option<Box<Task>>,
    is_busy: bool,
    /// The files that have left their streams. Each is deleted once the log has synced up to its position.
    dropped: VecDeque<(FileId, Option<u64>)>,
    /// A backup has yet to copy the files, so they stay unless the disk is full.
    pub is_held: bool,
}

impl Writes {
    #[inline]
    pub fn making(&self) -> Option<FileId> {
        self.making
    }

    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    pub fn dropped(&self) -> impl Iterator<Item = FileId> {
        self.dropped.iter().map(|&(id, _)| id)
    }

    /// Starts a file, unless it would overwrite a dropped one that a backup is copying.
    pub fn start(&mut self, task: Task) {
        assert!(self.making.is_none(), "another file is being made");
        if self.is_held && self.dropped().any(|id| id == task.id) {
            return;
        }
        self.making = Some(task.id);
        self.dropped.retain(|&(id, _)| id != task.id);
        self.task = Some(Box::new(task));
    }

    /// Ends the making of a file, and has it deleted if no stream has any of its messages.
    pub fn end(&mut self, is_unused: bool) {
        let made = self.making.take().expect("a file was being made");
        self.dropped.extend(is_unused.then_some((made, None)));
    }

    pub fn drop_file(&mut self, id: FileId) {
        self.dropped.extend((self.making != Some(id)).then_some((id, None)));
    }

    #[inline]
    pub fn next_job(&mut self, log: &mut Log) -> Option<FileJob> {
        if self.is_busy || self.dropped.is_empty() && self.task.is_none() {
            return None;
        }
        let (end, mut ids) = ((!log.owes()).then(|| log.end()), Vec::new());
        self.dropped.iter_mut().rev().take_while(|it| it.1.is_none()).for_each(|it| it.1 = end);
        while let Some(&(id, Some(position))) = self.dropped.front()
            && (!self.is_held || log.is_short_of_space())
            && log.sync(position)
        {
            ids.push(id);
            self.dropped.pop_front();
        }
        let job = if ids.is_empty() { FileJob::Write(self.task.take()?) } else { FileJob::Delete(ids) };
        self.is_busy = true;
        Some(job)
    }

    pub fn on_done(&mut self) {
        self.is_busy = false;
    }
}
