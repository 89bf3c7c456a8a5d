//! What changes while the broker runs: the catalog's settings, and those of the config file.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::Broker;
use super::clerk::{News, Plan, Request};
use super::errand::{CatalogError, Reply};
use super::policies::Policies;
use crate::access::User;
use crate::config::{Config, Limits, Origins, Policy};
use crate::store::{BacklogKey, Catalog, Definition, Record, Setting, SettingName};
use crate::time::Reading;

/// The part of the config file that can change without a restart.
#[derive(Clone, Default)]
pub struct Tuning {
    pub limits: Limits,
    pub policies: Vec<Policy>,
    /// Beside `/`.
    pub virtual_hosts: Vec<String>,
    pub anonymous: Option<Arc<User>>,
    pub websocket_origins: Origins,
    pub busy_poll: Duration,
}

impl From<&Config> for Tuning {
    fn from(config: &Config) -> Self {
        Self {
            limits: config.limits.clone(),
            policies: config.policy.clone(),
            virtual_hosts: config.virtual_hosts.clone(),
            anonymous: config.anonymous.as_ref().map(|anonymous| Arc::new(anonymous.user())),
            websocket_origins: config.websocket_origins.clone(),
            busy_poll: config.busy_poll,
        }
    }
}

impl Broker {
    pub fn catalog(&self) -> &Catalog {
        &self.store.catalog
    }

    /// Those in force: the catalog's, and then the config file's, which replace any for the same addresses or queues.
    pub fn policies(&self) -> Vec<Policy> {
        let mut stored = BTreeMap::new();
        for setting in self.store.catalog.settings.iter() {
            if let Setting::Policy(policy) = setting {
                stored.insert(policy.scope.to_string(), Policy::clone(policy));
            }
        }
        self.tuning.policies.iter().for_each(|policy| _ = stored.remove(&policy.scope.to_string()));
        stored.into_values().chain(self.tuning.policies.iter().cloned()).collect()
    }

    /// Those that clients may open, in the order of their names.
    pub fn virtual_hosts(&self) -> Vec<Arc<str>> {
        let stored = self.store.catalog.settings.iter().filter_map(|setting| match setting {
            Setting::VirtualHost(host) => Some(&**host),
            _ => None,
        });
        let all = stored.chain(["/"]).chain(self.tuning.virtual_hosts.iter().map(String::as_str));
        let mut hosts = Vec::from_iter(all.map(Arc::from));
        hosts.sort_unstable();
        hosts.dedup();
        hosts
    }

    /// Passes a reading of the clocks to the store, so that setting the system's clock changes no stored deadline.
    #[inline]
    pub fn note_clock(&mut self, reading: Reading) {
        self.store.note_clock(reading);
    }

    /// What the config file says.
    pub fn configured(&self) -> &Tuning {
        &self.tuning
    }

    pub fn retune(&mut self, tuning: Tuning) {
        self.tuning = tuning;
        let (limits, shards) = (&self.tuning.limits, self.placement.shard_count());
        self.store.limit_memory(limits.last_value_bytes() / shards, limits.memory / shards / 4);
        self.connections.set_limits(limits);
        self.set_user(User::ANONYMOUS, self.tuning.anonymous.clone());
        self.review_hosts();
        self.review_policies();
    }

    fn review_hosts(&mut self) {
        if self.amqp.admit_only(&self.virtual_hosts()) {
            self.review_connections(|_| true);
        }
        // A new host has its built-in exchanges.
        self.amqp.apply_policies(&self.policies.amqp);
    }

    fn review_policies(&mut self) {
        self.policies = Policies::new(&self.policies());
        self.amqp.apply_policies(&self.policies.amqp);
        let keys = self.store.backlogs.iter().map(|(key, _)| BacklogKey(key as u32));
        Vec::from_iter(keys.filter(|&key| self.flows.is_open(key)))
            .into_iter()
            .for_each(|key| self.apply_policies(key));
    }

    /// As the clerk. `None` if it must wait for the log.
    pub(super) fn plan_setting(&mut self, name: SettingName, setting: Option<Setting>) -> Option<Plan> {
        let Catalog { settings, topology, .. } = &self.store.catalog;
        let old = settings.get(&name);
        if old == setting.as_ref() {
            return Plan::reply(Ok(Reply::Done));
        }
        let is_administrator = |it: Option<&Setting>| matches!(it, Some(Setting::User(user)) if user.can_administer());
        let administrators = || settings.users().filter(|user| user.can_administer()).count();
        if is_administrator(old) && !is_administrator(setting.as_ref()) && administrators() == 1 {
            return Plan::reply(Err(CatalogError::LastAdministrator));
        }
        let handovers = self.handovers(&name, setting.as_ref());
        if !handovers.is_empty() {
            return Some(Plan::First(handovers));
        }
        match (&name, &setting) {
            (_, Some(setting)) if old.is_none() => {
                if topology.weight + settings.size + setting.size() > self.limits().definitions {
                    return Plan::reply(Err(CatalogError::TooManyDefinitions));
                }
                if let Err(error) = self.commit_to_catalog(Record::Set(setting.clone()))? {
                    return Plan::reply(Err(error));
                }
            }
            // It must be possible to stop the user who has filled the disk.
            (_, Some(setting)) => self.store.commit_in_time(Record::Set(setting.clone())),
            (name, None) => {
                // They go first, so that no crash leaves them to a later user or host of that name.
                let first = match name {
                    SettingName::User(user) => self.belongings_of(user),
                    SettingName::VirtualHost(host) => {
                        let own = Some(SettingName::DefaultQueueType(host.clone()));
                        Vec::from_iter(own.filter(|name| settings.get(name).is_some()).map(Request::Unset))
                    }
                    _ => Vec::new(),
                };
                if !first.is_empty() {
                    return Some(Plan::First(first));
                }
                self.store.commit_in_time(Record::Unset(name.clone()));
            }
        }
        Some(Plan::Announce { news: News::Setting(name, setting), is_logged: true, first: None, reply: Reply::Done })
    }

    /// The requests that remove a user's durables, and its bindings to the bridge.
    fn belongings_of(&self, user: &str) -> Vec<Request> {
        let catalog = &self.store.catalog;
        let bindings = Vec::from_iter(catalog.topology.bindings_of(user).cloned().map(Definition::Binding));
        let durables = catalog.durables_of(user).map(|durable| Request::Delete(durable.name.clone()));
        durables.chain((!bindings.is_empty()).then_some(Request::Remove(bindings))).collect()
    }

    pub(super) fn on_setting(&mut self, name: &SettingName, setting: Option<Setting>) {
        match setting.clone() {
            Some(setting) => self.store.catalog.settings.insert(setting),
            None => self.store.catalog.settings.remove(name),
        }
        match (name, setting) {
            (SettingName::User(name), Some(Setting::User(user))) => self.set_user(name, Some(user)),
            (SettingName::User(name), _) => self.set_user(name, None),
            (SettingName::VirtualHost(_), _) => self.review_hosts(),
            (SettingName::Policy(_), _) => self.review_policies(),
            (SettingName::DefaultQueueType(_), _) => {}
        }
    }
}
