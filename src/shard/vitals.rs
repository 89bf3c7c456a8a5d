//! What a shard's thread can say of itself.

use std::time::Duration;

use crate::broker::Summary;

#[derive(Clone, Debug, Default)]
pub struct Vitals {
    pub summary: Summary,
    /// Since the start, in the kernel too.
    pub cpu: Duration,
    pub syncs: Syncs,
    /// The most connections that the broker takes.
    pub connection_limit: usize,
}

/// How long the log's synced writes have taken.
#[derive(Clone, Copy, Debug, Default)]
pub struct Syncs {
    /// Those within each of [`Syncs::BOUNDS`] and not the one before, and last the rest.
    pub counts: [u64; Self::BOUNDS.len() + 1],
    pub total: Duration,
}

impl Syncs {
    /// In seconds.
    pub const BOUNDS: [f64; 12] = [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 2.5];

    pub fn note(&mut self, time: Duration) {
        self.counts[Self::BOUNDS.partition_point(|&bound| bound < time.as_secs_f64())] += 1;
        self.total += time;
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }
}
