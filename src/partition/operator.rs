//! What an operator can see of a partition, and do to it. Each call does only a small part of a long job.

use std::sync::Arc;

use super::engine::Engine;
use super::env::Env;
use super::scans::{Goal, Scans};
use super::stats::{self, BacklogId, BacklogRow, PeekedMessage};
use super::store::BacklogKey;
use super::store::streams::FileId;
use crate::address::Filter;
use crate::context::budget::STEP;
use crate::context::{PART, Part};
use crate::log::{Log, Manifest};
use crate::message::ConnectionId;
use crate::message::stored::{LastValue, MessageId};

/// An operator's deletions of last values go under an ID that no connection has.
const OPERATOR: ConnectionId = ConnectionId(0);

/// An operator's access to a partition, for one call.
pub struct PartitionAdmin<'a> {
    pub(super) engine: &'a mut Engine,
    pub(super) scans: &'a mut Scans,
    pub(super) env: Env<'a>,
}

impl<'a> PartitionAdmin<'a> {
    /// With `only_busy`, it lists just the backlogs that have messages or have missed some.
    pub fn list_backlogs(self, from: usize, only_busy: bool) -> Part<BacklogRow> {
        let (limit, store) = (self.engine.store.backlogs.key_limit(), &self.engine.store);
        let end = limit.min(from.saturating_add(PART));
        let is_listed = |&key: &BacklogKey| {
            store.backlogs.get(key).is_some_and(|it| !only_busy || !it.is_empty() || store.missed(it.durable()) > 0)
        };
        let keys = (from..end).map(|index| BacklogKey(index as u32)).filter(is_listed).collect();
        Part { rows: self.rows_of(keys), next: (end < limit).then_some(end) }
    }

    /// Gives this partition's share of a backlog, and of its shovel.
    pub fn find_backlog(self, id: &BacklogId) -> Vec<BacklogRow> {
        let queue = if let BacklogId::Numbered(id) = id { id.queue().filter(|queue| queue == id) } else { None };
        let shovel = queue.and_then(|queue| self.engine.store.backlogs.of_id(queue.shovel()));
        let keys = id.key_in(&self.engine.store).into_iter().chain(shovel).collect();
        self.rows_of(keys)
    }

    fn rows_of(self, keys: Vec<BacklogKey>) -> Vec<BacklogRow> {
        keys.into_iter().filter_map(|key| stats::row_of(self.engine, self.env.routing, self.env.cx, key)).collect()
    }

    /// Gives up to `most` waiting messages, oldest first, from the ID `from` on.
    pub fn peek(self, backlog: &BacklogId, from: MessageId, most: usize) -> Part<PeekedMessage, MessageId> {
        let Some(key) = backlog.key_in(&self.engine.store) else { return Part { rows: Vec::new(), next: None } };
        stats::peek(&mut self.engine.store, self.env.cx.clocks(), key, from, most.min(PART))
    }

    /// Removes some of the waiting messages up to `last`, and says how many. Call it until there are none.
    pub fn purge_some(self, backlog: &BacklogId, last: MessageId) -> usize {
        let Some(key) = backlog.key_in(&self.engine.store) else { return 0 };
        let ids = Vec::from_iter(self.engine.store.backlogs[key].waiting_through(last).take(STEP));
        self.remove_waiting(backlog, &ids)
    }

    /// Removes those of the messages that are waiting, and says how many.
    pub fn remove_waiting(self, backlog: &BacklogId, ids: &[MessageId]) -> usize {
        let Some(key) = backlog.key_in(&self.engine.store) else { return 0 };
        let ids = Vec::from_iter(ids.iter().copied().filter(|&id| self.engine.store.backlogs[key].is_waiting(id)));
        self.engine.remove(self.env.cx, key, &ids);
        ids.len()
    }

    /// Makes those of the messages due now that wait for their time, and says how many.
    pub fn send_now(self, backlog: &BacklogId, ids: &[MessageId]) -> usize {
        let Some(key) = backlog.key_in(&self.engine.store) else { return 0 };
        let ids = Vec::from_iter(ids.iter().copied().filter(|&id| self.engine.store.backlogs[key].due(id).is_some()));
        self.engine.store.delay(key, self.env.cx.now, &ids);
        self.engine.states.wake(key);
        ids.len()
    }

    /// Gives up to `most` of the last values that match, in order, from behind the address whose bytes are `after`.
    pub fn list_last_values(self, filter: &Filter, after: &[u8], most: usize) -> Part<LastValue, Box<[u8]>> {
        let (mut rows, mut bytes, Env { cx, routing, .. }) = (Vec::new(), 0, self.env);
        for (seen, entry) in (1..).zip(self.engine.store.last_values.near(filter, after)) {
            let address = entry.value.message.view().address();
            let is_shown = filter.matches(address) && entry.value.is_current(cx.now) && !routing.is_private(address);
            if is_shown {
                bytes += entry.value.message.view().size();
                rows.push(entry.value.clone());
            }
            if rows.len() == most || bytes > stats::PART_BYTES || seen == 4 * PART {
                return Part { rows, next: Some(address.as_bytes().into()) };
            }
        }
        Part { rows, next: None }
    }

    pub fn forget_last_values(mut self, filter: Filter) {
        self.scans.start(self.engine, &mut self.env, Goal::Forget(OPERATOR, Arc::new(filter)));
    }

    /// Succeeds once the log has committed up to `position`, or with `None` all that operators have done so far.
    /// Until then it gives the position to ask about next.
    pub fn commit(self, position: Option<u64>) -> Result<(), Option<u64>> {
        let log = &mut self.engine.store.log;
        let position = position.or((!log.owes() && !self.scans.is_forgetting(OPERATOR)).then(|| log.end()));
        let position = position.map(|position| position.min(log.end()));
        if position.is_some_and(|position| log.commit(position)) { Ok(()) } else { Err(position) }
    }

    /// Cuts the log for a backup, and lists the streams' files that belong with it. They stay until the backup ends.
    pub fn start_backup(self) -> (Manifest, Vec<FileId>) {
        (self.engine.store.log.pause_for_copy(), self.engine.store.start_copy_of_files())
    }

    pub fn end_backup(self) {
        self.engine.store.log.end_copy();
        self.engine.store.end_copy_of_files();
    }

    /// A backup needs the log itself, to pause it and to keep its segments.
    pub fn log(self) -> &'a mut Log {
        &mut self.engine.store.log
    }
}
