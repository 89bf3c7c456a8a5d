//! Adds up the nodes' figures into one sample, and keeps those of the last quarter of an hour. The overview and the
//! metrics present them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use utoipa::openapi::ObjectBuilder;
use utoipa::{PartialSchema, ToSchema};

use super::Office;
use super::error::ApiError;
use super::node_sample::{NodeSample, TakeSample};
use super::query::Target;
use crate::broker::Summary;
use crate::context::{Counter, Counts};
use crate::placement::{ShardId, ShardSet};
use crate::shard::ShardStats;
use crate::time::Time;

const EVERY: Duration = Duration::from_secs(5);
const KEPT: usize = 181;

pub struct Sample {
    pub at: Time,
    /// The nodes that have answered, in the order of their numbers.
    pub nodes: Vec<NodeSample>,
    /// The counters of all their shards, added up.
    pub counts: Counts,
}

/// The recent samples, the oldest first.
pub type History = VecDeque<Arc<Sample>>;

/// The broker's figures at one moment. Messages and bytes in and out, dropped, dead, refused, syncs, sync_seconds,
/// cpu_seconds and messages_routed count from the broker's start. In a cluster the figures are sums over `nodes`, so
/// only two samples that have the same `nodes` give a rate.
#[derive(Serialize, ToSchema)]
#[schema(as = Sample)]
pub struct SampleView {
    at: u64,
    messages_in: u64,
    bytes_in: u64,
    messages_out: u64,
    bytes_out: u64,
    #[schema(schema_with = dropped_schema)]
    dropped: BTreeMap<&'static str, u64>,
    #[schema(schema_with = dead_schema)]
    dead: BTreeMap<&'static str, u64>,
    #[schema(schema_with = refused_schema)]
    refused: BTreeMap<&'static str, u64>,
    connections: usize,
    /// The connections that have messages in their outboxes.
    congested_connections: usize,
    subscriptions: usize,
    backlogs: usize,
    waiting: u64,
    waiting_bytes: u64,
    /// The messages that are to be routed later. They do not count as waiting.
    scheduled: u64,
    unacknowledged: u64,
    last_values: usize,
    /// The bytes that count against limits.memory_bytes.
    memory_bytes: usize,
    resident_bytes: u64,
    disk_bytes: u64,
    disk_free_bytes: u64,
    syncs: u64,
    sync_seconds: f64,
    shards: Vec<ShardView>,
    /// The nodes of a cluster that have answered.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    nodes: Vec<NodeView>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = SampledNode)]
struct NodeView {
    address: String,
    started_at: u64,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Shard)]
struct ShardView {
    /// The node of a cluster that runs it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    node: Option<String>,
    cpu_seconds: f64,
    connections: usize,
    messages_routed: u64,
    memory_bytes: usize,
}

/// Describes an object that has a count for each of these reasons.
fn reasons_schema(reasons: &[(&str, Counter)]) -> ObjectBuilder {
    let add = |object: ObjectBuilder, &(name, _): &(&str, _)| object.property(name, u64::schema()).required(name);
    reasons.iter().fold(ObjectBuilder::new(), add)
}

fn dropped_schema() -> ObjectBuilder {
    reasons_schema(&Counter::DROPPED)
}

fn dead_schema() -> ObjectBuilder {
    reasons_schema(&Counter::DEAD)
}

fn refused_schema() -> ObjectBuilder {
    reasons_schema(&Counter::REFUSED)
}

impl Office {
    /// Takes a sample of all the nodes that answer, with one call to each.
    pub(super) async fn sample(&self) -> Result<Sample, ApiError> {
        let nodes = Vec::from_iter(self.nodes().into_iter().map(|node| Target::home(node, ShardId(0)).optional()));
        // The time is taken first, since the others' figures would otherwise seem as late as a silent node's failure.
        let at = self.now();
        Ok(Sample::new(at, self.on_all(&nodes, TakeSample).await?.into_iter().map(|(_, node)| node).collect()))
    }

    /// Takes a sample every few seconds until the broker stops, so that a console that is opened after some trouble
    /// began can show its beginning.
    pub async fn keep_history(self) {
        while let Ok(sample) = self.sample().await {
            self.history.send_modify(|history| {
                history.drain(..history.len().saturating_sub(KEPT - 1));
                history.push_back(Arc::new(sample));
            });
            tokio::time::sleep(EVERY).await;
        }
    }
}

impl Sample {
    pub fn new(at: Time, nodes: Vec<NodeSample>) -> Self {
        let mut counts = Counts::default();
        nodes.iter().flat_map(|node| &node.shards).for_each(|shard| counts += shard.summary.counts);
        Self { at, nodes, counts }
    }

    pub fn shards(&self) -> impl Iterator<Item = &ShardStats> {
        self.nodes.iter().flat_map(|node| &node.shards)
    }

    /// Gives the partitions whose figures it has.
    pub fn partitions(&self) -> ShardSet {
        self.nodes.iter().flat_map(|node| &node.partitions).copied().collect()
    }

    /// Gives the owners of those partitions, for queries that go with this sample and wait for none of them.
    pub fn owners(&self) -> Vec<Target> {
        self.partitions().map(|partition| Target::owner(partition).optional()).collect()
    }

    pub fn sum<T: std::iter::Sum>(&self, figure: impl Fn(&Summary) -> T) -> T {
        self.shards().map(|shard| figure(&shard.summary)).sum()
    }

    pub fn sum_of_nodes<T: std::iter::Sum>(&self, figure: impl Fn(&NodeSample) -> T) -> T {
        self.nodes.iter().map(figure).sum()
    }

    /// Gives a figure of the catalog, which every shard has a copy of.
    pub fn of_catalog(&self, figure: impl Fn(&Summary) -> usize) -> usize {
        self.shards().map(|shard| figure(&shard.summary)).max().unwrap_or(0)
    }

    pub fn backlogs(&self) -> usize {
        self.sum(|it| it.subject_queues) + self.of_catalog(|it| it.durables + it.named_queues)
    }

    /// Pairs each node with its figures in an earlier sample, unless it has restarted since or was absent then.
    pub fn since<'a>(&'a self, before: &'a Self) -> impl Iterator<Item = (&'a NodeSample, &'a NodeSample)> {
        self.nodes.iter().filter_map(|now| Some((now, before.nodes.iter().find(|it| it.is_same_run(now))?)))
    }

    pub fn view(&self, office: &Office) -> SampleView {
        use Counter::*;
        let shard = |node: &NodeSample, ShardStats { summary, cpu, .. }: &ShardStats| ShardView {
            node: node.name.clone(),
            cpu_seconds: cpu.as_secs_f64(),
            connections: summary.connections,
            messages_routed: summary.counts[Routed],
            memory_bytes: summary.memory_bytes,
        };
        let node = |it: &NodeSample| Some(NodeView { address: it.name.clone()?, started_at: it.started_at });
        let of = |counters: &[(&'static str, Counter)]| {
            BTreeMap::from_iter(counters.iter().map(|&(key, it)| (key, self.counts[it])))
        };
        SampleView {
            at: office.timestamp(self.at),
            messages_in: self.counts[MessagesIn],
            bytes_in: self.counts[BytesIn],
            messages_out: self.counts[MessagesOut],
            bytes_out: self.counts[BytesOut],
            dropped: of(&Counter::DROPPED),
            dead: of(&Counter::DEAD),
            refused: of(&Counter::REFUSED),
            connections: self.sum(|it| it.connections),
            congested_connections: self.sum(|it| it.congested),
            subscriptions: self.sum(|it| it.subscriptions),
            backlogs: self.backlogs(),
            waiting: self.sum(|it| it.waiting),
            waiting_bytes: self.sum(|it| it.waiting_bytes),
            scheduled: self.sum(|it| it.scheduled),
            unacknowledged: self.sum(|it| it.unacknowledged),
            last_values: self.sum(|it| it.last_values),
            memory_bytes: self.sum(|it| it.memory_bytes),
            resident_bytes: self.sum_of_nodes(|it| it.resident_bytes),
            disk_bytes: self.sum(|it| it.disk_bytes),
            disk_free_bytes: self.sum_of_nodes(|it| it.disk_free_bytes),
            syncs: self.shards().map(|it| it.syncs.count()).sum::<u64>(),
            sync_seconds: self.shards().map(|it| it.syncs.total).sum::<Duration>().as_secs_f64(),
            shards: self.nodes.iter().flat_map(|node| node.shards.iter().map(move |it| shard(node, it))).collect(),
            nodes: self.nodes.iter().filter_map(node).collect(),
        }
    }
}
