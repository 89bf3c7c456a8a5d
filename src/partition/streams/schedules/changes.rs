//! Decides whether a message may start or stop a schedule, and ends the schedules that new messages replace.

use std::sync::Arc;

use super::schedule::{Schedule, bad_rollup, bad_source, bad_target, forbidden, other_subject};
use crate::access::{Hint, User};
use crate::address::Subject;
use crate::catalog::DurableId;
use crate::catalog::stream::{StreamError, StreamRequest, SubjectFilter};
use crate::context::Counter;
use crate::message::stored::Refusal;
use crate::message::stream_schedule::is_about_schedule;
use crate::message::{ConnectionId, Draft, HeadersRef, MAX_SEQUENCE, MessageRef, Notes};
use crate::partition::store::streams::{Appended, Schedules, StreamRecord};
use crate::partition::streams::call::StreamCall;
use crate::partition::streams::headers::{self, text};
use crate::partition::streams::removal::{self, Why};
use crate::partition::streams::stream::Work;
use crate::time::Time;

/// What a published message does to its stream's schedules.
#[derive(Clone, Copy, Default)]
pub struct Change<'m> {
    /// The message is a schedule, with this first time and this publisher.
    pub starts: Option<(Time, &'m str)>,
    /// It asks to stop a schedule, and that is the message with this number if there is one.
    pub stops: Option<Option<u64>>,
}

impl<'m> Change<'m> {
    /// Puts it in the message's record, so that no crash leaves one without the other.
    #[inline]
    pub fn add_to(self, new: &mut Appended<'m>) {
        (new.schedule, new.advances) = (self.starts, self.stops.flatten().map(|it| (it, Schedules::ENDED)));
    }
}

/// Says what a message does to the schedules. It is kept as `draft`, behind `ahead` new schedules of its batch.
#[inline]
pub fn check<'m>(
    on: &mut StreamCall<'_, '_>,
    message: &MessageRef<'m>,
    draft: &Draft<'_>,
    ahead: usize,
) -> Result<Change<'m>, (Refusal, Box<StreamError>)> {
    if is_about_schedule(**message) { check_closely(on, message, draft, ahead) } else { Ok(Change::default()) }
}

#[cold]
fn check_closely<'m>(
    on: &mut StreamCall<'_, '_>,
    message: &MessageRef<'m>,
    draft: &Draft<'_>,
    ahead: usize,
) -> Result<Change<'m>, (Refusal, Box<StreamError>)> {
    let (own, subject) = (draft.headers, Subject::trusted(draft.address.as_bytes()));
    let has = |name: &str| own.get(name).is_some_and(|it| !it.is_empty());
    let (starts, stops) = (has(headers::SCHEDULE), has(headers::SCHEDULER) || has(headers::SCHEDULE_NEXT));
    let change = match Notes::of(**message).publisher {
        _ if !starts && !stops => Ok(Change::default()),
        // A dead letter or a republished copy only repeats the headers of another message.
        None if message.has_notes() || message.publisher == ConnectionId::BROKER => Ok(Change::default()),
        None => Err(StreamError::forbidden("only a client can make or stop a schedule")),
        Some(_) if !on.config().allow_msg_schedules => {
            Err(StreamError::new(400, 10188, "message schedules is disabled; set the stream's allow_msg_schedules"))
        }
        Some(user) => starts.then(|| check_start(on, own, subject, user)).transpose().and_then(|first| {
            let stops = stops.then(|| check_stop(on, own, subject, user)).transpose()?;
            Ok(Change { starts: first.map(|time| (time, user)), stops })
        }),
    };
    // Reading a schedule takes a search through the calendar.
    on.env.cx.budget.spend_on_subscription(4);
    if change.as_ref().is_err_and(|error| error.code == 403) {
        on.env.cx.counters.add(Counter::RefusedForbidden, 1);
    }
    let change = change.map_err(|error| (Refusal::ByStream, Box::new(error)))?;
    if change.starts.is_some() && schedule_on(on, subject, MAX_SEQUENCE + 1).is_none() && !has_room(on, ahead) {
        return Err((Refusal::TooManyScheduled, Box::new(StreamError::store_failed(Refusal::TooManyScheduled))));
    }
    Ok(change)
}

fn has_room(on: &StreamCall<'_, '_>, ahead: usize) -> bool {
    let delayed = on.store.backlogs.of_id(DurableId::SCHEDULED).map_or(0, |key| on.store.backlogs[key].len());
    delayed + on.store.streams.schedule_count() + ahead < on.env.cx.limits.scheduled
}

/// Gives the first time of a schedule that the stream takes from this user.
fn check_start(
    on: &StreamCall<'_, '_>,
    own: HeadersRef<'_>,
    subject: Subject<'_>,
    user: &str,
) -> Result<Time, StreamError> {
    let (schedule, config) = (Schedule::read(own, subject)?, on.config());
    let is_kept = |subject: Subject<'_>| config.subjects.iter().any(|it| it.matches(subject));
    if schedule.ttl.is_some() && !config.allow_msg_ttl {
        return Err(StreamError::new(400, 10166, "per-message TTL is disabled"));
    } else if !is_kept(schedule.target()) {
        return Err(bad_target());
    } else if !schedule.source().is_none_or(is_kept) {
        return Err(bad_source());
    } else if !text(own, headers::ROLLUP).is_some_and(|it| it.eq_ignore_ascii_case("sub")) {
        return Err(bad_rollup());
    }
    schedule.check_rights(user, on.user(user).as_deref())?;
    schedule.times.first(on.env.cx.clocks().wall)
}

/// Gives the number of the schedule that this user's message stops. A subject with no messages is no fault.
fn check_stop(
    on: &StreamCall<'_, '_>,
    own: HeadersRef<'_>,
    subject: Subject<'_>,
    user: &str,
) -> Result<Option<u64>, StreamError> {
    let invalid = |why: &str| StreamError::new(400, 10212, format_args!("message schedules invalid scheduler; {why}"));
    let is_purge = text(own, headers::SCHEDULE_NEXT) == Some(headers::PURGE);
    let named = other_subject(own, headers::SCHEDULER, subject).filter(|_| is_purge);
    let Some(scheduler) = named.as_ref().and_then(SubjectFilter::literal) else {
        return Err(invalid("send Nats-Schedule-Next: purge, with another subject in Nats-Scheduler"));
    };
    // Whoever may write to a schedule's subject could replace it anyway.
    if !on.user(user).is_some_and(|user| user.write.allows(scheduler.into(), &mut Hint::default())) {
        return Err(forbidden(user, "write to", scheduler));
    }
    match schedule_on(on, scheduler, MAX_SEQUENCE + 1) {
        None if on.stored().messages.on_subject(scheduler.as_bytes()).is_some() => {
            Err(invalid("the last message on that subject is no schedule"))
        }
        found => Ok(found),
    }
}

/// Gives a subject's last message before `end`, if that is a schedule.
///
/// It needs no file. Each later message on its subject ends a schedule, so the highest number there is the schedule's.
fn schedule_on(on: &StreamCall<'_, '_>, subject: Subject<'_>, end: u64) -> Option<u64> {
    let messages = &on.stored().messages;
    messages.on_subject(subject.as_bytes())?.before(end).filter(|&it| messages.schedules().get(it).is_some())
}

/// Whether a schedule is still the last message on its subject. Only a crash leaves one that is not.
pub fn is_last_on(on: &StreamCall<'_, '_>, subject: Subject<'_>, sequence: u64) -> bool {
    schedule_on(on, subject, MAX_SEQUENCE + 1) == Some(sequence)
}

/// Ends the schedule that was on a new message's subject, and the one that it names if it `stops` that.
#[inline(never)]
pub fn follow_up(on: &mut StreamCall<'_, '_>, sequence: u64, draft: &Draft<'_>, stops: bool) {
    let subject = Subject::trusted(draft.address.as_bytes());
    if let Some(replaced) = schedule_on(on, subject, sequence) {
        on.commit(StreamRecord::Unscheduled(replaced));
    }
    let named = stops.then(|| other_subject(draft.headers, headers::SCHEDULER, subject)).flatten();
    let Some(scheduler) = named else { return };
    let Some(stopped) = scheduler.literal().and_then(|it| schedule_on(on, it, sequence)) else { return };
    if !end(on, stopped) {
        let purge = StreamRequest::Purge { filters: vec![scheduler], before: Some(stopped + 1), keep: 0 };
        on.do_next(Work::Request(None, Arc::new(User::default()), purge));
    }
}

/// Ends a schedule. Says whether its message is gone too, which it is unless a file must be read for that.
pub fn end(on: &mut StreamCall<'_, '_>, sequence: u64) -> bool {
    match on.stored().messages.entry(sequence) {
        Ok(Some(_)) => removal::remove(on, &[sequence], Why::Requested),
        Ok(None) => on.commit(StreamRecord::Unscheduled(sequence)),
        Err(_) => {
            put_off(on, sequence, Schedules::ENDED);
            return false;
        }
    }
    true
}

/// Gives a schedule another time, without making a message.
pub fn put_off(on: &mut StreamCall<'_, '_>, sequence: u64, until: Time) {
    if let Some(user) = on.stored().messages.schedules().get(sequence).map(|(_, user)| user.clone()) {
        on.commit(StreamRecord::Scheduled(vec![(sequence, until, user)]));
    }
}
