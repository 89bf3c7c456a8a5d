//! Making and removing exchanges, queues and bindings: the clerk's decision, and what each shard does on hearing it.

use std::sync::Arc;

use tracing::warn;

use super::{HostKey, Inquiry, QueueKind, Settings, bridge, give_default_type};
use crate::broker::Broker;
use crate::broker::clerk::{News, Plan, Request};
use crate::broker::connection::Slot;
use crate::broker::errand::{Asker, CatalogError, Reply};
use crate::broker::rights::Collector;
use crate::message::ConnectionId;
use crate::store::{Binding, Definition, Destination, DurableId, Exchange, Queue, Record, Resource};

impl Broker {
    /// Gives a configured virtual host, and its name.
    pub fn find_host(&self, name: &str) -> Option<(HostKey, Arc<str>)> {
        self.amqp.routes.find_host(name)
    }

    pub fn find_exchange(&self, host: HostKey, name: &str) -> Option<Arc<Exchange>> {
        self.amqp.routes.exchange(host, name).cloned()
    }

    pub fn find_queue(&self, host: HostKey, name: &str) -> Option<Arc<Queue>> {
        self.amqp.routes.queue(host, name).cloned()
    }

    /// Gives a declaration that names no type the default of its virtual host.
    pub fn give_default_type(&self, wanted: &mut Queue) {
        let default = self.store.catalog.settings.default_queue_type(&wanted.resource.host);
        let existing = self.store.catalog.topology.find_queue(&wanted.resource);
        give_default_type(wanted, default, existing.map(|queue| &**queue));
    }

    pub fn is_bound(&self, binding: &Binding) -> bool {
        self.store.catalog.topology.bindings_like(binding).next().is_some()
    }

    /// Starts an errand that makes a definition, unless there is one of its name. The clerk gives a queue its ID.
    pub fn define(&mut self, slot: Slot, definition: Definition) {
        let is_exclusive = matches!(&definition, Definition::Queue(queue) if queue.connection.is_some());
        self.connections[slot].amqp().has_exclusive_queues |= is_exclusive;
        self.ask_clerk(slot, Request::Define(definition));
    }

    /// Starts an errand that deletes a connection's exclusive queues, if it may have any. Says whether it did.
    pub fn release_queues(&mut self, slot: Slot) -> bool {
        let connection = &mut self.connections[slot];
        let has_any = connection.amqp.as_mut().is_some_and(|it| std::mem::take(&mut it.has_exclusive_queues));
        if has_any {
            let id = connection.id;
            self.ask_clerk(slot, Request::Release(id));
        }
        has_any
    }

    /// As the clerk. `None` if it must wait for the log.
    pub(in crate::broker) fn plan_definition(&mut self, asker: Option<Asker>, wanted: &Definition) -> Option<Plan> {
        let (topology, mut first) = (&self.store.catalog.topology, None);
        let Some(is_stored) = topology.is_stored(wanted) else { return Plan::reply(Ok(Reply::Stale)) };
        let (definition, reply) = match wanted {
            Definition::Exchange(exchange) => match topology.exchange(&exchange.resource) {
                Some(known) => return Plan::reply(Ok(Reply::Exchange(known))),
                None => (wanted.clone(), Reply::Exchange(exchange.clone())),
            },
            Definition::Queue(queue) => {
                if let Some(known) = topology.find_queue(&queue.resource).cloned() {
                    self.send_inquiry(asker, known, Inquiry::Count);
                    return Some(Plan::PassedOn);
                }
                self.amqp.transient_queues += 1;
                let id = match is_stored {
                    true => DurableId::of_durable_queue(self.store.catalog.last_id + 1),
                    false => DurableId::of_transient_queue(self.store.boot(), self.amqp.transient_queues),
                };
                let queue = Arc::new(Queue { id, ..Queue::clone(queue) });
                first = Some(self.placement.owner_of_queue(&queue.resource));
                (Definition::Queue(queue.clone()), Reply::Queue { queue, messages: 0, consumers: 0 })
            }
            Definition::Binding(_) if topology.has(wanted) => return Plan::reply(Ok(Reply::Done)),
            Definition::Binding(_) => (wanted.clone(), Reply::Done),
        };
        if topology.weight + self.store.catalog.settings.size + definition.weight() > self.tuning.limits.definitions {
            return Plan::reply(Err(CatalogError::TooManyDefinitions));
        }
        if !is_stored {
            self.store.catalog.topology.insert(&definition);
        } else if let Err(error) = self.commit_to_catalog(Record::Defined(definition.clone()))? {
            return Plan::reply(Err(error));
        }
        if matches!(&definition, Definition::Queue(queue) if Settings::of(queue).kind == QueueKind::Quorum)
            && !std::mem::replace(&mut self.amqp.has_warned_of_quorum, true)
        {
            warn!("a quorum queue is synced to disk but not replicated, since this is a single node; keep backups");
        }
        Some(Plan::Announce { news: News::Defined(definition), is_logged: is_stored, first, reply })
    }

    pub(in crate::broker) fn plan_exchange_deletion(&mut self, resource: &Resource, if_unused: bool) -> Option<Plan> {
        let topology = &self.store.catalog.topology;
        if if_unused && topology.is_source(resource) {
            return Plan::reply(Err(CatalogError::InUse));
        }
        self.plan_removal(topology.exchange(resource).map(Definition::Exchange).into_iter().collect(), Reply::Done)
    }

    pub(in crate::broker) fn plan_release(&mut self, connection: ConnectionId) -> Option<Plan> {
        let queues = self.store.catalog.topology.queues_of(connection).cloned();
        self.plan_removal(queues.map(Definition::Queue).collect(), Reply::Done)
    }

    /// Removes definitions, and the auto-delete exchanges that this leaves without a binding.
    pub(in crate::broker) fn plan_removal(&mut self, mut doomed: Vec<Definition>, reply: Reply) -> Option<Plan> {
        let (mut all, mut is_logged) = (Vec::new(), false);
        while let Some(definition) = doomed.pop() {
            let topology = &mut self.store.catalog.topology;
            let is_stored = topology.is_stored(&definition) == Some(true);
            let gone = topology.remove(&definition);
            for definition in &gone {
                if let Definition::Binding(binding) = definition
                    && !topology.is_source(&binding.source)
                {
                    doomed.extend(
                        topology.exchange(&binding.source).filter(|it| it.is_auto_delete).map(Definition::Exchange),
                    );
                }
            }
            if is_stored && !gone.is_empty() {
                self.store.log_undefined(definition);
                is_logged = true;
            }
            all.extend(gone);
        }
        if all.is_empty() {
            return Plan::reply(Ok(reply));
        }
        Some(Plan::Announce { news: News::Undefined(all.into()), is_logged, first: None, reply })
    }

    /// Each shard hears of each definition once.
    pub(in crate::broker) fn on_defined(&mut self, definition: &Definition) {
        self.store.catalog.topology.insert(definition);
        match definition {
            Definition::Exchange(exchange) => {
                self.amqp.routes.add_exchange(exchange.clone(), self.policies.amqp.alternate_of(&exchange.resource))
            }
            Definition::Queue(queue) => {
                let owner = self.placement.owner_of_queue(&queue.resource);
                self.amqp.routes.add_queue(queue, owner);
                if owner == self.shard {
                    self.open_backlog(queue.id);
                }
            }
            Definition::Binding(binding) if binding.source.is_bridge() => self.bind_feed(binding, true),
            Definition::Binding(binding) => {
                let queue = |id| self.store.catalog.topology.queue(id).expect("a binding has both its ends");
                self.amqp.routes.bind(binding, |id| self.placement.owner_of_queue(&queue(id).resource));
            }
        }
    }

    pub(in crate::broker) fn on_undefined(&mut self, definition: &Definition) {
        self.store.catalog.topology.remove(definition);
        match definition {
            Definition::Exchange(exchange) => self.amqp.routes.remove_exchange(&exchange.resource),
            Definition::Queue(queue) => {
                self.amqp.routes.remove_queue(&queue.resource);
                [queue.id, queue.id.feed()].into_iter().for_each(|id| self.close_queue(id));
            }
            Definition::Binding(binding) if binding.source.is_bridge() => self.bind_feed(binding, false),
            Definition::Binding(binding) => self.amqp.routes.unbind(binding),
        }
    }

    /// Has a queue's feed collect what a binding matches, or no longer. What it has collected still goes on.
    fn bind_feed(&mut self, binding: &Arc<Binding>, is_bound: bool) {
        let (Destination::Queue(queue), Ok(filter)) = (&binding.destination, bridge::filter(binding)) else { return };
        if self.placement.owners(&filter).contains(self.shard) {
            let (user, collector) = (binding.maker(), Collector::Binding(binding.clone()));
            let key = self.open_backlog(queue.feed());
            if is_bound {
                self.add_collector(user, collector, filter, key)
            } else {
                self.remove_collector(user, collector)
            }
        }
    }
}
