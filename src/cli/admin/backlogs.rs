//! The `backlogs` command, and finding one backlog by its name for other commands. Sorting and searching are left to
//! the broker.

use anyhow::{Result, bail};
use serde_json::Value;

use super::api::Api;
use super::listing::{Listing, path, word};
use super::screen::Column::{self, Left, Right};
use super::screen::{bytes, cell, moment, number, plain, rate, span};
use crate::backoffice::{BacklogKind as Kind, BacklogOrder as Sort};

const ROUTE: &str = "/api/backlogs";
/// How many of the backlogs that share a name an error lists.
const CANDIDATES: usize = 10;

pub const COLUMNS: &[Column] = &[
    Left("NAME", |it| cell(&it["name"])),
    Left("KIND", |it| cell(&it["kind"])),
    Left("USER/VHOST", |it| cell(it.get("user").unwrap_or(&it["virtual_host"]))),
    Right("WAITING", |it| cell(&it["waiting"])),
    Right("BYTES", |it| bytes(&it["waiting_bytes"])),
    Right("OLDEST", |it| match it["oldest_seconds"].as_f64() {
        Some(age) if it["oldest_is_before_start"] == true => format!(">{}", span(age)),
        age => age.map_or("-".into(), span),
    }),
    Right("UNACKED", |it| cell(&it["unacknowledged"])),
    Right("CONSUMERS", |it| cell(&it["consumers"])),
    Right("IN/S", |it| rate(&it["in_rate"])),
    Right("OUT/S", |it| rate(&it["out_rate"])),
    Left("HELD", held),
];

/// Says how many of the waiting messages no consumer may have yet, and why.
fn held(backlog: &Value) -> String {
    let count = |key: &str| Some(&backlog[key]).filter(|count| number(count) > 0.0);
    let delayed = count("delayed").map(|it| format!("{it} delayed, next due {}", moment(&backlog["next_due_at"])));
    let behind = count("behind_key").map(|it| format!("{it} behind their key"));
    delayed.into_iter().chain(behind).reduce(|all, part| all + ", " + &part).unwrap_or_else(|| "-".into())
}

#[derive(clap::Args)]
pub struct Args {
    /// Only those of this kind
    #[arg(long)]
    kind: Option<Kind>,
    /// What comes first
    #[arg(long, value_name = "ORDER", default_value = "waiting")]
    sort: Sort,
    #[command(flatten)]
    listing: Listing,
}

/// The arguments that name one backlog.
#[derive(clap::Args)]
pub struct Choice {
    /// A queue's subject, the name of a durable subscription or an AMQP queue, or `scheduled`
    name: String,
    /// Its kind, if several have the name
    #[arg(long)]
    kind: Option<Kind>,
    /// Whose durable subscription it is, likewise
    #[arg(long, value_name = "NAME", conflicts_with = "virtual_host")]
    user: Option<String>,
    /// Which virtual host's AMQP queue it is, likewise
    #[arg(long, value_name = "VHOST")]
    virtual_host: Option<String>,
}

pub fn run(Args { kind, sort, listing }: Args) -> Result<()> {
    listing.print(ROUTE, &[("kind", kind.and_then(word)), ("sort", word(sort))], COLUMNS)
}

impl Choice {
    pub fn has_kind(&self) -> bool {
        self.kind.is_some()
    }

    pub fn find(&self, api: &Api) -> Result<Value> {
        let name = &self.name;
        let namesakes = api.list(&path(ROUTE, &[("name", Some(name.clone()))]))?;
        let wanted = [("kind", &self.kind.and_then(word)), ("user", &self.user), ("virtual_host", &self.virtual_host)];
        let fits = |it: &&Value| wanted.iter().all(|(key, value)| value.as_ref().is_none_or(|value| it[key] == *value));
        match Vec::from_iter(namesakes.iter().filter(fits))[..] {
            [only] => Ok(only.clone()),
            [] if namesakes.is_empty() && name == "scheduled" => {
                bail!("no messages are scheduled, and no other backlog has that name; see `corecast backlogs`")
            }
            [] if namesakes.is_empty() => bail!(
                "there is no backlog {name:?}, and a subject has one only while it has messages; see `corecast backlogs`"
            ),
            [] => bail!("no backlog {name:?} fits those flags; use {}", candidates(&Vec::from_iter(&namesakes))),
            ref several => bail!("{} backlogs are named {name:?}; choose with {}", several.len(), candidates(several)),
        }
    }
}

/// Lists the flags that would choose each of these backlogs.
fn candidates(all: &[&Value]) -> String {
    let flags = |it: &&Value| match (it["user"].as_str(), it["virtual_host"].as_str()) {
        (Some(user), _) => format!("--user {user:?}"),
        (_, Some(host)) => format!("--virtual-host {host:?}"),
        _ => format!("--kind {}", cell(&it["kind"])),
    };
    let rest = (all.len() > CANDIDATES).then(|| "those of another that `corecast backlogs` lists".into());
    Vec::from_iter(all.iter().take(CANDIDATES).map(flags).chain(rest)).join(", or ")
}

/// Names a backlog in the same words as the broker's log.
pub fn describe(backlog: &Value) -> String {
    let name = &backlog["name"];
    plain(&match (backlog.get("user"), backlog.get("virtual_host")) {
        (Some(user), _) => format!("durable {name} of user {user}"),
        (_, Some(host)) => format!("AMQP queue {name} in {host}"),
        _ if backlog["kind"] == "scheduled" => "the scheduled messages".into(),
        _ => format!("the queue of {name}"),
    })
}
