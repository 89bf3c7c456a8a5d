//! Checks one lane that workers share: each message comes to one of them, once, and each gets its share in order.

use std::collections::VecDeque;

use super::{Fault, Stamp, out_of_turn, read_stamp};

/// A message that this many have overtaken is taken for lost, which bounds the memory.
const MAX_AHEAD: u32 = 1 << 26;

pub struct Shares {
    size: usize,
    /// The lowest sequence number that has not come yet.
    oldest: u32,
    /// Whether each message has come, starting with the number `oldest`.
    has_come: VecDeque<bool>,
}

impl Shares {
    pub fn new(size: usize) -> Self {
        Self { size, oldest: 0, has_come: VecDeque::new() }
    }

    /// Checks one message. `last` is the number that the same worker got before.
    #[inline]
    pub fn check(&mut self, payload: &[u8], last: &mut Option<u32>) -> Result<Stamp, Fault> {
        let stamp = read_stamp(payload, self.size)?;
        let Stamp { lane, sequence: got, .. } = stamp;
        if lane != 0 {
            return Err(Fault::Stray { lane });
        }
        let ahead = match got.wrapping_sub(self.oldest) {
            ahead if ahead.cast_signed() < 0 => return Err(Fault::Twice(got)),
            MAX_AHEAD.. => return Err(out_of_turn(lane, self.oldest, got)),
            ahead => ahead as usize,
        };
        if ahead >= self.has_come.len() {
            self.has_come.resize(ahead + 1, false);
        }
        if std::mem::replace(&mut self.has_come[ahead], true) {
            return Err(Fault::Twice(got));
        }
        if let Some(last) = last.replace(got).filter(|&last| got.wrapping_sub(last).cast_signed() < 0) {
            return Err(Fault::Overtaken { last, got });
        }
        while self.has_come.front() == Some(&true) {
            self.has_come.pop_front();
            self.oldest = self.oldest.wrapping_add(1);
        }
        Ok(stamp)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn deliver(messages: &[(usize, u32)]) -> Result<(), Fault> {
        let (mut shares, mut lasts) = (Shares::new(Stamp::SIZE), [None; 2]);
        messages.iter().try_for_each(|&(worker, sequence)| {
            shares.check(&Stamp { lane: 0, sequence, time: 0 }.to_bytes(), &mut lasts[worker]).map(drop)
        })
    }

    #[test]
    fn one_worker_may_be_ahead_of_another_but_not_of_itself() {
        assert_eq!(deliver(&[(1, 1), (1, 3), (0, 0), (0, 2)]), Ok(()));
        assert_eq!(deliver(&[(1, 1), (1, 0)]), Err(Fault::Overtaken { last: 1, got: 0 }));
    }

    #[test]
    fn a_message_for_two_workers_is_caught() {
        assert_eq!(deliver(&[(0, 0), (1, 0)]), Err(Fault::Twice(0)));
        assert_eq!(deliver(&[(0, 5), (1, 5)]), Err(Fault::Twice(5)));
    }
}
