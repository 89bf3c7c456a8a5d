//! A subscription's prefetch window, which its home shard holds and lends to the owners that have messages waiting.
//!
//! ```text
//! owner ── Ask ──► home      when it has no credit left
//!       ◄─ Lend ──           a share of the room; or none for now, so that another taker gets the turn
//!       ◄─ Recall ─          another owner asks, and there is no room
//!       ── Return ─►         what it has not used
//! ```

use std::collections::VecDeque;
use std::mem;

use foldhash::HashMap;

use super::amqp::bridge;
use super::connection::{Connections, Slot};
use super::errand::{Errand, Reply};
use super::mesh::Control;
use super::outbox::Notice;
use super::placement::{ShardId, ShardSet};
use super::subscription::{Subscription, SubscriptionKey};
use super::verdict::Verdicts;
use super::{Broker, Wait};
use crate::message::Parcel;
use crate::message::Verdict;
use crate::store::MessageId;

/// The window of a subscription for which sending a message settles it.
const SENDING_WINDOW: u32 = 4096;

#[derive(Clone, Copy, Debug)]
pub enum Loan {
    Ask {
        unused: u32,
    },
    Lend(u32),
    Recall,
    Return(u32),
    /// From an owner: this message has timed out, and no longer counts.
    Revoke(MessageId),
    /// From an owner: a message that was fetched is coming, as if on credit, and leaves so many waiting.
    Take {
        left: u64,
    },
}

/// What comes with a message from a backlog.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub id: MessageId,
    /// With this one.
    pub deliveries: u32,
}

#[derive(Default)]
pub struct Window {
    /// With each one's owner.
    unsettled: HashMap<MessageId, ShardId>,
    /// Credit that has not come back, as a message or unused.
    lent: u32,
    asking: VecDeque<ShardId>,
    /// Those among them that know that there is no room.
    turned_down: ShardSet,
    /// The owners that may have credit left, and those that have been asked for it.
    holding: ShardSet,
    recalled: ShardSet,
    is_listed: bool,
}

impl Window {
    pub fn is_settled(&self) -> bool {
        self.unsettled.is_empty()
    }

    pub fn unsettled(&self) -> usize {
        self.unsettled.len()
    }

    /// Forgets all credit, once every owner has let go of the subscription.
    pub fn close(&mut self) {
        *self = Self { unsettled: mem::take(&mut self.unsettled), ..Self::default() };
    }

    /// What counts against its prefetch.
    pub fn in_use(&self) -> u32 {
        self.unsettled.len() as u32 + self.lent
    }

    pub fn is_asked(&self) -> bool {
        !self.asking.is_empty()
    }

    /// Shares `room` among the owners that ask. Gives each answer; 0 means that there is none for now.
    fn share(&mut self, mut room: u32, is_congested: bool) -> Vec<(ShardId, u32)> {
        let mut loans = Vec::new();
        while room > 0
            && !is_congested
            && let Some(owner) = self.asking.pop_front()
        {
            let share = room.div_ceil(self.asking.len() as u32 + 1);
            (room, self.lent) = (room - share, self.lent + share);
            self.turned_down.remove(owner);
            self.holding.insert(owner);
            loans.push((owner, share));
        }
        // While credit may come back, those that ask keep their turn.
        if is_congested || self.holding.is_empty() && self.recalled.is_empty() {
            loans.extend(
                self.asking.iter().filter(|&&owner| !self.turned_down.contains(owner)).map(|&owner| (owner, 0)),
            );
            self.turned_down = self.asking.iter().copied().collect();
        }
        loans
    }
}

/// Puts a message from a backlog in its subscription's outbox. If this says no, call [`Broker::hand_back`].
#[inline]
pub fn receive(
    key: SubscriptionKey,
    subscription: &mut Subscription,
    owner: ShardId,
    receipt: Receipt,
    parcel: &Parcel<'_>,
    connections: &mut Connections,
) -> bool {
    // A subscription without a window has been abandoned, and its owners take all back by themselves.
    let (Some(slot), Some(window)) = (subscription.connection, &mut subscription.window) else { return true };
    window.lent -= 1;
    if subscription.delivered >= subscription.max {
        return false;
    }
    window.unsettled.insert(receipt.id, owner);
    subscription.count_delivery(key, connections);
    connections.budget.spend_on_output(parcel.size());
    let is_amqp = subscription.interest.filter().is_none();
    connections.note_reply(slot, if is_amqp { bridge::reply_of(parcel.message) } else { parcel.message.reply() });
    let settles_on_sending = subscription.prefetch.is_none().then_some(key);
    let outbox = connections.outbox(slot);
    outbox.deliver_kept(&subscription.label, parcel, receipt, settles_on_sending);
    if outbox.is_overfull() && !mem::replace(&mut connections[slot].is_overfull, true) {
        connections.overfull.push(slot);
    }
    connections.end_fetch(slot, key, Reply::Done);
    true
}

impl Broker {
    /// Passes on what a receiver says of some of its messages. A flush then waits until that is committed.
    ///
    /// It may acknowledge or reject a message that it had on an earlier connection.
    pub fn settle(
        &mut self,
        slot: Slot,
        label: &[u8],
        verdict: Verdict,
        ids: impl Iterator<Item = MessageId>,
    ) -> Result<(), Wait> {
        self.admit(slot).map(|()| self.settle_admitted(slot, label, verdict, ids))
    }

    /// The same, after [`Broker::admit`].
    pub fn settle_admitted(
        &mut self,
        slot: Slot,
        label: &[u8],
        verdict: Verdict,
        ids: impl Iterator<Item = MessageId>,
    ) {
        let connection = &self.connections[slot];
        let Some(&key) = connection.subscriptions.get(label).or_else(|| connection.settling.get(label)) else {
            return self.count_input(8 * ids.count());
        };
        let subscription = &self.subscriptions[key.index()];
        // An inbox that it has left may be another user's by now.
        let has_lost_right =
            subscription.is_forbidden || subscription.interest.claimant.is_some() && connection.ending.contains(&key);
        for (owner, bytes) in self.pass_on(key, verdict, ids, verdict.is_final() && !has_lost_right) {
            self.charge_for_verdicts(slot, owner, bytes);
        }
    }

    /// Settles the messages that a socket has taken, of subscriptions that do not settle them themselves.
    pub(super) fn settle_sent(&mut self, slot: Slot, sent: &[(SubscriptionKey, MessageId)]) {
        for run in sent.chunk_by(|a, b| a.0 == b.0) {
            let key = run[0].0;
            if self
                .subscriptions
                .get(key.index())
                .is_some_and(|it| it.connection == Some(slot) && it.prefetch.is_none())
            {
                self.pass_on(key, Verdict::Ack, run.iter().map(|&(_, id)| id), false);
            }
        }
    }

    /// Gives the owners that were told, and how many bytes each.
    fn pass_on(
        &mut self,
        key: SubscriptionKey,
        verdict: Verdict,
        ids: impl Iterator<Item = MessageId>,
        with_strays: bool,
    ) -> Vec<(ShardId, usize)> {
        let subscription = &mut self.subscriptions[key.index()];
        let (interest, mut strays) = (subscription.interest.clone(), Vec::new());
        let mut by_owner: Vec<(ShardId, Vec<MessageId>)> = Vec::new();
        for id in ids {
            self.connections.budget.spend_on_matching(4);
            let Some(owner) = subscription.window.as_mut().and_then(|window| window.unsettled.remove(&id)) else {
                strays.extend(with_strays.then_some(id));
                continue;
            };
            match by_owner.iter_mut().find(|(shard, _)| *shard == owner) {
                Some((_, ids)) => ids.push(id),
                None => by_owner.push((owner, vec![id])),
            }
        }
        if !strays.is_empty() {
            by_owner.extend(interest.owners(&self.placement).map(|owner| (owner, strays.clone())));
        }
        let told = by_owner.iter().map(|(owner, ids)| (*owner, size_of_val(&ids[..]))).collect();
        for (owner, ids) in by_owner {
            self.tell(owner, Control::Verdicts(Verdicts { interest: interest.clone(), verdict, ids }));
        }
        self.list_window(key);
        self.free_if_done(key);
        told
    }

    /// Returns a message that came when its subscription had had its maximum.
    pub(super) fn hand_back(&mut self, key: SubscriptionKey, owner: ShardId, id: MessageId) {
        let interest = self.subscriptions[key.index()].interest.clone();
        self.tell(owner, Control::Verdicts(Verdicts { interest, verdict: Verdict::Unseen, ids: vec![id] }));
    }

    /// Has the owners take back all that a subscription has not settled. Gives those that were told.
    pub(super) fn abandon(&mut self, key: SubscriptionKey, verdict: Verdict) -> ShardSet {
        let subscription = &mut self.subscriptions[key.index()];
        subscription.is_abandoned = true;
        // A fetched message may be on its way before there is a window.
        let may_have_any = subscription.window.take().is_some() || subscription.interest.filter().is_none();
        let owners = if may_have_any { subscription.interest.owners(&self.placement) } else { ShardSet::default() };
        owners.clone().for_each(|owner| self.tell(owner, Control::Abandon(key, verdict)));
        self.list_window(key);
        owners
    }

    pub(super) fn on_loan(&mut self, from: ShardId, key: SubscriptionKey, loan: Loan) {
        match loan {
            Loan::Lend(messages) => return self.on_lend(from, key, messages),
            Loan::Recall => return self.takers.recalled.push((from, key)),
            _ => {}
        }
        // An owner's answer to a recall, or its timeout, may cross the subscription's end.
        let Some(subscription) = self.subscriptions.get_mut(key.index()).filter(|it| !it.is_abandoned) else { return };
        let window = subscription.window.get_or_insert_default();
        match loan {
            Loan::Ask { unused } => {
                window.lent -= unused;
                window.asking.push_back(from);
                window.holding.remove(from);
                window.recalled.remove(from);
            }
            Loan::Return(unused) => {
                window.lent -= unused;
                window.recalled.remove(from);
                subscription
                    .connection
                    .into_iter()
                    .for_each(|slot| self.connections.end_fetch(slot, key, Reply::Stale));
            }
            Loan::Take { left } => {
                window.lent += 1;
                if let Some(slot) = subscription.connection {
                    self.connections[slot].errand = Errand::Fetching(key);
                    self.connections.outbox(slot).notify(&subscription.label, Notice::Left(left));
                }
            }
            Loan::Revoke(id) if window.unsettled.get(&id) == Some(&from) => _ = window.unsettled.remove(&id),
            _ => {}
        }
        self.list_window(key);
        self.free_if_done(key);
    }

    /// Has [`Broker::lend`] look at a window.
    pub(super) fn list_window(&mut self, key: SubscriptionKey) {
        let Some(subscription) = self.subscriptions.get(key.index()) else { return };
        if let Some((slot, pool)) = subscription.connection.zip(subscription.pool)
            && self.is_pooled(slot, pool)
        {
            return self.list_pool(slot, pool);
        }
        let window = self.subscriptions[key.index()].window.as_mut();
        if window.is_some_and(|window| !window.asking.is_empty() && !mem::replace(&mut window.is_listed, true)) {
            self.windows.push(key);
        }
    }

    /// Answers the owners that ask. It is done once a turn, so that loans are few and large.
    pub(super) fn lend(&mut self) {
        while let Some(slot) = self.connections.overfull.pop() {
            let keys = self.connections.get(slot).map(|it| Vec::from_iter(it.subscriptions.values().copied()));
            keys.into_iter().flatten().for_each(|key| self.recall(key));
        }
        while let Some(key) = self.windows.pop() {
            let Some(subscription) = self.subscriptions.get_mut(key.index()) else { continue };
            subscription.window.iter_mut().for_each(|window| window.is_listed = false);
            match subscription.connection.zip(subscription.pool) {
                Some((slot, pool)) if self.is_pooled(slot, pool) => self.list_pool(slot, pool),
                _ => _ = self.lend_window(key, u32::MAX),
            }
        }
        self.lend_pools();
    }

    /// Lends up to `most`, and says how much.
    pub(super) fn lend_window(&mut self, key: SubscriptionKey, most: u32) -> u32 {
        let subscription = &mut self.subscriptions[key.index()];
        let (Some(slot), Some(window)) = (subscription.connection, &mut subscription.window) else { return 0 };
        if subscription.is_paused || self.connections[slot].ending.contains(&key) {
            return 0;
        }
        let room = subscription.prefetch.unwrap_or(SENDING_WINDOW).saturating_sub(window.unsettled.len() as u32);
        let due = u32::try_from(subscription.max.saturating_sub(subscription.delivered)).unwrap_or(u32::MAX);
        let is_congested = self.connections.peek_outbox(slot).is_congested();
        if is_congested {
            self.connections[slot].choked.insert(key);
        }
        let loans = window.share(room.min(due).saturating_sub(window.lent).min(most), is_congested);
        let is_wanted = window.is_asked();
        for &(owner, share) in &loans {
            self.tell(owner, Control::Loan(key, Loan::Lend(share)));
        }
        if is_wanted {
            self.recall(key);
        }
        loans.iter().map(|(_, share)| share).sum()
    }

    pub(super) fn recall(&mut self, key: SubscriptionKey) {
        let Some(window) = &mut self.subscriptions[key.index()].window else { return };
        window.recalled.insert_all(&window.holding);
        for owner in mem::take(&mut window.holding) {
            self.tell(owner, Control::Loan(key, Loan::Recall));
        }
    }

    /// Lets a connection's windows be lent again, once its outbox has drained.
    pub(super) fn unchoke(&mut self, slot: Slot) {
        if !self.connections.peek_outbox(slot).is_congested() {
            self.connections[slot].is_overfull = false;
            mem::take(&mut self.connections[slot].choked).into_iter().for_each(|key| self.list_window(key));
        }
    }
}
