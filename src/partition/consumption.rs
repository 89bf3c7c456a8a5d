//! Acts on what consumers do: they come, grant credit, settle their messages and go.

use super::backlog_state::Task;
use super::consumers::{ConsumerKey, Credit, RoundRobin, SingleActive};
use super::engine::Engine;
use super::env::Env;
use super::phase::Phase;
use super::store::BacklogKey;
use super::{readers, serve, tasks};
use crate::address::Filter;
use crate::catalog::{CatalogError, Reply};
use crate::config::QueueKind;
use crate::context::Context;
use crate::mesh::{QueueConsumer, Registration, Source, SubscriptionId, ToSubscriptions};
use crate::message::Disposition;
use crate::message::stored::MessageId;
use crate::routing::matcher::FilterId;
use crate::routing::{Subscriber, Takes};

/// The most payload bytes of one grant. One message may overdraw it.
const GRANT_BYTES: usize = 1024 * 1024;

/// Gives the backlog of a subscription's durable or named queue, if it has one that is still there.
pub fn backlog_of(engine: &Engine, registration: &Registration) -> Option<BacklogKey> {
    engine.store.backlogs.of_id(registration.durable?)
}

/// Adds a subscription that may take the queue messages that match it, and the messages of its durable.
pub fn add_subscriber(engine: &mut Engine, cx: &mut Context, registration: &Registration, filter: FilterId) {
    let Some(&Subscriber { filter: Filter::Subjects(ref pattern), takes, .. }) = registration.subscriber() else {
        return;
    };
    let durable = backlog_of(engine, registration);
    if registration.durable.is_some() && durable.is_none() {
        return cx.send(registration.home, ToSubscriptions::Deleted(registration.key));
    }
    if takes == Takes::Copies {
        return;
    }
    let robin = RoundRobin::Filter(filter, takes);
    let joins_now = !registration.is_single_active && takes != Takes::Nothing;
    let robins = [joins_now.then_some(robin), durable.map(RoundRobin::Backlog)];
    let key = engine.consumers.add(registration.id(), robins, 0);
    if registration.is_single_active {
        engine.consumers.join_standby(key, robin, SingleActive::Pattern(pattern.as_str().into()), 0);
    }
    if let Some(backlog) = durable {
        engine.states[backlog].consumers.insert(key);
        serve::report_missed(engine, cx, backlog, key);
    }
    engine.wake_waiting_for_any();
    join_lineage(engine, cx, registration, key);
}

/// A client's old connection may be dead without the broker knowing. What that one holds must come first.
pub fn join_lineage(engine: &mut Engine, cx: &mut Context, registration: &Registration, key: ConsumerKey) {
    let Some((lineage, epoch)) = registration.lineage.as_deref().cloned() else { return };
    let replaced = match engine.consumers.lineages.get(&lineage).copied() {
        Some((other, _)) if other >= epoch => (other > epoch).then_some(key),
        _ => engine.consumers.lineages.insert(lineage, (epoch, key)).map(|(_, earlier)| earlier),
    };
    replaced.into_iter().for_each(|replaced| dismiss(engine, cx, replaced, Some(Disposition::Retry)));
}

/// Adds a consumer to a named queue, and tells its requester whether that worked.
pub fn add_to_queue(engine: &mut Engine, env: &mut Env<'_>, registration: &Registration) {
    let &Source::Queue(ref new, requester) = &registration.source else { return };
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
    let (is_reader, joins_now) = (state.is_stream(), !new.is_fetcher && !is_single && !state.is_stream());
    let consumer = engine.consumers.add(registration.id(), [joins_now.then_some(robin), None], new.priority);
    state.consumers.insert(consumer);
    if new.is_fetcher {
        state.named().fetchers += 1;
    } else {
        state.named().has_exclusive_consumer = new.is_exclusive;
        state.touch(env.cx.now);
        if is_reader {
            readers::add(engine, key, consumer, new.reads.clone());
        } else if joins_now {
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
pub fn remove(engine: &mut Engine, cx: &mut Context, registration: &Registration) {
    let Some(consumer) = engine.consumers.find(registration.id()) else { return };
    if let Some((lineage, _)) = registration.lineage.as_deref()
        && engine.consumers.lineages.get(lineage).is_some_and(|&(_, latest)| latest == consumer)
    {
        engine.consumers.lineages.remove(lineage);
    }
    dismiss(engine, cx, consumer, None);
    let backlog = backlog_of(engine, registration).filter(|&key| engine.states[key].consumers.swap_remove(&consumer));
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
    if state.consumer_count() == 0 && leaving.queue.is_auto_delete && engine.is_serving() {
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
        if !engine.store.backlogs[key].is_deleted() {
            engine.states[key].tasks.push_back(task);
            engine.states.wake(key);
            if !cx.is_busy() && engine.phase != Phase::Paused {
                tasks::step(engine, cx, key);
            }
        }
    }
}

pub fn grant(engine: &mut Engine, subscription: SubscriptionId, messages: u32) {
    let Some(key) = engine.consumers.find(subscription) else { return };
    match engine.consumers[key].credit {
        Credit::Ended => return,
        _ if messages == 0 => {
            engine.consumers[key].credit = Credit::Refused;
            engine.consumers.leave_lines(key);
        }
        _ => {
            engine.consumers[key].credit = Credit::Granted { messages, bytes: GRANT_BYTES };
            engine.consumers.line_up(key);
            engine.wake_waiting_for_any();
        }
    }
    engine.wake_waiters(key);
}

pub fn settle(engine: &mut Engine, env: &mut Env<'_>, by: &Registration, how: Disposition, mut ids: Vec<MessageId>) {
    let (consumer, durable) = (engine.consumers.find(by.id()), backlog_of(engine, by));
    if durable.is_some_and(|key| engine.states[key].is_stream()) {
        return;
    }
    // A subscription on a durable takes queue messages too, so each message's body says where it is from.
    let holder_of = |engine: &Engine, id| match engine.store.backlogs.subject_count() {
        0 => durable,
        _ => engine.store.backlogs.holder_of(None, id).or(durable),
    };
    // A client may name a message twice.
    if !ids.is_sorted_by(|a, b| a < b) {
        ids.sort_unstable();
        ids.dedup();
    }
    let (mut rest, mut run) = (&ids[..], Vec::new());
    while let Some(key) = rest.first().map(|&id| holder_of(engine, id)) {
        let same;
        (same, rest) = rest.split_at(rest.iter().take_while(|&&id| holder_of(engine, id) == key).count());
        let Some(key) = key.filter(|&key| may_settle(engine, env, by, key)) else { continue };
        engine.refresh(env, key);
        let backlog = &engine.store.backlogs[key];
        // An acknowledgement or a rejection counts whoever has the message now, since it may come from a new
        // connection, or after a timeout.
        let is_held = |id| backlog.sent_to(id).is_some_and(|it| Some(ConsumerKey(it)) == consumer);
        // But it must not let the next message of a key go while another consumer is working on this one.
        let is_active =
            |it| Some(ConsumerKey(it)) != consumer && engine.consumers[ConsumerKey(it)].credit != Credit::Ended;
        let is_anothers = |id| backlog.sent_to(id).is_some_and(is_active) && backlog.order_key(id).is_some();
        let counts = |id| is_held(id) || how.is_final() && backlog.contains(id) && !is_anothers(id);
        run.clear();
        run.extend(same.iter().filter(|&&id| counts(id)));
        if how == Disposition::Ack && run.len() < same.len() {
            let late = Vec::from_iter(same.iter().filter(|&&id| is_anothers(id)));
            late.into_iter().for_each(|&id| engine.store.backlogs[key].mark_acknowledged(id));
        }
        match how {
            Disposition::Ack => engine.remove(env.cx, key, &run),
            Disposition::Reject => engine.reject(key, &run),
            Disposition::Retry | Disposition::RetryAfter(_) | Disposition::Unseen => {
                engine.requeue(env.cx, key, &run, how)
            }
            Disposition::Working => run.iter().for_each(|&id| engine.store.backlogs[key].mark_sent(id, env.cx.now)),
        }
    }
}

/// A subscription may not settle the messages of a subject's queue that it could not have been given.
fn may_settle(engine: &Engine, env: &Env<'_>, registration: &Registration, key: BacklogKey) -> bool {
    let Some(subject) = engine.store.backlogs[key].subject() else { return true };
    let Some(Subscriber { takes, filter, .. }) = registration.subscriber() else { return false };
    !matches!(takes, Takes::Nothing | Takes::Copies) && env.routing.reaches(filter, subject.into())
}
