//! Reads numbers and regular expressions as RabbitMQ's files have them. What they are used for is left to the sibling
//! modules.

use serde::Deserialize;
use serde_json::{Number, Value};

use crate::access::NamePattern;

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

/// Reads a number, also from a string, since tools that make such files often write a number as text.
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
    // The placeholders of a topic permission are replaced first, so that their braces are not taken for repetitions.
    let text = text.replace("{username}", "u").replace("{vhost}", "v");
    let has_high_bytes = !text.is_ascii() || text.contains(r"\x");
    NamePattern::tokens(&text).find_map(|(is_in_class, token, rest)| {
        let run = |from: usize, of: fn(&char) -> bool| rest[from..].chars().take_while(of);
        Some(match (is_in_class, rest.as_bytes()) {
            (_, [b'\\', b'<' | b'>', ..]) => r"\< or \>",
            (_, [b'\\', letter, ..]) if letter.is_ascii_alphabetic() && !b"AdDfnrsStwWxz".contains(letter) => {
                r"an escape such as \Q, \b or \h"
            }
            (false, [b'*' | b'+' | b'?' | b'}', b'+', ..]) => "a possessive repetition such as *+",
            (false, [b'{', b',', ..]) => "a repetition without a lower bound",
            (false, [b'{', ..]) if run(1, |it| *it != '}').any(char::is_whitespace) => "a blank between braces",
            (false, [b'(', b'?', ..]) => run(2, |it| "imsxRuU-".contains(*it)).find_map(|flag| match flag {
                'i' => has_high_bytes.then_some("the flag i with characters beyond ASCII"),
                's' | 'U' | '-' => None,
                _ => Some("a flag other than i, s or U"),
            })?,
            (true, _) if ["[:digit:]", "[:xdigit:]"].contains(&token) => return None,
            (true, [b'[', b':', ..]) => "a class such as [:alpha:]",
            (true, [b'[', ..] | [b'&', b'&', ..] | [b'-', b'-', ..] | [b'~', b'~', ..]) => {
                "a [, &&, -- or ~~ between brackets"
            }
            _ => return None,
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_syntax_that_rabbitmq_reads_differently_is_ambiguous() {
        for text in [r"\<a", r"a\h", "a*+a", "a{1,2}+", "a{,2}", "[a&&b]", "[^[a]]", "[+--]"] {
            assert!(ambiguous_part(text).is_some(), "{text}");
        }
        for text in ["^a{ 2}$", "a{1, 2}", r"a\b", r"a\Z", "[[:alpha:]]", "(?i)é", "(?x)[ a]", "(?R)"] {
            assert!(ambiguous_part(text).is_some(), "{text}");
        }
        for text in [r"(?i)^\w{1,2} a", "é[é]", "(?<name>a)(?:b)", r"\é"] {
            assert_eq!(ambiguous_part(text), None, "{text}");
        }
        for text in [r"^(?!amq\.).*", r"\\h", r"\++", "[*+]+", "[]a]--", "[[:digit:]_-]+", "a--b", "{username}+", "[^"]
        {
            assert_eq!(ambiguous_part(text), None, "{text}");
        }
    }
}
