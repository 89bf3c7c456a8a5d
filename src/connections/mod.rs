//! This component owns a shard's connections: their logins, outboxes, subscriptions, publish credit and prefetch.
//!
//! It knows no wire format, which is left to each protocol's [`Encoder`], and nothing of the log. It reaches the owners
//! of messages only by posts.

mod connection;
mod credit;
mod deliver;
mod encoder;
mod grants;
mod login;
mod losses;
mod meter;
mod options;
mod outbox;
mod output;
mod pressure;
mod publishers;
mod reorder;
mod review;
mod settle;
mod stats;
mod subscription;
mod subscriptions;
mod table;
mod window;

use connection::Phase;
pub use connection::{Eviction, Slot, Wait};
pub use encoder::{Encoder, Notice};
pub use login::{Login, PasswordCheck};
pub use losses::UnreportedLosses;
pub use options::{Prefetch, SubscribeError, SubscribeOptions, SubscriptionLimit};
pub use outbox::{Losses, Outbox};
pub use output::{Output, OutputPool};
use pressure::Pressure;
pub use publishers::{CREDIT, Publishers};
use review::Review;
pub use settle::PrefetchLimit;
pub use stats::{ConnectionState, SubscriptionRow};
pub use subscriptions::Subscriptions;
pub use table::Table;

use crate::context::{Context, Counts};
use crate::mesh::ToSubscriptions;
use crate::placement::ShardId;
use crate::routing::Routing;
use crate::time::Time;

/// Each part keeps its own state private, and takes the table as an argument where it needs the connections.
pub struct Connections {
    pub table: Table,
    pub publishers: Publishers,
    pub subscriptions: Subscriptions,
    pub review: Review,
    pub pressure: Pressure,
    pub losses: UnreportedLosses,
}

impl Connections {
    pub fn new(cx: &Context, boot: u32) -> Self {
        let (mut table, (subscriptions, review, pressure, losses)) = (Table::new(cx, boot), Default::default());
        Self { publishers: Publishers::new(cx, table.make_id()), table, subscriptions, review, pressure, losses }
    }

    /// Forgets a closed connection whose socket is gone. What it has published is still delivered.
    pub fn remove(&mut self, slot: Slot) {
        self.table.remove(slot);
    }

    pub fn on_post(&mut self, cx: &mut Context, routing: &mut Routing, from: ShardId, post: ToSubscriptions) {
        let Self { table, subscriptions, .. } = self;
        match post {
            ToSubscriptions::Registered(key) => {
                subscriptions.set_owner(key, from, !subscriptions.all[key].is_barred);
                subscriptions.on_start(table, cx, key, Vec::new(), true);
            }
            ToSubscriptions::Barred(key) => {
                subscriptions.all[key].is_barred = true;
                subscriptions.on_start(table, cx, key, Vec::new(), true);
            }
            ToSubscriptions::LastValues(key, values, is_last) => {
                subscriptions.on_start(table, cx, key, values, is_last)
            }
            ToSubscriptions::Unregistered(key) => {
                cx.budget.spend_on_subscription(1);
                subscriptions.on_unregistered(table, routing, from, key);
            }
            ToSubscriptions::UsedUp(key) => subscriptions.end(table, cx, key, None),
            ToSubscriptions::Deleted(key) => subscriptions.end(table, cx, key, Some(Notice::Deleted)),
            ToSubscriptions::Discarded(key, count) => {
                let subscription = &subscriptions.all[key];
                if matches!(table[subscription.slot].phase, Phase::Open | Phase::Evicted) {
                    table.fill(subscription.slot).report_discarded(&subscription.label, count);
                }
            }
            ToSubscriptions::Credit(key, news) => subscriptions.on_credit(table, from, key, news),
            ToSubscriptions::Release(id, through) => subscriptions.reorder.release(id, from, through),
            ToSubscriptions::NoResponders(request) => {
                subscriptions.notify_inbox(table, routing, &request.view(), Notice::NoResponders(request.clone()));
            }
            ToSubscriptions::Reply(ack) => {
                subscriptions.notify_inbox(table, routing, &ack.message.clone().view(), Notice::Acked(ack));
            }
        }
    }

    pub fn set_time(&self, now: Time) {
        self.table.meter.now.set(now);
    }

    pub fn has_work(&self) -> bool {
        self.table.has_work()
            || self.publishers.has_work()
            || self.subscriptions.has_work()
            || self.review.is_under_way()
    }

    /// Keeps the outboxes within what the partition's caches and the subscriptions leave of the shard's memory.
    pub fn watch_memory(&mut self, cx: &Context, cached_bytes: usize, stored_messages: usize) {
        let share =
            cx.memory_share().saturating_sub(cached_bytes + self.subscriptions.bytes).max(cx.memory_share() / 8);
        self.pressure.watch(&mut self.table, cx.now, share, self.subscriptions.bytes, stored_messages);
    }

    /// What the connections count for against the memory budget.
    pub fn memory_bytes(&self) -> usize {
        self.table.meter.used() + self.subscriptions.bytes + self.publishers.bytes_under_way()
    }

    /// How many connections have messages waiting in their outboxes.
    pub fn congested(&self) -> usize {
        self.table.meter.queues.get()
    }

    /// Gives what the outboxes have counted.
    pub fn counts(&self) -> Counts {
        self.table.meter.counters.read()
    }
}
