//! The options of the scenarios with scheduled messages and order keys.

use std::time::Duration;

use clap::{Args, value_parser};
use corecast::message::MAX_PREFETCH;
use serde::Serialize;

use super::kept::name;
use super::{Common, MAX_CLIENTS, MAX_RATE, positive_duration, seconds};

/// The checks take some bytes for each message or key, so this bounds the generator's memory.
const MAX_MESSAGES: i64 = 100_000_000;

#[derive(Args, Serialize)]
pub struct Scheduled {
    /// Messages to schedule
    #[arg(long, value_name = "N", default_value_t = 300_000, value_parser = value_parser!(u32).range(1..=MAX_MESSAGES))]
    pub messages: u32,
    /// How many fall due each second
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(u64).range(1..=MAX_RATE))]
    pub rate: u64,
    /// Have them all fall due at one instant
    #[arg(long, conflicts_with_all = ["rate", "shuffle"])]
    pub at_once: bool,
    /// Publish them in random order, instead of in the order of their times
    #[arg(long)]
    pub shuffle: bool,
    /// Have the server keep the messages on disk
    #[arg(long)]
    pub persistent: bool,
    /// The time from the first publish until the first message is due; publishing must end within it
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = positive_duration)]
    #[serde(rename = "lead_seconds", serialize_with = "seconds")]
    pub lead: Duration,
    /// Time another client's round trips: alone for --duration, and then while the messages fall due
    #[arg(long, conflicts_with_all = ["fill_only", "drain_only"])]
    pub probe: bool,
    /// The last word of the queue's subject [default: a random one]
    #[arg(long, value_parser = name)]
    pub name: Option<String>,
    /// Schedule the messages, and leave them on the server
    #[arg(long, requires = "name", conflicts_with_all = ["drain_only", "rounds"])]
    pub fill_only: bool,
    /// Wait for what --fill-only left, and check it; give the same options
    #[arg(long, requires = "name", conflicts_with = "rounds")]
    pub drain_only: bool,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}

#[derive(Args, Serialize)]
pub struct Keyed {
    /// Messages in the queue, beside those of --stuck
    #[arg(long, value_name = "N", default_value_t = 2_000_000, conflicts_with = "duration")]
    #[arg(value_parser = value_parser!(u32).range(1..=MAX_MESSAGES))]
    pub messages: u32,
    /// Order keys, which the messages have in turn; with 0 they have none
    #[arg(long, value_name = "N", default_value_t = 1_000_000)]
    #[arg(value_parser = value_parser!(u32).range(..=MAX_MESSAGES))]
    pub keys: u32,
    /// Put this many messages with one more key at the head of the queue, and hold the first while measuring
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = value_parser!(u32).range(..=MAX_MESSAGES))]
    pub stuck: u32,
    /// Leave the stuck key's messages on the server, instead of taking them one by one after measuring
    #[arg(long, requires = "stuck")]
    pub leave_stuck: bool,
    /// Workers, each on its own connection
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(1..=MAX_CLIENTS))]
    pub subscribers: u32,
    /// Messages that each worker may hold unacknowledged
    #[arg(long, value_name = "N", default_value_t = 256)]
    #[arg(value_parser = value_parser!(u32).range(1..=i64::from(MAX_PREFETCH)))]
    pub prefetch: u32,
    /// Have the server keep the messages on disk
    #[arg(long)]
    pub persistent: bool,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}
