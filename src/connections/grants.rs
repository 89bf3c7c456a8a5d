//! Grants the room in prefetch windows to the owners that ask for it. It does so once a turn, so that grants are few
//! and large.

use std::collections::VecDeque;
use std::mem;

use super::connection::{Phase, Slot};
use super::subscription::{Subscription, Subscriptions};
use super::table::Table;
use crate::context::Context;
use crate::context::budget::STEP;
use crate::mesh::ToPartition;
use crate::message::ConnectionId;
use crate::routing::SubscriptionKey;

/// The window of a subscription for which sending a message settles it.
const SENDING_WINDOW: u32 = 4096;

#[derive(Default)]
pub struct Grants {
    /// The windows and the shared windows that may have something to grant.
    windows: VecDeque<SubscriptionKey>,
    shared: VecDeque<(ConnectionId, u16)>,
    /// The connections whose outboxes messages from backlogs have filled beyond the limit.
    pub overfull: Vec<ConnectionId>,
}

impl Grants {
    /// Has [`Grants::work`] look at a subscription's window.
    pub fn list(&mut self, table: &mut Table, subscription: &mut Subscription) {
        let is_shared = subscription.prefetch.shared.is_some_and(|it| self.list_shared(table, subscription.slot, it));
        let window = subscription.window.as_mut().filter(|window| !is_shared && window.is_asked());
        if window.is_some_and(|window| !mem::replace(&mut window.is_listed, true)) {
            self.windows.push_back(subscription.registration.key);
        }
    }

    /// Has [`Grants::work`] look at a shared window if that has a limit, and says whether it has.
    pub fn list_shared(&mut self, table: &mut Table, slot: Slot, number: u16) -> bool {
        let connection = &mut table[slot];
        let shared = connection.subscribing.shared_windows.get_mut(&number).filter(|it| it.limit.is_some());
        shared
            .map(|it| self.shared.extend((!mem::replace(&mut it.is_listed, true)).then_some((connection.id, number))))
            .is_some()
    }

    pub fn has_work(&self) -> bool {
        !self.windows.is_empty() || !self.shared.is_empty() || !self.overfull.is_empty()
    }

    pub fn work(&mut self, all: &mut Subscriptions, table: &mut Table, cx: &mut Context) {
        for slot in self.overfull.drain(..).filter_map(|id| table.find(id)) {
            table[slot].subscribing.live.values().for_each(|&key| recall(&mut all[key], cx));
        }
        while !cx.is_busy()
            && let Some(key) = self.windows.pop_front()
        {
            let Some(subscription) = all.slab.get_mut(key.index()) else { continue };
            cx.budget.spend_on_stored(1);
            subscription.window.iter_mut().for_each(|window| window.is_listed = false);
            if !subscription.prefetch.shared.is_some_and(|it| self.list_shared(table, subscription.slot, it)) {
                grant(subscription, table, cx, u32::MAX);
            }
        }
        // These have a step of their own, so that the other windows cannot starve them.
        for (id, number) in self.shared.drain(..STEP.min(self.shared.len())) {
            table.find(id).into_iter().for_each(|slot| grant_shared(all, table, cx, slot, number));
        }
    }
}

/// Gives the members of a shared window. Abandoned ones are left out, since the number may have been used again.
pub fn members_of(all: &Subscriptions, table: &Table, slot: Slot, number: u16) -> Vec<SubscriptionKey> {
    let members = table[slot].subscribing.shared_windows.get(&number).into_iter().flat_map(|it| &it.members);
    members.copied().filter(|&key| !all[key].is_abandoned).collect()
}

pub fn recall(subscription: &mut Subscription, cx: &mut Context) {
    let owners = subscription.window.iter_mut().flat_map(|window| window.recall());
    owners.for_each(|owner| cx.send(owner, ToPartition::Recall(subscription.registration.key)));
}

/// Grants up to `most`, and says how much that came to.
fn grant(subscription: &mut Subscription, table: &mut Table, cx: &mut Context, most: u32) -> u32 {
    let (slot, key) = (subscription.slot, subscription.registration.key);
    let is_open = !subscription.prefetch.is_paused && !subscription.is_ending && table[slot].phase == Phase::Open;
    let Some(window) = subscription.window.as_mut().filter(|_| is_open) else { return 0 };
    let room = subscription.prefetch.limit.unwrap_or(SENDING_WINDOW).saturating_sub(window.unsettled() as u32);
    let due = u32::try_from(subscription.max.saturating_sub(subscription.delivered)).unwrap_or(u32::MAX);
    let is_congested = table.outbox(slot).is_congested();
    if is_congested {
        table[slot].subscribing.choked.insert(key);
    }
    let grants = window.share(room.min(due).saturating_sub(window.granted).min(most), is_congested);
    grants.iter().for_each(|&(owner, share)| cx.send(owner, ToPartition::Grant(key, share)));
    if window.is_asked() {
        recall(subscription, cx);
    }
    grants.iter().map(|(_, share)| share).sum()
}

fn grant_shared(all: &mut Subscriptions, table: &mut Table, cx: &mut Context, slot: Slot, number: u16) {
    let mut members = members_of(all, table, slot, number);
    let Some(shared) = table[slot].subscribing.shared_windows.get_mut(&number) else { return };
    shared.is_listed = false;
    let (limit, first) = (shared.limit.unwrap_or(u32::MAX), shared.turn % members.len().max(1));
    members.rotate_left(first);
    cx.budget.spend_on_matching(members.len());

    let windows = || members.iter().enumerate().filter_map(|(at, &key)| Some((at, all[key].window.as_ref()?)));
    let mut room = windows().fold(limit, |room, (_, window)| room.saturating_sub(window.in_use()));
    let asking = Vec::from_iter(windows().filter(|(_, window)| window.is_asked()).map(|(at, _)| at));
    let mut is_short = false;
    for (served, &at) in asking.iter().enumerate() {
        is_short |= room == 0;
        let granted = grant(&mut all[members[at]], table, cx, room.div_ceil((asking.len() - served) as u32));
        room -= granted;
        if granted > 0 {
            table[slot].subscribing.shared_windows.entry(number).and_modify(|it| it.turn = first + at + 1);
        }
    }
    if is_short {
        members.into_iter().for_each(|key| recall(&mut all[key], cx));
    }
}
