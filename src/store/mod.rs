//! All that one shard keeps for later: its backlogs, its last values, what it remembers of producers, and the catalog.
//!
//! Every change that must last is a [`Record`]. [`Store::apply`] carries it out, both live and in recovery.

mod apply;
mod backlog;
mod bodies;
mod catalog;
mod clock;
mod definition;
mod id;
mod id_map;
mod keys;
mod last_values;
mod missed;
mod producers;
mod reclaim;
mod record;
mod resident;
mod setting;
mod timeline;
mod topology;
mod untold;

use std::collections::BTreeMap;
use std::ops::Bound;
use std::time::Duration;

pub use backlog::{Backlog, BacklogKey, Cause, Out, Purpose, REJECTED};
use bodies::Body;
pub use catalog::{Catalog, Durable, DurableId, DurableName};
pub use definition::{Binding, Definition, Destination, Exchange, ExchangeKind, Queue, Resource};
use foldhash::HashMap;
use id::Ids;
pub use id::MessageId;
use id_map::IdMap;
pub use keys::Key;
use keys::Keys;
pub use last_values::LastValue;
use last_values::LastValues;
pub use producers::{Claim, Outcome, Refusal};
use producers::{Producers, Run};
use reclaim::Reclaimer;
pub use record::{Holder, Kept, Record};
use resident::Resident;
#[doc(inline)]
pub use setting::{Setting, SettingName};
use slab::Slab;
use timeline::Timeline;
pub use topology::Topology;
pub use untold::{LossCounts, Untold};

use crate::log::{self, BLOCK, Log, Manifest, Place, RECORD_HEAD, Room};
use crate::message::Parcel;
use crate::time::{Reading, Time};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// How much memory the bodies of transient messages may take.
    pub resident_bytes: usize,
    pub last_value_bytes: usize,
    /// How long a publisher's own message ID is remembered.
    pub id_window: Duration,
}

pub struct Store {
    pub log: Log,
    pub catalog: Catalog,
    pub backlogs: Slab<Backlog>,
    pub last_values: LastValues,
    pub timeline: Timeline,
    /// At the start, what the last run has handed over. At the stop, what is still to be logged for the next.
    pub untold: Vec<Untold>,
    /// The latest in this shard's log.
    pub clock: Reading,
    /// Tells clients whether this is the data that they knew.
    pub directory_id: u64,
    shard: u8,
    boot: u32,
    settings: Settings,
    ids: Ids,
    bodies: IdMap<Body>,
    resident: Resident,
    /// The setting for resident messages, or less if the memory budget is small.
    resident_limit: usize,
    durables: HashMap<DurableId, BacklogKey>,
    /// By subject.
    queues: BTreeMap<Box<[u8]>, BacklogKey>,
    queue_weight: usize,
    /// How many transient messages each durable or feed has had no room for, since a subscriber was last told.
    missed: HashMap<DurableId, u64>,
    has_saved_missed: bool,
    producers: Producers,
    keys: Keys,
    reclaimer: Reclaimer,
    /// Scratch space: the start of a record.
    head: Vec<u8>,
}

/// A message that is to be kept.
pub struct Arrival<'a> {
    pub parcel: &'a Parcel<'a>,
    pub is_persistent: bool,
    pub claim: Option<Claim>,
    pub key: Option<Key>,
    pub holders: &'a [Holder],
}

/// The limit on queues bounds their memory, so one with a long NATS subject counts for several.
fn weight_of_queue(subject: &[u8]) -> usize {
    1 + subject.len() / 256
}

/// A queue message goes to one receiver, so it is nobody else's last value.
#[inline]
fn is_last_value(parcel: &Parcel<'_>) -> bool {
    parcel.message.choices().is_latest() && !parcel.message.choices().is_queue()
}

impl Store {
    /// The shard that logs the catalog.
    pub const CATALOG_SHARD: u8 = 0;

    /// `boot` counts the starts in this data directory.
    pub fn new(shard: u8, boot: u32, log: Log, settings: Settings) -> Self {
        Self {
            catalog: Catalog::default(),
            backlogs: Slab::new(),
            last_values: LastValues::default(),
            timeline: Timeline::default(),
            clock: Reading::default(),
            untold: Vec::new(),
            directory_id: 0,
            shard,
            boot,
            settings,
            ids: Ids::new(shard, boot, 0),
            bodies: IdMap::default(),
            resident: Resident::default(),
            resident_limit: settings.resident_bytes,
            durables: HashMap::default(),
            queues: BTreeMap::new(),
            queue_weight: 0,
            missed: HashMap::default(),
            has_saved_missed: false,
            producers: Producers::default(),
            keys: Keys::new(settings.id_window),
            reclaimer: Reclaimer::new(log.start()),
            head: Vec::new(),
            log,
        }
    }

    /// A store whose log's jobs are never run.
    pub fn without_disk(shard: u8) -> Self {
        let log = Log::new("", shard.into(), Manifest::EMPTY, log::Settings { sync_interval: None, cache_bytes: 0 });
        Self::new(
            shard,
            1,
            log,
            Settings { resident_bytes: usize::MAX / 2, last_value_bytes: 0, id_window: Duration::ZERO },
        )
    }

    /// Keeps the caches within a shard's share of the memory budget.
    pub fn limit_memory(&mut self, last_value_bytes: usize, cache_bytes: usize) {
        self.settings.last_value_bytes = last_value_bytes;
        self.resident_limit = self.settings.resident_bytes.min(cache_bytes / 2);
        self.log.limit_cache(cache_bytes / 2);
        if self.last_values.bytes > last_value_bytes {
            self.evict_last_values(Time::default());
        }
    }

    /// The memory that bodies and last values take. Each has a limit of its own.
    pub fn cached_bytes(&self) -> usize {
        self.log.cached_bytes() + self.resident.bytes + self.last_values.bytes
    }

    /// How many messages are kept.
    pub fn len(&self) -> usize {
        self.bodies.len()
    }

    pub fn is_empty(&self) -> bool {
        self.bodies.is_empty()
    }

    #[inline]
    pub fn durable(&self, id: DurableId) -> Option<BacklogKey> {
        self.durables.get(&id).copied()
    }

    #[inline]
    pub fn open_durable(&mut self, id: DurableId) -> BacklogKey {
        let open = || BacklogKey(self.backlogs.insert(Backlog::new(Purpose::Durable(id))) as u32);
        *self.durables.entry(id).or_insert_with(open)
    }

    #[inline]
    pub fn queue(&self, subject: &[u8]) -> Option<BacklogKey> {
        self.queues.get(subject).copied()
    }

    #[inline]
    pub fn open_queue(&mut self, subject: &[u8]) -> BacklogKey {
        self.queue(subject).unwrap_or_else(|| {
            let key = BacklogKey(self.backlogs.insert(Backlog::new(Purpose::Queue(subject.into()))) as u32);
            self.queues.insert(subject.into(), key);
            self.queue_weight += weight_of_queue(subject);
            key
        })
    }

    pub fn queue_count(&self) -> usize {
        self.queues.len()
    }

    /// What the subjects' queues count for against their limit.
    pub fn queue_weight(&self) -> usize {
        self.queue_weight
    }

    /// The queues whose subjects start with these bytes.
    pub fn queues_from(&self, start: &[u8]) -> impl Iterator<Item = (&[u8], BacklogKey)> {
        let queues = self.queues.range::<[u8], _>((Bound::Included(start), Bound::Unbounded));
        queues.map(|(subject, &key)| (&subject[..], key)).take_while(move |(subject, _)| subject.starts_with(start))
    }

    /// Forgets a backlog and all its messages, without a record.
    pub fn discard(&mut self, key: BacklogKey) {
        let backlog = self.backlogs.remove(key.index());
        backlog.ids().for_each(|id| self.let_go(id));
        match &backlog.purpose {
            Purpose::Queue(subject) => {
                self.queue_weight -= weight_of_queue(subject);
                self.queues.remove(subject)
            }
            Purpose::Durable(id) => self.durables.remove(id),
        };
    }

    /// Forgets the empty backlogs that recovery has left, and those of deleted durables.
    pub fn discard_unneeded(&mut self) {
        let is_unneeded =
            |backlog: &Backlog| backlog.is_empty() || backlog.durable().is_some_and(|id| !self.catalog.has(id));
        let keys: Vec<_> =
            self.backlogs.iter().filter(|(_, backlog)| is_unneeded(backlog)).map(|(key, _)| key).collect();
        keys.into_iter().for_each(|key| self.discard(BacklogKey(key as u32)));
        self.missed.retain(|&id, _| self.catalog.has(id));
    }

    /// Gives the next message in line to a taker: its ID, its place, its payload's length and which delivery it is.
    #[inline]
    pub fn assign_next(
        &mut self,
        key: BacklogKey,
        taker: u32,
        only_transient: bool,
    ) -> Option<(MessageId, Option<Place>, u32, u32)> {
        let backlog = &mut self.backlogs[key.index()];
        let id = if only_transient { backlog.next_transient() } else { backlog.next() }?;
        let body = self.bodies.get(id).expect("a waiting message has a body");
        Some((id, body.place(), body.len, backlog.take(id, body.len, taker)?))
    }

    /// Takes a message out of line for good, if it is waiting.
    pub fn condemn(&mut self, key: BacklogKey, id: MessageId, cause: Cause) {
        if let Some(body) = self.bodies.get(id) {
            self.backlogs[key.index()].condemn(id, body.len, cause);
        }
    }

    /// Condemns waiting messages, and logs that: it may be long before they are dead letters.
    pub fn reject(&mut self, key: BacklogKey, ids: &[MessageId]) {
        let backlog = &self.backlogs[key.index()];
        let logged: Vec<_> =
            ids.iter().copied().filter(|&id| self.is_logged(key, id) && backlog.deliveries(id).is_some()).collect();
        if !logged.is_empty() {
            self.append_in_time(&Record::Counted(backlog.durable(), REJECTED, logged.into()));
        }
        ids.iter().for_each(|&id| self.condemn(key, id, Cause::Rejected));
    }

    /// What became of a message when it was first sent, if this is a repeat.
    #[inline]
    pub fn recall(&self, now: Time, claim: Option<&Claim>, key: Option<Key>) -> Option<Outcome> {
        claim.and_then(|claim| self.producers.recall(claim)).or_else(|| self.keys.recall(now, key?).map(Ok))
    }

    /// Makes a refusal final, also if the message is sent again.
    pub fn refuse(&mut self, claim: &Claim, refusal: Refusal) {
        self.producers.note(claim, Err(refusal));
    }

    /// Whether [`Store::keep`] may be called.
    #[inline]
    pub fn room_for(&mut self, now: Time, arrival: &Arrival<'_>) -> Room {
        let Arrival { parcel, claim, holders, .. } = arrival;
        if arrival.is_persistent {
            let unlogged = claim.map_or(0, |claim| self.producers.count_unlogged(claim.producer));
            let refusals = if unlogged > 0 { BLOCK + Run::BYTES * unlogged } else { 0 };
            let last_value = if is_last_value(parcel) { BLOCK + Kept::size(0, parcel.message) } else { 0 };
            self.log.room_to_publish(now, Kept::size(holders.len(), parcel.message) + refusals + last_value)
        } else if holders.is_empty() {
            Room::Ready
        } else {
            self.make_resident_room(now, parcel.size())
        }
    }

    /// Puts a message in all its holders' backlogs. A persistent one is safe once the log's end is committed.
    #[inline]
    pub fn keep(&mut self, now: Time, arrival: &Arrival<'_>) -> MessageId {
        let Arrival { parcel, is_persistent, claim, key, holders } = *arrival;
        let id = self.ids.take(is_persistent);
        self.timeline.note(now, id);
        let kept = Kept {
            id,
            publisher: parcel.publisher,
            claim,
            key: key.map(|key| (key, now)),
            holders,
            message: parcel.message,
        };
        if !id.is_persistent() {
            if !holders.is_empty() {
                self.make_resident(id, parcel, holders);
            }
            self.apply(Record::Message(kept), None);
            return id;
        }
        if let Some(Claim { producer, floor, .. }) = claim {
            let runs = self.producers.take_unlogged(producer);
            if !runs.is_empty() {
                self.append(&Record::Outcomes { producer, floor, runs });
            }
        }
        if is_last_value(parcel) {
            let deadline = parcel.message.choices().ttl().map(|ttl| now + ttl);
            self.log_last_value(&Record::LastValue { publisher: parcel.publisher, deadline, message: parcel.message });
        }
        self.commit(Record::Message(kept));
        id
    }

    /// Whether [`Store::commit`] may be called.
    pub fn room_for_record(&mut self, now: Time, record: &Record<'_>) -> Room {
        let end = record.encode(&mut self.head);
        self.log.room_to_publish(now, RECORD_HEAD + self.head.len() + end.len())
    }

    /// Logs a record and carries it out. The caller has made sure of the room.
    #[inline]
    pub fn commit(&mut self, record: Record<'_>) {
        let place = self.append(&record);
        self.apply(record, Some(place));
    }

    /// Logs that these messages, which [`Store::remove`] has taken from a backlog, are gone.
    pub fn log_removed(&mut self, durable: Option<DurableId>, ids: &[MessageId]) {
        if !ids.is_empty() {
            self.append_in_time(&Record::Removed(durable, ids.into()));
        }
    }

    /// Logs how often these messages have been delivered. On a full disk a count may be left out.
    pub fn log_counted(&mut self, durable: Option<DurableId>, deliveries: u32, ids: &[MessageId]) {
        if !ids.is_empty() && self.log.has_bookkeeping_room(32 + size_of_val(ids)) {
            self.append(&Record::Counted(durable, deliveries, ids.into()));
        }
    }

    /// Logs that a stored definition is gone.
    pub fn log_undefined(&mut self, definition: Definition) {
        self.append_in_time(&Record::Undefined(definition));
    }

    /// Like [`Store::commit`] for a record that adds nothing to keep, and so need not wait for room on the disk.
    pub fn commit_in_time(&mut self, record: Record<'_>) {
        self.append_in_time(&record);
        self.apply(record, None);
    }

    /// Every message that has been kept so far has this ID or a lower one.
    pub fn newest_id(&self) -> MessageId {
        self.ids.newest()
    }

    pub fn boot(&self) -> u32 {
        self.boot
    }

    /// Deletes the messages that this shard keeps under an ID, and the durable if it is one's.
    pub fn delete(&mut self, id: DurableId) {
        let has_records = |key: BacklogKey| self.backlogs[key.index()].ids().any(|id| self.is_logged(key, id));
        let is_cataloged = self.shard == Self::CATALOG_SHARD && self.catalog.get(id).is_some();
        if is_cataloged || self.durable(id).is_some_and(has_records) {
            self.append_in_time(&Record::Deleted(id));
        }
        self.apply(Record::Deleted(id), None);
    }

    #[inline]
    fn append(&mut self, record: &Record<'_>) -> Place {
        let end = record.encode(&mut self.head);
        self.log.append(&[&self.head, end])
    }

    fn append_in_time(&mut self, record: &Record<'_>) {
        record.encode(&mut self.head);
        self.log.append_in_time(&self.head);
    }
}
