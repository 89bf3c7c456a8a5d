//! Keeps persistent messages until the broker has answered them, so that they can be sent again on a new connection.

use std::collections::VecDeque;

use crate::message::Draft;
use crate::wire::native::encode_store;

/// The most that the newest sequence number may be ahead of the oldest unanswered one.
const MAX_SPAN: usize = 16 * 1024;

pub struct Unanswered {
    /// The STORE frames from `floor` on. An answered one is `None`, since answers may arrive in any order.
    frames: VecDeque<Option<Box<[u8]>>>,
    /// The lowest sequence number that has no answer.
    floor: u64,
    /// The first sequence number that has not been given to any transport.
    unsent: u64,
    bytes: usize,
}

impl Default for Unanswered {
    fn default() -> Self {
        Self { frames: VecDeque::new(), floor: 1, unsent: 1, bytes: 0 }
    }
}

impl Unanswered {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    #[inline]
    pub fn has_room(&self, max_bytes: usize) -> bool {
        self.frames.len() < MAX_SPAN && self.bytes < max_bytes
    }

    pub fn floor(&self) -> u64 {
        self.floor
    }

    pub fn next_sequence(&self) -> u64 {
        self.floor + self.frames.len() as u64
    }

    /// Appends a message's frame to `buffer`, keeps a copy, and gives its sequence number.
    #[inline]
    pub fn add(&mut self, draft: &Draft<'_>, buffer: &mut Vec<u8>) -> u64 {
        let (sequence, start) = (self.next_sequence(), buffer.len());
        encode_store(sequence, self.floor, draft, buffer);
        self.bytes += buffer.len() - start;
        self.frames.push_back(Some(buffer[start..].into()));
        sequence
    }

    pub fn mark_sent(&mut self) {
        self.unsent = self.next_sequence();
    }

    pub fn is_unsent(&self, sequence: u64) -> bool {
        sequence >= self.unsent
    }

    /// The frames that an earlier connection was given.
    pub fn to_resend(&self) -> impl Iterator<Item = &[u8]> {
        self.frames.iter().take((self.unsent - self.floor) as usize).flatten().map(|frame| &frame[..])
    }

    /// Forgets a message. Returns whether it was still unanswered.
    #[inline]
    pub fn answer(&mut self, sequence: u64) -> bool {
        let index = sequence.checked_sub(self.floor).filter(|_| sequence < self.unsent);
        let Some(frame) = index.and_then(|index| self.frames.get_mut(index as usize)?.take()) else { return false };
        self.bytes -= frame.len();
        while self.frames.front().is_some_and(Option::is_none) {
            self.frames.pop_front();
            self.floor += 1;
        }
        true
    }

    /// Forgets all the messages, and returns their sequence numbers.
    pub fn give_up(&mut self) -> Vec<u64> {
        let sequences = (self.floor..).zip(&self.frames).filter(|(_, frame)| frame.is_some()).map(|it| it.0).collect();
        let next = self.next_sequence();
        *self = Self { floor: next, unsent: next, ..Self::default() };
        sequences
    }
}
