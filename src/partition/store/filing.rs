//! Moves a stream's oldest messages from the log into a file, and writes a file anew once most of its messages are gone.
//!
//! A job writes and syncs the file while the stream goes on. Only then does the log name it, for a step's worth of
//! messages at a time. So a crash leaves each message in the log or in the file, and the next start deletes a file that
//! has none.

use std::borrow::Cow;

use roaring::RoaringBitmap;

use super::changes::Store;
use super::files::{Sizes, Source, Task, Written};
use super::record::Record;
use super::streams::{FileId, StreamRecord, Summary};
use crate::catalog::stream::StreamId;
use crate::context::budget::{Budget, STEP};
use crate::log::DiskError;

/// The most that the record of one step takes.
const STEP_RECORD: usize = 64 + 2 * 10 * STEP;

/// What has become of the file that is being made.
pub enum Progress {
    /// It waits for the disk.
    Waiting,
    /// It has done a step, and has more to do.
    Moving,
    Ended(Result<(), DiskError>),
}

/// Starts a file with a stream's oldest messages that are in the log. Says whether any of those is committed yet.
pub fn start_file(store: &mut Store, id: StreamId, compresses: bool) -> bool {
    let (sizes, written, mut bytes) = (store.file_sizes(), store.log.committed(), 0);
    let Some(logged) = store.streams.get(id).filter(|it| it.open_batch.is_none()).map(|it| it.messages.logged()) else {
        return false;
    };
    let (first, mut entries, mut start) =
        (logged.first().unwrap_or(0), Vec::with_capacity(logged.len().min(Sizes::MAX_MESSAGES)), written);
    for (sequence, &entry) in logged.iter_from(first).take(Sizes::MAX_MESSAGES) {
        let Some(place) = entry.place().filter(|place| place.end() <= written) else { break };
        if bytes >= sizes.0 || sequence - first >= u32::MAX.into() {
            break;
        }
        (bytes, start) = (bytes + u64::from(place.size), start.min(place.position));
        entries.push(entry);
    }
    if !entries.is_empty() {
        let (id, source) =
            (FileId { stream: id, first, version: 0 }, Source::Log(store.log.start_reading(start), entries));
        store.writes.start(Task { id, sizes, compresses, bytes, source });
    }
    bytes > 0
}

/// Starts the next version of a file that has its summary, with only the messages that are live.
pub fn start_compaction(store: &mut Store, id: FileId, compresses: bool) {
    let (Some(stream), Some(file)) = (store.streams.get(id.stream), store.streams.file(id)) else { return };
    let Some(Summary { layout, subjects, bytes, .. }) = file.summary() else { return };
    let expiries = stream.messages.expiries().iter_from(id.first).take_while(|&(it, _)| it <= file.last());
    let source = Source::File {
        layout: layout.clone(),
        subjects: subjects.clone(),
        live: file.live().clone(),
        expiries: expiries.map(|(sequence, &expiry)| (sequence, expiry)).collect(),
    };
    let task = Task {
        id: FileId { version: id.version + 1, ..id },
        sizes: store.file_sizes(),
        compresses,
        bytes: *bytes,
        source,
    };
    store.writes.start(task);
}

/// Takes a step with the file that is being made.
pub fn advance(store: &mut Store, budget: &mut Budget) -> Progress {
    let mut written = match store.written.take() {
        None => return Progress::Waiting,
        Some(Ok(written)) if store.log.is_replicated() && !written.is_copied => {
            store.written = Some(Ok(written));
            return Progress::Waiting;
        }
        Some(Ok(written)) => written,
        Some(Err(error)) => {
            // A file that the other nodes have refused is still on this one's disk.
            store.writes.end(store.log.is_replicated());
            return Progress::Ended(Err(error));
        }
    };
    let id = written.id;
    let size = STEP_RECORD + if id.version > 0 { written.offsets.serialized_size() } else { 0 };
    let progress = match store.log.has_bookkeeping_room(size) {
        // On a full disk, the messages that have not moved yet stay where they are.
        false if store.log.is_short_of_space() => None,
        false => Some(Progress::Waiting),
        true if id.version == 0 => move_some(store, &mut written, budget).then_some(Progress::Moving),
        true => {
            replace(store, *written);
            return end(store, id);
        }
    };
    let Some(progress) = progress else { return end(store, id) };
    store.written = Some(Ok(written));
    progress
}

fn end(store: &mut Store, id: FileId) -> Progress {
    store.collect_dropped();
    let is_unused = store.streams.file(id).is_none();
    store.writes.end(is_unused);
    Progress::Ended(Ok(()))
}

/// Moves a step's worth of the file's messages that are still in the stream. Says whether there may be more.
fn move_some(store: &mut Store, written: &mut Written, budget: &mut Budget) -> bool {
    let (id, mut offsets, mut slots, mut bytes) = (written.id, RoaringBitmap::new(), Vec::new(), 0);
    let Some(stream) = store.streams.get(id.stream) else { return false };
    // The stream has gained no message in the file's range, so all that it has there are in the file.
    let last = id.first + u64::from(written.offsets.max().unwrap_or(0));
    let (mut rank, mut before) = (0, None);
    for (sequence, entry) in stream.messages.logged().iter_from(0).take_while(|&(it, _)| it <= last).take(STEP) {
        let offset = (sequence - id.first) as u32;
        rank = if before.replace(sequence) == Some(sequence - 1) { rank + 1 } else { written.offsets.rank(offset) };
        offsets.try_push(offset).expect("the numbers rise");
        slots.push((written.slots[rank as usize - 1], 1, sequence));
        bytes += u64::from(entry.size);
    }
    if offsets.is_empty() {
        return false;
    }
    budget.spend_on_stored(slots.len());
    // The messages are counted in the file first, so that no subject is forgotten between its two places.
    store.streams.update(id.stream, |messages| {
        if messages.files().get(id).is_none() {
            messages.set_summary(id, Summary::new(written.summary.layout.clone(), written.summary.subjects.clone()));
        }
        messages.count_filed(id, slots.into_iter(), bytes);
    });
    offsets.optimize();
    commit(store, id, &offsets);
    true
}

/// Puts a file in the place of its earlier version, unless that has lost more messages meanwhile.
fn replace(store: &mut Store, Written { id, offsets, summary, .. }: Written) {
    let old = store.streams.file(FileId { version: id.version - 1, ..id });
    if old.is_some_and(|old| old.live().len() == offsets.len()) {
        commit(store, id, &offsets);
        store.streams.update(id.stream, |messages| messages.set_summary(id, summary));
    }
}

fn commit(store: &mut Store, id: FileId, offsets: &RoaringBitmap) {
    let record = StreamRecord::Filed { first: id.first, version: id.version, offsets: Cow::Borrowed(offsets) };
    store.commit(&Record::Stream(id.stream, record));
}
