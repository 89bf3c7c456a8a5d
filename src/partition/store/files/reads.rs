//! Gathers the parts of streams' files that are wanted into read jobs, and keeps those that were lately read in memory.

use std::collections::{BTreeMap, VecDeque};

use foldhash::{HashMap, HashSet};
use tracing::error;

use super::job::FileJob;
use crate::log::{Blocks, Damage};
use crate::partition::store::streams::{Content, FileId, Part, StoredStreams, Unread};

/// A job takes no more parts once it has this many bytes.
const READ_BYTES: u64 = 512 * 1024;
/// Nothing is read ahead of need while this many parts are wanted, since it would be evicted before its use.
const MAX_AHEAD: usize = 32;

#[derive(Default)]
pub struct Reads {
    /// The parts to read, in the order of asking. A page comes with the section that its reader needs beside it.
    wanted: VecDeque<(Unread, Option<u32>)>,
    /// The parts that are wanted or are being read.
    asked: HashSet<Unread>,
    is_reading: bool,
    buffer: Blocks,
    /// The parts in memory with their sizes, by when they were last asked for, which is the order of eviction.
    kept: BTreeMap<u64, (Unread, usize)>,
    use_of: HashMap<Unread, u64>,
    uses: u64,
    /// The first use for each of the last two jobs. Their parts stay, so that they can be used however small the limit is.
    job_starts: [u64; 2],
    bytes: usize,
    pub limit: usize,
}

impl Reads {
    pub fn bytes(&self) -> usize {
        self.bytes + self.buffer.capacity()
    }

    pub fn is_reading(&self) -> bool {
        self.is_reading
    }

    pub fn want(&mut self, unread: Unread, section: Option<u32>) {
        if self.asked.insert(unread) {
            self.wanted.push_back((unread, section));
        }
    }

    /// Asks for a part that will soon be needed, unless it is in memory or many others are wanted.
    pub fn want_ahead(&mut self, unread: Unread) {
        if !self.use_of.contains_key(&unread) && self.asked.len() < MAX_AHEAD && self.limit >= 4 * READ_BYTES as usize {
            self.want(unread, None);
        }
    }

    pub fn next_job(&mut self, streams: &StoredStreams) -> Option<FileJob> {
        if self.is_reading || self.wanted.is_empty() {
            return None;
        }
        let (mut parts, mut bytes) = (Vec::new(), 0);
        self.job_starts = [self.job_starts[1], self.uses];
        while bytes < READ_BYTES
            && let Some((unread, section)) = self.wanted.pop_front()
        {
            // A page is of no use to a reader whose section has been evicted while it waited.
            for unread in section.map(|it| Unread { part: Part::Section(it), ..unread }).into_iter().chain([unread]) {
                let file = streams.file(unread.file);
                match file.filter(|file| !file.has(unread.part)).and_then(|file| file.summary()) {
                    Some(summary) if !parts.iter().any(|(other, _)| *other == unread) => {
                        bytes += summary.layout.extent(unread.part).map_or(0, |extent| u64::from(extent.len));
                        parts.push((unread, summary.layout.clone()));
                    }
                    Some(_) => {}
                    None => {
                        self.asked.remove(&unread);
                        self.forget(unread).into_iter().for_each(|size| self.keep(unread, size));
                    }
                }
            }
        }
        // Even a job without parts is run, since its end wakes those who have asked.
        self.is_reading = true;
        Some(FileJob::Read(parts, std::mem::take(&mut self.buffer)))
    }

    pub fn on_read(
        &mut self,
        streams: &mut StoredStreams,
        parts: Vec<(Unread, Result<Content, Damage>)>,
        buffer: Blocks,
    ) {
        self.is_reading = false;
        self.buffer = Some(buffer).filter(|it| it.capacity() <= self.limit / 4).unwrap_or_default();
        for (unread @ Unread { file, part }, content) in parts {
            self.asked.remove(&unread);
            self.forget(unread);
            let content = content.map_err(|damage| note_damage(streams, file, damage)).unwrap_or(Content::Damaged);
            match &content {
                Content::Rows(rows) => self.keep(unread, size_of_val(&rows[..])),
                Content::Messages(bytes) => self.keep(unread, bytes.len()),
                Content::Damaged => {}
            }
            streams.update(file.stream, |messages| messages.set_part(file, part, Some(content)));
        }
        while let Some((&last_use, &(unread @ Unread { file, part }, _))) = self.kept.first_key_value()
            && self.bytes > self.limit
            && last_use < self.job_starts[0]
        {
            self.forget(unread);
            streams.update(file.stream, |messages| messages.set_part(file, part, None));
        }
    }

    /// Stops counting the parts of a file that has left its stream, and has taken them with it.
    pub fn forget_file(&mut self, id: FileId) {
        Vec::from_iter(self.kept.values().map(|it| it.0).filter(|it| it.file == id))
            .into_iter()
            .for_each(|it| _ = self.forget(it));
    }

    fn keep(&mut self, unread: Unread, size: usize) {
        self.kept.insert(self.uses, (unread, size));
        self.use_of.insert(unread, self.uses);
        (self.uses, self.bytes) = (self.uses + 1, self.bytes + size);
    }

    /// Gives the size of the part, if it was counted.
    fn forget(&mut self, unread: Unread) -> Option<usize> {
        let (_, size) = self.kept.remove(&self.use_of.remove(&unread)?)?;
        self.bytes -= size;
        Some(size)
    }
}

/// Marks a file as damaged, and logs that the first time. A file that has left its stream meanwhile is not damaged.
pub fn note_damage(streams: &mut StoredStreams, file: FileId, damage: Damage) {
    if streams.update(file.stream, |messages| messages.note_damage(file, damage.clone())) == Some(true) {
        error!("{damage}; its stream's readers stop there. Restore the file from a backup, or run `corecast repair`");
    }
}
