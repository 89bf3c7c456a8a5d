//! Indexes the exchanges, queues and bindings of a shard, and finds the queues that a message goes to.

use std::mem;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use slab::Slab;

use super::hashing::Rendezvous;
use super::scheduling::delay_of;
use crate::address::Step;
use crate::catalog::{
    Binding, CatalogCache, Change, Definition, Destination, DurableId, Exchange, ExchangeKind, HashOn, Matching,
    Resource, read_weight,
};
use crate::message::amqp::{Envelope, Value};
use crate::placement::{Placement, ShardId};
use crate::routing::matcher::{FilterId, Trie};

/// A virtual host's index on a shard.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostKey(usize);

/// Where a publish goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    NoExchange,
    Internal,
    /// It goes to the subject or the channel that its routing key names.
    Bridge,
    /// It goes to queues on this many shards, which may be none.
    Shards(usize),
    /// It does the same, and also waits to be routed later.
    Later(usize),
}

/// Says how a message is to be routed.
#[derive(Clone, Copy)]
pub struct Lookup<'a> {
    pub catalog: &'a CatalogCache,
    pub host: HostKey,
    /// Only a dead letter may enter an internal exchange.
    pub is_dead_letter: bool,
}

/// Queues with their owners.
pub type Found = Vec<(ShardId, DurableId)>;

#[derive(Default)]
pub struct Routes {
    hosts: IndexMap<Arc<str>, Host, RandomState>,
    nodes: Slab<Node>,
    /// Counts the messages, to mark the exchanges and lists that the current one has visited.
    stamp: u64,
    /// The exchanges still to visit, and the matching lists of one. They are kept to save allocations.
    pending: Vec<usize>,
    matched: Vec<FilterId>,
    /// The delayed exchanges that keep the latest message. Whoever gets [`Route::Later`] takes them.
    pub delayed_by: Vec<Arc<str>>,
    /// The steps of matching that have yet to be counted against the turn's budget.
    pub effort: usize,
}

#[derive(Default)]
struct Host {
    exchanges: HashMap<Box<[u8]>, usize>,
    queues: HashMap<Box<[u8]>, (ShardId, DurableId)>,
}

#[derive(Default)]
struct Node {
    exchange: Arc<Exchange>,
    /// The kind that it routes as.
    kind: ExchangeKind,
    is_bridge: bool,
    /// Its alternate exchange, and the version of the policies that this was looked up in.
    alternate: (Option<Box<[u8]>>, u64),
    /// The bindings that match together: those of one key, or all where the key means nothing.
    lists: Slab<List>,
    by_key: HashMap<Box<[u8]>, usize>,
    topics: Option<Box<Trie>>,
    hashed: Option<Box<Rendezvous<Target>>>,
    stamp: u64,
}

#[derive(Default)]
struct List {
    bindings: IndexMap<Arc<Binding>, Target, RandomState>,
    stamp: u64,
}

#[derive(Clone, Copy)]
enum Target {
    Queue(ShardId, DurableId),
    Exchange(usize),
}

/// An empty key has no words, rather than an empty one.
fn words(key: &[u8]) -> impl Iterator<Item = &[u8]> {
    key.split(|&byte| byte == b'.').filter(move |_| !key.is_empty())
}

fn steps(key: &str) -> impl Iterator<Item = Step<'_>> {
    key.split('.').filter(move |_| !key.is_empty()).map(Step::from)
}

impl Routes {
    /// Gives a virtual host's key. A host is set up, with its built-in exchanges, when it is first used.
    pub fn host(&mut self, name: &Arc<str>) -> HostKey {
        self.hosts.get_index_of(name).map(HostKey).unwrap_or_else(|| {
            let (index, _) = self.hosts.insert_full(name.clone(), Host::default());
            Exchange::built_in(name).for_each(|exchange| self.add_exchange(exchange));
            HostKey(index)
        })
    }

    fn host_mut(&mut self, name: &Arc<str>) -> &mut Host {
        let HostKey(index) = self.host(name);
        &mut self.hosts[index]
    }

    pub fn queue(&self, host: HostKey, name: &[u8]) -> Option<DurableId> {
        self.hosts[host.0].queues.get(name).map(|&(_, id)| id)
    }

    /// Follows a change to the catalog. The bindings of an exchange or a queue are removed before it is.
    pub fn apply(&mut self, change: &Change, catalog: &CatalogCache, placement: &Placement) {
        let find_queue = |id| {
            let resource = &catalog.topology().queue(id).expect("a binding has both ends").resource;
            (resource.owner(placement), resource.name.clone())
        };
        match change {
            Change::Defined(Definition::Exchange(exchange)) => self.add_exchange(exchange.clone()),
            Change::Undefined(Definition::Exchange(exchange)) => {
                let Resource { host, name } = &exchange.resource;
                if let Some(node) = self.host_mut(host).exchanges.remove(name.as_bytes()) {
                    self.nodes.remove(node);
                }
            }
            Change::Defined(Definition::Queue(queue)) => {
                let resource @ Resource { host, name } = &queue.resource;
                self.host_mut(host).queues.insert(name.as_bytes().into(), (resource.owner(placement), queue.id));
            }
            Change::Undefined(Definition::Queue(queue)) => {
                self.host_mut(&queue.resource.host).queues.remove(queue.resource.name.as_bytes());
            }
            Change::Defined(Definition::Binding(it)) if !it.source.is_bridge() => self.bind(it, find_queue),
            Change::Undefined(Definition::Binding(it)) if !it.source.is_bridge() => self.unbind(it),
            _ => {}
        }
    }

    fn add_exchange(&mut self, exchange: Arc<Exchange>) {
        let (resource, kind) = (exchange.resource.clone(), exchange.routing_kind());
        let (is_bridge, topics) = (resource.is_bridge(), (kind == ExchangeKind::Topic).then(Box::default));
        let hash_on = || HashOn::read(exchange.arguments.as_table()).unwrap_or_default();
        let hashed = (kind == ExchangeKind::ConsistentHash).then(|| Box::new(Rendezvous::new(hash_on())));
        let node = self.nodes.insert(Node { exchange, kind, is_bridge, topics, hashed, ..Node::default() });
        self.host_mut(&resource.host).exchanges.insert(resource.name.as_bytes().into(), node);
    }

    fn node_of(&mut self, Resource { host, name }: &Resource) -> usize {
        self.host_mut(host).exchanges[name.as_bytes()]
    }

    /// Adds a binding. `find_queue` gives the shard that owns a queue, and the queue's name.
    fn bind(&mut self, binding: &Arc<Binding>, find_queue: impl FnOnce(DurableId) -> (ShardId, Arc<str>)) {
        let (target, name) = match &binding.destination {
            Destination::Queue(id) => {
                let (owner, name) = find_queue(*id);
                (Target::Queue(owner, *id), name)
            }
            Destination::Exchange(exchange) => (Target::Exchange(self.node_of(exchange)), exchange.name.clone()),
        };
        let source = self.node_of(&binding.source);
        let node = &mut self.nodes[source];
        let key = node.key_of(binding);
        let list = *node.by_key.entry(key.as_bytes().into()).or_insert_with(|| {
            let list = node.lists.insert(List::default());
            node.topics.iter_mut().for_each(|topics| topics.insert(steps(key), list as FilterId));
            list
        });
        if node.lists[list].bindings.insert(binding.clone(), target).is_none()
            && let Some(hashed) = &mut node.hashed
        {
            hashed.bind(&binding.destination, &name, read_weight(&binding.key).unwrap_or(1), target);
        }
    }

    fn unbind(&mut self, binding: &Arc<Binding>) {
        let source = self.node_of(&binding.source);
        let node = &mut self.nodes[source];
        let key = node.key_of(binding);
        let list = node.by_key[key.as_bytes()];
        if node.lists[list].bindings.swap_remove(binding).is_some()
            && let Some(hashed) = &mut node.hashed
        {
            hashed.unbind(&binding.destination, read_weight(&binding.key).unwrap_or(1));
        }
        if node.lists[list].bindings.is_empty() {
            node.lists.remove(list);
            node.by_key.remove(key.as_bytes());
            node.topics.iter_mut().for_each(|topics| topics.remove(steps(key)));
        }
    }

    /// Replaces `found` with a message's queues, each once and in the order of their owners.
    #[inline]
    pub fn route(&mut self, lookup: Lookup<'_>, envelope: &Envelope<'_>, found: &mut Found) -> Route {
        let Lookup { host, is_dead_letter, .. } = lookup;
        found.clear();
        if envelope.exchange.is_empty() {
            self.route_by_name(host, envelope, found);
        } else {
            match self.hosts[host.0].exchanges.get(envelope.exchange).map(|&node| (node, &self.nodes[node])) {
                None => return Route::NoExchange,
                Some((_, node)) if node.is_bridge => return Route::Bridge,
                Some((_, node)) if node.exchange.is_internal && !is_dead_letter => return Route::Internal,
                Some((node, _)) => self.pending.push(node),
            }
            self.delayed_by.clear();
            self.route_pending(lookup, false, envelope, found);
            if !self.delayed_by.is_empty() {
                return Route::Later(self.put_in_order(found));
            }
        }
        Route::Shards(self.put_in_order(found))
    }

    /// Does the same for a scheduled message that goes on from these exchanges. It has waited, so none delays it.
    pub fn route_due(&mut self, lookup: Lookup<'_>, from: &[&[u8]], envelope: &Envelope<'_>, found: &mut Found) {
        found.clear();
        for &name in from {
            match name {
                [] => self.route_by_name(lookup.host, envelope, found),
                _ => self.pending.extend(self.hosts[lookup.host.0].exchanges.get(name)),
            }
        }
        self.route_pending(lookup, true, envelope, found);
        self.put_in_order(found);
    }

    /// Sorts the queues and drops their repeats. Says on how many shards they are.
    #[inline]
    fn put_in_order(&mut self, found: &mut Found) -> usize {
        self.effort += found.len();
        if found.len() > 1 {
            found.sort_unstable();
            found.dedup();
        }
        found.chunk_by(|a, b| a.0 == b.0).count()
    }

    #[inline]
    fn route_by_name(&self, host: HostKey, envelope: &Envelope<'_>, found: &mut Found) {
        let queues = &self.hosts[host.0].queues;
        envelope.for_each_key(|key| found.extend(queues.get(key)));
    }

    fn route_pending(&mut self, lookup: Lookup<'_>, is_due: bool, envelope: &Envelope<'_>, found: &mut Found) {
        let Lookup { catalog, host, .. } = lookup;
        let mut headers: Option<Vec<(&[u8], Value<'_>)>> = None;
        self.stamp += 1;
        while let Some(index) = self.pending.pop() {
            let (node, before) = (&mut self.nodes[index], found.len() + self.pending.len());
            if mem::replace(&mut node.stamp, self.stamp) == self.stamp {
                continue;
            }
            if node.exchange.kind == ExchangeKind::Delayed && !is_due {
                self.effort += 1 + envelope.properties.as_bytes().len() / 8;
                if delay_of(envelope.properties).is_some() {
                    self.delayed_by.push(node.exchange.resource.name.clone());
                    continue;
                }
            }
            let mut reach = |target: Target| match target {
                Target::Queue(owner, id) => found.push((owner, id)),
                Target::Exchange(next) => self.pending.push(next),
            };
            self.matched.clear();
            match &node.hashed {
                Some(hashed) => hashed.choose(envelope, &mut self.effort).into_iter().for_each(&mut reach),
                None => node.match_lists(envelope, self.stamp, &mut self.matched, &mut self.effort),
            }
            let is_by_headers = node.kind == ExchangeKind::Headers;
            for (binding, &target) in self.matched.iter().flat_map(|&list| &node.lists[list as usize].bindings) {
                if is_by_headers {
                    let arguments = binding.arguments.as_table();
                    self.effort += 1 + arguments.as_bytes().len() / 8;
                    let headers = headers.get_or_insert_with(|| envelope.properties.headers().sorted_fields());
                    if !Matching::read(arguments).unwrap_or_default().matches(arguments, headers) {
                        continue;
                    }
                }
                reach(target);
            }
            if found.len() + self.pending.len() == before {
                if node.alternate.1 != catalog.policy_version() {
                    node.alternate = (catalog.policies().queues.alternate_of(&node.exchange), catalog.policy_version());
                }
                match self.nodes[index].alternate.0.as_deref() {
                    Some([]) => self.route_by_name(host, envelope, found),
                    name => self.pending.extend(name.and_then(|name| self.hosts[host.0].exchanges.get(name))),
                }
            }
        }
    }
}

impl Node {
    fn key_of<'b>(&self, binding: &'b Binding) -> &'b str {
        if matches!(self.kind, ExchangeKind::Direct | ExchangeKind::Topic) { &binding.key } else { "" }
    }

    /// Fills the empty `matched` with the lists that any of a message's keys matches, each once.
    #[inline]
    fn match_lists(&mut self, envelope: &Envelope<'_>, stamp: u64, matched: &mut Vec<FilterId>, effort: &mut usize) {
        if matches!(self.kind, ExchangeKind::Fanout | ExchangeKind::Headers) {
            return matched.extend(self.by_key.values().map(|&list| list as FilterId));
        }
        envelope.for_each_key(|key| {
            let known = matched.len();
            match &mut self.topics {
                Some(topics) => *effort += topics.find(words(key), matched),
                None => matched.extend(self.by_key.get(key).map(|&list| list as FilterId)),
            }
            *effort += 1;
            let is_repeat = |list: &mut FilterId| mem::replace(&mut self.lists[*list as usize].stamp, stamp) == stamp;
            matched.extract_if(known.., is_repeat).for_each(drop);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::amqp::{Properties, TableBuilder};

    fn resource(name: &str) -> Resource {
        Resource { host: "/".into(), name: name.into() }
    }

    fn bind(routes: &mut Routes, source: &str, key: &str, destination: Destination) -> Arc<Binding> {
        let binding = Arc::new(Binding {
            user: None,
            source: resource(source),
            destination,
            key: key.into(),
            arguments: TableBuilder::default(),
        });
        routes.bind(&binding, |_| (ShardId(0), "queue".into()));
        binding
    }

    fn queues_of(routes: &mut Routes, exchange: &str, key: &str) -> Vec<u64> {
        let envelope =
            Envelope { exchange: exchange.as_bytes(), routing_key: key.as_bytes(), properties: Properties::NONE };
        let (catalog, mut found) = (CatalogCache::default(), Found::new());
        routes.route(Lookup { catalog: &catalog, host: HostKey(0), is_dead_letter: false }, &envelope, &mut found);
        found.iter().map(|(_, id)| id.0).collect()
    }

    #[test]
    fn a_topic_key_may_have_no_words_or_empty_ones() {
        let mut routes = Routes::default();
        for (id, key) in (0..).zip(["", "*", "#", "*.*", "a..b", "#.#"]) {
            bind(&mut routes, "amq.topic", key, Destination::Queue(DurableId(id)));
        }
        assert_eq!(queues_of(&mut routes, "amq.topic", ""), [0, 2, 5]);
        assert_eq!(queues_of(&mut routes, "amq.topic", "a"), [1, 2, 5]);
        assert_eq!(queues_of(&mut routes, "amq.topic", "."), [2, 3, 5]);
        assert_eq!(queues_of(&mut routes, "amq.topic", "a..b"), [2, 4, 5]);
    }

    #[test]
    fn a_cycle_of_exchanges_reaches_each_queue_once() {
        let mut routes = Routes::default();
        bind(&mut routes, "amq.fanout", "", Destination::Exchange(resource("amq.direct")));
        bind(&mut routes, "amq.direct", "k", Destination::Exchange(resource("amq.fanout")));
        bind(&mut routes, "amq.fanout", "", Destination::Queue(DurableId(1)));
        bind(&mut routes, "amq.direct", "k", Destination::Queue(DurableId(1)));
        let last = bind(&mut routes, "amq.direct", "k", Destination::Queue(DurableId(2)));
        assert_eq!(queues_of(&mut routes, "amq.fanout", "k"), [1, 2]);
        routes.unbind(&last);
        assert_eq!(queues_of(&mut routes, "amq.fanout", "k"), [1]);
    }
}
