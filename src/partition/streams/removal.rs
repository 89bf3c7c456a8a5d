//! Removes messages from a stream, and keeps its consumers in step. Which messages go is left to `retention`.

use super::call::{StreamCall, stored};
use crate::catalog::stream::AckPolicy;
use crate::context::budget::STEP;
use crate::partition::store::streams::{Cursor, FileId, StoredStream, StreamRecord};

/// Says whether the consumers that have not had a message are told that they missed it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Why {
    /// The stream's limits have trimmed it away.
    Trimmed,
    /// A client has replaced, consumed or deleted it.
    Requested,
}

/// Gives how many messages one call of [`remove`] should take, which is fewer if it must tell many consumers.
pub fn step_size(on: &StreamCall<'_, '_>) -> usize {
    (4 * STEP / (4 + on.stream.consumers.len())).max(1)
}

/// Removes messages that are all in the stream, in rising order. Their entries must be in memory.
pub fn remove(on: &mut StreamCall<'_, '_>, sequences: &[u64], why: Why) {
    let Some(&first) = sequences.first() else { return };
    let (StoredStream { messages, consumers, .. }, mut settled) = (stored(on.store, on.id()), Vec::new());
    on.env.cx.budget.spend_on_stored(sequences.len() * (2 + consumers.len() / 2));
    for ((&number, consumer), stored) in on.stream.consumers.iter_mut().zip(consumers.values()) {
        let (had, ahead) = sequences.split_at(sequences.partition_point(|&it| it <= stored.cursor.stream_sequence));
        let unacked = Vec::from_iter(had.iter().copied().filter(|&it| stored.still_needs(it)));
        consumer.give_up_passed(stored, &unacked, why == Why::Trimmed);
        settled.extend((!unacked.is_empty()).then_some((number, unacked)));
        for &sequence in ahead {
            let entry =
                messages.entry(sequence).ok().flatten().expect("a message's entry is read before it is removed");
            if consumer.give_up(stored, messages, sequence, entry) {
                consumer.trimmed += u64::from(why == Why::Trimmed);
            }
        }
    }
    if messages.is_filed(first) {
        on.shared.filing.review_soon(on.env.cx.now);
    }
    on.commit(StreamRecord::Removed(sequences.into()));
    settle(on, settled, why);
}

/// Removes all the messages of a file, without reading it.
///
/// A consumer with filters may be told that it missed more than it did, since counting for it must not hold up the turn.
pub fn remove_file(on: &mut StreamCall<'_, '_>, id: FileId, why: Why) {
    let (StoredStream { messages, consumers, .. }, mut settled) = (stored(on.store, on.id()), Vec::new());
    let (file, budget) = (messages.files().get(id).expect("the file is in the stream"), &mut on.env.cx.budget);
    budget.spend_on_stored(64 + file.summary().map_or(0, |summary| summary.subjects.len()) / 4);
    for ((&number, consumer), stored) in on.stream.consumers.iter_mut().zip(consumers.values()) {
        let unacked = stored.still_needed(id.first, file.last());
        budget.spend_on_stored(1 + 2 * unacked.len());
        consumer.give_up_passed(stored, &unacked, why == Why::Trimmed);
        settled.extend((!unacked.is_empty()).then_some((number, unacked)));
        let ahead = file.count_from(consumer.search_from.max(stored.cursor.stream_sequence + 1));
        if ahead > 0 {
            let filters = stored.definition.config.filters();
            let may_count = why == Why::Trimmed && !budget.is_spent();
            let wanted = may_count.then(|| messages.count_in_file(file, filters, budget)).flatten().unwrap_or(ahead);
            consumer.trimmed += if why == Why::Trimmed { wanted.min(ahead) } else { 0 };
            consumer.give_up_all(stored, id.first..=file.last());
        }
    }
    on.commit(StreamRecord::FileRemoved(id.first));
    settle(on, settled, why);
}

/// Ends each consumer's wait for its unacknowledged and held messages that have been removed.
fn settle(on: &mut StreamCall<'_, '_>, settled: Vec<(u64, Vec<u64>)>, why: Why) {
    for (consumer, unacked) in settled {
        let stored = on.stored_consumer(consumer);
        if why == Why::Trimmed && stored.definition.config.ack_policy == AckPolicy::All {
            let trimmed_unacked = stored.cursor.trimmed_unacked + unacked.len() as u64;
            let cursor = Cursor { trimmed_unacked, ..stored.cursor };
            on.commit_for(consumer, StreamRecord::Delivered(consumer, cursor, [][..].into()));
        }
        unacked
            .chunks(4 * STEP)
            .for_each(|some| on.commit_for(consumer, StreamRecord::Acknowledged(consumer, some.into())));
        on.wake(Some(consumer));
    }
}
