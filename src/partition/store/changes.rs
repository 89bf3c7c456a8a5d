//! Turns each change that a partition makes into a record, logs that if it must last, and applies it.

use std::mem;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::backlog::{BacklogKey, REJECTED};
use super::files::{Reads, Sizes, Writes, Written};
use super::producers::Run;
use super::record::{Holder, Kept, Name, Record, name_of};
use super::resident::{self, ResidentMessage, keeps_transient};
use super::state::State;

use super::timeline::Timeline;
use crate::catalog::stream::StreamId;
use crate::catalog::{Change, DurableId};
use crate::log::{BLOCK, DiskError, Log, Place, RECORD_HEAD, Room};
use crate::message::schedule::Schedule;
use crate::message::stored::{Claim, DedupeKey, LastValue, MessageId, PublishResult, Refusal};
use crate::message::{MessageRef, SharedMessage};
use crate::sabotage::Sabotage;
use crate::time::{Reading, Time};

/// The most bytes that a reading of the clocks, or a count of missed messages, takes in the log.
pub(super) const SMALL_RECORD: usize = 32;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// How much memory the bodies of transient messages may take.
    pub resident_bytes: usize,
    /// How long a publisher's own message ID is remembered.
    pub id_window: Duration,
    /// About how many bytes of messages go into one file of a stream.
    pub stream_file_bytes: u64,
}

/// It dereferences to its state, whose public methods change nothing that is stored.
pub struct Store {
    pub log: Log,
    pub timeline: Timeline,
    pub(super) state: State,
    pub(super) reads: Reads,
    pub(super) writes: Writes,
    /// The outcome of the job for the file that is being made, once that has ended.
    pub(super) written: Option<Result<Box<Written>, DiskError>>,
    pub(super) shard: u8,
    pub(super) settings: Settings,
    /// It is below the setting if the memory budget is small.
    resident_limit: usize,
    /// The large messages from the log that some outbox still holds, so that all their consumers share one copy.
    loaded: HashMap<MessageId, SharedMessage>,
    /// These two are kept to save allocations.
    head: Vec<u8>,
    logged: Vec<MessageId>,
}

/// A message that is to be stored.
pub struct Arrival<'a> {
    pub message: &'a MessageRef<'a>,
    pub is_persistent: bool,
    pub claim: Option<Claim>,
    pub key: Option<DedupeKey>,
    pub holders: &'a [Holder],
    /// The scheduled message that is to be removed in the same step.
    pub replaces: Option<MessageId>,
}

impl Deref for Store {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Store {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

/// A queue message goes to one receiver, so it is nobody else's last value. A scheduled one is none until it is due.
#[inline]
fn is_last_value(message: &MessageRef<'_>) -> bool {
    message.choices().is_latest() && !message.choices().is_queue() && Schedule::of(**message).is_none()
}

impl Store {
    /// `boot` counts the starts in this data directory.
    pub fn new(shard: u8, boot: u32, log: Log, settings: Settings) -> Self {
        let (state, resident_limit) = (State::new(shard, boot, settings.id_window), settings.resident_bytes);
        let (timeline, reads, writes, written, loaded, head, logged) = Default::default();
        Self { log, timeline, state, reads, writes, written, shard, settings, resident_limit, loaded, head, logged }
    }

    /// A small disk has small segments, and so has small files too.
    pub fn file_sizes(&self) -> Sizes {
        Sizes(self.settings.stream_file_bytes.min(8 * self.log.segment_size()))
    }

    /// Gives the stream for which a file is being made.
    #[inline]
    pub fn filing_for(&self) -> Option<StreamId> {
        self.writes.making().map(|id| id.stream)
    }

    /// Keeps the caches within a shard's share of the memory budget.
    pub fn limit_memory(&mut self, last_value_bytes: usize, cache_bytes: usize) {
        (self.state.last_values.limit, self.resident_limit) =
            (last_value_bytes, self.settings.resident_bytes.min(cache_bytes / 2));
        self.log.limit_cache(cache_bytes / 2);
        self.reads.limit = self.resident_limit.min(cache_bytes / 4);
    }

    /// The memory that bodies, last values and the streams' indexes take. Each has a limit of its own.
    pub fn cached_bytes(&self) -> usize {
        let bodies = self.log.cached_bytes() + self.backlogs.resident.bytes() + self.reads.bytes();
        bodies + self.last_values.bytes() + self.streams.index_bytes()
    }

    /// Roughly gives the memory that comes and goes with stored messages: the backlogs' index, and the work on a file.
    pub fn index_bytes(&self) -> usize {
        32 * self.backlogs.message_count() + self.filing_for().map_or(0, |_| self.file_sizes().0 as usize)
    }

    /// Logs a record and applies it, if the log has the room now.
    pub fn commit_if_room(&mut self, now: Time, record: &Record<'_>) -> Room {
        let end = record.encode(&mut self.head);
        let room = self.log.room_to_publish(now, RECORD_HEAD + self.head.len() + end.len());
        if room == Room::Ready {
            self.commit(record);
        }
        room
    }

    /// Logs a record and applies it. The caller has made sure of the room.
    #[inline]
    pub fn commit(&mut self, record: &Record<'_>) {
        let place = self.append(record);
        self.state.apply(&mut self.log, record, Some(place));
    }

    /// Applies a record that holds no message, and logs it as soon as the disk has room.
    pub fn commit_in_time(&mut self, record: &Record<'_>) {
        self.append_in_time(record);
        self.apply_unlogged(record);
    }

    /// Applies a record about state that is transient, or that the log has had in another record.
    #[inline]
    pub fn apply_unlogged(&mut self, record: &Record<'_>) {
        self.state.apply(&mut self.log, record, None);
    }

    #[inline]
    pub(super) fn append(&mut self, record: &Record<'_>) -> Place {
        let end = record.encode(&mut self.head);
        self.log.append(&[&self.head, end])
    }

    fn append_in_time(&mut self, record: &Record<'_>) {
        record.encode(&mut self.head);
        self.log.append_in_time(&self.head);
    }

    /// Logs a step of the system's clock, so that the next start can tell it from time that has passed.
    ///
    /// A log that lacks the room takes no messages either, so the record is ahead of any deadline that depends on it.
    #[inline]
    pub fn note_clock(&mut self, reading: Reading) {
        if self.clock.disagrees_with(reading) && self.log.has_bookkeeping_room(SMALL_RECORD) {
            self.commit(&Record::Clock(reading));
        }
    }

    /// Gives the result that a message had when it was first sent, if this is a repeat, and whether its ID is known.
    #[inline]
    pub fn recall(&self, now: Time, claim: Option<&Claim>, key: Option<DedupeKey>) -> Option<(PublishResult, bool)> {
        let by_key = key.and_then(|key| self.keys.recall(now, key)).map(|backlogs| backlogs as u32);
        Some((claim.and_then(|claim| self.producers.recall(claim)).or(by_key.map(Ok))?, by_key.is_some()))
    }

    /// Does the same for a letter, which its source sends again however long it has been stopped.
    pub fn recall_letter(&self, key: DedupeKey) -> Option<PublishResult> {
        self.keys.recall(Time(0), key).map(|backlogs| Ok(backlogs as u32))
    }

    /// Keeps the keys that are known until then, whatever their windows.
    pub fn keep_keys_until(&mut self, time: Time) {
        (self.keys.kept_until, self.stream_keys.kept_until) = (time, time);
    }

    /// Makes a refusal final, also if the message is sent again.
    pub fn refuse(&mut self, claim @ &Claim { producer, floor, .. }: &Claim, refusal: Refusal) {
        self.apply_unlogged(&Record::Outcomes { producer, floor, runs: vec![Run::of(claim, Err(refusal))] });
        self.producers.defer(claim, refusal);
    }

    /// Gives the most room that [`Store::log_refusals`] needs.
    #[inline]
    pub fn size_of_refusals(&self, claim: Option<Claim>) -> usize {
        let unlogged = claim.map_or(0, |claim| self.producers.count_unlogged(claim.producer));
        if unlogged > 0 { BLOCK + Run::BYTES * unlogged } else { 0 }
    }

    /// Logs a producer's refusals since its last stored message, which must be ahead of its next one.
    #[inline]
    pub fn log_refusals(&mut self, claim: Option<Claim>) {
        if let Some(Claim { producer, floor, .. }) = claim.filter(|it| self.producers.count_unlogged(it.producer) > 0) {
            let runs = self.producers.take_unlogged(producer);
            self.commit(&Record::Outcomes { producer, floor, runs });
        }
    }

    /// Gives the number of the message in a stream that had this key within the stream's window.
    pub fn recall_in_stream(&self, now: Time, key: DedupeKey) -> Option<u64> {
        self.stream_keys.recall(now, key)
    }

    /// Does the same for a letter, which its source sends again however long it has been stopped.
    pub fn recall_letter_in_stream(&self, key: DedupeKey) -> Option<u64> {
        self.stream_keys.recall(Time(0), key)
    }

    /// Gives how long the key of a letter, or a publisher's own ID outside a stream, is remembered.
    pub fn id_window(&self) -> Duration {
        self.settings.id_window
    }

    /// Frees one step's worth of the deleted streams' messages, and says whether there were any.
    pub fn free_deleted_streams(&mut self) -> bool {
        self.state.streams.free_deleted(&mut self.log)
    }

    /// Whether [`Store::keep`] may be called.
    #[inline]
    pub fn room_for(&mut self, now: Time, arrival: &Arrival<'_>) -> Room {
        let Arrival { message, is_persistent, claim, holders, .. } = arrival;
        if *is_persistent {
            let refusals = self.size_of_refusals(*claim);
            let last_value = if is_last_value(message) { BLOCK + Kept::size(0, ***message) } else { 0 };
            return self.log.room_to_publish(now, Kept::size(holders.len(), ***message) + refusals + last_value);
        }
        // One transient message always fits in memory, however large it is.
        while !holders.is_empty()
            && self.backlogs.resident.bytes() + message.size() > self.resident_limit
            && let Some((oldest, _)) = self.backlogs.resident.messages().first()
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
        let (backlog, spare) = (&self.backlogs[key], self.resident_limit / 2);
        let size = if has_subscriber && backlog.waiting() == 0 { 0 } else { size };
        self.backlogs.resident.bytes() + size <= self.resident_limit + spare
            && backlog.waiting_bytes() as usize + resident::OVERHEAD * backlog.len() + size <= spare / 4
    }

    /// Puts a message in all its holders' backlogs. Gives its ID, and the position from whose commit on it counts.
    #[inline]
    pub fn keep(&mut self, now: Time, arrival: &Arrival<'_>) -> (MessageId, u64) {
        let &Arrival { message, is_persistent, claim, key, holders, replaces } = arrival;
        let replaces = replaces.filter(|_| !Sabotage::FireWithoutRemoval.is_on() || Schedule::of(**message).is_some());
        let (id, publisher, key) = (self.ids.take(is_persistent), message.publisher, key.map(|key| (key, now)));
        self.timeline.note(now, id);
        let record = Record::Message(Kept { id, publisher, claim, key, replaces, holders, message: **message });
        if !is_persistent {
            // This record does not go to the log, which must still hear of a message that it has.
            let logged = replaces.filter(|&it| self.backlogs.place(it).is_some());
            logged
                .iter()
                .for_each(|&it| self.append_in_time(&Record::Removed(Some(DurableId::SCHEDULED), vec![it].into())));
            self.apply_unlogged(&record);
            if !holders.is_empty() {
                let (mut backlogs, mut deadline) = (SmallVec::new(), None);
                for holder in holders.iter().filter(|holder| keeps_transient(&self.log, holder.durable)) {
                    backlogs.push(self.state.backlogs.open_holder(holder, **message));
                    deadline = holder.deadline;
                }
                self.backlogs.resident.insert(id, ResidentMessage { message: message.share(), deadline, backlogs });
                if self.log.is_replicated() {
                    self.backlogs.resident.note_terms(id, holders);
                }
            }
            return (id, logged.map_or(0, |_| self.log.end()));
        }
        self.log_refusals(claim);
        if is_last_value(message) {
            let deadline = message.choices().ttl().map(|ttl| now + ttl);
            self.commit(&Record::LastValue { publisher, deadline, message: **message });
        }
        self.commit(&record);
        (id, self.log.end())
    }

    /// Logs a transient message with the backlogs that still hold it, if there is room, which frees its memory.
    pub(super) fn move_to_log(&mut self, now: Time, id: MessageId) -> Room {
        let resident = self.backlogs.resident.messages().get(id).expect("the message is resident").clone();
        let message = resident.message.view();
        let holder = |&key: &BacklogKey| {
            let backlog = self.backlogs.get(key)?;
            let (priority, deadline) = self.backlogs.resident.terms_of(id, backlog.durable());
            let (deliveries, due, order_key) = (backlog.deliveries(id)?, backlog.due(id), backlog.order_key(id));
            Some(Holder { durable: backlog.durable(), priority, deadline, deliveries, due, order_key })
        };
        let holders: SmallVec<[Holder; 4]> = resident.backlogs.iter().filter_map(holder).collect();
        let room = self.log.room_to_publish(now, Kept::size(holders.len(), *message));
        if room == Room::Ready {
            let kept = Kept {
                id,
                publisher: message.publisher,
                claim: None,
                key: None,
                replaces: None,
                holders: &holders,
                message: *message,
            };
            self.commit(&Record::Message(kept));
        }
        room
    }

    /// Gives a stored message if it is in memory, and otherwise [`Store::fetch`] must be called.
    ///
    /// `hint` is where the message was when the caller last looked.
    #[inline]
    pub fn load(&self, id: MessageId, hint: Option<Place>) -> Option<MessageRef<'_>> {
        let bytes = match hint.and_then(|place| self.log.record(place)) {
            Some(bytes) => bytes,
            None => match self.backlogs.resident.messages().get(id) {
                Some(resident) => return Some(resident.message.view()),
                None => self.log.record(self.backlogs.place(id)?)?,
            },
        };
        Kept::message_in(bytes)
    }

    /// Loads a large message, so that all who ask for it at about the same time get the same copy.
    pub fn load_shared(&mut self, id: MessageId, hint: Option<Place>) -> Option<SharedMessage> {
        let message = self.loaded.get(&id).cloned().or_else(|| Some(self.load(id, hint)?.share()))?;
        self.loaded.extend(self.state.backlogs.place(id).map(|_| (id, message.clone())));
        Some(message)
    }

    /// Frees the large messages that have been sent.
    pub fn drop_unused(&mut self) {
        self.loaded.retain(|_, message| !message.is_unique());
    }

    pub fn fetch(&mut self, id: MessageId) {
        self.backlogs.place(id).into_iter().for_each(|place| self.log.fetch(place));
    }

    /// Removes messages from a backlog for good. They must all be in it.
    pub fn remove(&mut self, key: BacklogKey, ids: &[MessageId]) {
        let durable = self.backlogs[key].durable();
        self.log_for_logged(key, ids, |store, logged| store.append_in_time(&Record::Removed(durable, logged.into())));
        self.apply_unlogged(&Record::Removed(durable, ids.into()));
    }

    /// Sets how often some of a backlog's messages have been delivered.
    ///
    /// A count may be left out on a full disk, but not a rejection: it may be long before that is a dead letter.
    pub fn set_deliveries(&mut self, key: BacklogKey, count: u32, ids: &[MessageId]) {
        let durable = self.backlogs[key].durable();
        self.log_for_logged(key, ids, |store, logged| {
            let record = Record::Counted(durable, count, logged.into());
            if count == REJECTED { store.append_in_time(&record) } else { store.append_if_room(&record, logged) }
        });
        self.apply_unlogged(&Record::Counted(durable, count, ids.into()));
    }

    /// Has some of a backlog's waiting messages wait until a time. As with a count, a full disk may leave that out.
    pub fn delay(&mut self, key: BacklogKey, until: Time, ids: &[MessageId]) {
        let durable = self.backlogs[key].durable();
        self.log_for_logged(key, if Sabotage::BackOffWithoutRecord.is_on() { &[] } else { ids }, |store, logged| {
            store.append_if_room(&Record::Delayed(durable, until, logged.into()), logged)
        });
        self.apply_unlogged(&Record::Delayed(durable, until, ids.into()));
    }

    /// Logs a record about these messages, unless the disk is full. Retries in a loop must not hold up acknowledgements.
    fn append_if_room(&mut self, record: &Record<'_>, ids: &[MessageId]) {
        if !self.log.is_short_of_space() {
            self.append_in_time(record);
        } else if self.log.has_bookkeeping_room(SMALL_RECORD + size_of_val(ids)) {
            self.append(record);
        }
    }

    /// Calls `log` with those of the messages that the log has, if there are any.
    fn log_for_logged(&mut self, key: BacklogKey, ids: &[MessageId], log: impl FnOnce(&mut Self, &[MessageId])) {
        let mut logged = mem::take(&mut self.logged);
        logged.clear();
        logged.extend(ids.iter().filter(|&&id| self.backlogs.is_logged(&self.log, key, id)));
        if !logged.is_empty() {
            log(self, &logged);
        }
        self.logged = logged;
    }

    /// Deletes the backlog that this partition keeps under an ID. Free its messages with [`Store::free_deleted`].
    pub fn delete(&mut self, id: DurableId) {
        // No recovery needs the record for a transient queue, but the other copies of a log do, since they live on.
        let is_logged = (id.number().is_some() || self.log.is_replicated())
            && self.backlogs.of_id(id).is_some_and(|key| !self.backlogs[key].is_empty());
        let record = Record::Catalog(Change::Deleted(id));
        if is_logged { self.commit_in_time(&record) } else { self.apply_unlogged(&record) }
    }

    /// Frees messages of a backlog that has been deleted.
    pub fn free_deleted(&mut self, key: BacklogKey, ids: &[MessageId]) {
        assert!(self.backlogs[key].is_deleted(), "only a record may remove messages");
        ids.iter().for_each(|&id| self.state.backlogs.remove(&mut self.log, key, id));
    }

    /// Sets how many messages a durable has missed. The log gets the count when it has doubled, or is 0 again.
    pub fn set_missed(&mut self, now: Time, id: DurableId, count: u64) {
        let is_logged = (count == 0 || count.is_power_of_two()) && self.room_for_counts(now, 1) == Room::Ready;
        let record = Record::Missed(id, count);
        if is_logged { self.commit(&record) } else { self.apply_unlogged(&record) }
    }

    /// A count is left out rather than owed to the log, since that would hold up acknowledgements on a full disk.
    pub(super) fn room_for_counts(&mut self, now: Time, counts: usize) -> Room {
        let size = counts * SMALL_RECORD;
        if self.log.has_bookkeeping_room(size) { Room::Ready } else { self.log.room_to_publish(now, size) }
    }

    /// Shows a forwarded message as its address's last value. Gives the value that it replaces, with that one's version.
    #[inline]
    pub fn show_last_value(&mut self, now: Time, message: &MessageRef<'_>) -> Option<(LastValue, u64)> {
        let (choices, values) = (message.choices(), &mut self.state.last_values);
        let is_saved = choices.is_persistent() && values.saved.contains_key(&name_of(message.address()));
        let old = values.set(LastValue::new(message.share(), choices.ttl().map(|ttl| now + ttl)), is_saved)?;
        Some((old.value, old.version))
    }

    /// Deletes one last value that has expired or is beyond the limit, if there is one. Says whether it was current.
    #[inline]
    pub fn evict_last_value(&mut self, now: Time) -> Option<bool> {
        let (name, is_current) = self.last_values.next_to_evict(now)?;
        self.forget(vec![name]);
        Some(is_current)
    }

    /// Deletes the last values of these addresses.
    pub fn forget(&mut self, names: Vec<Name>) {
        let (saved, unsaved): (Vec<_>, _) = names
            .into_iter()
            .partition(|name| self.last_values.saved.contains_key(name) && !Sabotage::ForgetWithoutRecord.is_on());
        saved.chunks(256).for_each(|names| self.commit_in_time(&Record::Forgotten(names.into())));
        self.apply_unlogged(&Record::Forgotten(unsaved));
    }
}
