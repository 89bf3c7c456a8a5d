//! Has a consumer's messages wait before they come again, for as long as their receiver or their subject's policy says.
//!
//! The end of each wait is stored, so it outlasts a restart, and is not taken for another failure of the same delivery.

use std::time::Duration;

use super::call::{StreamCall, stored};
use super::stream::Pause;
use crate::catalog::stream::AckPolicy;
use crate::partition::store::streams::StreamRecord;
use crate::time::Time;

/// How soon a message is looked at again if its entry must first be read from a file.
pub const READ_RETRY: Duration = Duration::from_millis(5);

/// Has a message whose delivery has failed wait, if the `retry_delays` of its subject's policy call for that. Gives the
/// end of a wait that is new, which is to be stored.
///
/// With the ack policy `all` it does not wait, since a later message's acknowledgement would cover it meanwhile.
pub fn by_policy(on: &mut StreamCall<'_, '_>, id: u64, sequence: u64, deliveries: u32) -> Option<Time> {
    let (consumer, now) = (on.stored_consumer(id), on.env.cx.now);
    let (config, known) = (&consumer.definition.config, consumer.delays.get(sequence).copied());
    let is_for_policy = config.ack_policy == AckPolicy::Explicit && config.backoff.is_empty();
    if !is_for_policy || !on.env.catalog.policies().delays_any() || known.is_some_and(|until| until <= now) {
        return None;
    }
    let entry = on.entry(sequence);
    if matches!(entry, Err(Pause::Disk)) {
        on.consumer(id).set_due(sequence, now, now + READ_RETRY);
    }
    let subject = stored(on.store, on.id()).messages.subject_of(entry.ok()??);
    let delay = on.env.catalog.policies_mut().rules_for_queue(subject).retry_delay(deliveries);
    // A late NAK from a receiver that has timed out neither ends the wait nor starts it anew.
    let until = known.unwrap_or(now + delay.filter(|it| !it.is_zero())?);
    on.consumer(id).set_due(sequence, now, until);
    known.is_none().then_some(until)
}

/// Stores until when these unacknowledged messages wait.
pub fn store(on: &mut StreamCall<'_, '_>, id: u64, mut delays: Vec<(u64, Time)>) {
    // On a full disk records wait in memory, which repeated NAKs of one delivery must not fill.
    delays.retain(|it| !on.store.log.owes() || !on.stored_consumer(id).delays.contains(it.0));
    if !delays.is_empty() {
        on.commit_for(id, StreamRecord::Delayed(id, delays.into()));
    }
}
