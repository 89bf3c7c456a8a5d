//! A partition's streams as the partition sees them. It hands each message and post to its stream, and serves the
//! streams and consumers that are due.
//!
//! Whatever reads or changes a stream's messages takes effect in the order of its arrival. Work that has to wait for
//! the disk, or takes several steps, therefore holds up its own stream's later work, and no other stream's.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use super::answers::{Answer, WaitingRound};
use super::call::{Shared, StreamCall};
use super::headers::{self, Builder};
use super::removal::{self, Why};
use super::retention;
use super::stream::{LiveStream, Pause, Progress, Work};
use super::{acks, append, batch, consumers, copy, dead_letters, firing, pulls, requests};
use crate::catalog::stream::{Stream, StreamError, StreamId};
use crate::catalog::{CatalogError, DurableId, Reply, Requester};
use crate::context::{Context, Role};
use crate::mesh::stream::{Acks, ToStream};
use crate::mesh::{AckMode, DeadLetter, PartResult, ToPartition, ToShard};
use crate::message::stored::{MessageId, Refusal};
use crate::message::{Message, MessageRef};
use crate::partition::env::Env;
use crate::partition::phase::Phase;
use crate::partition::store::streams::{Head, StreamRecord};
use crate::partition::store::{Record, Store};
use crate::placement::ShardId;
use crate::time::Time;

/// A direct get is refused while this much of its stream's work waits, since nothing else holds its client back.
const MAX_WORK_AHEAD_OF_GET: usize = 64 * 1024;

#[derive(Default)]
pub struct Streams {
    pub(super) all: BTreeMap<StreamId, LiveStream>,
    pub(super) shared: Shared,
    has_more: bool,
    pub(super) phase: Phase,
}

fn response(requester: Requester, response: Result<Reply, StreamError>) -> Answer {
    Answer::Post(
        requester.home,
        ToShard::Respond(requester.id, Box::new(response.map_err(CatalogError::Stream))).into(),
    )
}

fn status(inbox: &[u8], text: &str) -> Answer {
    Answer::Reply(Builder::status(text).message(inbox, &[]))
}

impl Streams {
    pub fn new(cx: &Context, boot: u32) -> Self {
        // In a cluster, the posts about an earlier owner's receivers may still come.
        let serial = if cx.role == Role::Owner { u64::from(boot) << 39 } else { 0 };
        Self { shared: Shared { serial, ..Shared::default() }, phase: Phase::at_start(cx), ..Self::default() }
    }

    #[inline]
    pub(super) fn call<'a, 'e>(
        &'a mut self,
        store: &'a mut Store,
        env: &'a mut Env<'e>,
        id: StreamId,
    ) -> Option<StreamCall<'a, 'e>> {
        Some(StreamCall { store, env, shared: &mut self.shared, stream: self.all.get_mut(&id)? })
    }

    /// Opens a stream or takes its new settings, if this partition owns it. Any stream may be another's origin.
    pub fn define(&mut self, store: &mut Store, env: &mut Env<'_>, definition: &Arc<Stream>) {
        let copies =
            |it: &LiveStream| it.definition.config.origins().any(|source| source.name == definition.config.name);
        self.all.iter().filter(|(_, it)| copies(it)).for_each(|(&id, _)| self.shared.agenda.wake((id, None)));
        if definition.owner(&env.cx.placement) == env.cx.shard {
            self.open(store, env, definition);
        }
    }

    /// Opens a stream that this partition owns, or takes its new settings.
    pub fn open(&mut self, store: &mut Store, env: &mut Env<'_>, definition: &Arc<Stream>) {
        let (id, is_new) = (definition.id, !self.all.contains_key(&definition.id));
        let stream = self.all.entry(id).or_insert_with(|| LiveStream::new(definition.clone()));
        let old = mem::replace(&mut stream.definition, definition.clone());
        // The settings say where a stream starts, so that needs no record in the log.
        let head = Head { last: definition.config.first_seq.saturating_sub(1), ..Head::default() };
        store.apply_unlogged(&Record::Stream(id, StreamRecord::Head(if is_new { head } else { Head::default() })));
        let on = &mut StreamCall { store, env, shared: &mut self.shared, stream };
        if is_new {
            Vec::from_iter(on.stored().consumers.keys().copied()).into_iter().for_each(|it| consumers::open(on, it));
        }
        if let Some((first, _)) = on.stored().open_batch {
            removal::remove(on, &Vec::from_iter(on.stored().messages.logged().keys_from(first)), Why::Requested);
        }
        if on.stored().messages.files().messages() > 0 {
            on.shared.filing.review_soon(on.env.cx.now);
        }
        on.stream.consumers.values_mut().for_each(|consumer| consumer.allowed = None);
        let kept_by = |it: &Stream| (it.config.retention, it.config.max_msgs_per_subject);
        if is_new || kept_by(&old) != kept_by(definition) {
            on.defer(Work::Sweep);
        }
        on.wake(None);
    }

    /// Deletes the stream of this name if it is here. Its messages are freed in the coming turns.
    pub fn delete(&mut self, store: &mut Store, env: &mut Env<'_>, name: &str) {
        let Some((&id, _)) = self.all.iter().find(|(_, it)| *it.definition.config.name == *name) else { return };
        self.remove(store, env, id);
    }

    /// Deletes the stream with this ID if it is here.
    pub fn remove(&mut self, store: &mut Store, env: &mut Env<'_>, id: StreamId) {
        if store.streams.get(id).is_some() {
            self.call(store, env, id).iter_mut().for_each(end_work);
            self.all.remove(&id);
            self.shared.agenda.set_timer((id, None), None);
            store.apply_unlogged(&Record::Stream(id, StreamRecord::Deleted));
            self.has_more = true;
        }
    }

    /// Appends a message of a stream queue's backlog, whose stream is open, unless it has that already.
    pub fn append_queued(
        &mut self,
        store: &mut Store,
        env: &mut Env<'_>,
        (queue, id): (DurableId, MessageId),
        message: Message<'_>,
    ) -> Result<(), Pause> {
        let on = &mut self.call(store, env, StreamId::of_queue(queue)).expect("the stream is open");
        append::queued(on, id, message)
    }

    /// Takes a message that was published on the shard `home`.
    #[inline]
    pub fn append(
        &mut self,
        store: &mut Store,
        env: &mut Env<'_>,
        (id, home): (StreamId, ShardId),
        ack: AckMode,
        message: &MessageRef<'_>,
    ) {
        let home = Some(home);
        let Some(on) = &mut self.call(store, env, id) else { return answer_without_stream(env, home, &ack, message) };
        let result = if on.stream.work.is_empty() { publish(on, home, &ack, message) } else { Err(Pause::Step) };
        match result {
            Ok(()) => on.stream.progress.at = None,
            Err(_) => on.defer(Work::Append(home, ack, message.share())),
        }
    }

    pub fn on_post(&mut self, store: &mut Store, env: &mut Env<'_>, id: StreamId, post: ToStream) {
        let Some(on) = &mut self.call(store, env, id) else {
            return match post {
                ToStream::Request(requester, ..) => response(requester, Err(StreamError::no_stream())).send(env),
                ToStream::DirectGet { inbox, .. }
                | ToStream::Pull { inbox, .. }
                | ToStream::Acks(Acks { inbox: Some(inbox), .. }) => status(&inbox, "503").send(env),
                _ => {}
            };
        };
        match post {
            ToStream::Request(requester, user, request) => start(on, Work::Request(Some(requester), user, request)),
            ToStream::DirectGet { inbox, .. } if on.stream.work.len() >= MAX_WORK_AHEAD_OF_GET => {
                status(&inbox, "429 Too Many Requests").send(on.env)
            }
            ToStream::DirectGet { user, lookup, is_batch, inbox } => {
                start(on, Work::DirectGet { user, lookup, is_batch, inbox })
            }
            ToStream::Copy(request) => start(on, Work::Copy(request)),
            ToStream::Copied { key, messages, next, lag } => {
                let Some(origin) = on.stream.origins.get_mut(&key) else { return };
                (origin.state.lag, origin.state.heard_at) = (lag, Some(on.env.cx.wall));
                start(on, Work::Copied { key, messages, next });
            }
            ToStream::Pull { user, consumer, pull, inbox } => match on.stream.consumer_names.get(&consumer) {
                Some(&id) => pulls::take(on, id, &user, pull, inbox),
                None => {
                    let subject = format!("$JS.API.CONSUMER.MSG.NEXT.{}.{consumer}", on.config().name);
                    Answer::Reply(Builder::status("503").with("Nats-Subject", subject).message(&inbox, &[]))
                        .send(on.env)
                }
            },
            ToStream::Acks(post) if acks::are_ready(on, &post, &post.acks) => acks::take(on, &post, &post.acks, true),
            // Nothing holds the sender of acknowledgements back. The messages of those that are dropped come again.
            ToStream::Acks(post)
                if !on.stream.work.is_empty() && on.shared.work_bytes > on.env.cx.memory_share() / 8 =>
            {
                post.inbox.iter().for_each(|inbox| status(inbox, "429 Too Many Requests").send(on.env))
            }
            ToStream::Acks(post) => start(on, Work::Acks(post)),
            ToStream::FlowControl { user, consumer, number } => {
                let id = on.stream.consumer_names.get(&consumer).copied().filter(|&id| pulls::may_use(on, id, &user));
                id.into_iter().for_each(|id| consumers::on_flow(on, id, number));
            }
            ToStream::Interest(recipient, is_there) => {
                consumers::on_receiver(on, recipient, |it| it.has_subscriber = Some(is_there))
            }
            ToStream::Sent(recipient, bytes) => consumers::on_receiver(on, recipient, |it| it.on_received(bytes)),
        }
    }

    /// Takes the answer to a dead letter of the consumer with this number.
    pub fn on_dead_lettered(
        &mut self,
        store: &mut Store,
        env: &mut Env<'_>,
        (id, consumer): (StreamId, u64),
        answer: (&DeadLetter, Option<Refusal>),
    ) {
        self.call(store, env, id).iter_mut().for_each(|on| dead_letters::on_answer(on, consumer, answer.0, answer.1));
    }

    /// Sends the answers that the log has committed. Call it once a turn, before the connections' flushes go on.
    #[inline]
    pub fn send_committed(&mut self, store: &mut Store, env: &mut Env<'_>) {
        self.has_more = self.shared.answers.bytes() > 0 && self.shared.answers.send_committed(env, &mut store.log);
        while let Some(WaitingRound { consumer: (stream, id), sequences }) = self.shared.answers.take_committed_round()
        {
            self.call(store, env, stream).iter_mut().for_each(|on| acks::start_timers(on, id, &sequences));
        }
    }

    /// Serves the streams and consumers that need it, for as long as the turn's budget lasts.
    #[inline]
    pub fn serve(&mut self, store: &mut Store, env: &mut Env<'_>) {
        self.shared.agenda.expire(env.cx.now);
        let phase = self.phase;
        while phase != Phase::Paused
            && !env.cx.is_busy()
            && let Some((id, consumer)) = self.shared.agenda.next_due()
        {
            env.cx.budget.spend_on_stored(4);
            let Some(on) = &mut self.call(store, env, id) else { continue };
            match consumer {
                None => serve_stream(on, phase != Phase::Serving),
                Some(id) if !on.stream.consumers.contains_key(&id) => {}
                Some(id) if phase == Phase::Stopping => pulls::end_for_stop(on, id),
                Some(id) if phase == Phase::Serving => consumers::serve(on, id),
                Some(_) => {}
            }
        }
        self.has_more |= store.free_deleted_streams();
    }

    /// Does a turn's share of moving messages into files.
    #[inline]
    pub fn file(&mut self, store: &mut Store, env: &mut Env<'_>) {
        // A stop finishes the file that publishers may wait for, but nothing is logged once the streams are closed.
        let (has_streams, has_file) = (!self.all.is_empty(), store.filing_for().is_some());
        let is_needed = match self.phase {
            Phase::Serving => has_streams || has_file,
            Phase::Stopping | Phase::Moving => has_streams && has_file,
            Phase::Paused | Phase::Moved => false,
        };
        if is_needed && self.shared.filing.work(store, env.cx, &self.all) {
            // Publishers may have been waiting for the file.
            self.shared.agenda.wake_stalled();
            self.has_more = true;
        }
    }

    pub fn on_job_done(&mut self) {
        self.shared.agenda.wake_stalled();
    }

    pub fn stop(&mut self) {
        self.phase = Phase::Stopping;
        for (&id, stream) in &self.all {
            let with_clients = stream.consumers.iter().filter(|(_, consumer)| consumer.has_client());
            with_clients.for_each(|(&consumer, _)| self.shared.agenda.wake((id, Some(consumer))));
        }
    }

    /// Forgets all the streams, so that nothing is logged after the end of a clean stop.
    pub fn close(&mut self, store: &mut Store) {
        self.save_gaps(store);
        self.all.clear();
    }

    /// Logs the streams' counts of missed messages, which may be ahead of the log.
    pub fn save_gaps(&self, store: &mut Store) {
        for &id in self.all.keys() {
            let head = store.streams.get(id).map(|stream| stream.head.clone()).filter(|head| head.gap.messages > 0);
            let head = head.filter(|head| store.log.has_bookkeeping_room(256 + 20 * head.origins.len()));
            head.into_iter().for_each(|head| store.commit(&Record::Stream(id, StreamRecord::Head(head))));
        }
    }

    /// The bytes of all that waits for the disk.
    #[inline]
    pub fn waiting_bytes(&self) -> usize {
        self.shared.work_bytes + self.shared.answers.bytes()
    }

    pub fn has_work(&self) -> bool {
        self.has_more || self.shared.agenda.has_due() && self.phase != Phase::Paused
    }

    pub fn next_deadline(&self, store: &Store) -> Option<Time> {
        let filing =
            self.shared.filing.next_deadline(store).filter(|_| self.phase == Phase::Serving && !self.all.is_empty());
        self.shared.agenda.next_deadline().into_iter().chain(filing).min()
    }
}

/// Ends all that is under way in a stream that is about to be deleted.
fn end_work(on: &mut StreamCall<'_, '_>) {
    Vec::from_iter(on.stream.consumers.keys().copied()).into_iter().for_each(|it| consumers::close(on, it));
    Vec::from_iter(on.stream.batches.keys().cloned()).iter().for_each(|it| batch::abandon(on, it));
    for work in mem::take(&mut on.stream.work) {
        on.shared.work_bytes -= work.size();
        match work {
            Work::Append(home, ack, message) => answer_without_stream(on.env, home, &ack, &message.view()),
            Work::Request(Some(requester), ..) => response(requester, Err(StreamError::no_stream())).send(on.env),
            Work::DirectGet { inbox, .. } | Work::Acks(Acks { inbox: Some(inbox), .. }) => {
                status(&inbox, "503").send(on.env)
            }
            _ => {}
        }
    }
}

/// Answers a message whose stream has been deleted while it was on its way, as if there had been no stream.
#[cold]
fn answer_without_stream(env: &mut Env<'_>, home: Option<ShardId>, ack: &AckMode, message: &MessageRef<'_>) {
    match (ack, message.reply(), home) {
        (AckMode::Stream, Some(inbox), _) => status(inbox.as_bytes(), "503").send(env),
        (&AckMode::Part { join, .. }, _, Some(home)) => {
            let part = PartResult { join, result: Ok(0), is_unroutable: true, addresses: None };
            env.cx.send(home, ToShard::PartDone(Box::new(part)));
        }
        (AckMode::DeadLetter(letter), _, Some(home)) => {
            env.cx.send(home, ToPartition::DeadLettered(letter.clone(), None));
        }
        _ => {}
    }
}

#[inline]
fn publish(
    on: &mut StreamCall<'_, '_>,
    home: Option<ShardId>,
    ack: &AckMode,
    message: &MessageRef<'_>,
) -> Result<(), Pause> {
    // A scheduled message comes alone and long after its batch, so it is kept as any other message is.
    if let AckMode::DeadLetter(letter) = ack {
        return append::letter(on, home, letter, message);
    } else if message.headers().get(headers::BATCH_ID).is_some() {
        return batch::publish(on, home, ack, message);
    }
    append::publish(on, home, ack, message)
}

/// Does a piece of work at once if nothing is ahead of it.
fn start(on: &mut StreamCall<'_, '_>, work: Work) {
    let is_first = on.stream.work.is_empty();
    on.shared.work_bytes += work.size();
    on.stream.work.push_back(work);
    if is_first {
        work_through(on);
    }
}

fn work_through(on: &mut StreamCall<'_, '_>) {
    while let Some(work) = on.stream.work.pop_front() {
        match advance(on, &work) {
            Ok(()) => {}
            Err(Pause::Damaged) => fail(on, &work),
            Err(pause) => {
                on.stream.work.push_front(work);
                return on.resume_after(None, pause);
            }
        }
        (on.shared.work_bytes, on.stream.progress) = (on.shared.work_bytes - work.size(), Progress::default());
        if on.env.cx.is_busy() && !on.stream.work.is_empty() {
            return on.wake(None);
        }
    }
    on.stream.work.shrink_to(64);
}

fn advance(on: &mut StreamCall<'_, '_>, work: &Work) -> Result<(), Pause> {
    match work {
        Work::Append(home, ack, message) => {
            on.env.cx.budget.spend_on_input(message.as_bytes().len());
            publish(on, *home, ack, &message.view())?;
        }
        Work::Request(requester, user, request) => {
            // What a request says of the stream must be within its limits, also if they have just been lowered.
            if !work.is_replacing() {
                retention::catch_up(on)?;
            }
            let reply = requests::answer(on, user, request)?.map(Reply::OfStream);
            requester.map(|requester| response(requester, reply)).into_iter().for_each(|answer| on.answer(answer));
        }
        Work::DirectGet { user, lookup, is_batch, inbox } => requests::direct_get(on, user, lookup, *is_batch, inbox)?,
        Work::Copy(request) if !copy::give(on, request)? => {
            _ = on.stream.copiers.insert((request.target.1, request.key), request.clone())
        }
        Work::Copy(_) => {}
        Work::Copied { key, messages, next } => copy::take(on, *key, messages, *next)?,
        Work::Acks(post) => acks::take_in_steps(on, post)?,
        Work::Trim => retention::catch_up(on)?,
        Work::TrimSubject(name) => on
            .stored()
            .messages
            .subjects()
            .find(name)
            .into_iter()
            .try_for_each(|key| retention::trim_subject(on, key))?,
        Work::Sweep => retention::sweep(on)?,
        // A schedule that has expired must not fire.
        Work::Fire => retention::catch_up(on).and_then(|()| firing::fire(on))?,
    }
    if work.is_replacing() {
        retention::trim_first(on);
    }
    Ok(())
}

/// Ends a piece of work that has come to a damaged part of a file.
#[cold]
fn fail(on: &mut StreamCall<'_, '_>, work: &Work) {
    match work {
        &Work::Request(Some(requester), ..) => on.answer(response(requester, Err(on.damage()))),
        Work::DirectGet { inbox, .. } => on.answer(status(inbox, &format!("500 {}", on.damage()))),
        // The other stream must not pass over the damage, so it waits there until this one changes.
        Work::Copy(request) => _ = on.stream.copiers.insert((request.target.1, request.key), request.clone()),
        _ => {}
    }
}

/// Does all that is due for a stream itself, and sets its timer.
fn serve_stream(on: &mut StreamCall<'_, '_>, is_stopping: bool) {
    // Only an owner that serves fires schedules.
    on.stream.firing.is_planned &= !is_stopping;
    work_through(on);
    if is_stopping {
        return;
    }
    let expires_at = match retention::trim(on).and_then(|()| retention::expire(on)) {
        Ok(next) => next.map(|wall| if wall <= on.env.cx.wall { on.env.cx.now } else { on.time_at(wall) }),
        Err(Pause::Damaged) => Some(on.env.cx.now + Pause::DAMAGE_RETRY),
        Err(pause) => (on.resume_after(None, pause), None).1,
    };
    if mem::take(&mut on.stream.has_news) {
        let id = on.id();
        on.env.cx.budget.spend_on_matching(4 * on.stream.consumers.len());
        let waiting = on.stream.consumers.iter().filter(|(_, consumer)| consumer.has_client());
        waiting.for_each(|(&consumer, _)| on.shared.agenda.wake((id, Some(consumer))));
        let copiers = mem::take(&mut on.stream.copiers).into_values();
        let wanted = Vec::from_iter(copiers.filter(|request| on.env.catalog.stream(request.target.1).is_some()));
        wanted.into_iter().for_each(|request| on.defer(Work::Copy(request)));
    }
    let next = [expires_at, batch::expire(on), copy::ask(on), firing::plan(on)].into_iter().flatten().min();
    on.shared.agenda.set_timer((on.id(), None), next);
}
