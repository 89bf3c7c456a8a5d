//! Sends a message that a consumer gives up to the `dead_letter` of its subject's policy, as a backlog would.
//!
//! The message stays unacknowledged until its letter has been synced, so a crash between the two loses nothing.

use std::sync::Arc;

use super::call::{StreamCall, stored};
use super::settling::finish_given_up;
use super::stream::Pause;
use crate::address::Subject;
use crate::mesh::{AckMode, DeadLetter, LetterSource, Sequence};
use crate::message::stored::{DedupeKey, MessageId, Refusal};
use crate::message::{ConnectionId, Message, MessageRef};
use crate::partition::dead_letter::RETRY_AFTER;
use crate::partition::letter::{Holder, dead_letter};
use crate::partition::store::Cause;
use crate::partition::store::streams::Entry;

/// A consumer sends no more letters while this many of their bytes have no answer.
const MAX_BYTES_UNDER_WAY: usize = 64 * 1024;

fn target_of(on: &mut StreamCall<'_, '_>, entry: Entry) -> Option<Arc<str>> {
    let subject = stored(on.store, on.id()).messages.subject_of(entry);
    on.env.catalog.policies_mut().rules_for_queue(subject).dead_letter
}

/// Takes over a message that a consumer has given up, unless it is known to need no letter. Says whether it did.
pub fn take(on: &mut StreamCall<'_, '_>, id: u64, sequence: u64, cause: Cause) -> bool {
    let may_need_one = !on.env.catalog.policies().is_empty()
        && on.stored().messages.entry(sequence).map_or(true, |entry| entry.and_then(|it| target_of(on, it)).is_some());
    if may_need_one {
        on.consumer(id).forget(sequence);
        on.consumer(id).dead_letters.waiting.insert(sequence, cause);
    }
    may_need_one
}

/// Sends a turn's share of a consumer's letters.
pub fn send(on: &mut StreamCall<'_, '_>, id: u64) {
    let now = on.env.cx.now;
    on.consumer(id).dead_letters.retry_at.take_if(|at| *at <= now);
    while let letters = &on.consumer(id).dead_letters
        && letters.retry_at.is_none()
        && letters.bytes_under_way < MAX_BYTES_UNDER_WAY
        && let Some((&sequence, &cause)) = letters.waiting.first_key_value()
    {
        match on.step().and_then(|()| send_one(on, id, sequence, cause)) {
            Ok(()) => _ = on.consumer(id).dead_letters.waiting.remove(&sequence),
            Err(Pause::Damaged) => on.consumer(id).dead_letters.retry_at = Some(now + Pause::DAMAGE_RETRY),
            Err(pause) => return on.resume_after(Some(id), pause),
        }
    }
}

fn send_one(on: &mut StreamCall<'_, '_>, id: u64, sequence: u64, cause: Cause) -> Result<(), Pause> {
    on.env.cx.budget.spend_on_stored(4);
    let entry = on.entry(sequence)?.filter(|_| on.stored_consumer(id).unacked.contains(sequence));
    let Some((entry, target)) = entry.and_then(|entry| Some((entry, target_of(on, entry)?))) else {
        finish_given_up(on, id, sequence, cause);
        return Ok(());
    };
    let (found, target, mut bytes) = (on.load(sequence, entry)?, Subject::trusted(target.as_bytes()), Vec::new());
    let holder = Holder::Consumer { stream: &on.config().name, name: &on.stored_consumer(id).definition.config.name };
    dead_letter(*found.message.view(), target, cause, holder, &mut bytes);
    // A deleted consumer's number is used again, so the time of its making tells the two apart.
    let created = on.stored_consumer(id).definition.created;
    let (scope, len) = ([on.id().0, id, created.0].map(u64::to_le_bytes), bytes.len() as u32);
    let letter = DeadLetter {
        source: LetterSource::Consumer(on.id(), id),
        id: MessageId(sequence),
        len,
        key: Some(DedupeKey::new(scope.as_flattened(), &sequence.to_le_bytes())),
        queue: None,
        shovel: None,
        has_cycle: false,
    };
    let (owner, ack) = (on.env.cx.placement.owner(target.into()), AckMode::DeadLetter(Box::new(letter)));
    on.env.cx.mesh.send_to_owner(
        owner,
        ack,
        Sequence::NONE,
        &MessageRef::new(ConnectionId::BROKER, Message::trusted(&bytes)),
    );
    let letters = &mut on.consumer(id).dead_letters;
    letters.under_way.insert(sequence, (cause, bytes.len(), owner));
    letters.bytes_under_way += bytes.len();
    Ok(())
}

/// Takes the answer of a letter's target.
pub fn on_answer(on: &mut StreamCall<'_, '_>, id: u64, letter: &DeadLetter, refusal: Option<Refusal>) {
    let Some(letters) = on.stream.consumers.get_mut(&id).map(|consumer| &mut consumer.dead_letters) else { return };
    let Some((sequence, (cause, size, _))) = letters.under_way.remove_entry(&letter.id.0) else { return };
    letters.bytes_under_way -= size;
    if refusal.is_some() {
        letters.waiting.insert(sequence, cause);
        letters.retry_at = Some(on.env.cx.now + RETRY_AFTER);
    } else if on.stored().messages.entry(sequence).is_err() {
        // Its entry must be read before it can be removed. Sending the letter again does that, and stores no second one.
        on.consumer(id).dead_letters.waiting.insert(sequence, cause);
    } else {
        cause.counter().into_iter().for_each(|counter| on.env.cx.counters.add(counter, 1));
        finish_given_up(on, id, sequence, cause);
    }
    on.wake(Some(id));
}
