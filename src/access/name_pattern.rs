//! The patterns that AMQP's permissions and policies choose names by.

use std::sync::Arc;

use fancy_regex::BytesMode;
use serde::{Deserialize, Serialize};

const MAX_COMPILED_BYTES: usize = 256 * 1024;
/// How often one match may backtrack. The usual patterns need a few steps for each of a name's 255 bytes.
const MAX_BACKTRACKS: usize = 4096;

/// A regular expression for AMQP names. As in RabbitMQ it may match anywhere in one, and an empty one matches none.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct NamePattern(Engine);

#[derive(Clone, Debug)]
enum Engine {
    /// It takes linear time and never gives up, so it gets every pattern that it can read.
    Linear(regex_lite::Regex),
    /// It gets the patterns that have lookaround or a backreference.
    Backtracking(Arc<fancy_regex::Regex>),
}

impl NamePattern {
    pub fn as_str(&self) -> &str {
        match &self.0 {
            Engine::Linear(regex) => regex.as_str(),
            Engine::Backtracking(regex) => regex.as_str(),
        }
    }

    /// A name that takes too long to decide does not match, so that it gains no right.
    pub fn matches(&self, name: &str) -> bool {
        self.try_match(name).unwrap_or(false)
    }

    /// Gives `None` if the name takes too long to decide.
    pub fn try_match(&self, name: &str) -> Option<bool> {
        match &self.0 {
            Engine::Linear(regex) => Some(!regex.as_str().is_empty() && regex.is_match(name)),
            Engine::Backtracking(regex) => regex.is_match(name.as_bytes()).ok(),
        }
    }

    /// What matching a name of this length counts for against a turn's budget, in steps of matching.
    pub fn cost(&self, len: usize) -> usize {
        64 + len + if matches!(self.0, Engine::Backtracking(_)) { MAX_BACKTRACKS } else { 0 }
    }
}

impl TryFrom<String> for NamePattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if let Ok(regex) = regex_lite::RegexBuilder::new(&text).size_limit(MAX_COMPILED_BYTES).build() {
            return Ok(Self(Engine::Linear(regex)));
        }
        let regex = fancy_regex::RegexBuilder::new(&text)
            .bytes_mode(BytesMode::Ascii)
            .backtrack_limit(MAX_BACKTRACKS)
            .delegate_size_limit(MAX_COMPILED_BYTES)
            .max_prog_size(1024)
            .build();
        let regex = regex.map_err(|error| format!("{text:?} is not a usable regular expression: {error}"))?;
        Ok(Self(Engine::Backtracking(Arc::new(regex))))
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
