//! Channels, which are addresses of four bytes: their rules and their two written forms.

use std::fmt;
use std::str::FromStr;

use super::quote::quote;

/// Four bytes, written as 4 ASCII characters (`1234`) or as `0x` and 8 hex digits (`0x31323334`).
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Channel([u8; 4]);

/// A channel, or an item of a channel set, that breaks a rule.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{what} {text} {rule}")]
pub struct ChannelError {
    what: &'static str,
    text: String,
    rule: Rule,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Rule {
    #[error("is not 4 bytes; write 4 ASCII characters, or 0x and 8 hex digits")]
    NotFourBytes,
    #[error("holds the byte 0x00 or 0x0a, which no channel may; use other bytes")]
    ForbiddenByte,
    #[error("starts with \"x\", which no channel may; start with another byte")]
    LeadingX,
    #[error("is not an ID (abcd), a prefix (abc) or a rising range on the last byte (abcd-f, 0x01-0xff)")]
    NotAnItem,
    #[error("is too long; use at most {max} bytes, with prefixes and ranges")]
    SetTooLong { max: usize },
}

impl Rule {
    #[cold]
    pub(super) fn broken_by(self, what: &'static str, text: &[u8]) -> ChannelError {
        ChannelError { what, text: quote(text), rule: self }
    }
}

impl Channel {
    /// Takes the four bytes themselves. To read either written form, use [`str::parse`].
    #[inline]
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, ChannelError> {
        let id = bytes.try_into().map_err(|_| Rule::NotFourBytes);
        id.and_then(|id| check_start(bytes).map(|()| Self(id))).map_err(|rule| rule.broken_by("channel", bytes))
    }

    /// Wraps bytes that have passed [`Channel::from_bytes`] before.
    #[inline]
    pub(crate) fn trusted(id: [u8; 4]) -> Self {
        Self(id)
    }

    /// The four bytes.
    #[inline]
    pub fn as_bytes(&self) -> &[u8; 4] {
        &self.0
    }
}

impl FromStr for Channel {
    type Err = ChannelError;

    fn from_str(text: &str) -> Result<Self, ChannelError> {
        let bytes = match from_hex(text) {
            Some(bytes) if text.len() != 4 => bytes,
            _ if text.is_ascii() => text.into(),
            _ => Vec::new(),
        };
        Self::from_bytes(&bytes).map_err(|error| error.rule.broken_by("channel", text.as_bytes()))
    }
}

/// Shows the channel as characters if they are all printable, and otherwise in hex. `{:#}` always shows hex.
impl fmt::Display for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match str::from_utf8(&self.0) {
            Ok(text) if !f.alternate() && self.0.iter().all(u8::is_ascii_graphic) => f.write_str(text),
            _ => write!(f, "{:#010x}", u32::from_be_bytes(self.0)),
        }
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Channel({self})")
    }
}

/// Checks a whole channel, or its first bytes, against the rules.
#[inline]
pub(super) fn check_start(bytes: &[u8]) -> Result<(), Rule> {
    if bytes.iter().any(|byte| matches!(byte, 0x00 | 0x0a)) {
        Err(Rule::ForbiddenByte)
    } else if bytes.first() == Some(&b'x') {
        Err(Rule::LeadingX)
    } else {
        Ok(())
    }
}

/// Reads `0x` and one to four pairs of hex digits.
pub(super) fn from_hex(text: &str) -> Option<Vec<u8>> {
    let digits = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"))?;
    hex::decode(digits).ok().filter(|bytes| (1..=4).contains(&bytes.len()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn characters_and_hex_name_one_channel() {
        assert_eq!("1234".parse::<Channel>().unwrap(), "0x31323334".parse().unwrap());
        assert_eq!("0XFFfe0102".parse::<Channel>().unwrap().to_string(), "0xfffe0102");
    }

    #[test]
    fn each_broken_rule_is_named() {
        let rule = |text: &str| text.parse::<Channel>().unwrap_err().rule;
        for text in ["", "abc", "abcde", "0x313233", "0x+1323334", "éé"] {
            assert_eq!(rule(text), Rule::NotFourBytes, "{text:?}");
        }
        assert_eq!(rule("0x31003334"), Rule::ForbiddenByte);
        assert_eq!(rule("ab\nd"), Rule::ForbiddenByte);
        assert_eq!(rule("xabc"), Rule::LeadingX);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_channel_reads_back_from_both_written_forms(bytes: [u8; 4]) {
            if let Ok(channel) = Channel::from_bytes(&bytes) {
                prop_assert_eq!(channel.to_string().parse(), Ok(channel));
                prop_assert_eq!(format!("{channel:#}").parse(), Ok(channel));
            }
        }
    }
}
