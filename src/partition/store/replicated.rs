//! What a store does only in a cluster. On a follower it is a recovery that never ends: it is given each record once that
//! is committed. A store that has served is never used as a follower's again, since it has changes that no record has.

use std::io::ErrorKind;
use std::mem;
use std::time::Duration;

use super::backlog::Backlog;
use super::changes::{SMALL_RECORD, Settings, Store};
use super::files::path_of;
use super::record::Record;
use super::streams::{FileId, StoredStreams, StreamRecord};
use crate::catalog::{Catalog, Change, Concerns, DurableId};
use crate::context::budget::STEP;
use crate::log::{DiskError, Log};
use crate::time::{Reading, Time};

/// Gives a store that is empty and never touches a disk, for a broker that only turns clients away.
pub fn no_store() -> Store {
    Store::new(0, 0, Log::closed(), Settings { resident_bytes: 0, id_window: Duration::ZERO, stream_file_bytes: 0 })
}

/// Forgets all that a store has applied, and keeps only its log.
pub fn reset(Store { mut log, shard, settings, .. }: Store) -> Store {
    log.disown();
    Store::new(shard, 0, log, settings)
}

/// Frees a step's worth of what a follower's records have left behind, and says whether there was any.
///
/// `now` is the leader's time.
pub fn tidy(store: &mut Store, now: Time) -> bool {
    store.keys.expire(now);
    store.stream_keys.expire(now);
    let is_unneeded = |backlog: &Backlog| backlog.is_empty() || backlog.is_deleted();
    let mut left = 16 * STEP;
    for key in Vec::from_iter(store.backlogs.iter().filter(|(_, it)| is_unneeded(it)).map(|(key, _)| key).take(left)) {
        let ids = Vec::from_iter(store.backlogs[key].ids().take(left));
        left = left.saturating_sub(ids.len() + 1);
        if !ids.is_empty() {
            store.free_deleted(key, &ids);
        }
        if store.backlogs[key].is_empty() {
            store.backlogs.close(key);
        }
    }
    store.free_deleted_streams() || left == 0
}

/// Whether the store has something for a durable, a queue or a stream that `catalog` has yet to hear of.
///
/// [`take_over`] would delete that, so it must wait for a later catalog.
pub fn is_ahead_of(store: &Store, catalog: &Catalog) -> bool {
    let held = store.backlogs.iter().filter_map(|(_, it)| it.durable()).chain(store.missed.keys().copied());
    held.chain(store.streams.iter().map(|(id, _)| DurableId(id.0))).any(|id| catalog.is_older_than(id))
}

/// Logs that every home has applied the catalog's last change. Without the record, the next controller just waits longer.
pub fn note_told(store: &mut Store) {
    if !store.untold.is_empty() && store.log.has_bookkeeping_room(SMALL_RECORD) {
        store.commit(&Record::Untold(Concerns::default()));
    }
}

/// Ends a follower's recovery, so that it can serve as the start `boot`.
///
/// A single node drops the backlogs and the streams that the catalog lacks anew at each start. Here that is logged, for
/// the copies that are not starting.
pub fn take_over(store: &mut Store, boot: u32, catalog: &Catalog) {
    let held = store.backlogs.iter().filter(|(_, it)| !it.is_empty()).filter_map(|(_, it)| it.durable());
    let mut records =
        Vec::from_iter(held.filter(|&id| !catalog.has(id)).map(|id| Record::Catalog(Change::Deleted(id))));
    let streams = store.streams.iter().map(|(id, _)| id).filter(|&id| !catalog.has_stream(id));
    records.extend(streams.map(|id| Record::Stream(id, StreamRecord::Deleted)));
    records.iter().for_each(|record| store.commit_in_time(record));
    store.collect_dropped();
    store.boot = boot;
    store.finish_recovery(catalog);
}

/// Logs the clocks as a tenure begins. Otherwise a later node whose clock is behind could set the broker's time far back.
pub fn note_start(store: &mut Store, reading: Reading) {
    if store.log.has_bookkeeping_room(SMALL_RECORD) {
        store.commit(&Record::Clock(reading));
    }
}

/// Takes the streams out, for a job that reads their files' summaries. Nothing may use them until they are back.
pub fn lend_streams(store: &mut Store) -> Box<StoredStreams> {
    Box::new(mem::take(&mut store.streams))
}

/// Takes the list of the files that records have removed from a follower's streams. A later record may name one again.
pub fn take_dropped(store: &mut Store) -> Vec<FileId> {
    mem::take(&mut store.streams.dropped)
}

/// Whether a job on the streams' files is under way, whose result only this store can take.
pub fn has_file_job(store: &Store) -> bool {
    store.writes.is_busy() || store.reads.is_reading()
}

/// Gives the file that has been written and that the log has not finished naming, with its stamp.
pub fn new_file(store: &Store) -> Option<(FileId, u32)> {
    store.written.as_ref()?.as_ref().ok().map(|written| (written.id, written.stamp))
}

/// Lets the log name the [`new_file`] if it `is_copied` to most nodes, and otherwise gives it up. Says whether that is
/// news.
pub fn settle_new_file(store: &mut Store, is_copied: bool) -> bool {
    let Some(Ok(written)) = store.written.as_mut().filter(|it| it.as_ref().is_ok_and(|it| !it.is_copied)) else {
        return false;
    };
    written.is_copied = true;
    if !is_copied {
        let cause = std::io::Error::new(ErrorKind::StorageFull, "most nodes have not taken it");
        store.written = Some(Err(DiskError::Io { action: "copy", path: path_of(written.id), cause }));
    }
    true
}
