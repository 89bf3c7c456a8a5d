//! Routes scheduled messages when they are due. Until then they are in a backlog of their own, which has no consumers.
//!
//! One that is due goes on as a dead letter does, and stays until its targets have it. A message to an address is on
//! that address's owner already, so a single record stores it and ends its schedule, and no crash can make it fire twice.

use std::collections::VecDeque;
use std::time::Duration;

use tracing::warn;

use super::engine::Engine;
use super::env::Env;
use super::store::{Backlog, BacklogKey};
use crate::access::Hint;
use crate::catalog::DurableId;
use crate::context::budget::STEP;
use crate::context::{Context, Counter, Role};
use crate::mesh::{AckMode, DeadLetter, Hop, LetterSource};
use crate::message::schedule::{self, Schedule};
use crate::message::stored::{DedupeKey, Due, MessageId};
use crate::message::{Headers, Message, MessageRef};
use crate::placement::ShardId;
use crate::time::Time;

/// The most letters that have no answer. Other publishers' messages wait for the disk behind them.
const MAX_UNANSWERED: usize = 4 * STEP;
/// How long a message waits after a refusal, and how many are tried again in a millisecond.
const RETRY_AFTER: Duration = Duration::from_secs(1);
const RETRIES_IN_A_MILLISECOND: u64 = 10;
/// How often it looks at the system's clock, which may be set, and reads the next messages from the disk.
const LOOK_EVERY: Duration = Duration::from_millis(500);
const READ_AHEAD: u64 = 1024 * 1024;
/// A scheduled message has this count of deliveries once the stream that keeps its subject has it.
const IN_STREAM: u32 = 1;
/// The letters go under this key, since the backlog may be closed before they are answered.
const NO_BACKLOG: BacklogKey = BacklogKey(u32::MAX);

/// Where a message that is due goes next.
enum Next {
    Queues(Vec<(ShardId, Option<DurableId>)>),
    Stream(ShardId, Hop),
    Address,
    /// Its address takes no messages for now.
    Wait,
    Forbidden,
}

/// Sends what is due, and sets the backlog's timer.
pub fn serve(engine: &mut Engine, env: &mut Env<'_>, key: BacklogKey) {
    let (mut headers, mut bytes, clocks) = (Headers::new(), Vec::new(), env.cx.clocks());
    let mut is_waiting = !engine.is_serving();
    while !is_waiting && !env.cx.is_busy() && take_due(engine, env.cx, key) {
        is_waiting = engine.firing.unanswered >= MAX_UNANSWERED
            || !engine.states.has_room(key)
            || !fire_next(engine, env, key, &mut headers, &mut bytes);
    }
    if engine.store.backlogs[key].is_empty() {
        engine.firing.due = VecDeque::new();
        engine.firing.spreading.retain(|_, spread| spread.answers_due > 0);
        return engine.close(key);
    } else if env.cx.is_busy() {
        engine.states.wake(key);
    }
    let next = engine.store.backlogs[key].first_due(clocks).filter(|_| !is_waiting);
    if let Some((_, id)) = next.filter(|&(at, _)| at <= env.cx.now + 2 * LOOK_EVERY) {
        read_ahead(engine, id);
    }
    engine.states.set_timer(key, next.map(|(at, _)| at.min(env.cx.now + LOOK_EVERY)));
}

/// Says whether any message is due. It takes several at once, so that the disk reads them together.
fn take_due(Engine { store, firing, .. }: &mut Engine, cx: &mut Context, key: BacklogKey) -> bool {
    if firing.due.is_empty() {
        let due = |backlog: &Backlog| {
            backlog.next(false).or_else(|| backlog.first_due(cx.clocks()).filter(|it| it.0 <= cx.now).map(|it| it.1))
        };
        while let Some(id) = due(&store.backlogs[key]).filter(|_| firing.due.len() < STEP) {
            store.backlogs.mark_due(key, id);
            firing.due.push_back(id);
        }
        cx.budget.spend_on_stored(firing.due.len());
    }
    !firing.due.is_empty()
}

/// Messages that are due one after the other have mostly been published so too.
fn read_ahead(engine: &mut Engine, id: MessageId) {
    let store = &mut engine.store;
    let Some(place) = store.backlogs.place(id) else { return };
    if store.log.has(place) { store.log.stay_ahead(place.position, READ_AHEAD) } else { store.log.fetch(place) }
}

/// Sends the first message that is due. Says whether it could, without waiting for the disk.
fn fire_next(
    engine: &mut Engine,
    env: &mut Env<'_>,
    key: BacklogKey,
    headers: &mut Headers,
    out: &mut Vec<u8>,
) -> bool {
    let (store, id) = (&mut engine.store, engine.firing.due[0]);
    if !store.backlogs[key].dead().contains(id) {
        engine.firing.due.pop_front();
        return true;
    }
    // A message must not fire before it is stored, or its publisher could send it again after a crash.
    let is_committed = !id.is_persistent() || store.log.commit(store.backlogs.place(id).map_or(0, |it| it.end()));
    let Some(message) = is_committed.then(|| store.load(id, None)).flatten() else {
        engine.states.stall(key);
        store.fetch(id);
        for &id in &engine.firing.due {
            // One read takes only so many places.
            if store.backlogs.place(id).is_some_and(|it| !store.log.read_ahead(it.position, it.size.into())) {
                break;
            }
        }
        return false;
    };
    env.cx.budget.spend_on_input(2 * message.size());
    let (publisher, is_in_stream) = (message.publisher, store.backlogs[key].deliveries(id) == Some(IN_STREAM));
    let next = find_next(env, (*message, is_in_stream), headers, out);
    if let (Next::Forbidden, Some(Schedule { user, .. })) = (&next, Schedule::of(*message))
        && engine.firing.drop_warnings.allows(env.cx.now)
    {
        warn!("dropping scheduled messages of user {user:?}, who may no longer write where they go");
    }
    engine.firing.due.pop_front();
    engine.store.backlogs[key].set_forwarding(id, true);
    let letter = &MessageRef::new(publisher, Message::trusted(out));
    match next {
        Next::Address => send(engine, env.cx, (env.cx.shard, None), (id, None), letter),
        Next::Stream(owner, hop) => {
            engine.firing.spreading.entry(id).or_default().answers_due = 1;
            send(engine, env.cx, (owner, Some(hop)), (id, None), letter);
        }
        Next::Queues(mut targets) => {
            let spread = engine.firing.spreading.entry(id).or_default();
            targets.retain(|(_, queue)| queue.is_some_and(|it| !spread.done.contains(&it)));
            spread.answers_due = targets.len();
            if targets.is_empty() {
                env.cx.counters.add(Counter::Unroutable, spread.done.is_empty().into());
                finish(engine, env.cx, key, id);
            }
            targets.into_iter().for_each(|(owner, queue)| send(engine, env.cx, (owner, None), (id, queue), letter));
        }
        Next::Wait => put_off(engine, env.cx, key, id),
        Next::Forbidden => {
            env.cx.counters.add(Counter::RefusedForbidden, 1);
            finish(engine, env.cx, key, id);
        }
    }
    true
}

/// Replaces `out` with a message as it is to arrive, and says where it goes.
fn find_next(
    env: &mut Env<'_>,
    (message, is_in_stream): (Message<'_>, bool),
    headers: &mut Headers,
    out: &mut Vec<u8>,
) -> Next {
    let Some(schedule) = Schedule::of(message) else { return Next::Forbidden };
    if schedule.exchange.is_some() {
        return env
            .protocol
            .route_due(env.cx, env.catalog, message, out)
            .map_or(Next::Forbidden, |it| Next::Queues(it.targets));
    }
    let (address, user) = (message.address(), env.catalog.users().holder(schedule.user));
    if !user.is_some_and(|user| !user.disabled && user.write.allows(address, &mut Hint::default())) {
        return Next::Forbidden;
    } else if env.catalog.policies().closes_any() && env.catalog.policies_mut().check_open(address).is_err() {
        return Next::Wait;
    }
    schedule::detach(message, headers, out);
    match (env.catalog.has_streams() && !is_in_stream).then(|| env.catalog.stream_of(address)).flatten() {
        Some(stream) => Next::Stream(stream.owner(&env.cx.placement), Hop::Stream(stream.id)),
        None => Next::Address,
    }
}

fn send(
    engine: &mut Engine,
    cx: &mut Context,
    (to, stream): (ShardId, Option<Hop>),
    (id, queue): (MessageId, Option<DurableId>),
    message: &MessageRef<'_>,
) {
    // A stream or a named queue gets the message again after a crash, and knows it by this key.
    let scope = [DurableId::SCHEDULED, queue.unwrap_or_default()].map(|it| it.0.to_le_bytes());
    let key = (stream.is_some() || queue.is_some()).then(|| DedupeKey::new(scope.as_flattened(), &id.0.to_le_bytes()));
    let len = message.payload().len() as u32;
    let letter = DeadLetter { source: LetterSource::Schedule, id, len, key, queue, shovel: None, has_cycle: false };
    if cx.role == Role::Owner {
        engine.letters.add((to, NO_BACKLOG), letter);
    }
    engine.states.add_pending(len);
    engine.firing.unanswered += 1;
    let hop = stream.unwrap_or(Hop::OwnerWithAck { sequence: Default::default() });
    cx.mesh.send_with_ack(to, hop, AckMode::DeadLetter(Box::new(letter)), message);
}

/// Takes the answer of `from` to a letter.
pub fn on_answer(engine: &mut Engine, cx: &mut Context, from: ShardId, letter: &DeadLetter, mut is_refused: bool) {
    if cx.role == Role::Owner && !engine.letters.remove((from, NO_BACKLOG), letter) {
        return;
    }
    let (id, firing, backlogs) = (letter.id, &mut engine.firing, &engine.store.backlogs);
    engine.states.remove_pending(letter.len);
    firing.unanswered -= 1;
    let key = backlogs.of_id(DurableId::SCHEDULED).inspect(|&key| engine.states.wake(key));
    if let Some(spread) = firing.spreading.get_mut(&id) {
        spread.done.extend(letter.queue.filter(|_| !is_refused));
        (spread.answers_due, spread.is_refused) = (spread.answers_due - 1, spread.is_refused || is_refused);
        if spread.answers_due > 0 {
            return;
        }
        is_refused = std::mem::take(&mut spread.is_refused);
        if !is_refused || spread.done.is_empty() {
            firing.spreading.remove(&id);
        }
    }
    let Some(key) = key.filter(|&key| backlogs[key].forwarding().contains(id)) else {
        firing.spreading.remove(&id);
        return;
    };
    if is_refused {
        put_off(engine, cx, key, id);
    } else if letter.queue.is_none() && letter.key.is_some() {
        engine.store.backlogs[key].set_forwarding(id, false);
        engine.store.set_deliveries(key, IN_STREAM, &[id]);
        engine.firing.due.push_back(id);
    } else {
        finish(engine, cx, key, id);
    }
}

fn finish(engine: &mut Engine, cx: &mut Context, key: BacklogKey, id: MessageId) {
    engine.firing.spreading.remove(&id);
    engine.remove(cx, key, &[id]);
}

/// Has a refused message tried again later. It holds up no other, and however many there are they cost little.
fn put_off(Engine { store, firing, .. }: &mut Engine, cx: &Context, key: BacklogKey, id: MessageId) {
    if firing.refusal_warnings.allows(cx.now) {
        warn!("scheduled messages are due but refused where they go, and wait; see `corecast peek scheduled`");
    }
    firing.last_retry = (firing.last_retry + 1).max((cx.now + RETRY_AFTER).0 * RETRIES_IN_A_MILLISECOND);
    store.backlogs.put_off(key, id, Due::After(Time(firing.last_retry / RETRIES_IN_A_MILLISECOND)));
}
