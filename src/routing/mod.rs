//! Routing finds the subscriptions that want a message. It owns the matcher, the interest in each filter, the groups
//! and the claims to inboxes.
//!
//! It only answers questions: delivering is left to `connections`, and storing to `partition`.

mod filter_map;
mod inbox;
mod interest;
pub mod matcher;
mod requests;
mod subscriber;

pub use filter_map::FilterMap;
use inbox::Claims;
pub use inbox::{inbox_in, inbox_of};
use interest::{Interest, NoEcho};
pub use interest::{Matched, Member};
use matcher::FilterId;
pub use requests::{RequestTag, Requests};
pub use subscriber::{Subscriber, SubscriptionKey, Takes, weight};

use crate::address::{Address, Filter};
use crate::placement::ShardId;

#[derive(Default)]
pub struct Routing {
    interests: FilterMap<Interest>,
    no_echo: NoEcho,
    claims: Claims,
    tails: usize,
    /// Inboxes are subjects like any other for as long as all clients are one user.
    pub guards_inboxes: bool,
    /// The filters of the last private address, which is kept to save an allocation.
    inbox_filters: Vec<FilterId>,
}

/// A subscription that has been registered with its owner.
pub struct Registered {
    pub filter: FilterId,
    /// No other subscription with this filter takes the same queue messages.
    pub is_first: bool,
}

impl Routing {
    #[inline(always)]
    pub fn matches(&mut self, address: Address<'_>) -> Matched<'_> {
        let (is_private, (mut ids, all)) = (self.is_private(address), self.interests.find(&address));
        if is_private {
            self.inbox_filters.clear();
            self.inbox_filters.extend(ids.iter().filter(|&&id| all[id].is_inbox));
            ids = &self.inbox_filters;
        }
        Matched { ids, all, no_echo: &self.no_echo }
    }

    /// Whether a subscription with this filter gets the messages to an address.
    #[inline]
    pub fn reaches(&self, filter: &Filter, address: Address<'_>) -> bool {
        filter.matches(address) && (!self.is_private(address) || inbox_in(filter).is_some())
    }

    /// Whether only filters that name the address's inbox match it.
    #[inline]
    pub fn is_private(&self, address: Address<'_>) -> bool {
        self.guards_inboxes && inbox_of(address).is_some()
    }

    #[inline]
    pub fn has_tails_for(&mut self, address: Address<'_>) -> bool {
        self.tails > 0 && self.matches(address).count(Takes::Copies) > 0
    }

    /// Gives the steps of matching since the last call, for the turn's budget.
    #[inline]
    pub fn take_effort(&mut self) -> usize {
        self.interests.take_effort()
    }

    /// Adds a listener on its home shard, and gives its place among the filter's listeners.
    pub fn add_listener(&mut self, filter: &Filter, key: SubscriptionKey) -> usize {
        self.interests.change(filter, |interest, _| {
            interest.is_inbox = inbox_in(filter).is_some();
            interest.listeners.push(key);
            interest.listeners.len() - 1
        })
    }

    /// Removes the listener at `place`, and gives the one that has moved there.
    pub fn remove_listener(&mut self, filter: &Filter, place: usize) -> Option<SubscriptionKey> {
        self.interests.change(filter, |interest, _| {
            interest.listeners.swap_remove(place);
            interest.listeners.get(place).copied()
        })
    }

    /// Adds a subscription on one of its owners. Gives `None` if it listens on another user's inbox.
    pub fn register(&mut self, home: ShardId, key: SubscriptionKey, subscriber: &Subscriber) -> Option<Registered> {
        let may_listen = subscriber.claim().is_none_or(|(word, user)| self.claims.claim(word, user, (home, key.0)));
        may_listen.then(|| self.count(home, key, subscriber, 1))
    }

    /// Undoes [`Routing::register`], whatever that gave.
    pub fn unregister(&mut self, home: ShardId, key: SubscriptionKey, subscriber: &Subscriber) {
        if subscriber.claim().is_none_or(|(word, _)| self.claims.release(word, (home, key.0))) {
            self.count(home, key, subscriber, -1);
        }
    }

    fn count(&mut self, home: ShardId, key: SubscriptionKey, subscriber: &Subscriber, change: i32) -> Registered {
        let (filter, is_first) = self.interests.change(&subscriber.filter, |interest, filter| {
            interest.is_inbox = inbox_in(&subscriber.filter).is_some();
            interest.count(home, key, subscriber, change);
            (filter, interest.counts[subscriber.takes as usize] == 1)
        });
        if subscriber.is_tail() {
            self.tails = self.tails.wrapping_add_signed(change as isize);
        } else if let Some(connection) = subscriber.no_echo.filter(|_| subscriber.is_listener) {
            let count = self.no_echo.remove(&(filter, connection)).unwrap_or(0).wrapping_add_signed(change);
            self.no_echo.extend((count > 0).then_some(((filter, connection), count)));
        }
        Registered { filter, is_first }
    }

    pub fn is_empty(&self) -> bool {
        self.interests.is_empty() && self.no_echo.is_empty()
    }
}
