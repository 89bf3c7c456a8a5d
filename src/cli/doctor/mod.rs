//! The `doctor` command. This module gathers and prints the facts about a machine, and [`judge`] says what they mean.

mod judge;

use std::fs;

use anyhow::{Result, ensure};
use judge::{Finding, Severity};

use super::admin::screen;
use super::data::Location;
use super::exit::{Status, WithStatus};
use super::serve::check_shard_count;
use crate::config::{Config, cgroup};
use crate::data_dir::probe;
use crate::shard::host;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    location: Location,
    /// How many shards to check for [default: as `serve` would run]
    #[arg(long, env = "CORECAST_SHARDS", value_name = "N")]
    shards: Option<usize>,
}

pub fn run(args: Args) -> Result<()> {
    let file = args.location.read_config()?;
    let config = Config { shards: args.shards.or(file.shards), ..file };
    let locate_error = |error| if args.shards.is_some() { error } else { args.location.locate_error("shards", error) };
    config.shards.map(check_shard_count).transpose().map_err(locate_error).with_status(Status::Settings)?;
    let findings = examine(&config);
    screen::print(findings.iter().flat_map(|(name, finding)| lines(name, finding)))?;
    let failed = Vec::from_iter(findings.iter().filter(|it| it.1.severity == Severity::Fail).map(|it| it.0));
    ensure!(failed.is_empty(), "the broker cannot run here; see the remedy for: {}", failed.join(", "));
    Ok(())
}

fn examine(config: &Config) -> Vec<(&'static str, Finding)> {
    let stored = probe::shard_count(&config.data_dir);
    let shards = config.shards.or(*stored.as_ref().unwrap_or(&None)).unwrap_or_else(host::default_shard_count);
    host::raise_limits();
    let io_uring = host::check_io_uring();
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let room = host::check_files(shards).map(|()| host::room_for_connections(shards));
    let mut findings = vec![
        ("kernel", judge::kernel(release.trim(), io_uring.is_ok())),
        ("io_uring", judge::io_uring(io_uring)),
        ("memlock", judge::memlock(host::check_memlock(shards).map(|()| host::memlock_limit()), shards)),
        ("descriptors", judge::descriptors(room, config.limits.connections)),
        ("CPU affinity", judge::affinity(&host::cores(), shards)),
        ("CPU quota", judge::quota(cgroup::cpu_quota(), shards.min(host::cores().len()))),
    ];
    // Nothing is written to a directory that the broker would refuse.
    match stored.and_then(|_| probe::profile(&config.data_dir)) {
        Ok(profile) => findings.extend([
            ("file system", judge::file_system(profile.magic, profile.is_direct)),
            ("free space", judge::free_space(profile.free_bytes)),
            ("sync latency", judge::syncs(profile.syncs)),
        ]),
        Err(error) => findings.push(("data directory", Finding::fail(error))),
    }
    findings
}

/// Formats a finding. Every error and finding is "cause; remedy", and the remedy gets a line of its own.
fn lines(name: &str, Finding { severity, text }: &Finding) -> Vec<String> {
    let mark = match severity {
        Severity::Good => "ok",
        Severity::Warn => "warn",
        Severity::Fail => "FAIL",
    };
    let (fact, remedy) = text.split_once("; ").map_or((text.as_str(), None), |(fact, remedy)| (fact, Some(remedy)));
    let remedy = remedy.map(|remedy| format!("{:22}remedy: {remedy}", ""));
    [format!("{mark:6}{name:16}{fact}")].into_iter().chain(remedy).collect()
}
