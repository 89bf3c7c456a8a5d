//! The `cluster` command, which makes a key, shows a cluster's status, and changes the cluster. The node that is asked
//! decides what is healthy, and what may be changed.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use hyper::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::api::Api;
use super::screen::{self, Column, bytes, cell, table};
use crate::cli::connection::note;
use crate::config::PeerAddress;
use crate::peering::new_key;

const POLL_EVERY: Duration = Duration::from_millis(250);
/// A command that waits gives up once it has had only errors for this long. An election takes less.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print a new key, for --cluster-key-file on every node
    Key,
    /// Show the nodes, and the partitions that are not healthy. It exits 0 only if all is well, so a script can wait on it
    Status {
        /// Show the healthy partitions too
        #[arg(long)]
        all: bool,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        api: Api,
    },
    /// Move a node's copies to the others, and take it out of the cluster. It may be running or dead
    Remove {
        /// The node's --cluster address
        #[arg(value_name = "ADDR")]
        address: PeerAddress,
        #[command(flatten)]
        api: Api,
    },
    /// Have every node lead its share of the partitions, even if a move loses what is kept only in memory
    Balance {
        #[command(flatten)]
        api: Api,
    },
    /// Use the latest protocol between the nodes, once all run the new release. They cannot go back after that
    Upgrade {
        #[command(flatten)]
        api: Api,
    },
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

const NODES: &[Column] = &[
    Column::Left("NODE", |it| cell(&it["address"])),
    Column::Left("ROLE", |it| cell(&it["role"]) + if it["is_leaving"] == true { ", leaving" } else { "" }),
    Column::Right("LEADS", |it| cell(&it["leads"])),
    Column::Right("KEEPS", |it| cell(&it["keeps"])),
    Column::Left("RELEASE", |it| cell(&it["release"])),
];

const GROUPS: &[Column] = &[
    Column::Right("PARTITION", |it| cell(&it["group"])),
    Column::Left("LEADER", |it| match it["leader"].as_str() {
        Some(leader) if it["is_serving"] == true => leader.into(),
        Some(leader) => format!("{leader} (not serving)"),
        None => "none".into(),
    }),
    Column::Right("TERM", |it| cell(&it["term"])),
    Column::Left("COPIES AND THEIR LAG", |it| Vec::from_iter(items(&it["copies"]).iter().map(copy)).join(", ")),
];

fn copy(it: &Value) -> String {
    let state = cell(&it["state"]).replace('_', " ") + if it["is_wanted"] == true { "" } else { " and going" };
    format!("{} {state} ({})", cell(&it["node"]), bytes(&it["lag_bytes"]))
}

pub fn run(Args { command }: Args) -> Result<()> {
    match command {
        Command::Key => screen::print([new_key()]),
        Command::Status { all, json, api } => {
            let status = status(&api)?;
            screen::print(if json { vec![screen::json(&status)] } else { report(&status, all) })?;
            ensure!(
                status["is_healthy"] == true,
                "the cluster is not whole; start the nodes that are down, and wait for the copies to catch up"
            );
            Ok(())
        }
        Command::Remove { address, api } => remove(&api, &address.to_string()),
        Command::Balance { api } => balance(&api),
        Command::Upgrade { api } => {
            let versions: Value = api.ask(Method::POST, "/api/cluster/upgrade", Vec::new())?;
            screen::print([match (&versions["from"], &versions["to"]) {
                (from, to) if from == to => {
                    format!("the cluster uses protocol {to} already, the latest of its release")
                }
                (from, to) => format!("upgraded the cluster from protocol {from} to {to}"),
            }])
        }
    }
}

fn status(api: &Api) -> Result<Value> {
    api.ask(Method::GET, "/api/cluster", Vec::new())
}

fn is_balanced(group: &Value) -> bool {
    group["leader"] == group["wanted_leader"] && group["is_serving"] == true
}

fn report(status: &Value, has_all: bool) -> Vec<String> {
    let (nodes, groups) = (items(&status["nodes"]), items(&status["groups"]));
    let healthy = || groups.iter().filter(|it| it["is_healthy"] == true);
    let (count, copies) = (healthy().count(), &status["copies"]);
    let served = groups.iter().filter(|it| it["is_serving"] == true).count();
    let which = if count == served { String::new() } else { format!("{count} of them ") };
    let mut summary =
        vec![format!("{served} of {} partitions are served, {which}with {copies} copies in step", groups.len())];
    if let count @ 1.. = healthy().filter(|it| !is_balanced(it)).count() {
        summary
            .push(format!("{count} of them are not led by their wanted nodes; `corecast cluster balance` moves those"));
    }
    let shown = Vec::from_iter(groups.iter().filter(|it| has_all || it["is_healthy"] != true).cloned());
    let problems = nodes
        .iter()
        .flat_map(|node| items(&node["problems"]).iter().map(|it| format!("{} {}", cell(&node["address"]), cell(it))));
    let shown = if shown.is_empty() { Vec::new() } else { table(GROUPS, &shown) };
    let parts = [table(NODES, nodes), summary, shown, problems.collect()];
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(&String::new())
}

fn remove(api: &Api, address: &str) -> Result<()> {
    let path = format!("/api/cluster/nodes/{}", utf8_percent_encode(address, NON_ALPHANUMERIC));
    let step = || {
        let removal: Value = api.ask(Method::DELETE, &path, Vec::new())?;
        let progress = format!("partitions that still need {address}: {}", removal["partitions_left"]);
        Ok((removal["is_removed"] != true).then_some(progress))
    };
    // The answer to the last step may have been lost, or someone else may have taken that step.
    let is_gone = || status(api).is_ok_and(|it| items(&it["nodes"]).iter().all(|node| node["address"] != address));
    if let Some(progress) = step()? {
        wait(progress, || step().or_else(|error: anyhow::Error| if is_gone() { Ok(None) } else { Err(error) }))?;
    }
    screen::print([format!("removed {address} from the cluster")])
}

fn balance(api: &Api) -> Result<()> {
    api.call(Method::POST, "/api/cluster/balance", Vec::new())?;
    wait("moving the leads to their wanted nodes".into(), || {
        let status = status(api)?;
        let left = Vec::from_iter(items(&status["groups"]).iter().filter(|it| !is_balanced(it)));
        let is_awaited = |node: &&Value| left.iter().any(|group| group["wanted_leader"] == node["address"]);
        if let Some(node) = items(&status["nodes"]).iter().filter(is_awaited).find(|node| node["role"] == "down") {
            bail!("{} is down, and cannot lead; start it, or remove it", cell(&node["address"]));
        }
        Ok((!left.is_empty()).then(|| format!("partitions that have yet to move: {}", left.len())))
    })?;
    screen::print(["every partition is led by its wanted node".into()])
}

/// Calls `look` until it has no more progress to tell, and shows each change in that, from `first` on.
fn wait(first: String, look: impl Fn() -> Result<Option<String>>) -> Result<()> {
    note(screen::plain(&first));
    let (mut shown, mut answered_at) = (first, Instant::now());
    loop {
        match look() {
            Ok(None) => return Ok(()),
            Ok(Some(progress)) => {
                if progress != shown {
                    note(screen::plain(&progress));
                }
                (shown, answered_at) = (progress, Instant::now());
            }
            Err(error) if answered_at.elapsed() > PATIENCE => {
                return Err(error.context("the change is not finished, and the same command takes it up again"));
            }
            Err(_) => {}
        }
        sleep(POLL_EVERY);
    }
}
