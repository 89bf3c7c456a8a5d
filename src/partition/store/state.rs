//! The stored state of a partition, and the one function that changes it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::backlog::BacklogKey;
use super::backlogs::Backlogs;
use super::id::Ids;
use super::keys::{Keys, Sighting};
use super::last_values::LastValues;
use super::producers::{Producers, Run};
use super::record::{Record, Unreported, name_of};
use super::streams::{StoredStreams, StreamRecord};
use crate::catalog::{Catalog, Change, Concerns, DurableId};
use crate::log::{Log, Place};
use crate::message::stored::{Due, MessageId};
use crate::time::Reading;
use crate::time::Time;

pub struct State {
    pub backlogs: Backlogs,
    pub last_values: LastValues,
    pub streams: StoredStreams,
    /// Only the controller's shard has entries here. They are the stored ones, for its checkpoints.
    pub(super) catalog: Catalog,
    /// What the catalog's last change is about, while some home of a cluster may not have applied it.
    pub(super) untold: Concerns,
    pub(super) ids: Ids,
    pub(super) producers: Producers,
    pub(super) keys: Keys,
    /// They are apart from the others, so that a busy stream cannot push those out.
    pub(super) stream_keys: Keys,
    /// How many transient messages each durable or shovel has had no room for, since a subscriber was last told.
    pub(super) missed: BTreeMap<DurableId, u64>,
    /// The counts that the last clean stop has handed over.
    pub(super) unreported: Vec<Unreported>,
    /// The latest reading of the clocks in this log.
    pub(super) clock: Reading,
    /// Where the last complete checkpoint starts, or 0. All but messages and last values can be recovered from there on.
    pub(super) checkpoint: u64,
    pub(super) boot: u32,
}

impl State {
    pub(super) fn new(shard: u8, boot: u32, id_window: Duration) -> Self {
        let (backlogs, streams, catalog, producers, missed, unreported, clock, checkpoint) = Default::default();
        let (last_values, ids, keys) = (LastValues::new(usize::MAX), Ids::new(shard, boot, 0), Keys::new(id_window));
        let stream_keys = Keys::new(Duration::ZERO);
        Self {
            backlogs,
            last_values,
            streams,
            catalog,
            untold: Concerns::default(),
            ids,
            producers,
            keys,
            stream_keys,
            missed,
            unreported,
            clock,
            checkpoint,
            boot,
        }
    }

    /// Carries out a record, both live and in recovery. It reads no clock, so a replay gives the same result.
    ///
    /// `place` is where the record is in the log, if it is there. A record may be about a message that is gone, or
    /// whose own record has been reclaimed and comes later as a copy.
    #[inline]
    pub(super) fn apply(&mut self, log: &mut Log, record: &Record<'_>, place: Option<Place>) {
        match record {
            Record::Message(kept) => {
                // A cancellation has no holders, and counts the message that it removes.
                let backlogs = (kept.holders.len() as u32).max(kept.replaces.is_some().into());
                if let Some(claim) = &kept.claim {
                    self.producers.merge(claim.producer, claim.floor, [Run::of(claim, Ok(backlogs))]);
                }
                if let Some((key, at)) = kept.key {
                    self.keys.note(Sighting { key, at, outcome: backlogs.into() }, at);
                }
                self.backlogs.add(log, kept, place);
                if let Some(id) = kept.replaces {
                    self.for_each_held(Some(DurableId::SCHEDULED), &[id], |all, key, id| all.remove(log, key, id));
                }
            }
            Record::Removed(durable, ids) => self.for_each_held(*durable, ids, |all, key, id| all.remove(log, key, id)),
            Record::Counted(durable, count, ids) => {
                self.for_each_held(*durable, ids, |all, key, id| all[key].set_deliveries(id, *count));
            }
            other => self.apply_other(log, other, place),
        }
    }

    #[inline(never)]
    fn apply_other(&mut self, log: &mut Log, record: &Record<'_>, place: Option<Place>) {
        match record {
            Record::Message(_) | Record::Removed(..) | Record::Counted(..) => unreachable!("`apply` has done it"),
            Record::Delayed(durable, until, ids) => {
                self.for_each_held(*durable, ids, |all, key, id| all[key].delay(id, Due::After(*until)));
            }
            Record::Outcomes { producer, floor, runs } => self.producers.merge(*producer, *floor, runs.iter().copied()),
            Record::Keys(sightings) => sightings.iter().for_each(|&sighting| self.keys.note(sighting, sighting.at)),
            Record::StreamKeys(sightings) => sightings.iter().for_each(|&it| self.stream_keys.note(it, Time(0))),
            Record::Stream(id, record) => {
                if let StreamRecord::Appended(new) = record {
                    new.claim.iter().for_each(|it| self.producers.merge(it.producer, it.floor, [Run::of(it, Ok(1))]));
                    if let Some((key, at)) = new.key {
                        self.stream_keys.note(Sighting { key, at, outcome: new.sequence }, Time(0));
                    }
                }
                self.streams.apply(log, *id, record, place);
            }
            Record::Counters { carry, last_durable } => {
                self.ids.carry = self.ids.carry.max(*carry);
                self.catalog.use_ids_through(*last_durable);
            }
            // Subscribers see the value only once it is committed and forwarded, or has been recovered.
            Record::LastValue { message, .. } => {
                let place = place.expect("a last value is applied where it is logged");
                log.hold(place);
                let old = self.last_values.saved.insert(name_of(message.address()), place);
                old.into_iter().for_each(|old| log.let_go(old));
            }
            Record::Forgotten(names) => {
                names.iter().filter_map(|name| self.last_values.remove(name)).for_each(|place| log.let_go(place));
            }
            Record::Catalog(change) => {
                self.catalog.apply(change);
                if let Change::Deleted(id) = change {
                    self.missed.remove(id);
                    self.backlogs.of_id(*id).into_iter().for_each(|key| self.backlogs.unlink(key));
                }
            }
            Record::Untold(concerns) => self.untold = concerns.clone(),
            Record::Checkpointed(start) => self.checkpoint = *start,
            Record::Missed(id, 0) => _ = self.missed.remove(id),
            Record::Missed(id, count) => _ = self.missed.insert(*id, *count),
            Record::Clock(reading) if reading.time >= self.clock.time => self.clock = *reading,
            Record::Clock(_) => {}
            Record::Unreported(it) => {
                if self.unreported.last().is_some_and(|last| last.boot != it.boot) {
                    self.unreported.clear();
                }
                self.unreported.push(it.clone());
            }
        }
    }

    #[inline]
    fn for_each_held(
        &mut self,
        durable: Option<DurableId>,
        ids: &[MessageId],
        mut change: impl FnMut(&mut Backlogs, BacklogKey, MessageId),
    ) {
        let named = durable.map(|id| self.backlogs.of_id(id));
        for &id in ids {
            if let Some(key) = named.unwrap_or_else(|| self.backlogs.holder_of(None, id)) {
                change(&mut self.backlogs, key, id);
            }
        }
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn untold(&self) -> &Concerns {
        &self.untold
    }

    pub fn boot(&self) -> u32 {
        self.boot
    }

    pub fn clock(&self) -> Reading {
        self.clock
    }

    pub fn unreported(&self) -> &[Unreported] {
        &self.unreported
    }

    /// Says how many messages a durable or a shovel has missed that no subscriber has been told of.
    #[inline]
    pub fn missed(&self, id: Option<DurableId>) -> u64 {
        id.and_then(|id| self.missed.get(&id).copied()).unwrap_or(0)
    }

    /// Every message that has been stored so far has this ID or a lower one.
    pub fn newest_id(&self) -> MessageId {
        self.ids.newest()
    }
}
