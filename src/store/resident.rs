//! Transient messages in backlogs. They are in memory only, until there are too many or the broker stops.

use smallvec::SmallVec;

use super::id_map::IdMap;
use super::{Backlog, BacklogKey, DurableId, Holder, Kept, MessageId, Record, Store};
use crate::log::Room;
use crate::message::{Held, Parcel};
use crate::time::Time;

/// What a message costs beside its bytes and its list of backlogs.
const OVERHEAD: usize = 112;

#[derive(Default)]
pub struct Resident {
    messages: IdMap<Entry>,
    pub bytes: usize,
    /// While stopping: all before this ID are saved, or need not be.
    saved_to: u64,
}

struct Entry {
    message: Held,
    deadline: Option<Time>,
    /// The backlogs that took it and would keep it through a restart. It may have left some of them since.
    backlogs: SmallVec<[BacklogKey; 4]>,
}

impl Entry {
    fn size(&self) -> usize {
        OVERHEAD + self.message.as_bytes().len() + size_of_val(&self.backlogs[..])
    }
}

/// Whether a backlog's transient messages outlast a restart. Those of AMQP queues do not, as on RabbitMQ.
#[inline]
pub fn keeps_transient(durable: Option<DurableId>) -> bool {
    durable.is_none_or(|id| id.queue().is_none())
}

impl Resident {
    #[inline]
    pub fn get(&self, id: MessageId) -> Option<&Held> {
        self.messages.get(id).map(|entry| &entry.message)
    }

    pub fn remove(&mut self, id: MessageId) {
        self.bytes -= self.messages.remove(id).map_or(0, |entry| entry.size());
    }
}

impl Store {
    #[inline]
    pub(super) fn make_resident(&mut self, id: MessageId, parcel: &Parcel<'_>, holders: &[Holder]) {
        let (mut backlogs, mut deadline) = (SmallVec::new(), None);
        for holder in holders.iter().filter(|holder| keeps_transient(holder.durable)) {
            backlogs.push(self.open_holder(holder, parcel.message));
            deadline = holder.deadline;
        }
        let entry = Entry { message: parcel.hold(), deadline, backlogs };
        self.resident.bytes += entry.size();
        self.resident.messages.insert(id, entry);
    }

    /// Makes room in memory for a transient message of `size` bytes. One always fits, however large.
    pub(super) fn make_resident_room(&mut self, now: Time, size: usize) -> Room {
        while self.resident.bytes + size > self.resident_limit
            && let Some((oldest, _)) = self.resident.messages.first()
        {
            match self.move_to_log(now, oldest) {
                Room::Ready => {}
                other => return other,
            }
        }
        Room::Ready
    }

    /// Whether a backlog may take a transient message although the usual memory is full, and so is the disk.
    ///
    /// Half as much again is spare for that, and no backlog gets more than a quarter of it. Beyond that, a backlog that
    /// `has_subscriber` and nothing waiting may overdraw it by one message of any size.
    pub fn has_spare_memory_for(&self, key: BacklogKey, size: usize, has_subscriber: bool) -> bool {
        let (backlog, spare) = (&self.backlogs[key.index()], self.resident_limit / 2);
        let size = if has_subscriber && backlog.waiting == 0 { 0 } else { size };
        self.resident.bytes + size <= self.resident_limit + spare
            && backlog.waiting_bytes as usize + OVERHEAD * backlog.len() + size <= spare / 4
    }

    /// Logs the messages that are to outlast a clean stop. Call it until it says anything but `Soon`.
    pub fn save_resident(&mut self, now: Time) -> Room {
        loop {
            let next = self.resident.messages.ids_from(MessageId(self.resident.saved_to)).next();
            let Some(id) = next else { return Room::Ready };
            let is_wanted = self.resident.messages.get(id).is_some_and(|entry| !entry.backlogs.is_empty());
            match if is_wanted { self.move_to_log(now, id) } else { Room::Ready } {
                Room::Ready => self.resident.saved_to = id.0 + 1,
                Room::Soon => return Room::Soon,
                Room::None => {
                    self.count_unsaved_as_missed();
                    self.resident.saved_to = u64::MAX;
                    return Room::None;
                }
            }
        }
    }

    fn count_unsaved_as_missed(&mut self) {
        for (id, entry) in self.resident.messages.iter() {
            let backlogs = entry.backlogs.iter().filter_map(|key| self.backlogs.get(key.index()));
            for durable in backlogs.filter(|backlog| backlog.deliveries(id).is_some()).filter_map(Backlog::durable) {
                *self.missed.entry(durable).or_default() += 1;
            }
        }
    }

    /// Writes a message to the log with the backlogs that still hold it, if there is room, and frees its memory.
    fn move_to_log(&mut self, now: Time, id: MessageId) -> Room {
        let entry = self.resident.messages.get(id).expect("the message is resident");
        let Parcel { publisher, message, .. } = entry.message.parcel();
        let holder = |key: &BacklogKey| {
            let backlog = self.backlogs.get(key.index())?;
            let (priority, deadline) = (message.choices().priority().get(), entry.deadline);
            Some(Holder { durable: backlog.durable(), priority, deadline, deliveries: backlog.deliveries(id)? })
        };
        let holders: SmallVec<[Holder; 4]> = entry.backlogs.iter().filter_map(holder).collect();
        let room = self.log.room_to_publish(now, Kept::size(holders.len(), message));
        if room == Room::Ready {
            let record = Record::Message(Kept { id, publisher, claim: None, key: None, holders: &holders, message });
            let end = record.encode(&mut self.head);
            let place = self.log.append(&[&self.head, end]);
            self.log.hold(place);
            self.bodies.get_mut(id).expect("a resident message has a body").move_to(place);
            self.resident.remove(id);
        }
        room
    }
}
