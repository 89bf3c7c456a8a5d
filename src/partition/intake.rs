//! Takes in the messages that a backlog stores or that must wait for the log, and says when each may be forwarded.
//!
//! On a full disk a blocking publisher's messages are *parked* beside the commit queue, where they hold up nobody else.
//! Such publishers are told at once but are read on until much is parked, so that they can still acknowledge and close.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use foldhash::HashSet;
use tracing::warn;

use super::acks::Acks;
use super::admission::{Admission, Decision, is_plain};
use super::commit_queue::{CommitQueue, Decided, OVERHEAD, Publish, Undecided};
use super::engine::Engine;
use super::env::Env;
use crate::context::Context;
use crate::mesh::{AckMode, Backpressure, HoldBack, ToPublishers};
use crate::message::stored::{PublishResult, Refusal};
use crate::message::{ConnectionId, MessageRef, SharedMessage};
use crate::placement::ShardId;
use crate::time::Time;

/// All the messages for a partition's named queues count as one family in the commit queue.
const QUEUES: u64 = 0;
/// The bounds of how much may wait for the disk, which is otherwise an eighth of the shard's memory.
const WAITING_BYTES: (usize, usize) = (2 * 1024 * 1024, 32 * 1024 * 1024);
const MAX_PARKED_BYTES: usize = 8 * 1024 * 1024;
const RETRY_PARKED_AFTER: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Intake {
    admission: Admission,
    queue: CommitQueue,
    pub acks: Acks,
    parked: VecDeque<(Publish, SharedMessage)>,
    parked_bytes: usize,
    parked_publishers: HashSet<ConnectionId>,
    retry_at: Option<Time>,
    /// What the shards have last been told.
    backpressure: Backpressure,
    /// How many entries the commit queue had had when it was last looked at.
    seen: u64,
    has_more: bool,
}

/// Says that a message goes on to the subscribers that are online.
pub struct Forward {
    pub home: ShardId,
    pub sequence: u64,
    /// A backlog keeps it, so a request may be answered even if nobody is online.
    pub is_kept: bool,
}

/// Something that has passed the commit queue.
pub enum Committed {
    Message(Forward, SharedMessage),
    Flush(ShardId, ConnectionId),
}

/// Whether a publisher that has asked is to hear that nobody gets the message, and nothing keeps it.
#[inline]
fn is_unroutable(
    env: &mut Env<'_>,
    ack: &AckMode,
    message: &MessageRef<'_>,
    result: PublishResult,
    is_forwarded: bool,
) -> bool {
    let wants_to_know = matches!(ack, AckMode::Confirm(..) | AckMode::Blocking { mandatory: Some(_), .. });
    wants_to_know
        && result == Ok(0)
        && !message.choices().is_latest()
        && !(is_forwarded && env.routing.matches(message.address()).has_receiver(message.publisher))
}

#[inline]
fn family_of(cx: &Context, ack: &AckMode, message: &MessageRef<'_>) -> u64 {
    if ack.queues().is_empty() { cx.placement.family_hash(message.address()) } else { QUEUES }
}

impl Intake {
    /// Whether a plain message has to wait behind something in the commit queue.
    #[inline(always)]
    pub fn holds_up(&self, cx: &Context, message: &MessageRef<'_>) -> bool {
        !self.queue.is_empty()
            && (self.queue.holds_family(cx.placement.family_hash(message.address()))
                || self.queue.holds_plain_of(message.publisher))
    }

    /// Takes a message. If it is to be forwarded now, this says so.
    pub fn accept(
        &mut self,
        engine: &mut Engine,
        env: &mut Env<'_>,
        mut publish: Publish,
        message: &MessageRef<'_>,
    ) -> Option<Forward> {
        let may_pass = matches!(publish.ack, AckMode::OnRefusal(_))
            && !message.choices().is_persistent()
            && !self.holds_up(env.cx, message);
        let decision =
            (may_pass || !self.queue.has_undecided()).then(|| self.decide_or_park(engine, env, &mut publish, message));
        let Some(decision) = decision.flatten() else {
            self.queue.enter(
                Some(family_of(env.cx, &publish.ack, message)),
                message.publisher,
                is_plain(&publish.ack, message),
            );
            self.queue.push_undecided(Undecided::Message(publish, message.share()), false);
            return None;
        };
        // A named queue keeps its own order, so only the answer to its message may have to wait.
        if decision.position > 0 || publish.ack.queues().is_empty() && self.holds_up(env.cx, message) {
            self.enter_decided(env, publish, message, decision);
            return None;
        }
        let (Publish { home, ack, sequence }, Decision { result, is_forwarded, is_duplicate, .. }) =
            (publish, decision);
        let (is_unroutable, may_gather) =
            (!is_duplicate && is_unroutable(env, &ack, message, result, is_forwarded), ack.is_blocking());
        self.acks.answer(
            env.cx,
            (home, message.publisher),
            ack,
            (result, is_unroutable),
            result.is_err().then(|| message.addresses()),
        );
        if !may_gather {
            self.acks.flush(env.cx);
        }
        is_forwarded.then_some(Forward { home, sequence, is_kept: result != Ok(0) })
    }

    /// A message that is parked takes its ack mode along, and leaves one that asks for nothing.
    #[inline]
    fn decide_or_park(
        &mut self,
        engine: &mut Engine,
        env: &mut Env<'_>,
        publish: &mut Publish,
        message: &MessageRef<'_>,
    ) -> Option<Decision> {
        if !publish.ack.is_blocking() || self.parked.is_empty() {
            let decision = self.admission.decide(engine, env, &publish.ack, message)?;
            if !publish.ack.is_blocking() || decision.result != Err(Refusal::DiskFull) {
                return Some(decision);
            }
        }
        // A flush does not wait for a parked message, so nothing would release it if it kept its number.
        let parked =
            Publish { home: publish.home, ack: mem::replace(&mut publish.ack, AckMode::OnRefusal(0)), sequence: 0 };
        self.parked_bytes += OVERHEAD + message.size();
        self.parked.push_back((parked, message.share()));
        self.report_backpressure(env.cx);
        // Some clients send nothing at all while blocked, so no connection is told that has no message waiting.
        if self.parked_publishers.insert(message.publisher) {
            env.cx.send(publish.home, ToPublishers::Parked(message.publisher));
        }
        Some(Decision::answer(Ok(0)))
    }

    #[inline]
    fn enter_decided(&mut self, env: &mut Env<'_>, publish: Publish, message: &MessageRef<'_>, decision: Decision) {
        let (family, is_plain) = (family_of(env.cx, &publish.ack, message), is_plain(&publish.ack, message));
        // A message that waits only behind its own publisher's, and is in no backlog, need not hold up its family.
        let holds_family = !is_plain || decision.result != Ok(0) || self.queue.holds_family(family);
        self.queue.enter(holds_family.then_some(family), message.publisher, is_plain);
        self.push_decided(env, publish, message, decision);
    }

    #[inline]
    fn push_decided(&mut self, env: &mut Env<'_>, publish: Publish, message: &MessageRef<'_>, decision: Decision) {
        let Decision { result, position, is_forwarded, is_duplicate } = decision;
        let mut is_awaited = || {
            message.reply().is_some()
                || message.choices().is_latest()
                || env.routing.matches(message.address()).has_subscribers()
        };
        let kept = if result.is_ok() {
            (is_forwarded && is_awaited()).then(|| message.share())
        } else {
            Some(message.addresses())
        };
        let is_unroutable = !is_duplicate && is_unroutable(env, &publish.ack, message, result, is_forwarded);
        self.queue.push_decided(
            position,
            Decided::Message { publish, publisher: message.publisher, result, is_unroutable, message: kept },
        );
    }

    /// Says whether a connection's flush may go on at once. If not, it comes out of [`Intake::next_committed`].
    pub fn flush(&mut self, home: ShardId, id: ConnectionId, must_commit: bool) -> bool {
        let must_wait = must_commit || self.queue.holds_any_of(id);
        if must_wait {
            self.queue.enter(None, id, false);
            self.queue.push_undecided(Undecided::Flush(home, id), false);
        }
        !must_wait
    }

    /// Decides what the log now has room for. Call it once a turn, before [`Intake::next_committed`].
    pub fn decide_waiting(&mut self, engine: &mut Engine, env: &mut Env<'_>) {
        self.has_more = false;
        self.decide_undecided(engine, env);
        while !self.queue.has_undecided()
            && engine.is_serving
            && !env.cx.is_busy()
            && let Some((publish, shared)) = self.parked.pop_front()
        {
            let message = shared.view();
            env.cx.budget.spend_on_input(message.size());
            let decision = self.admission.decide(engine, env, &publish.ack, &message);
            let Some(decision) = decision.filter(|it| it.result != Err(Refusal::DiskFull)) else {
                self.parked.push_front((publish, shared));
                break;
            };
            (self.parked_bytes, self.has_more) = (self.parked_bytes - OVERHEAD - message.size(), true);
            self.enter_decided(env, publish, &message, decision);
        }
        self.retry_at = (!self.parked.is_empty()).then(|| env.cx.now + RETRY_PARKED_AFTER);
        self.seen = self.queue.entered();
    }

    pub fn decide_undecided(&mut self, engine: &mut Engine, env: &mut Env<'_>) {
        for _ in 0..4 * crate::context::budget::STEP {
            match self.queue.pop_undecided() {
                None => return,
                Some(Undecided::Flush(home, id)) if !engine.store.log.owes() => {
                    self.queue.push_decided(engine.store.log.end(), Decided::Flush(home, id));
                }
                Some(flush @ Undecided::Flush(..)) => return self.queue.push_undecided(flush, true),
                Some(Undecided::Message(mut publish, message)) => {
                    match self.decide_or_park(engine, env, &mut publish, &message.view()) {
                        Some(decision) => self.push_decided(env, publish, &message.view(), decision),
                        None => return self.queue.push_undecided(Undecided::Message(publish, message), true),
                    }
                }
            }
        }
        self.has_more = true;
    }

    /// Answers what the log has committed, up to the next entry that the broker has to act on.
    pub fn next_committed(&mut self, engine: &mut Engine, env: &mut Env<'_>) -> Option<Committed> {
        while let Some((position, entry)) = self.queue.front() {
            // The source of a dead letter forgets it on the strength of this answer.
            let must_sync = matches!(
                entry,
                Decided::Message { publish: Publish { ack: AckMode::DeadLetter(_) | AckMode::Operator(_), .. }, .. }
            );
            let is_safe = if must_sync { engine.store.log.sync(*position) } else { engine.store.log.commit(*position) };
            if !is_safe || env.cx.is_busy() {
                self.has_more |= is_safe;
                break;
            }
            match self.queue.leave()? {
                Decided::Flush(home, id) => return Some(Committed::Flush(home, id)),
                Decided::Message {
                    publish: Publish { home, ack, sequence },
                    publisher,
                    result: Ok(backlogs),
                    message: Some(message),
                    ..
                } => {
                    env.cx.budget.spend_on_input(message.as_bytes().len());
                    // Its subscribers may have left while it waited for the disk.
                    let is_unroutable = is_unroutable(env, &ack, &message.view(), Ok(backlogs), true);
                    self.acks.answer(env.cx, (home, publisher), ack, (Ok(backlogs), is_unroutable), None);
                    return Some(Committed::Message(Forward { home, sequence, is_kept: backlogs > 0 }, message));
                }
                Decided::Message { publish, publisher, result, is_unroutable, message } => {
                    self.acks.answer(env.cx, (publish.home, publisher), publish.ack, (result, is_unroutable), message);
                }
            }
        }
        engine.store.log.commit(self.queue.last_position());
        self.queue.tidy();
        self.report_backpressure(env.cx);
        None
    }

    /// Credit bounds only what each publisher sends, so the publishers are held back when much waits for the disk.
    fn report_backpressure(&mut self, cx: &mut Context) {
        let limit = (cx.memory_share() / 8).clamp(WAITING_BYTES.0, WAITING_BYTES.1);
        let holds_back = match self.queue.bytes() {
            bytes if bytes > 2 * limit + cx.limits.max_payload => HoldBack::All,
            bytes if bytes > limit => HoldBack::Persistent,
            _ if self.parked_bytes >= MAX_PARKED_BYTES => HoldBack::Blocking,
            _ => HoldBack::Nothing,
        };
        let state = Backpressure { is_disk_full: !self.parked.is_empty(), holds_back };
        if mem::replace(&mut self.backpressure, state) != state {
            cx.broadcast(|| ToPublishers::Backpressure(state));
            if !state.is_disk_full {
                (self.parked, self.parked_publishers) = Default::default();
            }
        }
    }

    /// Whether persistent messages come faster than the disk takes them.
    pub fn is_behind(&self) -> bool {
        self.backpressure.holds_back >= HoldBack::Persistent
    }

    pub fn bytes(&self) -> usize {
        self.queue.bytes() + self.parked_bytes
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn has_work(&self) -> bool {
        self.has_more || self.seen != self.queue.entered()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        self.retry_at
    }

    /// Gives up the messages that the disk still has no room for, as the broker stops.
    pub fn drop_parked(&mut self, shard: ShardId) {
        if let count @ 1.. = mem::take(&mut self.parked).len() {
            warn!(%shard, "the disk is full, so {count} unconfirmed message(s) of blocked publishers are lost; free some space");
        }
    }
}
