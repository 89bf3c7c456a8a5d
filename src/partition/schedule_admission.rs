//! Stores a message that is to be routed later, or cancels one.

use super::engine::Engine;
use super::env::Env;
use super::store::{Arrival, Holder};
use crate::catalog::DurableId;
use crate::log::Room;
use crate::message::schedule::{Schedule, When};
use crate::message::stored::{Claim, DedupeKey, Due, Refusal};
use crate::message::{MAX_DELAY, MessageRef};
use crate::time::Time;

/// Gives 1, or for a cancellation how many messages that has removed, and the position in the log that the answer waits
/// for. Gives `None` if the message must wait for room in the log.
#[cold]
pub fn store(
    engine: &mut Engine,
    env: &mut Env<'_>,
    (message, claim, key): (&MessageRef<'_>, Option<Claim>, Option<DedupeKey>),
    schedule: Schedule<'_>,
) -> Result<Option<(u32, u64)>, Refusal> {
    let (now, backlogs) = (env.cx.now, &engine.store.backlogs);
    let backlog = backlogs.of_id(DurableId::SCHEDULED).map(|key| &backlogs[key]);
    let replaced = backlog.zip(schedule.id).and_then(|(backlog, id)| backlog.scheduled_as(id));
    let due = match schedule.when {
        When::At(time) if time > env.cx.clocks().wall + MAX_DELAY => return Err(Refusal::TooLate),
        When::At(time) if time > env.cx.clocks().wall => Some(Due::At(time)),
        When::At(_) => Some(Due::After(now)),
        // The broker's time is rounded down, so one more millisecond keeps the message from being early.
        When::After(delay) => Some(Due::After(Time((now + delay).0.saturating_add(u64::from(!delay.is_zero()))))),
        When::Never => None,
    };
    let count = backlog.map_or(0, |it| it.len()) + engine.store.streams.schedule_count();
    if due.is_some() && replaced.is_none() && count >= env.cx.limits.scheduled {
        return Err(Refusal::TooManyScheduled);
    }
    let (durable, priority) = (Some(DurableId::SCHEDULED), message.choices().priority().get());
    let holder = due.map(|due| Holder { durable, priority, due: Some(due), ..Holder::default() });
    // What an exchange routes may end in a queue that keeps every message on disk.
    let is_persistent = message.choices().is_persistent() || schedule.exchange.is_some();

    let arrival = Arrival { message, is_persistent, claim, key, holders: holder.as_slice(), replaces: replaced };
    match engine.store.room_for(now, &arrival) {
        Room::Ready => {}
        Room::Soon => return Ok(None),
        Room::None => return Err(Refusal::DiskFull),
    }
    let backlog = engine.open_id(env, DurableId::SCHEDULED);
    let position = engine.store.keep(now, &arrival).1;
    // A message that only some of its queues have taken will not be tried again.
    if let Some(id) = replaced.filter(|id| engine.firing.spreading.get(id).is_some_and(|it| it.answers_due == 0)) {
        engine.firing.spreading.remove(&id);
    }
    engine.states[backlog].arrivals.count(now, due.is_some().into());
    engine.states.wake(backlog);
    Ok(Some(((due.is_some() || replaced.is_some()).into(), position)))
}
