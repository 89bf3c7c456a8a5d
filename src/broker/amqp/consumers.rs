//! Subscriptions to a queue, on their home and on the queue's owner.

use std::cmp::Reverse;
use std::sync::Arc;

use super::{Inquiry, QueueFlow, QueueKind};
use crate::broker::Broker;
use crate::broker::connection::Slot;
use crate::broker::errand::{Asker, CatalogError, Reply};
use crate::broker::interest::{Interest, Source, Wanted};
use crate::broker::mesh::Control;
use crate::broker::subscription::{SubscribeError, SubscriptionKey};
use crate::broker::takers::{Credit, Rota, TakerKey};
use crate::broker::window::Loan;
use crate::store::{BacklogKey, Queue};

#[derive(Debug)]
pub struct Consumer {
    pub queue: Arc<Queue>,
    /// It takes a message only when it asks for one, and counts as no consumer.
    pub is_fetcher: bool,
    pub is_exclusive: bool,
    /// A lower one gets messages only while no higher one has room.
    pub priority: i16,
}

impl QueueFlow {
    /// A consumer's place in line to be the single active one. As on RabbitMQ, only a quorum queue goes by priority.
    fn rank(&self, consumer: &Consumer, serial: u64) -> (Reverse<i16>, u64) {
        (Reverse(if self.settings.kind == QueueKind::Quorum { consumer.priority } else { 0 }), serial)
    }

    fn first_consumer(&self) -> Option<TakerKey> {
        self.consumers.values().next().copied()
    }
}

impl Broker {
    /// Starts a subscription, and an errand that says whether the owner took it. If so, call [`Broker::resume`];
    /// if not, unsubscribe.
    ///
    /// Without a `prefetch`, sending a message settles it. `pool` is a window that it shares with others.
    pub fn consume(
        &mut self,
        slot: Slot,
        label: &[u8],
        consumer: Consumer,
        prefetch: Option<u32>,
        pool: Option<u16>,
    ) -> Result<(), SubscribeError> {
        if self.connections[slot].weight >= self.tuning.limits.subscriptions {
            return Err(SubscribeError::TooMany(self.tuning.limits.subscriptions));
        }
        let (key, durable) = (self.vacant_subscription(), Some(consumer.queue.id));
        let source = Source::Queue(consumer, self.start_errand(slot));
        let (group, deaf_to, is_single_active, is_queue_only, lineage, snapshot, claimant) = Default::default();
        let interest = Interest {
            key,
            source,
            group,
            deaf_to,
            durable,
            is_single_active,
            is_queue_only,
            lineage,
            snapshot,
            claimant,
        };
        self.register(slot, label.into(), interest, prefetch);
        self.pause(slot, key, pool);
        Ok(())
    }

    /// The same for the queue messages of subjects. There is no errand: flush, and then resume.
    pub fn consume_subjects(
        &mut self,
        slot: Slot,
        label: &[u8],
        wanted: Wanted<'_>,
        pool: Option<u16>,
    ) -> Result<(), SubscribeError> {
        let key = self.vacant_subscription();
        self.subscribe(slot, label, Wanted { is_queue_only: true, ..wanted })?;
        // It may have been refused already, for an inbox that is another user's.
        if self.subscriptions.contains(key.index()) {
            self.pause(slot, key, pool);
        }
        Ok(())
    }

    fn pause(&mut self, slot: Slot, key: SubscriptionKey, pool: Option<u16>) {
        self.subscriptions[key.index()].is_paused = true;
        if let Some(pool) = pool {
            self.join_pool(slot, pool, key);
        }
    }

    /// Lets messages come from the end of the turn on. Unless the subscription has ended, gives its queue if it has one.
    pub fn resume(&mut self, slot: Slot, label: &[u8]) -> Option<Option<Arc<Queue>>> {
        let key = *self.connections[slot].subscriptions.get(label)?;
        self.subscriptions[key.index()].is_paused = false;
        self.list_window(key);
        Some(self.find_consumer(slot, label).map(|(_, queue)| queue))
    }

    fn find_consumer(&self, slot: Slot, label: &[u8]) -> Option<(SubscriptionKey, Arc<Queue>)> {
        let key = *self.connections[slot].subscriptions.get(label)?;
        let Source::Queue(consumer, _) = &self.subscriptions[key.index()].interest.source else { return None };
        Some((key, consumer.queue.clone()))
    }

    /// Starts an errand for one message, unless the subscription has ended. Says whether it did.
    ///
    /// It ends with [`Reply::Done`] once the message is in the outbox.
    pub fn fetch(&mut self, slot: Slot, label: &[u8]) -> bool {
        self.find_consumer(slot, label).map(|(key, queue)| self.inquire(slot, queue, Inquiry::Fetch(key))).is_some()
    }

    pub(in crate::broker) fn add_consumer(&mut self, asker: Asker, subscription: SubscriptionKey, consumer: &Consumer) {
        let Some(key) = self.visit_queue(Some(asker), &consumer.queue) else { return };
        let (now, flow) = (self.now, self.queue_flow(key));
        let (is_single, is_first) = (flow.settings.has_single_active_consumer, flow.consumers.is_empty());
        if !consumer.is_fetcher && (flow.has_exclusive_consumer || consumer.is_exclusive && (is_single || !is_first)) {
            return self.send_reply(Some(asker), Err(CatalogError::InExclusiveUse));
        }
        let taker = self.takers.add(asker.home, subscription, [None, None], consumer.priority);
        let (serial, flow) = (self.takers[taker].serial, self.queue_flow(key));
        if consumer.is_fetcher {
            flow.fetchers.insert(serial, taker);
        } else {
            flow.consumers.insert(flow.rank(consumer, serial), taker);
            flow.has_exclusive_consumer = consumer.is_exclusive;
            flow.touch(now);
            match flow.active {
                _ if !is_single => self.activate(key, taker),
                None => self.activate_first(key),
                Some(active) if flow.first_consumer() == Some(taker) => {
                    flow.is_handing_over = true;
                    self.takers.leave(active);
                    self.finish_handover(key);
                }
                Some(_) => {}
            }
        }
        self.send_reply(Some(asker), Ok(Reply::Done));
    }

    fn activate(&mut self, key: BacklogKey, taker: TakerKey) {
        // Its connection may be closing.
        if self.takers[taker].credit != Credit::Ended {
            self.takers.join(taker, Rota::Backlog(key));
        }
        // Asking now lets the first message find credit standing. One that was active before has asked already.
        if self.takers[taker].credit == Credit::None {
            self.ask(taker);
        }
    }

    /// Makes the first in line the single active consumer.
    fn activate_first(&mut self, key: BacklogKey) {
        let flow = self.queue_flow(key);
        (flow.active, flow.is_handing_over) = (flow.first_consumer(), false);
        if let Some(first) = flow.active {
            self.activate(key, first);
        }
        self.flows.wake(key);
    }

    /// Lets a consumer with a higher priority take over, once no earlier message can come back from the active one.
    #[inline]
    pub(super) fn finish_handover(&mut self, key: BacklogKey) {
        let flow = self.queue_flow(key);
        if flow.active.filter(|_| flow.is_handing_over).is_some_and(|active| self.takers[active].holdings.is_empty()) {
            self.activate_first(key);
        }
    }

    /// Call before the taker is removed.
    pub(in crate::broker) fn remove_consumer(&mut self, taker: TakerKey, consumer: &Consumer) {
        let Some(key) = self.store.durable(consumer.queue.id) else { return };
        let (now, is_serving, serial) = (self.now, self.is_serving(), self.takers[taker].serial);
        let flow = self.queue_flow(key);
        flow.fetchers.remove(&serial);
        if flow.consumers.remove(&flow.rank(consumer, serial)).is_none() {
            return;
        }
        flow.has_exclusive_consumer = false;
        flow.touch(now);
        // Consumers that leave because the broker stops will be back.
        if flow.consumers.is_empty() && flow.queue.is_auto_delete && is_serving {
            self.delete_queue(key, None, Reply::Done);
        } else if flow.active == Some(taker) {
            self.activate_first(key);
        } else {
            self.flows.wake(key);
        }
    }

    pub(super) fn on_fetch(&mut self, key: BacklogKey, asker: Option<Asker>, subscription: SubscriptionKey) {
        let taker = asker.and_then(|asker| self.takers.find(asker.home, subscription)).filter(|_| self.is_serving());
        let (waiting, now) = (self.store.backlogs[key.index()].waiting, self.now);
        // A turn's share may have left expired messages in line.
        if self.store.backlogs[key.index()].next_deadline().is_some_and(|at| at <= now) && self.is_serving() {
            return self.send_reply(asker, Ok(Reply::Stale));
        }
        match taker.filter(|&taker| waiting > 0 && self.takers[taker].credit != Credit::Ended) {
            Some(taker) => {
                self.tell(self.takers[taker].home, Control::Loan(subscription, Loan::Take { left: waiting - 1 }));
                self.assign_one(key, taker);
            }
            None => self.send_reply(asker, Ok(Reply::Empty)),
        }
    }
}
