//! Translates RabbitMQ's policies and operator policies into ranked policies. Comparing them with a broker's own is
//! left to the import.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::values::{self, Priority, whole_number};
use crate::access::NamePattern;
use crate::backoffice::definitions::arguments::Arguments;
use crate::backoffice::definitions::entries::default_host;
use crate::backoffice::definitions::ranking::{self, Gap, kind_of_policy};
use crate::backoffice::definitions::{Definitions, check_host_name, named, named_in};
use crate::catalog::{MAX_MILLIS, read_age};
use crate::config::{Policy, Rank};

/// RabbitMQ applies no part of a policy to a queue whose type lacks one of its keys.
const NOT_FOR_CLASSIC: [&str; 5] =
    ["delivery-limit", "dead-letter-strategy", "max-in-memory-length", "max-in-memory-bytes", "target-group-size"];
const NOT_FOR_QUORUM: [&str; 8] = [
    "max-priority",
    "queue-mode",
    "queue-master-locator",
    "ha-mode",
    "ha-params",
    "ha-sync-mode",
    "ha-promote-on-shutdown",
    "ha-promote-on-failure",
];
const ONLY_FOR_STREAMS: [&str; 3] = ["max-age", "stream-max-segment-size-bytes", "initial-cluster-size"];
const ALSO_FOR_STREAMS: [&str; 3] = ["max-length-bytes", "queue-leader-locator", "stream-filter-size-bytes"];
const ALTERNATE: &str = "alternate-exchange";

type Keys = Map<String, Value>;

#[derive(Deserialize)]
pub struct Entry {
    #[serde(default = "default_host")]
    pub vhost: Arc<str>,
    name: String,
    pattern: String,
    #[serde(rename = "apply-to")]
    apply_to: Option<String>,
    #[serde(default)]
    priority: Priority,
    definition: Arguments,
    #[serde(skip)]
    pub is_operator: bool,
    /// How many of its host's policies with its priority come before it in the file.
    #[serde(skip)]
    order: u32,
}

pub fn read(mut entries: Vec<Entry>, all: &mut Definitions) {
    let mut names = HashSet::new();
    entries.reverse();
    for entry in entries.extract_if(.., |it| !names.insert((it.vhost.clone(), it.name.clone(), it.is_operator))) {
        all.skip(entry.named(), "a later one in the file has the same name, and replaces it");
    }
    entries.reverse();
    // Of two with one priority RabbitMQ applies the first in its own list, and exports them in that order.
    let mut counts = HashMap::<_, u32>::new();
    for entry in &mut entries {
        let count = counts.entry((entry.vhost.clone(), entry.is_operator, entry.priority.0.clone())).or_default();
        (entry.order, *count) = (*count, *count + 1);
    }
    entries.sort_by(|a, b| a.rank().precedence(&b.rank()));
    // Exchanges have only this one setting, so a host that does not use it needs no policies for them.
    let with_alternates: HashSet<_> = entries.iter().filter(|it| it.has(ALTERNATE)).map(|it| &it.vhost).collect();
    let (mut scopes, mut gaps) = (HashMap::new(), Vec::new());
    for entry in &entries {
        let policies = entry.read(with_alternates.contains(&entry.vhost), &mut gaps, all);
        let mut outranked_by = None;
        for policy in policies {
            match *scopes.entry(policy.scope.to_string()).or_insert(&entry.name) {
                first if *first == entry.name => all.policies.push(policy),
                first => {
                    outranked_by =
                        Some(format!("{} always comes before it for {}", named("policy", first), policy.scope))
                }
            }
        }
        outranked_by.into_iter().for_each(|why| all.skip(entry.named(), why));
    }
    let emptied = ranking::empty_dependents(&mut all.policies, gaps);
    all.skipped.extend(emptied);
}

impl Entry {
    fn named(&self) -> String {
        named_in(kind_of_policy(self.is_operator), &self.name, &self.vhost)
    }

    fn rank(&self) -> Rank {
        Rank { number: self.priority.0.clone(), name: Some(self.name.clone()) }
    }

    fn has(&self, key: &str) -> bool {
        self.definition.0.contains_key(key)
    }

    /// Returns up to two policies: one for queues and one for exchanges. An entry whose settings cannot be carried over
    /// gives policies with no settings, which keep the lower policies from what it matches.
    fn read(&self, has_alternates: bool, gaps: &mut Vec<Gap>, all: &mut Definitions) -> Vec<Policy> {
        let mut gap = |open_rank| {
            let refuses = self.definition.0.get("overflow").is_some_and(|mode| mode != "drop-head");
            let (what, host, is_operator) = (self.named(), Some(self.vhost.to_string()), self.is_operator);
            let keeps_messages = refuses || self.has("dead-letter-exchange");
            gaps.push(Gap { what, host, is_operator, open_rank, keeps_messages });
        };
        let scopes = match self.scopes(has_alternates) {
            Ok(scopes) => scopes,
            Err(why) => {
                all.skip(self.named(), why);
                return Vec::new();
            }
        };
        let empty = values::pattern::<NamePattern>(&self.pattern)
            .and_then(|_| scopes.iter().map(policy_of).collect::<Result<Vec<_>, _>>());
        let empty = match empty {
            Ok(empty) => empty,
            Err(why) => {
                all.skip(self.named(), format_args!("{why}; write the pattern in another way"));
                if scopes.iter().any(|keys| keys.contains_key("queues")) {
                    gap(Some(self.rank().level()));
                }
                return Vec::new();
            }
        };
        match scopes.into_iter().map(|keys| self.with_settings(keys)).collect() {
            Ok(policies) => {
                for (key, why) in self.definition.0.keys().filter_map(|key| Some((key, why_needless(key)?))) {
                    all.skip(format_args!("{} of {}", named("the key", key), self.named()), why);
                }
                policies
            }
            Err(why) => {
                let effect = "what it matches gets none of its settings, nor those of a lower policy";
                all.skip(self.named(), format_args!("{why}; until that is corrected, {effect}"));
                gap(None);
                empty
            }
        }
    }

    /// Returns the keys that say what the policy applies to: one set for queues, and one for exchanges.
    fn scopes(&self, has_alternates: bool) -> Result<Vec<Keys>, &'static str> {
        check_host_name(&self.vhost).or(Err("no virtual host can have that name"))?;
        let (classic, quorum, streams, exchanges) = match self.apply_to.as_deref() {
            Some("queues") => (true, true, true, false),
            Some("classic_queues") => (true, false, false, false),
            Some("quorum_queues") => (false, true, false, false),
            Some("streams") => (false, false, true, false),
            Some("exchanges") => (false, false, false, true),
            // A value that is not known is refused with the settings, so that the policy still holds its place.
            _ => (true, true, true, true),
        };
        let takes = |lacked: &[&str]| !lacked.iter().chain(&ONLY_FOR_STREAMS).any(|key| self.has(key));
        let fits_streams =
            self.definition.0.keys().all(|key| ONLY_FOR_STREAMS.iter().chain(&ALSO_FOR_STREAMS).any(|it| it == key));
        // A policy for all types passes over stream queues by itself if it has a setting that they lack.
        let queue_type = match (classic && takes(&NOT_FOR_CLASSIC), quorum && takes(&NOT_FOR_QUORUM)) {
            (true, true) => Some(None),
            (true, false) => Some(Some("classic")),
            (false, true) => Some(Some("quorum")),
            (false, false) => (streams && fits_streams).then_some(Some("stream")),
        };
        let keys_for = |target: &str, queue_type: Option<&str>| {
            // In a policy, unlike in a permission, RabbitMQ's empty pattern matches every name.
            let pattern = if self.pattern.is_empty() { ".*" } else { &self.pattern };
            let mut keys = Keys::from_iter([
                (target.into(), json!(pattern)),
                ("virtual_host".into(), json!(self.vhost)),
                ("name".into(), json!(self.name)),
                ("rank".into(), json!(self.priority.0)),
            ]);
            keys.extend((self.order > 0).then(|| ("order".into(), json!(self.order))));
            keys.extend(queue_type.map(|kind| ("queue_type".into(), json!(kind))));
            keys.extend(self.is_operator.then(|| ("operator".into(), json!(true))));
            keys
        };
        let for_exchanges = (exchanges && has_alternates && !self.is_operator).then(|| keys_for("exchanges", None));
        let scopes = Vec::from_iter(queue_type.map(|kind| keys_for("queues", kind)).into_iter().chain(for_exchanges));
        match scopes.is_empty() {
            true if classic || quorum || streams => {
                Err("it has a key that its queues' type lacks, so RabbitMQ ignores it too")
            }
            true => Err("the only setting that a policy can give an exchange here is alternate-exchange"),
            false => Ok(scopes),
        }
    }

    fn with_settings(&self, mut keys: Keys) -> Result<Policy, String> {
        const TARGETS: [&str; 6] = ["all", "queues", "classic_queues", "quorum_queues", "streams", "exchanges"];
        if self.apply_to.as_deref().is_some_and(|target| !TARGETS.contains(&target)) {
            return Err(format!("its apply-to must be one of {}", TARGETS.join(", ")));
        }
        let is_for_exchanges = keys.contains_key("exchanges");
        for (name, value) in self.definition.0.iter().filter(|(name, _)| why_needless(name).is_none()) {
            let settings = translate(name, value).map_err(|why| format!("{} {why}", named("its key", name)))?;
            if is_for_exchanges == (name == ALTERNATE) {
                keys.extend(settings.into_iter().map(|(key, value)| (key.into(), value)));
            }
        }
        policy_of(&keys)
    }
}

fn policy_of(keys: &Keys) -> Result<Policy, String> {
    Policy::deserialize(keys).map_err(|error| error.to_string())
}

/// Says why a key has no effect here, if it has no bearing on which messages a queue keeps.
fn why_needless(key: &str) -> Option<&'static str> {
    Some(match key {
        "federation-upstream" | "federation-upstream-set" => "corecast has no federation; the other keys apply",
        "delivery-limit" | "dead-letter-strategy" | "max-priority" | "max-age" => return None,
        "ha-sync-batch-size" | "queue-leader-locator" | "queue-version" | "stream-filter-size-bytes" => STORAGE,
        _ if NOT_FOR_CLASSIC.iter().chain(&NOT_FOR_QUORUM).chain(&ONLY_FOR_STREAMS).any(|it| *it == key) => STORAGE,
        _ => return None,
    })
}

const STORAGE: &str = "it is about how RabbitMQ stores or replicates a queue; the other keys apply";

/// Returns the keys of a corecast policy that say the same as one key of RabbitMQ's.
fn translate(name: &str, value: &Value) -> Result<Vec<(&'static str, Value)>, &'static str> {
    let count = || whole_number(value).filter(|it| *it >= 0).ok_or("must be a whole number, 0 or more");
    let millis = || count().map(|millis| json!(format!("{millis}ms")));
    let text = || value.as_str().map(Value::from).ok_or("must be text");
    Ok(match name {
        "max-length" => vec![("max_messages", count()?.into())],
        "max-length-bytes" => vec![("max_bytes", count()?.into())],
        "max-age" => {
            let age = value.as_str().and_then(|text| read_age(text.as_bytes())).ok_or("must be an age such as 7D")?;
            vec![("max_age", json!(format!("{}s", age.as_secs())))]
        }
        "message-ttl" => vec![("ttl", millis()?)],
        "expires" => vec![("expires", millis()?)],
        "consumer-timeout" => vec![("ack_timeout", json!(format!("{}ms", count()?.min(MAX_MILLIS))))],
        "dead-letter-exchange" => vec![("dead_letter", text()?)],
        "dead-letter-routing-key" => vec![("dead_letter_key", text()?)],
        ALTERNATE => vec![("alternate_exchange", text()?)],
        // RabbitMQ counts the deliveries after the first, and takes a negative limit for none.
        "delivery-limit" => {
            let limit = u32::try_from(whole_number(value).ok_or("must be a whole number")?).ok();
            Vec::from_iter(limit.and_then(|it| it.checked_add(1)).map(|times| ("max_deliveries", times.into())))
        }
        "overflow" => match value.as_str() {
            Some("drop-head") => vec![("overflow", "drop-oldest".into())],
            Some("reject-publish") => vec![("overflow", "refuse".into())],
            Some("reject-publish-dlx") => vec![("overflow", "refuse".into()), ("dead_letter_refused", true.into())],
            _ => return Err("must be drop-head, reject-publish or reject-publish-dlx"),
        },
        "dead-letter-strategy" => match value.as_str() {
            Some("at-most-once") => Vec::new(),
            Some("at-least-once") => {
                return Err(
                    "has RabbitMQ hold dead letters that have no route, which corecast does only by a queue's argument; \
                     give the queues x-dead-letter-strategy, and take the key out",
                );
            }
            _ => return Err("must be at-most-once or at-least-once"),
        },
        "max-priority" => return Err("is not one that RabbitMQ takes in a policy; use the queue's x-max-priority"),
        _ => return Err("is not one that corecast knows"),
    })
}
