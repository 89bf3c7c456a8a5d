//! Where an owner's messages wait for its log, in order.
//!
//! A persistent message is answered and forwarded only once it is committed. A transient one waits behind those of
//! its own family, and behind nothing else. What is in the gate counts against its publisher's credit.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::placement::ShardId;
use super::ticket::Ticket;
use crate::message::{ConnectionId, Held};
use crate::store::Outcome;

/// Something that has not been decided yet, because the log has no room for it or for what is ahead of it.
pub enum Waiting {
    Message(ShardId, Ticket, Held),
    /// A connection's question whether all that it has done has taken effect.
    Settle(ShardId, ConnectionId),
}

/// Something that takes effect once the log has committed up to `position`.
pub struct Decided {
    pub position: u64,
    pub origin: ShardId,
    pub publisher: ConnectionId,
    pub step: Step,
}

pub enum Step {
    /// The message is kept only if it is to be forwarded, and its addresses if it is refused.
    Message {
        ticket: Ticket,
        outcome: Outcome,
        is_unroutable: bool,
        message: Option<Held>,
    },
    Settle,
}

/// All that is decided is ahead of all that waits.
#[derive(Default)]
pub struct Gate {
    decided: VecDeque<Decided>,
    pub waiting: VecDeque<Waiting>,
    pub waiting_bytes: usize,
    /// Entries are numbered from 1. These have the number of each family's last entry, and each connection's.
    families: HashMap<u64, u64>,
    publishers: HashMap<ConnectionId, u64>,
    pub entered: u64,
    left: u64,
}

impl Gate {
    /// What a waiting message costs beside its bytes.
    pub const OVERHEAD: usize = 128;

    /// Whether publishers must hold their persistent messages back. Credit bounds only what each of them sends.
    pub fn is_backed_up(&self) -> bool {
        self.waiting_bytes > 32 * 1024 * 1024
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entered == self.left
    }

    #[inline]
    pub fn holds_family(&self, family: u64) -> bool {
        self.families.get(&family).is_some_and(|&last| last > self.left)
    }

    pub fn holds_publisher(&self, publisher: ConnectionId) -> bool {
        self.publishers.get(&publisher).is_some_and(|&last| last > self.left)
    }

    /// Counts a new entry, which the caller puts among the waiting or the decided.
    #[inline]
    pub fn enter(&mut self, family: Option<u64>, publisher: ConnectionId) {
        self.entered += 1;
        self.families.extend(family.map(|family| (family, self.entered)));
        self.publishers.insert(publisher, self.entered);
    }

    #[inline]
    pub fn decide(&mut self, decided: Decided) {
        self.decided.push_back(decided);
    }

    #[inline]
    pub fn front(&self) -> Option<&Decided> {
        self.decided.front()
    }

    /// The position that the last decided entry waits for.
    pub fn last_position(&self) -> u64 {
        self.decided.back().map_or(0, |last| last.position)
    }

    #[inline]
    pub fn leave(&mut self) -> Option<Decided> {
        self.decided.pop_front().inspect(|_| self.left += 1)
    }

    /// Forgets what has left.
    pub fn tidy(&mut self) {
        const SLACK: usize = 1024;
        let (len, left) = ((self.entered - self.left) as usize, self.left);
        if self.families.len() + self.publishers.len() > SLACK + 4 * len {
            self.families.retain(|_, last| *last > left);
            self.publishers.retain(|_, last| *last > left);
            self.families.shrink_to(SLACK + 2 * len);
        }
        if len == 0 {
            self.decided.shrink_to(4 * SLACK);
            self.waiting.shrink_to(SLACK);
        }
    }
}
