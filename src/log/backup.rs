//! Tracks the backup that is copying the log, so that the log keeps the segments which it has yet to copy.
//!
//! The copying itself is done by the backup, which reads the segment files directly.

/// The state of the one backup that may be under way.
#[derive(Default)]
pub struct Backup {
    /// The position from which the log is still to be copied, or `None` if there is no backup.
    uncopied_from: Option<u64>,
    is_paused: bool,
}

impl Backup {
    /// Starts a backup of the log from `start`. The log's writes are paused until [`Backup::unpause`].
    pub fn paused_at(start: u64) -> Self {
        Self { uncopied_from: Some(start), is_paused: true }
    }

    /// Whether the backup keeps new writes from starting.
    #[inline]
    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    pub fn unpause(&mut self) {
        self.is_paused = false;
    }

    /// Notes that the backup has copied everything before `position`. Returns false if it has been cancelled.
    pub fn advance(&mut self, position: u64) -> bool {
        self.uncopied_from.as_mut().map(|from| *from = position).is_some()
    }

    /// Returns whether everything before `start` may be deleted. On a full disk the log needs the space more than the
    /// backup needs its copy, so a backup that is in the way is cancelled.
    pub fn allows_release(&mut self, start: u64, is_disk_full: bool) -> bool {
        let is_in_the_way = self.uncopied_from.is_some_and(|from| from < start);
        if is_in_the_way && is_disk_full {
            *self = Self::default();
        }
        !is_in_the_way || is_disk_full
    }
}
