//! Follows a subscriber that may skip messages, on a feed that goes round its lanes.

use super::{Fault, Stamp, read_stamp};

/// Where each lane stands, as on a board of quotes. A lane may jump ahead, but never go back.
pub struct Board {
    size: usize,
    next: Box<[u32]>,
}

impl Board {
    /// Makes a board for a subscriber that joins once `sent` messages have been published.
    pub fn new(lanes: u32, sent: u64, size: usize) -> Self {
        Self { size, next: positions(lanes, sent).collect() }
    }

    /// Returns the message's stamp, and how many of its lane were skipped before it.
    pub fn check(&mut self, payload: &[u8]) -> Result<(Stamp, u32), Fault> {
        let stamp = read_stamp(payload, self.size)?;
        let Stamp { lane, sequence: got, .. } = stamp;
        let next = self.next.get_mut(lane as usize).ok_or(Fault::Stray { lane })?;
        let skipped = got.wrapping_sub(*next);
        if skipped.cast_signed() < 0 {
            return Err(Fault::Repeat { lane, expected: *next, got });
        }
        *next = got.wrapping_add(1);
        Ok((stamp, skipped))
    }

    /// Returns how many lanes lack their newest message, once `sent` messages have been published.
    pub fn outdated(&self, sent: u64) -> usize {
        positions(self.next.len() as u32, sent).zip(&self.next).filter(|(position, next)| position != *next).count()
    }
}

/// Returns each lane's next sequence number after `sent` messages.
fn positions(lanes: u32, sent: u64) -> impl Iterator<Item = u32> {
    (0..lanes).map(move |lane| sent.saturating_sub(lane.into()).div_ceil(lanes.into()) as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lane_may_skip_but_not_go_back_and_is_outdated_until_its_newest_comes() {
        let mut board = Board::new(3, 4, Stamp::SIZE);
        assert_eq!([4, 5, 11].map(|sent| board.outdated(sent)), [0, 1, 3]);

        let mut skipped = |lane, sequence| board.check(&Stamp { lane, sequence, time: 1 }.to_bytes()).map(|it| it.1);
        assert_eq!(skipped(1, 3), Ok(2));
        assert_eq!(skipped(0, 1), Err(Fault::Repeat { lane: 0, expected: 2, got: 1 }));
        assert_eq!(board.outdated(11), 2);
    }
}
