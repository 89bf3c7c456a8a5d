//! A shard serves only under a lease from partition 0, so that none goes on with a catalog that is out of date.
//!
//! The controller answers a change once every home that may hold a lease has applied it. A lease counts from when it was
//! asked for, and is given after a later check of the lead. So a new leader knows by when all earlier ones have ended.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::TICKS;
use crate::catalog::Roster;
use crate::log::{LeadCheck, Log};
use crate::placement::{ShardId, ShardSet};

/// A lease lasts this many timeouts, which outlasts an election. Its giver waits one more, since clocks differ in speed.
const LENGTH: u32 = 5;

/// The lease of one shard.
pub struct Lease {
    length: Duration,
    /// The requests that have no answer, each with its number.
    asked: VecDeque<(u64, Instant)>,
    next: u64,
    answered: u64,
    is_wanted: bool,
    ticks: u32,
    ends_at: Option<Instant>,
}

impl Lease {
    /// `first` is random, so that an answer to an earlier process is not taken for one to this.
    pub fn new(timeout: Duration, first: u32) -> Self {
        let (asked, answered, is_wanted, ticks, ends_at) = Default::default();
        Self { length: LENGTH * timeout, asked, next: u64::from(first) + 1, answered, is_wanted, ticks, ends_at }
    }

    pub fn is_held(&self, now: Instant) -> bool {
        self.ends_at.is_some_and(|end| now < end)
    }

    /// Has a request sent soon, and gives its number.
    pub fn want(&mut self) -> u64 {
        self.is_wanted = true;
        self.next
    }

    /// Has the lease renewed twice in a timeout.
    pub fn tick(&mut self) {
        self.ticks = (self.ticks + 1) % (TICKS / 2);
        self.is_wanted |= self.ticks == 0;
    }

    pub fn is_wanted(&self) -> bool {
        self.is_wanted
    }

    /// Whether that request or a later one has been answered. The catalog then has every change from before it.
    pub fn is_answered(&self, number: u64) -> bool {
        self.answered >= number
    }

    /// Gives the number of a request that is to be sent now.
    pub fn next_request(&mut self, now: Instant) -> Option<u64> {
        std::mem::take(&mut self.is_wanted).then(|| {
            self.asked.retain(|&(_, at)| now < at + self.length);
            self.asked.push_back((self.next, now));
            self.next += 1;
            self.next - 1
        })
    }

    pub fn on_renewed(&mut self, number: u64) {
        if let Some(&(_, at)) = self.asked.iter().find(|&&(it, _)| it == number) {
            (self.answered, self.ends_at) = (number, Some(at + self.length));
            self.asked.retain(|&(it, _)| it > number);
        }
    }
}

/// The leases that partition 0's owner gives, and those that its predecessors may have given.
pub struct Leases {
    length: Duration,
    ends: BTreeMap<ShardId, Instant>,
    asked: VecDeque<(LeadCheck, ShardId, u64)>,
    has_changed: bool,
}

impl Leases {
    pub fn new(roster: &Roster, timeout: Duration, now: Instant) -> Self {
        let (length, homes) = ((LENGTH + 1) * timeout, roster.nodes.iter().flat_map(|node| roster.homes(node.id)));
        Self {
            length,
            ends: homes.map(|home| (home, now + length)).collect(),
            asked: VecDeque::new(),
            has_changed: true,
        }
    }

    pub fn on_request(&mut self, log: &mut Log, home: ShardId, number: u64) {
        self.asked.push_back((log.check_lead(0), home, number));
    }

    /// Notes that a home has stopped, and has given its lease up.
    pub fn on_given_up(&mut self, home: ShardId) {
        self.asked.retain(|&(_, asker, _)| asker != home);
        self.has_changed |= self.ends.remove(&home).is_some();
    }

    /// Gives the next request that is granted.
    pub fn next_grant(&mut self, log: &Log, now: Instant) -> Option<(ShardId, u64)> {
        self.asked.front().filter(|&&(check, ..)| log.is_confirmed(check))?;
        let (_, home, number) = self.asked.pop_front()?;
        self.has_changed |= self.ends.insert(home, now + self.length).is_none();
        Some((home, number))
    }

    pub fn expire(&mut self, now: Instant) {
        self.has_changed |= self.ends.extract_if(.., |_, end| *end <= now).count() > 0;
    }

    /// Gives the homes that may hold a lease, if those have changed since the last call.
    pub fn take_change(&mut self) -> Option<ShardSet> {
        std::mem::take(&mut self.has_changed).then(|| self.ends.keys().copied().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_counts_from_its_request_and_ignores_answers_to_others() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let mut lease = Lease::new(second, 7);
        let wanted = lease.want();
        let first = lease.next_request(start).unwrap();
        assert_eq!((first, lease.next_request(start)), (wanted, None));

        lease.on_renewed(first + 1);
        assert!(!lease.is_held(start) && !lease.is_answered(wanted));

        lease.on_renewed(first);
        assert!(lease.is_answered(wanted) && lease.is_held(start + 4 * second) && !lease.is_held(start + 5 * second));
        assert!(!{
            let later = lease.want();
            lease.is_answered(later)
        });
    }
}
