//! The queue in which messages wait for the log, in order.
//!
//! A persistent message is answered and forwarded only once it is committed. A plain one waits behind those of its own
//! family and behind its own publisher's plain ones, and behind nothing else.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::admission::{Decision, Publish};
use crate::log::LeadCheck;
use crate::message::{ConnectionId, SharedMessage};
use crate::placement::ShardId;

/// What an entry costs beside the bytes of its message.
pub const OVERHEAD: usize = 128;

/// It has not been decided yet, because the log has no room for it or for what is ahead of it.
pub enum Undecided {
    Message(Publish, SharedMessage),
    /// It has no home once that is lost.
    Flush(Option<ShardId>, ConnectionId),
}

/// It takes effect once the log has committed up to its position.
pub enum Decided {
    /// The message is kept only if it is to be forwarded, and its addresses only if it is refused.
    Message(Publish, Decision, Option<SharedMessage>),
    Flush(Option<ShardId>, ConnectionId),
}

/// What a decided entry waits for.
#[derive(Clone, Copy, Default)]
pub struct Wait {
    pub position: u64,
    pub check: LeadCheck,
}

/// All that is decided is ahead of all that is not.
#[derive(Default)]
pub struct CommitQueue {
    decided: VecDeque<(Wait, Decided)>,
    undecided: VecDeque<Undecided>,
    bytes: usize,
    /// Entries are numbered from 1. This has the number of each family's last entry.
    families: HashMap<u64, u64>,
    /// This has the numbers of each connection's last entry, and of its last plain message.
    publishers: HashMap<ConnectionId, (u64, u64)>,
    entered: u64,
    left: u64,
}

impl Undecided {
    fn size(&self) -> usize {
        OVERHEAD + if let Self::Message(_, message) = self { message.as_bytes().len() } else { 0 }
    }
}

impl Decided {
    #[inline]
    fn size(&self) -> usize {
        OVERHEAD + if let Self::Message(.., Some(message)) = self { message.as_bytes().len() } else { 0 }
    }
}

impl CommitQueue {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.entered == self.left
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// It rises with each entry.
    pub fn entered(&self) -> u64 {
        self.entered
    }

    #[inline]
    pub fn has_undecided(&self) -> bool {
        !self.undecided.is_empty()
    }

    #[inline]
    pub fn holds_family(&self, family: u64) -> bool {
        !self.is_empty() && self.families.get(&family).is_some_and(|&last| last > self.left)
    }

    pub fn holds_any_of(&self, publisher: ConnectionId) -> bool {
        self.publishers.get(&publisher).is_some_and(|&(last, _)| last > self.left)
    }

    #[inline]
    pub fn holds_plain_of(&self, publisher: ConnectionId) -> bool {
        !self.is_empty() && self.publishers.get(&publisher).is_some_and(|&(_, last)| last > self.left)
    }

    /// Counts a new entry, which the caller then pushes as decided or as undecided.
    #[inline]
    pub fn enter(&mut self, family: Option<u64>, publisher: ConnectionId, is_plain: bool) {
        self.entered += 1;
        self.families.extend(family.map(|family| (family, self.entered)));
        let (last, last_plain) = self.publishers.entry(publisher).or_default();
        (*last, *last_plain) = (self.entered, if is_plain { self.entered } else { *last_plain });
    }

    pub fn push_undecided(&mut self, entry: Undecided, is_first: bool) {
        self.bytes += entry.size();
        if is_first { self.undecided.push_front(entry) } else { self.undecided.push_back(entry) }
    }

    pub fn pop_undecided(&mut self) -> Option<Undecided> {
        self.undecided.pop_front().inspect(|entry| self.bytes -= entry.size())
    }

    #[inline]
    pub fn push_decided(&mut self, Wait { position, check }: Wait, entry: Decided) {
        self.bytes += entry.size();
        self.decided.push_back((Wait { position: position.max(self.last_position()), check }, entry));
    }

    #[inline]
    pub fn front(&self) -> Option<&(Wait, Decided)> {
        self.decided.front()
    }

    /// The position that the last decided entry waits for.
    #[inline]
    pub fn last_position(&self) -> u64 {
        self.decided.back().map_or(0, |(wait, _)| wait.position)
    }

    #[inline]
    pub fn leave(&mut self) -> Option<Decided> {
        let (_, entry) = self.decided.pop_front()?;
        (self.left, self.bytes) = (self.left + 1, self.bytes - entry.size());
        Some(entry)
    }

    /// Has the entries that came from `peer` take effect without being answered.
    pub fn orphan(&mut self, peer: ShardId) {
        for (_, entry) in &mut self.decided {
            match entry {
                Decided::Message(publish, ..) => publish.is_orphan |= publish.home == peer,
                Decided::Flush(home, _) => _ = home.take_if(|it| *it == peer),
            }
        }
        for entry in &mut self.undecided {
            match entry {
                Undecided::Message(publish, _) => publish.is_orphan |= publish.home == peer,
                Undecided::Flush(home, _) => _ = home.take_if(|it| *it == peer),
            }
        }
    }

    /// Forgets what has left.
    pub fn tidy(&mut self) {
        const SLACK: usize = 1024;
        let (len, left) = ((self.entered - self.left) as usize, self.left);
        if self.families.len() + self.publishers.len() > SLACK + 4 * len {
            self.families.retain(|_, last| *last > left);
            self.publishers.retain(|_, (last, _)| *last > left);
            self.families.shrink_to(SLACK + 2 * len);
        }
        if len == 0 {
            self.decided.shrink_to(4 * SLACK);
            self.undecided.shrink_to(SLACK);
        }
    }
}
