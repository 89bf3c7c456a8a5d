//! The `peek`, `purge` and `send-now` commands, which read, remove and hasten a backlog's waiting messages. Finding the
//! backlog is left to `backlogs`.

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
use super::screen::{self, bytes, cell, moment};
use crate::backoffice::Page;
use crate::cli::connection::note;

/// How many bytes of a payload a table shows, unless --max-bytes is given.
const TABLE_BYTES: usize = 100;

const ID: Column = Left("ID", |it| cell(&it["id"]));
const ADDRESS: Column = Left("ADDRESS", |it| {
    let address = cell(it.get("subject").or(it.get("channel")).unwrap_or(&it["routing_key"]));
    match it.get("virtual_host") {
        Some(host) => format!("{address} via exchange {} in {host}", it["exchange"]),
        None => address,
    }
});
const DELIVERIES: Column = Right("DELIVERIES", |it| cell(&it["deliveries"]));
const DUE: Column = Left("DUE", |it| moment(&it["due_at"]));
const SCHEDULE_ID: Column = Left("SCHEDULE ID", |it| cell(&it["schedule_id"]));
const USER: Column = Left("USER", |it| cell(&it["scheduled_by"]));
const SIZE: Column = Right("SIZE", |it| bytes(&it["size"]));
const PAYLOAD: Column = Left("PAYLOAD", |it| {
    let shown = it["payload"].as_str().map_or_else(|| format!("0x{}", cell(&it["payload_hex"])), Into::into);
    if it["truncated"] == true { shown + "…" } else { shown }
});

#[derive(clap::Args)]
pub struct PeekArgs {
    #[command(flatten)]
    backlog: Choice,
    /// Only those whose subjects match this pattern
    #[arg(long, value_name = "PATTERN")]
    subjects: Option<String>,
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
    /// Remove only the message with this ID, which `peek` shows
    #[arg(long, value_name = "ID")]
    id: Option<u64>,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    #[command(flatten)]
    api: Api,
}

#[derive(clap::Args)]
pub struct SendNowArgs {
    #[command(flatten)]
    backlog: Choice,
    /// The message's ID, which `peek` shows
    id: u64,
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

pub fn peek(PeekArgs { backlog, subjects, limit, after, max_bytes, json, api }: PeekArgs) -> Result<()> {
    let backlog = backlog.find(&api)?;
    let max_bytes = max_bytes.or((!json).then_some(TABLE_BYTES)).map(|most| most.to_string());
    let (mut all, mut after) = (Vec::new(), after.map(|id| id.to_string()));
    loop {
        let due = Page::MAX_LIMIT.min(limit.get() - all.len()).to_string();
        let query =
            [("after", after), ("limit", Some(due)), ("pattern", subjects.clone()), ("max_bytes", max_bytes.clone())];
        let path = path(&route(&backlog), &query);
        let Messages { items, next } = api.ask(Method::GET, &path, Vec::new())?;
        all.extend(items);
        after = next;
        if after.is_none() || all.len() >= limit.get() {
            break;
        }
    }
    let columns = if backlog["kind"] == "scheduled" {
        vec![ID, ADDRESS, DUE, SCHEDULE_ID, USER, SIZE, PAYLOAD]
    } else if all.iter().any(|it: &Value| it.get("due_at").is_some()) {
        vec![ID, ADDRESS, DELIVERIES, DUE, SIZE, PAYLOAD]
    } else {
        vec![ID, ADDRESS, DELIVERIES, SIZE, PAYLOAD]
    };
    screen::print_items(&columns, &all, json)?;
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

pub fn purge(PurgeArgs { backlog: choice, id, yes, api }: PurgeArgs) -> Result<()> {
    let backlog = choice.find(&api)?;
    let place = describe(&backlog);
    if let Some(id) = id {
        confirm(yes, format_args!("Remove message {id} from {place}?"))?;
        api.call(Method::DELETE, &format!("{}/{id}", route(&backlog)), Vec::new())?;
        note(format_args!("removed message {id} from {place}"));
        return Ok(());
    }
    // The queue of a subject that has the same name is not listed while it is empty, and may be what was meant.
    ensure!(
        backlog["kind"] != "scheduled" || choice.has_kind(),
        "that would remove the scheduled messages of every subject and exchange; add --kind scheduled if you mean it"
    );
    confirm(yes, format_args!("Remove every waiting message ({} now) from {place}?", backlog["waiting"]))?;
    let reply: Value = api.ask(Method::DELETE, &route(&backlog), Vec::new())?;
    note(format_args!("removed {} message(s) from {place}", reply["removed"]));
    Ok(())
}

pub fn send_now(SendNowArgs { backlog, id, api }: SendNowArgs) -> Result<()> {
    let backlog = backlog.find(&api)?;
    let body = serde_json::json!({ "message": id.to_string() }).to_string();
    api.call(Method::POST, &format!("/api/backlogs/{}/send-now", cell(&backlog["id"])), body.into())?;
    note(format_args!("message {id} of {} is due now", describe(&backlog)));
    Ok(())
}
