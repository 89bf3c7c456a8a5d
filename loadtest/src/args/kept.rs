//! The options of the scenarios in which the server keeps messages.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use clap::{Args, value_parser};
use corecast::message::{MAX_PREFETCH, MAX_UNANSWERED};
use serde::Serialize;

use super::{Common, MAX_CLIENTS, MAX_RATE};
use crate::protocol::{Placement, QueueType};

#[derive(Args, Serialize)]
pub struct Persistent {
    /// Publishes that may wait for their acknowledgement, up to 16 MiB
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = in_flight())]
    pub in_flight: u64,
    /// Consume and acknowledge the messages while publishing, instead of afterwards
    #[arg(long)]
    pub drain: bool,
    /// On nats://, consume with a pull consumer instead of a push consumer
    #[arg(long)]
    pub pull: bool,
    /// Messages that the subscriber may hold unacknowledged
    #[arg(long, value_name = "N", default_value_t = 16_384, value_parser = prefetch())]
    pub prefetch: u32,
    /// Publish this many messages a second [default: as many as are acknowledged]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_RATE))]
    pub rate: Option<u64>,
    /// Measure this many messages, instead of for a duration
    #[arg(long, value_name = "N", conflicts_with = "duration", value_parser = value_parser!(u64).range(1..))]
    pub messages: Option<u64>,
    /// Also time a bare write and fdatasync in this directory, which should be on the server's disk
    #[arg(long, value_name = "DIR")]
    #[serde(skip)]
    pub disk: Option<PathBuf>,
    #[command(flatten)]
    #[serde(flatten)]
    pub placement: Placement,
    #[command(flatten)]
    #[serde(flatten)]
    pub amqp: AmqpQueue,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}

#[derive(Args, Serialize)]
pub struct Queue {
    /// Workers, each on its own connection
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u32).range(1..=MAX_CLIENTS))]
    pub subscribers: u32,
    /// Have the server keep the messages on disk
    #[arg(long)]
    pub persistent: bool,
    /// Publishes that may wait for their acknowledgement, up to 16 MiB
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = in_flight())]
    pub in_flight: u64,
    /// Messages that each worker may hold unacknowledged
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = prefetch())]
    pub prefetch: u32,
    /// Measure this many messages, instead of for a duration
    #[arg(long, value_name = "N", conflicts_with = "duration", value_parser = value_parser!(u64).range(1..))]
    pub messages: Option<u64>,
    #[command(flatten)]
    #[serde(flatten)]
    pub amqp: AmqpQueue,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}

#[derive(Args, Serialize)]
pub struct Backlog {
    /// Messages in the backlog
    #[arg(long, value_name = "N", default_value_t = 1_000_000, conflicts_with = "duration")]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    pub messages: u64,
    /// Publishes that may wait for their acknowledgement, up to 16 MiB
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = in_flight())]
    pub in_flight: u64,
    /// Messages that the subscriber may hold unacknowledged
    #[arg(long, value_name = "N", default_value_t = 16_384, value_parser = prefetch())]
    pub prefetch: u32,
    /// The durable subscription's name [default: a random one]
    #[arg(long, value_parser = name)]
    pub name: Option<String>,
    /// Fill the backlog, and leave it on the server
    #[arg(long, requires = "name", conflicts_with_all = ["drain_only", "rounds"])]
    pub fill_only: bool,
    /// Drain what --fill-only left; give the same --messages and --size
    #[arg(long, requires = "name", conflicts_with = "rounds")]
    pub drain_only: bool,
    #[command(flatten)]
    #[serde(flatten)]
    pub amqp: AmqpQueue,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}

#[derive(Args, Serialize)]
pub struct AmqpQueue {
    /// The x-queue-type of the queue, on amqp://
    #[arg(long, value_name = "TYPE", default_value = "quorum")]
    pub queue_type: QueueType,
}

fn in_flight() -> RangedU64ValueParser<u64> {
    RangedU64ValueParser::new().range(1..=MAX_UNANSWERED)
}

fn prefetch() -> RangedU64ValueParser<u32> {
    RangedU64ValueParser::new().range(1..=u64::from(MAX_PREFETCH))
}

/// Checks a backlog's name, which is also a word of a subject in every protocol.
pub(super) fn name(text: &str) -> Result<String> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    ensure!(is_plain && (1..=32).contains(&text.len()), "write 1 to 32 letters, digits, - or _");
    Ok(text.to_owned())
}
