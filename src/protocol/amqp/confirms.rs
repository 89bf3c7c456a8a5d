//! Tracks a channel's publisher confirms. They go out in order, each once all the shards of its message have answered.
//!
//! The broker knows a publish by a number that has the channel's number in its high bits. The low bits start from the
//! connection's count of publishes, so that a late answer is never given to a later channel with the same number.

use std::collections::VecDeque;

use crate::wire::amqp::methods::{Ack, Nack};

const CHANNEL_SHIFT: u32 = 48;

#[derive(Default)]
pub struct Confirms {
    /// The broker's number of the first pending publish, and the tag of the last confirmed one.
    first: u64,
    last_tag: u64,
    pending: VecDeque<Pending>,
}

#[derive(Clone, Copy)]
struct Pending {
    answers_due: u16,
    is_refused: bool,
}

pub fn channel_of(number: u64) -> u16 {
    (number >> CHANNEL_SHIFT) as u16
}

impl Confirms {
    pub const BYTES_EACH: usize = 2 * size_of::<Pending>();

    /// `published` counts the connection's confirmed publishes so far.
    pub fn new(channel: u16, published: u64) -> Self {
        Self { first: u64::from(channel) << CHANNEL_SHIFT | published, ..Self::default() }
    }

    pub fn len(&self) -> usize {
        self.pending.len()
    }

    /// Gives the number of a new publish.
    #[inline]
    pub fn expect(&mut self, answers: usize) -> u64 {
        self.pending.push_back(Pending { answers_due: answers as u16, is_refused: false });
        self.first + self.pending.len() as u64 - 1
    }

    /// Takes an answer for each of `count` publishes, and appends the confirms that are now due. Says how many.
    pub fn on_answer(&mut self, first: u64, count: u32, is_stored: bool, out: &mut Vec<u8>) -> usize {
        let (channel, before) = (channel_of(first), self.pending.len());
        for index in (first..first + u64::from(count)).filter_map(|number| number.checked_sub(self.first)) {
            if let Some(pending) = self.pending.get_mut(index as usize) {
                pending.answers_due -= 1;
                pending.is_refused |= !is_stored;
            }
        }
        while let Some(&Pending { answers_due: 0, is_refused }) = self.pending.front() {
            let run = self.pending.iter().take_while(|it| it.answers_due == 0 && it.is_refused == is_refused).count();
            self.pending.drain(..run);
            (self.first, self.last_tag) = (self.first + run as u64, self.last_tag + run as u64);
            let (tag, multiple) = (self.last_tag, run > 1);
            if is_refused {
                Nack { tag, multiple, requeue: false }.put(channel, out)
            } else {
                Ack { tag, multiple }.put(channel, out)
            }
        }
        if self.pending.is_empty() {
            self.pending.shrink_to(1024);
        }
        before - self.pending.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_confirm_waits_for_all_its_shards_and_for_those_before_it() {
        let (mut confirms, mut out, mut wanted) = (Confirms::new(3, 70), Vec::new(), Vec::new());
        let [first, second, _, fourth] = [2, 1, 1, 2].map(|answers| confirms.expect(answers));
        assert_eq!(confirms.on_answer(first, 4, true, &mut out), 0);
        assert_eq!(confirms.on_answer(fourth, 1, false, &mut out), 0);
        // This run starts with a publish of an earlier channel of the same number.
        assert_eq!(confirms.on_answer(second - 2, 2, true, &mut out), 4);
        Ack { tag: 3, multiple: true }.put(3, &mut wanted);
        Nack { tag: 4, multiple: false, requeue: false }.put(3, &mut wanted);
        assert_eq!(out, wanted);
    }
}
