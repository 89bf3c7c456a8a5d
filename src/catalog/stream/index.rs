//! Finds a stream by its name, or by a subject that it keeps.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::config::{Stream, StreamId};
use super::filter::SubjectFilter;
use crate::address::{Address, Filter, Pattern};
use crate::routing::FilterMap;

#[derive(Default)]
pub struct StreamIndex {
    pub by_name: BTreeMap<Arc<str>, Arc<Stream>>,
    pub by_subject: FilterMap<Vec<Arc<Stream>>>,
    /// Each subject of each stream, by the words before its first wildcard, its stream and its index there.
    by_start: BTreeMap<(Box<str>, StreamId, usize), Arc<Stream>>,
}

fn filters_of(stream: &Stream) -> impl Iterator<Item = Filter> {
    stream.config.subjects.iter().map(|subject| Filter::Subjects(subject.pattern().clone()))
}

fn starts_of(stream: &Stream) -> impl Iterator<Item = (Box<str>, StreamId, usize)> {
    let subjects = stream.config.subjects.iter().enumerate();
    subjects.map(|(index, subject)| (subject.pattern().literal_start().into(), stream.id, index))
}

impl StreamIndex {
    /// Adds or replaces the stream of this name, or with `None` removes it.
    pub fn set(&mut self, name: &str, stream: Option<&Arc<Stream>>) {
        if let Some(old) = self.by_name.remove(name) {
            starts_of(&old).for_each(|key| _ = self.by_start.remove(&key));
            for filter in filters_of(&old) {
                self.by_subject.change(&filter, |streams, _| streams.retain(|it| it.id != old.id));
            }
        }
        let Some(stream) = stream else { return };
        self.by_name.insert(stream.config.name.clone(), stream.clone());
        self.by_start.extend(starts_of(stream).map(|key| (key, stream.clone())));
        for filter in filters_of(stream) {
            self.by_subject.change(&filter, |streams, _| streams.push(stream.clone()));
        }
    }

    /// Gives the streams' subjects that may overlap a pattern, going by the words before their first wildcards.
    pub fn near<'a>(&'a self, pattern: &Pattern) -> impl Iterator<Item = (&'a Arc<Stream>, &'a SubjectFilter)> {
        let start = pattern.literal_start();
        let from = |start: &str| self.by_start.range((start.into(), StreamId(0), 0)..);
        let ends = start.match_indices('.').map(|(end, _)| end).chain((!start.is_empty()).then_some(0));
        let shorter = ends.flat_map(move |end| from(&start[..end]).take_while(move |(key, _)| *key.0 == start[..end]));
        let longer = from(start).take_while(move |(key, _)| key.0.starts_with(start));
        shorter.chain(longer).map(|((.., index), stream)| (stream, &stream.config.subjects[*index]))
    }

    /// No two streams have a subject in common, so there is at most one.
    #[inline]
    pub fn keeping(&mut self, address: Address<'_>) -> Option<&Arc<Stream>> {
        match address {
            Address::Subject(subject) if subject.inbox().is_none() => self.by_subject.matches(address).next()?.first(),
            _ => None,
        }
    }
}
