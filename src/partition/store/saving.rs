//! Logs what is only in memory, when the broker stops in good order or a partition is handed over.

use tracing::warn;

use super::changes::Store;
use super::record::{Record, Unreported};
use crate::log::Room;
use crate::message::ClientId;
use crate::message::stored::{LastValue, LossCounts, MessageId};
use crate::time::Time;

/// One kind of thing to save. It is called again for as long as it gives [`Room::Soon`].
type Stage = fn(&mut Saving, &mut Store, Time) -> Room;

const STAGES: [(Stage, &str); 4] = [
    (Saving::save_messages, "transient messages of backlogs"),
    (Saving::save_last_values, "last values"),
    (Saving::save_missed, "counts of durables' missed messages"),
    (Saving::save_unreported, "counts of clients' missed messages"),
];

/// The progress of one stop, which takes several turns if the log has to make room.
pub struct Saving {
    stage: usize,
    /// The transient messages before this one are saved, or need not be.
    next_message: MessageId,
    values: Vec<LastValue>,
    unreported: Vec<(ClientId, LossCounts)>,
    /// If the partition goes on serving meanwhile, this has the last message that is to be saved.
    early_through: Option<MessageId>,
}

impl Saving {
    pub fn new(store: &Store, unreported: Vec<(ClientId, LossCounts)>) -> Self {
        Self {
            stage: 0,
            next_message: MessageId(0),
            values: store.last_values.unsaved(),
            unreported,
            early_through: None,
        }
    }

    /// Saves most of what there is now while the partition goes on serving, which leaves little for the last saving.
    pub fn early(store: &Store) -> Self {
        Self { early_through: Some(store.newest_id()), ..Self::new(store, Vec::new()) }
    }

    /// Whether a store may have anything that is only in memory and that a saving would log.
    pub fn has_any(store: &Store) -> bool {
        !store.backlogs.resident.messages().is_empty() || !store.last_values.unsaved().is_empty()
    }

    /// Says whether all is appended that can be. Until then, go on with the log's jobs and call again.
    pub fn save(&mut self, store: &mut Store, now: Time) -> bool {
        while let Some((save, what)) = STAGES.get(self.stage) {
            match save(self, store, now) {
                Room::Ready => {}
                Room::Soon => return false,
                Room::None if self.early_through.is_some() => {}
                Room::None => {
                    warn!(shard = store.shard, "the disk is full, so some {what} are not saved; free some space")
                }
            }
            self.stage += 1;
        }
        true
    }

    fn save_messages(&mut self, store: &mut Store, now: Time) -> Room {
        loop {
            let resident = store.backlogs.resident.messages();
            let next = resident.iter_from(self.next_message).find(|(_, it)| !it.backlogs.is_empty());
            let next = next.filter(|&(id, _)| self.early_through.is_none_or(|last| id <= last));
            let Some((id, _)) = next else { return Room::Ready };
            match store.move_to_log(now, id) {
                Room::Ready => self.next_message = id.next(),
                Room::Soon => return Room::Soon,
                Room::None if self.early_through.is_some() => return Room::None,
                Room::None => break,
            }
        }
        count_unsaved_as_missed(store);
        Room::None
    }

    fn save_last_values(&mut self, store: &mut Store, now: Time) -> Room {
        if self.early_through.is_none() {
            return save_each(store, now, &mut self.values, record_of);
        }
        while let Some(value) = self.values.last() {
            if let Some(key) = store.last_values.find_unlogged(value) {
                match store.commit_if_room(now, &record_of(value)) {
                    Room::Ready => store.last_values.mark_saved(key),
                    other => return other,
                }
            }
            self.values.pop();
        }
        Room::Ready
    }

    fn save_missed(&mut self, store: &mut Store, now: Time) -> Room {
        let room = if store.missed.is_empty() { Room::Ready } else { store.room_for_counts(now, store.missed.len()) };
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

fn record_of(value: &LastValue) -> Record<'_> {
    let message = value.message.view();
    Record::LastValue { publisher: message.publisher, deadline: value.deadline, message: *message }
}

/// Logs items from the last to the first, and takes them off the list, for as long as there is room.
fn save_each<T>(store: &mut Store, now: Time, items: &mut Vec<T>, record_of: impl Fn(&T) -> Record<'_>) -> Room {
    while let Some(record) = items.last().map(&record_of) {
        match store.commit_if_room(now, &record) {
            Room::Ready => _ = items.pop(),
            other => return other,
        }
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
