//! The options of the scenarios that use a stream through JetStream's API.

use clap::{Args, value_parser};
use serde::Serialize;

use super::{Common, MAX_SUBJECTS};

#[derive(Args, Serialize)]
pub struct Replay {
    /// Messages in the stream
    #[arg(long, value_name = "N", default_value_t = 1_000_000)]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    pub messages: u64,
    /// Subjects that they are spread over
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(1..=MAX_SUBJECTS))]
    pub subjects: u32,
    /// Messages that each pull asks for; four pulls are in flight
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = value_parser!(u64).range(1..=1 << 20))]
    pub batch: u64,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}

#[derive(Args, Serialize)]
pub struct KeyValue {
    /// Puts, and then as many gets
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    pub messages: u64,
    /// Keys that they go to in turn
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u32).range(1..=MAX_SUBJECTS))]
    pub keys: u32,
    /// Requests that may wait for their answers
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = value_parser!(u64).range(1..=4096))]
    pub in_flight: u64,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}
