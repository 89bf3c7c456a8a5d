//! The waiting messages of a backlog that no consumer may have yet: they are not due, or are behind one with their key.

use std::collections::hash_map::Entry;

use super::key_order::KeyOrder;
use super::split_map::SplitMap;
use super::timetable::Timetable;
use crate::message::IdMap;
use crate::message::stored::{DedupeKey, Due, MessageId};

/// Each message is kept with its priority.
#[derive(Default)]
pub struct Held {
    /// The messages that are due by the broker's time, and those that are due by the system's clock.
    after: Timetable,
    at: Timetable,
    behind: IdMap<u8>,
    /// These two have all the backlog's messages that have an order key or a schedule ID, also those that are not held.
    pub order: KeyOrder,
    pub schedule_ids: ScheduleIds,
}

#[derive(Default)]
pub struct ScheduleIds {
    keys: IdMap<DedupeKey>,
    messages: SplitMap<DedupeKey, MessageId>,
}

impl Held {
    #[inline]
    pub fn len(&self) -> usize {
        self.delayed() + self.behind.len()
    }

    /// Counts the messages that wait for their time.
    #[inline]
    pub fn delayed(&self) -> usize {
        self.after.len() + self.at.len()
    }

    pub fn contains(&self, id: MessageId) -> bool {
        self.behind.contains(id) || self.due(id).is_some()
    }

    pub fn due(&self, id: MessageId) -> Option<Due> {
        self.after.time_of(id).map(Due::After).or_else(|| self.at.time_of(id).map(Due::At))
    }

    /// Gives the first message by each of the two clocks.
    pub fn first_due(&self) -> impl Iterator<Item = (Due, MessageId)> {
        let after = self.after.first().map(|(time, id)| (Due::After(time), id));
        after.into_iter().chain(self.at.first().map(|(time, id)| (Due::At(time), id)))
    }

    /// Gives its messages from this ID on, in several lists that are each in order.
    pub fn lists_from(&self, first: MessageId) -> [Box<dyn Iterator<Item = MessageId> + '_>; 3] {
        let behind = self.behind.iter_from(first).map(|(id, _)| id);
        [Box::new(self.after.ids_from(first)), Box::new(self.at.ids_from(first)), Box::new(behind)]
    }

    /// Holds a message until it is due, or else until it is the first of its key.
    #[inline]
    pub fn insert(&mut self, id: MessageId, priority: u8, due: Option<Due>) {
        match due {
            Some(Due::After(time)) => self.after.insert(id, time, priority),
            Some(Due::At(time)) => self.at.insert(id, time, priority),
            None => _ = self.behind.insert(id, priority),
        }
    }

    /// Gives the priority of the message, if it was here.
    pub fn remove(&mut self, id: MessageId) -> Option<u8> {
        self.behind.remove(id).or_else(|| self.after.remove(id)).or_else(|| self.at.remove(id))
    }

    /// Forgets a message that has left the backlog. Gives the one that was held only for its sake, with its priority.
    #[inline]
    pub fn forget(&mut self, id: MessageId) -> Option<(MessageId, u8)> {
        if !self.schedule_ids.keys.is_empty() {
            self.schedule_ids.remove(id);
        }
        let next = self.order.remove(id)?;
        Some((next, self.behind.remove(next)?))
    }
}

impl ScheduleIds {
    pub fn key_of(&self, id: MessageId) -> Option<DedupeKey> {
        self.keys.get(id).copied()
    }

    pub fn find(&self, key: DedupeKey) -> Option<MessageId> {
        self.messages.get(&key).copied()
    }

    /// The message that has had this key until now is removed by the same record.
    pub fn insert(&mut self, id: MessageId, key: DedupeKey) {
        self.keys.insert(id, key);
        self.messages.part(&key).insert(key, id);
    }

    #[inline]
    fn remove(&mut self, id: MessageId) {
        if let Some(key) = self.keys.remove(id)
            && let Entry::Occupied(entry) = self.messages.part(&key).entry(key)
            && *entry.get() == id
        {
            entry.remove();
        }
    }
}
