//! Defines corecast's own file format, and checks that it names nothing twice. The entries for AMQP's topology are left
//! to `entries`.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::entries::{BindingEntry, ExchangeEntry, QueueEntry};
use super::streams::StreamEntry;
use super::{Definitions, named};
use crate::access::User;
use crate::config::{Policy, QueueKind};

pub const VERSION: u64 = 1;
pub const UNMARKED: &str =
    r#"the file has keys of corecast's format, but does not say so; add "corecast_definitions": 1"#;

/// A file of definitions in corecast's format. docs/api.md describes the entries.
#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Definitions)]
pub struct File {
    /// The version of the format.
    #[schema(minimum = 1, maximum = 1)]
    pub corecast_definitions: u64,
    #[serde(default)]
    #[schema(value_type = Vec<Object>)]
    pub users: Vec<User>,
    #[serde(default)]
    pub virtual_hosts: Vec<Arc<str>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub default_queue_types: BTreeMap<Arc<str>, QueueKind>,
    #[serde(default)]
    pub policies: Vec<Policy>,
    #[serde(default)]
    pub exchanges: Vec<ExchangeEntry>,
    #[serde(default)]
    pub queues: Vec<QueueEntry>,
    #[serde(default)]
    pub bindings: Vec<BindingEntry>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub streams: Vec<StreamEntry>,
}

impl File {
    pub fn read(self) -> Result<Definitions, String> {
        let (mut names, mut scopes) = (HashSet::new(), HashSet::new());
        for (index, user) in self.users.iter().enumerate() {
            User::check_name(&user.name).map_err(|why| format!("users[{index}]: {why}"))?;
            if !names.insert(&user.name) {
                return Err(format!("{} is there twice; merge the two", named("user", &user.name)));
            }
        }
        if let Some(index) = self.policies.iter().position(|policy| !scopes.insert(policy.scope.to_string())) {
            return Err(format!("policies[{index}] is for the same as an earlier one; merge the two"));
        }
        let Self { users, default_queue_types, policies, streams, .. } = self;
        let mut definitions = Definitions { users, default_queue_types, policies, streams, ..Definitions::default() };
        self.virtual_hosts.iter().for_each(|name| definitions.add_virtual_host(name));
        definitions.add_topology(self.exchanges, self.queues, self.bindings);
        Ok(definitions)
    }
}
