//! Adds up the shards' figures into one sample, and keeps those of the last quarter of an hour. The overview and the
//! metrics present them.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use utoipa::openapi::ObjectBuilder;
use utoipa::{PartialSchema, ToSchema};

use super::Office;
use crate::broker::Summary;
use crate::context::{Counter, Counts};
use crate::shard::{ShardStats, Stopped};
use crate::time::Time;

const EVERY: Duration = Duration::from_secs(5);
const KEPT: usize = 181;

pub struct Sample {
    pub at: Time,
    pub shards: Vec<ShardStats>,
    /// The counters of all shards, added up.
    pub counts: Counts,
    pub resident_bytes: u64,
    pub disk_free_bytes: u64,
}

/// The recent samples, the oldest first.
pub type History = VecDeque<Arc<Sample>>;

/// The broker's figures at one moment. Messages and bytes in and out, dropped, dead, refused, syncs, sync_seconds,
/// cpu_seconds and messages_routed count from the broker's start.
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
}

#[derive(Serialize, ToSchema)]
#[schema(as = Shard)]
struct ShardView {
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
    pub(super) async fn sample(&self) -> Result<Sample, Stopped> {
        let (mut shards, mut counts) = (Vec::new(), Counts::default());
        for stats in Vec::from_iter(self.controls.shards().map(|shard| self.controls.stats(shard))) {
            shards.push(stats.await?);
        }
        shards.iter().for_each(|shard| counts += shard.summary.counts);
        let (resident_bytes, disk_free_bytes) = (resident_bytes().unwrap_or(0), self.disk.free_space().unwrap_or(0));
        Ok(Sample { at: self.now(), shards, counts, resident_bytes, disk_free_bytes })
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

fn resident_bytes() -> Option<u64> {
    let pages: u64 = fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as u64)
}

impl Sample {
    pub fn sum<T: std::iter::Sum>(&self, figure: impl Fn(&Summary) -> T) -> T {
        self.shards.iter().map(|shard| figure(&shard.summary)).sum()
    }

    pub fn backlogs(&self) -> usize {
        self.sum(|it| it.subject_queues) + self.shards[0].summary.durables + self.shards[0].summary.named_queues
    }

    pub fn view(&self, office: &Office) -> SampleView {
        use Counter::*;
        let shard = |ShardStats { summary, cpu, .. }: &ShardStats| ShardView {
            cpu_seconds: cpu.as_secs_f64(),
            connections: summary.connections,
            messages_routed: summary.counts[Routed],
            memory_bytes: summary.memory_bytes,
        };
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
            unacknowledged: self.sum(|it| it.unacknowledged),
            last_values: self.sum(|it| it.last_values),
            memory_bytes: self.sum(|it| it.memory_bytes),
            resident_bytes: self.resident_bytes,
            disk_bytes: self.sum(|it| it.disk_bytes),
            disk_free_bytes: self.disk_free_bytes,
            syncs: self.shards.iter().map(|it| it.syncs.count()).sum::<u64>(),
            sync_seconds: self.shards.iter().map(|it| it.syncs.total).sum::<Duration>().as_secs_f64(),
            shards: Vec::from_iter(self.shards.iter().map(shard)),
        }
    }
}
