//! A stream consumer's settings. Their JSON is JetStream's. A consumer is stored in the log of its stream's owner.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::filter::SubjectFilter;
use super::values::{Limit, Nanos, is_default};
use crate::time::Timestamp;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct StreamConsumer {
    /// The user who made it.
    pub user: Arc<str>,
    pub created: Timestamp,
    pub config: ConsumerConfig,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConsumerConfig {
    #[serde(skip_serializing_if = "is_default")]
    pub durable_name: Arc<str>,
    /// Every consumer has a name once its settings have been completed.
    pub name: Arc<str>,
    #[serde(skip_serializing_if = "is_default")]
    pub description: String,
    pub deliver_policy: DeliverPolicy,
    #[serde(skip_serializing_if = "is_default")]
    pub opt_start_seq: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub opt_start_time: Option<Timestamp>,
    pub ack_policy: AckPolicy,
    #[serde(skip_serializing_if = "is_default")]
    pub ack_wait: Nanos,
    #[serde(skip_serializing_if = "is_default")]
    pub max_deliver: Limit,
    #[serde(skip_serializing_if = "is_default")]
    pub backoff: Vec<Nanos>,
    #[serde(skip_serializing_if = "is_default")]
    pub filter_subject: Option<SubjectFilter>,
    #[serde(skip_serializing_if = "is_default")]
    pub filter_subjects: Vec<SubjectFilter>,
    pub replay_policy: ReplayPolicy,
    #[serde(skip_serializing_if = "is_default")]
    pub rate_limit_bps: u64,
    #[serde(skip_serializing_if = "is_default")]
    pub sample_freq: String,
    #[serde(skip_serializing_if = "is_default")]
    pub max_waiting: Limit,
    #[serde(skip_serializing_if = "is_default")]
    pub max_ack_pending: Limit,
    #[serde(skip_serializing_if = "is_default")]
    pub flow_control: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub headers_only: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub max_batch: Limit,
    #[serde(skip_serializing_if = "is_default")]
    pub max_expires: Nanos,
    #[serde(skip_serializing_if = "is_default")]
    pub max_bytes: Limit,
    /// A push consumer has this, and it is a literal.
    #[serde(skip_serializing_if = "is_default")]
    pub deliver_subject: Option<SubjectFilter>,
    #[serde(skip_serializing_if = "is_default")]
    pub deliver_group: String,
    #[serde(skip_serializing_if = "is_default")]
    pub idle_heartbeat: Nanos,
    #[serde(skip_serializing_if = "is_default")]
    pub inactive_threshold: Nanos,
    pub num_replicas: i64,
    /// The consumer is not logged, and so is gone after a restart.
    #[serde(skip_serializing_if = "is_default")]
    pub mem_storage: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub metadata: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub pause_until: Option<Timestamp>,
    #[serde(skip_serializing_if = "is_default")]
    pub priority_groups: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub priority_policy: PriorityPolicy,
    #[serde(skip_serializing_if = "is_default")]
    pub priority_timeout: Nanos,
}

/// Where a new consumer starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum DeliverPolicy {
    #[default]
    All,
    Last,
    New,
    ByStartSequence,
    ByStartTime,
    LastPerSubject,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum AckPolicy {
    #[default]
    None,
    /// An acknowledgement covers all the earlier messages too.
    All,
    Explicit,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ReplayPolicy {
    #[default]
    Instant,
    Original,
}

/// Which of the waiting pulls are served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum PriorityPolicy {
    #[default]
    None,
    /// A pull may ask to be served only while many messages wait.
    Overflow,
    /// One client is served, for as long as it keeps pulling.
    PinnedClient,
    /// The pulls with the lowest priority number are served.
    Prioritized,
}

impl ConsumerConfig {
    /// Gives its filters, whichever way they were written. With none, it takes all of the stream's messages.
    #[inline]
    pub fn filters(&self) -> &[SubjectFilter] {
        if self.filter_subject.is_some() { self.filter_subject.as_slice() } else { &self.filter_subjects }
    }

    /// Gives the share of acknowledgements that are reported, in per cent, unless the setting is not a number.
    pub fn sample_percent(&self) -> Option<u32> {
        if self.sample_freq.is_empty() { Some(0) } else { self.sample_freq.trim_end_matches('%').parse().ok() }
    }
}
