//! Logs what is only in memory, when the broker stops in good order.

use tracing::warn;

use super::changes::Store;
use super::record::{Record, Unreported};
use crate::log::Room;
use crate::message::ClientId;
use crate::message::stored::{LastValue, LossCounts, MessageId};
use crate::time::Time;

/// The progress of one stop, which takes several turns if the log has to make room.
pub struct Saving {
    /// The transient messages before this one are saved, or need not be.
    next_message: Option<MessageId>,
    values: Vec<LastValue>,
    has_saved_missed: bool,
    unreported: Vec<(ClientId, LossCounts)>,
}

impl Saving {
    pub fn new(store: &Store, unreported: Vec<(ClientId, LossCounts)>) -> Self {
        Self {
            next_message: Some(MessageId(0)),
            values: store.last_values.unsaved(),
            has_saved_missed: false,
            unreported,
        }
    }

    /// Says whether all is appended that can be. Until then, go on with the log's jobs and call again.
    pub fn save(&mut self, store: &mut Store, now: Time) -> bool {
        type Save = fn(&mut Saving, &mut Store, Time) -> Room;
        let saves: [(Save, _); 4] = [
            (Self::save_messages, "transient messages of backlogs"),
            (Self::save_last_values, "last values"),
            (Self::save_missed, "counts of durables' missed messages"),
            (Self::save_unreported, "counts of clients' missed messages"),
        ];
        saves.into_iter().all(|(save, what)| {
            let room = save(self, store, now);
            if room == Room::None {
                warn!(shard = store.shard, "the disk is full, so some {what} are not saved; free some space");
            }
            room != Room::Soon
        })
    }

    fn save_messages(&mut self, store: &mut Store, now: Time) -> Room {
        while let Some(first) = self.next_message {
            let next = store.backlogs.resident.messages().iter_from(first).find(|(_, it)| !it.backlogs.is_empty());
            let Some((id, _)) = next else { break };
            match store.move_to_log(now, id) {
                Room::Ready => self.next_message = Some(id.next()),
                Room::Soon => return Room::Soon,
                Room::None => {
                    count_unsaved_as_missed(store);
                    self.next_message = None;
                    return Room::None;
                }
            }
        }
        self.next_message = None;
        Room::Ready
    }

    fn save_last_values(&mut self, store: &mut Store, now: Time) -> Room {
        save_each(store, now, &mut self.values, |value| {
            let message = value.message.view();
            Record::LastValue { publisher: message.publisher, deadline: value.deadline, message: *message }
        })
    }

    fn save_missed(&mut self, store: &mut Store, now: Time) -> Room {
        if self.has_saved_missed || store.missed.is_empty() {
            return Room::Ready;
        }
        let room = store.room_for_counts(now, store.missed.len());
        self.has_saved_missed = room != Room::Soon;
        if room == Room::Ready {
            store.missed.clone().into_iter().for_each(|(id, count)| store.commit(&Record::Missed(id, count)));
        }
        room
    }

    fn save_unreported(&mut self, store: &mut Store, now: Time) -> Room {
        let boot = store.boot;
        save_each(store, now, &mut self.unreported, |(client, counts)| {
            Record::Unreported(Unreported { boot, client: *client, counts: counts.clone() })
        })
    }
}

/// Logs items from the last to the first, and takes them off the list. On a full disk the rest are given up.
fn save_each<T>(store: &mut Store, now: Time, items: &mut Vec<T>, record_of: impl Fn(&T) -> Record<'_>) -> Room {
    while let Some(record) = items.last().map(&record_of) {
        match store.room_for_record(now, &record) {
            Room::Ready => store.commit(&record),
            Room::Soon => return Room::Soon,
            Room::None => {
                items.clear();
                return Room::None;
            }
        }
        items.pop();
    }
    Room::Ready
}

fn count_unsaved_as_missed(store: &mut Store) {
    let durables = store.backlogs.resident.messages().iter().flat_map(|(id, message)| {
        let backlogs = message.backlogs.iter().filter_map(|&key| store.backlogs.get(key));
        backlogs.filter(move |backlog| backlog.contains(id)).filter_map(|backlog| backlog.durable())
    });
    for id in Vec::from_iter(durables) {
        store.apply_unlogged(&Record::Missed(id, store.missed(Some(id)) + 1));
    }
}
