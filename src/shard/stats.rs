//! The figures that a shard reports for monitoring. Formatting them is left to the HTTP API.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::broker::Summary;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ShardStats {
    pub summary: Summary,
    /// The CPU time of the shard's thread since the start, in the kernel too.
    pub cpu: Duration,
    pub syncs: Syncs,
    /// The most connections that the broker takes.
    pub connection_limit: usize,
}

/// How long the log's synced writes have taken.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Syncs {
    /// How many syncs took up to each of [`Syncs::BOUNDS`] and more than the one before. The last count has the rest.
    pub counts: [u64; Syncs::BOUNDS.len() + 1],
    pub total: Duration,
}

impl Syncs {
    /// The upper bounds of the histogram's buckets, in seconds.
    pub const BOUNDS: [f64; 12] = [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 2.5];

    pub fn note(&mut self, time: Duration) {
        self.counts[Self::BOUNDS.partition_point(|&bound| bound < time.as_secs_f64())] += 1;
        self.total += time;
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }
}
