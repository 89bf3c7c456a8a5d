//! The `policy` command, which turns flags and KEY=VALUE pairs into requests to `/api/policies`. The broker checks the
//! keys and merges the changes.

use anyhow::{Context, Result, ensure};
use hyper::Method;
use serde_json::{Map, Value};

use super::api::Api;
use super::screen::{self, Column, cell};
use crate::cli::connection::note;
use crate::config::Policy;

const PATH: &str = "/api/policies";
const SCOPE_KEYS: [&str; 7] = ["subjects", "channels", "queues", "exchanges", "virtual_host", "queue_type", "operator"];
const NOT_QUEUES: [&str; 3] = ["subjects", "channels", "exchanges"];

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    api: Api,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the policies, those of the config file included
    List {
        /// Print a JSON object for each
        #[arg(long)]
        json: bool,
    },
    /// Add a policy, or change one. Keys that are not named stay as they are
    Set {
        #[command(flatten)]
        scope: Scope,
        /// Keys of a [[policy]] table, such as ttl=30s or max_messages=1000. A list is [a,b], and KEY= takes a key out
        #[arg(value_name = "KEY=VALUE", required = true, value_parser = setting)]
        settings: Vec<(String, Value)>,
    },
    /// Remove a policy
    Remove {
        #[command(flatten)]
        scope: Scope,
    },
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("kind").required(true))]
struct Scope {
    /// The policy for the subjects that match this pattern
    #[arg(long, value_name = "PATTERN", group = "kind")]
    subjects: Option<String>,
    /// The policy for this set of channels
    #[arg(long, value_name = "SET", group = "kind")]
    channels: Option<String>,
    /// The policy for the AMQP queues whose names match this regular expression
    #[arg(long, value_name = "REGEX", group = "kind")]
    queues: Option<String>,
    /// The policy for the AMQP exchanges whose names match this regular expression
    #[arg(long, value_name = "REGEX", group = "kind")]
    exchanges: Option<String>,
    /// With --queues or --exchanges, in this virtual host [default: in all]
    #[arg(long, value_name = "VHOST", conflicts_with_all = ["subjects", "channels"])]
    virtual_host: Option<String>,
    /// With --queues, only those of this type [default: all]
    #[arg(long, value_name = "TYPE", value_parser = ["classic", "quorum", "stream"], conflicts_with_all = NOT_QUEUES)]
    queue_type: Option<String>,
    /// With --queues, the operator policy, which applies beside a queue's ranked one
    #[arg(long, conflicts_with_all = NOT_QUEUES)]
    operator: bool,
}

/// Parses KEY=VALUE. Only the broker knows the keys' types, so a value's type is guessed from how it is written.
fn setting(text: &str) -> Result<(String, Value), String> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE, such as ttl=30s")?;
    if SCOPE_KEYS.contains(&key) {
        return Err(format!("give it as --{}", key.replace('_', "-")));
    }
    let plain = || match value.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(items) => items.split(',').map(str::trim).collect(),
        None if value.is_empty() => Value::Null,
        None => value.into(),
    };
    Ok((key.into(), serde_json::from_str(value).unwrap_or_else(|_| plain())))
}

impl Scope {
    /// Returns the scope's keys, and the text that the broker knows it by, however it is spelled.
    fn read(self) -> Result<(Map<String, Value>, String)> {
        let texts = [self.subjects, self.channels, self.queues, self.exchanges, self.virtual_host, self.queue_type];
        let values = texts.into_iter().map(|text| text.map(Value::from)).chain([self.operator.then_some(true.into())]);
        let given = SCOPE_KEYS.into_iter().zip(values);
        let keys = Map::from_iter(given.filter_map(|(key, value)| Some((key.into(), value?))));
        let policy: Policy = serde_json::from_value(keys.clone().into())?;
        Ok((keys, policy.scope.to_string()))
    }
}

/// Finds the stored policy for a scope, or else the config file's.
fn find(api: &Api, scope: &str) -> Result<Option<Value>> {
    Ok(api.list(PATH)?.into_iter().filter(|item| item["scope"] == scope).max_by_key(|it| it["source"] == "stored"))
}

fn path_of(item: &Value) -> String {
    format!("{PATH}?id={}", item["id"].as_str().unwrap_or_default())
}

pub fn run(Args { action, api }: Args) -> Result<()> {
    match action {
        Action::List { json } => screen::print_items(&COLUMNS, &api.list(PATH)?, json),
        Action::Set { scope, settings } => {
            let (keys, scope) = scope.read()?;
            let old = find(&api, &scope)?;
            for (key, _) in settings.iter().filter(|(_, value)| value.is_null()) {
                let has_it = old.as_ref().is_some_and(|item| item["policy"].get(key).is_some());
                ensure!(has_it, "the policy for {scope} has no key {key:?} to take out");
            }
            // The broker merges the keys, so that what somebody else has changed meanwhile stays.
            let (path, mut changes) = old.map_or((PATH.into(), keys), |item| (path_of(&item), Map::new()));
            changes.extend(settings);
            let item = api.ask(Method::PATCH, &path, Value::from(changes).to_string().into())?;
            note(format_args!("set the policy for {scope}: {}", settings_of(&item)));
            Ok(())
        }
        Action::Remove { scope } => {
            let (_, scope) = scope.read()?;
            let missing = || format!("there is no policy for {scope}; list them with `corecast policy list`");
            let item = find(&api, &scope)?.with_context(missing)?;
            api.call(Method::DELETE, &path_of(&item), Vec::new())?;
            note(format_args!("removed the policy for {scope}"));
            Ok(())
        }
    }
}

const COLUMNS: [Column; 3] = [
    Column::Left("SCOPE", |item| cell(&item["scope"])),
    Column::Left("SOURCE", |item| cell(&item["source"]) + if item["overridden"] == true { ", overridden" } else { "" }),
    Column::Left("SETTINGS", settings_of),
];

/// Formats a policy's settings as `policy set` takes them.
fn settings_of(item: &Value) -> String {
    let all = item["policy"].as_object().into_iter().flatten().filter(|(key, _)| !SCOPE_KEYS.contains(&key.as_str()));
    let show = |(key, value): (&String, &Value)| {
        let bare = value.as_str().filter(|text| !text.contains(|it: char| it.is_whitespace() || it.is_control()));
        let bare = bare.map(|text| format!("{key}={text}"));
        bare.filter(|text| setting(text).is_ok_and(|it| it.1 == *value)).unwrap_or_else(|| format!("{key}={value}"))
    };
    all.map(show).reduce(|all, one| all + " " + &one).unwrap_or_else(|| "-".into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_value_goes_by_its_looks_and_is_shown_so_that_it_reads_back() {
        let given = ["a=true", "b=7", "c=30s", r#"d="7""#, "e=[x.y, z]", r#"f="""#, "g=1 MiB", "h=a=b"];
        let policy = Value::from_iter(given.map(|text| setting(text).unwrap()));
        let read =
            json!({ "a": true, "b": 7, "c": "30s", "d": "7", "e": ["x.y", "z"], "f": "", "g": "1 MiB", "h": "a=b" });
        assert_eq!(policy, read);
        let shown = r#"a=true b=7 c=30s d="7" e=["x.y","z"] f="" g="1 MiB" h=a=b"#;
        assert_eq!(settings_of(&json!({ "policy": policy })), shown);
        assert_eq!(setting("ttl="), Ok(("ttl".into(), Value::Null)));
    }
}
