//! Reads the parts of streams' files. Every call blocks. A part that cannot be read counts as damaged, since that
//! concerns only its own stream.

use std::io::ErrorKind;
use std::ops::Range;

use super::format::{self, TRAILER, path_of};
use crate::log::{BLOCK, Blocks, Damage, Disk};
use crate::partition::store::streams::{Extent, FileId, Layout, Row};

pub struct FileReader<'a> {
    disk: &'a dyn Disk,
    blocks: Blocks,
    /// The file and the range of it that `blocks` start with.
    loaded: Option<(FileId, Range<usize>)>,
    /// With this, every file is read from that path instead of its own.
    draft: Option<&'a str>,
}

impl<'a> FileReader<'a> {
    pub fn new(disk: &'a dyn Disk) -> Self {
        Self::with_buffer(disk, Blocks::default())
    }

    pub fn with_buffer(disk: &'a dyn Disk, blocks: Blocks) -> Self {
        Self { disk, blocks, loaded: None, draft: None }
    }

    /// Makes a reader for a file that does not have its name yet.
    pub fn of_draft(disk: &'a dyn Disk, path: &'a str) -> Self {
        Self { draft: Some(path), ..Self::new(disk) }
    }

    fn path(&self, id: FileId) -> String {
        self.draft.map_or_else(|| path_of(id), String::from)
    }

    pub fn into_buffer(self) -> Blocks {
        self.blocks
    }

    /// Reads parts that follow each other with one call, which costs the disk much less than one for each.
    ///
    /// If that fails, each part is read by itself when it is asked for, and so has its own error.
    pub fn load_together(&mut self, id: FileId, first: Extent, last: Extent) {
        _ = self.read(id, first.start as usize..last.start as usize + last.stored as usize);
    }

    /// Gives the bytes of a file's summary.
    pub fn summary(&mut self, id: FileId) -> Result<Vec<u8>, Damage> {
        self.trailer(id).and_then(|extent| self.part(id, extent))
    }

    /// Says where a file's summary is.
    pub fn trailer(&mut self, id: FileId) -> Result<Extent, Damage> {
        let len = self.disk.len(&self.path(id)).map_err(|cause| self.unreadable(id, &cause))? as usize;
        let has_trailer = len > 0 && len.is_multiple_of(BLOCK);
        let trailer = if has_trailer { format::decode_trailer(self.read(id, len - TRAILER..len)?) } else { None };
        let extent = trailer.filter(|it| it.start as usize + it.stored as usize + TRAILER <= len);
        extent.ok_or_else(|| self.damage(id, "is cut short, or has a damaged end"))
    }

    pub fn rows(&mut self, id: FileId, layout: &Layout, section: u32) -> Result<Vec<Row>, Damage> {
        let section = &layout.sections[section as usize];
        let rows = format::decode_rows(&self.part(id, section.extent)?, section, layout);
        rows.ok_or_else(|| self.damaged_at(id, section.extent))
    }

    pub fn part(&mut self, id: FileId, extent: Extent) -> Result<Vec<u8>, Damage> {
        let start = extent.start as usize;
        let bytes = format::open(id, extent, self.read(id, start..start + extent.stored as usize)?);
        bytes.ok_or_else(|| self.damaged_at(id, extent))
    }

    pub fn damage(&self, id: FileId, what: impl Into<String>) -> Damage {
        self.disk.damage(&self.path(id), what)
    }

    fn read(&mut self, id: FileId, range: Range<usize>) -> Result<&[u8], Damage> {
        let has_it = |(file, loaded): &(FileId, Range<usize>)| {
            *file == id && loaded.start <= range.start && range.end <= loaded.end
        };
        let loaded = match self.loaded.take().filter(has_it) {
            Some((_, loaded)) => loaded,
            None => self.load(id, range.start - range.start % BLOCK..range.end.next_multiple_of(BLOCK))?,
        };
        let start = self.loaded.insert((id, loaded)).1.start;
        Ok(&self.blocks[range.start - start..range.end - start])
    }

    fn load(&mut self, id: FileId, range: Range<usize>) -> Result<Range<usize>, Damage> {
        let len = range.len();
        if self.blocks.len() < len {
            self.blocks = Blocks::zeroed(len + len / 8 / BLOCK * BLOCK);
        }
        let read = self.disk.read(&self.path(id), range.start as u64, &mut self.blocks[..len]);
        read.map(|()| range).map_err(|cause| self.unreadable(id, &cause))
    }

    fn damaged_at(&self, id: FileId, extent: Extent) -> Damage {
        self.damage(id, format!("is damaged in the {} bytes from offset {}", extent.stored, extent.start))
    }

    fn unreadable(&self, id: FileId, cause: &std::io::Error) -> Damage {
        match cause.kind() {
            ErrorKind::NotFound => self.damage(id, "is missing"),
            _ => self.damage(id, format!("cannot be read ({cause})")),
        }
    }
}
