//! This component owns a shard's connections: their logins, outboxes, subscriptions, publish credit and prefetch.
//!
//! It knows no wire format, which is left to each protocol's [`Encoder`], and nothing of the log. It reaches the owners
//! of messages only by posts.

mod connection;
mod credit;
mod deliver;
mod disks;
mod encoder;
mod grants;
mod login;
mod losses;
mod meter;
mod options;
mod outbox;
mod output;
mod peers;
mod pressure;
mod publishers;
mod reorder;
mod review;
mod settle;
mod shared_credit;
mod stats;
mod subscription;
mod subscriptions;
mod table;
mod window;

pub use connection::{Awaited, Eviction, Slot, Wait};
pub use encoder::{Encoder, Notice};
use grants::Grants;
pub use login::{Login, PasswordCheck};
pub use losses::UnreportedLosses;
pub use options::{Prefetch, SubscribeError, SubscribeOptions, SubscriptionLimit};
pub use outbox::{Losses, Outbox};
pub use output::{Output, OutputPool};
pub use peers::Peers;
use pressure::Pressure;
pub use publishers::{CREDIT, Publishers};
use reorder::Reorder;
use review::Review;
pub use settle::PrefetchLimit;
pub use stats::{ConnectionState, SubscriptionRow};
pub use subscription::Subscriptions;
pub use subscriptions::Home;
pub use table::{LIGHT_BYTES, Table};

use crate::catalog::CatalogCache;
use crate::context::{Context, Counts, Role};
use crate::time::Time;

/// Each part keeps its own state private, and takes the table as an argument where it needs the connections.
pub struct Connections {
    pub table: Table,
    pub publishers: Publishers,
    pub subscriptions: Subscriptions,
    grants: Grants,
    reorder: Reorder,
    pub review: Review,
    pub pressure: Pressure,
    pub losses: UnreportedLosses,
}

impl Connections {
    pub fn new(cx: &Context, boot: u32) -> Self {
        let (mut table, (subscriptions, grants, review, pressure, losses)) = (Table::new(cx, boot), Default::default());
        let reorder = Reorder::new(cx.role != Role::Whole);
        let publishers = Publishers::new(cx, table.make_id());
        Self { table, publishers, subscriptions, grants, reorder, review, pressure, losses }
    }

    /// Gives the calls that start and end subscriptions, deliver to them and settle their messages.
    #[inline(always)]
    pub fn home<'a>(&'a mut self, cx: &'a mut Context) -> Home<'a> {
        let Self { subscriptions: all, grants, reorder, table, .. } = self;
        Home { all, grants, reorder, table, cx }
    }

    /// Gives the calls by which a cluster's home copes with peers that go.
    pub fn peers<'a>(&'a mut self, cx: &'a mut Context) -> Peers<'a> {
        let Self { subscriptions: all, grants, reorder, table, publishers, .. } = self;
        Peers { home: Home { all, grants, reorder, table, cx }, publishers }
    }

    /// Does a turn's share of checking the rights to subscriptions. Says whether all have been checked.
    pub fn review_subscriptions(&mut self, cx: &mut Context, catalog: &CatalogCache) -> bool {
        let Self { subscriptions: all, grants, reorder, table, review, .. } = self;
        review.work(&mut Home { all, grants, reorder, table, cx }, catalog);
        !review.is_under_way()
    }

    pub fn set_time(&self, now: Time) {
        self.table.meter.now.set(now);
    }

    pub fn has_work(&self) -> bool {
        let for_subscriptions =
            self.subscriptions.may_close_more() || self.grants.has_work() || self.reorder.has_work();
        for_subscriptions || self.table.has_work() || self.publishers.has_work() || self.review.is_under_way()
    }

    /// Keeps the outboxes within what the partition's caches and the subscriptions leave of the shard's memory.
    /// `index_bytes` only serves to tell that a burst is over.
    pub fn watch_memory(&mut self, cx: &Context, cached_bytes: usize, index_bytes: usize) {
        let (whole, subscribed) = (cx.memory_share(), self.subscriptions.bytes);
        let share = whole.saturating_sub(cached_bytes + subscribed).max(whole / 8);
        self.pressure.watch(&mut self.table, cx.now, share, subscribed + index_bytes);
    }

    /// What the connections count for against the memory budget.
    pub fn memory_bytes(&self) -> usize {
        self.table.meter.used() + self.subscriptions.bytes + self.publishers.shared.bytes_under_way()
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
