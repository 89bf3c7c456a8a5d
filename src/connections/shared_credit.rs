//! The credit that all of a shard's publishers share. It covers their every message, also once they have closed.
//!
//! A single node has one *share* of it. A cluster's home has one for each partition, so that a partition which does not
//! answer holds up only the publishers that use it.

use std::collections::VecDeque;

use super::credit::Credit;
use crate::context::{Context, Role};
use crate::message::ConnectionId;
use crate::placement::{ShardId, ShardSet};

/// The bounds of a share's limit.
const LIMIT: (usize, usize) = (128 * 1024, 2 * 1024 * 1024);
/// How many of the publishers that wait for a share are woken in a turn.
const WAKE_AT_ONCE: usize = 32;

#[derive(Default)]
struct Share {
    credit: Credit,
    /// The publishers that wait for it, in the order of their turns.
    throttled: VecDeque<ConnectionId>,
}

/// A share is named by its partition. `None` names a single node's, and in a cluster all shares together.
pub struct SharedCredit {
    id: ConnectionId,
    /// The bytes that each share may have under way.
    pub limit: usize,
    whole: Share,
    by_owner: Vec<Share>,
    /// Half of what the partitions' shares had under way on average, at the end of the last turn. A publisher with nothing
    /// under way goes by this, which bounds the total however many of those overdraw a share by one message.
    half_average: usize,
}

impl SharedCredit {
    pub fn new(cx: &Context, id: ConnectionId) -> Self {
        let owners = if let Role::Home { .. } = cx.role { cx.placement.shard_count() } else { 0 };
        let by_owner = (0..owners).map(|_| Share::default()).collect();
        let mut shared = Self { id, limit: 0, whole: Share::default(), by_owner, half_average: 0 };
        shared.measure(cx);
        shared
    }

    /// The ID by which its flushes are answered.
    pub fn id(&self) -> ConnectionId {
        self.id
    }

    /// Whether each partition has a share of its own.
    #[inline(always)]
    pub fn is_split(&self) -> bool {
        !self.by_owner.is_empty()
    }

    #[inline(always)]
    pub fn used(&self, share: Option<ShardId>) -> usize {
        share.map_or(self.whole.credit.used() + self.half_average, |owner| self.by_owner[owner.index()].credit.used())
    }

    pub fn bytes_under_way(&self) -> usize {
        self.whole.credit.used() + self.by_owner.iter().map(|share| share.credit.used()).sum::<usize>()
    }

    #[inline(always)]
    fn share_of(&mut self, owner: ShardId) -> &mut Share {
        self.by_owner.get_mut(owner.index()).unwrap_or(&mut self.whole)
    }

    #[inline(always)]
    pub fn charge(&mut self, cx: &mut Context, owner: ShardId, bytes: usize) {
        let (id, limit) = (self.id, self.limit);
        let credit = &mut self.share_of(owner).credit;
        if credit.charge(owner, bytes, limit) {
            credit.flush(cx, id);
        }
    }

    pub fn on_flushed(&mut self, cx: &mut Context, owner: ShardId) {
        let (id, limit) = (self.id, self.limit);
        self.share_of(owner).credit.on_answer(cx, id, owner, &ShardSet::default(), limit);
    }

    /// Has [`SharedCredit::work`] wake a publisher once the share has room.
    pub fn throttle(&mut self, share: Option<ShardId>, id: ConnectionId, is_first: bool) {
        let throttled = &mut share.map_or(&mut self.whole, |owner| &mut self.by_owner[owner.index()]).throttled;
        if is_first { throttled.push_front(id) } else { throttled.push_back(id) }
    }

    /// Gives up what was under way to a partition whose channel has ended.
    pub fn forget(&mut self, cx: &Context, owner: ShardId) {
        self.by_owner[owner.index()].credit = Credit::default();
        self.measure(cx);
    }

    /// Flushes a cluster's shares, and has the partitions commit what they were sent. Says whether that is done.
    pub fn finish(&mut self, cx: &mut Context) -> bool {
        for Share { credit, .. } in &mut self.by_owner {
            credit.must_commit = true;
            credit.flush(cx, self.id);
        }
        self.by_owner.iter().all(|share| !share.credit.is_under_way())
    }

    fn measure(&mut self, cx: &Context) {
        let mut parts = 32;
        if self.is_split() {
            parts = parts.max(8 * self.by_owner.len());
            self.half_average = self.bytes_under_way() / (2 * self.by_owner.len());
        }
        self.limit = (cx.memory_share() / parts).clamp(LIMIT.0, LIMIT.1);
    }

    /// Gives some of the publishers that wait to `wake`, if there is room for them. Call it once a turn.
    pub fn work(&mut self, cx: &mut Context, mut wake: impl FnMut(ConnectionId)) {
        self.measure(cx);
        let by_owner = self.by_owner.iter_mut().map(|share| (0, share));
        for (extra, Share { credit, throttled }) in by_owner.chain([(self.half_average, &mut self.whole)]) {
            if credit.used() + extra < self.limit {
                throttled.drain(..WAKE_AT_ONCE.min(throttled.len())).for_each(&mut wake);
            } else {
                // A reload may have lowered the limit below what rests unflushed, and then no publish would start a flush.
                credit.flush(cx, self.id);
            }
        }
    }

    pub fn has_work(&self) -> bool {
        !self.whole.throttled.is_empty() && self.used(None) < self.limit
            || self.by_owner.iter().any(|share| !share.throttled.is_empty() && share.credit.used() < self.limit)
    }
}
