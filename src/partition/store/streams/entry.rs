//! What a stream's index says of one message.

use std::ops::Range;

use super::subjects::SubjectKey;
use crate::log::Place;
use crate::time::Timestamp;

/// It takes 28 bytes. With 4 for its number, and 4 in its subject's list, that is all that a message costs in memory
/// while it is in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, packed(4))]
pub struct Entry {
    /// A position in the log, or else [`Entry::FILED`] with the number of a page and a place in that.
    position: u64,
    time: u64,
    /// The size of the log's record, or of the message in its page.
    len: u32,
    pub subject: SubjectKey,
    /// What the message counts for against the stream's limit on bytes.
    pub size: u32,
}

impl Entry {
    const FILED: u64 = 1 << 63;

    #[inline]
    pub(super) fn logged(place: Place, time: Timestamp, subject: SubjectKey, size: u32) -> Self {
        Self { position: place.position, time: time.0, len: place.size, subject, size }
    }

    #[inline]
    pub(super) fn filed(page: u32, bytes: Range<u32>, time: Timestamp, subject: SubjectKey, size: u32) -> Self {
        let position = Self::FILED | u64::from(page) << 32 | u64::from(bytes.start);
        Self { position, time: time.0, len: bytes.end - bytes.start, subject, size }
    }

    /// Gives the place of its record in the log, unless it is filed.
    #[inline]
    pub fn place(self) -> Option<Place> {
        (self.position < Self::FILED).then_some(Place { position: self.position, size: self.len })
    }

    /// Gives the page of a filed message, and its bytes there.
    #[inline]
    pub(super) fn in_page(self) -> (u32, Range<usize>) {
        let start = self.position as u32 as usize;
        (((self.position - Self::FILED) >> 32) as u32, start..start + self.len as usize)
    }

    #[inline]
    pub fn time(self) -> Timestamp {
        Timestamp(self.time)
    }
}
