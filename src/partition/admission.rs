//! Decides which backlogs take a message, and stores it in them.
//!
//! A persistent or queue message enters all of its address's backlogs or none, and any other enters those with room.
//! Each named queue takes or refuses a message for itself.

use std::collections::hash_map::Entry;
use std::mem;

use tracing::warn;

use super::engine::Engine;
use super::env::{Env, Terms};
use super::order_key::{LatestKey, order_key_of};
use super::store::{Arrival, BacklogKey, Cause, Holder};
use super::{schedule_admission, serve, stats};
use crate::catalog::DurableId;
use crate::config::{Overflow, QueueKind};
use crate::context::Counter;
use crate::log::Room;
use crate::mesh::{AckMode, DeadLetter, Sequence};
use crate::message::schedule::Schedule;
use crate::message::stored::{DedupeKey, PublishResult, Refusal};
use crate::message::{ConnectionId, MessageRef};
use crate::placement::ShardId;

/// What a message comes with from its publisher's shard.
pub struct Publish {
    pub home: ShardId,
    pub publisher: ConnectionId,
    pub ack: AckMode,
    pub sequence: Sequence,
    /// The channel that it came over has ended, so it gets no answer.
    pub is_orphan: bool,
}

impl Publish {
    #[inline]
    pub fn new(home: ShardId, publisher: ConnectionId, ack: AckMode, sequence: Sequence) -> Self {
        Self { home, publisher, ack, sequence, is_orphan: false }
    }
}

/// A message that has come to its owner.
pub struct Incoming<'a> {
    pub publish: Publish,
    pub message: &'a MessageRef<'a>,
}

/// What is to become of a message.
#[derive(Clone, Copy)]
pub struct Decision {
    pub result: PublishResult,
    /// It may be answered once the log has committed this far.
    pub position: u64,
    /// It goes on to the subscribers that are online. A queue message goes on only to tails, and a dead letter to a stream too.
    pub is_forwarded: bool,
    /// Its publisher has asked to hear if nobody gets it and nothing keeps it, and that is so.
    pub is_unroutable: bool,
}

impl Decision {
    pub fn answer(result: PublishResult) -> Self {
        Self { result, position: 0, is_forwarded: false, is_unroutable: false }
    }

    /// Works out whether the message is unroutable, as its subscribers are now.
    #[inline]
    pub fn check_route(mut self, env: &mut Env<'_>, ack: &AckMode, message: &MessageRef<'_>) -> Self {
        self.is_unroutable =
            matches!(ack, AckMode::Confirm(..) | AckMode::Part { .. } | AckMode::Blocking { mandatory: Some(_), .. })
                && self.result == Ok(0)
                && !message.choices().is_latest()
                && !(self.is_forwarded && env.routing.matches(message.address()).has_receiver(message.publisher));
        self
    }
}

/// It has no decision if the message must wait for the log.
type Stored = Result<Option<Decision>, Refusal>;

/// The backlogs for the message at hand. Its lists are kept from one message to the next, to save allocations.
#[derive(Default)]
pub struct Admission {
    keys: Vec<BacklogKey>,
    holders: Vec<Holder>,
    is_persistent: bool,
    /// Why some named queue does not take the message, though others may.
    refusal: Option<Refusal>,
    /// The named queues that take it only as a dead letter.
    overflowing: Vec<BacklogKey>,
    /// The durables and shovels that have no room for a transient message, and why.
    missing: Vec<(BacklogKey, Refusal)>,
}

impl Incoming<'_> {
    /// Whether it goes to its address, rather than to backlogs that its ack mode names.
    pub fn is_for_address(&self) -> bool {
        self.publish.ack.queues().is_empty()
    }

    /// A plain message goes to its address, and is neither persistent nor a queue message.
    pub fn is_plain(&self) -> bool {
        self.is_for_address() && !self.message.choices().is_persistent() && !self.message.choices().is_queue()
    }

    /// Gives what a repeat of it is known by, apart from its publisher's sequence number.
    #[inline]
    fn dedupe_key(&self) -> Option<DedupeKey> {
        match &self.publish.ack {
            AckMode::DeadLetter(letter) => letter.key,
            // A dead letter that is sent back is no repeat, though its ID is known.
            AckMode::Operator(_) => None,
            _ if !self.message.choices().is_persistent() => None,
            _ => self.message.own_id().map(|id| DedupeKey::new(self.message.address().as_bytes(), id)),
        }
    }
}

/// Whether a backlog stays within its limits with one more message of `len` bytes.
#[inline]
fn has_room(engine: &Engine, key: BacklogKey, len: u64) -> bool {
    let backlog = &engine.store.backlogs[key];
    engine.states[key].config.rules.allow(backlog.waiting() + 1, backlog.waiting_bytes() + len)
}

impl Admission {
    /// Stores a message or refuses it. Gives `None` if it must wait for the log.
    pub fn decide(&mut self, engine: &mut Engine, env: &mut Env<'_>, incoming: &Incoming<'_>) -> Option<Decision> {
        let (ack, message, key) = (&incoming.publish.ack, incoming.message, incoming.dedupe_key());
        if let Some(Entry::Occupied(refusal)) = shovel_refusal(engine, ack) {
            return Some(Decision::answer(Err(*refusal.get())));
        }
        let known = match ack {
            AckMode::DeadLetter(_) => key.and_then(|key| engine.store.recall_letter(key)).map(|result| (result, true)),
            _ => engine.store.recall(env.cx.now, ack.claim().as_ref(), key),
        };
        if let Some((result, is_id_known)) = known {
            // The first of these messages may not be committed yet.
            let decision = Decision { position: engine.store.log.end(), ..Decision::answer(result) };
            // An ID is known only if somebody has got its message, or that is kept.
            return Some(if is_id_known { decision } else { decision.check_route(env, ack, message) });
        }
        self.store(engine, env, incoming, key).unwrap_or_else(|refusal| {
            ack.claim().iter().for_each(|claim| engine.store.refuse(claim, refusal));
            shovel_refusal(engine, ack).into_iter().for_each(|entry| _ = entry.or_insert(refusal));
            Some(Decision::answer(Err(refusal)))
        })
    }

    #[inline]
    fn store(&mut self, engine: &mut Engine, env: &mut Env<'_>, new: &Incoming<'_>, key: Option<DedupeKey>) -> Stored {
        let (ack, message) = (&new.publish.ack, new.message);
        if let Some(schedule) = Schedule::of(**message) {
            let stored = schedule_admission::store(engine, env, (message, ack.claim(), key), schedule)?;
            return Ok(stored.map(|(count, position)| Decision { position, ..Decision::answer(Ok(count)) }));
        }
        let (replaces, backlogs) = (ack.fired(), &engine.store.backlogs);
        // It may have been cancelled or replaced since it was sent.
        if replaces.is_some_and(|id| !backlogs.of_id(DurableId::SCHEDULED).is_some_and(|it| backlogs[it].contains(id)))
        {
            return Ok(Some(Decision::answer(Ok(0))));
        }
        self.keys.clear();
        self.holders.clear();
        self.overflowing.clear();
        self.missing.clear();
        (self.is_persistent, self.refusal) = (message.choices().is_persistent(), None);
        if ack.queues().first().is_some_and(|id| id.queue().is_some()) {
            self.find_queues(engine, env, ack, message);
            self.refusal.filter(|_| self.keys.is_empty()).map_or(Ok(()), Err)?;
        } else {
            self.find_by_address(engine, env, new)?;
        }
        // A message that nobody gets must not use up its ID, or sending it again could never succeed.
        let key = key.filter(|_| {
            !self.keys.is_empty()
                || message.choices().is_latest()
                || env.routing.matches(message.address()).has_receiver(message.publisher)
        });
        let (now, is_for_address) = (env.cx.now, new.is_for_address());
        let arrival =
            Arrival { message, is_persistent: self.is_persistent, claim: ack.claim(), key, holders: &[], replaces };
        match engine.store.room_for(now, &Arrival { holders: &self.holders, ..arrival }) {
            Room::Ready => {}
            Room::Soon => return Ok(None),
            Room::None if new.is_plain() && replaces.is_none() => self.leave_out_large_backlogs(engine, message.size()),
            Room::None => return Err(Refusal::DiskFull),
        }
        let (id, position) = engine.store.keep(now, &Arrival { holders: &self.holders, ..arrival });
        self.missing.iter().for_each(|&(key, why)| count_missed(engine, env, key, why));
        self.overflowing.iter().for_each(|&key| engine.store.backlogs.mark_dead(key, id, Cause::Overflow));
        for &key in &self.keys {
            engine.states.wake(key);
            engine.states[key].arrivals.count(now, 1);
            engine.states[key].named.iter_mut().for_each(|named| _ = named.arrived_at.get_or_insert(now));
            // A named queue is trimmed when it is served, since a consumer may have room for the excess.
            if is_for_address && engine.states[key].is_shovel() {
                engine.shoveling.insert(key);
            } else if is_for_address {
                engine.drop_head(env.cx, key, (0, 0));
            }
        }
        let result = self.refusal.map_or(Ok(self.keys.len() as u32), Err);

        let is_forwarded = is_for_address
            && (!message.choices().is_queue() || message.has_notes() || env.routing.has_tails_for(message.address()));
        Ok(Some(Decision { position, is_forwarded, ..Decision::answer(result) }.check_route(env, ack, message)))
    }

    fn find_by_address(&mut self, engine: &mut Engine, env: &mut Env<'_>, new: &Incoming<'_>) -> Result<(), Refusal> {
        let (address, choices) = (new.message.address(), new.message.choices());
        if let &[durable] = new.publish.ack.queues() {
            self.keys.extend(engine.store.backlogs.of_id(durable));
        } else if choices.is_queue() {
            self.keys.push(engine.open_subject(env, address.as_bytes())?);
        } else if !engine.collectors.is_empty() && !env.routing.is_private(address) {
            self.keys.extend(engine.collectors.of(address));
            // A shovel may match by several bindings.
            self.keys.sort_unstable();
            self.keys.dedup();
        }
        env.cx.budget.spend_on_matching(8 * self.keys.len() + engine.collectors.take_effort());

        let (len, deadline) = (new.message.payload().len() as u64, choices.ttl().map(|ttl| env.cx.now + ttl));
        let mut latest_key = LatestKey::default();
        for &key in &self.keys {
            engine.refresh(env, key);
            let state = &engine.states[key];
            // While its dead letters are refused, pushing a message out frees nothing.
            let makes_room = state.config.rules.overflow == Some(Overflow::DropOldest) && state.retry_at.is_none();
            let is_too_large = !state.config.rules.allow(0, len);
            if is_too_large || !(makes_room || has_room(engine, key, len)) || engine.is_clogged(key) {
                let why = if is_too_large { Refusal::OverMaxBytes } else { Refusal::BacklogFull };
                // A scheduled message waits for room, since no publisher would hear that it was missed.
                if !new.is_plain() || new.publish.ack.fired().is_some() {
                    return Err(why);
                }
                self.missing.push((key, why));
                continue;
            }
            let durable = engine.store.backlogs[key].durable();
            // In a shovel nothing overtakes or expires, since that is for its queue to decide.
            let (priority, deadline) = if state.is_shovel() { (0, None) } else { (choices.priority().get(), deadline) };
            // All the messages in a subject's queue have the same words.
            let find_key = || order_key_of(&state.config.rules, **new.message, durable.is_some());
            let order_key = (!state.is_shovel()).then(|| latest_key.get(&state.config.rules, find_key));
            self.holders.push(Holder {
                durable,
                priority,
                deadline,
                order_key: order_key.flatten(),
                ..Holder::default()
            });
        }
        if !self.missing.is_empty() {
            self.keys.retain(|key| self.missing.binary_search_by_key(key, |&(key, _)| key).is_err());
        }
        Ok(())
    }

    /// A queue that has been deleted neither takes nor refuses the message.
    #[inline]
    fn find_queues(&mut self, engine: &mut Engine, env: &mut Env<'_>, ack: &AckMode, message: &MessageRef<'_>) {
        let Terms { is_persistent, ttl, priority } = env.protocol.terms(**message);
        let len = message.payload().len() as u64;
        env.cx.budget.spend_on_matching(8 * ack.queues().len());
        let mut latest_key = LatestKey::default();
        for &id in ack.queues() {
            let Some(key) = engine.store.backlogs.of_id(id) else { continue };
            engine.refresh(env, key);
            let is_full = |engine: &Engine| {
                !has_room(engine, key, len) && engine.states[key].config.rules.overflow == Some(Overflow::Refuse)
            };
            let mut is_refused = is_full(engine);
            // What has expired, or a consumer has room for, does not count.
            if is_refused && engine.is_serving() && engine.states[key].tasks.is_empty() {
                serve::with_own_budget(env, |env| serve::offer(engine, env, key));
                engine.states.wake(key);
                is_refused = is_full(engine);
            }
            // A clogged queue still takes dead letters, or two that send each other theirs could both stop.
            let (is_clogged, state) = (engine.is_clogged(key) && ack.is_blocking(), &mut engine.states[key]);
            if is_refused || is_clogged {
                self.refusal = Some(Refusal::BacklogFull);
                // A dead letter that is refused stays with its source.
                if is_clogged || !state.config.dead_letters_refused || !ack.is_blocking() {
                    continue;
                }
                self.overflowing.push(key);
            }
            let (is_durable, config) = (state.named().queue.is_durable, &state.config);
            self.is_persistent |=
                is_durable && (is_persistent || config.kind != QueueKind::Classic || config.defaults.is_persistent());
            let priority = priority.or(config.defaults.chosen_priority()).unwrap_or(0).min(config.max_priority);
            let ttl = config.ttl.into_iter().chain(ttl).min().filter(|_| config.kind != QueueKind::Stream);
            let deadline = ttl.map(|ttl| env.cx.now + ttl);
            self.keys.push(key);
            let has_order = config.kind != QueueKind::Stream;
            let find_key = || env.protocol.order_key(**message, config.rules.order_header());
            let order_key = has_order.then(|| latest_key.get(&config.rules, find_key)).flatten();
            self.holders.push(Holder { durable: Some(id), priority, deadline, order_key, ..Holder::default() });
        }
    }

    /// On a full disk, keeps only the backlogs that hold little. A forgotten durable then costs the others nothing.
    #[cold]
    fn leave_out_large_backlogs(&mut self, engine: &Engine, size: usize) {
        for (key, holder) in mem::take(&mut self.keys).into_iter().zip(mem::take(&mut self.holders)) {
            if engine.store.has_spare_memory_for(key, size, engine.states[key].consumer_count() > 0) {
                self.keys.push(key);
                self.holders.push(holder);
            } else {
                self.missing.push((key, Refusal::DiskFull));
            }
        }
    }
}

/// Gives where a refusal of a shovel's message is noted. The messages that follow it are refused too, to keep their order.
#[inline]
fn shovel_refusal<'e>(engine: &'e mut Engine, ack: &AckMode) -> Option<Entry<'e, ShardId, Refusal>> {
    let AckMode::DeadLetter(letter) = ack else { return None };
    let DeadLetter { queue: Some(queue), shovel: Some((shard, follows)), .. } = **letter else { return None };
    let refused = &mut engine.states[engine.store.backlogs.of_id(queue)?].named().refused_shovels;
    if !follows {
        refused.remove(&shard);
    }
    Some(refused.entry(shard))
}

#[cold]
fn count_missed(engine: &mut Engine, env: &mut Env<'_>, key: BacklogKey, why: Refusal) {
    env.cx.counters.add(Counter::NoRoomInBacklog, 1);
    let id = engine.store.backlogs[key].durable();
    id.into_iter().for_each(|it| engine.store.set_missed(env.cx.now, it, engine.store.missed(id) + 1));
    engine.states.wake(key);
    if let Some(title) = engine.states.may_warn(key, env.cx.now).then(|| stats::title_of(engine, key)).flatten() {
        warn!("{} misses transient messages: {why}", title.place());
    }
}
