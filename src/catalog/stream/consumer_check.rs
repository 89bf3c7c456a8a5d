//! Fills in the defaults of a consumer's settings, and checks them. What depends on the stream's other consumers is
//! left to the stream's owner.

use std::time::Duration;

use super::check::{
    MAX_DESCRIPTION_BYTES, MAX_FILTERS, MAX_METADATA_BYTES, bad_name, check_replicas, is_valid_name, metadata_bytes,
};
use super::config::{Retention, StreamConfig};
use super::consumer::{AckPolicy, ConsumerConfig, DeliverPolicy, PriorityPolicy};
use super::error::{StreamError, refuse_first};
use super::filter::SubjectFilter;
use super::values::{Limit, Nanos};

const ACK_WAIT: Duration = Duration::from_secs(30);
const MAX_ACK_PENDING: i64 = 1000;
const MAX_WAITING: i64 = 512;
const INACTIVE_THRESHOLD: Duration = Duration::from_secs(5);
const PRIORITY_TIMEOUT: Duration = Duration::from_secs(120);
/// The most that `max_waiting` may be set to.
const MOST_WAITING_PULLS: i64 = 65_536;

fn refused(why: &str) -> StreamError {
    StreamError::new(500, 10012, why)
}

/// Checks the name of a priority group.
pub fn check_group(name: &str) -> Result<(), StreamError> {
    let is_valid = name.len() <= 16 && name.chars().all(|it| it.is_ascii_alphanumeric() || "-_/=".contains(it));
    refuse_first([
        (name.is_empty(), 10161, "Group name cannot be an empty string"),
        (
            !is_valid,
            10162,
            "Valid priority group name must match A-Z, a-z, 0-9, -_/=)+ and may not exceed 16 characters",
        ),
    ])
}

impl ConsumerConfig {
    /// Fills in the defaults, and checks the settings against the stream's. The caller has filled in `name`.
    pub fn complete(&mut self, stream: &StreamConfig, other_copies: usize) -> Result<(), StreamError> {
        if !is_valid_name(&self.name) {
            return Err(bad_name("consumer", &self.name, "can not contain"));
        }
        check_replicas(self.num_replicas, other_copies)?;
        self.fill_in(stream);
        self.check_values()?;
        self.check_delivery(stream)?;
        self.check_limits(stream)?;
        self.check_start()?;
        self.check_priority()?;
        let is_work_queue = stream.retention == Retention::WorkQueue;
        refuse_first([
            (is_work_queue && self.ack_policy != AckPolicy::Explicit, 10098, "workqueue stream requires explicit ack"),
            (
                is_work_queue && self.deliver_policy != DeliverPolicy::All,
                10101,
                "consumer must be deliver all on workqueue stream",
            ),
        ])
    }

    fn fill_in(&mut self, stream: &StreamConfig) {
        fn default(value: &mut i64, applies: bool, default: i64) {
            if *value == 0 && applies {
                *value = default;
            }
        }
        let Self { max_waiting, max_batch, max_bytes, max_expires, idle_heartbeat, priority_timeout, .. } = self;
        let counts = [&mut max_waiting.0, &mut max_batch.0, &mut max_bytes.0];
        let times = [max_expires, idle_heartbeat, priority_timeout, &mut self.inactive_threshold].map(|it| &mut it.0);
        counts.into_iter().chain(times).for_each(|value| *value = (*value).max(0));
        self.max_ack_pending.0 = self.max_ack_pending.0.max(-1);
        if self.max_deliver.get().is_none() {
            self.max_deliver = Limit::NONE;
        }
        let (has_acks, limits) = (self.ack_policy != AckPolicy::None, stream.consumer_limits);
        let is_pinned = self.priority_policy == PriorityPolicy::PinnedClient;
        default(&mut self.max_waiting.0, self.deliver_subject.is_none(), MAX_WAITING);
        default(&mut self.ack_wait.0, has_acks, Nanos::from(ACK_WAIT).0);
        self.ack_wait = self.backoff.first().copied().unwrap_or(self.ack_wait);
        // A push consumer without acknowledgements may not have this limit, so it must not inherit it.
        let may_have_limit = has_acks || self.deliver_subject.is_none();
        default(&mut self.max_ack_pending.0, may_have_limit, limits.max_ack_pending.max(-1));
        default(&mut self.max_ack_pending.0, has_acks, MAX_ACK_PENDING);
        default(&mut self.inactive_threshold.0, true, limits.inactive_threshold.0.max(0));
        default(&mut self.inactive_threshold.0, self.durable_name.is_empty(), Nanos::from(INACTIVE_THRESHOLD).0);
        default(&mut self.priority_timeout.0, is_pinned, Nanos::from(PRIORITY_TIMEOUT).0);
        // Go's clients write a time that is not set as the year 1.
        self.pause_until.take_if(|until| until.0 == 0);
    }

    fn check_values(&self) -> Result<(), StreamError> {
        if self.filter_subjects.len().max(self.backoff.len()).max(self.priority_groups.len()) > MAX_FILTERS {
            return Err(refused("filter_subjects, backoff and priority_groups each have at most 256 entries"));
        }
        if self.max_waiting.0 > MOST_WAITING_PULLS {
            return Err(refused("max_waiting is at most 65536"));
        }
        refuse_first([
            (self.backoff.iter().any(|wait| wait.0 < 0), 10184, "consumer backoff needs to be positive"),
            (self.ack_wait.0 < 0, 10183, "consumer ack wait needs to be positive"),
            (
                !self.max_deliver.allows(self.backoff.len() as u64),
                10116,
                "max deliver is required to be > length of backoff values",
            ),
            (
                self.description.len() > MAX_DESCRIPTION_BYTES,
                10107,
                "consumer description is too long, maximum allowed is 4096",
            ),
            (
                self.filter_subject.is_some() && !self.filter_subjects.is_empty(),
                10136,
                "consumer cannot have both FilterSubject and FilterSubjects specified",
            ),
            (
                SubjectFilter::any_is_within_another(self.filter_subjects.iter()),
                10138,
                "consumer subject filters cannot overlap",
            ),
            (
                self.sample_percent().is_none(),
                10095,
                "failed to parse consumer sampling configuration: write a percentage, such as 10%",
            ),
            (
                !self.durable_name.is_empty() && self.durable_name != self.name,
                10132,
                "Consumer Durable and Name have to be equal if both are provided",
            ),
            (
                metadata_bytes(&self.metadata) > MAX_METADATA_BYTES,
                10135,
                "consumer metadata exceeds maximum size of 128KB",
            ),
        ])
    }

    fn check_delivery(&self, stream: &StreamConfig) -> Result<(), StreamError> {
        let is_short = |time: Nanos, millis| time.get().is_some_and(|time| time < Duration::from_millis(millis));
        let (has_no_acks, has_heartbeat) = (self.ack_policy == AckPolicy::None, self.idle_heartbeat.0 > 0);
        let Some(target) = &self.deliver_subject else {
            return refuse_first([
                (
                    has_no_acks && stream.retention == Retention::WorkQueue,
                    10084,
                    "consumer in pull mode requires explicit ack policy on workqueue stream",
                ),
                (self.rate_limit_bps > 0, 10086, "consumer in pull mode can not have rate limit set"),
                (has_heartbeat, 10088, "consumer idle heartbeat requires a push based consumer"),
                (self.flow_control, 10089, "consumer flow control requires a push based consumer"),
                (is_short(self.max_expires, 1), 10115, "consumer max request expires needs to be >= 1ms"),
            ]);
        };
        let is_kept = |subject| stream.subjects.iter().any(|filter| filter.matches(subject));
        refuse_first([
            (target.literal().is_none(), 10079, "consumer deliver subject has wildcards"),
            (target.as_str().starts_with("$CH."), 10112, "invalid push consumer deliver subject"),
            (
                target.literal().is_some_and(|subject| subject.inbox().is_none() && is_kept(subject)),
                10081,
                "consumer deliver subject forms a cycle",
            ),
            (self.max_waiting.0 != 0, 10080, "consumer in push mode can not set max waiting"),
            (has_no_acks && self.max_ack_pending.0 > 0, 10082, "consumer requires ack policy for max ack pending"),
            (is_short(self.idle_heartbeat, 100), 10083, "consumer idle heartbeat needs to be >= 100ms"),
            (self.flow_control && !has_heartbeat, 10108, "consumer with flow control also needs heartbeats"),
        ])
    }

    /// Checks the settings against the stream's `consumer_limits`.
    pub fn check_limits(&self, stream: &StreamConfig) -> Result<(), StreamError> {
        let limits = stream.consumer_limits;
        if limits.max_ack_pending > 0 && self.max_ack_pending.0 > limits.max_ack_pending {
            let why = format!("consumer max ack pending exceeds system limit of {}", limits.max_ack_pending);
            return Err(StreamError::new(400, 10121, why));
        }
        match limits.inactive_threshold.get().filter(|_| self.inactive_threshold > limits.inactive_threshold) {
            Some(most) => {
                let why = format!("consumer inactive threshold exceeds system limit of {most:?}");
                Err(StreamError::new(400, 10153, why))
            }
            None => Ok(()),
        }
    }

    fn check_start(&self) -> Result<(), StreamError> {
        use DeliverPolicy::{All, ByStartSequence, ByStartTime, Last, LastPerSubject, New};
        let (policy, has_sequence, has_time) =
            (self.deliver_policy, self.opt_start_seq > 0, self.opt_start_time.is_some());
        let fault = match policy {
            ByStartSequence if !has_sequence => "start sequence is not set",
            ByStartTime if !has_time => "start time is not set",
            _ if has_sequence && policy != ByStartSequence => "start sequence is also set",
            _ if has_time && policy != ByStartTime => "start time is also set",
            LastPerSubject if self.filters().is_empty() => "filter subject is not set",
            _ => return Ok(()),
        };
        let policy = match policy {
            All => "all",
            Last => "last",
            New => "new",
            ByStartSequence => "by start sequence",
            ByStartTime => "by start time",
            LastPerSubject => "last per subject",
        };
        let why = format!("consumer delivery policy is deliver {policy}, but optional {fault}");
        Err(StreamError::new(400, 10094, why))
    }

    fn check_priority(&self) -> Result<(), StreamError> {
        let (has_policy, has_groups) = (self.priority_policy != PriorityPolicy::None, !self.priority_groups.is_empty());
        refuse_first([
            (
                has_policy && self.deliver_subject.is_some(),
                10178,
                "priority groups can not be used with push consumers",
            ),
            (has_policy && !has_groups, 10159, "Setting PriorityPolicy requires at least one PriorityGroup to be set"),
            (!has_policy && has_groups, 10196, "consumer can not have priority groups when policy is none"),
            (!has_policy && self.priority_timeout.0 > 0, 10197, "PinnedTTL cannot be set when PriorityPolicy is none"),
        ])?;
        self.priority_groups.iter().try_for_each(|name| check_group(name))
    }

    /// Checks that a consumer with the settings `old` may be given these.
    pub fn check_update(&self, old: &Self) -> Result<(), StreamError> {
        let fixed = [
            (self.deliver_policy != old.deliver_policy, "deliver policy"),
            (self.mem_storage != old.mem_storage, "storage type"),
            (self.opt_start_seq != old.opt_start_seq, "start sequence"),
            (self.opt_start_time != old.opt_start_time, "start time"),
            (self.ack_policy != old.ack_policy, "ack policy"),
            (self.replay_policy != old.replay_policy, "replay policy"),
            (self.idle_heartbeat != old.idle_heartbeat, "heart beats"),
            (self.flow_control != old.flow_control, "flow control"),
        ];
        let why = match (fixed.into_iter().find(|(differs, _)| *differs), &old.deliver_subject, &self.deliver_subject) {
            (Some((_, what)), ..) => &format!("{what} can not be updated"),
            (_, None, Some(_)) => "can not update pull consumer to push based",
            (_, Some(_), None) => "can not update push consumer to pull based",
            _ if self.max_waiting != old.max_waiting => "max waiting can not be updated",
            _ => return Ok(()),
        };
        Err(refused(why))
    }
}
