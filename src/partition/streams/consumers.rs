//! Makes, changes and deletes a stream's consumers, and does all that is due for one.

use std::sync::Arc;

use super::call::{StreamCall, stored};
use super::consumer::{Consumer, Flow};
use super::deliver::{self, Rest};
use super::headers::Builder;
use super::receiver::Receiver;
use super::stream::Pause;
use super::{acks, append, dead_letters, pulls, retention};
use crate::access::Hint;
use crate::access::User;
use crate::catalog::stream::SubjectFilter;
use crate::catalog::stream::{
    AckPolicy, Action, ConsumerConfig, ConsumerState, DeliverPolicy, Retention, StreamConsumer, StreamError,
};
use crate::context::Role;
use crate::log::Room;
use crate::mesh::stream::{Pull, Recipient, Watch};
use crate::message::MAX_SEQUENCE;
use crate::message::stored::Refusal;
use crate::partition::store::Record;
use crate::partition::store::streams::{Cursor, StreamRecord};
use crate::time::Time;

/// A request's outcome, once it no longer has to wait.
pub type Outcome<T> = Result<Result<T, StreamError>, Pause>;

/// Starts to serve a consumer that is stored.
pub fn open(on: &mut StreamCall<'_, '_>, id: u64) {
    let stored = on.stored_consumer(id);
    let (name, consumer) = (stored.definition.config.name.clone(), Consumer::new(stored, on.env.cx.now));
    on.stream.consumer_names.insert(name, id);
    on.stream.consumers.insert(id, consumer);
    bind(on, id);
}

/// Gives a push consumer its receiver, which is absent until its subject is known to have a subscriber.
fn bind(on: &mut StreamCall<'_, '_>, id: u64) {
    let (definition, recipient) = (on.stored_consumer(id).definition.clone(), on.next_recipient(id));
    let StreamConsumer { user, config, .. } = &*definition;
    on.wake(Some(id));
    let Some(subject) = config.deliver_subject.as_ref().and_then(|it| it.literal()) else { return };
    let pull = Pull { batch: u64::MAX, heartbeat: config.idle_heartbeat.get(), ..Pull::default() };
    let mut receiver = Receiver::new(recipient, subject.as_bytes().into(), user.clone(), pull, on.env.cx.now);

    on.consumer(id).receivers.pop_front().into_iter().for_each(|old| old.end(on.env.cx, &mut on.shared.answers, None));
    receiver.watch(
        on.env.cx,
        Watch::Exact(Some(config.deliver_group.as_str().into()).filter(|it: &Arc<str>| !it.is_empty())),
    );
    on.consumer(id).receivers.push_back(receiver);
}

/// Finds a consumer that a user may see, or with `changes` may change.
pub fn find(on: &StreamCall<'_, '_>, user: &User, name: &str, changes: bool) -> Result<u64, StreamError> {
    let &id = on.stream.consumer_names.get(name).ok_or_else(StreamError::no_consumer)?;
    let (stream, consumer) = (&on.stream.definition, &on.stored_consumer(id).definition);
    let is_shared = !changes || !consumer.config.durable_name.is_empty();
    if consumer.user == user.name
        || stream.may_change(user)
        || is_shared && stream.may_read(user, consumer.config.filters())
    {
        return Ok(id);
    }
    Err(StreamError::forbidden(format_args!("consumer {name:?} is another user's; make one with a name of your own")))
}

/// Makes a consumer or changes its settings, and gives its number.
pub fn set(on: &mut StreamCall<'_, '_>, user: &User, config: &ConsumerConfig, action: Action) -> Outcome<u64> {
    let known = match check(on, user, config, action) {
        Ok(known) => known,
        Err(error) => return Ok(Err(error)),
    };
    if let Some(id) = known {
        let old = on.stored_consumer(id).definition.clone();
        // A pause is changed only by its own request.
        let config = ConsumerConfig { pause_until: old.config.pause_until, ..config.clone() };
        let user =
            if config.deliver_subject == old.config.deliver_subject { old.user.clone() } else { user.name.clone() };
        return if config == old.config { Ok(Ok(id)) } else { update(on, id, StreamConsumer { config, user, ..*old }) };
    }
    let start = start_of(on, config)?.min(MAX_SEQUENCE);
    let (stream, is_latest) = (on.stored(), config.deliver_policy == DeliverPolicy::LastPerSubject);
    let may_be_trimmed =
        config.deliver_policy == DeliverPolicy::ByStartSequence && on.config().retention == Retention::Limits;
    let trimmed = if may_be_trimmed { stream.first().saturating_sub(start.max(on.config().first_seq)) } else { 0 };
    let id = stream.consumers.last_key_value().map_or(0, |(id, _)| id + 1);
    let record = StreamRecord::Consumer {
        id,
        definition: Arc::new(StreamConsumer {
            user: user.name.clone(),
            created: on.env.cx.wall,
            config: config.clone(),
        }),
        latest_through: if is_latest { stream.head.last } else { 0 },
        cursor: Cursor { stream_sequence: start.saturating_sub(1), trimmed, ..Cursor::default() },
    };
    Ok(commit(on, record, config.mem_storage)?.map(|()| open(on, id)).map(|()| id))
}

/// Gives the consumer that has this name already, if there is one.
fn check(
    on: &StreamCall<'_, '_>,
    user: &User,
    config: &ConsumerConfig,
    action: Action,
) -> Result<Option<u64>, StreamError> {
    if !on.stream.definition.may_read(user, config.filters()) {
        return Err(StreamError::forbidden(
            "the user may not read all that the consumer would get; narrow its filters",
        ));
    }
    let is_inbox = |subject: &SubjectFilter| subject.literal().is_some_and(|it| it.inbox().is_some());
    if config.deliver_subject.as_ref().is_some_and(|subject| !is_inbox(subject) && !may_write(user, subject)) {
        return Err(StreamError::forbidden("the user may not write to the deliver subject; use an inbox"));
    }
    let known =
        on.stream.consumer_names.contains_key(&config.name).then(|| find(on, user, &config.name, true)).transpose()?;
    let (consumers, limit) = (&on.stored().consumers, on.env.cx.limits.stream_consumers);
    match (known.map(|id| &consumers[&id].definition.config), action) {
        (None, Action::Update) => return Err(StreamError::new(400, 10149, "consumer does not exist")),
        (Some(old), Action::Create) if *old != (ConsumerConfig { pause_until: old.pause_until, ..config.clone() }) => {
            return Err(StreamError::new(400, 10148, "consumer already exists"));
        }
        (Some(old), _)
            if old.deliver_subject != config.deliver_subject
                && old.deliver_subject.is_some()
                && config.deliver_subject.is_some()
                && known.is_some_and(|id| on.stream.consumers[&id].has_client()) =>
        {
            return Err(StreamError::new(400, 10013, "consumer name already in use"));
        }
        (Some(old), _) if old.mem_storage != config.mem_storage => {
            return Err(StreamError::new(500, 10012, "storage type can not be updated"));
        }
        (Some(old), _) => config.check_update(old)?,
        (None, _) if !on.config().max_consumers.allows(consumers.len() as u64 + 1) => {
            return Err(StreamError::new(400, 10026, "maximum consumers limit reached"));
        }
        (None, _) if on.store.streams.consumer_count() >= limit => {
            let text = format!("maximum consumers limit reached: a shard has {limit}; raise limits.stream_consumers");
            return Err(StreamError::new(400, 10026, text));
        }
        (None, _) if config.deliver_policy == DeliverPolicy::LastPerSubject && is_short_of_memory_for_latest(on) => {
            let text = "too many consumers are still on the last messages of subjects; delete some, or try again later";
            return Err(StreamError::new(400, 10026, text));
        }
        (None, _) => {}
    }
    if on.config().retention != Retention::WorkQueue {
        return Ok(known);
    }
    let mut others =
        consumers.iter().filter(|(id, _)| Some(**id) != known).map(|(_, it)| it.definition.config.filters());
    if config.ack_policy != AckPolicy::Explicit {
        Err(StreamError::new(400, 10098, "workqueue stream requires explicit ack"))
    } else if config.filters().is_empty() && others.next().is_some() {
        Err(StreamError::new(400, 10099, "multiple non-filtered consumers not allowed on workqueue stream"))
    } else if others
        .any(|other| other.is_empty() || other.iter().any(|it| config.filters().iter().any(|own| own.overlaps(it))))
    {
        Err(StreamError::new(400, 10100, "filtered consumer not unique on workqueue stream"))
    } else if config.deliver_policy != DeliverPolicy::All {
        Err(StreamError::new(400, 10101, "consumer must be deliver all on workqueue stream"))
    } else {
        Ok(known)
    }
}

fn is_short_of_memory_for_latest(on: &StreamCall<'_, '_>) -> bool {
    on.stream.consumers.values().map(Consumer::latest_bytes).sum::<usize>() > on.env.cx.memory_share() / 16
}

fn may_write(user: &User, subject: &SubjectFilter) -> bool {
    subject.literal().is_some_and(|it| user.write.allows(it.into(), &mut Hint::default()))
}

/// Gives the first number that a new consumer looks at.
fn start_of(on: &mut StreamCall<'_, '_>, config: &ConsumerConfig) -> Result<u64, Pause> {
    let (stream, next) = (on.stored(), on.stored().head.last + 1);
    Ok(match config.deliver_policy {
        DeliverPolicy::All | DeliverPolicy::LastPerSubject => stream.first(),
        DeliverPolicy::New => next,
        DeliverPolicy::ByStartSequence => config.opt_start_seq,
        DeliverPolicy::ByStartTime => {
            let first = stream.messages.first_since(config.opt_start_time.unwrap_or_default());
            first.map_err(|unread| on.fetch(unread, false))?.unwrap_or(next)
        }
        DeliverPolicy::Last => append::last_matching(on, config.filters())?.unwrap_or(next),
    })
}

fn commit(on: &mut StreamCall<'_, '_>, record: StreamRecord<'_>, is_transient: bool) -> Outcome<()> {
    let record = Record::Stream(on.id(), record);
    if is_transient {
        on.store.apply_unlogged(&record);
        return Ok(Ok(()));
    }
    match on.store.commit_if_room(on.env.cx.now, &record) {
        Room::Ready => {
            on.stream.position = on.store.log.end();
            Ok(Ok(()))
        }
        Room::Soon => Err(Pause::Disk),
        Room::None => Ok(Err(StreamError::new(500, 10047, Refusal::DiskFull))),
    }
}

pub fn update(on: &mut StreamCall<'_, '_>, id: u64, new: StreamConsumer) -> Outcome<u64> {
    let (old, new) = (on.stored_consumer(id).definition.clone(), Arc::new(new));
    if let Err(error) = commit(on, on.stored_consumer(id).record(id, new.clone()), new.config.mem_storage)? {
        return Ok(Err(error));
    }
    let consumer = on.stream.consumers.get_mut(&id).expect("the consumer is open");
    (consumer.allowed, consumer.active_at) = (None, on.env.cx.now);
    if new.config.filters() != old.config.filters() {
        consumer.count_again(&stored(on.store, on.stream.definition.id).consumers[&id]);
        retention::sweep_if_by_interest(on);
    }
    if new.config.deliver_subject == old.config.deliver_subject {
        on.wake(Some(id))
    } else {
        bind(on, id)
    }
    Ok(Ok(id))
}

/// Has a consumer start again at the message `first`, or else at its first unacknowledged one. Its clients stay.
pub fn reset(on: &mut StreamCall<'_, '_>, id: u64, first: Option<u64>) -> Outcome<()> {
    let (stored, consumer) = (on.stored_consumer(id), &on.stream.consumers[&id]);
    let (definition, floor) = (stored.definition.clone(), consumer.state(stored).ack_floor.stream_sequence);
    let refusal = match (first, definition.config.deliver_policy) {
        (None, _) | (_, DeliverPolicy::All) => None,
        (Some(first), DeliverPolicy::ByStartSequence) => {
            (first < definition.config.opt_start_seq).then_some("below start seq")
        }
        (Some(first), DeliverPolicy::ByStartTime) => {
            (first < start_of(on, &definition.config)?).then_some("below start time")
        }
        _ => Some("not allowed"),
    };
    if let Some(why) = refusal {
        return Ok(Err(StreamError::new(400, 10204, format_args!("invalid reset: {why}"))));
    }
    let record = StreamRecord::Reset(id, first.map_or(floor, |first| first.min(MAX_SEQUENCE) - 1));
    Ok(commit(on, record, definition.config.mem_storage)?.map(|()| {
        let new = Consumer::new(on.stored_consumer(id), on.env.cx.now);
        let old = std::mem::replace(on.consumer(id), new);
        (on.consumer(id).receivers, on.consumer(id).pin) = (old.receivers, old.pin);
        retention::sweep_if_by_interest(on);
        on.wake(Some(id));
    }))
}

pub fn delete(on: &mut StreamCall<'_, '_>, id: u64) {
    let (name, is_logged) = (on.stored_consumer(id).definition.config.name.clone(), on.stored_consumer(id).is_logged());
    close(on, id);
    on.stream.consumer_names.remove(&name);
    let record = StreamRecord::ConsumerDeleted(id);
    if is_logged {
        on.commit(record)
    } else {
        on.commit_for(id, record)
    }
    retention::sweep_if_by_interest(on);
}

/// Stops serving a consumer that is about to be deleted, and tells its clients so.
pub fn close(on: &mut StreamCall<'_, '_>, id: u64) {
    let is_push = on.stored_consumer(id).definition.config.deliver_subject.is_some();
    for receiver in on.stream.consumers.remove(&id).into_iter().flat_map(|consumer| consumer.receivers) {
        receiver.end(on.env.cx, &mut on.shared.answers, (!is_push).then(|| Builder::status("409 Consumer Deleted")));
    }
    on.shared.agenda.set_timer((on.id(), Some(id)), None);
}

/// Gives a consumer's state, once its messages have been counted.
pub fn state(on: &mut StreamCall<'_, '_>, id: u64) -> Result<ConsumerState, Pause> {
    let (stream, consumer) =
        (stored(on.store, on.id()), on.stream.consumers.get_mut(&id).expect("the consumer is open"));
    let keyed = &stream.consumers[&id].keyed;
    on.env.cx.budget.spend_on_stored(1);
    on.env.cx.budget.spend_on_matching(keyed.count() - keyed.held().len());
    match consumer.count(stream, &stream.consumers[&id], &mut on.env.cx.budget) {
        Ok(true) => Ok(consumer.state(&stream.consumers[&id])),
        Ok(false) => Err(Pause::Step),
        Err(unread) => {
            // A damaged file must not keep an operator from seeing the consumer, so its count is given as it is.
            let state = consumer.state(&stream.consumers[&id]);
            Some(on.fetch(unread, true)).filter(|&pause| pause != Pause::Damaged).map_or(Ok(state), Err)
        }
    }
}

/// Changes a receiver that a post names, if it is still there.
pub fn on_receiver(on: &mut StreamCall<'_, '_>, recipient: Recipient, change: impl FnOnce(&mut Receiver)) {
    let (now, Some(consumer)) = (on.env.cx.now, on.stream.consumers.get_mut(&recipient.consumer)) else { return };
    let Some(receiver) = consumer.receivers.iter_mut().find(|it| it.recipient == recipient) else { return };
    let was_present = receiver.is_present();
    change(receiver);
    if receiver.is_present() != was_present {
        receiver.heartbeat_at = receiver.pull.heartbeat.map(|it| now + it);
        (consumer.flow, consumer.active_at) = (Flow::default(), now);
    }
    on.wake(Some(recipient.consumer));
}

/// Takes a client's answer to the flow control request with this number.
pub fn on_flow(on: &mut StreamCall<'_, '_>, id: u64, number: u64) {
    let mut consumer = std::mem::take(on.consumer(id));
    if let Some((_, bytes)) = consumer.flow.request.take_if(|(asked, _)| *asked == number) {
        consumer.flow.unconfirmed_bytes -= bytes;
        deliver::ask_for_flow(on, id, &mut consumer);
    }
    *on.consumer(id) = consumer;
    on.wake(Some(id));
}

/// Does all that is due for a consumer, and sets its timer.
pub fn serve(on: &mut StreamCall<'_, '_>, id: u64) {
    let (definition, now) = (on.stored_consumer(id).definition.clone(), on.env.cx.now);
    on.consumer(id).pin.take_if(|pin| pin.ends_at <= now);
    if let Some(subject) = &definition.config.deliver_subject {
        let is_private = !on.user(&definition.user).is_some_and(|user| may_write(&user, subject));
        on.consumer(id).receivers.iter_mut().for_each(|receiver| receiver.is_private = is_private);
    }
    acks::time_out(on, id);
    dead_letters::send(on, id);
    let rest = deliver::deliver(on, id);
    if rest == Rest::Paused(Pause::Damaged) {
        pulls::fail(on, id);
    }
    let paused_until = definition.config.pause_until.filter(|&until| until > on.env.cx.wall);
    pulls::review(on, id, rest == Rest::Exhausted || paused_until.is_some());
    let resumes_at = match rest {
        // The damaged file may be purged, or trimmed away.
        Rest::Paused(Pause::Damaged) => Some(now + Pause::DAMAGE_RETRY),
        Rest::Paused(pause) => (on.resume_after(Some(id), pause), None).1,
        Rest::Until(wall) => Some(on.time_at(wall)),
        Rest::Exhausted | Rest::Full => None,
    };
    let (role, consumer) = (on.env.cx.role, on.consumer(id));
    if paused_until.is_some() {
        consumer.active_at = now;
    }
    // In a cluster, the owner of an inbox may be absent for a while, and until then its subscribers are unknown.
    let may_have_client = role == Role::Owner && consumer.receivers.iter().any(|it| it.has_subscriber.is_none());
    let is_unused = !consumer.has_client() && !may_have_client && paused_until.is_none();
    let ends_at = definition.config.inactive_threshold.get().filter(|_| is_unused).map(|it| consumer.active_at + it);
    if ends_at.is_some_and(|at| at < now) {
        return delete(on, id);
    }
    // The broker's time is rounded down, so what must not end early ends a millisecond after it.
    let ends =
        consumer.receivers.iter().filter_map(|it| it.expires_at).chain(ends_at).map(|at| Time(at.0.saturating_add(1)));
    let beats = consumer.receivers.iter().filter(|it| it.is_present()).filter_map(|it| it.heartbeat_at);
    let pin_ends_at = consumer.pin.as_ref().map(|pin| pin.ends_at);
    let others = [resumes_at, consumer.next_timeout(), consumer.dead_letters.retry_at, pin_ends_at];
    let next = ends.chain(beats).chain(others.into_iter().flatten()).min();
    on.shared.agenda.set_timer((on.id(), Some(id)), next);
}
