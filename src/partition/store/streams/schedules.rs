//! Keeps when each of a stream's schedules fires next, and for whom. A schedule is a message of the stream, which says
//! all the rest and is read only when it is due.

use std::sync::Arc;

use crate::message::SequenceMap;
use crate::message::stored::MessageId;
use crate::partition::store::Timetable;
use crate::time::Time;

/// Its times are by the system's clock.
#[derive(Default)]
pub struct Schedules {
    times: Timetable,
    users: SequenceMap<Arc<str>>,
    name_bytes: usize,
}

impl Schedules {
    /// A schedule with this time never fires again, and only its message is yet to be removed.
    pub const ENDED: Time = Time(0);

    #[inline]
    pub fn count(&self) -> usize {
        self.users.len()
    }

    /// Gives the next time and the publisher of the schedule that is the message with this number.
    pub fn get(&self, sequence: u64) -> Option<(Time, &Arc<str>)> {
        self.times.time_of(MessageId::at_offset(sequence)).zip(self.users.get(sequence))
    }

    /// Gives the time and the number of the schedule that fires first.
    #[inline]
    pub fn first(&self) -> Option<(Time, u64)> {
        self.times.first().map(|(time, id)| (time, id.0 >> MessageId::LOW_BITS))
    }

    pub fn iter_from(&self, first: u64) -> impl Iterator<Item = (u64, Time, &Arc<str>)> {
        self.users.keys_from(first).filter_map(|sequence| self.get(sequence).map(|(time, user)| (sequence, time, user)))
    }

    /// Estimates the memory that they take.
    #[inline]
    pub(super) fn bytes(&self) -> usize {
        64 * self.count() + self.name_bytes
    }

    /// The most that they take in a checkpoint.
    pub(super) fn checkpoint_bytes(&self) -> usize {
        24 * self.count() + self.name_bytes
    }

    pub(super) fn set(&mut self, sequence: u64, time: Time, user: Arc<str>) {
        self.remove(sequence);
        self.name_bytes += user.len();
        self.users.insert(sequence, user);
        self.times.insert(MessageId::at_offset(sequence), time, 0);
    }

    /// Gives a schedule its next time, if it is here.
    pub(super) fn advance(&mut self, sequence: u64, time: Time) {
        if self.times.remove(MessageId::at_offset(sequence)).is_some() {
            self.times.insert(MessageId::at_offset(sequence), time, 0);
        }
    }

    pub(super) fn remove(&mut self, sequence: u64) {
        if let Some(user) = self.users.remove(sequence) {
            self.name_bytes -= user.len();
            self.times.remove(MessageId::at_offset(sequence));
        }
    }
}
