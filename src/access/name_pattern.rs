//! The regular expressions by which AMQP's permissions and policies select names. They match as RabbitMQ's do.

use std::borrow::Cow;
use std::sync::Arc;

use fancy_regex::BytesMode;
use serde::{Deserialize, Serialize};

const MAX_COMPILED_BYTES: usize = 256 * 1024;
/// How often one match may backtrack. The usual patterns need a few steps for each of a name's 255 bytes.
const MAX_BACKTRACKS: usize = 4096;

/// The bytes of `\w` and of `\W` in Erlang, which counts Latin-1's letters as word characters. Each list has a class at
/// both ends, so that a hyphen beside it does not form a range.
const WORD: &str = r"\w\xAA\xB5\xBA\xC0-\xD6\xD8-\xF6\xF8-\xFF\d";
const NOT_WORD: &str = r"\s\x00-\x2F\x3A-\x40\x5B-\x5E\x60\x7B-\xA9\xAB-\xB4\xB6-\xB9\xBB-\xBF\xD7\xF7\s";

/// A regular expression for AMQP names. As in RabbitMQ it matches bytes, anywhere in a name, and an empty one matches
/// none.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct NamePattern {
    text: Arc<str>,
    engine: Engine,
}

#[derive(Clone, Debug)]
enum Engine {
    /// This engine takes linear time and never gives up, so it is used for every pattern that it can read.
    Linear(regex_lite::Regex),
    /// This engine is used for the patterns that have lookaround or a backreference.
    Backtracking(Arc<fancy_regex::Regex>),
}

impl NamePattern {
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Whether a name matches. A name that cannot be decided does not match, so that it gains no right.
    pub fn matches(&self, name: impl AsRef<[u8]>) -> bool {
        self.try_match(name).unwrap_or(false)
    }

    /// Gives `None` if the name takes too long to decide, or cannot be decided as RabbitMQ would.
    pub fn try_match(&self, name: impl AsRef<[u8]>) -> Option<bool> {
        let name = name.as_ref();
        match &self.engine {
            Engine::Linear(regex) => Some(!self.text.is_empty() && regex.is_match(&as_latin1(name))),
            // RabbitMQ's `$` also matches before a last line feed, so `(?!secret$)` would let more through here.
            Engine::Backtracking(_) if name.ends_with(b"\n") && self.text.contains('$') => None,
            Engine::Backtracking(regex) => regex.is_match(name).ok(),
        }
    }

    /// Splits a pattern into escapes, openings of groups and classes, and single characters. Each item is whether the
    /// token is inside brackets, the token, and the pattern's text from the token on.
    pub fn tokens(mut rest: &str) -> impl Iterator<Item = (bool, &str, &str)> {
        let mut is_in_class = false;
        std::iter::from_fn(move || {
            let (was_in_class, from) = (is_in_class, rest);
            let through = |end: char| from.find(end).map_or(1, |at| at + 1);
            let len = match (is_in_class, from.as_bytes()) {
                (_, []) => return None,
                (_, [b'\\', _, ..]) => 1 + from[1..].chars().next()?.len_utf8(),
                (false, [b'(', b'?', b'<', b'=' | b'!', ..]) => 4,
                (false, [b'(', b'?', b'<', ..] | [b'(', b'?', b'P', b'<', ..]) => through('>'),
                (false, [b'[', after @ ..]) => {
                    is_in_class = true;
                    let start = if after.starts_with(b"^") { 2 } else { 1 };
                    start + usize::from(from[start..].starts_with(']'))
                }
                (true, [b'[', b':', ..]) => through(']'),
                (true, [b']', ..]) => {
                    is_in_class = false;
                    1
                }
                _ => from.chars().next()?.len_utf8(),
            };
            rest = &from[len..];
            Some((was_in_class, &from[..len], from))
        })
    }

    /// The steps to charge to a turn's budget for matching a name of this length.
    pub fn cost(&self, len: usize) -> usize {
        64 + len + if matches!(self.engine, Engine::Backtracking(_)) { MAX_BACKTRACKS } else { 0 }
    }
}

/// Gives each byte a character of its own, since the linear engine reads only text.
fn as_latin1(name: &[u8]) -> Cow<'_, str> {
    if name.is_ascii() { String::from_utf8_lossy(name) } else { name.iter().copied().map(char::from).collect() }
}

/// Rewrites a pattern so that it treats each byte as RabbitMQ does.
fn for_bytes(text: &str) -> String {
    let rewrite = |(is_in_class, token, _): (bool, &str, &str)| match token {
        r"\w" | r"\W" => {
            let bytes = if token == r"\w" { WORD } else { NOT_WORD };
            if is_in_class { bytes.into() } else { format!("[{bytes}]") }
        }
        _ if token.starts_with(|first: char| first.is_ascii()) => token.into(),
        _ => token.bytes().map(|byte| format!(r"\x{byte:02X}")).collect::<Vec<_>>().concat(),
    };
    NamePattern::tokens(text).map(rewrite).collect()
}

impl TryFrom<String> for NamePattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let rewritten = for_bytes(&text);
        // Rewriting turns a character into up to four bytes, which must not make a stored pattern too large to load.
        let limit = if rewritten == text { MAX_COMPILED_BYTES } else { 4 * MAX_COMPILED_BYTES };
        if let Ok(regex) = regex_lite::RegexBuilder::new(&rewritten).size_limit(limit).build() {
            return Ok(Self { text: text.into(), engine: Engine::Linear(regex) });
        }
        let regex = fancy_regex::RegexBuilder::new(&rewritten)
            .bytes_mode(BytesMode::Ascii)
            .backtrack_limit(MAX_BACKTRACKS)
            .delegate_size_limit(MAX_COMPILED_BYTES)
            .max_prog_size(1024)
            .build();
        let regex = regex.map_err(|error| format!("{text:?} is not a usable regular expression: {error}"))?;
        Ok(Self { text: text.into(), engine: Engine::Backtracking(Arc::new(regex)) })
    }
}

impl From<NamePattern> for String {
    fn from(pattern: NamePattern) -> Self {
        pattern.as_str().into()
    }
}

impl Default for NamePattern {
    fn default() -> Self {
        Self::try_from(String::new()).expect("it is a regular expression")
    }
}

impl PartialEq for NamePattern {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for NamePattern {}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(text: &str) -> NamePattern {
        NamePattern::try_from(text.to_owned()).unwrap()
    }

    #[test]
    fn lookaround_and_backreferences_work_on_names_of_any_length() {
        let long = "é".repeat(127);
        for (text, matching, other) in [
            (r"^(?!amq\.).*", &*long, "amq.gen-1"),
            (r"^((?!secret).)*$", &*long, "top.secret.a"),
            (r"(?i)^(?!AMQ)\w+\b", "orders", "amq"),
            (r"^(?!é)", "e", "é"),
            (r"(?<!\.dead)$", "orders", "orders.dead"),
            (r"^(\w+)\.\1$", "a.a", "a.b"),
        ] {
            let results = [matching, other].map(|name| pattern(text).try_match(name));
            assert_eq!(results, [Some(true), Some(false)], "{text}");
        }
    }

    /// The results are those of Erlang's `re`, which RabbitMQ uses.
    #[test]
    fn both_engines_match_bytes_as_rabbitmq_does() {
        for (text, matching, other) in [
            (r"^u.$", "ue", "ué"),
            (r"^.{1,3}$", "éa", "ééé"),
            (r"^[^é]+$", "e", "è"),
            (r"^\W+$", "-", "é"),
            (r"^[\W]+$", "-", "é"),
            (r"^\w+$", "ê", "é"),
            (r"^[^\w-]+$", ".", "é"),
            (r"^é+$", "é", "éé"),
            (r"^(?<é>\xC3)\xA9$", "é", "è"),
            (r"(?i)^A.\S$", "aé", "aéé"),
        ] {
            for text in [text.to_owned(), format!("(?!x){text}")] {
                assert_eq!(
                    [matching, other].map(|name| pattern(&text).try_match(name)),
                    [Some(true), Some(false)],
                    "{text}"
                );
            }
        }
        assert!(!pattern(r"^(?!\w)").matches("ê") && !pattern("^(?!secret$)").matches("secret\n"));
    }

    #[test]
    fn a_name_that_takes_too_long_to_decide_does_not_match() {
        let (pattern, name) = (pattern(r"^(?!((?=a)a|(?=a)aa)+b)"), "a".repeat(255));
        assert_eq!((pattern.try_match(&name), pattern.matches(&name), pattern.matches("aa")), (None, false, true));
    }

    #[test]
    fn a_pattern_that_is_malformed_or_too_large_is_refused() {
        for text in ["(", "*", "(?!", "(?!b)(a{999}){999}", "(a{999}){999}"] {
            let error = NamePattern::try_from(text.to_owned()).unwrap_err();
            assert!(error.contains("not a usable regular expression"), "{error}");
        }
    }
}
