//! Reads a schedule from its message's headers, and says whether a user may have it.

use super::times::Times;
use crate::access::{Hint, User};
use crate::address::{Subject, quote};
use crate::catalog::stream::{StreamError, SubjectFilter};
use crate::message::HeadersRef;
use crate::partition::streams::headers::{self, read_ttl, text};

pub struct Schedule<'a> {
    pub times: Times,
    /// These two have no wildcards.
    target: SubjectFilter,
    pub source: Option<SubjectFilter>,
    /// The TTL of each message that it makes, and whether that replaces the earlier ones on the target.
    pub ttl: Option<&'a str>,
    pub rolls_up: bool,
}

pub fn bad_rollup() -> StreamError {
    StreamError::new(400, 10192, "message schedules invalid rollup; only sub is allowed")
}

pub fn bad_target() -> StreamError {
    StreamError::new(400, 10190, "message schedules target is invalid; name one other subject of the stream")
}

pub fn bad_source() -> StreamError {
    let remedy = "name one other subject of the stream, which is not the target";
    StreamError::new(400, 10203, format_args!("message schedules source is invalid; {remedy}"))
}

/// Reads a header that names one subject, which must not be the message's own.
pub fn other_subject(own: HeadersRef<'_>, name: &str, subject: Subject<'_>) -> Option<SubjectFilter> {
    SubjectFilter::new(text(own, name)?).ok().filter(|it| it.literal().is_some() && !it.matches(subject))
}

/// Makes the error for a user who lacks a right.
pub fn forbidden(user: &str, action: &str, subject: Subject<'_>) -> StreamError {
    let [user, subject] = [user.as_bytes(), subject.as_bytes()].map(quote);
    StreamError::forbidden(format_args!("user {user} may not {action} {subject}, which the schedule needs"))
}

impl<'a> Schedule<'a> {
    /// Reads the headers of a message on `subject` that has the header `Nats-Schedule`.
    pub fn read(own: HeadersRef<'a>, subject: Subject<'_>) -> Result<Self, StreamError> {
        let times = Times::read(text(own, headers::SCHEDULE).unwrap_or_default(), own.get(headers::SCHEDULE_ZONE))?;
        let (ttl, rollup) = (text(own, headers::SCHEDULE_TTL), text(own, headers::SCHEDULE_ROLLUP));
        if ttl.is_some_and(|ttl| read_ttl(ttl).is_none()) {
            return Err(StreamError::new(400, 10191, "message schedules invalid per-message TTL; write 1s or more"));
        } else if rollup.is_some_and(|it| it != "sub") {
            return Err(bad_rollup());
        }
        let target = other_subject(own, headers::SCHEDULE_TARGET, subject).ok_or_else(bad_target)?;
        let source = other_subject(own, headers::SCHEDULE_SOURCE, subject).filter(|it| !it.overlaps(&target));
        if source.is_none() && own.get(headers::SCHEDULE_SOURCE).is_some_and(|it| !it.is_empty()) {
            return Err(bad_source());
        }
        Ok(Self { times, target, source, ttl, rolls_up: rollup.is_some() })
    }

    pub fn target(&self) -> Subject<'_> {
        self.target.literal().expect("the target has no wildcard")
    }

    pub fn source(&self) -> Option<Subject<'_>> {
        self.source.as_ref().and_then(SubjectFilter::literal)
    }

    /// Succeeds if the user of this name is there, and may write to the target and read the source.
    pub fn check_rights(&self, name: &str, user: Option<&User>) -> Result<(), StreamError> {
        let Some(user) = user.filter(|user| user.write.allows(self.target().into(), &mut Hint::default())) else {
            return Err(forbidden(name, "write to", self.target()));
        };
        let unreadable = self.source().filter(|&source| !user.read.allows(source.into(), &mut Hint::default()));
        unreadable.map_or(Ok(()), |source| Err(forbidden(name, "read", source)))
    }
}
