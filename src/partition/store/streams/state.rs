//! A partition's streams and their consumers as they are stored, and what each record does to them.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Bound::{self, Excluded, Unbounded};
use std::sync::Arc;

use super::file::{FileId, StreamFile};
use super::keyed::Keyed;
use super::messages::Messages;
use super::record::{Cursor, Delivered, Head, StreamRecord};
use crate::catalog::stream::{StreamConsumer, StreamId};
use crate::context::budget::STEP;
use crate::log::{Log, Place};
use crate::message::SequenceMap;
use crate::time::Time;

/// The most that a stream's head, or a consumer, takes in a checkpoint beside its lists and its settings.
const FIXED_BYTES: usize = 160;
/// The most that a message's delay takes in a record.
const DELAY_BYTES: usize = 18;

#[derive(Default)]
pub struct StoredStreams {
    all: BTreeMap<StreamId, StoredStream>,
    /// The messages of deleted streams, which are freed in steps.
    deleted: Vec<Messages>,
    /// The files that have left their streams, and are yet to be deleted from the disk.
    pub(in crate::partition::store) dropped: Vec<FileId>,
    /// The most that all the consumers take in a checkpoint.
    consumer_bytes: usize,
    consumer_count: usize,
    held_count: usize,
    schedule_count: usize,
    index_bytes: usize,
}

#[derive(Default)]
pub struct StoredStream {
    pub messages: Messages,
    pub head: Head,
    pub consumers: BTreeMap<u64, StoredConsumer>,
    /// The first and the last number of an atomic batch whose last message has not been applied.
    pub open_batch: Option<(u64, u64)>,
}

pub struct StoredConsumer {
    pub definition: Arc<StreamConsumer>,
    /// Among the messages up to this one, it takes only the last of each subject.
    pub latest_through: u64,
    pub cursor: Cursor,
    pub unacked: SequenceMap<Delivered>,
    /// How many of those have been delivered more than once.
    pub redelivered: usize,
    /// When those come again that wait after a failed delivery. An entry stays until the next delivery.
    pub delays: SequenceMap<Time>,
    pub keyed: Keyed,
    definition_bytes: usize,
}

/// Says what a checkpoint writes next. Whatever it names may be gone by then.
pub struct CheckpointAt(Bound<StreamId>, Stage);

#[derive(Clone, Copy)]
enum Stage {
    Head,
    /// The files that have messages from this number on.
    Files(u64),
    /// The schedules from this number on.
    Schedules(u64),
    /// The consumers from this one on, and its unacknowledged messages from this one on if it has been written itself.
    Consumers(u64, Option<u64>),
    /// The order keys of this consumer, from this message on. They follow its unacknowledged messages, since those that
    /// are not among them count as held.
    Keys(u64, u64),
    /// The delays of this consumer, from this message on.
    Delays(u64, u64),
}

impl Default for CheckpointAt {
    fn default() -> Self {
        Self(Unbounded, Stage::Head)
    }
}

impl StoredStreams {
    #[inline]
    pub fn get(&self, id: StreamId) -> Option<&StoredStream> {
        self.all.get(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (StreamId, &StoredStream)> {
        self.all.iter().map(|(&id, stream)| (id, stream))
    }

    pub fn files(&self) -> impl Iterator<Item = &StreamFile> {
        self.all.values().flat_map(|stream| stream.messages.files().iter())
    }

    pub fn file(&self, id: FileId) -> Option<&StreamFile> {
        self.get(id.stream)?.messages.files().get(id)
    }

    /// Changes what a stream's index holds of its files' summaries and parts, which no record has.
    pub(in crate::partition::store) fn update<T>(
        &mut self,
        id: StreamId,
        change: impl FnOnce(&mut Messages) -> T,
    ) -> Option<T> {
        let messages = &mut self.all.get_mut(&id)?.messages;
        let (others, result) = (self.index_bytes - messages.index_bytes(), change(messages));
        self.index_bytes = others + messages.index_bytes();
        Some(result)
    }

    pub fn consumer_count(&self) -> usize {
        self.consumer_count
    }

    /// How many messages all the consumers hold behind others with the same order key.
    pub fn held_count(&self) -> usize {
        self.held_count
    }

    pub fn schedule_count(&self) -> usize {
        self.schedule_count
    }

    /// Estimates the memory that the indexes of all the streams take.
    #[inline]
    pub fn index_bytes(&self) -> usize {
        self.index_bytes
    }

    /// The most that the streams take in a checkpoint.
    pub fn size(&self) -> usize {
        let size = |StoredStream { messages, head, .. }: &StoredStream| {
            let lists = messages.files().checkpoint_bytes() + messages.schedules().checkpoint_bytes();
            FIXED_BYTES + 20 * head.origins.len() + lists
        };
        self.consumer_bytes + self.all.values().map(size).sum::<usize>()
    }

    /// Carries out a record. It may be about a message or a consumer that is gone, or whose own record comes later.
    #[inline]
    pub(in crate::partition::store) fn apply(
        &mut self,
        log: &mut Log,
        id: StreamId,
        record: &StreamRecord<'_>,
        place: Option<Place>,
    ) {
        let stream = self.all.entry(id).or_default();
        let others = self.index_bytes - stream.messages.index_bytes();
        self.schedule_count -= stream.messages.schedules().count();
        match record {
            StreamRecord::Appended(new) => {
                stream.messages.add(log, new, place.expect("a stream's message is applied where it is logged"));
                (stream.head.last, stream.head.last_time) =
                    (stream.head.last.max(new.sequence), stream.head.last_time.max(new.time));
                new.origin.into_iter().for_each(|origin| stream.head.advance(origin));
                if let Some(last) = new.batch_end {
                    let (first, _) = stream.open_batch.unwrap_or((new.sequence, last));
                    stream.open_batch = (new.sequence < last).then_some((first, last));
                }
            }
            // Nothing is removed in the middle of a batch, so one that loses messages has been cut off and taken back.
            StreamRecord::Removed(sequences) => {
                stream.messages.remove(log, sequences, &mut self.dropped);
                stream.open_batch.take_if(|(first, _)| sequences.last().is_some_and(|last| last >= first));
            }
            &StreamRecord::Filed { first, version, ref offsets } => {
                stream.messages.file(log, FileId { stream: id, first, version }, offsets, &mut self.dropped);
                stream.head.last = stream.head.last.max(stream.messages.files().last());
            }
            &StreamRecord::FileRemoved(first) => stream.messages.remove_file(first, &mut self.dropped),
            StreamRecord::Scheduled(all) => {
                all.iter()
                    .for_each(|(sequence, time, user)| stream.messages.schedules.set(*sequence, *time, user.clone()));
            }
            &StreamRecord::Unscheduled(sequence) => stream.messages.schedules.remove(sequence),
            StreamRecord::Head(new) => {
                let head = &mut stream.head;
                (head.last, head.last_time) = (head.last.max(new.last), head.last_time.max(new.last_time));
                head.gap = if new.gap.messages > head.gap.messages { new.gap } else { head.gap };
                new.origins.iter().for_each(|&origin| head.advance(origin));
            }
            StreamRecord::Deleted => {
                let StoredStream { messages, consumers, .. } = self.all.remove(&id).unwrap_or_default();
                self.consumer_bytes -= consumers.values().map(StoredConsumer::size).sum::<usize>();
                self.consumer_count -= consumers.len();
                self.held_count -= consumers.values().map(|it| it.keyed.held().len()).sum::<usize>();
                self.dropped.extend(messages.files().iter().map(|file| file.id));
                self.deleted.push(messages);
                self.index_bytes = others;
                return;
            }
            &(StreamRecord::Consumer { id, .. }
            | StreamRecord::ConsumerDeleted(id)
            | StreamRecord::Delivered(id, ..)
            | StreamRecord::Keyed { id, .. }
            | StreamRecord::Delayed(id, _)
            | StreamRecord::Reset(id, _)
            | StreamRecord::Acknowledged(id, _)) => {
                let sizes = |stream: &StoredStream| {
                    stream.consumers.get(&id).map_or((0, 0), |it| (it.size(), it.keyed.held().len()))
                };
                let (count, (bytes, held)) = (stream.consumers.len(), sizes(stream));
                stream.apply_to_consumer(id, record);
                let (new_bytes, new_held) = sizes(stream);
                self.held_count = self.held_count + new_held - held;
                self.consumer_count = self.consumer_count + stream.consumers.len() - count;
                self.consumer_bytes = self.consumer_bytes + new_bytes - bytes;
            }
        }
        self.schedule_count += stream.messages.schedules().count();
        self.index_bytes = others + stream.messages.index_bytes();
    }

    /// Frees one step's worth of the deleted streams' messages, and says whether there were any.
    pub(in crate::partition::store) fn free_deleted(&mut self, log: &mut Log) -> bool {
        let has_any = !self.deleted.is_empty();
        self.deleted.pop_if(|messages| !messages.free_some(log));
        has_any
    }

    /// Gives the next record of a checkpoint, and moves on.
    pub(in crate::partition::store) fn next_in_checkpoint(
        &self,
        at: &mut CheckpointAt,
    ) -> Option<(StreamId, StreamRecord<'static>)> {
        loop {
            let (&id, stream) = self.all.range((at.0, Unbounded)).next()?;
            let stage = if at.0 == Bound::Included(id) { at.1 } else { Stage::Head };
            let (next, record) = stream.next_in_checkpoint(stage);
            *at = next.map_or(CheckpointAt(Excluded(id), Stage::Head), |next| CheckpointAt(Bound::Included(id), next));
            if let Some(record) = record {
                return Some((id, record));
            }
        }
    }
}

impl Head {
    fn advance(&mut self, (key, next): (u64, u64)) {
        match self.origins.binary_search_by_key(&key, |&(key, _)| key) {
            Ok(index) => self.origins[index].1 = self.origins[index].1.max(next),
            Err(index) => self.origins.insert(index, (key, next)),
        }
    }
}

impl StoredStream {
    /// Gives the number of its first message. That of an empty stream is after its last, unless it never had one.
    pub fn first(&self) -> u64 {
        self.messages.first_from(0).unwrap_or(self.head.last + u64::from(self.head.last > 0))
    }

    /// Gives the stage that follows, unless the stream has been written whole, and the record of this stage if it has one.
    fn next_in_checkpoint(&self, stage: Stage) -> (Option<Stage>, Option<StreamRecord<'static>>) {
        let logged = |id: u64| self.consumers.get(&id).filter(|it| it.is_logged());
        match stage {
            Stage::Head => (Some(Stage::Files(0)), Some(StreamRecord::Head(self.head.clone()))),
            Stage::Files(from) => {
                let Some(file) = self.messages.files().from(from).find(|file| file.id.first >= from) else {
                    return (Some(Stage::Schedules(0)), None);
                };
                let (FileId { first, version, .. }, offsets) = (file.id, Cow::Owned(file.live().clone()));
                (Some(Stage::Files(first + 1)), Some(StreamRecord::Filed { first, version, offsets }))
            }
            Stage::Schedules(from) => {
                let some = self.messages.schedules().iter_from(from).take(STEP / 4);
                let some = Vec::from_iter(some.map(|(sequence, time, user)| (sequence, time, user.clone())));
                match some.last().map(|it| it.0) {
                    Some(last) => (Some(Stage::Schedules(last + 1)), Some(StreamRecord::Scheduled(some))),
                    None => (Some(Stage::Consumers(0, None)), None),
                }
            }
            Stage::Consumers(first, unacked_from) => {
                let Some((&number, consumer)) = self.consumers.range(first..).find(|(_, it)| it.is_logged()) else {
                    return (None, None);
                };
                let Some(from) = unacked_from.filter(|_| number == first) else {
                    return (
                        Some(Stage::Consumers(number, Some(0))),
                        Some(consumer.record(number, consumer.definition.clone())),
                    );
                };
                let some = Vec::from_iter(consumer.unacked.iter_from(from).map(|(at, &it)| (at, it)).take(STEP));
                let next = some.get(STEP - 1).map(|(last, _)| Stage::Consumers(number, Some(last + 1)));
                (
                    next.or(Some(Stage::Keys(number, 0))),
                    Some(StreamRecord::Delivered(number, consumer.cursor, some.into())),
                )
            }
            Stage::Keys(id, from) => match logged(id).and_then(|it| it.keys_record(id, from)) {
                Some((record, next)) => (Some(Stage::Keys(id, next)), Some(record)),
                None => (Some(Stage::Delays(id, 0)), None),
            },
            Stage::Delays(id, from) => match logged(id).and_then(|it| it.delays_record(id, from)) {
                Some((record, next)) => (Some(Stage::Delays(id, next)), Some(record)),
                None => (Some(Stage::Consumers(id + 1, None)), None),
            },
        }
    }

    fn apply_to_consumer(&mut self, id: u64, record: &StreamRecord<'_>) {
        match (record, self.consumers.get_mut(&id)) {
            (StreamRecord::Consumer { definition, .. }, Some(consumer)) => {
                (consumer.definition, consumer.definition_bytes) = (definition.clone(), json_bytes(definition));
            }
            (&StreamRecord::Consumer { ref definition, latest_through, cursor, .. }, None) => {
                let (definition_bytes, definition) = (json_bytes(definition), definition.clone());
                let (unacked, redelivered, delays, keyed) = Default::default();
                let new = StoredConsumer {
                    definition,
                    latest_through,
                    cursor,
                    unacked,
                    redelivered,
                    delays,
                    keyed,
                    definition_bytes,
                };
                self.consumers.insert(id, new);
            }
            (StreamRecord::ConsumerDeleted(_), _) => _ = self.consumers.remove(&id),
            (StreamRecord::Delivered(_, cursor, unacked), Some(consumer)) => consumer.advance(*cursor, unacked),
            (StreamRecord::Keyed { cursor, keys, unacked, .. }, Some(consumer)) => {
                consumer.advance(*cursor, unacked);
                for &(sequence, key) in keys.iter() {
                    consumer.keyed.add(sequence, key, !consumer.unacked.contains(sequence));
                }
            }
            (StreamRecord::Delayed(_, delays), Some(consumer)) => {
                for &(sequence, until) in delays.iter() {
                    if consumer.unacked.contains(sequence) {
                        consumer.delays.insert(sequence, until);
                    }
                }
            }
            (&StreamRecord::Reset(_, stream_sequence), Some(consumer)) => {
                (consumer.unacked, consumer.redelivered, consumer.delays, consumer.keyed) = Default::default();
                consumer.cursor = Cursor { stream_sequence, ..Cursor::default() };
            }
            (StreamRecord::Acknowledged(_, sequences), Some(consumer)) => {
                for &sequence in sequences.iter() {
                    consumer.redelivered -= is_redelivered(consumer.unacked.remove(sequence));
                    consumer.delays.remove(sequence);
                    consumer.keyed.remove(sequence);
                }
            }
            _ => {}
        }
    }
}

#[inline]
fn is_redelivered(delivered: Option<Delivered>) -> usize {
    delivered.is_some_and(|it| it.deliveries > 1).into()
}

fn json_bytes(definition: &StreamConsumer) -> usize {
    serde_json::to_vec(definition).expect("a consumer is JSON").len()
}

impl StoredConsumer {
    /// Whether it outlasts a restart.
    #[inline]
    pub fn is_logged(&self) -> bool {
        !self.definition.config.mem_storage
    }

    /// Gives the record that sets its settings to `definition`.
    pub fn record(&self, id: u64, definition: Arc<StreamConsumer>) -> StreamRecord<'static> {
        StreamRecord::Consumer { id, definition, latest_through: self.latest_through, cursor: self.cursor }
    }

    /// Gives the record of a step's worth of its order keys from the message `first` on, and where to go on.
    pub fn keys_record(&self, id: u64, first: u64) -> Option<(StreamRecord<'static>, u64)> {
        let keys = Vec::from_iter(self.keyed.iter_from(first).take(STEP));
        let next = keys.last()?.0 + 1;
        Some((StreamRecord::Keyed { id, cursor: self.cursor, keys: keys.into(), unacked: Vec::new().into() }, next))
    }

    /// Does the same for its delays.
    pub fn delays_record(&self, id: u64, first: u64) -> Option<(StreamRecord<'static>, u64)> {
        let delays = Vec::from_iter(self.delays.iter_from(first).map(|(at, &until)| (at, until)).take(STEP));
        let next = delays.last()?.0 + 1;
        Some((StreamRecord::Delayed(id, delays.into()), next))
    }

    /// Whether it still needs a message that its cursor has passed, because that is unacknowledged or held.
    #[inline]
    pub fn still_needs(&self, sequence: u64) -> bool {
        self.unacked.contains(sequence) || self.keyed.held().contains(sequence)
    }

    /// Gives those of such messages that are from `first` to `last`, in rising order.
    pub fn still_needed(&self, first: u64, last: u64) -> Vec<u64> {
        let mut all = Vec::from_iter(self.unacked.keys_from(first).take_while(|&it| it <= last));
        all.extend(self.keyed.held().keys_from(first).take_while(|&it| it <= last));
        all.sort();
        all
    }

    #[inline]
    fn advance(&mut self, cursor: Cursor, unacked: &[(u64, Delivered)]) {
        self.cursor = cursor;
        for &(sequence, new) in unacked {
            let old = self.unacked.insert(sequence, new);
            self.redelivered = self.redelivered + usize::from(new.deliveries > 1) - is_redelivered(old);
            match old {
                None => self.keyed.release(sequence),
                Some(old) if old != new => _ = self.delays.remove(sequence),
                // A checkpoint repeats what is known, which must end no delay.
                Some(_) => {}
            }
        }
    }

    fn size(&self) -> usize {
        let lists = Delivered::BYTES * self.unacked.len()
            + Keyed::RECORD_BYTES * self.keyed.count()
            + DELAY_BYTES * self.delays.len();
        if self.is_logged() { FIXED_BYTES + self.definition_bytes + lists } else { 0 }
    }
}
