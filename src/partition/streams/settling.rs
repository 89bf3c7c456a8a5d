//! Ends a consumer's wait for messages that it has delivered, once they are acknowledged or given up.

use super::call::StreamCall;
use super::removal::{self, Why};
use super::retention;
use crate::partition::store::Cause;
use crate::partition::store::streams::StreamRecord;

/// Ends a consumer's wait for a message that it has given up, once that needs no letter or has one.
pub fn finish_given_up(on: &mut StreamCall<'_, '_>, id: u64, sequence: u64, cause: Cause) {
    match cause {
        _ if !on.stored_consumer(id).unacked.contains(sequence) => {}
        Cause::Rejected => finish(on, id, vec![sequence]),
        _ => settle(on, id, &[sequence]),
    }
}

/// Ends a consumer's wait for these messages, which are in rising order, and removes those that nobody else needs.
pub fn finish(on: &mut StreamCall<'_, '_>, id: u64, mut done: Vec<u64>) {
    // The removal is logged first, or a crash between the two would leave a message that nobody ever gets.
    let consumed = retention::consumed(on, id, &done);
    removal::remove(on, &consumed, Why::Requested);
    done.retain(|it| consumed.binary_search(it).is_err());
    settle(on, id, &done);
}

/// Ends a consumer's wait for these messages, which are in rising order.
pub fn settle(on: &mut StreamCall<'_, '_>, id: u64, sequences: &[u64]) {
    if !sequences.is_empty() {
        let consumer = on.consumer(id);
        sequences.iter().for_each(|&sequence| _ = consumer.forget(sequence));
        on.env.cx.budget.spend_on_stored(sequences.len());
        on.commit_for(id, StreamRecord::Acknowledged(id, sequences.into()));
    }
    on.wake(Some(id));
}
