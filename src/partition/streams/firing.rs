//! Makes the messages that a stream's schedules call for.
//!
//! A message's record also has its schedule's next time, so no crash or failover makes it twice or leaves it out.

use std::time::Duration;

use tracing::warn;

use super::append::{self, Ahead, Stop};
use super::call::StreamCall;
use super::headers::{self, Builder};
use super::schedules::{self, Schedule, format_time};
use super::stream::{Pause, Work};
use crate::address::Subject;
use crate::address::escape::nats_text;
use crate::catalog::stream::{StoredMessage, StreamError};
use crate::context::Counter;
use crate::message::stored::Refusal;
use crate::message::{ID_HEADER, MAX_SEQUENCE, Message, SUBJECT_HEADER};
use crate::partition::store::streams::{Schedules, StreamRecord};
use crate::time::Time;

/// How often a stream looks at the system's clock, which may be set, and tries again on a full disk.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// How long a schedule waits if its target is disabled, or what it needs is in a damaged part of a file.
const RETRY_AFTER: Duration = Duration::from_secs(10);

/// Gives the time and the number of the schedule that fires first. A sealed stream has none that does.
#[inline]
fn first(on: &StreamCall<'_, '_>) -> Option<(Time, u64)> {
    (on.config().allow_msg_schedules && !on.config().sealed).then(|| on.stored().messages.schedules().first())?
}

/// Has the schedules that are due fired behind the stream's other work, or says when to look again.
#[inline]
pub fn plan(on: &mut StreamCall<'_, '_>) -> Option<Time> {
    let ((due, _), now) = (first(on).filter(|_| !on.stream.firing.is_planned)?, on.env.cx.now);
    let wait = Duration::from_millis(due.0.saturating_sub(on.env.cx.clocks().wall.0));
    let at = (now + wait.min(LOOK_EVERY)).max(on.stream.firing.retry_at);
    if at > now {
        return Some(at);
    }
    on.stream.firing.is_planned = true;
    on.defer(Work::Fire);
    None
}

/// Fires a turn's share of the schedules that are due. The rest is planned anew, so that publishers get their turn.
pub fn fire(on: &mut StreamCall<'_, '_>) -> Result<(), Pause> {
    let (waiting, mut has_fired) = (on.stream.work.len(), false);
    while let Some((due, sequence)) =
        first(on).filter(|it| on.stream.firing.is_planned && it.0 <= on.env.cx.clocks().wall)
    {
        // The place of a search for one schedule's source is of no use to another.
        if on.stream.progress.end.replace(sequence) != Some(sequence) {
            on.stream.progress.at = None;
        }
        match fire_one(on, sequence, due) {
            Ok(()) => {}
            // The message of one that has ended stays, since it cannot be removed while its entry cannot be read.
            Err(Stop::Pause(Pause::Damaged)) if due == Schedules::ENDED => {
                on.commit(StreamRecord::Unscheduled(sequence))
            }
            Err(Stop::Pause(Pause::Damaged)) => {
                let (why, until) = (on.damage(), on.env.cx.clocks().wall + RETRY_AFTER);
                report(on, sequence, "has to wait", &why);
                schedules::put_off(on, sequence, until);
            }
            Err(Stop::Pause(pause)) if !has_fired => return Err(pause),
            Err(Stop::Pause(_)) => break,
            Err(Stop::Refused(..) | Stop::Repeat(_)) => {
                on.stream.firing.retry_at = on.env.cx.now + LOOK_EVERY;
                break;
            }
        }
        has_fired = true;
        on.env.cx.budget.spend_on_subscription(2);
        // The work that a new message has caused must be done before the next one comes.
        if on.env.cx.is_busy() || on.stream.work.len() > waiting {
            break;
        }
    }
    on.stream.firing.is_planned = false;
    Ok(())
}

/// Fires one schedule, or passes over its time. It is refused only if the disk is full, and then nothing has changed.
fn fire_one(on: &mut StreamCall<'_, '_>, sequence: u64, due: Time) -> Result<(), Stop> {
    let Some(entry) = on.entry(sequence)?.filter(|_| due != Schedules::ENDED) else {
        schedules::end(on, sequence);
        return Ok(());
    };
    let (stored, now) = (on.load(sequence, entry)?, on.env.cx.clocks().wall);
    let message = stored.message.view();
    let subject = Subject::trusted(append::subject_of(*message));
    let schedule = Schedule::read(message.headers(), subject).ok();
    let Some(schedule) = schedule.filter(|_| schedules::is_last_on(on, subject, sequence)) else {
        on.commit(StreamRecord::Unscheduled(sequence));
        return Ok(());
    };
    if on.env.catalog.policies().closes_any()
        && on.env.catalog.policies_mut().check_open(schedule.target().into()).is_err()
    {
        schedules::put_off(on, sequence, now + RETRY_AFTER);
        return Ok(());
    }
    let next = schedule.times.next(due, now);
    let why = match make(on, (sequence, *message), &schedule, next) {
        Err(Stop::Refused(refusal, why)) if refusal != Refusal::DiskFull => why,
        other => return other,
    };
    report(on, sequence, "makes no message this time", &why);
    match next {
        Some(next) => schedules::put_off(on, sequence, next),
        None => _ = schedules::end(on, sequence),
    }
    Ok(())
}

/// Appends the message of the schedule with this number and this message, and moves that on to its `next` time.
fn make(
    on: &mut StreamCall<'_, '_>,
    (sequence, own): (u64, Message<'_>),
    schedule: &Schedule<'_>,
    next: Option<Time>,
) -> Result<(), Stop> {
    let name = on.stored().messages.schedules().get(sequence).expect("the schedule is due").1.clone();
    if let Err(why) = schedule.check_rights(&name, on.user(&name).as_deref()) {
        on.env.cx.counters.add(Counter::RefusedForbidden, 1);
        return Err(Stop::Refused(Refusal::ByStream, Box::new(why)));
    }
    let sample = last_on_source(on, schedule)?;
    let content = sample.as_ref().map_or(own, |it| *it.message.view());
    let headers = Builder::default()
        .with(headers::SCHEDULER, nats_text(append::subject_of(own)))
        .with(headers::SCHEDULE_NEXT, next.map_or_else(|| headers::PURGE.to_owned(), format_time))
        .maybe(headers::TTL, schedule.ttl)
        .maybe(headers::ROLLUP, schedule.rolls_up.then_some("sub"))
        .with_own(content.headers(), is_passed_on);
    let (made, mut subject) = (headers.message(schedule.target().as_bytes(), content.payload()), Vec::new());
    let draft = append::to_keep(on, *made.view(), &mut subject);
    let terms = match append::check(on, &draft, Ahead::default()) {
        // A schedule's last message takes its place, so schedules that fill the memory can still end.
        Err(Stop::Refused(Refusal::BacklogFull, _)) if next.is_none() && on.stored().head.last < MAX_SEQUENCE => {
            append::terms_of_copy(on, draft.headers)
        }
        checked => checked?,
    };
    append::make_room(on, 1, made.as_bytes().len() + draft.address.as_bytes().len(), None)?;
    let number =
        append::write(on, &draft, terms, |new| new.advances = Some((sequence, next.unwrap_or(Schedules::ENDED))));
    if next.is_none() {
        schedules::end(on, sequence);
    }
    append::follow_up(on, number, &draft, terms);
    Ok(())
}

/// Gives the last message on a schedule's source, if it has a source and that has a message.
fn last_on_source(on: &mut StreamCall<'_, '_>, schedule: &Schedule<'_>) -> Result<Option<StoredMessage>, Pause> {
    let Some(source) = &schedule.source else { return Ok(None) };
    let Some(last) = append::last_matching(on, std::slice::from_ref(source))? else { return Ok(None) };
    on.entry(last)?.map(|entry| on.load(last, entry)).transpose()
}

/// Whether a header goes into the message that is made. Those that told the stream what to do with the original do not.
fn is_passed_on(name: &str) -> bool {
    !name.starts_with(headers::SCHEDULE)
        && !append::is_for_one_stream(name)
        && ![headers::ID, ID_HEADER, headers::TTL, headers::ROLLUP, SUBJECT_HEADER].contains(&name)
}

#[cold]
fn report(on: &mut StreamCall<'_, '_>, sequence: u64, what: &str, why: &StreamError) {
    if on.stream.firing.warnings.allows(on.env.cx.now) {
        warn!("the schedule that is message {sequence} of stream {:?} {what}: {why}", on.config().name);
    }
}
