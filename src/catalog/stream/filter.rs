//! The patterns in the settings of streams and consumers, which are written as NATS writes them.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::address::{Pattern, Step, Subject, SubjectError};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct SubjectFilter {
    text: Box<str>,
    pattern: Pattern,
    /// The length of the text that every matching subject starts with.
    prefix_len: usize,
    shape: Shape,
}

/// Most filters can be matched by comparing bytes, which matters when a stream is read through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shape {
    Literal,
    Prefix,
    Other,
}

impl SubjectFilter {
    pub fn new(text: &str) -> Result<Self, SubjectError> {
        // Each get of a key makes a filter, so the usual subject is spared being read as a pattern.
        let plain = Subject::plain(text.as_bytes()).or_else(|| Subject::plain_after_dollar(text.as_bytes()));
        if let Some(subject) = plain.filter(|_| !text.contains('>')) {
            return Ok(Self::only(subject));
        }
        // A NATS line cannot carry such a subject, and the native rules name the fault.
        if text.len() > Subject::MAX_NATS_BYTES || text.contains([' ', '\t', '\r', '\n']) {
            Subject::new(text)?;
        }
        Ok(Self::of(text, Pattern::nats(text.as_bytes())?))
    }

    /// Makes the filter that matches this subject alone.
    pub fn only(subject: Subject<'_>) -> Self {
        let (text, pattern) = (subject.as_str(), Pattern::literal(subject));
        Self { text: text.into(), pattern, prefix_len: text.len(), shape: Shape::Literal }
    }

    fn of(text: &str, pattern: Pattern) -> Self {
        let literal = pattern.literal_start().len();
        let prefix_len = (literal + usize::from(literal > 0)).min(pattern.as_str().len());
        let shape = match pattern.ahead_of_tail() {
            _ if literal == pattern.as_str().len() => Shape::Literal,
            Some(head) if head.len() == prefix_len => Shape::Prefix,
            _ => Shape::Other,
        };
        Self { text: text.into(), pattern, prefix_len, shape }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn pattern(&self) -> &Pattern {
        &self.pattern
    }

    /// Gives the one subject that it matches, if it has no wildcard.
    pub fn literal(&self) -> Option<Subject<'_>> {
        (self.shape == Shape::Literal).then(|| Subject::trusted(self.pattern.as_str().as_bytes()))
    }

    #[inline]
    pub fn matches(&self, subject: Subject<'_>) -> bool {
        let (bytes, prefix) = (subject.as_bytes(), &self.pattern.as_str().as_bytes()[..self.prefix_len]);
        match self.shape {
            Shape::Literal => bytes == prefix,
            Shape::Prefix => bytes.starts_with(prefix),
            Shape::Other => bytes.starts_with(prefix) && self.pattern.matches(subject),
        }
    }

    /// Whether a subject passes any of the filters. Where there are none, every subject passes.
    #[inline]
    pub fn any_matches(filters: &[Self], subject: Subject<'_>) -> bool {
        filters.is_empty() || filters.iter().any(|filter| filter.matches(subject))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        overlap(&self.pattern, &other.pattern)
    }

    pub(super) fn any_is_within_another<'a>(filters: impl Iterator<Item = &'a Self> + Clone) -> bool {
        let all = filters.map(Self::pattern).enumerate();
        all.clone().any(|(index, inner)| all.clone().any(|(other, outer)| index != other && is_within(inner, outer)))
    }
}

/// Whether some subject matches both. Whatever follows a `#` is taken to fit, which is exact for NATS's patterns.
pub(super) fn overlap(a: &Pattern, b: &Pattern) -> bool {
    let (mut a, mut b) = (a.steps(), b.steps());
    loop {
        match (a.next(), b.next()) {
            (None, None) | (Some(Step::Many), _) | (_, Some(Step::Many)) => return true,
            (Some(a), Some(b)) if a == b || a == Step::One || b == Step::One => {}
            _ => return false,
        }
    }
}

/// Whether `outer` matches all that `inner` does. Both must be NATS's patterns.
pub(super) fn is_within(inner: &Pattern, outer: &Pattern) -> bool {
    let (mut inner, mut outer) = (inner.steps(), outer.steps());
    loop {
        match (inner.next(), outer.next()) {
            (None, None) | (_, Some(Step::Many)) => return true,
            (Some(inner), Some(outer)) if inner == outer || outer == Step::One && inner != Step::Many => {}
            _ => return false,
        }
    }
}

impl TryFrom<String> for SubjectFilter {
    type Error = SubjectError;

    fn try_from(text: String) -> Result<Self, SubjectError> {
        Self::new(&text)
    }
}

impl From<SubjectFilter> for String {
    fn from(filter: SubjectFilter) -> Self {
        filter.text.into()
    }
}

impl fmt::Display for SubjectFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}
