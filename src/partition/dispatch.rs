//! Gives a backlog's messages to its consumers.
//!
//! A message is *assigned* when it is some consumer's turn and that has credit. Its new count of deliveries is logged,
//! and its body is read meanwhile. It is *sent* when both are done, so a crash can never hide that it was delivered.

use std::mem;

use smallvec::SmallVec;
use tracing::warn;

use super::backlog_state::PendingDelivery;
use super::consumers::{ConsumerKey, Credit, RoundRobin};
use super::engine::Engine;
use super::env::Env;
use super::passed_over::count_consumers;
use super::store::{BacklogKey, REJECTED, Taken};
use crate::context::Context;
use crate::mesh::{Hop, Receipt};
use crate::message::LARGE;
use crate::message::stored::MessageId;
use crate::routing::Takes;

/// As a delivery's position, this says that its count waits for the log to grow, and so has no position yet.
const AFTER_DEFERRED: u64 = u64::MAX;
/// How much to read beyond the pending deliveries of a backlog that has more waiting close by.
const READ_AHEAD: u64 = 1024 * 1024;

/// Assigns some of one backlog's messages, and logs their new counts in as few records as it can.
struct Assigner {
    key: BacklogKey,
    /// Where its first delivery is among the backlog's pending ones.
    first_new: usize,
    /// The messages that all get this new count, which has yet to be logged.
    ids: SmallVec<[MessageId; 64]>,
    deliveries: u32,
}

/// Assigns waiting messages for as long as there are consumers with credit, and the turn's budget lasts.
pub fn assign(engine: &mut Engine, env: &mut Env<'_>, key: BacklogKey) {
    engine.consumers.stop_waiting(&mut engine.states[key].positions);
    if engine.store.backlogs[key].ready() == 0 {
        return;
    }
    let (robins, unrestricted) = round_robins(engine, env, key);
    let mut assigner = Assigner::new(engine, key);
    while engine.store.backlogs[key].ready() > 0 && !env.cx.is_busy() && engine.states.has_room(key) {
        env.cx.budget.spend_on_matching(robins.len());
        let is_open_to_all = unrestricted == robins.len() || engine.store.backlogs[key].next(true).is_some();
        let able = if is_open_to_all { &robins[..] } else { &robins[..unrestricted] };
        let Some((position, consumer, is_alone)) = engine.consumers.first_ready(able) else {
            engine.states[key].positions = engine.consumers.wait(able, key);
            if able.is_empty() {
                warn_of_waiting_jobs(engine, env, key);
            }
            break;
        };
        if !matches!(engine.consumers[consumer].credit, Credit::Granted { .. }) {
            let consumer = &mut engine.consumers[consumer];
            consumer.request_credit(env.cx);
            consumer.waiters.extend((consumer.waiters.last() != Some(&key)).then_some(key));
            break;
        }
        let only_transient = robins[unrestricted..].contains(&position.0);
        assigner.assign(engine, env.cx, consumer, only_transient, if is_alone { u32::MAX } else { 1 });
        engine.consumers.take_turn(position);
    }
    assigner.finish(engine);
}

/// Gives a backlog's round robins, and how many of the first may take any message. The rest take only transient ones.
fn round_robins(engine: &Engine, env: &mut Env<'_>, key: BacklogKey) -> (SmallVec<[RoundRobin; 8]>, usize) {
    let Some(subject) = engine.store.backlogs[key].subject() else {
        return (SmallVec::from_slice(&[RoundRobin::Backlog(key)]), 1);
    };
    let matched = env.routing.matches(subject.into());
    let of = |takes| matched.filters(takes).map(move |filter| RoundRobin::Filter(filter, takes));
    let mut robins: SmallVec<_> = of(Takes::All).collect();
    let workers = robins.len();
    robins.extend(of(Takes::Transient));
    if engine.states[key].config.rules.auto_ack != Some(true) {
        return (robins, workers);
    }
    robins.extend(of(Takes::OnlyWithAutoAck));
    let all = robins.len();
    (robins, all)
}

#[cold]
fn warn_of_waiting_jobs(engine: &mut Engine, env: &mut Env<'_>, key: BacklogKey) {
    if let (_, Some(why)) = count_consumers(engine, env.routing, key)
        && engine.states.may_warn(key, env.cx.now)
        && let Some(subject) = engine.store.backlogs[key].subject()
    {
        warn!("messages wait in the queue of {:?}, because {}. {}", subject.as_str(), why.cause(), why.remedy());
    }
}

/// Assigns the next message to a consumer that has asked for it, and so needs no credit.
pub fn assign_one(engine: &mut Engine, cx: &mut Context, key: BacklogKey, consumer: ConsumerKey) {
    let mut assigner = Assigner::new(engine, key);
    engine.consumers[consumer].credit = Credit::Granted { messages: u32::MAX, bytes: usize::MAX };
    assigner.assign(engine, cx, consumer, false, 1);
    engine.consumers[consumer].credit = Credit::None;
    assigner.finish(engine);
}

impl Assigner {
    fn new(engine: &Engine, key: BacklogKey) -> Self {
        Self { key, first_new: engine.states[key].pending.len(), ids: SmallVec::new(), deliveries: 0 }
    }

    /// Assigns up to `most` messages to one consumer.
    fn assign(&mut self, engine: &mut Engine, cx: &mut Context, to: ConsumerKey, only_transient: bool, most: u32) {
        let (Engine { store, states, consumers, .. }, key) = (engine, self.key);
        let Credit::Granted { mut messages, mut bytes } = consumers[to].credit else { return };
        let (serial, mut assigned) = (consumers[to].serial, 0);
        while let Some(Taken { id, place, len, deliveries }) = store.backlogs.take_next(key, to.0, only_transient) {
            let deliveries = deliveries.saturating_add(1).min(REJECTED - 1);
            if self.deliveries != deliveries {
                store.set_deliveries(key, mem::replace(&mut self.deliveries, deliveries), &mem::take(&mut self.ids));
            }
            self.ids.push(id);
            let position = place.filter(|_| id.is_persistent()).map_or(0, |place| place.end());
            states[key].pending.push_back(PendingDelivery { id, place, len, consumer: (to, serial), position });
            states.add_pending(len);
            cx.budget.spend_on_stored(1);
            (assigned, messages, bytes) = (assigned + 1, messages - 1, bytes.saturating_sub(len as usize));
            if assigned == most || messages == 0 || bytes == 0 || cx.is_busy() || !states.has_room(key) {
                break;
            }
        }
        let (pending, consumer) = (&states[key].pending, &mut consumers[to]);
        consumer.hold(key, pending.range(pending.len() - assigned as usize..).map(|pending| pending.id));
        consumer.keep_credit(cx, messages, bytes);
    }

    /// Logs the last counts, and has the new deliveries wait for that.
    fn finish(self, Engine { store, states, .. }: &mut Engine) {
        store.set_deliveries(self.key, self.deliveries, &self.ids);
        // On a full disk, waiting would spend a block of the reserve on every few messages.
        if !store.log.is_short_of_space() {
            let new = states[self.key].pending.range_mut(self.first_new..).filter(|pending| pending.id.is_persistent());
            let position = if store.log.owes() { AFTER_DEFERRED } else { store.log.end() };
            new.for_each(|pending| pending.position = position);
        } else if states[self.key].pending.len() > self.first_new {
            states[self.key].lead_check = store.log.check_lead(0);
        }
    }
}

/// Gives a real position to the deliveries whose counts were deferred, once those are appended or the disk is full.
#[cold]
fn place_deferred_counts(Engine { store, states, .. }: &mut Engine, key: BacklogKey) {
    if !store.log.owes() || store.log.is_short_of_space() {
        let waiting = states[key].pending.iter_mut().filter(|pending| pending.position == AFTER_DEFERRED);
        waiting.for_each(|pending| pending.position = store.log.end());
    }
}

/// Sends the pending deliveries that are ready, in order.
pub fn send_pending(engine: &mut Engine, cx: &mut Context, key: BacklogKey) {
    let mut has_sent = false;
    while let Some(mut pending) = engine.states[key].pending.front().copied().filter(|_| !cx.is_busy()) {
        if pending.position == AFTER_DEFERRED {
            place_deferred_counts(engine, key);
            pending = engine.states[key].pending[0];
        }
        let (Engine { store, states, consumers, .. }, PendingDelivery { id, place, .. }) = (&mut *engine, pending);
        if let Some(unacked) = store.backlogs[key].unacked().get(id)
            && (unacked.consumer, unacked.sent_at) == (pending.consumer.0.0, None)
            && let Some(consumer) = consumers.get(pending.consumer).filter(|it| it.credit != Credit::Ended)
        {
            let hop = Hop::Consumer(consumer.subscription, Receipt { id, deliveries: unacked.deliveries });
            let is_committed = store.log.commit(pending.position) && store.log.is_confirmed(states[key].lead_check);
            let shared =
                (is_committed && pending.len as usize >= LARGE).then(|| store.load_shared(id, place)).flatten();
            let loaded = match &shared {
                Some(shared) => Some(shared.view()),
                None if is_committed => store.load(id, place),
                None => None,
            };
            let Some(message) = loaded else {
                fetch_pending(engine, key);
                break;
            };
            cx.budget.spend_on_input(message.size());
            cx.mesh.send_message(consumer.home, hop, &message);
            store.backlogs[key].mark_sent(id, cx.now);
            states.remove_pending(pending.len);
            has_sent = true;
        } else {
            engine.cancel(cx, &pending);
        }
        let state = &mut engine.states[key];
        state.pending.pop_front();
        state.finished += 1;
    }
    let state = &mut engine.states[key];
    if has_sent && state.timeouts_at.is_none() {
        state.timeouts_at = state.config.rules.ack_timeout.map(|timeout| cx.now + timeout);
    }
}

/// Asks for the bodies of the pending deliveries, and for their counts to be committed, and waits for the disk.
fn fetch_pending(Engine { store, states, .. }: &mut Engine, key: BacklogKey) {
    states.stall(key);
    let pending = &states[key].pending;
    let (Some(first), Some(last)) = (pending.front(), pending.back()) else { return };
    store.log.commit(last.position);
    store.fetch(first.id);

    let places = || pending.iter().filter_map(|it| it.place);
    let is_here = |it: &PendingDelivery| it.place.is_none_or(|place| store.log.has(place));
    if is_here(first) && is_here(last) || !places().all(|place| store.log.read_ahead(place.position, place.size.into()))
    {
        return;
    }
    let next = store.backlogs[key].next(false).and_then(|id| store.backlogs.place(id));
    let bytes: u64 = places().map(|place| u64::from(place.size)).sum();
    if let Some((from, next)) = first.place.zip(next)
        && next.position.checked_sub(from.position).is_some_and(|span| span <= 2 * bytes + 8192)
    {
        store.log.stay_ahead(next.position, READ_AHEAD.min(4 * bytes));
    }
}
