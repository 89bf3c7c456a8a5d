//! Tracks the application's requests until their replies arrive. Each is identified by its message's number, which is
//! the last word of its reply address.

use std::collections::BTreeSet;

use super::{Interest, Notice, Notices};
use crate::address::Subject;
use crate::client::{Message, RequestError};
use crate::wire::native::FilterKind;

pub struct Requests {
    /// The subject beneath which replies arrive, as `_INBOX.<random word>`.
    inbox: String,
    waiting: BTreeSet<u64>,
}

impl Requests {
    pub fn new(random: &mut fastrand::Rng) -> Self {
        Self { inbox: format!("{}.{:016x}", Subject::INBOX, random.u64(..)), waiting: BTreeSet::new() }
    }

    /// The one subscription that receives all the replies.
    pub fn interest(&self) -> Interest {
        Interest::new(FilterKind::Pattern, &self.inbox, None).expect("an inbox is a pattern")
    }

    #[inline]
    pub fn is_awaited(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Starts waiting, and gives the reply address.
    pub fn add(&mut self, number: u64) -> String {
        self.waiting.insert(number);
        format!("{}.{number}", self.inbox)
    }

    pub fn remove(&mut self, number: u64) {
        self.waiting.remove(&number);
    }

    /// The request that a reply address belongs to.
    pub fn number_in(&self, reply: &[u8]) -> Option<u64> {
        str::from_utf8(reply).ok()?.strip_prefix(&self.inbox)?.strip_prefix('.')?.parse().ok()
    }

    /// Completes a request. Only its first result counts, and only while it is awaited.
    pub fn complete(&mut self, number: u64, outcome: Result<Message, RequestError>, notices: &mut Notices) {
        if self.waiting.remove(&number) {
            notices.push_back(Notice::Answered(number, outcome));
        }
    }

    /// Fails every request up to the number `last`.
    pub fn fail_through(&mut self, last: u64, error: RequestError, notices: &mut Notices) {
        while let Some(&number) = self.waiting.first().filter(|&&number| number <= last) {
            self.complete(number, Err(error.clone()), notices);
        }
    }
}
