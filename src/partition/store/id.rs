//! Makes the IDs of stored messages.
//!
//! An ID is never used again, even one that never reached the disk. Its era is the boot number plus a *carry*, which
//! grows when a long run uses up its counter.

use crate::message::stored::MessageId;

const COUNTER_BITS: u32 = MessageId::COUNTER_BITS;
const LOW_BITS: u32 = MessageId::LOW_BITS;

pub struct Ids {
    shard: u8,
    boot: u32,
    /// It holds the era and the counter.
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
        MessageId(self.next << LOW_BITS | if persistent { MessageId::PERSISTENT } else { 0 } | u64::from(self.shard))
    }

    pub fn newest(&self) -> MessageId {
        MessageId(((self.next + 1) << LOW_BITS) - 1)
    }

    /// Gives a new carry to log, half a counter before the next era begins. The next start then begins beyond it.
    pub fn due_carry(&self) -> Option<u32> {
        let carry = ((self.next + (1 << (COUNTER_BITS - 1))) >> COUNTER_BITS) as u32 - self.boot;
        (carry > self.carry).then_some(carry)
    }

    /// Goes on in the era of the carry, once recovery has found it.
    pub fn resume(&mut self, boot: u32) {
        *self = Self::new(self.shard, boot, self.carry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_start_is_beyond_every_id_of_a_run_that_outlasts_its_counter() {
        let mut ids = Ids::new(3, 1, 0);
        assert_eq!(ids.due_carry(), None);
        for carry in 1..4 {
            ids.next += 1 << (COUNTER_BITS - 1);
            assert_eq!(ids.due_carry(), Some(carry));
            ids.carry = carry;
            assert_eq!(ids.due_carry(), None);
            ids.next += 1 << (COUNTER_BITS - 1);
            assert!(ids.take(true) < Ids::new(0, 2, carry).take(false));
        }
    }
}
