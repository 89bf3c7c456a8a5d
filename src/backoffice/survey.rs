//! Asking every shard.

use std::time::Duration;

use super::Office;
use crate::broker::{Part, ShardId};
use crate::session::Sessions;
use crate::shard::Stopped;
use crate::time::Time;

/// How soon to look again at something that waits for the disk.
pub const DISK_PAUSE: Duration = Duration::from_millis(1);

impl Office {
    /// Each shard's answer, in their order.
    pub(super) async fn on_all<T: Send + 'static>(
        &self,
        visit: impl FnOnce(&mut Sessions) -> T + Clone + Send + 'static,
    ) -> Result<Vec<T>, Stopped> {
        let mut answers = Vec::new();
        for answer in Vec::from_iter(self.controls.shards().map(|shard| self.controls.visit(shard, visit.clone()))) {
            answers.push(answer.await?);
        }
        Ok(answers)
    }

    /// Goes through a list of every shard's, a part at a time, and gives `take` each row.
    pub(super) async fn scan<T: Send + 'static>(
        &self,
        part: impl FnOnce(&mut Sessions, usize) -> Part<T> + Copy + Send + 'static,
        mut take: impl FnMut(ShardId, T),
    ) -> Result<(), Stopped> {
        for shard in self.controls.shards() {
            let mut next = Some(0);
            while let Some(from) = next {
                let part = self.controls.visit(shard, move |sessions| part(sessions, from)).await?;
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
            while let Err(known) = self.controls.visit(shard, move |it| it.broker.commit_as_operator(position)).await? {
                position = known;
                tokio::time::sleep(DISK_PAUSE).await;
            }
        }
        Ok(())
    }

    /// By the shards' clock.
    pub(super) fn now(&self) -> Time {
        self.controls.now()
    }

    /// Milliseconds since 1970 by the system's clock, as it is set now.
    pub(super) fn timestamp(&self, time: Time) -> u64 {
        self.controls.reading().wall_at(time).0
    }
}

pub fn seconds_since(then: Time, now: Time) -> f64 {
    now.0.saturating_sub(then.0) as f64 / 1000.0
}

/// To a tenth, which is all that an estimate is good for.
pub fn rounded(rate: f64) -> f64 {
    (rate * 10.0).round() / 10.0
}
