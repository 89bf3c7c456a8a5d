//! The entries of the catalog, and the one function that changes them.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::amqp::{Definition, Topology};
use super::durable::{Durable, DurableId, DurableName};
use super::setting::{Setting, SettingName, Settings};
use super::stream::{Stream, StreamId};

#[derive(Clone, Default)]
pub struct Catalog {
    durables: BTreeMap<DurableId, Arc<Durable>>,
    by_name: BTreeMap<DurableName, DurableId>,
    topology: Topology,
    settings: Settings,
    last_id: u64,
    durable_bytes: usize,
}

/// One change to the catalog, as it is logged and as it is announced to the shards.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Change {
    Declared(Arc<Durable>),
    Deleted(DurableId),
    Defined(Definition),
    /// The bindings that depend on the definition go with it.
    Undefined(Definition),
    /// The setting replaces any earlier one of its name.
    Set(Setting),
    Unset(SettingName),
}

impl Catalog {
    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Declared(durable) => {
                if let Some(&replaced) = self.by_name.get(&durable.name) {
                    self.apply(&Change::Deleted(replaced));
                }
                self.use_ids_through(durable.id.0);
                self.durable_bytes += durable.size();
                self.by_name.insert(durable.name.clone(), durable.id);
                self.durables.insert(durable.id, durable.clone());
            }
            Change::Deleted(id) => {
                if let Some(durable) = self.durables.remove(id) {
                    self.durable_bytes -= durable.size();
                    self.by_name.remove(&durable.name);
                }
            }
            Change::Defined(definition) => {
                if let Definition::Queue(queue) = definition {
                    self.use_ids_through(queue.id.number().unwrap_or(0));
                }
                self.topology.insert(definition);
            }
            Change::Undefined(definition) => self.topology.remove(definition),
            Change::Set(setting) => {
                if let Setting::Stream(stream) = setting {
                    self.use_ids_through(stream.id.0);
                }
                self.settings.insert(setting.clone());
            }
            Change::Unset(name) => self.settings.remove(name),
        }
    }

    /// Makes sure that no later durable, queue or stream gets a number up to this one.
    pub fn use_ids_through(&mut self, number: u64) {
        self.last_id = self.last_id.max(number);
    }

    /// The highest number that there has been in an ID.
    pub fn last_id(&self) -> u64 {
        self.last_id
    }

    /// Whether the ID was given out after the last change that this catalog has had.
    pub fn is_older_than(&self, id: DurableId) -> bool {
        id != DurableId::SCHEDULED && id.number().is_some_and(|number| number > self.last_id)
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn durable(&self, id: DurableId) -> Option<&Arc<Durable>> {
        self.durables.get(&id)
    }

    pub fn stream(&self, id: StreamId) -> Option<&Arc<Stream>> {
        self.settings.stream(id)
    }

    /// Whether there is a stream, or a stream queue, with this ID.
    pub fn has_stream(&self, id: StreamId) -> bool {
        id.queue().map_or(self.stream(id).is_some(), |queue| self.has(queue))
    }

    pub fn find_durable(&self, name: &DurableName) -> Option<&Arc<Durable>> {
        self.durable(*self.by_name.get(name)?)
    }

    /// Gives the durables in the order of their names.
    pub fn durables(&self) -> impl ExactSizeIterator<Item = &Arc<Durable>> {
        self.by_name.values().map(|id| &self.durables[id])
    }

    pub fn durables_of(&self, user: &str) -> impl Iterator<Item = &Arc<Durable>> {
        let own = self.by_name.range(DurableName::new(user, "")..).take_while(move |(name, _)| *name.user == *user);
        own.map(|(_, id)| &self.durables[id])
    }

    /// Whether there is still a durable or a queue to keep messages for under this ID.
    pub fn has(&self, id: DurableId) -> bool {
        id == DurableId::SCHEDULED
            || id.queue().map_or(self.durables.contains_key(&id), |queue| self.topology.queue(queue).is_some())
    }

    /// The most bytes that the entries take in a checkpoint.
    pub fn size(&self) -> usize {
        self.durable_bytes + self.topology.size + self.settings.size
    }

    /// Gives the changes that would make this catalog anew, starting behind `last`, which is one of them.
    ///
    /// A checkpoint is written in steps, so `last` may have been removed since it was given.
    pub fn changes_after(&self, last: Option<&Change>) -> impl Iterator<Item = Change> + use<'_> {
        let (name, id, definition) = match last {
            Some(Change::Set(setting)) => (Some(Excluded(setting.name())), Some(Unbounded), None),
            Some(Change::Declared(durable)) => (None, Some(Excluded(durable.id)), None),
            Some(Change::Defined(definition)) => (None, None, Some(definition.clone())),
            _ => (Some(Unbounded), Some(Unbounded), None),
        };
        let settings = name.into_iter().flat_map(|name| self.settings.iter_from(name)).cloned().map(Change::Set);
        let durables = id.into_iter().flat_map(|id| self.durables.range((id, Unbounded)));
        let definitions = self.topology.iter_after(definition).map(Change::Defined);
        settings.chain(durables.map(|(_, durable)| Change::Declared(durable.clone()))).chain(definitions)
    }
}
