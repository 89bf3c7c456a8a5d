//! Passes on what receivers say of the messages that they have had from backlogs, and keeps their windows up to date.

use std::mem;

use smallvec::SmallVec;

use super::connection::{PendingRequest, Phase, Slot};
use super::encoder::Notice;
use super::grants::{members_of, recall};
use super::output::Output;
use super::subscriptions::Home;
use super::window::Window;
use crate::catalog::Reply;
use crate::context::budget::STEP;
use crate::mesh::{CreditNews, ToPartition};
use crate::message::Disposition;
use crate::message::stored::MessageId;
use crate::placement::{ShardId, ShardSet};
use crate::routing::SubscriptionKey;

/// The owners that were told of something, and how many bytes each was sent.
pub type Told = SmallVec<[(ShardId, usize); 2]>;

impl Home<'_> {
    /// Settles some messages. A receiver may acknowledge or reject one that it had on an earlier connection.
    pub fn settle(
        &mut self,
        slot: Slot,
        label: &[u8],
        disposition: Disposition,
        ids: impl Iterator<Item = MessageId>,
    ) -> Told {
        let Some(key) = self.table[slot].subscribing.find(label) else {
            self.cx.budget.spend_on_input(8 * ids.count());
            return Told::new();
        };
        let subscription = &self.all[key];
        // An inbox that it has left may be another user's by now.
        let has_left_inbox =
            subscription.is_ending && subscription.registration.subscriber().is_some_and(|it| it.claimant.is_some());
        let with_strays = disposition.is_final() && !subscription.is_forbidden && !has_left_inbox;
        self.tell_owners(key, (disposition, with_strays), ids)
    }

    /// With `with_strays`, every owner hears of the messages that the window does not know.
    fn tell_owners(
        &mut self,
        key: SubscriptionKey,
        (disposition, with_strays): (Disposition, bool),
        ids: impl Iterator<Item = MessageId>,
    ) -> Told {
        let (subscription, mut strays) = (&mut self.all[key], Vec::new());
        let mut by_owner: SmallVec<[(ShardId, Vec<MessageId>); 2]> = SmallVec::new();
        let capacity = ids.size_hint().0.min(STEP);
        for id in ids {
            self.cx.budget.spend_on_matching(4);
            let find = |window: &mut Window| match disposition {
                Disposition::Working => window.owner_of(id),
                _ => window.settle(id),
            };
            let Some(owner) = subscription.window.as_deref_mut().and_then(find) else {
                strays.extend(with_strays.then_some(id));
                continue;
            };
            // A post is handled in one go, so it must stay small.
            if by_owner.iter().rfind(|(shard, _)| *shard == owner).is_none_or(|(_, ids)| ids.len() >= STEP) {
                by_owner.push((owner, Vec::with_capacity(capacity)));
            }
            by_owner.iter_mut().rfind(|(shard, _)| *shard == owner).into_iter().for_each(|(_, ids)| ids.push(id));
        }
        for chunk in strays.chunks(STEP) {
            by_owner.extend(subscription.registration.owners(&self.cx.placement).map(|owner| (owner, chunk.to_vec())));
        }
        let told = by_owner.iter().map(|(owner, ids)| (*owner, size_of_val(&ids[..]))).collect();
        for (owner, ids) in by_owner {
            self.cx.send(owner, ToPartition::Settle(subscription.registration.clone(), disposition, ids));
        }
        self.grants.list(self.table, subscription);
        self.forget_if_done(key);
        told
    }

    /// Takes back an output. If it `is_sent`, that settles the messages of subscriptions that do not settle their own.
    pub fn sent(&mut self, slot: Slot, output: Output, is_sent: bool) {
        for run in output.receipts.chunk_by(|a, b| a.0 == b.0).filter(|_| is_sent) {
            let (key, ids) = (run[0].0, run.iter().map(|&(_, id)| id));
            if self.all.slab.get(key.index()).is_some_and(|it| it.slot == slot && it.prefetch.limit.is_none()) {
                self.tell_owners(key, (Disposition::Ack, false), ids);
            }
        }
        self.table.sent(slot, output);
        if !self.table.outbox(slot).is_congested() {
            self.table[slot].subscribing.is_overfull = false;
            self.table[slot].subscribing.receipts.drain(..).for_each(|receipt| self.cx.mesh.send_receipt(receipt));
            for key in mem::take(&mut self.table[slot].subscribing.choked) {
                self.grants.list(self.table, &mut self.all[key]);
            }
        }
    }

    /// Returns all that a subscription has not settled, and takes no more for it. Gives the owners that were told.
    pub fn give_back(&mut self, slot: Slot, label: &[u8], disposition: Disposition) -> ShardSet {
        let Some(key) = self.table[slot].subscribing.find(label) else { return ShardSet::default() };
        let owners = self.abandon(key, disposition);
        self.forget_if_done(key);
        owners
    }

    pub(super) fn on_credit(&mut self, owner: ShardId, key: SubscriptionKey, news: CreditNews) {
        // An owner's answer to a recall, or its timeout, may cross the subscription's end.
        let Some(subscription) = self.all.slab.get_mut(key.index()).filter(|it| !it.is_abandoned) else { return };
        let slot = subscription.slot;
        if let (CreditNews::TimedOut(id), Some(_)) = (news, subscription.registration.queue()) {
            // A consumer that does not acknowledge cannot be late, and an acknowledgement may have crossed the news.
            let has_it = subscription.window.as_ref().is_some_and(|window| window.owner_of(id).is_some());
            if has_it && subscription.prefetch.limit.is_some() {
                self.table.report_timeout(slot, &subscription.label);
            }
            return;
        }
        subscription.window.get_or_insert_default().on_news(owner, news);
        match news {
            CreditNews::Return(_) => self.table.end_fetch(slot, key, || Reply::Stale),
            CreditNews::Fetched { left } if self.table[slot].phase == Phase::Open => {
                self.table[slot].request = PendingRequest::Fetching(key);
                self.table.notify_of(slot, &subscription.label, Notice::Left(left));
            }
            _ => {}
        }
        self.grants.list(self.table, subscription);
        self.forget_if_done(key);
    }

    /// Lets a paused subscription have messages from the end of the turn on. Says whether it has not ended.
    pub fn resume(&mut self, slot: Slot, label: &[u8]) -> bool {
        let Some(&key) = self.table[slot].subscribing.live.get(label) else { return false };
        self.all[key].prefetch.is_paused = false;
        self.grants.list(self.table, &mut self.all[key]);
        true
    }

    /// Sets how many messages the members of a shared window may have unsettled, either together or each.
    ///
    /// Gives the owners whose credit is recalled. The limit holds once they have answered a flush.
    pub fn set_prefetch(&mut self, slot: Slot, number: u16, limit: PrefetchLimit) -> ShardSet {
        if let PrefetchLimit::Together(limit) = limit {
            self.table[slot].subscribing.shared_windows.entry(number).or_default().limit = limit;
        }
        let mut owners = ShardSet::default();
        for key in members_of(self.all, self.table, slot, number) {
            let subscription = &mut self.all[key];
            if let PrefetchLimit::Each(limit) = limit {
                subscription.prefetch.limit = Some(limit);
            }
            self.cx.budget.spend_on_subscription(1);
            recall(subscription, self.cx);
            self.grants.list(self.table, subscription);
            owners.insert_all(&subscription.registration.owners(&self.cx.placement));
        }
        owners
    }
}

#[derive(Clone, Copy)]
pub enum PrefetchLimit {
    Together(Option<u32>),
    Each(u32),
}
