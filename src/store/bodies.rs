//! Where each kept message is. It is stored once, however many backlogs hold it.

use super::record::{Holder, Record};
use super::resident::keeps_transient;
use super::{BacklogKey, MessageId, Store};
use crate::log::Place;
use crate::message::Parcel;

/// 20 bytes: with the 4 of its ID here and 4 in each backlog, all that a waiting message costs in memory.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub struct Body {
    position: u64,
    /// Of the record. 0 for a transient message that is in memory only.
    size: u32,
    /// Of the payload.
    pub len: u32,
    /// How many durables hold it, or [`Body::QUEUE`] and the key of its queue.
    holders: u32,
}

impl Body {
    const QUEUE: u32 = 1 << 31;

    pub(super) fn new(place: Option<Place>, len: u32) -> Self {
        let Place { position, size } = place.unwrap_or(Place { position: 0, size: 0 });
        Self { position, size, len, holders: 0 }
    }

    #[inline]
    pub fn place(&self) -> Option<Place> {
        (self.size > 0).then_some(Place { position: self.position, size: self.size })
    }

    pub(super) fn move_to(&mut self, place: Place) {
        (self.position, self.size) = (place.position, place.size);
    }

    /// The queue that holds it, if it is a queue message.
    #[inline]
    pub fn queue(&self) -> Option<BacklogKey> {
        (self.holders & Self::QUEUE != 0).then_some(BacklogKey(self.holders & !Self::QUEUE))
    }

    #[inline]
    pub(super) fn add_holder(&mut self, holder: &Holder, key: BacklogKey) {
        self.holders = if holder.durable.is_some() { self.holders + 1 } else { Self::QUEUE | key.0 };
    }

    /// Says whether that was the last.
    #[inline]
    pub(super) fn remove_holder(&mut self) -> bool {
        self.holders = if self.queue().is_some() { 0 } else { self.holders - 1 };
        self.holders == 0
    }
}

impl Store {
    #[inline]
    pub fn body(&self, id: MessageId) -> Option<&Body> {
        self.bodies.get(id)
    }

    /// A kept message, if it is in memory. `hint` is where it was when the caller last looked.
    ///
    /// If it is not given, call [`Store::fetch`].
    #[inline]
    pub fn load<'a>(&'a self, id: MessageId, hint: Option<Place>, holders: &'a mut Vec<Holder>) -> Option<Parcel<'a>> {
        let bytes = match hint.and_then(|place| self.log.record(place)) {
            Some(bytes) => bytes,
            None => match self.resident.get(id) {
                Some(message) => return Some(message.parcel()),
                None => self.log.record(self.body(id)?.place()?)?,
            },
        };
        let Some(Record::Message(kept)) = Record::decode(bytes, holders) else { return None };
        Some(Parcel::new(kept.publisher, kept.message))
    }

    pub fn fetch(&mut self, id: MessageId) {
        if let Some(place) = self.body(id).and_then(Body::place) {
            self.log.fetch(place);
        }
    }

    /// Whether the log has a message as one of this backlog's, so that what becomes of it must be logged too.
    #[inline]
    pub fn is_logged(&self, key: BacklogKey, id: MessageId) -> bool {
        id.is_persistent()
            || keeps_transient(self.backlogs[key.index()].durable()) && self.body(id).and_then(Body::place).is_some()
    }
}
