//! Reads and checks the `[limits]` table of the config file. Enforcing the limits is left to the broker.

use std::time::Duration;

use serde::Deserialize;

use super::memory;
use super::values::{duration, size, some_size};
use crate::message::MAX_PAYLOAD;

const MIB: usize = 1024 * 1024;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The most bytes in a message's payload.
    #[serde(deserialize_with = "size")]
    pub max_payload: usize,
    /// The most bytes that wait for one receiver. With `None`, only the memory budget limits them.
    #[serde(deserialize_with = "some_size")]
    pub outbox: Option<usize>,
    /// The budget for outboxes, half-received messages, caches and last values. Each shard has an equal share.
    #[serde(deserialize_with = "size")]
    pub memory: usize,
    /// The part of the memory budget that last values may take; `None` is a quarter.
    #[serde(deserialize_with = "some_size")]
    pub last_values: Option<usize>,
    /// The most connections, unless there are too few file descriptors.
    pub connections: usize,
    /// The most subscriptions of one connection.
    pub subscriptions: usize,
    /// The most durable subscriptions.
    pub durables: usize,
    /// The most subjects with queue messages waiting, on each shard.
    pub queues: usize,
    /// The most scheduled messages, on each shard.
    pub scheduled: usize,
    /// The most streams that the broker may have, on all its shards together.
    pub streams: usize,
    /// The most consumers of streams, on each shard.
    pub stream_consumers: usize,
    /// The most bytes that the definitions in the catalog may take together.
    #[serde(deserialize_with = "size")]
    pub definitions: usize,
    /// How long a new connection may take to introduce itself.
    #[serde(deserialize_with = "duration")]
    pub handshake_timeout: Duration,
    /// The heartbeat interval of clients that ask for none.
    #[serde(deserialize_with = "duration")]
    pub heartbeat: Duration,
    /// How long a closing connection, or a stopping broker, may take to send what is pending.
    #[serde(deserialize_with = "duration")]
    pub drain_timeout: Duration,
}

impl Limits {
    pub const MIN_HEARTBEAT: Duration = Duration::from_millis(100);
    pub const MAX_DURATION: Duration = Duration::from_secs(3600);

    pub fn last_value_bytes(&self) -> usize {
        self.last_values.unwrap_or(self.memory / 4)
    }

    /// Names the first limit that is out of its range.
    pub fn check(&self) -> Result<(), &'static str> {
        let in_range = |duration| (Self::MIN_HEARTBEAT..=Self::MAX_DURATION).contains(duration);
        let rules = [
            ((1..=MAX_PAYLOAD).contains(&self.max_payload), "limits.max_payload must be from 1 byte to 1 GiB"),
            (self.outbox.is_none_or(|bytes| bytes >= 64 * 1024), "limits.outbox must be at least 64 KiB"),
            (self.memory >= MIB, "limits.memory must be at least 1 MiB"),
            (self.last_value_bytes() <= self.memory / 2, "limits.last_values must be at most half of limits.memory"),
            (self.connections > 0, "limits.connections must be at least 1"),
            (self.subscriptions > 0, "limits.subscriptions must be at least 1"),
            (in_range(&self.handshake_timeout), "limits.handshake_timeout must be from 100ms to 1h"),
            (in_range(&self.heartbeat), "limits.heartbeat must be from 100ms to 1h"),
            (in_range(&self.drain_timeout), "limits.drain_timeout must be from 100ms to 1h"),
        ];
        rules.into_iter().try_for_each(|(holds, rule)| if holds { Ok(()) } else { Err(rule) })
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_payload: 16 * MIB,
            outbox: None,
            memory: memory::available() / 4,
            last_values: None,
            connections: 1_000_000,
            subscriptions: 250_000,
            durables: 100_000,
            queues: 100_000,
            scheduled: 20_000_000,
            streams: 10_000,
            stream_consumers: 100_000,
            definitions: 32 * MIB,
            handshake_timeout: Duration::from_secs(10),
            heartbeat: Duration::from_secs(30),
            drain_timeout: Duration::from_secs(5),
        }
    }
}
