//! Words what is wrong with a config file, and finds the line and the key. The rules themselves are left to each
//! setting's module.

use serde_path_to_error::Segment;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

/// Each pair has what serde says that it expects, and the remedy in the words of someone who writes TOML. serde gives
/// its errors only as text.
const REMEDIES: [(&str, &str); 7] = [
    ("usize", "write a whole number above 0"),
    ("a nonzero", "write a whole number above 0"),
    ("a boolean", "write true or false, without quotes"),
    ("a string", "write text in quotes"),
    ("path string", "write a path in quotes"),
    ("a sequence", "write a list in square brackets, or for a policy a [[policy]] table"),
    ("struct", "write a table, with its name in square brackets and its keys beneath"),
];

/// An error in the config file, as one line of text.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(super) String);

impl ConfigError {
    /// Makes the error for a value that was read, and breaks a rule. `path` has the keys and array indexes that lead to
    /// it, and `why` names its key.
    pub(super) fn at(text: &str, path: &[&str], why: &str) -> Self {
        Self(line_of(text, path).map_or_else(|| why.into(), |line| format!("line {line}: {why}")))
    }

    pub(super) fn of_syntax(text: &str, error: &toml::de::Error) -> Self {
        let line = line_at(text, error.span().map_or(0, |span| span.start));
        let written = text.lines().nth(line - 1).unwrap_or_default();
        let key = written.split_once('=').map_or("", |(key, _)| key.trim_start_matches('\u{feff}').trim());
        let odd_blank = written.chars().find(|it| it.is_whitespace() && !it.is_ascii()).map(u32::from);
        let advice = odd_blank.map(|code| format!("; replace the line's U+{code:04X} with a plain space"));
        Self::new(line, key, &(error.message().to_owned() + &advice.unwrap_or_default()))
    }

    pub(super) fn of_value(text: &str, error: &serde_path_to_error::Error<toml::de::Error>) -> Self {
        let message = error.inner().message();
        let mut line = line_at(text, error.inner().span().map_or(0, |span| span.start));
        if let Some(suggestion) = suggest(message) {
            return Self::new(line, "", &suggestion);
        }
        let (mut path, mut keys) = (Vec::new(), Vec::new());
        for segment in error.path() {
            match segment {
                Segment::Seq { index } => path.push(index.to_string()),
                Segment::Map { key } => [&mut path, &mut keys].into_iter().for_each(|all| all.push(key.clone())),
                _ => {}
            }
        }
        let mut message = message;
        // A table is checked as a whole once its keys have been read, so only the message says which is at fault.
        if let Some(value) = find(text, &path)
            && let Some(table) = value.get_ref().as_table()
            && let Some((key, value)) = words_of(message).find_map(|word| Some((word, table.get(word)?)))
        {
            line = line_at(text, value.span().start);
            keys.push(key.into());
            message = message.strip_prefix(key).and_then(|rest| rest.strip_prefix(": ")).unwrap_or(message);
        }
        let reworded = message.rsplit_once(", expected ").and_then(|(cause, wanted)| {
            REMEDIES.iter().find(|(rust, _)| wanted.starts_with(rust)).map(|(_, remedy)| format!("{cause}; {remedy}"))
        });
        Self::new(line, &keys.join("."), reworded.as_deref().unwrap_or(message))
    }

    fn new(line: usize, key: &str, message: &str) -> Self {
        let colon = if key.is_empty() { "" } else { ": " };
        Self(format!("line {line}: {key}{colon}{message}").replace('\n', "; "))
    }
}

/// Returns the line of the value at `path`, if the file has one.
pub fn line_of(text: &str, path: &[&str]) -> Option<usize> {
    find(text, path).map(|value| line_at(text, value.span().start))
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

fn find<'t>(text: &'t str, path: &[impl AsRef<str>]) -> Option<Spanned<DeValue<'t>>> {
    let (root, (first, rest)) = (DeTable::parse(text).ok()?, path.split_first()?);
    let step = rest.iter().map(AsRef::as_ref).try_fold(root.get_ref().get(first.as_ref())?, |value, step| {
        value.get_ref().get(step).or_else(|| value.get_ref().get(step.parse::<usize>().ok()?))
    });
    step.cloned()
}

/// Returns the words of a message that are outside its quotations, as candidates for the key at fault. The keys of a
/// policy's scope come last, since the scope is at fault if no key is named.
fn words_of(message: &str) -> impl Iterator<Item = &str> {
    let words = message.split('"').step_by(2).flat_map(|part| part.split(|it: char| !it.is_alphabetic() && it != '_'));
    words.filter(|word| !word.is_empty()).chain(["subjects", "channels", "queues"])
}

/// Rewrites serde's "unknown field `a`, expected one of `b`, `c`" to name the nearest key.
fn suggest(message: &str) -> Option<String> {
    let (unknown, expected) = message.strip_prefix("unknown field `")?.rsplit_once("`, expected")?;
    let known: Vec<_> = expected.split('`').skip(1).step_by(2).collect();
    let likeness = |key: &str| strsim::jaro_winkler(&unknown.to_lowercase(), key);
    let nearest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    let guess = if likeness(nearest) > 0.7 { format!("; did you mean {nearest:?}?") } else { ".".into() };
    Some(format!("unknown key {unknown:?}{guess} The keys here are {}", known.join(", ")))
}
