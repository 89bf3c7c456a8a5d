//! Acts on what consumers do: they come, grant credit, settle their messages and go.

use super::backlog_state::Task;
use super::consumers::{ConsumerKey, Credit, RoundRobin, SingleActive};
use super::engine::Engine;
use super::env::Env;
use super::store::{BacklogKey, Purpose};
use super::{serve, tasks};
use crate::address::{Filter, Subject};
use crate::catalog::{CatalogError, Reply, Requester};
use crate::config::QueueKind;
use crate::context::Context;
use crate::mesh::{QueueConsumer, Registration, Source, ToSubscriptions};
use crate::message::Disposition;
use crate::message::stored::MessageId;
use crate::placement::ShardId;
use crate::routing::matcher::FilterId;
use crate::routing::{Subscriber, SubscriptionKey, Takes};

/// The most payload bytes of one grant. One message may overdraw it.
const GRANT_BYTES: usize = 1024 * 1024;

/// Adds a subscription that may take the queue messages that match it, and the messages of its durable.
pub fn add_subscriber(
    engine: &mut Engine,
    cx: &mut Context,
    home: ShardId,
    registration: &Registration,
    filter: FilterId,
) {
    let Some(&Subscriber { filter: Filter::Subjects(ref pattern), takes, .. }) = registration.subscriber() else {
        return;
    };
    let durable = registration.durable.and_then(|id| engine.store.backlogs.of_id(id));
    if registration.durable.is_some() && durable.is_none() {
        return cx.send(home, ToSubscriptions::Deleted(registration.key));
    }
    if takes == Takes::Copies {
        return;
    }
    let (robin, joins_now) =
        (RoundRobin::Filter(filter, takes), !registration.is_single_active && takes != Takes::Nothing);
    let key =
        engine.consumers.add(home, registration.key, [joins_now.then_some(robin), durable.map(RoundRobin::Backlog)], 0);
    if registration.is_single_active {
        engine.consumers.join_standby(key, robin, SingleActive::Pattern(pattern.as_str().into()), 0);
    }
    if let Some(backlog) = durable {
        engine.states[backlog].consumers.insert(key);
        serve::report_missed(engine, cx, backlog, key);
    }
    engine.consumers.take_waiting_for_any().for_each(|queue| engine.states.wake(queue));

    // A client's old connection may be dead without the broker knowing. What that one holds must come first.
    let Some((lineage, epoch)) = registration.lineage.as_deref().cloned() else { return };
    let replaced = match engine.consumers.lineages.get(&lineage).copied() {
        Some((other, _)) if other >= epoch => (other > epoch).then_some(key),
        _ => engine.consumers.lineages.insert(lineage, (epoch, key)).map(|(_, earlier)| earlier),
    };
    replaced.into_iter().for_each(|replaced| dismiss(engine, cx, replaced, Some(Disposition::Retry)));
}

/// Adds a consumer to a named queue, and tells its requester whether that worked.
pub fn add_to_queue(
    engine: &mut Engine,
    env: &mut Env<'_>,
    requester: Requester,
    subscription: SubscriptionKey,
    new: &QueueConsumer,
) {
    // Whatever has expired must go before there is a consumer that could be offered it.
    if let Some(key) = engine.store.backlogs.of_id(new.queue.id) {
        serve::with_own_budget(env, |env| serve::serve(engine, env, key));
    }
    let Some(key) = serve::find_queue(engine, env.cx, Some(requester), &new.queue) else { return };
    let state = &mut engine.states[key];
    let (is_single, is_first, robin) =
        (state.config.is_single_active, state.consumer_count() == 0, RoundRobin::Backlog(key));
    if !new.is_fetcher && (state.named().has_exclusive_consumer || new.is_exclusive && (is_single || !is_first)) {
        return env.cx.mesh.respond(Some(requester), Err(CatalogError::InExclusiveUse));
    }
    let joins_now = !new.is_fetcher && !is_single;
    let consumer = engine.consumers.add(requester.home, subscription, [joins_now.then_some(robin), None], new.priority);
    state.consumers.insert(consumer);
    if new.is_fetcher {
        state.named().fetchers += 1;
    } else {
        state.named().has_exclusive_consumer = new.is_exclusive;
        state.touch(env.cx.now);
        if joins_now {
            engine.consumers.activated.push((consumer, engine.consumers[consumer].serial));
        } else {
            // As on RabbitMQ, only a quorum queue chooses its active consumer by priority.
            let priority = if state.config.kind == QueueKind::Quorum { new.priority } else { 0 };
            engine.consumers.join_standby(consumer, robin, SingleActive::Queue(new.queue.id), priority);
        }
        serve::welcome_activated(engine, env.cx);
    }
    engine.states.wake(key);
    env.cx.mesh.respond(Some(requester), Ok(Reply::Done));
}

/// Ends a consumer. The messages that have been sent stay with its subscription, which may still settle them.
pub fn remove(engine: &mut Engine, cx: &mut Context, home: ShardId, registration: &Registration) {
    let Some(consumer) = engine.consumers.find(home, registration.key) else { return };
    if let Some((lineage, _)) = registration.lineage.as_deref()
        && engine.consumers.lineages.get(lineage).is_some_and(|&(_, latest)| latest == consumer)
    {
        engine.consumers.lineages.remove(lineage);
    }
    dismiss(engine, cx, consumer, None);
    let backlog = registration.durable.and_then(|id| engine.store.backlogs.of_id(id));
    let backlog = backlog.filter(|&key| engine.states[key].consumers.swap_remove(&consumer));
    if let Source::Queue(leaving, _) = &registration.source {
        // As on RabbitMQ, the next consumer of a named queue does not wait until this one has settled its messages.
        engine.consumers.leave_standby(consumer);
        backlog.into_iter().for_each(|key| leave_queue(engine, cx, key, leaving));
    }
    engine.consumers.unregister(consumer);
}

fn leave_queue(engine: &mut Engine, cx: &mut Context, key: BacklogKey, leaving: &QueueConsumer) {
    let state = &mut engine.states[key];
    if leaving.is_fetcher {
        state.named().fetchers -= 1;
        return;
    }
    state.named().has_exclusive_consumer = false;
    state.touch(cx.now);
    // Consumers that leave because the broker stops will be back.
    if state.consumer_count() == 0 && leaving.queue.is_auto_delete && engine.is_serving {
        engine.delete_queue(cx, key, None, Reply::Done);
    }
    engine.states.wake(key);
}

/// Gives a consumer nothing more, and takes back what has not been sent. With a disposition, it takes back all else too.
pub fn dismiss(engine: &mut Engine, cx: &mut Context, consumer: ConsumerKey, disposition: Option<Disposition>) {
    engine.wake_waiters(consumer);
    let task =
        Task::Requeue { consumer: (consumer, engine.consumers[consumer].serial), disposition, from: MessageId(0) };
    let mut backlogs = Vec::from_iter(engine.consumers[consumer].holdings().keys().copied());
    backlogs.sort_unstable();
    engine.consumers.end(consumer);
    for key in backlogs {
        if *engine.store.backlogs[key].purpose() != Purpose::Deleted {
            engine.states[key].tasks.push_back(task);
            engine.states.wake(key);
            if !cx.is_busy() {
                tasks::step(engine, cx, key);
            }
        }
    }
}

pub fn grant(engine: &mut Engine, key: ConsumerKey, messages: u32) {
    match engine.consumers[key].credit {
        Credit::Ended => return,
        _ if messages == 0 => {
            engine.consumers[key].credit = Credit::Refused;
            engine.consumers.leave_lines(key);
        }
        _ => {
            engine.consumers[key].credit = Credit::Granted { messages, bytes: GRANT_BYTES };
            engine.consumers.line_up(key);
            engine.consumers.take_waiting_for_any().for_each(|queue| engine.states.wake(queue));
        }
    }
    engine.wake_waiters(key);
}

pub fn settle(
    engine: &mut Engine,
    env: &mut Env<'_>,
    home: ShardId,
    registration: &Registration,
    disposition: Disposition,
    mut ids: Vec<MessageId>,
) {
    let consumer = engine.consumers.find(home, registration.key);
    let durable = registration.durable.and_then(|id| engine.store.backlogs.of_id(id));
    // A subscription on a durable takes queue messages too, so each message's body says where it is from.
    let backlog_of = |engine: &Engine, id| match engine.store.backlogs.subject_count() {
        0 => durable,
        _ => engine.store.backlogs.holder_of(None, id).or(durable),
    };
    // A client may name a message twice.
    if !ids.is_sorted_by(|a, b| a < b) {
        ids.sort_unstable();
        ids.dedup();
    }
    while let Some(key) = ids.first().map(|&id| backlog_of(engine, id)) {
        let rest = ids.split_off(ids.iter().take_while(|&&id| backlog_of(engine, id) == key).count());
        let mut run = std::mem::replace(&mut ids, rest);
        let Some(key) = key.filter(|&key| may_settle(engine, env, registration, key)) else { continue };
        engine.refresh(env, key);
        let backlog = &engine.store.backlogs[key];
        // An acknowledgement or a rejection counts whoever has the message now, since it may come from a new
        // connection, or after a timeout.
        let is_held = |id| {
            backlog
                .unacked()
                .get(id)
                .is_some_and(|it| it.sent_at.is_some() && Some(ConsumerKey(it.consumer)) == consumer)
        };
        run.retain(|&id| if disposition.is_final() { backlog.contains(id) } else { is_held(id) });
        match disposition {
            Disposition::Ack => engine.remove(env.cx, key, &run),
            Disposition::Reject => engine.reject(key, &run),
            Disposition::Retry | Disposition::Unseen => engine.requeue(env.cx, key, &run, disposition),
        }
    }
}

/// A subscription may not settle the messages of a subject's queue that it could not have been given.
fn may_settle(engine: &Engine, env: &Env<'_>, registration: &Registration, key: BacklogKey) -> bool {
    let Purpose::Subject(subject) = engine.store.backlogs[key].purpose() else { return true };
    registration.subscriber().is_some_and(|it| {
        !matches!(it.takes, Takes::Nothing | Takes::Copies)
            && env.routing.reaches(&it.filter, Subject::trusted(subject).into())
    })
}
