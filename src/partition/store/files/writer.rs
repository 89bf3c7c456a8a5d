//! Writes one of a stream's files from start to end. Every call blocks. The file counts only once the log names it.

use std::io::ErrorKind;
use std::mem;
use std::sync::Arc;

use foldhash::HashMap;
use roaring::RoaringBitmap;

use super::format::{self, Contents, DIR, Sizes, Slot, TRAILER, path_of};
use crate::log::{BLOCK, Blocks, Disk, DiskError};
use crate::partition::store::streams::{Appended, Extent, FileId, Row, Section, SubjectKey, Summary};

const WRITE_BYTES: usize = 1024 * 1024;

pub struct FileWriter<'a> {
    disk: &'a dyn Disk,
    id: FileId,
    sizes: Sizes,
    compresses: bool,
    contents: Contents<'static>,
    subjects: Vec<SubjectKey>,
    /// The last slot of each subject.
    slot_of: HashMap<SubjectKey, u32>,
    slots: Vec<u32>,
    page: Vec<u8>,
    rows: Vec<Row>,
    /// The first `gathered` of these bytes are the next to be written, at `written`.
    blocks: Blocks,
    gathered: usize,
    written: u64,
}

/// A file that has been synced.
pub struct Written {
    pub id: FileId,
    pub offsets: RoaringBitmap,
    /// The slot of each message, in order.
    pub slots: Vec<u32>,
    /// It counts all the messages as live.
    pub summary: Summary,
    /// The CRC of the summary, which tells the file from any other that has had its name.
    pub stamp: u32,
    /// Whether most nodes of a cluster have the file. The log may not name it before.
    pub is_copied: bool,
}

impl<'a> FileWriter<'a> {
    /// Starts a file that takes up to `bytes`. A first version is refused unless the log is left as much room again. A
    /// later one needs only its own, since it frees more than that.
    pub fn new(disk: &'a dyn Disk, id: FileId, sizes: Sizes, compresses: bool, bytes: u64) -> Result<Self, DiskError> {
        let path = path_of(id);
        disk.attempt("create", &path, |disk, _| {
            let needed = if id.version == 0 { 2 * bytes } else { bytes };
            if disk.free_space()? < needed { Err(ErrorKind::StorageFull.into()) } else { Ok(()) }
        })?;
        disk.ensure_dir(DIR)?;
        if disk.find(&path)?.is_some() {
            disk.attempt("remove", &path, Disk::remove)?;
        }
        let (contents, subjects, slot_of, slots, page, rows) = Default::default();
        let blocks = Blocks::zeroed(WRITE_BYTES.min((sizes.0 as usize).next_multiple_of(BLOCK)));
        Ok(Self {
            disk,
            id,
            sizes,
            compresses,
            contents,
            subjects,
            slot_of,
            slots,
            page,
            rows,
            blocks,
            gathered: 0,
            written: 0,
        })
    }

    /// Adds a message. Their numbers must rise, and be less than 2^32 after the file's first.
    pub fn add(&mut self, new: &Appended<'_>, subject: SubjectKey) -> Result<(), DiskError> {
        let (offset, bytes) = ((new.sequence - self.id.first) as u32, new.message.as_bytes());
        if self.page.len() + bytes.len() > self.sizes.page_bytes() {
            self.end_page()?;
        }
        let slots = &mut self.contents.slots;
        let slot = self.slot_of.entry(subject).or_insert(u32::MAX);
        if slots.get(*slot as usize).is_none_or(|slot| slot.count == u8::MAX) {
            *slot = slots.len() as u32;
            slots.push(Slot { subject: new.message.address().as_bytes().to_vec().into(), count: 0, last: 0 });
            self.subjects.push(subject);
        }
        let (slot, own) = (*slot, &mut slots[*slot as usize]);
        (own.count, own.last) = (own.count + 1, offset);
        let (page, start, len) = (self.contents.layout.pages.len() as u32, self.page.len() as u32, bytes.len() as u32);
        self.rows.push(Row { time: new.time, offset, slot, size: new.size, page, start, len });
        self.page.extend_from_slice(bytes);
        self.slots.push(slot);
        self.contents.offsets.insert(offset);
        self.contents.expiries.extend(new.expiry.map(|expiry| (offset, expiry)));
        self.contents.layout.bytes += u64::from(new.size);
        if self.rows.len() == self.sizes.section_rows() { self.end_section() } else { Ok(()) }
    }

    /// Ends the file, and syncs it and its name.
    pub fn finish(mut self) -> Result<Written, DiskError> {
        self.end_page()?;
        self.end_section()?;
        self.contents.offsets.optimize();
        let summary = self.put_part(&self.contents.encode(), true)?;
        self.put(&[0; BLOCK][..(self.gathered + TRAILER).wrapping_neg() % BLOCK])?;
        self.put(&format::encode_trailer(summary))?;
        self.write()?;
        self.disk.attempt("sync", &path_of(self.id), Disk::sync)?;
        self.disk.attempt("sync", DIR, Disk::sync_dir)?;
        let stamp = summary.crc;

        let Contents { offsets, mut layout, slots, .. } = self.contents;
        layout.slot_count = slots.len() as u32;
        layout.pages.shrink_to_fit();
        let (counts, bytes) = (slots.iter().map(|slot| slot.count).collect(), layout.bytes);
        let summary = Summary { layout: Arc::new(layout), subjects: self.subjects.into(), counts, bytes };
        Ok(Written { id: self.id, offsets, slots: self.slots, summary, stamp, is_copied: false })
    }

    fn end_page(&mut self) -> Result<(), DiskError> {
        let mut page = mem::take(&mut self.page);
        if !page.is_empty() {
            let extent = self.put_part(&page, self.compresses)?;
            self.contents.layout.pages.push(extent);
        }
        page.clear();
        self.page = page;
        Ok(())
    }

    fn end_section(&mut self) -> Result<(), DiskError> {
        let (Some(&first), Some(&last)) = (self.rows.first(), self.rows.last()) else { return Ok(()) };
        let extent = self.put_part(&format::encode_rows(&self.rows), self.compresses)?;
        self.contents.layout.sections.push(Section { first: first.offset, last_time: last.time, extent });
        self.rows.clear();
        Ok(())
    }

    fn put_part(&mut self, bytes: &[u8], compresses: bool) -> Result<Extent, DiskError> {
        let start = (self.written + self.gathered as u64).try_into().expect("a file takes less than 4 GiB");
        let (extent, stored) = format::seal(self.id, start, bytes, compresses);
        self.put(&stored).map(|()| extent)
    }

    fn put(&mut self, mut bytes: &[u8]) -> Result<(), DiskError> {
        while !bytes.is_empty() {
            if self.gathered == self.blocks.len() {
                self.write()?;
            }
            let (some, rest) = bytes.split_at(bytes.len().min(self.blocks.len() - self.gathered));
            self.blocks[self.gathered..][..some.len()].copy_from_slice(some);
            (self.gathered, bytes) = (self.gathered + some.len(), rest);
        }
        Ok(())
    }

    fn write(&mut self) -> Result<(), DiskError> {
        let (start, bytes) = (self.written, &self.blocks[..mem::take(&mut self.gathered)]);
        self.written += bytes.len() as u64;
        self.disk.attempt("write", &path_of(self.id), |disk, path| {
            disk.allocate(path, self.written).and_then(|()| disk.write(path, start, bytes))
        })
    }
}
