//! The `check` and `repair` commands, and the flags that say where a broker's settings and data are. The work is left
//! to `crate::data_dir`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};

use super::exit::{Status, WithStatus};
use super::output::ignore_broken_pipe;
use crate::access::random_bytes;
use crate::config::{Config, line_of};
use crate::data_dir::{self, Files, Report};

/// Where a broker's settings and data are.
#[derive(clap::Args)]
pub struct Location {
    /// A TOML file of settings; flags and variables win over it
    #[arg(long, env = "CORECAST_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where the broker keeps its data [default: corecast-data]
    #[arg(long, env = "CORECAST_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

impl Location {
    pub fn read_config(&self) -> Result<Config> {
        let file = match &self.config {
            Some(path) => read_file(path).with_status(Status::Settings)?,
            None => Config::default(),
        };
        Ok(Config { data_dir: self.data_dir.clone().unwrap_or(file.data_dir), ..file })
    }

    /// Puts the file, the line and `key` ahead of an error about a setting, if the config file is where it came from.
    pub fn locate_error(&self, key: &str, error: impl Into<anyhow::Error>) -> anyhow::Error {
        let place = self.config.as_ref().filter(|_| key != "data_dir" || self.data_dir.is_none()).and_then(|path| {
            let line = line_of(&fs::read_to_string(path).ok()?, &Vec::from_iter(key.split('.')))?;
            Some(format!("{path:?}: line {line}: {key}"))
        });
        place.into_iter().fold(error.into(), anyhow::Error::context)
    }
}

fn read_file(path: &Path) -> Result<Config> {
    let bytes = fs::read(path).map_err(|error| anyhow!("cannot read {path:?}: {error}; check --config"))?;
    Config::parse(&bytes).with_context(|| format!("{path:?}"))
}

pub fn random_seed() -> u64 {
    u64::from_le_bytes(random_bytes())
}

pub fn check(location: Location) -> Result<()> {
    let config = location.read_config()?;
    let report = data_dir::check(&Files::open(&config.data_dir)?, &config.storage)?;
    ignore_broken_pipe(print(&report))?;
    if !report.damage.is_empty() {
        let why = anyhow!("the data is damaged; restore it from a backup, or save the rest with `corecast repair`");
        return Err(why).with_status(Status::Data);
    }
    eprintln!("no damage");
    Ok(())
}

#[derive(clap::Args)]
pub struct RepairArgs {
    #[command(flatten)]
    location: Location,
    /// Make a single node's directory from this node of a cluster that has lost most of its nodes for good
    #[arg(long)]
    alone: bool,
}

pub fn repair(RepairArgs { location, alone }: RepairArgs) -> Result<()> {
    let (config, repair) = (location.read_config()?, if alone { data_dir::repair_alone } else { data_dir::repair });
    let report = repair(&Files::open(&config.data_dir)?, &config.storage, random_seed())?;
    ignore_broken_pipe(print(&report))?;
    match report.old_logs {
        Some(old) if alone => eprintln!(
            "this is now a single node's directory. Acknowledged messages that only the other nodes had are gone, so never \
             start those on their old data again; the logs as they were are in {old}, for you to remove"
        ),
        Some(old) => eprintln!(
            "repaired: what the damaged bytes held is lost, and messages whose acknowledgements were there come again; \
             the logs as they were are in {old}, for you to remove"
        ),
        None => eprintln!("no damage, so nothing was changed"),
    }
    Ok(())
}

fn print(report: &Report) -> io::Result<()> {
    let mut out = io::BufWriter::new(io::stdout().lock());
    report.damage.iter().try_for_each(|damage| writeln!(out, "damage: {damage}"))?;
    writeln!(out, "shards: {}", report.shards)?;
    if report.torn > 0 {
        writeln!(out, "unfinished writes, which were never acknowledged and the next start cuts off: {}", report.torn)?;
    }
    report.durables.iter().try_for_each(|(it, count)| writeln!(out, "durable {:?}: {count} messages", it.name))?;
    report.queues.iter().try_for_each(|(subject, count)| writeln!(out, "queue {subject:?}: {count} messages"))?;
    report.streams.iter().try_for_each(|(name, count)| writeln!(out, "stream {name:?}: {count} messages"))?;
    for (queue, count) in &report.amqp_queues {
        writeln!(out, "AMQP queue {:?} in {:?}: {count} messages", queue.name, queue.host)?;
    }
    if report.scheduled > 0 {
        writeln!(out, "scheduled: {} messages", report.scheduled)?;
    }
    out.flush()
}
