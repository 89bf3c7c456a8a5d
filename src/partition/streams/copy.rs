//! Copies messages between streams, for mirrors and sources.
//!
//! ```text
//! target ── Copy ───► origin    from where it has come so far; the origin keeps the request until it has something
//!        ◄─ Copied ──           some committed messages, which the target appends before it asks again
//! ```
//!
//! The target logs its place in the origin with each message, so none is copied twice.

use std::time::Duration;

use super::answers::Answer;
use super::append::{self, Ahead, Stop, subject_of};
use super::call::StreamCall;
use super::headers::{self, Builder};
use super::origin::{key_now, key_of};
use super::requests;
use super::stream::Pause;
use crate::address::Subject;
use crate::address::escape::nats_text;
use crate::catalog::stream::{Source, Start, StoredMessage, SubjectFilter};
use crate::mesh::ToPartition;
use crate::mesh::stream::{CopyRequest, ToStream};
use crate::message::Draft;
use crate::message::stored::Refusal;
use crate::time::Time;

/// The most messages and bytes in one answer.
const BATCH: (usize, usize) = (1024, 512 * 1024);
/// How long a target waits after a message has found no room.
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Asks each origin that has not been asked for its next messages, and says when to try again.
pub fn ask(on: &mut StreamCall<'_, '_>) -> Option<Time> {
    let (definition, now) = (on.stream.definition.clone(), on.env.cx.now);
    let mut origins = std::mem::take(&mut on.stream.origins);
    for source in definition.config.origins() {
        let Some(stream) = on.env.catalog.find_stream(&source.name).cloned() else { continue };
        let (key, head) = (key_of(source, &stream), &super::call::stored(on.store, definition.id).head);
        let mut origin = origins.remove(&key).unwrap_or_default();
        on.env.cx.budget.spend_on_subscription(1);
        if !origin.is_asked && origin.retry_at.is_none_or(|at| at <= now) {
            let logged = head_position(&head.origins, key);
            let start = match (origin.next.max(logged), source.opt_start_time) {
                (Some(next), _) => Start::Sequence(next),
                (None, Some(time)) => Start::Time(time),
                (None, None) => Start::Sequence(source.opt_start_seq),
            };
            let sources = source.subject_transforms.iter().map(|it| it.src.clone());
            let filters: Vec<SubjectFilter> = source.filter_subject.iter().cloned().chain(sources).collect();
            let request = CopyRequest {
                target: (on.env.cx.shard, definition.id),
                user: definition.user.clone(),
                key,
                start,
                filters,
            };
            origin.owner = stream.owner(&on.env.cx.placement);
            on.env.cx.send(origin.owner, ToPartition::Stream(stream.id, Box::new(ToStream::Copy(request))));
            (origin.is_asked, origin.retry_at) = (true, None);
        }
        on.stream.origins.insert(key, origin);
    }
    on.stream.origins.values().filter_map(|origin| origin.retry_at).min()
}

fn head_position(origins: &[(u64, u64)], key: u64) -> Option<u64> {
    origins.binary_search_by_key(&key, |it| it.0).ok().map(|index| origins[index].1)
}

/// Answers a target with the messages that its maker may read. Says whether there was anything to tell.
pub fn give(on: &mut StreamCall<'_, '_>, request: &CopyRequest) -> Result<bool, Pause> {
    let Some(user) = on.user(&request.user) else { return Ok(false) };
    let (messages, next) = requests::find_from(on, &user, request.start, &request.filters, BATCH)?;
    if messages.is_empty() && request.start == Start::Sequence(next) {
        return Ok(false);
    }
    let lag = on.stored().messages.count_from(next);
    let (shard, target) = request.target;
    let copied = ToStream::Copied { key: request.key, messages, next, lag };
    on.answer(Answer::Post(shard, ToPartition::Stream(target, Box::new(copied)).into()));
    Ok(true)
}

/// Appends an origin's messages. Those that find no room are asked for again later.
pub fn take(on: &mut StreamCall<'_, '_>, key: u64, messages: &[StoredMessage], next: u64) -> Result<(), Pause> {
    let definition = on.stream.definition.clone();
    let Some(source) = definition.config.origins().find(|source| key_now(on, source) == Some(key)) else {
        return Ok(());
    };
    let mut refused_at = None;
    for copied in &messages[on.stream.progress.count as usize..] {
        on.step()?;
        match append_one(on, source, key, copied) {
            Err(Stop::Pause(pause)) => return Err(pause),
            Err(Stop::Refused(Refusal::BacklogFull | Refusal::DiskFull, _)) => {
                refused_at = Some(copied.sequence);
                break;
            }
            _ => on.stream.progress.count += 1,
        }
    }
    if let Some(origin) = on.stream.origins.get_mut(&key) {
        (origin.is_asked, origin.next) = (false, Some(refused_at.unwrap_or(next)));
        origin.retry_at = refused_at.map(|_| on.env.cx.now + RETRY_AFTER);
    }
    on.wake(None);
    Ok(())
}

fn append_one(on: &mut StreamCall<'_, '_>, source: &Source, key: u64, copied: &StoredMessage) -> Result<(), Stop> {
    let (message, is_mirror) = (copied.message.view(), on.config().mirror.is_some());
    let (original, mut changed, mut changed_again) = (Subject::trusted(subject_of(*message)), Vec::new(), Vec::new());
    let transform = source.subject_transforms.iter().find(|it| it.apply(original, &mut changed));
    let subject = if transform.is_some() { Subject::trusted(&changed) } else { original };
    let is_changed_again =
        on.config().subject_transform.as_ref().is_some_and(|it| it.apply(subject, &mut changed_again));
    let subject = if is_changed_again { Subject::trusted(&changed_again) } else { subject };
    let from = transform.map(|it| it.src.as_str()).or(source.filter_subject.as_ref().map(SubjectFilter::as_str));
    let (to, original) = (transform.map_or(">", |it| &*it.dest), nats_text(original.as_bytes()));
    let place =
        (!is_mirror).then(|| format!("{} {} {} {to} {original}", source.name, copied.sequence, from.unwrap_or(">")));
    let own = Builder::default()
        .maybe(headers::SOURCE, place)
        .with_own(message.headers(), |it| !append::is_for_one_stream(it));
    let draft = Draft { headers: own.as_ref(), ..Draft::new(subject, message.payload()) };
    let terms = append::terms_of_copy(on, draft.headers);
    let is_repeat = terms.key.is_some_and(|key| on.store.recall_in_stream(on.env.cx.now, key).is_some());
    let head = &on.stored().head;
    let is_known = head_position(&head.origins, key).is_some_and(|next| copied.sequence < next);
    if is_repeat || is_known || on.config().sealed || is_mirror && copied.sequence <= head.last {
        return Ok(());
    }
    let time = copied.time.max(head.last_time);
    append::check_limits(on, &draft, Ahead::default(), terms.rollup)?;
    append::make_room(on, 1, headers::stored_size(on.config().storage, &draft) as usize + 1024, None)?;
    let sequence = append::write(on, &draft, terms, |new| {
        new.origin = Some((key, copied.sequence + 1));
        if is_mirror {
            (new.sequence, new.time) = (copied.sequence, time);
        }
    });
    append::follow_up(on, sequence, &draft, terms);
    Ok(())
}
