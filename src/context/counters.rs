//! What a shard counts. Each counter only rises, from 0 at the start.

use std::cell::Cell;
use std::ops::{AddAssign, Index};

use serde::{Deserialize, Serialize};

use crate::message::stored::Refusal;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    /// Publishes that this shard's connections were allowed to make, and the bytes of their payloads.
    MessagesIn,
    BytesIn,
    /// Deliveries that have been encoded for its connections, and the bytes of their payloads.
    MessagesOut,
    BytesOut,
    /// Messages that have come to it as their owner.
    Routed,
    /// These three count messages that have left an outbox unsent.
    Shed,
    Expired,
    Replaced,
    /// Transient messages that a durable or a shovel has missed.
    NoRoomInBacklog,
    /// Messages that an exchange has routed to no queue, dead letters among them.
    Unroutable,
    /// Dead letters that were kept from a queue, because they would have gone round for ever.
    Cycle,
    /// Lossy publishes that did not arrive.
    Lost,
    /// These four count messages that have left a backlog undelivered, as dead letters or for good.
    DeadExpired,
    DeadMaxDeliveries,
    DeadRejected,
    DeadOverflow,
    /// These four count publishes that were refused.
    RefusedForbidden,
    RefusedBacklogFull,
    RefusedDiskFull,
    RefusedOther,
    ConnectionsOpened,
    /// Connections that the broker has closed for any reason but its own stop.
    ConnectionsEvicted,
    LoginsFailed,
}

const COUNT: usize = Counter::LoginsFailed as usize + 1;

#[derive(Default)]
pub struct Counters([Cell<u64>; COUNT]);

/// The counters at one moment, of one shard or of several together.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counts([u64; COUNT]);

impl Counter {
    /// These three lists give the metrics' labels for counters that differ only in their reasons.
    pub const DROPPED: [(&str, Self); 7] = [
        ("shed", Self::Shed),
        ("expired", Self::Expired),
        ("replaced", Self::Replaced),
        ("backlog_full", Self::NoRoomInBacklog),
        ("unroutable", Self::Unroutable),
        ("cycle", Self::Cycle),
        ("lost", Self::Lost),
    ];
    pub const DEAD: [(&str, Self); 4] = [
        ("expired", Self::DeadExpired),
        ("max_deliveries", Self::DeadMaxDeliveries),
        ("rejected", Self::DeadRejected),
        ("overflow", Self::DeadOverflow),
    ];
    pub const REFUSED: [(&str, Self); 4] = [
        ("forbidden", Self::RefusedForbidden),
        ("backlog_full", Self::RefusedBacklogFull),
        ("disk_full", Self::RefusedDiskFull),
        ("other", Self::RefusedOther),
    ];

    pub fn of_refusal(refusal: Refusal) -> Self {
        match refusal {
            Refusal::BacklogFull | Refusal::OverMaxBytes => Self::RefusedBacklogFull,
            Refusal::DiskFull => Self::RefusedDiskFull,
            _ => Self::RefusedOther,
        }
    }
}

impl Counters {
    #[inline]
    pub fn add(&self, counter: Counter, count: u64) {
        self.0[counter as usize].update(|sum| sum + count);
    }

    pub fn add_all(&self, counts: Counts) {
        self.0.iter().zip(counts.0).for_each(|(counter, count)| counter.update(|sum| sum + count));
    }

    pub fn read(&self) -> Counts {
        Counts(self.0.each_ref().map(Cell::get))
    }
}

impl Counts {
    /// Gives the higher of the two counts for each counter.
    pub fn highest(self, other: Self) -> Self {
        Self(std::array::from_fn(|place| self.0[place].max(other.0[place])))
    }
}

impl Index<Counter> for Counts {
    type Output = u64;

    fn index(&self, counter: Counter) -> &u64 {
        &self.0[counter as usize]
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, count)| *sum += count);
    }
}
