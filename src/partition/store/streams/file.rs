//! What is in memory of one of a stream's files: which of its messages are live, its summary, and the parts that have
//! been read. A file never changes, so the log says which of its messages have been removed.

use std::sync::Arc;

use foldhash::HashMap;
use roaring::RoaringBitmap;

use super::entry::Entry;
use super::subjects::SubjectKey;
use crate::catalog::stream::StreamId;
use crate::log::Damage;
use crate::message::Message;
use crate::time::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
pub struct FileId {
    pub stream: StreamId,
    /// A message's *offset* is its distance from this sequence number.
    pub first: u64,
    /// It counts how often the file has been written anew without its removed messages.
    pub version: u32,
}

/// A piece of a file that is read as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    /// A run of the index's rows.
    Section(u32),
    /// A run of messages.
    Page(u32),
}

/// Names a part of a file. As an error, it says that the part must be read into memory before the call can succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Unread {
    pub file: FileId,
    pub part: Part,
}

/// Where a part is in its file. It is compressed if it takes less than `len` bytes there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    pub start: u32,
    pub stored: u32,
    pub len: u32,
    pub crc: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Section {
    /// The offset of its first message.
    pub first: u32,
    pub last_time: Timestamp,
    pub extent: Extent,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub sections: Vec<Section>,
    pub pages: Vec<Extent>,
    /// What all its messages count for, live or not.
    pub bytes: u64,
    pub slot_count: u32,
}

/// What a file's index says of one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub time: Timestamp,
    pub offset: u32,
    pub slot: u32,
    pub size: u32,
    pub page: u32,
    pub start: u32,
    pub len: u32,
}

pub enum Content {
    Rows(Vec<Row>),
    Messages(Vec<u8>),
    Damaged,
}

/// A *slot* stands for up to 255 of a file's messages that have one subject. That keeps its count in one byte, which
/// matters since a long stream has millions of slots.
pub struct Summary {
    pub layout: Arc<Layout>,
    /// The subject of each slot, which is only meaningful while the slot has live messages.
    pub subjects: Box<[SubjectKey]>,
    /// How many live messages each slot has.
    pub counts: Box<[u8]>,
    /// What the live messages count for.
    pub bytes: u64,
}

pub struct StreamFile {
    pub id: FileId,
    /// The offsets of the messages that are still in the stream. There is at least one.
    pub(super) live: RoaringBitmap,
    /// It is missing until recovery has read it, and for good if it is damaged.
    pub(super) summary: Option<Summary>,
    pub(super) parts: HashMap<Part, Content>,
    /// The first damage that was found in it.
    pub(super) damage: Option<Damage>,
}

impl Layout {
    pub fn extent(&self, part: Part) -> Option<Extent> {
        match part {
            Part::Section(number) => self.sections.get(number as usize).map(|section| section.extent),
            Part::Page(number) => self.pages.get(number as usize).copied(),
        }
    }

    /// Gives the numbers of the sections that have rows for any of these offsets.
    pub fn sections_with(&self, offsets: &RoaringBitmap) -> impl Iterator<Item = u32> {
        let ends = self.sections.iter().skip(1).map(|next| next.first).chain([u32::MAX]);
        let ranges = (0..).zip(self.sections.iter().zip(ends));
        ranges
            .filter(|(_, (section, end))| offsets.range_cardinality(section.first..*end) > 0)
            .map(|(number, _)| number)
    }
}

impl Summary {
    /// Makes the summary of a file none of whose messages are counted yet.
    pub fn new(layout: Arc<Layout>, subjects: Box<[SubjectKey]>) -> Self {
        Self { layout, counts: vec![0; subjects.len()].into(), subjects, bytes: 0 }
    }
}

impl StreamFile {
    pub(super) fn new(id: FileId) -> Self {
        Self { id, live: RoaringBitmap::new(), summary: None, parts: HashMap::default(), damage: None }
    }

    pub fn live(&self) -> &RoaringBitmap {
        &self.live
    }

    pub fn summary(&self) -> Option<&Summary> {
        self.summary.as_ref()
    }

    pub fn damage(&self) -> Option<&Damage> {
        self.damage.as_ref()
    }

    #[inline]
    pub fn sequence(&self, offset: u32) -> u64 {
        self.id.first + u64::from(offset)
    }

    /// Gives the offset of a number, or the nearest one for a number that is outside the file.
    #[inline]
    pub fn offset(&self, sequence: u64) -> u32 {
        sequence.saturating_sub(self.id.first).try_into().unwrap_or(u32::MAX)
    }

    pub fn first(&self) -> u64 {
        self.sequence(self.live.min().unwrap_or(0))
    }

    #[inline]
    pub fn last(&self) -> u64 {
        self.sequence(self.live.max().unwrap_or(0))
    }

    #[inline]
    pub fn contains(&self, sequence: u64) -> bool {
        sequence >= self.id.first && self.live.contains(self.offset(sequence))
    }

    pub fn count_from(&self, first: u64) -> u64 {
        self.live.range_cardinality(self.offset(first)..)
    }

    /// Gives the time of its last message, live or not.
    pub fn last_time(&self) -> Option<Timestamp> {
        Some(self.summary.as_ref()?.layout.sections.last()?.last_time)
    }

    pub fn is_damaged(&self, part: Part) -> bool {
        self.summary.is_none() || matches!(self.parts.get(&part), Some(Content::Damaged))
    }

    pub fn has(&self, part: Part) -> bool {
        self.parts.contains_key(&part)
    }

    /// Gives the number of the section in which a message's row would be.
    #[inline]
    pub fn section_of(&self, sequence: u64) -> u32 {
        let (sections, offset) =
            (self.summary.as_ref().map_or(&[][..], |it| &it.layout.sections), self.offset(sequence));
        sections.partition_point(|section| section.first <= offset).saturating_sub(1) as u32
    }

    #[inline]
    pub(super) fn rows(&self, section: u32) -> Result<&[Row], Unread> {
        match self.parts.get(&Part::Section(section)) {
            Some(Content::Rows(rows)) => Ok(rows),
            _ => Err(Unread { file: self.id, part: Part::Section(section) }),
        }
    }

    /// Gives the rows of the section that has a live message, and the index of the message's own among them.
    #[inline]
    pub(super) fn rows_around(&self, sequence: u64) -> Result<(&[Row], usize), Unread> {
        let (rows, offset) = (self.rows(self.section_of(sequence))?, self.offset(sequence));
        // Most files have a message for every number, so the first guess is nearly always right.
        let guess = (offset - rows[0].offset) as usize;
        let is_right = rows.get(guess).is_some_and(|row| row.offset == offset);
        Ok((rows, if is_right { guess } else { rows.partition_point(|row| row.offset < offset) }))
    }

    /// Gives the row of a live message.
    #[inline]
    pub(super) fn row(&self, sequence: u64) -> Result<&Row, Unread> {
        self.rows_around(sequence).map(|(rows, index)| &rows[index])
    }

    /// Gives the subject of a row that is in memory, if its message is live.
    #[inline]
    pub(super) fn subject_of(&self, row: &Row) -> SubjectKey {
        self.summary.as_ref().map_or(SubjectKey::NONE, |summary| summary.subjects[row.slot as usize])
    }

    #[inline]
    pub(super) fn entry(&self, row: &Row) -> Entry {
        Entry::filed(row.page, row.start..row.start + row.len, row.time, self.subject_of(row), row.size)
    }

    #[inline]
    pub(super) fn message(&self, entry: Entry) -> Result<Message<'_>, Unread> {
        let (page, bytes) = entry.in_page();
        match self.parts.get(&Part::Page(page)) {
            Some(Content::Messages(all)) => Ok(Message::trusted(&all[bytes])),
            _ => Err(Unread { file: self.id, part: Part::Page(page) }),
        }
    }

    /// Gives `visit` the live messages of one section from the live message `first` on, while their pages are in memory.
    #[inline]
    pub(in crate::partition::store) fn visit_loaded(
        &self,
        first: u64,
        mut visit: impl FnMut(u64, Timestamp, Message<'_>) -> bool,
    ) {
        let Ok((rows, index)) = self.rows_around(first) else { return };
        let rows = &rows[index..];
        let are_all_live = self.live.contains_range(rows[0].offset..=rows[rows.len() - 1].offset);
        let mut page = (u32::MAX, &[][..]);
        for row in rows.iter().filter(|row| are_all_live || self.live.contains(row.offset)) {
            if page.0 != row.page {
                let Some(Content::Messages(bytes)) = self.parts.get(&Part::Page(row.page)) else { return };
                page = (row.page, bytes);
            }
            let message = Message::trusted(&page.1[row.start as usize..][..row.len as usize]);
            if !visit(self.sequence(row.offset), row.time, message) {
                return;
            }
        }
    }

    /// Estimates the memory that it takes beside the parts that have been read.
    pub(super) fn bytes(&self) -> usize {
        let of = |Summary { layout, subjects, .. }: &Summary| {
            5 * subjects.len() + size_of_val(&layout.pages[..]) + size_of_val(&layout.sections[..])
        };
        512 + self.live.serialized_size() + self.summary.as_ref().map_or(0, of)
    }
}
