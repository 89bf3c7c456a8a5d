//! A subscription's prefetch window, which its home holds and grants to the owners that have messages waiting.
//!
//! ```text
//! owner ── Request ──► home    when it has no credit left
//!       ◄── Grant ───          a share of the room, or none for now, so that another consumer gets the turn
//!       ◄── Recall ──          another owner asks, and there is no room
//!       ── Return ───►         what it has not used
//! ```

use std::collections::VecDeque;
use std::mem;

use foldhash::fast::RandomState;
use indexmap::IndexSet;
use smallvec::SmallVec;

use crate::mesh::CreditNews;
use crate::message::IdMap;
use crate::message::stored::MessageId;
use crate::placement::{ShardId, ShardSet};
use crate::routing::SubscriptionKey;

#[derive(Default)]
pub struct Window {
    /// The messages that the subscription has not settled, each with its owner.
    unsettled: IdMap<ShardId>,
    /// Credit that has not come back, either as a message or unused.
    pub granted: u32,
    asking: VecDeque<ShardId>,
    /// The owners that ask, and know that there is no room.
    turned_down: ShardSet,
    /// The owners that may have credit left, and those that have been asked to return it.
    holding: ShardSet,
    recalled: ShardSet,
    /// Every owner that has asked for credit, and so may have delivered messages that it has not heard to be settled.
    pub suppliers: ShardSet,
    /// It is in the list of windows to look at in this turn.
    pub is_listed: bool,
}

/// A window that several subscriptions of one connection share, on top of their own.
#[derive(Default)]
pub struct SharedWindow {
    pub limit: Option<u32>,
    pub members: IndexSet<SubscriptionKey, RandomState>,
    /// The place of the member that is served first next time.
    pub turn: usize,
    pub is_listed: bool,
}

impl Window {
    pub fn unsettled(&self) -> usize {
        self.unsettled.len()
    }

    /// What counts against the prefetch.
    pub fn in_use(&self) -> u32 {
        self.unsettled.len() as u32 + self.granted
    }

    pub fn is_asked(&self) -> bool {
        !self.asking.is_empty()
    }

    /// Forgets all credit, once every owner has forgotten the subscription.
    pub fn close(&mut self) {
        *self = Self {
            unsettled: mem::take(&mut self.unsettled),
            suppliers: mem::take(&mut self.suppliers),
            ..Self::default()
        };
    }

    /// Counts a message that has come on credit. It stays unsettled if the subscription `takes` it.
    #[inline]
    pub fn receive(&mut self, owner: ShardId, id: MessageId, takes: bool) {
        self.granted -= 1;
        if takes {
            self.unsettled.insert(id, owner);
        }
    }

    /// Gives the owner of a message, if the subscription had it.
    #[inline]
    pub fn settle(&mut self, id: MessageId) -> Option<ShardId> {
        self.unsettled.remove(id)
    }

    /// Gives the owner of a message that the subscription has, and leaves the message unsettled.
    pub fn owner_of(&self, id: MessageId) -> Option<ShardId> {
        self.unsettled.get(id).copied()
    }

    pub fn on_news(&mut self, owner: ShardId, news: CreditNews) {
        self.suppliers.insert(owner);
        match news {
            CreditNews::Request { unused } => {
                self.granted -= unused;
                self.asking.push_back(owner);
                self.holding.remove(owner);
                self.recalled.remove(owner);
            }
            CreditNews::Return(unused) => {
                self.granted -= unused;
                self.recalled.remove(owner);
            }
            CreditNews::Fetched { .. } => self.granted += 1,
            CreditNews::TimedOut(id) => _ = self.unsettled.remove_if(id, |from| *from == owner),
        }
    }

    /// Shares `room` among the owners that ask, and gives each one's grant. A grant of 0 means none for now.
    pub fn share(&mut self, mut room: u32, is_congested: bool) -> SmallVec<[(ShardId, u32); 4]> {
        let mut grants = SmallVec::new();
        while room > 0
            && !is_congested
            && let Some(owner) = self.asking.pop_front()
        {
            let share = room.div_ceil(self.asking.len() as u32 + 1);
            (room, self.granted) = (room - share, self.granted + share);
            self.turned_down.remove(owner);
            self.holding.insert(owner);
            grants.push((owner, share));
        }
        // While credit may come back, the owners that ask keep their turn.
        if is_congested || self.holding.is_empty() && self.recalled.is_empty() {
            grants.extend(self.asking.iter().filter(|&&it| !self.turned_down.contains(it)).map(|&it| (it, 0)));
            self.turned_down = self.asking.iter().copied().collect();
        }
        grants
    }

    /// Gives the owners that must be asked to return their credit.
    pub fn recall(&mut self) -> ShardSet {
        self.recalled.insert_all(&self.holding);
        mem::take(&mut self.holding)
    }
}
