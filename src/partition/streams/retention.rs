//! Removes a stream's messages: for its limits, for their age, once its consumers are done with them, or on request.
//! Keeping the consumers in step with that is left to `removal`.

use std::ops::Range;

use foldhash::HashMap;

use super::call::{StreamCall, stored};
use super::headers::{self, Builder};
use super::removal::{Why, remove, remove_file, step_size};
use super::stream::{Pause, Work};
use crate::catalog::stream::{Retention, SubjectFilter};
use crate::log::Room;
use crate::message::MAX_SEQUENCE;
use crate::partition::store::streams::{Appended, Entry, Expiry, Search, StoredStream, StreamFile, SubjectKey, Unread};
use crate::time::Timestamp;

/// Whether some consumer, apart from the one that is `done`, has yet to get a message or to acknowledge it.
fn is_needed(on: &StreamCall<'_, '_>, sequence: u64, entry: Entry, done: Option<u64>) -> bool {
    let StoredStream { messages, consumers, .. } = on.stored();
    consumers.iter().filter(|(id, _)| Some(**id) != done).any(|(id, stored)| {
        if sequence <= stored.cursor.stream_sequence {
            return stored.still_needs(sequence);
        }
        on.stream.consumers.get(id).is_some_and(|consumer| consumer.wants(stored, messages, sequence, entry))
    })
}

/// Gives those of the messages that the stream's retention lets go once this consumer is done with them.
pub fn consumed(on: &mut StreamCall<'_, '_>, consumer: u64, sequences: &[u64]) -> Vec<u64> {
    if on.config().retention == Retention::Limits {
        return Vec::new();
    }
    on.env.cx.budget.spend_on_matching(sequences.len() * on.stream.consumers.len());
    let mut has_unread = false;
    let is_done = |&sequence: &u64| {
        let entry = on.stored().messages.entry(sequence).inspect_err(|_| has_unread = true);
        entry.is_ok_and(|entry| entry.is_some_and(|entry| !is_needed(on, sequence, entry, Some(consumer))))
    };
    let consumed = sequences.iter().copied().filter(is_done).collect();
    // An acknowledgement of all up to some message may cover far more of the files than is in memory.
    if has_unread {
        sweep_if_by_interest(on);
    }
    consumed
}

pub fn sweep_if_by_interest(on: &mut StreamCall<'_, '_>) {
    let is_due = matches!(on.stream.work.back(), Some(Work::Sweep) if on.stream.work.len() > 1);
    if on.config().retention == Retention::Interest && !is_due {
        on.defer(Work::Sweep);
    }
}

/// Removes what a new message pushes out of its subject, or the message itself if no consumer has an interest in it.
#[inline]
pub fn make_way_for(on: &mut StreamCall<'_, '_>, sequence: u64) {
    let (is_by_interest, most) = (on.config().retention == Retention::Interest, on.config().max_msgs_per_subject.get());
    let entry = (is_by_interest || most.is_some()).then(|| on.stored().messages.logged().get(sequence).copied());
    let Some(entry) = entry.flatten() else { return };
    if is_by_interest && !is_needed(on, sequence, entry, None) {
        remove(on, &[sequence], Why::Requested);
    } else if trim_subject(on, entry.subject).is_err() {
        let subject = on.stored().messages.subject_of(entry).as_bytes().into();
        on.do_next(Work::TrimSubject(subject));
    }
}

/// Removes a subject's oldest messages while it has more than the stream's limit.
pub fn trim_subject(on: &mut StreamCall<'_, '_>, subject: SubjectKey) -> Result<(), Pause> {
    let is_over = |on: &StreamCall<'_, '_>| {
        !on.config().max_msgs_per_subject.allows(on.stored().messages.subjects()[subject].count())
    };
    while is_over(on) {
        let search = stored(on.store, on.id()).messages.search_on(subject, 0, &mut on.env.cx.budget);
        match search.map_err(|unread| on.fetch(unread, true))? {
            Search::Found(oldest) => on.entry(oldest).map(|_| remove(on, &[oldest], Why::Requested))?,
            // A search for one subject keeps its own place, unless a damaged file may hide the oldest message.
            Search::Paused(_) if on.stored().messages.files().knows_all_subjects() => {}
            Search::Paused(_) | Search::None => return Err(Pause::Damaged),
        }
        if is_over(on) {
            on.step()?;
        }
    }
    Ok(())
}

/// Removes a step's worth of the oldest messages while the stream is over its limits, and succeeds once it is within
/// them. Behind a damaged part of a file it stays over them, until all of that file is due.
#[inline]
pub fn trim(on: &mut StreamCall<'_, '_>) -> Result<(), Pause> {
    let (messages, config) = (&on.stored().messages, on.config());
    let is_within = |count, bytes| config.max_msgs.allows(count) && config.max_bytes.allows(bytes);
    let (mut count, mut bytes, mut oldest, mut outcome) = (messages.count(), messages.bytes(), Vec::new(), Ok(()));
    // The messages that others have replaced go first, since that may be enough.
    if is_within(count, bytes) || on.stream.work.iter().take(2).any(Work::is_replacing) {
        return Ok(());
    }
    let is_all_due = |file: &&StreamFile| {
        !is_within(count - file.live().len() + 1, bytes - file.summary().map_or(0, |summary| summary.bytes) + 1)
    };
    // Without its summary a file counts for no bytes, so it is the first to go once the others are over the limit.
    let oldest_file = messages.files().iter().next().filter(is_all_due).map(|file| file.id);
    if let Some(id) = oldest_file {
        remove_file(on, id, Why::Trimmed);
        return Err(Pause::Step);
    }
    for next in messages.entries_from(0).take(step_size(on)) {
        let Ok((sequence, entry)) = next.inspect_err(|&unread| outcome = Err(unread)) else { break };
        (count, bytes) = (count - 1, bytes - u64::from(entry.size));
        oldest.push(sequence);
        if is_within(count, bytes) {
            break;
        }
    }
    let is_done = is_within(count, bytes);
    remove(on, &oldest, Why::Trimmed);
    match outcome.map_err(|unread| on.fetch(unread, false)) {
        Ok(()) if !is_done => Err(Pause::Step),
        Ok(()) | Err(Pause::Damaged) => Ok(()),
        Err(pause) => Err(pause),
    }
}

/// Trims the stream. What that cannot finish now is done before any other work, so the limits hold for each message.
#[inline]
pub fn trim_first(on: &mut StreamCall<'_, '_>) {
    if trim(on).is_err() && !matches!(on.stream.work.front(), Some(Work::Trim)) {
        on.do_next(Work::Trim);
    }
}

/// Removes all that the stream's limits and its messages' TTLs call for by now.
pub fn catch_up(on: &mut StreamCall<'_, '_>) -> Result<(), Pause> {
    loop {
        match trim(on).and_then(|()| expire(on)) {
            Ok(Some(next)) if next <= on.env.cx.wall => on.step()?,
            Ok(_) | Err(Pause::Damaged) => return Ok(()),
            Err(Pause::Step) => on.step()?,
            Err(pause) => return Err(pause),
        }
    }
}

/// Removes a step's worth of the messages that are too old, and says when the next one is.
pub fn expire(on: &mut StreamCall<'_, '_>) -> Result<Option<Timestamp>, Pause> {
    let (messages, wall, most) = (&stored(on.store, on.id()).messages, on.env.cx.wall, step_size(on));
    let (mut expired, mut next, mut unread) = (Vec::new(), None, None::<Unread>);
    if let Some(max_age) = on.config().max_age.get().filter(|_| !on.config().sealed) {
        let oldest = messages.files().from(on.stream.ages_from).next();
        if let Some(id) =
            oldest.filter(|file| last_time_of(on, file).is_some_and(|it| it + max_age <= wall)).map(|it| it.id)
        {
            remove_file(on, id, Why::Trimmed);
            return Err(Pause::Step);
        }
        for (seen, found) in messages.entries_from(on.stream.ages_from).enumerate() {
            let Ok((sequence, entry)) = found.inspect_err(|&it| unread = Some(it)) else { break };
            on.stream.ages_from = sequence;
            if entry.time() + max_age > wall || seen == most {
                next = Some(entry.time() + max_age);
                break;
            }
            expired.extend(messages.expiry(sequence).is_none_or(|it| it.at.is_some()).then_some(sequence));
        }
    }
    let is_due = |it: &u64| messages.expiry(*it).and_then(|it| it.at).is_some_and(|at| at <= wall);
    let due = messages.deadlines().keys().take_while(is_due).take(most);
    expired.extend(due.filter(|&it| messages.entry(it).inspect_err(|&it| _ = unread.get_or_insert(it)).is_ok()));
    expired.sort_unstable();
    expired.dedup();
    let marked = if on.config().subject_delete_marker_ttl.get().is_some() { emptied(on, &expired) } else { Vec::new() };
    remove(on, &expired, Why::Trimmed);
    marked.iter().for_each(|subject| leave_marker(on, subject));
    match unread {
        Some(unread) => Err(on.fetch(unread, false)),
        None => Ok(next.into_iter().chain(on.stored().messages.deadlines().next()).min()),
    }
}

/// Gives a time by which all of a file's messages had come, if the file may be removed as a whole at the stream's age.
///
/// Delete markers and messages' own TTLs need a look at each message. A damaged file does not allow that, so it goes as a
/// whole unless it may have a message that never expires.
fn last_time_of(on: &StreamCall<'_, '_>, file: &StreamFile) -> Option<Timestamp> {
    let (stream, has_markers) = (on.stored(), on.config().subject_delete_marker_ttl.get().is_some());
    let mut own_ttls = stream.messages.expiries().iter_from(file.id.first).take_while(|it| it.0 <= file.last());
    let last_time = stream.messages.files().from(file.id.first).find_map(StreamFile::last_time);
    let is_plain = match (file.damage(), file.summary()) {
        (None, _) => !has_markers && own_ttls.next().is_none(),
        (Some(_), Some(_)) => own_ttls.all(|(_, expiry)| expiry.at.is_some()),
        (Some(_), None) => !on.config().allow_msg_ttl,
    };
    is_plain.then(|| last_time.unwrap_or(stream.head.last_time))
}

/// Gives the subjects that these messages leave empty, unless the last of them is only a marker.
fn emptied(on: &StreamCall<'_, '_>, expired: &[u64]) -> Vec<Box<[u8]>> {
    let (messages, mut counts) = (&on.stored().messages, HashMap::<SubjectKey, u64>::default());
    let subject = |&sequence: &u64| {
        let entry = messages.entry(sequence).ok()??;
        let count = counts.entry(entry.subject).and_modify(|count| *count += 1).or_insert(1);
        let is_last = *count == messages.subjects()[entry.subject].count();
        (is_last && !messages.expiry(sequence).is_some_and(|it| it.is_marker))
            .then(|| messages.subject_of(entry).as_bytes().into())
    };
    expired.iter().filter_map(subject).collect()
}

/// Appends the message that tells watchers of a subject that its last message has expired. It needs room on the disk.
fn leave_marker(on: &mut StreamCall<'_, '_>, subject: &[u8]) {
    let ttl = on.config().subject_delete_marker_ttl.get().unwrap_or_default();
    let headers = Builder::default().with(headers::MARKER_REASON, "MaxAge");
    let headers = headers.with(headers::TTL, format_args!("{}s", ttl.as_secs_f64())).with(headers::ROLLUP, "sub");
    let marker = headers.message(subject, &[]);
    let room = on.store.log.room_to_publish(on.env.cx.now, Appended::OVERHEAD + marker.as_bytes().len());
    if room == Room::Ready && on.stored().head.last < MAX_SEQUENCE {
        let size = headers::stored_size(on.config().storage, &marker.view().draft());
        on.append(*marker.view(), size, |new| new.expiry = Some(Expiry { at: Some(new.time + ttl), is_marker: true }));
    }
}

/// Removes the messages in a range that pass the filters, and counts them in the work's progress.
pub fn purge(on: &mut StreamCall<'_, '_>, filters: &[SubjectFilter], range: Range<u64>) -> Result<(), Pause> {
    while let Some(first) = Some(on.stream.progress.at.unwrap_or(range.start)).filter(|&first| first < range.end) {
        let (messages, budget) = (&stored(on.store, on.id()).messages, &mut on.env.cx.budget);
        let file = messages.files().from(first).next().filter(|file| first <= file.first() && file.last() < range.end);
        if let Some(file) = file.filter(|file| messages.count_in_file(file, filters, budget) == Some(file.live().len()))
        {
            (on.stream.progress.at, on.stream.progress.count) =
                (Some(file.last() + 1), on.stream.progress.count + file.live().len());
            remove_file(on, file.id, Why::Requested);
        } else {
            // A step ends with its file, since the next may go as a whole.
            let end = messages.files().from(first).next().map_or(range.end, |file| range.end.min(file.last() + 1));
            purge_some(on, filters, first..end)?;
        }
        on.step()?;
    }
    Ok(())
}

/// Removes a step's worth of the messages that pass, and moves the work's progress after them.
fn purge_some(on: &mut StreamCall<'_, '_>, filters: &[SubjectFilter], mut range: Range<u64>) -> Result<(), Pause> {
    let (messages, mut found, most, mut outcome) =
        (&stored(on.store, on.id()).messages, Vec::new(), step_size(on), Ok(()));
    while !range.is_empty() && found.len() < most && !on.env.cx.is_busy() && outcome.is_ok() {
        outcome = messages.search(filters, range.start, &mut on.env.cx.budget).and_then(|search| {
            range.start = match search {
                Search::Found(sequence) if sequence < range.end => {
                    messages.entry(sequence)?;
                    found.push(sequence);
                    sequence + 1
                }
                Search::Found(sequence) | Search::Paused(sequence) => sequence,
                Search::None => u64::MAX,
            };
            Ok(())
        });
    }
    remove(on, &found, Why::Requested);
    (on.stream.progress.at, on.stream.progress.count) =
        (Some(range.start), on.stream.progress.count + found.len() as u64);
    outcome.map_err(|unread| on.fetch(unread, true))
}

/// Goes through all the messages, and removes those that the stream's settings and consumers no longer call for.
pub fn sweep(on: &mut StreamCall<'_, '_>) -> Result<(), Pause> {
    let (is_by_interest, limit) = (on.config().retention == Retention::Interest, on.config().max_msgs_per_subject);
    let has_excess =
        || limit.get().is_some() && on.stored().messages.subjects().iter().any(|it| !limit.allows(it.count()));
    if on.stream.progress.at.is_none() && !is_by_interest && !has_excess() {
        return Ok(());
    }
    loop {
        let (messages, first) = (&on.stored().messages, on.stream.progress.at.unwrap_or(0));
        let (mut unwanted, mut removed, mut next, mut outcome) = (Vec::new(), HashMap::default(), None, Ok(()));
        for found in messages.entries_from(first).take(step_size(on)) {
            let Ok((sequence, entry)) = found.inspect_err(|&unread| outcome = Err(unread)) else { break };
            // The oldest come first, so a message is in excess if its subject has too many when its turn comes.
            let left = messages.subjects()[entry.subject].count() - removed.get(&entry.subject).unwrap_or(&0);
            if !limit.allows(left) || is_by_interest && !is_needed(on, sequence, entry, None) {
                *removed.entry(entry.subject).or_insert(0) += 1;
                unwanted.push(sequence);
            }
            next = Some(sequence + 1);
        }
        on.env.cx.budget.spend_on_matching(step_size(on) * (4 + on.stream.consumers.len()));
        on.stream.progress.at = next.or(Some(first));
        remove(on, &unwanted, Why::Requested);
        match outcome.map_err(|unread| (unread, on.fetch(unread, true))) {
            Ok(()) if next.is_none() => return Ok(()),
            Ok(()) => {}
            Err((unread, Pause::Damaged)) => {
                on.stream.progress.at = on.store.streams.file(unread.file).map(|file| file.last() + 1).or(next);
            }
            Err((_, pause)) => return Err(pause),
        }
        on.step()?;
    }
}
