//! Brings the files that a log names together with what is on the disk, at a start, a check or a repair. All of it blocks.

use std::borrow::Cow;
use std::sync::Arc;

use roaring::RoaringBitmap;

use super::format::{Contents, DIR, parse_name, path_of};
use super::reader::FileReader;
use super::reads::note_damage;
use crate::log::{Damage, Disk, DiskError};
use crate::partition::store::streams::{FileId, Layout, Messages, StoredStreams, StreamRecord, SubjectKey, Summary};

/// Lists the files that are on the disk, in order.
pub fn list(disk: &dyn Disk) -> Result<Vec<FileId>, DiskError> {
    let names = disk.find(DIR)?.map(|_| disk.attempt("list", DIR, Disk::list)).transpose()?;
    let mut ids = Vec::from_iter(names.iter().flatten().filter_map(|name| parse_name(name)));
    ids.sort_unstable();
    Ok(ids)
}

/// Reads the summary of each file. One that cannot be read is marked as damaged, and the others are used.
pub fn open(disk: &dyn Disk, streams: &mut StoredStreams) {
    let mut reader = FileReader::new(disk);
    for id in Vec::from_iter(streams.files().map(|file| file.id)) {
        if let Some(Err(damage)) = streams.update(id.stream, |messages| open_one(&mut reader, messages, id)) {
            note_damage(streams, id, damage);
        }
    }
}

fn decode<'a>(reader: &FileReader<'_>, id: FileId, summary: &'a [u8]) -> Result<Contents<'a>, Damage> {
    Contents::decode(summary).ok_or_else(|| reader.damage(id, "has a summary that this release cannot read"))
}

fn open_one(reader: &mut FileReader<'_>, messages: &mut Messages, id: FileId) -> Result<(), Damage> {
    let (bytes, live) = (reader.summary(id)?, messages.files().get(id).expect("it was listed").live().clone());
    let Contents { offsets, layout, mut slots, expiries } = decode(reader, id, &bytes)?;
    if !live.is_subset(&offsets) {
        return Err(reader.damage(id, "lacks messages that the log says are in it"));
    }
    let mut size = layout.bytes;
    // The summary counts the messages that have been removed since, so the live ones are counted from their rows.
    if live.len() < offsets.len() {
        size = 0;
        slots.iter_mut().for_each(|slot| slot.count = 0);
        for section in layout.sections_with(&live) {
            for row in reader.rows(id, &layout, section)?.iter().filter(|row| live.contains(row.offset)) {
                let slot = &mut slots[row.slot as usize];
                (slot.count, slot.last, size) = (slot.count + 1, row.offset, size + u64::from(row.size));
            }
        }
    }
    let keys = slots.iter().map(|it| if it.count > 0 { messages.open_subject(&it.subject) } else { SubjectKey::NONE });
    let summary = Summary::new(Arc::new(layout), keys.collect());
    messages.set_summary(id, summary);
    let counted = (0..).zip(&slots).filter(|(_, slot)| slot.count > 0);
    messages.count_filed(id, counted.map(|(index, slot)| (index, slot.count, id.first + u64::from(slot.last))), size);
    for (offset, expiry) in expiries.into_iter().filter(|(offset, _)| live.contains(*offset)) {
        messages.set_expiry(id.first + u64::from(offset), Some(expiry));
    }
    Ok(())
}

/// Reads all of a file that has a bearing on its `live` messages. If any is damaged, it gives the first damage, and the
/// record that removes the messages which are lost.
pub fn verify(disk: &dyn Disk, id: FileId, live: &RoaringBitmap) -> Option<(Damage, StreamRecord<'static>)> {
    verify_with(FileReader::new(disk), id, live)
}

pub(super) fn verify_with(
    mut reader: FileReader<'_>,
    id: FileId,
    live: &RoaringBitmap,
) -> Option<(Damage, StreamRecord<'static>)> {
    let (mut lost, mut first) = (live.clone(), None);
    let layout = reader.summary(id).and_then(|bytes| decode(&reader, id, &bytes).map(|contents| contents.layout));
    let layout = layout.unwrap_or_else(|damage| (first = Some(damage), Layout::default()).1);
    let mut page = (u32::MAX, false);
    for section in layout.sections_with(live) {
        let rows = reader.rows(id, &layout, section).map_err(|damage| _ = first.get_or_insert(damage));
        for row in rows.iter().flatten().filter(|row| live.contains(row.offset)) {
            if page.0 != row.page {
                let bytes = reader.part(id, layout.pages[row.page as usize]);
                page = (row.page, bytes.map_err(|damage| _ = first.get_or_insert(damage)).is_ok());
            }
            if page.1 {
                lost.remove(row.offset);
            }
        }
    }
    if lost.is_empty() {
        return None;
    }
    let mut damage = first.unwrap_or_else(|| reader.damage(id, "lacks messages that the log says are in it"));
    damage.what += &format!(", which costs {} of its stream's messages", lost.len());
    Some((damage, StreamRecord::Removed(lost.iter().map(|offset| id.first + u64::from(offset)).collect())))
}

/// Gives the record that puts all the messages of a whole file in its stream, for a file that a damaged log has lost.
///
/// A file is left out if the stream has other messages in its range, or older ones that are still in the log. One that
/// is a later version of a missing file takes its place.
pub fn adopt(disk: &dyn Disk, id: FileId, messages: Option<&Messages>) -> Option<StreamRecord<'static>> {
    let summary = FileReader::new(disk).summary(id).ok()?;
    let offsets = Contents::decode(&summary)?.offsets;
    let earlier = messages.and_then(|it| it.files().starting_at(id.first)).filter(|file| file.id.version < id.version);
    if let Some(earlier) = earlier.filter(|file| matches!(disk.find(&path_of(file.id)), Ok(None))) {
        let offsets = Some(offsets & earlier.live()).filter(|live| !live.is_empty())?;
        return Some(StreamRecord::Filed { first: id.first, version: id.version, offsets: Cow::Owned(offsets) });
    }
    let last = id.first + u64::from(offsets.max()?);
    let is_in_the_way = |messages: &Messages| {
        messages.files().from(id.first).next().is_some_and(|file| file.id.first <= last)
            || messages.logged().first().is_some_and(|first| first < id.first)
    };
    let record = StreamRecord::Filed { first: id.first, version: id.version, offsets: Cow::Owned(offsets) };
    (!messages.is_some_and(is_in_the_way)).then_some(record)
}
