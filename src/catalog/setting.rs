//! What an administrator keeps in the catalog: users, virtual hosts, policies and streams.

use super::roster::Roster;
use super::stream::{Stream, StreamId};
use crate::access::User;
use crate::address::Pattern;
use crate::config::{Policy, QueueKind};
use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A setting is stored as JSON.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Setting {
    User(Arc<User>),
    VirtualHost(Arc<str>),
    Policy(Arc<Policy>),
    /// The type of the queues that are declared in a virtual host without one.
    DefaultQueueType(Arc<str>, QueueKind),
    Stream(Arc<Stream>),
    /// Only a cluster has this, once its nodes or copies have changed since the founding.
    Roster(Arc<Roster>),
}

/// No two settings have the same name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SettingName {
    User(Arc<str>),
    VirtualHost(Arc<str>),
    /// A policy is named by its scope.
    Policy(Arc<str>),
    DefaultQueueType(Arc<str>),
    Stream(Arc<str>),
    Roster,
}

#[derive(Clone, Default)]
pub struct Settings {
    all: BTreeMap<SettingName, Setting>,
    streams: BTreeMap<StreamId, Arc<Stream>>,
    /// The most that all of them take in records.
    pub size: usize,
}

impl SettingName {
    /// A log may name the policy for `a.>` as `a.>.#`. Unless that is read as its name, a removed policy comes back.
    pub fn current(self) -> Self {
        match &self {
            Self::Policy(scope) if scope.ends_with(">.#") => {
                Pattern::exact(&**scope).map_or(self.clone(), |pattern| Self::Policy(pattern.to_string().into()))
            }
            _ => self,
        }
    }
}

impl Setting {
    pub fn name(&self) -> SettingName {
        match self {
            Self::User(user) => SettingName::User(user.name.clone()),
            Self::Stream(stream) => SettingName::Stream(stream.config.name.clone()),
            Self::VirtualHost(host) => SettingName::VirtualHost(host.clone()),
            Self::Roster(_) => SettingName::Roster,
            Self::DefaultQueueType(host, _) => SettingName::DefaultQueueType(host.clone()),
            Self::Policy(policy) => SettingName::Policy(policy.scope.to_string().into()),
        }
    }

    /// The most that it takes in a record.
    pub fn size(&self) -> usize {
        32 + serde_json::to_vec(self).expect("a setting is JSON").len()
    }
}

impl Settings {
    pub fn get(&self, name: &SettingName) -> Option<&Setting> {
        self.all.get(name)
    }

    /// Gives the settings in the order of their kinds and names.
    pub fn iter(&self) -> impl Iterator<Item = &Setting> {
        self.all.values()
    }

    pub(super) fn iter_from(&self, first: Bound<SettingName>) -> impl Iterator<Item = &Setting> {
        self.all.range((first, Bound::Unbounded)).map(|(_, setting)| setting)
    }

    pub fn policies(&self) -> impl Iterator<Item = &Arc<Policy>> {
        self.iter().filter_map(|setting| if let Setting::Policy(policy) = setting { Some(policy) } else { None })
    }

    pub fn streams(&self) -> impl Iterator<Item = &Arc<Stream>> {
        self.streams.values()
    }

    pub(super) fn stream(&self, id: StreamId) -> Option<&Arc<Stream>> {
        self.streams.get(&id)
    }

    pub fn users(&self) -> impl Iterator<Item = &Arc<User>> {
        self.iter().map_while(|setting| if let Setting::User(user) = setting { Some(user) } else { None })
    }

    pub fn roster(&self) -> Option<&Arc<Roster>> {
        if let Some(Setting::Roster(roster)) = self.all.get(&SettingName::Roster) { Some(roster) } else { None }
    }

    pub fn default_queue_type(&self, host: &Arc<str>) -> QueueKind {
        match self.all.get(&SettingName::DefaultQueueType(host.clone())) {
            Some(Setting::DefaultQueueType(_, kind)) => *kind,
            _ => QueueKind::default(),
        }
    }

    /// Gives the virtual hosts that have a default queue type, each with that type.
    pub fn default_queue_types(&self) -> impl Iterator<Item = (Arc<str>, QueueKind)> {
        self.iter().filter_map(|setting| match setting {
            Setting::DefaultQueueType(host, kind) => Some((host.clone(), *kind)),
            _ => None,
        })
    }

    pub(super) fn insert(&mut self, setting: Setting) {
        self.remove(&setting.name());
        self.size += setting.size();
        if let Setting::Stream(stream) = &setting {
            self.streams.insert(stream.id, stream.clone());
        }
        self.all.insert(setting.name(), setting);
    }

    pub(super) fn remove(&mut self, name: &SettingName) {
        let Some(setting) = self.all.remove(name) else { return };
        self.size -= setting.size();
        if let Setting::Stream(stream) = setting {
            self.streams.remove(&stream.id);
        }
    }
}
