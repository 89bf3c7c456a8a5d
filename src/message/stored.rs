//! What the components of a shard say to each other about messages that are stored.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::{ClientId, MAX_KEY_BYTES, MAX_UNANSWERED, SharedMessage};
use crate::time::{Reading, Time};

/// The ID of a stored message. It is never used again, and the IDs of one shard rise.
///
/// ```text
/// era 24 bits | counter 31 bits | persistent 1 bit | first shard 8 bits
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct MessageId(pub u64);

impl MessageId {
    pub const COUNTER_BITS: u32 = 31;
    /// The most starts that a directory may have, which is half of what the era has room for. The rest is for the carries
    /// of long runs.
    pub const MAX_BOOT: u32 = 1 << 23;
    /// How many bits lie below the counter.
    pub const LOW_BITS: u32 = 9;
    pub const PERSISTENT: u64 = 1 << 8;

    #[inline]
    pub fn is_persistent(self) -> bool {
        self.0 & Self::PERSISTENT != 0
    }

    /// Makes the ID under which a stream queue's message is delivered. No stored message has it.
    #[inline]
    pub fn at_offset(offset: u64) -> Self {
        Self(offset << Self::LOW_BITS)
    }

    /// Gives the offset in its stream queue of a message with such an ID.
    pub fn offset(self) -> u64 {
        self.0 >> Self::LOW_BITS
    }

    pub fn era(self) -> u32 {
        (self.0 >> (Self::COUNTER_BITS + Self::LOW_BITS)) as u32
    }

    /// The lowest ID that is higher than this one, for going on with a scan.
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// A message's place in its producer's sequence, by which a resent message is recognised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Claim {
    pub producer: ClientId,
    pub sequence: u64,
    /// The producer has had the answers to all messages before this one.
    pub floor: u64,
}

/// A hash of a publisher's own message ID and of the scope that the ID is unique in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct DedupeKey(pub [u8; 16]);

impl DedupeKey {
    pub fn new(scope: &[u8], id: &[u8]) -> Self {
        let seed = xxhash_rust::xxh3::xxh3_64(scope);
        Self(xxhash_rust::xxh3::xxh3_128_with_seed(id, seed).to_le_bytes())
    }
}

/// A hash of a message's order key. Two keys with the same hash only share an order, which loses nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OrderKey(pub [u8; 8]);

impl OrderKey {
    /// An empty key is none.
    #[inline]
    pub fn new(key: &[u8]) -> Option<Self> {
        (!key.is_empty()).then(|| Self(xxhash_rust::xxh3::xxh3_64(key).to_le_bytes()))
    }
}

/// When a waiting message may go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Due {
    /// This is by the broker's time, so setting the system's clock does not move it.
    After(Time),
    /// This is by the system's clock.
    At(Time),
}

impl Due {
    /// Gives it by the broker's time, as the two clocks now stand to each other.
    pub fn time(self, clocks: Reading) -> Time {
        match self {
            Self::After(time) => time,
            Self::At(wall) => Time(clocks.time.0.saturating_add(wall.0).saturating_sub(clocks.wall.0)),
        }
    }
}

/// How many backlogs took a message, or why it was refused.
pub type PublishResult = Result<u32, Refusal>;

/// Why a publish was refused. A stream decides for itself, and apart from that nothing of the message was kept or
/// forwarded. The numbers are stored in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, thiserror::Error)]
pub enum Refusal {
    #[error("a backlog that would take the message is full; consume from it, or raise its policy's limit")]
    BacklogFull = 1,
    #[error("the broker's disk is full; consume or delete backlogs, or free some space")]
    DiskFull = 2,
    #[error("too many subjects have queue messages waiting; consume them, or raise limits.queues")]
    TooManyQueues = 3,
    #[error("a channel carries only transient messages to all its subscribers; use a subject")]
    NotOnChannels = 4,
    #[error("the sequence number is below the floor, or {MAX_UNANSWERED} above it; wait for answers")]
    OutOfWindow = 5,
    #[error("the payload is larger than a backlog's max_bytes; split it, or raise that policy's limit")]
    OverMaxBytes = 6,
    #[error("the stream that keeps the subject refuses the message; check its limits, and the message's Nats- headers")]
    ByStream = 7,
    #[error("the delay cannot be read; write a time such as 90s, 10m or 2h 30m")]
    BadDelay = 8,
    #[error("the time to deliver at cannot be read, or has no zone; write one such as 2030-01-31T09:00:00Z")]
    BadTime = 9,
    #[error("the message has more than one delay, time or cancellation; give it only one")]
    TwoTimes = 10,
    #[error("the message would be due in more than 3,650 days; schedule it sooner")]
    TooLate = 11,
    #[error("an order key or a schedule ID has more than {MAX_KEY_BYTES} bytes; shorten it")]
    KeyTooLong = 12,
    #[error("too many messages are scheduled; remove some, or raise limits.scheduled")]
    TooManyScheduled = 13,
}

impl Refusal {
    pub fn from_number(number: u64) -> Option<Self> {
        use Refusal::*;
        let all = [BacklogFull, DiskFull, TooManyQueues, NotOnChannels, OutOfWindow, OverMaxBytes, ByStream];
        let for_schedules = [BadDelay, BadTime, TwoTimes, TooLate, KeyTooLong, TooManyScheduled];
        all.into_iter().chain(for_schedules).find(|&refusal| refusal as u64 == number)
    }
}

/// How many messages each of a client's subscriptions has lost, by the subscription's label.
pub type LossCounts = Arc<[(Box<[u8]>, u64)]>;

/// The last `latest` message of an address. A snapshot on any shard may hold it after the store has replaced it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct LastValue(Arc<Value>);

#[derive(Debug, Deserialize, Serialize)]
pub struct Value {
    pub message: SharedMessage,
    pub deadline: Option<Time>,
    /// Only the memory budget reads this, so it may be seen late. A copy on another node is never charged.
    #[serde(skip)]
    is_outdated: AtomicBool,
}

impl Deref for LastValue {
    type Target = Value;

    #[inline]
    fn deref(&self) -> &Value {
        &self.0
    }
}

impl LastValue {
    /// What a value costs in memory beside its bytes and a second copy of its address.
    const OVERHEAD: usize = 160;

    #[inline]
    pub fn new(message: SharedMessage, deadline: Option<Time>) -> Self {
        Self(Arc::new(Value { message, deadline, is_outdated: AtomicBool::new(false) }))
    }

    /// Notes that the store has let go of the value, so that snapshots are charged for it from now on.
    #[inline]
    pub fn mark_outdated(&self) {
        self.is_outdated.store(true, Relaxed);
    }

    /// One holder's share of the memory, if only snapshots keep that from being freed.
    pub fn pinned_bytes(&self) -> usize {
        if self.is_outdated.load(Relaxed) { self.size() / Arc::strong_count(&self.0) } else { 0 }
    }

    #[inline]
    pub fn is_current(&self, now: Time) -> bool {
        self.deadline.is_none_or(|deadline| now < deadline)
    }

    #[inline]
    pub fn size(&self) -> usize {
        Self::OVERHEAD + self.message.as_bytes().len() + self.message.address_bytes().1.len()
    }
}
