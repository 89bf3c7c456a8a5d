//! Gives disk space back, a little in each turn.
//!
//! Segments go oldest first. One that holds nothing live goes as it is. When dead bytes outweigh live ones, the live
//! records of the oldest are copied to the tail. A checkpoint is written before the segment with the last one goes.

use super::changes::Store;
use super::checkpoint::Checkpoint;
use super::record::{Holder, Record};
use crate::log::{Cursor, Log, Place, Step};
use crate::time::Time;

/// The least to go through in a turn. Beyond it, copying keeps ahead of what the turn has appended.
const STEP_BYTES: u64 = 32 * 1024;
/// About how much of a checkpoint is written in a turn.
const CHECKPOINT_STEP_BYTES: u64 = 64 * 1024;

pub struct Reclaimer {
    /// The checkpoint that is being written, and where it starts once it has a record.
    writing: Option<(Checkpoint, Option<u64>)>,
    cursor: Option<Cursor>,
    /// Where the log ended after the last step.
    last_end: u64,
    /// These are kept to save allocations.
    holders: [Vec<Holder>; 2],
}

impl Reclaimer {
    pub fn new(log: &Log) -> Self {
        Self { writing: None, cursor: None, last_end: log.start(), holders: Default::default() }
    }

    /// Does a turn's share. Says whether there is more to do that waits for nothing.
    pub fn work(&mut self, store: &mut Store, now: Time) -> bool {
        if let Some(carry) = store.ids.due_carry() {
            store.commit_in_time(&Record::Counters { carry, last_durable: 0 });
        }
        store.keys.expire(now);
        store.stream_keys.expire(now);
        store.log.reserve_checkpoint(Checkpoint::size(store));
        // Copies could use up the room that a checkpoint has begun to fill.
        let has_more = self.writing.is_none() && self.copy_oldest(store);
        let is_writing = self.release_dead(store);
        self.last_end = store.log.end();
        has_more || is_writing
    }

    /// Says whether it has written a part of a checkpoint.
    fn release_dead(&mut self, store: &mut Store) -> bool {
        let (start, needed, size) = (store.log.start(), store.log.oldest_needed(u64::MAX), Checkpoint::size(store));
        let (was_writing, end) = (self.writing.is_some(), store.log.end());
        if !was_writing && (needed == start || store.log.is_releasing()) {
            return false;
        }
        let is_worth_it = needed - start > 2 * size as u64 || store.log.is_short_of_space();
        if !was_writing && store.checkpoint < needed && is_worth_it && store.log.has_room_to_copy(size) {
            self.writing = Some((Checkpoint::default(), None));
        }
        self.write_checkpoint(store);
        let free = store.log.oldest_needed(store.checkpoint.max(start));
        if free > start && !store.log.is_releasing() {
            store.log.release(free);
        }
        store.log.end() > end
    }

    fn write_checkpoint(&mut self, store: &mut Store) {
        let (stop, mut bytes) = (store.log.end() + CHECKPOINT_STEP_BYTES.min(store.log.segment_size() / 4), Vec::new());
        while let Some((checkpoint, start)) = &mut self.writing
            && may_continue_checkpoint(&store.log, stop)
        {
            let end = || Record::Checkpointed(start.expect("a checkpoint always has the counters"));
            let record = checkpoint.next_record(store).unwrap_or_else(end);
            record.encode(&mut bytes);
            if !store.log.has_room_to_copy(bytes.len()) {
                // The last complete checkpoint still holds.
                self.writing = None;
            } else if let Record::Checkpointed(_) = record {
                store.commit(&record);
                self.writing = None;
            } else {
                start.get_or_insert(store.log.append(&[&bytes]).position);
            }
        }
    }

    fn copy_oldest(&mut self, store: &mut Store) -> bool {
        let (oldest, segment) = (store.log.oldest_needed(u64::MAX), store.log.segment_size());
        let cursor = self.cursor.take().filter(|cursor| cursor.position > oldest);
        let cursor = cursor.or_else(|| is_worth_copying(&store.log, oldest).then(|| Cursor::at_group(oldest)));
        let Some(mut cursor) = cursor else { return false };
        let stop = cursor.position + STEP_BYTES.max(2 * (store.log.end() - self.last_end));
        while store.log.oldest_needed(u64::MAX) == oldest && cursor.position / segment == oldest / segment {
            let next = match store.log.step(cursor) {
                Step::Framing(next) => Some(next),
                Step::Record(place, next) => self.copy_if_live(store, place).then_some(next),
                Step::Fetching => None,
            };
            cursor = next.unwrap_or(cursor);
            if next.is_none() || cursor.position >= stop {
                self.cursor = Some(cursor).filter(|cursor| cursor.position / segment == oldest / segment);
                return next.is_some();
            }
        }
        true
    }

    /// Says whether the record is done with.
    fn copy_if_live(&mut self, store: &mut Store, place: Place) -> bool {
        let [listed, holders] = &mut self.holders;
        let Some(record) = store.log.record(place).and_then(|bytes| Record::decode(bytes, listed)) else {
            store.log.report_damage(place.position);
            return false;
        };
        let Some(record) = store.current(record, place, holders) else { return true };
        // The record borrows from the log's cache, so it is copied out before the log changes.
        let mut copy = Vec::new();
        let end = record.encode(&mut copy);
        copy.extend_from_slice(end);
        let has_room = !store.log.is_backed_up() && store.log.has_room_to_copy(copy.len() + Checkpoint::size(store));
        if has_room {
            store.commit(&Record::decode(&copy, listed).expect("the record was encoded just now"));
        }
        has_room
    }
}

/// Whether a checkpoint goes on in this turn, whose share ends at `stop`. If it waits, a job of the log ends the wait.
///
/// A crash wastes the room of an unfinished checkpoint, and the room for copying holds only one. So a checkpoint uses
/// that room only if the log cannot grow, and is then not spread over turns.
fn may_continue_checkpoint(log: &Log, stop: u64) -> bool {
    !log.is_backed_up() && if log.has_bookkeeping_room(0) { log.end() < stop } else { log.is_short_of_space() }
}

fn is_worth_copying(log: &Log, oldest: u64) -> bool {
    let (segment, len) = (log.segment_size(), log.end() - oldest);
    let dead = len - log.live_bytes();
    // Copies are padded too, so a little waste is left even on a full disk.
    let is_needed = log.owes() || log.is_short_of_space() && dead > segment + len / 16;
    let is_whole = oldest / segment < log.written() / segment;
    is_whole && !log.is_releasing() && (is_needed || dead > log.live_bytes() + 2 * segment)
}
