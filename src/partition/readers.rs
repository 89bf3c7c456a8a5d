//! Gives a stream queue's messages to its consumers. Each reads all of them, from a place of its own.
//!
//! A reader uses the credit of any other consumer, but holds no message, so settling one only makes room for the next.

use std::collections::VecDeque;

use super::backlog_state::Reader;
use super::consumers::{ConsumerKey, Credit};
use super::engine::Engine;
use super::store::streams::Messages;
use super::store::{BacklogKey, Store};
use crate::catalog::stream::{Start, StreamId};
use crate::catalog::{ReadFilter, ReadFrom};
use crate::context::Context;
use crate::mesh::{Hop, Receipt, ToSubscriptions};
use crate::message::stored::MessageId;
use crate::message::{ConnectionId, MessageRef};

/// How many bytes of the log, and how many pages of a file, are kept in memory ahead of a reader.
const READ_AHEAD: (u64, usize) = (1024 * 1024, 8);

/// Why a reader has stopped for now.
enum Rest {
    AtEnd,
    NoCredit,
    Busy,
    Disk,
    Damaged,
}

/// Gives the messages of a stream queue, which has none before it has first been served.
pub fn messages_of(store: &Store, key: BacklogKey) -> Option<&Messages> {
    Some(&store.streams.get(StreamId::of_queue(store.backlogs[key].durable()?))?.messages)
}

pub fn add(engine: &mut Engine, key: BacklogKey, consumer: ConsumerKey, (from, filter): (ReadFrom, ReadFilter)) {
    let id = StreamId::of_queue(engine.states[key].named().queue.id);
    // The messages that are still on their way into the stream have been published before the consumer came.
    let last = engine.store.streams.get(id).map_or(0, |it| it.head.last) + engine.store.backlogs[key].waiting();
    let next = match from {
        ReadFrom::Next => Start::Sequence(last + 1),
        ReadFrom::Last => Start::Sequence(last),
        ReadFrom::Offset(offset) => Start::Sequence(offset.min(last) + 1),
        ReadFrom::Time(time) => Start::Time(time),
    };
    let reader = Reader { consumer: (consumer, engine.consumers[consumer].serial), next, filter };
    engine.states[key].named().readers.push_back(reader);
}

/// Sends each reader what it has credit for. Those that the turn's budget does not reach come first in the next turn.
pub fn serve(engine: &mut Engine, cx: &mut Context, key: BacklogKey) {
    let id = StreamId::of_queue(engine.states[key].named().queue.id);
    let (mut left, mut served) = (std::mem::take(&mut engine.states[key].named().readers), VecDeque::new());
    while let Some(mut reader) = (!cx.is_busy()).then(|| left.pop_front()).flatten() {
        cx.budget.spend_on_matching(2);
        if engine.consumers.get(reader.consumer).is_none_or(|it| it.credit == Credit::Ended) {
            continue;
        }
        let Err(rest) = read(engine, cx, id, &mut reader);
        let consumer = &mut engine.consumers[reader.consumer.0];
        match rest {
            Rest::AtEnd | Rest::Busy => {}
            Rest::NoCredit => consumer.waiters.extend(consumer.waiters.is_empty().then_some(key)),
            Rest::Disk => engine.states.stall(key),
            // The protocol can tell a consumer only that it has been cancelled. The broker's log names the file.
            Rest::Damaged => {
                cx.send(consumer.home, ToSubscriptions::Deleted(consumer.subscription));
                continue;
            }
        }
        served.push_back(reader);
    }
    left.append(&mut served);
    engine.states[key].named().readers = left;
}

fn read(
    engine: &mut Engine,
    cx: &mut Context,
    id: StreamId,
    reader: &mut Reader,
) -> Result<std::convert::Infallible, Rest> {
    let (store, consumer) = (&mut engine.store, &mut engine.consumers[reader.consumer.0]);
    let wait = |is_whole| if is_whole { Rest::Disk } else { Rest::Damaged };
    loop {
        let stream = store.streams.get(id).ok_or(Rest::AtEnd)?;
        let first = match reader.next {
            Start::Sequence(first) => first,
            Start::Time(time) => {
                let (found, end) = (stream.messages.first_since(time), stream.head.last + 1);
                reader.next = Start::Sequence(found.map_err(|it| wait(store.fetch_part(it, false)))?.unwrap_or(end));
                continue;
            }
        };
        let sequence = stream.messages.first_from(first).ok_or(Rest::AtEnd)?;
        let Credit::Granted { messages, bytes } = consumer.credit else {
            if consumer.credit == Credit::None {
                consumer.request_credit(cx);
            }
            return Err(Rest::NoCredit);
        };
        let entry =
            stream.messages.entry(sequence).map_err(|it| wait(store.fetch_part(it, false)))?.ok_or(Rest::AtEnd)?;
        // Only committed messages leave, so that no consumer sees an offset that a crash could give to another message.
        if entry.place().is_some_and(|place| !store.log.commit(place.end())) {
            return Err(Rest::Disk);
        }
        let Some(message) = store.load_entry(id, sequence, entry) else {
            let is_whole = store.fetch_entry(id, sequence, entry);
            entry.place().into_iter().for_each(|place| _ = store.log.read_ahead(place.position, READ_AHEAD.0));
            store.read_files_ahead(id, &[], sequence, READ_AHEAD.1);
            return Err(wait(is_whole));
        };
        reader.next = Start::Sequence(sequence + 1);
        cx.budget.spend_on_input(message.as_bytes().len());
        cx.budget.spend_on_history(if entry.place().is_none() { message.as_bytes().len() } else { 0 });
        if reader.filter.takes(message) {
            let message = MessageRef::new(ConnectionId::BROKER, message);
            let receipt = Receipt { id: MessageId::at_offset(sequence - 1), deliveries: 1 };
            cx.mesh.send_message(consumer.home, Hop::Consumer(consumer.subscription, receipt), &message);
            consumer.keep_credit(cx, messages - 1, bytes.saturating_sub(message.size()));
        }
        if cx.is_busy() {
            return Err(Rest::Busy);
        }
    }
}
