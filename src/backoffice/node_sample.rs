//! Reads one node's figures. Putting those of a cluster's nodes together is left to `sample`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use super::Office;
use super::query::{Miss, Query, Target};
use crate::broker::Summary;
use crate::catalog::NodeId;
use crate::context::Counts;
use crate::placement::ShardId;
use crate::shard::{ShardStats, Stopped};

#[derive(Serialize, Deserialize)]
pub struct NodeSample {
    pub node: NodeId,
    /// The node's address, which a single node lacks.
    pub name: Option<String>,
    /// When its process started, in milliseconds since 1970. Its counters started then too.
    pub started_at: u64,
    /// Each shard's summary has both its home and the owners that run on it.
    pub shards: Vec<ShardStats>,
    /// The partitions of those owners.
    pub partitions: Vec<ShardId>,
    /// The nodes that have a copy of one of those which is not in step.
    pub lagging_nodes: BTreeSet<String>,
    pub memory_budget: usize,
    /// The shards come first, and then the owners.
    pub memory_shares: Vec<MemoryShare>,
    pub resident_bytes: u64,
    pub disk_free_bytes: u64,
}

/// One broker's share of the memory budget, which it must keep to whatever the others on its shard use.
#[derive(Serialize, Deserialize)]
pub struct MemoryShare {
    pub shard: usize,
    /// It is there if the broker is a cluster's owner.
    pub partition: Option<ShardId>,
    pub used_bytes: usize,
    pub max_bytes: usize,
}

/// The highest counts that each shard has shown.
///
/// An owner that goes leaves its counts to its shard's home. If that happens after the home has been read and before the
/// owner is, they are missing from that one reading.
#[derive(Clone, Default)]
pub struct Peaks(Arc<Mutex<BTreeMap<usize, Counts>>>);

/// Any home of a node stands for the whole node in this query.
#[derive(Clone, Serialize, Deserialize)]
pub struct TakeSample;

impl Query for TakeSample {
    type Answer = NodeSample;

    async fn answer(self, office: &Office, _: Target) -> Result<NodeSample, Miss> {
        Ok(NodeSample::take(office).await?)
    }
}

impl MemoryShare {
    fn of(shard: usize, partition: Option<ShardId>, summary: &Summary) -> Self {
        Self { shard, partition, used_bytes: summary.memory_bytes, max_bytes: summary.memory_share }
    }

    pub fn is_short(&self) -> bool {
        self.used_bytes > self.max_bytes / 8 * 7
    }
}

impl Peaks {
    fn keep_from_falling(&self, shard: usize, counts: &mut Counts) {
        let mut peaks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let peak = peaks.entry(shard).or_default();
        *peak = peak.highest(*counts);
        *counts = *peak;
    }
}

impl NodeSample {
    pub async fn take(office: &Office) -> Result<Self, Stopped> {
        let Office { controls, disk, .. } = office;
        let mut shards = Vec::<ShardStats>::new();
        for stats in Vec::from_iter(controls.shards().map(|shard| controls.stats(shard))) {
            shards.push(stats.await?);
        }
        let (memory_budget, partitions) = office.look(|it| (it.limits().memory, it.placement().shards())).await?;
        let memory_shares =
            Vec::from_iter(shards.iter().enumerate().map(|(shard, it)| MemoryShare::of(shard, None, &it.summary)));
        let mut sample = Self {
            node: office.node(),
            name: office.name_of(Some(office.node())),
            started_at: office.started_at.millis(),
            shards,
            partitions: partitions.collect(),
            lagging_nodes: BTreeSet::new(),
            memory_budget,
            memory_shares,
            resident_bytes: resident_bytes().unwrap_or(0),
            disk_free_bytes: disk.free_space().unwrap_or(0),
        };
        if office.peering.is_some() {
            sample.add_owners(office).await?;
        }
        Ok(sample)
    }

    /// Adds the figures of the owners that are on this node, and keeps only their partitions.
    async fn add_owners(&mut self, Office { controls, peaks, .. }: &Office) -> Result<(), Stopped> {
        let ask = |partition| (partition, controls.run_on_owner(partition, |it| Summary::of(&it.broker)));
        for (partition, summary) in Vec::from_iter(self.partitions.drain(..).map(ask)) {
            let (Ok(summary), count) = (summary.await, self.shards.len()) else { continue };
            let shard = partition.index() % count;
            self.shards[shard].summary.add_owner(&summary);
            self.memory_shares.push(MemoryShare::of(shard, Some(partition), &summary));
            self.partitions.push(partition);
        }
        for shard in controls.shards() {
            peaks.keep_from_falling(shard.index(), &mut self.shards[shard.index()].summary.counts);
            let lagging = controls.run(shard, |it| it.broker.cluster.as_ref().map(|cluster| cluster.lagging_nodes()));
            self.lagging_nodes.extend(lagging.await?.into_iter().flatten());
        }
        Ok(())
    }

    pub fn sum<T: std::iter::Sum>(&self, figure: impl Fn(&Summary) -> T) -> T {
        self.shards.iter().map(|shard| figure(&shard.summary)).sum()
    }

    pub fn connection_limit(&self) -> usize {
        self.shards.first().map_or(0, |shard| shard.connection_limit)
    }

    /// Whether the two are from one run of one node, so that their counters can be compared.
    pub fn is_same_run(&self, other: &Self) -> bool {
        (self.node, self.started_at) == (other.node, other.started_at)
    }

    /// Gives the words that name the node in a sentence, which a single node does not need.
    pub fn on(&self) -> String {
        self.name.as_ref().map(|name| format!(" on {name}")).unwrap_or_default()
    }
}

fn resident_bytes() -> Option<u64> {
    let pages: u64 = fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}
