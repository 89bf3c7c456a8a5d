//! Counts of discarded messages that wait for their clients' return. A clean stop hands them to the next start.

use std::sync::Arc;

use super::{Record, Store};
use crate::log::Room;
use crate::message::ClientId;
use crate::time::Time;

/// How many messages each of a client's subscriptions has lost, by its label.
pub type LossCounts = Arc<[(Box<[u8]>, u64)]>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Untold {
    /// The start that has logged it. Only the next one reads it, so no record has to say that the client was told.
    pub boot: u32,
    pub client: ClientId,
    pub counts: LossCounts,
}

impl Store {
    /// Logs what is in `untold`, for a clean stop. Call it until it says anything but `Soon`.
    pub fn save_untold(&mut self, now: Time) -> Room {
        while let Some(untold) = self.untold.last() {
            let record = Record::Untold(untold.clone());
            match self.room_for_record(now, &record) {
                Room::Ready => self.append(&record),
                Room::Soon => return Room::Soon,
                Room::None => {
                    self.untold.clear();
                    return Room::None;
                }
            };
            self.untold.pop();
        }
        Room::Ready
    }
}
