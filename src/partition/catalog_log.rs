//! Writes the controller's changes to the log, and acts on the changes that the controller announces.

use std::collections::VecDeque;

use super::collectors::Collector;
use super::engine::Engine;
use super::env::Env;
use super::store::{Record, Store};
use crate::catalog::{CONTROLLER, CatalogError, Change, Concerns, Definition, Destination, ToController};
use crate::context::Context;
use crate::log::Room;

/// The changes of one request, on their way to being synced.
pub struct CatalogWrite {
    records: VecDeque<Record<'static>>,
    needs_room: bool,
    /// The position to be synced, once the records have their places.
    position: Option<u64>,
}

impl CatalogWrite {
    pub fn new(store: &Store, changes: Vec<Change>, needs_room: bool) -> Self {
        let untold = store.log.is_replicated().then(|| Record::Untold(Concerns::of(store.catalog(), &changes)));
        let records = untold.into_iter().chain(changes.into_iter().map(Record::Catalog)).collect();
        Self { records, needs_room, position: None }
    }

    /// Goes as far as the log allows. Says whether it has finished, and has told the controller.
    pub fn advance(&mut self, engine: &mut Engine, cx: &mut Context) -> bool {
        // A request that needs room makes only one change, so a refusal leaves no part of it behind.
        while let Some(record) = self.records.front().filter(|_| self.needs_room) {
            match engine.store.commit_if_room(cx.now, record) {
                Room::Ready => _ = self.records.pop_front(),
                Room::Soon => return false,
                Room::None => {
                    cx.send(CONTROLLER, ToController::Logged(Err(CatalogError::DiskFull)));
                    return true;
                }
            }
        }
        for record in self.records.drain(..) {
            // The record deletes the durable's backlog here too, which on a full disk frees the room for the record.
            if let Record::Catalog(Change::Deleted(id)) = record {
                engine.retire(cx, id);
            }
            engine.store.commit_in_time(&record);
        }
        let log = &mut engine.store.log;
        self.position = self.position.or((!log.owes()).then(|| log.end()));
        let is_synced = self.position.is_some_and(|position| log.sync(position));
        if is_synced {
            cx.send(CONTROLLER, ToController::Logged(Ok(())));
        }
        is_synced
    }
}

/// Opens or deletes the backlogs that a change calls for in this partition.
pub fn apply(engine: &mut Engine, env: &mut Env<'_>, change: &Change) {
    let (shard, placement) = (env.cx.shard, &env.cx.placement);
    match change {
        Change::Declared(durable) if placement.owners(&durable.pattern.clone().into()).contains(shard) => {
            _ = engine.open_id(env, durable.id)
        }
        Change::Deleted(id) => engine.delete(env.cx, *id),
        Change::Defined(Definition::Queue(queue)) if queue.resource.owner(placement) == shard => {
            _ = engine.open_id(env, queue.id)
        }
        Change::Undefined(Definition::Queue(queue)) => {
            [queue.id, queue.id.shovel()].into_iter().for_each(|id| engine.delete(env.cx, id))
        }
        Change::Defined(Definition::Binding(binding)) if binding.source.is_bridge() => {
            if let (Destination::Queue(queue), Ok(filter)) = (&binding.destination, binding.filter())
                && placement.owners(&filter).contains(shard)
            {
                let shovel = engine.open_id(env, queue.shovel());
                let collector = (binding.maker(), Collector::Binding(binding.clone()));
                engine.collectors.add(env.catalog.users(), collector, filter, shovel);
            }
        }
        // What the shovel has collected still goes on to its queue.
        Change::Undefined(Definition::Binding(binding)) if binding.source.is_bridge() => {
            engine.collectors.remove(binding.maker(), Collector::Binding(binding.clone()));
        }
        _ => {}
    }
}
