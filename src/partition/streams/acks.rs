//! Acts on what clients say of a consumer's messages, and gives up those that have had all their deliveries.

use serde_json::json;

use super::answers::Answer;
use super::back_off;
use super::call::{StreamCall, stored};
use super::consumer::ack_wait;
use super::dead_letters;
use super::headers::Builder;
use super::pulls;
use super::settling::{finish, settle};
use super::stream::Pause;
use crate::catalog::stream::{AckPolicy, Retention};
use crate::mesh::stream::{Ack, AckOf, Acks};
use crate::partition::store::Cause;
use crate::partition::store::streams::{Cursor, StreamRecord};

/// Whether the entries of the messages that these of a post's acknowledgements may remove are all in memory.
#[inline]
pub fn are_ready(on: &mut StreamCall<'_, '_>, post: &Acks, some: &[AckOf]) -> bool {
    on.config().retention == Retention::Limits
        || consumer_of(on, post).is_none_or(|id| {
            let (messages, unacked) = (&on.stored().messages, &on.stored_consumer(id).unacked);
            let may_remove =
                |(sequence, _, ack): &&AckOf| matches!(ack, Ack::Done | Ack::Reject(_)) && unacked.contains(*sequence);
            some.iter().filter(may_remove).all(|it| messages.entry(it.0).is_ok())
        })
}

/// Gives the consumer that a post is for, if it is there and the post's user may use it.
fn consumer_of(on: &mut StreamCall<'_, '_>, post: &Acks) -> Option<u64> {
    on.stream.consumer_names.get(&post.consumer).copied().filter(|&id| pulls::may_use(on, id, &post.user))
}

/// Takes a client's acknowledgements, from the one that the work has come to, as their messages' entries are read.
pub fn take_in_steps(on: &mut StreamCall<'_, '_>, post: &Acks) -> Result<(), Pause> {
    loop {
        let left = &post.acks[on.stream.progress.count as usize..];
        let ready = left.iter().take_while(|&it| are_ready(on, post, std::slice::from_ref(it))).count();
        // A message in a damaged part of a file is acknowledged without being removed.
        let is_damaged = ready == 0 && left.first().is_some_and(|it| on.entry(it.0) == Err(Pause::Damaged));
        let (some, rest) = left.split_at(ready + usize::from(is_damaged));
        take(on, post, some, rest.is_empty());
        on.stream.progress.count += some.len() as u64;
        match () {
            () if rest.is_empty() => return Ok(()),
            () if some.is_empty() => return Err(Pause::Disk),
            () => {}
        }
    }
}

/// Takes some of a client's acknowledgements. After the last, it answers if the client has asked for that.
pub fn take(on: &mut StreamCall<'_, '_>, post: &Acks, some: &[AckOf], are_last: bool) {
    let id = consumer_of(on, post);
    id.into_iter().for_each(|id| acknowledge(on, id, some));
    let Some(inbox) = post.inbox.as_ref().filter(|_| are_last) else { return };
    // A crash may have undone the delivery. The message then comes again, so nothing is confirmed.
    let is_delivered = |id| {
        let stored = on.stored_consumer(id);
        post.acks.iter().all(|it| it.0 <= stored.cursor.stream_sequence && !stored.keyed.held().contains(it.0))
    };
    let answer = match id.map(is_delivered) {
        Some(true) if id.is_some_and(|id| post.acks.iter().any(|it| is_stale(on, id, it.0, it.1))) => {
            Builder::status("503 Delivered Again")
        }
        Some(true) => Builder::default(),
        Some(false) => Builder::status("503 Not Delivered"),
        None => Builder::status("503"),
    };
    on.answer_after_all(Answer::Reply(answer.message(inbox, &[])));
}

/// Whether a client speaks of an earlier delivery of a message with an order key, which another worker may have now.
#[inline]
fn is_stale(on: &StreamCall<'_, '_>, id: u64, sequence: u64, delivery: u32) -> bool {
    let stored = on.stored_consumer(id);
    delivery > 0
        && stored.keyed.contains(sequence)
        && stored.unacked.get(sequence).is_some_and(|it| it.deliveries != delivery)
}

/// Acts on acknowledgements. It ignores stale ones, and those of messages that wait for none.
fn acknowledge(on: &mut StreamCall<'_, '_>, id: u64, acks: &[AckOf]) {
    let (definition, now, mut done) = (on.stored_consumer(id).definition.clone(), on.env.cx.now, Vec::new());
    let (config, mut all_through, mut delays) = (&definition.config, None, Vec::new());
    on.env.cx.budget.spend_on_stored(2 * acks.len());
    for &(sequence, delivery, ref ack) in acks {
        if *ack == Ack::Done && config.ack_policy == AckPolicy::All {
            all_through = all_through.max(Some(sequence));
        }
        let Some(&delivered) = on.stored_consumer(id).unacked.get(sequence) else { continue };
        // No worker has a message that waits to be delivered again, so any delivery's acknowledgement may end it.
        let is_ignored = delivery != delivered.deliveries
            && is_stale(on, id, sequence, delivery)
            && !(*ack == Ack::Done && on.consumer(id).redeliveries.contains(sequence));
        if is_ignored && *ack == Ack::Done {
            on.consumer(id).acknowledged_late.insert(sequence, ());
        }
        if is_ignored || on.consumer(id).dead_letters.contains(sequence) {
            continue;
        }
        let numbers = || {
            let (first, deliveries) = (delivered.consumer_sequence, delivered.deliveries);
            json!({ "stream_seq": sequence, "consumer_seq": first, "deliveries": deliveries })
        };
        match ack {
            // Without a delay its time is up at once, and it backs off as after any timeout.
            Ack::Retry(delay) => {
                on.consumer(id).set_due(sequence, now, now + *delay);
                delays.extend((!delay.is_zero()).then_some((sequence, now + *delay)));
            }
            Ack::InProgress => on.consumer(id).set_due(sequence, now, now + ack_wait(config, delivered.deliveries)),
            Ack::Reject(reason) => {
                let mut fields = numbers();
                fields["reason"] = json!(Some(reason).filter(|it| !it.is_empty()));
                on.publish_event(id, ("ADVISORY.CONSUMER.MSG_TERMINATED", "advisory.v1.terminated"), fields);
                done.extend((!dead_letters::take(on, id, sequence, Cause::Rejected)).then_some(sequence));
            }
            Ack::Done if !config.sample_freq.is_empty() => {
                let consumer = on.consumer(id);
                let (sent_at, sampled) =
                    (consumer.forget(sequence), consumer.sampled + config.sample_percent().unwrap_or(0).min(100));
                consumer.sampled = sampled % 100;
                if sampled >= 100 {
                    let mut fields = numbers();
                    fields["ack_time"] = json!((now.0 - sent_at.unwrap_or(now).0) * 1_000_000);
                    on.publish_event(id, ("METRIC.CONSUMER.ACK", "metric.v1.consumer_ack"), fields);
                }
                done.push(sequence);
            }
            Ack::Done => done.push(sequence),
        }
    }
    back_off::store(on, id, delays);
    if let Some(last) = all_through {
        let covered = on.stored_consumer(id).unacked.keys_from(0).take_while(|&it| it <= last);
        done.extend(covered.filter(|&it| !on.stream.consumers[&id].dead_letters.contains(it)));
        // Whatever has been trimmed lies before the stream's first message.
        let (cursor, most) =
            (on.stored_consumer(id).cursor, on.stored().first().saturating_sub(last.saturating_add(1)));
        if cursor.trimmed_unacked > most {
            on.commit_for(id, StreamRecord::Delivered(id, Cursor { trimmed_unacked: most, ..cursor }, [][..].into()));
        }
    }
    done.sort_unstable();
    done.dedup();
    let wall = on.env.cx.wall;
    (on.consumer(id).active_at, on.consumer(id).acknowledged_at) = (now, Some(wall));
    finish(on, id, done);
}

/// Starts the time to acknowledge messages that have waited for the log, and are leaving now.
pub fn start_timers(on: &mut StreamCall<'_, '_>, id: u64, sequences: &[u64]) {
    let (stream, now) = (stored(on.store, on.id()), on.env.cx.now);
    let Some((own, consumer)) = stream.consumers.get(&id).zip(on.stream.consumers.get_mut(&id)) else { return };
    for &sequence in sequences {
        if let Some(delivered) = own.unacked.get(sequence).filter(|_| consumer.is_unsent(sequence)) {
            consumer.set_due(sequence, now, now + ack_wait(&own.definition.config, delivered.deliveries));
        }
    }
    on.wake(Some(id));
}

/// Makes the messages whose time is up due again, at once or after their back-off, or else gives them up. Those stay in
/// the stream, for an operator to find.
pub fn time_out(on: &mut StreamCall<'_, '_>, id: u64) {
    let now = on.env.cx.now;
    let (late, mut given_up, mut delays) = (on.consumer(id).time_out(now), Vec::new(), Vec::new());
    let mut done = Vec::new();
    on.env.cx.budget.spend_on_stored(2 * late.len());
    for sequence in late {
        let stored = on.stored_consumer(id);
        let deliveries = stored.unacked.get(sequence).map_or(0, |it| it.deliveries);
        if !on.stored().messages.contains(sequence) {
            given_up.push(sequence);
        } else if on.stream.consumers[&id].acknowledged_late.contains(sequence) {
            // A work queue can remove a message only once its entry has been read from its file.
            if on.config().retention != Retention::Limits && matches!(on.entry(sequence), Err(Pause::Disk)) {
                on.consumer(id).set_due(sequence, now, now + back_off::READ_RETRY);
            } else {
                done.push(sequence);
            }
        } else if !stored.definition.config.max_deliver.allows(u64::from(deliveries) + 1) {
            let fields = json!({ "stream_seq": sequence, "deliveries": deliveries });
            on.publish_event(id, ("ADVISORY.CONSUMER.MAX_DELIVERIES", "advisory.v1.max_deliver"), fields);
            on.env.cx.budget.spend_on_subscription(1);
            given_up.extend((!dead_letters::take(on, id, sequence, Cause::MaxDeliveries)).then_some(sequence));
        } else {
            delays.extend(back_off::by_policy(on, id, sequence, deliveries).map(|until| (sequence, until)));
        }
    }
    back_off::store(on, id, delays);
    if !given_up.is_empty() {
        settle(on, id, &given_up);
    }
    if !done.is_empty() {
        finish(on, id, done);
    }
}
