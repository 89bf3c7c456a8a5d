//! Subject transforms, which make a new subject out of the words that a pattern's wildcards have matched.

use std::borrow::Cow;
use std::io::Write;

use percent_encoding::percent_decode;
use serde::{Deserialize, Serialize};

use super::filter::SubjectFilter;
use crate::address::escape::{escape, escape_word, unescape};
use crate::address::{Pattern, Step, Subject};

/// Turns each subject that matches `src` into `dest`, as in `orders.*` to `eu.{{wildcard(1)}}`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "Written", into = "Written")]
pub struct Transform {
    pub src: SubjectFilter,
    /// An empty one leaves the subject as it is.
    pub dest: Box<str>,
    /// Clients compare what they get back with what they sent, so a source that was left out stays out.
    has_src: bool,
    parts: Vec<Part>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Written {
    src: String,
    dest: String,
}

/// One word of a destination. Each place is the index of a word in the subject.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Part {
    Literal(Box<str>),
    /// All the words from this place on.
    Tail(usize),
    Word(usize),
    /// A hash of the words at these places, or with none of the whole subject, modulo the count.
    Partition(u32, Vec<usize>),
    Cut(usize, Cut, usize),
    Split(usize, Box<str>),
}

/// How a word is cut at a number of bytes from one of its ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Cut {
    Left,
    Right,
    SplitFromLeft,
    SplitFromRight,
    SliceFromLeft,
    SliceFromRight,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TransformError {
    #[error("{0}")]
    Source(String),
    #[error("{0}")]
    Destination(String),
}

impl Transform {
    /// An empty `src` matches every subject.
    pub fn new(src: &str, dest: &str) -> Result<Self, TransformError> {
        let filter = SubjectFilter::new(if src.is_empty() { ">" } else { src });
        let filter = filter.map_err(|error| TransformError::Source(error.to_string()))?;
        let parts = read_parts(filter.as_str(), dest).map_err(TransformError::Destination)?;
        Ok(Self { src: filter, dest: dest.into(), has_src: !src.is_empty(), parts })
    }

    /// Replaces `out` with the new subject. It is false if `src` does not match, or the result is not a subject.
    pub fn apply(&self, subject: Subject<'_>, out: &mut Vec<u8>) -> bool {
        if !self.src.matches(subject) {
            return false;
        }
        out.clear();
        if self.parts.is_empty() {
            out.extend_from_slice(subject.as_bytes());
            return true;
        }
        for part in &self.parts {
            part.write(subject, out);
            out.push(b'.');
            if out.len() > Subject::MAX_NATS_BYTES + 1 {
                return false;
            }
        }
        out.pop();
        if Subject::plain(out).is_none() {
            let raw = std::mem::take(out);
            if raw.starts_with(b"$CH.") || raw.split(|&byte| byte == b'.').any(<[u8]>::is_empty) {
                return false;
            }
            escape(&raw, out);
        }
        Subject::escaped(out).is_ok()
    }

    /// Gives a pattern that matches every subject that it can make.
    pub fn results(&self) -> Pattern {
        if self.parts.is_empty() {
            return self.src.pattern().clone();
        }
        let mut steps = Vec::new();
        for part in &self.parts {
            match part {
                Part::Literal(word) => escape_word(word.as_bytes(), &mut steps),
                Part::Word(_) | Part::Partition(..) | Part::Cut(_, Cut::Left | Cut::Right, _) => steps.push(b'*'),
                Part::Tail(_) | Part::Cut(..) | Part::Split(..) => steps.extend_from_slice(b"*.#"),
            }
            steps.push(b'.');
        }
        steps.pop();
        Pattern::trusted(str::from_utf8(&steps).expect("escaping leaves UTF-8"))
    }

    /// Whether it gives every subject back as it is.
    pub fn is_identity(&self) -> bool {
        let same = |(place, (part, step)): (usize, (&Part, Step<'_>))| match (part, step) {
            (Part::Literal(word), Step::Word(other)) => **word == *other,
            (Part::Word(from) | Part::Tail(from), _) => *from == place,
            _ => false,
        };
        let is_as_long = self.parts.len() == self.src.as_str().split('.').count();
        self.parts.is_empty() || is_as_long && self.parts.iter().zip(self.src.pattern().steps()).enumerate().all(same)
    }
}

fn read_parts(src: &str, dest: &str) -> Result<Vec<Part>, String> {
    if dest.is_empty() {
        return Ok(Vec::new());
    }
    let stars = Vec::from_iter(src.split('.').enumerate().filter(|(_, word)| *word == "*").map(|(place, _)| place));
    let [src_tail, dest_tail] = [src, dest].map(|text| text.rsplit('.').next() == Some(">"));
    let last = dest.split('.').count() - 1;
    let read = |(index, word): (usize, &str)| match word {
        ">" if index == last => Ok(Part::Tail(src.split('.').count() - 1)),
        _ if word.starts_with("{{") && word.ends_with("}}") => read_function(word, &stars),
        _ if matches!(word, "" | "*" | ">") || word.contains(char::is_whitespace) => Err("invalid subject".into()),
        _ => match word.strip_prefix('$').and_then(|number| number.parse().ok()) {
            Some(number) => place_of(number, &stars).map(Part::Word),
            None => Ok(Part::Literal(word.into())),
        },
    };
    if src_tail != dest_tail || dest.starts_with("$CH.") || dest.len() > Subject::MAX_NATS_BYTES {
        return Err("invalid subject".into());
    }
    dest.split('.').enumerate().map(read).collect()
}

/// Finds the word that the source's `number`th `*` matches, counting from 1.
fn place_of(number: usize, stars: &[usize]) -> Result<usize, String> {
    let place = number.checked_sub(1).and_then(|index| stars.get(index));
    place.copied().ok_or_else(|| format!("invalid mapping destination: wildcard index out of range in ${number}"))
}

fn read_function(word: &str, stars: &[usize]) -> Result<Part, String> {
    let refuse = |why: &str| format!("invalid mapping destination: {why} in {word}");
    let call = word[2..word.len() - 2].trim().strip_suffix(')').and_then(|call| call.split_once('('));
    let (name, arguments) = call.ok_or_else(|| refuse("unknown function"))?;
    let arguments = Vec::from_iter(arguments.split(',').map(str::trim));
    let invalid = || refuse("function argument is invalid or in the wrong format");
    let number = |text: &str| text.parse::<u32>().map_err(|_| invalid());
    let place = |text: &str| place_of(number(text)? as usize, stars);
    let cut = |cut| match arguments[..] {
        [word, bytes] => Ok(Part::Cut(place(word)?, cut, number(bytes)? as usize)),
        _ => Err(refuse("wrong number of arguments")),
    };
    match (name.trim().to_ascii_lowercase().as_str(), &arguments[..]) {
        ("wildcard", [word]) => place(word).map(Part::Word),
        ("partition", [count, words @ ..]) => {
            Ok(Part::Partition(number(count)?, words.iter().map(|word| place(word)).collect::<Result<_, _>>()?))
        }
        ("split", [_, at]) if at.is_empty() || at.contains(char::is_whitespace) => Err(invalid()),
        ("split", [word, at]) => Ok(Part::Split(place(word)?, (*at).into())),
        ("wildcard" | "split", _) => Err(refuse("wrong number of arguments")),
        ("left", _) => cut(Cut::Left),
        ("right", _) => cut(Cut::Right),
        ("splitfromleft", _) => cut(Cut::SplitFromLeft),
        ("splitfromright", _) => cut(Cut::SplitFromRight),
        ("slicefromleft", _) => cut(Cut::SliceFromLeft),
        ("slicefromright", _) => cut(Cut::SliceFromRight),
        ("random", _) => Err(refuse("random is not supported; use partition")),
        _ => Err(refuse("unknown function")),
    }
}

impl Part {
    /// Appends its words without escapes, since a cut must not fall inside one.
    fn write(&self, subject: Subject<'_>, out: &mut Vec<u8>) {
        let word = |place: usize| Cow::from(percent_decode(subject.words().nth(place).unwrap_or_default()));
        match self {
            Self::Literal(text) => out.extend_from_slice(text.as_bytes()),
            Self::Tail(place) => {
                let start = subject.words().take(*place).map(|word| word.len() + 1).sum();
                unescape(&subject.as_bytes()[start..], out);
            }
            Self::Word(place) => out.extend_from_slice(&word(*place)),
            Self::Partition(count, places) => {
                // This is 32-bit FNV-1a, so that a subject has the partition that nats-server gives it.
                let add = |hash: u32, byte: &u8| (hash ^ u32::from(*byte)).wrapping_mul(16_777_619);
                let whole = places.is_empty().then(|| Cow::from(percent_decode(subject.as_bytes())));
                let keys = places.iter().map(|place| word(*place)).chain(whole);
                let hash = keys.fold(2_166_136_261, |hash, key| key.iter().fold(hash, add));
                write!(out, "{}", hash.checked_rem(*count).unwrap_or(0)).expect("a vector takes a write");
            }
            Self::Cut(place, cut, bytes) => cut.write(&word(*place), *bytes, out),
            Self::Split(place, at) => {
                let word = word(*place);
                let text = String::from_utf8_lossy(&word);
                join(text.split(&**at).map(str::as_bytes), out);
            }
        }
    }
}

impl Cut {
    fn write(self, word: &[u8], bytes: usize, out: &mut Vec<u8>) {
        if bytes == 0 || bytes >= word.len() {
            return out.extend_from_slice(word);
        }
        let rest = word.len() - bytes;
        match self {
            Self::Left => out.extend_from_slice(&word[..bytes]),
            Self::Right => out.extend_from_slice(&word[rest..]),
            Self::SplitFromLeft => join([&word[..bytes], &word[bytes..]].into_iter(), out),
            Self::SplitFromRight => join([&word[..rest], &word[rest..]].into_iter(), out),
            Self::SliceFromLeft => join(word.chunks(bytes), out),
            Self::SliceFromRight => join(word.rchunks(bytes).rev(), out),
        }
    }
}

/// Appends the words that are not empty, with dots between them.
fn join<'a>(words: impl Iterator<Item = &'a [u8]>, out: &mut Vec<u8>) {
    for (index, word) in words.filter(|word| !word.is_empty()).enumerate() {
        out.extend((index > 0).then_some(b'.'));
        out.extend_from_slice(word);
    }
}

impl TryFrom<Written> for Transform {
    type Error = TransformError;

    fn try_from(written: Written) -> Result<Self, TransformError> {
        Self::new(&written.src, &written.dest)
    }
}

impl From<Transform> for Written {
    fn from(transform: Transform) -> Self {
        Self { src: if transform.has_src { transform.src.into() } else { String::new() }, dest: transform.dest.into() }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn applied(src: &str, dest: &str, subject: &str) -> Option<String> {
        let (transform, mut out) = (Transform::new(src, dest).unwrap(), Vec::new());
        transform.apply(Subject::escaped(subject).unwrap(), &mut out).then(|| String::from_utf8(out).unwrap())
    }

    #[test]
    fn each_function_makes_its_words() {
        for (src, dest, subject, wanted) in [
            ("", "eu.>", "a.b", "eu.a.b"),
            ("a.*.*.>", "$2.{{ Wildcard(1) }}.>", "a.b.c.d.e", "c.b.d.e"),
            ("a.*", "", "a.b", "a.b"),
            ("*", "{{partition(1000,1)}}", "a", "220"),
            ("*", "{{splitFromLeft(1,2)}}", "12345", "12.345"),
            ("*", "{{splitFromRight(1,2)}}", "12345", "123.45"),
            ("*", "{{sliceFromLeft(1,2)}}", "12345", "12.34.5"),
            ("*", "{{sliceFromRight(1,2)}}", "12345", "1.23.45"),
            ("*", "{{left(1,2)}}.{{right(1,9)}}", "a%2Cb", "a%2C.a%2Cb"),
            ("*", "{{split(1,-)}}", "-a--b-", "a.b"),
        ] {
            assert_eq!(applied(src, dest, subject).as_deref(), Some(wanted), "{dest}");
        }
    }

    #[test]
    fn a_result_that_is_no_subject_is_not_given() {
        assert_eq!(applied("a.*", "$1", "b.c"), None);
        assert_eq!(applied("*", "{{split(1,-)}}", "--"), None);
        assert_eq!(applied("*", "{{left(1,1)}}", "é"), None);
        assert_eq!(applied("a.>", ">", "a.$CH.b"), None);
    }

    #[test]
    fn a_destination_that_cannot_be_made_is_refused() {
        for dest in ["$2", "$0", "*", "a.>", "a..b", "a b", "{{}}", "{{up(1)}}", "{{left(1)}}", "{{random(3)}}"] {
            assert!(matches!(Transform::new("a.*", dest), Err(TransformError::Destination(_))), "{dest}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_result_is_among_those_that_the_rights_were_checked_for(
            src in r"(a|\*)(\.(a|\*)){0,2}(\.>)?",
            dest in r"((b|#|\$[0-2]|\{\{(left|split|sliceFromRight|partition)\([12],[12]\)\}\})\.){1,3}(c|>)",
            subject in r"(a|1é%2C2)(\.(a|121)){0,3}",
        ) {
            let mut out = Vec::new();
            if let Ok(transform) = Transform::new(&src, &dest)
                && transform.apply(Subject::escaped(&subject).unwrap(), &mut out)
            {
                prop_assert!(transform.results().matches(Subject::escaped(&out).unwrap()));
            }
        }
    }
}
