//! Encoded bytes on their way to a socket.

use std::ops::Range;
use std::rc::Rc;

use super::meter::Waiting;
use crate::message::stored::MessageId;
use crate::message::{LARGE, MessageRef, SharedMessage};
use crate::routing::SubscriptionKey;

/// Bytes to send, with the large payloads among them held by reference.
#[derive(Default)]
pub struct Output {
    bytes: Vec<u8>,
    splices: Vec<Splice>,
    spliced_len: usize,
    /// The messages that are settled once the socket has taken these bytes.
    pub(super) receipts: Vec<(SubscriptionKey, MessageId)>,
    /// Its large messages are held here, so that they count against the memory budget.
    pub(super) large: Vec<Rc<Waiting>>,
}

/// A part of a held message, which belongs at an offset in the bytes.
struct Splice {
    at: usize,
    message: SharedMessage,
    part: Range<usize>,
}

impl Output {
    /// The buffer to append to.
    #[inline]
    pub fn bytes(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }

    /// Appends the last `len` bytes of a message: its payload, or all of it.
    #[inline(always)]
    pub fn put_end_of(&mut self, message: &MessageRef<'_>, len: usize) {
        self.put_part_of(message, message.size() - len..message.size());
    }

    #[inline(always)]
    pub fn put_part_of(&mut self, message: &MessageRef<'_>, part: Range<usize>) {
        if part.len() < LARGE {
            self.bytes.extend_from_slice(&message.as_bytes()[part]);
        } else {
            self.splice(message, part);
        }
    }

    #[inline(never)]
    fn splice(&mut self, message: &MessageRef<'_>, part: Range<usize>) {
        self.spliced_len += part.len();
        self.splices.push(Splice { at: self.bytes.len(), message: message.share(), part });
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len() + self.spliced_len
    }

    /// The memory of its own that it takes.
    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The pieces to send, in order, leaving out the first `skip` bytes. None is empty.
    pub fn chunks(&self, mut skip: usize) -> impl Iterator<Item = &[u8]> {
        let mut start = 0;
        let around_splices = self.splices.iter().flat_map(move |splice| {
            let before = &self.bytes[std::mem::replace(&mut start, splice.at)..splice.at];
            [before, &splice.message.as_bytes()[splice.part.clone()]]
        });
        let last = &self.bytes[self.splices.last().map_or(0, |splice| splice.at)..];
        around_splices.chain([last]).filter_map(move |chunk| {
            let skipped = skip.min(chunk.len());
            skip -= skipped;
            Some(&chunk[skipped..]).filter(|rest| !rest.is_empty())
        })
    }
}

/// Emptied outputs, kept for the next turn so that an idle connection needs none of its own.
#[derive(Default)]
pub struct OutputPool {
    spare: Vec<Output>,
    spare_bytes: usize,
}

impl OutputPool {
    const MAX_BYTES: usize = 16 * 1024 * 1024;

    pub fn take(&mut self) -> Output {
        let output = self.spare.pop().unwrap_or_default();
        self.spare_bytes -= output.bytes.capacity();
        output
    }

    pub fn put(&mut self, mut output: Output) {
        let capacity = output.bytes.capacity();
        if capacity > 0 && self.spare_bytes + capacity <= Self::MAX_BYTES {
            output.bytes.clear();
            output.splices.clear();
            output.receipts.clear();
            output.large.clear();
            output.spliced_len = 0;
            self.spare_bytes += capacity;
            self.spare.push(output);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::Subject;
    use crate::message::{ConnectionId, Draft};

    #[test]
    fn a_send_can_resume_at_any_byte_around_large_payloads() {
        let (payload, mut encoded) = ((0..LARGE).map(|n| n as u8).collect::<Vec<_>>(), Vec::new());
        let message =
            MessageRef::new(ConnectionId(1), Draft::new(Subject::new("a").unwrap(), &payload).encode(&mut encoded));
        let mut output = Output::default();
        output.bytes().extend(b"head");
        output.put_end_of(&message, LARGE);
        output.put_end_of(&message, LARGE);
        output.put_end_of(&message, 2);

        let whole = [b"head", &payload[..], &payload, &payload[LARGE - 2..]].concat();
        assert_eq!((output.len(), output.bytes().len()), (whole.len(), 6));
        for skip in [0, 3, 4, 5, LARGE + 4, 2 * LARGE + 5, whole.len()] {
            assert_eq!(output.chunks(skip).collect::<Vec<_>>().concat(), whole[skip..]);
        }
    }
}
