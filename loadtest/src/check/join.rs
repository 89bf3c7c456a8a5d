//! Checks a late joiner: one value for each lane, the end marker, and then each lane from its value on.

use super::{Board, Fault, Stamp};

pub struct Join {
    pub board: Board,
    has_value: Box<[bool]>,
    pub is_caught_up: bool,
}

impl Join {
    pub fn new(lanes: u32, size: usize) -> Self {
        Self { board: Board::new(lanes, 0, size), has_value: vec![false; lanes as usize].into(), is_caught_up: false }
    }

    pub fn value(&mut self, payload: &[u8]) -> Result<(), Fault> {
        let (Stamp { lane, .. }, _) = self.board.check(payload)?;
        let had_one = std::mem::replace(&mut self.has_value[lane as usize], true);
        if had_one { Err(Fault::SecondValue { lane }) } else { Ok(()) }
    }

    pub fn end(&mut self) -> Result<(), Fault> {
        let (expected, got) = (self.has_value.len(), self.has_value.iter().filter(|&&has| has).count());
        match std::mem::replace(&mut self.is_caught_up, true) {
            true => Err(Fault::SecondEnd),
            false if got < expected => Err(Fault::EarlyEnd { expected, got }),
            false => Ok(()),
        }
    }

    pub fn live(&mut self, payload: &[u8]) -> Result<(), Fault> {
        let (Stamp { lane, sequence: got, .. }, skipped) = self.board.check(payload)?;
        match skipped {
            _ if !self.is_caught_up => Err(Fault::EarlyLive { lane }),
            0 => Ok(()),
            _ => Err(Fault::Gap { lane, expected: got.wrapping_sub(skipped), got }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    enum Step {
        Value(u32, u32),
        End,
        Live(u32, u32),
    }
    use Step::*;

    fn join(steps: &[Step]) -> Result<(), Fault> {
        let mut join = Join::new(2, Stamp::SIZE);
        let payload = |lane, sequence| Stamp { lane, sequence, time: 1 }.to_bytes();
        steps.iter().try_for_each(|step| match *step {
            Value(lane, sequence) => join.value(&payload(lane, sequence)),
            End => join.end(),
            Live(lane, sequence) => join.live(&payload(lane, sequence)),
        })
    }

    #[test]
    fn the_live_stream_must_start_right_after_the_value() {
        let then = |sequence| join(&[Value(1, 4), Value(0, 5), End, Live(1, sequence)]);
        assert_eq!(then(4), Err(Fault::Repeat { lane: 1, expected: 5, got: 4 }));
        assert_eq!(then(5), Ok(()));
        assert_eq!(then(6), Err(Fault::Gap { lane: 1, expected: 5, got: 6 }));
    }

    #[test]
    fn the_end_marker_must_follow_exactly_one_value_for_each_lane() {
        assert_eq!(join(&[Value(0, 0), End]), Err(Fault::EarlyEnd { expected: 2, got: 1 }));
        assert_eq!(join(&[Value(0, 0), Value(0, 1)]), Err(Fault::SecondValue { lane: 0 }));
        assert_eq!(join(&[Value(0, 0), Live(0, 1)]), Err(Fault::EarlyLive { lane: 0 }));
        assert_eq!(join(&[Value(0, 0), Value(1, 0), End, End]), Err(Fault::SecondEnd));
    }
}
