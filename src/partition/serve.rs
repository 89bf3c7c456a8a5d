//! Serves a backlog: does all that is due for it, in the one order that every kind of backlog shares.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::backlog_state::{PendingReply, Task};
use super::consumers::{ConsumerKey, Credit, RoundRobin};
use super::engine::Engine;
use super::env::Env;
use super::phase::Phase;
use super::store::{BacklogKey, Cause};
use super::{dead_letter, dispatch, readers, schedule, tasks};
use crate::catalog::{CatalogError, DurableId, Queue, Reply, Requester};
use crate::context::Context;
use crate::context::budget::STEP;
use crate::mesh::{CreditNews, QueueRequest, ToSubscriptions};
use crate::routing::SubscriptionKey;
use crate::time::Time;

/// How many messages and bytes a named queue may have beyond its limit while its consumers may yet take the excess.
const GRACE: (u64, u64) = (16 * 1024, 32 * 1024 * 1024);
/// How long its messages may outlive their TTL for the same reason.
const GRACE_TIME: Duration = Duration::from_millis(10);
/// How long a new message may outlive its TTL while it waits for its queue to be served at all.
const FIRST_OFFER_WITHIN: Duration = Duration::from_millis(250);

/// Serves the backlogs that need it, for as long as the turn's budget lasts.
pub fn serve_due(engine: &mut Engine, env: &mut Env<'_>) {
    engine.states.expire(env.cx.now, STEP);
    welcome_activated(engine, env.cx);
    while !env.cx.is_busy()
        && let Some(key) = engine.consumers.next_matched().or_else(|| engine.states.next_due())
    {
        serve(engine, env, key);
    }
    // Credit goes back only now, or a grant that came with its recall would never be used.
    for (home, subscription) in mem::take(&mut engine.consumers.recalled) {
        // The key of a subscription that has ended may be another's by now, so it gets no answer.
        let Some(key) = engine.consumers.find((home, subscription)) else { continue };
        let (consumer, mut unused) = (&mut engine.consumers[key], 0);
        if let Credit::Granted { messages, .. } = consumer.credit {
            (unused, consumer.credit) = (messages, Credit::None);
        }
        env.cx.send(home, ToSubscriptions::Credit(subscription, CreditNews::Return(unused)));
    }
}

/// Lets the backlogs know of the single-active consumers that have become active.
pub fn welcome_activated(engine: &mut Engine, cx: &mut Context) {
    for activated @ (key, _) in mem::take(&mut engine.consumers.activated) {
        match engine.consumers.get(activated).and_then(|it| Some((it.credit, engine.consumers.round_robin_of(key)?))) {
            // Asking now lets the queue's next message find credit standing.
            Some((Credit::None, RoundRobin::Backlog(_))) => engine.consumers[key].request_credit(cx),
            _ => engine.wake_waiting_for_any(),
        }
    }
}

pub fn serve(engine: &mut Engine, env: &mut Env<'_>, key: BacklogKey) {
    env.cx.budget.spend_on_stored(1);
    engine.consumers.stop_waiting(&mut engine.states[key].positions);
    if engine.store.backlogs[key].is_deleted() {
        return tasks::free_deleted(engine, env.cx, key);
    }
    engine.refresh(env, key);
    // Even a message that has had all its deliveries may still be with a consumer.
    if engine.phase == Phase::Paused {
        return;
    }
    let is_settled = tasks::run(engine, env.cx, key);
    if engine.store.backlogs[key].durable() == Some(DurableId::SCHEDULED) {
        return schedule::serve(engine, env, key);
    }
    if engine.is_serving() {
        if is_settled {
            offer(engine, env, key);
        }
        dead_letter::forward_dead(engine, env, key);
    }
    dispatch::send_pending(engine, env.cx, key);
    if env.cx.is_busy() {
        engine.states.wake(key);
    }
    if engine.states[key].named.is_some() && !answer_requests(engine, env.cx, key) {
        return;
    }
    let (backlog, state) = (&mut engine.store.backlogs[key], &engine.states[key]);
    backlog.tidy();
    if backlog.is_empty() && backlog.durable().is_none() && state.pending.is_empty() {
        return engine.close(key);
    }
    let due = backlog.first_due(env.cx.clocks()).map(|(at, _)| at);
    let deadlines = [
        due,
        backlog.next_deadline(),
        state.timeouts_at,
        state.retry_at,
        state.named.as_ref().and_then(|it| it.expires_at),
    ];
    engine.states.set_timer(key, deadlines.into_iter().flatten().min().filter(|_| engine.is_serving()));
}

/// Expires a backlog's messages, and assigns them to its consumers.
pub fn offer(engine: &mut Engine, env: &mut Env<'_>, key: BacklogKey) {
    let (now, backlog) = (env.cx.now, &mut engine.store.backlogs[key]);
    while let Some((_, id)) = backlog.first_due(env.cx.clocks()).filter(|&(at, _)| at <= now && !env.cx.is_busy()) {
        backlog.end_delay(id);
        env.cx.budget.spend_on_stored(2);
    }
    let Some(named) = &engine.states[key].named else {
        if dead_letter::expire(engine, env.cx, key, now) {
            if engine.store.missed(engine.store.backlogs[key].durable()) > 0
                && let Some((_, consumer, _)) = engine.consumers.first_ready(&[RoundRobin::Backlog(key)])
            {
                report_missed(engine, env.cx, key, consumer);
            }
            dispatch::assign(engine, env, key);
        }
        return;
    };
    if named.is_shovel {
        while let Some(id) = engine.store.backlogs[key].next(false).filter(|_| !env.cx.is_busy()) {
            engine.store.backlogs.mark_dead(key, id, Cause::Shoveled);
            env.cx.budget.spend_on_stored(1);
        }
        return;
    }
    if engine.states[key].is_stream() {
        if !std::mem::replace(&mut engine.states[key].named().is_in_line, true) {
            engine.stream_queues.push_back(key);
        }
        return readers::serve(engine, env.cx, key);
    }
    // As on RabbitMQ, a TTL or a limit of 0 lets a message go to a consumer that has room, and no further.
    let (is_in_time, start) =
        (named.offered_at.is_none_or(|at| now < at + GRACE_TIME), named.offered_at.unwrap_or(now));
    let until = if is_in_time { start } else { now };
    // A dead letter arrives after its queue has been served, so it is first offered in the next turn.
    let until = named.arrived_at.filter(|&at| now < at + FIRST_OFFER_WITHIN).map_or(until, |at| at.min(until));
    if !dead_letter::expire(engine, env.cx, key, Time(until.0.saturating_sub(1))) {
        return;
    }
    engine.states[key].named().arrived_at = None;
    dispatch::assign(engine, env, key);
    let first =
        (engine.store.backlogs[key].ready() > 0).then(|| engine.consumers.first_ready(&[RoundRobin::Backlog(key)]));
    let is_offered =
        first.flatten().is_some_and(|(_, it, _)| env.cx.is_busy() || engine.consumers[it].credit == Credit::Asked);
    engine.drop_head(env.cx, key, if is_offered { GRACE } else { (0, 0) });
    engine.states[key].named().offered_at = (is_offered && is_in_time).then_some(start);
    if !(is_offered && is_in_time) {
        dead_letter::expire(engine, env.cx, key, now);
    }
}

/// Tells one of a durable's subscribers how many messages the durable has missed since one was last told.
pub fn report_missed(engine: &mut Engine, cx: &mut Context, key: BacklogKey, consumer: ConsumerKey) {
    let (id, consumer) = (engine.store.backlogs[key].durable(), &engine.consumers[consumer]);
    if let (Some(id), count @ 1..) = (id, engine.store.missed(id)) {
        engine.store.set_missed(cx.now, id, 0);
        cx.send(consumer.home, ToSubscriptions::Discarded(consumer.subscription, count));
    }
}

/// Gives `work` a turn's budget of its own, for what must be done before something else can be decided.
pub fn with_own_budget(env: &mut Env<'_>, work: impl FnOnce(&mut Env<'_>)) {
    let before = mem::take(&mut env.cx.budget);
    work(env);
    env.cx.budget.add(&before);
}

/// Gives a named queue's backlog, unless the queue is closed. Then `by` hears that its request is stale.
pub fn find_queue(
    engine: &mut Engine,
    cx: &mut Context,
    by: Option<Requester>,
    queue: &Arc<Queue>,
) -> Option<BacklogKey> {
    let key = engine.store.backlogs.of_id(queue.id);
    if key.is_none() {
        engine.closing.undefine(cx, by, queue, Reply::Stale);
    }
    key
}

/// Deletes a named queue if it has expired, and answers its requests as far as it can. Says whether it is still there.
fn answer_requests(engine: &mut Engine, cx: &mut Context, key: BacklogKey) -> bool {
    if engine.is_serving() && engine.states[key].named().expires_at.is_some_and(|at| at <= cx.now) {
        engine.delete_queue(cx, key, None, Reply::Done);
        return false;
    }
    while engine.states[key].tasks.is_empty()
        && let Some((requester, request)) = engine.states[key].named().requests.pop_front()
    {
        let in_stream = readers::messages_of(&engine.store, key).map_or(0, |it| it.count());
        let (messages, state) = (engine.store.backlogs[key].waiting() + in_stream, &mut engine.states[key]);
        let (consumers, finished) = (state.consumer_count(), state.finished + state.pending.len() as u64);
        match request {
            QueueRequest::Count => {
                state.touch(cx.now);
                let reply = Reply::Queue { queue: state.named().queue.clone(), messages, consumers };
                state.named().replies.push_back(PendingReply { requester, reply, finished, position: 0 });
            }
            QueueRequest::Purge => {
                state.tasks.push_back(Task::Purge { requester, last: engine.store.newest_id(), count: 0 })
            }
            QueueRequest::Delete { if_empty: true, .. } if messages > 0 => {
                cx.mesh.respond(requester, Err(CatalogError::NotEmpty))
            }
            QueueRequest::Delete { if_unused: true, .. } if consumers > 0 => {
                cx.mesh.respond(requester, Err(CatalogError::InUse))
            }
            QueueRequest::Delete { .. } => {
                engine.delete_queue(cx, key, requester, Reply::Count(messages));
                return false;
            }
            QueueRequest::Fetch(subscription) => fetch(engine, cx, key, requester, subscription),
        }
        engine.states.wake(key);
    }
    let (finished, replies) = (engine.states[key].finished, &mut engine.states[key].named().replies);
    let due = replies.iter().take_while(|it| it.finished <= finished && engine.store.log.commit(it.position)).count();
    replies.drain(..due).for_each(|it| cx.mesh.respond(it.requester, Ok(it.reply)));
    if replies.front().is_some_and(|it| it.finished <= finished) {
        engine.states.stall(key);
    }
    true
}

fn fetch(engine: &mut Engine, cx: &mut Context, key: BacklogKey, requester: Option<Requester>, to: SubscriptionKey) {
    engine.states[key].touch(cx.now);
    let backlog = &engine.store.backlogs[key];
    // A turn's budget may have left expired messages in line.
    if engine.is_serving() && backlog.next_deadline().is_some_and(|at| at <= cx.now) {
        return cx.mesh.respond(requester, Ok(Reply::Stale));
    }
    match requester.and_then(|it| engine.consumers.find((it.home, to))) {
        Some(it) if engine.is_serving() && backlog.ready() > 0 && engine.consumers[it].credit != Credit::Ended => {
            engine.consumers[it].tell(cx, CreditNews::Fetched { left: backlog.ready() - 1 });
            dispatch::assign_one(engine, cx, key, it);
        }
        _ => cx.mesh.respond(requester, Ok(Reply::Empty)),
    }
}
