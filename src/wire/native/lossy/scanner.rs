//! Finds where frames start in a stream's bytes, without ever holding a large frame whole.

use std::mem;

use crate::wire::native::Head;

/// How much of a frame is gathered before it is passed on. No datagram holds more.
const FRONT_BYTES: usize = 2048;

pub enum Piece<'a> {
    /// All of a frame, or the first [`FRONT_BYTES`] of a longer one.
    Front(Head, &'a [u8]),
    /// The continuation of a long frame, or bytes that are not a frame.
    Rest(&'a [u8]),
}

pub struct FrameScanner {
    /// The start of a frame whose first [`FRONT_BYTES`] have not all arrived.
    partial: Vec<u8>,
    /// How many bytes are to come before the next frame.
    rest: usize,
}

impl FrameScanner {
    pub fn new(preface_len: usize) -> Self {
        Self { partial: Vec::new(), rest: preface_len }
    }

    /// Whether the pieces so far end where a frame does.
    pub fn is_between_frames(&self) -> bool {
        self.rest == 0
    }

    /// Gives `take` every byte once, in order.
    pub fn feed(&mut self, mut bytes: &[u8], mut take: impl FnMut(Piece<'_>)) {
        while !bytes.is_empty() {
            if self.rest > 0 {
                let (rest, after) = bytes.split_at(self.rest.min(bytes.len()));
                (self.rest, bytes) = (self.rest - rest.len(), after);
                take(Piece::Rest(rest));
            } else if self.partial.is_empty() && front_len(bytes) <= bytes.len() {
                let (front, after) = bytes.split_at(front_len(bytes));
                bytes = after;
                take(self.begin(front));
            } else {
                let (more, after) = bytes.split_at((front_len(&self.partial) - self.partial.len()).min(bytes.len()));
                bytes = after;
                self.partial.extend_from_slice(more);
                if self.partial.len() == front_len(&self.partial) {
                    let front = mem::take(&mut self.partial);
                    take(self.begin(&front));
                }
            }
        }
    }

    fn begin<'a>(&mut self, front: &'a [u8]) -> Piece<'a> {
        let head = Head::peek(front).ok().flatten();
        // Bytes that are not a frame pass through, since the reader of the frames will report them and end the
        // connection.
        self.rest = head.map_or(usize::MAX, |head| head.size - front.len());
        head.map_or(Piece::Rest(front), |head| Piece::Front(head, front))
    }
}

fn front_len(bytes: &[u8]) -> usize {
    Head::peek(bytes).ok().flatten().map_or(Head::SIZE, |head| head.size.min(FRONT_BYTES))
}
