//! The catalog's exchanges, queues and bindings.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use foldhash::HashMap;

use super::definition::{Binding, Definition, Destination, Exchange, Queue, Resource};
use crate::catalog::durable::DurableId;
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
    /// The sum of the definitions' weights, and that of their sizes.
    pub weight: usize,
    pub size: usize,
}

impl Topology {
    pub fn exchange(&self, resource: &Resource) -> Option<Arc<Exchange>> {
        if resource.is_reserved() {
            return Exchange::built_in(&resource.host).find(|exchange| exchange.resource == *resource);
        }
        self.exchanges.get(resource).cloned()
    }

    /// Gives the exchanges that have been declared.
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

    pub fn exclusive_queues(&self) -> impl Iterator<Item = &Arc<Queue>> {
        self.exclusive.iter().map(|(_, id)| &self.queues[id])
    }

    pub fn is_source(&self, exchange: &Resource) -> bool {
        self.from.contains_key(exchange)
    }

    /// The exchanges that bindings start from.
    pub fn sources(&self) -> impl Iterator<Item = &Resource> {
        self.from.keys()
    }

    /// Gives an exchange's bindings. Of those that differ only in their users, it gives one.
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

    /// Gives every definition, with the bindings last.
    pub fn iter(&self) -> impl Iterator<Item = Definition> {
        self.iter_after(None)
    }

    /// Gives the definitions that come behind `last`, which need not be there any more.
    pub fn iter_after(&self, last: Option<Definition>) -> impl Iterator<Item = Definition> {
        let (exchange, queue, binding) = match last {
            None => (Some(Unbounded), Some(Unbounded), None),
            Some(Definition::Exchange(it)) => (Some(Excluded(it.resource.clone())), Some(Unbounded), None),
            Some(Definition::Queue(it)) => (None, Some(Excluded(it.id)), None),
            Some(Definition::Binding(it)) => (None, None, Some(it)),
        };
        let exchanges = exchange.into_iter().flat_map(|first| self.exchanges.range((first, Unbounded)));
        let queues = queue.into_iter().flat_map(|first| self.queues.range((first, Unbounded)));
        let sources =
            self.from.range((binding.as_ref().map_or(Unbounded, |it| Included(it.source.clone())), Unbounded));
        let bindings =
            sources.flat_map(move |(_, all)| all.range((binding.clone().map_or(Unbounded, Excluded), Unbounded)));
        (exchanges.map(|(_, it)| Definition::Exchange(it.clone())))
            .chain(queues.map(|(_, it)| Definition::Queue(it.clone())))
            .chain(bindings.cloned().map(Definition::Binding))
    }

    /// Whether it outlasts a single node's restart. `None` for a binding that lacks an end.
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

    pub(in crate::catalog) fn insert(&mut self, definition: &Definition) {
        if self.is_stored(definition).is_none() || self.has(definition) {
            return;
        }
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
        self.size += definition.size();
    }

    /// Works out what goes with some definitions: their bindings, and the auto-delete exchanges left without any.
    ///
    /// Gives all of that, with each binding ahead of its ends, and then the part that the rest goes with.
    pub fn removal_of(&self, mut pending: Vec<Definition>) -> (Vec<Definition>, Vec<Definition>) {
        let (mut all, mut roots, mut unbound) = (Vec::new(), Vec::new(), HashMap::<_, BTreeSet<_>>::default());
        let mut exchanges = BTreeSet::new();
        while let Some(definition) = pending.pop() {
            let is_repeat = matches!(&definition, Definition::Exchange(it) if !exchanges.insert(it.resource.clone()));
            if is_repeat || !self.has(&definition) {
                continue;
            }
            for binding in self.bindings_in(&definition) {
                let gone = unbound.entry(binding.source.clone()).or_default();
                if gone.insert(binding.clone()) {
                    let source = self.exchanges.get(&binding.source).filter(|it| it.is_auto_delete);
                    let unused = source.filter(|_| gone.len() == self.from[&binding.source].len());
                    pending.extend(unused.cloned().map(Definition::Exchange));
                    all.push(Definition::Binding(binding));
                }
            }
            roots.push(definition.clone());
            all.extend(Some(definition).filter(|it| !matches!(it, Definition::Binding(_))));
        }
        (all, roots)
    }

    /// Gives the bindings that cannot be without a definition. For a binding, that is the binding itself.
    fn bindings_in(&self, definition: &Definition) -> Vec<Arc<Binding>> {
        let (from, to) = match definition {
            Definition::Exchange(it) => (self.from.get(&it.resource), Destination::Exchange(it.resource.clone())),
            Definition::Queue(queue) => (None, Destination::Queue(queue.id)),
            Definition::Binding(binding) => return vec![binding.clone()],
        };
        from.into_iter().chain(self.to.get(&to)).flatten().cloned().collect()
    }

    /// Removes a definition, and the bindings that depend on it.
    pub(in crate::catalog) fn remove(&mut self, definition: &Definition) {
        let known = match definition {
            Definition::Exchange(it) => self.exchanges.get(&it.resource).cloned().map(Definition::Exchange),
            binding_or_queue => self.has(binding_or_queue).then(|| definition.clone()),
        };
        let Some(definition) = known else { return };
        if !matches!(definition, Definition::Binding(_)) {
            self.bindings_in(&definition).into_iter().for_each(|binding| self.remove(&Definition::Binding(binding)));
        }
        self.weight -= definition.weight();
        self.size -= definition.size();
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
    }
}
