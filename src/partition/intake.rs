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
use super::admission::{Admission, Decision, Incoming, Publish};
use super::commit_queue::{CommitQueue, Decided, OVERHEAD, Undecided, Wait};
use super::engine::Engine;
use super::env::Env;
use crate::context::Context;
use crate::log::{LeadCheck, Log};
use crate::mesh::{AckMode, Backpressure, HoldBack, Sequence, ToPublishers};
use crate::message::stored::Refusal;
use crate::message::{ConnectionId, MessageRef, SharedMessage};
use crate::placement::ShardId;
use crate::sabotage::Sabotage;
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
    /// The bytes that wait for the disk in the partition's streams, which hold publishers back as its own do.
    pub stream_bytes: usize,
    /// What the shards have last been told.
    backpressure: Backpressure,
    /// How many entries the commit queue had had when it was last looked at.
    seen: u64,
    has_more: bool,
}

/// Says that a message goes on to the subscribers that are online.
pub struct Forward {
    pub home: ShardId,
    pub sequence: Sequence,
    /// A backlog keeps it, so a request may be answered even if nobody is online. Or else its home is lost.
    pub is_kept: bool,
}

/// Something that has passed the commit queue.
pub enum Committed {
    Message(Forward, SharedMessage),
    Flush(ShardId, ConnectionId),
}

impl Forward {
    fn of(publish: &Publish, decision: Decision) -> Self {
        Self {
            home: publish.home,
            sequence: publish.sequence,
            is_kept: decision.result != Ok(0)
                || matches!(publish.ack, AckMode::Stream | AckMode::DeadLetter(_))
                || publish.is_orphan,
        }
    }
}

#[inline]
fn family_of(cx: &Context, incoming: &Incoming<'_>) -> u64 {
    if incoming.is_for_address() { cx.placement.family_hash(incoming.message.address()) } else { QUEUES }
}

/// Whether the answer is a refusal that a leader must not give once it has been replaced, since its successor may have
/// stored the same message.
#[inline]
fn needs_lead_check(log: &Log, publish: &Publish, decision: Decision) -> bool {
    decision.result.is_err() && log.is_replicated() && !matches!(publish.ack, AckMode::OnRefusal(_) | AckMode::Stream)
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
    pub fn accept(&mut self, engine: &mut Engine, env: &mut Env<'_>, mut new: Incoming<'_>) -> Option<Forward> {
        let message = new.message;
        let may_pass = matches!(new.publish.ack, AckMode::OnRefusal(_) | AckMode::Stream)
            && !message.choices().is_persistent()
            && !self.holds_up(env.cx, message);
        let may_decide = may_pass || !self.queue.has_undecided();
        let Some(decision) = may_decide.then(|| self.decide_or_park(engine, env, &mut new)).flatten() else {
            self.queue.enter(Some(family_of(env.cx, &new)), message.publisher, new.is_plain());
            self.queue.push_undecided(Undecided::Message(new.publish, message.share()), false);
            return None;
        };
        // A named queue keeps its own order, so only the answer to its message may have to wait.
        let log = &mut engine.store.log;
        if decision.position > 0
            || needs_lead_check(log, &new.publish, decision)
            || new.is_for_address() && self.holds_up(env.cx, message)
        {
            self.enter_decided(log, env, new, decision);
            return None;
        }
        let (forward, may_gather) = (Forward::of(&new.publish, decision), new.publish.ack.is_blocking());
        self.acks.answer(env.cx, new.publish, decision, decision.result.is_err().then(|| message.addresses()));
        if !may_gather {
            self.acks.flush(env.cx);
        }
        decision.is_forwarded.then_some(forward)
    }

    /// A message that is parked takes its ack mode along, and leaves one that asks for nothing.
    #[inline]
    fn decide_or_park(&mut self, engine: &mut Engine, env: &mut Env<'_>, new: &mut Incoming<'_>) -> Option<Decision> {
        if !new.publish.ack.is_blocking() || self.parked.is_empty() {
            let decision = self.admission.decide(engine, env, new)?;
            if !new.publish.ack.is_blocking() || decision.result != Err(Refusal::DiskFull) {
                return Some(decision);
            }
        }
        let Incoming { publish, message } = new;
        // A flush does not wait for a parked message, so nothing would release it if it kept its number.
        let parked = Publish {
            ack: mem::replace(&mut publish.ack, AckMode::OnRefusal(0)),
            sequence: Sequence::NONE,
            ..*publish
        };
        self.parked_bytes += OVERHEAD + message.size();
        self.parked.push_back((parked, message.share()));
        self.report_backpressure(env.cx);
        // Some clients send nothing at all while blocked, so no connection is told that has no message waiting.
        if !publish.is_orphan && self.parked_publishers.insert(message.publisher) {
            env.cx.send(publish.home, ToPublishers::Parked(message.publisher));
        }
        Some(Decision::answer(Ok(0)))
    }

    #[inline]
    fn enter_decided(&mut self, log: &mut Log, env: &mut Env<'_>, new: Incoming<'_>, decision: Decision) {
        let (family, is_plain) = (family_of(env.cx, &new), new.is_plain());
        // A message that waits only behind its own publisher's, and is in no backlog, need not hold up its family.
        let holds_family = !is_plain || decision.result != Ok(0) || self.queue.holds_family(family);
        self.queue.enter(holds_family.then_some(family), new.message.publisher, is_plain);
        self.push_decided(log, env, new, decision);
    }

    #[inline]
    fn push_decided(
        &mut self,
        log: &mut Log,
        env: &mut Env<'_>,
        Incoming { publish, message }: Incoming<'_>,
        decision: Decision,
    ) {
        let mut is_awaited = || {
            message.reply().is_some()
                || message.choices().is_latest()
                // A dead letter, which has notes, may be for a stream.
                || message.has_notes()
                || env.routing.matches(message.address()).has_subscribers()
        };
        let kept = match decision.result {
            Ok(_) => (decision.is_forwarded && is_awaited()).then(|| message.share()),
            Err(_) => Some(message.addresses()),
        };
        let position = decision.position;
        let check =
            if needs_lead_check(log, &publish, decision) { log.check_lead(position) } else { LeadCheck::default() };
        self.queue.push_decided(Wait { position, check }, Decided::Message(publish, decision, kept));
    }

    /// Says whether a connection's flush may go on at once. If not, it comes out of [`Intake::next_committed`].
    pub fn flush(&mut self, home: ShardId, id: ConnectionId, must_commit: bool) -> bool {
        let must_wait = must_commit || self.queue.holds_any_of(id);
        if must_wait {
            self.queue.enter(None, id, false);
            self.queue.push_undecided(Undecided::Flush(Some(home), id), false);
        }
        !must_wait
    }

    /// Decides what the log now has room for. Call it once a turn, before [`Intake::next_committed`].
    pub fn decide_waiting(&mut self, engine: &mut Engine, env: &mut Env<'_>) {
        self.has_more = false;
        self.decide_undecided(engine, env);
        while !self.queue.has_undecided()
            && engine.is_serving()
            && !env.cx.is_busy()
            && let Some((publish, shared)) = self.parked.pop_front()
        {
            let new = Incoming { publish, message: &shared.view() };
            env.cx.budget.spend_on_input(new.message.size());
            let decision = self.admission.decide(engine, env, &new);
            let Some(decision) = decision.filter(|it| it.result != Err(Refusal::DiskFull)) else {
                self.parked.push_front((new.publish, shared.clone()));
                break;
            };
            (self.parked_bytes, self.has_more) = (self.parked_bytes - OVERHEAD - new.message.size(), true);
            self.enter_decided(&mut engine.store.log, env, new, decision);
        }
        self.retry_at = (!self.parked.is_empty()).then(|| env.cx.now + RETRY_PARKED_AFTER);
        self.seen = self.queue.entered();
    }

    pub fn decide_undecided(&mut self, engine: &mut Engine, env: &mut Env<'_>) {
        for _ in 0..4 * crate::context::budget::STEP {
            match self.queue.pop_undecided() {
                None => return,
                Some(Undecided::Flush(home, id)) if !engine.store.log.owes() => {
                    // The flush may confirm acknowledgements of messages that only a later leader knows.
                    let position = engine.store.log.end();
                    let check = engine.store.log.check_lead(position);
                    let check = if Sabotage::FlushWithoutLeadCheck.is_on() { LeadCheck::default() } else { check };
                    self.queue.push_decided(Wait { position, check }, Decided::Flush(home, id));
                }
                Some(flush @ Undecided::Flush(..)) => return self.queue.push_undecided(flush, true),
                Some(Undecided::Message(publish, shared)) => {
                    let mut new = Incoming { publish, message: &shared.view() };
                    match self.decide_or_park(engine, env, &mut new) {
                        Some(decision) => self.push_decided(&mut engine.store.log, env, new, decision),
                        None => {
                            return self.queue.push_undecided(Undecided::Message(new.publish, shared.clone()), true);
                        }
                    }
                }
            }
        }
        self.has_more = true;
    }

    /// Answers what the log has committed, up to the next entry that the broker has to act on.
    pub fn next_committed(&mut self, engine: &mut Engine, env: &mut Env<'_>) -> Option<Committed> {
        while let Some(&(Wait { position, check }, ref entry)) = self.queue.front() {
            let must_sync = matches!(entry, Decided::Message(publish, ..) if publish.ack.needs_sync());
            let log = &mut engine.store.log;
            let is_safe = if must_sync { log.sync(position) } else { log.commit(position) } && log.is_confirmed(check);
            if !is_safe || env.cx.is_busy() {
                self.has_more |= is_safe;
                break;
            }
            match self.queue.leave()? {
                Decided::Flush(Some(home), id) => return Some(Committed::Flush(home, id)),
                Decided::Flush(None, _) => {}
                Decided::Message(publish, decision, Some(message)) if decision.is_forwarded => {
                    env.cx.budget.spend_on_input(message.as_bytes().len());
                    // Its subscribers may have left while it waited for the disk.
                    let decision = decision.check_route(env, &publish.ack, &message.view());
                    let forward = Forward::of(&publish, decision);
                    self.acks.answer(env.cx, publish, decision, None);
                    return Some(Committed::Message(forward, message));
                }
                Decided::Message(publish, decision, addresses) => {
                    self.acks.answer(env.cx, publish, decision, addresses)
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
        let holds_back = match self.queue.bytes() + self.stream_bytes {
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

    /// Tells a home that has joined what the others have been told.
    pub fn tell_backpressure(&self, cx: &mut Context, home: ShardId) {
        cx.send(home, ToPublishers::Backpressure(self.backpressure));
    }

    /// Answers nothing more of what has come from `peer`, whose channel has ended.
    pub fn forget(&mut self, cx: &mut Context, peer: ShardId) {
        self.acks.flush(cx);
        self.queue.orphan(peer);
        for (publish, _) in self.parked.iter_mut().filter(|(publish, _)| publish.home == peer) {
            publish.is_orphan = true;
            self.parked_publishers.remove(&publish.publisher);
        }
    }

    /// Gives the bytes of the messages that wait for the disk, and whether they come faster than it takes them.
    pub fn uncommitted(&self) -> (usize, bool) {
        (
            self.queue.bytes() + self.parked_bytes + self.stream_bytes,
            self.backpressure.holds_back >= HoldBack::Persistent,
        )
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn has_parked(&self) -> bool {
        !self.parked.is_empty()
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
