//! Builds a store from the records of its log.

use std::mem;

use super::backlog::{Backlog, Purpose};
use super::changes::Store;
use super::record::{Holder, Kept, Record, Unreported, name_of};
use super::streams::{Appended, StreamRecord};
use crate::catalog::Catalog;
use crate::log::Place;
use crate::message::MessageRef;
use crate::message::stored::LastValue;
use crate::time::Reading;

impl Store {
    /// Applies a record that recovery has found, or with no `place` one that a repair makes up.
    pub fn recover(&mut self, record: &Record<'_>, place: Option<Place>) {
        self.state.apply(&mut self.log, record, place);
        if let &Record::LastValue { publisher, deadline, message } = record {
            self.last_values.set(LastValue::new(MessageRef::new(publisher, message).share(), deadline), true);
        }
    }

    /// Ends recovery. The controller's log has a deletion before the others do, so `catalog` says which backlogs stay.
    pub fn finish_recovery(&mut self, catalog: &Catalog) {
        let boot = self.boot;
        self.ids.resume(boot);
        self.unreported.retain(|it| it.boot.checked_add(1) == Some(boot));
        self.missed.retain(|&id, _| catalog.has(id));
        for id in Vec::from_iter(self.streams.iter().map(|(id, _)| id).filter(|&id| !catalog.has_stream(id))) {
            self.apply_unlogged(&Record::Stream(id, StreamRecord::Deleted));
        }
        while self.free_deleted_streams() {}
        // The files that no stream has are found by their names, and deleted before the broker serves.
        self.streams.dropped.clear();
        let is_unneeded = |backlog: &Backlog| match backlog.purpose() {
            Purpose::Durable(id) => backlog.is_empty() || !catalog.has(*id),
            Purpose::Subject(_) => backlog.is_empty(),
            Purpose::Deleted => true,
        };
        for key in Vec::from_iter(self.backlogs.iter().filter(|(_, it)| is_unneeded(it)).map(|(key, _)| key)) {
            self.backlogs.unlink(key);
            self.free_deleted(key, &Vec::from_iter(self.backlogs[key].ids()));
            self.backlogs.close(key);
        }
    }

    /// Takes the counts of discarded messages that the last run has handed over.
    pub fn take_unreported(&mut self) -> Vec<Unreported> {
        mem::take(&mut self.unreported)
    }

    /// Gives the reading of the clocks that a start goes on from.
    pub fn last_reading(stores: &[Self]) -> Reading {
        stores.iter().map(|store| store.clock).max_by_key(|reading| reading.time).unwrap_or_default()
    }

    /// Gives the record at `place` as it would be written now, if it is a live message or last value.
    ///
    /// A message then has only the backlogs that still hold it, with their counts.
    pub fn current<'a>(&self, record: Record<'a>, place: Place, holders: &'a mut Vec<Holder>) -> Option<Record<'a>> {
        if let Record::Stream(id, StreamRecord::Appended(old)) = record {
            let stream = self.streams.get(id)?;
            let is_cut_off = stream.open_batch.is_some_and(|(first, _)| first <= old.sequence);
            stream.messages.logged().get(old.sequence).filter(|entry| entry.place() == Some(place) && !is_cut_off)?;
            let new = Appended { expiry: old.expiry, ..Appended::new(old.sequence, old.time, old.size, old.message) };
            return Some(Record::Stream(id, StreamRecord::Appended(new)));
        }
        let Record::Message(kept) = record else {
            return (self.last_values.saved.get(&name_of(record.address()?)) == Some(&place)).then_some(record);
        };
        self.backlogs.place(kept.id).filter(|&live| live == place)?;
        holders.clear();
        holders.extend(kept.holders.iter().filter_map(|holder| {
            let key = self.backlogs.holder_of(holder.durable, kept.id)?;
            let backlog = &self.backlogs[key];
            Some(Holder { deliveries: backlog.deliveries(kept.id)?, due: backlog.due(kept.id), ..*holder })
        }));
        Some(Record::Message(Kept { claim: None, key: None, replaces: None, holders, ..kept }))
    }
}
