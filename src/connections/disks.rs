//! What a shard's publishers know of the owners' disks, and which of them wait for those.

use std::mem;

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::connection::{Slot, Wait};
use super::encoder::Notice;
use super::table::Table;
use crate::mesh::{Backpressure, HoldBack};
use crate::message::ConnectionId;
use crate::placement::ShardId;

pub struct Disks {
    /// What each owner's disk is like, and the worst of that.
    all: Vec<Backpressure>,
    worst: Backpressure,
    held_back: IndexSet<ConnectionId, RandomState>,
    /// The connections that have been told that they are blocked.
    blocked: IndexSet<ConnectionId, RandomState>,
    /// In a cluster, the connections whose messages an owner has parked. No flush covers those messages.
    pub(super) parked: Vec<(ShardId, ConnectionId)>,
}

impl Disks {
    pub(super) fn new(owners: usize) -> Self {
        let (worst, held_back, blocked, parked) = Default::default();
        Self { all: vec![Backpressure::default(); owners], worst, held_back, blocked, parked }
    }

    /// Whether any owner's disk is behind or full.
    #[inline(always)]
    pub fn has_backpressure(&self) -> bool {
        self.worst != Backpressure::default()
    }

    pub fn is_full(&self) -> bool {
        self.worst.is_disk_full
    }

    /// Succeeds unless `owner` holds back publishes of this kind. A blocking publisher is told if that disk is full.
    pub fn admit(&mut self, table: &mut Table, slot: Slot, owner: ShardId, kind: HoldBack) -> Result<(), Wait> {
        if kind == HoldBack::Blocking {
            self.tell_if_full(table, slot, owner);
        }
        if self.all[owner.index()].holds_back < kind {
            return Ok(());
        }
        self.held_back.insert(table[slot].id);
        Err(table.wait(slot))
    }

    /// Tells a connection that it is blocked, if `owner`'s disk is full. It is unblocked once no disk is.
    pub(super) fn tell_if_full(&mut self, table: &mut Table, slot: Slot, owner: ShardId) {
        if self.all[owner.index()].is_disk_full && self.blocked.insert(table[slot].id) {
            table.notify(slot, Notice::Blocked(true));
        }
    }

    pub(super) fn set(&mut self, table: &mut Table, owner: ShardId, state: Backpressure) {
        self.all[owner.index()] = state;
        self.worst = Backpressure {
            is_disk_full: self.all.iter().any(|disk| disk.is_disk_full),
            holds_back: self.all.iter().map(|disk| disk.holds_back).max().unwrap_or_default(),
        };
        for id in if self.worst.is_disk_full { IndexSet::default() } else { mem::take(&mut self.blocked) } {
            table.find(id).into_iter().for_each(|slot| table.notify(slot, Notice::Blocked(false)));
        }
        for id in mem::take(&mut self.held_back) {
            table.find(id).into_iter().for_each(|slot| table.wake(slot));
        }
    }

    /// Takes the connections whose messages one owner has parked.
    pub(super) fn take_parked(&mut self, table: &Table, owner: ShardId) -> Vec<Slot> {
        self.parked.extract_if(.., |(shard, _)| *shard == owner).filter_map(|(_, id)| table.find(id)).collect()
    }

    /// Forgets the disk of a partition that is lost or has moved. The messages that were still parked there are gone.
    pub(super) fn forget(&mut self, table: &mut Table, owner: ShardId) {
        self.take_parked(table, owner).into_iter().for_each(|slot| table.cut_off(slot));
        self.set(table, owner, Backpressure::default());
    }
}
