//! The `connections` and `kick` commands. They choose the columns, and leave sorting and searching to the broker.

use anyhow::Result;
use hyper::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::api::Api;
use super::listing::{Listing, word};
use super::screen::Column::{self, Left, Right};
use super::screen::{bytes, cell, moment, number, rate, span};
use crate::backoffice::ConnectionOrder as Sort;
use crate::cli::connection::note;

pub const COLUMNS: &[Column] = &[
    Left("ID", |it| cell(&it["id"])),
    Left("USER", |it| cell(&it["user"])),
    Left("ADDRESS", |it| cell(&it["address"])),
    Left("PROTOCOL", |it| cell(&it["protocol"])),
    Right("SUBS", |it| cell(&it["subscriptions"])),
    Right("OUTBOX", |it| bytes(&it["outbox_bytes"])),
    Right("BEHIND", |it| span(number(&it["outbox_age_seconds"]))),
    Right("MISSED", |it| cell(&it["missed"])),
    Right("UNACKED", |it| cell(&it["unacknowledged"])),
    Right("PUB/S", |it| if it["blocked"] == true { "blocked".into() } else { rate(&it["publish_rate"]) }),
    Left("NAME", |it| cell(&it["name"])),
];

const CLOSED_COLUMNS: &[Column] = &[
    Left("CLOSED", |it| moment(&it["closed_at"])),
    Left("ID", |it| cell(&it["id"])),
    Left("USER", |it| cell(&it["user"])),
    Left("ADDRESS", |it| cell(&it["address"])),
    Left("PROTOCOL", |it| cell(&it["protocol"])),
    Right("MISSED", |it| cell(&it["missed"])),
    Left("NAME", |it| cell(&it["name"])),
    Left("BY", |it| cell(&it["by"])),
    Left("REASON", |it| match it["text"].as_str() {
        None | Some("") => cell(&it["reason"]),
        Some(text) => format!("{}: {text}", cell(&it["reason"])),
    }),
];

#[derive(clap::Args)]
pub struct Args {
    /// List those that were closed lately, the newest first, with the reason
    #[arg(long, conflicts_with = "sort")]
    closed: bool,
    /// What comes first
    #[arg(long, value_name = "ORDER", default_value = "slowest")]
    sort: Sort,
    #[command(flatten)]
    listing: Listing,
}

#[derive(clap::Args)]
pub struct KickArgs {
    /// As `corecast connections` shows it
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    id: String,
    #[command(flatten)]
    api: Api,
}

pub fn run(Args { closed, sort, listing }: Args) -> Result<()> {
    match closed {
        true => listing.print("/api/closed-connections", &[], CLOSED_COLUMNS),
        false => listing.print("/api/connections", &[("sort", word(sort))], COLUMNS),
    }
}

pub fn kick(KickArgs { id, api }: KickArgs) -> Result<()> {
    let path = format!("/api/connections/{}", utf8_percent_encode(&id, NON_ALPHANUMERIC));
    api.call(Method::DELETE, &path, Vec::new()).map(|_| note(format_args!("closed connection {id}")))
}
