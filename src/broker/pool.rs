//! A prefetch window that several subscriptions of one connection share, on top of their own.

use std::mem;

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::Broker;
use super::connection::Slot;
use super::subscription::SubscriptionKey;

#[derive(Default)]
pub struct Pool {
    limit: Option<u32>,
    members: IndexSet<SubscriptionKey, RandomState>,
    /// The member that is served first next time.
    turn: usize,
    is_listed: bool,
}

impl Broker {
    pub(super) fn join_pool(&mut self, slot: Slot, pool: u16, key: SubscriptionKey) {
        self.connections[slot].amqp().pools.entry(pool).or_default().members.insert(key);
        self.subscriptions[key.index()].pool = Some(pool);
    }

    pub(super) fn leave_pool(&mut self, slot: Slot, pool: u16, key: SubscriptionKey) {
        self.connections[slot].amqp().pools.entry(pool).and_modify(|it| _ = it.members.swap_remove(&key));
        self.list_pool(slot, pool);
    }

    /// Sets how many messages a pool's members may have unsettled together. A flush waits until that holds.
    pub fn limit_pool(&mut self, slot: Slot, pool: u16, limit: Option<u32>) {
        self.connections[slot].amqp().pools.entry(pool).or_default().limit = limit;
        self.members_of(slot, pool).into_iter().for_each(|key| self.renew_loans(slot, key));
    }

    /// The same for how many each of them may have.
    pub fn limit_members(&mut self, slot: Slot, pool: u16, prefetch: u32) {
        for key in self.members_of(slot, pool) {
            self.subscriptions[key.index()].prefetch = Some(prefetch);
            self.renew_loans(slot, key);
        }
    }

    /// Those that have not been abandoned. Later ones with this number have nothing to do with them.
    fn members_of(&mut self, slot: Slot, pool: u16) -> Vec<SubscriptionKey> {
        let members = self.connections[slot].amqp().pools.get(&pool).into_iter().flat_map(|it| &it.members);
        members.copied().filter(|key| !self.subscriptions[key.index()].is_abandoned).collect()
    }

    fn renew_loans(&mut self, slot: Slot, key: SubscriptionKey) {
        self.connections.budget.spend_on_subscription(1);
        self.recall(key);
        self.list_window(key);
        for owner in self.subscriptions[key.index()].interest.owners(&self.placement) {
            self.charge(slot, owner, 0);
        }
    }

    pub(super) fn is_pooled(&self, slot: Slot, pool: u16) -> bool {
        self.connections[slot].amqp.as_ref().and_then(|it| it.pools.get(&pool)?.limit).is_some()
    }

    /// Has [`Broker::lend`] look at a pool, if that has a limit.
    pub(super) fn list_pool(&mut self, slot: Slot, number: u16) {
        let pool = self.connections[slot].amqp().pools.get_mut(&number).filter(|pool| pool.limit.is_some());
        if pool.is_some_and(|pool| !mem::replace(&mut pool.is_listed, true)) {
            self.pools.push((self.connections[slot].id, number));
        }
    }

    pub(super) fn lend_pools(&mut self) {
        while let Some((id, number)) = self.pools.pop() {
            let Some(slot) = self.connections.find(id) else { continue };
            let mut members = self.members_of(slot, number);
            let Some(pool) = self.connections[slot].amqp().pools.get_mut(&number) else { continue };
            pool.is_listed = false;
            let (limit, first) = (pool.limit.unwrap_or(u32::MAX), pool.turn % members.len().max(1));
            members.rotate_left(first);
            self.connections.budget.spend_on_matching(members.len());

            let windows = || {
                members
                    .iter()
                    .enumerate()
                    .filter_map(|(at, &key)| Some((at, key, self.subscriptions[key.index()].window.as_ref()?)))
            };
            let mut room = windows().fold(limit, |room, (.., window)| room.saturating_sub(window.in_use()));
            let asking: Vec<_> =
                windows().filter(|(.., window)| window.is_asked()).map(|(at, key, _)| (at, key)).collect();
            let mut is_short = false;
            for (served, &(at, key)) in asking.iter().enumerate() {
                is_short |= room == 0;
                let lent = self.lend_window(key, room.div_ceil((asking.len() - served) as u32));
                room -= lent;
                if lent > 0 {
                    self.connections[slot].amqp().pools.entry(number).and_modify(|pool| pool.turn = first + at + 1);
                }
            }
            if is_short {
                members.into_iter().for_each(|key| self.recall(key));
            }
        }
    }
}
