//! Tells the owners of streams when the inboxes that they deliver to gain their first subscriber or lose their last.
//! Each inbox is watched on the shard that owns it.

use std::collections::BTreeMap;

use crate::address::{Filter, Subject};
use crate::catalog::stream::StreamId;
use crate::context::Context;
use crate::mesh::ToPartition;
use crate::mesh::stream::{DeliveryReceipt, Inbox, Recipient, ToStream, Watch};
use crate::message::ConnectionId;
use crate::placement::ShardId;
use crate::routing::Routing;

pub struct Watches {
    all: BTreeMap<(Inbox, Recipient), Watcher>,
    /// A cluster's new owner tells nothing until the homes have registered, since a pull ends if it has no subscriber.
    is_paused: bool,
}

struct Watcher {
    shard: ShardId,
    watch: Watch,
    /// What the watcher was last told.
    has_subscriber: Option<bool>,
}

impl Watcher {
    fn update(&mut self, cx: &mut Context, routing: &mut Routing, (inbox, recipient): &(Inbox, Recipient)) {
        let subject = Subject::trusted(inbox);
        let matched = routing.matches(subject.into());
        let has_subscriber = match &self.watch {
            Watch::Any => matched.has_receiver(ConnectionId::BROKER),
            Watch::Exact(group) => matched.has_exact(subject, group.as_deref()),
        };
        cx.budget.spend_on_stored(1);
        if self.has_subscriber.replace(has_subscriber) != Some(has_subscriber) {
            let post = Box::new(ToStream::Interest(*recipient, has_subscriber));
            cx.send(self.shard, ToPartition::Stream(recipient.stream, post));
        }
    }
}

impl Watches {
    pub fn new(is_paused: bool) -> Self {
        Self { all: BTreeMap::new(), is_paused }
    }

    /// Ends the pause in which a new owner waits for the homes' subscriptions.
    pub fn start(&mut self, cx: &mut Context, routing: &mut Routing) {
        self.is_paused = false;
        self.all.iter_mut().for_each(|(key, watcher)| watcher.update(cx, routing, key));
    }

    /// Drops the watches of an owner whose channel has ended.
    pub fn forget(&mut self, owner: ShardId) {
        self.all.retain(|_, watcher| watcher.shard != owner);
    }

    /// Has every watcher stop waiting for receipts, since the deliveries that went on to some home may be lost.
    pub fn reset_windows(&self, cx: &mut Context) {
        for (&(_, recipient), watcher) in &self.all {
            cx.mesh.send_receipt(DeliveryReceipt { owner: watcher.shard, recipient, bytes: u64::MAX });
        }
    }

    /// Starts a watch for the stream's owner `shard`, or with `None` ends it.
    pub fn set(
        &mut self,
        cx: &mut Context,
        routing: &mut Routing,
        shard: ShardId,
        (inbox, recipient, watch): (Inbox, Recipient, Option<Watch>),
    ) {
        let key = (inbox, recipient);
        let Some(watch) = watch else { return drop(self.all.remove(&key)) };
        let mut watcher = Watcher { shard, has_subscriber: None, watch };
        if !self.is_paused {
            watcher.update(cx, routing, &key);
        }
        self.all.insert(key, watcher);
    }

    /// Call it when a subscription with this filter has come or gone.
    pub fn review(&mut self, cx: &mut Context, routing: &mut Routing, filter: &Filter) {
        let (Filter::Subjects(pattern), false) = (filter, self.all.is_empty() || self.is_paused) else { return };
        let start = pattern.literal_start().as_bytes();
        let first = (start.into(), Recipient { stream: StreamId(0), consumer: 0, number: 0 });
        for (key, watcher) in self.all.range_mut(first..).take_while(|((inbox, _), _)| inbox.starts_with(start)) {
            watcher.update(cx, routing, key);
        }
    }
}
