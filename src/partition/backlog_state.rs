//! What a partition knows of a backlog beside its messages. None of it is stored.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::consumers::{ConsumerKey, Position};
use crate::catalog::stream::Start;
use crate::catalog::{Durable, Queue, QueueConfig, ReadFilter, Reply, Requester};
use crate::config::QueueKind;
use crate::context::Rate;
use crate::log::{LeadCheck, Place};
use crate::mesh::QueueRequest;
use crate::message::Disposition;
use crate::message::stored::{MessageId, Refusal};
use crate::placement::ShardId;
use crate::time::Time;

#[derive(Default)]
pub struct BacklogState {
    pub config: QueueConfig,
    /// The version of the policies that `config` was worked out from.
    pub policy_version: u64,
    pub durable: Option<Arc<Durable>>,
    /// A named queue and its shovel both have this.
    pub named: Option<Box<NamedQueue>>,
    /// The consumers of a durable or a named queue. Those of a subject's queue are found by their filters.
    pub consumers: IndexSet<ConsumerKey, RandomState>,
    pub pending: VecDeque<PendingDelivery>,
    /// The pending deliveries wait for this, since on a full disk they may wait for no record.
    pub lead_check: LeadCheck,
    /// How many deliveries have left the front of `pending`.
    pub finished: u64,
    /// Its places in line for a consumer.
    pub positions: Vec<Position>,
    /// No message is assigned until these are done.
    pub tasks: VecDeque<Task>,
    /// When to look for deliveries that have timed out, and from which message on.
    pub timeouts_at: Option<Time>,
    pub timeouts_from: MessageId,
    /// When to try again with dead letters, after one was refused.
    pub retry_at: Option<Time>,
    /// The log has said that it drops dead letters from a cycle, and that it drops some that have no queue.
    pub has_logged_cycle: bool,
    pub has_logged_unroutable: bool,
    pub arrivals: Rate,
    pub removals: Rate,
    pub warnings: WarningLimit,
}

/// A message that is sent once its count of deliveries is committed and its body is in memory.
#[derive(Clone, Copy)]
pub struct PendingDelivery {
    pub id: MessageId,
    pub place: Option<Place>,
    pub len: u32,
    /// The consumer has its serial number beside it.
    pub consumer: (ConsumerKey, u64),
    /// The position in the log that it waits for.
    pub position: u64,
}

/// Work that grows with the backlog, and is therefore done in steps.
#[derive(Clone, Copy)]
pub enum Task {
    /// Takes back a consumer's messages that were never sent, and with a disposition the others too.
    Requeue { consumer: (ConsumerKey, u64), disposition: Option<Disposition>, from: MessageId },
    /// Removes the waiting messages up to `last`.
    Purge { requester: Option<Requester>, last: MessageId, count: u64 },
    /// Finds the waiting messages that were rejected, or have had all their deliveries.
    FindExhausted { from: MessageId },
    /// Pushes out the oldest messages until the backlog is within its limits.
    Trim,
}

#[derive(Default)]
pub struct NamedQueue {
    pub queue: Arc<Queue>,
    pub is_shovel: bool,
    /// How many of the backlog's consumers only fetch.
    pub fetchers: usize,
    pub has_exclusive_consumer: bool,
    pub expires_at: Option<Time>,
    /// Since when its messages have waited for a consumer that has room. They do not expire meanwhile.
    pub offered_at: Option<Time>,
    /// When the first message arrived that has not yet been offered to the consumers.
    pub arrived_at: Option<Time>,
    /// For each dead letter that goes to several queues: how many answers are due, and whether any was a refusal.
    pub shared_letters: HashMap<MessageId, (usize, bool)>,
    /// The last message that it sent on found a queue full.
    pub is_turned_away: bool,
    /// The shards whose shovels have had a message refused, and have not started again.
    pub refused_shovels: HashMap<ShardId, Refusal>,
    pub requests: VecDeque<(Option<Requester>, QueueRequest)>,
    pub replies: VecDeque<PendingReply>,
    /// The consumers of a stream queue, in the order of their turns.
    pub readers: VecDeque<Reader>,
    /// The version of the policies that a stream queue's stream has its limits from, once that is open.
    pub stream_version: Option<u64>,
    /// A stream queue is among those that wait for a turn to move their messages.
    pub is_in_line: bool,
}

/// A consumer of a stream queue, and where it goes on.
pub struct Reader {
    /// The consumer has its serial number beside it.
    pub consumer: (ConsumerKey, u64),
    pub next: Start,
    pub filter: ReadFilter,
}

/// A reply that waits until this many deliveries have finished, and the log has committed this far.
pub struct PendingReply {
    pub requester: Option<Requester>,
    pub reply: Reply,
    pub finished: u64,
    pub position: u64,
}

impl BacklogState {
    #[inline]
    pub fn named(&mut self) -> &mut NamedQueue {
        self.named.as_mut().expect("the backlog is a named queue's")
    }

    #[inline]
    pub fn is_shovel(&self) -> bool {
        self.named.as_ref().is_some_and(|named| named.is_shovel)
    }

    #[inline]
    pub fn is_stream(&self) -> bool {
        self.config.kind == QueueKind::Stream
    }

    pub fn consumer_count(&self) -> usize {
        self.consumers.len() - self.named.as_ref().map_or(0, |named| named.fetchers)
    }

    /// Counts as a use of a named queue, which puts off its expiry.
    pub fn touch(&mut self, now: Time) {
        self.named().expires_at = self.config.expires.filter(|_| self.consumer_count() == 0).map(|time| now + time);
    }
}

/// Lets a warning that every message could cause be logged once a minute.
#[derive(Default)]
pub struct WarningLimit {
    quiet_until: Time,
}

impl WarningLimit {
    pub fn allows(&mut self, now: Time) -> bool {
        let allows = self.quiet_until <= now;
        if allows {
            self.quiet_until = now + Duration::from_secs(60);
        }
        allows
    }
}
