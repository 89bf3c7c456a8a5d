//! Takes a consumer's pulls, and ends those whose time is up. The statuses have the texts that clients compare.

use std::sync::Arc;
use std::time::Duration;

use super::call::StreamCall;
use super::headers::Builder;
use super::receiver::Receiver;
use crate::access::User;
use crate::catalog::stream::{ConsumerConfig, PriorityPolicy};
use crate::mesh::stream::{Inbox, Pull, Watch};

/// The most waiting pulls of a consumer whose settings give no limit.
const MAX_WAITING: u64 = 512;

pub const FORBIDDEN: &str = "403 Forbidden - the user may not read the consumer's messages";
pub const WRONG_PIN: &str = "423 Nats-Wrong-Pin-Id";

/// Whether a user may pull from a consumer and acknowledge its messages.
#[inline]
pub fn may_use(on: &mut StreamCall<'_, '_>, id: u64, user: &Arc<User>) -> bool {
    if on.consumer(id).allowed.as_ref().is_some_and(|known| Arc::ptr_eq(known, user)) {
        return true;
    }
    on.env.cx.budget.spend_on_subscription(1);
    let may = on.stream.definition.may_read(user, on.stored_consumer(id).definition.config.filters());
    on.consumer(id).allowed = may.then(|| user.clone());
    may
}

pub fn take(on: &mut StreamCall<'_, '_>, id: u64, user: &Arc<User>, mut pull: Pull, inbox: Inbox) {
    let (definition, now, recipient) =
        (on.stored_consumer(id).definition.clone(), on.env.cx.now, on.next_recipient(id));
    let (config, is_allowed) = (&definition.config, may_use(on, id, user));
    pull.batch = pull.batch.max(1);
    on.env.cx.budget.spend_on_stored(4);
    let consumer = on.stream.consumers.get_mut(&id).expect("the consumer is open");
    let is_pinned = consumer.pin.as_ref().map(|pin| pull.pin.as_deref().is_none_or(|own| *own == *pin.id));
    let refusal = match refusal(config, &pull) {
        _ if !is_allowed => Some(FORBIDDEN.into()),
        None if is_pinned == Some(false) || pull.pin.is_some() && is_pinned.is_none() => Some(WRONG_PIN.into()),
        None if consumer.receivers.len() as u64 >= config.max_waiting.get().unwrap_or(MAX_WAITING) => {
            Some("409 Exceeded MaxWaiting".into())
        }
        refusal => refusal,
    };
    let mut receiver = Receiver::new(recipient, inbox, user.name.clone(), pull, now);
    if let Some(status) = refusal {
        return receiver.end(on.env.cx, &mut on.shared.answers, Some(Builder::status(status)));
    }
    if let Some(pin) = consumer.pin.as_mut().filter(|_| receiver.pull.pin.is_some()) {
        pin.ends_at = now + config.priority_timeout.get().unwrap_or_default();
    }
    // The consumer is woken by the answer, so that nothing is delivered to an inbox that its client has left.
    receiver.watch(on.env.cx, Watch::Any);
    consumer.receivers.push_back(receiver);
    consumer.active_at = now;
}

fn refusal(config: &ConsumerConfig, pull: &Pull) -> Option<String> {
    let bad = |why: &str| Some(format!("400 Bad Request - {why}"));
    let is_known = |group: &str| config.priority_groups.iter().any(|it| it == group);
    if config.deliver_subject.is_some() {
        Some("409 Consumer is push based".into())
    } else if !config.max_batch.allows(pull.batch) {
        Some(format!("409 Exceeded MaxRequestBatch of {}", config.max_batch.0))
    } else if let Some(most) = config.max_expires.get().filter(|&most| pull.expires.is_some_and(|it| it > most)) {
        Some(format!("409 Exceeded MaxRequestExpires of {}", as_in_go(most)))
    } else if !config.max_bytes.allows(pull.max_bytes.unwrap_or(0)) {
        Some(format!("409 Exceeded MaxRequestMaxBytes of {}", config.max_bytes.0))
    } else if pull.min_pending.or(pull.min_unacked).is_some() && config.priority_policy != PriorityPolicy::Overflow {
        bad("Not a Overflow Priority consumer")
    } else if pull.pin.is_some() && config.priority_policy != PriorityPolicy::PinnedClient {
        bad("Not a Pinned Client Priority consumer")
    } else if config.priority_policy == PriorityPolicy::None {
        None
    } else {
        match pull.group.as_deref() {
            None => bad("Priority Group missing"),
            Some(group) if !is_known(group) => bad("Invalid Priority Group"),
            Some(_) => None,
        }
    }
}

/// Writes a duration as nats-server does, such as `500ms` or `1m30s`.
fn as_in_go(duration: Duration) -> String {
    let (minutes, seconds) = (duration.as_secs() / 60, (duration.as_millis() % 60_000) as f64 / 1000.0);
    match minutes {
        _ if duration < Duration::from_secs(1) => format!("{duration:?}"),
        0 => format!("{seconds}s"),
        1..60 => format!("{minutes}m{seconds}s"),
        _ => format!("{}h{}m{seconds}s", minutes / 60, minutes % 60),
    }
}

/// Ends the pulls that are over, and sends the heartbeats that are due.
///
/// `is_exhausted` says that the consumer has nothing to give for now, which ends the pulls that would not wait.
pub fn review(on: &mut StreamCall<'_, '_>, id: u64, is_exhausted: bool) {
    let (stored, stall) = (on.stored_consumer(id), stall_subject(on, id));
    let (cursor, is_push) = (stored.cursor, stored.definition.config.deliver_subject.is_some());
    let (consumer, cx) = (on.stream.consumers.get_mut(&id).expect("the consumer is open"), &mut *on.env.cx);
    cx.budget.spend_on_matching(4 * consumer.receivers.len());
    if consumer.has_client() {
        consumer.active_at = cx.now;
    }
    for _ in 0..consumer.receivers.len() {
        let Some(mut receiver) = consumer.receivers.pop_front() else { return };
        let (pull, is_expired) = (&receiver.pull, receiver.expires_at.is_some_and(|at| at < cx.now));
        let would_not_wait = pull.no_wait && (receiver.has_had_any || pull.expires.is_none());
        let has_wrong_pin =
            pull.pin.as_deref().is_some_and(|own| consumer.pin.as_ref().is_none_or(|it| *it.id != *own));
        let status = match () {
            () if receiver.has_subscriber == Some(false) && !is_push => None,
            () if is_expired => Some(receiver.unfilled("408 Request Timeout")),
            () if has_wrong_pin => Some(receiver.unfilled(WRONG_PIN)),
            () if would_not_wait && is_exhausted && receiver.has_room() => Some(Builder::status("404 No Messages")),
            () => {
                let is_beat_due = receiver.heartbeat_at.is_some_and(|at| at <= cx.now) && receiver.is_present();
                if is_beat_due && !receiver.has_room() && on.shared.answers.holds_back(receiver.recipient) {
                    // Heartbeats must not fill the memory while the log is stalled.
                    receiver.heartbeat_at = receiver.pull.heartbeat.map(|it| cx.now + it);
                } else if is_beat_due {
                    let beat =
                        Builder::status("100 Idle Heartbeat").with("Nats-Last-Consumer", cursor.consumer_sequence);
                    let beat = beat.with("Nats-Last-Stream", cursor.stream_sequence);
                    receiver.push_status(&beat.maybe("Nats-Consumer-Stalled", stall.as_ref()), None);
                }
                receiver.flush(cx, &mut on.shared.answers);
                consumer.receivers.push_back(receiver);
                continue;
            }
        };
        receiver.end(cx, &mut on.shared.answers, status);
    }
}

/// Tells the clients of a consumer that has come to a damaged file why they get no more. Their pulls end.
pub fn fail(on: &mut StreamCall<'_, '_>, id: u64) {
    let status = format!("500 {}", on.damage());
    if on.stored_consumer(id).definition.config.deliver_subject.is_some() {
        let present = on.consumer(id).receivers.iter_mut().filter(|receiver| receiver.has_room());
        return present.for_each(|receiver| receiver.push_status(&Builder::status(&status), None));
    }
    for receiver in std::mem::take(&mut on.consumer(id).receivers) {
        receiver.end(on.env.cx, &mut on.shared.answers, Some(Builder::status(&status)));
    }
}

/// Ends a consumer's waiting pulls because the broker is stopping, so that their clients ask again once they can.
pub fn end_for_stop(on: &mut StreamCall<'_, '_>, id: u64) {
    if on.stored_consumer(id).definition.config.deliver_subject.is_none() {
        for receiver in std::mem::take(&mut on.consumer(id).receivers) {
            let status = receiver.unfilled("409 Server Shutdown");
            receiver.end(on.env.cx, &mut on.shared.answers, Some(status));
        }
    }
}

/// Gives the subject on which a push consumer's client must answer the request with this number.
pub fn flow_subject(on: &StreamCall<'_, '_>, id: u64, number: u64) -> String {
    format!("$JS.FC.{}.{}.{number}", on.config().name, on.stored_consumer(id).definition.config.name)
}

fn stall_subject(on: &StreamCall<'_, '_>, id: u64) -> Option<String> {
    on.stream.consumers[&id].flow.request.map(|(number, _)| flow_subject(on, id, number))
}
