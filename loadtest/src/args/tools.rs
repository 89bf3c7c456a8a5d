//! The options of the commands that are not scenarios.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, value_parser};

use super::{duration, positive_duration};
use crate::server::Url;

#[derive(Args)]
pub struct Compare {
    /// A TOML file of rows, such as loadtest/plans/peers.toml
    pub plan: PathBuf,
    /// A server that the plan names; those that are not given are left out
    #[arg(long = "server", value_name = "NAME=URL", value_parser = named_url)]
    pub servers: Vec<(String, String)>,
    /// Run only this row; may be repeated
    #[arg(long = "row", value_name = "NAME")]
    pub rows: Vec<String>,
    /// How many times to measure each server in each row; the servers take turns
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    pub rounds: u32,
    /// How long to measure each server in each round
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = positive_duration)]
    pub duration: Duration,
    /// How long to run before measuring
    #[arg(long, value_name = "TIME", default_value = "500ms", value_parser = duration)]
    pub warm_up: Duration,
    /// Keep the load on this core, except in rows that are not pinned
    #[arg(long, value_name = "N")]
    pub core: Option<usize>,
    /// Write an SVG chart to this file
    #[arg(long, value_name = "FILE")]
    pub chart: Option<PathBuf>,
}

#[derive(Args)]
pub struct Relay {
    /// Where to listen
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7399")]
    pub listen: SocketAddr,
}

#[derive(Args)]
pub struct Soak {
    /// The corecast program, which is run on free loopback ports with a temporary data directory
    pub broker: PathBuf,
    /// How long to run; the restarts come in the first two fifths
    #[arg(long, value_name = "TIME", default_value = "20m", value_parser = soak_duration)]
    pub duration: Duration,
    /// How often to restart the broker, by SIGKILL and SIGTERM in turn
    #[arg(long, value_name = "N", default_value_t = 12, value_parser = value_parser!(u32).range(..=10_000))]
    pub restarts: u32,
    /// The broker's shards
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u32).range(1..=256))]
    pub shards: u32,
}

fn named_url(text: &str) -> Result<(String, String)> {
    let (name, url) = text.split_once('=').context("write the plan's name for it, then = and the URL")?;
    url.parse::<Url>()?;
    Ok((name.into(), url.into()))
}

fn soak_duration(text: &str) -> Result<Duration> {
    let duration = duration(text)?;
    ensure!(duration >= Duration::from_secs(30), "it must be at least 30s, to have samples to compare");
    Ok(duration)
}
