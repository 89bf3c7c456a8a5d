//! Decides whether a stream takes a message, appends it, and answers its publisher once that is committed.

use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use super::answers::Answer;
use super::call::{StreamCall, stored};
use super::filing;
use super::headers::{self, Builder, read_ttl, text};
use super::removal::{self, Why};
use super::retention;
use super::schedules;
use super::stream::{Pause, Work};
use crate::access::{Hint, User};
use crate::address::escape::nats_text;
use crate::address::{Address, Subject};
use crate::catalog::stream::{Discard, Gap, StreamError, StreamRequest, SubjectFilter};
use crate::log::Room;
use crate::mesh::{AckMode, DeadLetter, PartResult, ToPartition, ToShard};
use crate::message::stored::{Claim, DedupeKey, MessageId, Refusal};
use crate::message::{Draft, HeadersRef, MAX_SEQUENCE, Message, MessageRef};
use crate::partition::store::streams::{Appended, Expiry, Head, Search, StreamRecord};
use crate::partition::store::{Record, Sighting};
use crate::placement::ShardId;

/// Why a message has not been appended.
pub enum Stop {
    Pause(Pause),
    /// The stream has had it before, under this number.
    Repeat(u64),
    /// The error is for JetStream's clients, and the refusal for all others.
    Refused(Refusal, Box<StreamError>),
}

/// What a message's headers ask for, once that has been checked.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    pub key: Option<DedupeKey>,
    /// It is `Some(None)` for a message that never expires.
    pub ttl: Option<Option<Duration>>,
    pub rollup: Option<Rollup>,
    /// It stops the schedule that its header `Nats-Scheduler` names.
    pub stops_schedule: bool,
}

/// Which earlier messages a message replaces.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rollup {
    Subject,
    All,
}

/// What the stream will be like once the earlier messages of a batch are in it.
#[derive(Clone, Copy, Default)]
pub struct Ahead {
    pub messages: u64,
    pub bytes: u64,
    pub schedules: usize,
}

impl From<Pause> for Stop {
    fn from(pause: Pause) -> Self {
        Self::Pause(pause)
    }
}

#[cold]
pub fn refused(code: u16, err_code: u16, text: impl std::fmt::Display) -> Stop {
    Stop::Refused(Refusal::ByStream, Box::new(StreamError::new(code, err_code, text)))
}

#[cold]
fn no_room(refusal: Refusal, text: impl std::fmt::Display) -> Stop {
    Stop::Refused(refusal, Box::new(StreamError::store_failed(text)))
}

/// Takes a message that has been published to the stream's subjects.
#[inline]
pub fn publish(
    on: &mut StreamCall<'_, '_>,
    home: Option<ShardId>,
    ack: &AckMode,
    message: &MessageRef<'_>,
) -> Result<(), Pause> {
    let claim = ack.claim().map(|claim| own_claim(on, claim));
    if let Some((result, _)) = claim.and_then(|claim| on.store.recall(on.env.cx.now, Some(&claim), None)) {
        answer_part(on, home, ack, message, result);
        return Ok(());
    }
    let mut subject = std::mem::take(&mut on.shared.scratch[0]);
    let draft = to_keep(on, **message, &mut subject);
    let result = check_published(on, message, &draft, Ahead::default()).and_then(|(terms, change)| {
        make_room(on, 1, message.size() + draft.address.as_bytes().len(), claim)?;
        let sequence = write_published(on, &draft, (terms, change), |new| new.claim = claim);
        follow_up(on, sequence, &draft, terms);
        Ok(sequence)
    });
    on.shared.scratch[0] = subject;
    if let (Some(claim), Err(Stop::Refused(refusal, _))) = (&claim, &result) {
        on.store.refuse(claim, *refusal);
    }
    answer(on, home, ack, message, result, None)
}

/// Takes a scheduled message that is due. Its sender keeps it, and sends it again, until the answer says that it is here.
#[cold]
pub fn letter(
    on: &mut StreamCall<'_, '_>,
    home: Option<ShardId>,
    letter: &DeadLetter,
    message: &MessageRef<'_>,
) -> Result<(), Pause> {
    let scope = [&on.id().0.to_le_bytes()[..], b"letter"].concat();
    let refusal = match append_once(on, letter.key.map(|key| DedupeKey::new(&scope, &key.0)), message) {
        Ok(()) | Err(Stop::Repeat(_)) => None,
        Err(Stop::Refused(refusal, _)) => Some(refusal),
        Err(Stop::Pause(pause)) => return Err(pause),
    };
    if let Some(home) = home {
        on.answer_after_all(Answer::Post(home, ToPartition::DeadLettered(Box::new(*letter), refusal).into()));
    }
    Ok(())
}

/// Appends a letter's message, unless the stream has had a letter with this key.
fn append_once(on: &mut StreamCall<'_, '_>, key: Option<DedupeKey>, message: &MessageRef<'_>) -> Result<(), Stop> {
    if let Some(sequence) = key.and_then(|key| on.store.recall_letter_in_stream(key)) {
        return Err(Stop::Repeat(sequence));
    }
    let mut subject = Vec::new();
    let draft = to_keep(on, **message, &mut subject);
    let terms = check(on, &draft, Ahead::default())?;
    make_room(on, 2, message.size() + draft.address.as_bytes().len(), None)?;
    // The letter's key is in the message's record, so that no crash parts the two. The publisher's own ID follows.
    let (key, mut own_id) = (key.map(|key| (key, on.env.cx.now + on.store.id_window())), None);
    let sequence = write(on, &draft, terms, |new| own_id = std::mem::replace(&mut new.key, key));
    if let Some((key, at)) = own_id {
        on.store.commit(&Record::StreamKeys(vec![Sighting { key, at, outcome: sequence }]));
    }
    follow_up(on, sequence, &draft, terms);
    Ok(())
}

/// A producer's numbers are remembered apart for each stream, since the owner of the message's family sees them too.
#[inline]
fn own_claim(on: &StreamCall<'_, '_>, mut claim: Claim) -> Claim {
    claim.producer.0 = DedupeKey::new(&on.id().0.to_le_bytes(), &claim.producer.0).0;
    claim
}

/// Gives a message as the stream keeps it: under the subject that its transform gives, and for no receiver to answer.
#[inline]
pub fn to_keep<'m>(on: &StreamCall<'_, '_>, message: Message<'m>, room: &'m mut Vec<u8>) -> Draft<'m> {
    let subject = Subject::trusted(subject_of(message));
    let is_changed = on.config().subject_transform.as_ref().is_some_and(|it| it.apply(subject, room));
    let subject = if is_changed { Subject::trusted(room) } else { subject };
    Draft { headers: message.headers(), ..Draft::new(subject, message.payload()) }
}

#[inline]
pub fn subject_of(message: Message<'_>) -> &[u8] {
    let Address::Subject(subject) = message.address() else { unreachable!("no stream keeps a channel") };
    subject.as_bytes()
}

/// Succeeds if the stream takes a published message as `draft`, with what that does to its schedules.
#[inline]
pub fn check_published<'m>(
    on: &mut StreamCall<'_, '_>,
    message: &MessageRef<'m>,
    draft: &Draft<'_>,
    ahead: Ahead,
) -> Result<(Terms, schedules::Change<'m>), Stop> {
    let change =
        schedules::check(on, message, draft, ahead.schedules).map_err(|(refusal, why)| Stop::Refused(refusal, why))?;
    Ok((Terms { stops_schedule: change.stops.is_some(), ..check(on, draft, ahead)? }, change))
}

/// Succeeds if the stream takes the message.
#[inline]
pub fn check(on: &mut StreamCall<'_, '_>, draft: &Draft<'_>, ahead: Ahead) -> Result<Terms, Stop> {
    if on.config().sealed {
        return Err(refused(400, 10109, "invalid operation on sealed stream"));
    }
    if !on.config().max_msg_size.allows((headers::block_size(draft.headers) + draft.payload.len()) as u64) {
        let error = StreamError::new(400, 10054, "message size exceeds maximum allowed");
        return Err(Stop::Refused(Refusal::OverMaxBytes, Box::new(error)));
    }
    let terms = if draft.headers.is_empty() {
        Terms::default()
    } else {
        check_headers(on, draft, ahead).map_err(|stop| refuse_if_damaged(on, stop))?
    };
    check_limits(on, draft, ahead, terms.rollup).map(|()| terms)
}

#[cold]
fn refuse_if_damaged(on: &StreamCall<'_, '_>, stop: Stop) -> Stop {
    if let Stop::Pause(Pause::Damaged) = stop { Stop::Refused(Refusal::ByStream, Box::new(on.damage())) } else { stop }
}

#[inline]
pub fn check_limits(
    on: &StreamCall<'_, '_>,
    draft: &Draft<'_>,
    ahead: Ahead,
    rollup: Option<Rollup>,
) -> Result<(), Stop> {
    let (config, stream) = (on.config(), on.stored());
    let (messages, size) = (&stream.messages, u64::from(headers::stored_size(config.storage, draft)));
    if !config.max_bytes.allows(size) && config.discard == Discard::Old {
        return Err(no_room(Refusal::OverMaxBytes, "message too large"));
    } else if stream.head.last + ahead.messages >= MAX_SEQUENCE {
        return Err(no_room(Refusal::BacklogFull, "the stream has used up its sequence numbers; make a new one"));
    } else if on.store.streams.index_bytes() > on.env.cx.memory_share() / 2 && would_grow(on, draft, size) {
        let why = "the streams' indexes have taken their half of limits.memory; limit or purge a stream, or raise that";
        return Err(no_room(Refusal::BacklogFull, why));
    } else if config.discard == Discard::Old {
        return Ok(());
    }
    let siblings = messages.on_subject(draft.address.as_bytes());
    let replaced = siblings.filter(|it| !config.max_msgs_per_subject.allows(it.count() + 1));
    // The size of a filed message is not at hand, so the new one must fit without its room.
    let freed =
        replaced.map(|it| it.first_if_logged().and_then(|it| messages.logged().get(it)).map_or(0, |it| it.size.into()));
    if freed.is_some() && config.discard_new_per_subject && rollup.is_none() {
        Err(no_room(Refusal::BacklogFull, "maximum messages per subject exceeded"))
    } else if freed.is_none() && !config.max_msgs.allows(messages.count() + ahead.messages + 1) {
        Err(no_room(Refusal::BacklogFull, "maximum messages exceeded"))
    } else if !config.max_bytes.allows(messages.bytes() + ahead.bytes + size - freed.unwrap_or(0)) {
        Err(no_room(Refusal::BacklogFull, "maximum bytes exceeded"))
    } else {
        Ok(())
    }
}

/// Whether a message of this size would be added without pushing another out.
#[cold]
fn would_grow(on: &StreamCall<'_, '_>, draft: &Draft<'_>, size: u64) -> bool {
    let (config, messages) = (on.config(), &on.stored().messages);
    let siblings = messages.on_subject(draft.address.as_bytes()).map_or(0, |all| all.count());
    config.max_msgs.allows(messages.count() + 1)
        && config.max_bytes.allows(messages.bytes() + size)
        && config.max_msgs_per_subject.allows(siblings + 1)
}

#[inline(never)]
fn check_headers(on: &mut StreamCall<'_, '_>, draft: &Draft<'_>, ahead: Ahead) -> Result<Terms, Stop> {
    let (own, mut terms) = (draft.headers, Terms::default());
    if text(own, headers::EXPECTED_STREAM).is_some_and(|name| name != &*on.config().name) {
        return Err(refused(400, 10060, "expected stream does not match"));
    } else if own.get(headers::INCREMENT).is_some() {
        return Err(refused(400, 10168, "message counters is disabled"));
    }
    if let Some(ttl) = text(own, headers::TTL) {
        if !on.config().allow_msg_ttl {
            return Err(refused(400, 10166, "per-message TTL is disabled"));
        }
        terms.ttl = read_ttl(ttl).ok_or_else(|| refused(400, 10165, "invalid per-message TTL"))?;
    }
    check_expectations(on, draft, ahead)?;
    let id =
        [headers::ID, crate::message::ID_HEADER].into_iter().find_map(|name| own.get(name).filter(|id| !id.is_empty()));
    terms.key = id.map(|id| DedupeKey::new(&on.id().0.to_le_bytes(), id));
    if let Some(sequence) = terms.key.and_then(|key| on.store.recall_in_stream(on.env.cx.now, key)) {
        return Err(Stop::Repeat(sequence));
    }
    terms.rollup = match text(own, headers::ROLLUP).map(str::to_ascii_lowercase).as_deref() {
        None => None,
        Some(_) if !on.config().allow_rollup_hdrs || on.config().deny_purge => {
            return Err(refused(500, 10111, "rollup not permitted"));
        }
        Some("sub") => Some(Rollup::Subject),
        Some("all") => Some(Rollup::All),
        Some(other) => return Err(refused(500, 10111, format_args!("rollup value invalid: {other:?}"))),
    };
    Ok(terms)
}

fn check_expectations(on: &mut StreamCall<'_, '_>, draft: &Draft<'_>, ahead: Ahead) -> Result<(), Stop> {
    let (own, wrong) = (draft.headers, |last| refused(400, 10071, format_args!("wrong last sequence: {last}")));
    if let Some(expected) = text(own, headers::EXPECTED_SUBJECT_SEQUENCE) {
        let filter = match text(own, headers::EXPECTED_SUBJECT) {
            Some(text) => SubjectFilter::new(text).map_err(|error| refused(400, 10003, error))?,
            None => SubjectFilter::only(Subject::trusted(draft.address.as_bytes())),
        };
        let last = last_matching(on, &[filter])?.unwrap_or(0);
        (expected.parse() == Ok(last)).then_some(()).ok_or_else(|| wrong(last))?;
    } else if own.get(headers::EXPECTED_SUBJECT).is_some() {
        return Err(refused(400, 10193, "missing sequence for expected last sequence per subject"));
    }
    let last = on.stored().head.last;
    if text(own, headers::EXPECTED_SEQUENCE).is_some_and(|it| it.parse() != Ok(last + ahead.messages)) {
        return Err(wrong(last + ahead.messages));
    }
    let Some(expected) = own.get(headers::EXPECTED_ID).filter(|id| !id.is_empty()) else { return Ok(()) };
    if on.stream.last_id.is_none()
        && let Some(entry) = on.entry(last)?
    {
        on.stream.last_id = on.load(last, entry)?.message.view().headers().get(headers::ID).map(Vec::from);
    }
    match on.stream.last_id.as_deref().unwrap_or_default() {
        id if id == expected => Ok(()),
        id => Err(refused(400, 10070, format_args!("wrong last msg ID: {}", String::from_utf8_lossy(id)))),
    }
}

/// Finds the last message that passes the filters. It keeps its place in the work's progress while it searches.
pub fn last_matching(on: &mut StreamCall<'_, '_>, filters: &[SubjectFilter]) -> Result<Option<u64>, Pause> {
    loop {
        let last = on.stream.progress.at.unwrap_or(MAX_SEQUENCE);
        let search = stored(on.store, on.id()).messages.search_back(filters, last, &mut on.env.cx.budget);
        match search.map_err(|unread| on.fetch(unread, false)).inspect(|_| on.stream.progress.at = None)? {
            Search::Found(sequence) => return Ok(Some(sequence)),
            Search::None => return Ok(None),
            Search::Paused(sequence) => on.stream.progress.at = Some(sequence),
        }
        on.step()?;
    }
}

/// Succeeds if the log has room for this many messages, which have this many bytes in all.
#[inline]
pub fn make_room(on: &mut StreamCall<'_, '_>, count: usize, bytes: usize, claim: Option<Claim>) -> Result<(), Stop> {
    if filing::is_behind(on.store, on.env.cx, &on.stored().messages) {
        return Err(Pause::Disk.into());
    }
    // A batch may take several groups, each of which may start with padding.
    let padding = if count > 1 { (bytes / (256 * 1024) + 2) * 2 * crate::log::BLOCK + bytes / 4 } else { 0 };
    let size = count * Appended::OVERHEAD + bytes + padding + on.store.size_of_refusals(claim);
    match on.store.log.room_to_publish(on.env.cx.now, size) {
        Room::Ready => {
            on.store.log_refusals(claim);
            Ok(())
        }
        Room::Soon => Err(Pause::Disk.into()),
        Room::None => Err(no_room(Refusal::DiskFull, Refusal::DiskFull)),
    }
}

/// Logs a message that has been checked and has room, and gives its number. `change` may add to its record.
#[inline]
pub fn write(
    on: &mut StreamCall<'_, '_>,
    draft: &Draft<'_>,
    terms: Terms,
    change: impl FnOnce(&mut Appended<'_>),
) -> u64 {
    write_published(on, draft, (terms, schedules::Change::default()), change)
}

/// Does the same for a message that may start or stop a schedule.
#[inline]
pub fn write_published(
    on: &mut StreamCall<'_, '_>,
    draft: &Draft<'_>,
    (terms, scheduling): (Terms, schedules::Change<'_>),
    change: impl FnOnce(&mut Appended<'_>),
) -> u64 {
    let (mut bytes, config, now) = (std::mem::take(&mut on.shared.scratch[1]), on.config(), on.env.cx.now);
    bytes.clear();
    let (size, window) = (headers::stored_size(config.storage, draft), config.duplicate_window.get());
    // A watcher must see a subject's marker, so no message expires sooner than that would, unless it is the only one.
    let least = config.subject_delete_marker_ttl.get().filter(|_| config.max_msgs_per_subject.get() != Some(1));
    let is_marker = terms.ttl.is_some() && draft.headers.get(headers::MARKER_REASON).is_some();
    let sequence = on.append(draft.encode(&mut bytes), size, |new| {
        new.key = terms.key.zip(window.map(|window| now + window));
        new.expiry =
            terms.ttl.map(|ttl| Expiry { at: ttl.map(|it| new.time + it.max(least.unwrap_or_default())), is_marker });
        scheduling.add_to(new);
        change(new);
    });
    bytes.shrink_to(1024 * 1024);
    on.shared.scratch[1] = bytes;
    sequence
}

/// Appends a message of a stream queue's backlog, which keeps it for as long as this pauses.
pub fn queued(on: &mut StreamCall<'_, '_>, id: MessageId, message: Message<'_>) -> Result<(), Pause> {
    if on.stored().head.origins.first().is_some_and(|&(_, next)| id.0 < next) {
        return Ok(());
    }
    let size = message.as_bytes().len();
    make_room(on, 1, size, None).map_err(|_| Pause::Disk)?;
    on.env.cx.budget.spend_on_input(size);
    on.append(message, size as u32, |new| new.origin = Some((0, id.next().0)));
    retention::trim_first(on);
    Ok(())
}

/// Does what a new message calls for: it is published again, and older ones make way for it.
#[inline]
pub fn follow_up(on: &mut StreamCall<'_, '_>, sequence: u64, draft: &Draft<'_>, terms: Terms) {
    if on.config().republish.is_some() {
        republish(on, sequence, draft);
    }
    if on.config().allow_msg_schedules {
        schedules::follow_up(on, sequence, draft, terms.stops_schedule);
    }
    if let Some(rollup) = terms.rollup {
        roll_up(on, sequence, Subject::trusted(draft.address.as_bytes()), rollup);
    }
    retention::make_way_for(on, sequence);
    retention::trim_first(on);
}

/// Removes a step's worth of the messages that this one replaces, and leaves any others to a purge.
#[cold]
fn roll_up(on: &mut StreamCall<'_, '_>, sequence: u64, subject: Subject<'_>, rollup: Rollup) {
    let (messages, most) = (&on.stored().messages, removal::step_size(on));
    // As on nats-server, a subject with wildcards stands for all that it matches. Key-value clients purge that way.
    let pattern = SubjectFilter::new(&nats_text(subject.as_bytes())).ok().filter(|it| it.literal().is_none());
    let (logged, filed) = match (rollup, messages.on_subject(subject.as_bytes())) {
        (Rollup::All, _) => (Vec::from_iter(messages.logged().keys_from(0).take(most)), messages.files().messages()),
        (_, Some(all)) => (Vec::from_iter(all.logged().keys_from(0).take(most)), all.filed()),
        (_, None) => (Vec::new(), 0),
    };
    let earlier = &logged[..logged.partition_point(|&it| it < sequence)];
    removal::remove(on, earlier, Why::Requested);
    if earlier.len() == most || filed > 0 || pattern.is_some() {
        let filter = pattern.unwrap_or_else(|| SubjectFilter::only(subject));
        let filters = Vec::from_iter((rollup == Rollup::Subject).then_some(filter));
        let purge = StreamRequest::Purge { filters, before: Some(sequence), keep: 0 };
        on.do_next(Work::Request(None, Arc::new(User::default()), purge));
    }
}

/// Publishes a copy of a message, if the stream's maker may still read it and write where it goes.
#[inline(never)]
fn republish(on: &mut StreamCall<'_, '_>, sequence: u64, draft: &Draft<'_>) {
    let (definition, subject, mut to) =
        (on.stream.definition.clone(), Subject::trusted(draft.address.as_bytes()), Vec::new());
    let Some(republish) = definition.config.republish.as_ref().filter(|it| it.transform.apply(subject, &mut to)) else {
        return;
    };
    let may = |user: Arc<User>| {
        let (hint, to) = (&mut Hint::default(), Subject::trusted(&to).into());
        user.read.allows(subject.into(), hint) && user.write.allows(to, &mut Hint::default())
    };
    // Two streams that republish into each other would otherwise pass one message round for ever.
    let is_copy = draft.headers.get(headers::LAST_SEQUENCE).is_some();
    let messages = &on.stored().messages;
    let Some(entry) = messages.logged().get(sequence).filter(|_| on.user(&definition.user).is_some_and(may)) else {
        return;
    };
    let before = messages.subjects()[entry.subject].before(sequence).unwrap_or(0);
    let own = Builder::default().with_place(&definition.config.name, sequence, entry.time(), subject);
    let own = own.with(headers::LAST_SEQUENCE, before);
    let own = own.maybe(headers::PAYLOAD_SIZE, republish.headers_only.then_some(draft.payload.len()));
    let own = own.with_own(draft.headers, |name| !is_for_one_stream(name));
    let copy = own.message(&to, if republish.headers_only { &[] } else { draft.payload });
    on.answer(if is_copy { Answer::Reply(copy) } else { Answer::Publish(copy) });
}

/// Whether a header means something only to the stream that its message was published to.
pub fn is_for_one_stream(name: &str) -> bool {
    name.starts_with(headers::EXPECTED_PREFIX) || name.starts_with(headers::BATCH_PREFIX)
}

/// Tells a publisher what became of its message, or of its batch with this ID and size.
#[inline]
pub fn answer(
    on: &mut StreamCall<'_, '_>,
    home: Option<ShardId>,
    ack: &AckMode,
    message: &MessageRef<'_>,
    result: Result<u64, Stop>,
    batch: Option<(&str, usize)>,
) -> Result<(), Pause> {
    let is_repeat = matches!(result, Err(Stop::Repeat(_)));
    let result = match result {
        Ok(sequence) | Err(Stop::Repeat(sequence)) => Ok(sequence),
        Err(Stop::Refused(refusal, error)) => Err((refusal, error)),
        Err(Stop::Pause(pause)) => return Err(pause),
    };
    match (ack, message.reply(), result) {
        (AckMode::Stream, Some(inbox), result) if !on.config().no_ack => {
            let json = acknowledgement(&on.config().name, &result.map_err(|(_, error)| error), is_repeat, batch);
            on.answer(Answer::Reply(Builder::default().message(inbox.as_bytes(), &json)));
        }
        (AckMode::Part { .. }, _, result) => answer_part(on, home, ack, message, result.map(|_| 1).map_err(|it| it.0)),
        (_, _, Err((refusal, error))) if refusal != Refusal::ByStream => note_gap(on, &error),
        _ => {}
    }
    Ok(())
}

#[inline]
fn acknowledgement(
    stream: &str,
    result: &Result<u64, Box<StreamError>>,
    is_repeat: bool,
    batch: Option<(&str, usize)>,
) -> Vec<u8> {
    #[derive(serde::Serialize)]
    struct Acknowledgement<'a> {
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<&'a StreamError>,
        stream: &'a str,
        seq: u64,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        duplicate: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        batch: Option<&'a str>,
        #[serde(skip_serializing_if = "Option::is_none")]
        count: Option<usize>,
    }
    let (error, seq) = (result.as_ref().err().map(|error| &**error), *result.as_ref().unwrap_or(&0));
    let (batch, count) = batch.filter(|_| result.is_ok()).unzip();
    serde_json::to_vec(&Acknowledgement { error, stream, seq, duplicate: is_repeat, batch, count }).expect("it is JSON")
}

#[inline]
fn answer_part(
    on: &mut StreamCall<'_, '_>,
    home: Option<ShardId>,
    ack: &AckMode,
    message: &MessageRef<'_>,
    result: Result<u32, Refusal>,
) {
    if let (&AckMode::Part { join, .. }, Some(home)) = (ack, home) {
        let part =
            PartResult { join, result, is_unroutable: false, addresses: result.is_err().then(|| message.addresses()) };
        on.answer(Answer::Post(home, ToShard::PartDone(Box::new(part)).into()));
    }
}

/// Records that the stream has missed a message whose publisher will not hear of that.
#[cold]
fn note_gap(on: &mut StreamCall<'_, '_>, why: &StreamError) {
    let (head, at) = (&on.stored().head, on.env.cx.wall);
    let gap = Gap { messages: head.gap.messages + 1, after_sequence: head.last, at };
    // A gap is logged when it starts and then once a second, and never at the cost of the room for acknowledgements.
    let is_news = head.gap.messages == 0 || head.gap.at.0 / 1_000_000_000 != at.0 / 1_000_000_000;
    let is_first_in_a_while = at.since(head.gap.at) > Duration::from_secs(60);
    let record = Record::Stream(on.id(), StreamRecord::Head(Head { gap, ..Head::default() }));
    if is_news && on.store.log.has_bookkeeping_room(Appended::OVERHEAD) {
        on.store.commit(&record);
    } else {
        on.store.apply_unlogged(&record);
    }
    if is_first_in_a_while {
        warn!("stream {:?} misses messages that its subscribers get: {why}", on.config().name);
    }
}

/// Gives the terms of a message that another stream has taken already, whose headers are therefore not judged again.
pub fn terms_of_copy(on: &StreamCall<'_, '_>, own: HeadersRef<'_>) -> Terms {
    let ttl = text(own, headers::TTL).filter(|_| on.config().allow_msg_ttl).and_then(read_ttl).flatten();
    let rollup = match text(own, headers::ROLLUP).filter(|_| on.config().allow_rollup_hdrs) {
        Some("sub") => Some(Rollup::Subject),
        Some("all") => Some(Rollup::All),
        _ => None,
    };
    let id = own.get(headers::ID).filter(|_| on.config().mirror.is_none());
    Terms { key: id.map(|id| DedupeKey::new(&on.id().0.to_le_bytes(), id)), ttl, rollup, stops_schedule: false }
}
