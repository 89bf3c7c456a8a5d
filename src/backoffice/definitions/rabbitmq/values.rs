//! Numbers and regular expressions as RabbitMQ's files have them.

use serde::Deserialize;
use serde_json::{Number, Value};

/// A policy's priority. RabbitMQ takes fractions too, and a policy without one has 0.
#[derive(Clone, Deserialize)]
#[serde(try_from = "Value")]
pub struct Priority(pub Number);

impl Default for Priority {
    fn default() -> Self {
        Self(0.into())
    }
}

impl TryFrom<Value> for Priority {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let read = whole_number(&value).map(Number::from).or_else(|| number(&value)).map(Self);
        read.or_else(|| value.is_null().then(Self::default)).ok_or("wrong value; write a number, such as 0")
    }
}

/// Tools that make such files often write a number as text.
fn number(value: &Value) -> Option<Number> {
    value.as_number().cloned().or_else(|| value.as_str()?.trim().parse().ok())
}

/// Reads `3`, `3.0` and `"3"` alike.
pub fn whole_number(value: &Value) -> Option<i64> {
    let number = number(value)?;
    number.as_i64().or_else(|| number.as_f64().filter(|it| it.fract() == 0.0).map(|it| it as i64))
}

/// Reads one of RabbitMQ's regular expressions, unless it would match other names here.
pub fn pattern<T: TryFrom<String, Error = String>>(text: &str) -> Result<T, String> {
    match ambiguous_part(text) {
        Some(part) => Err(format!("in {text:?}, {part} means something else here than in RabbitMQ")),
        None => text.to_owned().try_into(),
    }
}

/// Finds syntax that both PCRE and our engines accept, and read differently.
fn ambiguous_part(text: &str) -> Option<&'static str> {
    // The names that a topic permission puts in are no repetitions.
    let text = text.replace("{username}", "u").replace("{vhost}", "v");
    let (mut rest, mut is_in_class) = (text.as_bytes(), false);
    while !rest.is_empty() {
        let len = match (is_in_class, rest) {
            (_, [b'\\', b'<' | b'>' | b'h' | b'H' | b'v', ..]) => return Some(r"an escape such as \< or \h"),
            (_, [b'\\', _, ..]) => 2,
            (false, [b'*' | b'+' | b'?' | b'}', b'+', ..]) => return Some("a possessive repetition such as *+"),
            (false, [b'{', b',', ..]) => return Some("a repetition without a lower bound"),
            (false, [b'[', after @ ..]) => {
                is_in_class = true;
                let start = if after.starts_with(b"^") { 2 } else { 1 };
                start + usize::from(rest.get(start) == Some(&b']'))
            }
            (true, [b'[', b':', ..]) => rest.iter().position(|&byte| byte == b']').map_or(1, |end| end + 1),
            (true, [b'[', ..] | [b'&', b'&', ..] | [b'-', b'-', ..] | [b'~', b'~', ..]) => {
                return Some("a [, &&, -- or ~~ between brackets");
            }
            (true, [b']', ..]) => {
                is_in_class = false;
                1
            }
            _ => 1,
        };
        rest = &rest[len..];
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_syntax_that_rabbitmq_reads_differently_is_ambiguous() {
        for text in [r"\<a", r"a\h", "a*+a", "a{1,2}+", "a{,2}", "[a&&b]", "[^[a]]", "[+--]"] {
            assert!(ambiguous_part(text).is_some(), "{text}");
        }
        for text in [r"^(?!amq\.).*", r"\\h", r"\++", "[*+]+", "[]a]--", "[[:alpha:]_-]+", "a--b", "{username}+", "[^"]
        {
            assert_eq!(ambiguous_part(text), None, "{text}");
        }
    }
}
