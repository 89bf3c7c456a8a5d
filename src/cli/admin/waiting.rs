//! The `peek` and `purge` commands, which read and remove a backlog's waiting messages. Finding the backlog is left to
//! `backlogs`.

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use hyper::Method;
use serde::Deserialize;
use serde_json::Value;

use super::api::Api;
use super::backlogs::{Choice, describe};
use super::listing::path;
use super::screen::Column::{self, Left, Right};
use super::screen::{self, bytes, cell};
use crate::backoffice::Page;
use crate::cli::connection::note;

/// How many bytes of a payload a table shows, unless --max-bytes is given.
const TABLE_BYTES: usize = 100;

const COLUMNS: &[Column] = &[
    Left("ID", |it| cell(&it["id"])),
    Left("ADDRESS", |it| cell(it.get("subject").or(it.get("channel")).unwrap_or(&it["routing_key"]))),
    Right("DELIVERIES", |it| cell(&it["deliveries"])),
    Right("SIZE", |it| bytes(&it["size"])),
    Left("PAYLOAD", |it| {
        let shown = it["payload"].as_str().map_or_else(|| format!("0x{}", cell(&it["payload_hex"])), Into::into);
        if it["truncated"] == true { shown + "…" } else { shown }
    }),
];

#[derive(clap::Args)]
pub struct PeekArgs {
    #[command(flatten)]
    backlog: Choice,
    /// The most to print
    #[arg(long, value_name = "N", default_value = "20")]
    limit: NonZeroUsize,
    /// Start behind the message with this ID
    #[arg(long, value_name = "ID")]
    after: Option<u64>,
    /// How much of each payload to print [default: 100, or 4096 with --json]
    #[arg(long, value_name = "N")]
    max_bytes: Option<usize>,
    /// Print a JSON object for each, with its headers
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    api: Api,
}

#[derive(clap::Args)]
pub struct PurgeArgs {
    #[command(flatten)]
    backlog: Choice,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    api: Api,
}

#[derive(Deserialize)]
struct Messages {
    items: Vec<Value>,
    next: Option<String>,
}

fn route(backlog: &Value) -> String {
    format!("/api/backlogs/{}/messages", cell(&backlog["id"]))
}

pub fn peek(PeekArgs { backlog, limit, after, max_bytes, json, api }: PeekArgs) -> Result<()> {
    let route = route(&backlog.find(&api)?);
    let max_bytes = max_bytes.or((!json).then_some(TABLE_BYTES)).map(|most| most.to_string());
    let (mut all, mut after) = (Vec::new(), after.map(|id| id.to_string()));
    loop {
        let due = Page::MAX_LIMIT.min(limit.get() - all.len()).to_string();
        let path = path(&route, &[("after", after), ("limit", Some(due)), ("max_bytes", max_bytes.clone())]);
        let Messages { items, next } = api.ask(Method::GET, &path, Vec::new())?;
        all.extend(items);
        after = next;
        if after.is_none() || all.len() >= limit.get() {
            break;
        }
    }
    screen::print_items(COLUMNS, &all, json)?;
    if let Some(last) = after {
        note(format_args!("more are waiting; raise --limit, or go on with --after {last}"));
    }
    Ok(())
}

/// Asks before a removal, unless the answer has been given already or there is no terminal to ask at.
pub fn confirm(yes: bool, question: impl Display) -> Result<()> {
    if !yes && io::stdin().is_terminal() {
        eprint!("{question} [y/N] ");
        let mut answer = String::new();
        io::stdin().read_line(&mut answer).context("cannot read the answer; use --yes")?;
        ensure!(matches!(&*answer.trim().to_lowercase(), "y" | "yes"), "nothing was removed");
    }
    Ok(())
}

pub fn purge(PurgeArgs { backlog, yes, api }: PurgeArgs) -> Result<()> {
    let backlog = backlog.find(&api)?;
    let place = describe(&backlog);
    confirm(yes, format_args!("Remove every waiting message ({} now) from {place}?", backlog["waiting"]))?;
    let reply: Value = api.ask(Method::DELETE, &route(&backlog), Vec::new())?;
    note(format_args!("removed {} message(s) from {place}", reply["removed"]));
    Ok(())
}
