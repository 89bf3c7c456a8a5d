//! Checks lanes that stand for order keys: a lane's messages come once each, in order, and never two at a time.

use super::{Checker, Fault, Stamp};

/// The workers read in one turn, and acknowledge only after it. So a lane that comes twice in a turn was with two
/// workers at once, or twice with one.
pub struct Turns {
    order: Checker,
    /// The first turn in which each lane's next message may come.
    free_from: Box<[u64]>,
    turn: u64,
}

impl Turns {
    pub fn new(lanes: u32, size: usize) -> Self {
        Self { order: Checker::from_start(0..lanes, size), free_from: vec![0; lanes as usize].into(), turn: 0 }
    }

    /// Returns how many messages have passed the checks.
    pub fn received(&self) -> u64 {
        self.order.received()
    }

    #[inline]
    pub fn check(&mut self, payload: &[u8]) -> Result<Stamp, Fault> {
        let stamp = self.order.check(payload)?;
        if std::mem::replace(&mut self.free_from[stamp.lane as usize], self.turn + 1) > self.turn {
            return Err(Fault::Overlap { lane: stamp.lane, got: stamp.sequence });
        }
        Ok(stamp)
    }

    /// Notes that all that has come is acknowledged, except in the lanes that are held.
    pub fn end_turn(&mut self) {
        self.turn += 1;
    }

    /// Notes that a lane's message stays unacknowledged, or that it no longer does.
    pub fn set_held(&mut self, lane: u32, is_held: bool) {
        self.free_from[lane as usize] = if is_held { u64::MAX } else { 0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_may_come_again_only_once_its_last_message_is_acknowledged() {
        let stamp = |lane, sequence| Stamp { lane, sequence, time: 0 }.to_bytes();
        let mut turns = Turns::new(2, Stamp::SIZE);
        assert!(turns.check(&stamp(0, 0)).is_ok() && turns.check(&stamp(1, 0)).is_ok());
        turns.set_held(1, true);
        turns.end_turn();
        assert!(turns.check(&stamp(0, 1)).is_ok());
        assert_eq!(turns.check(&stamp(0, 2)), Err(Fault::Overlap { lane: 0, got: 2 }));
        assert_eq!(turns.check(&stamp(1, 1)), Err(Fault::Overlap { lane: 1, got: 1 }));
    }
}
