//! Finds the messages that expire or time out, and sends dead messages on to where their backlog's dead letters go.
//!
//! A dead letter is synced at its target before it is removed from its source. A shovel's messages go the same way.

use std::mem;
use std::time::Duration;

use tracing::warn;

use super::consumers::ConsumerKey;
use super::engine::Engine;
use super::env::{Death, Env, Recipients};
use super::letter::{Holder, dead_letter};
use super::stats::title_of;
use super::store::{BacklogKey, Cause};
use super::under_way::Route;
use crate::address::Subject;
use crate::catalog::DurableId;
use crate::context::budget::STEP;
use crate::context::{Context, Counter, Role};
use crate::mesh::{AckMode, CreditNews, DeadLetter, LetterSource, Sequence};
use crate::message::stored::{DedupeKey, MessageId, Refusal};
use crate::message::{Disposition, Message, MessageRef};
use crate::time::Time;

/// How long to wait after a dead letter is refused.
pub const RETRY_AFTER: Duration = Duration::from_secs(1);
/// The least time between two looks for a named queue's timeouts. A client chooses the timeout, and messages that have
/// timed out may stay with its consumer, so the looks would otherwise never pause.
const NAMED_LOOK_EVERY: Duration = Duration::from_millis(100);

/// Why a letter has to be sent again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    Refused(Refusal),
    /// The channel to its target has ended, so it may or may not have arrived.
    Lost,
}

/// Kills the waiting messages whose TTL ends by `until`, and takes back those whose consumers have taken too long.
///
/// Says whether it got through the expired ones, so that none of them is next in line.
pub fn expire(engine: &mut Engine, cx: &mut Context, key: BacklogKey, until: Time) -> bool {
    while let Some(id) = engine.store.backlogs[key].next_expired(until) {
        engine.store.backlogs.mark_dead(key, id, Cause::Expired);
        cx.budget.spend_on_stored(1);
        if cx.is_busy() {
            return false;
        }
    }
    if engine.states[key].timeouts_at.is_some_and(|at| at <= cx.now) {
        time_out(engine, cx, key);
    }
    true
}

/// Looks at one step's worth of the unacknowledged messages. The next step follows in the next turn.
fn time_out(engine: &mut Engine, cx: &mut Context, key: BacklogKey) {
    let (state, unacked) = (&mut engine.states[key], engine.store.backlogs[key].unacked());
    state.timeouts_at = None;
    let (Some(timeout), from) = (state.config.rules.ack_timeout, mem::take(&mut state.timeouts_from)) else { return };
    let step = unacked.iter_from(from).take(STEP);
    let some = Vec::from_iter(step.map(|(id, it)| (id, it.sent_at.map(|at| at + timeout), it.consumer)));
    cx.budget.spend_on_matching(some.len());
    state.timeouts_from = some.get(STEP - 1).map_or(MessageId(0), |(last, ..)| last.next());
    // Each look goes through all that is unacknowledged, so a timeout may be an eighth late.
    let soonest = cx.now + (timeout / 8).max(if state.named.is_some() { NAMED_LOOK_EVERY } else { Duration::ZERO });
    state.timeouts_at = match some.iter().filter_map(|&(_, at, _)| at).filter(|&at| at > cx.now).min() {
        _ if some.len() == STEP => Some(cx.now),
        _ if from > MessageId(0) => Some(soonest),
        next => next.map(|at| at.max(soonest)),
    };
    let (mut late, now) = (Vec::new(), cx.now);
    for (id, _, consumer) in some.into_iter().filter(|(_, at, _)| at.is_some_and(|at| at <= now)) {
        engine.consumers[ConsumerKey(consumer)].tell(cx, CreditNews::TimedOut(id));
        late.push(id);
    }
    // A named queue's consumer could get them again at once, so they stay until its home ends it and gives them back.
    if engine.states[key].named.is_none() {
        engine.requeue(cx, key, &late, Disposition::Retry);
    }
}

/// Sends dead messages on, or removes them if the backlog has no place for dead letters.
pub fn forward_dead(engine: &mut Engine, env: &mut Env<'_>, key: BacklogKey) {
    let (backlog, state, now) = (&engine.store.backlogs[key], &mut engine.states[key], env.cx.now);
    // Starting again before all the answers are in would change the order.
    if state.retry_at.is_some_and(|at| at <= now) {
        state.retry_at = (!backlog.forwarding().is_empty()).then(|| now + RETRY_AFTER);
    }
    if backlog.dead().is_empty() || state.retry_at.is_some() {
        return;
    }
    if state.config.rules.dead_letter.is_none() && state.config.dead_letter_exchange.is_none() && !state.is_shovel() {
        let ids = Vec::from_iter(backlog.dead().ids().take(STEP));
        return remove_dead(engine, env.cx, key, &ids);
    }
    let mut bytes = Vec::new();
    while let backlog = &engine.store.backlogs[key]
        && let Some((id, &cause)) = backlog.dead().first()
        && backlog.forwarding().len() < STEP
        && !env.cx.is_busy()
        && engine.states.has_room(key)
    {
        // A dead letter must not outlive a crash that its message would not have.
        let end = engine.store.backlogs.place(id).map_or(0, |place| place.end());
        let is_committed = !id.is_persistent() || engine.store.log.commit(end);
        let Some(message) = is_committed.then(|| engine.store.load(id, None)).flatten() else {
            engine.states.stall(key);
            let ids = Vec::from_iter(engine.store.backlogs[key].dead().ids().take(STEP));
            return ids.into_iter().for_each(|id| engine.store.fetch(id));
        };
        env.cx.budget.spend_on_input(message.size());
        let publisher = message.publisher;
        let to = write_letter(engine, env, key, (*message, cause), &mut bytes);
        if to.targets.is_empty() && !to.has_cycle && engine.states[key].config.keeps_unroutable {
            (engine.states[key].retry_at, engine.states[key].named().is_turned_away) = (Some(now + RETRY_AFTER), true);
            return;
        } else if to.targets.is_empty() {
            report_drop(engine, env.cx, key, to.has_cycle);
            remove_dead(engine, env.cx, key, &[id]);
        } else {
            send_letter(engine, env.cx, (key, id), to, &MessageRef::new(publisher, Message::trusted(&bytes)));
        }
    }
}

/// A dead message, and why it died.
type Dead<'a> = (Message<'a>, Cause);
/// A message in a backlog.
type Held = (BacklogKey, MessageId);

/// Replaces `out` with a dead message as it is to arrive, and says where it goes.
fn write_letter(engine: &Engine, env: &mut Env<'_>, key: BacklogKey, dead: Dead<'_>, out: &mut Vec<u8>) -> Recipients {
    let (state, (message, cause)) = (&engine.states[key], dead);
    let only = |target| Recipients { targets: vec![target], ..Recipients::default() };
    match &state.named {
        Some(named) if named.is_shovel => {
            env.protocol.wrap(message, out);
            only((named.queue.resource.owner(&env.cx.placement), Some(named.queue.id)))
        }
        Some(named) => {
            let at = engine.store.clock().wall_at(env.cx.now);
            let death = Death { queue: &named.queue, config: &state.config, message, cause, at };
            env.protocol.dead_letter(env.cx, env.catalog, death, out)
        }
        None => {
            let target = Subject::trusted(state.config.rules.dead_letter.as_deref().unwrap_or_default().as_bytes());
            let holder = state.durable.as_ref().map_or(Holder::Queue, |it| Holder::Durable(&it.name));
            match dead_letter(message, target, cause, holder, out) {
                true => only((env.cx.placement.owner(target.into()), None)),
                false => Recipients { has_cycle: true, ..Recipients::default() },
            }
        }
    }
}

fn send_letter(engine: &mut Engine, cx: &mut Context, (key, id): Held, to: Recipients, letter: &MessageRef<'_>) {
    let (Recipients { targets, has_cycle, scheduled }, backlog) = (to, &mut engine.store.backlogs[key]);
    let shovel = engine.states[key].is_shovel().then_some((cx.shard, !backlog.forwarding().is_empty()));
    let (is_shared, len) = (targets.len() > 1, letter.payload().len() as u32);
    let may_be_lost = cx.role == Role::Owner;
    backlog.set_forwarding(id, true);
    if is_shared {
        engine.states[key].named().shared_letters.insert(id, (targets.len(), false));
    }
    for (owner, queue) in targets {
        // A letter is sent again after a crash or a loss, and to all its queues after one of them has refused it.
        let scope = [backlog.durable(), queue].map(|id| id.map_or(0, |id| id.0).to_le_bytes());
        let dedupe = (id.is_persistent() || is_shared || may_be_lost)
            .then(|| DedupeKey::new(scope.as_flattened(), &id.0.to_le_bytes()));
        let source =
            DeadLetter { source: LetterSource::Backlog(key.0), id, len, key: dedupe, queue, shovel, has_cycle };
        if may_be_lost {
            engine.letters.add((owner, key), source);
        }
        engine.states.add_pending(len);
        cx.budget.spend_on_input(letter.size());
        let ack = AckMode::DeadLetter(Box::new(source));
        if queue == Some(DurableId::SCHEDULED) {
            let delayed = MessageRef::new(letter.publisher, Message::trusted(&scheduled));
            cx.mesh.send_to_owner(owner, ack, Sequence::NONE, &delayed);
        } else {
            cx.mesh.send_to_owner(owner, ack, Sequence::NONE, letter);
        }
    }
}

/// Takes a target's answer to a dead letter.
pub fn on_answer(
    engine: &mut Engine,
    cx: &mut Context,
    route @ (_, key): Route,
    letter: &DeadLetter,
    failure: Option<Failure>,
) {
    if cx.role == Role::Owner && !engine.letters.remove(route, letter) {
        return;
    }
    let (&DeadLetter { id, len, has_cycle, .. }, mut is_refused) = (letter, failure.is_some());
    engine.states.remove_pending(len);
    if !engine.store.backlogs.get(key).is_some_and(|it| it.forwarding().contains(id)) {
        return;
    }
    if let Some(named) = &mut engine.states[key].named {
        named.is_turned_away = failure == Some(Failure::Refused(Refusal::BacklogFull));
        let (answers_due, was_refused) = named.shared_letters.remove(&id).unwrap_or((1, false));
        is_refused |= was_refused;
        if answers_due > 1 {
            named.shared_letters.insert(id, (answers_due - 1, is_refused));
            return;
        }
    }
    if is_refused {
        engine.store.backlogs[key].set_forwarding(id, false);
        engine.states[key].retry_at = Some(cx.now + RETRY_AFTER);
        return engine.states.wake(key);
    }
    // A letter that is refused is sent again, so only its last attempt counts.
    if has_cycle {
        report_drop(engine, cx, key, true);
    }
    remove_dead(engine, cx, key, &[id]);
}

fn remove_dead(engine: &mut Engine, cx: &mut Context, key: BacklogKey, ids: &[MessageId]) {
    let counters = ids.iter().filter_map(|&id| engine.store.backlogs[key].cause(id)?.counter());
    counters.for_each(|counter| cx.counters.add(counter, 1));
    engine.remove(cx, key, ids);
}

impl Cause {
    pub(super) fn counter(self) -> Option<Counter> {
        match self {
            Self::Expired => Some(Counter::DeadExpired),
            Self::MaxDeliveries => Some(Counter::DeadMaxDeliveries),
            Self::Rejected => Some(Counter::DeadRejected),
            Self::Overflow => Some(Counter::DeadOverflow),
            Self::Shoveled | Self::Due => None,
        }
    }
}

/// Counts a dead letter that is dropped from a cycle, or else has no queue to go to. Logs a backlog's first of each.
#[cold]
fn report_drop(engine: &mut Engine, cx: &Context, key: BacklogKey, is_cycle: bool) {
    cx.counters.add(if is_cycle { Counter::Cycle } else { Counter::Unroutable }, 1);
    let state = &mut engine.states[key];
    if mem::replace(if is_cycle { &mut state.has_logged_cycle } else { &mut state.has_logged_unroutable }, true) {
        return;
    }
    // A durable's letters always go on, since no letter enters a durable, so this is a queue.
    let Some(source) = title_of(engine, key).map(|title| title.place()) else { return };
    let why = match is_cycle {
        true => "they are in a cycle that no consumer's rejection breaks; send them to another queue",
        false => "its dead-letter exchange is missing, or routes them to no queue; declare it and bind a queue",
    };
    warn!("dropping dead letters of {source}: {why}");
}
