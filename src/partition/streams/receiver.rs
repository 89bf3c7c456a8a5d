//! A receiver is a waiting pull, or the subject that a push consumer delivers to. It gathers its messages for one post,
//! and counts those that have not yet left their subscriber's outbox.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use super::answers::Answers;
use super::headers::Builder;
use crate::address::Subject;
use crate::context::Context;
use crate::mesh::ToShard;
use crate::mesh::stream::DeliveryReceipt;
use crate::mesh::stream::{Deliveries, Inbox, Pull, Recipient, Watch};
use crate::message::Draft;
use crate::placement::ShardId;
use crate::time::Time;

/// A receiver gets no more while this many of its bytes are under way, so a slow reader slows only itself.
const WINDOW: u64 = 512 * 1024;

pub struct Receiver {
    pub recipient: Recipient,
    pub inbox: Inbox,
    /// The user whose read list counts.
    pub user: Arc<str>,
    /// Its batch and its bytes are what is still to come.
    pub pull: Pull,
    pub has_had_any: bool,
    pub expires_at: Option<Time>,
    pub heartbeat_at: Option<Time>,
    /// Whether its inbox has a subscriber, once the inbox's owner has said so.
    pub has_subscriber: Option<bool>,
    /// The user of a push consumer may not write to its inbox, so only its own subscriptions there count.
    pub is_private: bool,
    watch: Option<Watch>,
    sent: u64,
    received: u64,
    gathered: Vec<u8>,
}

impl Receiver {
    pub fn new(recipient: Recipient, inbox: Inbox, user: Arc<str>, pull: Pull, now: Time) -> Self {
        // Both the time and the duration are rounded down to milliseconds. Clients race the expiry with a timeout of
        // their own, and nats-py mistakes an early one for an empty batch.
        let expires_at = pull.expires.map(|it| now + it + Duration::from_millis(2));
        let heartbeat_at = pull.heartbeat.map(|it| now + it);
        let (has_had_any, has_subscriber, is_private, watch, sent, received, gathered) = Default::default();
        Self {
            recipient,
            inbox,
            user,
            pull,
            has_had_any,
            expires_at,
            heartbeat_at,
            has_subscriber,
            is_private,
            watch,
            sent,
            received,
            gathered,
        }
    }

    #[inline]
    pub fn is_present(&self) -> bool {
        self.has_subscriber == Some(true)
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.is_present() && self.sent + (self.gathered.len() as u64) < self.received + WINDOW
    }

    /// Notes that the first `bytes` have left the outbox. It never counts more than it has sent.
    pub fn on_received(&mut self, bytes: u64) {
        self.received = self.received.max(bytes.min(self.sent));
    }

    /// Makes room for about this many more bytes at once, which saves copying what has gathered again and again.
    pub fn reserve(&mut self, bytes: usize) {
        self.gathered.reserve(bytes.min(WINDOW as usize / 2));
    }

    #[inline(always)]
    pub fn push(&mut self, draft: &Draft<'_>) {
        let start = self.gathered.len();
        self.gathered.extend_from_slice(&[0; 4]);
        let len = draft.encode(&mut self.gathered).as_bytes().len() as u32;
        self.gathered[start..start + 4].copy_from_slice(&len.to_le_bytes());
    }

    /// Adds an empty message with a status, which goes the same way as the others and so keeps its place among them.
    pub fn push_status(&mut self, status: &Builder, reply: Option<Subject<'_>>) {
        let inbox = self.inbox.clone();
        self.push(&Draft { headers: status.as_ref(), reply, ..Draft::new(Subject::trusted(&inbox), &[]) });
    }

    /// Sends what has gathered, after whatever its consumer has waiting for the log.
    pub fn flush(&mut self, cx: &mut Context, answers: &mut Answers) {
        if !self.gathered.is_empty() {
            // The window counts only the bytes in use, so little more may be under way.
            self.gathered.shrink_to(2 * self.gathered.len());
            self.sent += self.gathered.len() as u64;
            self.heartbeat_at = self.pull.heartbeat.map(|it| cx.now + it);
            let (inbox, bytes) = (self.inbox.clone(), mem::take(&mut self.gathered));
            let receipt = DeliveryReceipt { owner: cx.shard, recipient: self.recipient, bytes: self.sent };
            let deliveries = Deliveries { inbox, bytes, receipt, only_for: self.is_private.then(|| self.user.clone()) };
            let owner = self.inbox_owner(cx);
            answers.deliver(cx, owner, Arc::new(deliveries));
        }
    }

    /// Asks to hear whether its inbox has a subscriber, now and whenever that changes. Until then it gets nothing.
    pub fn watch(&mut self, cx: &mut Context, watch: Watch) {
        self.watch = Some(watch.clone());
        cx.send(self.inbox_owner(cx), ToShard::Watch(Box::new((self.inbox.clone(), self.recipient, Some(watch)))));
    }

    /// Watches its inbox anew if that is in the partition `owner`, which has forgotten the watch.
    pub fn watch_again(&mut self, cx: &mut Context, owner: ShardId) {
        if let Some(watch) = self.watch.clone().filter(|_| self.inbox_owner(cx) == owner) {
            self.has_subscriber = None;
            self.watch(cx, watch);
        }
    }

    /// Ends it, after a last status if there is one.
    pub fn end(mut self, cx: &mut Context, answers: &mut Answers, status: Option<Builder>) {
        status.iter().for_each(|status| self.push_status(status, None));
        self.flush(cx, answers);
        if self.watch.is_some() {
            cx.send(self.inbox_owner(cx), ToShard::Watch(Box::new((self.inbox, self.recipient, None))));
        }
    }

    /// Gives a status with what is left of the pull, so that its client can ask for that again.
    pub fn unfilled(&self, status: &str) -> Builder {
        let with_messages = Builder::status(status).with("Nats-Pending-Messages", self.pull.batch);
        with_messages.with("Nats-Pending-Bytes", self.pull.max_bytes.unwrap_or(0))
    }

    fn inbox_owner(&self, cx: &Context) -> ShardId {
        cx.placement.owner(Subject::trusted(&self.inbox).into())
    }
}
