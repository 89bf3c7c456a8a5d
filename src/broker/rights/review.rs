//! A change of rights, and what it does to open connections.

use std::sync::Arc;

use super::Forbidden;
use crate::access::{Hint, Right, User};
use crate::address::Filter;
use crate::broker::Broker;
use crate::broker::connection::{Eviction, Slot};
use crate::broker::interest::Source;
use crate::broker::outbox::Notice;
use crate::broker::subscription::SubscriptionKey;

impl Broker {
    /// Adds, replaces or with `None` removes a user, or anonymous access.
    pub(in crate::broker) fn set_user(&mut self, name: &str, user: Option<Arc<User>>) {
        let (was_guarded, had_administrator) = (self.rights.guards_inboxes(), self.has_administrator());
        let count = |user: Option<&Arc<User>>| usize::from(user.is_some_and(|user| user.can_administer()));
        self.rights.administrators += count(user.as_ref());
        let old = match user {
            user if name == User::ANONYMOUS => std::mem::replace(&mut self.rights.anonymous, user),
            Some(user) => self.rights.users.insert(user.name.clone(), user),
            None => self.rights.users.remove(name),
        };
        self.rights.administrators -= count(old.as_ref());
        self.audiences.guards_inboxes = self.rights.guards_inboxes();
        self.review_collectors(name);
        self.review_connections(|user| *user.name == *name);
        if (was_guarded, had_administrator) != (self.rights.guards_inboxes(), self.has_administrator()) {
            self.review_collectors(User::GUEST);
            self.review_connections(|user| &*user.name == User::GUEST);
        }
    }

    /// Gives some users' connections their rights as they now are.
    pub(in crate::broker) fn review_connections(&mut self, is_affected: impl Fn(&User) -> bool) {
        let affected = self
            .connections
            .iter()
            .filter(|(_, it)| !it.login.user.disabled && !it.login.user.name.is_empty() && is_affected(&it.login.user));
        for slot in Vec::from_iter(affected.map(|(slot, _)| slot)) {
            let old = self.user(slot);
            let user = match &*old.name {
                _ if Arc::ptr_eq(old, &self.rights.guest) => Some(old).filter(|_| !self.has_administrator()),
                User::ANONYMOUS => self.rights.anonymous.as_ref(),
                name => self.find_user(name).filter(|user| !user.disabled),
            };
            let nobody = Arc::new(User { name: old.name.clone(), disabled: true, ..User::default() });
            let (user, is_welcome) = (user.unwrap_or(&nobody).clone(), user.is_some());
            let connection = &mut self.connections[slot];
            (connection.login.user, connection.login.hint) = (user, Hint::default());
            let host = connection.amqp.as_mut().and_then(|client| {
                client.writable.clear();
                client.host.take()
            });
            if is_welcome && host.is_none_or(|(name, _)| self.open_host(slot, &name).is_some()) {
                self.review_subscriptions(slot);
            } else {
                self.connections[slot].login.user = nobody;
                self.connections.condemn(slot, Eviction::Revoked);
            }
        }
    }

    fn review_subscriptions(&mut self, slot: Slot) {
        let connection = &self.connections[slot];
        let mut keys = Vec::from_iter(connection.subscriptions.values().chain(&connection.ending).copied());
        keys.sort_unstable_by_key(|key| key.0);
        for key in keys {
            let Some(interest) = self.subscriptions.get(key.index()).map(|it| it.interest.clone()) else { continue };
            let forbidden = match &interest.source {
                Source::Filter(filter, _) => self.check_read(slot, filter, interest.durable.is_some()).err(),
                Source::Queue(consumer, _) => {
                    let queue = &consumer.queue.resource;
                    let may_read = queue.is_for_replies() || self.has_right(slot, Right::Read, queue.name.as_bytes());
                    (!may_read)
                        .then(|| *Forbidden::new(self.user(slot), "read", &queue.name, "its rights have changed"))
                }
            };
            if let Some(forbidden) = forbidden {
                self.forbid(key, forbidden);
            }
        }
    }

    /// Ends a subscription to an inbox that its owner has found to be another user's.
    pub(in crate::broker) fn forbid_inbox(&mut self, slot: Slot, key: SubscriptionKey, filter: &Filter) {
        let forbidden = Forbidden::filter(self.user(slot), filter, "another user has that inbox; choose a random word");
        self.log_refusal(slot, &forbidden);
        self.forbid(key, forbidden);
    }

    /// What is on its way from other shards is not delivered either.
    fn forbid(&mut self, key: SubscriptionKey, forbidden: Forbidden) {
        let subscription = &mut self.subscriptions[key.index()];
        (subscription.max, subscription.is_forbidden) = (subscription.delivered, true);
        let group = subscription.interest.group.clone();
        self.end_with(key, Notice::Forbidden(Box::new(Forbidden { group, ..forbidden })));
    }
}
