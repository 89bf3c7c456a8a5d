//! All of a partition's backlogs, and the messages that they share.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Bound;

use foldhash::HashMap;
use slab::Slab;

use super::backlog::{Backlog, BacklogKey, Cause, Purpose};
use super::bodies::Body;
use super::record::{Holder, Kept};
use super::resident::{Resident, keeps_transient};
use crate::catalog::DurableId;
use crate::catalog::Tally;
use crate::context::index_by;
use crate::log::{Log, Place};
use crate::message::schedule::Schedule;
use crate::message::stored::{Due, MessageId};
use crate::message::{IdMap, Message};
use crate::time::Time;

#[derive(Default)]
pub struct Backlogs {
    all: Slab<Backlog>,
    by_id: HashMap<DurableId, BacklogKey>,
    by_subject: BTreeMap<Box<[u8]>, BacklogKey>,
    subject_weight: usize,
    bodies: IdMap<Body>,
    pub(super) resident: Resident,
}

/// A message that has been given to a consumer.
pub struct Taken {
    pub id: MessageId,
    pub place: Option<Place>,
    pub len: u32,
    /// How often it has been delivered before.
    pub deliveries: u32,
}

/// The limit on queues bounds their memory, so one with a long NATS subject counts for several.
fn weight_of(subject: &[u8]) -> usize {
    1 + subject.len() / 256
}

impl Backlogs {
    /// Gives the backlog that has this key now, unless it has been deleted.
    pub fn get(&self, key: BacklogKey) -> Option<&Backlog> {
        self.all.get(key.index()).filter(|backlog| !backlog.is_deleted())
    }

    pub fn iter(&self) -> impl Iterator<Item = (BacklogKey, &Backlog)> {
        self.all.iter().map(|(index, backlog)| (BacklogKey(index as u32), backlog))
    }

    /// Sums the counts of all the backlogs that have not been deleted.
    pub fn tally(&self) -> Tally {
        self.iter().filter(|(_, it)| !it.is_deleted()).fold(Tally::default(), |sum, (_, it)| sum.plus(it.tally()))
    }

    /// Every key is below this.
    pub fn key_limit(&self) -> usize {
        self.all.capacity()
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty() && self.bodies.is_empty()
    }

    pub fn message_count(&self) -> usize {
        self.bodies.len()
    }

    #[inline]
    pub fn of_id(&self, id: DurableId) -> Option<BacklogKey> {
        self.by_id.get(&id).copied()
    }

    #[inline]
    pub fn of_subject(&self, subject: &[u8]) -> Option<BacklogKey> {
        self.by_subject.get(subject).copied()
    }

    /// An empty backlog is no stored state, so opening one needs no record.
    #[inline]
    pub fn open_id(&mut self, id: DurableId) -> BacklogKey {
        *self.by_id.entry(id).or_insert_with(|| BacklogKey(self.all.insert(Backlog::new(Purpose::Durable(id))) as u32))
    }

    #[inline]
    pub fn open_subject(&mut self, subject: &[u8]) -> BacklogKey {
        self.of_subject(subject).unwrap_or_else(|| {
            let key = BacklogKey(self.all.insert(Backlog::new(Purpose::Subject(subject.into()))) as u32);
            self.by_subject.insert(subject.into(), key);
            self.subject_weight += weight_of(subject);
            key
        })
    }

    #[inline]
    pub(super) fn open_holder(&mut self, holder: &Holder, message: Message<'_>) -> BacklogKey {
        match holder.durable {
            Some(id) => self.open_id(id),
            None => self.open_subject(message.address().as_bytes()),
        }
    }

    /// Forgets a backlog that is empty.
    pub fn close(&mut self, key: BacklogKey) {
        assert!(self[key].is_empty(), "only a record may remove messages");
        self.unlink(key);
        self.all.remove(key.index());
    }

    #[inline]
    pub fn subject_count(&self) -> usize {
        self.by_subject.len()
    }

    /// What the subjects' queues count for against their limit.
    pub fn subject_weight(&self) -> usize {
        self.subject_weight
    }

    /// Gives the queues whose subjects start with `start`, and come behind the subject `after`.
    pub fn subjects_from(&self, start: &[u8], after: &[u8]) -> impl Iterator<Item = (&[u8], BacklogKey)> {
        let first = if after < start { Bound::Included(start) } else { Bound::Excluded(after) };
        let queues = self.by_subject.range::<[u8], _>((first, Bound::Unbounded));
        queues.map(|(subject, &key)| (&subject[..], key)).take_while(move |(subject, _)| subject.starts_with(start))
    }

    /// Gives where a message is in the log, if it is there.
    #[inline]
    pub fn place(&self, id: MessageId) -> Option<Place> {
        self.bodies.get(id)?.place()
    }

    /// Gives the backlog that a record means for one of its messages. `None` stands for the queue of its subject.
    #[inline]
    pub fn holder_of(&self, durable: Option<DurableId>, id: MessageId) -> Option<BacklogKey> {
        durable.map_or_else(|| self.bodies.get(id)?.queue(), |durable| self.of_id(durable))
    }

    /// Whether the log has a message as one of this backlog's, so that what becomes of it must be logged too.
    #[inline]
    pub fn is_logged(&self, log: &Log, key: BacklogKey, id: MessageId) -> bool {
        id.is_persistent() || keeps_transient(log, self[key].durable()) && self.place(id).is_some()
    }

    /// Gives the next message in line to a consumer.
    #[inline]
    pub fn take_next(&mut self, key: BacklogKey, consumer: u32, only_transient: bool) -> Option<Taken> {
        let backlog = &mut self.all[key.index()];
        let id = backlog.next(only_transient)?;
        let body = self.bodies.get(id).expect("a waiting message has a body");
        Some(Taken { id, place: body.place(), len: body.len, deliveries: backlog.take(id, body.len, consumer)? })
    }

    /// Gives a message back to the consumer that an earlier owner has sent it to. Says whether it was waiting.
    pub fn take_as_sent(&mut self, key: BacklogKey, id: MessageId, consumer: u32, now: Time) -> bool {
        let backlog = &mut self.all[key.index()];
        let taken = self.bodies.get(id).and_then(|body| backlog.take(id, body.len, consumer));
        taken.inspect(|_| backlog.mark_sent(id, now)).is_some()
    }

    /// Takes a message out of line for good, if it is waiting.
    pub fn mark_dead(&mut self, key: BacklogKey, id: MessageId, cause: Cause) {
        if let Some(body) = self.bodies.get(id) {
            self.all[key.index()].mark_dead(id, body.len, cause);
        }
    }

    /// Takes a scheduled message that is due out of line.
    pub fn mark_due(&mut self, key: BacklogKey, id: MessageId) {
        self.mark_dead(key, id, Cause::Due);
    }

    /// Has a scheduled message that its target has refused wait again. A restart forgets that, and tries at once.
    pub fn put_off(&mut self, key: BacklogKey, id: MessageId, due: Due) {
        if let Some(body) = self.bodies.get(id) {
            self.all[key.index()].put_off(id, body.len, due);
        }
    }

    /// Applies a message's record, which may be a copy that replaces an earlier one.
    #[inline]
    pub(super) fn add(&mut self, log: &mut Log, Kept { id, holders, message, .. }: &Kept<'_>, place: Option<Place>) {
        let earlier = place.and_then(|_| self.bodies.get(*id)).copied();
        if earlier.is_none() && holders.is_empty() {
            return;
        }
        let mut body = earlier.unwrap_or(Body::new(message.payload().len() as u32));
        if let Some(place) = place {
            earlier.into_iter().for_each(|earlier| self.free(log, *id, earlier));
            log.hold(place);
            body.move_to(place);
        }
        for holder in *holders {
            let key = self.open_holder(holder, *message);
            if earlier.is_some() && self[key].contains(*id) {
                self[key].set_deliveries(*id, holder.deliveries);
            } else {
                self[key].add(*id, body.len, holder);
                body.add_holder(holder.durable.is_some(), key);
                if holder.durable == Some(DurableId::SCHEDULED) {
                    Schedule::of(*message)
                        .and_then(|it| it.id)
                        .into_iter()
                        .for_each(|it| self[key].schedule_as(*id, it));
                }
            }
        }
        self.bodies.insert(*id, body);
    }

    #[inline]
    pub(super) fn remove(&mut self, log: &mut Log, key: BacklogKey, id: MessageId) {
        if self.all[key.index()].remove(id, || self.bodies.get(id).map(|body| body.len))
            && let Some(body) = self.bodies.remove_if(id, Body::remove_holder)
        {
            self.free(log, id, body);
        }
    }

    #[inline]
    fn free(&mut self, log: &mut Log, id: MessageId, body: Body) {
        match body.place() {
            Some(place) => log.let_go(place),
            None => self.resident.remove(id),
        }
    }

    /// Makes a backlog one that nothing can find.
    pub(super) fn unlink(&mut self, key: BacklogKey) {
        match mem::replace(&mut self[key].purpose, Purpose::Deleted) {
            Purpose::Subject(subject) => {
                self.subject_weight -= weight_of(&subject);
                self.by_subject.remove(&subject);
            }
            Purpose::Durable(id) => _ = self.by_id.remove(&id),
            Purpose::Deleted => {}
        }
    }
}

index_by!(Backlogs, BacklogKey => Backlog, |backlogs, key| backlogs.all[key.index()]);
