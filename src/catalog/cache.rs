//! A shard's own copy of the catalog, joined with the config file and indexed, so that no lookup takes a lock.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use super::amqp::{Position, Queue, give_default_type};
use super::entries::{Catalog, Change};
use super::policies::Policies;
use super::roster::Roster;
use super::setting::{Setting, SettingName};
use super::stream::{Stream, StreamIndex};
use super::users::Users;
use crate::access::User;
use crate::address::Address;
use crate::config::{Config, Limits, Origins, Policy};

/// The part of the config file that the shards go by. All but the number of copies can change without a restart.
#[derive(Clone, Default)]
pub struct Tuning {
    pub limits: Limits,
    pub policies: Vec<Policy>,
    /// The virtual hosts beside `/`.
    pub virtual_hosts: Vec<String>,
    pub anonymous: Option<Arc<User>>,
    pub websocket_origins: Origins,
    pub busy_poll: Duration,
    /// On how many other nodes all that is stored has a copy. A stored roster overrides it, and a reload leaves it.
    pub other_copies: usize,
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
            other_copies: config.cluster.peers.len().saturating_sub(1),
        }
    }
}

#[derive(Default)]
pub struct CatalogCache {
    catalog: Catalog,
    tuning: Tuning,
    users: Users,
    policies: Policies,
    streams: StreamIndex,
    /// The scopes of the config file's policies, which hide the stored policies of the same scopes.
    configured_scopes: BTreeSet<String>,
    policy_version: u64,
}

impl Deref for CatalogCache {
    type Target = Catalog;

    #[inline]
    fn deref(&self) -> &Catalog {
        &self.catalog
    }
}

fn other_copies(roster: &Roster) -> usize {
    roster.copies.iter().map(Vec::len).min().unwrap_or(0).saturating_sub(1)
}

impl CatalogCache {
    pub fn new(catalog: Catalog, tuning: Tuning) -> Self {
        let mut cache = Self { catalog, ..Self::default() };
        cache.catalog.settings().users().for_each(|user| cache.users.set(&user.name, Some(user.clone())));
        cache.catalog.settings().streams().for_each(|stream| cache.streams.set(&stream.config.name, Some(stream)));
        cache.tuning.other_copies = cache.settings().roster().map_or(tuning.other_copies, |it| other_copies(it));
        cache.retune(tuning);
        cache
    }

    pub fn retune(&mut self, tuning: Tuning) {
        let tuning = Tuning { other_copies: self.tuning.other_copies, ..tuning };
        self.users.set(User::ANONYMOUS, tuning.anonymous.clone());
        self.configured_scopes = tuning.policies.iter().map(|policy| policy.scope.to_string()).collect();
        (self.policies, self.tuning) = (Policies::new(&tuning.policies), tuning);
        self.policy_version += 1;
        for policy in Vec::from_iter(self.catalog.settings().policies().cloned()) {
            self.set_policy(&policy.scope.to_string(), Some(policy));
        }
    }

    pub fn apply(&mut self, change: &Change) {
        self.catalog.apply(change);
        match change {
            Change::Set(Setting::User(user)) => self.users.set(&user.name, Some(user.clone())),
            Change::Unset(SettingName::User(name)) => self.users.set(name, None),
            Change::Set(Setting::Policy(policy)) => self.set_policy(&policy.scope.to_string(), Some(policy.clone())),
            Change::Unset(SettingName::Policy(scope)) => self.set_policy(scope, None),
            Change::Set(Setting::Stream(stream)) => self.streams.set(&stream.config.name, Some(stream)),
            Change::Unset(SettingName::Stream(name)) => self.streams.set(name, None),
            Change::Set(Setting::Roster(roster)) => self.tuning.other_copies = other_copies(roster),
            _ => {}
        }
    }

    pub fn use_ids_through(&mut self, number: u64) {
        self.catalog.use_ids_through(number);
    }

    fn set_policy(&mut self, scope: &str, policy: Option<Arc<Policy>>) {
        if !self.configured_scopes.contains(scope) {
            self.policies.set(Position::Stored(scope.into()), policy);
            self.policy_version += 1;
        }
    }

    /// What the config file says.
    pub fn configured(&self) -> &Tuning {
        &self.tuning
    }

    pub fn users(&self) -> &Users {
        &self.users
    }

    #[inline]
    pub fn policies(&self) -> &Policies {
        &self.policies
    }

    /// A search by address needs this, because it fills the matcher's cache.
    #[inline]
    pub fn policies_mut(&mut self) -> &mut Policies {
        &mut self.policies
    }

    /// It changes with the policies, so that whatever was worked out from them can be renewed when it is next used.
    #[inline]
    pub fn policy_version(&self) -> u64 {
        self.policy_version
    }

    pub(super) fn stream_index(&self) -> &StreamIndex {
        &self.streams
    }

    /// Gives the streams in the order of their names.
    pub fn streams(&self) -> impl ExactSizeIterator<Item = &Arc<Stream>> + Clone {
        self.streams.by_name.values()
    }

    pub fn find_stream(&self, name: &str) -> Option<&Arc<Stream>> {
        self.streams.by_name.get(name)
    }

    #[inline(always)]
    pub fn has_streams(&self) -> bool {
        !self.streams.by_name.is_empty()
    }

    /// Gives the stream that keeps the messages to an address. None keeps an inbox or a channel.
    #[inline]
    pub fn stream_of(&mut self, address: Address<'_>) -> Option<&Arc<Stream>> {
        self.streams.keeping(address)
    }

    /// Gives the steps of matching that [`CatalogCache::stream_of`] has taken since the last call.
    #[inline]
    pub fn take_stream_effort(&mut self) -> usize {
        self.streams.by_subject.take_effort()
    }

    /// Lists the policies in force: the stored ones by their scopes, and then those of the config file.
    pub fn list_policies(&self) -> Vec<Policy> {
        let by_scope = self.settings().policies().map(|policy| (policy.scope.to_string(), Policy::clone(policy)));
        let stored: BTreeMap<_, _> = by_scope.filter(|(scope, _)| !self.configured_scopes.contains(scope)).collect();
        stored.into_values().chain(self.tuning.policies.iter().cloned()).collect()
    }

    /// Gives a declaration that names no type the default of its virtual host.
    pub fn give_default_type(&self, wanted: &mut Queue) {
        let default = self.settings().default_queue_type(&wanted.resource.host);
        give_default_type(wanted, default, self.topology().find_queue(&wanted.resource).map(|queue| &**queue));
    }

    /// Whether clients may open a virtual host.
    pub fn has_host(&self, name: &str) -> bool {
        name == "/"
            || self.tuning.virtual_hosts.iter().any(|host| host == name)
            || self.settings().get(&SettingName::VirtualHost(name.into())).is_some()
    }

    /// Lists the virtual hosts that clients may open, in the order of their names.
    pub fn virtual_hosts(&self) -> Vec<Arc<str>> {
        let stored = self.settings().iter().filter_map(|setting| match setting {
            Setting::VirtualHost(host) => Some(&**host),
            _ => None,
        });
        let all = stored.chain(["/"]).chain(self.tuning.virtual_hosts.iter().map(String::as_str));
        all.collect::<BTreeSet<_>>().into_iter().map(Arc::from).collect()
    }
}
