//! The backlog engine keeps the store, the backlogs' states and the consumers in step with each other.
//!
//! It has the operations that touch all three: opening and deleting a backlog, and removing or requeuing messages.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use foldhash::HashSet;
use smallvec::SmallVec;

use super::backlog_state::{BacklogState, NamedQueue, PendingDelivery, Task};
use super::closing::Closing;
use super::collectors::{Collector, Collectors};
use super::consumers::{ConsumerKey, Consumers, Credit};
use super::env::Env;
use super::firing::Firing;
use super::phase::Phase;
use super::scheduler::Scheduler;
use super::store::{BacklogKey, Cause, REJECTED, Store};
use super::under_way::LettersUnderWay;
use crate::catalog::{DurableId, QueueConfig, Reply, Requester};
use crate::config::Overflow;
use crate::context::Context;
use crate::context::budget::STEP;
use crate::mesh::{CreditNews, ToSubscriptions};
use crate::message::Disposition;
use crate::message::stored::{MessageId, Refusal};

pub struct Engine {
    pub store: Store,
    pub states: Scheduler,
    pub consumers: Consumers,
    pub collectors: Collectors,
    /// The shovels that may have messages.
    pub shoveling: HashSet<BacklogKey>,
    /// The stream queues that may have messages or limits for their streams, in the order of their turns.
    pub stream_queues: VecDeque<BacklogKey>,
    pub letters: LettersUnderWay,
    pub firing: Firing,
    pub closing: Closing,
    pub phase: Phase,
}

impl Engine {
    pub fn new(store: Store, env: &mut Env<'_>) -> Self {
        let (states, consumers, collectors, shoveling, stream_queues, letters, firing) = Default::default();
        let (closing, phase) = (Closing::new(store.boot()), Phase::at_start(env.cx));
        let mut engine =
            Self { store, states, consumers, collectors, shoveling, stream_queues, letters, firing, closing, phase };
        engine.consumers.is_paused = phase == Phase::Paused;
        let recovered = Vec::from_iter(engine.store.backlogs.iter().map(|(key, _)| key));
        recovered.into_iter().for_each(|key| engine.open_state(env, key));
        if phase == Phase::Paused {
            // A flush that the previous owner has passed on covers what its shovels still had.
            let keys = engine.store.backlogs.iter().map(|(key, _)| key);
            engine.shoveling.extend(keys.filter(|&key| engine.states[key].is_shovel()));
        }
        engine
    }

    /// While it is not, only what is assigned already is sent.
    #[inline]
    pub fn is_serving(&self) -> bool {
        self.phase == Phase::Serving
    }

    /// Gives the queue of a subject, which exists just while it has messages.
    pub fn open_subject(&mut self, env: &mut Env<'_>, subject: &[u8]) -> Result<BacklogKey, Refusal> {
        match self.store.backlogs.of_subject(subject) {
            Some(key) => Ok(key),
            None if self.store.backlogs.subject_weight() >= env.cx.limits.queues => Err(Refusal::TooManyQueues),
            None => Ok(self.store.backlogs.open_subject(subject)).inspect(|&key| self.open_state(env, key)),
        }
    }

    /// Gives the backlog of a durable, a named queue or a shovel, which is made if it is not here.
    pub fn open_id(&mut self, env: &mut Env<'_>, id: DurableId) -> BacklogKey {
        self.store.backlogs.of_id(id).unwrap_or_else(|| {
            let key = self.store.backlogs.open_id(id);
            self.open_state(env, key);
            key
        })
    }

    fn open_state(&mut self, env: &mut Env<'_>, key: BacklogKey) {
        let (backlog, catalog) = (&self.store.backlogs[key], &env.catalog);
        let named = backlog.durable().and_then(|id| {
            let queue = catalog.topology().queue(id.queue()?).expect("a backlog's queue is in the catalog");
            Some(Box::new(NamedQueue { queue: queue.clone(), is_shovel: id.is_shovel(), ..NamedQueue::default() }))
        });
        let durable = backlog.durable().and_then(|id| catalog.durable(id)).cloned();
        if let Some(it) = &durable {
            let collector = (&*it.name.user, Collector::Durable(it.id));
            self.collectors.add(catalog.users(), collector, it.pattern.clone().into(), key);
        }
        let task = (!backlog.redeliveries().is_empty()).then_some(Task::FindExhausted { from: MessageId(0) });
        self.states
            .open(key, BacklogState { durable, named, tasks: Vec::from_iter(task).into(), ..Default::default() });
        self.refresh(env, key);
    }

    /// Renews a backlog's config if the policies have changed since it was worked out.
    #[inline]
    pub fn refresh(&mut self, env: &mut Env<'_>, key: BacklogKey) {
        if self.states[key].policy_version != env.catalog.policy_version() {
            self.apply_policies(env, key);
        }
    }

    #[inline(never)]
    fn apply_policies(&mut self, env: &mut Env<'_>, key: BacklogKey) {
        let (backlog, state) = (&self.store.backlogs[key], &mut self.states[key]);
        state.policy_version = env.catalog.policy_version();
        let policies = env.catalog.policies_mut();
        let config = match (backlog.subject(), &state.durable, &state.named) {
            (Some(subject), ..) => policies.rules_for_queue(subject).into(),
            (_, Some(durable), _) => policies.rules_for_durable(&durable.pattern).into(),
            (_, _, Some(named)) if !named.is_shovel => policies.queues.config_of(&named.queue),
            _ => QueueConfig::default(),
        };
        // The search for a durable's or a named queue's policies goes through them all.
        env.cx.budget.spend_on_matching(if backlog.durable().is_some() { 16 + 8 * policies.count() } else { 0 });
        let old = mem::replace(&mut state.config, config);
        let (old_rules, rules) = (&old.rules, &state.config.rules);
        if rules.ack_timeout != old_rules.ack_timeout && !backlog.unacked().is_empty() {
            (state.timeouts_at, state.timeouts_from) = (Some(env.cx.now), MessageId(0));
        }
        if rules.max_deliveries != old_rules.max_deliveries && !backlog.redeliveries().is_empty() {
            state.tasks.push_back(Task::FindExhausted { from: MessageId(0) });
        }
        // When a policy changes how long a queue may be unused, that time starts anew.
        if state.config.expires != old.expires {
            state.touch(env.cx.now);
        }
        self.states.wake(key);
    }

    /// Forgets a backlog that is empty and has no deliveries pending.
    pub fn close(&mut self, key: BacklogKey) {
        self.consumers.stop_waiting(&mut self.states[key].positions);
        self.states.close(key);
        self.store.backlogs.close(key);
    }

    /// Ends the consumers of a backlog that is about to be deleted, and answers all who wait for it.
    pub fn retire(&mut self, cx: &mut Context, id: DurableId) {
        let Some(key) = self.store.backlogs.of_id(id) else { return };
        let mut state = mem::take(&mut self.states[key]);
        self.consumers.stop_waiting(&mut state.positions);
        self.shoveling.remove(&key);
        self.states.wake(key);
        state.durable.iter().for_each(|it| self.collectors.remove(&it.name.user, Collector::Durable(id)));
        state.pending.iter().for_each(|pending| self.cancel(cx, pending));
        for consumer in state.consumers {
            cx.send(self.consumers[consumer].home, ToSubscriptions::Deleted(self.consumers[consumer].subscription));
            self.wake_waiters(consumer);
            self.consumers.end(consumer);
        }
        for task in state.tasks {
            if let Task::Purge { requester, count, .. } = task {
                cx.mesh.respond(requester, Ok(Reply::Count(count)));
            }
        }
        let Some(named) = state.named else { return };
        named.replies.into_iter().for_each(|it| cx.mesh.respond(it.requester, Ok(it.reply)));
        named
            .requests
            .into_iter()
            .for_each(|(requester, _)| self.closing.undefine(cx, requester, &named.queue, Reply::Stale));
    }

    /// Deletes the backlog that has this ID, if it is here. Its messages are freed in the coming turns.
    pub fn delete(&mut self, cx: &mut Context, id: DurableId) {
        self.retire(cx, id);
        self.store.delete(id);
    }

    /// Deletes a named queue at once, and has the controller remove it from the catalog and give `reply`.
    pub fn delete_queue(&mut self, cx: &mut Context, key: BacklogKey, requester: Option<Requester>, reply: Reply) {
        let queue = self.states[key].named().queue.clone();
        self.delete(cx, queue.id);
        self.closing.undefine(cx, requester, &queue, reply);
    }

    /// Gives back the credit of a delivery that will not happen.
    pub fn cancel(&mut self, cx: &mut Context, pending: &PendingDelivery) {
        self.states.remove_pending(pending.len);
        if let Some(consumer) = self.consumers.get(pending.consumer).filter(|it| it.credit != Credit::Ended) {
            consumer.tell(cx, CreditNews::Return(1));
        }
    }

    /// Wakes the backlogs that wait for a consumer's answer to a request for credit.
    pub fn wake_waiters(&mut self, consumer: ConsumerKey) {
        self.consumers[consumer].waiters.drain(..).for_each(|key| self.states.wake(key));
    }

    /// Wakes the backlogs that wait for any consumer at all.
    pub fn wake_waiting_for_any(&mut self) {
        self.consumers.take_waiting_for_any().for_each(|key| self.states.wake(key));
    }

    /// Takes those of the messages that consumers have out of the consumers' holdings.
    pub fn release(&mut self, key: BacklogKey, mut ids: &[MessageId]) {
        let consumer_of = |&id: &MessageId| self.store.backlogs[key].unacked().get(id).map(|it| it.consumer);
        while let Some(consumer) = ids.first().map(consumer_of) {
            let (run, rest) = ids.split_at(1 + ids[1..].iter().take_while(|id| consumer_of(id) == consumer).count());
            consumer.into_iter().for_each(|it| self.consumers.release(ConsumerKey(it), key, run.iter().copied()));
            ids = rest;
        }
    }

    /// Removes messages from a backlog for good. They must all be in it, and each be named once.
    pub fn remove(&mut self, cx: &mut Context, key: BacklogKey, ids: &[MessageId]) {
        cx.budget.spend_on_stored(ids.len());
        self.release(key, ids);
        self.store.remove(key, ids);
        self.states[key].removals.count(cx.now, ids.len() as u64);
        self.states.wake(key);
    }

    /// Makes messages dead letters, whoever has them. They must all be in the backlog, and each be named once.
    pub fn reject(&mut self, key: BacklogKey, ids: &[MessageId]) {
        self.release(key, ids);
        self.store.set_deliveries(key, REJECTED, ids);
        for &id in ids {
            self.store.backlogs[key].put_back(id, Some(Cause::Rejected));
            self.store.backlogs.mark_dead(key, id, Cause::Rejected);
        }
        self.states.wake(key);
    }

    /// Takes messages from their consumers. Each returns to its place in line, unless it has had its last chance.
    pub fn requeue(&mut self, cx: &mut Context, key: BacklogKey, ids: &[MessageId], disposition: Disposition) {
        cx.budget.spend_on_stored(2 * ids.len());
        let is_done = |id: &MessageId| self.store.backlogs[key].unacked().get(*id).is_some_and(|it| it.is_acknowledged);
        if ids.iter().any(is_done) {
            let (done, others): (Vec<_>, Vec<_>) = ids.iter().copied().partition(is_done);
            self.remove(cx, key, &done);
            return self.requeue(cx, key, &others, disposition);
        }
        self.release(key, ids);
        if disposition == Disposition::Unseen {
            let count_of = |store: &Store, id| store.backlogs[key].unacked().get(id).map_or(0, |it| it.deliveries);
            let runs: SmallVec<[_; 2]> =
                ids.chunk_by(|&a, &b| count_of(&self.store, a) == count_of(&self.store, b)).collect();
            for run in runs {
                self.store.set_deliveries(key, count_of(&self.store, run[0]).saturating_sub(1), run);
            }
        }
        let (backlog, max) = (&mut self.store.backlogs[key], self.states[key].config.rules.max_deliveries);
        for &id in ids {
            let Some(unacked) = backlog.unacked().get(id) else { continue };
            let exhausted = max.is_some_and(|max| unacked.deliveries >= max).then_some(Cause::MaxDeliveries);
            backlog.put_back(id, if unacked.is_expired { Some(Cause::Expired) } else { exhausted });
        }
        if disposition != Disposition::Unseen && !ids.is_empty() {
            self.back_off(cx, key, ids, disposition);
            if self.states[key].named.is_some() && self.is_serving() {
                self.drop_head(cx, key, (0, 0));
            }
        }
        self.states.wake(key);
    }

    /// Has messages that have come back wait for as long as their receiver has said, or else their policy says.
    fn back_off(&mut self, cx: &Context, key: BacklogKey, ids: &[MessageId], disposition: Disposition) {
        let (backlog, rules) = (&self.store.backlogs[key], &self.states[key].config.rules);
        let delay_of = |id| match disposition {
            Disposition::RetryAfter(millis) => Some(Duration::from_millis(millis.into())),
            _ => rules.retry_delay(backlog.redeliveries().get(id).copied()?),
        };
        let delays = ids.iter().filter_map(|&id| Some((delay_of(id).filter(|it| !it.is_zero())?, id)));
        for run in Vec::from_iter(delays).chunk_by(|a, b| a.0 == b.0) {
            // The broker's time is rounded down, so one more millisecond keeps a message from being early.
            let until = cx.now + (run[0].0 + Duration::from_millis(1));
            self.store.delay(key, until, &Vec::from_iter(run.iter().map(|it| it.1)));
        }
    }

    /// Pushes the oldest messages out of a backlog that is over its limits by more than `grace` messages or bytes.
    #[inline]
    pub fn drop_head(&mut self, cx: &mut Context, key: BacklogKey, grace: (u64, u64)) {
        let state = &mut self.states[key];
        if state.config.rules.overflow != Some(Overflow::DropOldest) {
            return;
        }
        for _ in 0..STEP {
            let backlog = &self.store.backlogs[key];
            let (len, bytes) =
                (backlog.waiting().saturating_sub(grace.0), backlog.waiting_bytes().saturating_sub(grace.1));
            let is_over = !state.config.rules.allow(len, bytes);
            let Some(oldest) = is_over.then(|| backlog.oldest_waiting()).flatten() else { return };
            self.store.backlogs.mark_dead(key, oldest, Cause::Overflow);
            cx.budget.spend_on_stored(1);
        }
        if !matches!(state.tasks.back(), Some(Task::Trim)) {
            state.tasks.push_back(Task::Trim);
        }
        self.states.wake(key);
    }

    /// Whether so many of a queue's dead letters wait for a full queue that it takes no more messages itself.
    #[inline]
    pub fn is_clogged(&self, key: BacklogKey) -> bool {
        const MAX_TURNED_AWAY: usize = 16 * 1024;
        self.states[key].named.as_ref().is_some_and(|it| it.is_turned_away)
            && self.store.backlogs[key].dead().len() >= MAX_TURNED_AWAY
    }

    /// Whether the shovels have passed on all that they had up to `last`, apart from those whose queues refuse it.
    pub fn has_shoveled(&mut self, last: MessageId) -> bool {
        self.shoveling.retain(|&key| !self.store.backlogs[key].is_empty());
        self.shoveling.iter().filter(|&&key| self.states[key].retry_at.is_none()).all(|&key| {
            let backlog = &self.store.backlogs[key];
            let oldest = [backlog.oldest_waiting(), backlog.dead().ids().next(), backlog.forwarding().ids().next()];
            oldest.into_iter().flatten().all(|id| id > last)
        })
    }
}
