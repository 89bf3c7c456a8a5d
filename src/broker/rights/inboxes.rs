//! Inboxes: `_INBOX.<word>` and all beneath it.
//!
//! One belongs to the user who listens on it, and no pattern with a wildcard in its first two words reaches it. Anyone
//! who is given a message may answer to its reply address there.

use std::hash::BuildHasher;
use std::mem;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::fast::RandomState;
use foldhash::{HashMap, HashSet};

use super::Login;
use crate::access::Hint;
use crate::address::{Address, Filter, Subject};
use crate::broker::meter::{Charge, Meter};
use crate::broker::placement::ShardId;
use crate::broker::subscription::SubscriptionKey;

/// A connection may answer at least so many of the last reply addresses that it was given, and at most twice as many.
const REMEMBERED: usize = 28_000;

/// The word of the inbox that an address is in.
#[inline]
pub fn inbox_of(address: Address<'_>) -> Option<&[u8]> {
    let Address::Subject(subject) = address else { return None };
    subject.inbox()
}

/// The word of the one inbox that a filter stays within.
pub fn inbox_in(filter: &Filter) -> Option<&[u8]> {
    let Filter::Subjects(pattern) = filter else { return None };
    Subject::trusted(pattern.literal_start().as_bytes()).inbox()
}

pub fn is_in_inboxes(filter: &Filter) -> bool {
    matches!(filter, Filter::Subjects(pattern) if pattern.as_str().split_once('.').is_some_and(|it| it.0 == Subject::INBOX))
}

/// A connection's own inboxes, and the reply addresses that it has been given.
pub struct Inboxes {
    /// With the count of its subscriptions there.
    own: HashMap<Box<[u8]>, usize>,
    /// Hashes: the newer, and the older.
    asked: [HashSet<u64>; 2],
    hasher: RandomState,
    memory: Charge,
}

impl Inboxes {
    pub fn owns(&self, word: &[u8]) -> bool {
        self.own.contains_key(word)
    }

    pub fn was_asked(&self, address: Address<'_>) -> bool {
        let hash = self.hasher.hash_one(address);
        self.asked.iter().any(|hashes| hashes.contains(&hash))
    }
}

impl Login {
    fn inboxes(&mut self, meter: &Rc<Meter>) -> &mut Inboxes {
        self.inboxes.get_or_insert_with(|| {
            let (own, asked, hasher) = Default::default();
            Box::new(Inboxes { own, asked, hasher, memory: meter.charge() })
        })
    }

    /// Counts a subscription to an inbox that has started, or one that has ended.
    pub fn count_listener(&mut self, word: &[u8], has_started: bool, meter: &Rc<Meter>) {
        let own = &mut self.inboxes(meter).own;
        let (word, count) = own.remove_entry(word).unwrap_or_else(|| (word.into(), 0));
        let count = if has_started { count + 1 } else { count - 1 };
        own.extend((count > 0).then_some((word, count)));
    }

    /// Lets the connection answer a message that it is given.
    pub fn note_reply(&mut self, reply: Subject<'_>, meter: &Rc<Meter>) {
        let reply = Address::from(reply);
        if inbox_of(reply).is_none() || self.user.write.allows(reply, &mut Hint::default()) {
            return;
        }
        let Inboxes { asked: [newer, older], hasher, memory, .. } = self.inboxes(meter);
        if newer.len() == REMEMBERED {
            mem::swap(newer, older);
            newer.clear();
        }
        newer.insert(hasher.hash_one(reply));
        memory.set(10 * (newer.capacity() + older.capacity()));
    }

    /// What it counts for against the memory budget.
    pub fn held_bytes(&self) -> usize {
        self.inboxes.as_ref().map_or(0, |inboxes| inboxes.memory.bytes())
    }
}

/// On an owner: whose each inbox is, and the subscriptions that keep it so.
#[derive(Default)]
pub struct Claims(HashMap<Box<[u8]>, Claim>);

struct Claim {
    user: Arc<str>,
    listeners: HashSet<(ShardId, SubscriptionKey)>,
}

impl Claims {
    /// Says whether the inbox is this user's now.
    pub fn claim(&mut self, word: &[u8], user: &Arc<str>, listener: (ShardId, SubscriptionKey)) -> bool {
        let claim =
            self.0.entry(word.into()).or_insert_with(|| Claim { user: user.clone(), listeners: HashSet::default() });
        claim.user == *user && claim.listeners.insert(listener)
    }

    /// Says whether the listener had a part in the claim.
    pub fn release(&mut self, word: &[u8], listener: (ShardId, SubscriptionKey)) -> bool {
        let had_part = self.0.get_mut(word).is_some_and(|claim| claim.listeners.remove(&listener));
        if had_part && self.0[word].listeners.is_empty() {
            self.0.remove(word);
        }
        had_part
    }
}
