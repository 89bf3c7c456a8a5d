//! Gathers the messages of an atomic batch, and appends them all or none when its last one asks for that.

use std::time::Duration;

use super::answers::Answer;
use super::append::{self, Ahead, Stop, refused};
use super::call::StreamCall;
use super::headers::{self, Builder, text};
use super::schedules::Change;
use super::stream::{Batch, Pause};
use crate::mesh::AckMode;
use crate::message::{MessageRef, SharedMessage};
use crate::partition::store::{Record, Sighting};
use crate::placement::ShardId;
use crate::time::Time;

const MAX_ID_BYTES: usize = 64;
const MAX_MESSAGES: usize = 1000;
/// The most open batches of one stream.
const MAX_OPEN: usize = 50;
/// The most bytes of one batch, which is appended in one turn.
const MAX_BYTES: usize = 16 * 1024 * 1024;
/// A batch is given up after it has had no message for this long.
const PATIENCE: Duration = Duration::from_secs(10);

/// Takes a message that has a batch's ID.
#[cold]
pub fn publish(
    on: &mut StreamCall<'_, '_>,
    home: Option<ShardId>,
    ack: &AckMode,
    message: &MessageRef<'_>,
) -> Result<(), Pause> {
    let id = text(message.headers(), headers::BATCH_ID).unwrap_or_default();
    let result = match add(on, id, message) {
        Ok(Some(result)) => Ok(result),
        Ok(None) => {
            // A confirm promises that the message is stored, which is not so before its batch is committed.
            if let AckMode::Part { .. } = ack {
                Err(refused(400, 10177, "only the last message of a batch can be confirmed"))
            } else {
                let inbox = message.reply().filter(|_| matches!(ack, AckMode::Stream));
                inbox
                    .into_iter()
                    .for_each(|it| on.answer(Answer::Reply(Builder::default().message(it.as_bytes(), &[]))));
                return Ok(());
            }
        }
        Err(Stop::Pause(pause)) => return Err(pause),
        Err(Stop::Repeat(_)) => Err(refused(400, 10201, "atomic publish batch contains duplicate message id")),
        Err(refusal) => Err(refusal),
    };
    abandon(on, id);
    let count = result.as_ref().map_or(0, |&(_, count)| count);
    append::answer(on, home, ack, message, result.map(|(last, _)| last), Some((id, count)))
}

/// Gives the number of the batch's last message, and the count of its messages, if this one commits it.
fn add(on: &mut StreamCall<'_, '_>, id: &str, message: &MessageRef<'_>) -> Result<Option<(u64, usize)>, Stop> {
    let (own, incomplete) = (message.headers(), || refused(400, 10176, "atomic publish batch is incomplete"));
    if !on.config().allow_atomic {
        return Err(refused(400, 10174, "atomic publish is disabled"));
    } else if !(1..=MAX_ID_BYTES).contains(&id.len()) {
        return Err(refused(400, 10179, "atomic publish batch ID is invalid"));
    }
    let number = text(own, headers::BATCH_SEQUENCE).and_then(|it| it.parse::<usize>().ok());
    let number = number.ok_or_else(|| refused(400, 10175, "atomic publish sequence is missing"))?;
    let (count, bytes) = on.stream.batches.get(id).map_or((0, 0), |batch| (batch.messages.len(), batch.bytes));
    let most_in_all = (on.env.cx.memory_share() / 8).max(MAX_BYTES);
    if number != count + 1 {
        return Err(incomplete());
    } else if count == 0 && on.stream.batches.len() >= MAX_OPEN || on.shared.batch_bytes > most_in_all {
        return Err(refused(429, 10210, "atomic publish too many inflight"));
    } else if number > MAX_MESSAGES && text(own, headers::BATCH_COMMIT) != Some("eob") {
        return Err(refused(400, 10199, format_args!("atomic publish batch is too large: {MAX_MESSAGES}")));
    } else if bytes + message.size() > MAX_BYTES {
        return Err(refused(400, 10199, format_args!("atomic publish batch is too large: {MAX_BYTES} bytes")));
    } else if own.get(headers::EXPECTED_ID).is_some() {
        return Err(refused(
            400,
            10177,
            format_args!("atomic publish unsupported header used: {}", headers::EXPECTED_ID),
        ));
    }
    let last = match text(own, headers::BATCH_COMMIT) {
        Some("1") => Some(message.share()),
        // The message only marks the end of the batch.
        Some("eob") if count > 0 => None,
        Some("eob") => return Err(incomplete()),
        Some(_) => return Err(refused(400, 10200, "atomic publish batch commit is invalid")),
        None => {
            let ends_at = on.env.cx.now + PATIENCE;
            let batch = on.stream.batches.entry(id.into()).or_insert(Batch { messages: Vec::new(), bytes: 0, ends_at });
            batch.messages.push(message.share());
            (batch.bytes, batch.ends_at) = (bytes + message.size(), ends_at);
            on.shared.batch_bytes += message.size();
            on.wake(None);
            return Ok(None);
        }
    };
    let earlier = on.stream.batches.get(id).into_iter().flat_map(|batch| batch.messages.iter().cloned());
    let all = Vec::from_iter(earlier.chain(last));
    commit(on, &all).map(|last| Some((last, all.len())))
}

fn commit(on: &mut StreamCall<'_, '_>, all: &[SharedMessage]) -> Result<u64, Stop> {
    let (views, mut rooms) = (Vec::from_iter(all.iter().map(SharedMessage::view)), vec![Vec::new(); all.len()]);
    let drafts =
        Vec::from_iter(views.iter().zip(&mut rooms).map(|(message, room)| append::to_keep(on, **message, room)));
    let (mut ahead, mut terms, mut name_bytes) = (Ahead::default(), Vec::<(append::Terms, Change<'_>)>::new(), 0);
    let (mut subjects, mut keys) = (foldhash::HashSet::default(), foldhash::HashSet::default());
    for (message, draft) in views.iter().zip(&drafts) {
        // The search for an expected subject must not go on from another message's place.
        let (own, change) = serve_whole(on, |on| append::check_published(on, message, draft, ahead))?;
        let is_written = !subjects.insert(draft.address.as_bytes());
        if own.key.is_some_and(|key| !keys.insert(key)) {
            return Err(Stop::Repeat(0));
        } else if is_written && draft.headers.get(headers::EXPECTED_SUBJECT_SEQUENCE).is_some() {
            return Err(refused(400, 10164, "wrong last sequence"));
        }
        let size = headers::stored_size(on.config().storage, draft);
        let schedules = ahead.schedules + usize::from(change.starts.is_some());
        ahead = Ahead { messages: ahead.messages + 1, bytes: ahead.bytes + u64::from(size), schedules };
        name_bytes += change.starts.map_or(0, |(_, user)| user.len());
        // A schedule is stopped only after the whole batch, since a crash may yet take that back.
        terms.push((own, Change { stops: None, ..change }));
    }
    append::make_room(on, 2 * drafts.len(), ahead.bytes as usize + name_bytes, None)?;
    let (first, last) = (on.stored().head.last + 1, on.stored().head.last + ahead.messages);
    let mut sightings = Vec::new();
    for (draft, &terms) in drafts.iter().zip(&terms) {
        // The IDs are logged after the whole batch, so that one that a crash cuts off can be sent again.
        append::write_published(on, draft, terms, |new| {
            sightings.extend(new.key.take().map(|(key, at)| Sighting { key, at, outcome: new.sequence }));
            new.batch_end = Some(last);
        });
    }
    if !sightings.is_empty() {
        on.store.commit(&Record::StreamKeys(sightings));
    }
    (first..).zip(drafts.iter().zip(terms)).for_each(|(at, (draft, terms))| append::follow_up(on, at, draft, terms.0));
    Ok(last)
}

/// Runs a check that must not pause for a long search, since a batch's checks start again after a pause.
fn serve_whole<T>(
    on: &mut StreamCall<'_, '_>,
    check: impl FnOnce(&mut StreamCall<'_, '_>) -> Result<T, Stop>,
) -> Result<T, Stop> {
    let before = std::mem::take(&mut on.env.cx.budget);
    let result = check(on);
    on.env.cx.budget.add(&before);
    match (result, on.stream.progress.at.take()) {
        (Err(Stop::Pause(Pause::Step)), _) => {
            Err(refused(400, 10177, "an expected subject in a batch takes too long to find; name it without wildcards"))
        }
        (result, _) => result,
    }
}

pub fn abandon(on: &mut StreamCall<'_, '_>, id: &str) {
    on.shared.batch_bytes -= on.stream.batches.remove(id).map_or(0, |batch| batch.bytes);
}

/// Gives up the batches whose publishers have gone quiet, and says when the next one is due.
pub fn expire(on: &mut StreamCall<'_, '_>) -> Option<Time> {
    let ended = on.stream.batches.extract_if(.., |_, batch| batch.ends_at <= on.env.cx.now);
    on.shared.batch_bytes -= ended.map(|(_, batch)| batch.bytes).sum::<usize>();
    on.stream.batches.values().map(|batch| batch.ends_at).min()
}
