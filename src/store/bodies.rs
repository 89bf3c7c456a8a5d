//! Where each kept message is. It is stored once, however many backlogs hold it.

use super::id_map::IdMap;
use super::record::{Holder, Kept, Record};
use super::{BacklogKey, MessageId, Store};
use crate::log::{Place, Room};
use crate::message::{Held, Parcel};
use crate::time::Time;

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

/// The transient messages that are in memory only. The oldest go to the log when there are too many.
#[derive(Default)]
pub struct Resident {
    messages: IdMap<Held>,
    pub bytes: usize,
}

impl Resident {
    /// What a message costs beside its bytes.
    const OVERHEAD: usize = 64;

    pub fn insert(&mut self, id: MessageId, message: Held) {
        self.bytes += Self::OVERHEAD + message.as_bytes().len();
        self.messages.insert(id, message);
    }

    pub fn remove(&mut self, id: MessageId) -> Option<Held> {
        self.messages.remove(id).inspect(|message| self.bytes -= Self::OVERHEAD + message.as_bytes().len())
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
            None => match self.resident.messages.get(id) {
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

    /// Makes room in memory for a transient message of `size` bytes. One always fits, however large.
    pub(super) fn make_resident_room(&mut self, now: Time, size: usize) -> Room {
        while self.resident.bytes + size > self.settings.resident_bytes
            && let Some((id, oldest)) = self.resident.messages.first()
        {
            let Parcel { publisher, message, .. } = oldest.parcel();
            match self.log.room_to_publish(now, Kept::size(0, message)) {
                Room::Ready => {}
                other => return other,
            }
            let record = Record::Message(Kept { id, publisher, claim: None, key: None, holders: &[], message });
            let end = record.encode(&mut self.head);
            let place = self.log.append(&[&self.head, end]);
            self.log.hold(place);
            self.bodies.get_mut(id).expect("a resident message has a body").move_to(place);
            self.resident.remove(id);
        }
        Room::Ready
    }
}
