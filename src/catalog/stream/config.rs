//! A stream's settings. Their JSON is JetStream's, and is also how they are stored. Checking them is left to `check`.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::filter::SubjectFilter;
use super::transform::Transform;
use super::values::{Limit, Nanos, is_default};
use crate::address::Pattern;
use crate::catalog::amqp::Queue;
use crate::catalog::durable::DurableId;
use crate::catalog::queue_config::QueueConfig;
use crate::placement::{Placement, ShardId};
use crate::time::Timestamp;

/// A stream's ID is never used again, so that nothing deleted can be taken for something new.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct StreamId(pub u64);

/// A stream as the catalog holds it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Stream {
    pub id: StreamId,
    /// The user who made it.
    pub user: Arc<str>,
    pub created: Timestamp,
    pub config: StreamConfig,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct StreamConfig {
    pub name: Arc<str>,
    #[serde(skip_serializing_if = "is_default")]
    pub description: String,
    #[serde(skip_serializing_if = "is_default")]
    pub subjects: Vec<SubjectFilter>,
    pub retention: Retention,
    pub max_consumers: Limit,
    pub max_msgs: Limit,
    pub max_bytes: Limit,
    pub max_age: Nanos,
    pub max_msgs_per_subject: Limit,
    pub max_msg_size: Limit,
    pub discard: Discard,
    #[serde(skip_serializing_if = "is_default")]
    pub discard_new_per_subject: bool,
    pub storage: StorageKind,
    pub num_replicas: i64,
    /// A NATS publisher's reply address is left to the subscribers, and gets no acknowledgement.
    #[serde(skip_serializing_if = "is_default")]
    pub no_ack: bool,
    /// With `no_ack`, it still counts as a subscriber, so a request to its subjects never gets "no responders". That is
    /// so for a stream that a JetStream client has made, as on nats-server.
    #[serde(skip_serializing_if = "is_default")]
    pub takes_requests: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub duplicate_window: Nanos,
    #[serde(skip_serializing_if = "is_default")]
    pub mirror: Option<Source>,
    #[serde(skip_serializing_if = "is_default")]
    pub sources: Vec<Source>,
    pub compression: Compression,
    #[serde(skip_serializing_if = "is_default")]
    pub first_seq: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub subject_transform: Option<Transform>,
    #[serde(skip_serializing_if = "is_default")]
    pub republish: Option<Republish>,
    pub allow_direct: bool,
    pub mirror_direct: bool,
    pub sealed: bool,
    pub deny_delete: bool,
    pub deny_purge: bool,
    pub allow_rollup_hdrs: bool,
    pub consumer_limits: ConsumerLimits,
    pub allow_msg_ttl: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub subject_delete_marker_ttl: Nanos,
    #[serde(skip_serializing_if = "is_default")]
    pub allow_atomic: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub allow_msg_schedules: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub persist_mode: PersistMode,
    #[serde(skip_serializing_if = "is_default")]
    pub metadata: BTreeMap<String, String>,
}

/// What keeps a message in a stream, within its limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Retention {
    #[default]
    Limits,
    /// It stays until every consumer that wants it has acknowledged it.
    Interest,
    /// It stays until its one consumer has acknowledged it.
    WorkQueue,
}

/// Which messages a stream gives up when it is at a limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Discard {
    #[default]
    Old,
    New,
}

/// Both kinds are kept on the disk. They differ only in how the bytes of a message are counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum StorageKind {
    #[default]
    File,
    Memory,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum Compression {
    #[default]
    #[serde(rename = "none")]
    Off,
    /// JetStream names its own method here. No client sees the files, which are compressed with LZ4.
    #[serde(rename = "s2")]
    On,
}

/// `Async` allows an acknowledgement before the sync. It gets the stronger guarantee, as the default does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PersistMode {
    #[default]
    Default,
    Async,
}

/// Another stream whose messages are copied into this one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Source {
    pub name: Arc<str>,
    #[serde(skip_serializing_if = "is_default")]
    pub opt_start_seq: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub opt_start_time: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_default")]
    pub filter_subject: Option<SubjectFilter>,
    #[serde(skip_serializing_if = "is_default")]
    pub subject_transforms: Vec<Transform>,
}

/// Has each stored message whose subject the transform takes published again, to the subject that it gives.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Republish {
    #[serde(flatten)]
    pub transform: Transform,
    #[serde(default, skip_serializing_if = "is_default")]
    pub headers_only: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConsumerLimits {
    #[serde(skip_serializing_if = "is_default")]
    pub inactive_threshold: Nanos,
    #[serde(skip_serializing_if = "is_default")]
    pub max_ack_pending: i64,
}

impl StreamId {
    /// Gives the ID of a stream queue's stream. It is the queue's own, which is far above that of any other stream.
    pub fn of_queue(queue: DurableId) -> Self {
        Self(queue.0)
    }

    /// Gives the stream queue whose stream it is, if it is one's.
    pub fn queue(self) -> Option<DurableId> {
        DurableId(self.0).queue()
    }
}

impl Stream {
    /// Describes the stream of a stream queue. It is in no catalog, and its name is one that no other stream can have.
    pub fn of_queue(queue: &Queue, limits: &QueueConfig) -> Self {
        let config = StreamConfig {
            name: queue.resource.describe_queue().into(),
            max_age: limits.max_age.map(Nanos::from).unwrap_or_default(),
            max_bytes: Limit(limits.max_stream_bytes.map_or(0, |bytes| bytes.clamp(1, i64::MAX as u64) as i64)),
            ..StreamConfig::default()
        };
        Self { id: StreamId::of_queue(queue.id), user: Arc::default(), created: Timestamp::default(), config }
    }
    pub fn owner(&self, placement: &Placement) -> ShardId {
        placement.owner_of_queue("", &self.config.name)
    }
}

impl Source {
    /// Gives patterns for the subjects under which the origin's messages are stored in the copy.
    pub(super) fn copied_subjects(&self) -> Vec<Pattern> {
        match &self.filter_subject {
            Some(filter) => vec![filter.pattern().clone()],
            None if self.subject_transforms.is_empty() => vec![Pattern::trusted(">")],
            None => self.subject_transforms.iter().map(Transform::results).collect(),
        }
    }
}

impl StreamConfig {
    /// Gives its mirror or its sources.
    pub fn origins(&self) -> impl Iterator<Item = &Source> {
        self.mirror.iter().chain(&self.sources)
    }
}
