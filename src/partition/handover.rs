//! How a partition's owner hands over in a planned move, and how its successor goes on from there.
//!
//! What a clean stop saves goes into the log. The rest is [`Carried`]. Dead letters and shovels' messages that are
//! under way are not waited for, since the successor sends them again and their targets know a repeat.

use std::sync::Arc;

use super::backlog_state::BacklogState;
use super::carried_consumers;
use super::env::Env;
use super::owner::Partition;
use super::phase::Phase;
use super::scans::Goal;
use super::store::{Cause, Saving};
use crate::mesh::Registration;
use crate::mesh::handover::{Carried, CarriedConsumer};
use crate::placement::ShardId;
use crate::routing::Registered;
use crate::time::Time;

fn has_requests(state: &BacklogState) -> bool {
    state.named.as_ref().is_some_and(|named| !named.requests.is_empty())
}

fn is_busy(state: &BacklogState) -> bool {
    let has_replies = state.named.as_ref().is_some_and(|named| !named.replies.is_empty());
    !state.pending.is_empty() || !state.tasks.is_empty() || has_requests(state) || has_replies
}

impl Partition {
    /// Whether it has anything that can be neither saved nor carried.
    pub fn would_lose_by_moving(&self) -> bool {
        let store = &self.engine.store;
        self.intake.has_parked()
            || self.streams.has_open_batch()
            || store.log.is_short_of_space() && Saving::has_any(store)
    }

    /// Saves what is only in memory now, and goes on serving. Says whether that is committed.
    pub fn save_early(&mut self, now: Time) -> bool {
        let store = &mut self.engine.store;
        let (saving, position) = self.early_saving.get_or_insert_with(|| (Saving::early(store), None));
        if position.is_none() && saving.save(store, now) {
            *position = Some(store.log.end());
        }
        self.early_saving.take_if(|(_, position)| position.is_some_and(|it| store.log.commit(it))).is_some()
    }

    /// Whether it has stopped giving out messages in order to hand over.
    pub fn is_moving(&self) -> bool {
        self.engine.phase == Phase::Moving
    }

    /// Stops giving out messages, unless something waits that is answered rightly only by an owner that serves.
    pub fn start_moving(&mut self) {
        if self.engine.is_serving() && !self.intake.has_parked() && !self.engine.states.iter().any(has_requests) {
            self.engine.phase = Phase::Moving;
            self.engine.stream_queues.clear();
            self.streams.start_moving();
        }
    }

    /// Says whether all that it has received is answered, and all that the log can take is committed.
    pub fn finish_moving(&mut self, now: Time) -> bool {
        let is_answered = self.intake.is_empty()
            && !self.intake.has_parked()
            && !self.scans.has_requests()
            && self.engine.consumers.recalled.is_empty()
            && self.engine.consumers.activated.is_empty()
            && self.streams.waiting_bytes() == 0
            && !self.engine.states.iter().any(is_busy);
        if !is_answered {
            return false;
        }
        let store = &mut self.engine.store;
        let saving = self.saving.get_or_insert_with(|| {
            self.streams.save_gaps(store);
            Saving::new(store, Vec::new())
        });
        saving.save(store, now) && store.log.commit(store.log.end()) && !store.log.owes()
    }

    /// Gives all that the successor needs beside the log, each with the home that it is about. It logs nothing more.
    pub fn carry(
        &mut self,
        now: Time,
        registrations: impl Iterator<Item = Arc<Registration>>,
    ) -> Vec<(Option<ShardId>, Carried)> {
        let engine = &mut self.engine;
        engine.phase = Phase::Moved;
        self.streams.end_moving();
        let consumers = carried_consumers::carry(engine, registrations).into_iter();
        let mut all = Vec::from_iter(consumers.map(|(home, it)| (Some(home), it)).chain(engine.closing.carry()));
        for (key, backlog) in engine.store.backlogs.iter() {
            let (Some(id), Some(named)) = (backlog.durable(), &engine.states[key].named) else { continue };
            let dead = backlog.dead().iter().chain(backlog.forwarding().iter());
            let ids = Vec::from_iter(dead.filter(|(_, cause)| **cause == Cause::Overflow).map(|(id, _)| id));
            all.extend((!ids.is_empty()).then_some((None, Carried::Overflow(id, ids))));
            let refused = named.refused_shovels.iter();
            all.extend(refused.map(|(&shovel, &refusal)| (None, Carried::RefusedShovel(id, shovel, refusal))));
        }
        all.extend(self.streams.carry(&engine.store, now).into_iter().map(|it| (None, Carried::StreamConsumer(it))));
        all
    }

    /// Adds a subscription that the previous owner had. One with a filter comes with what routing has made of it.
    pub fn resume_subscription(
        &mut self,
        env: &mut Env<'_>,
        (registration, routed): (Arc<Registration>, Option<Registered>),
        consumer: CarriedConsumer,
    ) {
        let filter = routed.as_ref().map(|it| it.filter);
        carried_consumers::resume(&mut self.engine, env.cx, (&registration, filter), consumer);
        if routed.is_some_and(|it| it.is_first) && self.engine.is_serving() {
            self.scans.start(&mut self.engine, env, Goal::WakeQueues(registration));
        }
    }

    /// Takes what has been carried by way of `from`, other than a subscription or a flush.
    pub fn resume(&mut self, env: &mut Env<'_>, from: ShardId, carried: Carried) {
        let engine = &mut self.engine;
        match carried {
            Carried::Leftover(key, consumer) => {
                carried_consumers::resume_leftover(engine, env.cx, (from, key), consumer)
            }
            Carried::Closed(requester, queue, reply) => {
                engine.delete(env.cx, queue.id);
                engine.closing.undefine(env.cx, requester, &queue, reply);
            }
            Carried::Overflow(queue, ids) => {
                let Some(key) = engine.store.backlogs.of_id(queue) else { return };
                ids.into_iter().for_each(|id| engine.store.backlogs.mark_dead(key, id, Cause::Overflow));
                engine.states.wake(key);
            }
            Carried::RefusedShovel(queue, shovel, refusal) => {
                let Some(key) = engine.store.backlogs.of_id(queue) else { return };
                engine.states[key].named().refused_shovels.insert(shovel, refusal);
            }
            Carried::StreamConsumer(consumer) => self.streams.resume(&mut engine.store, env, consumer),
            Carried::Subscription(..) | Carried::Flush(_) => unreachable!("the broker takes these itself"),
        }
    }
}
