//! Holds the input that a connection has not yet used, and joins the frames that arrive in pieces. Parsing them is left
//! to the protocol.

use super::conversation::Stop;

/// The least to copy at a time when a parser cannot say how much more it needs.
const MIN_TOP_UP: usize = 256;

/// The bytes that a connection has received and not yet used. Most are parsed in place and never come here.
#[derive(Default)]
pub struct Input {
    kept: Vec<u8>,
    /// How much of `kept` has been used.
    used: usize,
    /// How many bytes must be kept before it is worth parsing again.
    need: usize,
}

impl Input {
    pub fn held_bytes(&self) -> usize {
        self.kept.len()
    }

    /// Runs `parse` over what was kept and then `fresh`. It takes whole frames off the front of the slice.
    ///
    /// Memory grows with the bytes that have come, never with what a frame claims.
    pub fn feed(&mut self, mut fresh: &[u8], mut parse: impl FnMut(&mut &[u8]) -> Stop) -> Stop {
        while self.used < self.kept.len() {
            // Copy only enough to finish the frame at hand, and then go on in place.
            let missing = self.need.saturating_sub(self.kept.len() - self.used);
            let top_up = &fresh[..missing.max(MIN_TOP_UP).min(fresh.len())];
            self.kept.extend_from_slice(top_up);
            if top_up.len() < missing {
                return Stop::Need(self.need);
            }
            let mut rest = &self.kept[self.used..];
            let stop = parse(&mut rest);
            if rest.len() <= top_up.len() {
                fresh = &fresh[top_up.len() - rest.len()..];
                *self = Self::default();
            } else {
                fresh = &fresh[top_up.len()..];
                self.used = self.kept.len() - rest.len();
            }
            match stop {
                Stop::Need(need) => self.expect(need),
                _ => return self.keep(fresh, stop),
            }
        }
        let stop = parse(&mut fresh);
        self.keep(fresh, stop)
    }

    fn expect(&mut self, need: usize) {
        if self.used > 0 {
            // The start of the next frame must not keep the memory of all that came before it.
            (self.kept, self.used) = (self.kept[self.used..].to_vec(), 0);
        }
        self.need = need.max(self.kept.len() + 1);
    }

    fn keep(&mut self, rest: &[u8], stop: Stop) -> Stop {
        self.kept.extend_from_slice(rest);
        match stop {
            Stop::Need(need) => self.expect(need),
            _ => self.need = 0,
        }
        stop
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn frames_come_out_whole_and_once_however_they_are_cut_and_halted(
            sizes in proptest::collection::vec(2..700usize, 0..12),
            cuts in proptest::collection::vec(1..900usize, 1..9),
            halts in proptest::collection::vec(any::<bool>(), 0..12),
        ) {
            let frames: Vec<Vec<u8>> = (0..).zip(&sizes).map(|(n, &size)| {
                (size as u16).to_le_bytes().into_iter().chain(std::iter::repeat(n)).take(size).collect()
            }).collect();
            let (mut input, mut seen, mut halts) = (Input::default(), Vec::new(), halts.into_iter());
            let mut parse = |bytes: &mut &[u8]| loop {
                let [low, high, ..] = **bytes else { return Stop::Need(2) };
                let size = usize::from(u16::from_le_bytes([low, high]));
                if bytes.len() >= size && halts.next() == Some(true) {
                    return Stop::Yield;
                }
                let Some(frame) = bytes.split_off(..size) else { return Stop::Need(size) };
                seen.push(frame.to_vec());
            };

            let stream = frames.concat();
            let mut rest = &stream[..];
            for cut in cuts.iter().cycle() {
                let mut piece = rest.split_off(..rest.len().min(*cut)).unwrap();
                while matches!(input.feed(piece, &mut parse), Stop::Yield) {
                    piece = &[];
                }
                if rest.is_empty() {
                    break;
                }
            }
            prop_assert_eq!(seen, frames);
            prop_assert_eq!(input.kept.capacity(), 0);
        }
    }
}
