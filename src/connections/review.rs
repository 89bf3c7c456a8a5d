//! Applies a change of users or virtual hosts to the connections that are open.
//!
//! A connection gets its new rights at once. Its subscriptions may be very many, so they are checked in steps.

use std::sync::Arc;

use super::connection::{Eviction, Phase};
use super::subscriptions::Home;
use super::table::Table;
use crate::access::User;
use crate::catalog::{CatalogCache, Forbidden};
use crate::mesh::{Registration, Source};
use crate::routing::SubscriptionKey;

#[derive(Default)]
pub struct Review {
    /// The index of the next subscription to look at, while a review is under way.
    next: Option<usize>,
}

impl Review {
    /// Gives the connections of some users their rights as they now are.
    pub fn start(&mut self, table: &mut Table, catalog: &CatalogCache, is_affected: impl Fn(&User) -> bool) {
        let is_due = |user: &User| !user.disabled && !user.name.is_empty() && is_affected(user);
        for slot in Vec::from_iter(table.slots().filter(|&slot| is_due(&table[slot].login.user))) {
            let login = &mut table[slot].login;
            let may_open = |user: &&Arc<User>| {
                login.virtual_host.as_ref().is_none_or(|host| catalog.has_host(host) && user.patterns(host).is_some())
            };
            if let Some(user) = catalog.users().current(&login.user).filter(may_open) {
                login.set_user(user.clone());
                (table[slot].subscribing.needs_review, self.next) = (true, Some(0));
            } else {
                login.set_user(Arc::new(User { name: login.user.name.clone(), disabled: true, ..User::default() }));
                table.evict(slot, Eviction::Revoked);
            }
        }
    }

    pub fn is_under_way(&self) -> bool {
        self.next.is_some()
    }

    pub fn work(&mut self, home: &mut Home<'_>, catalog: &CatalogCache) {
        while let Some(index) = self.next.filter(|_| !home.cx.is_busy()) {
            if index >= home.all.slab.capacity() {
                Vec::from_iter(home.table.slots())
                    .into_iter()
                    .for_each(|it| home.table[it].subscribing.needs_review = false);
                self.next = None;
                return;
            }
            let (key, mut effort) = (SubscriptionKey(index as u32), 2);
            if let Some(subscription) = home.all.slab.get(index)
                && let connection = &home.table[subscription.slot]
                && connection.subscribing.needs_review
                && connection.phase == Phase::Open
                && let Err(forbidden) = check(catalog, &connection.login.user, &subscription.registration, &mut effort)
            {
                home.cx.budget.spend_on_subscription(4);
                home.forbid(key, forbidden);
            }
            home.cx.budget.spend_on_matching(effort);
            self.next = Some(index + 1);
        }
    }
}

fn check(catalog: &CatalogCache, user: &User, it: &Registration, effort: &mut usize) -> Result<(), Box<Forbidden>> {
    *effort += 8;
    let queue = match &it.source {
        Source::Filter(from) => return catalog.users().check_read(user, &from.filter, it.durable.is_some(), effort),
        Source::Queue(consumer, _) => &consumer.queue.resource,
    };
    let may_read = queue.is_for_replies() || user.patterns(&queue.host).is_some_and(|it| it.read.matches(&*queue.name));
    if may_read { Ok(()) } else { Err(Forbidden::new(user, "read", &queue.name, "its rights have changed")) }
}
