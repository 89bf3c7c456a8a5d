//! Checks how a stream fits with the others: no subject is kept twice, and no message goes round for ever.

use std::collections::BTreeSet;

use super::config::{Source, StreamConfig};
use super::error::StreamError;
use super::filter::{SubjectFilter, overlap};
use super::index::StreamIndex;
use crate::address::Pattern;

/// Settings that take more comparisons than this are refused, so that checking them cannot hold up a shard.
const MAX_EFFORT: usize = 1_000_000;

/// A stream's new settings among the streams as they are, with the work that has gone into checking them.
struct Check<'a> {
    config: &'a StreamConfig,
    streams: &'a StreamIndex,
    effort: usize,
}

/// Gives the cause if a stream with these settings cannot stand beside the others.
pub fn check_relations(config: &StreamConfig, streams: &StreamIndex) -> Result<(), StreamError> {
    let mut check = Check { config, streams, effort: 0 };
    // A stream that copied both another and its mirror would get each message twice, and nats-server calls that a cycle.
    let mirrored = config.origins().filter_map(|source| streams.by_name.get(&source.name)?.config.mirror.as_ref());
    let copies_twice = mirrored.into_iter().any(|origin| config.origins().any(|source| source.name == origin.name));
    if copies_twice || check.copies_itself()? {
        return Err(StreamError::invalid("detected cycle"));
    }
    if check.republishes_to_itself()? {
        return Err(StreamError::invalid("stream configuration for republish destination forms a cycle"));
    }
    for subject in &config.subjects {
        if !check.others_keeping(subject.pattern())?.is_empty() {
            return Err(StreamError::new(400, 10065, "subjects overlap with an existing stream"));
        }
    }
    Ok(())
}

impl<'a> Check<'a> {
    fn spend(&mut self, steps: usize) -> Result<(), StreamError> {
        self.effort += steps;
        let why = "too many other streams must be compared with this one; give it fewer wildcards or sources";
        if self.effort > MAX_EFFORT { Err(StreamError::invalid(why)) } else { Ok(()) }
    }

    fn others_keeping(&mut self, pattern: &Pattern) -> Result<Vec<&'a StreamConfig>, StreamError> {
        let mut found = Vec::new();
        for (stream, subject) in self.streams.near(pattern) {
            self.spend(1 + pattern.as_str().len().min(subject.as_str().len()) / 32)?;
            if stream.config.name != self.config.name && overlap(pattern, subject.pattern()) {
                found.push(&stream.config);
            }
        }
        Ok(found)
    }

    /// Follows each of its origins back, for as long as a message could pass from one copy into the next.
    fn copies_itself(&mut self) -> Result<bool, StreamError> {
        let (mut ahead, mut seen) = (Vec::from_iter(self.config.origins()), BTreeSet::new());
        while let Some(later) = ahead.pop() {
            let is_back = later.name == self.config.name;
            let other = self.streams.by_name.get(&later.name).map(|stream| &stream.config);
            let Some(stream) = is_back.then_some(self.config).or(other) else { continue };
            for (index, earlier) in stream.origins().enumerate() {
                self.spend(1 + earlier.filters().count() * later.filters().count())?;
                match stream.subject_transform.is_some() || may_pass(earlier, later) {
                    true if is_back => return Ok(true),
                    true if seen.insert((&stream.name, index)) => ahead.push(earlier),
                    _ => {}
                }
            }
        }
        Ok(false)
    }

    fn republishes_to_itself(&mut self) -> Result<bool, StreamError> {
        let (mut ahead, mut seen) = (vec![self.config], BTreeSet::new());
        while let Some(stream) = ahead.pop() {
            let Some(results) = stream.republish.as_ref().map(|it| it.transform.results()) else { continue };
            self.spend(self.config.subjects.len())?;
            if self.config.subjects.iter().any(|subject| overlap(subject.pattern(), &results)) {
                return Ok(true);
            }
            ahead.extend(self.others_keeping(&results)?.into_iter().filter(|other| seen.insert(&other.name)));
        }
        Ok(false)
    }
}

/// Whether a message that `earlier` has copied can be one that `later` copies.
fn may_pass(earlier: &Source, later: &Source) -> bool {
    let is_taken = |copied: Pattern| later.filters().map(SubjectFilter::pattern).any(|it| overlap(it, &copied));
    later.filters().next().is_none() || earlier.copied_subjects().into_iter().any(is_taken)
}
