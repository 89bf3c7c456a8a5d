//! Checks every message that a subscriber receives.
//!
//! Loss at the very end of a lane leaves no gap to see; the feed finds that by counting.

mod board;
mod join;
mod shares;
mod stamp;
mod turns;

use std::ops::Range;

pub use board::Board;
pub use join::Join;
pub use shares::Shares;
pub use stamp::Stamp;
pub use turns::Turns;

/// What the server did wrong.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// A lane skipped a number. The first fault ends the run, so nobody waits to see whether that message is lost or
    /// late.
    #[error("messages were lost or reordered: number {got} of lane {lane} came when {expected} was next")]
    Gap { lane: u32, expected: u32, got: u32 },
    #[error("a message was repeated: number {got} of lane {lane} came again when {expected} was next")]
    Repeat { lane: u32, expected: u32, got: u32 },
    #[error("a message has the wrong size: {expected} bytes were sent and {got} came")]
    Size { expected: usize, got: usize },
    #[error("a message of lane {lane} came to a connection that had not subscribed to it")]
    Stray { lane: u32 },
    #[error("a queue message was repeated: number {0} came a second time")]
    Twice(u32),
    #[error("queue messages were reordered: a worker got number {got} after {last}")]
    Overtaken { last: u32, got: u32 },
    #[error("a key had two messages out at once: number {got} of key {lane} came before the last was acknowledged")]
    Overlap { lane: u32, got: u32 },
    #[error("a last value was repeated: lane {lane} had a second one")]
    SecondValue { lane: u32 },
    #[error("a live message of lane {lane} came before the end marker")]
    EarlyLive { lane: u32 },
    #[error("the end marker came after {got} last values, not {expected}; check the server's limits.last_values")]
    EarlyEnd { expected: usize, got: usize },
    #[error("the end marker came twice")]
    SecondEnd,
}

/// Follows the lanes of one subscriber.
pub struct Checker {
    size: usize,
    first_lane: u32,
    /// Each lane's next sequence number; `None` until a late joiner has seen where the lane is.
    next: Box<[Option<u32>]>,
    received: u64,
}

impl Checker {
    /// Makes a checker for a subscriber that is there before the first message.
    pub fn from_start(lanes: Range<u32>, size: usize) -> Self {
        Self { size, first_lane: lanes.start, next: lanes.map(|_| Some(0)).collect(), received: 0 }
    }

    /// Makes a checker for a subscriber that joins while messages flow.
    pub fn joining(lanes: Range<u32>, size: usize) -> Self {
        Self { size, first_lane: lanes.start, next: lanes.map(|_| None).collect(), received: 0 }
    }

    /// Returns how many messages have passed the checks.
    pub fn received(&self) -> u64 {
        self.received
    }

    #[inline(always)]
    pub fn check(&mut self, payload: &[u8]) -> Result<Stamp, Fault> {
        self.check_allowing(false, payload)
    }

    /// Checks one message. With `gaps`, it need only be newer than those before it.
    #[inline(always)]
    pub fn check_allowing(&mut self, gaps: bool, payload: &[u8]) -> Result<Stamp, Fault> {
        let stamp = read_stamp(payload, self.size)?;
        let Stamp { lane, sequence: got, .. } = stamp;
        let next = self.next.get_mut(lane.wrapping_sub(self.first_lane) as usize).ok_or(Fault::Stray { lane })?;
        match *next {
            Some(expected) if got != expected && !(gaps && got.wrapping_sub(expected).cast_signed() > 0) => {
                return Err(out_of_turn(lane, expected, got));
            }
            _ => *next = Some(got.wrapping_add(1)),
        }
        self.received += 1;
        Ok(stamp)
    }
}

#[inline(always)]
fn read_stamp(payload: &[u8], size: usize) -> Result<Stamp, Fault> {
    match payload.first_chunk() {
        Some(bytes) if payload.len() == size => Ok(Stamp::from_bytes(*bytes)),
        _ => Err(Fault::Size { expected: size, got: payload.len() }),
    }
}

#[cold]
fn out_of_turn(lane: u32, expected: u32, got: u32) -> Fault {
    if got.wrapping_sub(expected).cast_signed() > 0 {
        Fault::Gap { lane, expected, got }
    } else {
        Fault::Repeat { lane, expected, got }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn subscriber() -> Checker {
        Checker::from_start(4..6, Stamp::SIZE)
    }

    fn deliver(mut checker: Checker, messages: &[(u32, u32)]) -> Result<u64, Fault> {
        for &(lane, sequence) in messages {
            checker.check(&Stamp { lane, sequence, time: 9 }.to_bytes())?;
        }
        Ok(checker.received())
    }

    #[test]
    fn lanes_may_interleave_in_any_way() {
        assert_eq!(deliver(subscriber(), &[(5, 0), (5, 1), (4, 0), (5, 2), (4, 1)]), Ok(5));
    }

    #[test]
    fn a_lost_message_is_caught_even_if_it_is_the_first() {
        assert_eq!(deliver(subscriber(), &[(4, 0), (4, 2)]), Err(Fault::Gap { lane: 4, expected: 1, got: 2 }));
        assert_eq!(deliver(subscriber(), &[(4, 1)]), Err(Fault::Gap { lane: 4, expected: 0, got: 1 }));
    }

    #[test]
    fn swapped_messages_are_caught() {
        assert_eq!(deliver(subscriber(), &[(4, 0), (4, 2), (4, 1)]), Err(Fault::Gap { lane: 4, expected: 1, got: 2 }));
    }

    #[test]
    fn a_lossy_run_may_have_gaps_but_no_stale_message() {
        let mut checker = subscriber();
        let mut passes =
            |sequence| checker.check_allowing(true, &Stamp { lane: 4, sequence, time: 9 }.to_bytes()).is_ok();
        assert_eq!([1, 5, 5, 3, 6].map(&mut passes), [true, true, false, false, true]);
    }

    #[test]
    fn a_repeat_is_caught() {
        let repeat = Fault::Repeat { lane: 4, expected: 2, got: 0 };
        assert_eq!(deliver(subscriber(), &[(4, 0), (4, 1), (4, 0)]), Err(repeat));
    }

    #[test]
    fn another_subscribers_message_is_caught() {
        assert_eq!(deliver(subscriber(), &[(3, 0)]), Err(Fault::Stray { lane: 3 }));
        assert_eq!(deliver(subscriber(), &[(6, 0)]), Err(Fault::Stray { lane: 6 }));
    }

    #[test]
    fn a_payload_of_any_other_size_is_caught() {
        for got in [0, 15, 31, 33] {
            assert_eq!(Checker::from_start(0..1, 32).check(&vec![0; got]), Err(Fault::Size { expected: 32, got }));
        }
    }

    #[test]
    fn a_late_joiner_starts_anywhere_and_is_checked_from_there() {
        let gap = Fault::Gap { lane: 0, expected: 9, got: 10 };
        assert_eq!(deliver(Checker::joining(0..1, Stamp::SIZE), &[(0, 7), (0, 8), (0, 10)]), Err(gap));
    }

    #[test]
    fn sequence_numbers_wrap() {
        let messages = [(0, u32::MAX), (0, 0), (0, u32::MAX)];
        let repeat = Fault::Repeat { lane: 0, expected: 1, got: u32::MAX };
        assert_eq!(deliver(Checker::joining(0..1, Stamp::SIZE), &messages), Err(repeat));
    }
}
