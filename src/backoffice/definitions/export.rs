//! Copies a broker's definitions and arranges them as a file. The file's format is left to `own`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde::Serialize;

use super::entries::{BindingEntry, ExchangeEntry, QueueEntry};
use super::own::{File, VERSION};
use super::streams::StreamEntry;
use crate::access::User;
use crate::broker::Broker;
use crate::catalog::{Definition, Destination, Resource};
use crate::config::{Policy, QueueKind, Scope};

/// A copy of the definitions. It shares the catalog's values, so taking one holds the shard up only briefly.
pub struct Snapshot {
    pub users: Vec<Arc<User>>,
    /// The virtual hosts, sorted. These and the policies include the config file's.
    pub virtual_hosts: Vec<Arc<str>>,
    pub policies: Vec<Policy>,
    /// Only the hosts whose default is not classic are here.
    pub default_queue_types: BTreeMap<Arc<str>, QueueKind>,
    /// The exchanges, queues and bindings, with the bindings last.
    pub topology: Vec<Definition>,
}

impl Snapshot {
    pub fn take(broker: &Broker) -> Self {
        Self {
            users: broker.catalog().settings().users().cloned().collect(),
            virtual_hosts: broker.catalog().virtual_hosts(),
            policies: broker.catalog().list_policies(),
            default_queue_types: broker.catalog().settings().default_queue_types().collect(),
            topology: broker.catalog().topology().iter().collect(),
        }
    }

    /// Keeps what outlasts a restart, in the hosts that can be opened. The order depends on nothing but the content.
    pub fn into_file(self, streams: Vec<StreamEntry>) -> File {
        let Self { users, virtual_hosts, policies, mut default_queue_types, topology } = self;
        default_queue_types.retain(|host, _| virtual_hosts.binary_search(host).is_ok());
        let is_open = |resource: &Resource| virtual_hosts.binary_search(&resource.host).is_ok();
        let (mut exchanges, mut queues, mut bindings) = (HashMap::new(), HashMap::new(), Vec::new());
        for definition in &topology {
            match definition {
                Definition::Exchange(it) if it.is_durable && is_open(&it.resource) => {
                    _ = exchanges.insert(&it.resource, it)
                }
                Definition::Queue(it) if it.is_durable && is_open(&it.resource) => _ = queues.insert(it.id, it),
                Definition::Binding(binding) => {
                    let is_kept = |end: &Resource| exchanges.contains_key(end) || end.is_reserved() && is_open(end);
                    let to = if let Destination::Exchange(to) = &binding.destination { Some(to) } else { None };
                    if is_kept(&binding.source) && to.is_none_or(is_kept) {
                        bindings.extend(BindingEntry::of(binding, |id| Some(queues.get(&id)?.resource.name.clone())));
                    }
                }
                _ => {}
            }
        }
        let mut policies = with_orders(policies);
        policies.sort_by_cached_key(|policy| policy.scope.to_string());
        File {
            corecast_definitions: VERSION,
            users: users.into_iter().map(Arc::unwrap_or_clone).collect(),
            exchanges: sorted(exchanges.values().map(|it| ExchangeEntry::of(it)).collect()),
            queues: sorted(queues.values().map(|it| QueueEntry::of(it)).collect()),
            bindings: sorted(bindings),
            virtual_hosts,
            default_queue_types,
            policies,
            streams,
        }
    }
}

/// Gives an order to each policy that wins ties by its position, since stored policies go by their scopes instead.
fn with_orders(mut policies: Vec<Policy>) -> Vec<Policy> {
    policies.sort_by_key(|policy| Reverse(policy.order()));
    // Two policies can tie only if both are for addresses or both for AMQP, and they have the same rank.
    let mut weaker = HashMap::<_, (i32, String)>::new();
    let ordered = policies.into_iter().map(|policy| {
        let group = (matches!(policy.scope, Scope::Amqp(_)), policy.rank.as_ref().map(|rank| rank.level().to_bits()));
        let scope = policy.scope.to_string();
        let most = weaker.get(&group).map(|(order, last)| order.saturating_sub(i32::from(scope < *last)));
        let order = policy.order().min(most.unwrap_or(i32::MAX));
        weaker.insert(group, (order, scope));
        if order == policy.order() { policy } else { policy.with_order(order) }
    });
    ordered.collect()
}

/// Sorts entries by their JSON text and drops repeats, since two bindings may differ only in the width of a number.
fn sorted<T: Serialize>(entries: Vec<T>) -> Vec<T> {
    let with_text = entries.into_iter().map(|entry| (serde_json::to_string(&entry).expect("it is JSON"), entry));
    BTreeMap::from_iter(with_text).into_values().collect()
}
