//! Inboxes, which are `_INBOX.<word>` and all beneath it.
//!
//! An inbox belongs to the user who listens on it, and no pattern with a wildcard in its first two words reaches it.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::address::{Address, Filter, Subject};
use crate::placement::ShardId;

/// Gives the word of the inbox that an address is in.
#[inline]
pub fn inbox_of(address: Address<'_>) -> Option<&[u8]> {
    let Address::Subject(subject) = address else { return None };
    subject.inbox()
}

/// Gives the word of the one inbox that a filter stays within.
pub fn inbox_in(filter: &Filter) -> Option<&[u8]> {
    let Filter::Subjects(pattern) = filter else { return None };
    Subject::trusted(pattern.literal_start().as_bytes()).inbox()
}

/// The user of each inbox that this shard owns, with the listeners that keep it that user's.
#[derive(Default)]
pub struct Claims(HashMap<Box<[u8]>, Claim>);

type Claim = (Arc<str>, HashSet<Listener>);

/// A subscription's home, and its key there.
type Listener = (ShardId, u32);

impl Claims {
    /// Says whether the inbox is this user's now.
    pub fn claim(&mut self, word: &[u8], user: &Arc<str>, listener: Listener) -> bool {
        let (holder, listeners) = self.0.entry(word.into()).or_insert_with(|| (user.clone(), HashSet::default()));
        holder == user && listeners.insert(listener)
    }

    /// Says whether the listener had a part in the claim.
    pub fn release(&mut self, word: &[u8], listener: Listener) -> bool {
        let had_part = self.0.get_mut(word).is_some_and(|(_, listeners)| listeners.remove(&listener));
        if had_part && self.0[word].1.is_empty() {
            self.0.remove(word);
        }
        had_part
    }
}
