//! Reads RabbitMQ's `definitions.json`, from its releases 3 and 4. Users and policies are left to the modules of those
//! names.

mod policies;
mod users;
mod values;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
pub use users::Account;

use super::arguments::Arguments;
use super::entries::{BindingEntry, ExchangeEntry, QueueEntry, default_host, is_host_omitted};
use super::{Definitions, check_host_name, named, named_in};
use crate::backoffice::json;
use crate::config::QueueKind;

/// Keys that say where a file is from, and define nothing.
const METADATA_KEYS: [&str; 8] = [
    "rabbit_version",
    "rabbitmq_version",
    "product_name",
    "product_version",
    "rabbitmq_definition_format",
    "original_cluster_name",
    "explanation",
    "description",
];
const UNNAMED_HOST: &str = "this is an export of one virtual host, and does not say of which; add \
                            \"original_vhost_name\": \"NAME\" to it, with / for the default host";

#[derive(Default, Deserialize)]
#[serde(default)]
struct File {
    users: Option<Vec<users::Entry>>,
    permissions: Option<Vec<users::Permission>>,
    topic_permissions: Option<Vec<users::TopicPermission>>,
    vhosts: Option<Vec<VirtualHost>>,
    policies: Option<Vec<policies::Entry>>,
    exchanges: Option<Vec<ExchangeEntry>>,
    queues: Option<Vec<QueueEntry>>,
    bindings: Option<Vec<BindingEntry>>,
    parameters: Option<Vec<Parameter>>,
    global_parameters: Option<Vec<Parameter>>,
    /// An export of one virtual host describes that host with these three.
    original_vhost_name: Option<Arc<str>>,
    limits: Arguments,
    metadata: Arguments,
    #[serde(flatten)]
    others: BTreeMap<String, IgnoredAny>,
}

#[derive(Deserialize)]
struct VirtualHost {
    name: Arc<str>,
    #[serde(default)]
    limits: Arguments,
    #[serde(default)]
    metadata: Arguments,
    default_queue_type: Option<String>,
}

#[derive(Deserialize)]
struct Parameter {
    name: String,
    #[serde(default)]
    component: String,
    #[serde(default = "default_host")]
    vhost: Arc<str>,
    /// The parameter's value. Only an operator policy's is used, and no other is ever quoted, since a shovel's holds
    /// passwords.
    #[serde(default)]
    value: Value,
}

pub fn read(bytes: &[u8]) -> Result<Definitions, String> {
    let mut file: File = json::parse(bytes)?;
    let is_export = file.others.contains_key("rabbit_version") && file.vhosts.is_none();
    match file.original_vhost_name.take() {
        Some(host) => file.move_into(host)?,
        // The host is not guessed, since the file's policies would act on the queues of whichever host it was taken
        // for.
        None if is_export && file.hosts().any(|host| is_host_omitted(host)) => return Err(UNNAMED_HOST.into()),
        None => {}
    }
    file.read()
}

impl File {
    /// Returns the virtual host of every entry that has one.
    fn hosts(&mut self) -> impl Iterator<Item = &mut Arc<str>> {
        (self.policies.iter_mut().flatten().map(|it| &mut it.vhost))
            .chain(self.parameters.iter_mut().flatten().map(|it| &mut it.vhost))
            .chain(self.exchanges.iter_mut().flatten().map(|it| &mut it.vhost))
            .chain(self.queues.iter_mut().flatten().map(|it| &mut it.vhost))
            .chain(self.bindings.iter_mut().flatten().map(|it| &mut it.vhost))
            .chain(self.permissions.iter_mut().flatten().map(|it| &mut it.vhost))
            .chain(self.topic_permissions.iter_mut().flatten().map(|it| &mut it.vhost))
    }

    /// Adds the host that an export of one virtual host is from, and puts all its entries there.
    fn move_into(&mut self, name: Arc<str>) -> Result<(), String> {
        check_host_name(&name).map_err(|why| format!("original_vhost_name: {why}"))?;
        for host in self.hosts() {
            if *host != name && *host != default_host() {
                let (own, other) = (named("virtual host", &name), named("virtual host", host));
                return Err(format!("this is an export of {own}, but an entry is for {other}; make the two agree"));
            }
            *host = name.clone();
        }
        let (limits, metadata) = (self.limits.clone(), self.metadata.clone());
        self.vhosts.get_or_insert_default().push(VirtualHost { name, limits, metadata, default_queue_type: None });
        Ok(())
    }

    fn read(self) -> Result<Definitions, String> {
        let Self { users, permissions, topic_permissions, vhosts, policies, exchanges, queues, bindings, .. } = self;
        let has_users = users.is_some() || permissions.is_some() || topic_permissions.is_some();
        let has_settings = has_users || vhosts.is_some() || policies.is_some() || self.parameters.is_some();
        if !has_settings && exchanges.is_none() && queues.is_none() && bindings.is_none() {
            return Err("there are no definitions in it; give an export of corecast's or of RabbitMQ's".into());
        }
        let mut all = Definitions { queues_take_default_type: true, ..Definitions::default() };
        vhosts.into_iter().flatten().for_each(|host| host.read(&mut all));
        let topics = topic_permissions.unwrap_or_default();
        users::read(users.unwrap_or_default(), permissions.unwrap_or_default(), topics, &mut all)?;
        let mut policies = policies.unwrap_or_default();
        for (index, parameter) in self.parameters.into_iter().flatten().enumerate() {
            policies.extend(parameter.read(&mut all).map_err(|why| format!("parameters[{index}].value: {why}"))?);
        }
        policies::read(policies, &mut all);
        all.add_topology(exchanges.unwrap_or_default(), queues.unwrap_or_default(), bindings.unwrap_or_default());
        for Parameter { name, .. } in self.global_parameters.into_iter().flatten() {
            all.skip(named("global parameter", &name), "corecast has none");
        }
        for key in self.others.keys().filter(|key| !METADATA_KEYS.contains(&key.as_str())) {
            all.skip(named("key", key), "it is not known");
        }
        Ok(all)
    }
}

impl Parameter {
    /// Returns the parameter if it is an operator policy, and lists any other kind as skipped.
    fn read(self, all: &mut Definitions) -> Result<Option<policies::Entry>, String> {
        let Self { name, component, vhost, value } = self;
        if component != "operator_policy" {
            let why = "corecast has no shovels, federation or limits for a virtual host";
            all.skip(named_in(&format!("{component} parameter"), &name, &vhost), why);
            return Ok(None);
        }
        let Arguments(mut fields) = value.try_into()?;
        fields.extend([("name".into(), name.into()), ("vhost".into(), (*vhost).into())]);
        let mut entry: policies::Entry = json::parse(Value::from(fields).to_string().as_bytes())?;
        entry.is_operator = true;
        Ok(Some(entry))
    }
}

impl VirtualHost {
    fn read(self, all: &mut Definitions) {
        all.add_virtual_host(&self.name);
        if !self.limits.0.is_empty() {
            all.skip(named("the limits of virtual host", &self.name), "corecast's are for the broker; see [limits]");
        }
        let kind = self.metadata.0.get("default_queue_type").and_then(Value::as_str);
        let kind = match kind.or(self.default_queue_type.as_deref()) {
            None | Some("undefined") => return,
            Some("classic" | "rabbit_classic_queue") => QueueKind::Classic,
            Some("quorum" | "rabbit_quorum_queue") => QueueKind::Quorum,
            Some("stream" | "rabbit_stream_queue") => QueueKind::Stream,
            Some(_) => {
                let why = "corecast has only classic, quorum and stream queues; make it one of those";
                return all.skip(named("the default queue type of virtual host", &self.name), why);
            }
        };
        if check_host_name(&self.name).is_ok() {
            all.default_queue_types.insert(self.name, kind);
        }
    }
}
