//! What an operator can see of a partition, and do to it. Each call does only a small part of a long job.

use std::sync::Arc;

use super::env::Env;
use super::owner::Partition;
use super::stats::{self, BacklogId, BacklogRow, PeekedMessage};
use super::store::{BacklogKey, Purpose};
use crate::address::Filter;
use crate::context::budget::STEP;
use crate::context::{Context, PART, Part};
use crate::log::Log;
use crate::message::ConnectionId;
use crate::message::stored::{LastValue, MessageId};

/// An operator's deletions of last values go under an ID that no connection has.
const OPERATOR: ConnectionId = ConnectionId(0);

/// The sums over a partition's backlogs, and how its disk is doing.
#[derive(Clone, Debug, Default)]
pub struct Totals {
    pub waiting: u64,
    pub waiting_bytes: u64,
    pub unacknowledged: u64,
    /// The bytes of the messages that wait for the disk.
    pub uncommitted_bytes: usize,
    pub is_disk_behind: bool,
}

impl Partition {
    pub fn totals(&self) -> Totals {
        let mut totals = Totals {
            uncommitted_bytes: self.intake.bytes(),
            is_disk_behind: self.intake.is_behind(),
            ..Totals::default()
        };
        for (_, backlog) in self.store().backlogs.iter().filter(|(_, it)| *it.purpose() != Purpose::Deleted) {
            totals.waiting += backlog.waiting();
            totals.waiting_bytes += backlog.waiting_bytes();
            totals.unacknowledged += backlog.unacked().len() as u64;
        }
        totals
    }

    /// With `only_busy`, it lists just the backlogs that have messages or have missed some.
    pub fn list_backlogs(&mut self, env: &mut Env<'_>, from: usize, only_busy: bool) -> Part<BacklogRow> {
        let (limit, store) = (self.store().backlogs.key_limit(), self.store());
        let is_listed = |&key: &BacklogKey| {
            store.backlogs.get(key).is_some_and(|it| !only_busy || !it.is_empty() || store.missed(it.durable()) > 0)
        };
        let keys =
            Vec::from_iter((from..limit.min(from + PART)).map(|index| BacklogKey(index as u32)).filter(is_listed));
        Part { rows: self.rows_of(env, keys), next: (from + PART < limit).then_some(from + PART) }
    }

    /// Gives this partition's share of a backlog, and of its shovel.
    pub fn find_backlog(&mut self, env: &mut Env<'_>, id: &BacklogId) -> Vec<BacklogRow> {
        let queue = if let BacklogId::Numbered(id) = id { id.queue().filter(|queue| queue == id) } else { None };
        let shovel = queue.and_then(|queue| self.store().backlogs.of_id(queue.shovel()));
        self.rows_of(env, id.key_in(self.store()).into_iter().chain(shovel).collect())
    }

    fn rows_of(&mut self, env: &mut Env<'_>, keys: Vec<BacklogKey>) -> Vec<BacklogRow> {
        keys.into_iter().filter_map(|key| stats::row_of(&self.engine, env.routing, env.cx.now, key)).collect()
    }

    /// Gives up to `most` waiting messages, oldest first, from the ID `from` on.
    pub fn peek(&mut self, backlog: &BacklogId, from: MessageId, most: usize) -> Part<PeekedMessage, MessageId> {
        let store = &mut self.engine.store;
        backlog.key_in(store).map_or(Part { rows: Vec::new(), next: None }, |key| stats::peek(store, key, from, most))
    }

    /// Removes some of the waiting messages up to `last`, and says how many. Call it until there are none.
    pub fn purge_some(&mut self, cx: &mut Context, backlog: &BacklogId, last: MessageId) -> usize {
        let ids = backlog
            .key_in(self.store())
            .map(|key| Vec::from_iter(self.store().backlogs[key].waiting_through(last).take(STEP)));
        self.remove_waiting(cx, backlog, &ids.unwrap_or_default())
    }

    /// Removes those of the messages that are waiting, and says how many.
    pub fn remove_waiting(&mut self, cx: &mut Context, backlog: &BacklogId, ids: &[MessageId]) -> usize {
        let Some(key) = backlog.key_in(self.store()) else { return 0 };
        let ids = Vec::from_iter(ids.iter().copied().filter(|&id| self.store().backlogs[key].is_waiting(id)));
        self.engine.remove(cx, key, &ids);
        ids.len()
    }

    /// Gives up to `most` of the last values that match, in order, from behind the address whose bytes are `after`.
    pub fn list_last_values(
        &self,
        env: &Env<'_>,
        filter: &Filter,
        after: &[u8],
        most: usize,
    ) -> Part<LastValue, Box<[u8]>> {
        let mut rows = Vec::new();
        for (seen, entry) in (1..).zip(self.store().last_values.near(filter, after)) {
            let address = entry.value.message.view().address();
            let is_shown =
                filter.matches(address) && entry.value.is_current(env.cx.now) && !env.routing.is_private(address);
            rows.extend(is_shown.then(|| entry.value.clone()));
            if rows.len() == most || seen == 4 * PART {
                return Part { rows, next: Some(address.as_bytes().into()) };
            }
        }
        Part { rows, next: None }
    }

    pub fn forget_last_values(&mut self, env: &mut Env<'_>, filter: Filter) {
        self.scans.forget(&mut self.engine, env, OPERATOR, Arc::new(filter));
    }

    /// Succeeds once the log has committed up to `position`, or with `None` all that operators have done so far.
    /// Until then it gives the position to ask about next.
    pub fn commit(&mut self, position: Option<u64>) -> Result<(), Option<u64>> {
        let log = &mut self.engine.store.log;
        let position = position.or((!log.owes() && !self.scans.is_forgetting(OPERATOR)).then(|| log.end()));
        if position.is_some_and(|position| log.commit(position)) { Ok(()) } else { Err(position) }
    }

    /// A backup needs the log itself, to pause it and to keep its segments.
    pub fn log(&mut self) -> &mut Log {
        &mut self.engine.store.log
    }
}
