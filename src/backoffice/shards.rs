//! Sends a request to every shard and collects the answers, and converts the shards' times. What to ask is left to the
//! routes.

use std::time::Duration;

use super::Office;
use crate::context::Part;
use crate::placement::ShardId;
use crate::session::Sessions;
use crate::shard::Stopped;
use crate::time::Time;

/// How soon to look again at something that waits for the disk.
pub const DISK_PAUSE: Duration = Duration::from_millis(1);

impl Office {
    /// Runs `call` on every shard, and returns the answers in the order of the shards.
    pub(super) async fn on_all<T: Send + 'static>(
        &self,
        call: impl FnOnce(&mut Sessions) -> T + Clone + Send + 'static,
    ) -> Result<Vec<T>, Stopped> {
        let mut answers = Vec::new();
        for answer in Vec::from_iter(self.controls.shards().map(|shard| self.controls.run(shard, call.clone()))) {
            answers.push(answer.await?);
        }
        Ok(answers)
    }

    /// Reads a list from each shard in bounded parts, so that no shard is held up for long, and passes each row to
    /// `take`.
    pub(super) async fn scan<T: Send + 'static>(
        &self,
        part: impl FnOnce(&mut Sessions, usize) -> Part<T> + Copy + Send + 'static,
        mut take: impl FnMut(ShardId, T),
    ) -> Result<(), Stopped> {
        for shard in self.controls.shards() {
            let mut next = Some(0);
            while let Some(from) = next {
                let part = self.controls.run(shard, move |sessions| part(sessions, from)).await?;
                part.rows.into_iter().for_each(|row| take(shard, row));
                next = part.next;
            }
        }
        Ok(())
    }

    /// Returns once all that the shards have removed so far would stay removed after a crash.
    pub(super) async fn commit(&self) -> Result<(), Stopped> {
        for shard in self.controls.shards() {
            let mut position = None;
            while let Err(known) = self.controls.run(shard, move |it| it.admin().partition().commit(position)).await? {
                position = known;
                tokio::time::sleep(DISK_PAUSE).await;
            }
        }
        Ok(())
    }

    /// Returns the time on the shards' clock.
    pub(super) fn now(&self) -> Time {
        self.controls.now()
    }

    /// Converts a time on the shards' clock to milliseconds since 1970, by the system's clock as it is set now.
    pub(super) fn timestamp(&self, time: Time) -> u64 {
        self.controls.reading().wall_at(time).0
    }
}

pub fn seconds_since(then: Time, now: Time) -> f64 {
    now.0.saturating_sub(then.0) as f64 / 1000.0
}

/// Rounds a rate to a tenth, which is all the precision that its estimate has.
pub fn rounded(rate: f64) -> f64 {
    (rate * 10.0).round() / 10.0
}
