//! The options of the scenarios with `latest` messages.

use clap::{Args, value_parser};
use serde::Serialize;

use super::{Common, MAX_CLIENTS, MAX_RATE, MAX_SUBJECTS};

#[derive(Args, Serialize)]
pub struct Slow {
    /// Messages a second
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u64).range(1..=MAX_RATE))]
    pub rate: u64,
    /// Distinct subjects, published to in turn
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u32).range(1..=MAX_SUBJECTS))]
    pub subjects: u32,
    /// Healthy subscribers, each of which must get every message
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(0..=MAX_CLIENTS))]
    pub subscribers: u32,
    /// Slow subscribers, added for the second half of the run
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u32).range(1..=MAX_CLIENTS))]
    pub slow: u32,
    /// Bytes a second that each slow one reads; 0 is not at all
    #[arg(long, value_name = "BYTES", default_value_t = 0, value_parser = value_parser!(u64).range(0..=MAX_RATE))]
    pub read_rate: u64,
    /// Send ordinary messages instead of `latest` ones
    #[arg(long)]
    pub plain: bool,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}

#[derive(Args, Serialize)]
pub struct LateJoin {
    /// Distinct subjects, each with a last value
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = value_parser!(u32).range(1..=MAX_SUBJECTS))]
    pub subjects: u32,
    /// Messages a second in the live feed
    #[arg(long, value_name = "N", default_value_t = 20_000, value_parser = value_parser!(u64).range(1..=MAX_RATE))]
    pub rate: u64,
    #[command(flatten)]
    #[serde(flatten)]
    pub common: Common,
}
