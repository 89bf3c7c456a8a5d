//! The patterns that AMQP's permissions and policies choose names by.

use regex_lite::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

/// A regular expression for AMQP names. As in RabbitMQ it may match anywhere in one, and an empty one matches none.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct NamePattern(Regex);

impl NamePattern {
    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }

    pub fn matches(&self, name: &str) -> bool {
        !self.as_str().is_empty() && self.0.is_match(name)
    }
}

impl TryFrom<String> for NamePattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let regex = RegexBuilder::new(&text).size_limit(256 * 1024).build();
        regex.map(Self).map_err(|error| format!("{text:?} is not a usable regular expression: {error}"))
    }
}

impl From<NamePattern> for String {
    fn from(pattern: NamePattern) -> Self {
        pattern.as_str().into()
    }
}

impl Default for NamePattern {
    fn default() -> Self {
        Self(Regex::new("").expect("it is a regular expression"))
    }
}

impl PartialEq for NamePattern {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for NamePattern {}
