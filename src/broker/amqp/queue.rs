//! A queue on its owner: questions about it, its length limit, and its end.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::Settings;
use crate::broker::Broker;
use crate::broker::clerk::{Post, Request};
use crate::broker::connection::Slot;
use crate::broker::errand::{Asker, CatalogError, Reply};
use crate::broker::mesh::Control;
use crate::broker::placement::ShardId;
use crate::broker::policies::Policies;
use crate::broker::subscription::SubscriptionKey;
use crate::broker::takers::{Credit, Rota, TakerKey};
use crate::config::{Overflow, Rules};
use crate::store::{Backlog, BacklogKey, Cause, Definition, DurableId, MessageId, Queue, Refusal};
use crate::time::Time;

/// How far a queue may pass its limit while its consumers may yet take the excess.
const GRACE_MESSAGES: u64 = 16 * 1024;
const GRACE_BYTES: u64 = 32 * 1024 * 1024;
/// How long messages may outlive their TTL likewise.
const GRACE_TIME: Duration = Duration::from_millis(10);
const MAX_TURNED_AWAY: usize = 16 * 1024;
/// The most that one record removes.
const PURGE_STEP: usize = 1024;
/// What removing a message costs, in steps of matching.
const COST: usize = 12;

/// Something that only a queue's owner knows or may decide.
#[derive(Debug)]
pub enum Inquiry {
    /// It is answered once the messages that consumers have room for have left.
    Count,
    Purge,
    Delete {
        if_unused: bool,
        if_empty: bool,
    },
    /// One message for a subscription that takes them only so.
    Fetch(SubscriptionKey),
}

/// What an owner knows of an AMQP queue's backlog, or of a feed's, beside its [`Flow`](crate::broker::flow::Flow).
pub struct QueueFlow {
    pub queue: Arc<Queue>,
    pub settings: Settings,
    pub is_feed: bool,
    /// In the order in which they become active, if only one may be. See [`QueueFlow::rank`].
    pub(super) consumers: BTreeMap<(Reverse<i16>, u64), TakerKey>,
    /// The single active consumer, if the queue has one.
    pub(super) active: Option<TakerKey>,
    /// That consumer gets no more messages, and another takes over once it has settled those that it has.
    pub(super) is_handing_over: bool,
    pub(super) fetchers: BTreeMap<u64, TakerKey>,
    pub(super) has_exclusive_consumer: bool,
    pub expires_at: Option<Time>,
    /// The dead letters that go to several queues: how many answers each is due, and whether any was a refusal.
    pub graves: HashMap<MessageId, (usize, bool)>,
    /// The last that it sent on found a queue full.
    is_turned_away: bool,
    /// Since when its messages have waited for a consumer that has room, and do not expire.
    offered_at: Option<Time>,
    /// The shards whose feeds have had a message refused, and have not started again.
    pub(super) broken_feeds: HashMap<ShardId, Refusal>,
    purges: VecDeque<Purge>,
    answers: VecDeque<Answer>,
}

/// It removes the waiting messages up to `last`, a share in each turn.
struct Purge {
    asker: Option<Asker>,
    last: MessageId,
    count: u64,
}

/// It waits until so many departures have left, and the log has committed this far.
struct Answer {
    asker: Option<Asker>,
    reply: Reply,
    departed: u64,
    position: u64,
}

impl QueueFlow {
    /// Gives the rules that come of them.
    pub fn apply_policies(&mut self, policies: &Policies) -> Rules {
        if !self.is_feed {
            let old = std::mem::replace(&mut self.settings, policies.amqp.settings_of(&self.queue));
            self.expires_at = self.expires_at.filter(|_| old.expires == self.settings.expires);
        }
        self.settings.rules.clone()
    }

    pub fn new(queue: Arc<Queue>, is_feed: bool, now: Time) -> Self {
        let settings = if is_feed { Settings::default() } else { Settings::of(&queue) };
        let (consumers, fetchers, graves, is_turned_away, broken_feeds, purges, answers) = Default::default();
        let (expires_at, has_exclusive_consumer) = (settings.expires.map(|time| now + time), false);
        Self {
            queue,
            settings,
            is_feed,
            consumers,
            active: None,
            is_handing_over: false,
            fetchers,
            has_exclusive_consumer,
            expires_at,
            graves,
            is_turned_away,
            offered_at: None,
            broken_feeds,
            purges,
            answers,
        }
    }

    pub fn consumer_count(&self) -> usize {
        self.consumers.len()
    }

    /// Whether so much waits for a full queue that it takes no more itself.
    pub fn is_clogged(&self, backlog: &Backlog) -> bool {
        self.is_turned_away && backlog.condemned.len() >= MAX_TURNED_AWAY
    }

    /// Takes one queue's answer to a dead letter. With the last, says whether all have stored it.
    pub fn note_burial(&mut self, id: MessageId, refusal: Option<Refusal>) -> Option<bool> {
        self.is_turned_away = refusal == Some(Refusal::BacklogFull);
        let (answers_due, was_refused) = self.graves.remove(&id).unwrap_or((1, false));
        let is_refused = was_refused || refusal.is_some();
        self.graves.extend((answers_due > 1).then(|| (id, (answers_due - 1, is_refused))));
        (answers_due == 1).then_some(!is_refused)
    }

    /// Counts as use, which puts off its expiry.
    pub(super) fn touch(&mut self, now: Time) {
        self.expires_at = self.settings.expires.filter(|_| self.consumers.is_empty()).map(|time| now + time);
    }
}

impl Broker {
    /// Starts an errand to a queue's owner.
    pub fn inquire(&mut self, slot: Slot, queue: Arc<Queue>, inquiry: Inquiry) {
        let asker = self.start_errand(slot);
        self.send_inquiry(Some(asker), queue, inquiry);
    }

    pub(in crate::broker) fn send_inquiry(&mut self, asker: Option<Asker>, queue: Arc<Queue>, inquiry: Inquiry) {
        self.post(self.placement.owner_of_queue(&queue.resource), Post::Inquire(asker, queue, inquiry));
    }

    pub(super) fn queue_flow(&mut self, key: BacklogKey) -> &mut QueueFlow {
        self.flows[key].amqp.as_mut().expect("the backlog is an AMQP queue's")
    }

    /// A queue's backlog, served up to now. If it is closed, `asker` hears once no shard knows of it any more.
    pub(super) fn visit_queue(&mut self, asker: Option<Asker>, queue: &Arc<Queue>) -> Option<BacklogKey> {
        if let Some(key) = self.store.durable(queue.id) {
            self.beyond_budget(|broker| broker.serve(key));
            self.flows.wake(key);
        }
        let key = self.store.durable(queue.id);
        if key.is_none() {
            self.tell_clerk(asker, Request::Undefine(Definition::Queue(queue.clone()), Reply::Stale));
        }
        key
    }

    pub(in crate::broker) fn on_inquiry(&mut self, asker: Option<Asker>, queue: Arc<Queue>, inquiry: Inquiry) {
        let Some(key) = self.visit_queue(asker, &queue) else { return };
        let (now, last, messages) = (self.now, self.store.newest_id(), self.store.backlogs[key.index()].waiting);
        let departed = self.flows[key].departed + self.flows[key].departures.len() as u64;
        let flow = self.queue_flow(key);
        let consumers = flow.consumers.len();
        match inquiry {
            Inquiry::Count => {
                flow.touch(now);
                let reply = Reply::Queue { queue, messages, consumers };
                flow.answers.push_back(Answer { asker, reply, departed, position: 0 });
            }
            Inquiry::Purge => flow.purges.push_back(Purge { asker, last, count: 0 }),
            Inquiry::Delete { if_empty: true, .. } if messages > 0 => {
                self.send_reply(asker, Err(CatalogError::NotEmpty))
            }
            Inquiry::Delete { if_unused: true, .. } if consumers > 0 => {
                self.send_reply(asker, Err(CatalogError::InUse))
            }
            Inquiry::Delete { .. } => self.delete_queue(key, asker, Reply::Count(messages)),
            Inquiry::Fetch(subscription) => {
                flow.touch(now);
                self.on_fetch(key, asker, subscription);
            }
        }
    }

    /// Closes a queue at once, and has the clerk remove it.
    pub(super) fn delete_queue(&mut self, key: BacklogKey, asker: Option<Asker>, reply: Reply) {
        let queue = self.queue_flow(key).queue.clone();
        self.close_queue(queue.id);
        self.tell_clerk(asker, Request::Undefine(Definition::Queue(queue), reply));
    }

    /// Drops a queue's or a feed's backlog, if it is here, and ends its consumers.
    pub(super) fn close_queue(&mut self, id: DurableId) {
        let Some(key) = self.store.durable(id) else { return };
        let QueueFlow { consumers, fetchers, purges, answers, .. } = *self.close_flow(key).expect("it is AMQP's");
        self.store.delete(id);
        self.amqp.feeding.remove(&key);
        for taker in consumers.into_values().chain(fetchers.into_values()) {
            self.dismiss(taker, None);
            self.tell(self.takers[taker].home, Control::Ended(self.takers[taker].subscription));
        }
        purges.into_iter().for_each(|purge| self.send_reply(purge.asker, Ok(Reply::Count(purge.count))));
        answers.into_iter().for_each(|answer| self.send_reply(answer.asker, Ok(answer.reply)));
    }

    /// In place of expiring and assigning, for a queue or a feed.
    pub(in crate::broker) fn serve_queue(&mut self, key: BacklogKey) {
        if self.queue_flow(key).is_feed {
            while let Some(id) = self.store.backlogs[key.index()].next().filter(|_| !self.is_busy()) {
                self.store.condemn(key, id, Cause::Fed);
                self.connections.budget.spend_on_matching(COST);
            }
            return;
        }
        self.finish_handover(key);
        // A TTL of 0 lets a message go to a consumer that has room, and no further.
        let (now, offered_at) = (self.now, self.queue_flow(key).offered_at);
        let (is_in_time, start) = (offered_at.is_none_or(|at| now < at + GRACE_TIME), offered_at.unwrap_or(now));
        if !(self.purge(key) && self.expire(key, Time(if is_in_time { start } else { now }.0.saturating_sub(1)))) {
            return;
        }
        self.assign(key);
        let first =
            self.takers.first_ready(&[Rota::Backlog(key)]).filter(|_| self.store.backlogs[key.index()].waiting > 0);
        let is_offered =
            first.is_some_and(|(_, taker, _)| self.is_busy() || self.takers[taker].credit == Credit::Asked);
        self.drop_head(key, is_offered);
        self.queue_flow(key).offered_at = (is_offered && is_in_time).then_some(start);
        if !(is_offered && is_in_time) {
            self.expire(key, now);
        }
    }

    /// Says whether no purge is left.
    fn purge(&mut self, key: BacklogKey) -> bool {
        while let Some(last) = self.queue_flow(key).purges.front().map(|purge| purge.last) {
            if self.is_busy() {
                return false;
            }
            let ids: Vec<_> = self.store.backlogs[key.index()].waiting_through(last).take(PURGE_STEP).collect();
            self.connections.budget.spend_on_matching(COST * ids.len());
            self.remove_messages(key, &ids);
            let (position, flow) = (self.store.log.end(), self.queue_flow(key));
            flow.purges[0].count += ids.len() as u64;
            if ids.len() < PURGE_STEP
                && let Some(Purge { asker, count, .. }) = flow.purges.pop_front()
            {
                let position = if flow.queue.is_durable { position } else { 0 };
                flow.answers.push_back(Answer { asker, reply: Reply::Count(count), departed: 0, position });
            }
        }
        true
    }

    /// Pushes the oldest messages out of a queue that is over its limit. They may be on offer to a consumer with room.
    pub(in crate::broker) fn drop_head(&mut self, key: BacklogKey, is_offered: bool) {
        if self.flows[key].rules.overflow != Some(Overflow::DropOldest) {
            return;
        }
        let (messages, bytes) = if is_offered { (GRACE_MESSAGES, GRACE_BYTES) } else { (0, 0) };
        while let backlog = &self.store.backlogs[key.index()]
            && !self.flows[key]
                .rules
                .allow(backlog.waiting.saturating_sub(messages), backlog.waiting_bytes.saturating_sub(bytes))
            && let Some(oldest) = backlog.oldest()
        {
            self.store.condemn(key, oldest, Cause::Overflow);
            self.connections.budget.spend_on_matching(COST);
        }
    }

    /// Gives the answers that are due, and deletes the queue if it has expired. Says whether it is still there.
    pub(in crate::broker) fn tend_queue(&mut self, key: BacklogKey, is_serving: bool) -> bool {
        while let flow = &self.flows[key]
            && let Some(&Answer { departed, position, .. }) = flow.amqp.as_ref().and_then(|it| it.answers.front())
            && departed <= flow.departed
        {
            if !self.store.log.commit(position) {
                self.flows.stall(key);
                break;
            }
            let Some(Answer { asker, reply, .. }) = self.queue_flow(key).answers.pop_front() else { break };
            self.send_reply(asker, Ok(reply));
        }
        let (now, flow) = (self.now, self.queue_flow(key));
        // When a policy changes how long it may be unused, that time starts anew.
        if flow.expires_at.is_none() {
            flow.touch(now);
        }
        let has_expired = is_serving && self.queue_flow(key).expires_at.is_some_and(|at| at <= now);
        if has_expired {
            self.delete_queue(key, None, Reply::Done);
        }
        !has_expired
    }

    /// Whether the feeds have passed on all that they had up to `last`, apart from those whose queues refuse it.
    pub(in crate::broker) fn has_fed(&mut self, last: MessageId) -> bool {
        self.amqp.feeding.retain(|key| !self.store.backlogs[key.index()].is_empty());
        self.amqp.feeding.iter().filter(|&&key| self.flows[key].burials_at.is_none()).all(|key| {
            let backlog = &self.store.backlogs[key.index()];
            backlog.oldest().into_iter().chain(backlog.oldest_condemned()).all(|id| id > last)
        })
    }
}
