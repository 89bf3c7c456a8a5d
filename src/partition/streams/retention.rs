//! Removes a stream's messages: for its limits, for their age, once its consumers are done with them, or on request.
//!
//! Every removal goes through [`remove`], which keeps the consumers in step.

use std::ops::Range;

use super::call::{StreamCall, stored};
use super::consumer::wants;
use super::headers::{self, Builder};
use super::stream::Pause;
use crate::catalog::stream::{AckPolicy, Retention, SubjectFilter};
use crate::context::budget::STEP;
use crate::log::Room;
use crate::message::{Draft, MAX_SEQUENCE};
use crate::partition::store::Record;
use crate::partition::store::streams::{Appended, Cursor, Expiry, Search, StoredStream, StreamRecord};
use crate::time::Timestamp;

/// Says whether the consumers that have not had a message are told that they missed it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Why {
    /// The stream's limits have trimmed it away.
    Trimmed,
    /// It was replaced, consumed or deleted, as somebody meant it to be.
    Meant,
}

/// Removes messages that are all in the stream, in rising order.
pub fn remove(on: &mut StreamCall<'_, '_>, sequences: &[u64], why: Why) {
    if sequences.is_empty() {
        return;
    }
    let (id, mut settled) = (on.id(), Vec::new());
    let StoredStream { messages, consumers, .. } = stored(on.store, id);
    on.env.cx.budget.spend_on_stored(sequences.len() * (2 + consumers.len() / 2));
    for ((&number, consumer), stored) in on.stream.consumers.iter_mut().zip(consumers.values()) {
        let (cursor, counted_through) = (stored.cursor.stream_sequence, consumer.counted_through);
        let (had, ahead) = sequences.split_at(sequences.partition_point(|&it| it <= cursor));
        let unacked = Vec::from_iter(had.iter().copied().filter(|&it| consumer.forget(it).is_some()));
        settled.extend((!unacked.is_empty()).then_some((number, unacked)));
        for (sequence, entry) in ahead.iter().filter_map(|&it| Some((it, messages.get(it)?))) {
            if !wants(stored, messages, sequence, entry) {
                continue;
            }
            consumer.pending -= u64::from(sequence <= counted_through);
            consumer.trimmed += u64::from(why == Why::Trimmed);
            if sequence <= stored.latest_through {
                // The message before it on its subject is the last one now, so the consumer takes that instead.
                let before = |&it: &u64| messages.siblings_of(entry).last_through(it - 1);
                let mut earlier = std::iter::successors(before(&sequence), before);
                if let Some(last) = earlier.find(|it| sequences.binary_search(it).is_err()).filter(|&it| it > cursor) {
                    consumer.pending += u64::from(last <= counted_through);
                    consumer.search_from = consumer.search_from.min(last);
                }
            }
        }
    }
    on.commit(StreamRecord::Removed(sequences.into()));
    for (consumer, unacked) in settled {
        let stored = on.stored_consumer(consumer);
        if why == Why::Trimmed && stored.definition.config.ack_policy == AckPolicy::All {
            let trimmed_unacked = stored.cursor.trimmed_unacked + unacked.len() as u64;
            let cursor = Cursor { trimmed_unacked, ..stored.cursor };
            on.commit_for(consumer, StreamRecord::Delivered(consumer, cursor, [][..].into()));
        }
        on.commit_for(consumer, StreamRecord::Acknowledged(consumer, unacked.into()));
        on.wake(Some(consumer));
    }
}

/// Gives how many messages one call of [`remove`] should take, which is fewer if it must tell many consumers.
pub fn step_size(on: &StreamCall<'_, '_>) -> usize {
    (4 * STEP / (4 + on.stream.consumers.len())).max(1)
}

/// Whether some consumer has yet to get a message, or to acknowledge it.
pub fn is_needed(stream: &StoredStream, sequence: u64) -> bool {
    let Some(entry) = stream.messages.get(sequence) else { return false };
    stream.consumers.values().any(|it| {
        let is_ahead = sequence > it.cursor.stream_sequence;
        if is_ahead { wants(it, &stream.messages, sequence, entry) } else { it.unacked.contains(sequence) }
    })
}

/// Gives those of the messages that the stream's retention lets go once this consumer is done with them.
pub fn consumed(on: &mut StreamCall<'_, '_>, consumer: u64, sequences: &[u64]) -> Vec<u64> {
    if on.config().retention == Retention::Limits {
        return Vec::new();
    }
    let stream = stored(on.store, on.id());
    on.env.cx.budget.spend_on_matching(sequences.len() * stream.consumers.len());
    let is_done = |&sequence: &u64| {
        let Some(entry) = stream.messages.get(sequence) else { return false };
        stream.consumers.iter().filter(|(id, _)| **id != consumer).all(|(_, it)| {
            let is_ahead = sequence > it.cursor.stream_sequence;
            !if is_ahead { wants(it, &stream.messages, sequence, entry) } else { it.unacked.contains(sequence) }
        })
    };
    sequences.iter().copied().filter(is_done).collect()
}

/// Removes what a new message pushes out of its subject, or the message itself if no consumer has an interest in it.
#[inline]
pub fn make_way_for(on: &mut StreamCall<'_, '_>, sequence: u64) {
    if on.config().retention == Retention::Interest && !is_needed(on.stored(), sequence) {
        remove(on, &Vec::from_iter(on.stored().messages.get(sequence).map(|_| sequence)), Why::Meant);
    }
    if let Some(most) = on.config().max_msgs_per_subject.get()
        && let Some(entry) = on.stored().messages.get(sequence)
    {
        let siblings = on.stored().messages.siblings_of(entry);
        let excess = Vec::from_iter(siblings.keys_from(0).take(siblings.len().saturating_sub(most as usize).min(STEP)));
        remove(on, &excess, Why::Meant);
    }
}

/// Removes a step's worth of the oldest messages while the stream is over its limits. Says whether it is within them.
#[inline]
pub fn trim(on: &mut StreamCall<'_, '_>) -> bool {
    let (messages, config) = (&on.stored().messages, on.config());
    let is_within = |count, bytes| config.max_msgs.allows(count) && config.max_bytes.allows(bytes);
    let (mut count, mut bytes, mut oldest) = (messages.count(), messages.bytes(), Vec::new());
    if is_within(count, bytes) {
        return true;
    }
    for (sequence, entry) in messages.entries().iter_from(0).take(step_size(on)) {
        if is_within(count, bytes) {
            break;
        }
        (count, bytes) = (count - 1, bytes - u64::from(entry.size));
        oldest.push(sequence);
    }
    let is_done = is_within(count, bytes);
    remove(on, &oldest, Why::Trimmed);
    is_done
}

/// Removes a step's worth of the messages that are too old, and says when the next one is.
pub fn expire(on: &mut StreamCall<'_, '_>) -> Option<Timestamp> {
    let (messages, wall, most) = (&stored(on.store, on.id()).messages, on.env.cx.wall, step_size(on));
    let (mut expired, mut next) = (Vec::new(), None);
    if let Some(max_age) = on.config().max_age.get().filter(|_| !on.config().sealed) {
        for (seen, (sequence, entry)) in messages.entries().iter_from(on.stream.ages_from).enumerate() {
            on.stream.ages_from = sequence;
            if entry.time() + max_age > wall || seen == most {
                next = Some(entry.time() + max_age);
                break;
            }
            expired.extend(messages.expiry(sequence).is_none_or(|it| it.at.is_some()).then_some(sequence));
        }
    }
    let is_due = |it: &u64| messages.expiry(*it).and_then(|it| it.at).is_some_and(|at| at <= wall);
    expired.extend(messages.deadlines().keys().take_while(is_due).take(most));
    expired.sort_unstable();
    expired.dedup();
    let marked = if on.config().subject_delete_marker_ttl.get().is_some() { emptied(on, &expired) } else { Vec::new() };
    remove(on, &expired, Why::Trimmed);
    marked.iter().for_each(|subject| leave_marker(on, subject));
    next.into_iter().chain(on.stored().messages.deadlines().next()).min()
}

/// Gives the subjects that these messages leave empty, unless the last of them is only a marker.
fn emptied(on: &StreamCall<'_, '_>, expired: &[u64]) -> Vec<Box<[u8]>> {
    let messages = &on.stored().messages;
    let subject = |&sequence: &u64| {
        let entry = messages.get(sequence).filter(|_| !messages.expiry(sequence).is_some_and(|it| it.is_marker))?;
        let siblings = messages.siblings_of(entry);
        let is_last = siblings.last_through(MAX_SEQUENCE) == Some(sequence);
        let all_go = is_last && siblings.keys_from(0).all(|it| expired.binary_search(&it).is_ok());
        all_go.then(|| messages.subject_of(entry).as_bytes().into())
    };
    expired.iter().filter_map(subject).collect()
}

/// Appends the message that tells watchers of a subject that its last message has expired. It needs room on the disk.
fn leave_marker(on: &mut StreamCall<'_, '_>, subject: &[u8]) {
    let (ttl, head) = (on.config().subject_delete_marker_ttl.get().unwrap_or_default(), &on.stored().head);
    let headers = Builder::default().with(headers::MARKER_REASON, "MaxAge");
    let headers = headers.with(headers::TTL, format_args!("{}s", ttl.as_secs_f64())).with(headers::ROLLUP, "sub");
    let (marker, time) = (headers.message(subject, &[]), on.env.cx.wall.max(Timestamp(head.last_time.0 + 1)));
    let (message, expiry) = (*marker.view(), Some(Expiry { at: Some(time + ttl), is_marker: true }));
    let draft: Draft<'_> = message.draft();
    let new = Appended::new(head.last + 1, time, headers::stored_size(on.config().storage, &draft), message);
    let record = Record::Stream(on.id(), StreamRecord::Appended(Appended { expiry, ..new }));
    if new.sequence <= MAX_SEQUENCE && on.store.commit_if_room(on.env.cx.now, &record) == Room::Ready {
        (on.stream.position, on.stream.has_news) = (on.store.log.end(), true);
        on.wake(None);
    }
}

/// Removes the messages in a range that pass the filters, and counts them in the work's progress.
pub fn purge(on: &mut StreamCall<'_, '_>, filters: &[SubjectFilter], range: Range<u64>) -> Result<(), Pause> {
    loop {
        let (mut next, mut found, most) =
            (Some(on.stream.progress.at.unwrap_or(range.start)), Vec::new(), step_size(on));
        while let Some(first) = next.filter(|_| found.len() < most && !on.env.cx.is_busy()) {
            next = match stored(on.store, on.id()).messages.search(filters, first, &mut on.env.cx.budget) {
                Search::Found(sequence) if sequence < range.end => (found.push(sequence), Some(sequence + 1)).1,
                Search::Paused(sequence) if sequence < range.end => Some(sequence),
                _ => None,
            };
        }
        remove(on, &found, Why::Meant);
        (on.stream.progress.at, on.stream.progress.count) = (next, on.stream.progress.count + found.len() as u64);
        if next.is_none() {
            return Ok(());
        }
        on.step()?;
    }
}

/// Goes through all the messages, and removes those that the stream's settings and consumers no longer call for.
pub fn sweep(on: &mut StreamCall<'_, '_>) -> Result<(), Pause> {
    let (by_interest, most) = (on.config().retention == Retention::Interest, on.config().max_msgs_per_subject.get());
    while by_interest || most.is_some() {
        let (stream, first) = (on.stored(), on.stream.progress.at.unwrap_or(0));
        let some = Vec::from_iter(stream.messages.entries().iter_from(first).take(step_size(on)));
        let Some(&(last, _)) = some.last() else { break };
        let unwanted = some.iter().filter(|&&(sequence, &entry)| {
            let siblings = stream.messages.siblings_of(entry);
            let is_over = |most| siblings.len() as u64 > most && siblings.count_from(sequence) as u64 > most;
            most.is_some_and(is_over) || by_interest && !is_needed(stream, sequence)
        });
        let (unwanted, effort) = (Vec::from_iter(unwanted.map(|it| it.0)), some.len() * (4 + stream.consumers.len()));
        on.env.cx.budget.spend_on_matching(effort);
        on.stream.progress.at = Some(last + 1);
        remove(on, &unwanted, Why::Meant);
        on.step()?;
    }
    Ok(())
}
