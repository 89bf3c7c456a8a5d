//! Topic permissions, which limit the routing keys that a user may use on a topic exchange.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::NamePattern;

/// A user's topic permissions in one virtual host, by exchange. On an exchange that is not named, every key is allowed.
pub type Topics = BTreeMap<String, TopicPatterns>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct TopicPatterns {
    /// The keys that the user may publish with.
    pub write: KeyPattern,
    /// The keys that the user may bind and unbind with.
    pub read: KeyPattern,
}

/// A regular expression for routing keys, in which `{username}` and `{vhost}` stand for those names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String")]
pub struct KeyPattern(Arc<str>);

impl TopicPatterns {
    /// Makes permissions that allow no key, not even the empty one.
    pub fn closed() -> Self {
        let nothing = KeyPattern(r"[^\s\S]".into());
        Self { write: nothing.clone(), read: nothing }
    }
}

impl KeyPattern {
    /// Substitutes the user's and the host's names, as literal text. As in RabbitMQ, an empty pattern matches only the
    /// empty key.
    pub fn expand(&self, user: &str, host: &str) -> Result<NamePattern, String> {
        let text = if self.0.is_empty() { "^$" } else { &self.0 };
        text.replace("{username}", &regex_lite::escape(user)).replace("{vhost}", &regex_lite::escape(host)).try_into()
    }
}

impl TryFrom<String> for KeyPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let pattern = Self(text.into());
        pattern.expand("username", "vhost").map(|_| pattern)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allows(pattern: &str, user: &str, key: &str) -> bool {
        KeyPattern::try_from(pattern.to_owned()).unwrap().expand(user, "shop").unwrap().matches(key)
    }

    #[test]
    fn the_names_of_the_user_and_the_host_are_put_in_as_plain_text() {
        for pattern in [r"^{vhost}\.{username}$", r"^(?!x){vhost}\.{username}$"] {
            assert!(allows(pattern, "a.b-c#", "shop.a.b-c#") && !allows(pattern, "a.b", "shop.axb"));
            assert!(allows(pattern, "{vhost}", "shop.{vhost}") && !allows(pattern, ".*", "shop.other"));
        }
    }

    #[test]
    fn an_empty_pattern_allows_only_the_empty_key_and_a_closed_one_none() {
        assert!(allows("", "a", "") && !allows("", "a", "a"));
        let closed = TopicPatterns::closed().write.0;
        assert!(!allows(&closed, "a", "") && !allows(&closed, "a", "é"));
    }
}
