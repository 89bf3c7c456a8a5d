//! The `stream` command, which turns flags into requests to `/api/streams`. The broker checks the settings and merges
//! the changes. Reading a stream is left to `sub`.

use std::num::NonZeroU64;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use hyper::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value, json};

use super::api::Api;
use super::listing::{ListFlags, path, word};
use super::screen::Column::{self, Left, Right};
use super::screen::{self, bytes, cell, plain};
use super::waiting::confirm;
use crate::address::Pattern;
use crate::backoffice::StreamOrder as Sort;
use crate::cli::connection::note;

const ROUTE: &str = "/api/streams";

const COLUMNS: &[Column] = &[
    Left("NAME", |it| cell(&it["name"])),
    Right("MESSAGES", |it| cell(&it["messages"])),
    Right("BYTES", |it| bytes(&it["bytes"])),
    Left("FIRST", |it| time(&it["first_at"])),
    Right("CONSUMERS", |it| cell(&it["consumers"])),
    Right("LAG", |it| cell(&it["lag"])),
    Left("SUBJECTS", |it| words(&it["config"]["subjects"])),
];

const CONSUMER_COLUMNS: &[Column] = &[
    Left("CONSUMER", |it| cell(&it["name"])),
    Left("USER", |it| cell(&it["user"])),
    Left("DURABLE", |it| if it["durable"] == true { "yes" } else { "no" }.into()),
    Right("LAG", |it| cell(&it["lag"])),
    Right("UNACKED", |it| cell(&it["unacknowledged"])),
    Right("SEQUENCE", |it| cell(&it["delivered_sequence"])),
    Left("SUBJECTS", |it| words(&it["filters"])),
];

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    api: Api,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a stream, which keeps every message on its subjects from now on
    Add {
        name: String,
        #[command(flatten)]
        settings: Settings,
    },
    /// List the streams
    List {
        /// What comes first
        #[arg(long, value_name = "ORDER", default_value = "name")]
        sort: Sort,
        #[command(flatten)]
        listing: ListFlags,
    },
    /// Show a stream's size, its settings, and how far behind its consumers are
    Info {
        name: String,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Change a stream. Settings that are not named stay as they are, and a lower limit removes messages at once
    Set {
        name: String,
        #[command(flatten)]
        settings: Settings,
    },
    /// Remove all of a stream's messages, or some of them
    Purge {
        name: String,
        /// Only those whose subjects match
        #[arg(long, value_name = "PATTERN")]
        subjects: Option<String>,
        /// With --subjects, match the subject alone, and none beneath it
        #[arg(long, requires = "subjects")]
        exact: bool,
        /// Only those with lower sequence numbers
        #[arg(long, value_name = "SEQUENCE")]
        before: Option<NonZeroU64>,
        /// Leave this many of the newest
        #[arg(long, value_name = "N", conflicts_with = "before")]
        keep: Option<u64>,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
    /// Remove a stream with its messages and its consumers, or just one consumer
    Remove {
        name: String,
        /// Remove only this consumer, such as the place of `sub --durable`
        #[arg(long, value_name = "NAME")]
        consumer: Option<String>,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(clap::Args)]
struct Settings {
    /// The subjects to keep, as `sub` takes them; several with commas [default: the name, and all beneath it]
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    subjects: Vec<String>,
    /// With --subjects, match each subject alone, and none beneath it
    #[arg(long, requires = "subjects")]
    exact: bool,
    /// Remove messages that are older than this, such as 7d; or none
    #[arg(long, value_name = "DURATION", value_parser = age)]
    max_age: Option<i64>,
    /// Keep at most this much, such as 100GiB; or none
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_bytes: Option<i64>,
    /// Keep at most this many messages; or none
    #[arg(long, value_name = "N", value_parser = count)]
    max_messages: Option<i64>,
    /// Keep only the last N messages of each subject; or none
    #[arg(long, value_name = "N", value_parser = count)]
    max_per_subject: Option<i64>,
    /// Which messages to give up at a limit on bytes or messages [default: old]
    #[arg(long, value_name = "WHICH", value_parser = ["old", "new"])]
    discard: Option<String>,
    /// With interest or workqueue, a message goes once its consumers have acknowledged it [default: limits]
    #[arg(long, value_name = "KIND", value_parser = ["limits", "interest", "workqueue"])]
    retention: Option<String>,
    /// Answer a NATS publisher's reply address, as JetStream does. A service on these subjects then loses its requests
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    jetstream_acks: Option<bool>,
    /// A note for other operators
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
}

/// Reads a limit, or `none`. Zero is refused, since JetStream's settings would take it to mean no limit.
fn limit(text: &str, example: &str, read: impl FnOnce(&str) -> Option<u128>) -> Result<i64, String> {
    let limit = || read(text).and_then(|it| i64::try_from(it).ok()).filter(|&limit| limit > 0);
    let limit = if text == "none" { Some(0) } else { limit() };
    limit.ok_or_else(|| format!("write an amount above 0, such as {example}; or none"))
}

fn age(text: &str) -> Result<i64, String> {
    limit(text, "90m or 7d", |text| Some(humantime::parse_duration(text).ok()?.as_nanos()))
}

fn size(text: &str) -> Result<i64, String> {
    limit(text, "100GiB", |text| Some(text.parse::<ByteSize>().ok()?.as_u64().into()))
}

fn count(text: &str) -> Result<i64, String> {
    limit(text, "1000", |text| text.parse().ok())
}

impl Settings {
    /// Returns the settings that were given, as the API writes them.
    fn keys(self) -> Result<Map<String, Value>> {
        let mut filters = Vec::new();
        for text in &self.subjects {
            let pattern = if self.exact { Pattern::exact(text) } else { Pattern::new(text) };
            for filter in pattern?.to_nats_filters()? {
                // `stream list` shows `ais` as `ais,ais.>`, which must mean the same when it is given back.
                if !filters.contains(&filter) {
                    filters.push(filter);
                }
            }
        }
        let all = [
            ("subjects", json!((!filters.is_empty()).then_some(filters))),
            ("max_age", json!(self.max_age)),
            ("max_bytes", json!(self.max_bytes)),
            ("max_msgs", json!(self.max_messages)),
            ("max_msgs_per_subject", json!(self.max_per_subject)),
            ("discard", json!(self.discard)),
            ("retention", json!(self.retention)),
            ("no_ack", json!(self.jetstream_acks.map(|acks| !acks))),
            ("description", json!(self.description)),
        ];
        Ok(all.into_iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.into(), value)).collect())
    }
}

pub fn run(Args { action, api }: Args) -> Result<()> {
    match action {
        Action::Add { name, mut settings } => {
            if settings.subjects.is_empty() {
                settings.subjects.push(name.clone());
            }
            let mut keys = settings.keys()?;
            keys.insert("name".into(), name.into());
            note(outcome("added", &api.ask(Method::POST, ROUTE, Value::from(keys).to_string().into())?));
        }
        Action::List { sort, listing } => listing.print(&api, ROUTE, &[("sort", word(sort))], COLUMNS)?,
        Action::Info { name, json } => info(&api, &route(&name)?, json)?,
        Action::Set { name, settings } => {
            let keys = settings.keys()?;
            ensure!(!keys.is_empty(), "there is nothing to change; give a setting, such as --max-age 7d");
            note(outcome("changed", &api.ask(Method::PATCH, &route(&name)?, Value::from(keys).to_string().into())?));
        }
        Action::Purge { name, subjects, exact, before, keep, yes } => {
            let which = if subjects.is_some() || before.is_some() || keep.is_some() { "those" } else { "all" };
            confirm(yes, format_args!("Remove {which} messages from stream {name:?}?"))?;
            let parameters = [
                ("pattern", subjects),
                ("exact", Some(exact.to_string())),
                ("before", before.map(|it| it.to_string())),
                ("keep", keep.map(|it| it.to_string())),
            ];
            let reply: Value =
                api.ask(Method::DELETE, &path(&(route(&name)? + "/messages"), &parameters), Vec::new())?;
            note(format_args!("removed {} message(s) from stream {name:?}", reply["removed"]));
        }
        Action::Remove { name, consumer, yes } => {
            let (what, path) = match consumer {
                Some(it) => {
                    (format!("consumer {it:?} of stream {name:?}"), route(&name)? + "/consumers/" + &segment(&it)?)
                }
                None => (format!("stream {name:?} and its messages"), route(&name)?),
            };
            confirm(yes, format_args!("Remove {what}?"))?;
            api.call(Method::DELETE, &path, Vec::new())?;
            note(format_args!("removed {what}"));
        }
    }
    Ok(())
}

fn segment(name: &str) -> Result<String> {
    ensure!(!name.is_empty(), "the name is empty; take one from `corecast stream list` or `corecast stream info`");
    Ok(utf8_percent_encode(name, NON_ALPHANUMERIC).to_string())
}

fn route(name: &str) -> Result<String> {
    Ok(format!("{ROUTE}/{}", segment(name)?))
}

fn outcome(verb: &str, stream: &Value) -> String {
    let config = &stream["config"];
    plain(&format!("{verb} stream {} on {}, with {}", stream["name"], words(&config["subjects"]), limits(config)))
}

fn info(api: &Api, route: &str, as_json: bool) -> Result<()> {
    let mut stream: Value = api.ask(Method::GET, route, Vec::new())?;
    let consumers = api.list(&format!("{route}/consumers"))?;
    if as_json {
        stream["consumers"] = consumers.into();
        return screen::print([screen::json(&stream)]);
    }
    let (config, gap) = (&stream["config"], &stream["gap"]);
    let end = |sequence: &str, at: &str| {
        (!stream[at].is_null()).then(|| format!("{}, at {}", stream[sequence], time(&stream[at])))
    };
    let origins = config.get("mirror").into_iter().chain(config["sources"].as_array().into_iter().flatten());
    let facts = [
        ("name", Some(cell(&stream["name"]))),
        ("description", config.get("description").map(cell)),
        ("made", Some(format!("by {}, at {}", cell(&stream["user"]), time(&stream["created_at"])))),
        ("subjects", Some(words(&config["subjects"]))),
        ("copies", origins.map(|it| cell(&it["name"])).reduce(|all, one| all + "," + &one)),
        ("limits", Some(limits(config))),
        ("retention", Some(format!("{}, discard {}", cell(&config["retention"]), cell(&config["discard"])))),
        ("acks", Some(if config["no_ack"] == true { "none" } else { "to NATS publishers' reply addresses" }.into())),
        (
            "messages",
            Some(format!("{} ({}) on {} subject(s)", stream["messages"], bytes(&stream["bytes"]), stream["subjects"])),
        ),
        ("first", end("first_sequence", "first_at")),
        ("last", end("last_sequence", "last_at")),
        (
            "gap",
            gap.get("at").map(|at| {
                format!("{} missed, the latest after {}, at {}", gap["messages"], gap["after_sequence"], time(at))
            }),
        ),
        ("damage", stream["damage"].as_array().into_iter().flatten().map(cell).reduce(|all, one| all + "; " + &one)),
    ];
    let mut lines = Vec::from_iter(facts.into_iter().filter_map(|(name, text)| Some(format!("{name:13}{}", text?))));
    if !consumers.is_empty() {
        lines.push(String::new());
        lines.extend(screen::table(CONSUMER_COLUMNS, &consumers));
    }
    screen::print(lines)
}

/// Formats a stream's limits as `stream set` takes them.
fn limits(config: &Value) -> String {
    let of = |key: &str| config[key].as_u64().filter(|&limit| limit > 0);
    let age = |nanos| humantime::format_duration(Duration::from_nanos(nanos)).to_string();
    let all = [
        of("max_age").map(|it| format!("--max-age {}", age(it).replace(' ', ""))),
        of("max_bytes").map(|it| format!("--max-bytes {}", ByteSize(it).to_string().replace(' ', ""))),
        of("max_msgs").map(|it| format!("--max-messages {it}")),
        of("max_msgs_per_subject").map(|it| format!("--max-per-subject {it}")),
    ];
    all.into_iter().flatten().reduce(|all, one| all + " " + &one).unwrap_or_else(|| "no limits".into())
}

fn words(list: &Value) -> String {
    let all = list.as_array().into_iter().flatten().map(cell);
    all.reduce(|all, one| all + "," + &one).unwrap_or_else(|| "-".into())
}

fn time(millis: &Value) -> String {
    let format = |millis| humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(millis)).to_string();
    millis.as_u64().map_or("-".into(), format)
}
