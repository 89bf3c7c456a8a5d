//! The names and the bytes of streams' files, as `docs/storage.md` specifies them.
//!
//! ```text
//! file:     pages and sections, in any order | summary | zeros | trailer
//! trailer:  "CCS" version u8 | the summary's start u32 | stored u32 | length u32 | CRC u32
//! ```

use std::borrow::Cow;

use roaring::RoaringBitmap;

use crate::catalog::stream::StreamId;
use crate::message::varint::{number, put, put_all, rest};
use crate::message::{MAX_SEQUENCE, Reader};
use crate::partition::store::streams::{Expiry, Extent, FileId, Layout, Row, Section};
use crate::time::Timestamp;

/// The directory is outside the generations of logs, so that a change of shards need not copy it.
pub const DIR: &str = "streams";
pub const TRAILER: usize = 20;
const MAGIC: [u8; 4] = *b"CCS\x01";

/// The size at which a file is full, in bytes of messages. The sizes of its pages and sections follow from that.
#[derive(Clone, Copy, Debug)]
pub struct Sizes(pub u64);

impl Sizes {
    /// The most messages in a file, which bounds the memory that they take while they are still in the log.
    pub const MAX_MESSAGES: usize = 256 * 1024;

    pub fn page_bytes(self) -> usize {
        (self.0 / 512).max(512) as usize
    }

    pub fn section_rows(self) -> usize {
        (self.0 / 8192).clamp(4, 8192) as usize
    }
}

/// All that a file's summary holds.
#[derive(Debug, Default, PartialEq)]
pub struct Contents<'a> {
    pub offsets: RoaringBitmap,
    pub layout: Layout,
    pub slots: Vec<Slot<'a>>,
    /// The messages that have TTLs of their own, by their offsets.
    pub expiries: Vec<(u32, Expiry)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slot<'a> {
    pub subject: Cow<'a, [u8]>,
    pub count: u8,
    /// The offset of its last message.
    pub last: u32,
}

pub fn path_of(id: FileId) -> String {
    format!("{DIR}/{}-{:017}-{}.stream", id.stream.0, id.first, id.version)
}

pub fn parse_name(name: &str) -> Option<FileId> {
    let (stream, rest) = name.strip_suffix(".stream")?.split_once('-')?;
    let (first, version) = rest.split_once('-')?;
    let id =
        FileId { stream: StreamId(stream.parse().ok()?), first: first.parse().ok()?, version: version.parse().ok()? };
    ((1..=MAX_SEQUENCE).contains(&id.first) && path_of(id) == format!("{DIR}/{name}")).then_some(id)
}

/// A part's CRC covers its file's name and its own place, so that a misplaced or a foreign block fails it.
fn checksum(id: FileId, start: u32, len: u32, stored: &[u8]) -> u32 {
    let seed = [id.stream.0, id.first, id.version.into(), start.into(), len.into()].map(u64::to_le_bytes);
    crc32c::crc32c_append(crc32c::crc32c(seed.as_flattened()), stored)
}

/// Gives a part as it is stored at `start`. It is compressed only if that makes it smaller.
pub fn seal(id: FileId, start: u32, bytes: &[u8], compresses: bool) -> (Extent, Cow<'_, [u8]>) {
    let packed = compresses.then(|| lz4_flex::compress(bytes)).filter(|packed| packed.len() < bytes.len());
    let (stored, len) = (packed.map_or(Cow::Borrowed(bytes), Cow::Owned), bytes.len() as u32);
    (Extent { start, stored: stored.len() as u32, len, crc: checksum(id, start, len, &stored) }, stored)
}

/// Gives a part's bytes, if what is stored is whole.
pub fn open(id: FileId, extent: Extent, stored: &[u8]) -> Option<Vec<u8>> {
    (checksum(id, extent.start, extent.len, stored) == extent.crc).then_some(())?;
    let len = extent.len as usize;
    let bytes = if extent.stored < extent.len { lz4_flex::decompress(stored, len).ok()? } else { stored.into() };
    (bytes.len() == len).then_some(bytes)
}

pub fn encode_trailer(Extent { start, stored, len, crc }: Extent) -> Vec<u8> {
    [&MAGIC[..], [start, stored, len, crc].map(u32::to_le_bytes).as_flattened()].concat()
}

pub fn decode_trailer(bytes: &[u8]) -> Option<Extent> {
    let reader = &mut Reader::new(bytes.strip_prefix(&MAGIC)?);
    Some(Extent { start: reader.u32()?, stored: reader.u32()?, len: reader.u32()?, crc: reader.u32()? })
}

/// Writes each row as its differences from the one before it. A row's message follows that one's, or starts a page.
pub fn encode_rows(rows: &[Row]) -> Vec<u8> {
    let (mut out, mut before) = (Vec::with_capacity(10 * rows.len()), rows[0]);
    put_all(&mut out, &[before.time.0, before.page.into(), before.start.into()]);
    for &row in rows {
        let step = u64::from(row.offset - before.offset) << 1 | u64::from(row.page - before.page);
        put_all(&mut out, &[step, row.time.0 - before.time.0, row.slot.into(), row.size.into(), row.len.into()]);
        before = row;
    }
    out
}

/// Gives a section's rows, if they fit the rest of the file.
pub fn decode_rows(bytes: &[u8], section: &Section, layout: &Layout) -> Option<Vec<Row>> {
    let reader = &mut Reader::new(bytes);
    let (time, page, start) = (Timestamp(number(reader)?), number(reader)?, number(reader)?);
    let (mut row, mut rows) = (
        Row { time, offset: section.first, slot: 0, size: 0, page, start, len: 0 },
        Vec::with_capacity(bytes.len() / 8),
    );
    while !reader.is_empty() {
        let step = number::<u64>(reader).filter(|step| (step >> 1 == 0) == rows.is_empty())?;
        row.offset = row.offset.checked_add((step >> 1).try_into().ok()?)?;
        (row.page, row.start) =
            if step & 1 == 1 { (row.page.checked_add(1)?, 0) } else { (row.page, row.start + row.len) };
        row.time = Timestamp(row.time.0.checked_add(number(reader)?)?);
        (row.slot, row.size, row.len) = (number(reader)?, number(reader)?, number(reader)?);
        let is_in_page = row.start.checked_add(row.len)? <= layout.pages.get(row.page as usize)?.len;
        rows.push((is_in_page && row.slot < layout.slot_count).then_some(row)?);
    }
    (rows.last()?.time == section.last_time).then_some(rows)
}

fn put_extent(out: &mut Vec<u8>, extent: Extent) {
    put_all(out, &[extent.start, extent.stored, extent.len, extent.crc].map(u64::from));
}

fn extent(reader: &mut Reader<'_>) -> Option<Extent> {
    Some(Extent { start: number(reader)?, stored: number(reader)?, len: number(reader)?, crc: number(reader)? })
}

fn put_list<T>(out: &mut Vec<u8>, items: &[T], put_item: impl Fn(&mut Vec<u8>, &T)) {
    put(out, items.len() as u64);
    items.iter().for_each(|item| put_item(out, item));
}

fn list<'a, T>(reader: &mut Reader<'a>, read: impl Fn(&mut Reader<'a>) -> Option<T>) -> Option<Vec<T>> {
    let count = number(reader).filter(|&count| count <= reader.rest().len())?;
    let mut items = Vec::with_capacity(count);
    (0..count).try_for_each(|_| read(reader).map(|item| items.push(item))).map(|()| items)
}

fn bytes<'a>(reader: &mut Reader<'a>) -> Option<&'a [u8]> {
    number(reader).and_then(|len| reader.take(len))
}

impl<'a> Contents<'a> {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        put_all(&mut out, &[self.layout.bytes, self.offsets.serialized_size() as u64]);
        self.offsets.serialize_into(&mut out).expect("a vector takes a write");
        put_list(&mut out, &self.layout.pages, |out, &page| put_extent(out, page));
        put_list(&mut out, &self.layout.sections, |out, section| {
            put_all(out, &[section.first.into(), section.last_time.0]);
            put_extent(out, section.extent);
        });
        put_list(&mut out, &self.slots, |out, slot| {
            put_all(out, &[slot.count.into(), slot.last.into(), slot.subject.len() as u64]);
            out.extend_from_slice(&slot.subject);
        });
        for (offset, Expiry { at, is_marker }) in &self.expiries {
            put_all(&mut out, &[(*offset).into(), at.map_or(0, |at| at.0), (*is_marker).into()]);
        }
        out
    }

    pub fn decode(summary: &'a [u8]) -> Option<Self> {
        let reader = &mut Reader::new(summary);
        let (size, offsets) = (number(reader)?, RoaringBitmap::deserialize_from(bytes(reader)?).ok()?);
        let pages = list(reader, extent)?;
        let sections = list(reader, |reader| {
            Some(Section { first: number(reader)?, last_time: Timestamp(number(reader)?), extent: extent(reader)? })
        })?;
        let slots = list(reader, |reader| {
            let (count, last) = (number(reader).filter(|&count| count > 0)?, number(reader)?);
            Some(Slot { count, last, subject: bytes(reader)?.into() })
        })?;
        let expiries = rest(reader, |reader| {
            let (offset, at) = (number(reader)?, Some(Timestamp(number(reader)?)).filter(|at| at.0 > 0));
            Some((offset, Expiry { at, is_marker: number::<u8>(reader)? > 0 }))
        })?;
        let is_whole = sections.first().map(|section| section.first) == Some(offsets.min()?)
            && slots.iter().map(|slot| u64::from(slot.count)).sum::<u64>() == offsets.len();
        let layout = Layout { sections, pages, bytes: size, slot_count: slots.len() as u32 };
        is_whole.then_some(Self { offsets, layout, slots, expiries })
    }
}

/// Reads any bytes as a summary and as a section, for the fuzzer. Says whether they are either.
pub fn decode_any(bytes: &[u8]) -> bool {
    let pages = vec![Extent { len: u32::MAX, ..Extent::default() }; 4];
    let section = Section { first: 0, last_time: Timestamp(0), extent: Extent::default() };
    Contents::decode(bytes).is_some()
        | decode_rows(bytes, &section, &Layout { pages, slot_count: 4, ..Layout::default() }).is_some()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ID: FileId = FileId { stream: StreamId(7), first: 1000, version: 2 };

    #[test]
    fn a_name_gives_its_id_back_and_no_other_name_has_one() {
        assert_eq!(parse_name(path_of(ID).strip_prefix("streams/").unwrap()), Some(ID));
        for name in ["7-1000-2.stream", "7-00000000000000000-2.stream", "7-00000000000001000-2.stream.old", "notes"] {
            assert_eq!(parse_name(name), None, "{name}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_part_opens_only_whole_and_in_its_own_place(text in "[ab]{1,400}", packs: bool, flipped: prop::sample::Index) {
            let (extent, stored) = seal(ID, 99, text.as_bytes(), packs);
            prop_assert!(extent.stored < extent.len || !packs || text.len() < 200);
            prop_assert_eq!(open(ID, extent, &stored), Some(text.as_bytes().into()));
            prop_assert_eq!(open(FileId { version: 3, ..ID }, extent, &stored), None);
            prop_assert_eq!(open(ID, Extent { start: 98, ..extent }, &stored), None);
            let mut changed = stored.into_owned();
            *flipped.get_mut(&mut changed) ^= 1;
            prop_assert_eq!(open(ID, extent, &changed), None);
        }

        #[test]
        fn rows_and_a_summary_are_read_as_they_were_written(steps in prop::collection::vec(any::<(u8, u32, bool)>(), 1..50)) {
            let mut row = Row { time: Timestamp(1 << 60), offset: 5, slot: 0, size: 0, page: 1, start: 9, len: 0 };
            let rows = Vec::from_iter(steps.iter().map(|&(gap, size, is_new_page)| {
                let (page, start) = if is_new_page { (row.page + 1, 0) } else { (row.page, row.start + row.len) };
                let (time, offset) = (Timestamp(row.time.0 + u64::from(size)), row.offset + 1 + u32::from(gap));
                row = Row { time, offset, slot: 0, size, page, start, len: gap.into() };
                row
            }));
            let section = Section { first: rows[0].offset, last_time: row.time, extent: Extent::default() };
            let pages = vec![Extent { start: 1, stored: 2, len: 1 << 20, crc: u32::MAX }; 60];
            let contents = Contents {
                offsets: rows.iter().map(|row| row.offset).collect(),
                layout: Layout { sections: vec![section], pages, bytes: 77, slot_count: 1 },
                slots: vec![Slot { subject: b"a.b".into(), count: rows.len() as u8, last: row.offset }],
                expiries: vec![(row.offset, Expiry { at: Some(row.time), is_marker: steps[0].2 })],
            };
            prop_assert_eq!(decode_rows(&encode_rows(&rows), &section, &contents.layout), Some(rows));
            let bytes = contents.encode();
            prop_assert_eq!(Contents::decode(&bytes), Some(contents));
        }

        #[test]
        fn no_bytes_make_reading_panic(bytes in prop::collection::vec(prop_oneof![0..4_u8, any::<u8>()], 0..60)) {
            prop_assert!(!decode_any(&bytes) || bytes.len() >= 8);
        }
    }
}
