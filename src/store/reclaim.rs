//! Giving disk space back, a little in each turn.
//!
//! Segments go oldest first. One that holds nothing live goes as it is. When dead bytes outweigh live ones, the live
//! records of the oldest are copied to the tail. All else that lasts is small, and is written anew as a *checkpoint*
//! before the segment with the last one goes.

use std::mem;

use super::last_values::name_of;
use super::{Holder, Kept, Record, Store, missed};
use crate::log::{BLOCK, Cursor, Place, Step};
use crate::time::{Reading, Time};

/// The least to go through in a turn. Beyond it, copying keeps ahead of what the turn has appended.
const STEP_BYTES: u64 = 32 * 1024;
const KEYS_IN_A_RECORD: usize = 1024;

pub struct Reclaimer {
    /// All the small state can be recovered from here on.
    checkpoint: u64,
    cursor: Option<Cursor>,
    /// Where the log ended after the last step.
    last_end: u64,
    holders: Vec<Holder>,
}

impl Reclaimer {
    pub fn new(start: u64) -> Self {
        Self { checkpoint: start, cursor: None, last_end: start, holders: vec![] }
    }
}

impl Store {
    /// Does a turn's share of reclaiming. Says whether there is more that waits for nothing.
    pub fn reclaim(&mut self, now: Time) -> bool {
        if let Some(carry) = self.ids.advance_carry() {
            self.append_in_time(&Record::Counters { carry, last_durable: 0 });
        }
        self.keys.expire(now);
        self.sweep_last_values(now);
        self.log.reserve_checkpoint(self.checkpoint_size());
        let has_more = self.copy_oldest();
        self.release_dead();
        self.reclaimer.last_end = self.log.end();
        has_more
    }

    /// With room for padding.
    pub fn checkpoint_size(&self) -> usize {
        let catalog = if self.shard == Self::CATALOG_SHARD { self.catalog.size() } else { 0 };
        let size = catalog + self.producers.size() + self.keys.size() + missed::RECORD_BYTES * self.missed.len();
        BLOCK + size + size / 4
    }

    /// The records that stand for all but the messages.
    pub fn checkpoint(&self) -> Vec<Record<'static>> {
        let mut records = vec![Record::Counters { carry: self.ids.carry, last_durable: self.catalog.last_id }];
        records.extend((self.clock != Reading::default()).then_some(Record::Clock(self.clock)));
        if self.shard == Self::CATALOG_SHARD {
            records.extend(self.catalog.settings.iter().cloned().map(Record::Set));
            records.extend(self.catalog.iter().cloned().map(Record::Declared));
            let topology = &self.catalog.topology;
            records.extend(topology.iter().filter(|it| topology.is_stored(it) == Some(true)).map(Record::Defined));
        }
        records.extend(self.missed.iter().map(|(&id, &count)| Record::Missed(id, count)));
        records.extend(self.producers.by_age().into_iter().map(|(producer, known)| Record::Outcomes {
            producer,
            floor: known.floor,
            runs: known.runs.iter().copied().collect(),
        }));
        let mut keys = self.keys.iter().peekable();
        while keys.peek().is_some() {
            records.push(Record::Keys(keys.by_ref().take(KEYS_IN_A_RECORD).collect()));
        }
        records
    }

    fn release_dead(&mut self) {
        let (start, needed) = (self.log.start(), self.log.oldest_needed(u64::MAX));
        if needed == start || self.log.is_releasing() {
            return;
        }
        let size = self.checkpoint_size();
        let is_worth_it = needed - start > 2 * size as u64 || self.log.is_short_of_space();
        if self.reclaimer.checkpoint < needed && is_worth_it && self.log.has_room_to_copy(size) {
            let places: Vec<_> = self.checkpoint().iter().map(|record| self.append(record)).collect();
            self.reclaimer.checkpoint = places[0].position;
        }
        let free = self.log.oldest_needed(self.reclaimer.checkpoint);
        if free > start {
            self.log.release(free);
        }
    }

    fn is_worth_copying(&self, oldest: u64) -> bool {
        let (log, segment) = (&self.log, self.log.segment_size());
        let len = log.end() - oldest;
        let dead = len - log.live_bytes();
        // Copies are padded too, so a little waste is left even on a full disk.
        let is_needed = log.owes() || log.is_short_of_space() && dead > segment + len / 16;
        let is_whole = oldest / segment < log.written() / segment;
        is_whole && !log.is_releasing() && (is_needed || dead > log.live_bytes() + 2 * segment)
    }

    fn copy_oldest(&mut self) -> bool {
        let (oldest, segment) = (self.log.oldest_needed(u64::MAX), self.log.segment_size());
        let cursor = self.reclaimer.cursor.take().filter(|cursor| cursor.position > oldest);
        let Some(mut cursor) = cursor.or_else(|| self.is_worth_copying(oldest).then(|| Cursor::at_group(oldest)))
        else {
            return false;
        };
        let stop = cursor.position + STEP_BYTES.max(2 * (self.log.end() - self.reclaimer.last_end));
        while self.log.oldest_needed(u64::MAX) == oldest && cursor.position / segment == oldest / segment {
            let next = match self.log.step(cursor) {
                Step::Framing(next) => Some(next),
                Step::Record(place, next) => self.copy_if_live(place).then_some(next),
                Step::Fetching => None,
            };
            cursor = next.unwrap_or(cursor);
            if next.is_none() || cursor.position >= stop {
                self.reclaimer.cursor = Some(cursor).filter(|cursor| cursor.position / segment == oldest / segment);
                return next.is_some();
            }
        }
        true
    }

    /// Says whether the record is done with.
    fn copy_if_live(&mut self, place: Place) -> bool {
        let (mut listed, mut holders) = (mem::take(&mut self.reclaimer.holders), Vec::new());
        let Some(record) = self.log.record(place).and_then(|bytes| Record::decode(bytes, &mut listed)) else {
            self.log.report_damage(place.position);
            return false;
        };
        let Some(record) = self.current(record, place, &mut holders) else {
            self.reclaimer.holders = listed;
            return true;
        };
        let mut copy = Vec::new();
        let end = record.encode(&mut copy);
        copy.extend_from_slice(end);
        let (id, name) = match &record {
            Record::Message(kept) => (Some(kept.id), None),
            other => (None, other.address().map(name_of)),
        };
        if !self.log.has_room_to_copy(copy.len() + self.checkpoint_size()) {
            return false;
        }
        let new = self.log.append(&[&copy]);
        self.log.let_go(place);
        self.log.hold(new);
        if let Some(body) = id.and_then(|id| self.bodies.get_mut(id)) {
            body.move_to(new);
        }
        self.last_values.saved.extend(name.map(|name| (name, new)));
        self.reclaimer.holders = listed;
        true
    }

    /// The record at `place` as it would be written now, if it is a live message or last value. A message has the
    /// backlogs that still hold it, and their counts.
    pub fn current<'a>(&self, record: Record<'a>, place: Place, holders: &'a mut Vec<Holder>) -> Option<Record<'a>> {
        let Record::Message(kept) = record else {
            return (self.last_values.saved.get(&name_of(record.address()?)) == Some(&place)).then_some(record);
        };
        self.body(kept.id).filter(|body| body.place() == Some(place))?;
        holders.clear();
        holders.extend(kept.holders.iter().filter_map(|holder| {
            let key = self.holder_of(holder.durable, kept.id)?;
            Some(Holder { deliveries: self.backlogs[key.index()].deliveries(kept.id)?, ..*holder })
        }));
        Some(Record::Message(Kept { claim: None, key: None, holders, ..kept }))
    }
}
