//! Answers requests about a stream's messages and consumers. Each may pause, and then goes on from its progress.

use std::mem;

use super::answers::Answer;
use super::append::{self, subject_of};
use super::call::{StreamCall, stored};
use super::consumers::{self, Outcome};
use super::headers::{self, Builder};
use super::origin;
use super::removal::{self, Why};
use super::retention;
use super::stream::Pause;
use crate::access::{Hint, User};
use crate::address::Subject;
use crate::catalog::stream::{
    ConsumerConfig, Lookup, Start, StorageKind, StoredMessage, StreamConsumer, StreamError, StreamReply, StreamRequest,
    StreamState, SubjectFilter, Usage,
};
use crate::context::budget::STEP;
use crate::message::MAX_SEQUENCE;
use crate::partition::store::streams::Search;

/// The most subjects, and the most deleted numbers, that one answer lists.
const MAX_LISTED: usize = 100_000;
/// The most messages that one lookup gives, and the bytes at which it stops.
const MAX_FOUND: (usize, usize) = (10_000, 4 * 1024 * 1024);

/// Gives the error of an outcome that has one to the caller's own caller.
macro_rules! or_refuse {
    ($result:expr) => {
        match $result {
            Ok(value) => value,
            Err(error) => return Ok(Err(error)),
        }
    };
}

pub fn answer(on: &mut StreamCall<'_, '_>, user: &User, request: &StreamRequest) -> Outcome<StreamReply> {
    Ok(Ok(match request {
        StreamRequest::State { subjects, offset, lists_deleted } => {
            subjects.iter().try_for_each(|filter| list_subjects(on, user, filter, *offset))?;
            if *lists_deleted {
                list_deleted(on)?;
            }
            StreamReply::State(Box::new(state(on)?))
        }
        StreamRequest::Purge { filters, before, keep } => {
            let end = purge_end(on, filters, *before, *keep)?;
            retention::purge(on, filters, 0..end)?;
            StreamReply::Count(on.stream.progress.count)
        }
        StreamRequest::Usage(ids) => {
            on.env.cx.budget.spend_on_stored(ids[0].len() + ids[1].len());
            let streams = |kind: usize| ids[kind].iter().filter_map(|&id| on.store.streams.get(id));
            StreamReply::Usage(Usage {
                bytes: [0, 1].map(|kind| streams(kind).map(|it| it.messages.bytes()).sum()),
                consumers: streams(0).chain(streams(1)).map(|it| it.consumers.len()).sum(),
            })
        }
        StreamRequest::Get(lookup) => StreamReply::Messages(or_refuse!(look_up(on, user, lookup)?)),
        &StreamRequest::Delete(sequence) => {
            if on.entry(sequence)?.is_none() {
                // These are nats-server's errors, which differ between its two kinds of storage.
                let (stream, is_file) = (on.stored(), on.config().storage == StorageKind::File);
                return Ok(Err(if is_file && sequence > stream.head.last {
                    StreamError::new(500, 10057, "stream store EOF")
                } else if is_file && sequence < stream.first() {
                    StreamError::new(500, 10057, "no message found")
                } else {
                    StreamError::new(400, 10043, format_args!("sequence {sequence} not found"))
                }));
            }
            removal::remove(on, &[sequence], Why::Requested);
            StreamReply::Done
        }
        StreamRequest::SetConsumer(config, action) => {
            // Counting the new consumer's messages may pause, and it must not be made twice.
            let made = on.stream.progress.end.filter(|id| on.stream.consumers.contains_key(id));
            let id = if let Some(id) = made { id } else { or_refuse!(consumers::set(on, user, config, *action)?) };
            on.stream.progress.end = Some(id);
            StreamReply::Consumer(consumers::state(on, id)?)
        }
        &StreamRequest::Consumers { offset, most, has_details } => list_consumers(on, user, offset, most, has_details)?,
        StreamRequest::Consumer(name) => {
            StreamReply::Consumer(consumers::state(on, or_refuse!(consumers::find(on, user, name, false)))?)
        }
        StreamRequest::DeleteConsumer(name) => {
            consumers::delete(on, or_refuse!(consumers::find(on, user, name, true)));
            StreamReply::Done
        }
        &StreamRequest::Pause(ref name, pause_until) => {
            let id = or_refuse!(consumers::find(on, user, name, true));
            let old = on.stored_consumer(id).definition.clone();
            let config = ConsumerConfig { pause_until, ..old.config.clone() };
            if config != old.config {
                or_refuse!(consumers::update(on, id, StreamConsumer { config, user: old.user.clone(), ..*old })?);
            }
            StreamReply::Consumer(consumers::state(on, id)?)
        }
        &StreamRequest::Reset(ref name, first) => {
            let id = or_refuse!(consumers::find(on, user, name, true));
            // Counting its messages anew may pause, and must not start again each time.
            if on.stream.progress.end.is_none() {
                or_refuse!(consumers::reset(on, id, first)?);
                on.stream.progress.end = Some(id);
            }
            StreamReply::Consumer(consumers::state(on, id)?)
        }
        StreamRequest::Unpin(name, group) => {
            let id = or_refuse!(consumers::find(on, user, name, true));
            if !on.stored_consumer(id).definition.config.priority_groups.iter().any(|it| **it == **group) {
                return Ok(Err(StreamError::new(
                    400,
                    10160,
                    "Provided priority group does not exist for this consumer",
                )));
            }
            on.consumer(id).pin = None;
            on.wake(Some(id));
            StreamReply::Done
        }
    }))
}

fn state(on: &mut StreamCall<'_, '_>) -> Result<StreamState, Pause> {
    let first_entry =
        on.entry(on.stored().first()).or_else(|pause| if pause == Pause::Damaged { Ok(None) } else { Err(pause) })?;
    let (stream, progress) = (stored(on.store, on.id()), mem::take(&mut on.stream.progress));
    let (messages, first, last) = (&stream.messages, stream.first(), stream.head.last);
    Ok(StreamState {
        messages: messages.count(),
        bytes: messages.bytes(),
        first_sequence: first,
        last_sequence: last,
        first_time: first_entry.map(|entry| entry.time()),
        last_time: Some(stream.head.last_time).filter(|time| time.0 > 0),
        subject_count: messages.subjects().count(),
        matching_subjects: progress.count as usize,
        subjects: progress.subjects,
        deleted_count: if messages.count() == 0 { 0 } else { last + 1 - first - messages.count() },
        deleted: progress.numbers,
        consumer_count: stream.consumers.len(),
        origins: origin::states(on),
        gap: Some(stream.head.gap).filter(|gap| gap.messages > 0),
        damage: messages.damage().map(ToString::to_string).collect(),
    })
}

/// Lists the matching subjects that the user may read.
fn list_subjects(on: &mut StreamCall<'_, '_>, user: &User, filter: &SubjectFilter, offset: usize) -> Result<(), Pause> {
    let (messages, progress) = (&stored(on.store, on.id()).messages, &mut on.stream.progress);
    let (start, mut hint) = (filter.pattern().literal_start().as_bytes(), Hint::default());
    for all in messages.subjects().starting_with(start, &progress.last_subject.clone()) {
        let (subject, count) = (all.name(), all.count());
        if on.env.cx.is_busy() {
            return Err(Pause::Step);
        }
        on.env.cx.budget.spend_on_input(64 + subject.as_bytes().len());
        if filter.matches(subject) && user.read.allows(subject.into(), &mut hint) {
            let is_listed = progress.count as usize >= offset && progress.subjects.len() < MAX_LISTED;
            progress.subjects.extend(is_listed.then(|| (subject.as_bytes().into(), count)));
            progress.count += 1;
        }
        subject.as_bytes().clone_into(&mut progress.last_subject);
    }
    Ok(())
}

fn list_deleted(on: &mut StreamCall<'_, '_>) -> Result<(), Pause> {
    loop {
        let (stream, progress) = (stored(on.store, on.id()), &mut on.stream.progress);
        let mut next = progress.at.unwrap_or(stream.first());
        let present = stream.messages.keys_from(next).chain([stream.head.last + 1]);
        for sequence in present.take(4 * STEP) {
            progress.numbers.extend((next..sequence).take(MAX_LISTED - progress.numbers.len()));
            next = sequence + 1;
        }
        progress.at = Some(next);
        on.env.cx.budget.spend_on_matching(4 * STEP);
        if next > stream.head.last + 1 || progress.numbers.len() == MAX_LISTED || stream.messages.count() == 0 {
            progress.numbers.retain(|_| stream.messages.count() > 0);
            return Ok(());
        }
        on.step()?;
    }
}

/// Finds the number before which a purge ends, which is that of the first message that it keeps.
fn purge_end(
    on: &mut StreamCall<'_, '_>,
    filters: &[SubjectFilter],
    before: Option<u64>,
    keep: u64,
) -> Result<u64, Pause> {
    while on.stream.progress.end.is_none() {
        let (messages, progress) = (&stored(on.store, on.id()).messages, &mut on.stream.progress);
        let last = progress.at.unwrap_or(before.map_or(MAX_SEQUENCE, |it| it.saturating_sub(1)).min(MAX_SEQUENCE));
        on.env.cx.budget.spend_on_matching(8);
        let search = (progress.count < keep).then(|| messages.search_back(filters, last, &mut on.env.cx.budget));
        let search = search.transpose().map_err(|unread| on.fetch(unread, false))?;
        let progress = &mut on.stream.progress;
        match search {
            None => (progress.at, progress.end, progress.count) = (None, Some(last + 1), 0),
            Some(Search::None) => (progress.at, progress.end, progress.count) = (None, Some(0), 0),
            Some(Search::Found(sequence)) => (progress.at, progress.count) = (Some(sequence - 1), progress.count + 1),
            Some(Search::Paused(sequence)) => progress.at = Some(sequence),
        }
        on.step()?;
    }
    Ok(on.stream.progress.end.unwrap_or(0))
}

fn list_consumers(
    on: &mut StreamCall<'_, '_>,
    user: &User,
    offset: usize,
    most: usize,
    has_details: bool,
) -> Result<StreamReply, Pause> {
    on.env.cx.budget.spend_on_matching(on.stream.consumer_names.len());
    let names = on.stream.consumer_names.keys();
    let visible = Vec::from_iter(names.filter_map(|name| consumers::find(on, user, name, false).ok()));
    for &id in visible.iter().skip(offset).take(most).skip(on.stream.progress.consumers.len()) {
        let state = if has_details {
            consumers::state(on, id)?
        } else {
            on.stream.consumers[&id].state(on.stored_consumer(id))
        };
        on.stream.progress.consumers.push(state);
    }
    Ok(StreamReply::Consumers { total: visible.len(), page: mem::take(&mut on.stream.progress.consumers) })
}

/// Finds messages. One that the user may not read is refused if it is asked for alone, and else is passed over.
pub fn look_up(on: &mut StreamCall<'_, '_>, user: &User, lookup: &Lookup) -> Outcome<Vec<StoredMessage>> {
    let sequence = match lookup {
        Lookup::At(sequence) => Some(*sequence),
        Lookup::Last(filter) => append::last_matching(on, std::slice::from_ref(filter))?,
        Lookup::From { start, filters, most, most_bytes } => {
            return find_from(on, user, *start, filters, (*most, *most_bytes)).map(|(found, _)| Ok(found));
        }
    };
    let Some(sequence) = sequence else { return Ok(Ok(Vec::new())) };
    // A search from the end may have been long, so it goes on from here if the message must be read first.
    on.stream.progress.at = Some(sequence);
    let Some(entry) = on.entry(sequence)? else { return Ok(Ok(Vec::new())) };
    if !user.read.allows(on.stored().messages.subject_of(entry).into(), &mut Hint::default()) {
        return Ok(Err(StreamError::forbidden("the user may not read the message's subject")));
    }
    Ok(Ok(vec![on.load(sequence, entry)?]))
}

/// Gives up to `most` matching messages and bytes that the user may read, and the number to go on from.
pub fn find_from(
    on: &mut StreamCall<'_, '_>,
    user: &User,
    start: Start,
    filters: &[SubjectFilter],
    most: (usize, usize),
) -> Result<(Vec<StoredMessage>, u64), Pause> {
    let (most, end, mut hint) =
        ((most.0.min(MAX_FOUND.0), most.1.min(MAX_FOUND.1)), on.stored().head.last + 1, Hint::default());
    let mut next = match (on.stream.progress.at, start) {
        (Some(sequence), _) | (None, Start::Sequence(sequence)) => sequence,
        (None, Start::Time(time)) => {
            on.stored().messages.first_since(time).map_err(|it| on.fetch(it, false))?.unwrap_or(end)
        }
    };
    while next < end && on.stream.progress.messages.len() < most.0 && on.stream.progress.bytes < most.1.max(1) {
        on.stream.progress.at = Some(next);
        on.step()?;
        let search = stored(on.store, on.id()).messages.search(filters, next, &mut on.env.cx.budget);
        next = match search.map_err(|unread| on.fetch(unread, true))? {
            Search::None => end,
            Search::Paused(sequence) => sequence,
            Search::Found(sequence) => {
                on.env.cx.budget.spend_on_stored(1);
                on.stream.progress.at = Some(sequence);
                let entry = on.entry(sequence)?;
                if let Some(entry) =
                    entry.filter(|&it| user.read.allows(on.stored().messages.subject_of(it).into(), &mut hint))
                {
                    if let Some(place) = entry.place().filter(|&place| most.0 > 1 && !on.store.log.has(place)) {
                        on.store.log.read_ahead(place.position, (256 * 1024).max(place.size.into()));
                    }
                    let found = on.load(sequence, entry)?;
                    on.stream.progress.bytes += found.message.as_bytes().len();
                    on.stream.progress.messages.push(found);
                }
                sequence + 1
            }
        };
    }
    Ok((mem::take(&mut on.stream.progress.messages), next))
}

/// Sends an inbox the messages that it has asked for, each with headers that say where it is stored.
pub fn direct_get(
    on: &mut StreamCall<'_, '_>,
    user: &User,
    lookup: &Lookup,
    is_batch: bool,
    inbox: &[u8],
) -> Result<(), Pause> {
    let found = match look_up(on, user, lookup)? {
        Ok(found) if !found.is_empty() => found,
        outcome => {
            let status = outcome.map_or("403 Forbidden", |_| "404 Message Not Found");
            on.answer(Answer::Reply(Builder::status(status).message(inbox, &[])));
            return Ok(());
        }
    };
    // What is left is counted without its filters, so a client asks again until it gets no message.
    let last = found.last().map_or(0, |it| it.sequence);
    let left = if is_batch { count_after(on, lookup, last) } else { 0 };
    let (mut before, count) = (0, found.len() as u64);
    for (index, StoredMessage { sequence, time, message }) in (1..).zip(found) {
        let message = message.view();
        let own =
            Builder::default().with_place(&on.config().name, sequence, time, Subject::trusted(subject_of(*message)));
        let own = own.maybe("Nats-Num-Pending", is_batch.then_some(left + count - index));
        let own = own.maybe(headers::LAST_SEQUENCE, is_batch.then(|| mem::replace(&mut before, sequence)));
        let answer = Answer::Reply(own.with_own(message.headers(), |_| true).message(inbox, message.payload()));
        // A single message that is committed need not wait for the changes after it. In a cluster it waits like any
        // answer, since a later leader may have a newer one.
        let end =
            on.stored().messages.logged().get(sequence).and_then(|entry| entry.place()).map_or(0, |place| place.end());
        if !is_batch && end <= on.store.log.committed() && !on.store.log.is_replicated() {
            answer.send(on.env)
        } else {
            on.answer(answer)
        }
    }
    if is_batch {
        let end = Builder::status("204 EOB").with("Nats-Num-Pending", left).with(headers::LAST_SEQUENCE, last);
        on.answer(Answer::Reply(end.message(inbox, &[])));
    }
    Ok(())
}

/// Counts the matching messages after `last`. Beyond a few steps' worth, all that are left count as matching.
fn count_after(on: &mut StreamCall<'_, '_>, lookup: &Lookup, last: u64) -> u64 {
    let (Lookup::From { filters, .. }, messages) = (lookup, &stored(on.store, on.id()).messages) else { return 0 };
    let most = if filters.is_empty() { 0 } else { 16 * STEP / filters.len() };
    let seen = messages.entries_from(last + 1).take(most).map_while(Result::ok);
    let others = seen.inspect(|_| on.env.cx.budget.spend_on_matching(2)).filter(|it| !messages.passes(filters, it.1));
    messages.count_from(last + 1) - others.count() as u64
}
