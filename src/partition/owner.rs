//! The partition as its shard sees it.

use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use super::admission::{Decision, Incoming, Publish};
use super::backlog_state::WarningLimit;
use super::catalog_log::{self, CatalogWrite};
use super::dead_letter::Failure;
use super::engine::Engine;
use super::env::Env;
use super::intake::{Committed, Forward, Intake};
use super::operator::PartitionAdmin;
use super::phase::Phase;
use super::scans::{Goal, Scans};
use super::store::{BacklogKey, Done, Job, Reclaimer, Saving, Store};
use super::streams::Streams;
use super::{consumption, dead_letter, schedule, serve, stream_queues};
use crate::catalog::stream::StreamId;
use crate::catalog::{Change, Definition, DurableId, Tally};
use crate::catalog::{Setting, SettingName};
use crate::context::Context;
use crate::context::budget::STEP;

use crate::mesh::stream::PartResult;
use crate::mesh::{AckMode, LetterSource, Registration, Sequence, ToPartition};
use crate::message::stored::{LossCounts, MessageId, Refusal};
use crate::message::{ClientId, ConnectionId, MessageRef};
use crate::placement::ShardId;
use crate::routing::{Registered, Routing};
use crate::time::{Reading, Time};

/// After a start, the letters that were under way are sent again within this time. Their targets must still know them.
const LETTERS_RESENT_WITHIN: Duration = Duration::from_secs(60);

pub struct Partition {
    pub(super) engine: Engine,
    pub(super) intake: Intake,
    pub(super) scans: Scans,
    pub(super) streams: Streams,
    reclaimer: Reclaimer,
    catalog_write: Option<CatalogWrite>,
    pub(super) saving: Option<Saving>,
    /// It prepares a handover, and has the position to be committed once all is appended.
    pub(super) early_saving: Option<(Saving, Option<u64>)>,
    eviction_warnings: WarningLimit,
    /// The store has something to do that waits for nothing.
    has_more: bool,
}

impl Partition {
    /// `store` is what has been recovered. Each change that makes up the catalog must be applied next.
    pub fn new(store: Store, env: &mut Env<'_>) -> Self {
        let (reclaimer, engine) = (Reclaimer::new(&store.log), Engine::new(store, env));
        let streams = Streams::new(env.cx, engine.store.boot());
        let (intake, scans, catalog_write, saving, eviction_warnings) = Default::default();
        let mut partition = Self {
            engine,
            intake,
            scans,
            streams,
            reclaimer,
            catalog_write,
            saving,
            early_saving: None,
            eviction_warnings,
            has_more: true,
        };
        partition.retune(env.cx);
        partition.engine.store.keep_keys_until(env.cx.now + LETTERS_RESENT_WITHIN);
        partition
    }

    pub fn retune(&mut self, cx: &Context) {
        let last_value_bytes = cx.limits.last_value_bytes() / cx.placement.shard_count();
        self.engine.store.limit_memory(last_value_bytes, cx.memory_share() / 4);
        self.scans.refresh_policies();
    }

    /// Whether it has handed over, after which its log must stay as it is.
    #[inline]
    fn has_moved(&self) -> bool {
        self.engine.phase == Phase::Moved
    }

    pub fn store(&self) -> &Store {
        &self.engine.store
    }

    /// The cluster needs the store itself, to replicate its log and its files.
    pub fn store_mut(&mut self) -> &mut Store {
        &mut self.engine.store
    }

    pub fn into_store(self) -> Store {
        self.engine.store
    }

    pub fn admin<'a>(&'a mut self, env: Env<'a>) -> PartitionAdmin<'a> {
        PartitionAdmin { engine: &mut self.engine, scans: &mut self.scans, env }
    }

    /// Gives the bytes of the messages that wait for the disk, and whether they come faster than it takes them.
    pub fn uncommitted(&self) -> (usize, bool) {
        self.intake.uncommitted()
    }

    /// Whether a message that asks for no answer has anything to do with the partition before it is forwarded.
    #[inline(always)]
    pub fn wants(&mut self, cx: &mut Context, routing: &Routing, message: &MessageRef<'_>) -> bool {
        let choices = message.choices();
        choices.is_persistent()
            || choices.is_queue()
            || message.has_notes()
            || self.intake.holds_up(cx, message)
            || !self.engine.collectors.is_empty() && self.is_collected(cx, routing, message)
    }

    #[inline(never)]
    fn is_collected(&mut self, cx: &mut Context, routing: &Routing, message: &MessageRef<'_>) -> bool {
        let is_collected =
            !routing.is_private(message.address()) && self.engine.collectors.of(message.address()).next().is_some();
        cx.budget.spend_on_matching(self.engine.collectors.take_effort());
        is_collected
    }

    /// Takes a message. If it is to be forwarded now, this says so; otherwise [`Partition::next_committed`] may.
    #[inline(never)]
    pub fn accept(&mut self, env: &mut Env<'_>, publish: Publish, message: &MessageRef<'_>) -> Option<Forward> {
        self.intake.accept(&mut self.engine, env, Incoming { publish, message })
    }

    /// Tells a publisher on this shard that its message was refused before it could go to an owner.
    #[cold]
    pub fn refuse(&mut self, cx: &mut Context, ack: AckMode, message: &MessageRef<'_>, refusal: Refusal) {
        let publish = Publish::new(cx.shard, message.publisher, ack, Sequence::NONE);
        self.intake.acks.answer(cx, publish, Decision::answer(Err(refusal)), Some(message.addresses()));
    }

    /// Gives a stream a message that was published on the shard beside its ID.
    #[inline]
    pub fn append(&mut self, env: &mut Env<'_>, to: (StreamId, ShardId), ack: AckMode, message: &MessageRef<'_>) {
        self.streams.append(&mut self.engine.store, env, to, ack, message);
    }

    /// Tells a publisher on this shard what became of a message that went in two parts.
    pub fn answer(&mut self, cx: &mut Context, publisher: ConnectionId, ack: AckMode, whole: PartResult) {
        let decision = Decision { is_unroutable: whole.is_unroutable, ..Decision::answer(whole.result) };
        self.intake.acks.answer(cx, Publish::new(cx.shard, publisher, ack, Sequence::NONE), decision, whole.addresses);
    }

    /// Makes a message that is being forwarded its address's last value.
    #[inline(never)]
    pub fn keep_last_value(&mut self, cx: &mut Context, message: &MessageRef<'_>) {
        match self.engine.store.show_last_value(cx.now, message) {
            Some((old, version)) => self.scans.on_replaced(cx, &old, version),
            None => cx.budget.spend_on_stored(8),
        }
        self.evict_last_values(cx, 16);
    }

    #[inline]
    fn evict_last_values(&mut self, cx: &mut Context, most: usize) {
        for _ in 0..most {
            let Some(was_current) = self.engine.store.evict_last_value(cx.now) else { return };
            cx.budget.spend_on_stored(8);
            if was_current && self.eviction_warnings.allows(cx.now) {
                warn!(
                    "the longest unchanged last values were deleted to make room; raise limits.last_values to keep them"
                );
            }
        }
        self.has_more = true;
    }

    /// Adds a subscription. One with a filter comes with what routing has made of it.
    pub fn register(&mut self, env: &mut Env<'_>, registration: Arc<Registration>, routed: Option<Registered>) {
        let Some(Registered { filter, is_first }) = routed else {
            return consumption::add_to_queue(&mut self.engine, env, &registration);
        };
        consumption::add_subscriber(&mut self.engine, env.cx, &registration, filter);
        if is_first && self.engine.store.backlogs.subject_count() > 0 {
            self.scans.start(&mut self.engine, env, Goal::WakeQueues(registration.clone()));
        }
        if registration.snapshot.is_some() {
            self.scans.start(&mut self.engine, env, Goal::Snapshot(registration, Vec::new()));
        }
    }

    pub fn unregister(&mut self, cx: &mut Context, registration: &Registration) {
        consumption::remove(&mut self.engine, cx, registration);
        if registration.snapshot.is_some() {
            self.scans.cancel_snapshot(cx, registration.id());
        }
    }

    pub fn on_post(&mut self, env: &mut Env<'_>, from: ShardId, post: ToPartition) {
        if self.has_moved() {
            return;
        }
        let engine = &mut self.engine;
        match post {
            ToPartition::Grant(key, messages) => consumption::grant(engine, (from, key), messages),
            ToPartition::Recall(key) => engine.consumers.recalled.push((from, key)),
            ToPartition::Settle(by, disposition, ids) => consumption::settle(engine, env, &by, disposition, ids),
            ToPartition::Abandon(key, disposition) => {
                let Some(consumer) = engine.consumers.find((from, key)) else { return };
                consumption::dismiss(engine, env.cx, consumer, Some(disposition));
            }
            ToPartition::DeadLettered(letter, refusal) => match letter.source {
                LetterSource::Backlog(key) => dead_letter::on_answer(
                    engine,
                    env.cx,
                    (from, BacklogKey(key)),
                    &letter,
                    refusal.map(Failure::Refused),
                ),
                LetterSource::Schedule => schedule::on_answer(engine, env.cx, from, &letter, refusal.is_some()),
                LetterSource::Consumer(stream, consumer) => {
                    self.streams.on_dead_lettered(&mut engine.store, env, (stream, consumer), (&letter, refusal))
                }
            },
            ToPartition::Forget(id, filter) => self.scans.start(engine, env, Goal::Forget(id, filter)),
            ToPartition::Queue(requester, queue, request) => {
                let Some(key) = serve::find_queue(engine, env.cx, requester, &queue) else { return };
                engine.states[key].named().requests.push_back((requester, request));
                serve::with_own_budget(env, |env| serve::serve(engine, env, key));
            }
            ToPartition::Stream(id, post) => self.streams.on_post(&mut engine.store, env, id, *post),
            ToPartition::LogCatalog { changes, needs_room } => {
                (self.catalog_write, self.has_more) =
                    (Some(CatalogWrite::new(&engine.store, changes, needs_room)), true);
            }
        }
    }

    /// Says whether a connection's flush may go on at once. If not, [`Partition::next_committed`] gives it later.
    pub fn flush(&mut self, env: &mut Env<'_>, home: ShardId, id: ConnectionId, must_commit: bool) -> bool {
        if self.scans.hold_flush(home, id) {
            return false;
        }
        let may_go_on = self.intake.flush(home, id, must_commit);
        if !may_go_on {
            self.intake.decide_undecided(&mut self.engine, env);
        }
        may_go_on
    }

    /// Acts on a change that the catalog has had.
    pub fn apply(&mut self, env: &mut Env<'_>, change: &Change) {
        if self.has_moved() {
            return;
        }
        match change {
            Change::Set(Setting::Stream(stream)) => self.streams.define(&mut self.engine.store, env, stream),
            Change::Unset(SettingName::Stream(name)) => self.streams.delete(&mut self.engine.store, env, name),
            _ => catalog_log::apply(&mut self.engine, env, change),
        }
        if let Change::Undefined(Definition::Queue(queue)) = change {
            self.streams.remove(&mut self.engine.store, env, StreamId::of_queue(queue.id));
        }
    }

    /// Starts or stops a user's durables and bindings, as its rights now are.
    pub fn review_user(&mut self, env: &Env<'_>, user: &str) {
        self.engine.collectors.review(env.catalog.users(), user);
    }

    pub fn refresh_policies(&mut self) {
        self.scans.refresh_policies();
    }

    pub fn tally(&self, id: DurableId) -> Tally {
        let backlogs = &self.engine.store.backlogs;
        backlogs.of_id(id).map(|key| backlogs[key].tally()).unwrap_or_default()
    }

    /// Moves on what waits for the log. Call it once a turn, and then [`Partition::next_committed`] until that has nothing.
    pub fn start_committing(&mut self, env: &mut Env<'_>) {
        self.has_more = false;
        self.catalog_write.take_if(|write| write.advance(&mut self.engine, env.cx));
        self.streams.send_committed(&mut self.engine.store, env);
        self.intake.stream_bytes = self.streams.waiting_bytes();
        self.intake.decide_waiting(&mut self.engine, env);
    }

    pub fn next_committed(&mut self, env: &mut Env<'_>) -> Option<Committed> {
        self.intake.next_committed(&mut self.engine, env)
    }

    /// Does a turn's share of the long scans.
    pub fn scan(&mut self, env: &mut Env<'_>) {
        if !self.has_moved() {
            self.evict_last_values(env.cx, STEP);
        }
        self.scans.work(&mut self.engine, env);
        for (home, id) in self.scans.flushes.drain(..) {
            self.intake.flush(home, id, true);
        }
    }

    /// Serves a turn's share of the backlogs.
    pub fn serve(&mut self, env: &mut Env<'_>) {
        serve::serve_due(&mut self.engine, env);
    }

    pub fn serve_streams(&mut self, env: &mut Env<'_>) {
        stream_queues::work(&mut self.engine, &mut self.streams, env);
        self.streams.serve(&mut self.engine.store, env);
        // Publishers that are held back must hear of it once less waits.
        self.has_more |= self.streams.waiting_bytes() < self.intake.stream_bytes;
    }

    pub fn file_streams(&mut self, env: &mut Env<'_>) {
        self.streams.file(&mut self.engine.store, env);
    }

    /// Sends the confirms that have gathered.
    pub fn send_confirms(&mut self, cx: &mut Context) {
        self.intake.acks.flush(cx);
    }

    pub fn reclaim(&mut self, now: Time) {
        self.engine.store.drop_unused();
        // A handover waits until the log is committed to its end.
        if !matches!(self.engine.phase, Phase::Moving | Phase::Moved) {
            self.has_more |= self.reclaimer.work(&mut self.engine.store, now);
        }
    }

    /// Whether the shovels have passed on all that they had up to `last`.
    pub fn has_shoveled(&mut self, last: MessageId) -> bool {
        self.engine.shoveling.is_empty() || self.engine.has_shoveled(last)
    }

    pub fn has_work(&self) -> bool {
        self.has_more
            || self.intake.has_work()
            || self.engine.states.has_due()
            || self.engine.consumers.has_work()
            || self.scans.has_work()
            || !self.engine.stream_queues.is_empty()
            || self.streams.has_work()
    }

    pub fn next_deadline(&self) -> Option<Time> {
        let Engine { states, store, .. } = &self.engine;
        [
            states.next_deadline(),
            store.log.next_deadline(),
            self.intake.next_deadline(),
            self.streams.next_deadline(store),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub fn next_job(&mut self, now: Time) -> Option<Job> {
        self.engine.store.next_job(now)
    }

    pub fn job_done(&mut self, now: Time, done: Done) {
        self.engine.store.job_done(now, done);
        self.wake_stalled();
    }

    /// Has whatever waits for the log look again.
    pub fn wake_stalled(&mut self) {
        self.engine.states.wake_stalled();
        self.streams.on_job_done();
    }

    /// Call it after the disk's results and before anything is stored, so that a step of the clock is logged first.
    #[inline]
    pub fn note_clock(&mut self, reading: Reading) {
        if !self.has_moved() {
            self.engine.store.note_clock(reading);
        }
    }

    /// Assigns no more messages, because the broker is stopping.
    pub fn stop(&mut self) {
        self.engine.phase = Phase::Stopping;
        self.engine.stream_queues.clear();
        self.streams.stop();
    }

    /// Whether no message waits for the log or is on its way out.
    pub fn is_quiet(&self) -> bool {
        self.intake.is_empty() && self.engine.states.is_quiet() && self.streams.waiting_bytes() == 0
    }

    /// Saves what is only in memory, and syncs the log. Says whether that is done; until then, go on with turns.
    pub fn close(&mut self, cx: &Context, unreported: impl FnOnce() -> Vec<(ClientId, LossCounts)>) -> bool {
        let store = &mut self.engine.store;
        self.intake.drop_parked(cx.shard);
        self.streams.close(store);
        if self.saving.get_or_insert_with(|| Saving::new(store, unreported())).save(store, cx.now) {
            store.log.close();
        }
        store.log.is_closed()
    }

    /// Whether nothing is left of any consumer, backlog or message.
    pub fn is_empty(&self) -> bool {
        let Engine { store, states, consumers, .. } = &self.engine;
        consumers.is_empty() && store.backlogs.is_empty() && states.is_quiet()
    }
}
