//! Decides who may make, read and change a stream. The stream's owner also checks each message that it gives out.

use super::config::{Source, Stream, StreamConfig};
use super::error::StreamError;
use super::filter::SubjectFilter;
use super::index::StreamIndex;
use crate::access::{AccessList, User};
use crate::address::{Filter, Pattern, quote};

fn covers(list: &AccessList, pattern: &Pattern) -> bool {
    list.covers(&Filter::Subjects(pattern.clone()), &mut 0)
}

impl Stream {
    /// Whether the user's read list covers the filters, or else all that the stream may hold.
    pub fn may_read(&self, user: &User, filters: &[SubjectFilter]) -> bool {
        let is_covered = |pattern: &Pattern| covers(&user.read, pattern);
        // What a copy holds depends on other streams, and its maker's right to those was checked when it was made.
        let origins = self.config.origins().filter(|_| user.name != self.user);
        !filters.is_empty() && filters.iter().map(SubjectFilter::pattern).all(is_covered)
            || self.config.subjects.iter().map(SubjectFilter::pattern).all(is_covered)
                && origins.flat_map(Source::copied_subjects).all(|pattern| is_covered(&pattern))
    }

    /// Whether the user may change, purge or delete it.
    pub fn may_change(&self, user: &User) -> bool {
        user.name == self.user || user.admin || user.manage_streams
    }

    /// Like [`Stream::may_change`], with the reason.
    pub fn check_change(&self, user: &User) -> Result<(), StreamError> {
        let why = "it is another user's, which needs the right manage_streams";
        if self.may_change(user) { Ok(()) } else { Err(refuse(user, "change stream", &self.config.name, why)) }
    }
}

fn refuse(user: &User, action: &str, what: &str, why: &str) -> StreamError {
    let [user, what] = [&*user.name, what].map(|text| quote(text.as_bytes()));
    StreamError::forbidden(format_args!("user {user} may not {action} {what}; {why}"))
}

/// Checks that a stream with these settings reads and writes only what the user may.
pub fn check_rights(user: &User, config: &StreamConfig, streams: &StreamIndex) -> Result<(), StreamError> {
    let may_read = || format!("it may read {}", user.read.summary());
    if let Some(subject) = config.subjects.iter().find(|subject| !covers(&user.read, subject.pattern())) {
        return Err(refuse(user, "keep a stream of", subject.as_str(), &may_read()));
    }
    for origin in config.origins() {
        let filters = Vec::from_iter(origin.filters().cloned());
        let is_allowed = match streams.by_name.get(&origin.name) {
            Some(stream) => stream.may_read(user, &filters),
            None if filters.is_empty() => covers(&user.read, &Pattern::trusted(">")),
            None => filters.iter().all(|filter| covers(&user.read, filter.pattern())),
        };
        if !is_allowed {
            return Err(refuse(user, "copy stream", &origin.name, &may_read()));
        }
    }
    // A message that is stored under a new subject reaches that subject's readers, just as a published one does.
    let renames = config.origins().flat_map(|origin| &origin.subject_transforms).chain(&config.subject_transform);
    let mut written = renames.filter(|it| !it.is_identity()).chain(config.republish.iter().map(|it| &it.transform));
    match written.find(|transform| !covers(&user.write, &transform.results())) {
        Some(transform) => {
            let why = format!("it may write {}", user.write.summary());
            Err(refuse(user, "have a stream write to", &transform.results().to_string(), &why))
        }
        None => Ok(()),
    }
}
