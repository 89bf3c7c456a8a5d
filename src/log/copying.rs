//! Letting a backup copy the log while it goes on.

use super::{Log, Manifest, Stage};

/// What a backup asks of the log.
#[derive(Clone, Copy)]
pub(super) struct Hold {
    /// No write may start.
    is_paused: bool,
    /// All from here on is still to be copied.
    from: u64,
}

impl Log {
    /// Gives the manifest of a log that ends with the writes so far, and starts no more until [`Log::unpause`].
    ///
    /// If every shard does so before any goes on, their copies together are as a crash would have left them.
    pub fn pause_for_copy(&mut self) -> Manifest {
        let (start, end) = (self.moving_start, self.tail.position);
        self.hold = Some(Hold { is_paused: true, from: start });
        Manifest { start, synced: end, end: end.next_multiple_of(self.segments.size), ..self.space.manifest }
    }

    pub fn unpause(&mut self) {
        self.hold.iter_mut().for_each(|hold| hold.is_paused = false);
    }

    /// Notes that the copy has come this far. Says whether all that it has read was still the log's.
    pub fn advance_copy(&mut self, from: u64) -> bool {
        self.hold.as_mut().map(|hold| hold.from = from).is_some()
    }

    pub fn end_copy(&mut self) {
        self.hold = None;
    }

    #[inline]
    pub(super) fn is_paused(&self) -> bool {
        self.hold.is_some_and(|hold| hold.is_paused) && self.stage == Stage::Open
    }

    /// Whether all before `start` may go. A full disk needs the room more than a backup needs its copy.
    pub(super) fn may_give_up(&mut self, start: u64) -> bool {
        let (is_needed, is_short) = (|hold: &Hold| hold.from < start, self.is_short_of_space());
        self.hold.take_if(|hold| is_short && is_needed(hold));
        !self.hold.as_ref().is_some_and(is_needed)
    }
}
