//! Works through a backlog's long tasks, a step at a time.

use super::backlog_state::{PendingReply, Task};
use super::engine::Engine;
use super::store::{BacklogKey, Cause, REJECTED};
use crate::catalog::Reply;
use crate::context::Context;
use crate::context::budget::STEP;
use crate::message::Disposition;
use crate::message::stored::MessageId;

/// Does what the turn's budget allows, and says whether no task is left.
#[inline]
pub fn run(engine: &mut Engine, cx: &mut Context, key: BacklogKey) -> bool {
    while !engine.states[key].tasks.is_empty() && !cx.is_busy() {
        step(engine, cx, key);
    }
    engine.states[key].tasks.is_empty()
}

/// Does one step of the first task.
pub fn step(engine: &mut Engine, cx: &mut Context, key: BacklogKey) {
    let Some(task) = engine.states[key].tasks.pop_front() else { return };
    let backlog = &engine.store.backlogs[key];
    let next = |ids: &[MessageId]| ids.get(STEP - 1).map(|last| last.next());
    let rest = match task {
        Task::Requeue { consumer, disposition, from } => {
            let held = engine.consumers.get(consumer).and_then(|it| it.holdings().get(&key));
            let ids =
                Vec::from_iter(held.into_iter().flat_map(|held| held.iter_from(from)).map(|(id, ())| id).take(STEP));
            let (sent, unsent): (Vec<_>, Vec<_>) = ids.iter().partition(|&&id| backlog.sent_to(id).is_some());
            cx.budget.spend_on_stored(ids.len());
            engine.requeue(cx, key, &unsent, Disposition::Unseen);
            disposition.into_iter().for_each(|disposition| engine.requeue(cx, key, &sent, disposition));
            next(&ids).map(|from| Task::Requeue { consumer, disposition, from })
        }
        Task::Purge { requester, last, count } => {
            let ids = Vec::from_iter(backlog.waiting_through(last).take(STEP));
            engine.remove(cx, key, &ids);
            let (count, named) = (count + ids.len() as u64, engine.states[key].named());
            if ids.len() < STEP {
                let is_logged = named.queue.is_durable || engine.store.log.is_replicated();
                let position = if is_logged { engine.store.log.end() } else { 0 };
                named.replies.push_back(PendingReply { requester, reply: Reply::Count(count), finished: 0, position });
            }
            next(&ids).map(|_| Task::Purge { requester, last, count })
        }
        Task::FindExhausted { from } => {
            let (ids, counts): (Vec<_>, Vec<u32>) = backlog.redeliveries().iter_from(from).take(STEP).unzip();
            let max = engine.states[key].config.rules.max_deliveries.unwrap_or(REJECTED);
            cx.budget.spend_on_stored(ids.len());
            for (&id, count) in ids.iter().zip(counts).filter(|&(_, count)| count >= max) {
                let cause = if count == REJECTED { Cause::Rejected } else { Cause::MaxDeliveries };
                engine.store.backlogs.mark_dead(key, id, cause);
            }
            next(&ids).map(|from| Task::FindExhausted { from })
        }
        Task::Trim => return engine.drop_head(cx, key, (0, 0)),
    };
    rest.into_iter().for_each(|task| engine.states[key].tasks.push_front(task));
}

/// Frees a turn's share of a deleted backlog's messages, and forgets the backlog once it is empty.
pub fn free_deleted(engine: &mut Engine, cx: &mut Context, key: BacklogKey) {
    while !engine.store.backlogs[key].is_empty() {
        if cx.is_busy() {
            return engine.states.wake(key);
        }
        let ids = Vec::from_iter(engine.store.backlogs[key].ids().take(STEP));
        cx.budget.spend_on_stored(ids.len());
        engine.release(key, &ids);
        engine.store.free_deleted(key, &ids);
    }
    engine.close(key);
}
