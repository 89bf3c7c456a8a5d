//! Holds what the work on one stream needs, and the small steps that all of that work shares.

use std::sync::Arc;

use serde_json::{Value, json};

use super::agenda::Agenda;
use super::answers::{self, Answer, Answers};
use super::consumer::Consumer;
use super::filing::Filing;
use super::headers::{self, Builder};
use super::stream::{LiveStream, Pause, Work};
use crate::access::User;
use crate::catalog::stream::{StoredMessage, StreamConfig, StreamError, StreamId};
use crate::mesh::stream::Recipient;
use crate::message::{ConnectionId, Message, MessageRef};
use crate::partition::env::Env;
use crate::partition::store::streams::{Appended, Entry, StoredConsumer, StoredStream, StreamRecord, Unread};
use crate::partition::store::{Record, Store};
use crate::time::{Time, Timestamp};

/// What a partition's streams have in common.
#[derive(Default)]
pub struct Shared {
    pub agenda: Agenda,
    pub answers: Answers,
    pub filing: Filing,
    /// The bytes of all the work that waits, and of all the open batches.
    pub work_bytes: usize,
    pub batch_bytes: usize,
    /// It numbers receivers, pins, requests and advisories, so that a late post is never taken for a later one's.
    pub serial: u64,
    /// These are kept to save allocations.
    pub scratch: [Vec<u8>; 2],
}

pub struct StreamCall<'a, 'e> {
    pub store: &'a mut Store,
    pub env: &'a mut Env<'e>,
    pub shared: &'a mut Shared,
    pub stream: &'a mut LiveStream,
}

/// Gives what is stored of a stream that is open.
#[inline]
pub fn stored(store: &Store, id: StreamId) -> &StoredStream {
    store.streams.get(id).expect("an open stream is in the store")
}

impl StreamCall<'_, '_> {
    #[inline]
    pub fn id(&self) -> StreamId {
        self.stream.definition.id
    }

    #[inline]
    pub fn config(&self) -> &StreamConfig {
        &self.stream.definition.config
    }

    #[inline]
    pub fn stored(&self) -> &StoredStream {
        stored(self.store, self.id())
    }

    #[inline]
    pub fn stored_consumer(&self, id: u64) -> &StoredConsumer {
        &self.stored().consumers[&id]
    }

    #[inline]
    pub fn consumer(&mut self, id: u64) -> &mut Consumer {
        self.stream.consumers.get_mut(&id).expect("the consumer is open")
    }

    pub fn next_serial(&mut self) -> u64 {
        self.shared.serial += 1;
        self.shared.serial
    }

    pub fn next_recipient(&mut self, consumer: u64) -> Recipient {
        Recipient { stream: self.id(), consumer, number: self.next_serial() }
    }

    /// Has the stream, or one of its consumers, served at the end of the turn.
    #[inline]
    pub fn wake(&mut self, consumer: Option<u64>) {
        self.shared.agenda.wake((self.id(), consumer));
    }

    /// Has it served again once whatever has paused it is over.
    pub fn resume_after(&mut self, consumer: Option<u64>, pause: Pause) {
        match pause {
            Pause::Step => self.wake(consumer),
            Pause::Disk => self.shared.agenda.stall((self.id(), consumer)),
            Pause::Damaged => {}
        }
    }

    /// Adds work after all that waits.
    pub fn defer(&mut self, work: Work) {
        self.shared.work_bytes += work.size();
        self.stream.work.push_back(work);
        self.wake(None);
    }

    /// Adds work that finishes the piece which is being done now, and so goes ahead of all that waits.
    pub fn do_next(&mut self, work: Work) {
        self.shared.work_bytes += work.size();
        self.stream.work.push_front(work);
        self.wake(None);
    }

    /// Succeeds if the turn's budget allows another step.
    #[inline]
    pub fn step(&self) -> Result<(), Pause> {
        if self.env.cx.is_busy() { Err(Pause::Step) } else { Ok(()) }
    }

    /// Logs a message that has room, and gives its number. It counts for `size`, and `change` may add to its record.
    #[inline]
    pub fn append<'m>(&mut self, message: Message<'m>, size: u32, change: impl FnOnce(&mut Appended<'m>)) -> u64 {
        // Times rise with the numbers even if the system's clock is set back, so that a message can be found by its time.
        let head = &self.stored().head;
        let mut new =
            Appended::new(head.last + 1, self.env.cx.wall.max(Timestamp(head.last_time.0 + 1)), size, message);
        change(&mut new);
        self.store.commit(&Record::Stream(self.id(), StreamRecord::Appended(new)));
        self.env.cx.budget.spend_on_stored(2);
        let id = self.stream.last_id.get_or_insert_default();
        message.headers().get(headers::ID).unwrap_or_default().clone_into(id);
        self.stream.position = self.store.log.end();
        if !std::mem::replace(&mut self.stream.has_news, true) {
            self.wake(None);
        }
        new.sequence
    }

    /// Applies a record about the stream's messages that adds none, and logs it as soon as the disk has room.
    pub fn commit(&mut self, record: StreamRecord<'_>) {
        self.store.commit_in_time(&Record::Stream(self.id(), record));
        self.stream.position = answers::end_of(&self.store.log);
    }

    /// Applies a record about a consumer that is there, and logs it if the consumer outlasts a restart.
    #[inline]
    pub fn commit_for(&mut self, consumer: u64, record: StreamRecord<'_>) {
        let (is_logged, record) = (self.stored_consumer(consumer).is_logged(), Record::Stream(self.id(), record));
        if is_logged { self.store.commit_in_time(&record) } else { self.store.apply_unlogged(&record) }
    }

    /// Sends an answer once all changes to the stream's messages are committed.
    #[inline]
    pub fn answer(&mut self, answer: Answer) {
        self.shared.answers.push(self.env, &mut self.store.log, self.stream.position, answer);
    }

    /// Sends an answer once all that has been logged is committed.
    pub fn answer_after_all(&mut self, answer: Answer) {
        let position = answers::end_of(&self.store.log);
        self.shared.answers.push(self.env, &mut self.store.log, position, answer);
    }

    /// Has a part of a file read, and says what to wait for. `reads_ahead` is for work that goes forward through the index.
    pub fn fetch(&mut self, unread: Unread, reads_ahead: bool) -> Pause {
        if self.store.fetch_part(unread, reads_ahead) { Pause::Disk } else { Pause::Damaged }
    }

    pub fn fetch_message(&mut self, sequence: u64, entry: Entry) -> Pause {
        if self.store.fetch_entry(self.id(), sequence, entry) { Pause::Disk } else { Pause::Damaged }
    }

    /// Gives a message's entry, or has it read from the disk.
    #[inline]
    pub fn entry(&mut self, sequence: u64) -> Result<Option<Entry>, Pause> {
        self.stored().messages.entry(sequence).map_err(|unread| self.fetch(unread, false))
    }

    /// Gives a copy of a message, or has it read from the disk.
    pub fn load(&mut self, sequence: u64, entry: Entry) -> Result<StoredMessage, Pause> {
        let Some(message) = self.store.load_entry(self.id(), sequence, entry) else {
            return Err(self.fetch_message(sequence, entry));
        };
        self.env.cx.budget.spend_on_input(message.as_bytes().len());
        Ok(StoredMessage {
            sequence,
            time: entry.time(),
            message: MessageRef::new(ConnectionId::BROKER, message).share(),
        })
    }

    /// Gives the error for work that has met [`Pause::Damaged`].
    pub fn damage(&self) -> StreamError {
        let mut all = self.stored().messages.damage();
        let (first, more) = (all.next().map(ToString::to_string).unwrap_or_default(), all.count());
        let more = if more > 0 { format!(", and so are {more} more") } else { String::new() };
        StreamError::store_failed(format_args!(
            "the stream's file {first}{more}; read from after it, or have the broker's operator restore or repair it"
        ))
    }

    /// Gives a user as it is now, unless it is gone or disabled.
    pub fn user(&self, name: &str) -> Option<Arc<User>> {
        self.env.catalog.users().holder(name).filter(|user| !user.disabled).cloned()
    }

    /// Gives the broker's time at which the system's clock will have passed `wall`.
    pub fn time_at(&self, wall: Timestamp) -> Time {
        Time((self.env.cx.now + wall.since(self.env.cx.wall)).0.saturating_add(1))
    }

    /// Publishes one of JetStream's events about a consumer. `topic` ends its subject, and `kind` its type.
    pub fn publish_event(&mut self, consumer: u64, (topic, kind): (&str, &str), mut fields: Value) {
        let (serial, wall) = (self.next_serial(), self.env.cx.wall);
        let (stream, name) = (&self.config().name, &self.stored_consumer(consumer).definition.config.name);
        let kind = format!("io.nats.jetstream.{kind}");
        let common = [
            ("type", kind),
            ("id", format!("{}-{}-{serial}", wall.0, self.env.cx.shard)),
            ("timestamp", wall.to_string()),
        ];
        common.into_iter().for_each(|(name, text)| fields[name] = text.into());
        (fields["stream"], fields["consumer"]) = (json!(stream), json!(name));
        let subject = format!("$JS.EVENT.{topic}.{stream}.{name}");
        self.answer_after_all(Answer::Publish(
            Builder::default().message(subject.as_bytes(), fields.to_string().as_bytes()),
        ));
    }
}
