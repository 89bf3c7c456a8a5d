//! Carries what is only in memory of streams' consumers from a partition's owner to its successor.

use std::iter::successors;
use std::time::Duration;

use super::call::{StreamCall, stored};
use super::consumer::{Consumer, Pin};
use super::consumers;
use super::owner::Streams;
use super::receiver::Receiver;
use crate::catalog::stream::StreamId;
use crate::mesh::handover::{CarriedPull, CarriedStreamConsumer};
use crate::mesh::stream::{Pull, Watch};
use crate::partition::env::Env;
use crate::partition::phase::Phase;
use crate::partition::store::streams::{StoredConsumer, StreamRecord};
use crate::partition::store::{Cause, Record, Store};
use crate::time::Time;

impl Streams {
    pub fn has_open_batch(&self) -> bool {
        self.shared.batch_bytes > 0
    }

    pub fn start_moving(&mut self) {
        self.phase = Phase::Moving;
    }

    pub fn end_moving(&mut self) {
        self.phase = Phase::Moved;
    }

    /// Gives the consumers of which the log does not say all.
    pub fn carry(&self, store: &Store, now: Time) -> Vec<CarriedStreamConsumer> {
        let all = self.all.iter().flat_map(|(&stream, live)| {
            let stored = &stored(store, stream).consumers;
            live.consumers.iter().map(move |(&id, consumer)| carry((stream, id), &stored[&id], consumer, now))
        });
        let has_news = |it: &CarriedStreamConsumer| {
            it.records.len() + it.due.len() + it.given_up.len() + it.pulls.len() > 0 || it.pin.is_some()
        };
        all.filter(has_news).collect()
    }

    pub fn resume(&mut self, store: &mut Store, env: &mut Env<'_>, carried: CarriedStreamConsumer) {
        let Some(on) = &mut self.call(store, env, carried.stream) else { return };
        open_unlogged(on, &carried);
        if on.stored().consumers.get(&carried.id).is_some_and(|it| it.definition.created == carried.created) {
            resume(on, carried);
        }
    }
}

fn carry((stream, id): (StreamId, u64), stored: &StoredConsumer, live: &Consumer, now: Time) -> CarriedStreamConsumer {
    let left = |at: Time| Duration::from_millis(at.0.saturating_sub(now.0));
    let pull = |it: &Receiver| CarriedPull {
        inbox: it.inbox.clone(),
        user: it.user.clone(),
        pull: Pull { expires: it.expires_at.map(left), ..it.pull.clone() },
        has_had_any: it.has_had_any,
    };
    // A push consumer's receiver follows from its settings.
    let pulls = live.receivers.iter().filter(|_| stored.definition.config.deliver_subject.is_none());
    let letters = &live.dead_letters;
    let given_up = letters.waiting.iter().chain(letters.under_way.iter().map(|(sequence, it)| (sequence, &it.0)));
    CarriedStreamConsumer {
        stream,
        id,
        created: stored.definition.created,
        records: if stored.is_logged() { Vec::new() } else { records_of((stream, id), stored) },
        due: live.due_times().map(|(sequence, due)| (sequence, due.map(left).unwrap_or_default())).collect(),
        given_up: given_up.map(|(&sequence, &cause)| (sequence, cause == Cause::Rejected)).collect(),
        pulls: pulls.map(pull).collect(),
        pin: live.pin.as_ref().map(|pin| (pin.id.clone(), pin.since, left(pin.ends_at))),
    }
}

fn records_of((stream, id): (StreamId, u64), stored: &StoredConsumer) -> Vec<Vec<u8>> {
    let unacked = Vec::from_iter(stored.unacked.iter_from(0).map(|(sequence, &it)| (sequence, it)));
    let encode = |record| {
        let mut bytes = Vec::new();
        let end = Record::Stream(stream, record).encode(&mut bytes);
        bytes.extend_from_slice(end);
        bytes
    };
    let keys = successors(stored.keys_record(id, 0), |it| stored.keys_record(id, it.1));
    let delays = successors(stored.delays_record(id, 0), |it| stored.delays_record(id, it.1));
    [stored.record(id, stored.definition.clone()), StreamRecord::Delivered(id, stored.cursor, unacked.into())]
        .into_iter()
        .chain(keys.chain(delays).map(|it| it.0))
        .map(encode)
        .collect()
}

/// Makes a consumer that is only in memory, unless it has come so late that another has its number or its name.
fn open_unlogged(on: &mut StreamCall<'_, '_>, CarriedStreamConsumer { id, records, .. }: &CarriedStreamConsumer) {
    if records.is_empty() || on.stream.consumers.contains_key(id) {
        return;
    }
    for bytes in records {
        let mut holders = Vec::new();
        let record = Record::decode(bytes, &mut holders).expect("the previous owner has encoded the record");
        if let Record::Stream(_, StreamRecord::Consumer { definition, .. }) = &record
            && on.stream.consumer_names.contains_key(&definition.config.name)
        {
            return;
        }
        on.store.apply_unlogged(&record);
    }
    consumers::open(on, *id);
}

fn resume(
    on: &mut StreamCall<'_, '_>,
    CarriedStreamConsumer { id, due, given_up, pulls, pin, .. }: CarriedStreamConsumer,
) {
    let now = on.env.cx.now;
    for (sequence, left) in due {
        if on.stored_consumer(id).unacked.contains(sequence) {
            on.consumer(id).set_due(sequence, now, now + left);
        }
    }
    for (sequence, is_rejected) in given_up {
        let (consumer, cause) = (on.consumer(id), if is_rejected { Cause::Rejected } else { Cause::MaxDeliveries });
        consumer.forget(sequence);
        consumer.dead_letters.waiting.insert(sequence, cause);
    }
    for CarriedPull { inbox, user, pull, has_had_any } in pulls {
        let mut receiver = Receiver::new(on.next_recipient(id), inbox, user, pull, now);
        receiver.has_had_any = has_had_any;
        receiver.watch(on.env.cx, Watch::Any);
        on.consumer(id).receivers.push_back(receiver);
    }
    on.consumer(id).pin = pin.map(|(id, since, left)| Pin { id, since, ends_at: now + left });
    on.wake(Some(id));
}
