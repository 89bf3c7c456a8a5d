//! Carrying records out.

use super::bodies::Body;
use super::id::Ids;
use super::keys::Sighting;
use super::{BacklogKey, Definition, DurableId, Holder, Kept, LastValue, MessageId, Record, Store};
use crate::log::Place;
use crate::message::{Message, Parcel};

impl Store {
    /// `place` is where the record is in the log, if it is there.
    ///
    /// A record may be about a message that is gone, or whose own record has been reclaimed and comes later as a copy.
    #[inline]
    pub fn apply(&mut self, record: Record<'_>, place: Option<Place>) {
        match record {
            Record::Message(kept) => self.add(&kept, place),
            Record::Removed(durable, ids) => {
                for &id in ids.iter() {
                    if let Some(key) = self.holder_of(durable, id) {
                        self.remove(key, id);
                    }
                }
            }
            Record::Counted(durable, deliveries, ids) => {
                for &id in ids.iter() {
                    let backlog = self.holder_of(durable, id).map(|key| &mut self.backlogs[key.index()]);
                    if let Some(backlog) = backlog.filter(|it| it.is_waiting(id)) {
                        backlog.count(id, deliveries);
                    }
                }
            }
            Record::Outcomes { producer, floor, runs } => _ = self.producers.merge(producer, floor, runs),
            Record::Keys(sightings) => sightings.into_iter().for_each(|sighting| self.keys.note(sighting)),
            Record::Counters { carry, last_durable } => {
                self.ids = Ids::new(self.shard, self.boot, carry.max(self.ids.carry));
                self.catalog.last_id = self.catalog.last_id.max(last_durable);
            }
            Record::LastValue { publisher, deadline, message } => {
                self.last_values.set(LastValue::new(Parcel::new(publisher, message).hold(), deadline), true);
                if let Some(place) = place {
                    self.move_last_value(message.address(), place);
                }
            }
            Record::Forgotten(names) => {
                names.iter().filter_map(|name| self.last_values.remove(name)).for_each(|place| self.log.let_go(place));
            }
            Record::Declared(durable) => self.catalog.insert(durable),
            Record::Defined(definition) => {
                if let Definition::Queue(queue) = &definition {
                    self.catalog.last_id = self.catalog.last_id.max(queue.id.number().unwrap_or(0));
                }
                self.catalog.topology.insert(&definition);
            }
            Record::Undefined(definition) => _ = self.catalog.topology.remove(&definition),
            Record::Set(setting) => self.catalog.settings.insert(setting),
            Record::Unset(name) => self.catalog.settings.remove(&name),
            Record::Missed(id, 0) => _ = self.missed.remove(&id),
            Record::Missed(id, count) => _ = self.missed.insert(id, count),
            Record::Clock(reading) if reading.time >= self.clock.time => self.clock = reading,
            Record::Clock(_) => {}
            Record::Untold(untold) => {
                self.untold.extend((untold.boot.checked_add(1) == Some(self.boot)).then_some(untold))
            }
            Record::Deleted(id) => {
                self.missed.remove(&id);
                self.catalog.remove(id);
                if let Some(key) = self.durable(id) {
                    self.discard(key);
                }
            }
        }
    }

    #[inline]
    fn add(&mut self, kept: &Kept<'_>, place: Option<Place>) {
        let Kept { id, holders, message, .. } = *kept;
        let backlogs = holders.len() as u32;
        if let Some(claim) = &kept.claim {
            self.producers.note(claim, Ok(backlogs));
        }
        if let Some((key, at)) = kept.key {
            self.keys.note(Sighting { key, at, backlogs });
        }
        if holders.is_empty() {
            return;
        }
        let mut body = Body::new(place, message.payload().len() as u32);
        if let Some((earlier, place)) = self.bodies.get(id).zip(place) {
            body = *earlier;
            if let Some(old) = body.place() {
                self.log.let_go(old);
            }
            body.move_to(place);
        }
        for holder in holders {
            let key = self.open_holder(holder, message);
            if self.backlogs[key.index()].add(id, body.len, holder) {
                body.add_holder(holder, key);
            }
        }
        if let Some(place) = place {
            self.log.hold(place);
        }
        self.bodies.insert(id, body);
    }

    #[inline]
    pub(super) fn open_holder(&mut self, holder: &Holder, message: Message<'_>) -> BacklogKey {
        match holder.durable {
            Some(id) => self.open_durable(id),
            None => self.open_queue(message.address().as_bytes()),
        }
    }

    /// The backlog that a record means, for one of its messages.
    #[inline]
    pub fn holder_of(&self, durable: Option<DurableId>, id: MessageId) -> Option<BacklogKey> {
        durable.map_or_else(|| self.body(id)?.queue(), |durable| self.durable(durable))
    }

    /// Takes a message out of a backlog. Gives its taker, if it was there and had one.
    #[inline]
    pub fn remove(&mut self, key: BacklogKey, id: MessageId) -> Option<Option<u32>> {
        let backlog = &mut self.backlogs[key.index()];
        let taker = match backlog.out.remove(&id) {
            Some(out) => Some(out.taker),
            None => backlog.remove(id, self.bodies.get(id)?.len).then_some(None)?,
        };
        self.let_go(id);
        Some(taker)
    }

    /// Counts one holder of a message less.
    #[inline]
    pub(super) fn let_go(&mut self, id: MessageId) {
        match self.bodies.remove_if(id, Body::remove_holder).map(|body| body.place()) {
            Some(Some(place)) => self.log.let_go(place),
            Some(None) => self.resident.remove(id),
            None => {}
        }
    }
}
