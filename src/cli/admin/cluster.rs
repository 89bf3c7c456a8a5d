//! The `cluster` command, which makes a key and shows a cluster's status. The node that is asked decides what is healthy.

use anyhow::{Result, ensure};
use hyper::Method;
use serde_json::Value;

use super::api::Api;
use super::screen::{self, Column, bytes, cell, table};
use crate::peering::new_key;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print a new key, for --cluster-key-file on every node
    Key,
    /// Show the nodes, the leaders and each copy's lag. It exits 0 only if all is well, so a script can wait on it
    Status {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        api: Api,
    },
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

const NODES: &[Column] = &[
    Column::Left("NODE", |it| cell(&it["address"])),
    Column::Left("ROLE", |it| cell(&it["role"])),
    Column::Left("RELEASE", |it| cell(&it["release"])),
];

const GROUPS: &[Column] = &[
    Column::Right("GROUP", |it| cell(&it["group"])),
    Column::Left("LEADER", |it| it["leader"].as_str().unwrap_or("none").into()),
    Column::Right("TERM", |it| cell(&it["term"])),
    Column::Left("COPIES AND THEIR LAG", |it| {
        let copy = |it: &Value| {
            format!("{} {} ({})", cell(&it["node"]), cell(&it["state"]).replace('_', " "), bytes(&it["lag_bytes"]))
        };
        Vec::from_iter(items(&it["copies"]).iter().map(copy)).join(", ")
    }),
];

pub fn run(Args { command }: Args) -> Result<()> {
    let Command::Status { json, api } = command else { return screen::print([new_key()]) };
    let status: Value = api.ask(Method::GET, "/api/cluster", Vec::new())?;
    screen::print(if json { vec![screen::json(&status)] } else { report(&status) })?;
    ensure!(
        status["is_healthy"] == true,
        "the cluster is not whole; start the nodes that are down, and wait for the copies to catch up"
    );
    Ok(())
}

fn report(status: &Value) -> Vec<String> {
    let nodes = items(&status["nodes"]);
    let problems = nodes
        .iter()
        .flat_map(|node| items(&node["problems"]).iter().map(|it| format!("{} {}", cell(&node["address"]), cell(it))));
    let parts = [table(NODES, nodes), table(GROUPS, items(&status["groups"])), problems.collect()];
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(&String::new())
}
