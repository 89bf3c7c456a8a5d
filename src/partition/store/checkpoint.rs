//! A checkpoint writes all stored state anew, apart from messages and last values, so that older records can go.
//!
//! It may be tens of megabytes, so it is made a record at a time while the state goes on changing. That is safe
//! because each record only adds what is true when it is written, and each change meanwhile has a record of its own.

use std::ops::Bound::{Excluded, Unbounded};
use std::ops::{Bound, Range};
use std::vec;

use super::changes::{SMALL_RECORD, Store};
use super::keys::{Keys, Sighting};
use super::producers::Producer;
use super::record::Record;
use super::streams::CheckpointAt;
use crate::catalog::{Change, DurableId};
use crate::log::BLOCK;
use crate::message::ClientId;
use crate::time::Reading;

const KEYS_IN_A_RECORD: usize = 1024;

/// Says what comes next.
#[derive(Default)]
pub enum Checkpoint {
    #[default]
    Counters,
    Clock,
    Untold,
    /// It has the last change that was given.
    Catalog(Option<Change>),
    Missed(Bound<DurableId>),
    Producers(vec::IntoIter<ClientId>),
    Keys(Range<usize>),
    StreamKeys(Range<usize>),
    Streams(CheckpointAt),
}

fn some_keys(keys: &Keys, numbers: &mut Range<usize>) -> Option<Vec<Sighting>> {
    Some(Vec::from_iter(numbers.filter_map(|it| keys.get(it)).take(KEYS_IN_A_RECORD))).filter(|it| !it.is_empty())
}

impl Checkpoint {
    /// The most bytes that a whole checkpoint takes, with room for padding.
    pub fn size(store: &Store) -> usize {
        let size =
            store.catalog.size() + store.producers.size() + store.keys.size() + SMALL_RECORD * store.missed.len();
        let size = size + store.stream_keys.size() + store.streams.size() + size_of_val(&*store.untold.0);
        BLOCK + size + size / 4
    }

    pub fn next_record(&mut self, store: &Store) -> Option<Record<'static>> {
        loop {
            match self {
                Self::Counters => {
                    *self = Self::Clock;
                    return Some(Record::Counters { carry: store.ids.carry, last_durable: store.catalog.last_id() });
                }
                Self::Clock => {
                    *self = Self::Untold;
                    if store.clock != Reading::default() {
                        return Some(Record::Clock(store.clock));
                    }
                }
                Self::Untold => {
                    *self = Self::Catalog(None);
                    if !store.untold.is_empty() {
                        return Some(Record::Untold(store.untold.clone()));
                    }
                }
                Self::Catalog(last) => match store.catalog.changes_after(last.as_ref()).next() {
                    Some(change) => return Some(Record::Catalog(last.insert(change).clone())),
                    None => *self = Self::Missed(Unbounded),
                },
                Self::Missed(first) => match store.missed.range((*first, Unbounded)).next() {
                    Some((&id, &count)) => {
                        *first = Excluded(id);
                        return Some(Record::Missed(id, count));
                    }
                    None => *self = Self::Producers(store.producers.by_age().into_iter()),
                },
                Self::Producers(ids) => match ids.find_map(|id| Some((id, store.producers.get(id)?))) {
                    Some((producer, &Producer { floor, ref runs, .. })) => {
                        return Some(Record::Outcomes { producer, floor, runs: runs.clone().into() });
                    }
                    None => *self = Self::Keys(store.keys.numbers()),
                },
                Self::Keys(numbers) => match some_keys(&store.keys, numbers) {
                    Some(keys) => return Some(Record::Keys(keys)),
                    None => *self = Self::StreamKeys(store.stream_keys.numbers()),
                },
                Self::StreamKeys(numbers) => match some_keys(&store.stream_keys, numbers) {
                    Some(keys) => return Some(Record::StreamKeys(keys)),
                    None => *self = Self::Streams(CheckpointAt::default()),
                },
                Self::Streams(at) => {
                    return store.streams.next_in_checkpoint(at).map(|(id, it)| Record::Stream(id, it));
                }
            }
        }
    }
}
