//! Tells whether the answer to a request could depend on a change, going by the names that the two have in common.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::amqp::{Binding, Definition, Destination, Resource};
use super::durable::DurableName;
use super::entries::{Catalog, Change};
use super::request::Request;
use super::setting::SettingName;
use crate::message::ConnectionId;

/// The hashes of the names that some changes are about. They are logged, so each is the same in every release.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Concerns(pub Vec<u64>);

/// It stands for all names, in place of a list that would be longer than [`MAX_NAMES`].
const EVERYTHING: u64 = 0;
const MAX_NAMES: usize = 64;

impl Concerns {
    /// `catalog` is as it was before the changes. They need not list the bindings that go with an exchange or a queue.
    pub fn of(catalog: &Catalog, changes: &[Change]) -> Self {
        let of_durable = |name: &DurableName| vec![durable(name), durables_of(&name.user)];
        let names = changes.iter().flat_map(|change| match change {
            Change::Declared(new) => of_durable(&new.name),
            Change::Deleted(id) => catalog.durable(*id).map_or(Vec::new(), |old| of_durable(&old.name)),
            Change::Defined(definition) | Change::Undefined(definition) => match definition {
                Definition::Exchange(it) => vec![exchange(&it.resource)],
                Definition::Queue(it) => {
                    let own = [queue(&it.resource), destination(&Destination::Queue(it.id))];
                    own.into_iter().chain(it.connection.map(queues_of)).collect()
                }
                Definition::Binding(it) => vec![binding(it)],
            },
            Change::Set(new) => vec![setting(&new.name())],
            Change::Unset(name) => vec![setting(name)],
        });
        let names = Vec::from_iter(names.take(MAX_NAMES + 1));
        Self(if names.len() > MAX_NAMES { vec![EVERYTHING] } else { names })
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the request may find nothing left to do just because of the changes.
    pub(super) fn include(&self, request: &Request) -> bool {
        let has = |name| self.0.contains(&name);
        has(EVERYTHING)
            || match request {
                Request::Open(name, _) | Request::Delete(name) => has(durable(name)),
                Request::List(user) => has(durables_of(user)),
                Request::Define(definition) | Request::Undefine(definition, _) => match definition {
                    Definition::Exchange(it) => has(exchange(&it.resource)),
                    Definition::Queue(it) => has(queue(&it.resource)),
                    Definition::Binding(it) => {
                        has(binding(it)) || has(exchange(&it.source)) || has(destination(&it.destination))
                    }
                },
                Request::DeleteExchange { resource, .. } => has(exchange(resource)),
                Request::Release(id) => has(queues_of(*id)),
                Request::Remove(_) | Request::HandOver(_) => true,
                Request::Set(new) => has(setting(&new.name())),
                Request::Unset(name) => has(setting(name)),
                Request::SetStream { config, .. } => has(setting(&SettingName::Stream(config.name.clone()))),
                Request::DeleteStream { name, .. } => has(setting(&SettingName::Stream(name.clone()))),
                Request::SetRoster(_) => has(setting(&SettingName::Roster)),
            }
    }
}

fn hash(number: u64, parts: &[&str]) -> u64 {
    parts.iter().fold(number, |seed, part| xxh3_64_with_seed(part.as_bytes(), seed))
}

fn durable(name: &DurableName) -> u64 {
    hash(0, &["durable", &name.user, &name.name])
}

fn durables_of(user: &str) -> u64 {
    hash(0, &["durables", user])
}

fn exchange(resource: &Resource) -> u64 {
    hash(0, &["exchange", &resource.host, &resource.name])
}

fn queue(resource: &Resource) -> u64 {
    hash(0, &["queue", &resource.host, &resource.name])
}

fn queues_of(connection: ConnectionId) -> u64 {
    hash(connection.0, &["queues"])
}

fn destination(destination: &Destination) -> u64 {
    match destination {
        Destination::Queue(id) => hash(id.0, &["destination"]),
        Destination::Exchange(resource) => exchange(resource),
    }
}

fn binding(binding: &Binding) -> u64 {
    hash(destination(&binding.destination), &["binding", &binding.source.name, &binding.key])
}

fn setting(name: &SettingName) -> u64 {
    hash(0, &["setting", &serde_json::to_string(name).expect("a setting's name is JSON")])
}
