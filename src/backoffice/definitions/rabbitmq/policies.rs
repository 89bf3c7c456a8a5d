//! RabbitMQ's policies, as far as corecast's policies for queues can say them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::access::User;
use crate::backoffice::definitions::arguments::Arguments;
use crate::backoffice::definitions::entries::default_host;
use crate::backoffice::definitions::{Definitions, named, named_in};
use crate::config::Policy;
use crate::message::Choices;

#[derive(Deserialize)]
pub struct Entry {
    #[serde(default = "default_host")]
    vhost: Arc<str>,
    name: String,
    pattern: String,
    #[serde(rename = "apply-to")]
    apply_to: Option<String>,
    #[serde(default)]
    priority: i64,
    definition: Arguments,
}

pub fn read(mut entries: Vec<Entry>, all: &mut Definitions) {
    entries.sort_by_key(|entry| Reverse(entry.priority));
    let (mut scopes, mut per_host) = (HashSet::new(), BTreeMap::<_, usize>::new());
    for entry in entries {
        let outcome = entry.read(all).and_then(|policy| match scopes.insert(policy.scope.to_string()) {
            true => Ok(policy),
            false => Err("one of the same pattern has a higher priority".into()),
        });
        match outcome {
            Ok(policy) => {
                *per_host.entry(entry.vhost).or_default() += 1;
                // One with nothing but its scope has only outranked others.
                if policy.rules != Default::default() || policy.defaults != Choices::default() {
                    all.policies.push(policy);
                }
            }
            Err(why) => all.skip(entry.named(), why),
        }
    }
    for (host, _) in per_host.into_iter().filter(|(_, count)| *count > 1) {
        let why = "here a queue gets the settings of all that match it, and not of one; make sure that none overlap";
        all.skip(named("the priorities of the policies in", &host), why);
    }
}

impl Entry {
    fn named(&self) -> String {
        named_in("policy", &self.name, &self.vhost)
    }

    fn read(&self, all: &mut Definitions) -> Result<Policy, String> {
        match self.apply_to.as_deref() {
            _ if &*self.vhost == User::EVERY_HOST => return Err("no virtual host can have that name".into()),
            None | Some("all" | "queues") => {}
            // Applied to the others too, a limit could drop their messages.
            Some("classic_queues" | "quorum_queues") => {
                return Err("a policy cannot be for one type of queue; apply it to queues, by their names".into());
            }
            Some(_) => return Err("corecast has no policies for exchanges or streams".into()),
        }
        // In a policy, unlike in a permission, RabbitMQ's empty pattern matches every name.
        let pattern = if self.pattern.is_empty() { ".*" } else { &self.pattern };
        let mut keys = Map::from_iter([("queues".into(), json!(pattern)), ("virtual_host".into(), json!(self.vhost))]);
        let mut policy = Policy::deserialize(&keys).map_err(|error| error.to_string())?;
        for (name, value) in &self.definition.0 {
            let mut more = keys.clone();
            let added = translate(name, value).and_then(|(key, value)| {
                more.insert(key.into(), value);
                Policy::deserialize(&more).or(Err(BAD_VALUE))
            });
            match added {
                Ok(added) => (policy, keys) = (added, more),
                Err(why) => all.skip(format_args!("{} of {}", named("the key", name), self.named()), why),
            }
        }
        // A full queue refuses by corecast's default, and drops its oldest by RabbitMQ's.
        if policy.rules.max_messages.or(policy.rules.max_bytes).is_some() {
            keys.entry("overflow").or_insert("drop-oldest".into());
        }
        if self.definition.0.get("overflow").is_some_and(|mode| mode == "reject-publish-dlx") {
            let why = "by a policy, a full queue refuses and makes no dead letter; declare it with x-overflow";
            all.skip(format_args!("the dead letters on overflow of {}", self.named()), why);
        }
        Policy::deserialize(&keys).map_err(|error| error.to_string())
    }
}

const BAD_VALUE: &str = "a policy cannot have that value; give it as an argument of the queues";

fn translate(name: &str, value: &Value) -> Result<(&'static str, Value), &'static str> {
    let fits = |ttl: &Duration| Choices::default().with_ttl(*ttl).ttl() == Some(*ttl);
    let (key, value) = match name {
        "max-length" => ("max_messages", value.as_u64().map(Value::from)),
        "max-length-bytes" => ("max_bytes", value.as_u64().map(Value::from)),
        "dead-letter-exchange" => ("dead_letter", value.as_str().map(Value::from)),
        // RabbitMQ counts the deliveries after the first.
        "delivery-limit" => ("max_deliveries", value.as_u64().map(|limit| limit.saturating_add(1).into())),
        "message-ttl" => {
            let ttl = value.as_u64().map(Duration::from_millis).filter(fits);
            ("ttl", ttl.map(|ttl| format!("{}ms", ttl.as_millis()).into()))
        }
        "overflow" => match value.as_str() {
            Some("drop-head") => ("overflow", Some("drop-oldest".into())),
            Some("reject-publish" | "reject-publish-dlx") => ("overflow", Some("refuse".into())),
            _ => return Err(BAD_VALUE),
        },
        "expires" | "dead-letter-routing-key" => return Err("no policy has it; give it as an argument of the queues"),
        _ => return Err("corecast has no such setting"),
    };
    Ok((key, value.ok_or(BAD_VALUE)?))
}
