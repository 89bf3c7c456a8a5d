//! RabbitMQ's `definitions.json`, from its releases 3 and 4.

mod policies;
mod users;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
pub use users::Account;

use super::arguments::Arguments;
use super::entries::{BindingEntry, ExchangeEntry, QueueEntry, default_host};
use super::{Definitions, named, named_in};

/// Keys that say where a file is from, and define nothing.
const REMARKS: [&str; 8] = [
    "rabbit_version",
    "rabbitmq_version",
    "product_name",
    "product_version",
    "rabbitmq_definition_format",
    "original_cluster_name",
    "original_vhost_name",
    "explanation",
];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct File {
    users: Option<Vec<users::Entry>>,
    permissions: Option<Vec<users::Permission>>,
    vhosts: Option<Vec<VirtualHost>>,
    policies: Option<Vec<policies::Entry>>,
    exchanges: Option<Vec<ExchangeEntry>>,
    queues: Option<Vec<QueueEntry>>,
    bindings: Option<Vec<BindingEntry>>,
    topic_permissions: Vec<TopicPermission>,
    parameters: Vec<Parameter>,
    global_parameters: Vec<Parameter>,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

#[derive(Deserialize)]
struct VirtualHost {
    name: String,
    #[serde(default)]
    limits: Arguments,
    #[serde(default)]
    metadata: Arguments,
    default_queue_type: Option<String>,
}

#[derive(Deserialize)]
struct TopicPermission {
    user: String,
    #[serde(default = "default_host")]
    vhost: Arc<str>,
    exchange: String,
}

/// Its value is not read: a shovel's holds passwords.
#[derive(Deserialize)]
struct Parameter {
    name: String,
    #[serde(default)]
    component: String,
    #[serde(default = "default_host")]
    vhost: Arc<str>,
}

impl File {
    pub fn read(self) -> Result<Definitions, String> {
        let Self { users, permissions, vhosts, policies, exchanges, queues, bindings, .. } = self;
        let has_settings = users.is_some() || permissions.is_some() || vhosts.is_some() || policies.is_some();
        if !has_settings && exchanges.is_none() && queues.is_none() && bindings.is_none() {
            return Err("there are no definitions in it; give an export of corecast's or of RabbitMQ's".into());
        }
        let mut all = Definitions::default();
        vhosts.into_iter().flatten().for_each(|host| host.read(&mut all));
        users::read(users.unwrap_or_default(), permissions.unwrap_or_default(), &mut all)?;
        policies::read(policies.unwrap_or_default(), &mut all);
        all.add_topology(exchanges.unwrap_or_default(), queues.unwrap_or_default(), bindings.unwrap_or_default());
        for TopicPermission { user, vhost, exchange } in self.topic_permissions {
            let what = format!("{} {}", named("the topic permission of", &user), named_in("on", &exchange, &vhost));
            all.skip(what, "corecast has none, so the user may use every routing key there; narrow its patterns");
        }
        for Parameter { name, component, vhost } in self.parameters {
            let why = "corecast has no shovels, federation, operator policies or limits for a virtual host";
            all.skip(named_in(&format!("{component} parameter"), &name, &vhost), why);
        }
        for Parameter { name, .. } in self.global_parameters {
            all.skip(named("global parameter", &name), "corecast has none");
        }
        for key in self.others.keys().filter(|key| !REMARKS.contains(&key.as_str())) {
            all.skip(named("key", key), "it is not known");
        }
        Ok(all)
    }
}

impl VirtualHost {
    fn read(self, all: &mut Definitions) {
        all.add_virtual_host(&self.name);
        if !self.limits.0.is_empty() {
            all.skip(named("the limits of virtual host", &self.name), "corecast's are for the broker; see [limits]");
        }
        let kind = self.metadata.0.get("default_queue_type").and_then(Value::as_str);
        if kind.or(self.default_queue_type.as_deref()).is_some_and(|kind| !matches!(kind, "classic" | "undefined")) {
            let why = "a queue is classic unless it says otherwise; have clients declare x-queue-type";
            all.skip(named("the default queue type of virtual host", &self.name), why);
        }
    }
}
