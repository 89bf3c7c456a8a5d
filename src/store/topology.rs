//! The catalog's exchanges, queues and bindings.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;

use super::DurableId;
use super::definition::{Binding, Definition, Destination, Exchange, Queue, Resource};
use crate::message::ConnectionId;

/// A binding is here only while both its ends are. The built-in exchanges are always there, and are not listed.
#[derive(Clone, Default)]
pub struct Topology {
    exchanges: BTreeMap<Resource, Arc<Exchange>>,
    queues: BTreeMap<DurableId, Arc<Queue>>,
    queue_names: HashMap<Resource, DurableId>,
    exclusive: BTreeSet<(ConnectionId, DurableId)>,
    from: BTreeMap<Resource, BTreeSet<Arc<Binding>>>,
    to: HashMap<Destination, BTreeSet<Arc<Binding>>>,
    /// The sum of the definitions' weights, and of the sizes of those that are stored.
    pub weight: usize,
    pub stored_size: usize,
}

impl Topology {
    pub fn exchange(&self, resource: &Resource) -> Option<Arc<Exchange>> {
        if resource.is_reserved() {
            return Exchange::built_in(&resource.host).find(|exchange| exchange.resource == *resource);
        }
        self.exchanges.get(resource).cloned()
    }

    /// Those that have been declared.
    pub fn exchanges(&self) -> impl Iterator<Item = &Arc<Exchange>> {
        self.exchanges.values()
    }

    pub fn queue(&self, id: DurableId) -> Option<&Arc<Queue>> {
        self.queues.get(&id)
    }

    pub fn find_queue(&self, resource: &Resource) -> Option<&Arc<Queue>> {
        self.queue(*self.queue_names.get(resource)?)
    }

    pub fn queues(&self) -> impl ExactSizeIterator<Item = &Arc<Queue>> {
        self.queues.values()
    }

    /// A connection's exclusive queues.
    pub fn queues_of(&self, connection: ConnectionId) -> impl Iterator<Item = &Arc<Queue>> {
        let own = self.exclusive.range((connection, DurableId(0))..=(connection, DurableId(u64::MAX)));
        own.map(|(_, id)| &self.queues[id])
    }

    pub fn is_source(&self, exchange: &Resource) -> bool {
        self.from.contains_key(exchange)
    }

    /// The exchanges that bindings start from.
    pub fn sources(&self) -> impl Iterator<Item = &Resource> {
        self.from.keys()
    }

    /// One of each set that differ only in their users, which only those from a bridge have.
    pub fn bindings_from(&self, exchange: &Resource) -> impl Iterator<Item = &Arc<Binding>> {
        let (is_bridge, mut last) = (exchange.is_bridge(), None);
        let all = self.from.get(exchange).into_iter().flatten();
        all.filter(move |&binding| !is_bridge || last.replace(binding).is_none_or(|last| !last.is_like(binding)))
    }

    /// The bindings to the bridges that this user has made, whether or not others have made the same.
    pub fn bindings_of(&self, user: &str) -> impl Iterator<Item = &Arc<Binding>> {
        let bridges = self.from.iter().filter(|(source, _)| source.is_bridge());
        bridges.flat_map(|(_, bindings)| bindings).filter(move |binding| binding.maker() == user)
    }

    /// How many [`Topology::bindings_from`] gives.
    pub fn count_from(&self, exchange: &Resource) -> usize {
        match exchange.is_bridge() {
            true => self.bindings_from(exchange).count(),
            false => self.from.get(exchange).map_or(0, BTreeSet::len),
        }
    }

    /// The bindings that are like this one, whoever made them.
    pub fn bindings_like(&self, binding: &Binding) -> impl Iterator<Item = &Arc<Binding>> {
        let first = Binding { user: None, ..binding.clone() };
        let from_first = self.from.get(&binding.source).map(|all| all.range::<Binding, _>(first..));
        from_first.into_iter().flatten().take_while(|other| other.is_like(binding))
    }

    /// Every definition, with the bindings last.
    pub fn iter(&self) -> impl Iterator<Item = Definition> {
        let exchanges = self.exchanges.values().cloned().map(Definition::Exchange);
        let bindings = self.from.values().flatten().cloned().map(Definition::Binding);
        exchanges.chain(self.queues().cloned().map(Definition::Queue)).chain(bindings)
    }

    /// Whether it outlasts a restart. `None` for a binding that lacks an end.
    pub fn is_stored(&self, definition: &Definition) -> Option<bool> {
        Some(match definition {
            Definition::Exchange(exchange) => exchange.is_durable,
            Definition::Queue(queue) => queue.is_durable,
            Definition::Binding(binding) => {
                self.exchange(&binding.source)?.is_durable
                    & match &binding.destination {
                        Destination::Queue(id) => self.queue(*id)?.is_durable,
                        Destination::Exchange(exchange) => self.exchange(exchange)?.is_durable,
                    }
            }
        })
    }

    pub fn has(&self, definition: &Definition) -> bool {
        match definition {
            Definition::Exchange(exchange) => self.exchanges.contains_key(&exchange.resource),
            Definition::Queue(queue) => self.queues.contains_key(&queue.id),
            Definition::Binding(binding) => self.from.get(&binding.source).is_some_and(|it| it.contains(binding)),
        }
    }

    /// Says whether it is new here.
    pub fn insert(&mut self, definition: &Definition) -> bool {
        let Some(is_stored) = self.is_stored(definition).filter(|_| !self.has(definition)) else { return false };
        match definition.clone() {
            Definition::Exchange(exchange) => _ = self.exchanges.insert(exchange.resource.clone(), exchange),
            Definition::Queue(queue) => {
                // Only a damaged log has two of one name.
                if let Some(replaced) = self.find_queue(&queue.resource).cloned() {
                    self.remove(&Definition::Queue(replaced));
                }
                self.queue_names.insert(queue.resource.clone(), queue.id);
                self.exclusive.extend(queue.connection.map(|connection| (connection, queue.id)));
                self.queues.insert(queue.id, queue);
            }
            Definition::Binding(binding) => {
                self.from.entry(binding.source.clone()).or_default().insert(binding.clone());
                self.to.entry(binding.destination.clone()).or_default().insert(binding);
            }
        }
        self.weight += definition.weight();
        self.stored_size += if is_stored { definition.size() } else { 0 };
        true
    }

    /// Gives all that has gone: the bindings that depended on it, and then itself.
    pub fn remove(&mut self, definition: &Definition) -> Vec<Definition> {
        let known = match definition {
            Definition::Exchange(it) => self.exchanges.get(&it.resource).cloned().map(Definition::Exchange),
            binding_or_queue => self.has(binding_or_queue).then(|| definition.clone()),
        };
        let Some(definition) = known else { return Vec::new() };
        let (from, to) = match &definition {
            Definition::Exchange(it) => {
                (self.from.get(&it.resource), self.to.get(&Destination::Exchange(it.resource.clone())))
            }
            Definition::Queue(queue) => (None, self.to.get(&Destination::Queue(queue.id))),
            Definition::Binding(_) => (None, None),
        };
        let bindings: Vec<_> = from.into_iter().chain(to).flatten().cloned().map(Definition::Binding).collect();
        let mut gone: Vec<_> = bindings.iter().flat_map(|binding| self.remove(binding)).collect();

        self.weight -= definition.weight();
        self.stored_size -= if self.is_stored(&definition) == Some(true) { definition.size() } else { 0 };
        match &definition {
            Definition::Exchange(exchange) => _ = self.exchanges.remove(&exchange.resource),
            Definition::Queue(queue) => {
                self.queues.remove(&queue.id);
                self.queue_names.remove(&queue.resource);
                queue.connection.into_iter().for_each(|connection| _ = self.exclusive.remove(&(connection, queue.id)));
            }
            Definition::Binding(binding) => {
                if self.from.get_mut(&binding.source).is_some_and(|it| it.remove(binding) && it.is_empty()) {
                    self.from.remove(&binding.source);
                }
                if self.to.get_mut(&binding.destination).is_some_and(|it| it.remove(binding) && it.is_empty()) {
                    self.to.remove(&binding.destination);
                }
            }
        }
        gone.push(definition);
        gone
    }
}
