//! The IDs of kept messages.
//!
//! ```text
//! era 24 bits | counter 31 bits | persistent 1 bit | first shard 8 bits
//! ```
//!
//! An ID is never used again, even one that never reached the disk, and a shard's IDs rise. The era is the boot
//! number plus a *carry*, which grows when a long run uses up its counter.

const COUNTER_BITS: u32 = 31;
const LOW_BITS: u32 = 9;
const PERSISTENT: u64 = 1 << 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MessageId(pub u64);

impl MessageId {
    #[inline]
    pub fn is_persistent(self) -> bool {
        self.0 & PERSISTENT != 0
    }

    pub fn era(self) -> u32 {
        (self.0 >> (COUNTER_BITS + LOW_BITS)) as u32
    }
}

pub struct Ids {
    shard: u8,
    boot: u32,
    /// The era and the counter.
    next: u64,
    pub carry: u32,
}

impl Ids {
    pub fn new(shard: u8, boot: u32, carry: u32) -> Self {
        Self { shard, boot, next: u64::from(boot + carry) << COUNTER_BITS, carry }
    }

    #[inline]
    pub fn take(&mut self, persistent: bool) -> MessageId {
        self.next += 1;
        MessageId(self.next << LOW_BITS | if persistent { PERSISTENT } else { 0 } | u64::from(self.shard))
    }

    pub fn newest(&self) -> MessageId {
        MessageId(((self.next + 1) << LOW_BITS) - 1)
    }

    /// Gives a new carry to log, half a counter before the next era begins. The next start then begins beyond it.
    pub fn advance_carry(&mut self) -> Option<u32> {
        let carry = ((self.next + (1 << (COUNTER_BITS - 1))) >> COUNTER_BITS) as u32 - self.boot;
        (carry > self.carry).then(|| {
            self.carry = carry;
            carry
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_start_is_beyond_every_id_of_a_run_that_outlasts_its_counter() {
        let mut ids = Ids::new(3, 1, 0);
        assert_eq!(ids.advance_carry(), None);
        for carry in 1..4 {
            ids.next += 1 << (COUNTER_BITS - 1);
            assert_eq!((ids.advance_carry(), ids.advance_carry()), (Some(carry), None));
            ids.next += 1 << (COUNTER_BITS - 1);
            assert!(ids.take(true) < Ids::new(0, 2, carry).take(false));
        }
    }
}
