//! The last `latest` message of each address that a shard owns.
//!
//! They are all in memory. A persistent one is logged with its message, and the rest when the broker stops.

use std::collections::BTreeMap;
use std::ops::{Bound, Deref};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use foldhash::HashMap;
use tracing::warn;

use super::{Record, Store};
use crate::address::{Address, Filter};
use crate::log::{Place, Room};
use crate::message::{Held, Parcel};
use crate::time::Time;

/// What a value costs beside its bytes, and those of its address once more.
const OVERHEAD: usize = 160;
/// The least time between two searches for expired values, and how much longer it is for each value.
const SWEEP_EVERY: (Duration, Duration) = (Duration::from_secs(5), Duration::from_micros(100));
/// The least time between two warnings that values were evicted, since every message may evict one.
const WARN_EVERY: Duration = Duration::from_secs(60);

/// A snapshot refers to it, on whichever shard, and may outlast its place in the store.
#[derive(Clone, Debug)]
pub struct LastValue(Arc<Value>);

#[derive(Debug)]
pub struct Value {
    pub message: Held,
    pub deadline: Option<Time>,
    /// The store has let go of it. Only the memory budget looks at this.
    is_outdated: AtomicBool,
}

impl Deref for LastValue {
    type Target = Value;

    #[inline]
    fn deref(&self) -> &Value {
        &self.0
    }
}

impl LastValue {
    #[inline]
    pub fn new(message: Held, deadline: Option<Time>) -> Self {
        Self(Arc::new(Value { message, deadline, is_outdated: AtomicBool::new(false) }))
    }

    /// One holder's share of the memory, if only snapshots keep that from being freed.
    pub fn pinned_bytes(&self) -> usize {
        if self.is_outdated.load(Relaxed) { self.size() / Arc::strong_count(&self.0) } else { 0 }
    }

    #[inline]
    pub fn is_current(&self, now: Time) -> bool {
        self.deadline.is_none_or(|deadline| now < deadline)
    }

    fn size(&self) -> usize {
        OVERHEAD + self.message.as_bytes().len() + self.message.address_bytes().1.len()
    }
}

struct Entry {
    value: LastValue,
    /// Rises with each change on the shard.
    changed_at: u64,
    /// The log has this value, and not an earlier one.
    is_saved: bool,
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.value.is_outdated.store(true, Relaxed);
    }
}

/// Whether an address is a channel, and its bytes.
pub type Name = (bool, Box<[u8]>);

#[derive(Default)]
pub struct LastValues {
    /// Subjects, and then channels.
    entries: [BTreeMap<Box<[u8]>, Entry>; 2],
    /// The live record of each address that has one.
    pub(super) saved: HashMap<Name, Place>,
    pub bytes: usize,
    changes: u64,
    /// When some value may have expired, and when to look at the earliest.
    first_deadline: Option<Time>,
    next_sweep: Time,
    next_warning: Time,
    /// While stopping: those that are still to be saved.
    unsaved: Option<Vec<LastValue>>,
}

pub fn name_of(address: Address<'_>) -> Name {
    (matches!(address, Address::Channel(_)), address.as_bytes().into())
}

impl LastValues {
    /// At least those that match, in the order of their addresses.
    pub fn near<'a>(&'a self, filter: &'a Filter) -> impl Iterator<Item = &'a LastValue> {
        self.near_after(filter, &[])
    }

    /// Those whose addresses come after these bytes.
    pub fn near_after<'a>(&'a self, filter: &'a Filter, after: &[u8]) -> impl Iterator<Item = &'a LastValue> + use<'a> {
        let (entries, start) = match filter {
            Filter::Subjects(pattern) => (&self.entries[0], pattern.literal_start().as_bytes()),
            Filter::Channels(set) => (&self.entries[1], if let [only] = set.ranges() { only.fixed() } else { &[] }),
        };
        let first = if after < start { Bound::Included(start) } else { Bound::Excluded(after) };
        let from_start = entries.range::<[u8], _>((first, Bound::Unbounded));
        from_start.take_while(move |(address, _)| address.starts_with(start)).map(|(_, entry)| &entry.value)
    }

    pub fn count(&self) -> usize {
        self.entries.iter().map(BTreeMap::len).sum()
    }

    #[inline]
    pub(super) fn set(&mut self, value: LastValue, is_saved: bool) {
        self.changes += 1;
        self.first_deadline = self.first_deadline.into_iter().chain(value.deadline).min();
        self.bytes += value.size();
        let (is_channel, address) = value.message.address_bytes();
        let entries = &mut self.entries[usize::from(is_channel)];
        match entries.get_mut(address) {
            Some(entry) => {
                self.bytes -= std::mem::replace(entry, Entry { value, changed_at: self.changes, is_saved }).value.size()
            }
            None => _ = entries.insert(address.into(), Entry { value, changed_at: self.changes, is_saved }),
        }
    }

    pub(super) fn remove(&mut self, (is_channel, address): &Name) -> Option<Place> {
        self.bytes -= self.entries[usize::from(*is_channel)].remove(address).map_or(0, |entry| entry.value.size());
        self.saved.remove(&(*is_channel, address.clone()))
    }
}

impl Store {
    /// Makes a message its address's last value. Beyond the limit, the expired and the longest unchanged go.
    #[inline]
    pub fn keep_last_value(&mut self, now: Time, parcel: &Parcel<'_>) {
        let choices = parcel.message.choices();
        let is_saved =
            choices.is_persistent() && self.last_values.saved.contains_key(&name_of(parcel.message.address()));
        self.last_values.set(LastValue::new(parcel.hold(), choices.ttl().map(|ttl| now + ttl)), is_saved);
        if self.last_values.bytes > self.settings.last_value_bytes {
            self.evict_last_values(now);
        }
    }

    /// Frees the values that have expired, now and then. Until then they are only hidden.
    pub(super) fn sweep_last_values(&mut self, now: Time) {
        let values = &mut self.last_values;
        if values.first_deadline.is_none_or(|deadline| now < deadline.max(values.next_sweep)) {
            return;
        }
        let all = || values.entries.iter().flat_map(BTreeMap::values).map(|entry| &entry.value);
        let expired =
            all().filter(|it| !it.is_current(now)).map(|it| name_of(it.message.parcel().message.address())).collect();
        let first_deadline = all().filter_map(|value| value.deadline).filter(|&deadline| now < deadline).min();
        let count = values.count() as u32;
        (values.first_deadline, values.next_sweep) = (first_deadline, now + (SWEEP_EVERY.0 + SWEEP_EVERY.1 * count));
        self.forget(expired);
    }

    #[cold]
    pub(super) fn evict_last_values(&mut self, now: Time) {
        let limit = self.settings.last_value_bytes;
        let mut all: Vec<_> = self.last_values.entries.iter().flat_map(BTreeMap::values).collect();
        // One that could never fit must not take the others with it.
        all.sort_unstable_by_key(|it| (it.value.is_current(now) && it.value.size() <= limit / 2, it.changed_at));
        let mut bytes = self.last_values.bytes;
        let doomed = all.iter().take_while(|entry| {
            let is_over = bytes > limit - limit / 16 || !entry.value.is_current(now);
            bytes -= entry.value.size();
            is_over
        });
        let mut evicts_current = false;
        let doomed = doomed.inspect(|entry| evicts_current |= entry.value.is_current(now));
        let names = doomed.map(|entry| name_of(entry.value.message.parcel().message.address())).collect();
        if evicts_current && now >= self.last_values.next_warning {
            self.last_values.next_warning = now + WARN_EVERY;
            warn!("the longest unchanged last values were deleted to make room; raise limits.last_values to keep them");
        }
        self.forget(names);
    }

    /// Deletes the values that match. Says how many steps of matching that took.
    pub fn forget_last_values(&mut self, filter: &Filter) -> usize {
        let mut effort = 0;
        let addresses = self.last_values.near(filter).map(|it| it.message.parcel().message.address());
        let addresses = addresses.inspect(|address| effort += address.matching_steps());
        let names = addresses.filter(|&address| filter.matches(address)).map(name_of).collect();
        self.forget(names);
        effort
    }

    fn forget(&mut self, names: Vec<Name>) {
        let (saved, unsaved): (Vec<_>, Vec<_>) =
            names.into_iter().partition(|name| self.last_values.saved.contains_key(name));
        self.apply(Record::Forgotten(unsaved), None);
        for names in saved.chunks(256) {
            self.append_in_time(&Record::Forgotten(names.into()));
            self.apply(Record::Forgotten(names.into()), None);
        }
    }

    /// Logs the values that the log does not have, for a clean stop. Call it until it says anything but `Soon`.
    pub fn save_last_values(&mut self, now: Time) -> Room {
        let mut unsaved = self.last_values.unsaved.take().unwrap_or_else(|| {
            let mut entries: Vec<_> =
                self.last_values.entries.iter().flat_map(BTreeMap::values).filter(|it| !it.is_saved).collect();
            entries.sort_unstable_by_key(|entry| std::cmp::Reverse(entry.changed_at));
            entries.into_iter().map(|entry| entry.value.clone()).collect()
        });
        let mut room = Room::Ready;
        while let Some(value) = unsaved.last() {
            let Parcel { publisher, message, .. } = value.message.parcel();
            let record = Record::LastValue { publisher, deadline: value.deadline, message };
            room = self.room_for_record(now, &record);
            if room != Room::Ready {
                break;
            }
            self.log_last_value(&record);
            unsaved.pop();
        }
        self.last_values.unsaved = Some(if room == Room::Soon { unsaved } else { Vec::new() });
        room
    }

    /// Appends a [`Record::LastValue`], and leaves the value in memory as it is.
    pub(super) fn log_last_value(&mut self, record: &Record<'_>) {
        let place = self.append(record);
        if let Record::LastValue { message, .. } = record {
            self.move_last_value(message.address(), place);
        }
    }

    /// Makes `place` the live record of an address.
    pub(super) fn move_last_value(&mut self, address: Address<'_>, place: Place) {
        self.log.hold(place);
        if let Some(old) = self.last_values.saved.insert(name_of(address), place) {
            self.log.let_go(old);
        }
    }
}
