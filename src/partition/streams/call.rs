//! Holds what the work on one stream needs, and the small steps that all of that work shares.

use std::sync::Arc;

use serde_json::{Value, json};

use super::agenda::Agenda;
use super::answers::{self, Answer, Answers};
use super::consumer::Consumer;
use super::headers::Builder;
use super::stream::{LiveStream, Pause, Work};
use crate::access::User;
use crate::catalog::stream::{StoredMessage, StreamConfig, StreamId};
use crate::mesh::stream::Recipient;
use crate::message::{ConnectionId, MessageRef};
use crate::partition::env::Env;
use crate::partition::store::streams::{Entry, StoredConsumer, StoredStream, StreamRecord};
use crate::partition::store::{Record, Store};
use crate::time::{Time, Timestamp};

/// What a partition's streams have in common.
#[derive(Default)]
pub struct Shared {
    pub agenda: Agenda,
    pub answers: Answers,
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
        }
    }

    /// Adds work behind all that waits.
    pub fn defer(&mut self, work: Work) {
        self.shared.work_bytes += work.size();
        self.stream.work.push_back(work);
        self.wake(None);
    }

    /// Succeeds if the turn's budget allows another step.
    #[inline]
    pub fn step(&self) -> Result<(), Pause> {
        if self.env.cx.is_busy() { Err(Pause::Step) } else { Ok(()) }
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

    /// Gives a copy of a message, or has it read from the disk.
    pub fn load(&mut self, sequence: u64, entry: Entry) -> Result<StoredMessage, Pause> {
        let Some(appended) = self.store.load_entry(entry) else {
            self.store.log.fetch(entry.place());
            return Err(Pause::Disk);
        };
        self.env.cx.budget.spend_on_input(appended.message.as_bytes().len());
        let message = MessageRef::new(ConnectionId::BROKER, appended.message).share();
        Ok(StoredMessage { sequence, time: entry.time(), message })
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
